"""One invocation of an agent, graph or crew is a run."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from cachetools import LRUCache
from opentelemetry.trace import Span

from ..context.block import Run
from ..context.scope import current_binding
from ..engine import pauses
from ..ledger.holds import spend
from ..ledger.units import Amounts
from ..runs.state import RunState
from ..runs.tracker import tracker
from ..sinks import spans
from .watch import Watch

_FRAMEWORKS_NAME = "framework's name"
"""The note on an invocation's run: its name, unless a block gave that."""


class Paused(NamedTuple):
    used: Amounts
    tool_calls: int


_paused: LRUCache[Hashable, Paused] = LRUCache(100_000)


class Invocation(Watch):
    """A subclass's `begin` calls `open`."""

    is_paused = False
    """Set by the time that it ends, if it waits for an approval or an answer."""
    conversation: Hashable = None
    """What the invocation that resumes this one will have in common with it."""
    _run: RunState | None = None
    _block: Run | None = None
    _is_adopted = False

    def open(self, name: str | None, default: str, span: Span | None = None, *, resumes: bool = False) -> None:
        """`default` is what the framework calls one that has no name. `span` is the framework's own."""
        scope = here.scope if (here := current_binding()) else None
        outer, inherited = (scope.run, scope.run.name) if scope else (None, None)
        self._is_in_tool = scope is not None and scope.call is not (scope.outer.call if scope.outer else None)
        is_named_by_block = outer is not None and inherited not in (None, _frameworks_name(outer))
        if outer is not None and is_named_by_block and outer.is_block and not (outer.exited or self._is_in_tool):
            self._run = outer  # a second run of that name would show each cost twice
            return
        name = None if is_named_by_block else name if name and name != default else inherited or default
        block = Run({} if name is None else {"agent": str(name)}, None)
        run = block._state
        run.notes[_FRAMEWORKS_NAME] = run.name
        if span is not None:
            spans.adopt_for_run(run, span)
        self._block, self._run, self._is_adopted = block.__enter__(), run, span is not None
        with tracker.lock:
            before = _paused.pop(self._key(), None) if resumes else None
        if before is not None:
            spend([run], (0, 0), unseen=before.used)
            run.earlier_tool_calls = before.tool_calls

    def end(self, error: BaseException | None) -> None:
        if (run := self._run) is None:
            return
        try:
            if self.is_paused:
                self._pause(run)
            if self._is_adopted:
                spans.show_totals(run)
            if self._block and run.stopped_by and run.parent and not self._is_in_tool:
                run.parent.stopped_by = run.stopped_by  # a block around it is all that its user can ask
        finally:
            if self._block is not None:
                self._block.__exit__(None if error is None else type(error))

    def _pause(self, run: RunState) -> None:
        """A program that approves everything must not get a fresh cap each time."""
        pauses.pause_unbegun(pauses.open_calls(run))
        if self._block is not None and self.conversation is not None:
            with tracker.lock:
                _paused[self._key()] = Paused(run.used, run.earlier_tool_calls + run.tool_calls)

    def _key(self) -> Hashable:
        assert self._run is not None
        return self.integration, self.conversation, self._run.name, self._run.tenant


def _frameworks_name(run: RunState) -> str | None:
    return next((one.notes[_FRAMEWORKS_NAME] for one in run.lineage if _FRAMEWORKS_NAME in one.notes), None)
