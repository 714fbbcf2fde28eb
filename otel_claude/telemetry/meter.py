"""Records points, and keeps the number of series bounded.

A series is a plain running total, which costs a call almost nothing. It is read when metrics are collected.
"""

from __future__ import annotations

import hashlib
import math
import threading
import time
import weakref
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct

from .. import forks
from .table import LABEL_CAPS, METRICS, MOST_SERIES, MOST_UNDECLARED_TOOLS, OTHER, TOOL, Metric

if TYPE_CHECKING:
    from opentelemetry.trace import Span, SpanContext

Labels = tuple[str, ...]
"""Values, in the order of the metric's labels. An empty one is left out."""

_EXEMPLAR_SECONDS = 1  # a scrape takes one for each bucket, and they come less often than this
_MINUTES, _MOST_TENANTS = 5, 10_000
_LONGEST_LABEL = 128
_lock = threading.RLock()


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


Snapshot = dict[str, list[Point]]
"""By the metric's name."""


class Series:
    def add(self, value: float, span: Span | None = None) -> None:
        """`span` becomes a histogram's exemplar."""
        raise NotImplementedError

    def point(self, labels: Labels) -> Point | None:
        """`None` if it has lapsed, or if a library keeps it."""
        return None


class Total(Series):
    def __init__(self) -> None:
        self._value: float = 0

    def add(self, value: float, span: Span | None = None) -> None:
        with _lock:
            self._value += value

    def point(self, labels: Labels) -> Point | None:
        return Point(labels, self._value)


class Peak(Series):
    """The largest value of this period and the one before; with no period, of all time."""

    def __init__(self, period: float | None) -> None:
        self._period = period or 1e18
        self._peaks: dict[float, float] = {}

    def add(self, value: float, span: Span | None = None) -> None:
        now = time.time() // self._period
        if value > self._peaks.get(now, -1):
            with _lock:
                self._peaks = {now - 1: self._peaks.get(now - 1, -1), now: max(value, self._peaks.get(now, -1))}

    def point(self, labels: Labels) -> Point | None:
        now, peaks = time.time() // self._period, self._peaks
        value, period = max((peaks.get(period, -1), period) for period in (now, now - 1))
        return None if value < 0 else Point(labels, value, lapses_at=(period + 2) * self._period)


class Buckets(Series):
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0
        self._latest: dict[int, tuple[SpanContext, float, float]] = {}

    def add(self, value: float, span: Span | None = None) -> None:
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


class Family(dict[Labels, Series]):
    """The series of one metric. Looking up labels that it lacks gives a new series, or the one that they fold into."""

    def __init__(self, find: Callable[[Labels], Series]) -> None:
        self._find = find

    def __missing__(self, labels: Labels) -> Series:
        return self._find(labels)


class Meter:
    """Keeps the totals, which are added to as `meter.series[metric][labels].add(value)`.

    A subclass hands them to its library.
    """

    def __init__(self) -> None:
        self.start_afresh()
        _meters.add(self)

    def undeclared_tool(self, name: str) -> str:
        """Names that a model makes up have a cap of their own, so that they cannot crowd out the real tools."""
        name = label_text(name)
        if name and name not in self._seen[TOOL] and name not in self._undeclared:
            if len(self._undeclared) >= MOST_UNDECLARED_TOOLS:
                return OTHER
            self._undeclared.add(name)
        return name

    def folded(self, metric: Metric, labels: Labels) -> Labels:
        with _lock:
            return tuple(self._fold(name, value) for name, value in zip(metric.labels, labels, strict=True))

    def recorded(self) -> Snapshot:
        return {
            metric.name: [point for labels, one in series.copy().items() if (point := one.point(labels))]
            for metric, series in self.series.items()
        }

    def tick(self) -> None:
        """For a meter that is never asked for its points."""

    def _new_series(self, metric: Metric, labels: Labels) -> Series:
        if metric.kind == "counter":
            return Total()
        return Peak(metric.lasts) if metric.kind == "gauge" else Buckets(metric.buckets)

    def _bind(self, metric: Metric, labels: Labels) -> Series:
        with _lock:
            bound, kept = self.series[metric], self.folded(metric, labels)
            if kept not in bound and len(bound) >= MOST_SERIES:
                kept = tuple(OTHER if n in LABEL_CAPS and v else v for n, v in zip(metric.labels, kept, strict=True))
            if kept not in bound:
                bound[kept] = self._new_series(metric, kept)
            return bound[kept]

    def _fold(self, name: str, value: str) -> str:
        seen = self._seen.get(name)
        if seen is None or not value:
            return value
        value = label_text(value)
        if value not in seen and len(seen) >= LABEL_CAPS[name]:
            return OTHER
        seen.add(value)
        return value

    def start_afresh(self) -> None:
        """Also in a forked child, whose parent reports the totals so far itself."""
        self.series = {metric: Family(partial(self._bind, metric)) for metric in METRICS}
        self._seen: dict[str, set[str]] = {name: set() for name in LABEL_CAPS}
        self._undeclared: set[str] = set()
        self.spenders = Spenders()


def label_text(value: str) -> str:
    """Valid UTF-8 of a bounded length, and still different for different values."""
    if not value.isascii():
        value = value.encode(errors="backslashreplace").decode()
    if len(value) > _LONGEST_LABEL:
        value = f"{value[: _LONGEST_LABEL - 9]}#{hashlib.sha256(value.encode()).hexdigest()[:8]}"
    return value


_meters: weakref.WeakSet[Meter] = weakref.WeakSet()


def _drop_inherited_totals() -> None:
    global _lock
    _lock = threading.RLock()
    for meter in list(_meters):
        meter.start_afresh()


forks.in_child(_drop_inherited_totals)
