"""The life of a round. A reply opens it, and it is closed by its results or for want of an answer.

A loop may run inside a tool that nobody times. Each context keeps the loops that wait for their tools there. A new loop
that the very same code begins is only the next job. One that is begun some other way is a guest of the open round,
whose run pays for it if that round is answered. It is a level deeper if it is in a task that the waiting one has
started, or if its stack holds the waiting one's, as in recursion.
"""

from __future__ import annotations

import asyncio
import sys
import time
import weakref
from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from ..faults import contained
from ..formats.encoding import Json, as_dict, as_list, as_text, field
from ..formats.messages import Reply, Request, ToolUse, read_tool_use
from ..formats.prompt import LOOK_BACK, blocks_of, pause_mark, whole_mark
from ..formats.results import FailureTest, Result, Status, read_result
from ..ledger.holds import spend
from ..runs import rules
from ..runs import tracker as tracking
from ..runs.limits import Limits
from ..runs.rules import Answer
from ..runs.state import Caller, Loop, Phase, Round, ToolCall
from ..runs.tracker import tracker
from . import conversations, runs
from .reports import (
    EXACT,
    FAILED,
    INFERRED,
    OK,
    SERVER,
    SHARED,
    UNANSWERED,
    Observed,
    RoundReport,
    Streaking,
    ToolReport,
    ToolsReport,
)
from .setup import Setup

if TYPE_CHECKING:
    from ..call import Turn

TOOL_ERROR, INFERRED_ERROR = "tool_error", "inferred_error"
_MOST_GUESTS, _MOST_WAITING = 10_000, 16
_PAUSES = ("pause_turn", "compaction", "server_timeout")
_MOST_CALLS = 256


# Opening


def open_for(turn: Turn, request: Request, reply: Reply, early: list[str], sent_at: int) -> None:
    """Open what the reply asks for: a round of calls, or a resume. `early` IDs are open already."""
    if reply.uses or reply.server_results:
        asked = [use for use in reply.uses if not use.on_server]
        if len(asked) < len(reply.uses) or reply.server_results:
            _follow_server_calls(turn, reply, sent_at)
        if asked := _without(asked, early) if early else asked:
            ask(turn, request, asked)
    if reply.stop_reason in _PAUSES or (reply.stop_reason == "max_tokens" and reply.is_resumable):
        pause = pause_mark(next((use.id for use in reversed(reply.uses) if use.on_server), ""))
        with tracker.lock:
            _open(_round(turn, request), pause)
    elif turn.asks is not None and not turn.asks.calls:  # a later attempt has finished the paused turn
        abandon(turn.setup, turn.asks)
        turn.asks = None


def ask(turn: Turn, request: Request, uses: list[ToolUse]) -> None:
    _note_tools(turn)
    declared = turn.prompt.head.toolset.names
    with tracker.lock:
        round = _round(turn, request)
        for use in uses:
            call = ToolCall.of(use, round, use.name in declared)
            round.calls.append(call)
            _open(round, use.id)
            if use.name in tracker.waiting.names:
                tracker.waiting.add(call)
        for run in turn.lineage:
            run.tool_calls += len(uses)
        oldest = next(iter(tracker.open_rounds)) if len(tracker.open_rounds) > tracking.MOST_OPEN else None
    if oldest is not None:
        abandon(turn.setup, oldest)


def _without(uses: list[ToolUse], opened: list[str]) -> list[ToolUse]:
    """A relay may give two calls one ID, so each opened ID cancels one call only."""
    left, rest = Counter(opened), []
    for use in uses:
        left[use.id] -= 1
        if left[use.id] < 0:
            rest.append(use)
    return rest


def _round(turn: Turn, request: Request) -> Round:
    if turn.asks is None:
        turn.asks = turn.loop.last_round = _new_round(turn, turn.tail.opening, time.time_ns())
        turn.asks.forced, turn.asks.forced_name = request.forces_tool, request.forced_name
        turn.asks.had_choice = len(turn.prompt.head.toolset.names) > 1
    return turn.asks


def _new_round(turn: Turn, opening: int, at: int) -> Round:
    limit = turn.endpoint.content_limit()
    return Round(turn.loop, opening, turn.origin.caller, at, turn.observed.parent, content_limit=limit)


