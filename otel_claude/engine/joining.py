"""Which round a request answers, and so which loop and run it belongs to."""

from __future__ import annotations

from msgspec.structs import replace

from ..formats.encoding import Json, as_list, as_text
from ..formats.history import Tail, earlier_results, whole_mark
from ..ledger.holds import spend
from ..ledger.units import USD
from ..runs.links import Asker, is_made_up
from ..runs.state import Loop, Phase, Round, RunState
from ..runs.tracker import Position, tracker
from . import follow_ups
from .inputs import Endpoint, Origin


def join(
    endpoint: Endpoint, origin: Origin, body: Json, tail: Tail, now: int
) -> tuple[Loop, Round | None, Tail, Position | None]:
    """The tail that comes back shows where the round's results are."""
    block = origin.run if origin.run is not None and origin.run.is_block else None
    position = answers = passed = None
    with tracker.lock:
        if isinstance(thread := body.get("thread"), dict):
            position = tracker.threads.get(as_text(thread.get("previous_message_id")))
        if tail.result_ids or tail.resumes or position:
            answers, tail = _find_round(origin, position, tail, body)
        if answers is not None and position is None and _begins_anew(answers, origin, tail, body):
            answers, passed = None, answers
            for call in passed.calls:
                tracker.remember(tracker.counted_elsewhere, (call.id, call.signature), None)
        if answers is None:
            run = block or endpoint.shared_run(origin) or _new_run(origin, tail, now)
            if passed is not None and passed.shown is None and block is None:
                follow_ups.carry(run, passed.loop.run.used[USD])
            loop = run.new_loop(position.opening if position else tail.opening, origin.call)
        else:
            run = block or answers.loop.run
            if answers.streaks is not None and answers.loop.halt is None:  # another sample of this history
                counts = {"turns": answers.turns, "streaks": answers.streaks}
                answers.loop = replace(answers.loop, **counts, calls={}, notes={}, last_round=None, server_round=None)
            loop = answers.loop if run is answers.loop.run else answers.loop.moved_to(run)
        run.in_flight += 1
        if run.phase is Phase.ENDED:
            run.phase = Phase.ON_ITS_OWN
        tracker.stop_idling(run)
    return loop, answers, tail, position


def _new_run(origin: Origin, tail: Tail, now: int) -> RunState:
    run = RunState.new(tracker.links).start(origin.run, now)
    if tail.result_ids and (before := tracker.spent_before(tail.opening, tail.result_ids)):
        spend([run], (0, 0), unseen=before)
    return run


def _find_round(origin: Origin, position: Position | None, tail: Tail, body: Json) -> tuple[Round | None, Tail]:
    links, asker = origin.run.links if origin.run else tracker.links, Asker(origin.caller, origin.run)
    messages = as_list(body.get("messages"))
    if position is not None and position.round is not None and position.round.loop.run.links is links:
        return position.round, tail
    if tail.resumes and (paused := links.resumed_by(tail.resumes, tail.opening, asker)) is not None:
        return paused, tail
    found = links.answered_by(tail, messages, asker)
    if found is None or found.shown is not None:
        for earlier in earlier_results(messages, tail):  # a loop may add a call of its own after each real one
            real = links.answered_by(earlier, messages, asker)
            if real is not None and not real.answered and is_made_up(tail.result_ids[0], earlier.result_ids[0]):
                return real, earlier
    return found, tail


def _begins_anew(round: Round, origin: Origin, tail: Tail, body: Json) -> bool:
    """A prompt may show the same example of a call every time, or give each document as the result of one."""
    loop = round.loop
    if not round.answered or not round.calls:
        return False
    if (loop.halt or loop.run.halt) is not None and (loop.run is origin.run or not loop.run.is_block):
        return False  # a stop must stick, whatever is added to the history
    if round.shown is None:
        return round.words != tail.words
    return bool(tail.words) or round.shown != whole_mark(body, as_list(body.get("messages")))
