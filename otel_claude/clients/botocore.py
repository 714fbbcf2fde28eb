"""botocore and aiobotocore, caught at their endpoint: `_send_request` is a turn, and `_do_get_response` an attempt.

That is above the signature, so a request can be changed. It is beneath the retries and the hooks that see a parsed
reply, so each request is metered, whatever those raise.
"""

from __future__ import annotations

import asyncio
import io
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from .. import hooks
from ..call import Attempt, Sender, Turn, sending
from ..context.scope import note_stream
from ..engine.inputs import BEDROCK
from ..engine.streams import ReplyWatch
from ..formats.encoding import Json, as_dict, decode
from ..formats.errors import error_type, is_gateways_timeout, may_be_billed, status_type
from ..hooks import Args, Function, Hook, Kwargs
from .httpx import is_passed_on
from .tap import AsyncTap, SyncTap, library_of
from .wire import ENDINGS, WireCall, WireEndpoint, recognise

_OPERATIONS = {"Converse", "ConverseStream", "InvokeModel", "InvokeModelWithResponseStream"}
_CALL = "otel_claude"
"""Our key in the context that botocore keeps for each call."""


def attach_botocore() -> None:
    _attach("botocore.endpoint", "Endpoint", _send_request)


def attach_aiobotocore() -> None:
    _attach("aiobotocore.endpoint", "AioEndpoint", _async_send_request)


def _attach(module: str, owner: str, wrapper: Function) -> None:
    Hook(module, f"{owner}._do_get_response", wrapper, ("request", "operation_model", "context")).locate()
    hooks.apply([Hook(module, f"{owner}._send_request", wrapper, ("request_dict", "operation_model"))])


class _Call(NamedTuple):
    turn: Turn
    wire: WireCall
    endpoint: WireEndpoint
    unsigned: Json
    """botocore's `request_dict`."""


def _send_request(original: Function, endpoint: Any, args: Args, kwargs: Kwargs) -> Any:
    turn = _begin(endpoint, BotocoreSender, *args, **kwargs)
    if turn is None:
        return original(*args, **kwargs)
    with turn:
        return original(*args, **kwargs)


async def _async_send_request(original: Function, endpoint: Any, args: Args, kwargs: Kwargs) -> Any:
    turn = _begin(endpoint, AiobotocoreSender, *args, **kwargs)
    if turn is None:
        return await original(*args, **kwargs)
    with turn:
        return await original(*args, **kwargs)


def _begin(
    client: Any, kind: type[BotocoreSender], request_dict: Json, operation_model: Any, *_: object, **__: object
) -> Turn | None:
    """`client` is botocore's endpoint. Raises `LimitExceeded`."""
    if operation_model.name not in _OPERATIONS or (sending.get() and is_passed_on()):
        return None
    url, context = urlsplit(request_dict["url"]), request_dict["context"]
    server = url.hostname or "", url.port or (80 if url.scheme == "http" else 443)
    wire = recognise(server, unquote(url.path), request_dict["body"]) if url.path.endswith(ENDINGS) else None
    if wire is None:
        return None
    endpoint = WireEndpoint(BEDROCK, context.get("client_region") or "", call=wire)
    turn = Turn.begin(lambda: endpoint, wire.body)
    if turn is not None:
        context[_CALL] = _Call(turn, wire, endpoint, request_dict)
        client._do_get_response = partial(_attempt, client, kind)  # on this one only, so other services pay nothing
    return turn


def _attempt(client: Any, kind: type[BotocoreSender], request: Any, operation_model: Any, context: Json) -> Any:
    send = partial(type(client)._do_get_response, client, operation_model=operation_model, context=context)
    call: _Call | None = context.get(_CALL)
    if call is None:
        return send(request)
    key = request.headers.get("Authorization", "")
    call.endpoint.sign_in(key.decode("latin-1") if isinstance(key, bytes) else key)
    sender = kind(
        call,
        request,
        partial(client.create_request, operation_model=operation_model),
        send,
        turn=call.turn,
        body=call.wire.body,
        is_async=kind is AiobotocoreSender,
        is_stream=call.wire.is_stream,
        can_change=bool(call.wire.sent),
    )
    return sender.async_send() if sender.is_async else sender.send()


