"""Splits a change in the cost of a run into causes that add up to it.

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

from collections import defaultdict
from collections.abc import Mapping
from math import isclose, log

from msgspec import Struct
from msgspec.structs import astuple

from ..formats.prompt import ASSISTANT, OTHER
from ..observers.costs import FEES
from .families import Family
from .record import TurnEntry

TURNS, CACHE_MISSES, MODEL, OUTPUT, AGENT_MIX = "turns", "cache_misses", "model", "output", "agent_mix"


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
