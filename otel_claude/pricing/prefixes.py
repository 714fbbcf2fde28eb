"""The prompt prefixes that this process saw cached, so that a hold can count on reading them. Digests only."""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence

from cachetools import FIFOCache
from msgspec import Struct

from .. import forks
from ..formats.prompt import (
    FIVE_MINUTES,
    MOST_BYTES,
    ONE_HOUR,
    TOOL_PREFIX,
    UNSEEN_TOKENS,
    Block,
    Breakpoint,
    Prompt,
    cautious_tokens,
    size_of,
)
from ..formats.reply import Reply, Usage
from ..formats.request import Request

_REACH = 20
"""How many positions the API looks back from a breakpoint for a cached prefix."""
LIFETIMES = {FIVE_MINUTES: 300, ONE_HOUR: 3600}
ALWAYS_CACHED = 4096
"""Every model can cache a prefix of this many tokens."""
_TIME_TO_ARRIVE = 10
_TOKENS_AROUND_THE_REST = 200
_MOST_PREFIXES = 20_000

_lock = forks.leaf_lock()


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


def reach(blocks: Sequence[Block], at: int) -> range:
    """The blocks that a breakpoint looks back over. A message's run of tool calls, or of results, is one position."""
    first, positions, last_run = at + 1, 0, None
    while first:
        block = blocks[first - 1]
        run = block.position if block.source.startswith(TOOL_PREFIX) else None
        if run is None or run != last_run:
            positions += 1
        if positions > _REACH:
            break
        first, last_run = first - 1, run
    return range(at, first - 1, -1)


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
