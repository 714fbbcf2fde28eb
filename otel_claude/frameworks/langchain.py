"""LangChain and LangGraph. Each of their packages is hooked as it is imported, since each can be used alone."""

from __future__ import annotations

import sys
from typing import Any

import wrapt
from tenacity import retry_if_exception

from .. import hooks
from ..engine.rounds import TOOL_ERROR
from ..formats.encoding import as_dict
from ..hooks import Args, Function, Hook, Kwargs
from ..tools.timing import claim_by_arguments
from .invocation import Invocation
from .tool_calls import ToolHandling
from .watch import Watch, false_for_stops, stop_in


def attach_graphs() -> None:
    runs = [
        Hook("langgraph.pregel.main", "Pregel.stream", Graph.around_generator, ("input", "config")),
        Hook("langgraph.pregel.main", "Pregel.astream", Graph.around_async_generator, ("input", "config")),
        Hook("langgraph.errors", "GraphInterrupt.__init__", _interrupted),
    ]
    hooks.apply(runs, [Hook("langgraph.pregel._retry", "_should_retry_on", false_for_stops)])


def attach_executor() -> None:
    wrappers = {
        "invoke": Executor.around_call,
        "ainvoke": Executor.around_coroutine,
        "stream": Executor.around_generator,
        "astream": Executor.around_async_generator,
    }
    hooks.apply(Hook("langchain_classic.agents.agent", f"AgentExecutor.{name}", one) for name, one in wrappers.items())


def attach_tool_node() -> None:
    module = "langgraph.prebuilt.tool_node"
    run_one = Hook(module, "ToolNode._run_one", NodeCall.around_call, ("call",))
    hooks.apply([run_one, Hook(module, "ToolNode._arun_one", NodeCall.around_coroutine, ("call",))])


def attach_tools() -> None:
    module, read = "langchain_core.tools.base", (("tool_input",), ("tool_call_id",))
    run = Hook(module, "BaseTool.run", Tool.around_call, *read)
    hooks.apply([run, Hook(module, "BaseTool.arun", Tool.around_coroutine, *read)])


def attach_fallbacks() -> None:
    methods = ("invoke", "ainvoke", "stream", "astream", "batch", "abatch")
    hooks.apply(Hook("langchain_core.runnables.fallbacks", f"RunnableWithFallbacks.{m}", _fall_back) for m in methods)


def attach_retries() -> None:
    methods = ("_sync_retrying", "_async_retrying")
    hooks.apply(Hook("langchain_core.runnables.retry", f"RunnableRetry.{name}", _retrying) for name in methods)


def attach_middleware() -> None:
    tests = {
        "model_retry": "should_retry_exception",
        "tool_retry": "should_retry_exception",
        "model_fallback": "should_fallback_on",
    }
    hooks.apply(Hook(f"langchain.agents.middleware.{name}", test, false_for_stops) for name, test in tests.items())


class Graph(Invocation):
    not_errors = ("GraphBubbleUp",)

    def begin(self) -> None:
        given, graph = self.argument(0, "input"), self.instance
        for config in (graph.config, self.argument(1, "config")):
            if (thread := as_dict(as_dict(config).get("configurable")).get("thread_id")) is not None:
                self.conversation = str(thread)
        self.open(graph.name, "LangGraph", resumes=given is None or getattr(given, "resume", None) is not None)


class Executor(Invocation):
    """The agent that came before LangGraph."""

    def begin(self) -> None:
        self.open(self.instance.name, "AgentExecutor")


def _interrupted(original: Function, _: object, args: Args, kwargs: Kwargs) -> None:
    """The outermost graph swallows the exception, and shows it only in some of its stream modes."""
    watch: Watch | None = Graph.current()
    while watch is not None:
        if isinstance(watch, Graph):
            watch.is_paused = True
        watch = watch.outer
    original(*args, **kwargs)


class NodeCall(ToolHandling):
    not_errors = ("GraphBubbleUp",)  # as when it hands off to another agent
    pause_errors = ("GraphInterrupt",)

    def begin(self) -> None:
        call = self.argument(0, "call")
        self.open(call["id"], call["name"], call["args"])

    def see(self, value: Any) -> None:
        self.error = (self.error or TOOL_ERROR) if getattr(value, "status", None) == "error" else self.error


class Tool(NodeCall):
    """One try under a `ToolNode`, or else the whole call, from a node or a loop that was written by hand."""

    _handling: ToolHandling | None = None

    def begin(self) -> None:
        call_id, name, given = self.kwargs.get("tool_call_id"), self.instance.name, self.argument(0, "tool_input")
        handling, call = NodeCall.current(), None
        if handling is None or call_id is None or handling.id != call_id:
            handling = self
            self.open(call_id, name, given)
            call = None if call_id else claim_by_arguments(name, lambda: [as_dict(given)])
        handling.start_work(call=call)
        self._handling = handling

    def end(self, error: BaseException | None) -> None:
        if self._handling is not None:
            self._handling.stop_work(self.error if error is None else type(error).__name__)
        if self._handling is self:
            super().end(error)


def _retrying(original: Function, _: object, args: Args, kwargs: Kwargs) -> Any:
    retrying = original(*args, **kwargs)
    retrying.retry &= retry_if_exception(lambda error: stop_in(error) is None)
    return retrying


def _fall_back(original: Any, fallbacks: Any, args: Args, kwargs: Kwargs) -> Any:
    """It has no test to wrap, only a tuple of classes. So the method is given a `self` whose tuple spares stops."""
    if not hasattr(original, "__func__"):
        return original(*args, **kwargs)
    view = _BatchFallbacks if original.__name__.endswith("batch") else _Fallbacks
    return original.__func__(view(fallbacks), *args, **kwargs)


class _Fallbacks(wrapt.ObjectProxy):  # type: ignore[type-arg]
    @property
    def exceptions_to_handle(self) -> Any:
        """It is read by an `except` clause, so the error is the current one."""
        return () if stop_in(sys.exception()) else self.__wrapped__.exceptions_to_handle


class _BatchFallbacks(wrapt.ObjectProxy):  # type: ignore[type-arg]
    @property
    def exceptions_to_handle(self) -> Any:
        """It is read by `isinstance`."""
        return _ButStops(self.__wrapped__.exceptions_to_handle)


class _ButStops:
    def __init__(self, kinds: tuple[type, ...]) -> None:
        self._kinds = kinds

    def __instancecheck__(self, error: object) -> bool:
        return isinstance(error, self._kinds) and stop_in(error) is None
