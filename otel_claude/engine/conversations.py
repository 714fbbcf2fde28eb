"""The index of conversations: which earlier reply a request goes on from, and what it takes over from there.

A request that answers a round is found by the IDs of its tool results, and joins that round's loop and run.

No ID links a request to a final reply or a summary, so such a request begins a loop, and outside a block a run, of its
own. Those take copies of the earlier dollars and counts. A program that goes on from one reply in many ways therefore
adds nothing up.

A turn calls `join`, `measure`, `take_over` if it answers no round, `follow` for its reply, and `note_end`.
"""

from __future__ import annotations

import struct
import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from .. import forks
from ..formats.encoding import Json, as_list, as_text, encode
from ..formats.messages import Reply, Request
from ..formats.prompt import (
    LOOK_BACK,
    NO_TRANSCRIPT,
    Counted,
    Prompt,
    Tail,
    Transcript,
    asked_signature,
    earlier_tails,
    estimate,
    mark,
    whole_mark,
)
from ..ledger.holds import assume_spent
from ..ledger.units import TOKENS, USD, Amounts
from ..pricing.cost import Bill
from ..runs import rules
from ..runs.state import Exchanges, Loop, Phase, Round, RunState, ToolCall
from ..runs.tracker import MOST_OPEN, tracker
from ..stop import Stop
from . import rounds, runs
from .inputs import Endpoint, Origin

if TYPE_CHECKING:
    from ..call import Turn

MOST_ANSWERED = 4000
_SHORTEST_RANDOM_ID = 20
_API_PREFIX = "toolu_01"
_PLATFORM_PREFIXES = ("toolu_", "tooluse_")
_MOST_ALIKE, _MOST_COMPARED = 8, 32
_LONG_MESSAGES = 16
_MOST_SUMMARIES, _SHORTEST_SUMMARY = 3, 8
_SAMPLES, _SAMPLE_LENGTH, _SAMPLES_NEEDED = 8, 24, 3
_BLANK = mark("")


K = TypeVar("K")
V = TypeVar("V")


class Recent(OrderedDict[K, V]):
    """Keeps the `most` keys that were `put` last. Every call writes these, and cachetools takes thrice as long."""

    def __init__(self, most: int) -> None:
        self._most = most

    def put(self, key: K, value: V) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > self._most:
            self.popitem(last=False)


class Forgotten:
    """What loops had spent when their rounds were forgotten unanswered, by a digest.

    Every structured output ends up here, so the entries are packed. They are spread over buckets that each keep their
    latest, which leaves room for the last 500,000 in a seventh of what a dict would take.
    """

    _ENTRY = struct.Struct("qdd")
    _BUCKETS, _BUCKET_BYTES = 8191, 100 * _ENTRY.size

    def __init__(self) -> None:
        self._buckets: dict[int, bytes] = {}

    def put(self, key: int, used: Amounts) -> None:
        at = key % self._BUCKETS
        entries = self._ENTRY.pack(key, *used) + self._buckets.get(at, b"")
        self._buckets[at] = entries[: self._BUCKET_BYTES]

    def get(self, key: int) -> Amounts | None:
        for known, nano, tokens in self._ENTRY.iter_unpack(self._buckets.get(key % self._BUCKETS, b"")):
            if known == key:
                return int(nano), int(tokens)
        return None


class Ending(Struct, eq=False):
    """A final reply, or one whose calls may never get a `tool_result`."""

    keys: Sequence[Hashable]
    loop: Loop
    at: int
    reply: int
    """A digest of its text, or of its calls."""
    asked: tuple[int, ...]
    """The blocks that it may follow in a history: its request's last, or where rounds are left out, its loop's."""
    opening: int
    history: int = 0
    """A digest of its request's messages."""
    cut_tool: str | None = None
    """The tool whose call `max_tokens` cut."""
    round: Round | None = None
    """Its calls, unless it is final."""
    tried: Loop | None = None
    """That of the latest follow-up that got no whole reply."""
    point: Point | None = None


