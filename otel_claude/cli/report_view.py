"""The report as tables."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping, Sequence, Sized

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ..formats.prompt import OTHER
from ..observers.costs import FEES
from ..pricing.cost import LIST
from ..report.findings import FindingRow, subject
from ..report.record import RunEntry
from ..report.spend import CHARGED, Spend, ranked
from ..report.suggestions import HEADROOM, Suggestion
from ..report.summary import Report, RunList, utc
from ..report.tools import ToolRow, notable
from ..report.what_if import WhatIf
from .terminal import NOTHING, counted, dollars, duration, escaped, name, note, percent, section, table

SHORT_ID = 8
_MOST_LABELS, _MOST_BASES, _MOST_REASONS = 5, 5, 20


def show(console: Console, report: Report) -> None:
    """With a what-if, the headline and its answers alone."""
    headline(console, report)
    for what_if in report.what_ifs:
        _what_if(console, report, what_if)
    if report.what_ifs:
        return
    top = report.top
    for kind, spends in breakdowns(report):
        section(console, f"Spend by {kind}", "", _spend(kind, spends[:top], report.total.usd), *_rest(spends, top))
    if report.sources.keys() - {OTHER}:
        aside = "a tool's calls and results are paid for again on every later turn"
        section(console, "Where the money goes", aside, _sources(report), *_rest(report.sources, top))
    if tools := notable(report.tools, top):
        section(console, "Tools", "", tools_table(tools), *_rest(report.tools, len(tools)))
    section(console, "Costliest runs", "sub-agents included; see one with --run ID", _runs(report.costliest))
    if report.failed:
        section(console, "Failed runs", by_reason(report.failed.counts), _runs(report.failed))
    if report.stopped:
        section(console, "Stopped runs", by_reason(report.stopped.counts), _runs(report.stopped))
    if report.open:
        section(console, "Open runs", f"{len(report.open):,} still going, or cut off", _runs(report.open))
    if findings := report.findings.rows():
        shown, rest = findings[:top], _rest(findings, top)
        section(console, "Findings", "by what a fix would save", _findings(shown), *rest, _fixes(shown))
    if suggestions := report.needs.suggestions():
        _suggestions(console, suggestions, top)


def headline(console: Console, report: Report) -> None:
    total = report.total
    counts = [counted(total.runs, "run"), counted(total.turns, "turn"), counted(report.tool_calls, "tool call")]
    console.print(Text.assemble((dollars(total.usd), "bold green"), " in ", (", ".join(counts), "bold")))
    console.print(note(f"{utc(report.first_start):%Y-%m-%d %H:%M} to {utc(report.last_start):%Y-%m-%d %H:%M} UTC"))
    if report.failed or report.stopped or report.open:
        endings = f"{counted(len(report.failed), 'run')} failed, {len(report.stopped):,} stopped"
        console.print(Text(endings + (f", {len(report.open):,} not ended" if report.open else ""), "red"))
    if caveat := unlisted_cost(report):
        console.print(note(caveat))


def unlisted_cost(report: Report) -> str:
    """A sentence on the dollars that are not counted tokens at list prices, if there are any."""
    words = {CHARGED: "from charge()"}
    amounts = sorted((basis, usd) for basis, usd in report.spend.bases.items() if usd and basis != LIST)
    parts = [f"{dollars(usd)} is {escaped(words.get(basis, basis))}" for basis, usd in amounts[:_MOST_BASES]]
    return f"Of the cost, {' and '.join(parts)}." if parts else ""


def breakdowns(report: Report) -> list[tuple[str, list[Spend]]]:
    """Each way to divide the spend that tells something. Of many labels, those on the most dollars."""
    spend = report.spend
    labels = [(label, ranked(spend.labels[label])) for label in sorted(spend.labels)]
    varied = [(label, spends) for label, spends in labels if spends[0].runs < spend.total.runs]
    varied.sort(key=lambda item: -sum(one.usd for one in item[1]))
    kinds = [("agent", ranked(spend.agents)), ("tenant", ranked(spend.tenants)), ("model", ranked(spend.models))]
    kinds += varied[:_MOST_LABELS]
    return [(escaped(kind), spends) for kind, spends in kinds if any(one.name is not None for one in spends)]


def by_reason(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{runs:,} by {escaped(reason)}" for reason, runs in Counter(counts).most_common(_MOST_REASONS))


def rough(tokens: int) -> str:
    return f"{tokens:,}" if tokens < 10**6 else f"{tokens / 1e6:.1f}M" if tokens < 10**9 else f"{tokens / 1e9:,.1f}B"


def tools_table(tools: Sequence[ToolRow]) -> Table:
    def cells(tool: ToolRow) -> list[Text | str]:
        rate = NOTHING if tool.failure_rate is None else percent(tool.failure_rate, 1)
        timing = ", ".join([*tool.timings, *["unanswered"] * bool(tool.unanswered)])
        times = duration(tool.p50_seconds), duration(tool.p99_seconds)
        counts = f"{tool.calls:,}", Text(rate, "red" if tool.is_failing else "")
        return [name(tool.name), *counts, *times, dollars(tool.usd) if tool.usd else NOTHING, name(timing or NOTHING)]

    return table(["Tool", "Calls>", "Failed>", "P50>", "P99>", "Cost>", "Timing"], map(cells, tools))


def _rest(rows: Sized, top: int) -> list[Text]:
    return [note(f"and {len(rows) - top:,} more: see --top or --json")] if len(rows) > top else []


def _spend(kind: str, spends: Sequence[Spend], total: float) -> Table:
    def cells(spend: Spend) -> list[RenderableType]:
        counts = (f"{count:,}" for count in (spend.runs, spend.turns))
        cached = percent(spend.cache_read_tokens, spend.input_tokens) if spend.cache_read_tokens else NOTHING
        tokens = rough(spend.input_tokens), cached, rough(spend.output_tokens)
        return [name(spend.name), *counts, *tokens, dollars(spend.usd), percent(spend.usd, total)]

    columns = ["Runs>", "Turns>", "Tokens in>", "Cached>", "Out>", "Cost>", "Share>"]
    return table([kind.capitalize().rstrip(">"), *columns], map(cells, spends))


def _sources(report: Report) -> Table:
    rows: list[list[RenderableType]] = []
    for source, usd in list(report.sources.items())[: report.top]:
        rows.append([name(source), dollars(usd), percent(usd, report.total.usd)])
        for what, charged in list(report.charges.items())[: report.top] if source == FEES else ():
            rows.append([Text("  ") + name(what), note(dollars(charged)), note(percent(charged, report.total.usd))])
    return table(["Source", "Cost>", "Share>"], rows)


def _runs(runs: RunList) -> Table:
    def cells(run: RunEntry) -> list[RenderableType]:
        quiet = duration(max(0, time.time() - run.last_active))
        ending = [Text(escaped(run.stopped_by or ""), "yellow"), Text(escaped(run.failure or ""), "red")]
        ending.append(note(f"still open, quiet for {quiet}" if run.open else ""))
        who = name(run.id[:SHORT_ID]), name(run.agent), name(run.tenant)
        figures = f"{len(run.turns):,}", duration(run.seconds), dollars(run.usd)
        return [*who, *figures, Text(", ").join(filter(None, ending))]

    rows = (cells(run) for run, *_ in runs.best())
    return table(["Run", "Agent", "Tenant", "Turns>", "Time>", "Cost>", "Ended by"], rows)


def _findings(findings: Sequence[FindingRow]) -> Table:
    def cells(row: FindingRow) -> list[RenderableType]:
        losses = dollars(row.usd) if row.usd else NOTHING, duration(row.seconds or None)
        agents = name(row.agents[0]) + note(f" +{len(row.agents) - 1}" if row.agents[1:] else "")
        about = name(subject(row) or None, NOTHING)
        return [Text(escaped(row.code), "yellow"), about, agents, f"{row.runs:,}", *losses]

    return table(["Finding", "About", "Agent", "Runs>", "Cost>", "Time>"], map(cells, findings))


def _fixes(findings: Sequence[FindingRow]) -> Table:
    fixes = Table.grid(padding=(0, 2))
    fixes.add_row()
    for fix, code in {row.fix: row.code for row in findings if row.fix}.items():
        fixes.add_row(note(code), fix)
    return fixes


def _suggestions(console: Console, suggestions: Sequence[Suggestion], top: int) -> None:
    lines: list[RenderableType] = []
    for one in suggestions[:top]:
        lines.append(Text.assemble(name(one.agent), (f"  from {counted(one.runs, 'run')}", "dim")))
        lines.append(Text(f"  {one.code}", "green"))
    lines += [*_rest(suggestions, top), note("Try one with --agent NAME --what-if 'Limits(...)'")]
    section(console, "Suggested limits", f"{HEADROOM} times the P99 of runs that ended well, rounded up", *lines)


def _what_if(console: Console, report: Report, result: WhatIf) -> None:
    title = f"What if {result.limits}"
    if not result.runs_stopped:
        section(console, title, "", "It would have stopped nothing.")
        return
    verdict = Text.assemble(
        "It would have stopped ",
        (counted(result.runs_stopped, "run"), "bold"),
        f", refused {counted(result.turns_refused, 'turn')} and saved ",
        (dollars(result.saved_usd), "bold green"),
        f", or {percent(result.saved_usd, report.total.usd)} of the spend.",
        f" Of those runs, {result.ended_well:,} in fact ended with no stop and no error.",
        note(f"\nStops: {by_reason(result.stops)}"),
    )
    rows = [
        (name(r.id[:SHORT_ID]), name(r.agent), name(r.tenant), r.reason, f"{r.turns_refused:,}", dollars(r.saved_usd))
        for r in result.largest
    ]
    section(console, title, "", verdict, " ", table(["Run", "Agent", "Tenant", "Limit", "Refused>", "Saved>"], rows))
