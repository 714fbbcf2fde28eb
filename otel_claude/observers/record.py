"""Writes the run record as runs go, beside any number of other processes. Its format is in `report/record.py`.

Whatever costs money is written at once, so that the report shows a live run and a killed worker's paid turns. Tool
calls and stops wait for their run's next line. A run's lines are open until one says that it has ended.
"""

from __future__ import annotations

import logging
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from .. import forks
from ..engine.reports import (
    RAISE,
    UNANSWERED,
    WARN,
    ChargeReport,
    ObservedRun,
    RunReport,
    Standing,
    StopReport,
    ToolsReport,
    TurnReport,
)
from ..faults import log_once
from ..ledger.units import TOKENS, USD
from ..pricing import NANO
from ..pricing.cost import Bill, total
from ..report.record import (
    FORMAT,
    NANO_DIGITS,
    ChargeEntry,
    FindingEntry,
    ModelEntry,
    RunEntry,
    StopEntry,
    ToolEntry,
    TurnEntry,
)
from ..telemetry.meter import label_text
from .costs import Split
from .findings import Finding
from .spans import trace_id

_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
_SETTLING_SECONDS, _POLL_SECONDS = 0.02, 0.0005

_lock = forks.leaf_lock()


class Progress(Struct):
    """What has been written of a run, and what waits for its next line."""

    lines: int = 0
    has_ended: bool = False
    totals: RunReport | None = None
    """As its last line had them, like `findings`."""
    findings: list[Finding] = []
    turns: list[TurnEntry] = []
    tools: list[ToolEntry] = []
    charges: list[ChargeEntry] = []
    stops: list[StopEntry] = []


class Record:
    def __init__(self, file: RecordFile) -> None:
        self._file = file

    def turn_ended(self, turn: TurnReport) -> None:
        if turn.standing is None or turn.totals is None:
            return
        entry = _turn_entry(turn, turn.standing)
        with _lock:
            progress = _progress(turn.run)
            progress.turns.append(entry)
            progress.has_ended = False
        if not turn.ends_its_run:  # so a lone call takes one line
            self._write(turn.totals, turn.ended_at)

    def tools_ended(self, tools: ToolsReport) -> None:
        for ended in tools.ended:
            run = ended.tool.run
            entry = ToolEntry(label_text(ended.tool.name), ended.outcome, _seconds_into(run, ended.start), ended.timing)
            if ended.timing and ended.outcome != UNANSWERED:
                entry.seconds = round((ended.end - ended.start) / 1e9, 6)
            with _lock:
                progress = _progress(run)
                progress.tools.append(entry)
            if progress.has_ended and progress.totals is not None:
                self._write(progress.totals, ended.end)

    def charged(self, charge: ChargeReport) -> None:
        totals, what, usd = charge.totals, label_text(charge.what), charge.nano / NANO
        if totals is None:  # it is a run by itself, like a lone call
            start, charges = round(charge.at / 1e9, 4), [ChargeEntry(what, usd, 0)]
            self._file.write(
                RunEntry(v=FORMAT, id=os.urandom(8).hex(), start=start, seconds=0, usd=usd, tokens=0, charges=charges)
            )
            return
        with _lock:
            _progress(totals.run).charges.append(ChargeEntry(what, usd, _seconds_into(totals.run, charge.at)))
        self._write(totals, charge.at)

    def stopped(self, report: StopReport) -> None:
        if report.action == WARN or not report.is_first:
            return
        stop, at = report.stop, _seconds_into(report.run, time.time_ns())
        is_refused = report.action == RAISE and not report.was_sent
        budget = stop.budget and label_text(stop.budget)
        entry = StopEntry(stop.reason, at, is_refused, stop.limit, stop.used, budget, stop.text)
        with _lock:
            _progress(report.run).stops.append(entry)

    def run_ended(self, totals: RunReport) -> None:
        with _lock:
            progress = _progress(totals.run)
            has_news = (progress.lines and not progress.has_ended) or progress.turns or progress.tools or progress.stops
            progress.has_ended = True
        if has_news or (totals.endings == 1 and (totals.run.is_block or totals.stopped_by)):
            self._write(totals, 0)

    def _write(self, totals: RunReport, now: int) -> None:
        """The runs around it get a first line too, since they may have no turn of their own."""
        with _lock:
            lines, outer = [_next_line(totals, now)], totals.parent
            while outer is not None and not _progress(outer.run).lines:
                lines.append(_next_line(outer, now))
                outer = outer.parent
        for line in reversed(lines):
            self._file.write(line)


def _progress(run: ObservedRun) -> Progress:
    if run.progress is None:
        run.progress = Progress()
    return run.progress


