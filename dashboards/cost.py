"""The Cost dashboard: what is costing money, and how the API is doing."""

from __future__ import annotations

from grafana_foundation_sdk.builders.dashboard import Dashboard

from otel_claude.telemetry import table

from . import board as filters
from .board import Board
from .panels import (
    AMOUNT,
    COUNT,
    DOLLARS,
    FAILURES,
    SECONDS,
    SHARE,
    Column,
    events,
    legend,
    lines,
    listing,
    number,
    percentile,
    stacked,
)
from .promql import AGENT, ERROR, MODEL, RANGE, RESPONSE_MODEL, STEP, named, ratio, share

_MINUTE, _HOUR = 60, 3600
_NOT_LIST_PRICE = 'basis!="list"'
_CACHE_HITS = "The share of input tokens read from the cache."
_FAILED = f'{ERROR}!=""'


def dashboard() -> Dashboard:
    board = Board(
        "Cost", "What Claude calls cost, who spends it, and how the API does.", (filters.AGENT, filters.MODEL)
    )
    for section in (_headlines, _spenders, _sources, _runs, _tokens, _api):
        section(board)
    return board.dashboard


def _headlines(board: Board) -> None:
    cost, attempts = board.series(table.COST), board.series(table.ATTEMPTS)
    read, sent = board.series(table.CACHE_READ_TOKENS), board.series(table.INPUT_TOKENS)
    board.line(
        4,
        number("Spend", "Dollars spent in the time range.", cost.total(RANGE), DOLLARS).decimals(2),
        number(
            "Hourly pace, last 5 min", "What an hour like that costs.", f"12 * {cost.total('5m')}", DOLLARS
        ).decimals(2),
        number(
            "Mean cost of a run",
            "Of the runs that ended in the time range. A run's cost includes its children's.",
            board.series(table.RUN_COST).mean(RANGE),
            DOLLARS,
        ),
        number("Cache hit rate", _CACHE_HITS, share(read.total(RANGE), sent.total(RANGE)), SHARE),
        number(
            "Estimated or assumed",
            "The share of spend that is not exact: replies that were cut off, and models with no known price.",
            share(cost.where(_NOT_LIST_PRICE).total(RANGE), cost.total(RANGE)),
            SHARE,
            ((None, "text"), (0.05, "orange")),
        ),
        number(
            "Failed requests",
            "The share of HTTP requests that failed, those that a retry made good included.",
            share(attempts.where(_FAILED).total(RANGE), attempts.total(RANGE)),
            SHARE,
            FAILURES,
        ),
    )


def _spenders(board: Board) -> None:
    cost = board.series(table.COST)
    totals, rates = [], []
    for name, label, note in (
        ("model", RESPONSE_MODEL, "the model that answered"),
        ("agent", AGENT, "the run's name"),
        ("tenant", table.TENANT, "the run's tenant"),
    ):
        spend = Column(
            "Spend", named(f"{cost.total(RANGE, label)} > 0", label), DOLLARS, bar=True, settings={"decimals": 2}
        )
        rate = {legend(label): named(cost.per(_HOUR, label), label)}
        headings = {label: name.title()}
        totals.append(listing(f"Spend by {name}", f"In the time range, by {note}.", headings, [spend], "Spend"))
        rates.append(stacked(f"Spend per hour by {name}", f"The pace of spending, by {note}.", rate, DOLLARS))
    board.line(7, *totals)
    board.line(8, *rates)


def _sources(board: Board) -> None:
    by_source, lost = board.series(table.COST_BY_SOURCE), board.series(table.CACHE_MISS_COST)
    about = "by what was paid for. A tool has its calls and results, on every turn that sends them."
    spend = Column("Spend", f"{by_source.total(RANGE, table.SOURCE)} > 0", DOLLARS, bar=True, settings={"decimals": 2})
    pace = {legend(table.SOURCE): by_source.per(_HOUR, table.SOURCE)}
    board.heading("Where the money goes")
    board.line(
        8,
        listing("Spend by source", f"In the time range, {about}", {table.SOURCE: "Source"}, [spend], "Spend"),
        stacked("Spend per hour by source", f"The pace of spending, {about}", pace, DOLLARS),
        widths=(8, 16),
    )
    board.line(
        8,
        listing(
            "Cache misses",
            "What was paid for prompts that had been cached, beyond the price of reading them.",
            {AGENT: "Agent", "cause": "Cause"},
            [Column("Lost", f"{lost.total(RANGE, AGENT, 'cause')} > 0", DOLLARS, bar=True, settings={"decimals": 2})],
            sort_by="Lost",
        ),
        lines(
            "Share of spend lost to cache misses",
            "By agent. The alert is at the dashed line.",
            {legend(AGENT): ratio(lost.total(STEP, AGENT), by_source.total(STEP, AGENT))},
            SHARE,
            mark=0.1,
        ).axis_soft_max(0.2),
        widths=(8, 16),
    )


def _runs(board: Board) -> None:
    run_cost, cost = board.series(table.RUN_COST), board.series(table.COST)
    board.heading("Runs")
    board.line(
        8,
        listing(
            "Cost of a run by agent",
            "Of the runs that ended in the time range. A run's cost includes its children's.",
            {AGENT: "Agent"},
            [
                Column("Runs", f"{run_cost.count.total(RANGE, AGENT)} > 0", COUNT),
                Column("Mean", run_cost.mean(RANGE, AGENT), DOLLARS),
                Column("P95", run_cost.quantile(0.95, RANGE, AGENT), DOLLARS),
            ],
            sort_by="Mean",
        ),
        percentile("Cost of a run", "By agent, when the run ends.", run_cost, 95, AGENT, DOLLARS),
        stacked(
            "Spend per hour by basis",
            "List is exact. Estimated is a reply that was cut off. Assumed is a model with no known price.",
            {legend("basis"): cost.per(_HOUR, "basis")},
            DOLLARS,
        ),
    )


def _tokens(board: Board) -> None:
    read, sent = board.series(table.CACHE_READ_TOKENS), board.series(table.INPUT_TOKENS)
    kinds = {
        "input": sent,
        "cache read": read,
        "cache write": board.series(table.CACHE_WRITE_TOKENS),
        "output": board.series(table.OUTPUT_TOKENS),
        "thinking": board.series(table.REASONING_TOKENS),
    }
    hits = ratio(read.total(STEP, MODEL), sent.total(STEP, MODEL))
    board.heading("Tokens, of all agents")
    board.line(
        8,
        lines(
            "Tokens per minute by kind",
            "Input includes the cache's reads and writes, and output includes thinking.",
            {kind: series.per(_MINUTE) for kind, series in kinds.items()},
            AMOUNT,
        ),
        lines("Cache hit rate by model", _CACHE_HITS, {legend(MODEL): hits}, SHARE).max(1),
        percentile(
            "Input tokens of a call", "Cached tokens included.", board.series(table.CALL_INPUT), 95, MODEL, AMOUNT
        ),
    )


def _api(board: Board) -> None:
    failures = board.series(table.ATTEMPTS).where(_FAILED).total(STEP, ERROR)
    board.heading("API")
    board.line(
        8,
        percentile(
            "Call latency", "One SDK call, with retries.", board.series(table.CALL_DURATION), 95, MODEL, SECONDS
        ),
        percentile("Time to first chunk", "Streams only.", board.series(table.FIRST_CHUNK), 95, MODEL, SECONDS),
        events("API errors", "Failed HTTP requests, those that a retry made good included.", {legend(ERROR): failures}),
    )
