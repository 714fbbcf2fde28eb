"""Gets one attempt its hold: plan it from the caps' levels and take it, else wait, else refuse.

`advance` never sleeps. It leaves the waiting to its caller, so that threads and tasks share this logic.

Waiting is rare. One rule keeps it from deadlock: a call does not wait for a hold that may be waiting for it, which
is that of a stream that its own context has open, of one that nobody has read for 30 s, or of any call on an event
loop that it blocks. It makes do with what those leave.
"""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from ..faults import log_once
from ..stop import Stop
from . import history, sizing
from .accounts import Accounts
from .caps import Cap, busy, no_room, paused, store_down, with_batches
from .holds import Hold, level_of, open_holds
from .labels import Keys
from .line import Waiter, line
from .sizing import Kind, Need, Plan, Room
from .stores.base import Controls, Level, Outdated, StoreError, Sums
from .units import fits

if TYPE_CHECKING:
    from ..runs.state import RunState

UNREAD_SECONDS = 30
_HURRY_SECONDS, _HURRY_SHARE = 2, 0.75
"""Other processes do not see our line, and may never all be done at once. So a waiter soon takes most for all."""
_FIRST_POLL, _LONGEST_POLL = 0.01, 0.5  # other processes' settles wake nobody here
_tickets = itertools.count()


class Refused(Exception):
    def __init__(self, stop: Stop, cap: Cap | None) -> None:
        self.stop, self.cap = stop, cap


class Applicant(Struct, frozen=True):
    """Who asks for a hold."""

    run_caps: Sequence[Cap]
    keys: Keys
    model: str
    run: RunState
    patience: float
    """The most seconds to wait."""
    open_streams: Sequence[Hold]
    """The holds of the streams that its context has open."""
    event_loop: object
    """The one that is running on its thread, if any."""
    is_async: bool


