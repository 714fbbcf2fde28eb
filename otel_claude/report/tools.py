"""Each tool's calls, failures and times, counted as the metrics count them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

from msgspec import Struct

from ..engine.reports import EXACT, FAILED, INFERRED, UNANSWERED
from ..formats.prompt import TOOL_PREFIX
from .distribution import Distribution

HEALTHY_FAILURE_RATE = 0.05


class ToolRow(Struct):
    name: str
    calls: int
    failed: int
    unanswered: int
    failure_rate: float | None
    """Of the calls that were answered."""
    p50_seconds: float | None
    p99_seconds: float | None
    timings: dict[str, int]
    """Calls by how they were timed. Only `exact` and `inferred` ones are in the percentiles."""
    usd: float
    """Writing its calls, and carrying its calls and results through later turns."""

    @property
    def is_failing(self) -> bool:
        return (self.failure_rate or 0) > HEALTHY_FAILURE_RATE


class ToolTally:
    def __init__(self) -> None:
        self._calls: defaultdict[str, Counter[tuple[str, str | None]]] = defaultdict(Counter)
        self._seconds: defaultdict[str, Distribution] = defaultdict(Distribution)

    def add(self, name: str, outcome: str, timing: str | None, seconds: float | None) -> None:
        self._calls[name][outcome, timing] += 1
        if seconds is not None and timing in (EXACT, INFERRED) and outcome != UNANSWERED:
            self._seconds[name].add(seconds)

    def rows(self, costs: Mapping[str, float]) -> list[ToolRow]:
        """The costliest first, and then the most called. `costs` are dollars by source."""
        rows = [self._row(name, costs.get(TOOL_PREFIX + name, 0)) for name in self._calls]
        return sorted(rows, key=lambda row: (-row.usd, -row.calls, row.name))

    def _row(self, name: str, usd: float) -> ToolRow:
        outcomes, timings = Counter[str](), Counter[str]()
        for (outcome, timing), calls in self._calls[name].items():
            outcomes[outcome] += calls
            if timing is not None and outcome != UNANSWERED:
                timings[timing] += calls
        calls, failed, unanswered = outcomes.total(), outcomes[FAILED], outcomes[UNANSWERED]
        rate = failed / (calls - unanswered) if calls > unanswered else None
        p50, p99 = map(self._seconds[name].percentile, (50, 99))
        return ToolRow(name, calls, failed, unanswered, rate, p50, p99, dict(timings.most_common()), usd)


def notable(tools: list[ToolRow], top: int) -> list[ToolRow]:
    """The first `top`, and however little they cost, the slowest and as many of those that fail the most."""
    failing = sorted((tool for tool in tools if tool.is_failing), key=lambda t: (t.failure_rate, t.failed))[-top:]
    slowest = sorted((tool for tool in tools if tool.p99_seconds), key=lambda tool: tool.p99_seconds or 0)[-1:]
    names = {tool.name for tool in tools[:top] + failing + slowest}
    return [tool for tool in tools if tool.name in names]
