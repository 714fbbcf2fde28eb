"""One recorded run, with the runs inside it, as a waterfall."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict
from rich.console import Console
from rich.text import Text

from ..pricing import NANO
from ..report.families import Family
from ..report.findings import fix, subject
from ..report.replay import Replay
from ..report.steps import Step, steps
from ..report.what_if import WhatIf
from .figures import CHAT, PROBLEM, RUN, TOOL, Bar, Waterfall
from .terminal import dollars, escaped, name, note, section

MOST_ROWS = 1000
_COLOURS = {"run": RUN, "turn": CHAT, "tool": TOOL, "charge": "yellow", "stop": PROBLEM, "gap": "dim"}


def as_json(value: Any) -> Any:
    """With the fields that the record leaves out when they have their default."""
    if isinstance(value, Struct):
        return {field: as_json(part) for field, part in asdict(value).items()}
    return [as_json(item) for item in value] if isinstance(value, list) else value


def show(console: Console, family: Family, what_ifs: Sequence[WhatIf]) -> None:
    run = family[0]
    console.print(Text.assemble("Run ", name(run.id), style="bold"))
    started = f"{datetime.fromtimestamp(run.start, UTC):%Y-%m-%d %H:%M:%S} UTC"
    facts = {"began": started, "tenant": run.tenant, "session": run.session, "trace": run.trace_id, "in": run.parent}
    known = [f"{what} {value}" for what, value in facts.items() if value is not None]
    console.print(note(escaped(", ".join(known + [f"{label}={value}" for label, value in run.labels.items()]))))
    if not what_ifs:
        _timeline(console, "Timeline", "", family, {})
    for what_if in what_ifs:
        stops = Replay(family, what_if.limits).stops
        marks = {id(turn): "refused" for stop in stops for turn in stop.refused}
        marks |= {id(stop.turn): f"stop: {stop.reason}" for stop in stops}
        outcome = f"saves {dollars(sum(stop.saved_nano for stop in stops) / NANO)}" if stops else "stops nothing"
        _timeline(console, f"What if {what_if.text}", outcome, family, marks)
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


def _timeline(console: Console, title: str, aside: str, family: Family, marks: Mapping[int, str]) -> None:
    """`marks` are words for turns, by their `id()`."""

    def bar(step: Step) -> Bar:
        colour = _COLOURS[step.kind]
        label = Text(" ").join(filter(None, (Text(step.title, colour), name(step.name, ""))))
        if step.remark is not None:
            label.append(f" {escaped(step.remark)}", "dim")
        problem = marks.get(id(step.turn), step.problem)
        return Bar(step.depth, label, colour, step.start, step.seconds, step.usd, problem)

    section(console, title, aside, Waterfall(list(map(bar, steps(family, MOST_ROWS)))))
