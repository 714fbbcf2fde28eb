"""`otel-claude budgets`: the balances and limits in a store, without the application that wrote them."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from enum import StrEnum
from itertools import groupby
from typing import Annotated, Any, NamedTuple

import msgspec
import typer
from rich.console import RenderableType
from rich.text import Text

from ..ledger import controls
from ..ledger.budgets import (
    Balance,
    BudgetKey,
    KeyText,
    Window,
    balance_of,
    checked_budget_key,
    key_of,
    shown_key,
    stored_key,
)
from ..ledger.controls import Pauses, StoredLimit
from ..ledger.stores.base import Account, Controls, Level, Store
from ..ledger.units import UNITS, from_units
from . import pause
from .store import ConfigOption, StoreOption, checked_url, is_missing, no_ledger, opened, shown
from .terminal import NOTHING, dollars, escaped, fail, name, new_console, note, print_json, table, warn

app = typer.Typer(rich_markup_mode=None)
_TOP = 20
_KEYS_AS_HINTS = 5
_RED_FROM = 0.8

_Name = Annotated[str, typer.Argument(metavar="NAME", help="The budget.")]
_Key = Annotated[
    list[str] | None,
    typer.Option(metavar="TEXT", help="One key of a budget with per=. Repeat it for each part of a key of several."),
]
_SameStore = Annotated[str | None, typer.Option(metavar="URL", help="As for the list.")]


class Unit(StrEnum):
    usd = "usd"
    tokens = "tokens"


class _Listed(NamedTuple):
    account: Account
    balance: Balance
    limit_is_stored: bool


@app.callback(invoke_without_command=True)
def budgets(
    context: typer.Context,
    store: StoreOption = None,
    config: ConfigOption = None,
    budget: Annotated[str | None, typer.Option(metavar="NAME", help="Only this budget.")] = None,
    key: _Key = None,
    top: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=10**9, help=f"The fullest keys of each budget. Default: {_TOP}; in JSON, all."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """List the budgets' balances, set a limit, or reset a balance."""
    context.obj = store, config
    if (command := context.invoked_subcommand) is not None:
        if key or (budget, top, as_json) != (None, None, False):
            fail(f"only --store can come before `{command}`, or --config: see `budgets {command} --help`", 2)
        return
    url, most, wanted = checked_url(store, config), top or (None if as_json else _TOP), checked_budget_key(key or None)
    if is_missing(url):
        print_json([]) if as_json else print(escaped(no_ledger(url)))
        return
    rows: list[_Listed] = []
    is_cut = False
    with opened(url) as ledger:
        stored, pauses = ledger.controls(None), Pauses.read(ledger).all
        # Keys whose months begin on different days are in different windows of one budget.
        for _, windows in groupby(_current_windows(ledger, budget), lambda window: (window.budget, window.unit)):
            found: list[tuple[Account, Level]] = []
            for window in windows:
                found += _of_key(ledger, window, wanted) if key else ledger.fullest(window.group, most and most + 1)
            found.sort(key=lambda pair: pair[1].spent / pair[1].limit if pair[1].limit else 1, reverse=True)
            rows += [_listed(account, level, stored) for account, level in found[:most]]
            is_cut = is_cut or len(found) > len(found[:most])
    if as_json:
        print_json([_as_json(row) for row in rows])
        return
    if rows:
        _show(url, rows, most if is_cut else None)
    else:
        print(escaped(f"{shown(url)} has no {'such balance' if budget or key else 'balances'} in a current window."))
    listed = {control for row in rows for control in controls.limit_names(row.account)[:1]}
    others = controls.stored_limits({control: value for control, value in stored.items() if control not in listed})
    _show_limits(
        [one for one in others if budget in (None, one.budget) and (not key or one.key in (None, wanted))], top
    )
    for line in pause.lines(pauses):
        print(line)


