"""Times a tool call exactly: by `@tool` and `tool_call`, and for the dispatcher, the SDK's runner and the adapters."""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, TypeVar, overload

from .. import checks
from ..context import origin
from ..context.scope import Scope, current_binding
from ..engine import tools
from ..engine.rounds import outcome_of
from ..engine.setup import installed
from ..faults import contained
from ..formats.encoding import field
from ..formats.results import Status, read_result
from ..runs.state import ToolCall
from ..runs.tracker import tracker

F = TypeVar("F")

MARK = "__otel_claude_tool__"


@contained
def claim_by_id(block: object) -> ToolCall | None:
    return None if installed.active is None else tools.claim_by_id(origin(), block)


@contained
def claim_by_arguments(name: str, readings: Callable[[], Iterable[Mapping[str, Any]]]) -> ToolCall | None:
    return None if installed.active is None else tools.claim_by_arguments(origin(), name, readings)


class Timed:
    """Around the work of a claimed call; with no call it does nothing. A `span` of another's making is adopted."""

    result: Mapping[str, Any] | None = None
    """The `tool_result` block, where the one who runs the tool also builds it."""
    error: str | None = None
    goes_on: bool = False
    """Set inside to say that the work is not over, and that this will be entered again."""
    _scope: Scope | None = None

    def __init__(self, call: ToolCall | None, span: object = None) -> None:
        self._call, self._adopted = call, span

    @property
    def span(self) -> Any:
        return self._call.observed.span if self._call else None

    def __enter__(self) -> Self:
        if self._call is not None:
            self._start(self._call)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._call is not None:
            self._finish(self._call, kind)

    @contained
    def give_up(self, error: str) -> None:
        """Count the call as failed now, though its work goes on."""
        if self._call is not None:
            tools.finish(self._call, time.time_ns(), error)

    @contained
    def _start(self, call: ToolCall) -> None:
        outer = here.scope if (here := current_binding()) else None
        if not self.goes_on:
            tools.begin(call, self._adopted)
        self.goes_on = False
        self._scope = Scope(outer.run if outer and outer.run.is_block else call.round.loop.run, self.span, outer, call)
        self._scope.enter()

    @contained
    def _finish(self, call: ToolCall, kind: type[BaseException] | None) -> None:
        now, result = time.time_ns(), self.result
        if self._scope is not None:
            self._scope.leave()
            if self._scope.generation != tracker.generation or self.goes_on:
                return
        is_final = bool(result or self._adopted)
        if kind is not None:
            self.error = kind.__name__
        elif result is not None and self.error is None:
            read = read_result(result, call.name, installed.latest.is_failure)
            self.error, is_final = outcome_of(read)[1], read.status is not Status.RUNNING
        content = None if result is None else result.get("content")
        tools.finish(call, now, self.error, content, is_final=is_final, raised=kind is not None)


class Mark(NamedTuple):
    """What `@tool` tells the dispatcher."""

    safe_to_repeat: bool = False
    timeout: float | None = None


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(
    *, name: str | None = None, safe_to_repeat: bool = False, timeout: float | None = None
) -> Callable[[F], F]: ...
def tool(
    function: Any = None, /, *, name: str | None = None, safe_to_repeat: bool = False, timeout: float | None = None
) -> Any:
    """Time a sync or async function or method as the tool call that it is running for.

    The call is found by name and input: each key of the model's input must arrive as the argument of that name, or
    the whole input as one dict or model. Where no such call is waiting, the function just runs.

    Args:
        name: The tool's name, if it is not the function's.
        safe_to_repeat: Lets `run_tools` retry it.
        timeout: Its time limit in `run_tools`, in seconds.
    """
    mark = Mark(safe_to_repeat, None if timeout is None else checks.amount("timeout", timeout))

    def decorate(target: Any) -> Any:
        if isinstance(target, staticmethod | classmethod):
            return type(target)(decorate(target.__func__))
        if is_sdk_tool(target):
            target.call = _timed(target.call, name or target.name, mark)
            return target
        if not callable(target):
            raise TypeError(
                f"@tool goes on a function, not a {type(target).__name__}; to name it, write tool(name=...)"
            )
        return _timed(target, name or getattr(target, "__name__", type(target).__name__), mark)

    return decorate if function is None else decorate(function)


@contextmanager
def tool_call(block: object) -> Iterator[None]:
    """Time the work inside as the call that a `tool_use` block asks for. An exception marks it as failed."""
    if not (isinstance(field(block, "id"), str) and isinstance(field(block, "name"), str)):
        raise TypeError(f"tool_call takes a tool_use block, with an id and a name, not this {type(block).__name__}")
    with Timed(claim_by_id(block)):
        yield


def is_sdk_tool(target: object) -> bool:
    """What the SDK's `@beta_tool` makes of a function."""
    return hasattr(target, "call") and hasattr(target, "to_dict") and hasattr(target, "name")


def mark_of(function: object) -> Mark:
    if is_sdk_tool(function) and hasattr(field(function, "call"), MARK):
        function = field(function, "call")
    while not hasattr(function, MARK) and hasattr(function, "func"):  # a partial, or the SDK's wrapper
        function = function.func
    return getattr(function, MARK, Mark())


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _timed(function: Callable[..., Any], name: str, mark: Mark) -> Callable[..., Any]:
    parameters = inspect.signature(function).parameters.values()
    positional = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]

    is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)

    def timing(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Timed:
        if is_generator:  # its work comes after the call, so only the traffic can time it
            return Timed(None)
        return Timed(claim_by_arguments(name, lambda: _readings(dict(zip(positional, args, strict=False)) | kwargs)))

    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        with timing(args, kwargs) as timer:
            value = function(*args, **kwargs)
            timer.goes_on = inspect.iscoroutine(value)  # an async function under a sync decorator
        return _awaited(timer, value) if inspect.iscoroutine(value) else value

    @functools.wraps(function)
    async def async_timed(*args: Any, **kwargs: Any) -> Any:
        with timing(args, kwargs):
            return await function(*args, **kwargs)

    wrapper: Callable[..., Any] = async_timed if is_async(function) else timed
    setattr(wrapper, MARK, mark)
    return wrapper


async def _awaited(timer: Timed, work: Awaitable[Any]) -> Any:
    with timer:
        return await work


def _readings(arguments: dict[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The ways in which the model's input may have been passed."""
    yield arguments
    for value in arguments.values():
        if isinstance(value, dict):
            yield value
        elif hasattr(type(value), "model_dump"):
            yield value.model_dump(mode="json", by_alias=True)
