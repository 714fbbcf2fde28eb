"""A hold is an amount that is set aside on every cap that applies to an attempt, all or none.

A run's cap and a budget differ only in where their sums are kept. In a store the hold has an ID and a lease, so it
outlives a process that dies. The lease says what the call would be charged if it ended now.

Most holds are the most that their call can cost. A growing hold is a stream's, and only keeps new calls off the money
that the stream is likely to need. What counts against other streams is its firm part, which it has used.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any, Protocol

from msgspec import Struct

from .. import forks
from ..faults import contained
from ..pricing.cost import LIST
from ..stop import Stop
from . import history
from .caps import Cap, Sum, outgrown
from .ledger import Ledger
from .line import line
from .stores.base import Claim, Controls, Entry, Lease, Level, Sums
from .units import TOKENS, USD, Amounts

_URGENT_TOKENS = 256
"""A stream that has used this many since it last did so tells other processes without waiting for a tick."""

open_holds: set[Hold] = set()
_lock = threading.RLock()
"""Guards every run's sums."""


def spend(runs: Iterable[Any], cost: Amounts, unseen: Amounts = (0, 0)) -> None:
    """Runs count what they spend whether or not they have a cap."""
    with _lock:
        for run in runs:
            usd, tokens = run.sums
            usd.spent += cost[USD]
            tokens.spent += cost[TOKENS]
            usd.unseen += unseen[USD]
            tokens.unseen += unseen[TOKENS]


def level_of(account: Sum) -> Level:
    with _lock:
        return Level(account.spent + account.unseen, account.held)


class Reader(Protocol):
    """What a hold knows of its stream."""

    @property
    def away_since(self) -> float | None: ...

    def close_at_next_event(self, stop: Stop, cap: Cap | None = None) -> None: ...


