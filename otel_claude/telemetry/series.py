"""Plain running totals, which cost a call almost nothing and are read when metrics are collected."""

from __future__ import annotations

import math
import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from .. import forks
from .table import Metric

if TYPE_CHECKING:
    from opentelemetry.trace import Span, SpanContext

Labels = tuple[str, ...]
"""Values, in the order of the metric's labels. An empty one is left out."""
Reader = Callable[[Metric], Iterable[tuple[Labels, float]]]

_EXEMPLAR_SECONDS = 1  # a scrape takes one for each bucket, and they come less often than this
_MINUTES, _MOST_TENANTS = 5, 10_000
_lock = threading.RLock()


class Series(Protocol):
    def add(self, value: float, span: Span | None, /) -> None: ...


class Exemplar(Struct, array_like=True, gc=False):
    trace_id: str
    span_id: str
    value: float
    at: float


class Point(Struct, array_like=True):
    """A series at one moment."""

    labels: Labels
    value: float
    counts: list[int] = []
    exemplars: dict[int, Exemplar] = {}
    lapses_at: float = math.inf


class Total:
    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value: float = 0

    def add(self, value: float, span: Span | None) -> None:
        with _lock:
            self.value += value

    def point(self, labels: Labels) -> Point | None:
        return Point(labels, self.value)


class Peak:
    """The largest value of this period and the one before; with no period, of all time."""

    def __init__(self, period: float | None) -> None:
        self._period = period or 1e18
        self._peaks: dict[float, float] = {}

    def add(self, value: float, span: Span | None) -> None:
        now = time.time() // self._period
        if value > self._peaks.get(now, -1):
            with _lock:
                self._peaks = {now - 1: self._peaks.get(now - 1, -1), now: max(value, self._peaks.get(now, -1))}

    def point(self, labels: Labels) -> Point | None:
        now, peaks = time.time() // self._period, self._peaks
        value, period = max((peaks.get(period, -1), period) for period in (now, now - 1))
        return None if value < 0 else Point(labels, value, lapses_at=(period + 2) * self._period)


class Buckets:
    __slots__ = ("_bounds", "_counts", "_latest", "_sum")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0
        self._latest: dict[int, tuple[SpanContext, float, float]] = {}

    def add(self, value: float, span: Span | None) -> None:
        bucket = bisect_left(self._bounds, value)
        with _lock:
            self._counts[bucket] += 1
            self._sum += value
            if span is not None:
                now, latest = time.time(), self._latest.get(bucket)
                if latest is None or not 0 <= now - latest[2] < _EXEMPLAR_SECONDS:
                    context = span.get_span_context()
                    if context.trace_flags.sampled:  # only such a trace can be opened
                        self._latest[bucket] = context, value, now

    def point(self, labels: Labels) -> Point | None:
        with _lock:
            total, counts, latest = self._sum, self._counts.copy(), self._latest.copy()
        exemplars = {b: Exemplar(f"{c.trace_id:032x}", f"{c.span_id:016x}", v, at) for b, (c, v, at) in latest.items()}
        return Point(labels, total, counts, exemplars)


class Spenders:
    """What each tenant has spent in the last few minutes. Where there are too many, the smallest are forgotten."""

    def __init__(self) -> None:
        self._minutes: dict[float, dict[str, int]] = {}

    def add(self, tenant: str, nano: int) -> None:
        now = time.time() // 60
        with _lock:
            spent = self._minutes.get(now)
            if spent is None or len(spent) >= _MOST_TENANTS:
                spent = dict(Counter(spent).most_common(_MOST_TENANTS // 2))
                self._minutes = {**self._recent(now), now: spent}
            spent[tenant] = spent.get(tenant, 0) + nano

    def totals(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for spent in self._recent(time.time() // 60).values():
            totals.update(spent.copy())
        return totals

    def _recent(self, now: float) -> dict[float, dict[str, int]]:
        return {minute: spent for minute, spent in self._minutes.items() if minute > now - _MINUTES}


class Route:
    """Where points go. This base keeps totals, for a subclass to hand to its collector."""

    def __init__(self) -> None:
        self.read_gauge: Reader = lambda metric: ()
        self.spenders = Spenders()
        self._totals: dict[Metric, dict[Labels, Total | Peak | Buckets]] = {}

    def series(self, metric: Metric, labels: Labels) -> Series:
        """Called once for each series."""
        made: Total | Peak | Buckets = (
            Total()
            if metric.kind == "counter"
            else Peak(metric.lasts)
            if metric.kind == "gauge"
            else Buckets(metric.buckets)
        )
        return self._totals.setdefault(metric, {}).setdefault(labels, made)

    def points(self, metric: Metric) -> list[Point]:
        if metric.from_ledger:
            return [Point(labels, value) for labels, value in self.read_gauge(metric)]
        if metric.is_live:  # it lapses in 10 to 15 s, so that a worker that has died has no calls in flight
            lapses_at = time.time() // 5 * 5 + 15
            return [Point(labels, value, lapses_at=lapses_at) for labels, value in self.read_gauge(metric)]
        series = self._totals.get(metric, {}).copy()
        return [point for labels, one in series.items() if (point := one.point(labels)) is not None]

    def refresh(self) -> None:
        """Called now and then, for a route that is never asked for its points."""

    def forget(self) -> None:
        """In a forked child: the parent reports these totals itself."""
        self._totals, self.spenders = {}, Spenders()


def _reset() -> None:
    global _lock
    _lock = threading.RLock()


forks.in_child(_reset)
