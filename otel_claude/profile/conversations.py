"""Finds the turn that a request continues, in a tool loop, a chat or a thread, even if its history was edited.

A turn is kept under several marks, each a digest of something that its successor is likely to show again.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from weakref import WeakSet

from .. import forks
from ..formats.encoding import as_dict, as_list, as_text
from ..formats.prompt import Prompt
from ..formats.reply import Reply
from ..formats.request import Request
from .tokens import Before

_DISTINCT_BYTES = 100  # a shorter reply, such as "Yes.", may be in many conversations
_MOST_BLOCKS = 200_000
_BLOCKS_A_TURN = 40  # what a turn is counted as beside its blocks, which bounds the turns too


class PastTurn(Before, frozen=True, eq=False):
    model: str
    fast: bool
    account: Hashable
    sent_at: float
    cached: int
    """The tokens that it left in the cache."""
    marks: tuple[int, ...]


class Conversations:
    """Keeps the last two turns of each, since a turn can be answered twice."""

    def __init__(self) -> None:
        self._by_mark: dict[int, PastTurn] = {}
        self._turns: OrderedDict[PastTurn, PastTurn | None] = OrderedDict()
        """Each with the one before it."""
        self._blocks = 0
        self._lock = threading.Lock()
        _instances.add(self)

    def before(self, request: Request, prompt: Prompt) -> PastTurn | None:
        if not (prompt.transcript.replies or prompt.is_partial):
            return None
        return next(filter(None, map(self._by_mark.get, _marks_shown(request, prompt))), None)

    def add(self, turn: PastTurn, before: PastTurn | None) -> None:
        with self._lock:
            if before is not None and (outdated := self._turns.get(before)) is not None:
                self._turns[before] = None
                self._drop(outdated)
            self._turns[turn] = before
            self._blocks += len(turn.makeup.messages) + _BLOCKS_A_TURN
            for mark in turn.marks:
                self._by_mark[mark] = turn
            while self._blocks > _MOST_BLOCKS and len(self._turns) > 1:
                self._drop(next(iter(self._turns)))

    def _drop(self, turn: PastTurn) -> None:
        if self._turns.pop(turn, turn) is not turn:
            self._blocks -= len(turn.makeup.messages) + _BLOCKS_A_TURN
            for mark in turn.marks:
                if self._by_mark.get(mark) is turn:
                    del self._by_mark[mark]


def marks_of(request: Request, prompt: Prompt, reply: Reply) -> tuple[int, ...]:
    if request.thread is not None:
        return (hash(reply.id),)
    digest = prompt.transcript.digest
    marks = [hash((prompt.head.outline.digest, digest)), digest]
    if reply.uses:
        marks += [hash((prompt.head.outline.digest, digest, reply.uses[-1].id)), hash(reply.uses[-1].id)]
    if prompt.transcript.replies:
        marks += _last_words(prompt, prompt.transcript.replies[-1])
    return tuple(marks)


def _marks_shown(request: Request, prompt: Prompt) -> Iterator[int]:
    """The surest first."""
    if prompt.is_partial:
        yield hash(as_text(as_dict(request.thread).get("previous_message_id")))
        return
    *earlier, reply = prompt.transcript.replies[-2:]
    digest = prompt.transcript.blocks[prompt.reply_at - 1].prefix if prompt.reply_at else 0
    contents = (as_list(as_dict(message).get("content")) for message in request.messages[reply : reply + 1])
    calls = [call_id for content in contents for block in content if (call_id := as_text(as_dict(block).get("id")))]
    yield from (hash((prompt.head.outline.digest, digest, call_id)) for call_id in calls[-1:])  # tells twins apart
    yield from map(hash, calls[-1:])  # the opening and the last round alone would pass for a second turn
    yield hash((prompt.head.outline.digest, digest))
    yield digest
    for position in earlier:
        yield from _last_words(prompt, position)


def _last_words(prompt: Prompt, position: int) -> list[int]:
    """The end of one of the assistant's messages, which outlasts a trimming before it, and an edit after it."""
    end = prompt.transcript.start_of(position + 1)
    block = prompt.transcript.blocks[end - 1] if end else None
    return [block.digest] if block is not None and block.size >= _DISTINCT_BYTES else []


_instances: WeakSet[Conversations] = WeakSet()
forks.in_child(lambda: forks.renew_locks(*_instances))
