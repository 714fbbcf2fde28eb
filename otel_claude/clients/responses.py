"""Meters a response of httpx or httpx2, for every client that is built on them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from ..call import Attempt, State, sending
from ..context.scope import note_stream
from ..engine.inputs import ANTHROPIC, BEDROCK, Endpoint
from ..engine.streams import ReplyWatch
from ..faults import contained
from ..formats.apis import INVOKE_MODEL, MESSAGES, Api
from ..formats.encoding import Json
from ..formats.errors import is_gateways_timeout, status_type
from ..formats.stream import BodyReader
from .tap import library_of, tap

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
    if attempt is None or not (attempt.sender.is_stream and response.is_success):
        return
    if "event" in response.headers.get("content-type", ""):
        attempt.sender.watch_early(attempt, response)


async def _async_watch_early(response: Any) -> None:
    _watch_early(response)


def meter(attempt: Attempt, response: Any, client: Any, api: Api | None = None) -> None:
    """Settle the attempt, or give it a watch if its body has yet to be read. The `anthropic` package gives no `api`."""
    if attempt.watch is not None or attempt.state is not State.SENT:  # it was met beneath the hooks
        return
    status = response.status_code
    if status < 500:  # an outage says nothing of the rate limits
        attempt.turn.heard(response.headers)
    if not 200 <= status < 300:
        body = response.content if response.is_closed else None
        is_billed = is_gateways_timeout(status, body, response.headers.get("content-type", ""))
        attempt.fail(status_type(status), is_billed)
        return
    if response.is_closed and not attempt.sender.is_stream:
        reply = (api or MESSAGES).read_body(response.content)
        attempt.settle(reply if reply.source else None, reply.error)
        return
    reader = _reader(attempt, api, response.headers.get("content-type", ""))
    if attempt.sender.can_close and (response.is_closed or response.extensions.get("http_version") == b"HTTP/2"):
        attempt.cannot_close()
        if client is not None:
            _cannot_close.add(client)
    if response.is_closed:
        watch = ReplyWatch(attempt, reader)
        watch.feed(response.content)
        watch.finish()
        return
    watch = ReplyWatch(attempt, reader, decoder_for(response))
    tap(response, watch, attempt.sender.is_async)
    if attempt.hold is not None:
        note_stream(attempt.hold)


def _reader(attempt: Attempt, api: Api | None, media: str) -> BodyReader:
    is_stream = attempt.sender.is_stream
    if api is None:  # that package reads a stream as one, whatever its media type says
        has_frames = attempt.turn.endpoint.provider == BEDROCK and "event-stream" not in media
        api = INVOKE_MODEL if has_frames else MESSAGES
    elif "application/json" in media:
        is_stream = False
    return api.stream_reader(attempt.saw_tool_use) if is_stream or "event" in media else BodyReader(api.read_body)


def decoder_for(response: Any) -> Callable[[bytes], bytes] | None:
    """The tap sees bytes before httpx has unpacked them, so it unpacks a copy the same way."""
    encoding = response.headers.get("content-encoding", "identity")
    if encoding == "identity":
        return None
    http = library_of(response)
    empty = http.Response(200, headers={"content-encoding": encoding}, stream=http.ByteStream(b""))
    decoder = empty._get_content_decoder()

    def decode(chunk: bytes) -> bytes:
        decoded: Any = decoder.decode(chunk)
        return decoded if isinstance(decoded, bytes) else b"".join(decoded)

    return decode
