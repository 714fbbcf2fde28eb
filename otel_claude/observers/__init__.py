"""What is made of the engine's reports: spans, metrics, costs, findings, the log and the run record."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeVarTuple

from opentelemetry.metrics import get_meter_provider
from opentelemetry.trace import get_tracer_provider

from .. import background, housekeeping
from ..faults import report_fault
from ..telemetry.meter import Meter
from . import log
from .costs import Costs
from .findings import Findings
from .metrics import Metrics
from .record import Record
from .spans import Spans

Args = TypeVarTuple("Args")


class Observers:
    """The engine's `Observer` and its `Tracing`. This is who hears of what, and in which order."""

    def __init__(self, spans: Spans, meter: Meter, record: Record | None) -> None:
        counts, findings = Metrics(meter), Findings(meter)
        costs = Costs(meter, findings)
        self.attempt_ended = _each(spans.attempt_ended, counts.attempt_ended, costs.attempt_ended, findings.in_attempt)
        self.turn_ended = _each(spans.turn_ended, counts.turn_ended, record.turn_ended if record else None)
        self.tools_ended = _each(
            spans.tools_ended, counts.tools_ended, findings.in_tools, record.tools_ended if record else None
        )
        self.run_ended = _each(spans.run_ended, counts.run_ended, log.run_ended, record.run_ended if record else None)
        self.stopped = _each(spans.stopped, counts.stopped, log.stopped, record.stopped if record else None)
        self.charged = _each(costs.charged, record.charged if record else None)

        self.begin_run = _each(spans.begin_run)
        self.begin_turn = _each(self._keep_up, spans.begin_turn)
        self.begin_chat = _each(spans.begin_chat)
        self.show_hold = _each(spans.show_hold)
        self.begin_tool = _each(spans.begin_tool)
        self.trace_id = spans.trace_id
        self._seen: object = None

    def _keep_up(self, *_: object) -> None:
        """Start our thread at the first call, and keep our exit handler ahead of the providers' own.

        After `instrument()`, an application may set its global providers, or fork.
        """
        now = os.getpid(), get_tracer_provider(), get_meter_provider()
        if now != self._seen:
            self._seen = now
            background.start()
            housekeeping.finish_at_exit()


def _each(*methods: Callable[[*Args], None] | None) -> Callable[[*Args], None]:
    """A fault in one of them is logged once, and reaches neither the others nor the engine."""
    present = [method for method in methods if method is not None]

    def call(*args: *Args) -> None:
        for method in present:
            try:
                method(*args)
            except Exception as error:
                report_fault(method.__qualname__, error)

    return call
