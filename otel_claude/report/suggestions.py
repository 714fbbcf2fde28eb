"""Limits for each agent, from what its runs that ended well have needed."""

from __future__ import annotations

from collections import defaultdict
from math import floor, log10

from msgspec import Struct

from .distribution import Distribution
from .record import RunEntry

HEADROOM = 2
FEWEST_RUNS = 20
"""Fewer say too little of what the next will need."""
_LOWEST = {"turns": 5, "tool_calls": 5, "context_tokens": 10_000, "seconds": 30, "usd": 0.01}
_ROUND_NUMBERS = (1, 1.5, 2, 3, 4, 5, 6, 8, 10)


class Suggestion(Struct):
    agent: str | None
    runs: int
    limits: dict[str, float]
    p99: dict[str, float]

    @property
    def code(self) -> str:
        return f"Limits({', '.join(f'{name}={value:_}' for name, value in self.limits.items())})"


class Needs:
    def __init__(self) -> None:
        self._by_agent: defaultdict[str | None, list[Distribution]] = defaultdict(
            lambda: [Distribution() for _ in _LOWEST]
        )

    def add(self, run: RunEntry) -> None:
        if not run.ended_well or not run.turns:
            return
        turns = calls = context = 0
        usd = run.usd
        for turn in run.turns:  # without max(), which would be a fifth of the report's time
            if turn.turns > turns:
                turns = turn.turns
            if turn.tool_calls > calls:
                calls = turn.tool_calls
            if turn.context > context:
                context = turn.context
            if turn.spent_usd + turn.least_usd > usd:  # a cap must have room for a turn's hold, not just its cost
                usd = turn.spent_usd + turn.least_usd
        for values, need in zip(self._by_agent[run.agent], (turns + 1, calls, context, run.seconds, usd), strict=True):
            values.add(need)

    def suggestions(self) -> list[Suggestion]:
        """The busiest agent first."""
        found = []
        for agent, needs in self._by_agent.items():
            if len(needs[0]) < FEWEST_RUNS:
                continue
            p99 = {name: values.percentile(99) or 0 for name, values in zip(_LOWEST, needs, strict=True)}
            limits = {name: _round_up(max(_LOWEST[name], HEADROOM * need)) for name, need in p99.items()}
            found.append(Suggestion(agent, len(needs[0]), limits, p99))
        return sorted(found, key=lambda one: (-one.runs, one.agent or ""))


def _round_up(value: float) -> float:
    power = floor(log10(value))
    rounded = next(number for step in _ROUND_NUMBERS if (number := float(f"{step}e{power}")) >= value)
    return int(rounded) if rounded.is_integer() else rounded
