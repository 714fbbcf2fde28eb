"""What is known of a run, a loop, a round and a tool call.

The engine alone writes these, under the tracker's lock. There are two exceptions: a run's `sums` belong to the
ledger, and whatever is `observed` belongs to the observer.
"""

from __future__ import annotations

import os
import time
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from ..engine.reports import Names, Observed, ObservedLoop, ObservedRun, RunReport, Tool
from ..ledger.caps import Sum
from ..ledger.labels import BUILT_IN, Keys, key_text
from ..ledger.units import TOKENS, USD, Amounts
from .rules import NO_STREAKS, STALL_WINDOW, Outcomes, Streaks

if TYPE_CHECKING:
    from ..engine.conversations import Links, Point
    from ..formats.messages import ToolUse
    from ..formats.prompt import Counted
    from ..stop import Stop
    from .limits import Limits


class Caller(NamedTuple):
    """A thread or pool job, and the task on it or 0. The numbers are never used again."""

    thread: int
    task: int


class Phase(Enum):
    OPEN = auto()
    """Its block or tool runner is under way, and will end it."""
    ON_ITS_OWN = auto()
    """It ends when its loop does, or has waited too long: it has no block, or its block has exited."""
    ENDED = auto()
    """It has been reported. A late call puts it on its own again."""


class Halt(Struct, frozen=True):
    """A stop that sticks to a run or a loop."""

    stop: Stop
    wraps_up: bool


class WrapUp(Enum):
    NOT_ASKED = auto()
    ASKED = auto()
    ANSWERED = auto()


