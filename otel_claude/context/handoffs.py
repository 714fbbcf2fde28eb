"""Carries the current run into the threads, pools, tasks and greenlets that work is handed to."""

from __future__ import annotations

import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import cache, partial
from types import MethodType
from typing import Any

from .. import hooks
from ..engine.setup import installed
from ..faults import contained
from ..hooks import Args, Function, Hook, Kwargs
from ..ledger.holds import Hold
from .scope import (
    Binding,
    NewJob,
    Tenure,
    attach_span,
    binding,
    current_binding,
    detach_span,
    handed_on,
    in_generators,
    lent,
    open_streams,
    step_back,
    step_into,
)


def attach_threads() -> None:
    submit = Hook("concurrent.futures", "ThreadPoolExecutor.submit", _submit)
    hooks.apply([Hook("threading", "Thread.start", _start), submit])


def attach_thread_pool() -> None:
    names = ("apply_async", "_map_async", "imap", "imap_unordered")
    hooks.apply(Hook("multiprocessing.pool", f"ThreadPool.{name}", _apply) for name in names)


def attach_asyncio(module: str = "asyncio", loop: str = "BaseEventLoop") -> None:
    create_task = Hook(module, f"{loop}.create_task", _create_task)
    hooks.apply([create_task, Hook(module, f"{loop}.call_soon_threadsafe", _call_soon_threadsafe)])


def attach_uvloop() -> None:
    attach_asyncio("uvloop", "Loop")


def attach_anyio() -> None:
    hooks.apply([Hook("anyio.to_thread", "run_sync", _run_sync)])


def attach_gevent() -> None:
    sys.modules["gevent"].Greenlet.add_spawn_callback(_greenlet_spawned)  # adding it again changes nothing


def _start(original: Function, thread: threading.Thread, args: Args, kwargs: Kwargs) -> Any:
    if (here := current_binding()) is not None and thread.ident is None:
        own, job = vars(thread).get("run"), _as_job(lent(here.scope), thread.run)

        def run_in_scope(thread: threading.Thread) -> None:
            del vars(thread)["run"]
            if own is not None:
                vars(thread)["run"] = own
            job()

        vars(thread)["run"] = MethodType(run_in_scope, thread)  # Sentry calls it with the thread
    return original(*args, **kwargs)


def _submit(original: Function, pool: Any, args: Args, kwargs: Kwargs) -> Any:
    if not args or _pickles_jobs(pool.__class__):
        return original(*args, **kwargs)
    job = args[0]
    _put_right(getattr(job.func if isinstance(job, partial) else job, "__self__", None))  # as `to_thread` passes one
    # The pool may start a thread now, which must not keep this run for later jobs.
    return _with_binding(None, original, (_as_job(handed_on(), job), *args[1:]), kwargs)


def _apply(original: Function, _: object, args: Args, kwargs: Kwargs) -> Any:
    """A `ThreadPool`'s threads have the run that made the pool, unless a job says not."""
    if args:
        return original(_as_job(handed_on(), args[0]), *args[1:], **kwargs)
    return original(**kwargs | {"func": _as_job(handed_on(), kwargs["func"])} if "func" in kwargs else kwargs)


def _create_task(original: Function, _: object, args: Args, kwargs: Kwargs) -> Any:
    """A task copies its creator's context, which may lack a generator's block, or have one that is over."""
    _put_right(kwargs.get("context"))
    if binding.get() is None and not in_generators:
        return original(*args, **kwargs)
    return _with_binding(handed_on(), original, args, kwargs)


def _call_soon_threadsafe(original: Function, _: object, args: Args, kwargs: Kwargs) -> Any:
    """This is how a thread hands work to a loop, so it is no callback that merely comes later."""
    here = handed_on() if binding.get() is not None or in_generators else None
    if here is None or here.tenure is not Tenure.ENTERED:
        return original(*args, **kwargs)
    return _with_binding(here._replace(tenure=Tenure.GIVEN), original, args, kwargs)


async def _run_sync(original: Function, _: object, args: Args, kwargs: Kwargs) -> Any:
    """For anyio's threads. FastAPI enters a sync dependency on one, in a context that it then throws away."""
    if not args:
        return await original(**kwargs)
    before, entered = current_binding(), []

    def job(*rest: Any) -> Any:
        try:
            with NewJob():
                return args[0](*rest)
        finally:
            after = binding.get()
            if after is not None and not (before and before.scope.is_within(after.scope)):
                entered.append(after.scope)

    try:
        return await original(job, *args[1:], **kwargs)
    finally:
        for scope in entered:
            if scope.is_open and (scope.generator is None or scope.is_managers):
                step_into(scope)
        current_binding()  # the job may have left a block too


def keep_block(original: Function, _: object, args: Args, kwargs: Kwargs) -> Any:
    """For the `__init__` of a context manager that is given a request, and sends it only when it is entered."""
    here = handed_on()
    if here is None or not args:
        return original(*args, **kwargs)
    if callable(args[0]):
        return original(_back_in(here)(args[0]), *args[1:], **kwargs)
    return original(_await_in(here, args[0]), *args[1:], **kwargs)


async def _await_in(here: Binding, request: Awaitable[Any]) -> Any:
    with _back_in(here):
        return await request


@contextmanager
def _back_in(here: Binding) -> Iterator[None]:
    now = current_binding()
    if now is not None and now.scope.is_within(here.scope):
        yield
        return
    if here.tenure is Tenure.ENTERED:
        here = here._replace(tenure=Tenure.GIVEN)
    token, traced = binding.set(here), attach_span(here.scope.span)
    try:
        yield
    finally:
        detach_span(traced)
        binding.reset(token)


@contained
def _greenlet_spawned(greenlet: Any) -> None:
    if installed.active is not None and (here := handed_on()) is not None and not greenlet:
        greenlet.gr_context = greenlet.gr_context or Context()
        greenlet.gr_context.run(binding.set, here._replace(caller=None))
        greenlet.gr_context.run(open_streams.set, open_streams.get())


@cache
def _pickles_jobs(pool: type) -> bool:
    return any(kind.__name__ == "InterpreterPoolExecutor" for kind in pool.__mro__)


def _put_right(copied: object) -> None:
    """For a context that was copied for the work before we had looked at the stack."""
    if isinstance(copied, Context) and (copied.get(binding) is not None or in_generators):
        with suppress(RuntimeError):  # it is in use, so it is no fresh copy
            copied.run(lambda: binding.set(handed_on()))


def _with_binding(here: Binding | None, function: Function, args: Args, kwargs: Kwargs) -> Any:
    token = binding.set(here)
    try:
        return function(*args, **kwargs)
    finally:
        binding.reset(token)


def _as_job(where: Binding | None, function: Function) -> Callable[..., Any]:
    return partial(_run_job, where, open_streams.get(), function)


def _run_job(where: Binding | None, streams: tuple[Hold, ...], function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A stream or a generator's block that an earlier job left on this thread is not this one's."""
    tokens = binding.set(where), open_streams.set(streams)
    try:
        with NewJob():
            return function(*args, **kwargs)
    finally:
        while (here := binding.get()) is not None and here is not where:  # a generator's block, with its span
            step_back(here)
        binding.reset(tokens[0])
        open_streams.reset(tokens[1])
