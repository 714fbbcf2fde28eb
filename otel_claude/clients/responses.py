"""Meters a response of httpx or httpx2, for every client that is built on them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ..context.scope import note_stream
from ..engine.attempt import Attempt
from ..engine.inputs import BEDROCK
from ..engine.streams import ReplyWatch
from ..formats.reply import Reply, read_body
from ..formats.stream import BedrockReader, BodyReader, EventReader
from .errors import is_gateways_timeout, status_type
from .tap import tap

NewReader = Callable[[Attempt, str], BodyReader]
"""Given the response's media type."""


def messages_reader(attempt: Attempt, media: str) -> BodyReader:
    is_stream = attempt.delivery.is_stream
    if is_stream and attempt.turn.endpoint.provider == BEDROCK and "event-stream" not in media:
        return BedrockReader(attempt.saw_tool_use)
    return EventReader(attempt.saw_tool_use) if is_stream or "event-stream" in media else BodyReader()


def meter(
    attempt: Attempt,
    response: Any,
    read: Callable[[bytes], Reply] = read_body,
    new_reader: NewReader = messages_reader,
) -> tuple[Any, ReplyWatch | None]:
    """The response to hand on, and the watch on its body if that has yet to be read."""
    status = response.status_code
    if status < 500:  # an outage says nothing of the rate limits
        attempt.turn.heard(response.headers)
    if not 200 <= status < 300:
        body = response.content if response.is_closed else None
        is_billed = is_gateways_timeout(status, body, response.headers.get("content-type", ""))
        (attempt.lose if is_billed else attempt.release)(status_type(status))
        return response, None
    if response.is_closed and not attempt.delivery.is_stream:
        reply = read(response.content)
        attempt.turn.error = reply.error
        attempt.settle(reply if reply.source else None, reply.error)
        return response, None
    reader, http = new_reader(attempt, response.headers.get("content-type", "")), _library_of(response)
    if response.is_closed and not attempt.may_refuse_reply:  # a mock's, which comes whole
        watch = ReplyWatch(attempt, reader)
        watch.feed(response.content)
        watch.finish()
        return response, None
    if response.is_closed:  # it must still be able to raise
        headers = [pair for pair in response.headers.multi_items() if pair[0] != "content-encoding"]
        response = http.Response(
            status, headers=headers, stream=http.ByteStream(response.content), request=response.request
        )
    watch = ReplyWatch(attempt, reader, decoder_for(response, http))
    tap(response, http, watch, attempt.delivery.is_async, reads_ahead=attempt.growth is not None)
    if attempt.hold is not None:
        note_stream(attempt.hold)
    return response, watch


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
