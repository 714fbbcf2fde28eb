"""What a store must do. It keeps sums atomically; every decision about them is made elsewhere.

Workers of earlier releases may share the store, so the layout of format 1 must not change. Whatever is new is kept
beside it, where they do not look.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import add
from typing import NamedTuple, Protocol

from msgspec import Struct

FORMAT = 1
MINUTE, HOUR, DAY = 60, 3600, 86400
WRITER_KEPT_SECONDS = BATCH_KEPT_SECONDS = 40 * DAY
"""Longer than the 29 days for which a batch's results can be read."""
HISTORY_KEPT_SECONDS = {MINUTE: 2 * HOUR, DAY: 401 * DAY}
"""By the length of a period, and from its start."""
BATCH = "batch."
"""How the ID of a batch's hold begins."""
REFUSED = "refused"
"""The name of the mark that counts refusals."""

Controls = Mapping[str, str]
"""Named values that operators change while workers run. One that is not set is the empty text."""


class StoreError(Exception):
    """The ledger's store could not be used."""


class StoreUnfit(StoreError):
    """Waiting will not help: the store is damaged, is not a ledger, or has a newer format."""


class Outdated(Exception):
    """Nothing was done, since a control is not what the caller assumed."""

    def __init__(self, current: Controls) -> None:
        self.current = current


class Account(Struct, frozen=True, gc=False, array_like=True):
    group: str
    key: str
    expires: int = 0
    """When the store may forget it; 0 for never."""


class Claim(Struct, frozen=True, gc=False, array_like=True):
    account: Account
    limit: int
    """Recorded as the account's limit."""
    amount: int
    ceiling: int | None = None
    """What the account's spending and holds may come to with this one, if not `limit`."""
    estimated: int | None = None
    """Of a charge, the part that is an estimate. Of a hold, what it is charged if it lapses, if not all of it."""
    firm: int | None = None
    """Of a stream that can be closed, what it has used. Any other hold may be used whole."""

    @property
    def most(self) -> int:
        return self.limit if self.ceiling is None else self.ceiling


class Sums(NamedTuple):
    """The columns of history. The order is part of the format."""

    nano: int = 0
    estimated: int = 0
    """The part of `nano` that was not worked out from reported usage at a known price."""
    calls: int = 0
    input: int = 0
    cache_read: int = 0
    written_5m: int = 0
    written_1h: int = 0
    output: int = 0
    searches: int = 0

    @property
    def tokens(self) -> int:
        return self.input + self.cache_read + self.written_5m + self.written_1h + self.output

    def plus(self, other: Sums) -> Sums:
        return Sums(*map(add, self, other))


class Entry(Struct, frozen=True, gc=False, array_like=True):
    """What to add to one row of history, in the minute and the day of `at`."""

    at: int
    key: str
    sums: Sums


class Lease(Struct, frozen=True):
    """A hold as the store keeps it."""

    id: str
    claims: Sequence[Claim]
    estimate: Entry | None = None
    """What history shows for it if it lapses."""


class Charge(Struct, frozen=True, array_like=True):
    """The real cost that replaces a hold. A writer numbers its charges, and sends them in order."""

    number: int
    hold: str
    """Empty if the store has none for it."""
    claims: list[Claim]
    entries: list[Entry] = []


class Batch(Struct, frozen=True):
    id: str
    lease: Lease
    labels: str
    """From `history.members`."""
    requests: int
    created: int


class BatchResults(Struct, frozen=True):
    id: str
    by_model: dict[str, Sums]
    lines: int
    """How many were read. Only all of them settle the batch."""


class Mark(Struct, frozen=True):
    """Something that happened to an account, and is worth one notice: a refusal, or the passing of a threshold."""

    account: Account
    name: str
    limit: int
    times: int = 1


class Level(Struct, frozen=True, gc=False):
    """An account's sums. Holds and settles that succeed leave out the last two, which take longer to find."""

    spent: int = 0
    held: int = 0
    estimated: int = 0
    limit: int = 0
    batched: int = 0
    """The part of `held` that is for batches."""
    refused: int = 0


class Store(Protocol):
    """Each method that writes is atomic. Each waits for the store once, and raises `StoreError` if it fails.

    A hold whose lease has run out counts as estimated spending, until it is settled or renewed.
    """

    blocks: bool
    """Whether a call can wait on I/O."""

    def check(self) -> bool:
        """See that the store takes writes, and forget some of what has expired. True if more is left to forget."""

    def hold(self, lease: Lease, seconds: float, assumed: Controls) -> tuple[bool, list[Level]]:
        """Hold every claim or none. Returns which, and the levels without this hold. Raises `Outdated`."""

    def renew(self, leases: Sequence[Lease], seconds: float) -> list[Level]:
        """Make each hold live, and as it is here, whether or not it fits. Returns a level for each claim."""

    def committed(self, account: Account, writer: str) -> int:
        """What is spent, and the firm part of every hold but that writer's. It looks at each hold."""

    def settle(self, writer: str, charges: Sequence[Charge]) -> list[Level]:
        """Swap each hold, live, lapsed or absent, for its cost, and return a level for each claim.

        A charge that the writer has sent before is not applied again. A refund takes no account below zero.
        """

    def mark(self, marks: Sequence[Mark]) -> list[bool]:
        """For each, whether it is the first of its name on that account, or the limit has risen since the last."""

    def marked(self, account: Account, name: str) -> int | None:
        """The limit at the last mark of that name, if there was one."""

    def read(self, account: Account) -> Level: ...

    def groups(self) -> list[str]: ...

    def fullest(self, group: str, most: int | None) -> list[tuple[Account, Level]]:
        """A group's accounts, by the share of the limit that is spent."""

    def reset(self, account: Account) -> None:
        """Forget what was spent, and the marks. Live holds stay."""

    def controls(self, names: Sequence[str] | None) -> Controls:
        """Those with these names, or all that are set."""

    def set_controls(self, values: Controls, assumed: Controls) -> None:
        """Raises `Outdated`."""

    def history(self, length: int, start: int) -> Sequence[tuple[str, Sequence[int]]]:
        """The key and the sums of each row of one minute or day."""

    def lapsed(self) -> list[Entry]:
        """The estimates of the holds that have lapsed."""

    def keep_batch(self, batch_id: str, record: str) -> None: ...

    def batch(self, batch_id: str) -> str | None: ...

    def keep_listing(self, worker: str, listing: bytes, seconds: int) -> None:
        """A worker's list of its runs in flight, which is forgotten after `seconds`."""

    def listings(self) -> list[bytes]: ...

    def close(self) -> None: ...


def newer_format(where: str, found: object) -> StoreUnfit:
    return StoreUnfit(f"{where} has ledger format {found}, and this release reads format {FORMAT}: upgrade otel-claude")
