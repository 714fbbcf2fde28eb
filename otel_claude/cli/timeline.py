"""One recorded run, with the runs inside it, as a waterfall."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from ..pricing import NANO
from ..report.families import Family
from ..report.findings import fix, subject
from ..report.steps import Step, steps
from ..report.summary import utc
from ..report.what_if import WhatIf
from .terminal import dollars, duration, escaped, name, note, section

MOST_ROWS = 1000
_FIGURES_WIDTH, _NARROWEST_BARS = 20, 12
_COLOURS = {"run": "magenta", "turn": "blue", "tool": "green", "charge": "yellow", "stop": "red", "gap": "dim"}
_COLOURS |= {"invoke_agent": "magenta", "chat": "blue", "execute_tool": "green"}  # the demo draws spans


def as_json(value: Any) -> Any:
    """With the fields that the record leaves out when they have their default."""
    if isinstance(value, Struct):
        return {field: as_json(part) for field, part in asdict(value).items()}
    return [as_json(item) for item in value] if isinstance(value, list) else value


def show(console: Console, family: Family, what_ifs: Sequence[WhatIf]) -> None:
    run = family[0]
    console.print(Text.assemble("Run ", name(run.id), style="bold"))
    started = f"{utc(run.start):%Y-%m-%d %H:%M:%S} UTC"
    facts = {"began": started, "tenant": run.tenant, "session": run.session, "trace": run.trace_id, "in": run.parent}
    known = [f"{what} {value}" for what, value in facts.items() if value is not None]
    console.print(note(escaped(", ".join(known + [f"{label}={value}" for label, value in run.labels.items()]))))
    if not what_ifs:
        section(console, "Timeline", "", Waterfall(steps(family, MOST_ROWS)))
    for what_if in what_ifs:
        stops, rows = what_if.replay(family), steps(family, MOST_ROWS)
        marks = {id(turn): "refused" for stop in stops for turn in stop.refused}
        marks |= {id(stop.turn): f"stop: {stop.reason}" for stop in stops}
        for row in rows:
            row.problem = marks.get(id(row.turn), row.problem)
        outcome = f"saves {dollars(sum(stop.saved_nano for stop in stops) / NANO)}" if stops else "stops nothing"
        section(console, f"What if {what_if.limits}", outcome, Waterfall(rows))
    if stops_made := [Text(escaped(stop.text)) for member in family for stop in member.stops if stop.text]:
        section(console, "Stops", "", *stops_made[:MOST_ROWS])
    findings = [
        Text.assemble((escaped(f.code), "yellow"), f" at turn {f.turn}", escaped(f", {subject(f)}".rstrip(", ")))
        + Text(f", {dollars(f.usd)}" if f.usd else "")
        + note(f"  {fix(f.code, f.cause) or ''}")
        for member in family
        for f in member.findings
    ]
    if findings:
        section(console, "Findings", "", *findings[:MOST_ROWS])


class Waterfall:
    """A tree, given in the order of printing, with each row's place in time beside it."""

    def __init__(self, bars: Sequence[Step]) -> None:
        self._bars = bars

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        bars, plain = self._bars, options.ascii_only
        labels = list(map(_label, _guides([bar.depth for bar in bars], plain), bars))
        room = options.max_width - _FIGURES_WIDTH
        label_width = max(1, min(max(label.cell_len for label in labels), room - _NARROWEST_BARS))
        width = max(1, room - label_width)
        first = min(bar.start for bar in bars)
        scale = width / (max(bar.start + (bar.seconds or 0) for bar in bars) - first or 1)
        grid = Table.grid(padding=(0, 1))
        grid.add_column(width=label_width, overflow="fold")
        grid.add_column(width=width, no_wrap=True)
        grid.add_column(width=8, justify="right")
        grid.add_column(width=9, justify="right")
        for label, bar in zip(labels, bars, strict=True):
            left = min(width - 1, round((bar.start - first) * scale))
            right = min(width, round((bar.start + (bar.seconds or 0) - first) * scale))
            colour = "red" if bar.problem else _COLOURS[bar.kind]
            line = Text(" " * left + ("=" if plain else "━") * max(1, right - left), colour)
            grid.add_row(label, line, duration(bar.seconds), "" if bar.usd is None else dollars(bar.usd))
        yield grid


def _label(guide: str, step: Step) -> Text:
    remarks = Text(escaped(step.remark or ""), "dim"), Text(escaped(step.problem or ""), "red")
    words = Text(step.title, _COLOURS[step.kind]), name(step.name, ""), *remarks
    return Text.assemble((guide, "dim"), Text(" ").join(filter(None, words)))


def _guides(depths: Sequence[int], plain: bool) -> list[str]:
    through, branch, last = ("| ", "|-", "`-") if plain else ("│ ", "├ ", "└ ")
    guides, continued = [], set[int]()  # the depths at which a later sibling follows
    for depth in reversed(depths):
        above = "".join(through if level in continued else "  " for level in range(1, depth))
        guides.append(above + (branch if depth in continued else last) if depth else "")
        continued = {level for level in continued if level < depth} | {depth}
    return guides[::-1]
