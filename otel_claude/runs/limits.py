"""The limits of a run."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import InitVar, dataclass, fields
from functools import cached_property
from typing import Any, Literal, Self

from .. import checks
from ..ledger.units import TOKENS, USD, to_units

_COUNTS = (
    *("turns", "stalled_rounds", "failed_rounds", "forced_rounds", "depth"),
    *("context_tokens", "tool_calls", "tokens", "reply_tokens"),
)
_CHAT = {
    "turns": 15,
    "stalled_rounds": 3,
    "failed_rounds": 3,
    "forced_rounds": 3,
    "depth": 3,
    "context_tokens": 100_000,
}


@dataclass(frozen=True, kw_only=True)
class Limits:
    """When to refuse the next turn. Only `None` means no limit, and `0` allows nothing.

    Given to `run()`, it overrides only the fields that are written out; the rest are inherited.
    """

    turns: int | None = 1000
    """Turns in one loop."""
    stalled_rounds: int | None = 20
    """Rounds in a row that each repeat one of the 32 before, in calls and results. One that waits counts less."""
    failed_rounds: int | None = 20
    """Rounds in a row in which every call failed; or, if no fewer than 20, the same failures of one call."""
    forced_rounds: int | None = None
    """Rounds in a row from a forced `tool_choice`, when the next request forces it again."""
    depth: int | None = 8
    """How many tool calls a loop may be inside, as sub-agents are."""
    context_tokens: int | None = None
    """The estimated size of one prompt, cached tokens included."""
    tool_calls: int | None = None
    """Tool calls in the run."""
    seconds: float | None = None
    """Time since the run began."""
    usd: float | None = None
    """A ceiling on the run's cost."""
    tokens: int | None = None
    """A ceiling on the run's billed input and output."""
    reply_tokens: int | None = None
    """Lowers every request's `max_tokens`. A reply that reaches it ends in the usual way."""
    polling_tools: Iterable[str] = ()
    """Tools whose rounds never count as stalled, and whose calls may go on failing in the same way."""
    on_limit: Literal["raise", "warn", "wrap_up"] = "raise"
    _written: InitVar[dict[str, Any] | None] = None
    """The fields that were written out. `dataclasses.replace` passes every field, and this tells its changes apart."""

    def __new__(cls, *args: Any, **given: Any) -> Self:
        if args:
            raise TypeError("Limits takes keywords only, as in Limits(usd=2)")
        limits = super().__new__(cls)
        limits.__dict__["_written"] = given
        return limits

    def __post_init__(self, before: dict[str, Any] | None) -> None:
        for name in (*_COUNTS, "seconds", "usd"):
            if (value := getattr(self, name)) is not None:
                self.__dict__[name] = checks.amount(f"Limits.{name}", value, whole=name in _COUNTS)
        checks.choice("Limits.on_limit", self.on_limit, "raise", "warn", "wrap_up")
        names = self.polling_tools
        listed = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (None,)
        if not all(isinstance(name, str) for name in listed):
            raise TypeError(f"Limits.polling_tools must be a tuple of names, such as ('job_status',), not {names!r}")
        self.__dict__["polling_tools"] = listed
        if self.reply_tokens == 0:
            raise ValueError("Limits.reply_tokens must be 1 or more, since a reply needs a token")
        written = self.__dict__["_written"].keys() - {"_written"}
        if before is not None:
            written = before.keys() | {one.name for one in fields(self) if getattr(self, one.name) != one.default}
        self.__dict__["_written"] = {name: getattr(self, name) for name in written}

    @property
    def has_cap(self) -> bool:
        """Whether it holds a run to a number of dollars or tokens."""
        return (self.usd is not None or self.tokens is not None) and self.on_limit != "warn"

    @property
    def written(self) -> Iterable[str]:
        """The names of the fields that were written out."""
        return tuple(self.__dict__["_written"])

    @cached_property
    def _caps(self) -> list[tuple[int, int]]:
        """The unit and the amount of each."""
        amounts = {USD: self.usd, TOKENS: self.tokens}
        return [(unit, to_units(unit, amount)) for unit, amount in amounts.items() if amount is not None]

    @classmethod
    def chat(cls, **overrides: Any) -> Self:
        """For short assistants: 15 turns, 3 stalled, failed or forced rounds, a depth of 3, and 100,000 tokens."""
        return cls(**{**_CHAT, **overrides})

    def over(self, inherited: Limits) -> Limits:
        """The fields written out here, and the rest from `inherited`."""
        merged = object.__new__(Limits)
        written = self.__dict__["_written"]
        merged.__dict__.update(inherited.__dict__ | written, _written=inherited.__dict__["_written"] | written)
        merged.__dict__.pop("_caps", None)
        return merged


def checked_limits(limits: object) -> Limits | None:
    if not isinstance(limits, Limits | None):
        raise TypeError(f"limits must be a Limits(...), not a {type(limits).__name__}")
    return limits
