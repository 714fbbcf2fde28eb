"""OpenAI's Responses API, from the server's side, as a relay in front of Claude serves it. It keeps no state."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Iterator

from .chat import ChatCompletions
from .script import Json
from .wire import Rejected, as_sse

_INCOMPLETE = {"max_tokens": "max_output_tokens", "refusal": "content_filter"}


class Responses(ChatCompletions):
    def __init__(self) -> None:
        super().__init__()
        self._numbers = itertools.count()
        self._items: list[Json] = []
        self._written: list[str] | None = None
        """The pieces of the item that is open."""

    def read(self, body: Json) -> Json:
        if body.get("previous_response_id"):
            raise Rejected(400, "previous_response_id is not supported: send the whole history.")
        items = body["input"]
        messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        for message in map(_read_item, [{"role": "user", "content": items}] if isinstance(items, str) else items):
            if messages and "tool_calls" in message and messages[-1]["role"] == "assistant":
                messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
            else:
                messages.append(message)
        chat = {"messages": messages, "max_tokens": body.get("max_output_tokens")}
        chat["tools"] = [{"function": tool} for tool in body.get("tools") or ()]
        if isinstance(body.get("tool_choice"), dict):
            chat["tool_choice"] = {"function": body["tool_choice"]}
        return super().read(body | chat)

    def write(self, message: Json) -> Json:
        blocks = [block for block in message["content"] if block["type"] in ("text", "tool_use")]
        texts = [block["text"] if block["type"] == "text" else json.dumps(block["input"]) for block in blocks]
        items = [_filled(_item(message, at, block), texts[at]) for at, block in enumerate(blocks)]
        return _response(message, items)

    def write_event(self, event: Json) -> Iterator[bytes]:
        match event:
            case {"type": "message_start"}:
                self._message = event["message"]
                yield self._event("created", response=_response(self._message, []))
            case {"type": "content_block_start", "content_block": {"type": "text" | "tool_use"} as block}:
                self._items.append(_item(self._message, len(self._items), block))
                self._written = []
                yield self._item_event("output_item.added", item=self._items[-1])
                if block["type"] == "text":
                    yield self._item_event("content_part.added", content_index=0, part=_text(""))
            case {"delta": {"text": piece}} if self._written is not None:
                self._written.append(piece)
                yield self._item_event("output_text.delta", content_index=0, delta=piece, logprobs=[])
            case {"delta": {"partial_json": piece}} if self._written is not None:
                self._written.append(piece or "{}")
                yield self._item_event("function_call_arguments.delta", delta=piece or "{}")
            case {"type": "content_block_stop"}:
                yield from self._close_item()
            case {"type": "message_delta"}:
                yield from self._close_item()
                usage = self._message["usage"] | event["usage"]
                response = _response(self._message | event["delta"] | {"usage": usage}, self._items)
                yield self._event(response["status"], response=response)
            case {"type": "ping"}:
                yield b": ping\n\n"
            case {"type": "error"}:
                yield b"event: error\n" + as_sse(event)

    def _close_item(self) -> Iterator[bytes]:
        if self._written is not None:
            self._items[-1], self._written = _filled(self._items[-1], "".join(self._written)), None
            yield self._item_event("output_item.done", item=self._items[-1])

    def _item_event(self, name: str, **fields: object) -> bytes:
        return self._event(name, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, name: str, **fields: object) -> bytes:
        event = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{name}\n".encode() + as_sse(event)


def _read_item(item: Json) -> Json:
    """As a message of Chat Completions."""
    if item.get("type") == "function_call":
        return {"role": "assistant", "tool_calls": [{"id": item["call_id"], "function": item}]}
    if item.get("type") == "function_call_output":
        return {"role": "tool", "tool_call_id": item["call_id"], "content": _read_content(item["output"])}
    return {"role": item["role"], "content": _read_content(item["content"])}


def _read_content(content: str | list[Json]) -> str | list[Json]:
    return content if isinstance(content, str) else list(map(_read_part, content))


def _read_part(part: Json) -> Json:
    if part["type"] == "input_image":
        return {"type": "image_url", "image_url": {"url": part.get("image_url") or ""}}
    if "text" not in part:
        return part
    mark = {"cache_control": {"type": "ephemeral"}} if part.get("prompt_cache_breakpoint") else {}
    return {"type": "text", "text": part["text"], **mark}


def _item(message: Json, at: int, block: Json) -> Json:
    item = {"id": f"{message['id']}_{at}", "status": "in_progress"}
    if block["type"] == "text":
        return item | {"type": "message", "role": "assistant", "content": []}
    return item | {"type": "function_call", "call_id": block["id"], "name": block["name"], "arguments": ""}


def _filled(item: Json, written: str) -> Json:
    filling = {"content": [_text(written)]} if item["type"] == "message" else {"arguments": written}
    return item | filling | {"status": "completed"}


def _text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def _response(message: Json, items: list[Json]) -> Json:
    response = {"id": message["id"], "object": "response", "created_at": int(time.time()), "model": message["model"]}
    response |= {"output": items, "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    if message["stop_reason"] is None:
        return response | {"status": "in_progress"}
    if reason := _INCOMPLETE.get(message["stop_reason"]):
        response["incomplete_details"] = {"reason": reason}
    return response | {"status": "incomplete" if reason else "completed", "usage": _usage(message["usage"])}


def _usage(usage: Json) -> Json:
    read, written = usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]
    prompt, output = usage["input_tokens"] + read + written, usage["output_tokens"]
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": usage.get("output_tokens_details", {}).get("thinking_tokens", 0)},
        "total_tokens": prompt + output,
    }
