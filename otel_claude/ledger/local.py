"""What one process knows of the accounts without asking: the levels last seen, and its own holds."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterable

from msgspec.structs import replace

from .stores.base import Account, Lease, Level

_MOST_SEEN = 10_000


class LocalAccounts:
    def __init__(self) -> None:
        self.seen: OrderedDict[Account, Level] = OrderedDict()
        self.forget_holds()

    def forget_holds(self) -> None:
        self.holds: dict[str, Lease] = {}
        self._held: Counter[Account] = Counter()
        self._unused: Counter[Account] = Counter()
        """The part of that which is not firm."""
        self.overbooked: dict[Account, int] = {}
        """Where the holds had outgrown the limit, what was spent and what other processes had committed."""

    def level(self, account: Account, owed: int) -> Level:
        seen = self.seen.get(account) or Level()
        held = self._held.get(account, 0)
        return Level(seen.spent + owed, held + seen.batched, seen.estimated, seen.limit, seen.batched, seen.refused)

    def committed(self, account: Account, owed: int) -> int:
        seen = self.seen.get(account) or Level()
        not_ours = max(seen.spent + seen.batched, self.overbooked.get(account, 0))
        return not_ours + owed + self._held.get(account, 0) - self._unused.get(account, 0)

    def open(self, lease: Lease) -> None:
        before, self.holds[lease.id] = self.holds.get(lease.id), lease
        self._count(lease, 1)
        if before is not None:
            self._count(before, -1)

    def close(self, hold: str) -> None:
        if (lease := self.holds.pop(hold, None)) is not None:
            self._count(lease, -1)

    def see(self, levels: Iterable[tuple[Account, Level]], is_whole: bool) -> None:
        """A level that is not whole says nothing of batches and refusals, so what was known of those is kept."""
        for account, level in levels:
            before = self.seen.get(account)
            if not is_whole and before is not None and (before.batched or before.refused):
                level = replace(level, batched=min(before.batched, level.held), refused=before.refused)
            self.seen[account] = level
            self.seen.move_to_end(account)
        while len(self.seen) > _MOST_SEEN:
            self.seen.popitem(last=False)

    def see_overbooked(self, looked_at: Iterable[Account], found: dict[Account, int]) -> None:
        for account in looked_at:
            if account in found and account in self._held:
                self.overbooked[account] = found[account]
            else:
                self.overbooked.pop(account, None)

    def _count(self, lease: Lease, sign: int) -> None:
        for claim in lease.claims:
            _add(self._held, claim.account, sign * claim.amount)
            if claim.firm is not None:
                _add(self._unused, claim.account, sign * (claim.amount - claim.firm))
            if self.overbooked and claim.account not in self._held:
                self.overbooked.pop(claim.account, None)


def _add(sums: dict[Account, int], account: Account, amount: int) -> None:
    if total := sums.get(account, 0) + amount:
        sums[account] = total
    else:
        sums.pop(account, None)
