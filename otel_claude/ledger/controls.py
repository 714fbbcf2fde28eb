"""What operators change while workers run: limits that are kept in the store, and pauses.

Nothing is polled. A process remembers what it last saw, and each hold names the values that it was planned from. If
one has changed, the store holds nothing and answers with the new ones. So a change applies to the very next call
everywhere, and costs no round trip while nothing changes.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from .. import checks
from .budgets import BudgetKey, KeyText, key_of, stored_key
from .labels import MOST_LABELS, Keys, as_listed, bounded, checked_key, checked_name
from .stores.base import Account, Controls, Outdated, Store
from .units import TOKENS, UNITS, to_units

if TYPE_CHECKING:
    from ..runs.state import RunState

MOST_PAUSES = 10_000
RUN_ID = "run_id"
"""In a pause, the ID of a call's run or of one around it. A label of that name matches too."""
_MOST_KNOWN_LIMITS = 100_000
_LIMIT, _PAUSES, _PAUSES_VERSION = "limit:", "pauses", "pauses-version"


@dataclass(frozen=True)
class Pause:
    labels: dict[str, str]
    """It applies to the calls that have all of these."""
    since: datetime


class StoredLimit(NamedTuple):
    budget: str
    unit: str
    key: KeyText
    """`None` if it is for every key."""
    amount: int


class Pauses:
    """The pauses in force at one moment."""

    def __init__(self, version: str = "", stored: str = "") -> None:
        self.assumed = {_PAUSES_VERSION: version}
        self.all = [Pause(labels, datetime.fromtimestamp(since, UTC)) for labels, since in json.loads(stored or "[]")]
        self._by_names: dict[tuple[str, ...], dict[tuple[str | None, ...], Pause]] = {}
        for pause in self.all:
            self._by_names.setdefault(tuple(pause.labels), {})[tuple(pause.labels.values())] = pause

    @classmethod
    def read(cls, store: Store) -> Pauses:
        found = store.controls([_PAUSES_VERSION, _PAUSES])
        return cls(found[_PAUSES_VERSION], found[_PAUSES])

    def matching(self, keys: Keys, run: RunState | None = None) -> Pause | None:
        for names, pauses in self._by_names.items():
            if pause := pauses.get(tuple(bounded(keys.get(name)) for name in names)):
                return pause
            for outer in run.lineage if run is not None and RUN_ID in names else ():
                if pause := pauses.get(
                    tuple(outer.id if name == RUN_ID else bounded(keys.get(name)) for name in names)
                ):
                    return pause
        return None


class KnownControls:
    """What this process last saw. Threads may overwrite newer with older, which the next hold corrects."""

    def __init__(self) -> None:
        self.pauses = Pauses()
        self._limits: dict[str, str] = {}

    def limit(self, account: Account) -> int | None:
        return stored_limit(account, self._limits) if self._limits else None

    def assume_limit(self, account: Account, assumed: dict[str, str]) -> int | None:
        """The same, and the controls that it goes by are added to `assumed`."""
        for name in limit_names(account):
            assumed[name] = self._limits.get(name, "")
        return stored_limit(account, assumed)

    def learn(self, current: Controls, store: Store) -> None:
        for name, value in current.items():
            if name == _PAUSES_VERSION:
                if value != self.pauses.assumed[name]:
                    self.pauses = Pauses.read(store)
            elif value:
                if len(self._limits) >= _MOST_KNOWN_LIMITS:
                    self._limits = {}
                self._limits[name] = value
            else:
                self._limits.pop(name, None)


@lru_cache(maxsize=1024)
def limit_names(account: Account) -> tuple[str, ...]:
    """The controls that can give an account its limit: its key's, and else the whole budget's."""
    whole = _LIMIT + account.group.rsplit(",", 2)[0]  # without the window
    return (f"{whole}]",) if account.key == "null" else (f"{whole},{account.key}]", f"{whole}]")


def stored_limit(account: Account, controls: Controls) -> int | None:
    for name in limit_names(account):
        if value := controls.get(name):
            return int(value)
    return None


def stored_limits(controls: Controls) -> Iterator[StoredLimit]:
    for name, value in controls.items():
        if name.startswith(_LIMIT):
            budget, unit, *key = json.loads(name.removeprefix(_LIMIT))
            yield StoredLimit(budget, unit, key_of(json.dumps(key[0])) if key else None, int(value))


def checked_limits(usd: object, tokens: object) -> dict[str, int | None]:
    """By unit, in the ledger's whole numbers. With neither amount, each is `None`, which clears it."""
    given: dict[str, int | None] = {
        UNITS[unit]: to_units(unit, checks.amount(UNITS[unit], amount, whole=unit == TOKENS))
        for unit, amount in enumerate((usd, tokens))
        if amount is not None
    }
    return given or dict.fromkeys(UNITS)


def set_limits(store: Store, budget: str, key: BudgetKey, amounts: Mapping[str, int | None]) -> Controls:
    """`amounts` come from `checked_limits`. Returns what was set."""
    key = tuple(map(as_listed, key)) if isinstance(key, tuple) else as_listed(key)
    whose = "" if key is None else f",{stored_key(key)}"
    values = {
        f'{_LIMIT}[{json.dumps(budget)},"{unit}"{whose}]': "" if amount is None else str(amount)
        for unit, amount in amounts.items()
    }
    store.set_controls(values, {})
    return values


def described(labels: Mapping[str, str]) -> str:
    pairs = " and ".join(f"{name} {value[:80]!r}" for name, value in labels.items())
    return f"calls with {pairs}" if pairs else "all calls"


def checked_pause(labels: Mapping[str, object]) -> dict[str, str]:
    if len(labels) > MOST_LABELS:
        raise ValueError(f"a pause can name {MOST_LABELS} labels, not {len(labels)}")
    checked = {}
    for name in sorted(labels):
        if (value := bounded(as_listed(checked_key(checked_name("pause", name), labels[name])))) is None:
            raise TypeError(f"{name} is None, and a pause cannot pick the calls that lack a label")
        checked[name] = value
    return checked


def set_paused(store: Store, labels: dict[str, str], is_paused: bool) -> bool:
    """`labels` come from `checked_pause`. False if it was so already."""
    while True:
        before = Pauses.read(store)
        after = [(pause.labels, int(pause.since.timestamp())) for pause in before.all if pause.labels != labels]
        if is_paused == (len(after) < len(before.all)):
            return False
        if is_paused:
            if len(after) >= MOST_PAUSES:
                raise ValueError(f"there are {MOST_PAUSES:,} pauses already. To shut more out, set their limits to 0")
            after.append((labels, int(time.time())))
        values = {_PAUSES: json.dumps(after), _PAUSES_VERSION: os.urandom(8).hex()}
        with suppress(Outdated):  # another operator was quicker
            store.set_controls(values, before.assumed)
            return True
