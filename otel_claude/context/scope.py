"""Where the running code is: its thread or task, its block, and its tool call.

A context variable does not follow a generator, so a block in one is also filed under the generator's frame. A server
may resume a generator in a fresh context each time, and a generator that yields leaves its block's value with whoever
drove it. While there are such blocks, the stack has the last word.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar, Token
from enum import Enum, auto
from types import CodeType, FrameType
from typing import Any, NamedTuple

from msgspec import Struct
from opentelemetry import context, trace

from .. import forks
from ..engine.inputs import Origin, Step
from ..faults import contained, report_fault
from ..ledger.holds import Hold, open_holds
from ..runs.state import Caller, RunState, ToolCall
from ..runs.tracker import tracker

_MOST_OPEN_STREAMS = 16
_MANAGER_ENTERS = (
    contextlib._GeneratorContextManager.__enter__.__code__,
    contextlib._AsyncGeneratorContextManager.__aenter__.__code__,
)


class Scope(Struct, eq=False):
    """The inside of a `run()` block, of a tool that is being timed, or of a framework's step."""

    run: RunState
    span: object
    outer: Scope | None
    call: ToolCall | None = None
    step: Step | None = None
    frameworks_name: str | None = None
    """Its run's name, where a framework gave that and no block did."""
    generator: CodeType | None = None
    """The code of the generator that the block is in."""
    is_managers: bool = False
    """Whether that generator was started by a context manager, on behalf of its caller."""
    is_open: bool = True
    generation: int = 0
    ambient_span: object = None
    """What was current when it was entered."""
    _frame: FrameType | None = None
    _tokens: tuple[Token[Binding | None], object] | None = None

    def enter(self, generator: FrameType | None = None) -> None:
        self.generation, self.ambient_span, displaced = tracker.generation, current_span(), binding.get()
        if generator is not None:
            self.generator, self._frame = generator.f_code, generator
            self.is_managers = any(frame.f_code in _MANAGER_ENTERS for frame in _stack(generator))
            in_generators.setdefault(generator, []).append(self)
        while generator is None and displaced is not None and not displaced.scope.is_open:
            displaced = displaced.displaced  # or jobs that each start the next would keep them all alive
        token = binding.set(Binding(self, current_caller(), Tenure.ENTERED, displaced, self.ambient_span))
        self._tokens = token, None if self.span is None else attach_span(self.span)

    def leave(self) -> None:
        self.is_open, frame, tokens, self._frame, self._tokens = False, self._frame, self._tokens, None, None
        if frame is not None:
            inside = in_generators.get(frame, [])
            inside[:] = [scope for scope in inside if scope is not self]
            if not inside:
                in_generators.pop(frame, None)
            if (here := binding.get()) is not None and here.scope is self:
                step_back(here)
        elif tokens is not None:
            try:
                binding.reset(tokens[0])
            except ValueError:  # left in another context than it was entered in
                return
            detach_span(tokens[1])

    def is_within(self, other: Scope) -> bool:
        scope: Scope | None = self
        while scope is not None and scope is not other:
            scope = scope.outer
        return scope is other


class Tenure(Enum):
    """What becomes of a binding when its block exits."""

    ENTERED = auto()
    """The caller that entered the block loses it, and so do loop callbacks. Its tasks and jobs keep it."""
    LENT = auto()
    """Everyone loses it."""
    GIVEN = auto()
    """Everyone keeps it."""


class Binding(NamedTuple):
    """How a context came by its scope. It goes back to what that displaced, and not to where the scope began."""

    scope: Scope
    caller: Caller | None
    tenure: Tenure
    displaced: Binding | None = None
    displaced_span: object = None


binding: ContextVar[Binding | None] = ContextVar("otel_claude.binding", default=None)
open_streams: ContextVar[tuple[Hold, ...]] = ContextVar("otel_claude.streams", default=())
"""The holds of streams that were opened in this context, or in the one that started its task or job."""
in_generators: dict[FrameType, list[Scope]] = {}
"""The open blocks that are in a generator, by its frame."""
forks.in_child(in_generators.clear)


def origin() -> Origin:
    caller, here, event_loop = current_caller(), current_binding(), asyncio._get_running_loop()
    if here is None:
        return Origin(caller, None, None, None, open_streams.get(), event_loop)
    scope = here.scope
    return Origin(caller, scope.run, scope.call, scope.span, open_streams.get(), event_loop, scope.step)


