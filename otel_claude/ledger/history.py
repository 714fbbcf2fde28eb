"""What was spent, by labels and model: the entries that calls add, and the sums that `spend` reads.

A row's key is its labels as a JSON object. Each entry is added to its UTC day and to its minute. `zones.py` tells how
those give the days of other zones.
"""

from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, date, datetime, timedelta, tzinfo
from functools import cache
from operator import add
from typing import Any, NamedTuple

from ..pricing import NANO
from ..pricing.cost import LIST, Bill
from ..times import When, is_age, unix_time
from .labels import COLUMNS, OF_HISTORY, PROVIDER, Key, Keys, as_json, checked_name
from .stores.base import DAY, HISTORY_KEPT_SECONDS, HOUR, MINUTE, Entry, Store, Sums
from .zones import PART, Zones, day_at, midnight, zone_named

Row = dict[str, Any]

_NAMES = ("tenant", "agent", "provider", *OF_HISTORY)
_LABELS_KNOWN_DAYS = 31
_LAST_MOMENT = datetime(9000, 1, 1, tzinfo=UTC).timestamp()


def members(keys: Keys) -> str:
    """A call's part of a row's key. Sessions are left out: there is no end to them."""
    kept = sorted(name for name, key in keys.items() if key is not None and name != "session")
    return "".join([f'"{name}":{as_json(keys[name])},' for name in kept])


def entry(labels: str, model: Key, sums: Sums, at: float | None = None) -> Entry:
    """`labels` come from `members`."""
    return Entry(int(time.time() if at is None else at), f'{{{labels}"model":{as_json(model)}}}', sums)


def by_model(bill: Bill) -> list[tuple[str, Sums]]:
    """The call counts for the model that wrote last, and its searches for the one whose line has their fee."""
    found: list[tuple[str, Sums]] = []
    for line in bill.lines:
        usage, long = line.usage, line.written_1h
        estimated, calls = 0 if line.basis == LIST else line.nano, int(line is bill.lines[-1])
        tokens = usage.input, usage.cache_read, usage.cache_write - long, long, usage.output
        found.append((line.model, Sums(line.nano, estimated, calls, *tokens, 0 if found else bill.searches)))
    return found


class Period(NamedTuple):
    """A run of whole minutes, or of whole days."""

    start: int
    end: int
    step: int
    zone: tzinfo = UTC
    """That of the column `day`."""