class Point(Struct, gc=False):
    """A final reply in a conversation."""

    usd: int
    """What the conversation had cost by then."""
    is_shared: bool = False
    """Whether a request from here may be a stranger's or a branch, and so cannot be held to what another has spent."""


class Unfinished(Struct, eq=False):
    """A caller's latest loop that has had a round answered, and no final reply."""

    loop: Loop
    tools: frozenset[str]
    length: int
    """How many messages its last request had."""
    had_words: bool
    """Whether that came with words of the program's, as where it adds a reminder to every result."""
    summaries: tuple[tuple[bytes, ...], ...] = ()
    """Samples of the latest replies in plain text since."""
    summarised_by: RunState | None = None


class Links:
    """The replies of an outermost block, or of all loops outside blocks. Callers hold the tracker's lock.

    The real API never repeats an ID. Relays do, some with `call_0` for every call, so each ID is filed under the
    conversation's first message, and where that is not enough the call's name and input decide.
    """

    def __init__(self) -> None:
        self._rounds: dict[str, dict[int, list[Round]]] = {}
        """By ID, then by opening."""
        self._answered: deque[Round] = deque()
        self.running: dict[str, ToolCall] = {}
        """By ID, the calls whose last result said that more will come."""
        self.endings: Recent[Hashable, Ending] = Recent(4000)
        """Until they are followed: by the history before them, and by their caller."""
        self.unfinished: Recent[Hashable, Unfinished] = Recent(4000)

    def add(self, key: str, round: Round) -> None:
        round.keys.append(key)
        alike = self._rounds.setdefault(key, {}).setdefault(round.opening, [])
        if round not in alike:
            alike.append(round)
            if len(alike) > _MOST_ALIKE and not any(other.is_open for other in alike[:2]):
                del alike[0]

    def retire(self, round: Round) -> None:
        """Keep a closed round for a while, so that a history which is sent again finds its run."""
        self._answered.append(round)
        if len(self._answered) <= MOST_ANSWERED:
            return
        oldest = self._answered.popleft()
        run = oldest.loop.run
        for key in oldest.keys:
            if not oldest.answered and not run.is_block:
                index.forgotten.put(_forgotten_key(key, oldest.opening), run.used)
            by_opening = self._rounds.get(key, {})
            if oldest in (alike := by_opening.get(oldest.opening, [])):
                alike.remove(oldest)
                if not alike:
                    del by_opening[oldest.opening]
                if not by_opening:
                    del self._rounds[key]

    def answered_by(self, tail: Tail, messages: Sequence[Any], origin: Origin) -> Round | None:
        # A running call's later result may come before those of the round that is open.
        for call_id in sorted(tail.result_ids, key=self.running.__contains__) if self.running else tail.result_ids:
            by_opening = self._rounds.get(call_id)
            if by_opening is None:
                continue
            alike = by_opening.get(tail.opening, [])
            is_unique = len(alike) == len(by_opening) == 1
            if is_unique and tail.is_latest and not alike[0].answered and _may_take(alike[0], origin):
                return alike[0]
            asked = asked_signature(messages, call_id, tail.result_at)
            round = _best(_candidates(by_opening, call_id, asked, tail), origin)
            if round is not None:
                return round if tail.is_latest or not round.answered else None
        return None

    def on_thread(self, reply_id: str, opening: int) -> Round | None:
        alike = self._rounds.get(reply_id, {}).get(opening)
        return alike[-1] if alike else None

    def resumed_by(self, pause: str, opening: int, origin: Origin) -> Round | None:
        by_opening = self._rounds.get(pause, {})
        if opening in by_opening:
            return _best(by_opening[opening], origin)
        # A summary takes the place of the first message.
        return _best([r for r in _some(by_opening) if r.caller == origin.caller and not r.answered], origin)

    def waiting_call(self, call_id: str, asked: int, origin: Origin) -> ToolCall | None:
        """The call with this ID that nothing has begun to time."""
        calls = [
            call
            for alike in self._rounds.get(call_id, {}).values()
            for round in alike
            for call in round.calls
            if call.id == call_id and call.started_at is None and not call.counted
        ]
        return max(calls, key=lambda call: (call.signature == asked, *_closeness(call.round, origin)), default=None)

    def knows(self, call_id: str, asked: int) -> bool:
        found = _some(self._rounds.get(call_id, {}))
        return any(call.id == call_id and call.signature == asked for round in found for call in round.calls)


