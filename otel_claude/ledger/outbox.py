"""What a process has yet to write to its store. If it must exit first, that waits on disk for the host's next process.

Charges are numbered, and the store remembers the last number that it applied, so they can be sent any number of
times. One that may have been sent is therefore never changed.
"""

from __future__ import annotations

import hashlib
import itertools
import logging
import time
from collections import Counter, deque
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..faults import log, log_once
from . import history
from .budgets import Window
from .stores import state_folder
from .stores.base import (
    DAY,
    FORMAT,
    HISTORY_KEPT_SECONDS,
    MINUTE,
    Account,
    Batch,
    BatchResults,
    Charge,
    Claim,
    Entry,
    Level,
    Mark,
    Store,
    Sums,
)

MOST_AT_ONCE = 250
_BATCH_LEASE_SECONDS = 2 * DAY
_FEWEST_TO_MERGE = 200
_OURS = ".owed"
_CHARGES_ONLY = ".json"  # as release 0.1 writes them. It would drop the rest of ours, so it must not find them.


class Outbox:
    """It does no I/O, and its owner locks it."""

    def __init__(self) -> None:
        self.charges: deque[Charge] = deque()
        self.owed: Counter[Account] = Counter()
        self.marks: dict[tuple[Account, str], Mark] = {}
        self.batches: dict[str, Batch] = {}
        self.results: dict[str, BatchResults] = {}
        self.last_added = self.last_written = 0
        self._last_fixed = 0
        """No charge up to this one may be merged."""
        self._merge_at = _FEWEST_TO_MERGE

    @property
    def has_errands(self) -> bool:
        return bool(self.marks or self.batches or self.results)

    def add(self, hold: str, claims: list[Claim], entries: Sequence[Entry] = ()) -> None:
        self._append(hold, claims, list(entries))
        for claim in claims:
            if claim.amount < 0:  # a refund stops at zero, so it counts only once written, and keeps its place
                self._last_fixed = self.last_added
            else:
                self.owed[claim.account] += claim.amount

    def add_mark(self, mark: Mark) -> None:
        earlier = self.marks.get((mark.account, mark.name))
        self.marks[mark.account, mark.name] = replace(mark, times=mark.times + earlier.times) if earlier else mark

    def to_send(self, most: int | None = MOST_AT_ONCE) -> list[Charge]:
        charges = list(itertools.islice(self.charges, most))
        if charges:
            self._last_fixed = max(self._last_fixed, charges[-1].number)
        return charges

    def confirm(self, charges: list[Charge]) -> None:
        for charge in charges:
            self.last_written = self.charges.popleft().number
            for claim in charge.claims:
                self.owed[claim.account] -= max(0, claim.amount)
                if not self.owed[claim.account]:
                    del self.owed[claim.account]
        self._merge_at = _FEWEST_TO_MERGE

    def merge(self) -> None:
        """In an outage, keep one charge for each account and each row of history, however many calls there are."""
        if len(self.charges) < self._merge_at:
            return
        claims: dict[Account, Claim] = {}
        rows: dict[tuple[int, str], Sums] = {}
        oldest_minute = time.time() - HISTORY_KEPT_SECONDS[MINUTE]
        before, self.charges = self.charges, deque()
        for charge in before:
            if charge.hold or charge.number <= self._last_fixed:
                self.charges.append(charge)
                continue
            for claim in charge.claims:
                if (earlier := claims.get(claim.account)) is not None:
                    estimated = (claim.estimated or 0) + (earlier.estimated or 0)
                    claim = replace(claim, amount=claim.amount + earlier.amount, estimated=estimated)
                claims[claim.account] = claim
            for entry in charge.entries:
                step = MINUTE if entry.at > oldest_minute else DAY
                row = (entry.at // step * step, entry.key)
                rows[row] = entry.sums.plus(rows.get(row, Sums()))
        for claim in claims.values():
            self._append("", [claim], [])
        for (at, key), sums in rows.items():
            self._append("", [], [Entry(at, key, sums)])
        self._merge_at = 2 * len(self.charges) + _FEWEST_TO_MERGE

    def backlog(self) -> Backlog:
        return Backlog(self.to_send(None), [*self.batches.values()], [*self.results.values()])

    def _append(self, hold: str, claims: list[Claim], entries: list[Entry]) -> None:
        self.last_added += 1
        self.charges.append(Charge(self.last_added, hold, claims, entries))


def hand_over(store: Store, batch: Batch) -> None:
    """Give its hold a lease that needs no renewing, and leave what another process needs to settle it."""
    if store.batch(batch.id) is None:  # else this is a repeat, and it may have been settled since
        store.renew([batch.lease], _BATCH_LEASE_SECONDS)
        store.keep_batch(batch.id, msgspec.json.encode(batch).decode())


def settle_batch(store: Store, results: BatchResults) -> list[tuple[Claim, Level]]:
    """The batch is its own writer, with one charge, so the store applies that once however often it is read."""
    record = store.batch(results.id)
    if record is None:
        return []
    batch = msgspec.json.decode(record, type=Batch)
    if results.lines < batch.requests:
        return []
    parts = results.by_model.values()
    cost = {"usd": sum(part.nano for part in parts), "tokens": sum(part.tokens for part in parts)}
    claims = [Claim(c.account, c.limit, cost[Window.named(c.account.group).unit]) for c in batch.lease.claims]
    entries = [history.entry(batch.labels, model, sums, batch.created) for model, sums in results.by_model.items()]
    levels = store.settle(f"batch:{batch.id}", [Charge(1, batch.lease.id, claims, entries)])
    return list(zip(claims, levels, strict=True))


class Backlog(msgspec.Struct):
    charges: list[Charge]
    created: list[Batch] = []
    read: list[BatchResults] = []

    def save(self, url: str, writer: str) -> None:
        count = len(self.charges) + len(self.created) + len(self.read)
        if not count:
            return
        try:
            draft = _folder(url) / f"{writer}.draft"
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(msgspec.json.encode(self))
            draft.replace(draft.with_suffix(_OURS))
        except (OSError, RuntimeError) as error:  # the second is for a user with no home
            log.error("%d charges are lost: the budget store is down, and saving them failed: %s", count, error)
        else:
            log.warning("The budget store is down. %d charges wait in %s for the next process.", count, draft.parent)

    def write(self, writer: str, store: Store) -> None:
        for start in range(0, len(self.charges), MOST_AT_ONCE):
            store.settle(writer, self.charges[start : start + MOST_AT_ONCE])
        for batch in self.created:
            hand_over(store, batch)
        for results in self.read:
            settle_batch(store, results)


def _folder(url: str) -> Path:
    return state_folder() / f"unwritten-{FORMAT}" / hashlib.sha256(url.encode(errors="replace")).hexdigest()[:16]


def replay(url: str, store: Store) -> None:
    """Two processes may do this at once: the store applies each of a writer's charges only once."""
    try:
        paths = [path for path in _folder(url).iterdir() if path.suffix in (_OURS, _CHARGES_ONLY)]
    except FileNotFoundError:
        return
    except (OSError, RuntimeError) as error:
        message = (
            "The state folder cannot be read, so an exit during an outage would lose charges. Set XDG_STATE_HOME: %s"
        )
        log_once("state folder", logging.WARNING, message, error)
        return
    for path in paths:
        try:
            _load(path).write(path.stem, store)
            path.unlink()
        except FileNotFoundError:
            continue
        except (OSError, msgspec.DecodeError) as error:
            log_once(path, logging.ERROR, "The charges in %s could not be read, and are left there: %s", path, error)


def _load(path: Path) -> Backlog:
    if path.suffix == _CHARGES_ONLY:
        return Backlog(msgspec.json.decode(path.read_bytes(), type=list[Charge]))
    return msgspec.json.decode(path.read_bytes(), type=Backlog)
