"""One call, from the hook to the charge. Every client goes this way, sync or async.

    turn = Turn.begin(endpoint_of, body)    finds the call's conversation and its run
    with turn:                              the client's whole call, with its retries
        Sender(turn, body, ...).send()      once for each HTTP request, which is an attempt:
            attempt.prepare(body)           reads the request and checks the limits; most calls take their hold here
            attempt.admit()                 the others plan a hold and take it, or say how long to wait
            attempt.leave()                 makes the request fit the hold, and counts it as sent
            sender.transmit()               really sends it
            sender.receive(attempt, ...)    reads the response, and calls:
                attempt.settle(reply)       swaps the hold for the cost, and opens what the reply asks for

`transmit` and `receive` are in each client's subclass, such as `SdkSender` in `clients/anthropic/calls.py`. A stream is
settled by its watch (`engine/streams.py`) when its body ends, however that comes about. Where no reply comes,
`Attempt.fail` charges an estimate if the API may have done the work, and otherwise gives the hold back.

A hold is planned near a cap, while other calls wait, for a stream that can be closed, and with a ledger. Then the
attempt's `Need` is what it asks of the caps, its `Admission` does the asking and waiting, and its `Plan` is what it
gets (`ledger/holds.py`). `Amounts` are pairs of nano-dollars and tokens, and a time `_at` is in nanoseconds.

It fails closed. A request that we cannot read is held by its size, and a reply that we cannot read or price is charged
its hold. Any other fault before the request leaves refuses the call if a cap applies, and otherwise lets it go.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextvars import ContextVar, Token, copy_context
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct, field
from msgspec.structs import replace

from . import background
from .context import scope
from .engine import conversations, rounds, runs, stops, wrap_up
from .engine.conversations import Ending
from .engine.inputs import ANTHROPIC, Endpoint, Origin
from .engine.reports import WARN, AttemptReport, ObservedTurn, Standing, Streaking, TurnReport
from .engine.setup import Setup, installed
from .faults import contained, report_fault
from .formats.encoding import Json, encode
from .formats.errors import error_type, may_be_billed
from .formats.messages import NO_REPLY, NO_REQUEST, Reply, Request, ToolUse, read_request, unread_request
from .formats.prompt import NO_PROMPT, Counted, Prompt, Tail, read_tail, unread_prompt
from .ledger.caps import Cap, cut_short
from .ledger.holds import Admission, Hold, Kind, Need, Plan, Refused, assume_spent, spend
from .ledger.line import line
from .ledger.units import Amounts
from .offload import finished, in_background
from .pricing.cost import Bill, Quote, bill, bill_of_hold, quote
from .pricing.estimates import (
    NOTHING_CACHED,
    SHORTEST_EXPECTED,
    SHORTEST_GUESS,
    Cached,
    Layout,
    Output,
    estimated_usages,
    text_tokens,
)
from .runs.limits import Limits
from .runs.state import Loop, Phase, Round, RunState, WrapUp
from .runs.tracker import tracker
from .stop import FAULT, LimitExceeded, Stop

if TYPE_CHECKING:
    from .engine.streams import ReplyWatch

_FIRST_HOLD = 12_000
"""The most that a stream begins with, since it can grow and chats must fit beside it."""
_FIRST_SHARE = 24_000
"""The expected length for an agent that has no history. It is long, since a repeat costs real money."""
_MOST_MODELS = 50

sending: ContextVar[Attempt | None] = ContextVar("otel_claude.sending", default=None)
"""Set while a request is on its way. A hook lower down lets that request pass, so that it is metered once."""


class Turn(Struct, eq=False):
    """One call of a client. It answers a loop's last round, and opens the next."""

    setup: Setup
    endpoint: Endpoint
    origin: Origin
    started_at: int
    generation: int
    """It differs from the tracker's in a forked child, which leaves this turn to its parent."""
    loop: Loop
    run: RunState
    lineage: tuple[RunState, ...]
    """Its run, and then the runs around that. It spends from all of them."""
    limits: Limits
    """Those of its own run."""
    tail: Tail
    """The clues in its history that link it to an earlier reply."""
    answers: Round | None
    """The round that its request answers."""
    thread: Counted | None
    """What the server holds of its history."""
    request: Request | None = None
    """Known from the first attempt on, like `prompt`."""
    prompt: Prompt = NO_PROMPT
    wraps_up: Stop | None = None
    """The stop that it is let past for a last answer, under `on_limit="wrap_up"`."""
    attempts: int = 0
    """How many have been sent."""
    waited: float = 0
    """Seconds spent waiting for other calls' holds."""
    bills: list[Bill] = []
    reply: Reply | None = None
    asks: Round | None = None
    """The round that its reply opens."""
    follows: Ending | None = None
    """The final reply that its request is a follow-up to."""
    ending: Ending | None = None
    """Its own reply, if that is a final one."""
    first_content_at: int | None = None
    error: str | None = None
    standing: Standing | None = None
    """What the limits saw before it was sent. It is kept only for the run record."""
    observed: ObservedTurn = field(default_factory=ObservedTurn)
    unfinished: int = 1
    """The client's call itself, and each body that is still being read."""
    _span_token: object = None

    @classmethod
    def begin(
        cls,
        endpoint_of: Callable[[], Endpoint],
        body: Json,
        tail: Tail | None = None,
        origin: Origin | None = None,
        at: int = 0,
    ) -> Self | None:
        """`None` lets the call go as it is. Raises `LimitExceeded`.

        `body` is in the Messages format, with a list of `messages` that may still hold the client's own models.
        `origin` and `at` are for a call that was made earlier.
        """
        setup, now = installed.active, at or time.time_ns()
        if setup is None:
            return None
        try:
            origin = origin or scope.origin()
            endpoint, tail = endpoint_of(), tail or read_tail(body.get("messages") or ())
            loop, answers, tail, thread = conversations.join(endpoint, origin, body, tail, now)
            run = loop.run
            lineage, limits = (run, *run.outer), run.limits(setup.limits)
            turn = cls(
                setup, endpoint, origin, now, tracker.generation, loop, run, lineage, limits, tail, answers, thread
            )
            shows_tools = bool(body.get("tools"))
            if not run.has_tools:
                has_used_tools = thread.prompt.head.toolset.names if thread else tail.is_latest
                if shows_tools or has_used_tools or body.get("mcp_servers"):
                    runs.found_tools(setup, run, origin.span)
            setup.tracing.begin_turn(turn.observed, run.observed, origin.span, origin.run is not None)
            if shows_tools or thread or rounds.places.get():
                rounds.place(turn, shows_tools or thread is not None)
            tracker.turns[turn] = None
            return turn
        except Exception as error:
            if must_refuse("Beginning a turn", error, setup, origin):
                raise LimitExceeded(FAULT.text, reason=FAULT.reason) from None
            return None

    def __enter__(self) -> None:
        if self.observed.around_turn is not None:
            self._span_token = scope.attach_span(self.observed.around_turn)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._span_token is not None:
            scope.detach_span(self._span_token)
        self.finish_part(None if error is None else error_type(error))

    def heard(self, headers: Mapping[str, str]) -> None:
        """A response's headers say what is left of the rate limits. They are read only if somebody asks."""
        last_headers = self.setup.last_headers
        if len(last_headers) > _MOST_MODELS:
            last_headers.clear()
        if self.request is not None and self.endpoint.provider == ANTHROPIC:
            last_headers[self.request.model] = headers, time.monotonic()

    def recovered(self) -> None:
        """Its last attempt failed, and the client has found a response for its caller all the same."""
        self.error = None

    def await_body(self) -> None:
        with tracker.lock:
            self.unfinished += 1

    def finish_part(self, error: str | None) -> None:
        """The client's call has returned, or one of its bodies has ended. The last of these ends the turn."""
        if self.generation != tracker.generation:
            return
        with tracker.lock:
            self.error = error or self.error
            self.unfinished -= 1
            if self.unfinished:
                return
            tracker.turns.pop(self, None)
        try:
            now = time.time_ns()
            self._report(now)
            if self.asks is not None and not self.asks.answered:
                self.asks.asked_at = now
            is_cut = self.reply is None or not self.reply.complete or self.error is not None
            conversations.note_end(self, now, is_cut)
            runs.after_turn(self, now, is_cut)
        except Exception as fault:
            report_fault("Ending a turn", fault)

    def _report(self, ended_at: int) -> None:
        run, totals, ends_its_run = self.run, None, False
        if self.standing is not None:
            totals = run.totals(for_record=True)
            is_last = self.asks is None and self.error is None and run.in_flight == 1 and not run.open_rounds
            ends_its_run = is_last and not run.is_block and run.phase is not Phase.OPEN
        report = TurnReport(
            run=run.observed,
            turn=self.observed,
            provider=self.endpoint.provider,
            model=self.request.model if self.request and self.attempts else None,
            reply=self.reply,
            bills=tuple(self.bills),
            error=self.error,
            started_at=self.started_at,
            ended_at=ended_at,
            first_content_at=self.first_content_at,
            waited=self.waited,
            standing=self.standing,
            totals=totals,
            ends_its_run=ends_its_run,
        )
        self.setup.observer.turn_ended(report)


