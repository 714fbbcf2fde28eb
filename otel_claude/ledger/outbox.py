"""What a process has yet to write to its store. It does no I/O, and its owner locks it.

Charges are numbered, and the store remembers the last number that it applied, so they can be sent any number of
times. One that may have been sent is therefore never changed.
"""

from __future__ import annotations

import itertools
import time
from collections import Counter, deque
from collections.abc import Sequence

from msgspec.structs import replace

from .batches import Batch, BatchResults
from .stores.base import DAY, HISTORY_KEPT_SECONDS, MINUTE, Account, Charge, Claim, Entry, Mark, Sums

MOST_AT_ONCE = 250
_FEWEST_TO_MERGE = 200


class Outbox:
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

    def _append(self, hold: str, claims: list[Claim], entries: list[Entry]) -> None:
        self.last_added += 1
        self.charges.append(Charge(self.last_added, hold, claims, entries))
