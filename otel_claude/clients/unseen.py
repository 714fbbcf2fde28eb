"""Warns, once for each client, when a call to Claude that we cannot meter is made under a cap or a budget.

These hooks only look. Each is on a function that every such call passes through, and that no other hook of ours is on.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from typing import Any

from .. import hooks
from ..call import sending
from ..context import origin
from ..engine.setup import installed
from ..faults import contained, log_once
from ..formats.encoding import as_dict
from ..hooks import Args, Function, Hook, Kwargs
from ..integrations import is_on

SPENDS_ON_SERVER = re.compile(
    r"/v1/(messages/batches|dreams|sessions(?:/[^/?]+/events)?|deployments(?:/[^/?]+/(?:run|unpause))?)/?(\?|$)"
)
"""The paths at which a POST starts work that is billed later."""
_MODEL_IN_PATH = re.compile(
    r"/model/([^?]+)/(?:invoke|converse)|/publishers/anthropic/models/([^?:]+):(?:stream)?[rR]awPredict"
)
_MODEL_IN_BODY = re.compile(r"/(?:v1/messages|chat/completions|responses)(?:\?|$)")
_MODEL = re.compile(rb'"model"\s*:\s*"([^"]{1,200})"')
_SOME_MODEL = "claude-sonnet"
_NO_HOOK = "Call Claude through a client that is covered: `otel-claude doctor` lists them. Or use `otel-claude run`."

ModelOf = Callable[..., object]
"""Takes a hooked function's own arguments, and gives the model that they are for, if any."""


def watch_dspy() -> None:
    def model_of(request: Any, **_: object) -> object:
        return request.model

    _watch("DSPy's own client", "dspy.clients.engines.lm15_engine", "_Routing._target", ("request",), model_of)


def watch_requests() -> None:
    def model_of(request: Any, **_: object) -> object:
        return _model(request.url, request.body) if request.method == "POST" else None

    _watch("requests", "requests.sessions", "Session.send", ("request",), model_of)


def watch_aiohttp() -> None:
    def model_of(method: str, str_or_url: object, **given: Any) -> object:
        return _model(str(str_or_url), given.get("json") or given.get("data")) if method.upper() == "POST" else None

    _watch("aiohttp", "aiohttp.client", "ClientSession._request", ("method", "str_or_url"), model_of)


def watch_urllib() -> None:
    def model_of(fullurl: Any, data: object = None, *_: object, **__: object) -> object:
        return _model(getattr(fullurl, "full_url", fullurl), data or getattr(fullurl, "data", None))

    _watch("urllib", "urllib.request", "OpenerDirector.open", ("fullurl", "data"), model_of)


def watch_httpx(library: str = "httpx") -> None:
    def model_of(request: Any) -> object:
        return _model(request.url.path, getattr(request, "_content", None)) if request.method == "POST" else None

    for owner in ("Client", "AsyncClient"):
        _watch(library, library, f"{owner}._send_single_request", ("request",), model_of, left_out="httpx")


def watch_httpx2() -> None:
    watch_httpx("httpx2")


def watch_botocore(library: str = "botocore", owner: str = "BaseClient") -> None:
    def model_of(operation_name: str, api_params: object) -> object:
        return as_dict(api_params).get("modelId") if operation_name.startswith(("Converse", "InvokeModel")) else None

    parameters = "operation_name", "api_params"
    _watch(library, f"{library}.client", f"{owner}._make_api_call", parameters, model_of, left_out="botocore")


def watch_aiobotocore() -> None:
    watch_botocore("aiobotocore", "AioBaseClient")


def watch_agent_sdk() -> None:
    module = "claude_agent_sdk._internal.query"
    _watch("claude-agent-sdk", module, "Query.start", (), lambda: _SOME_MODEL, left_out="agent_sdk")


def _watch(
    client: str, module: str, path: str, parameters: tuple[str, ...], model_of: ModelOf, left_out: str | None = None
) -> None:
    """`left_out` is the integration that covers this client, which is then watched only while that is off."""
    cure = _NO_HOOK if left_out is None else f"Do not leave {left_out!r} out of instrument(integrations=)."

    @contained
    def look(args: Args, kwargs: Kwargs) -> None:
        model, setup = model_of(*args, **kwargs), installed.active
        if not isinstance(model, str) or setup is None or sending.get() or (left_out and is_on(left_out)):
            return
        run = origin().run
        is_capped = setup.has_budgets or (run.has_cap(setup.limits) if run else setup.limits.has_cap)
        if is_capped and setup.prices.is_metered(model):
            message = "Claude is being called through %s, which no cap or budget can see: it is not counted. %s"
            log_once(("unseen", client), logging.WARNING, message, client, cure)

    def wrapper(original: Function, _: object, args: Args, kwargs: Kwargs) -> Any:
        look(args, kwargs)
        return original(*args, **kwargs)

    if left_out is None or not is_on(left_out):
        hooks.apply([Hook(module, path, wrapper, parameters)])


def _model(url: str, body: object) -> object:
    """A body that is a file or a stream is never read."""
    if not body:
        return None
    if in_path := _MODEL_IN_PATH.search(url):
        return in_path[1] or in_path[2]
    if not _MODEL_IN_BODY.search(url):
        return None
    if isinstance(body, str | bytes):
        found = _MODEL.search(body.encode(errors="replace") if isinstance(body, str) else body)
        return found and found[1].decode(errors="replace")
    return as_dict(body).get("model")
