"""Takes a client's call through the engine. All the waiting is here, and is all that sync and async differ in.

A client calls `begin_turn`, and inside `with InTurn(turn)` it runs a `Sender` for each request that it would send.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import wait
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

from msgspec import Struct

from ..context import nesting, origin
from ..context.scope import attach_span, detach_span
from ..engine.attempt import Attempt, State
from ..engine.failing import FAULT, must_refuse
from ..engine.inputs import Delivery, Endpoint, Origin
from ..engine.setup import installed
from ..engine.turn import Turn
from ..faults import contained, report_fault
from ..formats.encoding import Json
from ..formats.prompt import Tail, read_tail
from ..offload import finished, in_background
from ..stop import LimitExceeded
from .errors import error_type, may_be_billed

is_sending: ContextVar[tuple[Sender, Attempt] | None] = ContextVar("otel_claude.sending", default=None)
"""Set beneath a `Sender`. A hook lower down lets that request pass, so that the outermost meters it once."""


def begin_turn(
    endpoint: Callable[[], Endpoint], body: Json, tail: Tail | None = None, place: Origin | None = None, at: int = 0
) -> Turn | None:
    """`body` is in the Messages format. `None` lets the call go as it is. Raises `LimitExceeded`.

    `place` and `at` are for a call that was made earlier.
    """
    setup = installed.active
    if setup is None:
        return None
    try:
        place = place or origin()
        turn = Turn.begin(setup, endpoint(), place, body, tail or read_tail(body.get("messages") or ()), at)
        has_tools = bool(body.get("tools") or turn.thread)
        if has_tools or nesting.places.get():
            nesting.place(turn, has_tools)
        return turn
    except Exception as error:
        if must_refuse("Beginning a turn", error, setup, None if place is None else [place.run] if place.run else []):
            raise LimitExceeded(FAULT.text, reason=FAULT.reason) from None
    return None


class InTurn:
    """Around the client's whole call. The turn ends with this, or with the last body that is still being read."""

    _token: object = None

    def __init__(self, turn: Turn) -> None:
        self.turn = turn

    def __enter__(self) -> None:
        if (parent := self.turn.observed.around_turn) is not None:
            self._token = attach_span(parent)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._token is not None:
            detach_span(self._token)
        self.turn.release(None if error is None else error_type(error))


class Sender(Struct, eq=False):
    """One request. A client's subclass has the three methods that know its library."""

    turn: Turn
    body: Json
    """In the Messages format, as plain data."""
    delivery: Delivery

    def change(self, changes: Json) -> None:
        """Replace these fields of the request, which are named as in the Messages format."""
        raise NotImplementedError

    def transmit(self) -> Any:
        """Send the request as it now is, and return the response; or for an async client, an awaitable of it."""
        raise NotImplementedError

    def receive(self, attempt: Attempt, response: Any) -> Any:
        """Settle or release the attempt, or have a `ReplyWatch` do so later. Returns what the caller is to get."""
        raise NotImplementedError

    def failed(self, error: BaseException) -> None:
        """Hears of an error that `transmit` raised."""

    def watch_early(self, attempt: Attempt, response: Any) -> None:
        """Meter a response of httpx before the client's own hooks see it. `receive` comes all the same."""

    def send(self) -> Any:
        attempt = Attempt(self.turn, self.delivery)
        while True:
            try:
                attempt.prepare(self.body)
                while (pause := attempt.admit()) is not None:
                    wait([attempt.woken], pause)
                with _Sending(attempt, self):
                    response = self.transmit()
                response = self._received(attempt, response)
            except BaseException as error:
                self._failed(attempt, error)
                raise
            if attempt.dropped is None:
                return response
            attempt = Attempt(self.turn, self.delivery, attempt.dropped)

    async def async_send(self) -> Any:
        attempt = Attempt(self.turn, self.delivery)
        while True:
            try:
                attempt.prepare(self.body)
                while (pause := await _admit(attempt)) is not None:
                    await finished(attempt.woken, pause)
                with _Sending(attempt, self):
                    response = await self.transmit()
                response = self._received(attempt, response)
            except BaseException as error:
                self._failed(attempt, error)
                raise
            finally:
                if attempt.written is not None:  # the process may exit as soon as the call returns
                    await finished(attempt.written)
            if attempt.dropped is None:
                return response
            attempt = Attempt(self.turn, self.delivery, attempt.dropped)

    def charge(self, response: Any) -> None:
        """In place of `send`, for a request that left without us, and whose reply has turned out to be Claude's."""
        attempt = Attempt(self.turn, self.delivery)
        attempt.prepare(self.body, has_left=True)
        attempt.admit_unheld()
        attempt.send(self.change)
        self._received(attempt, response)

    def _received(self, attempt: Attempt, response: Any) -> Any:
        try:
            response = self.receive(attempt, response)
        except Exception as error:
            report_fault("Metering a response", error)
            attempt.settle(None, None)  # it was paid for all the same
        if attempt.refusal is not None:
            raise attempt.refusal
        return response

    def _failed(self, attempt: Attempt, error: BaseException) -> None:
        refusal = attempt.refusal
        if refusal is not None and refusal is not error and isinstance(error, Exception):
            raise refusal from None  # a hook was reading the stream, and the client has taken it for a lost connection
        self._give_up(attempt, error)

    @contained
    def _give_up(self, attempt: Attempt, error: BaseException) -> None:
        if attempt.state is not State.SENT:
            attempt.release(None)
            return
        (attempt.lose if may_be_billed(error) else attempt.release)(error_type(error))
        self.failed(error)


def watch_beneath_hooks(client: Any, is_async: bool) -> None:
    """A response hook of an httpx client may read the whole stream, so one of ours goes before it."""
    hooks, ours = client.event_hooks["response"], _async_watch_early if is_async else _watch_early
    if hooks and hooks[0] is not ours:
        client.event_hooks["response"] = [ours, *(hook for hook in hooks if hook is not ours)]


@contained
def _watch_early(response: Any) -> None:
    if (sending := is_sending.get()) is None or not response.is_success:
        return
    sender, attempt = sending
    if attempt.delivery.is_stream and "event" in response.headers.get("content-type", ""):
        sender.watch_early(attempt, response)


async def _async_watch_early(response: Any) -> None:
    _watch_early(response)


class _Sending:
    def __init__(self, attempt: Attempt, sender: Sender) -> None:
        attempt.send(sender.change)
        span = attempt.turn.observed.around_attempt
        self._tokens = is_sending.set((sender, attempt)), None if span is None else attach_span(span)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        is_sending.reset(self._tokens[0])
        if self._tokens[1] is not None:
            detach_span(self._tokens[1])


async def _admit(attempt: Attempt) -> float | None:
    if attempt.admission is None or not attempt.admission.blocks:
        return attempt.admit()
    admitting = in_background(partial(copy_context().run, attempt.admit))  # an amount function may read the context
    await finished(admitting)
    return admitting.result()
