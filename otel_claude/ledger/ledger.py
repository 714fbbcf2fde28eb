"""This process's dealings with a store: what it holds there, what it owes, and how it gets through an outage.

A charge is first put in the outbox and then written. One thread writes at a time, and takes along whatever others
have added, so a call waits for at most the write in progress and its own. If that one fails, nobody tries again.

While the store is down, holds are judged against the last level seen plus this process's own holds and debts. When
it is back, the debts are written and the open holds put there, before any new hold is asked for.

A stream rewrites its lease in memory as it goes, and those leases are sent together, off the readers' way.

`_lock` is the only lock. It is never held during I/O or a callback.
"""

from __future__ import annotations

import heapq
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from ..faults import contained, log
from ..offload import in_background
from . import unsettled
from .controls import KnownControls, Pauses
from .local import LocalAccounts
from .outbox import MOST_AT_ONCE, Outbox, hand_over, replay, settle_batch
from .stores import open_store
from .stores.base import (
    BATCH,
    Account,
    Batch,
    BatchResults,
    Claim,
    Controls,
    Entry,
    Lease,
    Level,
    Mark,
    Outdated,
    StoreError,
    StoreUnfit,
)
from .zones import Zones

LEASE_SECONDS = 60.0
_RENEWALS_A_LEASE = 4
_CHECK_SECONDS = 600
_BETWEEN_SENDINGS = 0.02
_LONGEST_TURN_SECONDS = 6  # a signal handler may have interrupted the writer on its own thread

T = TypeVar("T")


