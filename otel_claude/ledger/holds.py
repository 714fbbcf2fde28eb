"""A hold is an amount that is set aside on every cap that applies to an attempt, all or none.

A run's cap and a budget differ only in where their sums are kept. In a store the hold has an ID and a lease, so it
outlives a process that dies. The lease says what the call would be charged if it ended now.

Frameworks ask for 128,000 tokens, and most replies have a few hundred. So holds go by the expected length:

    A stream that can be closed holds that much, and its hold grows as it goes (see `engine/streams.py`). It only keeps
    new calls off that money. What counts against other streams is its firm part, which it has used.
    A plain call holds a share, which is sent as its `max_tokens`. If the reply reaches that, it is asked for again.
    Any other call holds its worst case, and so does a plain call while that is small beside what is spare.

In each case `max_tokens` is no more than what is unspent can pay for.

A call that does not fit waits, which is rare. One rule keeps that from deadlock: it does not wait for a hold that may
be waiting for it, which is that of a stream that its own context has open, of one that nobody has read for 30 s, or
of any call on an event loop that it blocks. It makes do with what those leave.
"""

from __future__ import annotations

import gc
import itertools
import logging
import math
import time
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from .. import forks
from ..faults import log_once
from ..stop import Stop
from .caps import Cap, Sum, busy, no_room, outgrown, paused, store_down, with_batches
from .line import Waiter, line
from .stores.base import Level, Outdated, StoreError
from .units import TOKENS, USD, Amounts, fits

if TYPE_CHECKING:
    from ..call import Sender, Turn
    from ..pricing.cost import Quote
    from ..runs.state import RunState
    from .accounts import Tab

SMALL = 8
"""A worst case is small if this many would fit in what is spare."""
SHARE_ALONE, SHARE_IN_COMPANY = 3, 8
UNREAD_SECONDS = 30
_COLLECT_SECONDS = 10
_HURRY_SECONDS, _HURRY_SHARE = 2, 0.75
"""Other processes do not see our line, and may never all be done at once. So a waiter soon takes most for all."""
_FIRST_POLL, _LONGEST_POLL = 0.01, 0.5  # other processes' settles wake nobody here

open_holds: set[Hold] = set()
forks.in_child(open_holds.clear)
_lock = forks.leaf_lock()
"""Guards every run's sums."""
_tickets = itertools.count()
_collected_at = -math.inf


def spend(runs: Iterable[RunState], cost: Amounts) -> None:
    """Runs count what they spend whether or not they have a cap."""
    nano, tokens = cost
    with _lock:
        for run in runs:
            run.sums[USD].spent += nano
            run.sums[TOKENS].spent += tokens


def assume_spent(runs: Iterable[RunState], amounts: Amounts) -> None:
    """It counts against their caps, and is no part of their cost."""
    with _lock:
        for run in runs:
            run.sums[USD].unseen += amounts[USD]
            run.sums[TOKENS].unseen += amounts[TOKENS]


# How much to hold: pure functions of the caps' levels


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
    """The least output that is worth sending it for."""
    lowest: int
    """The lowest `max_tokens` that the API takes. It is higher only for a stream that thinks, and can be closed."""
    kind: Kind
    expected: int
    """The output of a stream's first hold, or of a plain call's smallest share."""
    is_repeat: bool


class Room(Struct, frozen=True):
    """Where a cap stands."""

    cap: Cap
    spent: int
    held: int
    stuck: int = 0
    """The part of what is held that this call cannot wait for."""

    @classmethod
    def at(cls, cap: Cap, level: Level) -> Room:
        return cls(cap, level.spent, level.held)

    @property
    def unspent(self) -> int:
        return self.cap.limit - self.spent - self.stuck

    @property
    def free(self) -> int:
        return self.cap.limit - self.spent - self.held

    @property
    def spare(self) -> int:
        """What generous holds go by. None is left once half is held, so that many more calls fit in the rest."""
        return self.free - self.held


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
            if room.spent + room.held + self.amounts[room.cap.unit] > ceiling:
                return room
        return None


def _most_held(unspent: int, worst: int) -> int:
    """A worst case is small while other calls hold less than this."""
    return (unspent - worst * SMALL) // 2


