"""`run()`: the block that names, limits and bills a piece of work."""

from __future__ import annotations

import functools
import inspect
import logging
import sys
import time
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from types import FrameType
from typing import Any, Self, TypeVar, cast

from .. import background
from ..engine import runs
from ..engine.setup import installed
from ..faults import log_once
from ..ledger.labels import Key, Keys, checked_key, checked_labels
from ..ledger.units import TOKENS, USD
from ..observers import spans
from ..observers.costs import costs_of
from ..observers.findings import Finding
from ..pricing import NANO
from ..runs.limits import Limits, checked_limits
from ..runs.state import RunState
from ..runs.tracker import tracker
from .scope import (
    Binding,
    Scope,
    attach_span,
    current_binding,
    current_caller,
    current_span,
    detach_span,
    is_left_behind,
    running_scopes,
    step_back,
)

F = TypeVar("F")
Function = Callable[..., Any]

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ENTERS_FOR_ITS_CALLER = {"__enter__", "__aenter__", "enter_context", "enter_async_context"}


def run(
    name: str | None = None,
    *,
    tenant: Key = None,
    session: Key = None,
    labels: Mapping[str, Key] | None = None,
    limits: Limits | None = None,
) -> Run:
    """A block, for `with` or `async with`, whose calls share one trace, one bill and one set of limits.

    As a decorator, it opens a new one for each call. Tasks, pool jobs and greenlets keep the run that started them. A
    plain thread has it only until the block exits. Blocks nest: a child inherits what it does not set, and spends its
    parents' money too. `labels` are names of your own, such as a user, for budgets, pauses, history and traces.
    """
    if not isinstance(name, str | None):
        raise TypeError(f"a run's name must be text, not a {type(name).__name__}: write `run()` with the brackets")
    keys = {"agent": name, "tenant": checked_key("tenant", tenant), "session": checked_key("session", session)}
    if labels is not None:
        keys.update(checked_labels(labels))
    return Run({per: key for per, key in keys.items() if key is not None}, checked_limits(limits))


class Run:
    """What `run()` gives. Its totals include its children's, and can be read during the block and after it."""

    def __init__(self, keys: Keys, limits: Limits | None) -> None:
        self._keys, self._state = keys, runs.new_block(keys, limits)
        self._scope: Scope | None = None

    @property
    def usd(self) -> float:
        return self._current().spent[USD] / NANO

    @property
    def tokens(self) -> int:
        """All billed input, cached too, plus output."""
        return self._current().spent[TOKENS]

    @property
    def turns(self) -> int:
        return self._state.turns

    @property
    def tool_calls(self) -> int:
        """Calls of the application's own tools that the model has asked for."""
        return self._current().tool_calls

    @property
    def stopped_by(self) -> str | None:
        """The `reason` of the latest stop."""
        return self._state.stopped_by

    @property
    def costs(self) -> dict[str, float]:
        """`usd` by source, the largest first."""
        return costs_of(self._state.observed, self._current().spent[USD])

    @property
    def findings(self) -> list[Finding]:
        return list(self._current().observed.all_findings.values())

    @property
    def id(self) -> str:
        """Its ID in the run record."""
        return self._state.id

    @property
    def trace_id(self) -> str | None:
        return spans.trace_id(self._state.observed.span)

    def to_dict(self) -> dict[str, Any]:
        """The names and totals as JSON values."""
        names = {name: getattr(self._state, name) for name in ("name", "tenant", "session")}
        if labels := self._state.labels:
            names["labels"] = labels
        totals = {key: getattr(self, key) for key in ("usd", "tokens", "turns", "tool_calls", "stopped_by", "trace_id")}
        return {**names, **totals, "costs": self.costs, "findings": [finding.to_dict() for finding in self.findings]}

    def __repr__(self) -> str:
        return f"<Run {self._state.name!r}: {self.turns} turns, {self.tool_calls} tool calls, ${self.usd:.6f}>"

    def __call__(self, function: F) -> F:
        return cast(F, _decorate(function, lambda: Run(self._keys, self._state.overrides)))

    def __enter__(self) -> Self:
        if self._scope is not None:
            raise RuntimeError("a run can be entered only once: call otel_claude.run(...) again")
        state, generator = self._state, _generator_of(sys._getframe())
        if installed.active is None and state.overrides is not None:
            log_once("bare", logging.WARNING, "run(limits=...) limits nothing until instrument() is called.")
        found = self._find(generator)
        outer = self._choose_parent(found)
        outer_span = outer.span if outer else None
        # A run that is no child of the one that it found does not belong in that one's trace either.
        is_apart = found is not None and found.scope is not outer and current_span() is found.scope.span
        token = attach_span(outer_span) if is_apart else None
        runs.open_block(state, outer.run if outer else None, outer_span)
        detach_span(token)
        self._scope = Scope(state, state.observed.span, outer, outer.call if outer else None)
        self._scope.enter(generator)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self._scope is not None
        self._scope.leave()
        if self._scope.generation == tracker.generation:
            error, now = kind.__name__ if kind is not None and issubclass(kind, Exception) else None, time.time_ns()
            # A dropped generator can hold the block.
            background.outside_collector(lambda: runs.close(self._state, error, now))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.__exit__(kind)

    def _current(self) -> RunState:
        background.catch_up()
        return self._state

    def _is_anothers(self, scope: Scope) -> bool:
        tenant = self._state.tenant
        return tenant is not None and scope.run.tenant not in (None, tenant)

    def _find(self, generator: FrameType | None) -> Binding | None:
        """What is current, unless a generator has left it behind and this block is plainly no part of that.

        It is not if it is another tenant's, or in another instance of that generator. Nor after an async generator,
        which is closed only some time after a `break`.
        """
        while (here := current_binding()) is not None and (code := here.scope.generator) is not None:
            is_apart = (
                self._is_anothers(here.scope)
                or (generator is not None and generator.f_code is code)
                or code.co_flags & inspect.CO_ASYNC_GENERATOR
            )
            if not (is_apart and is_left_behind(here, running_scopes())):
                break
            step_back(here)
        return here

    def _choose_parent(self, found: Binding | None) -> Scope | None:
        if found is None:
            return None
        state, is_elsewhere = self._state, found.caller != current_caller()
        scope: Scope | None = found.scope
        if not found.scope.is_open and not self._is_anothers(found.scope):
            runs.take_keys(state, found.scope.run)
        while scope is not None and not (scope.is_open and not (is_elsewhere and self._is_anothers(scope))):
            if scope.is_open and installed.active and scope.run.limits(installed.active.limits).has_cap:
                message = "A block for tenant %.80r began in a task or thread of tenant %.80r, and is free of its cap."
                log_once("other tenant", logging.WARNING, message, state.tenant, scope.run.tenant)
            scope = scope.outer
        return scope


