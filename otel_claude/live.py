"""The runs in flight across workers.

On its upkeep thread, each writes its list to the store for `top` to read, and ends the streams that have been paused.
"""

from __future__ import annotations

import logging
import math
import os
import socket
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from . import forks
from .engine import activity
from .engine.activity import Activity, Call, RateLimit, Tool
from .engine.setup import installed
from .faults import log_once
from .ledger.caps import paused
from .ledger.controls import RUN_ID
from .ledger.labels import Keys, as_listed, bounded
from .ledger.stores.base import Store, StoreError
from .ledger.units import USD
from .pricing import NANO
from .runs.state import RunState

if TYPE_CHECKING:
    from .ledger.ledger import Ledger

EVERY_SECONDS = 1.4
KEPT_SECONDS = 10
"""After which a dead worker's runs leave."""
_PACE_SECONDS, _YOUNGEST_SECONDS = 30, 10
"""A run's pace is an average in which older spending fades. One cheap call must not put a new run first."""


class Row(Struct, gc=False):
    """One run. Its totals include those of the runs inside it."""

    run_id: str
    parent_id: str | None
    agent: str | None
    tenant: str | None
    session: str | None
    labels: dict[str, str]
    usd: float
    usd_per_minute: float
    seconds: float
    turns: int
    doing: str
    doing_seconds: float
    stopped_by: str | None
    worker: str

    @property
    def keys(self) -> Keys:
        """What a pause can name."""
        built_in = {RUN_ID: self.run_id, "agent": self.agent, "tenant": self.tenant, "session": self.session}
        return {name: as_listed(value) for name, value in (self.labels | built_in).items()}


class Listing(Struct):
    runs: list[Row] = []
    rate_limits: list[RateLimit] = []


def read(store: Store, labels: Mapping[str, str]) -> Listing:
    """The runs that have these labels, the fastest spender first, and the least that is left of each rate limit."""
    runs: list[Row] = []
    limits: list[RateLimit] = []
    for stored in store.listings():
        with suppress(zlib.error, msgspec.DecodeError):  # a later release's, in the middle of a deploy
            listing = msgspec.json.decode(zlib.decompress(stored), type=Listing)
            runs += [row for row in listing.runs if not labels or labels.items() <= row.keys.items()]
            limits += listing.rate_limits
    runs.sort(key=lambda row: (row.usd_per_minute, row.usd, row.seconds), reverse=True)
    lowest: dict[tuple[str, str], RateLimit] = {}
    for limit in sorted(limits, key=lambda limit: limit.remaining / limit.limit):
        lowest.setdefault((limit.model, limit.kind), limit)
    return Listing(runs, list(lowest.values()))


class Writer:
    """Keeps this process's list in the store, while it has anything to say."""

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._id = os.urandom(8).hex()
        self._is_listed = False
        self._looked_at = time.monotonic()
        self._paces: dict[str, tuple[int, float]] = {}
        """By run: its nano-dollars at the last look, and the faded sum of them."""

    def tick(self) -> None:
        setup, elapsed = installed.active, time.monotonic() - self._looked_at
        if setup is None or setup.accounts is None or elapsed < EVERY_SECONDS:
            return
        self._looked_at += elapsed
        if not setup.holds_worst_case:  # which says that a closed stream goes on being billed
            _end_paused_streams(setup.accounts.ledger)
        if (store := _shared_store()) is None:
            return
        rows = self._rows(activity.now(), elapsed)
        limits = [limit._replace(model=_text(limit.model) or "") for limit in activity.rate_limits(setup)]
        if not rows and all(limit.remaining >= limit.limit for limit in limits):
            self.withdraw()
            return
        self._is_listed = True
        try:
            store.keep_listing(self._id, zlib.compress(msgspec.json.encode(Listing(rows, limits)), 1), KEPT_SECONDS)
        except StoreError as error:
            log_once("listing", logging.WARNING, "`otel-claude top` may miss this process's runs: %s", error)

    def withdraw(self) -> None:
        if self._is_listed and (store := _shared_store()) is not None:
            self._is_listed = False
            with suppress(StoreError):  # it will expire
                store.keep_listing(self._id, b"", 0)

    def _rows(self, now: Activity, elapsed: float) -> list[Row]:
        work: dict[RunState, list[Call | Tool]] = {}
        everything: list[Call | Tool] = [*now.calls, *now.tools]
        for one in everything:
            for run in one.run.lineage:
                work.setdefault(run, []).append(one)
        spent = {run: run.spent[USD] for run in now.runs}
        for streaming, nano in activity.being_written():
            for run in spent.keys() & streaming.lineage:
                spent[run] += nano
        worker, fading = _text(f"{socket.gethostname()}:{os.getpid()}") or "", math.exp(-elapsed / _PACE_SECONDS)
        rows, paces, at = [], {}, time.time_ns()
        for run, nano in spent.items():
            before, faded = self._paces.get(run.id, (0, 0))
            faded = max(0, faded * fading + nano - before)
            paces[run.id] = nano, faded
            seconds = max(0, at - run.started_at) / 1e9
            weight = _PACE_SECONDS * (1 - math.exp(-max(seconds, _YOUNGEST_SECONDS) / _PACE_SECONDS))
            doing, doing_seconds = _doing(work[run]) if run in work else ("idle", max(0, at - run.active_at) / 1e9)
            row = Row(
                run_id=run.id,
                parent_id=run.parent.id if run.parent else None,
                agent=_text(run.name),
                tenant=_text(run.tenant),
                session=_text(run.session),
                labels={name: _text(value) or "" for name, value in run.labels.items()},
                usd=nano / NANO,
                usd_per_minute=round(faded / weight * 60 / NANO, 6),
                seconds=round(seconds, 1),
                turns=run.turns,
                doing=f"{doing}, for {doing_seconds:.0f} s",
                doing_seconds=round(doing_seconds, 1),
                stopped_by=run.stopped_by,
                worker=worker,
            )
            rows.append(row)
        self._paces = paces
        return rows


def _end_paused_streams(ledger: Ledger) -> None:
    """A call hears of a pause when it asks for its hold. A stream asks for nothing more, so we ask for it."""
    if streams := activity.streams():
        ledger.refresh_controls(list(ledger.controls.pauses.assumed))
    for watch in streams:
        if pause := ledger.controls.pauses.matching(watch.turn.run.keys, watch.turn.run):
            watch.close_at_next_event(paused(pause))


def _shared_store() -> Store | None:
    """`None` unless others can read it, and it is up."""
    accounts = installed.active.accounts if installed.active else None
    if accounts is None or accounts.ledger.down or not accounts.ledger.store.blocks:
        return None
    return accounts.ledger.store


def _doing(work: list[Call | Tool]) -> tuple[str, float]:
    """The oldest thing that is surely under way, and its age."""
    first = max(work, key=lambda one: (one.state != activity.UNANSWERED, one.seconds))
    if isinstance(first, Tool):
        words = f"tool {_text(first.name)}"
    elif first.state == activity.WAITING:
        words = "waiting for money"
    elif first.attempts > 1:
        words = f"call, attempt {first.attempts}"
    else:
        words = "call"
    if len(work) > 1:
        words += f" (+{len(work) - 1})"
    return words, first.seconds


def _text(name: str | None) -> str | None:
    """Valid UTF-8, and cut as a pause accepts it."""
    if name is None or (name := bounded(name)) is None or name.isascii():
        return name
    return name.encode(errors="backslashreplace").decode()


writer = Writer()
forks.in_child(writer.start_afresh)
