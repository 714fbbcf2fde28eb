"""CrewAI. Its own traces go to a provider of its own, so there is no span to adopt."""

from __future__ import annotations

import asyncio
from typing import Any

from .. import hooks
from ..context import origin
from ..engine.rounds import TOOL_ERROR
from ..faults import contained
from ..formats.encoding import as_dict, decode, field
from ..hooks import Args, Function, Hook, Kwargs
from .invocation import Invocation
from .tool_calls import ToolHandling
from .watch import Watch, stop_in

_AGENT, _EXECUTOR = "crewai.agent.core", "crewai.agents.agent_executor"


def attach() -> None:
    runs = [
        Hook("crewai.crew", "Crew.kickoff", CrewRun.around_call),
        Hook("crewai.crew", "Crew.akickoff", CrewRun.around_coroutine),
        Hook(_AGENT, "Agent.execute_task", AgentRun.around_call),
        Hook(_AGENT, "Agent.aexecute_task", AgentRun.around_coroutine),
        Hook(_AGENT, "Agent.kickoff", _kickoff),
        Hook(_AGENT, "Agent.kickoff_async", AgentRun.around_coroutine),
    ]
    flows = [Hook("crewai.flow.runtime", f"Flow.{name}", _flow) for name in ("kickoff_async", "resume_async")]
    stops = [
        Hook("crewai.llms.base_llm", "run_with_rate_limit_retry", ModelCall.around_call),
        Hook("crewai.llms.base_llm", "arun_with_rate_limit_retry", ModelCall.around_coroutine),
        Hook(_AGENT, "Agent._check_execution_error", _check_error, ("e",)),
    ]
    tools = [
        Hook(_EXECUTOR, "AgentExecutor._execute_single_native_tool_call", Call.around_call, ("tool_call",)),
        Hook("crewai.agents.step_executor", "execute_single_native_tool_call", Call.around_call, ("tool_call",)),
        *(Hook(module, "run_before_tool_call_hooks", _before) for module in (_EXECUTOR, "crewai.hooks.tool_hooks")),
        *(Hook(module, "run_after_tool_call_hooks", _after) for module in (_EXECUTOR, "crewai.hooks.tool_hooks")),
    ]
    hooks.apply(runs, flows, stops, tools)


class CrewRun(Invocation):
    def begin(self) -> None:
        if not self.instance.stream:  # else it returns at once, and is called again when the stream is read
            self.open(self.instance.name, "crew")


class FlowRun(Invocation):
    def begin(self) -> None:
        if not self.instance.stream:
            self.open(self.instance.name or type(self.instance).__name__, "flow")


def _flow(original: Function, flow: Any, args: Args, kwargs: Kwargs) -> Any:
    if type(flow).__module__.startswith("crewai."):  # its executor and its memory are flows too
        return original(*args, **kwargs)
    return FlowRun.around_coroutine(original, flow, args, kwargs)


class AgentRun(Invocation):
    def begin(self) -> None:
        agent, outer = self.instance, AgentRun.current()
        if outer is None or outer.instance is not agent or origin().call is not None:  # else it is trying again
            self.open((agent._original_role or agent.role).strip(), "agent")  # as written, with no inputs filled in


def _kickoff(original: Function, agent: Any, args: Args, kwargs: Kwargs) -> Any:
    if asyncio._get_running_loop() is not None:  # it only returns the coroutine of `kickoff_async`
        return original(*args, **kwargs)
    return AgentRun.around_call(original, agent, args, kwargs)


class ModelCall(Watch):
    """Only to unwrap a stop at once. Further out, CrewAI has overwritten the links that lead to it."""


def _check_error(original: Function, _: object, args: Args, kwargs: Kwargs) -> Any:
    """If this returns, the task is begun again."""
    if args and (stop := stop_in(args[0])):
        raise stop from None
    return original(*args, **kwargs)


class Call(ToolHandling):
    """The tool works between its before and after hooks, where an application asks for approval."""

    is_at_work = False

    def begin(self) -> None:
        call = self.argument(0, "tool_call")
        function = field(call, "function") or call
        given = field(function, "arguments") or field(call, "input")
        given = decode(given.encode()) if isinstance(given, str) else as_dict(given)
        self.open(field(call, "id") or field(call, "toolUseId"), field(function, "name"), given)

    def see(self, result: Any) -> None:
        if (failure := field(result, "tool_failure")) is not None:
            self.error = failure.code if failure.reason == "exception" else TOOL_ERROR

    def end(self, error: BaseException | None) -> None:
        self.rest()
        super().end(error)

    @contained
    def work(self, is_blocked: bool) -> None:
        if self.id is not None and not self.is_at_work:
            self.is_paused, self.is_at_work = is_blocked, not is_blocked
            if self.is_at_work:
                self.start_work()

    @contained
    def rest(self) -> None:
        if self.is_at_work:
            self.is_at_work = False
            self.stop_work(self.error)


def _before(original: Function, _: object, args: Args, kwargs: Kwargs) -> Any:
    is_blocked = original(*args, **kwargs)
    if (call := _own_call()) is not None:
        call.work(is_blocked)
    return is_blocked


def _after(original: Function, _: object, args: Args, kwargs: Kwargs) -> Any:
    if (call := _own_call()) is not None:
        call.rest()
    return original(*args, **kwargs)


def _own_call() -> Call | None:
    """Not that of a tool in which another agent is now calling tools that have no ID."""
    watch = Watch.current()
    return watch if isinstance(watch, Call) else None
