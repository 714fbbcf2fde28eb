"""smolagents. Its history has calls and results only as text, so each step says which round it answers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from uuid import uuid4

from smolagents.agents import ActionOutput, CodeAgent  # type: ignore[import-not-found,import-untyped,unused-ignore]
from smolagents.memory import ToolCall as Asked  # type: ignore[import-not-found,import-untyped,unused-ignore]
from smolagents.utils import AgentParsingError  # type: ignore[import-not-found,import-untyped,unused-ignore]

from .. import hooks
from ..context import origin
from ..context.scope import Scope, current_binding
from ..engine import tools
from ..engine.inputs import Step
from ..formats.encoding import Json
from ..formats.messages import tool_use
from ..hooks import Args, Function, Hook, Kwargs
from ..runs.state import ToolCall
from ..stop import LimitExceeded
from ..tools.timing import Timed, claim_by_id
from .invocation import Invocation
from .watch import Watch, stop_in

_AGENTS = "smolagents.agents"
_INTERPRETER = "python_interpreter"
"""Its own name for the tool that runs a `CodeAgent`'s code."""


def attach() -> None:
    runs = [
        Hook(_AGENTS, "MultiStepAgent._run_stream", AgentRun.around_generator),
        Hook(_AGENTS, "ToolCallingAgent._step_stream", _step, ("memory_step",)),
        Hook(_AGENTS, "CodeAgent._step_stream", _step, ("memory_step",)),
        Hook(_AGENTS, "ToolCallingAgent.execute_tool_call", Call.around_call, ("tool_name", "arguments")),
        Hook("smolagents.local_python_executor", "LocalPythonExecutor.__call__", Code.around_call, ("code_action",)),
        Hook("smolagents.remote_executors", "RemotePythonExecutor.__call__", Code.around_call, ("code_action",)),
        Hook("smolagents.tools", "Tool.__call__", CallInCode.around_call),
    ]
    stops = [
        Hook("smolagents.utils", "Retrying.__call__", _retrying, ("fn",)),
        Hook(_AGENTS, "MultiStepAgent.provide_final_answer", _last_answer),
    ]
    hooks.apply(runs, stops)


class AgentRun(Invocation):
    last_step: AgentStep | None = None
    stop: LimitExceeded | None = None

    def begin(self) -> None:
        self.open(self.instance.name, type(self.instance).__name__)


class AgentStep(Watch):
    """One reply of the model, and the work that it asks for."""

    step: Step | None = None
    _scope: Scope | None = None

    def begin(self) -> None:
        self.asked: list[Any] = []
        self.results: dict[str, list[Json]] = {}
        run, here = AgentRun.current(), current_binding()
        if run is None or run.instance is not self.instance or here is None:  # the application steps it by hand
            return
        before, run.last_step = run.last_step, self
        self.step = tools.next_step(before.step, before.results) if before else Step()
        self._scope = Scope(here.scope.run, here.scope.span, here.scope, here.scope.call, self.step)
        self._scope.enter()

    def see(self, event: Any) -> None:
        if isinstance(event, Asked):
            self.asked.append(event)

    def end(self, error: BaseException | None) -> None:
        if self._scope is None:
            return
        self._scope.leave()
        memory = self.argument(0, "memory_step")
        if isinstance(self.instance, CodeAgent) and not self.results and memory.model_output is not None:
            call_id = self.ask_for_code(memory.model_output)["id"]  # it did not parse, or ran where we have no hook
            self.results[call_id] = [{"content": str(error or memory.observations), "is_error": error is not None}]

    def ask_for_code(self, code: str) -> Json:
        use = tool_use(f"call_{uuid4().hex}", _INTERPRETER, {"code": code})
        if self.step is not None:
            tools.ask_in_text(self.step, use)
        return {"id": use.id, "name": use.name, "input": use.input}


def _step(original: Function, agent: Any, args: Args, kwargs: Kwargs) -> Iterator[Any]:
    def answering(memory_step: Any) -> Iterator[Any]:
        """A wrap-up's reply is in plain words, which the agent would take for a mistake."""
        try:
            yield from original(memory_step)
        except AgentParsingError:
            step = origin().step
            if step is None or step.turn is None or step.turn.wraps_up is None:
                raise
            answer, memory_step.model_output = memory_step.model_output, None
            yield ActionOutput(output=answer, is_final_answer=True)

    return AgentStep.around_generator(answering, agent, args, kwargs)


def _retrying(original: Function, _: object, args: Args, kwargs: Kwargs) -> Any:
    """It retries any error whose text has "429" in it, so a stop is taken past it as a result."""

    def attempt(*rest: Any, **named: Any) -> Any:
        try:
            return args[0](*rest, **named)
        except Exception as error:
            if (stop := stop_in(error)) is None:
                raise
            return stop

    result = original(attempt, *args[1:], **kwargs) if args else original(**kwargs)
    if isinstance(result, LimitExceeded):
        if (run := AgentRun.current()) is not None:
            run.stop = result
        raise result from None
    return result


def _last_answer(original: Function, _: object, args: Args, kwargs: Kwargs) -> Any:
    """After `max_steps` it asks for an answer, and would give the text of a stop as that answer."""
    if (run := AgentRun.current()) is None:
        return original(*args, **kwargs)
    run.stop = None  # a tool's own call may have been stopped earlier
    answer = original(*args, **kwargs)
    if run.stop is not None:
        raise run.stop
    return answer


class _Work(Watch):
    """Times a call. A subclass's `begin` calls `open`."""

    _timed: Timed | None = None

    def open(self, call: ToolCall | None, step: AgentStep | None = None) -> None:
        self._results = [] if call is None or step is None else step.results.setdefault(call.id, [])
        self._timed = Timed(call).__enter__()

    def see(self, value: Any) -> None:
        if self._timed is not None:
            self._timed.result = {"content": str(value)}

    def end(self, error: BaseException | None) -> None:
        if self._timed is None:
            return
        if error is None:
            self._results.append(dict(self._timed.result or {}))
        else:
            self._results.append({"content": str(error), "is_error": True})
            if type(error).__name__ == "AgentToolExecutionError":
                error = error.__cause__ or error  # what the tool itself raised
        self._timed.__exit__(None if error is None else type(error))


class Call(_Work):
    def begin(self) -> None:
        step, name, given = AgentStep.current(), self.argument(0, "tool_name"), self.argument(1, "arguments")
        if step is None:
            return
        for asked in step.asked:  # it is not told the ID, but it is given that call's very arguments
            is_this_one = asked.name == name and (asked.arguments is given or not (asked.arguments or given))
            if is_this_one and (call := claim_by_id({"id": asked.id, "name": name, "input": asked.arguments})):
                self.open(call, step)
                return


class Code(_Work):
    def begin(self) -> None:
        if (step := AgentStep.current()) is not None and origin().step is step.step is not None:
            self.open(claim_by_id(step.ask_for_code(self.argument(0, "code_action"))), step)

    def see(self, ran: Any) -> None:
        super().see(f"{ran.logs}\n{ran.output}")


class CallInCode(_Work):
    def begin(self) -> None:
        place, name = origin(), self.instance.name
        if place.call is not None and place.call.name == _INTERPRETER and name != "final_answer":
            self.open(tools.make_up(place, tool_use(f"call_{uuid4().hex}", name, {}), is_declared=True))

    def see(self, value: Any) -> None:
        super().see(value if isinstance(value, str | dict) else "")  # code passes objects of any size
