"""What this process is doing now. It is read when somebody asks, so it costs a call nothing."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..runs.state import Loop, Round, RunState, ToolCall
from ..runs.tracker import tracker
from .runs import may_be_output
from .setup import Setup
from .streams import ReplyWatch

WAITING, SENT = "waiting", "sent"
"""The states of a call. It waits for money that other calls hold."""
RUNNING, DELEGATING, UNANSWERED = "running", "delegating", "unanswered"
"""The states of a tool call. It delegates while a sub-agent is at work inside it. An unanswered one may be running
too, or its loop may have been given up: the traffic looks the same."""

_RATE_LIMIT_HEADERS = {
    "requests": "anthropic-ratelimit-requests",
    "tokens": "anthropic-ratelimit-tokens",
    "input_tokens": "anthropic-ratelimit-input-tokens",
    "output_tokens": "anthropic-ratelimit-output-tokens",
    "fast_input_tokens": "anthropic-fast-input-tokens",
    "fast_output_tokens": "anthropic-fast-output-tokens",
    "priority_input_tokens": "anthropic-priority-input-tokens",
    "priority_output_tokens": "anthropic-priority-output-tokens",
}
_REFILL_SECONDS = 60


class Call(NamedTuple):
    run: RunState
    model: str
    state: str
    seconds: float
    silence: float
    """Seconds since it was sent, or since its stream's last bytes."""
    attempts: int


class Tool(NamedTuple):
    run: RunState
    name: str
    state: str
    seconds: float
    is_declared: bool


class RateLimit(NamedTuple):
    model: str
    kind: str
    remaining: int
    limit: int


class Activity(NamedTuple):
    calls: list[Call]
    tools: list[Tool]
    runs: set[RunState]


def now() -> Activity:
    calls, tools = _calls(), _tools()
    with tracker.lock:
        runs = {*tracker.blocks, *(run for run in tracker.idle_runs if run not in tracker.forced_runs)}
    runs.update(call.run for call in calls)
    runs.update(tool.run for tool in tools)
    return Activity(calls, tools, runs)


def streams() -> list[ReplyWatch]:
    return [watch for watch in list(tracker.streams) if isinstance(watch, ReplyWatch)]


def being_written() -> Iterator[tuple[RunState, int]]:
    """The nano-dollars of each open stream so far, which its run has yet to be charged."""
    for watch in streams():
        if (bill := watch.estimate()) is not None:
            yield watch.turn.run, bill.nano


def _calls() -> list[Call]:
    with tracker.lock:
        turns = list(tracker.turns)
    heard_at = {watch.turn: watch.last_chunk_at for watch in streams()}
    found = []
    for turn in turns:
        model = turn.request.model if turn.request else ""
        seconds = max(0, (time.time_ns() - turn.started_at) / 1e9 - turn.waited)
        if turn.attempts:
            silence = time.monotonic() - heard_at[turn] if turn in heard_at else seconds
            found.append(Call(turn.run, model, SENT, seconds, silence, turn.attempts))
        else:
            found.append(Call(turn.run, model, WAITING, seconds, 0, 0))
    return found


def _tools() -> list[Tool]:
    with tracker.lock:
        turns, rounds = list(tracker.turns), list(tracker.open_rounds)
    unfinished = {turn.asks for turn in turns}
    deepest: dict[Loop, int] = {}
    for loop in [turn.loop for turn in turns] + [round.loop for round in rounds]:
        if loop.root is not None:
            deepest[loop.root] = max(loop.depth, deepest.get(loop.root, 0))
    found, at = [], time.time_ns()
    for round in rounds:
        loop = round.loop
        has_sub_agent = deepest.get(loop.root or loop, 0) > loop.depth
        for call in _calls_at_work(round, round in unfinished):
            state = DELEGATING if has_sub_agent else _state(call)
            seconds = max(0, at - (call.started_at or round.asked_at)) / 1e9
            found.append(Tool(loop.run, call.name, state, seconds, call.declared))
    return found


def _calls_at_work(round: Round, is_being_written: bool) -> list[ToolCall]:
    """Those that are timed, if any is. Otherwise all that we know is which were asked for."""
    unfinished = [call for call in round.calls if not (call.ended_at or call.on_server or call.counted)]
    timed = [call for call in unfinished if call.started_at]
    if timed or is_being_written or may_be_output(round):
        return timed
    return unfinished


def _state(call: ToolCall) -> str:
    """While a block is open and has begun no other loop, its code is still at this one."""
    loop = call.round.loop
    if call.started_at or (loop.run in tracker.blocks and loop.number == loop.run.loops):
        return RUNNING
    return UNANSWERED


def rate_limits(setup: Setup) -> Iterator[RateLimit]:
    """By the last response for each model. After a minute with none, every limit has filled up again."""
    for model, (headers, at) in setup.last_headers.copy().items():
        for kind, prefix in _RATE_LIMIT_HEADERS.items():
            limit, remaining = _number(headers, f"{prefix}-limit"), _number(headers, f"{prefix}-remaining")
            if limit and remaining is not None:
                yield RateLimit(model, kind, limit if time.monotonic() - at > _REFILL_SECONDS else remaining, limit)


def _number(headers: Mapping[str, str], name: str) -> int | None:
    text = headers.get(name, "").strip()
    return int(text) if text.isdecimal() and len(text) < 19 else None