class Hold(Struct, eq=False):
    run_caps: Sequence[Any]
    budgets: Sequence[Any]
    ledger: Ledger | None
    event_loop: object
    """The one that must run for this hold to be settled, if any."""
    labels: str | None = None
    """For history, unless a gateway writes that."""
    amounts: Amounts = (0, 0)
    firm: Amounts | None = None
    """`None` unless it grows."""
    reader: Reader | None = None
    _id: str = ""
    _tokens_when_urgent: int = 0

    def take(
        self, ceilings: Sequence[int], if_lost: Callable[[], tuple[str, Sums]], strict: bool, assumed: Controls
    ) -> list[Level] | None:
        """`None` if its amounts are held. Otherwise nothing is, and the levels are of the caps that were looked at.

        May block on the store. With `strict`, an outage raises `StoreError`. A change to the controls that were
        `assumed` raises `Outdated`.
        """
        with _lock:
            for cap, ceiling in zip(self.run_caps, ceilings, strict=False):
                account = cap.account
                if account.spent + account.unseen + account.held + self.amounts[cap.unit] > ceiling:
                    return [level_of(cap.account) for cap in self.run_caps]
            self._count_on_runs(1)
            open_holds.add(self)
        if self.ledger is None:
            return None
        levels: list[Level] | None = []
        try:
            self._id = self.ledger.new_id()
            levels = self.ledger.hold(self._lease(*if_lost(), ceilings[len(self.run_caps) :]), strict, assumed)
        finally:
            if levels is not None:
                self._release_runs()
        return None if levels is None else [level_of(cap.account) for cap in self.run_caps] + levels

    def resize(self, amounts: Amounts, firm: Amounts | None) -> None:
        """Whether or not it fits: new calls then wait. `rewrite_lease` tells the budgets."""
        with _lock:
            if self not in open_holds:
                return
            has_shrunk = amounts < self.amounts
            self._count_on_runs(-1)
            self.amounts, self.firm = amounts, firm
            self._count_on_runs(1)
        if has_shrunk:
            line.wake(self.caps)

    def rewrite_lease(self, so_far: history.Paid) -> None:
        if self.ledger is not None:
            is_urgent = self.firm is not None and self.firm[TOKENS] > self._tokens_when_urgent + _URGENT_TOKENS
            if self.firm is not None and is_urgent:
                self._tokens_when_urgent = self.firm[TOKENS]
            *_, (model, sums) = so_far.by_model()
            used = sums._replace(nano=so_far.bill.nano, estimated=so_far.bill.nano)
            self.ledger.rewrite(self._lease(model, used, ()), is_urgent and self.blocks)

    def would_fit(self, amounts: Amounts) -> bool:
        """Beside the whole of every other hold."""
        for cap in self.caps:
            if isinstance(cap.account, Sum):
                level = level_of(cap.account)
            elif self.ledger is None or self.ledger.is_overbooked(cap.account):
                return False
            else:
                level = self.ledger.local_level(cap.account)
            if level.spent + level.held - self.amounts[cap.unit] + amounts[cap.unit] > cap.limit:
                return False
        return True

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
        if isinstance(cap.account, Sum):
            spent = cap.account.used
        else:
            spent = self.ledger.local_level(cap.account).spent if self.ledger else 0
        for hold in list(open_holds):
            reader = hold.reader
            if reader is not None and hold.firm is not None and hold.is_on(cap):
                reader.close_at_next_event(outgrown(cap, spent), cap)

    def settle(self, cost: Amounts, paid: history.Paid | None) -> None:
        """Swap it for the real cost, which the runs must have counted already. No I/O: `write` does that."""
        if self not in open_holds:
            return
        if self.ledger is not None:
            is_estimate = paid is not None and paid.bill.basis != LIST
            claims = [
                Claim(cap.account, cap.limit, cost[cap.unit], estimated=cost[cap.unit] if is_estimate else None)
                for cap in self.budgets
            ]
            self.ledger.charge(self._id, claims, (paid and self._entries(paid)) or ())
        self._release_runs()

    def write(self) -> None:
        if self.ledger is not None:
            self.ledger.write()
            line.wake(self.budgets)

    def is_on(self, cap: Cap) -> bool:
        return any(own.account == cap.account for own in self.caps)

    @property
    def caps(self) -> list[Cap]:
        return [*self.run_caps, *self.budgets]

    @property
    def blocks(self) -> bool:
        return self.ledger is not None and self.ledger.store.blocks

    def _committed(self, cap: Cap) -> int:
        account = cap.account
        if not isinstance(account, Sum):
            return self.ledger.committed(account) if self.ledger else 0
        with _lock:
            return account.used + account.held - account.unused

    def _lease(self, model: str, used: Sums, ceilings: Sequence[int]) -> Lease:
        tokens = used.input + used.cache_read + used.written_5m + used.written_1h + used.output
        if_lapsed, claims = (used.nano, tokens), []
        for cap, ceiling in zip_longest(self.budgets, ceilings):
            firm = None if self.firm is None else self.firm[cap.unit]
            claims.append(Claim(cap.account, cap.limit, self.amounts[cap.unit], ceiling, if_lapsed[cap.unit], firm))
        if self.labels is None:
            return Lease(self._id, claims)
        return Lease(self._id, claims, history.entry(self.labels, model, used))

    @contained
    def _entries(self, paid: history.Paid) -> list[Entry]:
        if self.labels is None:
            return []
        return [history.entry(self.labels, model, sums) for model, sums in paid.by_model()]

    def _count_on_runs(self, sign: int) -> None:
        for cap in self.run_caps:
            cap.account.held += sign * self.amounts[cap.unit]
            if self.firm is not None:
                cap.account.unused += sign * (self.amounts[cap.unit] - self.firm[cap.unit])

    def _release_runs(self) -> None:
        with _lock:
            open_holds.discard(self)
            self._count_on_runs(-1)
        if line.queues:
            line.wake(self.run_caps)


def _forked() -> None:
    global _lock
    _lock = threading.RLock()
    open_holds.clear()


forks.in_child(_forked)