class RunState(Struct, eq=False):
    """A `run()` block, or a loop outside any block. Totals include those of its children."""

    links: Links
    """Shared by nested blocks, and by all runs outside blocks."""
    sums: tuple[Sum, Sum]
    """By unit."""
    phase: Phase = Phase.ON_ITS_OWN
    is_block: bool = False
    overrides: Limits | None = None
    keys: Keys = {}
    """Its name and labels, as the user gave them. `add_keys` sets these three."""
    name: str | None = None
    tenant: str | None = None
    outer: tuple[RunState, ...] = ()
    """The runs around it, from the inside out."""
    started_at: int = 0
    clock_at_start: float = 0
    active_at: int = 0
    turns: int = 0
    tool_calls: int = 0
    earlier_tool_calls: int = 0
    """Those of the runs that it has followed, outside a block. Their money is in its sums, as unseen."""
    is_continued: bool = False
    """Whether it began with the dollars of its conversation."""
    goes_on_from: Point | None = None
    first_request: int = 0
    """A digest, by which a retry of the whole loop is known."""
    has_host: bool = False
    """Whether its totals have joined those of a run in whose untimed tool it ran."""
    loops: int = 0
    in_flight: int = 0
    endings: int = 0
    has_tools: bool = False
    open_rounds: dict[Round, None] = {}
    """Those that wait for their results. Nested blocks share them."""
    halt: Halt | None = None
    """Refuses every further turn of this run and its children."""
    stopped_by: str | None = None
    error: str | None = None
    paused: dict[str, ToolCall] = {}
    """For an outermost run: the calls that wait for an approval, by ID."""
    reported_stops: tuple[tuple[str, str], ...] = ()
    """By reason and action."""
    observed: ObservedRun = field(default_factory=ObservedRun)
    _id: str = ""
    _limits: tuple[Limits, Limits] | None = None

    @classmethod
    def new(cls, links: Links) -> RunState:
        return cls(links, (Sum(), Sum()))

    def start(self, parent: RunState | None, at: int) -> RunState:
        """It inherits the keys that it lacks."""
        self.started_at = self.active_at = at
        self.clock_at_start = time.monotonic()
        if parent is not None:
            self.outer = parent.lineage
            self.add_keys(parent.keys)
            self.observed.outer = (parent.observed, *parent.observed.outer)
        self.observed.started_at, self.observed.is_block = at, self.is_block
        if self.keys:
            self.observed.names = Names(self.name, self.tenant, self.session, self.labels)
        return self

    def totals(self, for_record: bool = False) -> RunReport:
        report = None
        for run in reversed(self.lineage) if for_record else [self]:
            report = RunReport(
                run=run.observed,
                turns=run.turns,
                tool_calls=run.tool_calls,
                spent=run.spent,
                stopped_by=run.stopped_by,
                error=run.error,
                active_at=run.active_at,
                endings=run.endings,
                has_tools=run.has_tools,
                id=run.id if for_record else "",
                parent=report,
            )
        assert report is not None
        return report

    def add_keys(self, keys: Keys) -> None:
        """Those that it has already stay."""
        self.keys = keys | self.keys
        self.name, self.tenant = key_text(self.keys.get("agent")), key_text(self.keys.get("tenant"))

    @property
    def id(self) -> str:
        """Made only when asked for, which for most runs is never."""
        if not self._id:
            fresh = os.urandom(8).hex()  # other threads run meanwhile, and the first to finish names the run
            self._id = self._id or fresh
        return self._id

    @property
    def session(self) -> str | None:
        return key_text(self.keys.get("session"))

    @property
    def labels(self) -> dict[str, str]:
        """The user's own."""
        return {name: key_text(key) or "" for name, key in self.keys.items() if name not in BUILT_IN}

    @property
    def parent(self) -> RunState | None:
        return self.outer[0] if self.outer else None

    @property
    def lineage(self) -> tuple[RunState, ...]:
        return self, *self.outer

    @property
    def exited(self) -> bool:
        return self.is_block and self.phase is not Phase.OPEN

    @property
    def seconds(self) -> float:
        return max(0, self.active_at - self.started_at) / 1e9

    @property
    def spent(self) -> Amounts:
        return self.sums[USD].spent, self.sums[TOKENS].spent

    @property
    def used(self) -> Amounts:
        """As its caps see it."""
        usd, tokens = self.sums
        return usd.spent + usd.unseen, tokens.spent + tokens.unseen

    def new_loop(self, opening: int, inside: ToolCall | None) -> Loop:
        self.loops += 1
        loop = Loop(self, opening, self.loops, inside)
        if inside is not None and inside.ended_at is None:  # a task may outlive the tool that started it
            loop.go_inside(inside)
        return loop

    def limits(self, base: Limits) -> Limits:
        """`base` is what `instrument()` was given, which can change while the run is open."""
        if self.overrides is None and not self.outer:
            return base
        if self._limits is None or self._limits[0] is not base:
            merged = base
            for run in reversed(self.lineage):
                merged = merged if run.overrides is None else run.overrides.over(merged)
            self._limits = base, merged
        return self._limits[1]

    def has_cap(self, base: Limits) -> bool:
        return any(run.limits(base).has_cap for run in self.lineage)


class Exchanges(Struct, frozen=True, gc=False):
    """How a loop began, and the follow-ups that led up to it, in digests."""

    asked: int = 0
    """The last block of its first request."""
    shape: tuple[int, int] | None = None
    """That request's last assistant message, and its length."""
    replies: tuple[int, ...] = ()
    words: tuple[int, ...] = ()
    sender: int = 0
    """Who sent the last follow-up, and its first words."""
    turns: int = 0
    """Those that the loop had at the last follow-up."""
    excused: float = 0
    """The part of a turn that pauses have excused, and that has yet to be taken off."""

    def after(self, before: Exchanges, reply: int, words: int, sender: int) -> Exchanges:
        kept = STALL_WINDOW - 1
        replies, all_words = (reply, *before.replies[:kept]), (words, *before.words[:kept])
        return Exchanges(self.asked, self.shape, replies, all_words, sender)


