"""What a run cost before and after a change, and why. Its fields are also the output of `--compare --json`.

Like is compared with like: an agent with itself, and its fifth turns with its fifth turns, since a later turn carries
more history and always costs more. The turns that only one side takes are the cause `turns`, and the runs that only
one side makes are `agent_mix`.

Within the turns that both take, each source's dollars are a product of three factors:

    tokens  x  (weight / tokens)  x  (dollars / weight)

A weight is dollars counted in the turn's own output tokens, which takes the model's price out. So the first factor is
the source's size, the second is how little of it the cache served, and the third is the price. The change in the
product is shared among them by their logarithms (the log-mean Divisia index), which favours none and leaves no rest.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from math import isclose, log

from msgspec import Struct
from msgspec.structs import astuple, replace

from ..engine.reports import FAILED
from ..formats.prompt import ASSISTANT, OTHER
from ..observers.costs import FEES
from ..telemetry.table import UNNAMED
from .families import Family, trees
from .findings import FindingTally, subject
from .reader import RecordError
from .record import NANO_DIGITS, TurnEntry
from .spend import SpendTally, ranked

TURNS, CACHE_MISSES, MODEL, OUTPUT, AGENT_MIX = "turns", "cache_misses", "model", "output", "agent_mix"
FAILED_RUNS = "failed_runs"
_LEAST_USD = 5e-9


class Cause(Struct):
    cause: str
    usd: float
    """What it added to a run."""
    evidence: str


class SideTotals(Struct):
    name: str
    runs: int = 0
    failed_runs: int = 0
    stopped_runs: int = 0
    errors: dict[str, int] = {}
    open_runs: int = 0
    """Left out of `runs`, since their cost is not final."""
    partly_failed_runs: int = 0
    """They neither failed nor were stopped, but a run inside them failed."""
    tool_calls: int = 0
    failed_tool_calls: int = 0
    usd_per_run: float = 0
    """All the dollars over the runs that did not fail, or each crash would lower it."""

    @property
    def unfinished(self) -> float:
        """Open runs count, since a process that is killed records no error."""
        troubled = self.failed_runs + self.stopped_runs + self.partly_failed_runs + self.open_runs
        return troubled / (self.runs + self.open_runs)


class Comparison(Struct):
    before: SideTotals
    after: SideTotals
    usd: float
    """The change in the cost of a run, which the causes add up to."""
    change: float | None
    """As a fraction of the cost before. `None` if that was nothing."""
    causes: list[Cause]
    """Those that push the way that the cost went come first, the largest at the top."""

    def is_over(self, allowed_change: float) -> bool:
        return self.usd > round(allowed_change * self.before.usd_per_run, NANO_DIGITS)


class Side:
    """The runs before a change, or after it. A run here is an outermost one, with the runs inside it.

    A run that failed is unlike a whole one, so it is counted, and only its dollars are compared.
    """

    def __init__(self, name: str) -> None:
        self.totals, self.errors = SideTotals(name), Counter[str]()
        self.runs, self.failed_usd, self.usd_without_sources = 0, 0.0, 0.0
        self.agents: defaultdict[str | None, AgentRuns] = defaultdict(AgentRuns)
        self.spend, self.findings = SpendTally(), FindingTally()

    def add(self, family: Family) -> None:
        totals = self.totals
        for tree in trees(family):
            if tree[0].open:
                totals.open_runs += 1
                continue
            totals.runs += 1
            totals.tool_calls += sum(len(run.tools) for run in tree)
            totals.failed_tool_calls += sum(tool.outcome == FAILED for run in tree for tool in run.tools)
            if failure := tree[0].failure:
                self.errors[failure] += 1
                self.failed_usd += sum(paid.usd for run in tree for kind in (run.turns, run.charges) for paid in kind)
                continue
            self.runs += 1
            if any(run.stopped_by for run in tree):
                totals.stopped_runs += 1
            elif any(run.failure for run in tree):
                totals.partly_failed_runs += 1
            # A turn that the API rejected would pass for one with an empty prompt.
            tree = [replace(run, turns=[turn for turn in run.turns if turn.usd or not turn.error]) for run in tree]
            self.agents[tree[0].agent].add(tree)
            for run in tree:
                self.spend.add(run)
                self.findings.add(run)
                self.usd_without_sources += sum(turn.usd for turn in run.turns if not turn.costs)

    @property
    def lacks_sources(self) -> bool:
        return self.usd_without_sources > self.spend.total.usd / 2

    def result(self) -> SideTotals:
        name, errors = self.totals.name, dict(self.errors.most_common())
        if errors and not self.runs:
            raise RecordError(f"every run of {name} ended in an error, such as {next(iter(errors))}.")
        if not self.runs:
            raise RecordError(f"there is nothing to compare: {name} has no run that has ended.")
        usd = round((self.spend.total.usd + self.failed_usd) / self.runs, NANO_DIGITS)
        return replace(self.totals, failed_runs=self.errors.total(), errors=errors, usd_per_run=usd)

    def share_of(self, agent: str | None) -> float:
        return self.agents[agent].count / self.runs if agent in self.agents else 0


def compare(before: Side, after: Side) -> Comparison:
    old, new = before.result(), after.result()
    change, split = round(new.usd_per_run - old.usd_per_run, NANO_DIGITS), Split(before.agents, after.agents)
    amounts = {**split.usd, FAILED_RUNS: after.failed_usd / after.runs - before.failed_usd / before.runs}
    if before.lacks_sources or after.lacks_sources:
        told = {cause: amounts.get(cause, 0) for cause in (TURNS, AGENT_MIX, FAILED_RUNS)}
        amounts = told | {OTHER: change - sum(told.values())}
    rows = [
        Cause(cause, round(usd, NANO_DIGITS), _evidence(cause, before, after, split))
        for cause, usd in amounts.items()
        if abs(usd) >= _LEAST_USD
    ]
    rows.sort(key=lambda row: (row.usd if change < 0 else -row.usd, row.cause))
    return Comparison(old, new, change, change / old.usd_per_run if old.usd_per_run else None, rows)


def _evidence(cause: str, before: Side, after: Side, split: Split) -> str:
    sides = before, after
    totals = [side.spend.total for side in sides]
    if cause == TURNS:
        return "{:,.1f} to {:,.1f} turns a run".format(*(t.turns / s.runs for t, s in zip(totals, sides, strict=True)))
    if cause == CACHE_MISSES:
        shares = (total.cache_read_tokens / (total.input_tokens or 1) for total in totals)
        misses = [f"; {subject(row)}" for row in after.findings.rows() if row.cause][:1]
        return "{:.0%} to {:.0%} of input read from the cache".format(*shares) + "".join(misses)
    if cause == MODEL:
        return _model_evidence(before, after)
    if cause == OUTPUT:
        return "{:,.0f} to {:,.0f} tokens a reply".format(*(t.output_tokens / (t.turns or 1) for t in totals))
    if cause == AGENT_MIX:
        agent = max({**before.agents, **after.agents}, key=lambda one: abs(after.share_of(one) - before.share_of(one)))
        return f"{agent or UNNAMED}: {before.share_of(agent):.0%} to {after.share_of(agent):.0%} of runs"
    if cause == FAILED_RUNS:
        return "what they had spent"
    if cause == FEES:
        return "searches, and what charge() added"
    if cause == OTHER:
        return next((f"{side.totals.name} has no sources" for side in sides if side.lacks_sources), "")
    return "{:,.0f} to {:,.0f} tokens in a prompt".format(*split.prompt_tokens(cause))


def _model_evidence(before: Side, after: Side) -> str:
    """The model that lost the most turns, and the one that gained the most."""
    gains: defaultdict[str | None, float] = defaultdict(float)
    for sign, side in ((-1, before), (1, after)):
        turns = side.spend.total.turns
        for model in ranked(side.spend.models):
            gains[model.name] += sign * model.turns / turns
    loser, gainer = min(gains, key=gains.__getitem__), max(gains, key=gains.__getitem__)
    if gains[loser] < 0 < gains[gainer]:
        return f"{loser} to {gainer}"
    return f"more turns by {gainer}" if gains[gainer] > 0 else "another price for the same model"


class _Amount(Struct, gc=False):
    usd: float = 0
    tokens: float = 0
    weight: float = 0


class _Turns:
    """The prompts, or the replies, of turns that are at the same point in their runs."""

    def __init__(self) -> None:
        self.count = 0
        self.amounts: defaultdict[str, _Amount] = defaultdict(_Amount)

    @property
    def usd(self) -> float:
        return sum(amount.usd for amount in self.amounts.values())

    def mean(self, cause: str) -> _Amount:
        return _Amount(*(total / self.count for total in astuple(self.amounts.get(cause, _Amount()))))

    def add(self, cause: str, usd: float, tokens: float = 0, weight: float = 0) -> None:
        amount = self.amounts[cause]
        amount.usd += usd
        amount.tokens += tokens
        amount.weight += weight


class AgentRuns:
    """One agent's runs on one side of a comparison."""

    def __init__(self) -> None:
        self.count = 0
        self.usd = self.charged = 0.0
        self.turns: defaultdict[tuple[str | None, int | str], _Turns] = defaultdict(_Turns)
        """By sub-agent, and then a prompt by its turn's number, and a reply by whether it is the last."""

    def add(self, tree: Family) -> None:
        self.count += 1
        for run in tree:
            sub_agent = None if run is tree[0] else run.agent or ""
            for number, turn in enumerate(run.turns, 1):
                replies = self.turns[sub_agent, "last" if number == len(run.turns) else "earlier"]
                _add_turn(turn, self.turns[sub_agent, number], replies)
                self.usd += turn.usd
            for charge in run.charges:
                self.charged += charge.usd
                self.usd += charge.usd