class Index:
    """All that this process remembers of conversations, under the tracker's lock. A block has its own `Links`."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.outside = Links()
        self.points: Recent[int, Point] = Recent(100_000)
        """By the reply and the history before it."""
        self.forgotten = Forgotten()
        self.refused: LRUCache[Hashable, tuple[Stop, Reply | None]] = LRUCache(256)
        """The requests that ran into a cap, or began a loop that did, by their task or thread."""
        self.threads: Recent[str, Counted] = Recent(12_000)
        """What the server holds for a thread, by the ID of a reply."""
        self.transcripts: LRUCache[int, Transcript] = LRUCache(256)
        """Of long chats, by their opening, so that they are not read whole each time."""
        self.answered_tools: Recent[str, None] = Recent(2000)
        self.counted_elsewhere: Recent[tuple[str, int], None] = Recent(MOST_OPEN)
        """Calls that a loop met halfway must not count again, by ID and signature."""

    def count_elsewhere(self, calls: Iterable[ToolCall]) -> None:
        with tracker.lock:
            for call in calls:
                self.counted_elsewhere.put((call.id, call.signature), None)


index = Index()
forks.in_child(index.forget)


# Finding the round that a request answers


def join(
    endpoint: Endpoint, origin: Origin, body: Json, tail: Tail, now: int
) -> tuple[Loop, Round | None, Tail, Counted | None]:
    """Its loop, the round that it answers, a tail that shows that round's results, and what its thread holds."""
    block = origin.run if origin.run is not None and origin.run.is_block else None
    links = origin.run.links if origin.run is not None else index.outside
    thread = answers = passed = None
    with tracker.lock:
        if origin.step is not None:
            answers = origin.step.answers
        elif isinstance(body.get("thread"), dict):
            reply_id = as_text(body["thread"].get("previous_message_id"))
            if (thread := index.threads.get(reply_id)) is not None:
                tail = replace(tail, opening=thread.prompt.opening)  # which the request does not show again
                answers = links.on_thread(reply_id, tail.opening)
        if answers is None and (tail.result_ids or tail.resumes):
            answers, tail = _find_round(links, origin, tail, as_list(body.get("messages")))
            if answers is not None and answers.answered and _begins_anew(answers, origin, tail, body):
                answers, passed = None, answers
        if answers is not None:
            loop = _loop_after(answers, block)
        else:
            run = block or endpoint.shared_run(origin) or RunState.new(index.outside).start(origin.run, now)
            loop = run.new_loop(tail.opening, origin.call)
            if tail.result_ids:
                _keep_cap(run, tail, passed)
        run = loop.run
        run.in_flight += 1
        if run.phase is Phase.ENDED:
            run.phase = Phase.ON_ITS_OWN
        tracker.idle_runs.pop(run, None)
        tracker.forced_runs.pop(run, None)
    return loop, answers, tail, thread


def _find_round(links: Links, origin: Origin, tail: Tail, messages: Sequence[Any]) -> tuple[Round | None, Tail]:
    if tail.resumes and (paused := links.resumed_by(tail.resumes, tail.opening, origin)) is not None:
        return paused, tail
    found = links.answered_by(tail, messages, origin)
    if found is None or found.shown is not None:
        for earlier in earlier_tails(messages, tail):  # a loop may add a call of its own after each real one
            real = links.answered_by(earlier, messages, origin)
            if real is not None and not real.answered and _is_made_up(tail.result_ids[0], earlier.result_ids[0]):
                return real, earlier
    return found, tail


