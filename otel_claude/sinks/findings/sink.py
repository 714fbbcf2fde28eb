"""Applies the rules to the engine's events, keeps each run's findings, and tells the other sinks of a new one."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from ...engine import events
from ...engine.events import EXACT, INFERRED, UNANSWERED
from ...engine.turn import Turn
from ...runs.state import RunState
from ...runs.tracker import tracker
from ...telemetry.meter import label_text
from . import rules
from .caching import LONG_TOKENS, CacheWatch
from .finding import Finding, Found
from .repeats import LoopWatch, RequestWatch

_OWN, _WITH_CHILDREN = "findings", "findings with children"
_MOST_A_RUN = 100


def findings_of(run: RunState, with_children: bool = False) -> list[Finding]:
    """Only a block keeps its children's."""
    return list(run.notes.get(_WITH_CHILDREN if with_children else _OWN, {}).values())


class FindingSink:
    def __init__(self, emit: Callable[[events.Event], None]) -> None:
        self._emit, self._cache_watch, self._request_watch = emit, CacheWatch(), RequestWatch()

    def request_read(self, event: events.RequestRead) -> None:
        turn, forced = event.turn, event.request.forced_name
        if forced is not None and turn.answers is not None:
            self.note(turn.run, rules.in_tool_choice(turn.answers.forced_name, forced))
        if turn.tail.ignored_tool is not None:
            self.note(turn.run, [Finding("missing_result", turn.tail.ignored_tool)])

    def round_answered(self, event: events.RoundAnswered) -> None:
        loop, run = event.loop, event.turn.run
        found = [Finding("missing_result", name) for name in event.missing]
        for answer in event.answers:
            found += rules.in_result(answer.call.name, answer.result, answer.repeats)
        if event.has_unknown_result:
            found.append(Finding("unknown_result"))
        calls = [answer.call for answer in event.answers]
        if len(intervals := [(c.started_at, c.ended_at) for c in calls if c.started_at and c.ended_at]) > 1:
            found += rules.in_schedule(intervals)
        if calls:
            watch: LoopWatch = loop.notes.get(_OWN) or loop.notes.setdefault(_OWN, LoopWatch())
            found += watch.in_round(event.answers, loop.streaks.repeats > 0)
        if calls and (loop.streaks.stalled or loop.streaks.seems_failed):
            found += rules.in_streaks(loop.streaks, run.limits(event.turn.setup.limits))
        self.note(run, found)

    def tool_ended(self, event: events.ToolEnded) -> None:
        seconds = (event.end - event.start) / 1e9
        if seconds > rules.SLOW_SECONDS and event.timing in (EXACT, INFERRED) and event.outcome != UNANSWERED:
            self.note(event.call.round.loop.run, [Finding("slow_tool", event.call.name, seconds=seconds)])

    def attempt_settled(self, event: events.AttemptSettled) -> None:
        if event.is_dropped:
            return
        turn, reply, context = event.turn, event.reply, event.reply.context
        found = rules.in_reply(reply, rules.context_share(reply, event.bill), turn.prompt.head.toolset)
        found += self._request_watch.in_request(turn, event.request.model)
        if turn.follows is not None and turn.loop.turns > 1:
            found += rules.in_streaks(turn.loop.streaks, turn.run.limits(turn.setup.limits))
        if context is not None and context.input >= LONG_TOKENS and (rates := rules.context_rates(reply, event.bill)):
            found += self._cache_watch.in_usage(event.request.model, turn.prompt, context, rates)
        if found:
            self.note(turn.run, found, turn)

    def note(self, run: RunState, findings: Iterable[Finding], turn: Turn | None = None) -> None:
        """A run has each code once for each tool or cause. A repeat adds to its dollars and seconds."""
        for found in findings:
            found = replace(found, tool=found.tool and label_text(found.tool))
            with tracker.lock:
                new = _merge(run, _OWN, found)
                for outer in run.lineage:
                    if outer.is_block:
                        _merge(outer, _WITH_CHILDREN, found)
            if new is not None:
                self._emit(Found(run, new, turn))


def _merge(run: RunState, note: str, found: Finding) -> Finding | None:
    """The finding, if it is new."""
    known: dict[object, Finding] = run.notes.setdefault(note, {})
    key = found.code, found.tool, found.cause
    before = known.get(key)
    if before is None and len(known) < _MOST_A_RUN:
        return known.setdefault(key, replace(found, turn=max(1, run.turns)))
    if before is not None and (found.usd or found.seconds):
        known[key] = replace(before, usd=before.usd + found.usd, seconds=before.seconds + found.seconds)
    return None
