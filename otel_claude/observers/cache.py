"""The prompt cache, as the traffic shows it: which turn a request continues, what that left in the cache, why it was
paid for again, and what caching would have saved. It keeps sizes and digests only.

The API's own rules, of breakpoints, reach and lifetimes, are in `pricing/estimates.py`.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping

from msgspec import Struct

from .. import forks
from ..engine.reports import AttemptReport
from ..formats.encoding import as_dict, as_list, as_text
from ..formats.messages import Reply, Request
from ..formats.prompt import (
    FIVE_MINUTES,
    NO_CACHE,
    PROSE_BYTES,
    SYSTEM,
    Breakpoint,
    Prompt,
    Transcript,
    size_of,
    tool_source,
)
from ..pricing import NANO
from ..pricing.cost import Line
from ..pricing.estimates import ALWAYS_CACHED, LIFETIMES, breakpoints, reach
from ..telemetry.meter import label_text
from .findings import Finding

SYSTEM_CHANGED, TOOLS_CHANGED, MESSAGES_CHANGED = "system_changed", "tools_changed", "messages_changed"
MODEL_CHANGED, SETTINGS_CHANGED = "model_changed", "settings_changed"
EXPIRED, NOT_REACHED, UNKNOWN = "expired", "not_reached", "unknown"

_DIAGNOSED = (SYSTEM_CHANGED, TOOLS_CHANGED, MESSAGES_CHANGED, MODEL_CHANGED)
_FEWEST_MISSED = 500  # healthy loops fall short by a few tokens, as when thinking is dropped
_DIFFERENT_RUNS = _UNCACHED_SENDS = 3
_DISTINCT_BYTES = 100  # a shorter reply, such as "Yes.", may be in many conversations
_MOST_BLOCKS = 200_000
_BLOCKS_A_TURN = 40  # what a turn is counted as beside its blocks, which bounds the turns too

_lock = forks.leaf_lock()


class Makeup(Struct, frozen=True, gc=False):
    """A prompt's tokens, as pieces in the order of the cache: three for its head, and then one for each block."""

    total: float
    sources: tuple[str, ...]
    tokens: tuple[float, ...]
    by_source: dict[str, float]
    large_results: tuple[int, ...]
    """The indexes of those pieces."""


class PastTurn(Struct, eq=False, gc=False):
    prompt: Prompt
    makeup: Makeup
    written: Mapping[str, float]
    """Its reply's tokens by source."""
    model: str
    fast: bool
    sent_at: float
    marks: list[int]
    """Digests of things that the turn after it is likely to show again."""
    before: PastTurn | None
    callers: Mapping[str, str] = {}
    """On a thread, the source of each call in its reply, by ID."""
    cached: int = 0
    """The tokens that it left in the cache."""
    systems: tuple[int, ...] = ()
    """For a first turn: digests of the cached system prompts of the runs that have differed in a row, up to its own."""
    uncached: int = 0
    """Its tokens, if it is long enough to be cached and was not."""
    sends: int = 1
    """How often in a row it has been sent so, in whole or in part."""
    would_be_cached: int = 0
    unreported_saving: float = 0


class _Turns:
    """The turns that are kept, by a key and by their marks. The oldest go once they have too many blocks."""

    def __init__(self) -> None:
        self.by_key: OrderedDict[Hashable, PastTurn] = OrderedDict()
        self.by_mark: dict[int, PastTurn] = {}
        self._blocks = 0

    def keep(self, key: Hashable, turn: PastTurn) -> None:
        self.by_key[key] = turn
        self._blocks += len(turn.makeup.tokens) + _BLOCKS_A_TURN
        while self._blocks > _MOST_BLOCKS and len(self.by_key) > 1:
            self.drop(next(iter(self.by_key)))

    def drop(self, key: Hashable) -> PastTurn | None:
        turn = self.by_key.pop(key, None)
        if turn is not None:
            self._blocks -= len(turn.makeup.tokens) + _BLOCKS_A_TURN
            for mark in turn.marks if key is turn else ():
                if self.by_mark.get(mark) is turn:
                    del self.by_mark[mark]
        return turn


