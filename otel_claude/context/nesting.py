"""Finds the loops that run inside tools which nobody times.

Each context keeps the loops that wait for their tools there. A new loop that the very same code begins is only the next
job. One that is begun some other way is a guest of the open round, whose run pays for it if that round is answered. It
is a level deeper if it is in a task that the waiting one has started, or if its stack holds the waiting one's, as in
recursion.
"""

from __future__ import annotations

import asyncio
import sys
import weakref
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from ..engine.rounds import take_guest
from ..runs.state import Caller, Loop

if TYPE_CHECKING:
    from ..call import Turn

_MOST_WAITING = 16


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
                take_guest(turn, round, other.caller != caller or _holds(stack, other.stack))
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
