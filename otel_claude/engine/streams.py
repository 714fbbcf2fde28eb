"""Watches a body that its caller reads bit by bit, and settles its attempt when it ends. It does no I/O.

A client shows the watch each chunk, and passes on what comes back. The body ends at its last event, at an error, or
when it is closed, cancelled or dropped. In all but the first case the usage never comes, and the charge is an estimate
from what had arrived.

A stream is watched only by whoever reads it. If its hold is a growing one, the reader keeps that ahead of the reply,
and gets `LimitExceeded` once the money is gone. The model does not wait for a slow reader, so the time that the reader
spends elsewhere counts as output, until the bytes show otherwise.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace

from .. import background
from ..faults import contained, report_fault
from ..formats.messages import NO_REPLY, Reply
from ..formats.stream import BodyReader, is_delta
from ..ledger.caps import Cap
from ..pricing.cost import Bill, Quote
from ..pricing.estimates import SHORTEST_EXPECTED, SHORTEST_GUESS, Output, Progress, Writer
from ..runs.tracker import tracker
from ..stop import FAULT, LimitExceeded, Stop
from .runs import STOPPED

if TYPE_CHECKING:
    from ..call import Attempt, Turn

_LEAD = 2000
"""The tokens by which a growing hold stays ahead."""
_REVIEW_SECONDS = 0.25
_FEWEST_SET_ASIDE, _MOST_SET_ASIDE = 256, 65_536
"""Deltas are read after this many bytes of text: soon near a cap, and otherwise only to save memory."""
_AROUND_A_DELTA = 80  # the fewest bytes of its event that are not text
_BYTES_A_TOKEN_IN_EVENTS = 25
_REAL_WAIT = 0.01
"""A read that takes longer than this has probably waited for the model."""
_WAITING_DISPROVES = 10
"""A busy machine also makes a read slow. So a second of waiting takes back only this many of the reader's absence."""
_MOST_GUESSED = 1 / 32
"""The part of the money that is left which may hang on a guess of what a slow reader has yet to see."""
_LONGEST_CATCH_UP = 0.5
"""Seconds of reading on past the guess, where no read has had to wait."""
_KEEPING_UP = 0.5
"""A reader that waited for this much of the time is keeping up with the model."""


class BodyWatch:
    """Keeps a turn open until a body ends."""

    refusal: LimitExceeded | None = None
    written: Future[None] | None = None
    """As on the attempt."""

    def __init__(self, turn: Turn) -> None:
        self.is_open = True
        self.turn, self._lock = turn, threading.RLock()
        turn.await_body()
        tracker.streams.add(self)

    @property
    def is_ours(self) -> bool:
        """Whether it has yet to end, and was not inherited through a fork."""
        return self.is_open and self.turn.generation == tracker.generation

    def skim(self, chunk: bytes) -> bool:
        """Notes when a chunk came. True if it may be passed on as it is, and otherwise it must be fed."""
        return False

    def feed(self, chunk: bytes) -> Iterable[bytes]:
        """What to pass on now."""
        return (chunk,)

    def resume(self) -> None:
        """The reader is back for more. Raises `LimitExceeded` if that is what comes next."""

    def finish(self) -> Iterable[bytes]:
        """The bytes are at an end. Returns any that were held back."""
        self.end(None)
        return ()

    def end(self, error: str | None) -> None:
        """Any thread may call this, any number of times, and so may a finalizer."""
        if self.is_ours:
            background.outside_collector(lambda: self._end_once(error))

    def review(self) -> None:
        """Called on each tick."""

    def _end_once(self, error: str | None) -> None:
        with self._lock:
            if self in tracker.streams:
                tracker.streams.discard(self)
                try:
                    self.turn.finish_part(self._settle(error) or error)
                finally:
                    self.is_open = False  # last, so that another thread's `end` returns only once it is settled

    def _settle(self, error: str | None) -> str | None:
        return None