def note_stream(hold: Hold) -> None:
    open_streams.set((*(one for one in open_streams.get() if one in open_holds), hold)[-_MOST_OPEN_STREAMS:])


def current_binding() -> Binding | None:
    """Also puts the context right, so that the tasks and spans that are made from here on follow too."""
    here = binding.get()
    while here is not None and _has_lapsed(here):
        here = step_back(here)
    if not in_generators:
        return here
    running, own = running_scopes(), here
    while own is not None and (_has_lapsed(own) or is_left_behind(own, running)):
        own = own.displaced
    while (own is not None or running) and here is not None and here is not own:
        here = step_back(here)
    if running and not (here is not None and here.scope.is_within(running[0])):
        here = step_into(running[0])
    return here


def is_left_behind(here: Binding, running: Sequence[Scope]) -> bool:
    """Whether it is the block of a generator that has yielded to this very caller."""
    scope = here.scope
    is_generators = scope.generator is not None and not scope.is_managers
    return is_generators and scope not in running and here.caller == current_caller()


def handed_on() -> Binding | None:
    """The binding for a task or job that is started here. One that a generator only left behind is merely lent."""
    here = current_binding()
    if here is not None and here.scope.generator is not None and is_left_behind(here, running_scopes()):
        return here._replace(tenure=Tenure.LENT)
    return here


def lent(scope: Scope | None) -> Binding | None:
    """For a plain thread, which may go on to do others' work. As each block exits, it has the one around that."""
    scopes = []
    while scope is not None:
        scopes.append(scope)
        scope = scope.outer
    here = None
    for one in reversed(scopes):
        here = Binding(one, None, Tenure.LENT, here)
    return here


def step_into(scope: Scope) -> Binding:
    """For a scope that was entered in another context, or has been displaced in this one."""
    before, ambient = binding.get(), current_span()
    binding.set(here := Binding(scope, current_caller(), Tenure.ENTERED, before, ambient))
    if scope.span is not None and (ambient is scope.ambient_span or (before and ambient is before.scope.span)):
        attach_span(scope.span)
    return here


def step_back(here: Binding) -> Binding | None:
    binding.set(here.displaced)
    if here.scope.span is not None and current_span() is here.scope.span:
        attach_span(here.displaced_span)
    return here.displaced


def _has_lapsed(here: Binding) -> bool:
    if here.scope.generation != tracker.generation:
        return True
    if here.scope.is_open or here.tenure is Tenure.GIVEN:
        return False
    if here.tenure is Tenure.LENT or here.caller == current_caller():
        return True
    loop = asyncio._get_running_loop()
    return loop is not None and asyncio.current_task(loop) is None  # a loop's callback


def running_scopes() -> list[Scope]:
    """The blocks of the generators that are running here, the innermost first."""
    frames = [frame for frame in _stack(sys._getframe(1)) if frame in in_generators]
    return [scope for frame in frames for scope in reversed(in_generators.get(frame, ()))]


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


# OpenTelemetry's current span is kept in step with the scope. A fault here costs a span its parent, and no more.


@contained
def current_span() -> object:
    return trace.get_current_span()


def attach_span(span: Any) -> object:
    """Returns the token for `detach_span`."""
    try:
        return context.attach(trace.set_span_in_context(span or trace.INVALID_SPAN))
    except Exception as error:
        report_fault("Making a span current", error)
        return None


def detach_span(token: Any) -> None:
    if token is not None:
        context.detach(token)  # which logs its own faults


# Python uses the IDs of threads and tasks again, so they get numbers of ours.

_numbers = itertools.count(1)
_tasks: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


class _Worker(threading.local):
    def __init__(self) -> None:
        self.caller = Caller(next(_numbers), 0)


_worker = _Worker()


def current_caller() -> Caller:
    loop, task = asyncio._get_running_loop(), None
    if loop is not None:
        task = asyncio.current_task(loop)
    elif "trio" in sys.modules:
        with contextlib.suppress(RuntimeError, AttributeError):  # not in a task, or still being imported
            task = sys.modules["trio"].lowlevel.current_task()
    if task is None:
        return _worker.caller
    return Caller(_worker.caller.thread, _tasks.get(task) or _tasks.setdefault(task, next(_numbers)))


class NewJob:
    """A pool's thread is another caller for each job."""

    def __enter__(self) -> None:
        self._before, _worker.caller = _worker.caller, Caller(next(_numbers), 0)

    def __exit__(self, *_: object) -> None:
        _worker.caller = self._before
