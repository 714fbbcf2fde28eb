"""Why the ledger and the bill differ, for each UTC day and model.

The ledger's tokens are priced at Anthropic's rates. What that changes is a matter of price. The rest of the gap is a
matter of volume: our estimates, calls that the two sides date differently, or calls that only one side has.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import date, timedelta

from msgspec import Struct, field

from ..engine.inputs import ANTHROPIC
from ..ledger import history
from ..ledger.labels import COLUMNS, PROVIDER
from ..ledger.stores.base import Store
from ..pricing import NANO
from ..pricing.names import NO_VERSION, read_name
from ..pricing.rates import PriceList
from .bill import KINDS, OTHER, SEARCH, TOKEN_KINDS, Bill, Line

CAUSES = ("unseen", "estimates", "price", "timing", "unbilled", "rounding")
_PRICES = PriceList()
_SMALLEST_GAP = 0.00005
_SAME_RATE = 0.001
"""Rates that are within this share of each other."""

Rates = dict[str, float]
"""Dollars for one of each kind."""


class Row(Struct):
    """One model's day. Tokens in a batch count as half, since they cost half."""

    day: date
    model: str | None
    is_finished: bool
    ledger_usd: float = 0
    estimated_usd: float = 0
    calls: int = 0
    counts: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    lines: list[Line] = []
    causes: dict[str, float] = {}
    """They add up to the gap."""

    @property
    def billed_usd(self) -> float:
        return sum(usd for line in self.lines for usd in line.usd.values())

    @property
    def gap(self) -> float:
        return self.billed_usd - self.ledger_usd if self.is_finished else 0

    def billed_for(self, kind: str) -> float:
        return sum(line.usd.get(kind, 0) for line in self.lines)

    def value_at(self, rates: Rates) -> float:
        return sum(self.counts[kind] * rates[kind] for kind in KINDS)


class Comparison(Struct):
    rows: list[Row] = []
    prices: dict[str, dict[str, float]] = {}
    """The fields of the `Price` that would close each model's gap."""
    left_out: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The ledger's dollars that Anthropic does not bill, by provider."""
    older_usd: float = 0
    """Those that name no provider, and are taken for Anthropic's."""


def compare(store: Store, period: history.Period, bill: Bill, also: Collection[str]) -> Comparison:
    """`bill` is of that period. `also` has the providers that count as Anthropic."""
    comparison = Comparison()
    models: defaultdict[object, dict[date, Row]] = defaultdict(dict)

    def row_of(day: date, name: str | None) -> Row:
        identity, name = _identified(name)
        rows = models[identity]
        if day not in rows:
            name = next((row.model for row in rows.values()), name)
            rows[day] = Row(day, name, day not in bill.unfinished)
        return rows[day]

    for spent in history.rows(store, period, ("day", "model", "service_tier", "fee", PROVIDER)):
        provider = spent[PROVIDER] if spent["fee"] is None else "charge()"
        if provider is None:
            comparison.older_usd += spent["usd"]
        if provider in (None, ANTHROPIC, *also):
            _add(row_of(date.fromisoformat(spent["day"]), spent["model"]), spent)
        else:
            comparison.left_out[provider] += spent["usd"]
    for line in bill.lines:
        # Searches may be billed to no model, while the ledger has them under the model that asked.
        has_only_searches = line.model is None and line.usd.keys() == {SEARCH}
        days = [rows[line.day] for rows in models.values() if has_only_searches and line.day in rows]
        if searches := sum(row.counts[SEARCH] for row in days):
            for row in days:
                share = {SEARCH: line.usd[SEARCH] * row.counts[SEARCH] / searches}
                row.lines.append(Line(line.day, row.model, line.key, False, share, requests=0))
        else:
            row_of(line.day, line.model).lines.append(line)
    for rows in models.values():
        finished = sorted((row for row in rows.values() if row.is_finished), key=lambda row: row.day)
        if finished and (rates := _explain(finished, bill.rounding)):
            comparison.prices[str(finished[0].model)] = _as_price(rates)
        comparison.rows += rows.values()
    comparison.rows.sort(key=lambda row: (row.day, row.model or ""))
    return comparison


