"""`otel-claude report`: opens the records that it is given, and answers the question that its options ask."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec
import typer
from rich.progress import Progress

from ..report.comparison import Comparison, Side, compare
from ..report.families import Family, Selection, families, select
from ..report.reader import Damage, RecordError, RecordFile
from ..report.record import RunEntry
from ..report.summary import Report
from ..report.what_if import WhatIf
from ..times import unix_time
from . import comparison_view, report_view, timeline
from .terminal import bad_options, counted, escaped, fail, new_console, print_json, warn

_USUAL_LABEL = "version"
_LARGE_BYTES = 20_000_000
_MOST_WARNINGS = 3


def report(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE...", help="What instrument(record=...) wrote. A dash is standard input."),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the report as one page that needs no network.")
    ] = None,
    sides: Annotated[
        tuple[str, str] | None,
        typer.Option(
            "--compare",
            metavar="BEFORE AFTER",
            help="Explain the change in the cost of a run: two records, or with FILE two labels such as version=7.",
        ),
    ] = None,
    fail_over: Annotated[
        str | None,
        typer.Option(metavar="PERCENT", help="With --compare, exit with 1 if cost or failures rose by, say, 10%."),
    ] = None,
    what_if: Annotated[
        list[str] | None,
        typer.Option(metavar="LIMITS", help="Replay the runs under usd=0.50,turns=15 or chat. Repeat it to compare."),
    ] = None,
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="Show one run as a timeline, by the start of its ID or trace ID.")
    ] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Only this agent, with its sub-agents.")] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant.")] = None,
    session: Annotated[str | None, typer.Option(metavar="ID", help="Only this session.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only runs with this label. Repeat it for more.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only runs from then: 2h, 7d, yesterday or 2027-01-31.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only runs begun before then. Times are UTC unless they say.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="N", min=1, max=10_000, help="Rows in each table.")] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """See where the money went, what a deploy changed, and which limits to set."""
    if not files and sides is None:
        fail("name a record, as in: otel-claude report runs.jsonl", 2)
    if sides is not None and (run is not None or what_if):
        fail("--compare cannot be used with --run or --what-if", 2)
    if html is not None and what_if:
        fail("--html cannot be used with --what-if", 2)
    if fail_over is not None and sides is None:
        fail("--fail-over needs --compare BEFORE AFTER", 2)
    if html is not None:
        refuse_to_overwrite(html, files or map(Path, sides or ()))
    names = {"agent": agent, "tenant": tenant, "session": session}
    labels = [(name, value) for name, value in names.items() if value is not None] + list(map(_label, label or ()))
    with bad_options():
        start = None if since is None else unix_time("--since", since)
        end = None if until is None else unix_time("--until", until)
    selection = Selection(tuple(labels), start, end)
    question = _Question(files or [], selection, Report(top, list(map(_what_if, what_if or ()))), html, as_json)
    try:
        if sides is not None:
            question.compare(sides, None if fail_over is None else _fraction(fail_over))
        elif run is not None:
            question.show_run(run)
        else:
            question.summarise()
    except RecordError as error:
        fail(str(error))


class _Question(msgspec.Struct):
    """What every kind of answer shares."""

    files: Sequence[Path]
    selection: Selection
    report: Report
    html: Path | None
    as_json: bool

    def summarise(self) -> None:
        for family in self._read(self.files):
            self.report.add(family)
        if self.as_json:
            print_json(msgspec.to_builtins(self.report.as_json()))
        elif not self.report.total.runs:
            print("The record has no runs yet." if self.selection == Selection() else "No run in the record matches.")
        elif self.html is None:
            report_view.show(new_console(), self.report)
        else:
            report_view.headline(new_console(), self.report)
        self._write_page()

    def show_run(self, start: str) -> None:
        found = _find(self._read(self.files), start)
        if self.as_json:
            print_json(timeline.as_json(found))
        else:
            timeline.show(new_console(), found, self.report.what_ifs)
        self.report.add(found)
        self._write_page()

    def compare(self, names: tuple[str, str], allowed: float | None) -> None:
        bare = f"{_USUAL_LABEL}=" if self.files else ""
        before, after = (Side(name if "=" in name else bare + name) for name in names)
        for side, family in self._sides(before, after):
            side.add(family)
            if side is after and self.html is not None:
                self.report.add(family)
        result = compare(before, after)
        print_json(msgspec.to_builtins(result)) if self.as_json else comparison_view.show(new_console(), result)
        self._write_page(result)
        if allowed is None:
            return
        allows, old, new = f"--fail-over allows {allowed * 100:g}%", result.before.unfinished, result.after.unfinished
        if round(new - old, 9) > allowed:
            fail(f"the runs that failed, were stopped or are open went from {old:.1%} to {new:.1%}, and {allows} more.")
        if result.is_over(allowed):
            fail(f"the cost of a run {comparison_view.verdict(result)}, and {allows}.")

    def _sides(self, before: Side, after: Side) -> Iterator[tuple[Side, Family]]:
        if not self.files:
            return ((side, family) for side in (before, after) for family in self._read([Path(side.totals.name)]))
        wanted = [(side, Selection((_label(side.totals.name),))) for side in (before, after)]
        return ((side, selection.of(family)) for family in self._read(self.files) for side, selection in wanted)

    def _read(self, paths: Sequence[Path]) -> Iterator[Family]:
        runs = read_records(paths, self.report.skipped)
        return runs if self.selection == Selection() else map(self.selection.of, runs)

    def _write_page(self, comparison: Comparison | None = None) -> None:
        if self.html is not None:
            from . import page  # its libraries are slow to import

            page.write(self.html, self.report, self.selection, comparison)
            if not self.as_json:
                print(f"Wrote {escaped(str(self.html))}")


def _what_if(text: str) -> WhatIf:
    try:
        return WhatIf(text)
    except ValueError as error:
        fail(f"--what-if {text[:80]!r}: {error}", 2)


def _label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        fail(f"write a label as NAME=VALUE, such as user=u7, not {text[:80]!r}", 2)
    return name, value


def _fraction(text: str) -> float:
    """The sign is needed, since 0.5 could be meant as a half or as half a percent."""
    percent = re.fullmatch(r"\+?(\d{1,9}(?:\.\d+)?) ?%", text.strip())
    if percent is None:
        fail(f"--fail-over must be a percentage such as 10%, not {text[:80]!r}", 2)
    return float(percent[1]) / 100


def _find(everything: Iterable[Family], start: str) -> Family:
    def is_meant(run: RunEntry) -> bool:
        return run.id.startswith(start) or (run.trace_id or "").startswith(start)

    candidates = filter(None, (select(family, is_meant) for family in everything))
    found, another = next(candidates, None), next(candidates, None)
    if found is None:
        raise RecordError(f"no run has an ID or a trace ID that starts with {start!r}")
    if another is not None:
        raise RecordError(f"{start!r} fits more than one run, such as {found[0].id} and {another[0].id}: give one ID.")
    return found


def read_records(paths: Sequence[Path], damage: list[Damage]) -> Iterator[Family]:
    """Once they are all read, what was skipped is added to `damage`."""
    try:
        with ExitStack() as stack:
            records = _open(paths, stack)
            yield from families(records)
    except OSError as error:
        raise RecordError(f"cannot read {error.filename or 'the record'}: {error.strerror}") from None
    for record in records:
        if record.damage.lines:
            damage.append(record.damage)
            _warn_of(record.damage)


def refuse_to_overwrite(page: Path, records: Iterable[Path]) -> None:
    """With `--html runs.jsonl other.jsonl`, a forgotten name would cost a record."""
    if str(page) == "-":
        fail("--html takes the name of a file, such as report.html", 2)
    if page.suffix.lower() == ".jsonl" or os.path.realpath(page) in map(os.path.realpath, records):
        fail(f"--html would overwrite the record {page}: give it a name such as report.html", 2)


def _open(paths: Sequence[Path], stack: ExitStack) -> list[RecordFile]:
    """A file that is named twice is read once."""
    distinct = {os.path.realpath(path): path for path in paths}.values()
    files = {"standard input" if str(path) == "-" else str(path): _seekable(path, stack) for path in distinct}
    if (console := new_console(stderr=True)).is_terminal:
        progress = Progress(console=console, transient=True)
        for name, file in files.items():
            if (size := os.fstat(file.fileno()).st_size) >= _LARGE_BYTES:
                files[name] = stack.enter_context(progress).wrap_file(file, size, description="Reading")
    return [RecordFile(name, file) for name, file in files.items()]


def _seekable(path: Path, stack: ExitStack) -> BinaryIO:
    file = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
    if str(path) != "-" and file.seekable():
        return file
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy


def _warn_of(damage: Damage) -> None:
    for number, problem in damage.first[:_MOST_WARNINGS]:
        warn(f"{damage.file}, line {number}, was skipped: {problem}.")
    if damage.lines > _MOST_WARNINGS:
        warn(f"{damage.file} has {counted(damage.lines, 'skipped line')} in all.")
