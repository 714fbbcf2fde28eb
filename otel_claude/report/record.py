"""The run record: lines of JSON with names and numbers but no content.

A run can have many lines, with the same `id` and a rising `part`. Each has only the turns, tool calls and charges that
are new, and the totals so far. Times are seconds from the run's start. Every field that was added to format 1 has a
default, so that old and new releases read each other's records.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

FORMAT = 1
NANO_DIGITS = 9

# Reading refuses the values that no run has, and that would spoil a sum.
Amount = Annotated[float, Meta(ge=0, le=1e15)]
Count = Annotated[int, Meta(ge=0, le=10**15)]
Time = Annotated[float, Meta(ge=0, le=1e11)]  # twice this is within the years that a date can hold
Offset = Annotated[float, Meta(ge=-1e11, le=1e11)]  # a clock can be set back
Outcome: Any = Literal["ok", "error", "unanswered"]  # any other would pass for a success


class ModelEntry(Struct, omit_defaults=True, gc=False):
    """What one model was paid in a turn."""

    model: str
    usd: Amount
    input: Count
    output: Count
    cache_read: Count = 0
    cache_write: Count = 0


class TurnEntry(Struct, omit_defaults=True, gc=False):
    """One turn. The fields from `loop` on are what the guard saw before it was sent."""

    at: Offset
    seconds: Amount
    model: str
    usd: Amount
    input: Count
    output: Count
    basis: str = "list"
    error: str | None = None
    cache_read: Count = 0
    cache_write: Count = 0
    served: list[ModelEntry] = []
    """Empty if the model that was asked for served it all."""
    costs: dict[str, Amount] = {}
    """`usd` by source."""
    output_costs: dict[str, Amount] = {}
    """The part of `costs` that paid for output."""
    prompt: dict[str, Count] = {}
    """The prompt's tokens by source."""
    loop: Count = 1
    turns: Count = 0
    stalled: Count = 0
    failed: Count = 0
    seems_failed: Count = 0
    """With inferred failures, where that is more than `failed`."""
    same_failures: Count = 0
    forced: Count = 0
    depth: Count = 0
    forces: bool = False
    context: Count = 0
    tool_calls: Count = 0
    spent_usd: Amount = 0
    spent_tokens: Count = 0
    least_usd: Amount = 0
    """The least that a cap must have left to admit the turn."""
    least_tokens: Count = 0


class ToolEntry(Struct, omit_defaults=True, gc=False):
    name: str
    outcome: Outcome
    at: Offset
    timing: str | None = None
    """`None` for a call that another process or block saw asked for."""
    seconds: Amount | None = None
    """For `shared` and `server` timing, the time of the round or reply."""


class ChargeEntry(Struct, gc=False):
    """A cost that `charge()` added."""

    what: str
    usd: Amount
    at: Offset


class StopEntry(Struct, omit_defaults=True, gc=False):
    """A run's first stop for one reason."""

    reason: str
    at: Offset
    refused: bool = False
    """The turn was never sent. Otherwise its reply ran into a cap, or it was a wrap-up."""
    limit: float | None = None
    used: Amount = 0
    budget: str | None = None
    text: str = ""


class FindingEntry(Struct, omit_defaults=True, gc=False):
    code: str
    tool: str | None = None
    turn: Count = 0
    usd: Amount = 0.0
    seconds: Amount = 0.0
    cause: str | None = None
    place: str | None = None


class RunEntry(Struct, omit_defaults=True, kw_only=True):
    v: Annotated[int, Meta(ge=1, le=FORMAT)]
    id: str
    part: Count = 1
    open: bool = False
    """The run had not ended when this line was written."""
    parent: str | None = None
    agent: str | None = None
    tenant: str | None = None
    session: str | None = None
    labels: dict[str, str] = {}
    trace_id: str | None = None
    start: Time
    """Unix time."""
    seconds: Time
    usd: Amount
    """Children included, unlike `turns`."""
    tokens: Count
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
