"""The prompt prefixes that this process saw cached, so that a hold can count on reading them. Digests only."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple
from weakref import WeakSet

from .. import forks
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


class CachedTokens(int):
    """The size of a cached prefix, which also tells how much too high the prompt's cautious estimate is."""

    overestimate = 0


def cautious_size(prompt: Prompt, cached: int) -> int:
    """`cached` is from `CachedPrefixes.known`."""
    return max(cached, prompt.cautious - (cached.overestimate if isinstance(cached, CachedTokens) else 0))


class _Prefix(NamedTuple):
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


class _Layout:
    """A prompt's blocks and breakpoints in one row, as the cache sees them."""

    def __init__(self, account: Hashable, request: Request, prompt: Prompt) -> None:
        head, transcript = prompt.head.outline, prompt.transcript
        self.blocks: tuple[Block, ...] = head.blocks + transcript.blocks
        self._head_length, self._head_digest = len(head.blocks), head.digest
        self._scope = hash((account, request.model, request.fast, request.geo, prompt.head.settings))
        self.breakpoints = breakpoints(prompt)

    def key(self, at: int) -> int:
        return hash((self._scope, self._head_digest if at >= self._head_length else 0, self.blocks[at].prefix))

    def within_reach(self) -> Iterator[int]:
        """The ends of the prefixes that the API looks for, the longest first."""
        for point in reversed(self.breakpoints):
            yield from reach(self.blocks, point.at)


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
    points = [*head.outline.breakpoints, *(Breakpoint(offset + one.at, one.ttl) for one in transcript.breakpoints)]
    last = offset + len(transcript.blocks) - 1
    if head.automatic_ttl and last > (points[-1].at if points else -1):
        points.append(Breakpoint(last, head.automatic_ttl))
    return points


class CachedPrefixes:
    """`account` stands for the API key and the endpoint, each of which has a cache of its own."""

    def __init__(self) -> None:
        self._prefixes: OrderedDict[int, _Prefix] = OrderedDict()
        self._lock = threading.Lock()
        _instances.add(self)

    def known(self, account: Hashable, request: Request, prompt: Prompt, sent_at: float) -> int:
        """The tokens that this request can be expected to read from the cache. Pass the result to `quote` as it is."""
        if prompt.ttl == NO_CACHE:
            return 0
        if prompt.is_partial:
            read = self._prefixes.get(_thread_key(account, request, (request.thread or {}).get("previous_message_id")))
            return read.fewest if read is not None and read.is_alive(sent_at) else 0
        layout = _Layout(account, request, prompt)
        at, prefix = next((one for one in self._alive(layout, sent_at) if one[1].cached_at <= sent_at), (0, None))
        if prefix is None or not prefix.is_trusted:
            return 0
        cached = CachedTokens(prefix.fewest)
        if not prompt.counted:  # the whole prompt was estimated by its size, this prefix too
            by_size = cautious_tokens(layout.blocks[: at + 1]) + UNSEEN_TOKENS
            cached.overestimate = by_size - prefix.most - _TOKENS_AROUND_THE_REST
        return cached

    def note(self, account: Hashable, request: Request, prompt: Prompt, reply: Reply, sent_at: float) -> None:
        """Learn from a reply. After a miss, the prompt's prefixes are trusted again only once one has been read."""
        usage = reply.context
        if prompt.ttl == NO_CACHE or usage is None or len(reply.usages) > 1:
            return
        if prompt.is_partial:  # a thread does not show its breakpoints, so only what it has just read is trusted
            read = _Prefix(usage.cache_read, usage.cache_read, FIVE_MINUTES, sent_at, sent_at, True)
            with self._lock:
                self._keep(_thread_key(account, request, reply.id), read)
            return
        if request.fallbacks and usage.model not in ("", request.model):
            return
        layout = _Layout(account, request, prompt)
        with self._lock:
            found = list(self._alive(layout, sent_at))
            expected = next(((at, prefix) for at, prefix in found if prefix.cached_at <= sent_at), None)
            if expected is None:
                is_trusted = all(prefix.is_trusted for _, prefix in found)
            elif is_trusted := usage.cache_read >= expected[1].fewest:
                self._keep(layout.key(expected[0]), expected[1]._replace(used_at=sent_at, is_trusted=True))
            else:
                for at, prefix in found:
                    self._keep(layout.key(at), prefix._replace(is_trusted=False))
            for point, fewest, most in _cached(layout, usage):
                key = layout.key(point.at)
                before = self._prefixes.get(key)
                prefix = _Prefix(fewest, most, point.ttl, sent_at, time.time(), is_trusted)
                if before is not None and before.is_alive(sent_at):  # a read does not change its lifetime
                    counts = before if before.most - before.fewest < most - fewest else prefix
                    prefix = before._replace(
                        fewest=counts.fewest, most=counts.most, used_at=sent_at, is_trusted=is_trusted
                    )
                self._keep(key, prefix)

    def _alive(self, layout: _Layout, now: float) -> Iterator[tuple[int, _Prefix]]:
        for at in layout.within_reach():
            prefix = self._prefixes.get(layout.key(at))
            if prefix is not None and prefix.is_alive(now):
                yield at, prefix

    def _keep(self, key: int, prefix: _Prefix) -> None:
        self._prefixes[key] = prefix
        self._prefixes.move_to_end(key)
        if len(self._prefixes) > _MOST_PREFIXES:
            self._prefixes.popitem(last=False)


def _thread_key(account: Hashable, request: Request, message_id: object) -> int:
    return hash((account, request.model, request.fast, request.geo, str(message_id)))


def _cached(layout: _Layout, usage: Usage) -> Iterator[tuple[Breakpoint, int, int]]:
    """The breakpoints that a reply shows to be cached, with the fewest and most tokens that each can have."""
    tokens = usage.cache_read + usage.cache_write
    if not tokens or not layout.breakpoints:
        return
    *earlier, last = layout.breakpoints
    yield last, tokens, tokens
    for point in earlier:
        between = layout.blocks[point.at + 1 : last.at + 1]
        most = tokens - size_of(between) // MOST_BYTES
        if usage.cache_read <= most:  # else the read began at a longer prefix, which may not renew this one
            fewest = max(usage.cache_read, tokens - cautious_tokens(between) - _TOKENS_AROUND_THE_REST)
            if fewest >= ALWAYS_CACHED:
                yield point, fewest, most


_instances: WeakSet[CachedPrefixes] = WeakSet()
forks.in_child(lambda: forks.renew_locks(*_instances))
