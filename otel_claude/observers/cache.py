"""The prompt cache, as the traffic shows it: which turn a request continues, what that left in the cache, why it was
paid for again, and what caching would have saved. It keeps sizes and digests only.

The API's own rules, of breakpoints, reach and lifetimes, are in `pricing/estimates.py`.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from cachetools import FIFOCache
from msgspec import Struct

from .. import forks
from ..engine.reports import AttemptReport
from ..formats.encoding import as_dict, as_list, as_text
from ..formats.messages import Reply, Request
from ..formats.prompt import FIVE_MINUTES, NO_CACHE, PROSE_BYTES, SYSTEM, Breakpoint, Prompt, size_of, tool_source
from ..pricing import NANO
from ..pricing.cost import Line, written_for_an_hour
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


class Bands:
    """What one pass paid for a token of its prompt, by the token's place."""

    __slots__ = ("all", "rates", "read_rate", "read_tokens")

    def __init__(self, line: Line) -> None:
        usage, rates = line.usage, line.rates.at(line.usage.prompt)
        self.rates, self.read_tokens, self.read_rate = rates, usage.cache_read, rates.cache_read * line.surcharge
        self.all: list[tuple[float, float, float]] = []
        """The start, end and nano-dollars a token of each band that has tokens."""
        start, long = 0, written_for_an_hour(usage, line.ttl) if usage.cache_write else 0
        for tokens, rate in (
            (usage.cache_read, rates.cache_read),
            (long, rates.write_1h),
            (usage.cache_write - long, rates.write_5m),
            (usage.input, rates.input),
        ):
            if tokens:
                self.all.append((start, start + tokens, rate * line.surcharge))
                start += tokens

    def cost(self, start: float, end: float) -> float:
        return sum(max(0, min(end, high) - max(start, low)) * rate for low, high, rate in self.all)


class Makeup(Struct, frozen=True, gc=False):
    """A prompt's tokens, as pieces in the order of the cache: three for its head, and then one for each block."""

    total: float
    sources: tuple[str, ...]
    tokens: tuple[float, ...]
    by_source: Mapping[str, float]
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


