"""A message as the events of a stream, each with the time at which it has been written."""

from __future__ import annotations

from collections.abc import Iterator

from .billing import BYTES_A_TOKEN, Pace
from .model import Output, written
from .script import Json

Event = tuple[float, Json]

_SHORTEST_PIECE = 16
_SECONDS_A_PIECE = 0.02  # a faster stream has longer deltas, not more of them
_SECONDS_A_PING = 1.0
_FROM_DELTA = ("stop_reason", "stop_sequence", "stop_details")
_ONLY_AT_THE_END = ("iterations", "server_tool_use", "output_tokens_details")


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
