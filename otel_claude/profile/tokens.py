"""Whose tokens a prompt and a reply are.

The API counts only the whole. What a prompt shares with the turn before keeps the tokens that it had there, and the
growth is split among the new blocks by size.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..formats.encoding import as_dict, as_text, encode
from ..formats.prompt import (
    ASSISTANT,
    LIKELY_BYTES,
    OTHER,
    SYSTEM,
    TOOL_DEFINITIONS,
    UNSEEN_TOKENS,
    USER,
    Block,
    Prompt,
    as_blocks,
    tool_source,
)
from ..formats.reply import Reply

LARGE_RESULT_BYTES = 60_000
_MOST_BYTES, _FEWEST_BYTES = 12, 1
"""For a token. Past these, the API has counted something other than what the request shows."""
_TOKENS_AROUND_A_BLOCK = 100
_BYTES_AROUND_A_CALL = 70


class Piece(Struct, frozen=True, gc=False):
    source: str
    tokens: float
    is_large_result: bool = False


class Makeup(Struct, frozen=True, gc=False):
    """A prompt's tokens, in the order of the cache."""

    total: float
    head: tuple[Piece, ...]
    """The tool definitions, the system prompt, and what the request does not show."""
    messages: tuple[Piece, ...]
    """One for each block, except on a thread. None where the count is too low to be theirs."""
    by_source: dict[str, float]
    large_results: tuple[tuple[float, Piece], ...]
    """Each with the number of the messages' tokens before it."""

    @property
    def head_tokens(self) -> float:
        return _tokens(self.head)


class Before(Struct, frozen=True, gc=False):
    """The turn that a prompt continues."""

    prompt: Prompt
    makeup: Makeup
    written: dict[str, float]
    """Its reply's tokens by source."""
    callers: dict[str, str]
    """The source of each call in that reply, by ID."""


_NOTHING = Makeup(0, (), (), {}, ())


def split_prompt(prompt: Prompt, messages: list[Any], total: float, before: Before | None) -> Makeup:
    """`total` is the API's count. `messages` are read only for their roles and IDs."""
    grown = None if before is None else _grown(prompt, messages, total, before)
    return grown or _by_size(prompt, messages, total)


def split_reply(reply: Reply, tokens: int) -> dict[str, float]:
    """A tool pays for the writing of its calls. Text and thinking are the assistant's."""
    if not reply.uses:
        return {ASSISTANT: tokens}
    sizes: dict[str, float] = {}
    for use in reply.uses:
        source = tool_source(use.name)
        sizes[source] = sizes.get(source, 0) + len(encode(use.input)) + len(use.name) + _BYTES_AROUND_A_CALL
    calls = sum(sizes.values())
    shown = tokens - min(tokens, reply.reasoning)
    prose = reply.text_size + (0 if reply.reasoning else reply.thinking_size)
    rate = min(shown / (calls + prose), 1 / _FEWEST_BYTES)  # the rest is thinking that is hidden
    return {source: size * rate for source, size in sizes.items()} | {ASSISTANT: max(0, tokens - calls * rate)}


def split_lone_prompt(prompt: Prompt, total: float) -> dict[str, float]:
    """The tokens by source of a single message from the user, whose order does not matter as nothing is cached."""
    (in_head, in_messages), (tools, system) = _tokens_a_byte(prompt, total), _head_sizes(prompt)
    shown = {TOOL_DEFINITIONS: tools * in_head, SYSTEM: system * in_head, USER: prompt.transcript.size * in_messages}
    shown[OTHER] = total - sum(shown.values())
    return {source: tokens for source, tokens in shown.items() if tokens > 1e-3}


def _tokens_a_byte(prompt: Prompt, total: float) -> tuple[float, float]:
    """In the head, and in the messages."""
    size = prompt.head.size + prompt.transcript.size
    most = size / _FEWEST_BYTES + prompt.transcript.margin + UNSEEN_TOKENS
    if total > most or (prompt.is_partial and total > size / LIKELY_BYTES):
        return 1 / LIKELY_BYTES, 1 / LIKELY_BYTES
    if total < size / _MOST_BYTES:  # the server has cleared or summarised messages, and we cannot tell which
        return min(1 / LIKELY_BYTES, total / (prompt.head.size or 1)), 0
    return (total / size,) * 2 if size else (0, 0)


def _by_size(prompt: Prompt, messages: list[Any], total: float) -> Makeup:
    blocks, (in_head, in_messages) = prompt.transcript.blocks, _tokens_a_byte(prompt, total)
    tools, system = _head_sizes(prompt)
    unseen = max(0, total - prompt.head.size * in_head - prompt.transcript.size * in_messages)
    head = Piece(TOOL_DEFINITIONS, tools * in_head), Piece(SYSTEM, system * in_head), Piece(OTHER, unseen)
    pieces = [_piece(block, block.size * in_messages, messages) for block in blocks] if in_messages else []
    return _joined(_NOTHING, 0, head, pieces, total)


