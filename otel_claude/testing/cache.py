"""The prompt cache. It is keyed by a prefix of the prompt, so conversations that begin alike share it."""

from __future__ import annotations

import hashlib
import json
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from cachetools import LRUCache

from .billing import count_tokens
from .script import Json, Request

_MOST_BREAKPOINTS = 4
_LOOK_BACK = 20
_MOST_ENTRIES = 100_000
_SECONDS = {"5m": 300, "1h": 3600}
_SHORTEST = (  # the first match gives the fewest tokens that a model caches
    (r"opus-4-[56]|haiku-4-5", 4096),
    (r"opus-4-7|mythos-preview|3-(5-)?haiku", 2048),
    (r"opus-5|fable|mythos|(sonnet|haiku)-5-5", 512),
    (r"", 1024),
)
_MESSAGE_SETTINGS = ("tool_choice", "thinking", "output_config")


class _Prefix(NamedTuple):
    digest: bytes
    tokens: int
    ttl: str | None
    """Set where the prefix ends at a breakpoint."""
    position: int
    """A run of `tool_use` blocks shares one, and so does a run of `tool_result` blocks."""


class _Entry(NamedTuple):
    tokens: int
    ttl: str
    ready_at: float
    used_at: float


class PromptCache:
    """Entries are written at breakpoints only, and each breakpoint looks back over 20 positions for one."""

    def __init__(self) -> None:
        self._entries = LRUCache[bytes, _Entry](_MOST_ENTRIES)

    def usage(self, request: Request, tokens: int, delay: float) -> Json:
        """Split a prompt of `tokens`. What it writes can be read once the response begins, after `delay`."""
        if not _asks_to_cache(request):
            return {"input_tokens": tokens, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
        now = time.time()  # the wall clock, which a test can move
        shortest = next(least for pattern, least in _SHORTEST if re.search(pattern, request.body["model"]))
        prefixes = _prefixes(request, tokens)
        breakpoints = [(at, p.ttl) for at, p in enumerate(prefixes) if p.ttl and p.tokens >= shortest]
        reached = {
            at
            for point, _ in breakpoints
            for at in range(point + 1)
            if prefixes[point].position - prefixes[at].position < _LOOK_BACK
        }
        hit = max((at for at in reached if self._is_live(prefixes[at].digest, now)), default=-1)
        read = 0
        if hit >= 0:
            entry = self._entries[prefixes[hit].digest]
            read = min(entry.tokens, tokens - 1)
            self._entries[prefixes[hit].digest] = entry._replace(used_at=now)
        written, cached = dict.fromkeys(_SECONDS, 0), read
        for at, ttl in breakpoints:
            digest, size = prefixes[at].digest, prefixes[at].tokens
            if at > hit and size > cached:
                written[ttl] += size - cached
                cached = size
            entry = self._entries[digest] if self._is_live(digest, now) else _Entry(size, ttl, now + delay, now)
            self._entries[digest] = entry._replace(used_at=now)
        return {
            "input_tokens": tokens - cached,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": cached - read,
            "cache_creation": {f"ephemeral_{ttl}_input_tokens": count for ttl, count in written.items()},
        }

    def _is_live(self, digest: bytes, now: float) -> bool:
        entry = self._entries.get(digest)
        return entry is not None and entry.ready_at <= now < entry.used_at + _SECONDS[entry.ttl]


def has_too_many_breakpoints(request: Request) -> bool:
    return _asks_to_cache(request) and sum(bool(_ttl(block)) for _, block in _blocks(request)) > _MOST_BREAKPOINTS


def _asks_to_cache(request: Request) -> bool:
    is_inherited = bool(request.body.get("thread")) and any(_ttl(block) for _, block in _blocks(request))
    return is_inherited or b'"cache_control"' in request.raw or b'"cachePoint"' in request.raw


def _prefixes(request: Request, tokens: int) -> list[_Prefix]:
    """One for each block. Sizes are counted back from the end, so that they fit a scripted `input_tokens` too."""
    credential = request.headers.get("x-api-key") or request.headers.get("authorization", "")
    key = credential.partition("/")[0] if credential.startswith("AWS4") else credential  # signatures differ each time
    running = hashlib.sha256(json.dumps([key, request.body["model"]]).encode())
    blocks = [(settings, _bare(block), _ttl(block)) for settings, block in _blocks(request)]
    sizes = [count_tokens(block) for _, block, _ in blocks]
    size, prefixes = tokens - 1 - sum(sizes), []
    position, last_kind = 0, None
    for (settings, block, ttl), more in zip(blocks, sizes, strict=True):
        running.update(json.dumps([settings, block], sort_keys=True).encode())
        size += more
        if block.get("type") != last_kind or last_kind not in ("tool_use", "tool_result"):
            position, last_kind = position + 1, block.get("type")
        prefixes.append(_Prefix(running.digest(), size, ttl, position))
    if prefixes and (automatic := _ttl(request.body)):
        prefixes[-1] = prefixes[-1]._replace(ttl=automatic)
    return prefixes


def _blocks(request: Request) -> Iterator[tuple[object, Json]]:
    """The prompt's blocks in the cache's order, each with the settings that it is cached under."""
    speed = request.body.get("speed", "standard")
    yield from (("tool", tool) for tool in request.tools)
    yield from ((speed, block) for block in _as_blocks(request.system))
    settings = [speed, *(request.body.get(name) for name in _MESSAGE_SETTINGS)]
    for message in request.messages:
        yield from (([message.get("role"), settings], block) for block in _as_blocks(message.get("content")))


def _as_blocks(content: str | list[Json] | None) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _ttl(block: Json) -> str | None:
    inner = block["content"] if isinstance(block.get("content"), list) else ()
    marks = [part["cache_control"] for part in (block, *inner) if part.get("cache_control")]
    return ("1h" if marks[0].get("ttl") == "1h" else "5m") if marks else None


def _bare(block: Json) -> Json:
    """Without its breakpoints, which move from turn to turn and are no part of the prompt."""
    bare = {name: value for name, value in block.items() if name != "cache_control" and value is not None}
    return bare | {"content": list(map(_bare, bare["content"]))} if isinstance(bare.get("content"), list) else bare