def _begins_anew(round: Round, origin: Origin, tail: Tail, body: Json) -> bool:
    """A prompt may show the same example of a call every time, or give each document as the result of one."""
    loop = round.loop
    if not round.calls:
        return False
    if (loop.halt or loop.run.halt) is not None and (loop.run is origin.run or not loop.run.is_block):
        return False  # a stop must stick, whatever is added to the history
    if round.shown is None:
        return round.words != tail.words
    return bool(tail.words) or round.shown != whole_mark(body, as_list(body.get("messages")))


def _loop_after(round: Round, block: RunState | None) -> Loop:
    if round.streaks is not None and round.loop.halt is None:  # it is another sample of this history
        round.loop = round.loop.sampled(round.turns, round.streaks)
    if block is None or block is round.loop.run:
        return round.loop
    return round.loop.moved_to(block)


def _keep_cap(run: RunState, tail: Tail, passed: Round | None) -> None:
    """For a new loop with old results: those of a round that it has `passed`, or that has been forgotten."""
    if passed is not None:
        index.count_elsewhere(passed.calls)
        if passed.shown is None:
            _carry(run, passed.loop.run.used[USD])
    for call_id in tail.result_ids:
        if (used := index.forgotten.get(_forgotten_key(call_id, tail.opening))) is not None:
            _carry(run, *used)


def _is_random(call_id: str) -> bool:
    return len(call_id) >= _SHORTEST_RANDOM_ID


def _forgotten_key(call_id: str, opening: int) -> int:
    """Claude's own IDs need no opening beside them, which a summary may have replaced. A relay's may repeat."""
    is_claudes = _is_random(call_id) and call_id.startswith(_PLATFORM_PREFIXES)
    return hash(call_id if is_claudes else (opening, call_id))


def _may_take(round: Round, origin: Origin) -> bool:
    """Blocks inside one another share their links, but one that is open keeps its rounds from its siblings."""
    owner = round.loop.run
    if owner is origin.run or not owner.is_block or owner.exited:
        return True
    return origin.run is not None and owner in origin.run.outer


def _is_made_up(call_id: str, real_id: str) -> bool:
    """By its form, which is all that tells a call that the user wrote from one that another process was asked for."""
    lacks_prefix = real_id.startswith(_API_PREFIX) and not call_id.startswith(_API_PREFIX)
    return _is_random(real_id) and (lacks_prefix or len(call_id) != len(real_id))


def _candidates(by_opening: dict[int, list[Round]], call_id: str, asked: int | None, tail: Tail) -> list[Round]:
    def same_call(round: Round) -> bool:
        return asked is None or any(call.id == call_id and call.signature == asked for call in round.calls)

    alike = by_opening.get(tail.opening, [])
    if matching := [round for round in alike if same_call(round)]:
        return matching
    if _is_random(call_id):
        return alike or _some(by_opening)
    if not tail.is_latest:
        return []
    # The user has edited the call, or else the first message.
    return [r for r in alike if not r.answered] or [r for r in _some(by_opening) if not r.answered and same_call(r)]


def _some(by_opening: dict[int, list[Round]]) -> list[Round]:
    latest = zip(reversed(by_opening.values()), range(_MOST_COMPARED), strict=False)
    return [round for alike, _ in latest for round in alike]


def _best(found: list[Round], origin: Origin) -> Round | None:
    """The closest; among equals, the latest."""
    allowed = [round for round in reversed(found) if _may_take(round, origin)]
    return max(allowed, key=lambda round: _closeness(round, origin), default=None)


def _closeness(round: Round, origin: Origin) -> tuple[bool, bool, bool]:
    return not round.answered, round.loop.run is origin.run, round.caller == origin.caller


