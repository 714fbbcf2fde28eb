"""Message batches. They count against budgets, and not against a run's cap, since they outlast the run.

A batch is held whole when it is created, or refused at once. Its hold is then left to the store, and whichever process
first reads the results settles it. `ledger/outbox.py` has the store's side.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .. import background
from ..faults import contained, log, report_fault
from ..formats.encoding import Json, as_dict, as_list
from ..formats.messages import read_body, read_request, unread_request
from ..formats.prompt import FIVE_MINUTES, estimate
from ..ledger import history
from ..ledger.caps import no_room_for_batch, paused, store_down
from ..ledger.holds import Room
from ..ledger.stores.base import Account, Batch, BatchResults, Claim, Lease, Outdated, StoreError, Sums
from ..ledger.units import TOKENS, USD, Amounts, fits
from ..offload import in_background
from ..pricing.cost import bill, quote
from ..pricing.rates import PriceList
from ..runs.state import RunState
from ..runs.tracker import tracker
from ..stop import FAULT, LimitExceeded, Stop
from .inputs import Endpoint
from .setup import Setup
from .streams import BodyWatch

if TYPE_CHECKING:
    from ..ledger.accounts import Accounts, Tab
    from ..ledger.ledger import Ledger

_TIER = {"service_tier": "batch"}


class BatchHold(Struct, frozen=True):
    """For a batch that is being created. One of its three methods must follow, and each may block on the store."""

    ledger: Ledger
    batch: Batch

    def created(self, batch_id: str) -> None:
        self.ledger.hand_over(replace(self.batch, id=batch_id))
        self.ledger.write()

    def lose(self) -> None:
        """It may have been created, and we cannot know its ID. So its hold is charged as an estimate."""
        lease = self.batch.lease
        claims = [replace(claim, estimated=claim.amount) for claim in lease.claims]
        self.ledger.charge(lease.id, claims, [lease.estimate] if lease.estimate else [])
        self.ledger.write()

    def release(self) -> None:
        lease = self.batch.lease
        self.ledger.charge(lease.id, [replace(claim, amount=0) for claim in lease.claims])
        self.ledger.write()


def hold_batch(
    setup: Setup, accounts: Accounts, run: RunState | None, endpoint: Endpoint, body: Json
) -> BatchHold | None:
    """Raises `LimitExceeded`. `None` follows a fault of ours, where no budget applies. May block on the store."""
    try:
        background.start()
        requests = [as_dict(as_dict(one).get("params")) for one in as_list(body["requests"])]
        outcome = _hold(setup.prices, accounts, run, endpoint, requests)
    except StoreError:
        outcome = store_down(None, 0)
    except Exception as error:
        report_fault("Holding a batch", error, "it is refused" if accounts.budgets else "the call goes on")
        if not accounts.budgets:
            return None
        outcome = FAULT
    if isinstance(outcome, BatchHold):
        return outcome
    log.warning("A batch was not created. %s", outcome.text)
    facts = {name: getattr(outcome, name) for name in ("reason", "limit", "used", "budget", "resets_at")}
    raise LimitExceeded(outcome.text, **facts)


def _hold(
    prices: PriceList, accounts: Accounts, run: RunState | None, endpoint: Endpoint, requests: Sequence[Json]
) -> BatchHold | Stop:
    ledger = accounts.ledger
    needed, allowance = _worst_case(prices, requests)
    models = {unread_request(params).model for params in requests}
    model = models.pop() if len(models) == 1 else None
    while True:  # until the store is as it was when we looked
        tab = accounts.open_tab(run, endpoint)
        if tab.pause is not None:
            return paused(tab.pause)
        labels = history.members((tab.keys or {}) | _TIER)
        guess = history.entry(labels, model, Sums(needed[USD], needed[USD], len(requests)))
        with suppress(Outdated):
            rooms = list(map(Room.at, tab.caps, tab.look_up()))
            if full := [room for room in rooms if not room.cap.limit or needed[room.cap.unit] > room.free]:
                return _refusal(tab, full, needed)
            lease = Lease(ledger.new_id(for_batch=True), [_claim(room, needed, allowance) for room in rooms], guess)
            if ledger.hold(lease, accounts.strict, tab.assumed) is None:
                return BatchHold(ledger, Batch("", lease, labels, len(requests), guess.at))


def _claim(room: Room, needed: Amounts, allowance: Amounts) -> Claim:
    """What its searches may cost is held as far as there is room, and refuses nothing."""
    cap = room.cap
    assert isinstance(cap.account, Account)
    return Claim(cap.account, cap.limit, min(needed[cap.unit] + allowance[cap.unit], room.free))


def _refusal(tab: Tab, full: Sequence[Room], needed: Amounts) -> Stop:
    """A budget that is used up comes before one that is only busy."""
    room = min(full, key=lambda one: fits(one.cap.limit, one.spent, needed[one.cap.unit]))
    stop = no_room_for_batch(room.cap, room.spent, needed[room.cap.unit])
    if stop.reason == "budget":
        tab.refuse(room.cap)
    return stop


def _worst_case(prices: PriceList, requests: Sequence[Json]) -> tuple[Amounts, Amounts]:
    """At half price; and what its searches are likely to add."""
    nano = tokens = more_nano = more_tokens = 0
    for params in requests:
        request = read_request(params)
        worst = quote(prices, request, estimate(params, request, 0, None, 0), Endpoint())
        amounts = worst.amounts(request.max_tokens)
        nano, tokens = nano + amounts[USD], tokens + amounts[TOKENS]
        more_nano, more_tokens = more_nano + worst.allowance[USD], more_tokens + worst.allowance[TOKENS]
    return (-(-nano // 2), tokens), (more_nano, more_tokens)


class _Result(Struct):
    type: str
    message: msgspec.Raw = msgspec.Raw(b"{}")


class _ResultLine(Struct):
    result: _Result


_read_line = msgspec.json.Decoder(_ResultLine).decode


class ResultsWatch(BodyWatch):
    """Adds up a batch's results as its caller reads them. If any cannot be priced, the hold stays."""

    def __init__(
        self, prices: PriceList, ledger: Ledger, batch_id: str, is_async: bool, unpack: Callable[[bytes], bytes] | None
    ) -> None:
        self.is_open = True
        self._prices, self._ledger, self._batch_id = prices, ledger, batch_id
        self._is_async, self._unpack, self._generation = is_async, unpack, tracker.generation
        self._unfinished: list[bytes] = []
        self._lines = 0
        self._doubled: dict[str, Sums] = {}
        """With twice the cost, so that halving it rounds only once."""

    def feed(self, chunk: bytes) -> Sequence[bytes]:
        if self.is_open:
            try:
                *lines, rest = (chunk if self._unpack is None else self._unpack(chunk)).split(b"\n")
                for line in lines:
                    self._add(b"".join((*self._unfinished, line)))
                    self._unfinished = []
                self._unfinished.append(rest)
            except Exception as error:
                self.is_open = False
                report_fault("Reading a batch's results", error, "its hold stays, and will become an estimate")
        return (chunk,)

    def finish(self) -> Sequence[bytes]:
        self._unpack = None
        self.feed(b"\n")
        self.end(None)
        return ()

    def end(self, error: str | None) -> None:
        if self.is_open and self._generation == tracker.generation:
            self.is_open = False
            background.outside_collector(self._settle_batch)

    def _add(self, line: bytes) -> None:
        if not line.strip():
            return
        self._lines += 1
        if (result := _read_line(line).result).type != "succeeded":  # the others are free
            return
        reply = read_body(bytes(result.message))
        if not reply.measured:
            raise ValueError("a result has no usage")
        request = unread_request({"model": reply.model})
        paid = bill(self._prices, reply, reply.usages, request, FIVE_MINUTES, Endpoint())
        for priced, (model, sums) in zip(paid.lines, history.by_model(paid), strict=True):
            doubled = sums.nano + priced.fees  # searches have no discount
            sums = sums._replace(nano=doubled, estimated=doubled if sums.estimated else 0)
            self._doubled[model] = sums.plus(self._doubled.get(model, Sums()))

    @contained
    def _settle_batch(self) -> None:
        halved = {
            m: s._replace(nano=round(s.nano / 2), estimated=round(s.estimated / 2)) for m, s in self._doubled.items()
        }
        background.start()
        self._ledger.settle_batch(BatchResults(self._batch_id, halved, self._lines))
        if self._is_async and self._ledger.store.blocks:
            self.written = in_background(contained(self._ledger.write))
        else:
            self._ledger.write()
