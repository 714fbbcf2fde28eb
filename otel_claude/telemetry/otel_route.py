"""Metrics through an OpenTelemetry meter provider."""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from opentelemetry import metrics, trace

from .. import forks
from ..faults import contained
from . import gauges
from .meter import Labels, Meter, Series, Snapshot
from .table import METRICS, SCOPE, Metric

_LOOKBACK_SECONDS = 300


class _Histogram(Series):
    def __init__(self, instrument: metrics.Histogram, attributes: dict[str, str]) -> None:
        self._record, self._attributes = instrument.record, attributes

    @contained
    def add(self, value: float, span: trace.Span | None = None) -> None:
        self._record(value, self._attributes, None if span is None else trace.set_span_in_context(span))


class OtelMeter(Meter):
    """Only histograms are recorded in the call. Counters and gauges are observed at collection."""

    def __init__(self, provider: metrics.MeterProvider) -> None:
        meter = provider.get_meter(SCOPE)
        self._instruments: dict[Metric, Any] = {}
        super().__init__()
        for metric in METRICS:
            made: object
            if metric.kind == "histogram":
                made = meter.create_histogram(
                    metric.name, metric.unit, metric.description, explicit_bucket_boundaries_advisory=metric.buckets
                )
            else:
                create = getattr(meter, f"create_observable_{metric.kind}")
                made = create(metric.name, [partial(self._observe, metric)], metric.unit, metric.description)
            self._instruments[metric] = made

    def _new_series(self, metric: Metric, labels: Labels) -> Series:
        if metric.kind == "histogram":
            return _Histogram(self._instruments[metric], _attributes(metric, labels))
        return super()._new_series(metric, labels)

    def start_afresh(self) -> None:
        super().start_afresh()
        self._last_seen: dict[Metric, dict[Labels, float]] = {}
        self._unread: Snapshot = {}
        if self._instruments:
            _clear_inherited(list(self._instruments.values()))

    def _observe(self, metric: Metric, _: metrics.CallbackOptions) -> Iterable[metrics.Observation]:
        if (points := self._unread.pop(metric.name, None)) is None:  # the first of a collection reads for them all
            self._unread = gauges.of_process(self) | gauges.of_ledger()
            points = self._unread.pop(metric.name)
        values = {point.labels: point.value for point in points}
        if metric.is_live:  # Prometheus goes on showing a pushed series that has gone, so that is sent as 0 for a while
            now, before = time.monotonic(), self._last_seen.get(metric, {})
            recent = {labels: at for labels, at in before.items() if now - at < _LOOKBACK_SECONDS}
            self._last_seen[metric] = recent | dict.fromkeys(values, now)
            values = dict.fromkeys(recent, 0) | values
        return [metrics.Observation(value, _attributes(metric, labels)) for labels, value in values.items()]


def _attributes(metric: Metric, labels: Labels) -> dict[str, str]:
    return {name: value for name, value in zip(metric.labels, labels, strict=True) if value}


@contained
def _clear_inherited(instruments: list[Any]) -> None:
    """The OpenTelemetry SDK hands a forked child its sums, and the locks of a collection that was under way.

    The child would report the sums again, and hang on the locks. There is no public way to clear either.
    """
    instruments = [getattr(instrument, "_real_instrument", instrument) for instrument in instruments]
    consumer = getattr(instruments[0], "_measurement_consumer", None)
    for reader, storage in consumer._reader_storages.items() if consumer is not None else ():
        forks.renew_locks(consumer, reader, storage)
        matches = storage._instrument_view_instrument_matches
        for instrument in instruments:
            matches.pop(instrument, None)
        for match in itertools.chain(*matches.values()):  # the application's own, which are collected with ours
            for aggregation in match._attributes_aggregation.values():
                forks.renew_locks(aggregation, aggregation._reservoir)
            forks.renew_locks(match)


_meters: dict[int, Meter] = {}
"""By the ID of their provider, since Logfire's cannot be hashed."""
_global_meter: Meter | None = None


def meter_for(provider: metrics.MeterProvider) -> Meter:
    """One for each provider, since the SDK ignores an instrument that is registered again."""
    global _global_meter
    if provider is metrics.get_meter_provider():
        # Instruments made before the application set its provider have since moved to it.
        _global_meter = _global_meter or _meters.get(id(provider)) or OtelMeter(provider)
        return _global_meter
    if id(provider) not in _meters:
        _meters[id(provider)] = OtelMeter(provider)
        weakref.finalize(provider, _meters.pop, id(provider))
    return _meters[id(provider)]
