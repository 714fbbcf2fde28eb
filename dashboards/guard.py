"""The Guard dashboard: what is in flight, how full the budgets are, what was stopped, and what was found."""

from __future__ import annotations

from grafana_foundation_sdk.builders.dashboard import Dashboard

from otel_claude.observers.findings import FIXES
from otel_claude.telemetry import table

from . import board as filters
from . import panels, recording
from .board import Board
from .panels import AGO, COUNT, DOLLARS, FULLNESS, SECONDS, SHARE, Column, events, legend, lines, listing, number, words
from .promql import AGENT, JOB, MODEL, RANGE, RAW_LABELS, STEP, TOOL, Series

_ACCOUNT = {JOB: "Service", "budget": "Budget", "key": "Key", "unit": "Unit"}
_STOP = {AGENT: "Agent", "reason": "Reason", "action": "Action", "budget": "Budget"}
_AGENT, _MODEL, _TOOL = (RAW_LABELS[label] for label in (AGENT, MODEL, TOOL))
_HUNG: panels.Levels = ((None, "text"), (60, "orange"), (300, "red"))
_MADE, _WARNED = 'action!="warn"', 'action="warn"'
_STORE_WORDS = words({"0": "Down", "1": "Up"})


def dashboard() -> Dashboard:
    about = "What is in flight, how full the budgets are, which runs were stopped, and which pitfalls were found."
    board = Board("Guard", about, (filters.AGENT, filters.MODEL, filters.BUDGET), traces=True)
    for section in (_headlines, _now, _budgets, _stops, _holds, _warning_signs):
        section(board)
    return board.dashboard


def _headlines(board: Board) -> None:
    def count(title: str, description: str, series: Series, colour: str) -> panels.Panel:
        levels = ((None, "green"), (0.5, colour))
        return number(title, description, board.or_zero(series.total(RANGE)), COUNT, levels).decimals(0)

    stops = board.series(table.STOPS)
    board.line(
        4,
        number("Fullest budget", "The share of its limit that is spent, now.", _used(board), SHARE, FULLNESS).no_value(
            "No budgets"
        ),
        count("Stops", "Calls refused and loops wrapped up in the time range.", stops.where(_MADE), "red"),
        count("Would have stopped", "Stops not made because on_limit is warn.", stops.where(_WARNED), "orange"),
        number(
            "Fullest context",
            "The largest share of a model's window that a prompt used in the time range.",
            board.series(table.CONTEXT_USED).peak(RANGE),
            SHARE,
            FULLNESS,
        ),
        count("Findings", "Known pitfalls seen in the time range.", board.series(table.FINDINGS), "orange"),
        number(
            "Budget store",
            "Down if any process cannot reach it, now.",
            board.series(table.STORE_UP).now("min"),
            "none",
            ((None, "red"), (1, "green")),
        )
        .mappings(_STORE_WORDS)
        .no_value("No budgets"),
    )


def _now(board: Board) -> None:
    def over_workers(metric: table.Metric, *by: str) -> str:
        return board.series(metric).now(metric.combined_by, *by)

    call, tool = (AGENT, MODEL, "state"), (AGENT, TOOL, "state")
    remaining, limit = board.series(table.RATE_LIMIT_REMAINING), board.series(table.RATE_LIMIT)
    spenders = f"topk(10, {over_workers(table.FASTEST_SPENDERS, table.TENANT)} > 0)"
    board.heading("Now")
    board.line(
        7,
        listing(
            "Calls in flight",
            "A call is sent, or waiting for a hold. Silence is the longest that one has now had no bytes.",
            {_AGENT: "Agent", _MODEL: "Model", "state": "State"},
            [
                Column("Calls", over_workers(table.CALLS_IN_FLIGHT, *call), COUNT),
                Column("Oldest", over_workers(table.OLDEST_CALL, *call), SECONDS),
                Column("Silence", over_workers(table.LONGEST_SILENCE, *call), SECONDS, _HUNG),
            ],
            sort_by="Silence",
        ),
        listing(
            "Tools in flight",
            "A call is running, delegating to a sub-agent, or unanswered, where we cannot see whether it runs.",
            {_AGENT: "Agent", _TOOL: "Tool", "state": "State"},
            [
                Column("Calls", over_workers(table.TOOLS_IN_FLIGHT, *tool), COUNT),
                Column("Oldest", over_workers(table.OLDEST_TOOL, *tool), SECONDS, _HUNG),
            ],
            sort_by="Oldest",
        ),
    )
    board.line(
        8,
        panels.stacked(
            "Runs in flight",
            "By agent. To list them, use otel-claude top.",
            {legend(_AGENT): over_workers(table.RUNS_IN_FLIGHT, AGENT)},
            COUNT,
        ).decimals(0),
        listing(
            "Fastest spenders",
            "The ten tenants that have spent the most in the last 4 to 5 minutes, however many tenants there are.",
            {table.TENANT: "Tenant"},
            [Column("Spend", spenders, DOLLARS, bar=True, settings={"decimals": 2})],
            sort_by="Spend",
        ),
        lines(
            "Rate limits left",
            "The least share of each of Anthropic's limits that any worker was last told is left.",
            {legend(_MODEL, "kind"): remaining.aggregate("min", f"{remaining}\n/ ({limit} > 0)", MODEL, "kind")},
            SHARE,
        ).max(1),
    )


