"""One tool call on its way to a `tool_result`, whatever goes wrong."""

from __future__ import annotations

import contextvars
import inspect
import json
import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

from ..engine.rounds import TOOL_ERROR
from ..engine.setup import installed
from ..formats.encoding import Json, as_text, field
from ..formats.results import Status, is_error_object, read_result
from ..observers import spans
from ..stop import LimitExceeded
from .arguments import BadArguments, checked_arguments
from .results import as_content
from .timing import Mark, Timed, claim_by_id, is_async, is_sdk_tool, mark_of

if TYPE_CHECKING:
    from tenacity import RetryCallState

ATTEMPTS = 4  # with pauses of 1, 2 and 4 seconds
_NOT_EXECUTED = "Not executed: an earlier {}action in this turn failed."  # the wording that the model knows
_KEY_SPACE = uuid.UUID("6f1c0f0e-5d0b-4a57-9a53-0c1a7de0c0de")


class Job:
    """`result` is set at once if the call cannot be run, and otherwise by one of the `run` methods or `time_out`."""

    result: Json | None = None

    def __init__(
        self, block: object, functions: Mapping[str, Any], timeout: float | None, limit: int, is_cut: bool
    ) -> None:
        self._block, self._name, self._limit = block, as_text(field(block, "name")), limit
        self.toolset = as_text(field(block, "toolset_name"))
        self._timed = Timed(claim_by_id(block))
        self._deciding = threading.Lock()
        problem = self._prepare(functions, is_cut)
        self.timeout = timeout if self._mark.timeout is None else self._mark.timeout
        self.start_clock()
        if problem is not None:
            with self._timed:
                self._decide(*problem)

    def start_clock(self) -> None:
        self._deadline = None if self.timeout is None else time.monotonic() + self.timeout

    @property
    def has_failed(self) -> bool:
        return self.result is not None and "is_error" in self.result

    def skip(self) -> None:
        if self.result is None:
            with self._timed:
                self._settle(_NOT_EXECUTED.format("computer " if self.toolset == "computer" else ""), "not_executed")

    @property
    def seconds_left(self) -> float | None:
        return None if self._deadline is None else max(0, self._deadline - time.monotonic())

    def run_on_thread(self, resolve: Callable[[Awaitable[Any], float | None], Any]) -> Future[None]:
        """A daemon thread, since Python cannot stop one that overruns, and it must not keep the program alive."""
        done: Future[None] = Future()

        def once() -> Any:
            value = self._call()
            if inspect.isawaitable(value):
                return resolve(value, self.seconds_left)
            return list(value) if inspect.isgenerator(value) else value

        def work() -> None:
            try:
                with self._timed, self:
                    self._returned(self._retrying("Retrying")(once) if self._mark.safe_to_repeat else once())
            except BaseException as interruption:
                done.set_exception(interruption)
            else:
                done.set_result(None)

        name = f"otel-claude-tool-{self._name[:40]}"
        threading.Thread(target=contextvars.copy_context().run, args=(work,), name=name, daemon=True).start()
        return done

    async def run_in_task(self) -> None:
        async def once() -> Any:
            return await self._call()

        with self._timed, self:
            self._returned(await (self._retrying("AsyncRetrying")(once) if self._mark.safe_to_repeat else once()))

    def time_out(self) -> None:
        what = f"{self._name} did not finish within {self.timeout:g} seconds. It may or may not have taken effect."
        if self._decide("timeout", what):
            self._timed.give_up("timeout")

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        """An exception becomes the result. Cancellation passes through."""
        if not isinstance(error, Exception):
            return False
        if self.seconds_left == 0:
            self.time_out()
        self._failed(error)
        return True

    def _prepare(self, functions: Mapping[str, Any], is_cut: bool) -> tuple[str, str] | None:
        self._mark, given = Mark(), field(self._block, "input")
        if is_cut:
            return "cut_call", f"the call of {self._name} was cut off by max_tokens, and was not run. Make it shorter."
        if self._name not in functions:
            return "unknown_tool", f"there is no tool named {self._name!r}. The tools are: {', '.join(functions)}."
        function = functions[self._name]
        self._mark = mark_of(function)
        if is_sdk_tool(function) and not hasattr(function, "func"):  # a built-in one, which checks its own input
            function, given = function.call, {"input": given}
        self._function: Callable[..., Any] = function.func if is_sdk_tool(function) else function
        self.is_async = is_async(self._function)
        self._check = partial(checked_arguments, self._function, {} if given is None else given, self._key)
        try:
            self._unused = [self._check()]
        except BadArguments as error:
            return "bad_arguments", f"invalid arguments for {self._name}: {error}."
        except Exception as error:  # from a validator of the user's
            return type(error).__name__, f"{type(error).__name__}: {error}"
        return None

    def _call(self) -> Any:
        """A retry gets fresh arguments, since the failed try may have changed its own."""
        return self._function(**self._unused.pop() if self._unused else self._check())

    def _key(self) -> str:
        """With the name and input too, since a relay may give every call one ID."""
        identity = [field(self._block, part) for part in ("id", "name", "input")]
        return str(uuid.uuid5(_KEY_SPACE, json.dumps(identity, sort_keys=True, default=str)))

    def _retrying(self, kind: str) -> Any:
        import tenacity

        def worth_retrying(error: BaseException) -> bool:
            return isinstance(error, Exception) and not isinstance(error, LimitExceeded) and not _is_for_model(error)

        def out_of_time(state: RetryCallState) -> bool:
            return (left := self.seconds_left) is not None and left <= state.upcoming_sleep

        return getattr(tenacity, kind)(
            retry=tenacity.retry_if_exception(worth_retrying),
            wait=tenacity.wait_exponential(),
            stop=tenacity.stop_after_attempt(ATTEMPTS) | out_of_time,  # type: ignore[operator]
            before_sleep=self._note_retry,
            reraise=True,
        )

    def _note_retry(self, state: RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        spans.add_retry(self._timed.span, state.attempt_number, type(error).__name__, state.upcoming_sleep)

    def _returned(self, value: object) -> None:
        if isinstance(value, Exception):
            self._failed(value)
            return
        try:
            content = as_content(value, self._limit)
        except ValueError:
            self._decide("bad_result", f"{self._name} ran, but its result ({type(value).__name__}) is not JSON.")
        else:
            self._settle(content, TOOL_ERROR if self._is_surely_failure(content) else None)

    def _is_surely_failure(self, content: object) -> bool:
        """Text that only reads like an error is counted as one, but goes to the model as it is."""
        result = read_result(
            {"content": content}, self._name, installed.active.is_failure if installed.active else None
        )
        return is_error_object(result.text) if result.status is Status.INFERRED else result.failed

    def _failed(self, error: Exception) -> None:
        if _is_for_model(error):
            self._settle(as_content(field(error, "content"), self._limit), type(error).__name__)
        else:
            self._decide(type(error).__name__, f"{type(error).__name__}: {error}")

    def _decide(self, error: str, what: str) -> bool:
        return self._settle(as_content(f"Error: {what}", self._limit), error)

    def _settle(self, content: object, error: str | None) -> bool:
        """The first outcome stands: a thread that overran may still come back with another."""
        block = {"type": "tool_result", "tool_use_id": field(self._block, "id"), "content": content}
        if self.toolset:
            block["toolset_name"] = self.toolset
        with self._deciding:
            if self.result is not None:
                return False
            self.result = self._timed.result = block if error is None else block | {"is_error": True}
            self._timed.error = error
            return True


def _is_for_model(error: BaseException) -> bool:
    """The SDK's `ToolError` carries an answer that the tool has chosen to give."""
    return any(kind.__name__ == "ToolError" for kind in type(error).__mro__) and hasattr(error, "content")
