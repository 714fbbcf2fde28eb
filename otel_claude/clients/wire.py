"""A call that is caught on the wire, by httpx or botocore: whether it is one for Claude, and where it goes."""

from __future__ import annotations

import json
import logging
import re
import zlib
from collections.abc import Hashable
from typing import Any

import msgspec
from msgspec import Struct

from ..engine.inputs import ANTHROPIC, BEDROCK, SUBSCRIPTION, SUBSCRIPTION_LOGIN, VERTEX, Endpoint
from ..engine.setup import installed
from ..faults import log_once, report_fault
from ..formats import apis
from ..formats.encoding import Json, as_count, as_dict, as_list, as_text, decode
from ..pricing.names import binds_thinking, most_output, read_name, thinks_by_budget
from ..pricing.rates import PriceList, Server
from ..stop import LimitExceeded

_ACTIONS = {
    "/v1/messages": apis.MESSAGES,
    "/chat/completions": apis.CHAT,
    "/responses": apis.RESPONSES,
    "/converse": apis.CONVERSE,
    "/converse-stream": apis.CONVERSE,
    "/invoke": apis.INVOKE_MODEL,
    "/invoke-with-response-stream": apis.INVOKE_MODEL,
    ":rawPredict": apis.MESSAGES,
    ":streamRawPredict": apis.MESSAGES,
}
ENDINGS = tuple(_ACTIONS)
"""Of the paths that are worth a closer look."""
SHARED_ENDINGS = ("/chat/completions", "/responses")
"""Of those that other vendors' models use too, and where the reply names its model."""

_BEDROCK_MODEL = re.compile(r"/model/(.+)")
_VERTEX_MODEL = re.compile(r"/models/([^/]+)$")
_BEDROCK_HOST = re.compile(r"(?:^|\.)bedrock-[a-z-]+\.([a-z0-9-]+)\.")
_VERTEX_REGION = re.compile(r"/locations/([^/]+)/")
_MODEL = re.compile(rb'"model"\s*:\s*"([^"\\]{1,200})"')
_LIMIT = re.compile(rb'"max_?(?:completion_|output_)?[tT]okens"\s*:\s*(\d{1,9})')
_STREAMS = re.compile(rb'"stream"\s*:\s*true')
_GZIP, _MOST_UNPACKED = b"\x1f\x8b", 64 << 20
_NO_USAGE = (
    "A Chat Completions stream does not ask for its usage. If none comes, it is charged an estimate with no cache"
    ' discount, which can be ten times its cost. Pass stream_options={"include_usage": True}.'
)


class WireCall(Struct, frozen=True):
    server: Server
    api: apis.Api
    sent: Json
    """The body in its own format; empty if it could not be parsed."""
    body: Json
    """The same in the Messages format, with its model and its `max_tokens`."""
    is_stream: bool
    is_routed: bool = False
    limit_sets_thinking: bool = False
    """Whether the relay makes the thinking budget a part of the output limit. A new budget misses the cache."""

    @property
    def messages(self) -> list[Any]:
        """As the caller wrote them."""
        messages = self.sent.get("input" if self.api is apis.RESPONSES else "messages")
        return [{"role": "user", "content": messages}] if isinstance(messages, str) else as_list(messages)

    def changed(self, changes: Json) -> bytes:
        """What to send in its place."""
        if changes.get("max_tokens") == self.body["max_tokens"]:  # which the request may have left to the server
            changes = {name: value for name, value in changes.items() if name != "max_tokens"}
        elif "max_tokens" in changes and self.limit_sets_thinking:
            changes = changes | {"max_tokens": self._steady_limit(changes["max_tokens"])}
        return json.dumps(self.api.change_request(self.sent, changes), separators=(",", ":")).encode()

    def spoils_thinking(self, changes: Json) -> bool:
        """Converse can wrap up only in words, to which the newest models would bind the reply's thinking."""
        return self.api is apis.CONVERSE and "tool_choice" in changes and binds_thinking(self.body["model"])

    def _steady_limit(self, most: int) -> int:
        """Halved until it fits, so that it stays the same from turn to turn."""
        limit: int = self.body["max_tokens"]
        while limit > most:
            limit //= 2
        return max(limit, min(most, as_count(as_dict(self.body.get("thinking")).get("budget_tokens")) + 1))