class Loop(Struct, eq=False, weakref=True):
    run: RunState
    opening: int
    number: int
    inside: ToolCall | None
    """The timed tool call that it began in."""
    turns: int = 0
    streaks: Streaks = NO_STREAKS
    calls: dict[int, Outcomes] = {}
    """By the call's signature, with the most recent last."""
    exchanges: Exchanges = Exchanges()
    depth: int = 0
    """How many tool calls it is inside. `through` is the innermost's tool, and `root` the loop around them all."""
    through: str | None = None
    root: Loop | None = None
    last_round: Round | None = None
    halt: Halt | None = None
    wrap_up: WrapUp = WrapUp.NOT_ASKED
    linked: bool = False
    """Whether a later request could continue it."""
    server_round: Round | None = None
    """Server-side calls whose results have yet to come."""
    observed: ObservedLoop = field(default_factory=ObservedLoop)

    def moved_to(self, run: RunState) -> Loop:
        """The same loop in another block, where that block's limits decide afresh."""
        new = run.new_loop(self.opening, self.inside)
        return replace(self, run=run, number=new.number, halt=None, wrap_up=WrapUp.NOT_ASKED)

    def sampled(self, turns: int, streaks: Streaks) -> Loop:
        """A copy that goes on from an earlier round, with the counts of that time."""
        return replace(
            self, turns=turns, streaks=streaks, calls={}, observed=ObservedLoop(), last_round=None, server_round=None
        )

    def go_inside(self, call: ToolCall) -> None:
        outer = call.round.loop
        if outer.depth >= self.depth:
            self.depth, self.root, self.through = outer.depth + 1, outer.root or outer, call.name

    def take_counts(self, earlier: Loop) -> None:
        """It goes on where that one left off."""
        self.turns, self.streaks, self.calls = earlier.turns, earlier.streaks, earlier.calls.copy()
        self.halt, self.wrap_up, self.observed = earlier.halt, earlier.wrap_up, earlier.observed
        if earlier.run is self.run:
            self.number = earlier.number


class Round(Struct, eq=False):
    """The tool calls of one reply. A paused reply is a round too, answered by the request that resumes it."""

    loop: Loop
    opening: int
    caller: Caller
    asked_at: int
    asked_under: Any = None
    """While it is open, the span that was around the turn that asked."""
    forced: bool = False
    forced_name: str | None = None
    had_choice: bool = False
    """Whether the request had several tools."""
    content_limit: int = 0
    """Bytes of content that a tool span may carry: none unless the SDK's content mode is on."""
    counted: Counted | None = None
    """The size of the turn that asked."""
    answered: bool = False
    turns: int = 0
    streaks: Streaks | None = None
    """Its loop's counts once it was answered. Each sample of that history starts from them."""
    words: int = 0
    """A fingerprint of the user's text that came with the answer."""
    shown: int | None = None
    """For a round that we know only from a history, that history's `whole_mark`."""
    calls: list[ToolCall] = []
    keys: list[str] = []
    guests: dict[RunState, None] = {}
    """While it is open, the runs that have begun where its tools would run."""

    @property
    def is_open(self) -> bool:
        return self in self.loop.run.open_rounds

    def drop_outline(self) -> None:
        """Once its conversation has moved on. An outline for each turn would grow as the square of the history."""
        if self.counted is not None:
            self.counted = self.counted.without_outline()


class ToolCall(Struct, eq=False):
    round: Round
    id: str
    name: str
    input: Any
    signature: int
    declared: bool
    """False for a name that the model may have made up."""
    on_server: bool = False
    counted: bool = False
    started_at: int | None = None
    """Set once something times the call exactly."""
    ended_at: int | None = None
    raised: bool = False
    wait_key: Any = None
    observed: Observed = field(default_factory=Observed)

    @classmethod
    def of(cls, use: ToolUse, round: Round, declared: bool) -> ToolCall:
        return cls(round, use.id, use.name, use.input, use.signature, declared, use.on_server)

    def as_tool(self) -> Tool:
        round, run = self.round, self.round.loop.run.observed
        return Tool(
            run, self.id, self.name, self.input, self.declared, self.on_server, round.content_limit, round.asked_under
        )
