"""Our own providers, for an application that has none, set up by OpenTelemetry's standard variables."""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from opentelemetry import metrics, trace

from .. import forks
from ..checks import is_url
from ..faults import log_once

if TYPE_CHECKING:
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

_GRPC_PORT = 4317
_PROMETHEUS_PORT = 9464
_PATIENCE_SECONDS = 1.0
_EXPORT_MILLISECONDS = 15_000  # the standard minute would leave a dashboard's rates empty


class Target(NamedTuple):
    kind: Literal["http", "grpc", "console"]
    endpoint: str | None = None
    """`None` leaves it to the exporter, which reads the standard variables."""


def check_endpoint(endpoint: object) -> None:
    if endpoint is not None and not is_url(endpoint):
        raise ValueError("otlp_endpoint must be an http:// or https:// URL, such as http://localhost:4318")


def targets(signal: str, endpoint: str | None) -> tuple[Target, ...]:
    """Every place to which `traces` or `metrics` should be pushed."""
    console = Target("console") if "console" in _exporter_names(signal) else None
    return tuple(filter(None, (target(signal, endpoint), console)))


def target(signal: str, endpoint: str | None) -> Target | None:
    """Where `traces` or `metrics` should go by OTLP, by the argument or by the standard variables."""
    given = endpoint or _variable(_otlp_variable(signal, "ENDPOINT"))
    if not given or "otlp" not in _exporter_names(signal):
        return None
    protocols = _choices(_otlp_variable(signal, "PROTOCOL"), ("grpc", "http/protobuf", "http/json"))
    if "http/json" in protocols:
        log_once("http/json", logging.WARNING, "OpenTelemetry for Python has no http/json, so http/protobuf is used.")
    is_grpc = "grpc" in protocols if protocols else given.rstrip("/").endswith(f":{_GRPC_PORT}")
    if endpoint is None:
        return Target("grpc" if is_grpc else "http")
    base = endpoint.rstrip("/").removesuffix("/v1/traces").removesuffix("/v1/metrics")
    return Target("grpc", base) if is_grpc else Target("http", f"{base}/v1/{signal}")


def prometheus_address() -> tuple[str, int] | None:
    """Where to be scraped, if OTEL_METRICS_EXPORTER asks for that."""
    if "prometheus" not in _exporter_names("metrics"):
        return None
    port = _variable("OTEL_EXPORTER_PROMETHEUS_PORT")
    if port and not (port.isdecimal() and 0 < int(port) < 65536):
        log_once("exporter port", logging.WARNING, "OTEL_EXPORTER_PROMETHEUS_PORT is not a port, so it is ignored.")
        port = ""
    return _variable("OTEL_EXPORTER_PROMETHEUS_HOST") or "127.0.0.1", int(port or _PROMETHEUS_PORT)


def _exporter_names(signal: str) -> list[str]:
    if _variable("OTEL_SDK_DISABLED").lower() == "true":
        return []
    known = ("otlp", "console", "none", *(["prometheus"] if signal == "metrics" else []))
    names = _choices(f"OTEL_{signal.upper()}_EXPORTER", known)
    return [] if "none" in names else names or ["otlp"]


def _otlp_variable(signal: str, setting: str) -> str:
    """The signal's own variable wins over the one for all signals."""
    own = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{setting}"
    return own if _variable(own) else f"OTEL_EXPORTER_OTLP_{setting}"


def _choices(name: str, known: tuple[str, ...]) -> list[str]:
    """As the specification says: case does not matter, and an unknown value is warned of and ignored."""
    values = [value.strip() for value in _variable(name).lower().split(",") if value.strip()]
    for value in set(values).difference(known):
        message = "%s has %.40r, which otel-claude ignores. It knows %s."
        log_once((name, value), logging.WARNING, message, name, value, ", ".join(known))
    return [value for value in values if value in known]


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