def _note_tools(turn: Turn) -> None:
    """For tools that the request did not show, as on a thread that another process began."""
    if not turn.run.has_tools:
        runs.found_tools(turn.setup, turn.run, None, turn)


def _follow_server_calls(turn: Turn, reply: Reply, sent_at: int) -> None:
    _note_tools(turn)
    loop, now = turn.loop, time.time_ns()
    with tracker.lock:
        round = loop.server_round
        if round is None or not round.is_open:
            round = loop.server_round = _new_round(turn, loop.opening, sent_at)
            _open(round, None)
        round.calls += [ToolCall.of(use, round, declared=True) for use in reply.uses if use.on_server]
        waiting: dict[str, list[ToolCall]] = {}
        for call in reversed(round.calls):
            waiting.setdefault(call.id, []).append(call)
    ended = []
    for result in reply.server_results:
        if waiting.get(result.id):
            call = waiting[result.id].pop()
            outcome, error = (FAILED, TOOL_ERROR) if result.failed else (OK, None)
            ended += count(call, outcome, error, SERVER, sent_at, now, None, turn)
    turn.setup.observer.tools_ended(ToolsReport(ended))
    with tracker.lock:
        round.calls = [call for call in round.calls if not call.counted]
        if not round.calls:
            _close(round)


def _open(round: Round, key: str | None) -> None:
    """A later request finds it by `key`. Like `_close`, it needs the tracker's lock."""
    run = round.loop.run
    if key is not None:
        run.links.add(key, round)
        round.loop.linked = True
    tracker.open_rounds[round] = run.open_rounds[round] = None


def _close(round: Round) -> bool:
    """False if it was closed already."""
    run = round.loop.run
    if round not in run.open_rounds:
        return False
    del run.open_rounds[round]
    round.guests = {}
    tracker.open_rounds.pop(round, None)
    if round.keys:
        run.links.retire(round)
    return True


# Counting calls


def claim_count(call: ToolCall) -> bool:
    """True for the one caller that gets to count this call."""
    with tracker.lock:
        if call.counted:
            return False
        call.counted = True
        if call.wait_key is not None:
            tracker.waiting.remove(call)
        return True


def count(
    call: ToolCall,
    outcome: str,
    error: str | None,
    timing: str | None,
    start: int,
    end: int,
    content: object = None,
    turn: Turn | None = None,
) -> list[ToolReport]:
    """What to report of the call: nothing, if it has been counted. The traffic's timing yields to an exact one."""
    if not claim_count(call):
        return []
    if call.started_at is not None:
        timing, start, end = EXACT, call.started_at, max(call.started_at, call.ended_at or end)
    shown_by = turn.observed if turn else None
    ended = ToolReport(call.as_tool(), call.observed, outcome, error, timing, start, end, content, shown_by)
    call.input, call.observed = None, Observed()  # a closed round is kept for a while, so keep it small
    return [ended]


def outcome_of(result: Result) -> tuple[str, str | None]:
    if not result.failed:
        return OK, None
    return FAILED, INFERRED_ERROR if result.status is Status.INFERRED else TOOL_ERROR


def is_form(round: Round) -> bool:
    """Whether the model had to call this very tool, as it has for structured output."""
    return round.forced_name is not None or (round.forced and not round.had_choice)


# Closing


def take_results(turn: Turn, body: Json, request: Request) -> None:
    """For a request that answers a round, shows results, or ignores a call."""
    answers, tail = turn.answers, turn.tail
    forced = request.forced_name if answers is not None and answers.forced_name == request.forced_name else None
    if forced is not None or tail.ignored_tool is not None:
        missing = () if tail.ignored_tool is None else [tail.ignored_tool]
        turn.setup.observer.tools_ended(ToolsReport((), RoundReport(turn.run.observed, missing, forced_again=forced)))
    if answers is not None:
        answer(turn, answers, body, request.messages)
    elif tail.is_latest and not tail.has_new_message:
        turn.answers = _meet_halfway(turn, body, request.messages)
    if turn.run.links.running and tail.is_latest:
        _take_late_results(turn, request.messages)