def _plan_if_small(need: Need, rooms: Sequence[Room]) -> Plan | None:
    """It stands only while the worst case is small, whatever others take before we do."""
    ceilings = []
    for room in rooms:
        worst = need.worst[room.cap.unit]
        most_held = _most_held(room.cap.limit - room.spent, worst)
        if room.held >= most_held:
            return None
        ceilings.append(room.spent + most_held + worst)
    if need.kind is Kind.GROWING and need.expected < need.most:
        return Plan(Kind.GROWING, need.most, need.expected, need.quote.with_allowance(need.expected), ceilings)
    return Plan(Kind.WORST_CASE, need.most, need.most, need.worst, ceilings)


def _plan(need: Need, rooms: Sequence[Room]) -> Plan:
    """The caller has seen to it that the fewest tokens fit in what each cap has unspent."""
    if (small := _plan_if_small(need, rooms)) is not None:
        return small
    most, lowered_by = _affordable(need, rooms)
    kind, held = Kind.WORST_CASE, most
    if need.kind is Kind.GROWING:
        held = min(most, need.expected)
        # Holds that it cannot wait for leave it less to begin with, but it is closed only when the money is gone.
        most, lowered_by = _affordable(need, [Room(room.cap, room.spent, room.held) for room in rooms])
        most = max(most, need.lowest)
        if held < most:
            kind = Kind.GROWING
    elif need.kind is Kind.SHARE and (share := _share(need, rooms, most)) is not None:
        kind, held, most, lowered_by = Kind.SHARE, share, share, None
    amounts, ceilings = list(need.quote.with_allowance(held)), []
    for room in rooms:  # an allowance makes calls wait for one another, and refuses none
        amounts[room.cap.unit] = min(amounts[room.cap.unit], room.unspent)
    for room in rooms:
        ceiling = room.cap.limit
        if need.kind is Kind.SHARE and most > need.expected:  # generous, so it stands until others have half the spare
            ceiling = min(ceiling, room.spent + room.held + max(amounts[room.cap.unit], room.spare // 2))
        ceilings.append(ceiling)
    return Plan(kind, most, held, (amounts[USD], amounts[TOKENS]), ceilings, lowered_by)


def _affordable(need: Need, rooms: Sequence[Room]) -> tuple[int, Room | None]:
    most, lowered_by = need.most, None
    for room in reversed(rooms):  # the outermost first: its stop sticks to more
        if (tokens := max(need.fewest, need.quote.affordable(room.cap.unit, room.unspent, most))) < most:
            most, lowered_by = tokens, room
    return most, lowered_by


def _share(need: Need, rooms: Sequence[Room], most: int) -> int | None:
    """`None` if a share saves nothing, or leaves no room to ask again for twice as much."""
    quote, fair = need.quote, most
    for room in rooms:
        part = room.spare // (SHARE_IN_COMPANY if room.held else SHARE_ALONE)
        fair = min(fair, quote.affordable(room.cap.unit, part, most))
    for share in (max(fair, need.expected), need.expected):
        if share >= most:
            break
        first, second = quote.amounts(share), quote.amounts(min(2 * share, need.most))
        if all(first[room.cap.unit] + second[room.cap.unit] <= room.unspent for room in rooms):
            return share
    return None


# Keeping it


class Reader(Protocol):
    """What a hold knows of its stream."""

    @property
    def away_since(self) -> float | None: ...

    def close_at_next_event(self, stop: Stop, cap: Cap | None = None) -> None: ...


class Hold(Struct, eq=False):
    run_caps: Sequence[Any]
    tab: Tab | None
    """Its side in the ledger, if that is on."""
    event_loop: object
    """The one that must run for this hold to be settled, if any."""
    amounts: Amounts = (0, 0)
    firm: Amounts | None = None
    """`None` unless it grows."""
    reader: Reader | None = None

    @property
    def caps(self) -> Sequence[Cap]:
        return self.run_caps if self.tab is None else [*self.run_caps, *self.tab.caps]

    def is_on(self, cap: Cap) -> bool:
        return any(own.account == cap.account for own in self.caps)

    def open(self, ceilings: Sequence[int]) -> bool:
        """On the runs' caps, if it fits."""
        with _lock:
            for cap, ceiling in zip(self.run_caps, ceilings, strict=False):
                account = cap.account
                if account.spent + account.unseen + account.held + self.amounts[cap.unit] > ceiling:
                    return False
            self._count_on_runs(1)
            open_holds.add(self)
        return True

    def open_if_small(self) -> bool:
        """The same for a worst case, without a plan. Nearly every call is far from its caps, and holds that."""
        with _lock:
            for cap in self.run_caps:
                account = cap.account
                if account.held >= _most_held(cap.limit - account.spent - account.unseen, self.amounts[cap.unit]):
                    return False
            self._count_on_runs(1)
            open_holds.add(self)
        return True

    def close(self) -> bool:
        """False if it was not open."""
        with _lock:
            if self not in open_holds:
                return False
            open_holds.remove(self)
            self._count_on_runs(-1)
        if line.queues:
            line.wake(self.run_caps)
        return True

    def resize(self, amounts: Amounts, firm: Amounts | None) -> None:
        """Whether or not it fits: new calls then wait. The tab tells the budgets."""
        with _lock:
            if self not in open_holds:
                return
            has_shrunk = amounts < self.amounts
            self._count_on_runs(-1)
            self.amounts, self.firm = amounts, firm
            self._count_on_runs(1)
        if has_shrunk:
            line.wake(self.caps)

    def would_fit(self, amounts: Amounts) -> bool:
        """Beside the whole of every other hold."""
        if self.tab is not None and self.tab.is_overbooked():
            return False
        rooms = _known_rooms(self.run_caps, self.tab)
        return all(amounts[room.cap.unit] - self.amounts[room.cap.unit] <= room.free for room in rooms)

    def tokens_left(self, firm: Amounts, each: tuple[float, int]) -> tuple[float, Cap | None]:
        """How much more output the tightest cap pays for, once this stream has used `firm`; and which cap that is."""
        least, tightest, before = math.inf, None, self.firm or self.amounts
        for cap in reversed(self.caps):  # the outermost first: its stop sticks to more
            left = cap.limit - self._committed(cap) + before[cap.unit] - firm[cap.unit]
            if each[cap.unit] and left / each[cap.unit] < least:
                least, tightest = left / each[cap.unit], cap
        return least, tightest

    def close_streams(self, cap: Cap) -> None:
        """The money is gone. All close, since one that went on would spend what the others' estimates leave."""
        spent = next(room.spent for room in _known_rooms(self.run_caps, self.tab) if room.cap is cap)
        for hold in list(open_holds):
            reader = hold.reader
            if reader is not None and hold.firm is not None and hold.is_on(cap):
                reader.close_at_next_event(outgrown(cap, spent), cap)

    def _committed(self, cap: Cap) -> int:
        account = cap.account
        if isinstance(account, Sum):
            with _lock:
                return account.spent + account.unseen + account.held - account.unused
        assert self.tab is not None
        return self.tab.ledger.committed(account)

    def _count_on_runs(self, sign: int) -> None:
        for cap in self.run_caps:
            cap.account.held += sign * self.amounts[cap.unit]
            if self.firm is not None:
                cap.account.unused += sign * (self.amounts[cap.unit] - self.firm[cap.unit])


def _known_rooms(run_caps: Sequence[Any], tab: Tab | None) -> list[Room]:
    """By what this process knows, which of a budget is what it last saw."""
    rooms = []
    with _lock:
        for cap in run_caps:
            rooms.append(Room(cap, cap.account.spent + cap.account.unseen, cap.account.held))
    if tab is not None:
        rooms += map(Room.at, tab.caps, tab.known_levels())
    return rooms


# Getting it


class Refused(Exception):
    def __init__(self, stop: Stop, cap: Cap | None) -> None:
        self.stop, self.cap = stop, cap


class Admission(Struct, eq=False):
    """Plans a hold and takes it, else waits, else refuses. It leaves the sleeping to its caller."""

    turn: Turn
    sender: Sender
    model: str
    run_caps: Sequence[Cap]
    need: Need
    hold: Hold | None = None
    plan: Plan | None = None
    waiter: Waiter | None = None
    waited: float = 0
    _waiting_since: float | None = None
    _patience: float = 0
    _poll: float = _FIRST_POLL

    def advance(self) -> float | None:
        """`None` once `hold` is taken; else the seconds to pause before the next try. Raises `Refused`."""
        accounts = self.turn.setup.accounts
        while True:
            tab = None if accounts is None else accounts.open_tab(self.turn.run, self.turn.endpoint)
            if tab is not None and tab.pause is not None:
                raise Refused(paused(tab.pause), None)
            rooms = _known_rooms(self.run_caps, tab)
            try:
                # A call that is far from its caps need not look for anything in its way.
                if self.waiter is None and not line.queues:
                    plan = _plan_if_small(self.need, rooms)
                    if plan is not None and self._take(plan, tab) is None:
                        return None
                return self._take_in_turn(rooms, tab)
            except Outdated:  # a limit or a pause has changed in the store
                continue
            except StoreError:
                budget = rooms[-1] if len(rooms) > len(self.run_caps) else None
                stop = store_down(None, 0) if budget is None else store_down(budget.cap, budget.spent)
            raise Refused(stop, None)

    def leave_line(self) -> None:
        if self.waiter is not None:
            line.leave(self.waiter)

    def _take(self, plan: Plan, tab: Tab | None) -> list[Room] | None:
        """`None` if it is held. Otherwise nothing is, and the rooms are of the caps that were looked at."""
        firm = self.need.quote.amounts(0) if plan.kind is Kind.GROWING else None
        hold = Hold(self.run_caps, tab, self.sender.event_loop(), plan.amounts, firm)
        if not hold.open(plan.ceilings):
            return _known_rooms(self.run_caps, None)
        if tab is not None:
            levels: list[Level] | None = []
            try:
                levels = tab.hold(hold.amounts, firm, plan.ceilings[len(self.run_caps) :], self._if_lost(plan))
            finally:
                if levels is not None:
                    hold.close()
            if levels is not None:
                return [*_known_rooms(self.run_caps, None), *map(Room.at, tab.caps, levels)]
        self.hold, self.plan = hold, plan
        self.leave_line()
        return None

    def _if_lost(self, plan: Plan) -> tuple[str, int, int, int]:
        """The model, nano-dollars, input and output that it is charged if its process dies before a reply begins."""
        output = 0
        if not self.sender.can_close:
            output = min(plan.max_tokens, self.turn.setup.estimator.unseen_rest(self.turn.run.name))
        nano, tokens = self.need.quote.amounts(output)
        return self.model, nano, tokens - output, output

    def _take_in_turn(self, rooms: list[Room], tab: Tab | None) -> float | None:
        if self._waiting_since is not None:
            self.waited = time.monotonic() - self._waiting_since
        if line.queues or self.waiter is not None:
            ahead = line.ahead_of(self._as_waiter(), [room.cap for room in rooms])
            if ahead is not None and not any(map(self._is_behind_us, list(open_holds))):
                return self._wait(next(room for room in rooms if room.cap is ahead), math.inf)
        on_runs = len(self.run_caps)
        # Far from its budgets, a call goes by what this process last saw of them, and so takes one round trip.
        is_guess = len(rooms) > on_runs
        must_look = is_guess and _plan_if_small(self.need, rooms[on_runs:]) is None
        while True:
            if must_look and tab is not None:
                rooms[on_runs:], is_guess = map(Room.at, tab.caps, tab.look_up()), False
            plan = self._plan(rooms, tab)
            if (blocked := plan.in_the_way(rooms)) is None:
                seen = self._take(plan, tab)
                if seen is None:
                    return None
                rooms[: len(seen)] = seen
                is_guess, must_look = is_guess and len(seen) <= on_runs, False
            elif not (must_look := is_guess and blocked.cap.run is None):
                self._poll = min(_LONGEST_POLL, self._poll * 1.3)
                return self._wait(blocked, self._poll)

    def _plan(self, rooms: list[Room], tab: Tab | None) -> Plan:
        need = self.need
        least = need.quote.amounts(need.fewest)
        for room in reversed(rooms):  # the outermost first: its stop sticks to more
            if not fits(room.cap.limit, room.spent, least[room.cap.unit]):
                stop = no_room(room.cap, room.spent, least[room.cap.unit], self.sender.can_change)
                if tab is not None and room.cap.run is None:
                    stop = with_batches(stop, room.cap, tab.refuse(room.cap))
                raise Refused(stop, room.cap)
        plan = _plan(need, rooms)
        if plan.in_the_way(rooms) is None:
            return plan
        if stuck := [hold for hold in list(open_holds) if self._is_behind_us(hold) or _away(hold) > UNREAD_SECONDS]:
            rooms = [Room(room.cap, room.spent, room.held, _held_on(room.cap, stuck)) for room in rooms]
            if (tight := _too_tight(rooms, least)) is not None:
                raise Refused(busy(tight.cap, tight.spent, None), tight.cap)
            plan = _plan(need, rooms)
        if self._may_hurry(rooms, tab) and plan.in_the_way(rooms) is not None:
            beside = [Room(room.cap, room.spent, room.held, room.held) for room in rooms]
            if _too_tight(beside, least) is None:
                sooner = _plan(need, beside)
                if sooner.max_tokens >= _HURRY_SHARE * plan.max_tokens:
                    return sooner
        return plan

    def _may_hurry(self, rooms: list[Room], tab: Tab | None) -> bool:
        """It takes nothing that this process's streams may grow into.

        A repeat is known to be long, and has been paid for once, so it waits out all the calls of its own process.
        """
        if self.waited <= _HURRY_SECONDS:
            return False
        if any(hold.firm is not None and hold.is_on(room.cap) for hold in list(open_holds) for room in rooms):
            return False
        own = _known_rooms(self.run_caps, tab)
        return not self.need.is_repeat or any(room.held > ours.held for room, ours in zip(rooms, own, strict=True))

    def _is_behind_us(self, hold: Hold) -> bool:
        origin = self.turn.origin
        is_blocked = not self.sender.is_async and hold.event_loop is not None and hold.event_loop is origin.event_loop
        return is_blocked or hold in origin.open_streams

    def _as_waiter(self) -> Waiter:
        if self.waiter is None:
            self.waiter = Waiter((self.turn.run.started_at, next(_tickets)))
        return self.waiter

    def _wait(self, room: Room, longest: float) -> float:
        if self._waiting_since is None:
            self._waiting_since, self._patience = time.monotonic(), self._most_seconds_to_wait()
        left = self._patience - self.waited
        if left <= 0:
            raise Refused(busy(room.cap, room.spent, self.waited), room.cap)
        log_once("waiting", logging.WARNING, "Calls are waiting for one another, since little of a cap is free.")
        _collect_dropped_streams()
        is_new = line.join(self._as_waiter(), room.cap.account)
        return 0 if is_new else min(left, longest)  # a hold may have been settled before we stood in line

    def _most_seconds_to_wait(self) -> float:
        setup = self.turn.setup
        most = min(setup.max_wait, self.sender.timeout or setup.max_wait)
        for run in self.turn.lineage:
            limits = run.limits(setup.limits)
            if limits.seconds is not None and limits.on_limit == "raise":
                most = min(most, limits.seconds - (time.monotonic() - run.clock_at_start))
        return most


def _away(hold: Hold) -> float:
    """For how many seconds its stream has not been read."""
    reader = hold.reader
    since = None if reader is None else reader.away_since
    return 0 if since is None else time.monotonic() - since


def _collect_dropped_streams() -> None:
    """A web server drops the response of a user who has left, and only the garbage collector closes its stream."""
    global _collected_at
    if time.monotonic() - _collected_at > _COLLECT_SECONDS and any(_away(hold) > 1 for hold in list(open_holds)):
        _collected_at = time.monotonic()
        gc.collect()


def _held_on(cap: Cap, holds: Sequence[Hold]) -> int:
    return sum(hold.amounts[cap.unit] for hold in holds if hold.is_on(cap))


def _too_tight(rooms: Sequence[Room], least: Amounts) -> Room | None:
    return next((room for room in reversed(rooms) if room.unspent < least[room.cap.unit]), None)