class Sender(Struct, eq=False, kw_only=True):
    """Takes one request through its attempt. All the waiting is here, and is all that sync and async differ in.

    A client's subclass has the methods that know its library. How it sends decides what the request may hold.
    """

    turn: Turn
    body: Json
    """In the Messages format, as plain data."""
    is_async: bool = False
    is_stream: bool = False
    can_change: bool = True
    """False for a body that is signed already."""
    can_close: bool = False
    """Whether it is a stream that we can watch, and whose bill stops when it is closed."""
    ends_at_stop_reason: bool = False
    """Whether the caller may ignore an error after a stream's stop reason, so that a refusal must come before it."""

    @property
    def can_repeat(self) -> bool:
        """Whether the client reads the reply whole, and may send the request again unseen by its caller."""
        return False

    @property
    def timeout(self) -> float | None:
        return None

    def chat_span(self) -> Any:
        """The client's own span for the call, if it makes one. The engine only hands it on."""
        return None

    def event_loop(self) -> object:
        """The one that must run for its request to end, if any."""
        return self.turn.origin.event_loop if self.is_async else None

    def change(self, changes: Json) -> None:
        """Replace these fields of the request, which are named as in the Messages format."""
        raise NotImplementedError

    def transmit(self) -> Any:
        """Send the request as it now is, and return the response; or for an async client, an awaitable of it."""
        raise NotImplementedError

    def receive(self, attempt: Attempt, response: Any) -> Any:
        """Settle or fail the attempt, or have a `ReplyWatch` do so later. Returns what the caller is to get."""
        raise NotImplementedError

    def watch_early(self, attempt: Attempt, response: Any) -> None:
        """Meter a response of httpx before the client's own hooks see it. `receive` comes all the same."""

    def failed(self, error: BaseException) -> None:
        """Hears of an error that `transmit` raised."""

    def send(self, repeats: Reply | None = None) -> Any:
        """If the reply is cut by the share that was held for it, a second attempt asks again, with it as `repeats`."""
        attempt = Attempt(self, self.turn, repeats)
        try:
            attempt.prepare(self.body)
            while (pause := attempt.admit()) is not None:
                wait([attempt.woken], pause)
            with attempt.leave():
                response = self.transmit()
            response = self._received(attempt, response)
        except BaseException as error:
            self._failed(attempt, error)
            raise
        return response if attempt.dropped is None else self.send(attempt.dropped)

    async def async_send(self, repeats: Reply | None = None) -> Any:
        attempt = Attempt(self, self.turn, repeats)
        try:
            attempt.prepare(self.body)
            while (pause := await attempt.async_admit()) is not None:
                await finished(attempt.woken, pause)
            with attempt.leave():
                response = await self.transmit()
            response = self._received(attempt, response)
        except BaseException as error:
            self._failed(attempt, error)
            raise
        finally:
            if attempt.written is not None:  # the process may exit as soon as the call returns
                await finished(attempt.written)
        return response if attempt.dropped is None else await self.async_send(attempt.dropped)

    def charge_late(self, response: Any) -> None:
        """In place of `send`, for a request that left without us, and can only be charged."""
        attempt = Attempt(self, self.turn)
        attempt.prepare(self.body, has_left=True)
        attempt.leave()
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
        try:
            was_sent = attempt.state is State.SENT
            attempt.fail(error_type(error), was_sent and may_be_billed(error))
            if was_sent:
                self.failed(error)
        except Exception as fault:
            report_fault("Settling a failed request", fault)


