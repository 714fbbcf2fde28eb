"""The run record: lines of JSON with names and numbers but no content.

A run can have many lines, with the same `id` and a rising `part`. Each has only the turns, tool calls and charges that
are new, and the totals so far. Times are seconds from the run's start. Every field that was added to format 1 has a
default, so that old and new releases read each other's records.
"""

from __future__ import annotations

from msgspec import Struct

FORMAT = 1
NANO_DIGITS = 9


class ModelEntry(Struct, omit_defaults=True, gc=False):
    """What one model was paid in a turn."""

    model: str
    usd: float
    input: int
    output: int
    cache_read: int = 0
    cache_write: int = 0


class TurnEntry(Struct, omit_defaults=True, gc=False):
    """One turn. The fields from `loop` on are what the guard saw before it was sent."""

    at: float
    seconds: float
    model: str
    usd: float
    input: int
    output: int
    basis: str = "list"
    error: str | None = None
    cache_read: int = 0
    cache_write: int = 0
    served: list[ModelEntry] = []
    """Empty if the model that was asked for served it all."""
    costs: dict[str, float] = {}
    """`usd` by source."""
    output_costs: dict[str, float] = {}
    """The part of `costs` that paid for output."""
    prompt: dict[str, int] = {}
    """The prompt's tokens by source."""
    loop: int = 1
    turns: int = 0
    stalled: int = 0
    failed: int = 0
    seems_failed: int = 0
    """With inferred failures, where that is more than `failed`."""
    same_failures: int = 0
    forced: int = 0
    depth: int = 0
    forces: bool = False
    context: int = 0
    tool_calls: int = 0
    spent_usd: float = 0
    spent_tokens: int = 0
    least_usd: float = 0
    """The least that a cap must have left to admit the turn."""
    least_tokens: int = 0


class ToolEntry(Struct, omit_defaults=True, gc=False):
    name: str
    outcome: str
    at: float
    timing: str | None = None
    """`None` for a call that another process or block saw asked for."""
    seconds: float | None = None
    """For `shared` and `server` timing, the time of the round or reply."""


class ChargeEntry(Struct, gc=False):
    """A cost that `charge()` added."""

    what: str
    usd: float
    at: float


class StopEntry(Struct, omit_defaults=True, gc=False):
    """A run's first stop for one reason."""

    reason: str
    at: float
    refused: bool = False
    """The turn was never sent. Otherwise its reply ran into a cap, or it was a wrap-up."""
    limit: float | None = None
    used: float = 0
    budget: str | None = None
    text: str = ""


class FindingEntry(Struct, omit_defaults=True, gc=False):
    code: str
    tool: str | None = None
    turn: int = 0
    usd: float = 0.0
    seconds: float = 0.0
    cause: str | None = None
    place: str | None = None


class RunEntry(Struct, omit_defaults=True, kw_only=True):
    v: int
    id: str
    part: int = 1
    open: bool = False
    """The run had not ended when this line was written."""
    parent: str | None = None
    agent: str | None = None
    tenant: str | None = None
    session: str | None = None
    labels: dict[str, str] = {}
    trace_id: str | None = None
    start: float
    """Unix time."""
    seconds: float
    usd: float
    """Children included, unlike `turns`."""
    tokens: int
    stopped_by: str | None = None
    error: str | None = None
    turns: list[TurnEntry] = []
    tools: list[ToolEntry] = []
    charges: list[ChargeEntry] = []
    stops: list[StopEntry] = []
    findings: list[FindingEntry] = []
    """All so far, or none on an open line if they have not changed."""

    @property
    def last_active(self) -> float:
        return self.start + self.seconds

    @property
    def failure(self) -> str | None:
        """The error that ended it, or that its last turn met, since a program may catch that inside the block."""
        error = self.error or (self.turns[-1].error if self.turns else None)
        if self.open or (self.stopped_by and error == "LimitExceeded"):
            return None
        return error

    @property
    def ending(self) -> str | None:
        return self.failure or (self.stopped_by and f"stopped by {self.stopped_by}")

    @property
    def ended_well(self) -> bool:
        return not self.open and not self.ending
