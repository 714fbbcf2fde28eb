"""One tenant's clients, which stay open as a service's do. Each of `senders` is a format and a way to send it."""

import contextlib
import json
import ssl
from http.client import IncompleteRead

import aiohttp
import anthropic
import botocore.exceptions
import httpx
import httpx2
import urllib3

from otel_claude.clients.anthropic.http import http
from tests.clients.agents import BEDROCK_MODEL, Chat, Converse, Messages, async_bedrock, bedrock
from tests.support import MODEL

from .commands import GatewayError

FAILURES = (
    anthropic.APIError,
    http.TransportError,
    httpx.HTTPError,
    httpx2.HTTPError,
    botocore.exceptions.ClientError,
    botocore.exceptions.HTTPClientError,
    urllib3.exceptions.ProtocolError,
    aiohttp.ClientError,
    GatewayError,
    IncompleteRead,
)
"""What the clients raise when the API rejects a call or cuts it short."""
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # never used, and quicker to make than the default
_SDK = {"api_key": "k", "max_retries": 1, "timeout": 120}  # without a timeout, it wants a long call to be a stream
_HTTPX = {"trust_env": False, "verify": _TLS, "timeout": 120}
_BOTO = {"retries": {"total_max_attempts": 1}}  # its retries wait for seconds
_CHAT_PATH = "/v1/chat/completions"


class PoolForEachRequest(http.BaseTransport):
    """Collecting a dropped stream takes its pool's lock, and would hang if that were held here or before a fork."""

    def handle_request(self, request):
        return http.HTTPTransport(verify=_TLS).handle_request(request)


def _chat_body(request, stream):
    return request | {"model": MODEL} | ({"stream": True, "stream_options": {"include_usage": True}} if stream else {})


def _chat_reply(lines):
    chunks = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
    if any("error" in chunk for chunk in chunks):
        raise httpx.HTTPError("the stream ended with an error")
    return Chat().join(chunks)


class Clients:
    def __init__(self, url):
        self.url = url
        self.sdk = anthropic.Anthropic(base_url=url, **_SDK)
        self.dropper = self.sdk.with_options(http_client=http.Client(transport=PoolForEachRequest(), trust_env=False))
        _ = self.sdk.messages.batches, self.dropper.messages  # cached under a lock, which a fork must not meet
        self._httpx, self._bedrock = httpx.Client(base_url=url, **_HTTPX), bedrock(url, **_BOTO)
        self.senders = {
            "anthropic": (Messages(), self._messages),
            "httpx": (Chat(), self._chat),
            "boto3": (Converse(), self._converse),
        }

    def _messages(self, request, stream):
        if not stream:
            return self.sdk.messages.create(model=MODEL, **request).to_dict()
        with self.sdk.messages.stream(model=MODEL, **request) as events:
            return events.get_final_message().to_dict()

    def _chat(self, request, stream):
        if not stream:
            return self._httpx.post(_CHAT_PATH, json=_chat_body(request, stream)).raise_for_status().json()
        with self._httpx.stream("POST", _CHAT_PATH, json=_chat_body(request, stream)) as response:
            return _chat_reply(response.raise_for_status().iter_lines())

    def _converse(self, request, stream):
        if not stream:
            return self._bedrock.converse(modelId=BEDROCK_MODEL, **request)
        with contextlib.closing(self._bedrock.converse_stream(modelId=BEDROCK_MODEL, **request)["stream"]) as events:
            return Converse().join(list(events))


class AsyncClients:
    @classmethod
    async def open(cls, url, stack):
        self, enter = cls(), stack.enter_async_context
        self.sdk = await enter(anthropic.AsyncAnthropic(base_url=url, **_SDK))
        # httpx itself loses a connection when a request is cancelled at the wrong moment, with or without our hooks.
        self._httpx = await enter(httpx2.AsyncClient(base_url=url, **_HTTPX))
        self._bedrock = await enter(async_bedrock(url, **_BOTO))
        self.senders = {
            "async anthropic": (Messages(), self._messages),
            "async httpx": (Chat(), self._chat),
            "aiobotocore": (Converse(), self._converse),
        }
        return self

    async def _messages(self, request, stream):
        if not stream:
            return (await self.sdk.messages.create(model=MODEL, **request)).to_dict()
        async with self.sdk.messages.stream(model=MODEL, **request) as events:
            return (await events.get_final_message()).to_dict()

    async def _chat(self, request, stream):
        if not stream:
            return (await self._httpx.post(_CHAT_PATH, json=_chat_body(request, stream))).raise_for_status().json()
        async with self._httpx.stream("POST", _CHAT_PATH, json=_chat_body(request, stream)) as response:
            return _chat_reply([line async for line in response.raise_for_status().aiter_lines()])

    async def _converse(self, request, stream):
        if not stream:
            return await self._bedrock.converse(modelId=BEDROCK_MODEL, **request)
        response = await self._bedrock.converse_stream(modelId=BEDROCK_MODEL, **request)
        with contextlib.closing(response["stream"]) as events:
            return Converse().join([event async for event in events])
