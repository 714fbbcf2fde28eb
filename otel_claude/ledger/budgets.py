"""Budgets: ceilings that span runs and processes, and the ledger accounts that they are kept in."""

from __future__ import annotations

import calendar
import inspect
import json
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any, Literal, NamedTuple, get_args

from .. import checks
from .labels import Key, Keys, as_json, checked_key, checked_name, key_text
from .stores.base import DAY, HOUR, MINUTE, Account, Level
from .units import TOKENS, UNITS, UNLIMITED, USD, from_units, to_units
from .zones import midnight, zone_named

Amount = float | Callable[[Any], float | None]
BudgetKey = Key | tuple[Key, ...]
KeyText = str | tuple[str | None, ...] | None
WindowName = Literal["minute", "hour", "day", "week", "month", "total"]

_LONGEST_NAME = 200
_MOST_PER, _MOST_THRESHOLDS = 8, 20


@dataclass(frozen=True)
class Budget:
    """A ceiling for each `window` and each value of `per`. Calls that lack that key share one allowance.

    `per` is `"tenant"`, `"session"`, `"agent"` or a label of your own. With several, the key is a tuple.
    `warn_at` has the shares of the limit that each earn a notice. `starts_on` is the day on which a month begins.

    `when` is a function of the key, which is `None` for those calls. Where it is false, the budget neither counts nor
    caps the call. An amount and `starts_on` may be such functions too. An amount of `None` counts, and does not cap.
    Each is called before every request, so it should be quick. If one raises, the call is refused.
    """

    name: str
    _: KW_ONLY
    usd: Amount | None = None
    tokens: Amount | None = None
    window: WindowName = "day"
    per: str | tuple[str, ...] | None = None
    timezone: str = "UTC"
    warn_at: tuple[float, ...] = (0.8,)
    when: Callable[[Any], object] | None = None
    starts_on: int | Callable[[Any], int | None] = 1

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not 0 < len(self.name) <= _LONGEST_NAME:
            raise ValueError(f"a Budget's name must be text of 1 to {_LONGEST_NAME} characters, not {self.name!r:.40}")
        if self.usd is None and self.tokens is None:
            raise ValueError(f"Budget {self.name!r} needs usd= or tokens=")
        for unit in self.units:
            if not callable(amount := getattr(self, UNITS[unit])):
                self.__dict__[UNITS[unit]] = checks.amount(f"Budget.{UNITS[unit]}", amount, whole=unit == TOKENS)
        for field in (*UNITS, "when", "starts_on"):
            given = getattr(self, field)
            if inspect.iscoroutinefunction(given) or inspect.iscoroutinefunction(type(given).__call__):
                raise TypeError(
                    f"Budget.{field} cannot be an async function, since sync calls need it too."
                    " Read from a cache that your async code fills, or keep the limits in the store with set_limit()"
                )
        if self.when is not None and not callable(self.when):
            raise TypeError(f"Budget.when must be a function of the key, not {self.when!r:.40}")
        checks.choice("Budget.window", self.window, *get_args(WindowName))
        if not callable(self.starts_on):
            self.__dict__["starts_on"] = _checked_day(self.starts_on)
        if self.starts_on != 1 and self.window != "month":
            raise ValueError(f"Budget.starts_on is a day of the month, so it needs window='month', not {self.window!r}")
        self.__dict__.update(per=_checked_per(self.per), warn_at=_checked_thresholds(self.warn_at))
        zone_named("Budget.timezone", self.timezone)

    @property
    def units(self) -> tuple[int, ...]:
        return (TOKENS,) if self.usd is None else (USD,) if self.tokens is None else (USD, TOKENS)

    def key(self, keys: Keys) -> BudgetKey:
        """That of a call with these labels."""
        return tuple(map(keys.get, self.per)) if isinstance(self.per, tuple) else keys.get(self.per or "")

    def applies_to(self, key: BudgetKey) -> bool:
        """Raises whatever the user's function does."""
        return self.when is None or bool(self.when(key))

    def first_day(self, key: BudgetKey) -> int:
        """Of that key's month. Raises whatever the user's function does."""
        if not callable(self.starts_on):
            return self.starts_on
        day = self.starts_on(key)
        return 1 if day is None else _checked_day(day)

    def missing_from(self, key: BudgetKey) -> tuple[str, ...]:
        """The labels that a call with this key lacks."""
        if isinstance(self.per, tuple) and isinstance(key, tuple):
            return tuple(name for name, part in zip(self.per, key, strict=True) if part is None)
        return (self.per,) if isinstance(self.per, str) and key is None else ()

    def checked_key(self, key: object) -> BudgetKey:
        key = checked_budget_key(key)
        if key is not None and self.per is None:
            raise ValueError(f"budget {self.name!r} has no per=, so it has no key {key!r:.40}")
        wanted, given = (len(one) if isinstance(one, tuple) else 1 for one in (self.per, key))
        if key is not None and wanted != given:
            shape = f"a tuple of {wanted}" if wanted > 1 else "one value"
            raise ValueError(f"budget {self.name!r} is per {self.per!r}, so its key is {shape}, not {key!r:.80}")
        return key

    def checked_unit(self, unit: str | None) -> int:
        """By default, the first that it has."""
        units = [UNITS[known] for known in self.units]
        if unit is not None and unit not in units:
            raise ValueError(f"budget {self.name!r} counts {' and '.join(units)}, not {unit!r}")
        return UNITS.index(unit or units[0])

    def limit(self, unit: int, key: BudgetKey) -> int:
        """The amount for `key` in the ledger's units. Raises whatever the user's function does."""
        amount = self.usd if unit == USD else self.tokens
        if callable(amount) and (amount := amount(key)) is not None:
            amount = checks.amount(f"the amount of Budget {self.name!r}", amount)
        return to_units(unit, amount)


