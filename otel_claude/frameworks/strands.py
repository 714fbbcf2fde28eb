"""Strands Agents. Its own spans are made outside each method that is wrapped here, and so can be adopted."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Span

from .. import hooks
from ..engine.rounds import TOOL_ERROR
from ..hooks import Args, Function, Hook, Kwargs
from ..observers import spans
from .invocation import Invocation
from .tool_calls import ToolHandling, ToolWork
from .watch import stop_in

_TOOLS = "strands.tools.executors._executor"


def attach() -> None:
    spans.adopt_chats("strands.telemetry.tracer", "strands")
    runs = [Hook("strands.agent.agent", "Agent._run_loop", AgentRun.around_async_generator)]
    stops = [Hook("strands.hooks.registry", "HookRegistry.invoke_callbacks_async", _callbacks, ("event",))]
    tools = [
        Hook(_TOOLS, "ToolExecutor._stream", Call.around_async_generator, ("agent", "tool_use")),
        Hook(_TOOLS, "_run_tool", Work.around_async_generator, ("ctx",)),
    ]
    hooks.apply(runs, stops, tools)


def attach_teams() -> None:
    graph = Hook("strands.multiagent.graph", "Graph._execute_graph", Team.around_async_generator)
    hooks.apply([graph, Hook("strands.multiagent.swarm", "Swarm._execute_swarm", _swarm)])


class AgentRun(Invocation):
    def begin(self) -> None:
        agent = self.instance
        self.conversation = id(agent)
        self.open(agent.name, "Strands Agents", _own_span(agent.tracer), resumes=agent._interrupt_state.activated)

    def end(self, error: BaseException | None) -> None:
        try:
            self.is_paused = self.instance._interrupt_state.activated
        finally:
            super().end(error)


class Team(AgentRun):
    """A graph or a swarm."""

    def begin(self) -> None:
        team = self.instance
        self.conversation, default = id(team), "default_graph" if hasattr(team, "edges") else "default_swarm"
        self.open(team.id, default, _own_span(team.tracer), resumes=team._interrupt_state.activated)


def _swarm(original: Function, swarm: Any, args: Args, kwargs: Kwargs) -> AsyncIterator[Any]:
    """A swarm turns any error into a failed result."""

    async def raising_stops(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with aclosing(original(*args, **kwargs)) as events:
            async for event in events:
                yield event
        for node in getattr(swarm.state, "results", {}).values():
            if stop := stop_in(getattr(node, "result", None)):
                raise stop

    return Team.around_async_generator(raising_stops, swarm, args, kwargs)


class Call(ToolHandling):
    def begin(self) -> None:
        if self.kwargs.get("tracer") is not None:  # else the application is calling the tool itself
            use = self.argument(1, "tool_use")
            self.open(use["toolUseId"], use["name"], use["input"])

    def see(self, event: Any) -> None:
        if type(event).__name__ in ("ToolInterruptEvent", "ToolCancelEvent"):
            self.is_paused = True
        elif failure := _failure(event):
            self.error = self.error or failure


class Work(ToolWork):
    def begin(self) -> None:
        context = self.argument(0, "ctx")
        self.open(context.tool_use["toolUseId"], _own_span(context.agent.tracer))

    def see(self, event: Any) -> None:
        self.error = _failure(event)


def _failure(event: Any) -> str | None:
    if type(event).__name__ != "ToolResultEvent" or event.tool_result.get("status") != "error":
        return None
    return TOOL_ERROR if event.exception is None else type(event.exception).__name__


def _own_span(tracer: Any) -> Span | None:
    """The current span, unless Strands makes none: it is switched off, or the application has no global provider."""
    provider = tracer.tracer_provider
    if isinstance(provider, trace.ProxyTracerProvider):
        provider = trace.get_tracer_provider()
    is_off = isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    return None if is_off else trace.get_current_span()


async def _callbacks(original: Function, _: object, args: Args, kwargs: Kwargs) -> Any:
    """Retry strategies, the model router and the application's own hooks all ask for another try by `event.retry`."""
    outcome = await original(*args, **kwargs)
    if args and getattr(args[0], "retry", False) and stop_in(getattr(args[0], "exception", None)):
        args[0].retry = False
    return outcome