class Exporters:
    """Kept over `instrument()` calls, and rebuilt only for a new target."""

    def __init__(self) -> None:
        self._tracers: TracerProvider | None = None
        self._spans: dict[Target, SpanProcessor] = {}
        self._meters: tuple[tuple[Target, ...], MeterProvider] | None = None

    @property
    def app_has_tracer_provider(self) -> bool:
        provider = trace.get_tracer_provider()
        return provider is not self._tracers and not isinstance(provider, trace.ProxyTracerProvider)

    @property
    def app_has_meter_provider(self) -> bool:
        return not type(metrics.get_meter_provider()).__name__.endswith("ProxyMeterProvider")

    def send_spans(self, to: tuple[Target, ...]) -> None:
        """Through the global provider, so that the SDK's spans and those made inside tools go too."""
        for old in self._spans.keys() - to:
            self._spans.pop(old).shutdown()
        for new in set(to) - self._spans.keys():
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            self._spans[new] = BatchSpanProcessor(_exporter(new, "trace", "Span"))
            if self._tracers is None:
                self._tracers = TracerProvider()
                trace.set_tracer_provider(self._tracers)
            self._tracers.add_span_processor(self._spans[new])

    def send_metrics(self, to: tuple[Target, ...]) -> MeterProvider | None:
        if self._meters is not None and self._meters[0] != to:
            self._meters[1].shutdown()
            self._meters = None
        if to and self._meters is None:
            from opentelemetry.sdk.metrics import MeterProvider
            from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

            interval = None if _variable("OTEL_METRIC_EXPORT_INTERVAL") else _EXPORT_MILLISECONDS
            readers = [PeriodicExportingMetricReader(_exporter(one, "metric", "Metric"), interval) for one in to]
            self._meters = to, MeterProvider(readers)
        return self._meters[1] if self._meters else None


def _exporter(to: Target, signal: Literal["trace", "metric"], item: Literal["Span", "Metric"]) -> Any:
    if to.kind == "console":
        module = import_module(f"opentelemetry.sdk.{'trace' if signal == 'trace' else 'metrics'}.export")
        return getattr(module, f"Console{item}Exporter")()
    module = import_module(f"opentelemetry.exporter.otlp.proto.{to.kind}.{signal}_exporter")
    make = partial(getattr(module, f"OTLP{item}Exporter"), endpoint=to.endpoint)
    return GrpcPerProcess(make) if to.kind == "grpc" else PerProcess(make)


# Living through a fork


class PerProcess:
    """Stands in for an exporter, and makes another in a forked child, which must stay off its parent's connection."""

    def __init__(self, make: Callable[[], object]) -> None:
        self._make = make
        self._made = {os.getpid(): make()}  # an inherited one is kept: collecting it could close that connection

    def __getattr__(self, name: str) -> Any:
        return getattr(self._made.get(os.getpid()) or self._made.setdefault(os.getpid(), self._make()), name)


class GrpcPerProcess(PerProcess):
    """gRPC is broken for good in a child that is forked during a call, so a fork waits briefly for an export."""

    def __init__(self, make: Callable[[], object]) -> None:
        super().__init__(make)
        self._exporting = threading.Lock()
        self._began: float | None = None
        _grpc_exporters.add(self)

    def export(self, *args: Any, **kwargs: Any) -> Any:
        with self._exporting:
            self._began = time.monotonic()
            try:
                return self.__getattr__("export")(*args, **kwargs)
            finally:
                self._began = None


_grpc_exporters: weakref.WeakSet[GrpcPerProcess] = weakref.WeakSet()


def _pause_exports() -> Iterator[object]:
    for exporter in list(_grpc_exporters):
        age = time.monotonic() - (exporter._began or time.monotonic())
        if exporter._exporting.acquire(timeout=max(0, _PATIENCE_SECONDS - age)):
            yield exporter._exporting


forks.hold_across(_pause_exports)
forks.in_child(lambda: forks.renew_locks(*_grpc_exporters))
