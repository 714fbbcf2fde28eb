"""A call that is caught on the wire, by httpx or botocore: whether it is one for Claude, and where it goes."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Hashable, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from ..engine.inputs import ANTHROPIC, BEDROCK, SUBSCRIPTION, VERTEX, Endpoint
from ..engine.setup import installed
from ..faults import log_once, report_fault
from ..formats import apis
from ..formats.encoding import Json, as_dict, as_text, decode
from ..stop import LimitExceeded

_ACTIONS = {
    "/v1/messages": apis.MESSAGES,
    "/chat/completions": apis.CHAT,
    "/converse": apis.CONVERSE,
    "/converse-stream": apis.CONVERSE,
    "/invoke": apis.INVOKE_MODEL,
    "/invoke-with-response-stream": apis.INVOKE_MODEL,
    ":rawPredict": apis.MESSAGES,
    ":streamRawPredict": apis.MESSAGES,
}
ENDINGS = tuple(_ACTIONS)
"""Of the paths that are worth a closer look."""

_BEDROCK_MODEL = re.compile(r"/model/(.+)")
_VERTEX_MODEL = re.compile(r"/models/([^/]+)$")
_BEDROCK_HOST = re.compile(r"(?:^|\.)bedrock-[a-z-]+\.([a-z0-9-]+)\.")
_VERTEX_REGION = re.compile(r"/locations/([^/]+)/")
_NO_USAGE = (
    "A Chat Completions stream does not ask for its usage. If none comes, it is charged an estimate with no cache"
    ' discount, which can be ten times its cost. Pass stream_options={"include_usage": True}.'
)


class WireCall(Struct, frozen=True):
    api: apis.Api
    sent: Json
    """The body in its own format."""
    body: Json
    """The same in the Messages format, with its model and its `max_tokens`."""
    is_stream: bool

    def changed(self, changes: Json) -> bytes:
        """What to send in its place."""
        if changes.get("max_tokens") == self.body["max_tokens"]:  # which the request may have left to the server
            changes = {name: value for name, value in changes.items() if name != "max_tokens"}
        return json.dumps(self.api.change_request(self.sent, changes), separators=(",", ":")).encode()


def recognise(path: str, content: object) -> WireCall | None:
    """`path` is unquoted, and has one of the `ENDINGS`. `content` that is not bytes is an upload, and is not read."""
    if (setup := installed.active) is None:
        return None
    ending = next(filter(path.endswith, ENDINGS))
    api, model = _ACTIONS[ending], None
    if ending not in ("/v1/messages", "/chat/completions"):
        named = (_VERTEX_MODEL if api is apis.MESSAGES else _BEDROCK_MODEL).search(path.removesuffix(ending))
        if named is None or not setup.prices.is_metered(model := named[1]):
            return None
    if not isinstance(content, bytes | bytearray):
        if model is not None:
            message = "A request to Claude has a file or a stream for its body, so it passes every cap. Give it bytes."
            log_once(recognise, logging.WARNING, message)
        return None
    if api is apis.CHAT and not setup.prices.is_metered(_model_in(content)):
        return None
    sent = decode(content)
    is_stream = "stream" in ending if model else bool(sent.get("stream"))
    model = model or sent.get("model")
    if not (isinstance(sent.get("messages"), list) and model and isinstance(model, str)):
        return None
    if api is apis.CHAT and is_stream and not as_dict(sent.get("stream_options")).get("include_usage"):
        log_once(_NO_USAGE, logging.WARNING, _NO_USAGE)
    try:
        body = api.read_request(sent)
    except Exception as error:
        report_fault("Translating a request", error)
        body = dict(sent)  # it is then held by its size
    body["model"] = model
    if not isinstance(body.get("max_tokens"), int):
        body["max_tokens"] = setup.prices.most_output(model)
    return WireCall(api, sent, body, is_stream or bool(sent.get("stream")))


class _Named(Struct):
    model: str = ""


_decode_named = msgspec.json.Decoder(_Named).decode


def _model_in(content: bytes | bytearray) -> str:
    """Skips the rest, since most requests in this format are for other vendors."""
    try:
        return _decode_named(content).model
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return as_text(decode(content).get("model"))


class WireEndpoint(Endpoint):
    host: str = ""
    port: int = 0
    messages: Sequence[Any] = ()
    """As the caller wrote them."""
    credential: int | None = None
    is_subscription: bool = False

    def server(self) -> tuple[str, int]:
        return self.host, self.port

    def account(self) -> Hashable:
        return None if self.credential is None else (self.host, self.port, self.region, self.credential)

    def sign_in(self, key: str) -> None:
        """`key` is an API key or an Authorization header, of which only a hash is kept."""
        self.credential = hash(key.partition("/")[0] if key.startswith("AWS4") else key)  # a signature is new each time
        self.is_subscription = key.startswith("Bearer sk-ant-oat")

    def billed_by(self) -> str:
        return SUBSCRIPTION if self.is_subscription else Endpoint.billed_by(self)

    def stopped(self, error: LimitExceeded) -> None:
        error.messages = list(self.messages)


def platform_of(call: WireCall, host: str, path: str) -> tuple[str, str]:
    """The provider, and its region where the URL shows it."""
    if (on_aws := _BEDROCK_HOST.search(host)) or call.api in (apis.CONVERSE, apis.INVOKE_MODEL):
        return BEDROCK, on_aws[1] if on_aws else ""
    if path.endswith("Predict") or host.endswith("aiplatform.googleapis.com"):
        return VERTEX, region[1] if (region := _VERTEX_REGION.search(path)) else ""
    return ANTHROPIC, ""
