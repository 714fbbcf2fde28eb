"""A turn is one call of a client, with all its attempts. It answers a loop's last round, and opens the next."""

from __future__ import annotations

import time
from collections.abc import Mapping

from msgspec import Struct

from ..faults import contained
from ..formats.encoding import Json, as_dict
from ..formats.prompt import NO_PROMPT, Counted, Prompt, Tail
from ..formats.reply import Reply
from ..formats.request import Request
from ..pricing.cost import Bill
from ..runs.state import Loop, Notes, Round, RunState
from ..runs.tracker import tracker
from ..stop import Stop
from . import conversations, rounds, runs
from .conversations import Ending
from .events import TurnBegan, TurnEnded
from .inputs import ANTHROPIC, Endpoint, Origin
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
    notes: Notes = {}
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
        setup.emit(TurnBegan(turn))
        return turn

    @property
    def has_ended(self) -> bool:
        return not self._unfinished

    def seconds_to(self, at: int | None) -> float | None:
        """From its start, less its wait for a hold, which is no part of the model's time."""
        return None if at is None else max(0, (at - self.started_at) / 1e9 - self.waited)

    def answer_round(self, body: Json, request: Request) -> None:
        self.has_resumption_token = "resumption" in body and bool(as_dict(body["resumption"]).get("token"))
        if self.answers is not None:
            rounds.answer(self, self.answers, body, request.messages)
        elif self.tail.result_ids and self.tail.is_latest and not self.tail.has_new_message:
            self.answers = rounds.meet_halfway(self, body, request.messages)
        if self.run.links.running and self.tail.is_latest:
            rounds.take_late_results(self, request.messages)

    def count_attempt(self) -> None:
        self.attempts, self.error = self.attempts + 1, None
        if self.attempts == 1:
            with tracker.lock:
                self.loop.turns += 1
                for run in self.run.lineage:
                    run.turns += 1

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
        self.setup.emit(TurnEnded(self, at or now))
        if self.asks is not None and not self.asks.answered:
            self.asks.asked_at = now
        is_cut = self.reply is None or not self.reply.complete or self.error is not None
        conversations.note_end(self, now, is_cut)
        runs.after_turn(self.setup, self.loop, now, self.asks is None and not is_cut, is_cut, self.error)
