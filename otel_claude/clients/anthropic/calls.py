"""The wrappers on the SDK's `request`, which is a turn, and on its `_attempt_request`, which is an attempt.

Both are given the SDK's record of the request, its options. Those are its own copy, but the dicts in them may be the
user's.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any, Self

import anthropic
from opentelemetry import trace

from ...call import Attempt, Sender, Turn
from ...engine.inputs import ANTHROPIC, BEDROCK, VERTEX, Endpoint, Origin
from ...engine.streams import BodyWatch, ReplyWatch
from ...faults import contained
from ...formats.encoding import Json, as_dict
from ...formats.prompt import OneShotContent, read_tail
from ...hooks import Args, Function, Kwargs
from ...observers import spans
from ...runs.state import RunState
from ...stop import LimitExceeded
from .. import responses
from ..tap import library_of, tap
from . import batches, runner
from .unmetered import warn_of_server_spending

_MESSAGES = "/v1/messages"


def request(original: Function, client: Any, args: Args, kwargs: Kwargs) -> Any:
    turn = _begin(client, args[1] if len(args) > 1 else kwargs["options"])
    if turn is None:
        return original(*args, **kwargs)
    with turn:
        return turn.returned(original(*args, **kwargs))


async def async_request(original: Function, client: Any, args: Args, kwargs: Kwargs) -> Any:
    turn = _begin(client, args[1] if len(args) > 1 else kwargs["options"])
    if turn is None:
        return await original(*args, **kwargs)
    with turn:
        return turn.returned(await original(*args, **kwargs))


def attempt(original: Function, client: Any, args: Args, kwargs: Kwargs) -> Any:
    send, options = partial(original, *args, **kwargs), args[0] if args else kwargs["options"]
    if not _is_messages(options):
        return batches.attempt(send, partial(ClientEndpoint.of, client, options), options)
    turn = options.post_parser
    if type(turn) is SdkTurn and turn.unfinished:
        return _sender(turn, send, client, options, is_async=False).send()
    if (turn := _begin(client, options)) is None:  # it was made by middleware, or begun before we were on
        return send()
    with turn:
        return _sender(turn, send, client, options, is_async=False).send()


async def async_attempt(original: Function, client: Any, args: Args, kwargs: Kwargs) -> Any:
    send, options = partial(original, *args, **kwargs), args[0] if args else kwargs["options"]
    if not _is_messages(options):
        return await batches.async_attempt(send, partial(ClientEndpoint.of, client, options), options)
    turn = options.post_parser
    if type(turn) is SdkTurn and turn.unfinished:
        return await _sender(turn, send, client, options, is_async=True).async_send()
    if (turn := _begin(client, options)) is None:
        return await send()
    with turn:
        return await _sender(turn, send, client, options, is_async=True).async_send()


class ClientEndpoint(Endpoint):
    client: Any = None
    is_beta: bool = False

    @classmethod
    def of(cls, client: Any, options: Any) -> ClientEndpoint:
        provider, region = _provider_of(client.__class__), ""
        if provider != ANTHROPIC:
            region = getattr(client, "aws_region", None) or getattr(client, "region", "")
        return cls(provider, region, client, "beta" in options.url or bool(getattr(options, "qualifiers", None)))

    def server(self) -> tuple[str, int]:
        url = self.client.base_url
        return url.host, url.port or (80 if url.scheme == "http" else 443)

    def account(self) -> Hashable:
        keys = [getattr(self.client, name, None) for name in ("api_key", "auth_token", "aws_access_key", "project_id")]
        return hash((*self.server(), self.region, *keys))

    def content_limit(self) -> int:
        config = getattr(self.client, "_otel", None)
        return config.max_content_bytes if config is not None and config.records_content else 0

    def as_message(self, message: Json) -> object:
        return (anthropic.types.beta.BetaMessage if self.is_beta else anthropic.types.Message).construct(**message)

    def shared_run(self, origin: Origin) -> RunState | None:
        span = trace.get_current_span()
        return runner.run_of(span, origin) if getattr(span, "name", None) == runner.SPAN_NAME else None


@cache
def _provider_of(kind: type) -> str:
    names = " ".join(base.__name__ for base in kind.__mro__ if base.__module__.startswith("anthropic"))
    if "Bedrock" in names:
        return BEDROCK
    return VERTEX if "Vertex" in names else ANTHROPIC


class SdkTurn(Turn, eq=False):
    """Travels to each attempt as the options' `post_parser`, which every copy of them keeps.

    A context variable would not do: a stream's later attempts are made by whoever reads it.
    """

    parser: object = None
    has_middleware: bool = False
    last_error: Callable[[], BaseException] | None = None
    """Makes the API error of the last attempt, if it failed."""
    last_response: int | None = None

    def __call__(self, parsed: object) -> object:
        return self.parser(parsed) if callable(self.parser) else parsed

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return "SdkTurn()"  # its fields hold the prompt

    def returned(self, result: Any) -> Any:
        if self.has_middleware:
            if self.last_error is not None:
                self.recovered()
            self._await_spliced(getattr(result, "http_response", None) or getattr(result, "response", None))
        return result

    @contained
    def _await_spliced(self, response: Any) -> None:
        """Middleware may splice several attempts into one stream, and the turn lasts as long as that."""
        if id(response) != self.last_response and getattr(response, "is_closed", True) is False:
            tap(response, BodyWatch(self), not isinstance(response.stream, library_of(response).SyncByteStream))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        earlier, self.last_error = self.last_error, None
        if earlier is None or not isinstance(error, LimitExceeded):
            Turn.__exit__(self, kind, error, traceback)
            return
        cause = earlier()  # a retry was refused, and the caller is better served by what led to it
        Turn.__exit__(self, kind, cause, traceback)
        raise cause from cause.__cause__


class SdkSender(Sender):
    turn: SdkTurn
    _original: partial[Any]
    _client: Any
    _options: Any

    @property
    def can_repeat(self) -> bool:
        options, headers = self._options, self._options.headers or {}
        if self.is_stream or headers.get("X-Stainless-Raw-Response") == "stream":
            return False
        # With an idempotency key of the user's, the server would answer a repeat with the first reply, or reject it.
        names = map(str.lower, (*headers, *getattr(self._client, "_custom_headers", ())))
        is_sdks_key = not options.idempotency_key or str(options.idempotency_key).startswith("stainless-")
        return is_sdks_key and "idempotency-key" not in names

    @property
    def timeout(self) -> float | None:
        timeout = self._options.timeout
        if not (timeout or isinstance(timeout, int | float)):  # it is not given
            timeout = self._client.timeout
        seconds = getattr(timeout, "read", timeout)
        return seconds if isinstance(seconds, int | float) else None

    def chat_span(self) -> Any:
        sdk_call = self._original.keywords.get("call")
        return sdk_call.span if sdk_call else None

    def change(self, changes: Json) -> None:
        _change_body(self._options, changes)

    def transmit(self) -> Any:
        self.turn.last_error = None
        return self._original()

    def failed(self, error: BaseException) -> None:
        if isinstance(error, Exception) and not isinstance(error, LimitExceeded):
            self.turn.last_error = lambda: error

    def receive(self, attempt: Attempt, response: Any) -> Any:
        response, prepared = response
        responses.meter(attempt, response, self._client._client)
        if not 200 <= response.status_code < 300:
            self.turn.last_error = partial(self._client._make_status_error_from_response, response)
        elif attempt.watch is not None:
            self.turn.last_response = id(response)
            _show_cost_before_end(self._original.keywords.get("call"), attempt.watch)
        return response, prepared

    def watch_early(self, attempt: Attempt, response: Any) -> None:
        responses.meter(attempt, response, self._client._client)


def _begin(client: Any, options: Any) -> SdkTurn | None:
    if not _is_messages(options):
        warn_of_server_spending(options)
        return None
    body, tail = _body_of(options), None
    if not isinstance(body.get("messages"), list):
        body = _with_listed_messages(options, body)
    try:
        tail = read_tail(body["messages"])
    except OneShotContent:
        body = _with_listed_content(options, body)
    except Exception:  # it is tried again where a fault is dealt with
        pass
    turn = SdkTurn.begin(partial(ClientEndpoint.of, client, options), body, tail)
    if turn is None:
        return None
    if turn.observed.shared_bills is not None:
        options.__dict__["span_name"] = None  # or the call and its tokens would be in the trace twice
    turn.parser, turn.has_middleware = options.post_parser, bool(getattr(client, "_middleware", None))
    options.__dict__["post_parser"] = turn  # past pydantic, so that the SDK's debug log does not show it
    return turn


def _sender(turn: SdkTurn, original: partial[Any], client: Any, options: Any, is_async: bool) -> Sender:
    sender = SdkSender(turn, original, client, options, body=_body_of(options), is_async=is_async)
    if original.keywords.get("stream"):
        responses.watch_beneath_hooks(client._client, is_async)
        sender.is_stream, sender.can_close = True, responses.can_close(client._client, turn.endpoint, sender.body)
    return sender


def _is_messages(options: Any) -> bool:
    url = options.url
    return (url == _MESSAGES or str(url).partition("?")[0].endswith(_MESSAGES)) and options.method in ("post", "POST")


def _body_of(options: Any) -> Json:
    body = options.json_data
    if type(body) is not dict:
        body = dict(body) if isinstance(body, Mapping) else {}
    return {**body, **options.extra_json} if options.extra_json else body


def _change_body(options: Any, changes: Json) -> None:
    options.json_data = {**as_dict(options.json_data), **changes}
    if options.extra_json:
        options.extra_json = {name: changes.get(name, value) for name, value in options.extra_json.items()}


def _with_listed_messages(options: Any, body: Json) -> Json:
    """An iterator is replaced by a list of its items. If it raises, that is the user's own exception."""
    given, messages = body.get("messages"), []
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping):
        messages = list(given)
    if isinstance(given, Iterator):
        _change_body(options, {"messages": messages})
    return body | {"messages": messages}


