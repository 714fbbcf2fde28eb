"""What earlier replies teach of the tokens that the API has not counted yet, or never will.

Output: what to expect of an agent's next reply, and what to make of one whose usage never came.
Input: the prefixes that this process saw cached, so that a hold can count on reading them. Only digests are kept.
"""

from __future__ import annotations

import string
import time
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache

from cachetools import FIFOCache
from msgspec import Struct
from msgspec.structs import replace

from .. import forks
from ..formats.messages import Reply, Request, Usage
from ..formats.prompt import (
    FIVE_MINUTES,
    MOST_BYTES,
    NO_CACHE,
    ONE_HOUR,
    TOOL_PREFIX,
    UNSEEN_TOKENS,
    Block,
    Breakpoint,
    Prompt,
    cautious_tokens,
    size_of,
)

TOKENS_A_SECOND = 100
"""How fast a model is taken to write out of our sight, until it has been timed."""
SHORTEST_GUESS = 1024
SHORTEST_EXPECTED = 4096
_MOST_NAMES = 1000
_FADING = 0.8
_WEIGHT_OF_LATEST = 0.7
_FEWEST_TO_LEARN_FROM, _SHORTEST_TO_TIME = 100, 0.2
_LOWEST_FACTOR, _HIGHEST_FACTOR = 0.25, 3
_DENSE = (string.digits + string.punctuation).encode() + bytes(range(0xE0, 0x100))

_REACH = 20
"""How many positions the API looks back from a breakpoint for a cached prefix."""
LIFETIMES = {FIVE_MINUTES: 300, ONE_HOUR: 3600}
ALWAYS_CACHED = 4096
"""Every model can cache a prefix of this many tokens."""
_TIME_TO_ARRIVE = 10
_TOKENS_AROUND_THE_REST = 200
_MOST_PREFIXES = 20_000

_lock = forks.leaf_lock()


# Output


def text_tokens(text: bytes) -> float:
    """A token for every 3 bytes. Digits, punctuation and the first byte of a CJK character count twice."""
    return (2 * len(text) - len(text.translate(None, _DENSE))) / 3


class Output(Struct, frozen=True, gc=False):
    """The tokens of a reply whose usage never came."""

    likely: int
    """What it is charged for."""
    most: int = 0
    """What a run's cap assumes, if that is more."""


class Writer(Struct, frozen=True, gc=False):
    """What has been learned of a model. Nothing has, where a field is `None`."""

    factor: float | None = None
    """Its true tokens for each one of `text_tokens`."""
    speed: float | None = None

    def tokens(self, count: float) -> float:
        return count * (self.factor or 1)

    @property
    def tokens_a_second(self) -> float:
        return self.speed or TOKENS_A_SECOND

    def for_a_cap(self) -> Writer:
        """Learning never weakens a cap, since the next reply may be JSON where the last ones were prose."""
        return Writer(max(self.factor or 1, 1), max(self.tokens_a_second, TOKENS_A_SECOND))


class Progress(Struct, gc=False):
    """What has been seen of a stream's output."""

    answer: float = 0
    thought: float = 0
    """These two are by `text_tokens`. Thinking may be hidden or summarised, so it is timed too."""
    thinking_seconds: float = 0
    unseen_seconds: float = 0
    """How long the model may have written while the reader was away, beyond what has arrived since."""

    def tokens(self, writer: Writer, most_unseen: int) -> int:
        thinking = max(writer.tokens(self.thought), self.thinking_seconds * writer.tokens_a_second)
        unseen = min(most_unseen, self.unseen_seconds * writer.tokens_a_second)
        return round(writer.tokens(self.answer) + thinking + unseen)


class _Learned(Struct, gc=False):
    longest: int | None = None
    """Of an agent: its longest recent reply. That fades with each shorter one."""
    writer: Writer = Writer()
    """Of a model."""


