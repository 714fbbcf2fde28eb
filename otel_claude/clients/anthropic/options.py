"""Reads and changes the SDK's record of a request, its options."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...formats.encoding import Json, as_dict
from ...formats.prompt import OneShotContent, Tail, read_tail

_MESSAGES = "/v1/messages"


def is_messages(options: Any) -> bool:
    url = options.url
    return (url == _MESSAGES or str(url).partition("?")[0].endswith(_MESSAGES)) and options.method in ("post", "POST")


def body_of(options: Any) -> Json:
    body, extra = options.json_data, options.extra_json
    body = body if type(body) is dict else dict(body) if isinstance(body, Mapping) else {}
    return {**body, **extra} if extra else body


def change_body(options: Any, changes: Json) -> None:
    """The options are the SDK's own copy, but the dicts in them may be the user's."""
    options.json_data = {**as_dict(options.json_data), **changes}
    if options.extra_json:
        options.extra_json = {name: changes.get(name, value) for name, value in options.extra_json.items()}


def listed_body(options: Any) -> tuple[Json, Tail | None]:
    """The body with its messages in a list, and its tail if that could be read.

    An iterator is replaced by a list of its items. If it raises, that is the user's own exception.
    """
    body = body_of(options)
    messages = given = body.get("messages")
    if not isinstance(messages, list):
        is_collection = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
        messages = list(given or ()) if is_collection else []
        body = body | {"messages": messages}
        if isinstance(given, Iterator):
            change_body(options, {"messages": messages})
    try:
        return body, read_tail(messages)
    except OneShotContent:
        pass
    except Exception:  # it is tried again where a fault is dealt with
        return body, None
    listed = {"messages": [_with_listed_content(message) for message in messages]}
    change_body(options, listed)
    return body | listed, None


def _with_listed_content(message: Any) -> Any:
    if isinstance(message, Mapping) and isinstance(message.get("content"), Iterator):
        return {**message, "content": list(message["content"])}
    return message


def timeout_of(client: Any, options: Any) -> float | None:
    timeout = options.timeout if isinstance(options.timeout, int | float) or options.timeout else client.timeout
    seconds = getattr(timeout, "read", timeout)
    return seconds if isinstance(seconds, int | float) else None


def has_idempotency_key(client: Any, options: Any) -> bool:
    """The server would answer a repeat with the first reply, or reject it."""
    names = (*(options.headers or ()), *getattr(client, "_custom_headers", ()))
    return any(name.lower() == "idempotency-key" for name in names) or _is_users_key(options.idempotency_key)


def _is_users_key(key: object) -> bool:
    return isinstance(key, str) and not key.startswith("stainless-")
