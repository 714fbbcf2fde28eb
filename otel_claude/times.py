"""Times as people type them after `--since` and `--until`."""

from __future__ import annotations

import re
import time
from datetime import UTC, datetime, timedelta, tzinfo

_DAY = 86400
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": _DAY, "w": 7 * _DAY}
_DAYS_AGO = {"today": 0, "yesterday": 1}
_AGE = re.compile(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])(?: ago)?")


def is_age(text: str) -> bool:
    return _AGE.fullmatch(text.strip()) is not None


def unix_time(text: str, zone: tzinfo = UTC) -> float:
    """From an age, `today`, `yesterday` or ISO 8601. Days are those of `zone`, and so is a time with no offset."""
    text, now = text.strip(), time.time()
    if text.lower() in _DAYS_AGO:
        day = datetime.fromtimestamp(now, zone).date() - timedelta(days=_DAYS_AGO[text.lower()])
        text = day.isoformat()
    if age := _AGE.fullmatch(text):  # in lower case only, since 1M could be meant as a month
        return max(0, now - float(age[1]) * _SECONDS[age[2]])
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        examples = "10m, 2h, 7d, yesterday, 2027-01-31 or 2027-01-31T09:00+01:00"
        raise ValueError(f"must be a time such as {examples}, not {text[:80]!r}") from None
    return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
