"""Runs and tool calls that wait for an approval. A call is counted where it is at last run, in whatever process."""

from __future__ import annotations

from collections.abc import Hashable

from cachetools import LRUCache

from ..ledger.holds import assume_spent
from ..ledger.units import USD, Amounts
from ..runs.state import RunState, ToolCall
from ..runs.tracker import tracker
from .conversations import index
from .rounds import claim_count

_paused_runs: LRUCache[Hashable, tuple[Amounts, int]] = LRUCache(100_000)
"""What each has used, and its tool calls."""


def pause_run(run: RunState, conversation: Hashable) -> None:
    """A program that approves everything must not get a fresh cap each time."""
    carried = run.used, run.earlier_tool_calls + run.tool_calls
    if not open_calls(run):  # it waits after a final reply, past which only dollars are carried
        carried = (run.used[USD], 0), 0
    with tracker.lock:
        _paused_runs[conversation, run.name, run.tenant] = carried


def resume_run(run: RunState, conversation: Hashable) -> None:
    with tracker.lock:
        used, run.earlier_tool_calls = _paused_runs.pop((conversation, run.name, run.tenant), ((0, 0), 0))
    assume_spent([run], used)


def open_calls(run: RunState) -> list[ToolCall]:
    """Those of its rounds, and its children's, that have yet to be answered."""
    with tracker.lock:
        return [call for round in run.open_rounds if run in round.loop.run.lineage for call in round.calls]


def pause_unbegun(calls: list[ToolCall]) -> None:
    for call in calls:
        if call.started_at is None:
            pause(call)
        else:
            index.count_elsewhere([call])  # the run that resumes this one would count the round again


def pause(call: ToolCall) -> None:
    """It is as if it had not been asked for: the traffic will not count it."""
    lineage = call.round.loop.run.lineage
    with tracker.lock:
        if claim_count(call):
            call.started_at = call.ended_at = None
            lineage[-1].paused[call.id] = call
            index.count_elsewhere([call])
            for run in lineage:
                run.tool_calls -= 1


def resume(run: RunState, call_id: str) -> None:
    """If the call was paused under the same outermost run, it can be claimed again."""
    with tracker.lock:
        call = run.lineage[-1].paused.pop(call_id, None)
        if call is not None:
            call.counted = False
            for outer in call.round.loop.run.lineage:
                outer.tool_calls += 1


def count_by_result(call: ToolCall) -> None:
    """For a paused call that will never be run here, since its work is done elsewhere."""
    with tracker.lock:
        index.counted_elsewhere.pop((call.id, call.signature), None)
