"""Reads a request for the engine. One that cannot be read is judged by its size and its `max_tokens`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..faults import report_fault
from ..formats.encoding import Json, as_count, as_list, as_text
from ..formats.prompt import CAUTIOUS_BYTES, NO_PROMPT, ONE_HOUR, Prompt
from ..formats.request import Request, read_request
from . import conversations

if TYPE_CHECKING:
    from .turn import Turn

_LONGEST_REPLY = 128_000
_UNSEEN_TOKENS = 1000


def request_of(body: Json) -> Request:
    try:
        return read_request(body)
    except Exception as error:
        report_fault("Reading a request", error)
        return bare_request(body)


def bare_request(body: Json) -> Request:
    most = as_count(body.get("max_tokens")) or _LONGEST_REPLY
    return Request(as_text(body.get("model")), most, most, as_list(body.get("messages")), is_repeatable=False)


def prompt_of(turn: Turn, body: Json, request: Request) -> Prompt:
    try:
        return conversations.measure(turn, body, request)
    except Exception as error:
        report_fault("Measuring a prompt", error)
    held_by_server = turn.thread.tokens + turn.thread.output if turn.thread else 0
    tokens = held_by_server + _size(body) // CAUTIOUS_BYTES + _UNSEEN_TOKENS
    return replace(NO_PROMPT, likely=tokens, cautious=tokens, ttl=ONE_HOUR, opening=turn.tail.opening)


def _size(body: object) -> int:
    """About its bytes as JSON. It calls no code of the user's, and does not recurse."""
    size, todo, seen = 0, [body], set()
    while todo:
        value = todo.pop()
        size += 4 + (len(value.encode(errors="replace")) if isinstance(value, str) else 0)
        if isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            todo += [*value, *value.values()] if isinstance(value, dict) else value
    return size