class Ledger:
    def __init__(self, url: str) -> None:
        self.url = url
        self.store = open_store(url)
        self.controls = KnownControls()
        self.zones = Zones()
        self.on_charged: Callable[[Claim, Level], object] = lambda claim, level: None
        self.on_first_mark: Callable[[Mark], object] = lambda mark: None
        """Called, in one process only, for a mark that is the first of its kind."""
        self._local = LocalAccounts()
        self._start_afresh()

    def forked(self) -> None:
        """The parent settles its own holds and debts."""
        if not self.store.blocks:
            self.store = open_store(self.url)
        self._local.forget_holds()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.down = False
        self.changes = 0
        """Goes up with every hold and charge of this process."""
        self._failures = 0
        self._lock = threading.RLock()
        self._turn_ended = threading.Condition(self._lock)
        self._is_writing = False
        self._writer = os.urandom(8).hex()
        self._ids = itertools.count(1)
        self._outbox = Outbox()
        self._unsent: set[str] = set()
        """The open holds that the store has never been told of."""
        self._rewritten: set[str] = set()
        """Those that have changed since it was."""
        self._send_at = 0.0
        self._renew_at = time.monotonic() + LEASE_SECONDS / _RENEWALS_A_LEASE
        self._check_at = time.monotonic() + _CHECK_SECONDS

    @property
    def idle(self) -> bool:
        return not (self._local.holds or self._outbox.charges or self._outbox.has_errands)

    def connect(self) -> None:
        """Raise if the store will never work. One that is merely down is an outage like any other."""
        try:
            self._check()
        except StoreUnfit:
            raise
        except StoreError as error:
            self._went_down(error)

    def keep_zones(self, names: Iterable[str]) -> None:
        """Have history keep their days too. If the store is down, it hears of them when it is back."""
        self.zones = Zones(self.zones.names.union(names))
        self.zones = self._if_up(lambda: self.zones.shared_with(self.store)) or self.zones

    def new_id(self, *, for_batch: bool = False) -> str:
        return f"{BATCH if for_batch else ''}{self._writer}.{next(self._ids)}"

    def hold(self, lease: Lease, strict: bool, assumed: Controls) -> list[Level] | None:
        """`None` if it is granted; else the levels without this hold, as `local_level` counts batches.

        With `strict`, an outage raises `StoreError`. If a control is no longer as `assumed`, it raises `Outdated`, and
        `controls` knows better by then.
        """
        may_be_stored = False
        if self.down and strict:
            self.recover()
        if not self.down:
            try:
                return self._hold_in_store(lease, assumed)
            except StoreError as error:
                self._went_down(error)
                may_be_stored = True  # only the reply may have been lost
        with self._lock:
            self._renew_at = 0
            levels = [self.local_level(claim.account) for claim in lease.claims]
            pairs = zip(levels, lease.claims, strict=True)
            if not strict and all(level.spent + level.held + claim.amount <= claim.most for level, claim in pairs):
                unsettled.add(self)
                self._local.open(lease)
                self.changes += 1
                if not may_be_stored:
                    self._unsent.add(lease.id)
                return None
            if may_be_stored:
                unsettled.add(self)
                self._outbox.add(lease.id, [Claim(claim.account, claim.limit, 0) for claim in lease.claims])
        if strict:
            raise StoreError("the store is down")
        return levels

    def rewrite(self, lease: Lease, is_urgent: bool) -> None:
        """Change an open hold, whether or not it fits. It is sent on the next tick, or if urgent, by another thread."""
        with self._lock:
            if lease.id not in self._local.holds:
                return
            self._local.open(lease)
            self._rewritten.add(lease.id)
            self.changes += 1
            if not is_urgent or self.down or time.monotonic() < self._send_at:
                return
            self._send_at = math.inf
        in_background(self._send_soon)

    def committed(self, account: Account) -> int:
        """What is spent, what streams have used, and the whole of every other hold. It never waits.

        Other processes' holds count only once not all fit. Until then no stream need close, as each is within its own.
        """
        with self._lock:
            return self._local.committed(account, self._outbox.owed.get(account, 0))

    def is_overbooked(self, account: Account) -> bool:
        return account in self._local.overbooked

    def charge(self, hold: str, claims: list[Claim], entries: Sequence[Entry] = ()) -> None:
        """Queue a hold's real cost, or with an empty ID, a cost that had no hold. No I/O: `write` does that."""
        if self.zones.names:
            entries = [self.zones.placed(entry) for entry in entries]
        with self._lock:
            unsettled.add(self)
            self._local.close(hold)
            self._outbox.add("" if hold in self._unsent else hold, claims, entries)
            self._unsent.discard(hold)
            self.changes += 1
            if self.down:
                self._outbox.merge()

    def mark(self, mark: Mark) -> None:
        """Queue it, like a charge."""
        with self._lock:
            unsettled.add(self)
            self._outbox.add_mark(mark)

    def hand_over(self, batch: Batch) -> None:
        """Queue leaving a batch's open hold to the store."""
        batch = replace(batch, labels=self.zones.member(batch.created) + batch.labels)
        with self._lock:
            unsettled.add(self)
            self._outbox.batches[batch.id] = batch

    def settle_batch(self, results: BatchResults) -> None:
        """Queue it, like a charge."""
        with self._lock:
            unsettled.add(self)
            earlier = self._outbox.results.get(results.id)
            if earlier is None or results.lines > earlier.lines:
                self._outbox.results[results.id] = results

    def write(self) -> None:
        """Return once what has been queued is in the store, or the store is down."""
        outbox, last = self._outbox, self._outbox.last_added
        while self._in_turn(
            self._write_some, lambda: not self.down and (outbox.last_written < last or outbox.has_errands)
        ):
            if outbox.last_written >= last and not outbox.marks:
                return

    def recover(self) -> None:
        """If the store was down, try it now."""
        if self.down:
            with suppress(StoreError):
                self._check()
                self._in_turn(self._catch_up, lambda: self.down)

    def refresh_controls(self, names: Sequence[str]) -> None:
        if names:
            self._if_up(lambda: self.controls.learn(self.store.controls(names), self.store))

    def read(self, account: Account) -> Level:
        self.recover()
        self.write()
        self._send_rewritten()
        if (level := self._if_up(lambda: self.store.read(account))) is None:
            return self.own_level(account)
        with self._lock:
            self._local.see([(account, level)], is_whole=True)
        return level

    def fullest(self, group: str, expires: int, most: int) -> list[tuple[Account, Level]]:
        """While the store is down, by what this process knows: an alert must not clear for want of data."""
        found = self._if_up(lambda: self.store.fullest(group, most))
        with self._lock:
            if found is not None:
                self._local.see(((Account(group, one.key, expires), level) for one, level in found), is_whole=True)
                return found
            known = [(account, self.own_level(account)) for account in self._local.seen if account.group == group]
        return heapq.nlargest(most, known, key=lambda pair: pair[1].spent / (pair[1].limit or 1))

    def own_level(self, account: Account) -> Level:
        """What was last seen of spending and batches, with this process's own debts and holds. It never waits."""
        return self._local.level(account, self._outbox.owed.get(account, 0))

    def local_level(self, account: Account) -> Level:
        """The same, for admitting a call. A batch counts as spent, since no call waits for one."""
        return _batches_as_spent(self.own_level(account))

    def tick(self) -> None:
        self.recover()
        self.write()
        with self._lock:
            if self.idle:
                unsettled.discard(self)
        self._send_rewritten()
        self._in_turn(self._renew_all, lambda: not self.down and time.monotonic() > self._renew_at)
        if time.monotonic() > self._check_at:
            self._if_up(self._check)

    def close(self) -> None:
        """At exit: write what is owed, or leave it on disk for the next process."""
        self.recover()
        self.write()
        with self._lock:
            owed = self._outbox.backlog()
        owed.save(self.url, self._writer)

    def _if_up(self, ask: Callable[[], T]) -> T | None:
        try:
            return None if self.down else ask()
        except StoreError as error:
            self._went_down(error)
            return None

    def _hold_in_store(self, lease: Lease, assumed: Controls) -> list[Level] | None:
        try:
            granted, levels = self.store.hold(lease, LEASE_SECONDS, assumed)
        except Outdated as outdated:
            self.controls.learn(outdated.current, self.store)
            raise
        with self._lock:
            self._see(lease.claims, levels, is_whole=not granted)
            if granted:
                unsettled.add(self)
                self._local.open(lease)
        return None if granted else list(map(_batches_as_spent, levels))

    def _in_turn(self, work: Callable[[], None], is_needed: Callable[[], bool]) -> bool:
        """Do `work` as the one writer, unless the need passes or the store fails first. True if it was done."""
        with self._lock:
            failures = self._failures
            while self._is_writing and is_needed():
                if not self._turn_ended.wait(_LONGEST_TURN_SECONDS) or self._failures != failures:
                    return False
            if not is_needed():
                return False
            self._is_writing = True
        try:
            work()
        except StoreError as error:
            self._went_down(error)
            return False
        finally:
            with self._lock:
                self._is_writing = False
                self._turn_ended.notify_all()
        return True

    def _write_some(self) -> None:
        with self._lock:
            charges = self._outbox.to_send()
        if charges:
            levels = self.store.settle(self._writer, charges)
            claims = [claim for charge in charges for claim in charge.claims]
            with self._lock:
                self._see(claims, levels, is_whole=False)  # first: `local_level` takes no lock, and must not be low
                self._outbox.confirm(charges)
            for claim, level in zip(claims, levels, strict=True):
                self.on_charged(claim, level)
        if self._outbox.has_errands:
            self._write_batches()
            self._write_marks()

    def _write_batches(self) -> None:
        outbox = self._outbox
        read = list(outbox.results.values())  # first: results are dropped if their batch is not in the store by then
        for batch in list(outbox.batches.values()):
            hand_over(self.store, batch)
            levels = [self.store.read(claim.account) for claim in batch.lease.claims]
            with self._lock:
                self._see(batch.lease.claims, levels, is_whole=True)
                self._local.close(batch.lease.id)
                self._unsent.discard(batch.lease.id)
                del outbox.batches[batch.id]
        for results in read:
            for claim, level in settle_batch(self.store, results):
                with self._lock:
                    self._see([claim], [level], is_whole=False)
                self.on_charged(claim, level)
            with self._lock:
                if outbox.results[results.id] is results:
                    del outbox.results[results.id]

    def _write_marks(self) -> None:
        with self._lock:
            marks = [self._outbox.marks.pop(key) for key in list(itertools.islice(self._outbox.marks, MOST_AT_ONCE))]
        try:
            firsts = self.store.mark(marks) if marks else []
        except StoreError:
            for mark in marks:
                self.mark(mark)
            raise
        for mark in itertools.compress(marks, firsts):
            self.on_first_mark(mark)

    @contained
    def _send_soon(self) -> None:
        try:
            self._send_rewritten()
        finally:
            self._send_at = time.monotonic() + _BETWEEN_SENDINGS

    def _send_rewritten(self) -> None:
        self._in_turn(lambda: self._renew(self._rewritten), lambda: not self.down and bool(self._rewritten))

    def _renew_all(self) -> None:
        self._renew_at = time.monotonic() + LEASE_SECONDS / _RENEWALS_A_LEASE
        self._renew(self._local.holds)

    def _renew(self, ids: Iterable[str]) -> None:
        """In the writer's turn, so that it cannot bring back a hold that has been settled."""
        with self._lock:
            leases = [self._local.holds[hold] for hold in ids if hold in self._local.holds]
            self._unsent.difference_update(lease.id for lease in leases)
            self._rewritten.clear()
        if not leases:
            return
        claims, levels = [claim for lease in leases for claim in lease.claims], self.store.renew(leases, LEASE_SECONDS)
        growing = {claim.account for claim in claims if claim.firm is not None}
        latest = {claim.account: level for claim, level in zip(claims, levels, strict=True)}
        overbooked = {
            account: self.store.committed(account, self._writer)
            for account in growing
            if latest[account].spent + latest[account].held > latest[account].limit
        }
        with self._lock:
            self._see(claims, levels, is_whole=False)
            self._local.see_overbooked(latest, overbooked)

    def _catch_up(self) -> None:
        for _ in range(2):  # the second time, for what other threads added meanwhile
            last = self._outbox.last_added
            self._write_some()
            while self._outbox.last_written < last:
                self._write_some()
            self._renew_all()
        self.down = False
        self.changes += 1
        log.warning("The budget store is back, and the charges kept meanwhile are written.")

    def _check(self) -> None:
        has_more = self.store.check()
        self._check_at = 0 if has_more else time.monotonic() + _CHECK_SECONDS
        self.controls.pauses = Pauses.read(self.store)
        self.zones = self.zones.shared_with(self.store)
        if self.store.blocks:
            replay(self.url, self.store)

    def _see(self, claims: Iterable[Claim], levels: Iterable[Level], is_whole: bool) -> None:
        self._local.see(zip((claim.account for claim in claims), levels, strict=True), is_whole)
        self.changes += 1

    def _went_down(self, error: StoreError) -> None:
        with self._lock:
            was_down, self.down = self.down, True
            self._failures += 1
            self.changes += 1
        if not was_down:
            log.error("Budgets are cut off from their store; charges are kept until it is back: %s", error)


def _batches_as_spent(level: Level) -> Level:
    if not level.batched:
        return level
    return replace(level, spent=level.spent + level.batched, held=level.held - level.batched, batched=0)