def _with_listed_content(options: Any, body: Json) -> Json:
    messages = []
    for message in body["messages"]:
        if isinstance(message, Mapping) and isinstance(message.get("content"), Iterator):
            message = {**message, "content": list(message["content"])}
        messages.append(message)
    _change_body(options, {"messages": messages})
    return body | {"messages": messages}


@contained
def _show_cost_before_end(sdk_call: Any, watch: ReplyWatch) -> None:
    turn = watch.turn

    def show() -> None:
        if (estimate := watch.final_estimate()) is not None:
            contained(spans.show_cost)(turn.observed, turn.run.observed, [*turn.bills, estimate])

    if sdk_call is not None and sdk_call.span.is_recording():
        if not isinstance(sdk_call.span, _AnnouncingSpan):
            sdk_call.span = _AnnouncingSpan(sdk_call.span)
        sdk_call.span.before_end = show


@trace.Span.register
class _AnnouncingSpan:
    """The SDK ends its span before it closes a cut stream. This gives us the chance to write the cost first."""

    before_end: Callable[[], object]

    def __init__(self, span: trace.Span) -> None:
        self._span = span

    def __getattr__(self, name: str) -> Any:
        return getattr(self._span, name)

    def end(self, end_time: int | None = None) -> None:
        self.before_end()
        self._span.end(end_time)
