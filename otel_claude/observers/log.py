"""The lines that runs and stops leave in the log."""

from __future__ import annotations

import logging

from ..engine.reports import WARN, WRAP_UP, Names, RunReport, StopReport
from ..faults import log
from ..ledger.caps import describe
from ..ledger.units import TOKENS, USD
from ..telemetry.meter import label_text
from ..telemetry.table import UNNAMED

_ACTIONS = {WARN: " goes on, as on_limit is 'warn'. Otherwise", WRAP_UP: " is wrapping up"}


def run_ended(totals: RunReport) -> None:
    if totals.endings == 1 and totals.has_tools and log.isEnabledFor(logging.INFO):
        stopped = f", stopped by {totals.stopped_by}" if totals.stopped_by else ""
        spent = describe(TOKENS, totals.spent[TOKENS]), describe(USD, totals.spent[USD])
        seconds = max(0, totals.active_at - totals.run.started_at) / 1e9
        message = "Run %r: %d turns, %d tool calls, %s, %s, %.2f s%s"
        log.info(message, name(totals.run.names), totals.turns, totals.tool_calls, *spent, seconds, stopped)


def stopped(report: StopReport) -> None:
    if report.is_first:
        log.warning("Run %r%s: %s", name(report.owner), _ACTIONS.get(report.action, ""), report.stop.text)


def name(names: Names) -> str:
    return label_text(names.agent or UNNAMED)