class State(Enum):
    NEW = auto()
    SENT = auto()
    DONE = auto()
    """Settled or failed. A step that comes too late, as when two threads close one stream, does nothing."""


class Attempt(Struct, eq=False):
    """One HTTP request, which is what gets billed."""

    sender: Sender
    turn: Turn
    repeats: Reply | None = None
    """The dropped reply that this attempt asks for again."""
    state: State = State.NEW
    request: Request = NO_REQUEST
    """Once it is sent, with the `max_tokens` that it then had."""
    prompt: Prompt = NO_PROMPT
    quote: Quote | None = None
    """`None` unless a cap or the ledger applies, like `hold`."""
    hold: Hold | None = None
    admission: Admission | None = None
    """Only where a hold has to be planned, like `plan`."""
    plan: Plan | None = None
    sent_at: int = 0
    watch: ReplyWatch | None = None
    """While its body is being read."""
    dropped: Reply | None = None
    """A reply that reached its share. It is asked for again, and the caller sees only the second."""
    refusal: LimitExceeded | None = None
    """To be raised in place of the reply."""
    written: Future[None] | None = None
    """For an async client to await: the charge's way to a store that may block."""
    _layout: Layout | None = None
    """The prompt as the cache sees it."""
    _most: int = 0
    """`max_tokens` as `reply_tokens` leaves it."""
    _least: Amounts = (0, 0)
    """What a cap must have unspent to admit it."""
    _lowered_by: str | None = None
    _is_first: bool = False
    _early_uses: list[str] = []
    _tokens: tuple[Token[Attempt | None], object] | None = None

    # Before the request leaves

    def prepare(self, body: Json, has_left: bool = False) -> None:
        """It may take the hold. Raises `LimitExceeded` if a limit other than money refuses it in time."""
        turn = self.turn
        if background.deferred:
            background.catch_up()
        try:
            self.request = request = read_request(body)
        except Exception as error:
            report_fault("Reading a request", error)
            self.request = request = unread_request(body)
        self._most = request.max_tokens
        if turn.request is None:
            self._read_first(body, request)
        self.prompt = turn.prompt
        if turn.reply is not None:  # a resume or a fallback carries what the earlier attempts wrote
            self.prompt = replace(turn.prompt, cautious=turn.prompt.cautious + sum(one.output for one in turn.bills))
        try:
            if not turn.attempts and not has_left:
                stops.check_limits(turn, request)
            self._ask_for_hold(has_left)
        except LimitExceeded:
            raise
        except Exception as error:
            self._fail_closed("Checking the limits", error)

    def _read_first(self, body: Json, request: Request) -> None:
        turn, sender = self.turn, self.sender
        turn.request = request
        span = sender.chat_span()
        turn.setup.tracing.begin_chat(turn.observed, turn.endpoint, request, sender.is_stream, span, turn.started_at)
        try:
            if turn.answers is not None or turn.tail.result_ids or turn.tail.ignored_tool is not None:
                rounds.take_results(turn, body, request)
        except Exception as error:
            self._fail_closed("Answering a round", error)
        try:
            turn.prompt = conversations.measure(turn, body, request)
        except Exception as error:
            report_fault("Measuring a prompt", error)
            turn.prompt = unread_prompt(body, turn.thread, turn.tail.opening)
        try:
            if turn.answers is None:
                conversations.take_over(turn, body, request)
        except Exception as error:
            self._fail_closed("Following an earlier loop", error)

    def _ask_for_hold(self, has_left: bool) -> None:
        """If a cap or the ledger applies: takes it now, or sets up an admission. `watched` caps only warn."""
        turn, request, prompt = self.turn, self.request, self.prompt
        setup, limits = turn.setup, turn.limits
        if limits.reply_tokens is not None and limits.on_limit != WARN and self.sender.can_change:
            self._most = min(self._most, max(limits.reply_tokens, request.thinking_budget + 1))
        # A wrap-up or a resume is not sent as it was measured, so nothing is known of its cache.
        if prompt.ttl and prompt is turn.prompt and turn.wraps_up is None:
            self._layout = Layout.of(turn.endpoint.account(), request, prompt)
        caps, watched = stops.caps_of(turn)
        if not (caps or watched or setup.accounts or setup.keeps_record):
            return
        price = self._quote()
        if watched or setup.keeps_record:
            self._least = price.amounts(self._need(price).fewest)
            stops.warn_if_short(turn, watched, self._least)
        if not (caps or setup.accounts):
            return
        self.quote = price
        if has_left:
            self._hold_nothing(caps)
            return
        if not (setup.accounts or self.sender.can_close or line.queues):
            hold = Hold(caps, None, self.sender.event_loop(), price.with_allowance(self._most))
            if hold.open_if_small():
                self.hold = hold
                return
        self.admission = Admission(turn, self.sender, request.model, caps, self._need(price))

    def _quote(self) -> Quote:
        turn = self.turn
        cached = NOTHING_CACHED if self._layout is None else turn.setup.prefixes.known(self._layout, time.time())
        return quote(turn.setup.prices, self.request, self.prompt, turn.endpoint, cached)

    def _hold_nothing(self, caps: list[Cap]) -> None:
        """Nothing can refuse this hold, and the store hears only of its charge."""
        turn, accounts = self.turn, self.turn.setup.accounts
        self.hold = Hold(caps, None if accounts is None else accounts.open_tab(turn.run, turn.endpoint), None)
        self.hold.open(())

    def _need(self, price: Quote) -> Need:
        """Chooses its kind of hold.

        A stream that can be closed starts small and grows. A plain call that is safe to repeat may hold only a share,
        which it sends as its `max_tokens`. Any other call holds its worst case.
        """
        turn, request, sender, most = self.turn, self.request, self.sender, self._most
        recent = turn.setup.estimator.longest(turn.run.name)
        expected = max(SHORTEST_EXPECTED + request.thinking_budget, _FIRST_SHARE if recent is None else 2 * recent)
        # With room for less than the agent's usual reply, this one would be paid for and cut.
        fewest, kind = min(most, max(request.fewest_tokens, min(recent or 0, SHORTEST_GUESS))), Kind.WORST_CASE
        if not sender.can_change:
            fewest = most
        elif self.repeats is not None:  # asking again for no more than last time would only pay for the same cut
            fewest = min(most, self.repeats.usages[-1].output + fewest)
        elif turn.setup.holds_worst_case:
            pass
        elif sender.can_close:
            kind, expected, fewest = Kind.GROWING, min(expected, _FIRST_HOLD), min(fewest, SHORTEST_EXPECTED)
        elif sender.can_repeat and request.is_repeatable:
            kind = Kind.SHARE
        worst, is_repeat = price.with_allowance(most), self.repeats is not None
        return Need(price, most, worst, fewest, request.fewest_tokens, kind, expected, is_repeat)

    def admit(self) -> float | None:
        """One try for the hold: `None` once the request may go, else the seconds to pause. May block on the store."""
        admission, pause = self.admission, None
        if admission is None:
            return None
        try:
            if admission.waiter is not None:  # the agent may have a history by now, or a prefix may be cached
                self.quote = self._quote()
                admission.need = self._need(self.quote)
            pause = admission.advance()
        except Refused as refused:
            raise self._refuse(refused.stop, refused.cap) from None
        except Exception as error:
            self._fail_closed("Holding a request's cost", error)
        finally:
            self.hold, self.plan = admission.hold, admission.plan
        if self.state is State.DONE:  # it was cancelled while another thread was here
            self._let_go((0, 0))
        return pause

    async def async_admit(self) -> float | None:
        accounts = self.turn.setup.accounts
        if accounts is None or not accounts.ledger.store.blocks:
            return self.admit()
        admitting = in_background(partial(copy_context().run, self.admit))  # an amount function may read the context
        await finished(admitting)
        return admitting.result()

    @property
    def woken(self) -> Future[None]:
        """During a pause: completes when it is worth calling `admit` again."""
        assert self.admission is not None and self.admission.waiter is not None
        return self.admission.waiter.woken

    def leave(self) -> Self:
        """Change the request to fit its hold or a wrap-up, and count it. The client sends it inside the result."""
        turn, admission = self.turn, self.admission
        most = self._most if self.plan is None else self.plan.max_tokens
        if most < self.request.max_tokens or self.repeats is not None or turn.wraps_up is not None:
            try:
                self._change(most)
            except Exception as error:
                self._fail_closed("Changing a request", error)
        if admission is not None:
            turn.waited += admission.waited
        if turn.waited or self._lowered_by or self.repeats:
            turn.setup.tracing.show_hold(turn.observed, turn.waited, self.request.max_tokens, self._lowered_by)
        self._is_first = not turn.attempts
        if self._is_first and turn.setup.keeps_record:
            turn.standing = self._standing()
        with tracker.lock:
            self.state, self.sent_at = State.SENT, time.time_ns()
            turn.attempts, turn.error = turn.attempts + 1, None
            if self._is_first:
                turn.loop.turns += 1
                for run in turn.lineage:
                    run.turns += 1
        return self

    def _change(self, most: int) -> None:
        turn, asked, changes = self.turn, self.request, {}
        if turn.wraps_up is not None and self.sender.can_change:
            changes = wrap_up.changes(turn, asked)
        if most < asked.max_tokens or self.repeats is not None:
            changes["max_tokens"] = most
        if changes:
            self.sender.change(changes)
            self.request = replace(asked, max_tokens=most)
        if self.plan is not None and self.plan.kind is Kind.SHARE:
            self._lowered_by = "share"
        elif most < asked.max_tokens:
            self._lowered_by = "cap" if most < self._most else "reply_tokens"

    def __enter__(self) -> None:
        span = self.turn.observed.around_attempt
        self._tokens = sending.set(self), None if span is None else scope.attach_span(span)

    def __exit__(self, *_: object) -> None:
        assert self._tokens is not None
        (own, of_span), self._tokens = self._tokens, None
        sending.reset(own)
        if of_span is not None:
            scope.detach_span(of_span)

    # While its reply is being read

    @property
    def may_refuse_reply(self) -> bool:
        plan = self.plan
        if plan is not None and (plan.kind is Kind.GROWING or plan.lowered_by is not None):
            return True
        return self.turn.wraps_up is not None

    def cannot_close(self) -> None:
        """The response has shown that closing it would not stop its bill."""
        self.sender.can_close = False
        if self.quote is not None and self.hold is not None and self.hold.firm is not None:
            self.hold.resize(self.quote.with_allowance(self.request.max_tokens), None)

    @contained
    def saw_tool_use(self, use: ToolUse) -> None:
        """A streamed call may be run before its reply has ended."""
        if self.state is State.SENT and self.turn.generation == tracker.generation:
            rounds.ask(self.turn, self.request, [use])
            self._early_uses.append(use.id)

    # Its end

    def settle(self, reply: Reply | None, error: str | None, output: Output | None = None) -> None:
        """Charge for a reply, whole or not. `None` is one that we could not read, and `output` is for a cut one."""
        if self._end() is not State.SENT:
            return
        is_unread, paid = reply is None, self.price(reply, output)
        turn, reply, cost = self.turn, reply or NO_REPLY, (paid.nano, paid.input + paid.output)
        # Spending goes up before the hold is let go, so that no other call sees room that is not there.
        spend(turn.lineage, cost)
        if output is not None and self.quote is not None:  # a run's cap is short-lived, and can afford to assume more
            more = max(0, min(output.most, self.request.max_tokens) - paid.output)
            nano_each, tokens_each = self.quote.each
            assume_spent(turn.lineage, (int(more * nano_each), more * tokens_each))
        self._let_go(cost, paid)
        turn.bills.append(paid)
        try:
            if reply.measured:
                turn.setup.estimator.note_length(turn.run.name, reply.usages[-1].output)
            if self._layout is not None:
                turn.setup.prefixes.note(self._layout, reply, self.sent_at / 1e9)
        except Exception as fault:
            report_fault("Learning from a reply", fault)
        if self.plan is not None and self.plan.kind is Kind.SHARE and reply.stop_reason == "max_tokens":
            self.dropped = reply
        else:
            self._follow(reply, paid)
        if is_unread and turn.run.has_tools and self._needs_its_round():
            self.refuse_reply(FAULT, None, reply)
        self._report(error, reply)

    def fail(self, error: str | None, is_billed: bool) -> None:
        """No reply came. `is_billed` says that the API may have done the work all the same."""
        if is_billed:
            self.settle(NO_REPLY, error, self._output_if_lost())
            return
        before = self._end()
        if before is not State.DONE:
            self._let_go((0, 0))
        if before is State.SENT:
            self._report(error, None)

    def price(self, reply: Reply | None, output: Output | None) -> Bill:
        """It changes nothing. A reply that we cannot read, which is `None`, or cannot price is charged its hold."""
        turn, request, prompt = self.turn, self.request, self.prompt
        try:
            if reply is not None or self.hold is None:
                reply = reply or NO_REPLY
                usages = reply.usages
                if not reply.measured:
                    tokens = self._by_its_size(reply) if output is None else output.likely
                    usages = estimated_usages(reply, prompt, self._cached(reply), min(tokens, request.max_tokens))
                return bill(turn.setup.prices, reply, usages, request, prompt.ttl, turn.endpoint)
        except Exception as error:
            report_fault("Pricing a reply", error)
        return bill_of_hold(request.model, self.hold.amounts if self.hold else (0, 0), prompt.cautious)

    def after_hanging_up(self, so_far: int) -> int:
        """The output to charge for. A reply that is not stopped by that is billed whole."""
        if self.sender.can_close:
            return so_far
        return so_far + self.turn.setup.estimator.unseen_rest(self.turn.run.name)

    def refuse_reply(self, stop: Stop, cap: Cap | None, reply: Reply) -> None:
        self.refusal = stops.refuse(self.turn, self.request, stop, cap, reply if reply.source else None)
        if self.turn.setup.accounts is not None:
            self.turn.setup.accounts.note_refusal(stop, cap)

    def _end(self) -> State:
        """Returns the state before. One that was inherited through a fork is done: the parent settles its own."""
        with tracker.lock:
            before, self.state = self.state, State.DONE
        return before if self.turn.generation == tracker.generation else State.DONE

    def _cached(self, reply: Reply) -> Cached:
        if self._layout is None or reply.usages[-1].prompt:
            return NOTHING_CACHED
        return self.turn.setup.prefixes.known(self._layout, self.sent_at / 1e9)

    def _output_if_lost(self) -> Output:
        if self.sender.can_close:  # a stream begins as soon as the model does
            return Output(0)
        likely = self.after_hanging_up(self._by_the_clock())
        if self.sender.can_repeat and self.request.is_repeatable:  # it may have been written to its share's end
            return Output(likely, self.request.max_tokens)
        return Output(likely)

    def _by_its_size(self, reply: Reply) -> int:
        content = reply.message.get("content")
        return int(text_tokens(encode(content))) if content else self._by_the_clock()

    def _by_the_clock(self) -> int:
        speed = self.turn.setup.estimator.writer(self.request.model).tokens_a_second
        return int((time.time_ns() - self.sent_at) / 1e9 * speed) + 1

    def _let_go(self, cost: Amounts, paid: Bill | None = None) -> None:
        """Swap the hold for the cost, which the runs have counted already."""
        hold = self.hold
        try:
            if self.admission is not None:
                self.admission.leave_line()
            if hold is None or not hold.close() or hold.tab is None:
                return
            hold.tab.charge(cost, paid)
            if self.sender.is_async and hold.tab.ledger.store.blocks:
                self.written = in_background(contained(hold.tab.write))
            else:
                hold.tab.write()
        except Exception as error:  # the hold stays, which is the safe side
            report_fault("Settling a hold", error)

    def _follow(self, reply: Reply, paid: Bill) -> None:
        turn, plan = self.turn, self.plan
        if reply.source:
            turn.reply = reply
        try:
            conversations.follow(turn, self.request, reply, paid, self._early_uses, self.sent_at)
            if turn.wraps_up is not None and reply.complete and self.sender.can_change:
                turn.loop.wrap_up = WrapUp.ANSWERED
            if plan is not None and (room := plan.lowered_by) is not None and reply.stop_reason == "max_tokens":
                spent = room.spent + (paid.nano, paid.input + paid.output)[room.cap.unit]
                self.refuse_reply(cut_short(room.cap, spent, plan.max_tokens, room.stuck > 0), room.cap, reply)
            elif turn.wraps_up is not None and any(not use.on_server for use in reply.uses):
                turn.loop.wrap_up = WrapUp.ANSWERED
                self.refusal = stops.exception(turn, self.request, turn.wraps_up, reply)
        except Exception as error:
            if self._needs_its_round():
                report_fault("Following a reply", error, "the call is refused")
                self.refuse_reply(FAULT, None, reply)
            else:
                report_fault("Following a reply", error)

    def _needs_its_round(self) -> bool:
        """Outside a block, only the reply's round ties the next request to this run, and so to its cap."""
        return not self.turn.run.is_block and self.turn.run.has_cap(self.turn.setup.limits)

    def _fail_closed(self, step: str, error: Exception) -> None:
        if must_refuse(step, error, self.turn.setup, replace(self.turn.origin, run=self.turn.run)):
            raise self._refuse(FAULT, None) from None

    def _refuse(self, stop: Stop, cap: Cap | None) -> LimitExceeded:
        self.fail(None, is_billed=False)
        if self.admission is not None:
            self.turn.waited += self.admission.waited
        return stops.refuse(self.turn, self.request, stop, cap, self.repeats or self.turn.reply)

    def _standing(self) -> Standing:
        loop, run = self.turn.loop, self.turn.run
        return Standing(
            loop=loop.number,
            turns=loop.turns,
            streaks=loop.streaks,
            depth=loop.depth,
            forces=self.request.forces_tool,
            context=self.turn.prompt.likely,
            tool_calls=run.earlier_tool_calls + run.tool_calls,
            used=run.used,
            least=self._least,
        )

    def _report(self, error: str | None, reply: Reply | None) -> None:
        turn, nudged = self.turn, None
        turn.error = error or turn.error  # not every client raises it
        if turn.follows is not None and turn.loop.turns > 1:
            nudged = Streaking(turn.loop.streaks, turn.limits)
        report = AttemptReport(
            run=turn.run.observed,
            turn=turn.observed,
            caller=turn.origin.caller,
            endpoint=turn.endpoint,
            request=turn.request or self.request,
            prompt=turn.prompt,
            model=self.request.model,
            sent_at=self.sent_at,
            is_first=self._is_first,
            lowered_by=self._lowered_by,
            error=error,
            reply=reply,
            bills=tuple(turn.bills),
            is_dropped=self.dropped is not None,
            is_refused=self.refusal is not None or error == runs.STOPPED,
            is_wrap_up=turn.wraps_up is not None,
            nudged=nudged,
        )
        turn.setup.observer.attempt_ended(report)


def must_refuse(step: str, error: Exception, setup: Setup, origin: Origin | None) -> bool:
    """Logs a fault of ours, which never lets a call past a cap, and never fails a call that has none.

    With no `origin`, even the call's run is unknown, so any cap counts.
    """
    possible_runs = [None, *tracker.blocks] if origin is None else [origin.run]
    is_capped = any(map(setup.is_capped, possible_runs))
    report_fault(step, error, "the call is refused" if is_capped else "the call goes on")
    return is_capped