def _add_turn(turn: TurnEntry, prompts: _Turns, replies: _Turns) -> None:
    prompts.count += 1
    replies.count += 1
    output_usd = sum(turn.output_costs.values())
    if not (output_usd and turn.output):  # nothing tells its price
        prompts.add(OTHER, turn.usd)
        return
    price = output_usd / turn.output
    replies.add(OUTPUT, output_usd, turn.output, turn.output)
    passes = turn.input / (sum(turn.prompt.values()) or 1)  # server tools read a prompt more than once
    for source, usd in turn.costs.items():
        usd -= turn.output_costs.get(source, 0)
        if source in (FEES, OTHER):
            prompts.add(source, usd)
        else:
            prompts.add(
                OUTPUT if source == ASSISTANT else source, usd, turn.prompt.get(source, 0) * passes, usd / price
            )


class Split:
    """Each side must have a run."""

    def __init__(self, before: Mapping[str | None, AgentRuns], after: Mapping[str | None, AgentRuns]) -> None:
        self.usd: defaultdict[str, float] = defaultdict(float)
        """What each cause added to a run."""
        self._shared_prompts = 0.0
        self._old_tokens: defaultdict[str, float] = defaultdict(float)
        self._new_tokens: defaultdict[str, float] = defaultdict(float)
        if len(before) == len(after) == 1:  # the same agent, even if it was renamed
            before, after = {None: next(iter(before.values()))}, {None: next(iter(after.values()))}
        runs = sum(agent.count for agent in before.values()), sum(agent.count for agent in after.values())
        for agent in {**before, **after}:
            old, new = before.get(agent), after.get(agent)
            shared, surplus_usd = _overlap(old, new, runs)
            self.usd[AGENT_MIX] += surplus_usd
            if old and new:
                self._add_runs(old, new, shared)

    def prompt_tokens(self, source: str) -> tuple[float, float]:
        """Its mean size before and after, in the turns that both sides take."""
        prompts = self._shared_prompts or 1
        return self._old_tokens[source] / prompts, self._new_tokens[source] / prompts

    def _add_runs(self, old: AgentRuns, new: AgentRuns, share: float) -> None:
        self.usd[FEES] += share * (new.charged / new.count - old.charged / old.count)
        for key in {**old.turns, **new.turns}:
            old_turns, new_turns = old.turns.get(key), new.turns.get(key)
            shared, surplus_usd = _overlap(old_turns, new_turns, (old.count, new.count))
            self.usd[TURNS] += share * surplus_usd
            if old_turns and new_turns:
                self._add_turns(old_turns, new_turns, share * shared)
                self._shared_prompts += share * shared if isinstance(key[1], int) else 0

    def _add_turns(self, old: _Turns, new: _Turns, share: float) -> None:
        for cause in {**old.amounts, **new.amounts}:
            was, now = old.mean(cause), new.mean(cause)
            self._old_tokens[cause] += share * was.tokens
            self._new_tokens[cause] += share * now.tokens
            if min(*astuple(was), *astuple(now)) <= 0:
                self.usd[cause] += share * (now.usd - was.usd)
                continue
            scale = share * _log_mean(was.usd, now.usd)
            self.usd[cause] += scale * (log(now.tokens) - log(was.tokens))
            self.usd[CACHE_MISSES] += scale * (log(now.weight / now.tokens) - log(was.weight / was.tokens))
            self.usd[MODEL] += scale * (log(now.usd / now.weight) - log(was.usd / was.weight))


def _overlap(
    old: AgentRuns | _Turns | None, new: AgentRuns | _Turns | None, runs: tuple[int, int]
) -> tuple[float, float]:
    """How many of these both sides have for each run, and the dollars of those that only one side has."""
    old_rate, new_rate = (old.count / runs[0] if old else 0), (new.count / runs[1] if new else 0)
    larger = new if new_rate > old_rate else old
    return min(old_rate, new_rate), (new_rate - old_rate) * larger.usd / larger.count if larger else 0


def _log_mean(a: float, b: float) -> float:
    return a if isclose(a, b) else (b - a) / (log(b) - log(a))
