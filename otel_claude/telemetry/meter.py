"""Records points on a route, and keeps the number of series bounded."""

from __future__ import annotations

import hashlib
import threading
import weakref
from typing import TYPE_CHECKING

from .. import forks
from ..faults import report_fault
from .series import Labels, Route, Series
from .table import LABEL_CAPS, METRICS, MOST_SERIES, MOST_UNDECLARED_TOOLS, OTHER, TOOL, Metric

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_LONGEST_LABEL = 128


class Meter:
    def __init__(self, route: Route) -> None:
        self.route = route
        self._start_afresh()
        _meters.add(self)

    def add(self, metric: Metric, value: float, labels: Labels, span: Span | None = None) -> None:
        """`span` becomes the exemplar. Never raises."""
        try:
            (self._bound[metric].get(labels) or self._bind(metric, labels)).add(value, span)
        except Exception as error:
            report_fault("Recording a metric", error)

    def undeclared_tool(self, name: str) -> str:
        """Names that a model makes up have a cap of their own, so that they cannot crowd out the real tools."""
        name = label_text(name)
        if name and name not in self._seen[TOOL] and name not in self._undeclared:
            if len(self._undeclared) >= MOST_UNDECLARED_TOOLS:
                return OTHER
            self._undeclared.add(name)
        return name

    def folded(self, metric: Metric, labels: Labels) -> Labels:
        with self._lock:
            return tuple(self._fold(name, value) for name, value in zip(metric.labels, labels, strict=True))

    def _bind(self, metric: Metric, labels: Labels) -> Series:
        with self._lock:
            bound, kept = self._bound[metric], self.folded(metric, labels)
            if kept not in bound and len(bound) >= MOST_SERIES:
                kept = tuple(OTHER if n in LABEL_CAPS and v else v for n, v in zip(metric.labels, kept, strict=True))
            if kept not in bound:
                bound[kept] = self.route.series(metric, kept)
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

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._bound: dict[Metric, dict[Labels, Series]] = {metric: {} for metric in METRICS}
        self._seen: dict[str, set[str]] = {name: set() for name in LABEL_CAPS}
        self._undeclared: set[str] = set()


def label_text(value: str) -> str:
    """Valid UTF-8 of a bounded length, and still different for different values."""
    if not value.isascii():
        value = value.encode(errors="backslashreplace").decode()
    if len(value) > _LONGEST_LABEL:
        value = f"{value[: _LONGEST_LABEL - 9]}#{hashlib.sha256(value.encode()).hexdigest()[:8]}"
    return value


_meters: weakref.WeakSet[Meter] = weakref.WeakSet()


def _drop_inherited_totals() -> None:
    for meter in list(_meters):
        meter._start_afresh()
        meter.route.forget()


forks.in_child(_drop_inherited_totals)
