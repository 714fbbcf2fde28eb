"""What a run cost before and after a change, and why. Its fields are also the output of `--compare --json`."""

from __future__ import annotations

from collections import Counter, defaultdict

from msgspec import Struct
from msgspec.structs import replace

from ..engine.reports import FAILED
from ..formats.prompt import OTHER
from ..observers.costs import FEES
from ..telemetry.table import UNNAMED
from .causes import AGENT_MIX, CACHE_MISSES, MODEL, OUTPUT, TURNS, AgentRuns, Split
from .families import Family, trees
from .findings import FindingTally, subject
from .reader import RecordError
from .record import NANO_DIGITS
from .spend import SpendTally, ranked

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
