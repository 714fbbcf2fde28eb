"""The wrappers on the SDK's `request`, which is a turn, and on its `_attempt_request`, which is an attempt."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Self

from opentelemetry.trace import Span

from ...engine.attempt import Attempt
from ...engine.inputs import Delivery
from ...engine.streams import BodyWatch, ReplyWatch
from ...engine.turn import Turn
from ...faults import contained
from ...formats.encoding import Json
from ...hooks import Args, Function, Kwargs
from ...observers import spans
from ...stop import LimitExceeded
from .. import responses
from ..sender import InTurn, Sender, begin_turn, watch_beneath_hooks
from ..tap import tap
from . import batches
from .endpoint import ClientEndpoint
from .http import http
from .options import body_of, change_body, has_idempotency_key, is_messages, listed_body, timeout_of
from .unmetered import warn_of_server_spending


def request(original: Function, client: Any, args: Args, kwargs: Kwargs) -> Any:
    call = _begin(client, args[1] if len(args) > 1 else kwargs["options"])
    if call is None:
        return original(*args, **kwargs)
    with call:
        return call.returned(client, original(*args, **kwargs))


async def async_request(original: Function, client: Any, args: Args, kwargs: Kwargs) -> Any:
    call = _begin(client, args[1] if len(args) > 1 else kwargs["options"])
    if call is None:
        return await original(*args, **kwargs)
    with call:
        return call.returned(client, await original(*args, **kwargs))


def attempt(original: Function, client: Any, args: Args, kwargs: Kwargs) -> Any:
    send, options = partial(original, *args, **kwargs), args[0] if args else kwargs["options"]
    if not is_messages(options):
        return batches.attempt(send, client, options)
    sender, around = _sender(send, client, options, is_async=False)
    with around:
        return send() if sender is None else sender.send()


async def async_attempt(original: Function, client: Any, args: Args, kwargs: Kwargs) -> Any:
    send, options = partial(original, *args, **kwargs), args[0] if args else kwargs["options"]
    if not is_messages(options):
        return await batches.async_attempt(send, client, options)
    sender, around = _sender(send, client, options, is_async=True)
    with around:
        return await (send() if sender is None else sender.async_send())


class SdkCall(InTurn):
    """Travels to each attempt as the options' `post_parser`, which every copy of them keeps.

    A context variable would not do: a stream's later attempts are made by whoever reads it.
    """

    last_error: Callable[[], BaseException] | None = None
    """Makes the API error of the last attempt, if it failed."""
    last_response: int | None = None

    def __init__(self, turn: Turn, parser: object) -> None:
        super().__init__(turn)
        self._parser = parser

    def __call__(self, parsed: object) -> object:
        return self._parser(parsed) if callable(self._parser) else parsed

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def returned(self, client: Any, result: Any) -> Any:
        if getattr(client, "_middleware", None):
            self._await_spliced(getattr(result, "http_response", None) or getattr(result, "response", None))
        return result

    @contained
    def _await_spliced(self, response: Any) -> None:
        """Middleware may splice several attempts into one stream, and the turn lasts as long as that."""
        if id(response) != self.last_response and getattr(response, "is_closed", True) is False:
            tap(response, http, BodyWatch(self.turn), not isinstance(response.stream, http.SyncByteStream))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        earlier, self.last_error = self.last_error, None
        if earlier is None or not isinstance(error, LimitExceeded):
            super().__exit__(kind, error, traceback)
            return
        cause = earlier()  # a retry was refused, and the caller is better served by what led to it
        super().__exit__(kind, cause, traceback)
        raise cause from cause.__cause__


class SdkSender(Sender):
    _original: partial[Any]
    _client: Any
    _options: Any
    _call: SdkCall

    def change(self, changes: Json) -> None:
        change_body(self._options, changes)

    def transmit(self) -> Any:
        self._call.last_error = None
        return self._original()

    def failed(self, error: BaseException) -> None:
        if isinstance(error, Exception) and not isinstance(error, LimitExceeded):
            self._call.last_error = lambda: error

    def receive(self, attempt: Attempt, response: Any) -> Any:
        response, prepared = response
        watch = responses.meter(attempt, response, self._client._client)
        if not 200 <= response.status_code < 300:
            self._call.last_error = partial(self._client._make_status_error_from_response, response)
        elif watch is not None:
            self._call.last_response = id(response)
            _show_cost_before_end(self._original.keywords.get("call"), self.turn, watch)
        return response, prepared

    def watch_early(self, attempt: Attempt, response: Any) -> None:
        responses.meter(attempt, response, self._client._client)


def _begin(client: Any, options: Any) -> SdkCall | None:
    if not is_messages(options):
        warn_of_server_spending(options)
        return None
    turn = begin_turn(partial(ClientEndpoint.of, client, options), *listed_body(options))
    if turn is None:
        return None
    if turn.observed.shared_bills is not None:
        options.__dict__["span_name"] = None  # or the call and its tokens would be in the trace twice
    call = SdkCall(turn, options.post_parser)
    options.__dict__["post_parser"] = call  # past pydantic, so that the SDK's debug log does not show it
    return call


_NOTHING: AbstractContextManager[None] = nullcontext()


def _sender(
    original: partial[Any], client: Any, options: Any, is_async: bool
) -> tuple[Sender | None, AbstractContextManager[None]]:
    call, around = options.post_parser, _NOTHING
    if type(call) is not SdkCall or call.turn.has_ended:  # made by middleware, or begun before we were on
        if (call := _begin(client, options)) is None:
            return None, _NOTHING
        around = call
    is_stream, sdk_call = bool(original.keywords.get("stream")), original.keywords.get("call")
    is_read_whole = not is_stream and (options.headers or {}).get("X-Stainless-Raw-Response") != "stream"
    body = body_of(options)
    if is_stream:
        watch_beneath_hooks(client._client, is_async)
    delivery = Delivery(
        is_async=is_async,
        is_stream=is_stream,
        can_repeat=is_read_whole and not has_idempotency_key(client, options),
        can_close=is_stream and responses.can_close(client._client, call.turn.endpoint, body),
        timeout=timeout_of(client, options),
        chat_span=sdk_call.span if sdk_call else None,
    )
    return SdkSender(call.turn, body, delivery, original, client, options, call), around


@contained
def _show_cost_before_end(sdk_call: Any, turn: Turn, watch: ReplyWatch) -> None:
    def show() -> None:
        if (estimate := watch.final_estimate()) is not None:
            contained(spans.show_cost)(turn.observed, turn.run.observed, [*turn.bills, estimate])

    if sdk_call is not None and sdk_call.span.is_recording():
        if not isinstance(sdk_call.span, _AnnouncingSpan):
            sdk_call.span = _AnnouncingSpan(sdk_call.span)
        sdk_call.span.before_end = show


@Span.register
class _AnnouncingSpan:
    """The SDK ends its span before it closes a cut stream. This gives us the chance to write the cost first."""

    before_end: Callable[[], object]

    def __init__(self, span: Span) -> None:
        self._span = span

    def __getattr__(self, name: str) -> Any:
        return getattr(self._span, name)

    def end(self, end_time: int | None = None) -> None:
        self.before_end()
        self._span.end(end_time)
