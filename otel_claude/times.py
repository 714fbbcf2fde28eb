"""Times as people give them for `since` and `until`."""

from __future__ import annotations

import re
import time
from datetime import UTC, date, datetime, timedelta, tzinfo

When = datetime | date | timedelta | str

_DAY = 86400
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": _DAY, "w": 7 * _DAY}
_DAYS_AGO = {"today": 0, "yesterday": 1}
_AGE = re.compile(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])(?: ago)?")


def is_age(when: When | None) -> bool:
    return isinstance(when, timedelta) or (isinstance(when, str) and _AGE.fullmatch(when.strip()) is not None)


def unix_time(name: str, when: When, zone: tzinfo = UTC) -> float:
    """Days are those of `zone`, and so is a time with no offset. An error begins with `name`."""
    if isinstance(when, str):
        when = _parsed(name, when.strip(), zone)
    if isinstance(when, timedelta):
        return max(0, time.time() - abs(when.total_seconds()))
    if not isinstance(when, date):
        kinds = "a date, a datetime, a timedelta or text such as '10m'"
        raise TypeError(f"{name} must be {kinds}, not a {type(when).__name__}")
    if not isinstance(when, datetime):
        when = datetime(when.year, when.month, when.day)
    return when.replace(tzinfo=when.tzinfo or zone).timestamp()


def _parsed(name: str, text: str, zone: tzinfo) -> date | timedelta:
    if text.lower() in _DAYS_AGO:
        return datetime.fromtimestamp(time.time(), zone).date() - timedelta(days=_DAYS_AGO[text.lower()])
    if age := _AGE.fullmatch(text):  # in lower case only, since 1M could be meant as a month
        return timedelta(seconds=float(age[1]) * _SECONDS[age[2]])
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        examples = "10m, 2h, 7d, yesterday, 2027-01-31 or 2027-01-31T09:00+01:00"
        raise ValueError(f"{name} must be a time such as {examples}, not {text[:80]!r}") from None
