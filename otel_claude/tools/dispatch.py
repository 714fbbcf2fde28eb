"""`run_tools` and `arun_tools`: a reply's calls in, one `tool_result` for each out."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TYPE_CHECKING, Any, cast

from .. import checks
from ..formats.encoding import field
from .timing import is_sdk_tool

if TYPE_CHECKING:
    from anthropic.types import ToolResultBlockParam

    from .job import Job

TIMEOUT_SECONDS = 30
MAX_RESULT_CHARACTERS = 50_000


def run_tools(
    message: object,
    functions: Mapping[str, Any],
    *,
    timeout: float | None = TIMEOUT_SECONDS,
    max_result_chars: int = MAX_RESULT_CHARACTERS,
) -> list[ToolResultBlockParam]:
    """Run a reply's tool calls in parallel, each on a thread, and return their results in order.

    The calls of one toolset, such as the browser's, are steps: they run in order, up to the first that fails.
    An exception, an unknown tool, bad arguments or a timeout becomes an `is_error` result. Python cannot stop a sync
    function that overruns: it goes on in the background, and what it returns is dropped.

    Args:
        message: The SDK's message, or its content.
        functions: By tool name. Each is called with the model's input as keywords, and with `idempotency_key` if it
            has that parameter. One marked `@tool(safe_to_repeat=True)` is retried after 1, 2 and 4 seconds.
        timeout: Seconds for each call, its retries included; `None` for no limit.
        max_result_chars: A longer result is cut, and says so.
    """
    jobs = _jobs(message, functions, timeout, max_result_chars)
    lanes = _lanes(jobs)
    running: dict[Future[None], tuple[Job, Iterator[Job]]] = {}
    while lanes or running:
        for lane in lanes:
            if (job := next(lane, None)) is not None:
                running[job.run_on_thread(_run_on_own_loop)] = job, lane
        time_left = [left for job, _ in running.values() if (left := job.seconds_left) is not None]
        wait(running, min(time_left, default=None), FIRST_COMPLETED)
        lanes = []
        for done, (job, lane) in list(running.items()):
            if done.done() or job.seconds_left == 0:
                done.result() if done.done() else job.time_out()
                del running[done]
                lanes.append(lane)
    return _results(jobs)


async def arun_tools(
    message: object,
    functions: Mapping[str, Any],
    *,
    timeout: float | None = TIMEOUT_SECONDS,
    max_result_chars: int = MAX_RESULT_CHARACTERS,
) -> list[ToolResultBlockParam]:
    """`run_tools` for asyncio. Async functions run as tasks, and are cancelled on a timeout or with the caller."""
    jobs, loop = _jobs(message, functions, timeout, max_result_chars), asyncio.get_running_loop()

    def run_on_this_loop(value: Awaitable[Any], seconds: float | None) -> Any:
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(value, seconds), loop).result()

    async def supervise(job: Job) -> None:
        if job.is_async:
            work = asyncio.ensure_future(job.run_in_task())
        else:
            work = asyncio.ensure_future(asyncio.shield(asyncio.wrap_future(job.run_on_thread(run_on_this_loop))))
        try:
            await asyncio.wait([work], timeout=job.seconds_left)
            work.result() if work.done() else job.time_out()
        finally:
            work.cancel()

    async def in_order(lane: Iterator[Job]) -> None:
        for job in lane:
            await supervise(job)

    supervisors = [asyncio.ensure_future(in_order(lane)) for lane in _lanes(jobs)]
    try:
        await asyncio.gather(*supervisors)
    finally:
        for supervisor in supervisors:
            supervisor.cancel()
    return _results(jobs)


def _jobs(message: object, functions: Mapping[str, Any], timeout: float | None, limit: int) -> list[Job]:
    from .job import Job
    from .results import SMALLEST_LIMIT

    content = message if isinstance(message, list | tuple) else field(message, "content")
    if not isinstance(content, list | tuple | str):
        raise TypeError(f"run_tools takes a reply or its content, not a {type(message).__name__}")
    if not isinstance(functions, Mapping) or not all(callable(f) or is_sdk_tool(f) for f in functions.values()):
        raise TypeError("functions must map each tool's name to a function")
    if checks.amount("max_result_chars", limit, whole=True) < SMALLEST_LIMIT:
        raise ValueError(f"max_result_chars must be at least {SMALLEST_LIMIT}, to leave room for the note of a cut")
    seconds = None if timeout is None else checks.amount("timeout", timeout)
    blocks = () if isinstance(content, str) else content
    cut = blocks[-1] if blocks and field(message, "stop_reason") == "max_tokens" else None
    return [Job(b, functions, seconds, limit, b is cut) for b in blocks if field(b, "type") == "tool_use"]


def _lanes(jobs: list[Job]) -> list[Iterator[Job]]:
    """What may run side by side. A lane's next job is to be taken once the last has its result."""
    steps: dict[object, list[Job]] = {}
    for job in jobs:
        steps.setdefault(job.toolset or job, []).append(job)
    return [_up_to_a_failure(lane) for lane in steps.values()]


def _up_to_a_failure(steps: list[Job]) -> Iterator[Job]:
    has_failed = False
    for job in steps:
        if has_failed:
            job.skip()
        elif job.result is None:
            job.start_clock()
            yield job
        has_failed = has_failed or job.has_failed


def _run_on_own_loop(value: Awaitable[Any], seconds: float | None) -> Any:
    return asyncio.run(asyncio.wait_for(value, seconds))


def _results(jobs: list[Job]) -> list[ToolResultBlockParam]:
    return cast("list[ToolResultBlockParam]", [job.result for job in jobs])