def measure(turn: Turn, body: Json, request: Request) -> Prompt:
    """Its prompt, estimated from the turn before if that is known."""
    answers, opening = turn.answers, turn.tail.opening
    last = turn.thread or (answers.counted if answers else None)
    results = len(answers.calls) if answers else 0
    if len(request.messages) < _LONG_MESSAGES:
        return estimate(body, request, opening, last, results)
    with tracker.lock:
        earlier = index.transcripts.get(opening, NO_TRANSCRIPT)
    prompt = estimate(body, request, opening, last, results, earlier)
    with tracker.lock:
        index.transcripts[opening] = prompt.transcript
    if answers is not None:
        answers.drop_outline()
    return prompt


# Remembering a reply


def follow(turn: Turn, request: Request, reply: Reply, bill: Bill, early: list[str], sent_at: int) -> None:
    """Open what the reply asks for, and file it so that a later request finds it. `early` IDs are open already."""
    if turn.origin.step is not None:
        turn.origin.step.turn = turn
    if reply.uses or reply.server_results or turn.asks is not None or reply.stop_reason != "end_turn":
        rounds.open_for(turn, request, reply, early, sent_at)
    round = turn.asks
    if round is None or reply.stop_reason == "max_tokens":
        _note_final_reply(turn, request, reply)
    if round is None and request.thread is None:
        return
    if round is not None and round.calls:
        _note_calls(turn, round, reply)
    # A thread does not show its history, so there even a count that may be too high is better than none.
    billed, counted = bill.lines[-1].usage, None
    if reply.context is not None:
        counted = Counted(turn.prompt, reply.context.prompt, max(reply.context.output, billed.output))
    elif request.thread is not None:
        counted = Counted(turn.prompt, billed.prompt, billed.output)
    if round is not None:
        round.counted, round.asked_at = counted, time.time_ns()
    if request.thread is not None and reply.id and counted is not None:
        with tracker.lock:
            index.threads.put(reply.id, counted)
            if round is not None:
                turn.run.links.add(reply.id, round)


def _note_final_reply(turn: Turn, request: Request, reply: Reply) -> None:
    """A reply that we could not read, or whose prompt we could not, is followed as a blank one."""
    origin, run, blocks = turn.origin, turn.run, turn.prompt.transcript.blocks
    said, history = _BLANK, 0
    asked: tuple[int, ...] = ()
    if request.thread is not None:
        said = hash(reply.id)
    elif blocks:
        said, history = mark(reply.text), blocks[-1].prefix
        asked = blocks[-1].digest, turn.loop.exchanges.asked
    by_history, by_caller = keys = (origin.run, history, said), (origin.run, origin.caller, said)
    turn.ending = ending = Ending(keys, turn.loop, time.time_ns(), hash(reply.text), asked, turn.tail.opening, history)
    if reply.ends_in_tool_use:
        ending.cut_tool = reply.uses[-1].name
    with tracker.lock:
        run.links.endings.put(by_history, ending)
        run.links.endings.put(by_caller, ending)
        if blocks and not run.is_block and turn.setup.limits.usd is not None:
            ending.point = _note_spent(run, history, said)
            if history and turn.answers is not None:  # many chats keep the question and the answer, and not the rounds
                question = next((one for one in reversed(blocks) if one.digest == turn.loop.exchanges.asked), None)
                if question is not None and question.prefix != history:
                    _note_spent(run, question.prefix, said)
        if run.links.unfinished and reply.text and turn.asks is None:
            _note_summary(turn, reply.text)


def _note_spent(run: RunState, history: int, said: int) -> Point:
    key, point = hash((history, said)), Point(run.used[USD])
    if (twin := index.points.get(key)) is not None:  # two conversations can be the same so far
        point.usd, point.is_shared = min(point.usd, twin.usd), True
    index.points.put(key, point)
    return point


