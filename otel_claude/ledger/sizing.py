"""How much to hold for a request, and what `max_tokens` to send. Pure functions of the caps' levels.

Frameworks ask for 128,000 tokens, and most replies have a few hundred. So holds go by the expected length:

    A stream that can be closed holds that much, and its hold grows as it goes (see `engine/streams.py`).
    A plain call holds a share, which is sent as its `max_tokens`. If the reply reaches that, it is asked for again.
    Any other call holds its worst case, and so does a plain call while that is small beside what is spare.

In each case `max_tokens` is no more than what is unspent can pay for.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum

from msgspec import Struct

from ..pricing.cost import Quote
from .caps import Cap
from .stores.base import Level
from .units import Amounts

SMALL = 8
"""A worst case is small if this many would fit in what is spare."""
SHARE_ALONE, SHARE_IN_COMPANY = 3, 8


class Kind(Enum):
    WORST_CASE = "worst_case"
    SHARE = "share"
    GROWING = "growing"


class Need(Struct, frozen=True):
    quote: Quote
    most: int
    worst: Amounts
    """With `most` tokens, and the allowance."""
    fewest: int
    """How far `max_tokens` may be lowered."""
    kind: Kind
    expected: int
    """The output of a stream's first hold, or of a plain call's smallest share."""
    if_lost: int = 0
    """The output that it is charged for if its process dies before a reply has begun."""
    can_lower: bool = True
    is_repeat: bool = False


class Room(Struct, frozen=True):
    cap: Cap
    level: Level
    stuck: int = 0
    """The part of what is held that this call cannot wait for."""

    @property
    def unspent(self) -> int:
        return self.cap.limit - self.level.spent - self.stuck

    @property
    def free(self) -> int:
        return self.cap.limit - self.level.spent - self.level.held

    @property
    def spare(self) -> int:
        """What generous holds go by. None is left once half is held, so that many more calls fit in the rest."""
        return self.free - self.level.held


class Plan(Struct, frozen=True):
    kind: Kind
    max_tokens: int
    held_tokens: int
    amounts: Amounts
    ceilings: list[int]
    """For each cap, what its spending and holds may come to with this one."""
    lowered_by: Room | None = None
    """The cap that a reply will have run into, if it reaches `max_tokens`."""

    def in_the_way(self, rooms: Sequence[Room]) -> Room | None:
        for room, ceiling in zip(rooms, self.ceilings, strict=True):
            if room.level.spent + room.level.held + self.amounts[room.cap.unit] > ceiling:
                return room
        return None


def is_small(need: Need, rooms: Iterable[Room]) -> bool:
    return all(need.worst[room.cap.unit] * SMALL < room.spare for room in rooms)


def small_plan(need: Need, rooms: Sequence[Room]) -> Plan:
    """For a worst case that is small. It stands only while that is so, whatever others take before we do."""
    ceilings = []
    for room in rooms:
        worst, spent = need.worst[room.cap.unit], room.level.spent
        ceilings.append(spent + (room.cap.limit - spent - worst * SMALL) // 2 + worst)
    if need.kind is Kind.GROWING and need.expected < need.most:
        return Plan(Kind.GROWING, need.most, need.expected, need.quote.with_allowance(need.expected), ceilings)
    return Plan(Kind.WORST_CASE, need.most, need.most, need.worst, ceilings)


def plan(need: Need, rooms: Sequence[Room]) -> Plan:
    """The caller has seen to it that the fewest tokens fit in what each cap has unspent."""
    if is_small(need, rooms):
        return small_plan(need, rooms)
    most, lowered_by = _affordable(need, rooms)
    kind, held = Kind.WORST_CASE, most
    if need.kind is Kind.GROWING:
        held = min(most, need.expected)
        # Holds that it cannot wait for leave it less to begin with, but it is closed only when the money is gone.
        most, lowered_by = _affordable(need, [Room(room.cap, room.level) for room in rooms])
        if held < most:
            kind = Kind.GROWING
    elif need.kind is Kind.SHARE and (share := _share(need, rooms, most)) is not None:
        kind, held, most, lowered_by = Kind.SHARE, share, share, None
    amounts = list(need.quote.with_allowance(held))
    for room in rooms:  # an allowance makes calls wait for one another, and refuses none
        amounts[room.cap.unit] = min(amounts[room.cap.unit], room.unspent)
    is_generous = kind is Kind.SHARE and most > need.expected
    ceilings = [_ceiling(room, amounts[room.cap.unit], is_generous) for room in rooms]
    return Plan(kind, most, held, (amounts[0], amounts[1]), ceilings, lowered_by)


def _affordable(need: Need, rooms: Sequence[Room]) -> tuple[int, Room | None]:
    most, lowered_by = need.most, None
    for room in reversed(rooms):  # the outermost first: its stop sticks to more
        if (tokens := max(need.fewest, need.quote.affordable(room.cap.unit, room.unspent, most))) < most:
            most, lowered_by = tokens, room
    return most, lowered_by


def _share(need: Need, rooms: Sequence[Room], most: int) -> int | None:
    """`None` if a share saves nothing, or leaves no room to ask again for twice as much."""
    quote = need.quote
    parts = (room.spare // (SHARE_IN_COMPANY if room.level.held else SHARE_ALONE) for room in rooms)
    fair = min(quote.affordable(room.cap.unit, part, most) for room, part in zip(rooms, parts, strict=True))
    for share in (max(fair, need.expected), need.expected):
        first, second = quote.amounts(share), quote.amounts(min(2 * share, need.most))
        if share < most and all(first[room.cap.unit] + second[room.cap.unit] <= room.unspent for room in rooms):
            return share
        if share >= most:
            break
    return None


def _ceiling(room: Room, amount: int, is_generous: bool) -> int:
    """Others may take holds between our look and our own. A generous one stands until they have half of the spare."""
    if not is_generous:
        return room.cap.limit
    return min(room.cap.limit, room.level.spent + room.level.held + max(amount, room.spare // 2))