class Estimator:
    """Learns from the replies that the API has counted. A lesson that two threads write at once may be lost."""

    def __init__(self) -> None:
        self._agents = lru_cache(_MOST_NAMES)(lambda agent: _Learned())
        self._models = lru_cache(_MOST_NAMES)(lambda model: _Learned())

    def note_length(self, agent: str | None, tokens: int) -> None:
        learned = self._agents(agent)
        learned.longest = max(tokens, int((learned.longest or 0) * _FADING))

    def longest(self, agent: str | None) -> int | None:
        return self._agents(agent).longest

    def unseen_rest(self, agent: str | None) -> int:
        """What is charged for the rest of a reply that is billed to its end, out of our sight."""
        return max(SHORTEST_GUESS, 2 * (self.longest(agent) or 0))

    def writer(self, model: str) -> Writer:
        return self._models(model).writer

    def note_stream(self, model: str, reply: Reply, seen: Progress, seconds: float | None) -> None:
        """`seconds` is how long the reply took, if its reader kept up."""
        if len(reply.usages) > 1 or reply.server_results:  # not all of its output and time are its own writing
            return
        writer, output = self.writer(model), reply.usages[-1].output
        thinking: float | None = reply.reasoning
        if seconds is not None and seconds >= _SHORTEST_TO_TIME and output >= _FEWEST_TO_LEARN_FROM:
            writer = replace(writer, speed=_blend(writer.speed, output / seconds))
            thinking = thinking or output * seen.thinking_seconds / seconds
        elif not thinking and (seen.thought or seen.thinking_seconds > _SHORTEST_TO_TIME):
            thinking = None
        if thinking is not None and seen.answer >= _FEWEST_TO_LEARN_FROM:
            factor = min(_HIGHEST_FACTOR, max(_LOWEST_FACTOR, (output - thinking) / seen.answer))
            writer = replace(writer, factor=_blend(writer.factor, factor))
        self._models(model).writer = writer


def _blend(known: float | None, latest: float) -> float:
    return latest if known is None else known + (latest - known) * _WEIGHT_OF_LATEST


def estimated_usages(reply: Reply, prompt: Prompt, known: Cached, output: int) -> tuple[Usage, ...]:
    """The reply's usage, with estimates in place of what it did not report."""
    *earlier, last = reply.usages
    if not last.prompt:
        cached, tokens = known.tokens, max(known.tokens, prompt.cautious - known.overestimate)
        written = 0 if prompt.ttl == NO_CACHE else tokens - cached
        last = replace(last, prompt=tokens, input=tokens - cached - written, cache_read=cached, cache_write=written)
    if not (reply.complete and last.output):
        last = replace(last, output=max(last.output, output))
    return (*earlier, last)


# Cached input


class Cached(Struct, frozen=True, gc=False):
    """A prefix that a request can be expected to read from the cache."""

    tokens: int = 0
    overestimate: int = 0
    """How much too high that shows the prompt's cautious estimate to be."""


NOTHING_CACHED = Cached()


class _Prefix(Struct, gc=False):
    fewest: int
    most: int
    """Its tokens. The two differ for a breakpoint before the last, which the usage does not count by itself."""
    ttl: int
    used_at: float
    cached_at: float
    """When we first knew. A request sent before then could not be expected to read it."""
    is_trusted: bool

    def is_alive(self, at: float) -> bool:
        return 0 <= at - self.used_at + _TIME_TO_ARRIVE < LIFETIMES[self.ttl]


class Layout(Struct, frozen=True):
    """A prompt's blocks and breakpoints in one row, as the cache sees them."""

    request: Request
    prompt: Prompt
    blocks: tuple[Block, ...]
    breakpoints: list[Breakpoint]
    scope: int
    """A digest of all else that the cache depends on."""

    @classmethod
    def of(cls, account: Hashable, request: Request, prompt: Prompt) -> Layout | None:
        """`account` stands for the API key and the endpoint. With none, no cache is trusted."""
        if account is None:
            return None
        blocks = prompt.head.outline.blocks + prompt.transcript.blocks
        scope = hash((account, request.model, request.fast, request.geo, prompt.head.settings))
        return cls(request, prompt, blocks, breakpoints(prompt), scope)

    def key(self, at: int) -> int:
        head = self.prompt.head.outline.blocks
        return hash((self.scope, head[-1].prefix if 0 < len(head) <= at else 0, self.blocks[at].prefix))


def reach(blocks: Sequence[Block], at: int) -> Iterator[int]:
    """The blocks that a breakpoint looks back over. A message's run of tool calls, or of results, is one position."""
    positions, last_run = 0, None
    for index in range(at, -1, -1):
        block = blocks[index]
        run = block.position if block.source.startswith(TOOL_PREFIX) else None
        if run is None or run != last_run:
            positions += 1
        if positions > _REACH:
            return
        yield index
        last_run = run


def breakpoints(prompt: Prompt) -> list[Breakpoint]:
    """By their index among the head's blocks and then the messages'."""
    head, transcript = prompt.head, prompt.transcript
    offset = len(head.outline.blocks)
    points = list(head.outline.breakpoints)
    for point in transcript.breakpoints:
        points.append(Breakpoint(offset + point.at, point.ttl))
    last = offset + len(transcript.blocks) - 1
    if head.automatic_ttl and last > (points[-1].at if points else -1):
        points.append(Breakpoint(last, head.automatic_ttl))
    return points


