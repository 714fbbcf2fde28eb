"""One of the CLI's loops, the main agent's or a sub-agent's, taken through the engine a request at a time.

We never see a request. The engine is given a stand-in: the messages that the CLI has shown, a system prompt as long as
what it has not, and a `max_tokens` that the agent's next reply is unlikely to pass. So the hold is a likely figure,
and not a worst case.
"""

from __future__ import annotations

import time
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ...engine.attempt import Attempt, State
from ...engine.charging import Output, after_hanging_up
from ...engine.events import AttemptFailed
from ...engine.inputs import ANTHROPIC, Delivery
from ...engine.setup import Setup
from ...engine.turn import Turn
from ...formats.encoding import Json, as_dict, as_list, as_text, encode
from ...formats.history import Tail, read_tail
from ...formats.prompt import CAUTIOUS_BYTES, LIKELY_BYTES, MOST_BYTES
from ...formats.reply import Reply, read_reply, read_tool_use, read_usage
from ...ledger.caps import outgrown
from ...offload import finished, in_background
from ...pricing.names import is_inference_profile, most_output, read_name
from ...runs.state import ToolCall
from ...sinks import spans
from ...stop import LimitExceeded
from ...telemetry.meter import label_text
from ...telemetry.table import REQUEST_MODEL
from ..errors import error_type
from .query import CallSite, UserQuery
from .totals import Counts, Totals, as_usage, model_key

_DELIVERY = Delivery(is_async=True, is_stream=True, can_change=False)
_DELTA_TEXTS = ("text", "thinking", "partial_json")


class PartReply(Struct):
    """A reply, as far as it has been shown."""

    message: Json
    is_streamed: bool
    """If not, it has no count of its output, and nothing marks its end."""
    seen_at: int
    streamed_bytes: int = 0
    is_aborted: bool = False

    @property
    def prompt_tokens(self) -> int:
        return read_usage(as_dict(self.message.get("usage"))).prompt

    @property
    def fewest_output_tokens(self) -> int:
        written = [block.get(name) for block in self.message["content"] for name in ("text", "thinking", "input")]
        return len(encode([part for part in written if part])) // MOST_BYTES + 1