class ReplyWatch(BodyWatch):
    """Where the reply may have to be refused, it lets through whole events only, so that the exception can take the
    place of the next."""

    def __init__(self, attempt: Attempt, reader: BodyReader, decode: Callable[[bytes], bytes] | None = None) -> None:
        self.attempt, self._reader, self._decode = attempt, reader, decode
        self.refusal = None
        may_be_paused = attempt.sender.can_close and attempt.turn.setup.accounts is not None
        self._passes_events = attempt.may_refuse_reply or may_be_paused or reader.stops_before_usage
        self._ready: deque[bytes] = deque()
        self._withheld: list[bytes] = []
        self._is_skimming = self._is_catching_up = False
        self._catch_up_until = 0.0
        self._is_readable = True
        self._size = 0
        """The bytes that have been read, and not just set aside."""
        self._until_review = 0
        self._stop: tuple[Stop, Cap | None] | None = None
        self._charge: tuple[Reply | None, Output | None] | None = None

        self._start: Reply = NO_REPLY
        """The reply as it was once the API had counted its input."""
        self._quote = attempt.quote
        self._writer = attempt.turn.setup.estimator.writer(attempt.request.model)
        self._progress = Progress()
        self._is_thinking = reader.is_thinking
        self._may_be_thought = 0.0
        """The unseen seconds from before the thinking ended. Those that no text accounts for were spent on it."""

        # The reader alone writes `last_chunk_at`, `_asked_at` and `_waited`, so that a plain delta needs no lock.
        self.last_chunk_at = self._began_at = self._counted_at = monotonic()
        self._review_at = self._began_at + _REVIEW_SECONDS
        self._asked_at: float | None = None
        """Set while the reader waits for bytes."""
        self._waited = self._waited_when_counted = 0.0
        attempt.watch = self
        if attempt.hold is not None:
            attempt.hold.reader = self
        super().__init__(attempt.turn)

    @property
    def away_since(self) -> float | None:
        """`None` while the reader is waiting for the model."""
        return self.last_chunk_at if self._asked_at is None else None

    def resume(self) -> None:
        now = monotonic()
        if now > self._review_at:
            self._check()
        if self.refusal is not None:
            raise self.refusal
        self._asked_at = now

    def skim(self, chunk: bytes) -> bool:
        self.last_chunk_at = now = monotonic()
        waited, self._asked_at = now - (self._asked_at or now), None
        self._waited += waited
        if self._is_skimming and is_delta(chunk):
            self._reader.deltas.append(chunk)
            self._until_review -= len(chunk) - _AROUND_A_DELTA
            if self._until_review < 0:
                self._review_at = 0
            return True
        if waited > _REAL_WAIT:
            self._catch_up_until = 0
        return False

    def feed(self, chunk: bytes) -> Iterable[bytes]:
        with self._lock:
            self._size += len(chunk)
            self._until_review -= len(chunk)
            self._read(chunk)
            if self._is_catching_up or self._until_review < 0:
                self._check()
        return self._pass_on()

    def finish(self) -> Iterable[bytes]:
        if self._size and not self._reader.has_begun:
            self._is_readable = False
        self.end(None)
        if self.refusal is None:
            self._ready += self._withheld
            if self._passes_events and self._decode is None and self._reader.rest:
                self._ready.append(bytes(self._reader.rest))
        return self._ready

    @contained
    def review(self) -> None:
        """A model that thinks sends nothing, so the upkeep thread counts for a reader that is waiting."""
        with self._lock:
            if self.is_open and self._is_thinking and self._asked_at is not None and not self._is_catching_up:
                self._count()
                self._rewrite_hold()

    def close_at_next_event(self, stop: Stop, cap: Cap | None = None) -> None:
        """From any thread. A stream that would go on being billed is left to finish."""
        if self.attempt.sender.can_close and self._stop is None:
            self._stop, self._review_at = (stop, cap), 0

    @contained
    def estimate(self) -> Bill | None:
        """What it would be charged if it ended now. Safe in a finalizer, and on any thread."""
        if not self.is_open or not self._lock.acquire(timeout=0.1):
            return None
        try:
            if self._asked_at is not None:
                self._count()
            return self._bill_so_far()
        finally:
            self._lock.release()

    @contained
    def final_estimate(self) -> Bill | None:
        """What it will be charged, for a client that must know just before it closes the body."""
        if not self.is_open or not self._lock.acquire(timeout=0.1):
            return None
        try:
            self._charge = self._so_far()
            return self.attempt.price(*self._charge)
        finally:
            self._lock.release()

    def _read(self, chunk: bytes) -> None:
        reader, by_events = self._reader, self._passes_events and self._decode is None
        try:
            frames = reader.split(chunk if self._decode is None else self._decode(chunk))
        except Exception as error:
            self._failed(error)
            frames, by_events = [], False
        for frame in frames:
            self._take(frame)
            if by_events:
                self._queue(frame)
        if not self._passes_events:
            self._ready.append(chunk)
        elif not by_events:
            self._queue(chunk)
        self._is_skimming = reader.skimming and not (reader.rest or self._decode or self._withheld)

    def _take(self, frame: bytes) -> None:
        reader = self._reader
        try:
            reader.read(frame)
            if self._start is NO_REPLY and reader.has_input:
                self._correct_input()
        except Exception as error:
            self._failed(error)
        if reader.is_thinking != self._is_thinking:
            self._count()
        if reader.ended:
            self._end_once(None)  # before the caller sees the last event, so that the totals are right by then

    def _queue(self, piece: bytes) -> None:
        if self.refusal is None:
            self._withheld.append(piece)
            withholds_stop = self.attempt.sender.ends_at_stop_reason or self._reader.stops_before_usage
            if not (withholds_stop and self._reader.has_stop_reason and self.is_open):
                self._ready += self._withheld
                self._withheld.clear()

    def _pass_on(self) -> Iterator[bytes]:
        """One event at a time, so that a slow reader comes back to us between them."""
        while self._ready and not (self._is_catching_up and self.is_open):
            yield self._ready.popleft()
            if self._ready and monotonic() > self._review_at:
                self._check()

    def _failed(self, error: Exception) -> None:
        self._is_readable = False
        report_fault("Reading a stream", error)

    def _correct_input(self) -> None:
        """The API has counted the input, and named its rates."""
        self._start, self._until_review = self._reader.reply(), -1
        if self._quote is None or self._start.complete or self.attempt.request.fallbacks:
            return
        bare = self.attempt.price(self._start, Output(0))
        each = bare.lines[-1].rates.output
        if each or not bare.nano:  # else it could not be priced, and that bill is its hold
            self._quote = Quote((bare.nano, bare.input), (each, 1), self._quote.allowance)

    def _count(self) -> None:
        """Bring the progress up to now. Silence counts only while the model thinks, or the reader is away."""
        now, reader, progress, writer = monotonic(), self._reader, self._progress, self._writer
        try:
            reader.join_deltas()
        except Exception as error:
            self._failed(error)
        asked_at = self._asked_at
        if asked_at is None:
            all_waited, absence = self._waited, now - max(self.last_chunk_at, self._counted_at)
        else:
            all_waited, absence = self._waited + now - asked_at, 0
        waited = max(0, all_waited - self._waited_when_counted)
        arrived = writer.tokens(reader.answer_tokens - progress.answer) / writer.tokens_a_second
        elapsed = now - self._counted_at
        if waited <= elapsed * _KEEPING_UP:  # its short waits may be only a busy machine's
            waited = 0
        unseen = max(0, progress.unseen_seconds + elapsed - waited - absence - arrived)
        disproved = min(unseen, waited * _WAITING_DISPROVES)
        if self._is_thinking:
            progress.thinking_seconds += waited + disproved
            self._may_be_thought = unseen - disproved + absence
        else:
            thought = min(disproved, self._may_be_thought)
            progress.thinking_seconds += thought
            self._may_be_thought = min(self._may_be_thought - thought, unseen - disproved)
        progress.answer, progress.thought = reader.answer_tokens, reader.thought_tokens
        progress.unseen_seconds = unseen - disproved + absence
        self._counted_at, self._waited_when_counted, self._is_thinking = now, all_waited, reader.is_thinking

    def _written(self, writer: Writer, most_unseen: int) -> int:
        most = self.attempt.request.max_tokens
        if not self._is_readable:
            return most
        if self._size and not self._reader.has_begun:
            return min(most, self._size // _BYTES_A_TOKEN_IN_EVENTS)
        return min(most, self._progress.tokens(writer, most_unseen))

    def _written_at_most(self) -> int:
        return self._written(self._writer.for_a_cap(), self.attempt.request.max_tokens)

    def _written_likely(self) -> int:
        """The reply may have ended soon after its reader went away."""
        estimator, agent = self.turn.setup.estimator, self.turn.run.name
        if estimator.longest(agent) is None:
            return self._written(self._writer, SHORTEST_EXPECTED)
        return self._written(self._writer, estimator.unseen_rest(agent))

    def _bill_so_far(self) -> Bill:
        written = self.attempt.after_hanging_up(self._written_likely())
        return self.attempt.price(self._start, Output(written))

    def _check(self) -> None:
        """In the reader: count what has come, and close the stream if the money is gone."""
        with self._lock:
            if not self.is_open:
                self._review_at = inf
                return
            self._review_at, self._until_review = monotonic() + _REVIEW_SECONDS, _MOST_SET_ASIDE
            self._count()
            try:
                self._keep_to_cap()
            except Exception as error:
                report_fault("Counting a stream", error, "it is closed unless it holds its worst case")
                if self.attempt.hold is not None and self.attempt.hold.firm is not None:
                    self._stop = FAULT, None
            if self._stop and not (self._is_catching_up or self._reader.has_stop_reason):
                self._end_once(STOPPED)

    def _keep_to_cap(self) -> None:
        hold, quote = self.attempt.hold, self._quote
        if self._is_catching_up:
            self._is_catching_up = self._is_skimming = False
        if hold is None or quote is None or hold.firm is None:
            self._rewrite_hold()
            return
        left, cap = hold.tokens_left(quote.amounts(self._written_at_most()), quote.each)
        if self._stop is not None:
            left = 0
        if left > 0:
            self._rewrite_hold()
            self._until_review = int(min(_MOST_SET_ASIDE, max(_FEWEST_SET_ASIDE, left / 16)))
        unseen = self._progress.unseen_seconds
        if unseen > _REAL_WAIT and unseen * self._writer.tokens_a_second > left * _MOST_GUESSED:
            # The reply may have ended long ago, or come much faster than we guess. So what has piled up is read first.
            self._catch_up_until = monotonic() + _LONGEST_CATCH_UP
        elif left <= 0:
            self._catch_up_until = 0
        if monotonic() < self._catch_up_until:
            self._is_catching_up, self._is_skimming = True, False
        elif cap is not None and left <= 0 and self._stop is None:
            hold.close_streams(cap)

    def _rewrite_hold(self) -> None:
        hold, quote, plan, first_quote = self.attempt.hold, self._quote, self.attempt.plan, self.attempt.quote
        if hold is None or quote is None or first_quote is None:
            return
        if hold.firm is not None and plan is not None:
            written, most = self._written_at_most(), self.attempt.request.max_tokens
            covered = min(most, max(plan.held_tokens, written + _LEAD))
            if covered == most and hold.would_fit(quote.amounts(most)):  # from here on it is never closed
                hold.resize(quote.with_allowance(most), None)
            else:
                # What is yet to be written stays at the rate it was admitted at, or later calls would crowd in.
                each = max(quote.each, first_quote.each)
                hold.resize(replace(quote, each=each).with_allowance(covered), quote.amounts(written))
        if hold.tab is not None:
            hold.tab.rewrite(hold.amounts, hold.firm, self._bill_so_far())

    def _unshown_thinking(self) -> int:
        """A relay may show no sign of thinking but the wait for the first content."""
        began = self._reader.first_content_at
        if began is None or self._reader.has_thought:
            return 0
        return int(max(0, began - self.attempt.sent_at) / 1e9 * self._writer.tokens_a_second)

    def _so_far(self) -> tuple[Reply | None, Output | None]:
        most = self.attempt.request.max_tokens
        try:
            self._count()
            reply = self._reader.reply() if self._is_readable else None
            if reply is not None and reply.measured:
                return reply, None
            if reply is not None and reply.stop_reason == "max_tokens":
                return reply, Output(most)
            if reply is not None and (reply.stop_reason or reply.error):  # the model has stopped writing
                self._progress.unseen_seconds = 0
                return reply, Output(self._written_likely() + self._unshown_thinking(), self._written_at_most())
            likely = self.attempt.after_hanging_up(self._written_likely())
            unsure = SHORTEST_GUESS if self._reader.has_thought else 0  # hidden thinking may be of any length
            return reply, Output(likely, max(unsure, self._written(self._writer.for_a_cap(), likely)))
        except Exception as error:
            report_fault("Reading a stream", error)
            return None, Output(most)

    def _settle(self, error: str | None) -> str | None:
        attempt, turn = self.attempt, self.turn
        self._is_skimming = False
        reply, output = self._charge if self._charge and not self._reader.ended else self._so_far()
        turn.first_content_at = turn.first_content_at or self._reader.first_content_at
        if reply is not None and reply.measured and attempt.sender.is_stream:
            self._learn(reply)
        stop = self._stop if error == STOPPED else None
        error = (reply and reply.error) or error
        attempt.settle(reply, error, output)
        if stop is not None:
            attempt.refuse_reply(*stop, reply or NO_REPLY)
            self._ready.clear()
        attempt.watch = None
        if attempt.hold is not None:
            attempt.hold.reader = None
        self.refusal, self.written = attempt.refusal, attempt.written
        return error if self.refusal is None else STOPPED

    @contained
    def _learn(self, reply: Reply) -> None:
        seconds = self.last_chunk_at - self._began_at
        has_kept_up = self._waited > seconds * _KEEPING_UP
        estimator = self.turn.setup.estimator
        estimator.note_stream(self.attempt.request.model, reply, self._progress, seconds if has_kept_up else None)