def _budgets(board: Board) -> None:
    def account(metric: table.Metric) -> str:
        return board.series(metric).now("max", *_ACCOUNT)  # every process reports the same account

    used = _used(board, *_ACCOUNT)
    recorded = f"{recording.BUDGET_USED}{{{filters.SERVICE.matcher}, {filters.BUDGET.matcher}}}"
    fullest = f"topk(10, max by (budget, key, unit) (max_over_time({recorded}[{STEP}])))"
    board.heading("Budgets and stops")
    board.line(
        8,
        listing(
            "Budgets",
            "Now, from the ledger: the 100 fullest keys of each. Calls are refused before 100%, once they do not fit.",
            _ACCOUNT,
            [
                Column("Used", used, SHARE, FULLNESS, bar=True, settings={"custom.width": 170}),
                Column("Spent", account(table.BUDGET_SPENT)),
                Column("Held", account(table.BUDGET_HELD)),
                Column("Limit", account(table.BUDGET_LIMIT)),
                Column("Refused", account(table.BUDGET_REFUSED), COUNT),
                Column("Resets", f"1000 * {account(table.BUDGET_RESET)}", AGO),
            ],
            sort_by="Used",
        ),
        lines(
            "Budget use",
            "The ten fullest at each moment. The alert is at the dashed line.",
            {legend("budget", "key", "unit"): fullest},
            SHARE,
            mark=0.8,
        ).axis_soft_max(1),
        widths=(16, 8),
    )


def _stops(board: Board) -> None:
    stops = board.series(table.STOPS)
    latest = board.series(table.LAST_STOP).peak(RANGE, *_STOP)
    board.line(
        8,
        listing(
            "What was stopped",
            "In the time range. The reason is the limit's name. The action warn means that the run went on.",
            _STOP,
            [
                Column("Stops", f"{stops.total(RANGE, *_STOP)} > 0", COUNT, bar=True),
                Column("Latest", f"1000 * ({latest} > time() - $__range_s)", AGO),
            ],
            sort_by="Latest",
        ),
        events(
            "Stops by reason",
            "Calls refused and loops wrapped up.",
            {legend("reason"): stops.where(_MADE).total(STEP, "reason")},
        ),
        widths=(16, 8),
    )
    board.line(
        8,
        panels.traces(
            "Stopped runs",
            "The latest 20 traces of the time range.",
            '{ span.otel_claude.run.stopped_by != "" } | select(span.gen_ai.agent.name, span.otel_claude.run.cost.usd)',
        ),
        events(
            "Stops that warn would have made",
            "The runs went on, because on_limit is warn.",
            {legend("reason"): stops.where(_WARNED).total(STEP, "reason")},
        ),
        widths=(16, 8),
    )


def _holds(board: Board) -> None:
    waits = board.series(table.HOLD_WAIT)
    board.heading("What the caps did")
    board.line(
        8,
        panels.stacked(
            "Time waited for holds",
            "The seconds that calls spent waiting for one another, because little of a cap was free.",
            {legend(AGENT): waits.sum.total(STEP, AGENT)},
            SECONDS,
        ),
        events(
            "Lowered max_tokens",
            "A share costs nothing unless a reply reaches it. With cap, the request asked for more than was unspent.",
            {legend("reason"): board.series(table.LOWERED).total(STEP, "reason")},
        ),
        events(
            "Replies asked for again",
            "They reached their share, and were dropped. The caller saw only the second.",
            {legend(AGENT): board.series(table.REPEATS).total(STEP, AGENT)},
        ),
        panels.stacked(
            "Cost of dropped replies",
            "If this is large, raise the cap or stream those calls.",
            {legend(AGENT): board.series(table.REPEAT_COST).total(STEP, AGENT)},
            DOLLARS,
        ),
    )


def _warning_signs(board: Board) -> None:
    runs = f"{board.series(table.FINDINGS).total(RANGE, 'code', TOOL, AGENT)} > 0"
    findings = listing(
        "Findings and their fixes",
        "Known pitfalls seen in the time range, each once for a run.",
        {"code": "Finding", AGENT: "Agent", TOOL: "Tool", "fix": "Fix"},
        [Column("Runs", f'label_replace({runs}, "fix", "$1", "code", "(.*)")', COUNT, settings={"custom.width": 80})],
        sort_by="Runs",
    )
    panels.configure(findings, "Fix", {"mappings": words(FIXES)})
    for heading in ("Finding", "Agent", "Tool"):
        panels.configure(findings, heading, {"custom.width": 180})
    board.heading("Warning signs")
    board.line(9, findings)
    board.line(
        8,
        lines(
            "Context use",
            "The largest share of the model's window that a recent prompt used. The alert is at the dashed line.",
            {legend(AGENT, MODEL): board.series(table.CONTEXT_USED).peak(STEP, AGENT, MODEL)},
            SHARE,
            mark=0.8,
        ).axis_soft_max(1),
        lines(
            "Store health",
            "Down while any of a service's processes cannot reach the budget store.",
            {legend(JOB): board.series(table.STORE_UP).now("min", JOB)},
            "none",
        )
        .max(1)
        .decimals(0)
        .fill_opacity(20)
        .mappings(_STORE_WORDS),
        widths=(16, 8),
    )


def _used(board: Board, *by: str) -> str:
    return recording.budget_used(board.series(table.BUDGET_SPENT), board.series(table.BUDGET_LIMIT), *by)