def _note_calls(turn: Turn, round: Round, reply: Reply) -> None:
    """Some programs write calls and results into the history as text, or put a summary in their place."""
    origin, loop, prompt, links = turn.origin, turn.loop, turn.prompt, turn.run.links
    with tracker.lock:
        if loop.streaks.recent:
            unfinished = Unfinished(loop, prompt.head.toolset.names, prompt.length, bool(turn.tail.words))
            links.unfinished.put((origin.caller, origin.run, origin.call), unfinished)
        if reply.stop_reason != "max_tokens" and not rounds.is_form(round):
            key, calls = (origin.run, origin.caller, _BLANK), hash(tuple([call.signature for call in round.calls]))
            asked = prompt.transcript.blocks[-1].digest if prompt.transcript.blocks else 0
            turn.ending = Ending((key,), loop, time.time_ns(), calls, (asked,), turn.tail.opening, round=round)
            links.endings.put(key, turn.ending)


def _note_summary(turn: Turn, text: str) -> None:
    """A reply in plain text either finishes the caller's loop, or may be a summary of it."""
    table, place = turn.run.links.unfinished, (turn.origin.caller, turn.origin.run, turn.origin.call)
    if (unfinished := table.get(place)) is None:
        return
    may_ask_for_summary = turn.tail.words and not unfinished.had_words
    if unfinished.loop is turn.loop and not may_ask_for_summary:
        del table[place]
    else:
        unfinished.summaries = (_samples_of(text), *unfinished.summaries)[:_MOST_SUMMARIES]
        unfinished.summarised_by = turn.run


