"""Checks of the numbers and words that users write, with errors that name the setting."""

from __future__ import annotations

import math
from decimal import Decimal
from numbers import Integral, Real
from urllib.parse import urlsplit

VARIABLE_PREFIX = "OTEL_CLAUDE_"


def amount(name: str, value: object, *, whole: bool = False) -> float:
    """`value` as a finite number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        raise TypeError(f"{name} must be a number, not {type(value).__name__} ({value!r:.40})")
    number = int(value) if isinstance(value, Integral) else float(value)
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}")
    if whole and number != int(number):
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return int(number) if whole else number


def choice(name: str, value: object, *allowed: str | None) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r:.40}")


def is_url(text: object) -> bool:
    try:
        url = urlsplit(text if isinstance(text, str) else "")
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
