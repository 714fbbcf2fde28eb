"""The report as tables."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from datetime import UTC, datetime

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ..formats.prompt import OTHER
from ..observers.costs import FEES
from ..pricing.cost import LIST
from ..report.findings import FindingRow, subject
from ..report.spend import CHARGED, Spend
from ..report.suggestions import HEADROOM
from ..report.summary import Report, RunRow
from ..report.tools import notable
from ..report.what_if import WhatIfResult
from . import figures
from .figures import SHORT_ID, rough
from .terminal import NOTHING, counted, dollars, duration, escaped, name, note, percent, section, table

_MOST_LABELS, _MOST_BASES, _MOST_REASONS = 5, 5, 20


def show(console: Console, report: Report, top: int) -> None:
    """With a what-if, the headline and its answers alone."""
    headline(console, report)
    for result in report.what_if:
        _what_if(console, report, result)
    if report.what_if:
        return
    for kind, spends in breakdowns(report):
        section(console, f"Spend by {kind}", "", _spend(kind, spends[:top], report.usd), *_rest(spends, top))
    if report.usd_by_source.keys() - {OTHER}:
        aside = "a tool's calls and results are paid for again on every later turn"
        section(console, "Where the money goes", aside, _sources(report, top), *_rest(report.usd_by_source, top))
    if tools := notable(report.tools, top):
        section(console, "Tools", "", figures.tools_table(tools), *_rest(report.tools, len(tools)))
    section(console, "Costliest runs", "sub-agents included; see one with --run ID", _runs(report.costliest))
    if report.failed:
        section(console, "Failed runs", by_reason(report.errors), _runs(report.failed))
    if report.stopped:
        section(console, "Stopped runs", by_reason(report.stops), _runs(report.stopped))
    if report.open:
        section(console, "Open runs", f"{report.open_runs:,} still going, or cut off", _runs(report.open))
    if report.findings:
        shown, rest = report.findings[:top], _rest(report.findings, top)
        section(console, "Findings", "by what a fix would save", _findings(shown), *rest, _fixes(shown))
    if report.suggestions:
        _suggestions(console, report, top)


def headline(console: Console, report: Report) -> None:
    counts = [counted(report.runs, "run"), counted(report.turns, "turn"), counted(report.tool_calls, "tool call")]
    console.print(Text.assemble((dollars(report.usd), "bold green"), " in ", (", ".join(counts), "bold")))
    console.print(note(f"{report.first_run:%Y-%m-%d %H:%M} to {report.last_run:%Y-%m-%d %H:%M} UTC"))
    if report.failed or report.stopped or report.open:
        endings = f"{counted(report.failed_runs, 'run')} failed, {sum(report.stops.values()):,} stopped"
        console.print(Text(endings + (f", {report.open_runs:,} not ended" if report.open else ""), "red"))
    if caveat := unlisted_cost(report):
        console.print(note(caveat))


def unlisted_cost(report: Report) -> str:
    """A sentence on the dollars that are not counted tokens at list prices, if there are any."""
    words = {CHARGED: "from charge()"}
    amounts = sorted(item for item in report.usd_by_basis.items() if item[0] != LIST)
    parts = [f"{dollars(usd)} is {escaped(words.get(basis, basis))}" for basis, usd in amounts[:_MOST_BASES]]
    return f"Of the cost, {' and '.join(parts)}." if parts else ""


def breakdowns(report: Report) -> list[tuple[str, list[Spend]]]:
    """Each way to divide the spend that tells something. Of many labels, those on the most dollars."""
    varied = [(label, spends) for label, spends in report.labels.items() if spends[0].runs < report.runs]
    labels = sorted(varied, key=lambda item: -sum(spend.usd for spend in item[1]))[:_MOST_LABELS]
    kinds = [("agent", report.agents), ("tenant", report.tenants), ("model", report.models), *labels]
    return [(escaped(kind), spends) for kind, spends in kinds if any(spend.name is not None for spend in spends)]


def by_reason(counts: dict[str, int]) -> str:
    return ", ".join(f"{runs:,} by {escaped(reason)}" for reason, runs in list(counts.items())[:_MOST_REASONS])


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


def _sources(report: Report, top: int) -> Table:
    rows: list[list[RenderableType]] = []
    for source, usd in list(report.usd_by_source.items())[:top]:
        rows.append([name(source), dollars(usd), percent(usd, report.usd)])
        for what, charged in list(report.charges.items())[:top] if source == FEES else ():
            rows.append([Text("  ") + name(what), note(dollars(charged)), note(percent(charged, report.usd))])
    return table(["Source", "Cost>", "Share>"], rows)


def _runs(runs: Sequence[RunRow]) -> Table:
    def cells(run: RunRow) -> list[RenderableType]:
        quiet = duration(max(0, (datetime.now(UTC) - run.last_active).total_seconds()))
        ending = [Text(escaped(run.stopped_by or ""), "yellow"), Text(escaped(run.error or ""), figures.PROBLEM)]
        ending.append(note(f"still open, quiet for {quiet}" if run.open else ""))
        who = name(run.id[:SHORT_ID]), name(run.agent), name(run.tenant)
        return [*who, f"{run.turns:,}", duration(run.seconds), dollars(run.usd), Text(", ").join(filter(None, ending))]

    return table(["Run", "Agent", "Tenant", "Turns>", "Time>", "Cost>", "Ended by"], map(cells, runs))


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


def _suggestions(console: Console, report: Report, top: int) -> None:
    lines: list[RenderableType] = []
    for one in report.suggestions[:top]:
        lines.append(Text.assemble(name(one.agent), (f"  from {counted(one.runs, 'run')}", "dim")))
        lines.append(Text(f"  {one.code}", "green"))
    lines += [*_rest(report.suggestions, top), note("Try one with --agent NAME --what-if 'Limits(...)'")]
    section(console, "Suggested limits", f"{HEADROOM} times the P99 of runs that ended well, rounded up", *lines)


def _what_if(console: Console, report: Report, result: WhatIfResult) -> None:
    title = f"What if {result.limits}"
    if not result.runs_stopped:
        section(console, title, "", "It would have stopped nothing.")
        return
    verdict = Text.assemble(
        "It would have stopped ",
        (counted(result.runs_stopped, "run"), "bold"),
        f", refused {counted(result.turns_refused, 'turn')} and saved ",
        (dollars(result.saved_usd), "bold green"),
        f", or {percent(result.saved_usd, report.usd)} of the spend.",
        f" Of those runs, {result.ended_well:,} in fact ended with no stop and no error.",
        note(f"\nStops: {by_reason(result.stops)}"),
    )
    rows = [
        (name(r.id[:SHORT_ID]), name(r.agent), name(r.tenant), r.reason, f"{r.turns_refused:,}", dollars(r.saved_usd))
        for r in result.largest
    ]
    section(console, title, "", verdict, " ", table(["Run", "Agent", "Tenant", "Limit", "Refused>", "Saved>"], rows))
