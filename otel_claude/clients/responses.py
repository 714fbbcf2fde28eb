"""Meters a response of httpx or httpx2, for every client that is built on them."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from ..call import Attempt, State, sending
from ..context.scope import note_stream
from ..engine.inputs import ANTHROPIC, BEDROCK, Endpoint
from ..engine.streams import ReplyWatch
from ..faults import contained
from ..formats.encoding import Json
from ..formats.errors import is_gateways_timeout, status_type
from ..formats.reply import Reply, read_body
from ..formats.stream import BedrockReader, BodyReader, EventReader
from .tap import tap

NewReader = Callable[[Attempt, str], BodyReader]
"""Given the response's media type."""

_BILLS_ON = re.compile(r"openrouter|bedrock|vertex|anthropic\.claude|@", re.IGNORECASE).search
"""In a relay's host or its name for a model: the platforms that go on billing a closed stream."""
_cannot_close: WeakSet[Any] = WeakSet()
"""The clients whose responses have shown that: their transport reads the body first, or hides that it uses HTTP/2."""


def can_close(client: Any, endpoint: Endpoint, sent: Json) -> bool:
    """Whether we can watch a stream of this httpx client, and stop its bill. httpx never resets one over HTTP/2."""
    if endpoint.provider != ANTHROPIC or "provider" in sent or _BILLS_ON(f"{endpoint.server()[0]} {sent.get('model')}"):
        return False
    if client is None:
        return True
    transports = [client._transport, *client._mounts.values()]
    may_use_http2 = any(getattr(getattr(transport, "_pool", None), "_http2", False) for transport in transports)
    return not may_use_http2 and client not in _cannot_close


def watch_beneath_hooks(client: Any, is_async: bool) -> None:
    """A response hook of an httpx client may read the whole stream, so one of ours goes before it."""
    hooks, ours = client.event_hooks["response"], _async_watch_early if is_async else _watch_early
    if hooks and hooks[0] is not ours:
        client.event_hooks["response"] = [ours, *(hook for hook in hooks if hook is not ours)]


@contained
def _watch_early(response: Any) -> None:
    attempt = sending.get()
    if attempt is None or not (attempt.delivery.is_stream and response.is_success):
        return
    if "event" in response.headers.get("content-type", ""):
        attempt.sender.watch_early(attempt, response)


async def _async_watch_early(response: Any) -> None:
    _watch_early(response)


def messages_reader(attempt: Attempt, media: str) -> BodyReader:
    is_stream = attempt.delivery.is_stream
    if is_stream and attempt.turn.endpoint.provider == BEDROCK and "event-stream" not in media:
        return BedrockReader(attempt.saw_tool_use)
    return EventReader(attempt.saw_tool_use) if is_stream or "event-stream" in media else BodyReader()


def meter(
    attempt: Attempt,
    response: Any,
    client: Any,
    read: Callable[[bytes], Reply] = read_body,
    new_reader: NewReader = messages_reader,
) -> None:
    """Settle the attempt, or give it a watch if its body has yet to be read."""
    if attempt.watch is not None or attempt.state is not State.SENT:  # it was met beneath the hooks
        return
    status = response.status_code
    if status < 500:  # an outage says nothing of the rate limits
        attempt.turn.heard(response.headers)
    if not 200 <= status < 300:
        body = response.content if response.is_closed else None
        is_billed = is_gateways_timeout(status, body, response.headers.get("content-type", ""))
        (attempt.lose if is_billed else attempt.release)(status_type(status))
        return
    if response.is_closed and not attempt.delivery.is_stream:
        reply = read(response.content)
        attempt.turn.error = reply.error
        attempt.settle(reply if reply.source else None, reply.error)
        return
    reader, http = new_reader(attempt, response.headers.get("content-type", "")), _library_of(response)
    if attempt.delivery.can_close and (response.is_closed or response.extensions.get("http_version") == b"HTTP/2"):
        attempt.cannot_close()
        if client is not None:
            _cannot_close.add(client)
    if response.is_closed:
        watch = ReplyWatch(attempt, reader)
        watch.feed(response.content)
        watch.finish()
        return
    watch = ReplyWatch(attempt, reader, decoder_for(response, http))
    tap(response, http, watch, attempt.delivery.is_async)
    if attempt.hold is not None:
        note_stream(attempt.hold)


def _library_of(response: object) -> Any:
    return next(sys.modules[kind.__module__.partition(".")[0]] for kind in type(response).__mro__[-2::-1])


def decoder_for(response: Any, http: Any) -> Callable[[bytes], bytes] | None:
    """The tap sees bytes before httpx has unpacked them, so it unpacks a copy the same way."""
    encoding = response.headers.get("content-encoding", "identity")
    if encoding == "identity":
        return None
    empty = http.Response(200, headers={"content-encoding": encoding}, stream=http.ByteStream(b""))
    decoder = empty._get_content_decoder()

    def decode(chunk: bytes) -> bytes:
        decoded: Any = decoder.decode(chunk)
        return decoded if isinstance(decoded, bytes) else b"".join(decoded)

    return decode
