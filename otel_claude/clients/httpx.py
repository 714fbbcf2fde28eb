"""httpx and httpx2, caught at `send`. That covers LiteLLM, the `openai` package and older `anthropic` versions."""

from __future__ import annotations

import re
import sys
import time
from functools import partial
from types import FrameType
from typing import Any

from .. import hooks
from ..call import Attempt, Sender, Turn, sending
from ..context import origin
from ..engine.inputs import Origin
from ..faults import contained
from ..formats.encoding import Json
from ..hooks import Args, Function, Hook, Kwargs
from . import responses, routed
from .wire import ENDINGS, SHARED_ENDINGS, WireCall, WireEndpoint, platform_of, recognise

_KEYS = ("x-api-key", "api-key", "authorization")
_SIGNS = re.compile(r"signature|hmac|digest|md5|sha-?\d|checksum|\b(?:sig|sign|hash)\b")
_OF_THE_OLD_BODY = (b"content-length", b"transfer-encoding", b"content-encoding")
_PASS_REQUESTS_ON = ("_attempt_request", "_send_single_request", "_do_get_response")  # of anthropic, httpx and botocore
_RUN_EVENT_HOOKS = ("_send_handling_auth", "_emit")  # of httpx and botocore


def attach_httpx() -> None:
    _attach("httpx")


def attach_httpx2() -> None:
    _attach("httpx2")


def attach_litellm() -> None:
    """LiteLLM sends Messages from Rust, whatever `LITELLM_RUST` says, unless it finds a reason to use httpx."""
    hooks.apply([Hook("litellm.rust_bridge.host.http_transport", "sends_through_python", lambda *_: True)])


def _attach(library: str) -> None:
    hooks.apply(
        [
            Hook(library, "Client.send", _send, ("request",), ("stream",)),
            Hook(library, "AsyncClient.send", _async_send, ("request",), ("stream",)),
        ]
    )


def _send(original: Function, client: Any, args: Args, kwargs: Kwargs) -> Any:
    if not _may_be_claude(args, kwargs):
        return original(*args, **kwargs)
    request = args[0] if args else kwargs["request"]
    sender = _begin(original, client, request, kwargs, is_async=False)
    if sender is None:
        at = time.time_ns()
        return _overheard(request, original(*args, **kwargs), at, is_async=False)
    with sender.turn:
        response = sender.send()
    if not (kwargs.get("stream") or response.is_closed):
        try:
            response.read()
        finally:
            response.close()
    return response


def _async_send(original: Function, client: Any, args: Args, kwargs: Kwargs) -> Any:
    if not _may_be_claude(args, kwargs):
        return original(*args, **kwargs)
    return async_metered(original, args, kwargs, client)


async def async_metered(original: Function, args: Args, kwargs: Kwargs, client: Any = None) -> Any:
    """`original` works as `AsyncClient.send` does. The gateway, which has no httpx client, comes in here too."""
    request = args[0] if args else kwargs["request"]
    sender = _begin(original, client, request, kwargs, is_async=True)
    if sender is None:
        at = time.time_ns()
        return _overheard(request, await original(*args, **kwargs), at, is_async=True)
    with sender.turn:
        response = await sender.async_send()
    if not (kwargs.get("stream") or response.is_closed or client is None):  # the gateway passes it on as it comes
        try:
            await response.aread()
        finally:
            await response.aclose()
    return response


def _may_be_claude(args: Args, kwargs: Kwargs) -> bool:
    """All that any other request costs."""
    request: Any = args[0] if args else kwargs.get("request")
    if getattr(request, "method", None) != "POST" or (sending.get() and is_passed_on()):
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


def _begin(original: Function, client: Any, request: Any, kwargs: Kwargs, is_async: bool) -> Sender | None:
    """Raises `LimitExceeded`."""
    call = recognise(_server(request.url), request.url.path, getattr(request, "_content", None))  # an upload has none
    if call is None:
        return None
    headers = dict(request.headers.items())  # as they are now, since the client's `auth` may add to them
    if (turn := Turn.begin(partial(_endpoint, call, request.url, headers), call.body)) is None:
        return None
    options = {name: value for name, value in kwargs.items() if name != "request"}
    if call.is_stream:  # so that we see it as it comes, even where the caller reads it whole
        options["stream"] = True
        if client is not None:
            responses.watch_beneath_hooks(client, is_async)
    can_repeat = not (options.get("stream") or call.limit_sets_thinking or "idempotency-key" in headers)
    return HttpxSender(
        call,
        request,
        partial(original, **options),
        client,
        can_repeat,
        turn=turn,
        body=call.body,
        is_async=is_async,
        is_stream=call.is_stream,
        can_change=bool(call.sent) and not _is_signed(headers),
        can_close=call.is_stream and responses.can_close(client, turn.endpoint, call.sent),
        ends_at_stop_reason=True,  # LiteLLM does
    )


def _is_signed(headers: dict[str, str]) -> bool:
    """Gateways each have a header of their own for that, so any whose name suggests it counts."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    return _SIGNS.search(" ".join([*headers, scheme.lower() if credentials else ""])) is not None


def _overheard(request: Any, response: Any, at: int, is_async: bool) -> Any:
    """For a request that left unmetered, `at` that time."""
    if request.url.path.endswith(SHARED_ENDINGS) and (content := getattr(request, "_content", None)):
        routed.overhear(response, content, partial(_charge, request, contained(origin)(), at, is_async), is_async)
    return response


def _charge(request: Any, place: Origin | None, at: int, is_async: bool, response: Any) -> None:
    call = recognise(_server(request.url), request.url.path, request.content, is_claudes=True)
    if call is None:
        return
    endpoint = partial(_endpoint, call, request.url, dict(request.headers.items()))
    if (turn := Turn.begin(endpoint, call.body, origin=place, at=at)) is not None:
        sender = HttpxSender(call, request, lambda _: response, turn=turn, body=call.body, can_change=False)
        sender.is_async, sender.is_stream = is_async, call.is_stream
        with turn:
            sender.charge_late(response)


def _server(url: Any) -> tuple[str, int]:
    return url.host, url.port or (80 if url.scheme == "http" else 443)


def _endpoint(call: WireCall, url: Any, headers: dict[str, str]) -> WireEndpoint:
    endpoint = WireEndpoint(*platform_of(call, url.host, url.path), call=call)
    if key := next(filter(None, map(headers.get, _KEYS)), None):
        endpoint.sign_in(key)
    return endpoint


class HttpxSender(Sender):
    _call: WireCall
    _request: Any
    _send: Function
    _client: Any = None
    _can_repeat: bool = False

    @property
    def can_repeat(self) -> bool:
        return self._can_repeat

    @property
    def timeout(self) -> float | None:
        seconds: float | None = self._request.extensions.get("timeout", {}).get("read")
        return seconds

    def change(self, changes: Json) -> None:
        if self._call.spoils_thinking(changes):  # so the last turn is not asked for, and may end in a stop
            changes = {name: value for name, value in changes.items() if name != "tool_choice"}
        old, content = self._request, self._call.changed(changes)  # the caller may send its own request again
        headers = [pair for pair in old.headers.raw if pair[0].lower() not in _OF_THE_OLD_BODY]
        self._request = type(old)(old.method, old.url, headers=headers, content=content, extensions=old.extensions)

    def transmit(self) -> Any:
        return self._send(self._request)

    def receive(self, attempt: Attempt, response: Any) -> Any:
        responses.meter(attempt, response, self._client, self._call.api)
        return response

    def watch_early(self, attempt: Attempt, response: Any) -> None:
        self.receive(attempt, response)
