"""Follows a framework's function, coroutine or generator from start to end.

A fault of ours never reaches the framework, and a stop always gets out of it, whatever errors it has been wrapped in.
"""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, closing
from contextvars import ContextVar
from typing import Any, Self, TypeVar

from opentelemetry import context

from ..context.scope import binding
from ..faults import report_fault
from ..hooks import Args, Function, Kwargs
from ..stop import LimitExceeded

W = TypeVar("W", bound="Watch")

_innermost: ContextVar[Watch | None] = ContextVar("otel_claude.watch", default=None)
_END = object()
_WRAPPING_PACKAGES = (
    "anthropic",
    "botocore",
    "crewai",
    "langchain",
    "litellm",
    "openai",
    "pydantic_ai",
    "smolagents",
    "strands",
)
_LONGEST_CHAIN = 20


class Watch:
    """Around one call of a framework's method. A subclass has `begin`, `see` and `end`; hooks take an `around_*`."""

    not_errors: tuple[str, ...] = ()
    """The exceptions with which the framework steers. `end` is not shown them."""
    pause_errors: tuple[str, ...] = ()
    """Those that set `is_paused`."""
    is_paused = False
    """Whether the work waits for an approval or an answer. A tool call that waits, or is refused, is not counted."""
    outer: Watch | None = None

    def __init__(self, instance: Any, args: Args, kwargs: Kwargs) -> None:
        self.instance, self.args, self.kwargs = instance, args, kwargs

    @property
    def integration(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    def begin(self) -> None:
        pass

    def see(self, value: Any) -> None:
        """The result, or each item of a stream."""

    def end(self, error: BaseException | None) -> None:
        """It comes even if `begin` has failed."""

    def argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    @classmethod
    def current(cls: type[W]) -> W | None:
        """The innermost of this kind that the running code is in."""
        watch = _innermost.get()
        while watch is not None and not isinstance(watch, cls):
            watch = watch.outer
        return watch

    @classmethod
    def around_call(cls, original: Function, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        with cls(instance, args, kwargs) as watch:
            return watch._seen(original(*args, **kwargs))

    @classmethod
    async def around_coroutine(cls, original: Function, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        with cls(instance, args, kwargs) as watch:
            return watch._seen(await original(*args, **kwargs))

    @classmethod
    def around_generator(cls, original: Function, instance: Any, args: Args, kwargs: Kwargs) -> Iterator[Any]:
        with _OwnContext() as inside, cls(instance, args, kwargs) as watch, closing(original(*args, **kwargs)) as items:
            for item in items:
                watch._seen(item)
                with inside:
                    yield item

    @classmethod
    async def around_async_generator(
        cls, original: Function, instance: Any, args: Args, kwargs: Kwargs
    ) -> AsyncIterator[Any]:
        with _OwnContext() as inside, cls(instance, args, kwargs) as watch:
            async with aclosing(original(*args, **kwargs)) as items:
                step = _first_step(items)
                while (item := await step) is not _END:
                    watch._seen(item)
                    with inside:
                        yield item
                    step = anext(items, _END)

    def __enter__(self) -> Self:
        self.outer = _innermost.get()
        self._safely(self.begin)
        _innermost.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _innermost.set(self.outer)
        stop = _unwrapped_stop(error)
        self.is_paused = self.is_paused or is_a(error, *self.pause_errors)
        self._safely(self.end, None if is_a(error, *self.not_errors) else stop or error)
        self.instance, self.args, self.kwargs = None, (), {}  # a task that was started inside may keep this for long
        if stop is not None and stop is not error:
            raise stop from None

    def _seen(self, value: Any) -> Any:
        self._safely(self.see, value)
        return value

    def _safely(self, method: Callable[..., None], *args: Any) -> None:
        try:
            method(*args)
        except Exception as error:
            report_fault(f"The {self.integration} adapter's {method.__qualname__}", error)


def is_a(error: BaseException | None, *names: str) -> bool:
    """By its class's name, since the package that has that class may not be installed."""
    return any(kind.__name__ in names for kind in type(error).__mro__)


def stop_in(error: object) -> LimitExceeded | None:
    return next((one for one in _chain(error) if isinstance(one, LimitExceeded)), None)


def _unwrapped_stop(error: BaseException | None) -> LimitExceeded | None:
    """An error that the application itself has raised from a stop is left as it is."""
    for one in _chain(error):
        if isinstance(one, LimitExceeded):
            return one
        if not type(one).__module__.startswith(_WRAPPING_PACKAGES):
            break
    return None


def false_for_stops(original: Function, _: object, args: Args, kwargs: Kwargs) -> Any:
    """A wrapper for a framework's test of whether to retry an error, or to fall back."""
    if any(map(stop_in, (*args, *kwargs.values()))):
        return False
    return original(*args, **kwargs)


def _chain(error: object) -> Iterator[BaseException]:
    for _ in range(_LONGEST_CHAIN):
        if not isinstance(error, BaseException):
            return
        yield error
        is_own_cause = error.__cause__ is error  # CrewAI has `raise e from e`
        error = error.__cause__ if error.__suppress_context__ and not is_own_cause else error.__context__


def _first_step(items: AsyncIterator[Any]) -> Awaitable[Any]:
    """Hides the generator from the event loop, which at its end would close it and our wrapper at once, and fail."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda _: None)
    try:
        return anext(items, _END)
    finally:
        sys.set_asyncgen_hooks(*hooks)


class _OwnContext:
    """A generator runs in its reader's context, which may be a new one at each step. This keeps the two apart.

    Entering or leaving it swaps what is current for what was put aside. So the generator's body goes inside it, and
    each `yield` inside it again: the reader's code is then never in the run, and the generator's always is.
    """

    def __init__(self) -> None:
        self._aside = binding.get(), _innermost.get(), context.get_current()

    def __enter__(self) -> Self:
        (where, watch, traced), self._aside = self._aside, (binding.get(), _innermost.get(), context.get_current())
        binding.set(where)
        _innermost.set(watch)
        context.attach(traced)
        return self

    def __exit__(self, *_: object) -> None:
        self.__enter__()
