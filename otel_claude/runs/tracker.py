"""Everything that is open in this process, in bounded tables under one lock."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from ..formats.prompt import Counted
from ..ledger.units import Amounts
from .links import Links
from .state import Round, RunState, ToolCall
from .waiting import Waiting

K = TypeVar("K")
V = TypeVar("V")

MOST_OPEN = 12_000
"""Of rounds that wait for results, and of runs outside blocks that wait for their next turn."""
MOST_FORGOTTEN = 500_000
IDLE_SECONDS = 600
OUTPUT_SECONDS = 5
"""How long a run waits for a call that looks like structured output."""
_MOST_TOOLS = 2000


class Position(NamedTuple):
    """Where a server-held thread stands after one reply."""

    counted: Counted | None
    opening: int
    round: Round | None


class Tracker:
    def __init__(self) -> None:
        self.generation = 0
        """Goes up in a forked child, which must ignore what it inherited."""
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self.blocks: dict[RunState, None] = {}
        self.turns: dict[Any, None] = {}
        self.open_rounds: OrderedDict[Round, None] = OrderedDict()
        self.idle_runs: OrderedDict[RunState, None] = OrderedDict()
        self.forced_runs: dict[RunState, bool] = {}
        """The idle runs that wait for a forced tool that has never had a result, and whether it was the only one."""
        self.streams: set[Any] = set()
        """The watches on the bodies that are still being read."""
        self.waiting = Waiting()
        self.forget_loops()

    def forget_loops(self) -> None:
        self.links = Links()
        self.answered_tools: OrderedDict[str, None] = OrderedDict()
        self.threads: OrderedDict[str, Position] = OrderedDict()
        self.counted_elsewhere: OrderedDict[tuple[str, int], None] = OrderedDict()
        """Calls that a loop met halfway must not count again, by ID and signature."""
        self.forgotten: OrderedDict[int, Amounts] = OrderedDict()
        """What each loop had spent when it was forgotten with a round unanswered, by its opening and call ID."""

    def open_round(self, round: Round, key: str | None) -> None:
        run = round.loop.run
        if key is not None:
            run.links.add(key, round)
            round.loop.linked = True
        self.open_rounds[round] = run.open_rounds[round] = None

    def close_round(self, round: Round) -> bool:
        """False if it was closed already."""
        run = round.loop.run
        if not round.is_open:
            return False
        del run.open_rounds[round]
        round.guests = {}
        self.open_rounds.pop(round, None)
        oldest = run.links.retire(round) if round.keys else None
        if oldest is not None and not oldest.answered and not oldest.loop.run.is_block:
            for key in oldest.keys:
                self.remember(self.forgotten, hash((oldest.opening, key)), oldest.loop.run.used, MOST_FORGOTTEN)
        return True

    def spent_before(self, opening: int, keys: Iterable[str]) -> Amounts | None:
        """For a request that answers a round which has been forgotten. Its loop must not get a fresh cap."""
        return next(filter(None, (self.forgotten.get(hash((opening, key))) for key in keys)), None)

    def note_answered(self, tool: str) -> None:
        if tool not in self.answered_tools:
            self.remember(self.answered_tools, tool, None, _MOST_TOOLS)

    def stop_idling(self, run: RunState) -> None:
        self.idle_runs.pop(run, None)
        self.forced_runs.pop(run, None)

    def claim_count(self, call: ToolCall) -> bool:
        """True for the one caller that gets to count this call."""
        with self.lock:
            if call.counted:
                return False
            call.counted = True
            if call.wait_key is not None:
                self.waiting.remove(call)
            return True

    def remember(self, table: OrderedDict[K, V], key: K, value: V, most: int | None = None) -> None:
        with self.lock:
            table[key] = value
            if len(table) > (most or MOST_OPEN):
                table.popitem(last=False)


tracker = Tracker()