def _samples_of(text: str) -> tuple[bytes, ...]:
    """Enough of a reply to know it by, where a program has cut a part out of it or wrapped it in words of its own."""
    text = text.strip()
    if len(text) < _SHORTEST_SUMMARY:
        return ()
    starts = [max(0, len(text) - _SAMPLE_LENGTH) * number // (_SAMPLES - 1) for number in range(_SAMPLES)]
    return tuple(encode(text[start : start + _SAMPLE_LENGTH])[1:-1] for start in starts)


def note_end(turn: Turn, now: int, is_cut: bool) -> None:
    """The program has its reply only now. A follow-up that got none may be sent again."""
    if turn.ending is not None:
        turn.ending.at = now
    point, halt = turn.run.goes_on_from, turn.run.halt
    if point is not None and not point.is_shared:
        if halt is not None and halt.stop.reason == "usd":  # or each new try would spend the rest of the cap again
            point.usd = max(point.usd, turn.run.used[USD])
        elif not is_cut and turn.asks is None:
            point.is_shared = True
    if is_cut and turn.answers is not None and turn.answers.streaks is not None:
        turn.answers.turns = turn.loop.turns  # so that sending it again and again runs out of turns
    if turn.follows is not None and is_cut:
        turn.follows.tried = turn.loop
    elif turn.follows is not None:
        with tracker.lock:
            endings = turn.run.links.endings
            for key in turn.follows.keys:
                if endings.get(key) is turn.follows:
                    del endings[key]


# Going on from a final reply or a summary


class Sequel(Struct, frozen=True, gc=False):
    """A request, read as a reply and the words that were added to it, in digests."""

    said: int
    """The reply's `mark`."""
    history: int
    """Everything before the reply."""
    prior: int
    """The block before the reply."""
    words: int
    first_words: int
    """The first block of them, which stays when a refused request is sent again with more."""
    has_reply: bool
    """Whether a message stands in the reply's place."""


def take_over(turn: Turn, body: Json, request: Request) -> None:
    """For a request that answers no round."""
    loop, origin, transcript = turn.loop, turn.origin, turn.prompt.transcript
    readings = []
    if request.thread is not None and (previous := as_text(request.thread.get("previous_message_id"))):
        readings = [_sequel(hash(previous), transcript, 0, 0)]  # a thread names the reply, and shows only the words
    elif len(request.messages) > 1:
        readings = _sequels(transcript, len(request.messages) - 1)
    if transcript.blocks:
        shape = (readings[0].said, len(request.messages)) if readings else None
        loop.exchanges = Exchanges(transcript.blocks[-1].digest, shape)
    for sequel in readings:
        if (ending := _ending_before(turn, sequel)) is not None:
            turn.follows = ending
            _follow_up(turn, ending, sequel)
            break
    if turn.follows is None and not turn.run.is_block and (readings or transcript.marks):
        _carry_known(turn.run, [*transcript.marks, *[(sequel.history, sequel.said) for sequel in readings]])
    if not loop.turns and turn.run.links.unfinished:
        with tracker.lock:
            unfinished = turn.run.links.unfinished.get((origin.caller, origin.run, origin.call))
        if unfinished is not None and unfinished.summaries:
            _resume_from_summary(turn, unfinished, body)


def _sequels(transcript: Transcript, last: int) -> list[Sequel]:
    """The request as a follow-up to its last assistant message, and to a reply with no text to know it by."""
    reply_at = transcript.replies[-1] if transcript.replies else None
    if reply_at == last:
        return []
    blank = _sequel(_BLANK, transcript, last - 1 if reply_at == last - 1 else last, last)
    if reply_at is None or reply_at <= last - LOOK_BACK:
        return [blank]
    return [_sequel(transcript.marks[-1][1], transcript, reply_at, reply_at + 1), blank]


def _sequel(said: int, transcript: Transcript, reply_at: int, words_at: int) -> Sequel:
    start = transcript.start_of(reply_at)
    words = tuple([block.digest for block in transcript.blocks[transcript.start_of(words_at) :]])
    history, prior = (transcript.blocks[start - 1].prefix, transcript.blocks[start - 1].digest) if start else (0, 0)
    return Sequel(said, history, prior, hash(words), hash(words[:1]), reply_at < words_at)


def _ending_before(turn: Turn, sequel: Sequel) -> Ending | None:
    """By the whole history; or, where the program trims that, the caller's last with this reply."""
    origin, endings = turn.origin, turn.run.links.endings
    with tracker.lock:
        own = endings.get((origin.run, origin.caller, sequel.said))
        if own is not None and own.round is None and own.history == sequel.history:
            return own
        if (anyones := endings.get((origin.run, sequel.history, sequel.said))) is not None:
            return anyones
    return own if own is not None and _is_no_coincidence(turn, own, sequel) else None


def _is_no_coincidence(turn: Turn, ending: Ending, sequel: Sequel) -> bool:
    """The last reply may just equal one that every prompt has, as an example's label."""
    if ending.round is not None:
        return sequel.has_reply and sequel.prior in ending.asked and not ending.round.answered
    if hash((sequel.history, sequel.said)) in index.points:  # it is a branch, or a window on a loop that repeats itself
        return turn.tail.opening == ending.opening and sequel.prior in ending.asked
    if sequel.prior in ending.asked:
        return True
    has_moved_on = turn.loop.exchanges.shape != ending.loop.exchanges.shape
    return sequel.said != _BLANK and turn.tail.opening == ending.opening and has_moved_on


def _follow_up(turn: Turn, ending: Ending, sequel: Sequel) -> None:
    loop, before = turn.loop, ending.loop
    sender = hash((turn.origin.run or turn.origin.caller, sequel.first_words))
    loop.exchanges = loop.exchanges.after(before.exchanges, ending.reply, sequel.words, sender)
    if (tried := ending.tried) is not None and tried.exchanges.sender == sender:
        if tried.halt is not None or tried.run.halt is not None:  # a stop sticks
            loop.take_counts(tried)
            _keep_totals(turn, tried)
            return
        _carry(turn.run, tried.run.used[USD])
    if sequel.words in before.exchanges.words:
        _nudge(turn, ending, sequel.words)
    if ending.round is not None:
        _keep_totals(turn, before)
        ending.round.drop_outline()
    elif not turn.run.is_block:
        turn.run.observed.earlier_span = before.run.observed.span
        if ending.history != sequel.history or not _carry_known(turn.run, [(sequel.history, sequel.said)]):
            point = turn.run.goes_on_from = ending.point
            _carry(turn.run, max(before.run.used[USD], point.usd if point else 0))
    if ending.round is None:  # else this may be a sub-agent that has been handed the history
        _let_go(turn, before)


def _nudge(turn: Turn, ending: Ending, words: int) -> None:
    """The same words again. The loop goes on with its counts, less what the pause excuses of the last exchange."""
    loop, before, pause = turn.loop, ending.loop, (turn.started_at - ending.at) / 1e9
    if ending.round is not None:  # the words are its results, and the pause is its tools' time
        loop.take_counts(before)
        loop.streaks = rules.after_follow_up(before.streaks, ending.reply, words, None, pause)
        return
    share = rules.excused_share(pause, ending.reply in before.exchanges.replies)
    if share >= 1:
        return
    whole, part = divmod(before.exchanges.excused + share * (before.turns - before.exchanges.turns), 1)
    loop.take_counts(before)
    loop.turns -= int(whole)
    loop.exchanges = replace(loop.exchanges, turns=loop.turns, excused=part)
    streaks = replace(before.streaks, repeats=max(0, before.streaks.repeats - whole))
    loop.streaks = rules.after_follow_up(streaks, ending.reply, words, ending.cut_tool, 0)


def _resume_from_summary(turn: Turn, unfinished: Unfinished, body: Json) -> None:
    before, follows = unfinished.loop, turn.follows
    if turn.prompt.head.toolset.names != unfinished.tools:
        return
    is_shorter = turn.prompt.length < max(unfinished.length, 4)
    if not is_shorter or (follows and follows.loop is before) or not _quotes_any(body, unfinished.summaries):
        unfinished.summaries = ()
        return
    turn.loop.take_counts(before)
    if (summariser := unfinished.summarised_by) is not None and summariser not in (before.run, turn.run):
        assume_spent([before.run], summariser.spent)
    _keep_totals(turn, before)
    unfinished.loop, unfinished.summarised_by = turn.loop, None  # in case this request is sent again
    _let_go(turn, before)


def _quotes_any(body: Json, replies: Sequence[tuple[bytes, ...]]) -> bool:
    """`replies` have been through `_samples_of`."""
    prompt = encode((body.get("system"), body.get("messages")))
    return any(sum(sample in prompt for sample in samples) >= _SAMPLES_NEEDED for samples in replies)


def continue_in(run: RunState, earlier: RunState) -> None:
    """For a client that knows its conversation, and opens a block for each of its messages."""
    assume_spent([run], (earlier.used[USD], 0))
    run.is_continued = True


def _carry_known(run: RunState, replies: Sequence[tuple[int, int]]) -> bool:
    """Start from what the conversation had cost at the last of these replies that we know."""
    with tracker.lock:
        for key in map(hash, reversed(replies)):
            if key in index.points:
                index.points.move_to_end(key)
                run.goes_on_from = index.points[key]
                _carry(run, run.goes_on_from.usd)
                return True
    return False


def _carry(run: RunState, usd: int, tokens: int = 0) -> None:
    """They count against a new run's caps, and are no part of its cost: an earlier run has reported them."""
    if not run.is_block and not run.turns:
        used = run.used
        assume_spent([run], (max(0, usd - used[USD]), max(0, tokens - used[TOKENS])))
        run.is_continued = True


def _keep_totals(turn: Turn, before: Loop) -> None:
    """For a loop that has had no final reply, and goes on in a new run."""
    run, earlier = turn.run, before.run
    if run is earlier or run.is_block or run.turns:
        return
    _carry(run, *earlier.used)
    run.earlier_tool_calls = earlier.earlier_tool_calls + earlier.tool_calls
    run.clock_at_start, run.halt = earlier.clock_at_start, earlier.halt
    run.observed.earlier_span = earlier.observed.span


def _let_go(turn: Turn, before: Loop) -> None:
    """The calls that it left open have been dropped from the history."""
    if before.last_round is not None:
        rounds.abandon(turn.setup, before.last_round)
    if before.run in tracker.idle_runs and not before.run.open_rounds:
        runs.end(turn.setup, before.run)
