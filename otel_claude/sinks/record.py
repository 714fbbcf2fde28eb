"""Writes the run record as runs go. Its format is in `report/record.py`.

Whatever costs money is written at once, so that the report shows a live run and a killed worker's paid turns. Tool
calls and stops wait for their run's next line. A run's lines are open until one says that it has ended.
"""

from __future__ import annotations

import os
import time

import msgspec
from msgspec import Struct

from ..engine import events
from ..engine.events import RAISE, UNANSWERED, WARN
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
from ..runs.state import Phase, RunState
from ..runs.tracker import tracker
from ..telemetry.meter import label_text
from . import spans
from .findings import Finding
from .findings.sink import findings_of
from .once import is_first_stop
from .profile import TurnProfile, profile_of
from .record_file import Recorder

_KEY = "record"


class _Progress(Struct):
    """What has been written of a run, and what waits for its next line. It changes under the tracker's lock."""

    lines: int = 0
    is_open: bool = False
    findings: list[Finding] = []
    turns: list[TurnEntry] = []
    tools: list[ToolEntry] = []
    charges: list[ChargeEntry] = []
    stops: list[StopEntry] = []


class RecordSink:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def attempt_sent(self, event: events.AttemptSent) -> None:
        turn, loop, run = event.turn, event.turn.loop, event.turn.run
        if turn.attempts:
            return
        turn.notes[_KEY] = TurnEntry(
            at=_seconds_into(run, turn.started_at),
            seconds=0,
            model=label_text(event.request.model),
            usd=0,
            input=0,
            output=0,
            loop=loop.number,
            turns=loop.turns,
            stalled=loop.streaks.stalled,
            failed=loop.streaks.failed,
            seems_failed=loop.streaks.seems_failed if loop.streaks.seems_failed > loop.streaks.failed else 0,
            same_failures=loop.streaks.same_failures,
            forced=loop.streaks.forced,
            depth=loop.depth,
            forces=event.request.forces_tool,
            context=turn.prompt.likely,
            tool_calls=run.earlier_tool_calls + run.tool_calls,
            spent_usd=run.used[USD] / NANO,
            spent_tokens=run.used[TOKENS],
            least_usd=event.least[USD] / NANO,
            least_tokens=event.least[TOKENS],
        )

    def turn_ended(self, event: events.TurnEnded) -> None:
        turn, run = event.turn, event.turn.run
        if (entry := turn.notes.get(_KEY)) is None:
            return
        entry.seconds, entry.error = round(max(0, event.at - turn.started_at) / 1e9, 4), turn.error
        _add_bills(entry, turn.bills)
        _add_profile(entry, profile_of(turn))
        with tracker.lock:
            _progress(run).turns.append(entry)
        ends_its_run = not run.is_block and run.phase is not Phase.OPEN and turn.asks is None and turn.error is None
        if not (ends_its_run and run.in_flight == 1 and not run.open_rounds):  # so a lone call takes one line
            self._write(run, event.at)

    def tool_ended(self, event: events.ToolEnded) -> None:
        run, is_timed = event.call.round.loop.run, event.timing and event.outcome != UNANSWERED
        seconds = round((event.end - event.start) / 1e9, 6) if is_timed else None
        entry = ToolEntry(
            label_text(event.call.name), event.outcome, _seconds_into(run, event.start), event.timing, seconds
        )
        with tracker.lock:
            progress = _progress(run)
            progress.tools.append(entry)
            is_late = progress.lines and not progress.is_open
        if is_late:
            self._write(run)

    def charged(self, event: events.Charged) -> None:
        run, what, usd = event.run, label_text(event.what), event.nano / NANO
        if run is None:  # it is a run by itself, like a lone call
            start, charges = round(event.at / 1e9, 4), [ChargeEntry(what, usd, 0)]
            self._recorder.write(
                RunEntry(v=FORMAT, id=os.urandom(8).hex(), start=start, seconds=0, usd=usd, tokens=0, charges=charges)
            )
            return
        with tracker.lock:
            _progress(run).charges.append(ChargeEntry(what, usd, _seconds_into(run, event.at)))
        self._write(run, event.at)

    def stopped(self, event: events.Stopped) -> None:
        if event.action == WARN or not is_first_stop(self, event):
            return
        stop, at = event.stop, _seconds_into(event.run, time.time_ns())
        is_refused = event.action == RAISE and not event.turn.attempts
        budget = stop.budget and label_text(stop.budget)
        entry = StopEntry(stop.reason, at, is_refused, stop.limit, stop.used, budget, stop.text)
        with tracker.lock:
            _progress(event.run).stops.append(entry)

    def run_ended(self, event: events.RunEnded) -> None:
        run = event.run
        progress = run.notes.get(_KEY)
        has_news = progress is not None and (progress.is_open or progress.turns or progress.tools or progress.stops)
        if has_news or (event.is_first and (run.is_block or run.stopped_by)):
            self._write(run)

    def _write(self, run: RunState, now: int = 0) -> None:
        """The runs around it get a first line too, since they may have no turn of their own."""
        with tracker.lock:
            unwritten = [outer for outer in reversed(run.outer) if not _progress(outer).lines]
            lines = [_next_line(one, now) for one in (*unwritten, run)]
        for line in lines:
            self._recorder.write(line)


def _progress(run: RunState) -> _Progress:
    progress: _Progress = run.notes.get(_KEY) or run.notes.setdefault(_KEY, _Progress())
    return progress


def _next_line(run: RunState, now: int) -> RunEntry:
    """`now` is the time of a turn's end or a charge, which the run's own clock does not yet show."""
    progress, findings, is_open, spent = _progress(run), findings_of(run), run.phase is not Phase.ENDED, run.spent
    run.notes[_KEY] = _Progress(progress.lines + 1, is_open, findings)
    is_repeat = is_open and findings == progress.findings
    return RunEntry(
        v=FORMAT,
        id=run.id,
        part=progress.lines + 1,
        open=is_open,
        parent=run.parent.id if run.parent else None,
        agent=run.name and label_text(run.name),
        tenant=run.tenant and label_text(run.tenant),
        session=run.session and label_text(run.session),
        labels={name: label_text(value) for name, value in run.labels.items()},
        trace_id=spans.trace_id(spans.of_run(run)),
        start=round(run.started_at / 1e9, 4),
        seconds=_seconds_into(run, max(now, run.active_at, run.started_at)),
        usd=spent[USD] / NANO,
        tokens=spent[TOKENS],
        stopped_by=run.stopped_by,
        error=run.error,
        turns=progress.turns,
        tools=progress.tools,
        charges=progress.charges,
        stops=progress.stops,
        findings=[] if is_repeat else msgspec.convert(findings, list[FindingEntry], from_attributes=True),
    )


def _add_bills(entry: TurnEntry, bills: list[Bill]) -> None:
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


def _add_profile(entry: TurnEntry, profile: TurnProfile) -> None:
    entry.costs, entry.output_costs = (
        {label_text(source): round(nano) / NANO for source, nano in costs.items() if nano >= 1}
        for costs in (profile.costs, profile.output_costs)
    )
    entry.prompt = {label_text(source): round(tokens) for source, tokens in profile.prompt.items() if tokens >= 1}


def _seconds_into(run: RunState, at: int) -> float:
    return round((at - run.started_at) / 1e9, 4)
