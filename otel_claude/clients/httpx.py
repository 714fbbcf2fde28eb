"""httpx and httpx2, caught at `send`. That covers LiteLLM, the `openai` package and older `anthropic` versions."""

from __future__ import annotations

import sys
from functools import partial
from types import FrameType
from typing import Any

from .. import hooks
from ..engine.attempt import Attempt
from ..engine.inputs import Delivery
from ..formats.apis import WholeReader
from ..formats.encoding import Json
from ..formats.stream import BodyReader
from ..hooks import Args, Function, Hook, Kwargs
from . import responses
from .errors import status_type
from .sender import InTurn, Sender, begin_turn, is_sending
from .wire import ENDINGS, WireCall, WireEndpoint, platform_of, recognise

_KEYS = ("x-api-key", "api-key", "authorization")
_BODY_SIGNATURES = {"x-amz-content-sha256", "content-digest", "content-md5", "digest", "signature"}
_PASS_REQUESTS_ON = ("_attempt_request", "_send_single_request", "_do_get_response")  # of anthropic, httpx and botocore
_RUN_EVENT_HOOKS = ("_send_handling_auth", "_emit")  # of httpx and botocore


def attach_httpx() -> None:
    _attach("httpx")


def attach_httpx2() -> None:
    _attach("httpx2")


def _attach(library: str) -> None:
    hooks.apply(
        [
            Hook(library, "Client.send", _send, ("request",), ("stream",)),
            Hook(library, "AsyncClient.send", _async_send, ("request",), ("stream",)),
        ]
    )


def _send(original: Function, client: Any, args: Args, kwargs: Kwargs) -> Any:
    sender = _begin(original, args, kwargs, is_async=False) if _may_be_claude(args, kwargs) else None
    if sender is None:
        return original(*args, **kwargs)
    with InTurn(sender.turn):
        response = sender.send()
    if not (kwargs.get("stream") or response.is_closed):
        try:
            response.read()
        finally:
            response.close()
    return response


def _async_send(original: Function, client: Any, args: Args, kwargs: Kwargs) -> Any:
    return async_metered(original, args, kwargs) if _may_be_claude(args, kwargs) else original(*args, **kwargs)


async def async_metered(original: Function, args: Args, kwargs: Kwargs) -> Any:
    """`original` works as `AsyncClient.send` does. The gateway, which has no httpx client, comes in here too."""
    sender = _begin(original, args, kwargs, is_async=True)
    if sender is None:
        return await original(*args, **kwargs)
    with InTurn(sender.turn):
        response = await sender.async_send()
    if not (kwargs.get("stream") or response.is_closed):
        try:
            await response.aread()
        finally:
            await response.aclose()
    return response


def _may_be_claude(args: Args, kwargs: Kwargs) -> bool:
    """All that any other request costs."""
    request: Any = args[0] if args else kwargs.get("request")
    if getattr(request, "method", None) != "POST" or (is_sending.get() and is_passed_on()):
        return False
    return bool(request.url.path.endswith(ENDINGS))


def is_passed_on() -> bool:
    """Whether a request that is made beneath a metered one is that same call, on its way down.

    The context cannot tell, since a client's event hooks share it, and so do the tasks that they start.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name not in _RUN_EVENT_HOOKS:
        if frame.f_code.co_name in _PASS_REQUESTS_ON:
            return True
        frame = frame.f_back
    return False


def _begin(original: Function, args: Args, kwargs: Kwargs, is_async: bool) -> Sender | None:
    """Raises `LimitExceeded`."""
    request = args[0] if args else kwargs["request"]
    call = recognise(request.url.path, getattr(request, "_content", None))  # a streamed upload has none
    if call is None:
        return None
    headers = dict(request.headers.items())
    if (turn := begin_turn(partial(HttpxEndpoint.of, call, request.url, headers), call.body)) is None:
        return None
    is_signed = headers.get("authorization", "").startswith("AWS4") or not _BODY_SIGNATURES.isdisjoint(headers)
    delivery = Delivery(
        is_async=is_async,
        is_stream=call.is_stream,
        can_change=not is_signed,
        can_repeat=not (call.is_stream or kwargs.get("stream") or "idempotency-key" in headers),
        can_close=not is_async or turn.origin.event_loop is not None,
        ends_at_stop_reason=True,  # LiteLLM does
        timeout=request.extensions.get("timeout", {}).get("read"),
    )
    options = {name: value for name, value in kwargs.items() if name != "request"}
    if call.is_stream:  # so that we see it as it comes, even where the caller reads it whole
        options["stream"] = True
    return HttpxSender(turn, call.body, delivery, call, request, partial(original, **options))


class HttpxEndpoint(WireEndpoint):
    @classmethod
    def of(cls, call: WireCall, url: Any, headers: dict[str, str]) -> HttpxEndpoint:
        port = url.port or (80 if url.scheme == "http" else 443)
        endpoint = cls(*platform_of(call, url.host, url.path), url.host, port, call.sent["messages"])
        if key := next(filter(None, map(headers.get, _KEYS)), None):
            endpoint.sign_in(key)
        return endpoint


class HttpxSender(Sender):
    _call: WireCall
    _request: Any
    _send: Function

    def change(self, changes: Json) -> None:
        old, content = self._request, self._call.changed(changes)  # the caller may send its own request again
        headers = [pair for pair in old.headers.raw if pair[0].lower() not in (b"content-length", b"transfer-encoding")]
        self._request = type(old)(old.method, old.url, headers=headers, content=content, extensions=old.extensions)

    def transmit(self) -> Any:
        return self._send(self._request)

    def receive(self, attempt: Attempt, response: Any) -> Any:
        if not response.is_success:
            self.turn.error = status_type(response.status_code)  # httpx raises nothing for it
        return responses.meter(attempt, response, self._call.api.read_body, self._reader)[0]

    def _reader(self, attempt: Attempt, media: str) -> BodyReader:
        api = self._call.api
        is_stream = "event" in media or (self._call.is_stream and "application/json" not in media)
        return api.stream_reader(attempt.saw_tool_use) if is_stream else WholeReader(api)
