"""Metrics through a prometheus_client registry."""

from __future__ import annotations

import functools
import itertools
import math
import os
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.samples import Exemplar
from prometheus_client.utils import floatToGoString

from .. import forks
from .meter import Labels, Meter, Point, Route, Series
from .table import FASTEST_SPENDERS, LABEL_CAPS, METRICS, TENANT, Metric, prometheus_label

if TYPE_CHECKING:
    from opentelemetry.trace import Span

Points = dict[str, list[Point]]
"""By the metric's name."""


class ScrapeRoute(Route):
    """A collector that reads the totals when it is scraped."""

    def __init__(self) -> None:
        super().__init__()
        self.totals: Callable[[], Points] = self.snapshot
        """What a scrape shows. A shared port replaces it with the sum over its workers."""
        self.handed_over: dict[object, bytes] = {}
        """The totals that stayed in the sum of each shared port that this process has left."""

    def forget(self) -> None:
        super().forget()
        self.handed_over.clear()

    def snapshot(self) -> Points:
        return {metric.name: self.points(metric) for metric in METRICS if not metric.from_ledger}

    def describe(self) -> list[Family]:
        return [_family(metric) for metric in METRICS]

    def collect(self) -> Iterator[Family]:
        totals = self.totals()
        for metric in METRICS:
            family, name = _family(metric), metric.prometheus_name
            label_names = [prometheus_label(label) for label in metric.labels]
            bounds = [*map(floatToGoString, metric.buckets), "+Inf"]
            for point in self.points(metric) if metric.from_ledger else totals[metric.name]:
                labels = {label: value for label, value in zip(label_names, point.labels, strict=True) if value}
                if metric.kind != "histogram":
                    family.add_sample(name, labels, point.value)
                    continue
                for bucket, count in enumerate(itertools.accumulate(point.counts)):
                    seen = point.exemplars.get(bucket)
                    ids = {"trace_id": seen.trace_id, "span_id": seen.span_id} if seen else {}
                    exemplar = Exemplar(ids, seen.value, seen.at) if seen else None
                    family.add_sample(f"{name}_bucket", {**labels, "le": bounds[bucket]}, count, exemplar=exemplar)
                family.add_sample(f"{name}_count", labels, sum(point.counts))
                family.add_sample(f"{name}_sum", labels, point.value)
            yield family


def _family(metric: Metric) -> Family:
    return Family(metric.prometheus_name.removesuffix("_total"), metric.description, metric.kind)


class _Child:
    def __init__(self, record: Callable[[float], None]) -> None:
        self._record = record

    def add(self, value: float, span: Span | None) -> None:
        with forks.held_off:
            self._record(value)


class MultiprocessRoute(Route):
    """For an application in prometheus_client's multiprocess mode, whose endpoint reads files and no collectors.

    The metrics are in no registry: beside a `MultiProcessCollector`, each would be served twice. Every write in
    that mode takes one hidden lock, so none may be under way at a fork.
    """

    def __init__(self) -> None:
        super().__init__()
        self._families: dict[Metric, Any] = {}
        self._spenders: set[Labels] = set()
        self._shown: set[tuple[Metric, Labels]] = set()
        for metric in METRICS:
            common = metric.prometheus_name, metric.description, [prometheus_label(name) for name in metric.labels]
            if metric.kind == "counter":
                self._families[metric] = Counter(*common, registry=None)
            elif metric.kind == "histogram":
                self._families[metric] = Histogram(*common, registry=None, buckets=metric.buckets)
            else:
                self._families[metric] = Gauge(*common, registry=None, multiprocess_mode=_mode(metric))

    def series(self, metric: Metric, labels: Labels) -> Series:
        if metric.kind == "gauge":
            return super().series(metric, labels)
        with forks.held_off:
            child = self._families[metric].labels(*labels)
        return _Child(child.inc if metric.kind == "counter" else child.observe)

    def refresh(self) -> None:
        """That mode cannot remove a series, so one that has gone is set to 0, or to NaN where 0 would be news."""
        values = {(m, point.labels): point.value for m in METRICS if m.kind == "gauge" for point in self.points(m)}
        values = {series: value for series, value in values.items() if self._is_worth_a_series(*series, value)}
        gone = {(metric, labels): math.nan if metric.from_ledger else 0.0 for metric, labels in self._shown}
        for (metric, labels), value in (gone | values).items():
            with forks.held_off:
                (self._families[metric].labels(*labels) if labels else self._families[metric]).set(value)
        self._shown = set(values)

    def _is_worth_a_series(self, metric: Metric, labels: Labels, value: float) -> bool:
        """Sooner or later every tenant is among the fastest spenders, and here its series would stay."""
        if metric is not FASTEST_SPENDERS:
            return True
        if len(self._spenders) < LABEL_CAPS[TENANT]:
            self._spenders.add(labels)
        return labels in self._spenders or value >= 1


def _mode(metric: Metric) -> Any:
    if metric.from_ledger:
        return "livemostrecent"
    return f"live{metric.combined_by}" if metric.lasts or metric.is_live else "max"


_meters: weakref.WeakKeyDictionary[CollectorRegistry, Meter] = weakref.WeakKeyDictionary()


def meter_for(registry: CollectorRegistry, own_port: bool) -> Meter:
    if registry not in _meters:
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ and not own_port:
            _meters[registry] = _multiprocess_meter()
        else:
            registry.register(route := ScrapeRoute())
            _meters[registry] = Meter(route)
    return _meters[registry]


@functools.cache
def _multiprocess_meter() -> Meter:
    """One for the process, whatever the registry: two would overwrite each other in its files."""
    return Meter(MultiprocessRoute())
