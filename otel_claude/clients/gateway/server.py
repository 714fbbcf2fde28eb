"""Carries a gateway's requests. aiohttp moves the bytes, and they are metered as any request of httpx is."""

from __future__ import annotations

import asyncio
import json
import logging
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import lru_cache, partial

import aiohttp
import httpx2
from aiohttp import web
from yarl import URL

from ...faults import log_once, report_fault
from ...formats.errors import status_type
from ...stop import LimitExceeded
from ..httpx import async_metered
from ..unseen import SPENDS_ON_SERVER
from ..wire import ENDINGS
from . import Gateway, gateways, is_capped, seconds_to_retry
from .upstreams import Upstream

Send = Callable[[httpx2.Request], Awaitable[httpx2.Response]]

LARGEST_BODY = 64 * 2**20
"""Twice what the API takes in a request for a reply. An upload is passed on as it comes, and can be any size."""

_LONGEST_WAIT = {"timeout": {"read": 240}}
"""For a hold. Claude Code gives up after 300 s."""
_OF_ONE_HOP = frozenset(
    (
        *(b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"te", b"trailer", b"upgrade"),
        *(b"host", b"expect", b"accept-encoding", b"content-encoding", b"content-length", b"transfer-encoding"),
    )
)
_NEVER_LEFT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError, ValueError)
_parsed_url = lru_cache(64)(httpx2.URL)


async def serve_forever(listener: socket.socket) -> None:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=60),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),  # the program decides how long a reply may take
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Content-Type", "User-Agent"),
    ) as session:
        handle = partial(_handle, session)
        server = web.Server(handle, access_log=None, handler_cancellation=True, max_field_size=65_536)
        await (await asyncio.get_running_loop().create_server(server, sock=listener, backlog=1024)).serve_forever()


async def _handle(session: aiohttp.ClientSession, incoming: web.BaseRequest) -> web.StreamResponse:
    secret, _, rest = incoming.raw_path.removeprefix("/").partition("/")
    name, _, path = rest.partition("/")
    gateway = gateways.get(secret)
    if gateway is None or name not in gateway.upstreams:
        return _error(404, "Not found.")
    exchange = Exchange(session, gateway, gateway.upstreams[name], incoming)
    try:
        return await exchange.answer(f"/{path}")
    except web.RequestPayloadError:
        return exchange.broken(400, "The request's body does not match its content-encoding or length.")
    except Exception as error:  # aiohttp would log its text, which may quote a prompt
        if not isinstance(error, ConnectionError):
            report_fault("The gateway", error, "the request is refused")
        return exchange.broken(500, "otel-claude's gateway has a fault, which is in its log.")


