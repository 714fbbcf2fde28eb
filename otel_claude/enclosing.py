"""What `otel-claude run` tells its command, so that one which is instrumented too does not charge a call again."""

from __future__ import annotations

import hashlib
import os
from typing import Any

import msgspec
from msgspec import Struct

VARIABLE = "_OTEL_CLAUDE_RUN"


class Enclosing(Struct, frozen=True):
    """The gateway, and what it writes to."""

    server: tuple[str, int] = ("", 0)
    store: str = ""
    accounts: frozenset[tuple[str, str]] = frozenset()
    """The name of each of its budgets, with the key that it charges."""
    record: str = ""

    @classmethod
    def read(cls) -> Enclosing:
        try:
            return msgspec.json.decode(os.environ.get(VARIABLE, "{}"), type=cls)
        except msgspec.MsgspecError:
            return cls()

    def as_variable(self) -> dict[str, str]:
        return {VARIABLE: msgspec.json.encode(self).decode()}


def store_name(url: str) -> str:
    """A digest, since the URL may hold a password."""
    return hashlib.sha256(url.encode(errors="replace")).hexdigest()[:16]


def record_name(path: Any) -> str:
    return store_name(os.path.realpath(path))
