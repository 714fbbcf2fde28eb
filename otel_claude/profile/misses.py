"""Why a prompt that was cached was paid for again, where the change began, and what that cost."""

from __future__ import annotations

from typing import NamedTuple

from ..formats.prompt import NO_CACHE, SYSTEM, Block, Breakpoint, Prompt, size_of
from ..pricing.prefixes import LIFETIMES, breakpoints, reach
from .conversations import PastTurn
from .costs import Bands

SYSTEM_CHANGED, TOOLS_CHANGED, MESSAGES_CHANGED = "system_changed", "tools_changed", "messages_changed"
MODEL_CHANGED, SETTINGS_CHANGED = "model_changed", "settings_changed"
EXPIRED, NOT_REACHED, UNKNOWN = "expired", "not_reached", "unknown"

_DIAGNOSED = (SYSTEM_CHANGED, TOOLS_CHANGED, MESSAGES_CHANGED, MODEL_CHANGED)
_FEWEST_TOKENS = 500  # healthy loops fall short by a few, as when thinking is dropped
_DIFFERENT_RUNS = 3
_MOST_WATCHED = 2000


class Miss(NamedTuple):
    cause: str
    place: str | None
    nano: float


def in_conversation(before: PastTurn, turn: PastTurn, bands: Bands, diagnosis: str) -> Miss | None:
    """`diagnosis` is the API's own, which goes before ours."""
    if before.cached - bands.read_tokens < _FEWEST_TOKENS:
        return None
    if turn.prompt.is_partial:
        expected = before.cached
    else:
        new = turn.makeup.messages[turn.prompt.reply_at :]
        old = turn.makeup.total - sum(piece.tokens for piece in new)
        expected = min(before.cached, round(old))
    if expected - bands.read_tokens < _FEWEST_TOKENS:
        return None
    cause, place = _cause(before, turn)
    if diagnosis in _DIAGNOSED and diagnosis != cause:
        cause, place = diagnosis, None
    return Miss(cause, place, _lost(bands, expected))


def _lost(bands: Bands, expected: float) -> float:
    return bands.cost(0, expected) - expected * bands.read_rate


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


class _Opening(NamedTuple):
    blocks: tuple[Block, ...]
    halves: frozenset[int]
    sent_at: float
    digests: tuple[int, ...]
    """Of the cached system prompts of the runs that differed in a row."""


class SystemWatch:
    """Spots a cached system prompt that is nearly the same, but never quite, in each run of an agent."""

    def __init__(self) -> None:
        self._last: dict[object, _Opening] = {}

    def in_first_turn(self, agent: str, tenant: str | None, turn: PastTurn, bands: Bands) -> Miss | None:
        """Each tenant may rightly have a system prompt of its own."""
        head, outline = turn.prompt.head, turn.prompt.head.outline
        if not outline.breakpoints or outline.blocks[outline.breakpoints[-1].at].source != SYSTEM:
            return None
        end = outline.breakpoints[-1]
        cached = outline.blocks[: end.at + 1]
        key = agent, tenant, turn.account, turn.model, head.toolset.outline.digest
        digests: tuple[int, ...] = (cached[-1].prefix,)
        last = self._last.get(key)
        if (
            last is not None
            and cached[-1].prefix not in last.digests
            and last.halves & head.halves
            and abs(turn.sent_at - last.sent_at) < LIFETIMES[end.ttl]
        ):
            digests += last.digests[: _DIFFERENT_RUNS - 1]
        if len(self._last) > _MOST_WATCHED:
            self._last.clear()
        self._last[key] = _Opening(cached, head.halves, turn.sent_at, digests)
        shown = turn.makeup.head[0].tokens + turn.makeup.head[1].tokens
        is_last = end.at == breakpoints(turn.prompt)[-1].at
        expected = turn.cached if is_last else min(turn.cached, shown * size_of(cached) / head.size)
        if last is None or len(digests) < _DIFFERENT_RUNS or expected - bands.read_tokens < _FEWEST_TOKENS:
            return None
        pairs = enumerate(zip(cached, last.blocks, strict=False))
        at = next((at for at, (mine, theirs) in pairs if mine.prefix != theirs.prefix), end.at)
        return Miss(SYSTEM_CHANGED, _place(turn.prompt, at), _lost(bands, expected))
