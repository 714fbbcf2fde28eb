"""The budgets in force: which accounts a call falls under, with what limits, and their balances."""

from __future__ import annotations

import heapq
import logging
import time
from collections.abc import Callable, Sequence
from itertools import starmap, zip_longest
from typing import TYPE_CHECKING

from msgspec import Struct

from ..faults import contained, log_once
from ..pricing.cost import LIST, Bill
from ..stop import Stop
from . import history
from .budgets import Balance, Budget, BudgetKey, Notice, Window, balance_of, shown_key, stored_key, window_at
from .caps import Cap
from .controls import Pause, limit_names
from .labels import PROVIDER, Keys
from .ledger import Ledger
from .line import line
from .notices import Notices
from .stores.base import REFUSED, Account, Claim, Controls, Entry, Lease, Level, Mark, Sums
from .units import TOKENS, UNITS, USD, Amounts

if TYPE_CHECKING:
    from ..engine.inputs import Endpoint
    from ..runs.state import RunState

MOST_GAUGED_KEYS = 100
_URGENT_TOKENS = 256
"""A stream that has used this many since it last did so tells other processes without waiting for a tick."""
_GAUGES_FRESH_SECONDS = 0.25  # several gauges are read in one collection


class Tab(Struct, eq=False):
    """One call's side in the ledger: the budgets that it falls under, and its hold on those."""

    ledger: Ledger
    strict: bool
    keys: Keys | None
    """For history, unless a gateway writes that."""
    caps: list[Cap]
    pause: Pause | None
    assumed: Controls
    """The controls that those two follow from, for its hold to confirm."""
    _id: str = ""
    _labels: str | None = None
    _tokens_when_urgent: int = 0

    def known_levels(self) -> list[Level]:
        return [self.ledger.local_level(_account_of(cap)) for cap in self.caps]

    def is_overbooked(self) -> bool:
        return any(self.ledger.is_overbooked(_account_of(cap)) for cap in self.caps)

    def look_up(self) -> list[Level]:
        """A hold that cannot be granted is answered with the levels, in one step."""
        claims = [Claim(_account_of(cap), cap.limit, 0, -1) for cap in self.caps]
        if not claims:
            return []
        return self.ledger.hold(Lease(self.ledger.new_id(), claims), self.strict, self.assumed) or []

    def hold(
        self, amounts: Amounts, firm: Amounts | None, ceilings: Sequence[int], if_lost: tuple[str, int, int, int]
    ) -> list[Level] | None:
        """As `Ledger.hold`. `if_lost` is a model, nano-dollars, input and output."""
        model, nano, prompt, output = if_lost
        self._id = self.ledger.new_id()
        lease = self._lease(amounts, firm, ceilings, model, Sums(nano, nano, 1, input=prompt, output=output))
        return self.ledger.hold(lease, self.strict, self.assumed)

    def rewrite(self, amounts: Amounts, firm: Amounts | None, so_far: Bill) -> None:
        is_urgent = False
        if firm is not None and firm[TOKENS] > self._tokens_when_urgent + _URGENT_TOKENS:
            is_urgent, self._tokens_when_urgent = self.ledger.store.blocks, firm[TOKENS]
        model, sums = history.by_model(so_far)[-1]
        used = sums._replace(nano=so_far.nano, estimated=so_far.nano)
        self.ledger.rewrite(self._lease(amounts, firm, (), model, used), is_urgent)

    def charge(self, cost: Amounts, paid: Bill | None) -> None:
        """No I/O: `write` does that."""
        claims = []
        for cap in self.caps:
            estimated = None if paid is None or paid.basis == LIST else cost[cap.unit]
            claims.append(Claim(_account_of(cap), cap.limit, cost[cap.unit], estimated=estimated))
        self.ledger.charge(self._id, claims, (paid and self._entries(paid)) or ())

    def write(self) -> None:
        self.ledger.write()
        line.wake(self.caps)

    def refuse(self, cap: Cap) -> int:
        """Note that a budget had no room. Returns how much of what it has spent is only held for batches."""
        if not cap.broken:
            self.ledger.mark(Mark(_account_of(cap), REFUSED, cap.limit))
            self.ledger.write()
        return self.ledger.own_level(_account_of(cap)).batched

    def _lease(self, amounts: Amounts, firm: Amounts | None, ceilings: Sequence[int], model: str, used: Sums) -> Lease:
        if_lapsed, claims = (used.nano, used.tokens), []
        for cap, ceiling in zip_longest(self.caps, ceilings):
            unit = cap.unit
            claims.append(
                Claim(
                    _account_of(cap), cap.limit, amounts[unit], ceiling, if_lapsed[unit], firm[unit] if firm else None
                )
            )
        return Lease(self._id, claims, self._entry(model, used))

    @contained
    def _entries(self, paid: Bill) -> list[Entry]:
        return list(filter(None, starmap(self._entry, history.by_model(paid))))

    def _entry(self, model: str, sums: Sums) -> Entry | None:
        if self.keys is None:
            return None
        if self._labels is None:
            self._labels = history.members(self.keys)
        return history.entry(self._labels, model, sums)


