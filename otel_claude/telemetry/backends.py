"""Chooses where spans and metrics go, and owns what outlasts one `instrument()` call: exporters and the port."""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING, Any

from opentelemetry import metrics, trace

from ..faults import contained, log
from ..settings import Settings
from . import export, otel_route
from .meter import Meter
from .table import SCOPE

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from .port import Port


class Backends:
    def __init__(self) -> None:
        self._exporters = export.Exporters()
        self._port: Port | None = None
        self._providers: tuple[object, object] = (None, None)
        self._meter: Meter | None = None

    def configure(self, settings: Settings) -> tuple[trace.Tracer, Meter]:
        exporters = self._exporters
        meter = self._scraped_meter(settings)  # the last step that can fail
        app_traces = settings.tracer_provider is not None or exporters.app_has_tracer_provider
        app_meters = settings.meter_provider is not None or exporters.app_has_meter_provider
        if meter is None and not app_meters:
            meter = self._meter_by_standard_variables()
        kinds = [kind for kind, has in (("spans", app_traces), ("metrics", app_meters and meter is None)) if has]
        if settings.otlp_endpoint is not None and kinds:
            log.warning("otlp_endpoint is not used for %s: the application has its own provider.", " or ".join(kinds))
        exporters.send_spans(() if app_traces else export.targets("traces", settings.otlp_endpoint))
        own_meters = exporters.send_metrics(
            () if app_meters or meter else export.targets("metrics", settings.otlp_endpoint)
        )
        meter_provider = settings.meter_provider or own_meters
        self._providers = settings.tracer_provider, meter_provider
        self._meter = meter or otel_route.meter_for(meter_provider or metrics.get_meter_provider())
        return trace.get_tracer(SCOPE, tracer_provider=settings.tracer_provider), self._meter

    @property
    def is_scraped(self) -> bool:
        return self._meter is not None and not isinstance(self._meter, otel_route.OtelMeter)

    def flush(self, timeout: float) -> None:
        self.tick()
        tracers, meters = self._providers
        providers: list[Any] = [tracers or trace.get_tracer_provider(), meters or metrics.get_meter_provider()]
        flushes = [provider.force_flush for provider in providers if hasattr(provider, "force_flush")]
        # On threads, since an exporter may not keep to the time that it is given.
        threads = [threading.Thread(target=contained(f), args=(int(timeout * 1000),), daemon=True) for f in flushes]
        give_up = time.monotonic() + timeout
        for thread in threads:
            try:
                thread.start()
            except RuntimeError:  # at exit
                thread.run()
        for thread in threads:
            if thread.ident is not None:
                thread.join(max(0, give_up - time.monotonic()))

    @contained
    def tick(self) -> None:
        if self._port is not None:
            self._port.tick()
        if self._meter is not None:
            self._meter.tick()

    def forked(self) -> None:
        if self._port is not None:
            self._port.forked()

    def close_port(self) -> None:
        port, self._port = self._port, None
        if port is not None:
            port.close()

    def _scraped_meter(self, settings: Settings) -> Meter | None:
        """`None` unless metrics go through prometheus_client."""
        port, registry, number = self._port, settings.prometheus_registry, settings.prometheus_port
        if number is None and registry is None and (port is None or settings.meter_provider is not None):
            return None
        from prometheus_client import CollectorRegistry

        from . import prometheus_route

        registry = registry or (port.registry if port else CollectorRegistry())
        meter = prometheus_route.meter_for(registry, own_port=number is not None or port is not None)
        address = (settings.prometheus_host, number) if number is not None else port.address if port else None
        if address is not None:
            self._serve(address, registry, meter)
        return meter

    def _meter_by_standard_variables(self) -> Meter | None:
        if (address := export.prometheus_address()) is None:
            return None
        try:
            return self._scraped_meter(Settings(prometheus_host=address[0], prometheus_port=address[1]))
        except OSError as error:  # the variable may be meant for another library, which has the port
            log.warning("OTEL_METRICS_EXPORTER asks for prometheus, but metrics cannot be served: %s", error)
            return None

    def _serve(self, address: tuple[str, int], registry: CollectorRegistry, meter: Meter) -> None:
        from .port import Port
        from .prometheus_route import ScrapedMeter

        old = self._port
        if old is not None and (old.address, old.registry) == (address, registry):
            return
        if not isinstance(meter, ScrapedMeter):
            raise ValueError("prometheus_port cannot serve a registry that is already in multiprocess mode")
        self.close_port()
        new = Port(address, registry, meter)
        try:
            new.open()
        except OSError:
            if old is not None:
                old.open()
                self._port = old
            raise
        self._port = new