class CachedPrefixes:
    def __init__(self) -> None:
        self._prefixes: FIFOCache[int, _Prefix] = FIFOCache(_MOST_PREFIXES)

    def known(self, layout: Layout, sent_at: float) -> Cached:
        prompt = layout.prompt
        with _lock:
            if prompt.is_partial:
                previous = str((layout.request.thread or {}).get("previous_message_id"))
                read = self._prefixes.get(hash((layout.scope, previous)))
                return Cached(read.fewest) if read is not None and read.is_alive(sent_at) else NOTHING_CACHED
            found = self._alive(layout, sent_at, to_first_known=True)
        if not found or found[-1][1].cached_at > sent_at or not found[-1][1].is_trusted:
            return NOTHING_CACHED
        at, prefix = found[-1]
        if prompt.counted:
            return Cached(prefix.fewest)
        by_size = cautious_tokens(layout.blocks[: at + 1]) + UNSEEN_TOKENS  # as the whole prompt was estimated
        return Cached(prefix.fewest, by_size - prefix.most - _TOKENS_AROUND_THE_REST)

    def note(self, layout: Layout, reply: Reply, sent_at: float) -> None:
        """Learn from a reply. After a miss, the prompt's prefixes are trusted again only once one has been read."""
        usage, request = reply.context, layout.request
        if usage is None or len(reply.usages) > 1 or (request.fallbacks and usage.model not in ("", request.model)):
            return
        with _lock:
            if layout.prompt.is_partial:  # a thread does not show its breakpoints, so only what it has read is trusted
                read = _Prefix(usage.cache_read, usage.cache_read, FIVE_MINUTES, sent_at, sent_at, True)
                self._prefixes[hash((layout.scope, reply.id))] = read
                return
            is_trusted = self._check(layout, usage, sent_at)
            for point, fewest, most in _cached(layout, usage):
                key = layout.key(point.at)
                prefix = self._prefixes.get(key)
                if prefix is None or not prefix.is_alive(sent_at):  # a read does not change a lifetime
                    prefix = _Prefix(fewest, most, point.ttl, sent_at, time.time(), is_trusted)
                elif most - fewest <= prefix.most - prefix.fewest:
                    prefix.fewest, prefix.most = fewest, most
                prefix.used_at, prefix.is_trusted = sent_at, is_trusted
                self._prefixes[key] = prefix

    def _check(self, layout: Layout, usage: Usage, sent_at: float) -> bool:
        """Whether the cache did as we expected."""
        found = self._alive(layout, sent_at, to_first_known=True)
        if not found or found[-1][1].cached_at > sent_at:
            return all(prefix.is_trusted for _, prefix in found)
        at, expected = found[-1]
        if usage.cache_read >= expected.fewest:
            expected.used_at, expected.is_trusted = sent_at, True
            self._prefixes[layout.key(at)] = expected
            return True
        for _, prefix in self._alive(layout, sent_at, to_first_known=False):
            prefix.is_trusted = False
        return False

    def _alive(self, layout: Layout, now: float, to_first_known: bool) -> list[tuple[int, _Prefix]]:
        """Those that the API looks for, the longest first."""
        found = []
        for point in reversed(layout.breakpoints):
            for at in reach(layout.blocks, point.at):
                key = layout.key(at)
                if key in self._prefixes and (prefix := self._prefixes[key]).is_alive(now):
                    found.append((at, prefix))
                    if to_first_known and prefix.cached_at <= now:
                        return found
        return found


def _cached(layout: Layout, usage: Usage) -> list[tuple[Breakpoint, int, int]]:
    """The breakpoints that a reply shows to be cached, with the fewest and most tokens that each can have."""
    tokens = usage.cache_read + usage.cache_write
    if not tokens or not layout.breakpoints:
        return []
    *earlier, last = layout.breakpoints
    found = [(last, tokens, tokens)]
    for point in earlier:
        between = layout.blocks[point.at + 1 : last.at + 1]
        most = tokens - size_of(between) // MOST_BYTES
        if usage.cache_read <= most:  # else the read began at a longer prefix, which may not renew this one
            fewest = max(usage.cache_read, tokens - cautious_tokens(between) - _TOKENS_AROUND_THE_REST)
            if fewest >= ALWAYS_CACHED:
                found.append((point, fewest, most))
    return found