class Admission(Struct, eq=False):
    _applicant: Applicant
    need: Need
    _accounts: Accounts | None
    hold: Hold | None = None
    plan: Plan | None = None
    waiter: Waiter | None = None
    waited: float = 0
    _waiting_since: float | None = None
    _unsettled: list[Hold] = []
    _assumed: Controls = {}
    _poll: float = _FIRST_POLL

    @property
    def blocks(self) -> bool:
        return self._accounts is not None and self._accounts.ledger.store.blocks

    def advance(self) -> float | None:
        """`None` once `hold` is taken; else the seconds to pause before the next try. Raises `Refused`."""
        while True:
            caps = self._caps()
            try:
                return None if self._take_worst_case(caps) else self._advance(caps)
            except Outdated:  # a limit or a pause has changed in the store
                continue
            except StoreError:
                cap = caps[-1] if caps and caps[-1].run is None else None
                stop = store_down(cap, self._known_level(cap).spent if cap else 0)
            raise Refused(stop, None)

    def hold_nothing(self) -> None:
        """Nothing can refuse this hold, and the store hears only of its charge."""
        keys, accounts = self._applicant.keys, self._accounts
        self.hold = self._new_hold([*self._applicant.run_caps, *(accounts.terms(keys, None).caps if accounts else ())])
        open_holds.add(self.hold)
        self._unsettled.append(self.hold)
        self._leave()

    def hand_over(self) -> Hold | None:
        """Leave the line, and give the hold to the one caller that is to settle it."""
        self._leave()
        try:
            return self._unsettled.pop()
        except IndexError:
            return None

    def note_refusal(self, stop: Stop, cap: Cap | None) -> None:
        if self._accounts is not None:
            self._accounts.note_refusal(stop, cap)

    def _caps(self) -> Sequence[Cap]:
        if self._accounts is None:
            return self._applicant.run_caps
        budgets, pause, self._assumed = self._accounts.terms(self._applicant.keys, self._applicant.run)
        if pause is not None:
            raise Refused(paused(pause), None)
        return [*self._applicant.run_caps, *budgets]

    def _take_worst_case(self, caps: Sequence[Cap]) -> bool:
        """Nearly every call is far from its caps, and need not look for anything in its way."""
        if line.queues or self.waiter is not None:
            return False
        rooms = [Room(cap, self._known_level(cap)) for cap in caps]
        return sizing.is_small(self.need, rooms) and self._take(sizing.small_plan(self.need, rooms), caps) is None

    def _advance(self, caps: Sequence[Cap]) -> float | None:
        if self._waiting_since is not None:
            self.waited = time.monotonic() - self._waiting_since
        if line.queues or self.waiter is not None:
            ahead = line.ahead_of(self._waiter(), caps)
            if ahead is not None and not any(map(self._is_behind_us, list(open_holds))):
                return self._wait(ahead, self._known_level(ahead).spent, self._applicant.patience)
        try:
            return self._try(caps)
        except Refused as refused:
            if self._accounts is not None and refused.stop.reason == "budget":
                self._accounts.note_refusal(refused.stop, refused.cap)
                self._accounts.ledger.write()
            raise

    def _leave(self) -> None:
        if self.waiter is not None:
            line.leave(self.waiter)

    def _try(self, caps: Sequence[Cap]) -> float | None:
        on_runs, need = len(self._applicant.run_caps), self.need
        rooms = [Room(cap, self._known_level(cap)) for cap in caps]
        # Far from its budgets, a call goes by what this process last saw of them, and so takes one round trip.
        is_guess = len(caps) > on_runs
        must_look = is_guess and not sizing.is_small(need, rooms[on_runs:])
        while True:
            if must_look:
                rooms[on_runs:], is_guess = self._look_up(caps[on_runs:]), False
            plan = self._plan(rooms)
            if (blocked := plan.in_the_way(rooms)) is None:
                levels = self._take(plan, caps)
                if levels is None:
                    return None
                rooms[: len(levels)] = map(Room, caps, levels)
                is_guess, must_look = is_guess and len(levels) <= on_runs, False
            elif not (must_look := is_guess and blocked.cap.run is None):
                self._poll = min(_LONGEST_POLL, self._poll * 1.3)
                return self._wait(blocked.cap, blocked.level.spent, self._poll)

    def _plan(self, rooms: list[Room]) -> Plan:
        need = self.need
        least = need.quote.amounts(need.fewest)
        for room in reversed(rooms):  # the outermost first: its stop sticks to more
            if not fits(room.cap.limit, room.level.spent, least[room.cap.unit]):
                stop = no_room(room.cap, room.level.spent, least[room.cap.unit], need.can_lower)
                raise Refused(with_batches(stop, room.cap, self._batched(room.cap)), room.cap)
        plan = sizing.plan(need, rooms)
        if plan.in_the_way(rooms) is None:
            return plan
        if stuck := [hold for hold in list(open_holds) if self._is_behind_us(hold) or _is_abandoned(hold)]:
            rooms = [Room(room.cap, room.level, _held_on(room.cap, stuck)) for room in rooms]
            if (tight := _too_tight(rooms, least)) is not None:
                raise Refused(busy(tight.cap, tight.level.spent, None), tight.cap)
            plan = sizing.plan(need, rooms)
        if self._may_hurry(rooms) and plan.in_the_way(rooms) is not None:
            beside = [Room(room.cap, room.level, room.level.held) for room in rooms]
            if _too_tight(beside, least) is None:
                sooner = sizing.plan(need, beside)
                plan = sooner if sooner.max_tokens >= _HURRY_SHARE * plan.max_tokens else plan
        return plan

    def _may_hurry(self, rooms: list[Room]) -> bool:
        """It takes nothing that this process's streams may grow into.

        A repeat is known to be long, and has been paid for once, so it waits out all the calls of its own process.
        """
        if self.waited <= _HURRY_SECONDS:
            return False
        if any(hold.firm is not None and hold.is_on(room.cap) for hold in list(open_holds) for room in rooms):
            return False
        return not self.need.is_repeat or any(room.level.held > self._known_level(room.cap).held for room in rooms)

    def _batched(self, cap: Any) -> int:
        return self._accounts.ledger.own_level(cap.account).batched if self._accounts and cap.run is None else 0

    def _new_hold(self, caps: Sequence[Cap]) -> Hold:
        applicant, ledger = self._applicant, self._accounts.ledger if self._accounts else None
        event_loop = applicant.event_loop if applicant.is_async else None
        hold = Hold(applicant.run_caps, caps[len(applicant.run_caps) :], ledger, event_loop)
        if self._accounts is not None and not self._accounts.is_behind_gateway:
            hold.labels = history.members(applicant.keys)
        return hold

    def _take(self, plan: Plan, caps: Sequence[Cap]) -> list[Level] | None:
        hold, quote = self._new_hold(caps), self.need.quote
        hold.amounts = plan.amounts
        if plan.kind is Kind.GROWING:
            hold.firm = quote.amounts(0)

        def if_lost() -> tuple[str, Sums]:
            output = min(plan.max_tokens, self.need.if_lost)
            nano, tokens = quote.amounts(output)
            return self._applicant.model, Sums(nano, nano, 1, input=tokens - output, output=output)

        levels = hold.take(plan.ceilings, if_lost, bool(self._accounts and self._accounts.strict), self._assumed)
        if levels is None:
            self.hold, self.plan = hold, plan
            self._unsettled.append(hold)
            self._leave()
        return levels

    def _known_level(self, cap: Any) -> Level:
        if cap.run is not None:
            return level_of(cap.account)
        assert self._accounts is not None
        return self._accounts.ledger.local_level(cap.account)

    def _look_up(self, budgets: Sequence[Cap]) -> list[Room]:
        assert self._accounts is not None
        return list(map(Room, budgets, self._accounts.look_up(budgets, self._assumed)))

    def _is_behind_us(self, hold: Hold) -> bool:
        applicant = self._applicant
        is_blocked = not applicant.is_async and hold.event_loop is not None and hold.event_loop is applicant.event_loop
        return is_blocked or hold in applicant.open_streams

    def _waiter(self) -> Waiter:
        self.waiter = self.waiter or Waiter((self._applicant.run.started_at, next(_tickets)))
        return self.waiter

    def _wait(self, cap: Cap, spent: int, longest: float) -> float:
        self._waiting_since = self._waiting_since or time.monotonic()
        left = self._applicant.patience - self.waited
        if left <= 0:
            raise Refused(busy(cap, spent, self.waited), cap)
        log_once("waiting", logging.WARNING, "Calls are waiting for one another, since little of a cap is free.")
        is_new = line.join(self._waiter(), cap.account)
        return 0 if is_new else min(left, longest)  # a hold may have been settled before we stood in line


def _is_abandoned(hold: Hold) -> bool:
    reader = hold.reader
    since = None if reader is None else reader.away_since
    return since is not None and time.monotonic() - since > UNREAD_SECONDS


def _held_on(cap: Cap, holds: Sequence[Hold]) -> int:
    return sum(hold.amounts[cap.unit] for hold in holds if hold.is_on(cap))


def _too_tight(rooms: Sequence[Room], least: tuple[int, int]) -> Room | None:
    return next((room for room in reversed(rooms) if room.unspent < least[room.cap.unit]), None)
