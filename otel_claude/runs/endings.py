"""What is remembered of a loop that has ended or been left, in case the program goes on from it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from .rules import STALL_WINDOW

if TYPE_CHECKING:
    from .state import Loop, Round, RunState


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


class Ending(Struct, eq=False):
    """A final reply, or one whose calls may never get a `tool_result`."""

    keys: Sequence[Hashable]
    loop: Loop
    at: int
    reply: int
    """A digest of its text, or of its calls."""
    asked: tuple[int, ...]
    """The blocks that it may follow in a history: its request's last, or where rounds are left out, its loop's."""
    opening: int
    history: int = 0
    """A digest of its request's messages."""
    cut_tool: str | None = None
    """The tool whose call `max_tokens` cut."""
    round: Round | None = None
    """Its calls, unless it is final."""
    tried: Loop | None = None
    """That of the latest follow-up that got no whole reply."""


class Unfinished(Struct, eq=False):
    """A caller's latest loop that has had a round answered, and no final reply."""

    loop: Loop
    tools: frozenset[str]
    length: int
    """How many messages its last request had."""
    had_words: bool
    """Whether that came with words of the program's, as where it adds a reminder to every result."""
    summaries: tuple[tuple[bytes, ...], ...] = ()
    """Samples of the latest replies in plain text since."""
    summarised_by: RunState | None = None
