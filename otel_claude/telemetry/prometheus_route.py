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
from ..faults import contained
from . import gauges
from .meter import Labels, Meter, Series
from .table import FASTEST_SPENDERS, LABEL_CAPS, METRICS, TENANT, Metric, prometheus_label

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from .port import Workers


class ScrapedMeter(Meter):
    """A collector that reads the totals when it is scraped."""

    workers: Workers | None = None
    """While it is served on a shared port, a scrape shows their sum."""

    def start_afresh(self) -> None:
        super().start_afresh()
        self.handed_over: dict[object, bytes] = {}
        """The totals that stayed in the sum of each shared port that this process has left."""

    def describe(self) -> list[Family]:
        return [_family(metric) for metric in METRICS]

    def collect(self) -> Iterator[Family]:
        totals = (self.workers.totals() if self.workers else gauges.of_process(self)) | gauges.of_ledger()
        for metric in METRICS:
            family, name = _family(metric), metric.prometheus_name
            label_names = [prometheus_label(label) for label in metric.labels]
            bounds = [*map(floatToGoString, metric.buckets), "+Inf"]
            for point in totals[metric.name]:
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


class _Child(Series):
    def __init__(self, record: Callable[[float], None]) -> None:
        self._record = record

    @contained
    def add(self, value: float, span: Span | None = None) -> None:
        with forks.held_off:
            self._record(value)


class MultiprocessMeter(Meter):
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

    def _new_series(self, metric: Metric, labels: Labels) -> Series:
        if metric.kind == "gauge":
            return super()._new_series(metric, labels)
        with forks.held_off:
            child = self._families[metric].labels(*labels)
        return _Child(child.inc if metric.kind == "counter" else child.observe)

    def tick(self) -> None:
        """That mode cannot remove a series, so one that has gone is set to 0, or to NaN where 0 would be news."""
        found = gauges.of_process(self) | gauges.of_ledger()
        values = {
            (metric, point.labels): point.value
            for metric in METRICS
            for point in found[metric.name]
            if metric is not FASTEST_SPENDERS or self._is_worth_a_series(point.labels, point.value)
        }
        gone = {(metric, labels): math.nan if metric.from_ledger else 0.0 for metric, labels in self._shown}
        for (metric, labels), value in (gone | values).items():
            with forks.held_off:
                (self._families[metric].labels(*labels) if labels else self._families[metric]).set(value)
        self._shown = set(values)

    def _is_worth_a_series(self, labels: Labels, value: float) -> bool:
        """Sooner or later every tenant is among the fastest spenders, and here its series would stay."""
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
            registry.register(meter := ScrapedMeter())
            _meters[registry] = meter
    return _meters[registry]


_multiprocess_meter = functools.cache(MultiprocessMeter)
"""One for the process, whatever the registry: two would overwrite each other in its files."""
