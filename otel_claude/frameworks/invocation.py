"""One invocation of an agent, graph or crew is a run."""

from __future__ import annotations

from collections.abc import Hashable

from opentelemetry.trace import Span

from ..context.block import Run
from ..context.scope import Scope, current_binding
from ..engine import pauses, runs
from ..observers import spans
from ..runs.state import RunState
from .watch import Watch


class Invocation(Watch):
    """A subclass's `begin` calls `open`."""

    conversation: Hashable = None
    """What the invocation that resumes this one will have in common with it."""
    _run: RunState | None = None
    _block: Run | None = None
    _is_adopted = False
    _is_in_tool = False

    def open(self, name: str | None, default: str, span: Span | None = None, *, resumes: bool = False) -> None:
        """`default` is what the framework calls one that has no name. `span` is the framework's own."""
        here = current_binding()
        if name == default:
            name = None
        if here is None:
            name = name or default
        else:
            scope, outer = here.scope, here.scope.run
            self._is_in_tool = scope.call is not (scope.outer.call if scope.outer else None)
            if outer.name in (None, _frameworks_name(scope)):
                name = name or outer.name or default
            elif outer.is_block and not outer.exited and not self._is_in_tool:
                self._run = outer  # a second run with the block's name would show each cost twice
                return
            else:
                name = None  # the block's name holds
        block = Run({} if name is None else {"agent": str(name)}, None)
        run = block._state
        if span is not None:
            spans.adopt(run.observed, span)
        self._block, self._run, self._is_adopted = block.__enter__(), run, span is not None
        if name is not None and block._scope is not None:
            block._scope.frameworks_name = run.name
        if resumes:
            pauses.resume_run(run, (self.integration, self.conversation))

    def end(self, error: BaseException | None) -> None:
        if (run := self._run) is None:
            return
        try:
            if self.is_paused:
                pauses.pause_unbegun(pauses.open_calls(run))
            if self.is_paused and self._block is not None and self.conversation is not None:
                pauses.pause_run(run, (self.integration, self.conversation))
            if self._is_adopted:
                spans.show_totals(run.totals())
            if self._block is not None and not self._is_in_tool:
                runs.pass_stop_out(run)
        finally:
            if self._block is not None:
                self._block.__exit__(None if error is None else type(error))


def _frameworks_name(scope: Scope | None) -> str | None:
    while scope is not None and scope.frameworks_name is None:
        scope = scope.outer
    return scope.frameworks_name if scope else None
