"""How a run begins, and when it ends."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from .. import background
from ..faults import contained
from ..ledger.labels import Keys
from ..runs import tracker as tracking
from ..runs.limits import Limits
from ..runs.state import Phase, Round, RunState
from ..runs.tracker import tracker
from . import conversations, rounds
from .setup import Setup, installed

if TYPE_CHECKING:
    from ..call import Turn

STOPPED = "LimitExceeded"


def new_block(keys: Keys, limits: Limits | None) -> RunState:
    run = RunState.new(conversations.Links())
    run.is_block, run.overrides = True, limits
    run.add_keys(keys)
    return run


def take_keys(run: RunState, earlier: RunState) -> None:
    """For a block that begins in one which has exited."""
    run.add_keys(earlier.keys)


def pass_stop_out(run: RunState) -> None:
    """For a framework's run, since a block around it is all that its user can ask."""
    if run.stopped_by and run.parent:
        run.parent.stopped_by = run.stopped_by


def open_block(run: RunState, parent: RunState | None, outer_span: Any) -> None:
    run.start(parent, time.time_ns())
    if parent is not None and parent.is_block:  # a loop may go on from one block inside it to the next
        run.links, run.open_rounds = parent.links, parent.open_rounds
    with tracker.lock:
        run.phase, tracker.blocks[run] = Phase.OPEN, None
    if (setup := installed.active) is not None:
        setup.tracing.begin_run(run.observed, outer_span, None)


def open_shared(parent: RunState | None) -> RunState:
    """A run that is no block, and yet lasts until it is closed, as a tool runner's does."""
    run = RunState.new(conversations.index.outside).start(parent, time.time_ns())
    run.phase, run.has_tools = Phase.OPEN, True
    return run


def close(run: RunState, error: str | None, at: int) -> None:
    """Its block has exited, or its tool runner is done."""
    background.catch_up()
    with tracker.lock:
        tracker.blocks.pop(run, None)
        run.error, run.active_at = error, at
        if run.phase is Phase.OPEN:
            run.phase = Phase.ON_ITS_OWN
        in_flight = run.in_flight
    if not (run.observed.span or run.observed.costs or run.turns or in_flight):  # nothing was instrumented
        return
    if not in_flight:
        end(installed.latest, run)
        return
    for round in _rounds_left_by(run):  # a stream outlives the block, and will end the run itself
        if round.counted is not None:
            rounds.abandon(installed.latest, round)


def found_tools(setup: Setup, run: RunState, outer_span: Any, turn: Turn | None = None) -> None:
    """Outside a block, only a run with tools gets a span and metrics."""
    run.has_tools = True
    if not run.is_block:
        setup.tracing.begin_run(run.observed, outer_span, turn.observed if turn else None)


def after_turn(turn: Turn, now: int, is_cut: bool) -> None:
    """`is_cut` says that no whole reply came."""
    setup, loop, run, error, evicted = turn.setup, turn.loop, turn.run, turn.error, None
    finished = turn.asks is None and not is_cut
    if finished and loop.server_round is not None:
        rounds.abandon(setup, loop.server_round)
    with tracker.lock:
        run.in_flight -= 1
        for outer in turn.lineage:
            outer.active_at = now
        if not run.is_block:
            run.error = error
        if run.in_flight or run.phase is Phase.OPEN:
            return
        if run.is_block:
            is_over = is_cut or not any(round.loop.run is run for round in run.open_rounds)
        else:
            is_over = not loop.linked or error == STOPPED or (finished and not _has_running_calls(run))
        if not is_over:
            tracker.idle_runs[run] = None
            if not run.is_block and (round := loop.last_round) is not None and may_be_output(round):
                tracker.forced_runs[run] = not round.had_choice
            if len(tracker.idle_runs) > tracking.MOST_OPEN:
                evicted, _ = tracker.idle_runs.popitem(last=False)
    if over := run if is_over else evicted:
        end(setup, over)


def end_idle_runs(setup: Setup) -> None:
    now, idle = time.time_ns(), []
    too_long_ago = now - tracking.IDLE_SECONDS * 1e9
    with tracker.lock:
        for run, was_only_tool in tracker.forced_runs.items():
            if was_only_tool and now - run.active_at > tracking.OUTPUT_SECONDS * 1e9 and not _is_at_work(run):
                idle.append(run)
        for run in tracker.idle_runs:  # oldest first, but for those whose tools are at work
            if _is_at_work(run):
                continue
            if run.active_at > too_long_ago:
                break
            idle.append(run)
    for run in idle:
        end(setup, run)


def end_forced_runs(setup: Setup) -> None:
    """For `flush()`, after which the process may be frozen."""
    with tracker.lock:
        forced = [run for run in tracker.forced_runs if not _is_at_work(run)]
    for run in forced:
        end(setup, run)


def end_waiting_runs(setup: Setup) -> None:
    with tracker.lock:
        waiting = list(tracker.idle_runs)
    for run in waiting:
        end(setup, run)


def end(setup: Setup, run: RunState) -> None:
    with tracker.lock:
        tracker.idle_runs.pop(run, None)
        tracker.forced_runs.pop(run, None)
        if run.phase is Phase.ENDED:
            return
        run.phase, run.endings = Phase.ENDED, run.endings + 1
    if run.is_block or run.has_tools or run.open_rounds or setup.keeps_record:  # a lone call is a run only there
        _report_end(setup, run)


@contained
def _report_end(setup: Setup, run: RunState) -> None:
    for round in _rounds_left_by(run):
        rounds.abandon(setup, round)
    setup.observer.run_ended(run.totals(setup.keeps_record))


def may_be_output(round: Round) -> bool:
    """Structured output through a tool is a forced call that never gets a result."""
    is_waiting = round.forced and round.is_open and bool(round.calls)
    return is_waiting and not any(call.name in conversations.index.answered_tools for call in round.calls)


def _has_running_calls(run: RunState) -> bool:
    running = run.links.running
    return bool(running) and any(running.get(call.id) is call for round in run.open_rounds for call in round.calls)


def _is_at_work(run: RunState) -> bool:
    return any(call.started_at and not call.ended_at for round in run.open_rounds for call in round.calls)


def _rounds_left_by(run: RunState) -> list[Round]:
    """The open rounds that end with the run. While a block around it is open, another may yet answer them."""
    with tracker.lock:
        if any(outer.open_rounds is run.open_rounds and not outer.exited for outer in run.outer):
            return []
        return [round for round in run.open_rounds if round.loop.run is run or round.loop.run.exited]
