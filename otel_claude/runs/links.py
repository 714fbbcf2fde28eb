"""Finds the round that a request answers, by the IDs of its tool results.

The real API never repeats an ID. Relays do, some with `call_0` for every call, so each ID is filed under the
conversation's first message, and where that is not enough the call's name and input decide.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from typing import Any

from cachetools import LRUCache
from msgspec import Struct

from ..formats.history import Tail, asked_signature
from ..formats.reply import Reply
from ..stop import Stop
from .endings import Ending, Unfinished
from .state import Caller, Round, RunState, ToolCall

MOST_ANSWERED = 4000
_MOST_SUMS, _MOST_REFUSED = 100_000, 256
_UNIQUE_LENGTH = 20  # an ID this long is random
_API_PREFIX = "toolu_01"
_MOST_ALIKE = 8
_MOST_COMPARED = 32


class Asker(Struct, frozen=True):
    caller: Caller
    run: RunState | None

    def may_take(self, round: Round) -> bool:
        """Blocks inside one another share their links, but one that is open keeps its rounds from its siblings."""
        owner = round.loop.run
        return (
            owner is self.run
            or not owner.is_block
            or owner.exited
            or (self.run is not None and owner in self.run.lineage)
        )


class Links:
    """The rounds of a block and those in it, or of all loops outside blocks. Callers hold the tracker's lock."""

    def __init__(self) -> None:
        self._rounds: dict[str, dict[int, list[Round]]] = {}
        """By ID, then by opening."""
        self._answered: deque[Round] = deque()
        self.running: dict[str, ToolCall] = {}
        """By ID, the calls whose last result said that more will come."""
        self.endings: OrderedDict[Hashable, Ending] = OrderedDict()
        self.unfinished: OrderedDict[Hashable, Unfinished] = OrderedDict()
        self.spent: LRUCache[int, int] = LRUCache(_MOST_SUMS)
        """What each conversation had cost, by a final reply and the history before it."""
        self.refused: LRUCache[Hashable, tuple[Stop, Reply | None]] = LRUCache(_MOST_REFUSED)
        """The requests that ran into a cap, or began a loop that did, by their task or thread."""

    def add(self, key: str, round: Round) -> None:
        round.keys.append(key)
        alike = self._rounds.setdefault(key, {}).setdefault(round.opening, [])
        if round not in alike:
            alike.append(round)
            if len(alike) > _MOST_ALIKE and not any(other.is_open for other in alike[:2]):
                del alike[0]

    def retire(self, round: Round) -> Round | None:
        """Keep a closed round for a while, so that a history which is sent again finds its run.

        Returns the round that is forgotten to make room, if any.
        """
        self._answered.append(round)
        if len(self._answered) <= MOST_ANSWERED:
            return None
        oldest = self._answered.popleft()
        for key in oldest.keys:
            by_opening = self._rounds.get(key, {})
            if oldest in (alike := by_opening.get(oldest.opening, [])):
                alike.remove(oldest)
                if not alike:
                    del by_opening[oldest.opening]
                if not by_opening:
                    del self._rounds[key]
        return oldest

    def answered_by(self, tail: Tail, messages: Sequence[Any], asker: Asker) -> Round | None:
        # A running call's later result may come before those of the round that is open.
        for call_id in sorted(tail.result_ids, key=self.running.__contains__) if self.running else tail.result_ids:
            by_opening = self._rounds.get(call_id)
            if by_opening is None:
                continue
            alike = by_opening.get(tail.opening, [])
            is_unique = len(alike) == len(by_opening) == 1
            if is_unique and tail.is_latest and not alike[0].answered and asker.may_take(alike[0]):
                return alike[0]
            asked = asked_signature(messages, call_id, tail.result_at)
            round = _best(_candidates(by_opening, call_id, asked, tail), asker)
            if round is not None:
                return round if tail.is_latest or not round.answered else None
        return None

    def resumed_by(self, mark: str, opening: int, asker: Asker) -> Round | None:
        by_opening = self._rounds.get(mark, {})
        if opening in by_opening:
            return _best(by_opening[opening], asker)
        # A summary takes the place of the first message.
        return _best([r for r in _some(by_opening) if r.caller == asker.caller and not r.answered], asker)

    def waiting_call(self, call_id: str, asked: int, asker: Asker) -> ToolCall | None:
        """The call with this ID that nothing has begun to time."""
        calls = [
            call
            for alike in self._rounds.get(call_id, {}).values()
            for round in alike
            for call in round.calls
            if call.id == call_id and call.started_at is None and not call.counted
        ]
        return max(calls, key=lambda call: (call.signature == asked, *_closeness(call.round, asker)), default=None)

    def knows(self, call_id: str, asked: int) -> bool:
        rounds = _some(self._rounds.get(call_id, {}))
        return any(call.id == call_id and call.signature == asked for round in rounds for call in round.calls)


def is_made_up(call_id: str, real_id: str) -> bool:
    """By its form, which is all that tells a call that the user wrote from one that another process was asked for."""
    lacks_prefix = real_id.startswith(_API_PREFIX) and not call_id.startswith(_API_PREFIX)
    return len(real_id) >= _UNIQUE_LENGTH and (lacks_prefix or len(call_id) != len(real_id))


def _candidates(by_opening: dict[int, list[Round]], call_id: str, asked: int | None, tail: Tail) -> list[Round]:
    def same_call(round: Round) -> bool:
        return asked is None or any(call.id == call_id and call.signature == asked for call in round.calls)

    alike = by_opening.get(tail.opening, [])
    if matching := [round for round in alike if same_call(round)]:
        return matching
    if len(call_id) >= _UNIQUE_LENGTH:
        return alike or _some(by_opening)
    if not tail.is_latest:
        return []
    # The user has edited the call, or else the first message.
    return [r for r in alike if not r.answered] or [r for r in _some(by_opening) if not r.answered and same_call(r)]


def _some(by_opening: dict[int, list[Round]]) -> list[Round]:
    latest = zip(reversed(by_opening.values()), range(_MOST_COMPARED), strict=False)
    return [round for alike, _ in latest for round in alike]


def _best(rounds: list[Round], asker: Asker) -> Round | None:
    """The closest; among equals, the latest."""
    return max(filter(asker.may_take, reversed(rounds)), key=lambda round: _closeness(round, asker), default=None)


def _closeness(round: Round, asker: Asker) -> tuple[bool, bool, bool]:
    return not round.answered, round.loop.run is asker.run, round.caller == asker.caller