def _account_of(cap: Cap) -> Account:
    assert isinstance(cap.account, Account)
    return cap.account


class Accounts:
    def __init__(
        self,
        budgets: Sequence[Budget],
        ledger: Ledger,
        strict: bool,
        on_notice: Callable[[Notice], object] | None,
        webhook: str | None,
    ) -> None:
        self.budgets = {budget.name: budget for budget in budgets}
        self.ledger = ledger
        self.strict = strict
        """Whether calls are refused while the store is down."""
        self._gateway: tuple[str, int] | None = None
        self._gateways_accounts: frozenset[tuple[str, str]] = frozenset()
        self._pairs = [(budget, unit) for budget in budgets for unit in budget.units]
        self._windows: dict[tuple[str, int, int], tuple[Window, str]] = {}
        self._gauged: tuple[float, int, list[Balance]] = (0, -1, [])
        notices = Notices(self.budgets, ledger, on_notice, webhook)
        ledger.on_charged, ledger.on_first_mark = contained(notices.review), contained(notices.send)

    def share_with(self, gateway: tuple[str, int], accounts: frozenset[tuple[str, str]]) -> None:
        """That gateway charges these accounts, and writes history, for the calls that pass through it."""
        self._gateway, self._gateways_accounts = gateway, accounts

    def open_tab(self, run: RunState | None, endpoint: Endpoint) -> Tab:
        """It asks the store only if the call seems paused, to see whether it still is."""
        controls, keys = self.ledger.controls, (run.keys if run else {}) | {PROVIDER: endpoint.billed_by()}
        if controls.pauses.matching(keys, run):
            self.ledger.refresh_controls(list(controls.pauses.assumed))
        pauses, caps = controls.pauses, []
        assumed = dict(pauses.assumed)
        is_behind_gateway = self._gateway is not None and self._gateway == endpoint.server()
        for budget, unit in self._pairs:
            key = budget.key(keys)
            if is_behind_gateway and (budget.name, stored_key(key)) in self._gateways_accounts:
                continue
            if cap := self._cap(budget, unit, key, assumed):
                caps.append(cap)
        pause = pauses.matching(keys, run)
        return Tab(self.ledger, self.strict, None if is_behind_gateway else keys, caps, pause, assumed)

    def note_refusal(self, stop: Stop, cap: Cap | None) -> None:
        """It counts only if a budget had no room. No I/O: the ledger's `write` does that."""
        if stop.reason == "budget" and cap is not None and isinstance(cap.account, Account) and not cap.broken:
            self.ledger.mark(Mark(cap.account, REFUSED, cap.limit))

    def charge(self, keys: Keys, nano: int, what: str) -> Callable[[], object]:
        """Queue a cost that had no hold, or a refund. Returns what writes it, which may block."""
        claims = []
        for budget in self.budgets.values():
            if USD in budget.units and (cap := self._cap(budget, USD, budget.key(keys), {})):
                claims.append(Claim(_account_of(cap), cap.limit, nano))
        self.ledger.charge("", claims, [history.entry(history.members(keys | {"fee": what}), None, Sums(nano))])

        @contained
        def write() -> None:
            # No hold has confirmed the limits, and a notice must go by the right ones.
            self.ledger.refresh_controls([name for claim in claims for name in limit_names(claim.account)])
            self.ledger.write()

        return write

    def budget(self, name: str) -> Budget:
        if name not in self.budgets:
            raise KeyError(f"there is no budget named {name!r}; instrument() was given {list(self.budgets)}")
        return self.budgets[name]

    def balance(self, name: str, key: object, unit: str | None) -> Balance:
        budget = self.budget(name)
        index, checked = budget.checked_unit(unit), budget.checked_key(key)
        _, account = self._account(budget, index, checked, budget.first_day(checked))
        level = self.ledger.read(account)
        self.ledger.refresh_controls(limit_names(account))
        limit = self.ledger.controls.limit(account)
        if limit is None:
            try:
                limit = budget.limit(index, checked)
            except Exception:  # its calls are refused
                limit = 0
        return balance_of(account, level, limit)

    def fullest(self) -> list[Balance]:
        """What the gauges show."""
        read_at, changes, balances = self._gauged
        if changes != self.ledger.changes or time.monotonic() - read_at > _GAUGES_FRESH_SECONDS:
            changes = self.ledger.changes
            balances = [balance for budget, unit in self._pairs for balance in self._fullest(budget, unit)]
            self._gauged = time.monotonic(), changes, balances
        return balances

    def _fullest(self, budget: Budget, unit: int) -> list[Balance]:
        days = range(1, 32) if callable(budget.starts_on) else [budget.starts_on]
        by_key = {}
        for _, keyless in sorted({self._account(budget, unit, None, day) for day in days}, key=lambda pair: pair[0]):
            for account, level in self.ledger.fullest(keyless.group, keyless.expires, MOST_GAUGED_KEYS):
                by_key[account.key] = account, level  # a key whose day has changed shows its later window
        found = heapq.nlargest(MOST_GAUGED_KEYS, by_key.values(), key=lambda pair: pair[1].spent / (pair[1].limit or 1))
        is_fixed = not callable(getattr(budget, UNITS[unit]))
        if not found and is_fixed and budget.per is None and len(days) == 1 and not self.ledger.down:
            found = [(keyless, Level())]
        self.ledger.refresh_controls(list({name for account, _ in found for name in limit_names(account)}))
        balances = []
        for account, level in found:
            limit = self.ledger.controls.limit(account)
            if limit is None:
                limit = budget.limit(unit, None) if is_fixed else level.limit
            balances.append(balance_of(account, level, limit))
        return balances

    def _cap(self, budget: Budget, unit: int, key: BudgetKey, assumed: dict[str, str]) -> Cap | None:
        """`None` where the budget does not apply. The controls that it goes by are added to `assumed`."""
        first_day, broken = 1, None
        try:
            if not budget.applies_to(key):
                return None
            first_day = budget.first_day(key)
        except Exception as error:
            broken = _broken(budget, "when= or starts_on=", error)
        window, account = self._account(budget, unit, key, first_day)
        stored = self.ledger.controls.assume_limit(account, assumed)
        try:
            limit = budget.limit(unit, key) if stored is None else stored
        except Exception as error:
            broken = _broken(budget, "amount", error)
        return Cap(
            unit,
            0 if broken else limit,
            account,
            window=window,
            key=shown_key(key),
            broken=broken,
            is_stored=stored is not None,
            lacks=budget.missing_from(key),
        )

    def _account(self, budget: Budget, unit: int, key: BudgetKey, first_day: int) -> tuple[Window, Account]:
        now = time.time()
        known = self._windows.get((budget.name, unit, first_day))
        if known is None or not known[0].holds(now):
            window = window_at(budget, unit, now, first_day)
            known = self._windows[budget.name, unit, first_day] = window, window.group
        window, group = known
        return window, Account(group, stored_key(key), window.expires)


def _broken(budget: Budget, which: str, error: Exception) -> str:
    what = f"{which} function failed with {type(error).__name__}"
    log_once((budget.name, what), logging.ERROR, "In budget %r, the %s, so those calls are refused.", budget.name, what)
    return what
