"""The time zones in which history keeps days.

History has one row for each UTC day and key. With zones, their midnights cut that day into parts, and a row's key
says which part it is for. So a zone costs a call no further write, and a release that knows no zones reads the same
sums. The store lists the zones, so that every process cuts the day alike, whichever of them it names itself.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, tzinfo

from .stores.base import DAY, HISTORY_KEPT_SECONDS, Entry, Outdated, Store

PART = "@part"
"""In a row's key: the seconds into its UTC day at which it begins and ends. No label can have this name."""
_CONTROL = "timezones"


def zone_named(setting: str, name: str) -> tzinfo:
    if name == "UTC":
        return UTC
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, TypeError, OSError):
        raise ValueError(f"{setting} must be an IANA name, such as 'Europe/Paris', not {name!r:.80}") from None


def midnight(day: date, zone: tzinfo) -> int:
    """When the day begins, also where the clocks skip or repeat that hour."""
    return int(datetime(day.year, day.month, day.day, tzinfo=zone).timestamp())


def day_at(moment: float, zone: tzinfo) -> date:
    return datetime.fromtimestamp(moment, zone).date()


class Zones:
    """Those that are kept besides UTC."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = frozenset(names) - {"UTC"}
        self._zones: list[tzinfo] = [UTC]
        for name in self.names:
            with suppress(ValueError):  # another host may know a zone that this one does not
                self._zones.append(zone_named("timezone", name))
        self._latest = (0, 0, "")

    def shared_with(self, store: Store) -> Zones:
        """Add these to the store's, and return them all."""
        while True:
            before = store.controls([_CONTROL])
            stored = set(before[_CONTROL].split())
            with suppress(Outdated):  # another process was quicker
                if not self.names <= stored:
                    store.set_controls({_CONTROL: " ".join(sorted(stored | self.names))}, before)
                return Zones(stored | self.names)

    def has_midnight(self, moment: float) -> bool:
        return any(midnight(day_at(moment, zone), zone) == moment for zone in self._zones)

    def has_days_of(self, zone: tzinfo) -> bool:
        """Whatever its name: hosts call UTC `Etc/UTC`, and Berlin has the days of Paris."""
        today = day_at(time.time(), zone)
        days = (today - timedelta(ago) for ago in range(HISTORY_KEPT_SECONDS[DAY] // DAY))
        return zone in self._zones or all(self.has_midnight(midnight(day, zone)) for day in days)

    def placed(self, entry: Entry) -> Entry:
        """With its part of the day in its key."""
        return Entry(entry.at, "{" + self.member(entry.at) + entry.key[1:], entry.sums)

    def member(self, at: int) -> str:
        """What the key of a row of that time begins with."""
        start, end, member = self._latest
        if self.names and not start <= at < end:
            start = max(midnight(day_at(at, zone), zone) for zone in self._zones)
            end = min(midnight(day_at(at, zone) + timedelta(days=1), zone) for zone in self._zones)
            day = at // DAY * DAY
            member = f'"{PART}":[{start - day},{end - day}],'
            self._latest = start, end, member
        return member
