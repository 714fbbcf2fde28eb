"""An attempt is one HTTP request, which is what gets billed. This is its life, from top to bottom.

A client makes one for each request of a turn, and takes it through these steps (see `clients/sender.py`):

    prepare   Read the request, answer the last round, apply the limits, and work out the worst that it could cost.
    admit     Take a hold on every cap that applies. It may have to be called again after a pause.
    send      Change the request to fit the hold, and count it.
    settle    Swap the hold for the reply's cost, and open what the reply asks for. For a stream, `streams.py` calls
              this when the body ends, however that comes about: its last event, an error, a close or a cancellation.
    lose      The same, where no reply came though the work may have been done. The cost is an estimate.
    release   Give the hold back, since the request never left or the API rejected it.

Every move is in `_MOVES`. A step that comes too late, as when two threads close one stream, finds no move there and
does nothing. So a hold is let go exactly once, and the attempt then writes its own charge to the store.

It fails closed. A request that we cannot read is held by its size, and a reply that we cannot read or price is charged
its hold. Any other fault before the request leaves refuses the call if a cap applies, and otherwise lets it go.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from enum import IntEnum, auto
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from .. import background
from ..faults import contained, report_fault
from ..formats.encoding import Json
from ..formats.prompt import NO_PROMPT, Prompt
from ..formats.reply import Reply, ToolUse
from ..formats.request import Request
from ..ledger.admission import Admission, Refused
from ..ledger.caps import Cap, cut_short
from ..ledger.history import Paid
from ..ledger.holds import Hold, spend
from ..ledger.sizing import Kind, Need, Plan
from ..ledger.units import Amounts
from ..offload import in_background
from ..pricing.cost import Bill
from ..runs.state import WrapUp
from ..runs.tracker import tracker
from ..stop import LimitExceeded, Stop
from . import charging, conversations, holding, reading, rounds, stops, wrap_up
from .charging import NO_REPLY, Output
from .failing import FAULT, must_refuse
from .inputs import Delivery
from .reports import AttemptReport, Streaking
from .runs import STOPPED
from .turn import Turn


class State(IntEnum):
    NEW = auto()
    HELD = auto()
    """It may go. With no cap or budget, its hold is none."""
    SENT = auto()
    SETTLED = auto()
    RELEASED = auto()
    REFUSED = auto()


_MOVES = {
    State.NEW: (State.HELD, State.REFUSED, State.RELEASED),
    State.HELD: (State.SENT, State.REFUSED, State.RELEASED),
    State.SENT: (State.SETTLED, State.RELEASED),
}
_NO_REQUEST = reading.bare_request({})


class Attempt(Struct, eq=False):
    turn: Turn
    delivery: Delivery
    repeats: Reply | None = None
    """The dropped reply that this attempt asks for again."""
    state: State = State.NEW
    request: Request = _NO_REQUEST
    """Once it is sent, with the `max_tokens` that it then had."""
    admission: Admission | None = None
    plan: Plan | None = None
    hold: Hold | None = None
    watch: Any = None
    """Its `ReplyWatch`, from the time that its body is being read."""
    dropped: Reply | None = None
    """A reply that reached its share. The client must ask again, and show its caller only the second."""
    refusal: LimitExceeded | None = None
    """To be raised in place of the reply."""
    written: Future[None] | None = None
    """For an async client to await: the charge's way to a store that may block."""
    prompt: Prompt = NO_PROMPT
    _most: int = 0
    """`max_tokens` as `reply_tokens` leaves it."""
    _least: Amounts = (0, 0)
    sent_at: int = 0
    _is_first: bool = False
    _lowered_by: str | None = None
    _early_uses: list[str] = []

    def prepare(self, body: Json, has_left: bool = False) -> None:
        """Raises `LimitExceeded` if a limit other than money refuses the turn, unless it is too late for that."""
        turn = self.turn
        background.catch_up()
        self.request = request = reading.request_of(body)
        self._most = request.max_tokens
        if turn.request is None:
            turn.request = request
            turn.setup.tracing.begin_chat(turn.observed, turn.endpoint, request, self.delivery, turn.started_at)
            self._guarded("Answering a round", turn.answer_round, body, request)
            turn.prompt = reading.prompt_of(turn, body, request)
            if turn.answers is None:
                self._guarded("Following an earlier loop", conversations.take_over, turn, body, request)
        self.prompt = turn.prompt
        if turn.reply is not None:  # a resume or a fallback carries what the earlier attempts wrote
            self.prompt = replace(turn.prompt, cautious=turn.prompt.cautious + sum(one.output for one in turn.bills))
        if not turn.attempts and not has_left:
            self._guarded("Checking the limits", stops.check_limits, turn, request)
        self._guarded("Planning a hold", self._plan)

    def _plan(self) -> None:
        need = self._need()
        self._most, self._least = need.most, need.quote.amounts(need.fewest)
        self.admission = holding.admission(self.turn, self.request.model, need, self._least, self.delivery)

    def _need(self) -> Need:
        return holding.need(self.turn, self.request, self.prompt, self.delivery, self.repeats)

    def admit(self) -> float | None:
        """One try for the hold: `None` once the request may go, else the seconds to pause. May block on the store."""
        admission, pause = self.admission, None
        if admission is not None:
            try:
                if admission.waiter is not None:  # a cached prefix may have expired meanwhile, or been written
                    admission.need = self._need()
                pause = admission.advance()
                self.hold, self.plan = admission.hold, admission.plan
            except Refused as refused:
                raise self._refuse(refused.stop, refused.cap) from None
            except Exception as error:
                if must_refuse("Holding a request's cost", error, self.turn.setup, [self.turn.run]):
                    raise self._refuse(FAULT, None) from None
        if self.state is not State.NEW or (pause is None and not self._move(State.HELD)):
            self._let_go((0, 0))  # it was cancelled while another thread was here
        return pause

    def admit_unheld(self) -> None:
        """In place of `admit`, for a request that has left without us, and can only be charged."""
        if self.admission is not None:
            self.admission.hold_nothing()
            self.hold = self.admission.hold
        self._move(State.HELD)

    def send(self, change: Callable[[Json], object]) -> None:
        """`change` replaces fields of the request's body: `max_tokens`, and those of a wrap-up."""
        asked = self.request
        self._guarded("Changing a request", self._fit, change)
        if not self._move(State.SENT):
            return
        turn, self.sent_at, most = self.turn, time.time_ns(), self.request.max_tokens
        if most < asked.max_tokens:
            self._lowered_by = "cap" if most < self._most else "reply_tokens"
            if self.plan is not None and self.plan.kind is Kind.SHARE:
                self._lowered_by = "share"
        if turn.waited or self._lowered_by or self.repeats:
            turn.setup.tracing.show_hold(turn.observed, turn.waited, most, self._lowered_by)
        self._is_first = not turn.attempts
        turn.count_attempt(self._least)

    def _fit(self, change: Callable[[Json], object]) -> None:
        turn, request, plan = self.turn, self.request, self.plan
        can_ask = turn.wraps_up is not None and self.delivery.can_change
        changes = wrap_up.changes(turn, request) if can_ask else {}
        most = self._most if plan is None else plan.max_tokens
        if most < request.max_tokens or self.repeats is not None:
            changes["max_tokens"] = most
        if changes:
            change(changes)
            self.request = replace(request, max_tokens=most)
        if self.admission is not None:
            turn.waited += self.admission.waited

    def cannot_close(self) -> None:
        """The response has shown that closing it would not stop its bill."""
        self.delivery = replace(self.delivery, can_close=False)
        if self.admission is not None and self.hold is not None and self.hold.firm is not None:
            self.hold.resize(self.admission.need.quote.with_allowance(self.request.max_tokens), None)

    @contained
    def saw_tool_use(self, use: ToolUse) -> None:
        """A streamed call may be run before its reply has ended."""
        if self.state is State.SENT and self.turn.generation == tracker.generation:
            rounds.ask(self.turn, self.request, [use])
            self._early_uses.append(use.id)

    def settle(self, reply: Reply | None, error: str | None, output: Output | None = None) -> None:
        """Charge for a reply, whole or not. `None` is one that we could not read, and `output` is for a cut one."""
        if not self._move(State.SETTLED):
            return
        is_unread, paid = reply is None, charging.price(self, reply, output)
        turn, reply = self.turn, reply or NO_REPLY
        cost = paid.nano, paid.input + paid.output
        # Spending goes up before the hold is let go, so that no other call sees room that is not there.
        spend(turn.run.lineage, cost, (0, 0) if output is None else charging.unseen(self, paid, output))
        self._let_go(cost, Paid(paid, reply.searches, self.prompt.ttl))
        turn.bills.append(paid)
        self._learn(reply)
        if self.plan is not None and self.plan.kind is Kind.SHARE and reply.stop_reason == "max_tokens":
            self.dropped = reply
        else:
            turn.reply = reply if reply.source else turn.reply
            self._follow(reply, paid)
        if is_unread and turn.run.has_tools and self._needs_its_round:
            self.refuse_reply(FAULT, None, reply)
        self._report(error, reply)

    def lose(self, error: str | None) -> None:
        """No reply came, though the API may have done the work."""
        self.settle(NO_REPLY, error, charging.lost_output(self))

    def release(self, error: str | None) -> None:
        was_sent = self.state is State.SENT
        if self._move(State.RELEASED):
            self._let_go((0, 0))
            if was_sent:
                self._report(error, None)

    def _report(self, error: str | None, reply: Reply | None) -> None:
        turn, nudged = self.turn, None
        if turn.follows is not None and turn.loop.turns > 1:
            nudged = Streaking(turn.loop.streaks, turn.run.limits(turn.setup.limits))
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
            is_refused=self.refusal is not None or error == STOPPED,
            is_wrap_up=turn.wraps_up is not None,
            nudged=nudged,
        )
        turn.setup.observer.attempt_ended(report)

    def _follow(self, reply: Reply, paid: Bill) -> None:
        turn, plan = self.turn, self.plan
        try:
            conversations.follow(turn, self.request, reply, paid, self._early_uses, self.sent_at)
            if turn.wraps_up is not None and reply.complete and self.delivery.can_change:
                turn.loop.wrap_up = WrapUp.ANSWERED
            if plan is not None and (room := plan.lowered_by) is not None and reply.stop_reason == "max_tokens":
                spent = room.level.spent + (paid.nano, paid.input + paid.output)[room.cap.unit]
                self.refuse_reply(cut_short(room.cap, spent, plan.max_tokens, room.stuck > 0), room.cap, reply)
            elif turn.wraps_up is not None and any(not use.on_server for use in reply.uses):
                turn.loop.wrap_up = WrapUp.ANSWERED
                self.refusal = stops.exception(turn, self.request, turn.wraps_up, reply)
        except Exception as error:
            report_fault(
                "Following a reply", error, "the call is refused" if self._needs_its_round else "the call goes on"
            )
            if self._needs_its_round:
                self.refuse_reply(FAULT, None, reply)

    def refuse_reply(self, stop: Stop, cap: Cap | None, reply: Reply) -> None:
        self.refusal = stops.refuse(self.turn, self.request, stop, cap, reply if reply.source else None)
        if self.admission is not None:
            self.admission.note_refusal(stop, cap)

    @contained
    def _learn(self, reply: Reply) -> None:
        """What the next holds go by."""
        turn, setup = self.turn, self.turn.setup
        if reply.measured:
            setup.estimator.note_length(turn.run.name, reply.usages[-1].output)
        if (account := holding.cache_account(turn, self.prompt)) is not None:
            setup.prefixes.note(account, self.request, self.prompt, reply, self.sent_at / 1e9)

    @property
    def woken(self) -> Future[None]:
        """During a pause: completes when it is worth calling `admit` again."""
        assert self.admission is not None and self.admission.waiter is not None
        return self.admission.waiter.woken

    @property
    def may_refuse_reply(self) -> bool:
        if self.turn.wraps_up is not None:
            return True
        return self.plan is not None and (self.plan.kind is Kind.GROWING or self.plan.lowered_by is not None)

    @property
    def _needs_its_round(self) -> bool:
        """Outside a block, only the reply's round ties the next request to this run, and so to its cap."""
        return not self.turn.run.is_block and self.turn.run.has_cap(self.turn.setup.limits)

    def _move(self, to: State) -> bool:
        """False if it is past that, or was inherited through a fork: the parent settles its own."""
        with tracker.lock:
            if to not in _MOVES.get(self.state, ()) or self.turn.generation != tracker.generation:
                return False
            self.state = to
            return True

    def _guarded(self, name: str, step: Callable[..., object], *args: object) -> None:
        try:
            step(*args)
        except LimitExceeded:
            self._move(State.REFUSED)
            raise
        except Exception as error:
            if must_refuse(name, error, self.turn.setup, [self.turn.run]):
                raise self._refuse(FAULT, None) from None

    def _refuse(self, stop: Stop, cap: Cap | None) -> LimitExceeded:
        self._move(State.REFUSED)
        self._let_go((0, 0))
        self.turn.waited += self.admission.waited if self.admission else 0
        return stops.refuse(self.turn, self.request, stop, cap, self.repeats or self.turn.reply)

    @contained
    def _let_go(self, cost: Amounts, paid: Paid | None = None) -> None:
        """If this fails the hold stays, which is the safe side."""
        if self.admission is None or (hold := self.admission.hand_over()) is None:
            return
        hold.settle(cost, paid)
        if hold.ledger is None:
            return
        if self.delivery.is_async and hold.blocks:
            self.written = in_background(contained(hold.write))
        else:
            hold.write()
