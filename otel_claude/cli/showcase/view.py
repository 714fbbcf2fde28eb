"""What the demo prints, all of which is read from the spans."""

from __future__ import annotations

import shlex
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...engine.reports import FAILED, OK
from ...report.spend import Spend
from ...report.steps import Step
from ...report.tools import ToolTally
from ...telemetry.table import AGENT, ERROR, OPERATION, REQUEST_MODEL, TIMING, TOOL, UNNAMED
from ..report_view import tools_table
from ..terminal import counted, dollars, name, note, percent, section, table
from ..timeline import Waterfall
from .traffic import TRIAL, Tour

COST, RUN_COST, TENANT = "otel_claude.cost.usd", "otel_claude.run.cost.usd", "otel_claude.tenant"
LOST_TO_MISSES, _BY_SOURCE = "otel_claude.run.cost.cache_miss.usd", "otel_claude.run.cost.by_source."
_SUBJECTS = {"invoke_agent": AGENT, "chat": REQUEST_MODEL, "execute_tool": TOOL}


def facts(span: ReadableSpan) -> dict[str, Any]:
    return dict(span.attributes or {})


def events(span: ReadableSpan, kind: str) -> list[dict[str, Any]]:
    """The attributes of each `otel_claude.{kind}` event, by their last word."""
    return [
        {key.rpartition(".")[2]: value for key, value in (event.attributes or {}).items()}
        for event in span.events
        if event.name == f"otel_claude.{kind}"
    ]


def seconds(span: ReadableSpan) -> float:
    return ((span.end_time or 0) - (span.start_time or 0)) / 1e9


class Watcher(SpanProcessor):
    """Adds up the spans as they end, as a backend would."""

    def __init__(self) -> None:
        self.runs = 0
        self.tools = ToolTally()
        self.spend: defaultdict[tuple[str, str], Spend] = defaultdict(Spend)
        """By agent and model."""
        self.costs: defaultdict[str, float] = defaultdict(float)
        """By source."""
        self.stops: Counter[tuple[str, str, str]] = Counter()
        """By reason, action and agent."""
        self._kept: list[ReadableSpan] | None = []
        self._lock = threading.Lock()
        provider = trace.get_tracer_provider()  # the one that instrument() built for an endpoint, if any
        if not isinstance(provider, TracerProvider):
            trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(self)

    def take_spans(self) -> list[ReadableSpan]:
        """Those so far. From now on only the totals are kept."""
        kept, self._kept = self._kept, None
        return kept or []

    def on_end(self, span: ReadableSpan) -> None:
        known = facts(span)
        operation, agent = known.get(OPERATION), known.get(AGENT, UNNAMED)
        with self._lock:
            if self._kept is not None:
                self._kept.append(span)
            if operation == "invoke_agent":
                self.runs += 1
                for key, usd in known.items():
                    if key.startswith(_BY_SOURCE) and span.parent is None:  # a run's include its children's
                        self.costs[key.removeprefix(_BY_SOURCE)] += usd
                self.stops.update((stop["reason"], stop["action"], agent) for stop in events(span, "stop"))
            elif operation == "execute_tool":
                outcome = FAILED if ERROR in known else known.get("otel_claude.tool.outcome", OK)
                self.tools.add(known[TOOL], outcome, known[TIMING], seconds(span))
            elif COST in known:
                spend = self.spend[agent, known[REQUEST_MODEL]]
                spend.turns += 1
                spend.usd += known[COST]
                spend.input_tokens += known.get("gen_ai.usage.input_tokens", 0)
                spend.cache_read_tokens += known.get("gen_ai.usage.cache_read.input_tokens", 0)
                spend.output_tokens += known.get("gen_ai.usage.output_tokens", 0)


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
    section(console, "A runaway loop, stopped", "under Limits.chat()", *_runaway(runs, played))
    section(console, "A budget that holds", "", _burst([run for run in runs if facts(run).get(TENANT) == TRIAL]))
    section(console, "Findings", "pitfalls seen in the traffic", _findings(runs))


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
    rows = []
    for who, spend in spends:
        cached = percent(spend.cache_read_tokens, spend.input_tokens)
        tokens = f"{spend.input_tokens:,}", cached, f"{spend.output_tokens:,}"
        rows.append((*who, f"{spend.turns:,}", *tokens, dollars(spend.usd)))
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
    known = next(facts(run) for run in runs if f"{run.context.trace_id:032x}" == played.runaway_trace)
    turns, cost = known["otel_claude.run.turns"], dollars(known[RUN_COST])
    story = f"The {known[AGENT]} agent kept making the same call. After {turns} turns and {cost}, its next request"
    return [Text(f"{story} was refused before it was sent:"), Text(f"LimitExceeded: {played.runaway_stop}", "yellow")]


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