@app.command("set")
def set_limit(
    context: typer.Context,
    budget: _Name,
    key: _Key = None,
    usd: Annotated[float | None, typer.Option(metavar="DOLLARS", help="The new limit.")] = None,
    tokens: Annotated[int | None, typer.Option(metavar="N", help="The same, for a budget of tokens.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Go back to the limit in the code.")] = False,
    store: _SameStore = None,
    config: ConfigOption = None,
) -> None:
    """Keep a limit in the store, where it wins over the code's in every window until it is cleared.

    Without --key it is for every key that has no limit of its own in the store.
    """
    if clear == (usd is not None or tokens is not None):
        fail("give a limit with --usd or --tokens, or else --clear", 2)
    try:
        amounts = controls.checked_limits(usd, tokens)
    except ValueError as error:
        fail(f"--{error}", 2)
    url, wanted = _url(context, store, config), checked_budget_key(key or None)
    with opened(url) as ledger:
        windows = _current_windows(ledger, None)
        for unit in () if clear else amounts:
            if not (own := [window for window in windows if (window.budget, window.unit) == (budget, unit)]):
                warn(f"no call has used a budget {budget!r} in {unit} in this window. The store has {_names(windows)}.")
            elif key and not any(_of_key(ledger, window, wanted) for window in own):
                _check_shape(ledger, own[0], wanted)
                warn(f"no call has used the key {wanted!r} of budget {budget!r} in this window.")
        controls.set_limits(ledger, budget, wanted, amounts)
    limits = " and ".join(
        _in_words(unit, amount) for unit, amount in (("usd", usd), ("tokens", tokens)) if amount is not None
    )
    whose = f"for {wanted!r}" if key else "for every key without one of its own"
    outcome = "has no limit in the store" if clear else f"has a limit of {limits}"
    print(escaped(f"Budget {budget!r} in {shown(url)} now {outcome} {whose}."))


@app.command()
def reset(
    context: typer.Context,
    budget: _Name,
    key: _Key = None,
    unit: Annotated[Unit | None, typer.Option(help="For a budget with two amounts. Default: both.")] = None,
    store: _SameStore = None,
    config: ConfigOption = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the balances as they were, in JSON.")] = False,
) -> None:
    """Forget what one account has spent in its current window. Its history stays.

    Calls in flight keep their holds, and are charged when they end.
    """
    url, wanted = _url(context, store, config), checked_budget_key(key or None)
    with opened(url) as ledger:
        windows = [window for window in _current_windows(ledger, budget) if unit in (None, window.unit)]
        stored = ledger.controls(None)
        found = [_listed(*pair, stored) for window in windows for pair in _of_key(ledger, window, wanted)]
        if not found:
            fail(_why_not_found(ledger, url, budget, windows, wanted))
        spent = " and ".join(_in_words(row.balance.unit, row.balance.spent) for row in found)
        what = f"{spent} of budget {budget!r}{f' for {wanted!r}' if key else ''} in {escaped(shown(url))}"
        if not yes:
            print(f"This forgets {what}.", file=sys.stderr)
            if not typer.confirm("Reset it?", err=True):
                fail("nothing was reset. In a script, pass --yes.")
        for row in found:
            ledger.reset(row.account)
    print_json([_as_json(row) for row in found]) if as_json else print(f"Reset: forgot {what}.")


def _url(context: typer.Context, store: str | None, config: str | None) -> str:
    """The options may come before the subcommand or after it."""
    store_before, config_before = context.obj
    return checked_url(store_before if store is None else store, config or config_before)


def _check_shape(store: Store, window: Window, key: BudgetKey) -> None:
    """A limit for a key with the wrong number of parts would never apply."""
    used = _fullest_keys(store, window)
    wanted, *lengths = (len(one) if isinstance(one, tuple) else 1 for one in (key, *used))
    if used and wanted not in lengths:
        fail(f"budget {window.budget!r} has keys such as {used[0]!r}, so give --key once for each part", 2)


def _fullest_keys(store: Store, window: Window) -> list[KeyText]:
    keys = (key_of(account.key) for account, _ in store.fullest(window.group, _KEYS_AS_HINTS))
    return [key for key in keys if key is not None]


def _current_windows(store: Store, budget: str | None) -> list[Window]:
    now, windows = time.time(), map(Window.named, store.groups())
    current = [window for window in windows if window.holds(now) and budget in (None, window.budget)]
    return sorted(current, key=lambda window: (window.budget, window.unit != "usd", window.start))


