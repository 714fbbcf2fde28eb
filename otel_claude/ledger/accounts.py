"""The budgets in force: which accounts a call falls under, with what limits, and their balances."""

from __future__ import annotations

import copy
import heapq
import logging
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..faults import contained, log_once
from ..stop import Stop
from . import history
from .budgets import Balance, Budget, BudgetKey, Window, balance_of, shown_key, stored_key, window_at
from .caps import Cap
from .controls import Pause, limit_names, stored_limit
from .labels import Keys
from .ledger import Ledger
from .notices import Notice, Notices
from .stores.base import REFUSED, Account, Claim, Controls, Lease, Level, Mark, Sums
from .units import UNITS, USD
from .webhook import Webhook

if TYPE_CHECKING:
    from ..runs.state import RunState

MOST_GAUGED_KEYS = 100
_GAUGES_FRESH_SECONDS = 0.25  # several gauges are read in one collection


class Terms(NamedTuple):
    """What the ledger has to say of one call."""

    caps: list[Cap]
    pause: Pause | None
    assumed: Controls
    """The controls that those two follow from, for its hold to confirm."""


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
        self.gateway: tuple[str, int] | None = None
        """One that charges this store for the calls that pass through it."""
        self.is_behind_gateway = False
        self._gateways_accounts: frozenset[tuple[str, str]] = frozenset()
        self._pairs = [(budget, unit) for budget in budgets for unit in budget.units]
        self._windows: dict[tuple[str, int, int], tuple[Window, str]] = {}
        self._gauged: tuple[float, int, list[Balance]] = (0, -1, [])
        notices = Notices(self.budgets, ledger, on_notice, None if webhook is None else Webhook(webhook))
        ledger.on_charged, ledger.on_first_mark = contained(notices.review), contained(notices.send)

    def share_with(self, gateway: tuple[str, int], accounts: frozenset[tuple[str, str]]) -> None:
        """Set `behind_gateway` to what is left for those calls: pauses, and the accounts that it does not charge."""
        self.gateway, self.behind_gateway = gateway, copy.copy(self)
        self.behind_gateway.is_behind_gateway, self.behind_gateway._gateways_accounts = True, accounts

    def terms(self, keys: Keys, run: RunState | None) -> Terms:
        """It asks the store only if the call seems paused, to see whether it still is."""
        controls = self.ledger.controls
        if controls.pauses.matching(keys, run):
            self.ledger.refresh_controls(list(controls.pauses.assumed))
        pauses, caps = controls.pauses, []
        assumed = dict(pauses.assumed)
        for budget, unit in self._pairs:
            key = budget.key(keys)
            if self.is_behind_gateway and (budget.name, stored_key(key)) in self._gateways_accounts:
                continue
            if cap := self._cap(budget, unit, key, assumed):
                caps.append(cap)
        return Terms(caps, pauses.matching(keys, run), assumed)

    def look_up(self, caps: Sequence[Any], assumed: Controls) -> list[Level]:
        """A hold that cannot be granted is answered with the levels, in one step."""
        claims = [Claim(cap.account, cap.limit, 0, -1) for cap in caps]
        if not claims:
            return []
        return self.ledger.hold(Lease(self.ledger.new_id(), claims), self.strict, assumed) or []

    def note_refusal(self, stop: Stop, cap: Cap | None) -> None:
        """It counts only if a budget had no room. No I/O: the ledger's `write` does that."""
        if stop.reason == "budget" and cap is not None and isinstance(cap.account, Account) and not cap.broken:
            self.ledger.mark(Mark(cap.account, REFUSED, cap.limit))

    def charge(self, keys: Keys, nano: int, what: str) -> Callable[[], object]:
        """Queue a cost that had no hold, or a refund. Returns what writes it, which may block."""
        claims = []
        for budget in self.budgets.values():
            if USD in budget.units and (cap := self._cap(budget, USD, budget.key(keys), {})):
                assert isinstance(cap.account, Account)
                claims.append(Claim(cap.account, cap.limit, nano))
        self.ledger.charge("", claims, [history.entry(history.members(keys | {"fee": what}), None, Sums(nano))])

        @contained
        def write() -> None:
            if claims:  # no hold has confirmed the limits, and a notice must go by the right ones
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
        limit = stored_limit(account, self.ledger.controls.limits(account))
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
        if found:
            self.ledger.refresh_controls(list({name for account, _ in found for name in limit_names(account)}))
        balances = []
        for account, level in found:
            limit = stored_limit(account, self.ledger.controls.limits(account))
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
        assumed.update(self.ledger.controls.limits(account))
        stored = stored_limit(account, assumed)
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
