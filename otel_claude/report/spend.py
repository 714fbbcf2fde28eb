"""Adds up dollars and tokens by agent, tenant, label, model and source."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from ..formats.prompt import OTHER
from ..observers.costs import FEES
from .record import NANO_DIGITS, ModelEntry, RunEntry, TurnEntry

CHARGED = "charged"
"""The basis of what `charge()` added."""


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
        self.agents[run.agent].add(own)
        self.tenants[run.tenant].add(own)
        for label, value in run.labels.items():
            self.labels[label][value].add(own)

    def total(self) -> Spend:
        total = Spend()
        for spend in self.agents.values():
            total.add(spend)
        return total


def ranked(spends: SpendByName) -> list[Spend]:
    """The costliest first."""
    named = (replace(spend, name=name, usd=round(spend.usd, NANO_DIGITS)) for name, spend in spends.items())
    return sorted(named, key=lambda spend: (-spend.usd, spend.name or ""))


def ranked_dollars(amounts: Mapping[str, float]) -> dict[str, float]:
    """The largest first, without the zeros."""
    rounded = ((name, round(usd, NANO_DIGITS)) for name, usd in amounts.items() if usd)
    return dict(sorted(rounded, key=lambda item: (-item[1], item[0])))