def _of_key(store: Store, window: Window, key: BudgetKey) -> list[tuple[Account, Level]]:
    """Empty for a key that the store does not know, which it reads as all zeros."""
    account = Account(window.group, stored_key(key), window.expires)
    level = store.read(account)
    return [] if level == Level() else [(account, level)]


def _listed(account: Account, level: Level, stored: Controls) -> _Listed:
    limit = controls.stored_limit(account, stored)
    return _Listed(account, balance_of(account, level, level.limit if limit is None else limit), limit is not None)


def _as_json(row: _Listed) -> dict[str, Any]:
    return {**msgspec.to_builtins(row.balance), "limit_is_stored": row.limit_is_stored}


def _names(windows: Sequence[Window]) -> str:
    return ", ".join(dict.fromkeys(f"{window.budget!r} in {window.unit}" for window in windows)) or "nothing"


def _why_not_found(store: Store, url: str, budget: str, windows: Sequence[Window], key: BudgetKey) -> str:
    if not windows:
        known = _names(_current_windows(store, None))
        return f"{shown(url)} has no such balance of budget {budget!r} in a current window. It has {known}."
    if not (keys := _fullest_keys(store, windows[0])):
        return f"budget {budget!r} has no keys: leave out --key."
    problem = "needs --key" if key is None else f"has no key {key!r}"
    return f"budget {budget!r} {problem}. Its fullest are {', '.join(map(repr, keys))}."


def _amount(unit: str, amount: float) -> str:
    return dollars(amount) if unit == "usd" else f"{amount:,.0f}"


def _in_words(unit: str, amount: float) -> str:
    return _amount(unit, amount) + " tokens" * (unit == "tokens")


def _show(url: str, rows: Sequence[_Listed], cut_at: int | None) -> None:
    console, balances = new_console(), [row.balance for row in rows]
    headings = ["Budget", "Key", "Spent>", "Held>", "Limit>", "Used>", "Resets, UTC>", "Refused>"]
    width = len(headings) - (not any(balance.refused for balance in balances))
    console.print(note(escaped(f"Balances in {shown(url)}")), soft_wrap=True)
    console.print(table(headings[:width], (_cells(row)[:width] for row in rows)))
    if any(balance.unit == "tokens" for balance in balances):
        console.print(note("Amounts with no $ are tokens."))
    if any(balance.estimated for balance in balances):
        console.print(note("* Includes the holds of dead workers or unread batches: see `estimated` in --json."))
    if any(row.limit_is_stored for row in rows):
        console.print(note("+ Set in the store, in place of the code's limit."))
    if cut_at is not None:
        console.print(note(f"Only the fullest {cut_at} keys of a budget are shown: see --top, --key or --json."))


def _cells(row: _Listed) -> list[RenderableType]:
    balance = row.balance
    unit, limit = balance.unit, balance.limit
    used = None if limit is None else balance.spent / limit if limit else 1
    return [
        name(balance.budget),
        name(shown_key(balance.key), NOTHING),
        _amount(unit, balance.spent) + "*" * bool(balance.estimated),
        _amount(unit, balance.held),
        ("none" if limit is None else _amount(unit, limit)) + "+" * row.limit_is_stored,
        NOTHING if used is None else Text(f"{used:.0%}", "red" if used >= _RED_FROM else ""),
        "never" if balance.resets_at is None else f"{balance.resets_at:%b %d %H:%M}",
        Text(f"{balance.refused:,}", "red") if balance.refused else NOTHING,
    ]


def _show_limits(limits: list[StoredLimit], top: int | None) -> None:
    """Those in the store that no row shows as its own."""
    limits.sort(key=lambda one: (one.key is not None, one.budget, shown_key(one.key) or ""))
    for one in limits[: top or _TOP]:
        amount = _in_words(one.unit, from_units(UNITS.index(one.unit), one.amount))
        whose = "every key without its own" if one.key is None else repr(one.key)
        print(escaped(f"Set in the store: {amount} of budget {one.budget!r} for {whose}."))
    if len(limits) > (top or _TOP):
        print(f"And {len(limits) - (top or _TOP):,} more limits: see --top or --key.")
