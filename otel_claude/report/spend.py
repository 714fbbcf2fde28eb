"""Adds up dollars and tokens by agent, tenant, label, model and source, and over time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from ..formats.prompt import OTHER
from ..observers.costs import FEES
from ..telemetry.table import UNNAMED
from .record import NANO_DIGITS, ModelEntry, RunEntry, TurnEntry

CHARGED = "charged"
"""The basis of what `charge()` added."""
MOST_PERIODS = 100
_HOUR, _DAY, _WEEK = 3600, 86400, 604800
# Each divides the next, so that sums can be merged exactly.
_WIDTHS = (1, 5, 15, 60, 300, 900, _HOUR, 3 * _HOUR, 6 * _HOUR, _DAY, *(_WEEK * 4**n for n in range(8)))
_MONDAY = -3 * _DAY  # the one before the epoch


class Spend(Struct, gc=False):
    """What the runs' own turns and charges cost, so that a sub-agent's money is counted once, under its own name."""

    name: str | None = None
    runs: int = 0
    turns: int = 0
    input_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0

    def add_turn(self, paid: TurnEntry | ModelEntry) -> None:
        self.turns += 1
        self.input_tokens += paid.input
        self.cache_read_tokens += paid.cache_read
        self.cache_write_tokens += paid.cache_write
        self.output_tokens += paid.output
        self.usd += paid.usd

    def add(self, other: Spend) -> None:
        self.runs += other.runs
        self.turns += other.turns
        self.input_tokens += other.input_tokens
        self.cache_read_tokens += other.cache_read_tokens
        self.cache_write_tokens += other.cache_write_tokens
        self.output_tokens += other.output_tokens
        self.usd += other.usd


SpendByName = defaultdict[str | None, Spend]


class SpendTally:
    def __init__(self) -> None:
        self.total = Spend()
        self.agents: SpendByName = defaultdict(Spend)
        self.tenants: SpendByName = defaultdict(Spend)
        self.models: SpendByName = defaultdict(Spend)
        self.labels: defaultdict[str, SpendByName] = defaultdict(lambda: defaultdict(Spend))
        self.bases: defaultdict[str, float] = defaultdict(float)
        self.sources: defaultdict[str, float] = defaultdict(float)
        self.charges: defaultdict[str, float] = defaultdict(float)

    def add(self, run: RunEntry) -> None:
        own, models, sources = Spend(runs=1), set(), self.sources
        for turn in run.turns:
            own.add_turn(turn)
            self.bases[turn.basis] += turn.usd
            for paid in turn.served or (turn,):
                self.models[paid.model].add_turn(paid)
                models.add(paid.model)
            for source, usd in (turn.costs or {OTHER: turn.usd}).items():
                sources[source] += usd
        for charge in run.charges:
            own.usd += charge.usd
            self.bases[CHARGED] += charge.usd
            self.charges[charge.what] += charge.usd
            sources[FEES] += charge.usd
        for model in models:
            self.models[model].runs += 1
        self.total.add(own)
        self.agents[run.agent].add(own)
        self.tenants[run.tenant].add(own)
        for label, value in run.labels.items():
            self.labels[label][value].add(own)


class Period(Struct):
    start: datetime
    usd_by_agent: dict[str, float]


class SpendOverTime(Struct):
    period_seconds: int
    periods: list[Period]
    """With no gaps."""


class PeriodTally:
    """Its periods widen as the record turns out to be longer."""

    def __init__(self) -> None:
        self._width = _WIDTHS[0]
        self._first, self._last = inf, -inf
        self._usd: defaultdict[tuple[float, str], float] = defaultdict(float)
        """By the period's start and the agent."""

    def add(self, run: RunEntry) -> None:
        agent = run.agent or UNNAMED
        for entries in (run.turns, run.charges):
            for paid in entries:
                at = max(0, run.start + paid.at)
                if not self._first <= at <= self._last:
                    self._reach(at)
                self._usd[self._start_of(at), agent] += paid.usd

    def result(self) -> SpendOverTime:
        if not self._usd:
            return SpendOverTime(self._width, [])
        starts = range(int(self._start_of(self._first)), int(self._last) + 1, self._width)
        periods: dict[float, dict[str, float]] = {start: {} for start in starts}
        for (start, agent), usd in self._usd.items():
            periods[start][agent] = usd
        rows = [Period(datetime.fromtimestamp(max(0, at), UTC), ranked_dollars(usd)) for at, usd in periods.items()]
        return SpendOverTime(self._width, rows)

    def _start_of(self, at: float) -> float:
        return (at - _MONDAY) // self._width * self._width + _MONDAY

    def _reach(self, at: float) -> None:
        self._first, self._last = min(self._first, at), max(self._last, at)
        needed = (self._last - self._first) / (MOST_PERIODS - 1)
        if needed > self._width:
            self._width = next(width for width in _WIDTHS if width >= needed)
            narrower, self._usd = self._usd, defaultdict(float)
            for (start, agent), usd in narrower.items():
                self._usd[self._start_of(start), agent] += usd


def ranked(spends: SpendByName) -> list[Spend]:
    """The costliest first."""
    named = (replace(spend, name=name, usd=round(spend.usd, NANO_DIGITS)) for name, spend in spends.items())
    return sorted(named, key=lambda spend: (-spend.usd, spend.name or ""))


def ranked_dollars(amounts: Mapping[str, float]) -> dict[str, float]:
    """The largest first, without the zeros."""
    rounded = ((name, round(usd, NANO_DIGITS)) for name, usd in amounts.items() if usd)
    return dict(sorted(rounded, key=lambda item: (-item[1], item[0])))
