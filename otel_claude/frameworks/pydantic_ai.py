"""pydantic-ai. A capability would do much of this, but durable agents refuse one that they were not built with."""

from __future__ import annotations

from collections.abc import AsyncIterator, Container
from contextlib import asynccontextmanager
from typing import Any

from opentelemetry import trace

from .. import hooks
from ..context import origin
from ..engine import pauses
from ..hooks import Args, Function, Hook, Kwargs
from ..observers import spans
from ..runs.state import ToolCall
from .invocation import Invocation
from .tool_calls import ToolHandling, ToolWork
from .watch import Watch, is_a, stop_in

_TOOLS, _TRACING = "pydantic_ai.tool_manager", "pydantic_ai.capabilities.instrumentation"


def attach() -> None:
    spans.adopt_chats("pydantic-ai", "pydantic_ai")
    runs = [Hook("pydantic_ai.agent", "_run_lifecycle_hooks", _lifecycle, ("run_capability", "run_ctx"))]
    stops = [Hook("pydantic_ai._fallback", "FallbackPredicates.matches", _matches, ("value",))]
    tools = [
        Hook(_TOOLS, "ToolManager._run_execute_hooks", Call.around_coroutine, ("validated",)),
        Hook(_TOOLS, "ToolManager._raw_execute", Work.around_coroutine, ("validated",)),
        Hook(_TOOLS, "ToolManager.resolve_deferred_tool_calls", Deferral.around_coroutine, ("requests",)),
    ]
    own_spans = [
        Hook(_TRACING, "Instrumentation.on_tool_validate_error", OwnSpan.around_coroutine, (), ("call",)),
        Hook(_TRACING, "Instrumentation._run_tool_span", OwnSpan.around_coroutine, (), ("attributes",)),
    ]
    hooks.apply(runs, stops, tools, own_spans)


@asynccontextmanager
async def _lifecycle(original: Function, _: object, args: Args, kwargs: Kwargs) -> AsyncIterator[Any]:
    """Every way to run an agent comes through here. Inside, its own span is current, if it makes one."""
    before = trace.get_current_span()
    async with original(*args, **kwargs) as lifecycle:
        with AgentRun(before, args, kwargs):
            yield lifecycle


class AgentRun(Invocation):
    """Its `instance` is the span that was current before the run."""

    def begin(self) -> None:
        context = self.argument(1, "run_ctx")
        self.conversation, last = context.conversation_id, context.messages[-1:]
        resumes = any(part.part_kind in ("tool-call", "tool-return") for message in last for part in message.parts)
        self.open(context.agent and context.agent.name, "agent", spans.made_since(self.instance), resumes=resumes)


class Call(ToolHandling):
    not_errors = ("SkipToolExecution",)
    pause_errors = ("ApprovalRequired", "CallDeferred")

    def begin(self) -> None:
        self.before, validated = trace.get_current_span(), self.argument(0, "validated")
        if validated.tool.tool_def.kind != "output":
            self.open(validated.call.tool_call_id, validated.call.tool_name, validated.call.args_as_dict())


class Work(ToolWork):
    not_errors = ("SkipToolExecution",)

    def begin(self) -> None:
        if (call := Call.current()) is not None:
            self.open(self.argument(0, "validated").call.tool_call_id, spans.made_since(call.before))

    def end(self, error: BaseException | None) -> None:
        if is_a(error, "ToolRetryError", "ToolFailedError") and error is not None:
            error = error.__cause__ or error  # what the tool itself raised
        super().end(error)


class OwnSpan(Watch):
    """Its tracing also makes spans for calls that we do not time: invalid ones, and those of an output function."""

    def begin(self) -> None:
        traced = self.kwargs.get("call")
        call_id = traced.tool_call_id if traced else self.kwargs["attributes"].get("gen_ai.tool.call.id")
        for call in _open_calls({call_id}):
            spans.adopt(call.observed, None)


class Deferral(Watch):
    """The calls that need approval, or another's work, are offered to a handler. Those that it leaves end the run."""

    def begin(self) -> None:
        requests = self.argument(0, "requests")
        self._waiting = {call.tool_call_id for call in (*requests.approvals, *requests.calls)}
        pauses.pause_unbegun(_open_calls(self._waiting))
        for call in _open_calls({call.tool_call_id for call in requests.calls}):
            pauses.count_by_result(call)

    def see(self, results: Any) -> None:
        for call in _open_calls(results.calls if results else ()):
            pauses.resume(call.round.loop.run, call.id)
        answered = {*results.approvals, *results.calls} if results else set()
        if self._waiting - answered and (invocation := AgentRun.current()) is not None:
            invocation.is_paused = True


def _open_calls(ids: Container[str]) -> list[ToolCall]:
    return [call for call in pauses.open_calls(run) if call.id in ids] if (run := origin().run) else []


async def _matches(original: Function, _: object, args: Args, kwargs: Kwargs) -> Any:
    """Decides both fallbacks and retries."""
    return False if args and stop_in(args[0]) else await original(*args, **kwargs)
