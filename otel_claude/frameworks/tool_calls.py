"""A tool call in a framework: its exact time, its outcome, and its pauses."""

from __future__ import annotations

import time
from typing import Any

from opentelemetry.trace import Span

from ..context import origin
from ..engine import pauses, tools
from ..observers import spans
from ..runs.state import ToolCall
from ..tools.timing import Timed, claim_by_id
from .watch import Watch


class ToolHandling(Watch):
    """All that a framework does for one call: approvals, middleware, and each try of the tool.

    A subclass's `begin` calls `open`. The call's time is from the start of its first try to the end of its last.
    """

    id: str | None = None
    error: str | None = None
    _timed: Timed | None = None
    _call: ToolCall | None = None

    def open(self, call_id: str | None, name: str, input: Any) -> None:
        self.id, self._use = call_id, {"id": call_id, "name": name, "input": input}

    def start_work(self, span: Span | None = None, call: ToolCall | None = None) -> None:
        """`span` is the framework's own. `call` is for one that was found without an ID."""
        if self._timed is None:
            self._call = call or self._claim()
            self._timed = Timed(self._call, span)
        self.error = None
        self._timed.__enter__()

    def stop_work(self, error: str | None) -> None:
        self.error = error
        if self._timed is not None and self._call is not None:
            tools.rest(self._call)
            self._timed.goes_on = True
            self._timed.__exit__(None)

    def end(self, error: BaseException | None) -> None:
        if self.id is None and self._call is None:
            return
        if self._timed is None and not self.is_paused:  # it never ran, so the wait for its result is not its time
            reported = self.error
            self.start_work()
            self.stop_work(reported)
        call, self.id = self._call if self._timed else self._claim(), None
        if call is None:
            return
        if self.is_paused:
            if self._timed is not None:
                spans.pause_tool(call.observed, call.name, call.ended_at)
            pauses.pause(call)
        else:
            failure = self.error or (None if error is None else type(error).__name__)
            tools.finish(call, time.time_ns(), failure, raised=failure is not None)

    def _claim(self) -> ToolCall | None:
        if self.id is None:
            return None
        if (run := origin().run) is not None:
            pauses.resume(run, self.id)
        return claim_by_id(self._use)


class ToolWork(Watch):
    """One try of the tool itself. A subclass's `begin` calls `open`."""

    error: str | None = None
    _handling: ToolHandling | None = None

    def open(self, call_id: str | None, span: Span | None = None) -> None:
        if (handling := ToolHandling.current()) is not None and call_id is not None and handling.id == call_id:
            handling.start_work(span)
            self._handling = handling

    def end(self, error: BaseException | None) -> None:
        if self._handling is not None:
            self._handling.stop_work(self.error or (None if error is None else type(error).__name__))