def period(since: When | None, until: When | None, timezone: str | None = None, kept: Zones | None = None) -> Period:
    """By default, the month that `until` ends, or this one. An age is rounded outwards, and nothing else is."""
    now, kept = time.time(), kept or Zones()
    zone = _zone_of(timezone, (since, until), kept)
    # Another host's clock may be ahead.
    end = now + MINUTE if until is None else _moment("until", until, zone, kept)
    if since is None:
        start: float = midnight(day_at(now if until is None else end - 1, zone).replace(day=1), zone)
    else:
        start = _moment("since", since, zone, kept)
    if start > end:
        raise ValueError("since must not be in the future" if until is None else "since must not be later than until")
    if start >= now - HOUR - MINUTE and (is_age(since) or is_age(until)):
        return Period(int(start // MINUTE * MINUTE), int(-(-end // MINUTE) * MINUTE), MINUTE, zone)
    if is_age(since):
        start = midnight(day_at(start, zone), zone)
    if is_age(until):
        end = midnight(day_at(end - 1, zone) + timedelta(days=1), zone)
    elif until is None:
        end = -(-end // DAY) * DAY
    return Period(int(start), int(end), DAY, zone)


def _zone_of(timezone: str | None, ends: Iterable[When | None], kept: Zones) -> tzinfo:
    """The one that is asked for, or else that of a datetime, or else UTC."""
    if timezone is None:
        own = (end.tzinfo for end in ends if isinstance(end, datetime) and end.tzinfo)
        return next((zone for zone in own if str(zone) != "UTC" and kept.has_days_of(zone)), UTC)
    zone = zone_named("timezone", timezone)
    if not kept.has_days_of(zone):
        raise ValueError(
            f"history keeps days in {_listed(kept)}, and not in {timezone}."
            f" To keep them from now on, set instrument(timezones=[{timezone!r}])"
        )
    return zone


def _moment(name: str, when: When, zone: tzinfo, kept: Zones) -> float:
    moment = min(max(0, unix_time(name, when, zone)), _LAST_MOMENT)
    if not is_age(when) and not kept.has_midnight(moment):
        raise ValueError(
            f"{name} must be a midnight in {_listed(kept)}, where history keeps days, and {when} is none."
            " Give a date, or an age such as '10m'. For the days of another zone, set instrument(timezones=)"
        )
    return moment


def _listed(kept: Zones) -> str:
    return " or ".join(["UTC", *sorted(kept.names)])


def checked_by(by: str | Iterable[str]) -> tuple[str, ...]:
    if not isinstance(by, Iterable):
        raise TypeError(f"by must be names of labels, such as ('tenant', 'model'), not a {type(by).__name__}")
    names = [name.strip() for name in by.split(",") if name.strip()] if isinstance(by, str) else list(by)
    if "session" in names:
        raise ValueError("history is not kept by session. The run record has each session's cost")
    return tuple(dict.fromkeys(name if name in OF_HISTORY else checked_name("by", name) for name in names))


def spend(store: Store, when: Period, by: Sequence[str], declared: Iterable[str] = ()) -> list[Row]:
    """`rows`, where a mistyped name is an error. A label that is `declared`, or only idle in this period, is none."""
    found, known = rows(store, when, by), {*_NAMES, *declared}
    unseen = [name for name in by if found and name not in known and all(row[name] is None for row in found)]
    today = int(time.time()) // DAY * DAY
    for start in range(today, today - _LABELS_KNOWN_DAYS * DAY, -DAY):
        if unseen:
            keys = "".join([key for key, _ in store.history(DAY, start)])
            unseen = [name for name in unseen if f'"{name}":' not in keys]
    if unseen:
        raise ValueError(
            f"by: no call in this period or the last {_LABELS_KNOWN_DAYS} days has the label {unseen[0]!r}."
            f" History has {', '.join(_NAMES)} and the labels that you give to run()"
        )
    return found


def rows(store: Store, when: Period, by: Sequence[str]) -> list[Row]:
    """The largest first."""
    names = [name for name in by if name != "day"]

    parts: dict[tuple[int, ...], int] = {}
    groups: dict[tuple[str | None, ...], int] = {}

    @cache
    def numbered(key: str) -> tuple[int, int]:
        """Its part of the day and its group, as numbers, which are quicker to look up than tuples."""
        labels = json.loads(key)
        labels.setdefault("service_tier", None if "fee" in labels else "standard")
        labels.setdefault("provider", labels.get(PROVIDER))
        part, group = tuple(labels.get(PART, (0, DAY))), tuple(map(labels.get, names))
        return parts.setdefault(part, len(parts)), groups.setdefault(group, len(groups))

    days: defaultdict[str | None, dict[int, Sequence[int]]] = defaultdict(dict)
    for start, length, found in _periods(store, when):
        by_part: defaultdict[int, list[tuple[int, Sequence[int]]]] = defaultdict(list)
        for key, sums in found:
            part, group = numbered(key)
            by_part[part].append((group, sums))
        for (first, last), part in parts.items():
            span = (start + first, start + last) if length == DAY else (start, start + length)
            if part in by_part and (day := _day_in(when, *span)):
                totals = days[day.isoformat() if "day" in by else None]
                for group, sums in by_part[part]:
                    totals[group] = tuple(map(add, totals[group], sums)) if group in totals else sums
    columns, at, labels_of = (*by, *COLUMNS), by.index("day") if "day" in by else None, list(groups)
    answer: list[Row] = []
    for day_text, totals in sorted(days.items(), key=lambda pair: pair[0] or ""):
        for group, (nano, estimated, *counts) in totals.items():
            labels = labels_of[group]
            if at is not None:
                labels = (*labels[:at], day_text, *labels[at:])
            answer.append(dict(zip(columns, (*labels, nano / NANO, estimated / NANO, *counts), strict=True)))
    answer.sort(key=lambda row: row["usd"], reverse=True)
    return answer


def _day_in(when: Period, start: int, end: int) -> date | None:
    """The day of a row that covers these times, or `None` if it is outside the period.

    Only a row that was written without the zone can have a midnight within it. Inside the period that moves no money
    between invoices, so the row goes to the day that has most of it.
    """
    end = max(start + 1, min(end, int(time.time()) + MINUTE))
    if end <= when.start or start >= when.end:
        return None
    if start < when.start or end > when.end:
        cut = datetime.fromtimestamp(when.start if start < when.start else when.end, UTC)
        raise ValueError(
            f"some spending on {cut:%Y-%m-%d} was written by a process that did not keep this time zone, so it cannot"
            f" be divided at {cut:%H:%M} UTC. End the one period, and begin the next, at {cut:%Y-%m-%d}T00:00Z"
        )
    return day_at((start + end) // 2, when.zone)


def _periods(store: Store, when: Period) -> Iterator[tuple[int, int, Sequence[tuple[str, Sequence[int]]]]]:
    """The start, the length and the rows of each that may matter."""
    now, step = int(time.time()), when.step
    first = max(when.start // step * step, (now - HISTORY_KEPT_SECONDS[step]) // step * step + step)
    for start in range(first, min(when.end, now + step), step):
        yield start, step, store.history(step, start)
    for lapsed in store.lapsed():
        if lapsed.at >= first:
            yield lapsed.at, 1, [(lapsed.key, lapsed.sums)]
