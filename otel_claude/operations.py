"""The public functions that read and steer the ledger of the current `instrument()` call."""

from __future__ import annotations

import time
from collections.abc import Iterable
from decimal import Decimal
from numbers import Real
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal

from . import background
from .context import origin
from .engine.reports import ChargeReport
from .engine.setup import installed
from .faults import log
from .ledger import controls, holds
from .ledger.budgets import Balance, BudgetKey, checked_budget_key
from .ledger.labels import LONGEST_VALUE, Key
from .ledger.units import USD, to_units
from .offload import in_background
from .times import When

if TYPE_CHECKING:
    from .ledger.accounts import Accounts

_LARGEST_CHARGE = 1_000_000


def balance(name: str, key: BudgetKey = None, *, unit: Literal["usd", "tokens"] | None = None) -> Balance:
    """A budget's account in the current window. A budget with both amounts gives dollars unless `unit` says not."""
    accounts = installed.active.accounts if installed.active else None
    if accounts is None:
        raise KeyError(f"there is no budget named {name!r}: instrument() has been given none")
    background.catch_up()
    return accounts.balance(name, key, unit)


def set_limit(
    name: str, key: BudgetKey | EllipsisType = ..., *, usd: float | None = None, tokens: int | None = None
) -> None:
    """Keep a limit in the store, where it wins over the code's in every process and window until it is cleared.

    With no key, it is for every key that has none of its own there. With neither amount, it clears both.
    Raises `StoreError` if the store is down.
    """
    accounts, amounts = _accounts("set_limit"), controls.checked_limits(usd, tokens)
    if not isinstance(name, str):
        raise TypeError(f"a budget's name must be text, not a {type(name).__name__}")
    if key is None:  # a tenant that a lookup failed to find must not stand for all of them
        raise TypeError("key is None. To mean every key, or a budget that has none, give no key")
    key = None if key is ... else checked_budget_key(key)
    if accounts.budgets:  # a program that only steers the store need not declare them
        budget = accounts.budget(name)
        budget.checked_key(key)
        for unit, amount in amounts.items():
            budget.checked_unit(None if amount is None else unit)
    ledger = accounts.ledger
    ledger.controls.learn(controls.set_limits(ledger.store, name, key, amounts), ledger.store)
    ledger.changes += 1


def pause(**labels: Key) -> bool:
    """Refuse the calls that have all of these labels, or with none, every call, in every process.

    `run_id=` picks one run, with those inside it. Matching streams end too, where that stops their bill.
    False if that pause was in force already. Raises `StoreError` if the store is down.
    """
    return _set_paused("pause", labels, True)


def resume(**labels: Key) -> bool:
    """Lift the pause that has exactly these labels. False if there was none."""
    return _set_paused("resume", labels, False)


def spend(
    *,
    since: When | None = None,
    until: When | None = None,
    by: str | Iterable[str] = ("tenant", "model"),
    timezone: str | None = None,
) -> list[dict[str, Any]]:
    """What every process has spent, the largest first: a dict for each group, with its labels, `usd` and counts.

    Args:
        since: A date, a datetime at midnight, an age as a timedelta, or text such as `"2027-01-31"` or `"10m"`.
            Only an age is rounded. Default: the month's start.
        until: The same, and not included.
        by: Any of `tenant`, `agent`, `model`, `provider`, `day`, `service_tier`, `fee` and your own labels.
        timezone: Where days begin: UTC, or a zone that a budget or `instrument(timezones=)` names.
    """
    from .ledger import history

    accounts, names = _accounts("spend"), history.checked_by(by)
    ledger = accounts.ledger
    background.catch_up()
    ledger.recover()
    ledger.write()
    period = history.period(since, until, timezone, ledger.zones.shared_with(ledger.store))
    declared = {name for budget in accounts.budgets.values() for name in budget.missing_from(budget.key({}))}
    return history.spend(ledger.store, period, names, declared)


def charge(usd: float, what: str) -> None:
    """Add a cost that is not Claude's, such as a paid tool's, to the current run, its budgets and the history.

    The money has been spent, so this is never refused. The next call is, if a cap has been used up.
    A negative amount is a refund. It comes off the history and the budgets, and leaves the run as it is.
    """
    if isinstance(usd, bool) or not isinstance(usd, Real | Decimal):
        raise TypeError(f"usd must be a number, not {type(usd).__name__} ({usd!r:.40})")
    if not abs(float(usd)) <= _LARGEST_CHARGE:
        raise ValueError(f"usd must be from -{_LARGEST_CHARGE:,} to {_LARGEST_CHARGE:,} for one charge, not {usd!r}")
    if not isinstance(what, str) or not 0 < len(what) <= LONGEST_VALUE:
        raise ValueError(f"what must be a name of 1 to {LONGEST_VALUE} characters, such as 'ocr', not {what!r:.40}")
    setup, place, nano = installed.active, origin(), to_units(USD, float(usd))
    if nano >= 0 and place.run is not None:
        holds.spend(place.run.lineage, (nano, 0))
    if setup is not None and setup.accounts is not None:
        background.start()
        write = setup.accounts.charge(place.run.keys if place.run else {}, nano, what)
        in_background(write) if place.caller.task and setup.accounts.ledger.store.blocks else write()
    elif nano < 0:
        log.warning("A refund of $%s is not kept: it needs instrument() with budgets= or store=.", -usd)
    if nano >= 0 and setup is not None:
        totals = place.run.totals(setup.keeps_record) if place.run else None
        setup.observer.charged(ChargeReport(totals, what, nano, time.time_ns()))


def _set_paused(function: str, labels: dict[str, Key], is_paused: bool) -> bool:
    ledger = _accounts(function).ledger
    has_changed = controls.set_paused(ledger.store, controls.checked_pause(labels), is_paused)
    ledger.controls.pauses = controls.Pauses.read(ledger.store)
    return has_changed


def _accounts(function: str) -> Accounts:
    accounts = installed.active.accounts if installed.active else None
    if accounts is None:
        raise RuntimeError(f"{function}() needs the ledger: call instrument() with budgets= or store= first")
    return accounts