def _identified(name: str | None) -> tuple[object, str | None]:
    """What is equal for all of a model's names, such as "Claude Sonnet 4.6", and a name as the API spells it."""
    if name is None:
        return None, None
    spelt = name
    if " " in name:
        spelt = "-".join(["claude", *re.findall(r"[a-z\d]+", name.lower().removeprefix("claude"))])
    known = read_name(spelt)
    if known is None or known.version == NO_VERSION:
        return (spelt, spelt) if name.lower().startswith("claude") else (name, name)
    return known.at_standard_speed(), spelt


def _add(row: Row, spent: history.Row) -> None:
    row.ledger_usd += spent["usd"]
    row.estimated_usd += spent["estimated_usd"]
    row.calls += spent["calls"]
    for kind, column in zip(KINDS, COLUMNS[-len(KINDS) :], strict=True):
        row.counts[kind] += spent[column] * _weight(kind, spent["service_tier"] == "batch")


def _weight(kind: str, is_batch: bool) -> float:
    return 0.5 if is_batch and kind != SEARCH else 1


def _explain(rows: Sequence[Row], rounding: float) -> Rates | None:
    """Fill in the causes of one model's days. Returns Anthropic's rates, if they are not the ledger's."""
    usual, theirs = _likely_rates(rows, rounding), None
    values = {}
    for row in rows:
        # Fast mode and regions have their own rates, which the ledger does not tell apart: any that was billed fits.
        lowest, highest = _rates_of(row, usual)
        values[row.day] = min(max(row.ledger_usd, row.value_at(lowest)), row.value_at(highest))
        if not any(line.counts for line in row.lines) and usual == _listed(row.model):
            values[row.day] = _value_without_counts(row, values[row.day], _slack(row, rounding))
    exact = [row for row in rows if row.ledger_usd and row.lines and not row.estimated_usd]
    for row in rows:
        slack, price = _slack(row, rounding), values[row.day] - row.ledger_usd
        if row.estimated_usd and abs(row.billed_usd - values[row.day]) > slack and price < 0:
            # An estimate may have no tokens, so the other days must say what the price does.
            ratio = sum(values[one.day] for one in exact) / sum(one.ledger_usd for one in exact) if exact else None
            price = min(0, price + row.estimated_usd) if ratio is None else (ratio - 1) * row.ledger_usd
        if abs(row.gap) > slack and abs(price) > slack and row.lines and row.model:
            row.causes["price"], theirs = price, _rates_of(row, usual)[0]
        _explain_volume(row, row.gap - row.causes.get("price", 0), slack)
    for earlier, later in itertools.pairwise(rows):
        if later.day - earlier.day == timedelta(days=1):
            _pair_off(earlier, later)
            _pair_off(later, earlier)
    for row in rows:
        _absorb_rounding(row, _slack(row, rounding))
    return theirs


def _value_without_counts(row: Row, listed: float, slack: float) -> float:
    """With no sign of other rates, the list's are the cause only if the bill is nearer to them than to the ledger."""
    return listed if abs(row.billed_usd - listed) + slack < abs(row.gap) else row.ledger_usd


def _slack(row: Row, rounding: float) -> float:
    return _SMALLEST_GAP + rounding * max(1, len(row.lines))


def _explain_volume(row: Row, rest: float, slack: float) -> None:
    requests = [line.requests for line in row.lines if line.requests is not None]
    if rest < 0:
        estimates = max(rest, -row.estimated_usd)
    elif any(requests):
        estimates = rest if row.estimated_usd and sum(requests) <= row.calls else 0
    else:
        estimates = rest if rest <= row.estimated_usd + slack and row.estimated_usd else 0
    row.causes["estimates"] = estimates
    row.causes["unseen" if rest > 0 else "unbilled"] = rest - estimates


def _pair_off(billed: Row, recorded: Row) -> None:
    """The ledger dates a call by its end, and a batch by its creation. Anthropic may have either a day away."""
    moved = min(billed.causes.get("unseen", 0), -recorded.causes.get("unbilled", 0))
    if moved > 0:
        for row, cause, usd in ((billed, "unseen", moved), (recorded, "unbilled", -moved)):
            row.causes[cause] -= usd
            row.causes["timing"] = row.causes.get("timing", 0) + usd