def answer(turn: Turn, round: Round, body: Json, messages: list[Any]) -> None:
    """Count the round, unless this history has been sent before."""
    with tracker.lock:
        if round.answered:
            return
        round.answered, round.words, guests = True, turn.tail.words, round.guests
        _close(round)
    if guests and round.caller == turn.origin.caller:
        _pay_for(turn, guests)
    if round.calls:
        _count_results(turn, round, body, messages)
    round.turns, round.streaks, round.asked_under = turn.loop.turns, turn.loop.streaks, None


def _count_results(turn: Turn, round: Round, body: Json, messages: list[Any]) -> None:
    loop, limits, now = turn.loop, turn.limits, turn.started_at / 1e9
    if turn.origin.step is not None:
        blocks = turn.origin.step.results
    else:
        blocks = _latest_results(messages, turn.tail.result_at, round.calls)
    answers, missing, waited = [], [], (turn.started_at - round.asked_at) / 1e9
    ended: list[ToolReport] = []
    timing = INFERRED if len(round.calls) == 1 else SHARED
    for call in round.calls:
        if call.name == "wait" and _has_wait_tool(body):
            waited = max(waited, rules.WAIT_TOOL_SECONDS)
        if not blocks.get(call.id):
            missing.append(call.name)
            continue
        result = _take_result(turn, call, blocks[call.id].pop(0), timing, ended)
        answers.append(_judge(loop, call, result, limits, now))
        if call.name not in conversations.index.answered_tools:
            with tracker.lock:
                conversations.index.answered_tools.put(call.name, None)
    if running := round.loop.run.links.running:
        for call_id, later in blocks.items():
            while later and (earlier := running.get(call_id)) is not None:
                result = _take_result(turn, earlier, later.pop(0), INFERRED, ended)
                answers.append(_judge(loop, earlier, result, limits, now))
    if answers:  # the round's loop is another, where that has moved to this block
        round.loop.streaks = loop.streaks = rules.after_round(loop.streaks, answers, waited, round.forced)
    if missing:
        ended += _leave_unanswered(round)
    streaking = Streaking(loop.streaks, limits)
    shown = RoundReport(turn.run.observed, missing, any(blocks.values()), None, answers, loop.observed, streaking)
    turn.setup.observer.tools_ended(ToolsReport(ended, shown))


def _judge(loop: Loop, call: ToolCall, result: Result, limits: Limits, now: float | None) -> Answer:
    """Adds the result to those that the loop has had from this call. With no `now`, drift counts as a difference."""
    so_far = loop.calls[call.signature] = rules.after_result(loop.calls.pop(call.signature, None), result, now)
    if len(loop.calls) > _MOST_CALLS:
        del loop.calls[next(iter(loop.calls))]
    steady, is_polling, repeats, failures = so_far.steady, call.name in limits.polling_tools, 0, 0
    if not is_polling:
        repeats, failures = so_far.times[steady], so_far.failures.get(steady, 0)
    timed = (call.started_at, call.ended_at) if call.started_at and call.ended_at else None
    return Answer(call.name, call.signature, result, steady, repeats, failures, is_polling, call.declared, timed)


def _has_wait_tool(body: Json) -> bool:
    """The API's own. A thread does not show its tools."""
    kinds = [as_text(as_dict(tool).get("type")) for tool in as_list(body.get("tools"))]
    return not kinds or any(kind.startswith("wait_") for kind in kinds)


def _take_result(turn: Turn, call: ToolCall, block: Json, timing: str, ended: list[ToolReport]) -> Result:
    """The call is added to `ended`, unless it is still running or has been counted."""
    result, asked = read_result(block, call.name, turn.setup.is_failure), call.round
    if call.raised and result.status is not Status.FLAGGED:
        result = replace(result, status=Status.UNFLAGGED, failed=True)
    if result.status is Status.RUNNING:
        _keep_running(call)
        return result
    if asked.loop.run.links.running:
        _stop_running(call)
    outcome, error = outcome_of(result)
    end = max(asked.asked_at, turn.started_at)
    ended += count(call, outcome, error, timing, asked.asked_at, end, block.get("content"), turn)
    return result


def _keep_running(call: ToolCall) -> None:
    """A round of its own keeps it open."""
    with tracker.lock:
        running = call.round.loop.run.links.running
        if call.id not in running and not call.counted:
            call.round, call.ended_at = replace(call.round, calls=[call], keys=[], answered=False), None
            _open(call.round, None)
            running[call.id] = call