class PromptCache:
    """Keeps the last two turns of each conversation, since a turn can be answered twice.

    It also keeps the latest turn that began with each head, under a key that describes the head.
    """

    def __init__(self) -> None:
        self._turns = _Turns()

    def turn_before(self, request: Request, prompt: Prompt) -> PastTurn | None:
        """In a tool loop, a chat or a thread, even if the history was edited."""
        find = self._turns.by_mark.get
        if prompt.is_partial:
            return find(hash(as_text(as_dict(request.thread).get("previous_message_id"))))
        if not prompt.transcript.replies:
            return None
        transcript, head = prompt.transcript, prompt.head.outline.digest
        reply_at = transcript.last_reply[0]
        digest = transcript.blocks[reply_at - 1].prefix if reply_at else 0
        # The surest first. The first tells twins apart, and the opening alone would pass for any second turn.
        call_id = _last_call_id(request.messages[transcript.replies[-1]])
        found = (find(hash((head, digest, call_id))) or find(hash(call_id))) if call_id else None
        found = found or find(hash((head, digest))) or find(digest)
        if found is None and len(transcript.replies) > 1:
            words = _last_words(transcript, transcript.start_of(transcript.replies[-2] + 1))
            return find(words) if words else None
        return found

    def add(
        self,
        attempt: AttemptReport,
        reply: Reply,
        makeup: Makeup,
        written: Mapping[str, float],
        before: PastTurn | None,
        line: Line,
        is_plain: bool,
    ) -> list[Finding]:
        """Finds a miss, and a prompt that should be cached. `is_plain` says that `line` is for one pass over it."""
        prompt, context, marks = attempt.prompt, reply.context, _marks_of(attempt.request, attempt.prompt, reply)
        turn = PastTurn(prompt, makeup, written, attempt.model, reply.fast, attempt.sent_at / 1e9, marks, before)
        if attempt.request.thread:
            turn.callers = {use.id: tool_source(use.name) for use in reply.uses}
        if is_plain:
            turn.cached = line.usage.cache_read + line.usage.cache_write
        if context and ALWAYS_CACHED <= context.input == context.prompt and not (prompt.ttl or attempt.is_dropped):
            turn.uncached = context.input
        account = attempt.endpoint.account() if before is None and turn.cached else None
        with _lock:
            if before is not None and before.before is not None:
                self._turns.drop(before.before)
                before.before = None
            self._turns.keep(turn, turn)
            for mark in marks:
                self._turns.by_mark[mark] = turn
            miss = None
            if before is None and turn.cached and len(attempt.bills) == 1:
                names = attempt.run.names  # each tenant may rightly have a system prompt of its own
                miss = self._miss_between_runs((names.agent, names.tenant, account), turn, line)
            elif before is not None and is_plain and not attempt.is_wrap_up:  # a wrap-up's changes are ours
                miss = _miss(before, turn, line, reply.cache_miss_reason)
            found = [miss] if miss else []
            if turn.uncached and (saving := self._saving(turn, before, line)):
                found.append(saving)
            return found

    def _swap_latest(self, key: Hashable, turn: PastTurn) -> PastTurn | None:
        last = self._turns.drop(key)
        self._turns.keep(key, turn)
        return last

    def _miss_between_runs(self, sender: Hashable, turn: PastTurn, line: Line) -> Finding | None:
        """A cached system prompt that is nearly the same, but never quite, in each run of an agent."""
        head, outline = turn.prompt.head, turn.prompt.head.outline
        if not outline.breakpoints or outline.blocks[outline.breakpoints[-1].at].source != SYSTEM:
            return None
        end = outline.breakpoints[-1]
        digest = outline.blocks[end.at].prefix
        last = self._swap_latest((sender, turn.model, head.toolset.outline.digest), turn)
        turn.systems = (digest,)
        if last is None or digest in last.systems or not last.prompt.head.halves & head.halves:
            return None
        if abs(turn.sent_at - last.sent_at) < LIFETIMES[end.ttl]:
            turn.systems += last.systems[: _DIFFERENT_RUNS - 1]
        expected: float = turn.cached
        if end.at != breakpoints(turn.prompt)[-1].at:
            in_head = turn.makeup.tokens[0] + turn.makeup.tokens[1]
            expected = min(expected, in_head * size_of(outline.blocks[: end.at + 1]) / head.size)
        if len(turn.systems) < _DIFFERENT_RUNS or expected - line.usage.cache_read < _FEWEST_MISSED:
            return None
        at = min(end.at, outline.shared_with(last.prompt.head.outline))
        return _finding(SYSTEM_CHANGED, _place(turn.prompt, at), line, expected)

    def _saving(self, turn: PastTurn, before: PastTurn | None, line: Line) -> Finding | None:
        """Of what a turn shares with the one before it, or else with all calls that have its head."""
        prompt, tokens = turn.prompt, turn.uncached
        if before is None or not before.uncached or _beginning(before) != _beginning(turn):
            tokens = min(tokens, prompt.head.size // PROSE_BYTES)  # so that the saving is not overstated
            if tokens < ALWAYS_CACHED:
                return None
            before = self._swap_latest((turn.model, prompt.head.fingerprint), turn)
        if before is None or turn.sent_at - before.sent_at > LIFETIMES[FIVE_MINUTES]:
            return None
        rates, read = line.rates, min(tokens, before.uncached)
        written = tokens - min(read, before.would_be_cached)
        saved = read * (rates.input - rates.cache_read) - written * (rates.write_5m - rates.input)
        saved += before.unreported_saving
        turn.sends, turn.would_be_cached = before.sends + 1, tokens
        if turn.sends < _UNCACHED_SENDS or saved <= 0:
            turn.unreported_saving = saved
            return None
        return Finding("uncached_prompt", usd=saved / NANO)


def _beginning(turn: PastTurn) -> Hashable:
    return turn.model, turn.prompt.head.fingerprint, turn.prompt.opening


# Finding the turn before


def _marks_of(request: Request, prompt: Prompt, reply: Reply) -> list[int]:
    if request.thread is not None:
        return [hash(reply.id)]
    head, digest = prompt.head.outline.digest, prompt.transcript.digest
    marks = [hash((head, digest)), digest]
    if reply.uses:
        marks += [hash((head, digest, reply.uses[-1].id)), hash(reply.uses[-1].id)]
    if words := _last_words(prompt.transcript, prompt.transcript.last_reply[1]):
        marks.append(words)
    return marks


def _last_call_id(message: object) -> str:
    for block in reversed(as_list(as_dict(message).get("content"))):
        if call_id := as_text(as_dict(block).get("id")):
            return call_id
    return ""


def _last_words(transcript: Transcript, end: int) -> int:
    """The end of one of the assistant's messages, which outlasts a trimming before it, and an edit after it."""
    if end and transcript.blocks[end - 1].size >= _DISTINCT_BYTES:
        return transcript.blocks[end - 1].digest
    return 0


# Why a cached prompt was paid for again


def _miss(before: PastTurn, turn: PastTurn, line: Line, diagnosis: str) -> Finding | None:
    """`diagnosis` is the API's own, which goes before ours."""
    expected = before.cached
    if expected - line.usage.cache_read >= _FEWEST_MISSED and not turn.prompt.is_partial:
        new = turn.makeup.tokens[3 + turn.prompt.transcript.last_reply[0] :]
        expected = min(expected, round(turn.makeup.total - sum(new)))
    if expected - line.usage.cache_read < _FEWEST_MISSED:
        return None
    cause, place = _cause(before, turn)
    if diagnosis in _DIAGNOSED and diagnosis != cause:
        cause, place = diagnosis, None
    return _finding(cause, place, line, expected)


def _finding(cause: str, place: str | None, line: Line, expected: float) -> Finding | None:
    lost = line.cost_of(0, expected) - expected * line.rates.cache_read
    if lost <= 0:
        return None
    return Finding("cache_miss", usd=lost / NANO, cause=cause, place=place and label_text(place))


def _cause(before: PastTurn, turn: PastTurn) -> tuple[str, str | None]:
    if (before.model, before.fast) != (turn.model, turn.fast):
        return MODEL_CHANGED, "model" if before.model != turn.model else "speed"
    points = breakpoints(before.prompt)
    if not points:  # the server or a relay chose what to cache
        points = [
            Breakpoint(len(before.prompt.head.outline.blocks) + len(before.prompt.transcript.blocks) - 1, NO_CACHE)
        ]
    end, is_shown = points[-1], not turn.prompt.is_partial
    if is_shown and (change := _first_change(before.prompt, turn.prompt, end.at)):
        return change
    if turn.sent_at - before.sent_at > LIFETIMES.get(end.ttl, min(LIFETIMES.values())):
        return EXPIRED, None
    blocks = turn.prompt.head.outline.blocks + turn.prompt.transcript.blocks
    if is_shown and end.ttl and not any(end.at in reach(blocks, point.at) for point in breakpoints(turn.prompt)):
        return NOT_REACHED, _place(turn.prompt, end.at)
    return UNKNOWN, None


def _first_change(before: Prompt, now: Prompt, cached_to: int) -> tuple[str, str] | None:
    """In the order of the cache, up to the block `cached_to` of the earlier prompt."""
    was, head = before.head.outline, now.head.outline
    if was.digest != head.digest:
        at = head.shared_with(was)
        if at > cached_to:
            return None
        # A block that was added, removed or moved shows on one side only.
        sides = [prompt for prompt in (now, before) if at < len(prompt.head.toolset.outline.blocks)]
        if not sides:
            return SYSTEM_CHANGED, _place(now if at < len(head.blocks) else before, at)
        names = [_place(prompt, at) for prompt in sides]
        return TOOLS_CHANGED, next((name for name in names if name not in now.head.toolset.names), names[0])
    if changed := set(before.head.settings) ^ set(now.head.settings):
        return SETTINGS_CHANGED, min(changed)[0]
    at = len(was.blocks) + now.transcript.shared_with(before.transcript)
    return (MESSAGES_CHANGED, _place(before, at)) if at <= cached_to else None


def _place(prompt: Prompt, at: int) -> str:
    head = prompt.head.outline.blocks
    if at >= len(head):
        return f"messages[{prompt.transcript.blocks[at - len(head)].position}]"
    block = head[at]
    if block.source == SYSTEM:
        return f"system[{block.position}]"
    return prompt.head.toolset.in_order[block.position] or f"tools[{block.position}]"
