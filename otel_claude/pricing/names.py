"""Which model a name stands for, however a cloud or a relay spells it."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

Version = tuple[int, int]
NO_VERSION: Version = (0, 0)

_LONGEST_NAME = 200
_VERSION = r"(?P<major>\d)(?:-?(?P<minor>\d\d?))?(?![\da-z])"
_SPELLINGS = (
    re.compile(rf"claude-{_VERSION}-(?P<family>[a-z]{{2,}})"),
    re.compile(rf"claude-(?P<family>[a-z]{{2,}})(?:-?{_VERSION})?"),
    re.compile(r"claude-v?(?P<major>[12])(?P<minor>)\b"),  # before there were families
)
_SEPARATORS = re.compile(r"[^a-z\d]+")


class ClaudeName(NamedTuple):
    family: str
    version: Version
    fast: bool = False
    """Some relays sell fast mode as a model."""

    def at_standard_speed(self) -> ClaudeName:
        return self._replace(fast=False)


def read_name(name: str) -> ClaudeName | None:
    """`None` unless the name is a Claude model's. Dates, regions, `-thinking` and `[1m]` do not change the model."""
    return _read_name(name[-_LONGEST_NAME:])


@lru_cache(maxsize=1024)
def _read_name(name: str) -> ClaudeName | None:
    plain = _SEPARATORS.sub("-", name.lower())
    plain = plain[max(0, plain.rfind("claude-")) :]  # a route may be named after Claude too
    match = next(filter(None, (spelling.match(plain) for spelling in _SPELLINGS)), None)
    if match is None:
        return None
    version = int(match["major"] or 0), int(match["minor"] or 0)
    return ClaudeName(match.groupdict().get("family", ""), version, "fast" in plain[match.end() :].split("-"))


def is_inference_profile(name: str) -> bool:
    """Bedrock's name for one model, which it does not show."""
    return name.startswith("arn:") and ":application-inference-profile/" in name


def most_output(name: ClaudeName | None) -> int:
    """The longest reply that a model can write. One that we do not know is taken to be like the newest."""
    if name is None or name.version == NO_VERSION or name.version >= (4, 6):
        return 128_000
    if name.version < (3, 7):
        return 8192 if name.version == (3, 5) else 4096
    return 32_000 if name.family == "opus" and name.version < (4, 5) else 64_000


def thinks_by_budget(model: str) -> bool:
    """Whether a relay may turn an effort into `budget_tokens`. From 4.6 on, thinking is adaptive."""
    name = read_name(model)
    return name is None or name.version < (4, 6)


def binds_thinking(model: str) -> bool:
    """Whether a thinking block may be valid only after the very prompt that it was written after."""
    name = read_name(model)
    if name is None or name.version == NO_VERSION:
        return True
    return name.version >= ((5, 1) if name.family in ("fable", "mythos") else (5, 5))