def _absorb_rounding(row: Row, slack: float) -> None:
    causes = {cause: usd for cause, usd in row.causes.items() if abs(usd) > slack}
    if round(rest := row.gap - sum(causes.values()), 9):
        causes["rounding"] = rest
    row.causes = causes


def _rates_of(row: Row, usual: Rates) -> tuple[Rates, Rates]:
    """The lowest and the highest that its lines show."""
    lowest, highest = dict(usual), dict(usual)
    for kind in KINDS:
        if seen := _billed_rates(row.lines, kind):
            lowest[kind], highest[kind] = min(seen), max(seen)
    return lowest, highest


def _billed_rates(lines: Iterable[Line], kind: str) -> list[float]:
    counted = [line for line in lines if line.counts.get(kind) and kind in line.usd]
    return [line.usd[kind] / line.counts[kind] / _weight(kind, line.is_batch) for line in counted]


def _likely_rates(rows: Sequence[Row], rounding: float) -> Rates:
    """For a day whose lines do not show them. Kinds that no day shows keep their listed ratio to the input's rate."""
    listed, exact = _listed(rows[0].model), [row for row in rows if row.lines and not row.estimated_usd]
    factors = {}
    for kind in KINDS:
        if seen := _billed_rates((line for row in rows for line in row.lines), kind):
            factors[kind] = min(seen) / listed[kind]
        elif days := [row for row in exact if row.counts[kind] and row.billed_for(kind)]:
            amounts = [(row.billed_for(kind), row.counts[kind] * listed[kind]) for row in days]
            factors[kind] = _factor(amounts, rounding * max(sum(kind in one.usd for one in row.lines) for row in days))
    if factors.keys() <= {SEARCH}:  # the bill does not tell the kinds apart
        of_tokens = listed | {SEARCH: 0}
        amounts = [(row.billed_for(OTHER), row.value_at(of_tokens)) for row in exact if row.value_at(of_tokens)]
        factors |= dict.fromkeys(TOKEN_KINDS, _factor(amounts, rounding * max(len(row.lines) for row in rows)))
    like_input = factors.get("input", 1)
    return {kind: listed[kind] * factors.get(kind, 1 if kind == SEARCH else like_input) for kind in KINDS}


def _factor(days: Sequence[tuple[float, float]], slack: float) -> float:
    """Anthropic's rate over the listed one, from what each day was billed and what the ledger's tokens list at.

    Calls that we never saw only add, and not in proportion. So a ratio is a price if it is the lowest and recurs on
    days of different sizes, or if the whole period is billed less than its list price.
    """
    billed, listed = sum(day[0] for day in days), sum(day[1] for day in days)
    if not billed or abs(billed - listed) <= slack * len(days):
        return 1
    ceiling = min((usd + slack) / value for usd, value in days) * (1 + _SAME_RATE)
    alike = [(usd, value) for usd, value in days if (usd - slack) / value <= ceiling]
    if len({value for _, value in alike}) > 1:
        billed, listed = sum(day[0] for day in alike), sum(day[1] for day in alike)
        return 1 if abs(billed - listed) <= slack * len(alike) + _SAME_RATE * listed else billed / listed
    return min(1, billed / listed)


def _listed(model: str | None) -> Rates:
    listing = _PRICES.rates(model or "", model or "", False)
    rates = listing.at(0)
    nano = (rates.input, rates.cache_read, rates.write_5m, rates.write_1h, rates.output, listing.search)
    return {kind: rate / NANO for kind, rate in zip(KINDS, nano, strict=True)}


def _as_price(rates: Rates) -> dict[str, float]:
    price = {kind: float(f"{rates[kind] * 10**6:.4g}") for kind in TOKEN_KINDS}
    return price | {SEARCH: float(f"{rates[SEARCH] * 1000:.4g}")}


def by_key(rows: Iterable[Row]) -> list[tuple[str, float]]:
    """What each key was billed, the most first."""
    usd: defaultdict[str, float] = defaultdict(float)
    for line in (line for row in rows for line in row.lines):
        if line.key is not None:
            usd[line.key] += sum(line.usd.values())
    return sorted(usd.items(), key=lambda pair: pair[1], reverse=True)