def recognise(server: Server, path: str, content: object, is_claudes: bool = False) -> WireCall | None:
    """`path` is unquoted, and has one of the `ENDINGS`. `content` that is not bytes is an upload, and is not read.

    `is_claudes` is for a request whose reply has shown that.
    """
    if (setup := installed.active) is None:
        return None
    ending, prices = next(filter(path.endswith, ENDINGS)), setup.prices
    api, model, is_routed = _ACTIONS[ending], "", False
    if ending != "/v1/messages" and ending not in SHARED_ENDINGS:
        named = (_VERTEX_MODEL if api is apis.MESSAGES else _BEDROCK_MODEL).search(path.removesuffix(ending))
        if named is None or not prices.is_metered(model := named[1]):
            return None
    if not isinstance(content, bytes | bytearray):
        if model:
            message = "A request to Claude has a file or a stream for its body, so it passes every cap. Give it bytes."
            log_once(recognise, logging.WARNING, message)
        return None
    content = _unpacked(content) if content.startswith(_GZIP) else content
    if ending in SHARED_ENDINGS:
        model, is_routed = _name_in(content, prices)
        if is_routed and not (is_claudes or prices.has_served_claude(server, model)):
            return None
    sent = decode(content)
    if not _is_a_request(api, sent, content):
        return None
    if not (model := model or (as_text(sent.get("model")) if sent else next(iter(models_in(content)), ""))):
        return None
    models = prices.stands_for(model, server)
    by_budget = next(filter(thinks_by_budget, models), None)
    body = _translated(api, sent | {"model": by_budget or models[0]}) if sent else _by_its_size(content)
    body["model"] = model
    if not isinstance(body.get("max_tokens"), int):
        body["max_tokens"] = max(most_output(read_name(one)) for one in models)
    is_stream, is_openrouter = "stream" in ending or bool(body.get("stream")), server[0].endswith("openrouter.ai")
    gets_usage = is_openrouter or as_dict(sent.get("stream_options")).get("include_usage")
    if api is apis.CHAT and is_stream and not gets_usage:
        log_once(_NO_USAGE, logging.WARNING, _NO_USAGE)
    reasoning = as_dict(sent.get("reasoning"))
    effort = reasoning.get("effort") or reasoning.get("enabled") or (is_openrouter and sent.get("reasoning_effort"))
    return WireCall(server, api, sent, body, is_stream, is_routed, bool(by_budget and effort and effort != "none"))


def _is_a_request(api: apis.Api, sent: Json, content: bytes | bytearray) -> bool:
    """Other services have these paths too, such as one that stores what a model wrote."""
    if not sent:
        return b'"messages"' in content or b'"input"' in content
    if api is apis.RESPONSES:
        return "output" not in sent and any(name in sent for name in ("input", "prompt", "previous_response_id"))
    return isinstance(sent.get("messages"), list)


def models_in(content: bytes | bytearray) -> list[str]:
    """Each `model` in some JSON, at any depth, which need not be whole."""
    return [model.decode(errors="replace") for model in dict.fromkeys(_MODEL.findall(content))]


class _Named(Struct):
    model: str | None = None
    models: list[str] | None = None


_decode_named = msgspec.json.Decoder(_Named).decode


def _name_in(content: bytes | bytearray, prices: PriceList) -> tuple[str, bool]:
    """The model or the list of fallbacks that a request names, and whether only its reply can say if that is Claude.

    It skips the rest, since most requests in these formats are for other vendors.
    """
    try:
        named = _decode_named(content)
        models = [model for model in (named.model, *(named.models or ())) if model]
    except (msgspec.MsgspecError, ValueError, RecursionError):
        models = sorted(models_in(content), key=prices.is_metered)[-1:]
    if models and prices.is_metered(models[0]):
        return models[0], False
    return " or ".join(models) or "default", True


def _unpacked(content: bytes | bytearray) -> bytes:
    try:
        return zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(content, _MOST_UNPACKED)
    except zlib.error:
        return b""


def _translated(api: apis.Api, sent: Json) -> Json:
    try:
        return api.read_request(sent)
    except Exception as error:
        report_fault("Translating a request", error)
        return {"messages": []} | sent  # it is then held by its size


def _by_its_size(content: bytes | bytearray) -> Json:
    """For a body that we cannot parse, though the API may, as one that is nested very deeply."""
    body: Json = {"messages": [{"role": "user", "content": content.decode(errors="replace")}]}
    body["max_tokens"] = max(map(int, _LIMIT.findall(content)), default=None)
    body["stream"] = _STREAMS.search(content) is not None
    if b'"cache_control"' in content:
        body["cache_control"] = {"type": "ephemeral", "ttl": "1h"}
    return body


class WireEndpoint(Endpoint, kw_only=True):
    call: WireCall
    credential: int | None = None
    is_subscription: bool = False

    def server(self) -> tuple[str, int]:
        return self.call.server

    def account(self) -> Hashable:
        return None if self.credential is None else (*self.call.server, self.region, self.credential)

    @property
    def is_routed(self) -> bool:  # type: ignore[override]
        return self.call.is_routed

    def sign_in(self, key: str) -> None:
        """`key` is an API key or an Authorization header, of which only a hash is kept."""
        self.credential = hash(key.partition("/")[0] if key.startswith("AWS4") else key)  # a signature is new each time
        self.is_subscription = key.startswith(SUBSCRIPTION_LOGIN)

    def billed_by(self) -> str:
        return SUBSCRIPTION if self.is_subscription else Endpoint.billed_by(self)

    def stopped(self, error: LimitExceeded) -> None:
        error.messages = list(self.call.messages)


def platform_of(call: WireCall, host: str, path: str) -> tuple[str, str]:
    """The provider, and its region where the URL shows it."""
    if (on_aws := _BEDROCK_HOST.search(host)) or call.api in (apis.CONVERSE, apis.INVOKE_MODEL):
        return BEDROCK, on_aws[1] if on_aws else ""
    if path.endswith("Predict") or host.endswith("aiplatform.googleapis.com"):
        return VERTEX, region[1] if (region := _VERTEX_REGION.search(path)) else ""
    return ANTHROPIC, ""
