"""Tool calls that are timed exactly: finding the call that some work is for, and counting it when the work ends."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

from ..formats.encoding import Json
from ..formats.messages import ToolUse, read_tool_use
from ..runs.state import Round, RunState, ToolCall
from ..runs.tracker import tracker
from . import rounds, runs
from .conversations import index
from .inputs import Origin, Step
from .reports import EXACT, FAILED, OK, ToolsReport
from .setup import installed

_MOST_COMPARED = 256


def claim_by_id(origin: Origin, block: object) -> ToolCall | None:
    """The call that a `tool_use` block stands for. One that this process never saw asked for is made up."""
    use = read_tool_use(block)
    with tracker.lock:
        if origin.call is not None and (origin.call.id, origin.call.signature) == (use.id, use.signature):
            return None  # already being timed
        homes = [run.links for run in origin.run.lineage] if origin.run else [index.outside]
        call = _first(links.waiting_call(use.id, use.signature, origin) for links in homes)
        if call is None:  # a worker that was handed the block, and not the run
            others = [index.outside] if origin.run else [run.links for run in tracker.blocks]
            call = _first(links.waiting_call(use.id, use.signature, origin) for links in others)
        if call is None:
            if any(links.knows(use.id, use.signature) for links in homes):
                return None  # run a second time, and counted once
            call = make_up(origin, use, is_declared=False)
            index.count_elsewhere([call])
        return _claimed(call)


def make_up(origin: Origin, use: ToolUse, is_declared: bool) -> ToolCall:
    """A call that no reply of this process has asked for."""
    with tracker.lock:
        run = origin.run or RunState.new(index.outside).start(None, time.time_ns())
        for outer in run.lineage:
            outer.tool_calls += 1
        return ToolCall.of(use, Round(run.new_loop(0, origin.call), 0, origin.caller, time.time_ns()), is_declared)


def ask_in_text(step: Step, use: ToolUse) -> None:
    """Opens a round for a call that the framework has found in the reply's text."""
    if step.turn is not None and step.turn.request is not None:
        rounds.ask(step.turn, step.turn.request, [use])


def next_step(before: Step | None, results: dict[str, list[Json]]) -> Step:
    """The step that answers the one before with these results."""
    round = before.turn.asks if before is not None and before.turn is not None else None
    if round is None or not results:
        return Step()
    round.forced = False  # such a framework always forces a tool, since it ends by one
    return Step(round, results)


def claim_by_arguments(
    origin: Origin, name: str, readings: Callable[[], Iterable[Mapping[str, Any]]]
) -> ToolCall | None:
    """The waiting call with this name whose input is among the arguments, in any of their `readings`."""
    with tracker.lock:
        if not tracker.waiting.any_for(name, tracker.open_rounds):
            return None
    lineage, timed, caller = origin.run.lineage if origin.run else (), origin.call, origin.caller

    def is_ours(call: ToolCall) -> bool:
        run = call.round.loop.run
        if timed is not None and call.round.loop.inside is not timed:  # inside a tool, only its sub-agent's calls
            return False
        return not lineage or not run.is_block or run in lineage or (run.exited and run.links is lineage[0].links)

    def closeness(call: ToolCall) -> tuple[bool, bool, bool]:
        round = call.round
        in_place = round.loop.run in lineage if lineage else not round.loop.run.is_block
        return round.caller == caller, in_place, round.caller.thread == caller.thread

    for arguments in readings():
        with tracker.lock:
            for alike in tracker.waiting.matches(name, arguments, caller):
                ours = [call for call, _ in zip(filter(is_ours, alike), range(_MOST_COMPARED), strict=False)]
                if ours:
                    round = max(ours, key=closeness).round  # of its equal calls, the first
                    return _claimed(next(call for call in reversed(ours) if call.round is round))
    return None


def prefixed_names(name: str) -> set[str]:
    """The names among the latest open calls that are this one with a prefix, as hosts give to a server's tools."""
    with tracker.lock:
        latest = islice(reversed(tracker.open_rounds), _MOST_COMPARED)
        names = {call.name for round in latest for call in round.calls if call.started_at is None}
    return {one for one in names if one.endswith((f"_{name}", f"-{name}"))}


def begin(call: ToolCall, span: Any = None, at: int | None = None) -> None:
    call.started_at = at or time.time_ns()
    installed.latest.tracing.begin_tool(call.observed, call.as_tool(), span, call.started_at)


def rest(call: ToolCall) -> None:
    """Its time ends here, unless it is tried again."""
    call.ended_at = time.time_ns()


def finish(
    call: ToolCall, at: int, error: str | None, content: object = None, *, is_final: bool = False, raised: bool = False
) -> None:
    """Unless it failed or `is_final`, a call stays uncounted until its result is sent, which may yet fail it."""
    run, now = call.round.loop.run, call.ended_at or at
    call.ended_at, call.raised, run.active_at = now, raised, max(run.active_at, now)
    if error or is_final or not call.round.is_open:
        ended = rounds.count(call, FAILED if error else OK, error, EXACT, now, now, content)
        installed.latest.observer.tools_ended(ToolsReport(ended))
    if not run.is_block and not run.turns and not run.in_flight:  # made up for this one call
        runs.end(installed.latest, run)


def _first(found: Iterable[ToolCall | None]) -> ToolCall | None:
    return next(filter(None, found), None)


def _claimed(call: ToolCall) -> ToolCall:
    call.started_at = time.time_ns()
    tracker.waiting.remove(call)
    return call