def _grown(prompt: Prompt, messages: list[Any], total: float, before: Before) -> Makeup | None:
    """`None` where the count does not fit what is new."""
    earlier, blocks = before.makeup, prompt.transcript.blocks
    head = earlier.head if prompt.head is before.prompt.head or prompt.is_partial else _resized_head(prompt, before)
    echo: list[Piece] = []
    known: dict[int, float] = {}
    if prompt.is_partial:
        kept, new = len(earlier.messages), _named(blocks, messages, before.callers)
        echo = [Piece(source, tokens) for source, tokens in before.written.items()]
    elif before.prompt.is_partial or len(earlier.messages) != len(before.prompt.transcript.blocks):
        return None
    else:
        kept = prompt.transcript.shared_with(before.prompt.transcript)
        new, moved = blocks[kept:], zip(before.prompt.transcript.blocks[kept:], earlier.messages[kept:], strict=True)
        known = {block.digest: piece.tokens for block, piece in moved}  # a trimmed or edited history keeps most
    spare = total - _tokens(head) - (earlier.total - earlier.head_tokens - _tokens(earlier.messages[kept:]))
    spare -= _tokens(echo) + sum(known.get(block.digest, 0) for block in new)
    size = sum(block.size for block in new if block.digest not in known)
    if not size or spare < size / _MOST_BYTES:
        return None
    rate = spare / size
    if spare > size / _FEWEST_BYTES + sum(block.margin + _TOKENS_AROUND_A_BLOCK for block in new):
        rate = 1 / LIKELY_BYTES
        head = (*head[:2], Piece(OTHER, head[2].tokens + spare - size * rate))
    pieces = [_piece(block, known.get(block.digest, block.size * rate), messages) for block in new]
    return _joined(earlier, kept, head, echo + pieces, total)


def _head_sizes(prompt: Prompt) -> tuple[int, int]:
    return prompt.head.toolset.size, prompt.head.size - prompt.head.toolset.size


def _resized_head(prompt: Prompt, before: Before) -> tuple[Piece, ...]:
    """Tools or a system prompt that have changed have as many tokens for their size as they had."""
    *shown, unseen = before.makeup.head
    sizes = zip(shown, _head_sizes(before.prompt), _head_sizes(prompt), strict=True)
    return (
        *(Piece(piece.source, now * (piece.tokens / was if was else 1 / LIKELY_BYTES)) for piece, was, now in sizes),
        unseen,
    )


def _named(blocks: tuple[Block, ...], messages: list[Any], callers: dict[str, str]) -> tuple[Block, ...]:
    """A thread's request has results without their calls."""
    contents = (as_dict(block) for message in messages for block in as_blocks(as_dict(message).get("content")))
    call_ids = (as_text(content.get("tool_use_id")) for content in contents)
    return tuple(replace(block, source=callers.get(next(call_ids, ""), block.source)) for block in blocks)


def _piece(block: Block, tokens: float, messages: list[Any]) -> Piece:
    if block.size <= LARGE_RESULT_BYTES:
        return Piece(block.source, tokens)
    role = as_dict(messages[block.position]).get("role") if block.position < len(messages) else None
    return Piece(block.source, tokens, role == "user" and block.source.startswith(tool_source("")))


def _joined(earlier: Makeup, kept: int, head: tuple[Piece, ...], new: Sequence[Piece], total: float) -> Makeup:
    """Takes time in proportion to what has changed."""
    by_source, dropped = dict(earlier.by_source), earlier.messages[kept:]
    for piece in (*earlier.head, *dropped):
        by_source[piece.source] = by_source.get(piece.source, 0) - piece.tokens
    for piece in head:
        by_source[piece.source] = by_source.get(piece.source, 0) + piece.tokens
    start = earlier.total - earlier.head_tokens - _tokens(dropped)
    large = [(at, piece) for at, piece in earlier.large_results if at + piece.tokens / 2 < start]
    for piece in new:
        by_source[piece.source] = by_source.get(piece.source, 0) + piece.tokens
        if piece.is_large_result:
            large.append((start, piece))
        start += piece.tokens
    by_source = {source: tokens for source, tokens in by_source.items() if tokens > 1e-3}
    return Makeup(total, head, earlier.messages[:kept] + tuple(new), by_source, tuple(large))


def _tokens(pieces: Iterable[Piece]) -> float:
    total = 0.0
    for piece in pieces:
        total += piece.tokens
    return total