def _stop_running(call: ToolCall) -> None:
    with tracker.lock:
        running = call.round.loop.run.links.running
        if running.get(call.id) is call:
            del running[call.id]
            _close(call.round)
            call.ended_at = None  # its function may have returned long ago, having only started the work


def _take_late_results(turn: Turn, messages: list[Any]) -> None:
    """Those of running calls, in a request that answers no open round: the model did not wait for them."""
    running = turn.run.links.running
    ended: list[ToolReport] = []
    for block in _result_blocks(messages[turn.tail.result_at]):
        if (call := running.get(as_text(block.get("tool_use_id")))) is not None:
            _take_result(turn, call, block, INFERRED, ended)
    turn.setup.observer.tools_ended(ToolsReport(ended))


def _meet_halfway(turn: Turn, body: Json, messages: list[Any]) -> Round:
    """Take the loop's turns and rounds from its history. Only the last round is counted, and with no time."""
    setup, loop, at = turn.setup, turn.loop, turn.started_at
    round = Round(loop, loop.opening, turn.origin.caller, at, answered=True, shown=whole_mark(body, messages))
    turns, has_wait_tool = _past_turns(round, messages, setup.is_failure), _has_wait_tool(body)
    asked = [past for past in turns if past]
    for past in asked:
        # A history does not show which rounds waited, so a time in a result has to pass for progress.
        if answers := [_judge(loop, call, result, turn.limits, None) for call, result in past if result]:
            waits = has_wait_tool and any(call.name == "wait" for call, _ in past)
            loop.streaks = rules.after_round(loop.streaks, answers, rules.WAIT_TOOL_SECONDS if waits else 0)
    round.turns = loop.turns = len(turns)
    round.streaks = loop.streaks
    missing, ended = [], []
    for call, result in asked[-1] if asked else ():
        round.calls.append(call)
        with tracker.lock:
            _open(round, call.id)
            call.counted = conversations.index.counted_elsewhere.pop((call.id, call.signature), False) is None
            for outer in turn.lineage if result is not None and not call.counted else ():
                outer.tool_calls += 1
        if result is None:
            missing.append(call.name)
        elif result.status is not Status.RUNNING:
            ended += count(call, *outcome_of(result), None, at, at)
    with tracker.lock:
        _close(round)
    known = {call.id for call in round.calls}
    has_unknown = bool(asked) and not known.issuperset(_latest_results(messages, len(messages) - 1, round.calls))
    shown = RoundReport(turn.run.observed, missing, has_unknown and not (has_wait_tool and body.get("tools")))
    setup.observer.tools_ended(ToolsReport(ended, shown))
    return round


@contained
def abandon(setup: Setup, round: Round) -> None:
    with tracker.lock:
        was_open = _close(round)
    if was_open:
        setup.observer.tools_ended(ToolsReport(_leave_unanswered(round)))
        round.asked_under = None
        round.drop_outline()


def _leave_unanswered(round: Round) -> list[ToolReport]:
    running, ended = round.loop.run.links.running, []
    for call in round.calls:
        if call.round is not round:  # it is running, in a round of its own
            continue
        if running.get(call.id) is call:
            running.pop(call.id, None)
            ended += count(call, UNANSWERED, None, INFERRED, round.asked_at, round.asked_at)
        elif call.started_at is None:
            timing = SERVER if call.on_server else INFERRED if len(round.calls) == 1 else SHARED
            ended += count(call, UNANSWERED, None, timing, round.asked_at, round.asked_at)
        elif call.ended_at is not None:  # it ran and returned; one still running is counted when it ends
            ended += count(call, OK, None, EXACT, call.started_at, call.ended_at)
    return ended


# Loops inside its tools


class Place(NamedTuple):
    """Where a loop made its last request."""

    loop: weakref.ref[Loop]
    caller: Caller
    task: weakref.ref[asyncio.Task[Any]] | None
    stack: list[int]


places: ContextVar[tuple[Place, ...]] = ContextVar("otel_claude.places", default=())