class Agent:
    def __init__(self, query: UserQuery, site: CallSite, totals: Totals, model: str) -> None:
        self.query, self.site, self.model, self._totals = query, site, model, totals
        self.attempt: Attempt | None = None
        self.reply: PartReply | None = None
        self.last_attempt: Attempt | None = None
        self._last_id: object = None
        self._system = ""
        self._messages: list[Json] = []
        self._said: list[Any] = []
        """What the next request adds: tool results, and the user's words."""
        self._is_prompted = False

    def hear_prompt(self, text: str, context_tokens: int = 0) -> None:
        if not self._messages:
            self._system = "." * (context_tokens * CAUTIOUS_BYTES)
        self._said.append({"type": "text", "text": text})
        self._is_prompted = True

    def hear(self, content: object) -> None:
        self._said += [{"type": "text", "text": content}] if isinstance(content, str) else as_list(content)

    def forget_history(self) -> None:
        """The CLI has cleared it, or put a summary in its place."""
        self._messages = []

    async def begin(self, setup: Setup, may_wait: bool = True) -> None:
        """Take a hold for the next request. Raises `LimitExceeded`."""
        if self._said or not self._messages:
            self._messages.append({"role": "user", "content": self._said})
        tail = read_tail(self._messages)
        tail, self._said, self._is_prompted = Tail(tail.opening) if self._is_prompted else tail, [], False
        body: Json = {"model": self.model, "system": self._system, "messages": list(self._messages)}
        turn = self.site.run(Turn.begin, setup, self.query.endpoint, self.site.origin, body, tail)
        body |= {"max_tokens": setup.estimator.unseen_rest(turn.run.name), "cache_control": {"type": "ephemeral"}}
        attempt = Attempt(turn, _DELIVERY)
        try:
            self.site.run(attempt.prepare, body)
            while (pause := await self._admit(attempt)) is not None:
                if not may_wait:
                    self.site.run(attempt.admit_unheld)
                    break
                await finished(attempt.woken, pause)
        except BaseException as error:
            attempt.release(None)
            turn.release(error_type(error))
            raise
        self.attempt = attempt

    async def _admit(self, attempt: Attempt) -> float | None:
        if attempt.admission is None or not attempt.admission.blocks:
            return self.site.run(attempt.admit)
        await finished(admitting := in_background(partial(self.site.run, attempt.admit)))
        return admitting.result()

    @property
    def is_sent(self) -> bool:
        return self.attempt is not None and self.attempt.state is State.SENT

    def note_sent(self) -> None:
        """Only now is it sure: a hook of the user's, or `max_turns`, may yet have ended the loop."""
        if (attempt := self.attempt) is not None and attempt.state is State.HELD:
            attempt.send(lambda changes: None)
            attempt.request = replace(attempt.request, max_tokens=most_output(read_name(self.model)))

    def note_retry(self, error: str) -> None:
        """The CLI sends it again, on the same hold."""
        if (attempt := self.attempt) is not None:
            self.note_sent()
            attempt.turn.setup.emit(AttemptFailed(attempt.turn, attempt.request, error))

    def has_seen(self, message: Json) -> bool:
        return message.get("id") == self._last_id

    def open_reply(self, message: Json, is_streamed: bool) -> None:
        self._last_id = message.get("id")
        if (attempt := self.attempt) is None:
            return
        self.note_sent()
        self.reply = PartReply({**message, "content": []}, is_streamed, time.time_ns())
        served = as_text(message.get("model"))
        if read_name(served) and model_key(served) != model_key(self.model) and not is_inference_profile(self.model):
            self.model = served  # until now we could only guess at a sub-agent's model
            attempt.request = attempt.turn.request = replace(attempt.request, model=served)
            if (span := spans.of_turn(attempt.turn)) is not None:
                span.update_name(f"chat {label_text(served)}")
                spans.annotate(span, {REQUEST_MODEL: label_text(served)})

    def add_blocks(self, message: Json, is_aborted: bool) -> list[ToolCall]:
        """Returns the calls that they ask for."""
        attempt, reply = self.attempt, self.reply
        if attempt is None or reply is None:
            return []
        blocks = [as_dict(block) for block in as_list(message.get("content"))]
        reply.message["content"] += blocks
        reply.seen_at, reply.is_aborted = time.time_ns(), is_aborted
        uses = [read_tool_use(block) for block in blocks if block.get("type") == "tool_use"]
        for use in uses:
            self.site.run(attempt.saw_tool_use, use)
        if uses and not reply.is_streamed and attempt.hold is not None:
            attempt.hold.reader = _Away(time.monotonic())  # it stays until the tools are done, however long they take
        return attempt.turn.asks.calls[-len(uses) :] if uses and attempt.turn.asks else []

    def add_delta(self, delta: Json) -> None:
        """Raises `LimitExceeded` if the reply has outgrown its hold, and the hold cannot grow."""
        attempt, reply = self.attempt, self.reply
        if attempt is None or reply is None:
            return
        attempt.turn.first_content_at = attempt.turn.first_content_at or time.time_ns()
        reply.streamed_bytes += sum(len(as_text(delta.get(name)).encode(errors="replace")) for name in _DELTA_TEXTS)
        admission, hold, written = attempt.admission, attempt.hold, reply.streamed_bytes // LIKELY_BYTES
        if admission is None or hold is None or admission.plan is None or attempt.refusal is not None:
            return
        if written < admission.need.most // 2 or attempt.turn.endpoint.provider != ANTHROPIC:  # clouds bill it whole
            return
        quote = admission.need.quote
        left, cap = hold.tokens_left(quote.amounts(written), quote.each)
        hold.resize(quote.amounts(written + admission.need.most), quote.amounts(written))
        if cap is not None and left <= 0:
            attempt.refuse_reply(outgrown(cap, 0), cap, read_reply(reply.message, False))
            assert attempt.refusal is not None
            raise attempt.refusal

    def add_ending(self, event: Json) -> None:
        if self.reply is not None:
            message, counts = self.reply.message, as_dict(event.get("usage"))
            message["usage"] = as_dict(message.get("usage")) | {name: n for name, n in counts.items() if n}
            message |= as_dict(event.get("delta"))

    def settle_streamed(self, is_cancelled: bool) -> None:
        """The CLI closes a cancelled or broken stream with events of its own, which have no stop reason."""
        if self.attempt is not None and (part := self.reply) is not None:
            is_whole = bool(part.message.get("stop_reason"))
            output = after_hanging_up(self.attempt, part.streamed_bytes // LIKELY_BYTES + 1)
            error = None if is_whole or is_cancelled or part.is_aborted else "connection_error"
            self._settle(read_reply(part.message, is_whole), error, output, None)

    def settle_with(self, output: int) -> None:
        if (part := self.reply) is not None:
            message = part.message | {"usage": as_dict(part.message.get("usage")) | {"output_tokens": output}}
            reply = read_reply(message)
            self._settle(replace(reply, measured=reply.usages[-1].prompt > 0), None, output, part.seen_at)

    def _settle(self, reply: Reply, error: str | None, output: int, ended_at: int | None) -> None:
        assert self.attempt is not None
        self._messages.append({"role": "assistant", "content": reply.message["content"]})
        self.site.run(self.attempt.settle, reply, error, Output(output))
        self._finish(self.attempt, error, ended_at)

    def give_up(self, error: str | None, may_be_billed: bool = False) -> None:
        """No reply came."""
        if (attempt := self.attempt) is not None:
            if error is not None or may_be_billed:
                self.note_sent()
            if not self.is_sent:
                spans.annotate(spans.of_turn(attempt.turn), {"otel_claude.agent_sdk.not_sent": True})
            (attempt.lose if may_be_billed else attempt.release)(error)
            self._finish(attempt, error, None)

    def charge_side_requests(self, setup: Setup, model: str, counts: Counts) -> None:
        """They are over, so no limit can refuse them."""
        body = {"model": model, "max_tokens": 0, "messages": []}
        turn = self.site.run(Turn.begin, setup, self.query.endpoint, self.site.origin, body, Tail())
        attempt = Attempt(turn, _DELIVERY)
        self.site.run(partial(attempt.prepare, body, has_left=True))
        self.site.run(attempt.admit_unheld)
        attempt.send(lambda changes: None)
        spans.annotate(spans.of_turn(turn), {"otel_claude.agent_sdk.side_requests": True})
        reply = read_reply({"model": model, "content": [], "usage": as_usage(counts)})
        attempt.settle(replace(reply, measured=True, context=None), None)
        self._finish(attempt, None, None)

    def _finish(self, attempt: Attempt, error: str | None, ended_at: int | None) -> None:
        turn, self.attempt, self.reply, self.last_attempt = attempt.turn, None, None, attempt
        for bill in turn.bills:
            for at, line in enumerate(bill.lines):
                self._totals.note_charge(line.model, line.usage, turn.reply.searches if turn.reply and not at else 0)
        refusal: LimitExceeded | None = attempt.refusal
        self.site.run(turn.release, error if refusal is None else error_type(refusal), ended_at)
        if refusal is not None:
            raise refusal


class _Away:
    def __init__(self, since: float) -> None:
        self.away_since = since

    def close_at_next_event(self, stop: object, cap: object = None) -> None:
        """The CLI's requests cannot be closed."""
