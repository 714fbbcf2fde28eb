"""Anthropic's figures, in one shape for the Admin API and the Console's file."""

from __future__ import annotations

from collections.abc import Collection
from datetime import date
from typing import NamedTuple

from msgspec import Struct

TOKEN_KINDS = ("input", "cache_read", "cache_write", "cache_write_1h", "output")
SEARCH = "web_search"
KINDS = (*TOKEN_KINDS, SEARCH)
"""What is billed by the piece, named as the fields of `Price`."""
OTHER = "other"


class BillError(Exception):
    """The figures could not be had. The text says why, and holds no key."""


class Scope(NamedTuple):
    """Which of the organization's figures are wanted."""

    keys: Collection[str]
    workspaces: Collection[str]
    discounted: bool


class Line(Struct):
    """What one key was billed for one model on one UTC day."""

    day: date
    model: str | None
    key: str | None
    is_batch: bool
    usd: dict[str, float] = {}
    """By kind."""
    counts: dict[str, int] = {}
    """The same, where the source has them."""
    requests: int | None = None


class Bill(Struct):
    lines: list[Line]
    unfinished: Collection[date]
    """The days that Anthropic had not finished counting."""
    discount: float
    """What the organization pays less than the list prices."""
    rounding: float = 0
    """By how much each amount may be off."""