class _Turns(FIFOCache[Hashable, PastTurn]):
    """Bounded by their blocks. A turn's marks go with it."""

    def __init__(self) -> None:
        super().__init__(_MOST_BLOCKS)
        self.by_mark: dict[int, PastTurn] = {}

    @staticmethod
    def getsizeof(turn: PastTurn) -> int:
        return min(_MOST_BLOCKS, len(turn.makeup.tokens) + _BLOCKS_A_TURN)

    def __delitem__(self, key: Hashable) -> None:
        super().__delitem__(key)
        if isinstance(key, PastTurn):
            for mark in key.marks:
                if self.by_mark.get(mark) is key:
                    del self.by_mark[mark]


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
        *earlier, reply = prompt.transcript.replies[-2:]
        head, reply_at = prompt.head.outline.digest, prompt.reply_at
        digest = prompt.transcript.blocks[reply_at - 1].prefix if reply_at else 0
        # The surest first. The first tells twins apart, and the opening alone would pass for any second turn.
        call_id = _last_call_id(request.messages[reply : reply + 1])
        found = (find(hash((head, digest, call_id))) or find(hash(call_id))) if call_id else None
        found = found or find(hash((head, digest))) or find(digest)
        if found is None and earlier and (words := _last_words(prompt, earlier[0])):
            return find(words)
        return found

    def add(
        self,
        attempt: AttemptReport,
        reply: Reply,
        makeup: Makeup,
        written: Mapping[str, float],
        before: PastTurn | None,
        bands: Bands,
        is_plain: bool,
    ) -> list[Finding]:
        """Finds a miss, and a prompt that should be cached. `is_plain` says that `bands` are of one pass over it."""
        prompt, context, marks = attempt.prompt, reply.context, _marks_of(attempt.request, attempt.prompt, reply)
        turn = PastTurn(prompt, makeup, written, attempt.model, reply.fast, attempt.sent_at / 1e9, marks, before)
        if attempt.request.thread:
            turn.callers = {use.id: tool_source(use.name) for use in reply.uses}
        if is_plain:
            usage = attempt.bills[-1].lines[0].usage
            turn.cached = usage.cache_read + usage.cache_write
        if context and ALWAYS_CACHED <= context.input == context.prompt and not (prompt.ttl or attempt.is_dropped):
            turn.uncached = context.input
        account = attempt.endpoint.account() if before is None and turn.cached else None
        with _lock:
            if before is not None and before.before is not None:
                self._turns.pop(before.before, None)
                before.before = None
            self._turns[turn] = turn
            self._turns.by_mark.update(dict.fromkeys(marks, turn))
            miss = None
            if before is None and turn.cached and len(attempt.bills) == 1:
                names = attempt.run.names  # each tenant may rightly have a system prompt of its own
                miss = self._miss_between_runs((names.agent, names.tenant, account), turn, bands)
            elif before is not None and is_plain and not attempt.is_wrap_up:  # a wrap-up's changes are ours
                miss = _miss(before, turn, bands, reply.cache_miss_reason)
            found = [miss] if miss else []
            if turn.uncached and (saving := self._saving(turn, before, bands)):
                found.append(saving)
            return found

    def _swap_latest(self, key: Hashable, turn: PastTurn) -> PastTurn | None:
        last = self._turns.get(key)
        self._turns[key] = turn
        return last

    def _miss_between_runs(self, sender: Hashable, turn: PastTurn, bands: Bands) -> Finding | None:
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
        if len(turn.systems) < _DIFFERENT_RUNS or expected - bands.read_tokens < _FEWEST_MISSED:
            return None
        at = min(end.at, outline.shared_with(last.prompt.head.outline))
        return _finding(SYSTEM_CHANGED, _place(turn.prompt, at), bands, expected)

    def _saving(self, turn: PastTurn, before: PastTurn | None, bands: Bands) -> Finding | None:
        """Of what a turn shares with the one before it, or else with all calls that have its head."""
        prompt, tokens = turn.prompt, turn.uncached
        if before is None or not before.uncached or _beginning(before) != _beginning(turn):
            tokens = min(tokens, prompt.head.size // PROSE_BYTES)  # so that the saving is not overstated
            if tokens < ALWAYS_CACHED:
                return None
            before = self._swap_latest((turn.model, prompt.head.fingerprint), turn)
        if before is None or turn.sent_at - before.sent_at > LIFETIMES[FIVE_MINUTES]:
            return None
        rates, read = bands.rates, min(tokens, before.uncached)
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
    if prompt.transcript.replies and (words := _last_words(prompt, prompt.transcript.replies[-1])):
        marks.append(words)
    return marks


def _last_call_id(messages: list[object]) -> str:
    for message in messages:
        for block in reversed(as_list(as_dict(message).get("content"))):
            if call_id := as_text(as_dict(block).get("id")):
                return call_id
    return ""


def _last_words(prompt: Prompt, position: int) -> int:
    """The end of one of the assistant's messages, which outlasts a trimming before it, and an edit after it."""
    end = prompt.transcript.start_of(position + 1)
    if end and prompt.transcript.blocks[end - 1].size >= _DISTINCT_BYTES:
        return prompt.transcript.blocks[end - 1].digest
    return 0


# Why a cached prompt was paid for again


def _miss(before: PastTurn, turn: PastTurn, bands: Bands, diagnosis: str) -> Finding | None:
    """`diagnosis` is the API's own, which goes before ours."""
    expected = before.cached
    if expected - bands.read_tokens >= _FEWEST_MISSED and not turn.prompt.is_partial:
        new = turn.makeup.tokens[3 + turn.prompt.reply_at :]
        expected = min(expected, round(turn.makeup.total - sum(new)))
    if expected - bands.read_tokens < _FEWEST_MISSED:
        return None
    cause, place = _cause(before, turn)
    if diagnosis in _DIAGNOSED and diagnosis != cause:
        cause, place = diagnosis, None
    return _finding(cause, place, bands, expected)


def _finding(cause: str, place: str | None, bands: Bands, expected: float) -> Finding | None:
    lost = bands.cost(0, expected) - expected * bands.read_rate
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
