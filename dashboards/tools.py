"""The Tools dashboard: which tool is slow, failing or costly, and how long the chains are."""

from __future__ import annotations

from grafana_foundation_sdk.builders.dashboard import Dashboard

from otel_claude.telemetry import table

from . import board as filters
from . import panels
from .board import Board
from .panels import (
    AMOUNT,
    BYTES,
    COUNT,
    DOLLARS,
    FAILURES,
    SECONDS,
    SHARE,
    Column,
    legend,
    lines,
    listing,
    number,
    percentile,
    stacked,
    worst,
)
from .promql import AGENT, RANGE, STEP, TIMING, TOOL, Series, ratio, share

_MINUTE, _HOUR = 60, 3600
_SLOW: panels.Levels = ((None, "text"), (10, "orange"), (30, "red"))
_EXACT = f'{TIMING}="exact"'
_FAILED = 'outcome="error"'
_TIMED = "Of the calls whose time is exact or inferred."
_SPEND = "A tool's spend is the writing of its calls, and the sending of its calls and results on every later turn."
_ONLY_THIS_TOOL = (
    "/d/otel-claude-tools?var-tool=${__value.raw:percentencode}&${__url_time_range}"
    "&${datasource:queryparam}&${traces:queryparam}&${job:queryparam}&${agent:queryparam}"
)


def dashboard() -> Dashboard:
    about = "Which tool is slow, failing or costly, and how long the chains of calls are."
    board = Board("Tools", about, (filters.AGENT, filters.TOOL), traces=True)
    for section in (_headlines, _each_tool, _latency, _failures, _volume, _runs):
        section(board)
    return board.dashboard


def _headlines(board: Board) -> None:
    calls, duration = board.series(table.TOOL_CALLS), board.series(table.TOOL_DURATION)
    exact = duration.count.where(_EXACT).total(RANGE)
    failing = f"{calls.where(_FAILED).total(RANGE, TOOL)}\n/ {_answered(calls).total(RANGE, TOOL)} > 0"
    board.line(
        4,
        number("Tool calls", "In the time range.", calls.total(RANGE), COUNT).decimals(0),
        number("Failure rate", "Of the calls that were answered.", _failure_rate(calls, RANGE), SHARE, FAILURES),
        worst("Most failing tool", "By its failure rate.", failing, TOOL, SHARE, FAILURES).no_value("None"),
        worst("Slowest tool, P99", _TIMED, duration.quantile(0.99, RANGE, TOOL), TOOL, SECONDS, _SLOW),
        worst("Costliest tool", _SPEND, f"{_spend(board).total(RANGE, TOOL)} > 0", TOOL, DOLLARS, panels.PLAIN),
        number(
            "Timed exactly",
            "The share of answered calls. To raise it, use @otel_claude.tool, tool_call or run_tools.",
            ratio(exact, _answered(calls).total(RANGE)),
            SHARE,
        ).no_value("None"),
        widths=(3, 3, 5, 5, 5, 3),
    )


def _each_tool(board: Board) -> None:
    calls, duration = board.series(table.TOOL_CALLS), board.series(table.TOOL_DURATION)
    called, answered = calls.total(RANGE, TOOL), _answered(calls).total(RANGE, TOOL)
    spend = _spend(board).total(RANGE, TOOL)
    tools = listing(
        "Each tool",
        f"In the time range. {_SPEND} A name filters by it.",
        {TOOL: "Tool"},
        [
            Column("Calls", f"{called} > 0", COUNT, bar=True),
            Column("Failure rate", _failure_rate(calls, RANGE, TOOL), SHARE, FAILURES, settings={"noValue": "0%"}),
            Column("Mean result", ratio(board.series(table.RESULT_BYTES).total(RANGE, TOOL), answered), BYTES),
            Column("Spend", f"{spend} > 0", DOLLARS, bar=True),
            Column("Spend a call", ratio(spend, called), DOLLARS),
        ],
        sort_by="Failure rate",
    )
    times = listing(
        "Latency of each tool",
        f"In the time range. {_TIMED} One that only ran beside others, untimed, is not here.",
        {TOOL: "Tool"},
        [
            Column("Timed exactly", f"{duration.count.where(_EXACT).total(RANGE, TOOL)} > 0", COUNT),
            *(Column(f"P{p}", duration.quantile(p / 100, RANGE, TOOL), SECONDS, _SLOW) for p in (50, 99)),
        ],
        sort_by="P99",
    )
    for panel in (tools, times):
        panels.configure(panel, "Tool", {"links": [{"title": "Only this tool", "url": _ONLY_THIS_TOOL}]})
    board.line(10, tools, times, widths=(15, 9))


def _latency(board: Board) -> None:
    duration = board.series(table.TOOL_DURATION)
    board.line(8, *(percentile("Latency", _TIMED, duration, p, TOOL, SECONDS, exemplars=p == 99) for p in (50, 95, 99)))


def _failures(board: Board) -> None:
    board.line(
        8,
        lines(
            "Failure rate by tool",
            "Of the answered calls of each tool that has failed. The alert is at the dashed line.",
            {legend(TOOL): _failure_rate(board.series(table.TOOL_CALLS), STEP, TOOL)},
            SHARE,
            mark=0.05,
        ).axis_soft_max(0.1),
        panels.traces(
            "Failed tool calls",
            "The latest 20 traces of the time range.",
            '{ span.gen_ai.operation.name = "execute_tool" && status = error }'
            " | select(span.gen_ai.tool.name, span.error.type)",
        ),
        widths=(8, 16),
    )


def _volume(board: Board) -> None:
    calls, timed = board.series(table.TOOL_CALLS), board.series(table.TOOL_DURATION).count
    board.heading("Volume")
    board.line(
        8,
        stacked("Calls per minute", "Whatever their outcome.", {legend(TOOL): calls.per(_MINUTE, TOOL)}, AMOUNT),
        lines(
            "Calls per minute by timing",
            "Inferred is the time between two requests. The untimed rest shared a round, or ran on the server.",
            {legend(TIMING): timed.per(_MINUTE, TIMING), "all answered": _answered(calls).per(_MINUTE)},
            AMOUNT,
        ),
        lines(
            "Largest result",
            "A result is paid for again on every later turn.",
            {legend(TOOL): board.series(table.LARGEST_RESULT).peak(STEP, TOOL)},
            BYTES,
        ),
        stacked("Spend per hour by tool", _SPEND, {legend(TOOL): _spend(board).per(_HOUR, TOOL)}, DOLLARS),
    )


def _runs(board: Board) -> None:
    def p95(title: str, metric: table.Metric, unit: str) -> panels.Panel:
        return percentile(title, "By agent, when the run ends.", board.series(metric), 95, AGENT, unit)

    board.heading("Runs")
    board.line(
        8,
        p95("Tool calls in a run", table.RUN_TOOL_CALLS, COUNT),
        p95("Turns in a run", table.RUN_TURNS, COUNT),
        p95("Time of a run", table.RUN_DURATION, SECONDS),
    )


def _spend(board: Board) -> Series:
    return board.series(table.COST_BY_SOURCE).where(f'{TOOL}!=""')


def _answered(calls: Series) -> Series:
    return calls.where('outcome=~"ok|error"')


def _failure_rate(calls: Series, window: str, *by: str) -> str:
    failed, answered = calls.where(_FAILED).total(window, *by), _answered(calls).total(window, *by)
    return ratio(failed, answered) if by else share(failed, answered)