def _next_line(totals: RunReport, now: int) -> RunEntry:
    """`now` is the time of a turn's end or a charge, which the run's own clock does not yet show."""
    run, names, progress = totals.run, totals.run.names, _progress(totals.run)
    if progress.totals is not None and progress.totals.spent > totals.spent:  # another thread's report overtook it
        totals = progress.totals
    findings = list(run.findings.values())
    run.progress = Progress(progress.lines + 1, progress.has_ended, totals, findings)
    is_repeat = not progress.has_ended and findings == progress.findings
    return RunEntry(
        v=FORMAT,
        id=totals.id,
        part=progress.lines + 1,
        open=not progress.has_ended,
        parent=totals.parent.id if totals.parent else None,
        agent=names.agent and label_text(names.agent),
        tenant=names.tenant and label_text(names.tenant),
        session=names.session and label_text(names.session),
        labels={name: label_text(value) for name, value in names.labels.items()},
        trace_id=trace_id(run.span),
        start=round(run.started_at / 1e9, 4),
        seconds=_seconds_into(run, max(now, totals.active_at, run.started_at)),
        usd=totals.spent[USD] / NANO,
        tokens=totals.spent[TOKENS],
        stopped_by=totals.stopped_by,
        error=totals.error,
        turns=progress.turns,
        tools=progress.tools,
        charges=progress.charges,
        stops=progress.stops,
        findings=[] if is_repeat else msgspec.convert(findings, list[FindingEntry], from_attributes=True),
    )


def _turn_entry(turn: TurnReport, before: Standing) -> TurnEntry:
    streaks = before.streaks
    entry = TurnEntry(
        at=_seconds_into(turn.run, turn.started_at),
        seconds=round(max(0, turn.ended_at - turn.started_at) / 1e9, 4),
        model=label_text(turn.model or ""),
        usd=0,
        input=0,
        output=0,
        error=turn.error,
        loop=before.loop,
        turns=before.turns,
        stalled=streaks.stalled,
        failed=streaks.failed,
        seems_failed=streaks.seems_failed if streaks.seems_failed > streaks.failed else 0,
        same_failures=streaks.same_failures,
        forced=streaks.forced,
        depth=before.depth,
        forces=before.forces,
        context=before.context,
        tool_calls=before.tool_calls,
        spent_usd=before.used[USD] / NANO,
        spent_tokens=before.used[TOKENS],
        least_usd=before.least[USD] / NANO,
        least_tokens=before.least[TOKENS],
    )
    _add_bills(entry, turn.bills)
    _add_splits(entry, turn.turn.splits)
    return entry


def _add_bills(entry: TurnEntry, bills: Sequence[Bill]) -> None:
    nano, entry.basis = total(bills)
    entry.usd = nano / NANO
    served: dict[str, ModelEntry] = {}
    for line in (line for bill in bills for line in bill.lines):
        name, usage = label_text(line.model), line.usage
        model = served.get(name) or served.setdefault(name, ModelEntry(name, 0, 0, 0))
        model.usd = round(model.usd + line.nano / NANO, NANO_DIGITS)
        for paid in (model, entry):
            paid.input += usage.prompt
            paid.output += usage.output
            paid.cache_read += usage.cache_read
            paid.cache_write += usage.cache_write
    if served.keys() != {entry.model}:
        entry.served = list(served.values())


def _add_splits(entry: TurnEntry, splits: Sequence[Split]) -> None:
    entry.costs = _in_dollars([split.by_source for split in splits])
    entry.output_costs = _in_dollars([split.for_output for split in splits])
    prompt = next((split.prompt for split in reversed(splits) if split.prompt), {})
    entry.prompt = {label_text(source): round(tokens) for source, tokens in prompt.items() if tokens >= 1}


def _in_dollars(parts: Sequence[Mapping[str, float]]) -> dict[str, float]:
    sums: Counter[str] = Counter()
    for part in parts:
        sums.update(part)
    return {label_text(source): round(nano) / NANO for source, nano in sums.items() if nano >= 1}


def _seconds_into(run: ObservedRun, at: int) -> float:
    return round((at - run.started_at) / 1e9, 4)


class RecordFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._cut_at: int | None = None
        self._path = str(Path(path).expanduser().absolute())
        try:
            os.close(self._open())
        except OSError as error:
            raise OSError(error.errno, f"record: cannot write to {self._path}: {error.strerror}") from None

    def write(self, entry: RunEntry) -> None:
        """One `write` in append mode, so that the lines of many processes never mix, and a killed one loses none."""
        line = msgspec.json.encode(entry) + b"\n"
        try:
            file = self._open()  # each time, so that the file can be rotated
            try:
                os.write(file, b"\n" + line if self._ends_mid_line(file) else line)
            finally:
                os.close(file)
        except OSError as error:
            message = "Runs are missing from the record %s: %s. Calls go on."
            log_once(("record", error.errno), logging.ERROR, message, self._path, error.strerror)

    def _open(self) -> int:
        return os.open(self._path, _FLAGS, 0o666)

    def _ends_mid_line(self, file: int) -> bool:
        """A full disk can cut a line, which must not spoil the next. Another writer's line may only look cut."""
        watched, give_up = self._cut_at, 0.0  # so that a disk that stays full costs one wait
        while True:
            try:
                size = os.lseek(file, -1, os.SEEK_END)
            except OSError:  # empty, or a pipe
                return False
            if os.read(file, 1) == b"\n":
                return False
            if size != watched:
                watched, give_up = size, time.monotonic() + _SETTLING_SECONDS
            elif time.monotonic() >= give_up:
                self._cut_at = size
                return True
            time.sleep(_POLL_SECONDS)
