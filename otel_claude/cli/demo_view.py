"""What the demo prints."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..report.steps import Step
from ..telemetry.table import AGENT, ERROR, OPERATION, REQUEST_MODEL, TOOL
from .report_view import tools_table
from .showcase.traffic import TRIAL, Tour
from .showcase.watcher import COST, LOST_TO_MISSES, RUN_COST, TENANT, Watcher, events, facts, seconds
from .terminal import counted, dollars, duration, name, note, percent, section, table
from .timeline import Waterfall

_SUBJECTS = {"invoke_agent": AGENT, "chat": REQUEST_MODEL, "execute_tool": TOOL}


def introduction(console: Console) -> None:
    console.print(Text.assemble(("otel-claude demo", "bold"), "  The model is scripted, and nothing is spent."))
    console.print(note("The SDK, the prices and the guard are real. Each figure is read from the spans."))


def tour(console: Console, watcher: Watcher, played: Tour) -> None:
    spans = watcher.take_spans()
    runs = [span for span in spans if RUN_COST in facts(span)]
    section(
        console, "One run, one trace", "parallel tools, a failure, a sub-agent", _trace(spans, played.featured_trace)
    )
    _tools_and_cost(console, watcher)
    section(console, "Where the money goes", "", _costliest_tool(watcher), *_cache_misses(runs))
    if played.runaway is not None:
        section(console, "A runaway loop, stopped", "under Limits.chat()", *_runaway(runs, played))
    section(console, "A budget that holds", "", _burst([run for run in runs if facts(run).get(TENANT) == TRIAL]))
    section(console, "Findings", "pitfalls seen in the traffic", _findings(runs))


def traffic_begins(console: Console, length: float, port: int | None) -> None:
    served = [f"Metrics are at http://127.0.0.1:{port}/metrics"] if port else []
    section(console, f"More traffic for {duration(length)}", "Ctrl-C ends it sooner", *served)


def totals(console: Console, watcher: Watcher) -> None:
    _tools_and_cost(console, watcher)
    rows = [(*stop, f"{count:,}") for stop, count in watcher.stops.most_common()]
    section(console, "Stops", "", table(["Reason", "Action", "Agent", "Runs>"], rows))


def next_steps(
    console: Console, record: Path | None, page: Path | None, exported_to: str | None, port_was_brief: bool
) -> None:
    steps = Table.grid(padding=(0, 2))
    steps.add_column(style="dim")
    steps.add_column(overflow="fold")
    steps.add_row("In your program", "otel_claude.instrument(limits=otel_claude.Limits(usd=2))")
    if page is None:
        steps.add_row("For a page", "otel-claude demo --html report.html")
    else:
        steps.add_row("In your browser", name(f"open {page}"))
    if record is not None:
        steps.add_row("For a report", name(f"otel-claude report {shlex.quote(str(record))}"))
    if exported_to is not None:
        steps.add_row("In your backend", name(f"see what was sent to {exported_to}"))
    if port_was_brief:
        steps.add_row("To be scraped", "add --duration: the port closes with the demo")
    section(console, "Next", "", steps)


def _trace(spans: Sequence[ReadableSpan], trace_id: str | None) -> Waterfall:
    children: defaultdict[int | None, list[ReadableSpan]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.start_time or 0):
        if f"{span.context.trace_id:032x}" == trace_id:
            children[span.parent.span_id if span.parent else None].append(span)

    def under(parent: int | None, depth: int) -> Iterator[Step]:
        for span in children[parent]:
            known = facts(span)
            kind, problem = known[OPERATION], "failed" if ERROR in known else None
            usd, start = known.get(COST, known.get(RUN_COST)), (span.start_time or 0) / 1e9
            yield Step(kind, depth, start, known[_SUBJECTS[kind]], seconds(span), usd, problem=problem)
            yield from under(span.context.span_id, depth + 1)

    return Waterfall(list(under(None, 0)))


def _tools_and_cost(console: Console, watcher: Watcher) -> None:
    section(console, "Tools", f"over {counted(watcher.runs, 'run')}", tools_table(watcher.tools.rows(watcher.costs)))
    spends = sorted(watcher.spend.items(), key=lambda item: -item[1].usd)
    rows = [
        (*who, f"{s.turns:,}", f"{s.input:,}", percent(s.cache_read, s.input), f"{s.output:,}", dollars(s.usd))
        for who, s in spends
    ]
    columns = ["Agent", "Model", "Turns>", "Tokens in>", "Cached>", "Out>", "Cost>"]
    section(console, "Cost", f"{dollars(sum(spend.usd for _, spend in spends))} in all", table(columns, rows))


def _costliest_tool(watcher: Watcher) -> Text:
    tool = watcher.tools.rows(watcher.costs)[0]
    return Text.assemble(
        "The costliest tool is ",
        (tool.name, "bold"),
        f": {dollars(tool.usd)} for {counted(tool.calls, 'call')}, which is ",
        f"{percent(tool.usd, sum(watcher.costs.values()))} of the bill. ",
        "A result is paid for again on every later turn.",
    )


def _cache_misses(runs: Sequence[ReadableSpan]) -> Iterator[Text]:
    for run in runs:
        known = facts(run)
        for miss in (finding for finding in events(run, "finding") if finding["code"] == "cache_miss"):
            yield Text.assemble(
                f"The {known[AGENT]} agent missed its cache: ",
                (miss["cause"], "yellow"),
                f" at {miss['place']}. " if "place" in miss else ". ",
                "That added ",
                (dollars(known[LOST_TO_MISSES]), "bold"),
                f" to a run of {dollars(known[RUN_COST] - known[LOST_TO_MISSES])}.",
            )


def _runaway(runs: Sequence[ReadableSpan], played: Tour) -> list[Text]:
    assert played.runaway is not None
    known = next(facts(run) for run in runs if f"{run.context.trace_id:032x}" == played.runaway.trace_id)
    turns, cost = known["otel_claude.run.turns"], dollars(known[RUN_COST])
    story = f"The {known[AGENT]} agent kept making the same call. After {turns} turns and {cost}, its next request"
    return [Text(f"{story} was refused before it was sent:"), Text(f"LimitExceeded: {played.runaway}", "yellow")]


def _burst(runs: Sequence[ReadableSpan]) -> Text:
    stops = [stop for run in runs for stop in events(run, "stop")]
    spent, limit = sum(facts(run)[RUN_COST] for run in runs), max(stop["limit"] for stop in stops)
    return Text.assemble(
        f"One tenant began {len(runs)} runs at once, with ",
        (f"${limit:.2f}", "bold"),
        f" for the day. {len(runs) - len(stops)} were served, {len(stops)} were refused, and the bill is ",
        (dollars(spent), "bold green"),
        ".",
    )


def _findings(runs: Sequence[ReadableSpan]) -> Table:
    first: dict[str, tuple[str, dict[str, Any]]] = {}
    for run in runs:
        for finding in events(run, "finding"):
            first.setdefault(finding["code"], (facts(run)[AGENT], finding))
    rows = [(Text(code, "yellow"), agent, finding["fix"]) for code, (agent, finding) in sorted(first.items())]
    return table(["Finding", "Agent", "Fix"], rows)