def _generator_of(entering: FrameType | None) -> FrameType | None:
    """The generator whose `with` statement this is, if it is one's. Context managers in between are looked through."""
    while entering is not None:
        caller = entering.f_back
        is_managers_body = (
            entering.f_code.co_flags & _GENERATOR and caller and caller.f_globals.get("__name__") == "contextlib"
        )
        if not is_managers_body and entering.f_code.co_name not in _ENTERS_FOR_ITS_CALLER:
            return entering if entering.f_code.co_flags & _GENERATOR else None
        entering = caller
    return None


def _decorate(function: Any, new_block: Callable[[], Run]) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_decorate(function.__func__, new_block))
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"@otel_claude.run(...) goes on a function, not a {type(function).__name__}")
    for is_its_function, _, around in _KINDS:
        if is_its_function(function):
            return functools.wraps(function)(around(function, new_block))

    @functools.wraps(function)
    def in_block(*args: Any, **kwargs: Any) -> Any:
        with new_block():
            value = function(*args, **kwargs)
        for _, is_its_value, around in _KINDS:  # another decorator may have hidden the function's kind
            if is_its_value(value):
                return around(lambda: value, new_block)()
        return value

    return in_block


def _coroutine(function: Function, new_block: Callable[[], Run]) -> Function:
    async def in_block(*args: Any, **kwargs: Any) -> Any:
        with new_block():
            return await function(*args, **kwargs)

    return in_block


def _generator(function: Function, new_block: Callable[[], Run]) -> Function:
    def in_block(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with new_block():
            return (yield from function(*args, **kwargs))

    return in_block


def _async_generator(function: Function, new_block: Callable[[], Run]) -> Function:
    async def in_block(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with new_block():  # there is no `yield from` for these, so it is spelled out
            inner = function(*args, **kwargs)
            step = inner.asend(None)
            while True:
                try:
                    item = await step
                except StopAsyncIteration:
                    return
                try:
                    step = inner.asend((yield item))
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:
                    step = inner.athrow(error)

    return in_block


_KINDS: list[tuple[Function, Function, Function]] = [
    (inspect.iscoroutinefunction, inspect.iscoroutine, _coroutine),
    (inspect.isgeneratorfunction, inspect.isgenerator, _generator),
    (inspect.isasyncgenfunction, inspect.isasyncgen, _async_generator),
]