def place(turn: Turn, has_tools: bool) -> None:
    before, loop, caller = places.get(), turn.loop, turn.origin.caller
    stack, around = _stack(), []
    for other in before:
        round = waiting.last_round if (waiting := other.loop()) else None
        if round is None or round is turn.answers or not round.is_open:
            continue
        if other.stack != stack if other.caller == caller else _is_alive(other):
            around.append(other)
            if turn.answers is None:
                _take_guest(turn, round, other.caller != caller or _holds(stack, other.stack))
    if has_tools:
        task = asyncio.current_task() if turn.origin.event_loop is not None else None
        around.append(Place(weakref.ref(loop), caller, weakref.ref(task) if task else None, stack))
    places.set(tuple(around[-_MOST_WAITING:]))


def _is_alive(other: Place) -> bool:
    """A context outlives its task, as in a connection that is kept open."""
    task = other.task() if other.task else None
    return task is not None and not task.done()


def _stack() -> list[int]:
    frame: FrameType | None = sys._getframe(2)
    codes = []
    while frame is not None:
        codes.append(id(frame.f_code))
        frame = frame.f_back
    return codes


def _holds(stack: list[int], shorter: list[int]) -> bool:
    rest = iter(stack)
    return all(code in rest for code in shorter)


def _take_guest(turn: Turn, round: Round, is_deeper: bool) -> None:
    """The turn begins a loop where the round's tools would run."""
    guest, host = turn.lineage[-1], round.loop.run
    if is_deeper and round.calls and not is_form(round):
        turn.loop.go_inside(round.calls[0])
    if not host.is_block and guest not in host.lineage and guest.tenant is None and len(round.guests) < _MOST_GUESTS:
        round.guests[guest] = None


def _pay_for(turn: Turn, guests: dict[Any, None]) -> None:
    """The sub-agents that have come and gone in the round's tools."""
    for guest in guests:
        with tracker.lock:
            if guest.has_host or not (guest.phase is Phase.ENDED or guest in tracker.forced_runs):
                continue
            guest.has_host = True
            for run in turn.lineage:
                run.turns, run.tool_calls = run.turns + guest.turns, run.tool_calls + guest.tool_calls
        spend(turn.lineage, guest.spent)


# Reading results from a history


_PastCall = tuple[ToolCall, Result | None]


def _result_blocks(message: Any) -> list[Json]:
    return [block for block in blocks_of(message) if type(block) is dict and block.get("type") == "tool_result"]


def _latest_results(messages: list[Any], at: int, asked: Sequence[ToolCall]) -> dict[str, list[Any]]:
    """The result blocks, by ID, from message `at` back to the reply that made the `asked` calls."""
    found: dict[str, list[Any]] = {}
    missing = {call.id for call in asked}
    for index in range(at, max(at - 2 * len(asked) - LOOK_BACK, -1), -1):
        results = _result_blocks(messages[index])
        if found and not any(as_text(block.get("tool_use_id")) in missing for block in results):
            if results:
                break  # an earlier round's
            continue
        for block in results:
            call_id = as_text(block.get("tool_use_id"))
            found.setdefault(call_id, []).append(block)
            missing.discard(call_id)
        if not missing:
            break
    return found


def _past_turns(round: Round, messages: list[Any], is_failure: FailureTest | None) -> list[list[_PastCall]]:
    """The calls of each turn since the last user message without tool results, oldest first."""
    turns: list[list[_PastCall]] = []
    results: dict[str, Json] = {}
    for message in reversed(messages):
        role, content = field(message, "role"), [as_dict(block) for block in blocks_of(message)]
        if role == "assistant":
            turns.append([_past_call(round, b, results, is_failure) for b in content if b.get("type") == "tool_use"])
        elif role == "user":
            found = {as_text(block.get("tool_use_id")): block for block in _result_blocks(message)}
            if not found and not results:
                break
            results.update(found)
        if role == "assistant" and turns[-1]:
            results = {}
    return turns[::-1]


def _past_call(round: Round, block: Json, results: dict[str, Json], is_failure: FailureTest | None) -> _PastCall:
    use = read_tool_use(block)
    result = read_result(results[use.id], use.name, is_failure) if use.id in results else None
    return ToolCall(round, use.id, use.name, None, use.signature, declared=False), result
