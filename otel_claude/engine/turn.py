"""A turn is one call of a client, with all its attempts. It answers a loop's last round, and opens the next."""

from __future__ import annotations

import time
from collections.abc import Mapping

from msgspec import Struct, field

from ..faults import contained
from ..formats.encoding import Json, as_dict
from ..formats.prompt import NO_PROMPT, Counted, Prompt, Tail
from ..formats.reply import Reply
from ..formats.request import Request
from ..ledger.units import Amounts
from ..pricing.cost import Bill
from ..runs.state import Loop, Phase, Round, RunState
from ..runs.tracker import tracker
from ..stop import Stop
from . import conversations, rounds, runs
from .conversations import Ending
from .inputs import ANTHROPIC, Endpoint, Origin
from .reports import ObservedTurn, RoundReport, Standing, ToolsReport, TurnReport
from .setup import Setup

_MOST_MODELS = 50


class Turn(Struct, eq=False):
    setup: Setup
    endpoint: Endpoint
    origin: Origin
    started_at: int
    generation: int
    loop: Loop
    run: RunState
    tail: Tail
    answers: Round | None
    """The round that its request answers."""
    thread: Counted | None
    """What the server holds of its history."""
    request: Request | None = None
    """Known from the first attempt on, like `prompt`."""
    prompt: Prompt = NO_PROMPT
    wraps_up: Stop | None = None
    has_resumption_token: bool = False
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
    observed: ObservedTurn = field(default_factory=ObservedTurn)
    _unfinished: int = 1
    """The client's call itself, and each body that is still being read."""

    @classmethod
    def begin(cls, setup: Setup, endpoint: Endpoint, origin: Origin, body: Json, tail: Tail, at: int = 0) -> Turn:
        """`body` is in the Messages format, with a list of `messages` that may still hold the client's own models."""
        now = at or time.time_ns()
        loop, answers, tail, thread = conversations.join(endpoint, origin, body, tail, now)
        turn = cls(setup, endpoint, origin, now, tracker.generation, loop, loop.run, tail, answers, thread)
        if not loop.run.has_tools:
            held = thread.prompt.head.toolset.names if thread else tail.is_latest
            if body.get("tools") or body.get("mcp_servers") or held:
                runs.found_tools(setup, loop.run, origin.span)
        tracker.turns[turn] = None
        setup.tracing.begin_turn(turn.observed, loop.run.observed, origin.span, origin.run is not None)
        return turn

    @property
    def has_ended(self) -> bool:
        return not self._unfinished

    def seconds_to(self, at: int | None) -> float | None:
        """From its start, less its wait for a hold, which is no part of the model's time."""
        return None if at is None else max(0, (at - self.started_at) / 1e9 - self.waited)

    def answer_round(self, body: Json, request: Request) -> None:
        self.has_resumption_token = "resumption" in body and bool(as_dict(body["resumption"]).get("token"))
        is_forced_again = self.answers is not None and self.answers.forced_name == request.forced_name
        forced, ignored = request.forced_name if is_forced_again else None, self.tail.ignored_tool
        if forced is not None or ignored is not None:
            shown = RoundReport(self.run.observed, () if ignored is None else [ignored], forced_again=forced)
            self.setup.observer.tools_ended(ToolsReport((), shown))
        if self.answers is not None:
            rounds.answer(self, self.answers, body, request.messages)
        elif self.tail.result_ids and self.tail.is_latest and not self.tail.has_new_message:
            self.answers = rounds.meet_halfway(self, body, request.messages)
        if self.run.links.running and self.tail.is_latest:
            rounds.take_late_results(self, request.messages)

    def count_attempt(self, least: Amounts) -> None:
        """`least` is what a cap must have unspent to admit it."""
        self.attempts, self.error = self.attempts + 1, None
        if self.attempts == 1:
            if self.setup.keeps_record:
                self.standing = self._standing(least)
            with tracker.lock:
                self.loop.turns += 1
                for run in self.run.lineage:
                    run.turns += 1

    def _standing(self, least: Amounts) -> Standing:
        loop, run = self.loop, self.run
        return Standing(
            loop=loop.number,
            turns=loop.turns,
            streaks=loop.streaks,
            depth=loop.depth,
            forces=self.request is not None and self.request.forces_tool,
            context=self.prompt.likely,
            tool_calls=run.earlier_tool_calls + run.tool_calls,
            used=run.used,
            least=least,
        )

    def heard(self, headers: Mapping[str, str]) -> None:
        """A response's headers say what is left of the rate limits. They are read only if somebody asks."""
        last_headers = self.setup.last_headers
        if len(last_headers) > _MOST_MODELS:
            last_headers.clear()
        if self.request is not None and self.endpoint.provider == ANTHROPIC:
            last_headers[self.request.model] = headers, time.monotonic()

    def await_body(self) -> None:
        with tracker.lock:
            self._unfinished += 1

    @contained
    def release(self, error: str | None, at: int | None = None) -> None:
        """The client's call has returned, or one of its bodies has ended. The last of these ends the turn."""
        if self.generation != tracker.generation:
            return
        with tracker.lock:
            self.error = error or self.error
            self._unfinished -= 1
            if self._unfinished:
                return
            tracker.turns.pop(self, None)
        now = time.time_ns()
        self._report(at or now)
        if self.asks is not None and not self.asks.answered:
            self.asks.asked_at = now
        is_cut = self.reply is None or not self.reply.complete or self.error is not None
        conversations.note_end(self, now, is_cut)
        runs.after_turn(self.setup, self.loop, now, self.asks is None and not is_cut, is_cut, self.error)

    def _report(self, ended_at: int) -> None:
        run, totals, ends_its_run = self.run, None, False
        if self.standing is not None:
            totals = run.totals(with_parents=True)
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
