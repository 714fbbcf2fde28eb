"""The gauges that are read at collection: from the ledger, and from what the engine is doing."""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Iterator

from ..engine import activity
from ..engine.setup import installed
from ..faults import report_fault
from ..ledger.budgets import shown_key
from ..pricing import NANO
from . import table
from .meter import Labels, Meter, Point, Snapshot, label_text

_Readings = Iterator[tuple[table.Metric, float | None, Labels]]


def of_process(meter: Meter) -> Snapshot:
    """With all that it has recorded. Its gauges lapse in 10 to 15 s, so that a dead worker has no calls in flight."""
    return meter.recorded() | _snapshot(_activity(meter), time.time() // 5 * 5 + 15)


def of_ledger() -> Snapshot:
    return _snapshot(_balances(), float("inf"))


def _snapshot(readings: _Readings, lapses_at: float) -> Snapshot:
    series: dict[tuple[table.Metric, Labels], list[float]] = defaultdict(list)
    try:
        for metric, value, labels in readings:
            if value is not None:
                series[metric, labels].append(value)
    except Exception as error:
        report_fault("Reading a gauge", error)
    found: Snapshot = {}
    for (metric, labels), values in series.items():
        point = Point(labels, table.COMBINE[metric.combined_by](values), lapses_at=lapses_at)
        found.setdefault(metric.name, []).append(point)
    return found


def _balances() -> _Readings:
    if (setup := installed.active) is None or setup.accounts is None:
        return
    for balance in setup.accounts.fullest():
        labels = label_text(balance.budget), label_text(shown_key(balance.key) or ""), balance.unit
        yield table.BUDGET_SPENT, balance.spent, labels
        yield table.BUDGET_HELD, balance.held, labels
        yield table.BUDGET_LIMIT, balance.limit, labels
        yield table.BUDGET_REFUSED, balance.refused, labels
        yield table.BUDGET_RESET, balance.resets_at.timestamp() if balance.resets_at else None, labels
    yield table.STORE_UP, 0 if setup.accounts.ledger.down else 1, ()


def _activity(meter: Meter) -> _Readings:
    now, folded = activity.now(), functools.cache(meter.folded)
    for run in now.runs:
        yield table.RUNS_IN_FLIGHT, 1, folded(table.RUNS_IN_FLIGHT, (run.name or table.UNNAMED,))
    for call in now.calls:
        labels = folded(table.CALLS_IN_FLIGHT, (call.model, call.run.name or table.UNNAMED, call.state))
        yield table.CALLS_IN_FLIGHT, 1, labels
        yield table.OLDEST_CALL, call.seconds, labels
        yield table.LONGEST_SILENCE, call.silence, labels
    for tool in now.tools:
        name = tool.name if tool.is_declared else meter.undeclared_tool(tool.name)
        labels = folded(table.TOOLS_IN_FLIGHT, (name, tool.run.name or table.UNNAMED, tool.state))
        yield table.TOOLS_IN_FLIGHT, 1, labels
        yield table.OLDEST_TOOL, tool.seconds, labels
    for limit in activity.rate_limits(installed.active) if installed.active else ():
        labels = folded(table.RATE_LIMIT, (limit.model, limit.kind))
        yield table.RATE_LIMIT, limit.limit, labels
        yield table.RATE_LIMIT_REMAINING, limit.remaining, labels
    spent = meter.spenders.totals()
    for run, nano in activity.being_written():
        if run.tenant:
            spent[run.tenant] += nano
    for tenant, nano in spent.most_common(table.MOST_SPENDERS):
        yield table.FASTEST_SPENDERS, nano / NANO, (label_text(tenant),)