class BotocoreSender(Sender):
    """A response here is botocore's: the HTTP response with its parsed form, or else the exception."""

    _call: _Call
    _request: Any
    _sign: Function
    _send: Function
    _changed: Json | None = None
    _content: bytes | None = None
    """The body of the last response, unless that is a stream."""
    _hides_thinking: bool = False
    """Thinking that follows words of ours would be rejected in the caller's history, which lacks them."""

    @property
    def can_repeat(self) -> bool:
        return not self.is_stream

    @property
    def timeout(self) -> float | None:
        seconds: float | None = self._call.unsigned["context"]["client_config"].read_timeout
        return seconds

    def change(self, changes: Json) -> None:
        self._hides_thinking = self._call.wire.spoils_thinking(changes)
        self._changed = self._call.unsigned | {"body": self._call.wire.changed(changes)}

    def transmit(self) -> Any:
        answer, _ = response = self._send(self._request if self._changed is None else self._sign(self._changed))
        if answer is not None and not self.is_stream:
            http, parsed = answer
            body = parsed.get("body")
            self._content = content = http.content if body is None else body.read()
            if body is not None:  # InvokeModel leaves the reading to its caller
                parsed["body"] = type(body)(io.BytesIO(content), len(content))
                parsed["body"].set_socket_timeout = lambda timeout: None  # it would look for a socket
        return response

    def receive(self, attempt: Attempt, response: Any) -> Any:
        answer, error = response
        if answer is None:
            attempt.fail(error_type(error), may_be_billed(error))
            return response
        (http, parsed), api = answer, self._call.wire.api
        if http.status_code >= 300:
            is_billed = is_gateways_timeout(http.status_code, None, http.headers.get("content-type", ""))
            attempt.fail(status_type(http.status_code), is_billed)
        elif self._content is not None:
            reply = api.read_body(self._content)
            attempt.settle(reply if reply.source else None, reply.error)
            if self._hides_thinking:
                message = parsed["output"]["message"]
                message["content"] = [block for block in message["content"] if "reasoningContent" not in block]
        else:
            events = parsed.get("stream") or parsed["body"]
            tap = _AiohttpTap if self.is_async else _Urllib3Tap
            watch = ReplyWatch(attempt, api.stream_reader(attempt.saw_tool_use))
            events._raw_stream = tap(_Body(events._raw_stream), watch)
            if self._hides_thinking:
                events._event_generator = _without_thinking(events._event_generator, self.is_async)
            if attempt.hold is not None:
                note_stream(attempt.hold)
        return response


class AiobotocoreSender(BotocoreSender):
    async def transmit(self) -> Any:
        request = self._request if self._changed is None else await self._sign(self._changed)
        answer, _ = response = await self._send(request)
        if answer is not None and not self.is_stream:
            http, parsed = answer
            body = parsed.get("body")
            self._content = content = await (http.content if body is None else body.read())
            if body is not None:
                parsed["body"] = type(body)(_refilled(http.raw, content), len(content))
        return response


def _without_thinking(events: Any, is_async: bool) -> object:
    thinking = set()  # the indexes of such blocks

    def passes(event: Any) -> bool:
        payload = decode(event.payload)
        if "reasoningContent" in as_dict(payload.get("delta")):
            thinking.add(payload.get("contentBlockIndex", 0))
        return payload.get("contentBlockIndex") not in thinking

    if is_async:
        return (event async for event in events if passes(event))
    return filter(passes, events)


def _refilled(raw: Any, content: bytes) -> Any:
    """A response that can be read once more. aiobotocore runs on aiohttp, or if asked on httpx."""
    if hasattr(raw, "aiter_raw"):
        stream = library_of(raw).ByteStream(content)
        return type(raw)(raw.status_code, stream=stream, request=raw.request)
    raw.content = asyncio.StreamReader()
    raw.content.feed_data(content)
    raw.content.feed_eof()
    return raw


class _Body:
    """A response of urllib3 or aiohttp, as the byte stream that a tap reads."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw

    def __iter__(self) -> Iterator[bytes]:
        yield from self.raw.stream()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk, _ in self.raw.content.iter_chunks():
            yield chunk

    def close(self) -> None:
        self.raw.close()

    async def aclose(self) -> None:
        self.raw.close()


class _StandIn:
    """Takes the place of a response. What an event stream is not known to use goes to the response itself."""

    _inner: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner.raw, name)


class _Urllib3Tap(SyncTap, _StandIn):
    def stream(self) -> Iterator[bytes]:
        return iter(self)


class _AiohttpTap(AsyncTap, _StandIn):
    @property
    def content(self) -> _AiohttpTap:
        return self

    async def iter_chunks(self) -> AsyncIterator[tuple[bytes, bool]]:
        async for chunk in self:
            yield chunk, True

    def close(self) -> None:
        try:
            self._inner.close()
        finally:
            self._watch.end(None)
