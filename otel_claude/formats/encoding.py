"""Reading JSON-like values that may be malformed, or may still hold the SDK's models."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

Json = dict[str, Any]


def field(value: Any, name: str) -> Any:
    """A key of a dict, or an attribute of a model; `None` where there is neither."""
    if type(value) is dict or isinstance(value, Mapping):
        return value.get(name)
    return getattr(value, name, None)


def as_dict(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: object) -> int:
    """A token count. Some relays send floats; anything implausible counts as absent."""
    if type(value) is int or type(value) is float:
        return int(value) if 0 <= value < 1e12 else 0
    return 0


def plain(value: Any) -> Any:
    """Stands in for a value that JSON lacks, without consuming it."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return str.__str__(value) if isinstance(value, str) else type(value).__name__


_compact = msgspec.json.Encoder(enc_hook=plain)
_sorted = msgspec.json.Encoder(enc_hook=plain, order="sorted")
_packed = msgspec.msgpack.Encoder(enc_hook=plain)
_UNENCODABLE = (UnicodeEncodeError, TypeError, OverflowError)
"""For half of a surrogate pair, a key that is not text, or a number that is too large to pack."""


def encode(value: object) -> bytes:
    try:
        return _compact.encode(value)
    except _UNENCODABLE:
        return ascii(value).encode()


def encode_sorted(value: object) -> bytes:
    """The same whatever the order of its keys."""
    try:
        return _sorted.encode(value)
    except _UNENCODABLE:
        return ascii(value).encode()


def digests_of(values: Sequence[object]) -> tuple[int, ...]:
    """By MessagePack, which copies a text where JSON must search it for what to escape."""
    try:
        return tuple(map(hash, map(_packed.encode, values)))
    except _UNENCODABLE:
        return tuple(map(hash, map(encode, values)))


def loads(data: bytes | bytearray | str) -> Any:
    """`None` if it is not JSON. The SDK reads with the slower, laxer reader, so what only that accepts is read too."""
    for read in (msgspec.json.decode, json.loads):
        try:
            return read(data)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            continue
    return None


def decode(data: bytes | bytearray) -> Json:
    """A JSON object; empty for anything else."""
    return as_dict(loads(data))


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))
