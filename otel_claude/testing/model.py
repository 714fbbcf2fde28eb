"""The fake's behaviour as a model: the histories that it accepts, how a request bends a reply, and how it streams."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from ..formats.messages import WRAP_UP_WORDS
from .billing import BYTES_A_TOKEN, Pace, count_tokens
from .script import Block, Call, Json, Reply, Request, blocks_of

Event = tuple[float, Json]
"""An event of a stream, with the time at which it has been written."""

_SHORTEST_PIECE = 16
_SECONDS_A_PIECE = 0.02  # a faster stream has longer deltas, not more of them
_SECONDS_A_PING = 1.0
_FROM_DELTA = ("stop_reason", "stop_sequence", "stop_details")
_ONLY_AT_THE_END = ("iterations", "server_tool_use", "output_tokens_details")
PLAIN_ANSWER = "Here is what I have so far."
_WORDS = "and the sea was far off but you can see its top now "


@dataclass(frozen=True)
class Output:
    content: list[Json]
    stop_reason: str
    tokens: int
    """With the thinking."""
    thinking_tokens: int = 0
    """Those spent on the first block, which shows none of them."""
    unfinished_input: str | None = None
    """The JSON that had been written of the last block, a tool call, when `max_tokens` cut it."""


def history_problem(messages: list[Json]) -> str | None:
    """Every `tool_use` needs its result before the assistant speaks again, and every result its `tool_use`."""
    waiting: set[str] = set()
    asked: set[str] = set()
    running: set[str] = set()
    for at, message in enumerate(messages):
        if message.get("role") == "assistant":
            if waiting and messages[at - 1].get("role") != "assistant":
                break
            waiting |= {block["id"] for block in blocks_of(message, "tool_use")}
            asked = set(waiting)
        for result in blocks_of(message, "tool_result"):
            if result.get("tool_use_id") not in asked and result.get("tool_use_id") not in running:
                return f"messages.{at}: unexpected `tool_use_id` in `tool_result`: {result.get('tool_use_id')}"
            waiting.discard(result["tool_use_id"])
            (running.add if result.get("status") == "running" else running.discard)(result["tool_use_id"])
    if waiting:
        return f"`tool_use` ids were found without `tool_result` blocks immediately after: {', '.join(sorted(waiting))}"
    return None


def write(reply: Reply, request: Request) -> Output:
    scripted = [reply.content] if isinstance(reply.content, str | Call | dict) else list(reply.content)
    content = [_block(part) for part in scripted]
    if not reply.stubborn:
        content = _obeying(content, request)
    tokens = count_tokens(content) if reply.output_tokens is None else reply.output_tokens
    most = request.body["max_tokens"]
    thought = min(reply.thinking_tokens, most)
    thinking = [{"type": "thinking", "thinking": "", "signature": secrets.token_hex(24)}] if thought else []
    room = most - thought
    if reply.tokens_per_second and reply.output_tokens:
        missing = tokens * BYTES_A_TOKEN - sum(len(written(block).encode(errors="replace")) for block in content)
        content = _padded(content, min(missing, room * BYTES_A_TOKEN))
    if tokens > room:
        kept, unfinished_input = _cut(content, room)
        return Output(thinking + kept, "max_tokens", most, thought, unfinished_input)
    has_call = any(block["type"] == "tool_use" for block in content)
    stop_reason = reply.stop_reason or ("tool_use" if has_call else "end_turn")
    return Output(thinking + content, stop_reason, thought + tokens, thought)


def written(block: Json) -> str:
    """The part of a block that a stream sends piece by piece."""
    kind = block.get("type", "")
    if kind.endswith("tool_use"):
        return json.dumps(block["input"], ensure_ascii=False) if block["input"] else ""
    return str(block[kind]) if kind in ("text", "thinking") else ""


def _block(part: Block) -> Json:
    if isinstance(part, Call):
        call_id = f"toolu_01{secrets.token_hex(11)}" if part.id is None else part.id
        return {"type": "tool_use", "id": call_id, "name": part.name, "input": part.input}
    return {"type": "text", "text": part} if isinstance(part, str) else dict(part)


def _obeying(content: list[Json], request: Request) -> list[Json]:
    choice = request.body.get("tool_choice") or {}
    calls = [block for block in content if block["type"] == "tool_use"]
    told_to_stop = any(block["text"] == WRAP_UP_WORDS for m in request.messages[-1:] for block in blocks_of(m, "text"))
    if choice.get("type") == "tool":
        return [call for call in calls if call["name"] == choice["name"]] or [_block(Call(choice["name"]))]
    if choice.get("type") == "any":
        return calls or [_block(Call(request.tools[0]["name"]))]
    if calls and (choice.get("type") == "none" or told_to_stop):
        return [block for block in content if block not in calls] or [_block(PLAIN_ANSWER)]
    if choice.get("disable_parallel_tool_use"):
        return [block for block in content if not any(block is later for later in calls[1:])]
    return content


def _padded(content: list[Json], size: int) -> list[Json]:
    """With `size` more bytes of text, ahead of any tool call."""
    if size <= 0:
        return content
    words = _WORDS * (size // len(_WORDS) + 1)
    at = next((at for at, block in enumerate(content) if block["type"] == "tool_use"), len(content))
    if at and (last := content[at - 1])["type"] == "text":
        return [*content[: at - 1], last | {"text": f"{last['text']} {words[: size - 1]}"}, *content[at:]]
    return [*content[:at], _block(words[:size]), *content[at:]]


def _cut(content: list[Json], tokens: int) -> tuple[list[Json], str | None]:
    """The blocks that fit, and the unfinished JSON of a tool call that did not."""
    for at, block in enumerate(content if tokens else ()):
        size = count_tokens(block)
        if size < tokens and block is not content[-1]:
            tokens -= size
            continue
        text = written(block).encode(errors="replace")[: tokens * BYTES_A_TOKEN].decode(errors="ignore")
        if "input" in block:
            return [*content[:at], block | {"input": {}}], text[:-1]
        return [*content[:at], block | {block["type"]: text} if text else block], None
    return [], None


def events(message: Json, output: Output, pace: Pace) -> Iterator[Event]:
    usage = message["usage"]
    early = {name: count for name, count in usage.items() if name not in _ONLY_AT_THE_END}
    start = message | {name: None for name in _FROM_DELTA if name in message}
    start |= {"content": [], "usage": early | {"output_tokens": 1}}
    yield pace.start, {"type": "message_start", "message": start}
    if output.thinking_tokens:
        yield from _hidden_thinking(message["content"][0], pace.start, pace.send(output.thinking_tokens))
    yield from _visible_blocks(message["content"], output, pace)
    late = {name: count for name, count in usage.items() if name.endswith("_tokens") or name not in early}
    delta = {name: message[name] for name in _FROM_DELTA if name in message}
    end = pace.send(output.tokens)
    yield end, {"type": "message_delta", "delta": delta, "usage": late}
    yield end, {"type": "message_stop"}


def _hidden_thinking(block: Json, start: float, end: float) -> Iterator[Event]:
    yield start, {"type": "content_block_start", "index": 0, "content_block": block | {"signature": ""}}
    for ping in range(int((end - start) / _SECONDS_A_PING) + 1):
        yield start + ping * _SECONDS_A_PING, {"type": "ping"}
    signature = {"type": "signature_delta", "signature": block["signature"]}
    yield end, {"type": "content_block_delta", "index": 0, "delta": signature}
    yield end, {"type": "content_block_stop", "index": 0}


def _visible_blocks(content: list[Json], output: Output, pace: Pace) -> Iterator[Event]:
    texts = [written(block) for block in content]
    if output.unfinished_input is not None:
        texts[-1] = output.unfinished_input
    tokens_a_character = (output.tokens - output.thinking_tokens) / max(1, sum(map(len, texts)))
    size = max(_SHORTEST_PIECE, int((pace.tokens_per_second or 0) * _SECONDS_A_PIECE) * BYTES_A_TOKEN)
    tokens = float(output.thinking_tokens)
    for index in range(bool(output.thinking_tokens), len(content)):
        block, text = content[index], texts[index]
        kind = block.get("type", "")
        is_call = kind.endswith("tool_use")
        empty: Json = block | {"input": {}} if is_call else block | {kind: ""} if text else block
        yield pace.send(tokens), {"type": "content_block_start", "index": index, "content_block": empty}
        for at in range(0, len(text) or is_call, size):
            piece = text[at : at + size]
            tokens += len(piece) * tokens_a_character
            delta = (
                {"type": "input_json_delta", "partial_json": piece}
                if is_call
                else {"type": f"{kind}_delta", kind: piece}
            )
            yield pace.send(tokens), {"type": "content_block_delta", "index": index, "delta": delta}
        if output.unfinished_input is None or index < len(content) - 1:  # the API never closes a call that it cut
            yield pace.send(tokens), {"type": "content_block_stop", "index": index}
