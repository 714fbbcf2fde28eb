"""Applies the rules to a turn, and makes a stop stick to what its limit counts over."""

from __future__ import annotations

import time
from collections.abc import Hashable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..faults import contained
from ..formats.messages import Reply, Request
from ..ledger.caps import Cap, no_room
from ..ledger.units import UNITS, Amounts, fits
from ..runs import rules
from ..runs.limits import Limits
from ..runs.state import Halt, Loop, RunState, WrapUp
from ..runs.tracker import tracker
from ..stop import LimitExceeded, Stop
from .conversations import index
from .reports import RAISE, WARN, WRAP_UP, StopReport

if TYPE_CHECKING:
    from ..call import Turn

_CONTINUED = " This cap covers the whole conversation. A run() block for each message gives each a cap of its own."
_SENT_BEFORE = " This task or thread has sent this very request before. A run() block would give it a new cap."


def check_limits(turn: Turn, request: Request) -> None:
    """Raise `LimitExceeded`, or mark the turn as the loop's last, or let it pass."""
    loop, run, lineage, limits = turn.loop, turn.run, turn.lineage, turn.limits
    if run.has_tools and not (run.turns or run.is_block):
        run.first_request = _digest_of(turn)
    if index.refused:
        _refuse_again(turn, request)
    holders: list[Loop | RunState] = [*lineage, loop]
    if loop.root is not None and loop.root.halt is not None and loop.root.halt.stop.reason == "depth":
        holders.append(loop.root)
    for holder in holders:
        if holder.halt is not None:
            _stopped_before(turn, request, holder.halt)
    if turn.wraps_up is None:
        if stop := rules.loop_stop(limits, loop.turns, loop.streaks, request.forces_tool):
            _stop(turn, request, stop, loop, limits)
        # It stops the whole tree: a tool that catches the stop would otherwise go on to fill every level above it.
        if loop.depth and (stop := rules.depth_stop(limits, loop.depth, loop.through)):
            _stop(turn, request, stop, loop.root, limits)
        for outer in reversed(lineage):
            theirs = limits if outer is run else outer.limits(turn.setup.limits)
            if (theirs.tool_calls is not None or theirs.seconds is not None) and turn.wraps_up is None:
                calls = outer.earlier_tool_calls + outer.tool_calls
                stop = rules.run_stop(theirs, calls, time.monotonic() - outer.clock_at_start)
                if stop is not None:
                    _stop(turn, request, stop, outer, theirs)
    if limits.context_tokens is not None and (stop := rules.context_stop(limits, turn.prompt.likely)):
        _stop(turn, request, stop, None, limits)


def caps_of(turn: Turn) -> tuple[list[Cap], list[Cap]]:
    """Those of the turn's runs that are enforced, and those that only warn."""
    enforced: list[Cap] = []
    watched: list[Cap] = []
    for run in turn.lineage:
        limits = turn.limits if run is turn.run else run.limits(turn.setup.limits)
        for unit, amount in limits._caps:
            (watched if limits.on_limit == WARN else enforced).append(Cap(unit, amount, run.sums[unit], run))
    return enforced, watched


def warn_if_short(turn: Turn, watched: list[Cap], least: Amounts) -> None:
    for cap in watched:
        if not fits(cap.limit, used := cap.run.used[cap.unit], least[cap.unit]):
            _report(turn, no_room(cap, used, least[cap.unit]), WARN, cap.run)


def refuse(turn: Turn, request: Request, stop: Stop, cap: Cap | None, paid: Reply | None) -> LimitExceeded:
    """A run's cap sticks to that run. Budgets are read afresh, and a busy cap may be free next time."""
    run = cap.run if cap is not None and stop.reason in UNITS else None
    _make(turn, stop, run, RAISE)
    if run is not None and turn.prompt.length:
        with tracker.lock:  # a retry would be a new run, with the whole cap to spend again
            if run is turn.run and not run.is_block and run.turns > 1:
                again = replace(stop, text=(stop.afterwards or stop.text) + _SENT_BEFORE)
                index.refused[_sender_of(turn), run.first_request] = again, None
            if paid is not None:
                index.refused[_sender_of(turn), _digest_of(turn)] = stop, paid
    return exception(turn, request, stop, paid)


