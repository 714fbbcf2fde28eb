"""The gauges that are read at collection: from the ledger, and from what the engine is doing."""

from __future__ import annotations

import heapq
import time
from collections.abc import Callable, Iterator

from ..engine import activity
from ..engine.setup import installed
from ..faults import contained
from ..ledger.accounts import Accounts
from ..ledger.budgets import Balance, shown_key
from ..pricing import NANO
from . import table
from .meter import Labels, Meter, Reader, label_text

_Points = Iterator[tuple[Labels, float]]
_MANY, _REUSED_SECONDS = 100, 2


def reader(meter: Meter) -> Reader:
    now = _recent_activity()

    @contained
    def read(metric: table.Metric) -> dict[Labels, float]:
        if metric.from_ledger:
            accounts = installed.active.accounts if installed.active else None
            return {} if accounts is None else dict(_of_ledger(accounts, metric))
        if metric is table.FASTEST_SPENDERS:
            return _fastest_spenders(meter)
        values: dict[Labels, list[float]] = {}
        for labels, value in _of_activity(meter, now(), metric):
            values.setdefault(meter.folded(metric, labels), []).append(value)
        return {labels: table.COMBINE[metric.combined_by](found) for labels, found in values.items()}

    return lambda metric: (read(metric) or {}).items()


def _recent_activity() -> Callable[[], activity.Activity]:
    """Each gauge asks, and a shared port collects twice a second. So one look at many runs serves for a while."""
    kept: activity.Activity | None = None
    until = 0.0

    def now() -> activity.Activity:
        nonlocal kept, until
        if (found := kept) is None or time.monotonic() > until:
            found = activity.now()
            kept = found if len(found.runs) + len(found.calls) > _MANY else None
            until = time.monotonic() + _REUSED_SECONDS
        return found

    return now


def _of_ledger(accounts: Accounts, metric: table.Metric) -> _Points:
    balances = accounts.fullest()
    if metric is table.STORE_UP:
        yield (), 0 if accounts.ledger.down else 1
        return
    for balance in balances:
        if (value := _value(balance, metric)) is not None:
            yield (label_text(balance.budget), label_text(shown_key(balance.key) or ""), balance.unit), value


def _value(balance: Balance, metric: table.Metric) -> float | None:
    return {
        table.BUDGET_SPENT: balance.spent,
        table.BUDGET_HELD: balance.held,
        table.BUDGET_LIMIT: balance.limit,
        table.BUDGET_REFUSED: balance.refused,
        table.BUDGET_RESET: balance.resets_at.timestamp() if balance.resets_at else None,
    }[metric]


def _of_activity(meter: Meter, now: activity.Activity, metric: table.Metric) -> _Points:
    if metric is table.RUNS_IN_FLIGHT:
        for run in now.runs:
            yield (run.name or table.UNNAMED,), 1
    elif metric in (table.TOOLS_IN_FLIGHT, table.OLDEST_TOOL):
        for tool in now.tools:
            name = tool.name if tool.is_declared else meter.undeclared_tool(tool.name)
            yield (name, tool.run.name or table.UNNAMED, tool.state), tool.seconds if metric.unit == "s" else 1
    elif metric in (table.RATE_LIMIT, table.RATE_LIMIT_REMAINING):
        for one in activity.rate_limits(installed.active) if installed.active else ():
            yield (one.model, one.kind), one.limit if metric is table.RATE_LIMIT else one.remaining
    else:
        for call in now.calls:
            values = {table.CALLS_IN_FLIGHT: 1, table.OLDEST_CALL: call.seconds, table.LONGEST_SILENCE: call.silence}
            yield (call.model, call.run.name or table.UNNAMED, call.state), values[metric]


def _fastest_spenders(meter: Meter) -> dict[Labels, float]:
    spent = meter.route.spenders.totals()
    for run, nano in activity.being_written():
        if run.tenant:
            spent[run.tenant] += nano
    fastest = heapq.nlargest(table.MOST_SPENDERS, spent, key=spent.__getitem__)
    return {(label_text(tenant),): spent[tenant] / NANO for tenant in fastest}