class Window(NamedTuple):
    """One budget's accounts in one unit over one span of time. As JSON, it names them in the store."""

    budget: str
    unit: str
    start: int
    end: int | None

    @classmethod
    def named(cls, group: str) -> Window:
        return cls(*json.loads(group))

    @property
    def group(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @property
    def resets_at(self) -> datetime | None:
        return None if self.end is None else datetime.fromtimestamp(self.end, UTC)

    def holds(self, now: float) -> bool:
        return self.end is None or self.start <= now < self.end

    @property
    def expires(self) -> int:
        """When the store may forget it; 0 for never."""
        return 0 if self.end is None else self.end + min(2 * DAY, 60 * (self.end - self.start))


@dataclass(frozen=True)
class Balance:
    """One account of a budget in its current window, in dollars or tokens as `unit` says."""

    budget: str
    key: KeyText
    unit: str
    spent: float
    held: float
    limit: float | None
    resets_at: datetime | None
    estimated: float
    """The part of `spent` that is the holds of workers that died, or of batches that nobody read."""
    refused: int = 0
    """How many calls it has refused in this window."""


@dataclass(frozen=True, kw_only=True)
class Notice(Balance):
    """An account's balance, and why it is being told of."""

    kind: Literal["threshold", "refused"]
    threshold: float | None
    """The share of the limit that was passed, if that is the kind."""
    text: str


def balance_of(account: Account, level: Level, limit: int) -> Balance:
    window = Window.named(account.group)
    unit = UNITS.index(window.unit)
    spent, held = from_units(unit, level.spent), from_units(unit, level.held)
    estimated = from_units(unit, min(level.estimated, level.spent))  # a refund lowers only what is spent
    most = None if limit >= UNLIMITED else from_units(unit, limit)
    key = key_of(account.key)
    return Balance(window.budget, key, window.unit, spent, held, most, window.resets_at, estimated, level.refused)


def checked_budget_key(key: object) -> BudgetKey:
    if not isinstance(key, tuple | list) or not key:
        return checked_key("key", key)
    parts = tuple(checked_key("each part of a key", part) for part in key)
    return parts if len(parts) > 1 else parts[0]


def stored_key(key: BudgetKey) -> str:
    """As JSON. It is ASCII, bounded, and different for any two keys."""
    return f"[{','.join(map(as_json, key))}]" if isinstance(key, tuple) else as_json(key)


def key_of(stored: str) -> KeyText:
    key = json.loads(stored)
    return tuple(key) if isinstance(key, list) else key


def shown_key(key: BudgetKey) -> str | None:
    """For a message, a table or a gauge."""
    return " / ".join(key_text(part) or "" for part in key) if isinstance(key, tuple) else key_text(key)


def window_at(budget: Budget, unit: int, now: float, first_day: int = 1) -> Window:
    if budget.window == "total":
        return Window(budget.name, UNITS[unit], 0, None)
    zone = zone_named("Budget.timezone", budget.timezone)
    local = datetime.fromtimestamp(int(now), zone)
    if budget.window == "minute":
        start = int(now) - local.second
        return Window(budget.name, UNITS[unit], start, start + MINUTE)
    if budget.window == "hour":  # by the offset in force, so the hour that daylight saving repeats is two windows
        start = int(now) - local.minute * MINUTE - local.second
        return Window(budget.name, UNITS[unit], start, start + HOUR)
    today = local.date()
    if budget.window == "day":
        first, following = today, today + timedelta(days=1)
    elif budget.window == "week":
        first = today - timedelta(days=today.weekday())
        following = first + timedelta(days=7)
    else:
        month = 12 * today.year + today.month - 1
        if today < _day_of(month, first_day):
            month -= 1
        first, following = _day_of(month, first_day), _day_of(month + 1, first_day)
    return Window(budget.name, UNITS[unit], midnight(first, zone), midnight(following, zone))


def _day_of(months: int, day: int) -> date:
    """Of the month that is so many after the year 0 began. One that is too short has its last day instead."""
    year, month = months // 12, months % 12 + 1
    return date(year, month, min(day, calendar.monthrange(year, month)[1]))


def _checked_day(day: object) -> int:
    number = int(checks.amount("Budget.starts_on", day, whole=True))
    if not 1 <= number <= 31:
        raise ValueError(f"Budget.starts_on must be a day of the month from 1 to 31, not {day!r}")
    return number


def _checked_per(per: object) -> str | tuple[str, ...] | None:
    if per is None:
        return None
    names = tuple(checked_name("Budget.per", name) for name in (per if isinstance(per, tuple | list) else [per]))
    if not 0 < len(set(names)) == len(names) <= _MOST_PER:
        raise ValueError(f"Budget.per must name from 1 to {_MOST_PER} different labels, not {per!r:.80}")
    return names if len(names) > 1 else names[0]


def _checked_thresholds(warn_at: object) -> tuple[float, ...]:
    listed = warn_at if isinstance(warn_at, Iterable) and not isinstance(warn_at, str) else [warn_at]
    listed = () if warn_at is None else listed
    shares = sorted({float(checks.amount("Budget.warn_at", share)) for share in listed})
    if len(shares) > _MOST_THRESHOLDS or not all(0 < share <= 1 for share in shares):
        wanted = f"up to {_MOST_THRESHOLDS} shares above 0 and at most 1, such as (0.5, 0.8)"
        raise ValueError(f"Budget.warn_at must be {wanted}, not {warn_at!r:.80}")
    return tuple(shares)