class Exchange:
    """One request of the program's, and its response."""

    def __init__(
        self, session: aiohttp.ClientSession, gateway: Gateway, upstream: Upstream, incoming: web.BaseRequest
    ) -> None:
        self._session, self._gateway, self._upstream, self._incoming = session, gateway, upstream, incoming
        self._headers = httpx2.Headers(_end_to_end(incoming.raw_headers))
        self._outgoing: web.StreamResponse | None = None
        """Once its head has been sent."""

    async def answer(self, path: str) -> web.StreamResponse:
        incoming, gateway = self._incoming, self._gateway
        url = _parsed_url(self._upstream.url(path, incoming.headers))
        is_post, path = incoming.method == "POST", url.path
        is_call = is_post and path.endswith(ENDINGS) and "/count-tokens" not in path
        on_server = SPENDS_ON_SERVER.search(path) if is_post else None
        if is_call or on_server:
            gateway.calls += 1
        if (body := await self._read(is_whole=is_call or self._upstream.must_sign(incoming.headers))) is None:
            return _error(413, f"otel-claude's gateway takes a request of up to {LARGEST_BODY // 2**20} MiB.")
        if not gateway.is_open:  # it has been closed while the body came
            return _error(404, "Not found.")
        content = httpx2.ByteStream(body)  # given this way, it makes httpx add no headers
        request = httpx2.Request(incoming.method, url, headers=self._headers, stream=content, extensions=_LONGEST_WAIT)
        request.read()
        if not (is_call or on_server):
            return await self._pass_on(request, partial(self._send, stream=True))
        context = gateway.context_for(incoming.headers, body).copy()
        task = asyncio.create_task(self._pass_on(request, partial(self._send_paid, on_server)), context=context)
        gateway.in_flight.add(task)
        try:
            return await task
        finally:
            gateway.in_flight.discard(task)

    async def _read(self, is_whole: bool) -> bytes | None:
        """`None` for one that is too large. An upload is left unread, to be passed on as it comes."""
        incoming, length = self._incoming, self._incoming.content_length
        if is_whole and (length or 0) > LARGEST_BODY:
            return None
        if incoming.headers.get("expect", "").lower() == "100-continue" and incoming.transport is not None:
            incoming.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if not is_whole and (length is None or length > LARGEST_BODY):
            if length and "content-encoding" not in incoming.headers:
                self._headers["content-length"] = str(length)
            return b""
        chunks, size = [], 0
        while chunk := await incoming.content.readany():
            chunks.append(chunk)
            if (size := size + len(chunk)) > LARGEST_BODY:
                return None
        return b"".join(chunks)

    async def _pass_on(self, request: httpx2.Request, send: Send) -> web.StreamResponse:
        try:
            return await self._relay(await send(request))
        except LimitExceeded as stop:
            return await self._refuse(stop)
        except httpx2.TransportError as error:
            return self.broken(502, f"otel-claude's gateway could not reach {request.url.netloc.decode()}: {error}")

    async def _send_paid(self, on_server: re.Match[str] | None, request: httpx2.Request) -> httpx2.Response:
        self._gateway.check(self._incoming.headers)
        if on_server:
            _check_unmetered(on_server[1].removeprefix("messages/").partition("/")[0])
            return await self._send(request)
        response: httpx2.Response = await async_metered(self._send, (request,), {})
        return response

    async def _send(self, request: httpx2.Request, stream: bool = False) -> httpx2.Response:
        """As `AsyncClient.send` does, but only JSON and errors are read whole. httpx's own pool is slow."""
        url, upstream, unread = _for_aiohttp(request.url), self._upstream, self._incoming.content
        headers = dict(self._headers.items())  # the engine changes only the body
        if upstream.must_sign(headers):
            try:
                headers = await asyncio.to_thread(upstream.signed, request.method, str(url), headers, request.content)
            except Exception as error:
                raise httpx2.ConnectError(f"the request could not be signed. {error}") from None
        try:
            answer = await self._session.request(
                request.method,
                url,
                headers=headers,
                data=(request.content or None) if unread.at_eof() else unread,
                proxy=upstream.proxy(url.scheme, request.url.netloc.decode()),
                ssl=upstream.tls() if url.scheme == "https" else True,
            )
            content = None
            if answer.status >= 300 or (answer.content_type == "application/json" and not stream):
                content = await answer.read()
        except _NEVER_LEFT as error:
            raise httpx2.ConnectError(_described(error)) from None
        except aiohttp.ClientError as error:
            raise httpx2.ReadError(_described(error)) from None
        response = httpx2.Response(
            answer.status,
            headers=_end_to_end(answer.raw_headers),
            stream=_Body(answer) if content is None else httpx2.ByteStream(content),
            request=request,
        )
        if content is not None:
            response.read()
        return response

    async def _relay(self, response: httpx2.Response) -> web.StreamResponse:
        headers = response.headers.multi_items()
        if response.is_closed:
            return web.Response(status=response.status_code, headers=headers, body=response.content)
        try:
            self._outgoing = web.StreamResponse(status=response.status_code, headers=headers)
            await self._outgoing.prepare(self._incoming)
            async for chunk in response.aiter_raw():
                await self._outgoing.write(chunk)
            return self._outgoing
        finally:
            await response.aclose()

    async def _refuse(self, stop: LimitExceeded) -> web.StreamResponse:
        text, seconds = self._gateway.refused(stop), seconds_to_retry(stop)
        status = 402 if seconds is None else 429
        if status == 402 and self._incoming.headers.get("user-agent", "").startswith("litellm/"):
            status = 400  # it takes a 402 for a lost connection, which its callers retry
        if self._outgoing is None:
            retry = {"x-should-retry": "false"} if seconds is None else {"retry-after": str(seconds)}
            return _error(status, text, retry)
        if self._outgoing.content_type != "text/event-stream":
            return self.broken(status, text)
        await self._outgoing.write(b"event: error\ndata: %b\n\n" % _error_body(status, text))
        return self._outgoing

    def broken(self, status: int, text: str) -> web.StreamResponse:
        """A response that has begun can only be cut off."""
        if self._outgoing is None:
            return _error(status, text)
        if self._incoming.transport is not None:
            self._incoming.transport.close()
        return self._outgoing


class _Body(httpx2.AsyncByteStream):
    def __init__(self, answer: aiohttp.ClientResponse) -> None:
        self._answer = answer

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while chunk := await self._answer.content.readany():
                yield chunk
        except aiohttp.ClientError as error:
            raise httpx2.ReadError(_described(error)) from None

    async def aclose(self) -> None:
        self._answer.close()  # one that was read to its end has given its connection back


def _check_unmetered(kind: str) -> None:
    if is_capped():
        raise LimitExceeded(f"Stopped: {kind} spend on the server, where no cap can see them.", reason="unmetered")
    log_once(("gateway", kind), logging.WARNING, "The cost of %s is not counted, since they spend on the server.", kind)


@lru_cache(64)
def _for_aiohttp(url: httpx2.URL) -> URL:
    return URL(str(url), encoded=True)


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """aiohttp unpacks bodies in both directions, so their encoding and length are of one hop too."""
    return [header for header in headers if header[0].lower() not in _OF_ONE_HOP]


def _described(error: Exception) -> str:
    """Other errors quote the URL, or the proxy's, which may hold a password."""
    return str(error) if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__


def _error(status: int, text: str, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(status=status, headers=headers, body=_error_body(status, text), content_type="application/json")


def _error_body(status: int, text: str) -> bytes:
    kind = "api_error" if status >= 500 else status_type(status)
    return json.dumps({"type": "error", "error": {"type": kind, "message": text}}).encode()