def _refuse_again(turn: Turn, request: Request) -> None:
    with tracker.lock:
        refused = index.refused.get((_sender_of(turn), _digest_of(turn)))
    if refused is not None:
        raise exception(turn, request, *refused)


def _sender_of(turn: Turn) -> Hashable:
    """A thread may serve many users, and one of them must not be handed another's reply."""
    origin, user = turn.origin, turn.request and turn.request.user_id
    return origin.caller, origin.run and origin.run.id, turn.endpoint.account(), user, turn.setup.limits


def _digest_of(turn: Turn) -> int:
    request, prompt = turn.request, turn.prompt
    assert request is not None
    settings = request.model, request.max_tokens, str(request.thread)
    return hash((settings, prompt.head.fingerprint, prompt.transcript.digest))


def exception(turn: Turn, request: Request, stop: Stop, paid: Reply | None = None) -> LimitExceeded:
    turn.run.stopped_by = stop.reason
    if turn.answers is not None:  # a run that resumes this loop must not count its calls again
        index.count_elsewhere(turn.answers.calls)
    text = stop.text
    if turn.run.is_continued and stop.reason == "usd":
        text += _CONTINUED
    error = LimitExceeded(
        text,
        reason=stop.reason,
        limit=stop.limit,
        used=stop.used,
        budget=stop.budget,
        resets_at=stop.resets_at,
        trace_id=turn.setup.tracing.trace_id(turn.observed),
        messages=list(request.messages),
        thread=request.thread,
        reply=None if paid is None else contained(turn.endpoint.as_message)(paid.message),
    )
    contained(turn.endpoint.stopped)(error)
    return error


def _stopped_before(turn: Turn, request: Request, halt: Halt) -> None:
    """Each loop that was under way gets one answered turn to wrap up. A new loop gets none."""
    loop = turn.loop
    if not halt.wraps_up or loop.wrap_up is WrapUp.ANSWERED or not (loop.turns or loop.wrap_up is WrapUp.ASKED):
        raise exception(turn, request, halt.stop)
    turn.wraps_up, turn.run.stopped_by, loop.wrap_up = halt.stop, halt.stop.reason, WrapUp.ASKED


def _stop(turn: Turn, request: Request, stop: Stop, holder: Loop | RunState | None, limits: Limits) -> None:
    if limits.on_limit == WARN:
        _report(turn, stop, WARN, holder if isinstance(holder, RunState) else turn.run)
    elif limits.on_limit == WRAP_UP and holder is not None and stop.limit:
        _make(turn, stop, holder, WRAP_UP)
        turn.wraps_up, turn.loop.wrap_up = stop, WrapUp.ASKED
    else:
        _make(turn, stop, holder, RAISE)
        raise exception(turn, request, stop)


def _make(turn: Turn, stop: Stop, holder: Loop | RunState | None, action: str) -> None:
    with tracker.lock:
        is_new = holder is None or holder.halt is None or (holder.halt.wraps_up and action == RAISE)
        if holder is not None and is_new:
            holder.halt = Halt(replace(stop, text=stop.afterwards or stop.text), action == WRAP_UP)
        for run in turn.lineage:
            run.stopped_by = stop.reason
            if not isinstance(holder, RunState) or run is holder:
                break
    if is_new:  # many calls can meet one cap at once
        _report(turn, stop, action, turn.run)


def _report(turn: Turn, stop: Stop, action: str, owner: RunState) -> None:
    with tracker.lock:
        is_first = (stop.reason, action) not in owner.reported_stops
        if is_first:
            owner.reported_stops += ((stop.reason, action),)
    if is_first or action != WARN:
        names, was_sent = owner.observed.names, turn.attempts > 0
        report = StopReport(turn.run.observed, turn.observed, stop, action, names, is_first, was_sent, turn.waited)
        turn.setup.observer.stopped(report)
