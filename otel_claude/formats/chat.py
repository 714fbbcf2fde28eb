"""Chat Completions, translated to the Messages shape and back, with what relays in front of Claude add to it."""

from __future__ import annotations

from ..pricing.names import thinks_by_budget
from .encoding import Json, as_count, as_dict, as_list, as_text, loads
from .messages import WRAP_UP_WORDS

_LIMITS = ("max_completion_tokens", "max_tokens")
_AS_THEY_ARE = ("model", "stream", "thinking", "cache_control", "speed", "inference_geo", "output_config")
_USAGE_AS_IT_IS = ("server_tool_use", "speed", "inference_geo", "iterations", "cost", "is_byok", "cost_details")
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_THINKING_BUDGETS = {"minimal": 1024, "low": 1024, "medium": 2048, "high": 4096, "xhigh": 8192, "max": 16_384}
"""What LiteLLM makes of each effort, before 4.6. The API rejects a `max_tokens` that is lowered to the budget."""
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}


def read_request(body: Json) -> Json:
    """The Messages body. It has `max_tokens` only if the request gives a limit."""
    read: Json = {name: body[name] for name in _AS_THEY_ARE if body.get(name) is not None}
    system: list[Json] = []
    messages: list[Json] = []
    previous = None
    for message in map(as_dict, as_list(body.get("messages"))):
        role, blocks = message.get("role"), _blocks(message)
        if role in ("system", "developer") and not messages:
            system += blocks
        elif role == previous == "tool":  # a round's results are one message
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": "user" if role == "tool" else role, "content": blocks})
        previous = role
    read["messages"] = messages
    if system:
        read["system"] = system
    if limits := [body[name] for name in _LIMITS if isinstance(body.get(name), int)]:
        read["max_tokens"] = max(limits)  # relays differ in which of the two wins
    if budget := _thinking_budget(body):
        read.setdefault("thinking", {"type": "enabled", "budget_tokens": budget})
    if body.get("response_format"):
        read["output_format"] = body["response_format"]
    if body.get("tools"):
        read["tools"] = [_tool(as_dict(tool)) for tool in as_list(body["tools"])]
    if body.get("web_search_options") is not None:
        read["tools"] = [*read.get("tools", ()), {"type": "web_search_20250305", "name": "web_search"}]
    match body.get("tool_choice"):
        case {"function": {"name": name}}:
            read["tool_choice"] = {"type": "tool", "name": name}
        case str(choice) if choice in _CHOICES:
            read["tool_choice"] = {"type": _CHOICES[choice]}
    return read


def _thinking_budget(body: Json) -> int:
    reasoning = as_dict(body.get("reasoning"))
    if stated := as_count(reasoning.get("max_tokens")):
        return stated
    effort = body.get("reasoning_effort") or reasoning.get("effort") or (reasoning.get("enabled") and "medium")
    if effort and thinks_by_budget(as_text(body.get("model"))):
        return _THINKING_BUDGETS.get(as_text(effort), 0)
    return 0


def change_request(body: Json, changes: Json) -> Json:
    """A copy of a Chat Completions body, with changes that were made to its Messages form."""
    changed = dict(body)
    if "max_tokens" in changes:
        given = {name: min(body[name], changes["max_tokens"]) for name in _LIMITS if isinstance(body.get(name), int)}
        changed |= given or {"max_tokens": changes["max_tokens"]}  # the name that every relay knows
    if "tool_choice" in changes:
        changed["tool_choice"] = "none"
    if "messages" in changes:
        changed["messages"] = [*body["messages"], {"role": "user", "content": WRAP_UP_WORDS}]
    return changed


def read_reply(body: Json) -> Json:
    choice = _choice(body)
    if body.get("error") and not (choice or body.get("usage")):
        return {"type": "error", "error": body["error"]}
    message = as_dict(choice.get("message"))
    thinking = [{"type": "thinking", "thinking": thought}] if (thought := _thought(message)) else []
    reply = {"content": thinking + _blocks(message), "stop_reason": _stop_reason(choice), "usage": _usage(body)}
    if body.get("error"):
        reply |= {"type": "error", "error": body["error"]}
    return _heading(body) | reply


class Stream:
    """Turns the chunks of a streamed completion into the events of Messages.

    Nothing here says that a block is over, and tool calls may interleave, so all stay open until the reply finishes.
    """

    def __init__(self) -> None:
        self._has_begun = self._has_finished = False
        self._indexes: dict[object, int] = {}
        """The open blocks: the text, the thinking, and each tool call by its ID."""
        self._call_ids: dict[int, str] = {}
        """The latest ID under each call's number. Only a call's first piece has one."""
        self._blocks = 0

    def translate(self, chunk: Json) -> list[Json]:
        if chunk.get("error"):
            return [{"type": "error", "error": chunk["error"]}]
        events: list[Json] = [] if self._has_begun else [{"type": "message_start", "message": _heading(chunk)}]
        self._has_begun = True
        choice = _choice(chunk)
        delta = as_dict(choice.get("delta"))
        if thought := _thought(delta):
            events += self._write("thinking", {"type": "thinking"}, {"type": "thinking_delta", "thinking": thought})
        if text := as_text(delta.get("content")):
            events += self._write("text", {"type": "text"}, {"type": "text_delta", "text": text})
        for call in map(as_dict, as_list(delta.get("tool_calls"))):
            events += self._write_call(call)
        if reason := _stop_reason(choice):
            ending = {"stop_reason": reason, "model": as_text(chunk.get("model")) or None}  # a router's is known late
            events += [*self._close(), {"type": "message_delta", "delta": ending}]
            self._has_finished = True
        if chunk.get("usage") and (self._has_finished or not choice):  # some relays also count as they go
            events.append({"type": "message_delta", "usage": _usage(chunk)})
        return events

    def end(self) -> list[Json]:
        return [*self._close(), {"type": "message_stop"}]

    def _write_call(self, call: Json) -> list[Json]:
        number, function = as_count(call.get("index")), as_dict(call.get("function"))
        call_id = self._call_ids[number] = as_text(call.get("id")) or self._call_ids.get(number, "")
        block: Json = {"type": "tool_use", "id": call_id, "name": function.get("name"), "input": {}}
        piece = {"type": "input_json_delta", "partial_json": as_text(function.get("arguments"))}
        return self._write((number, call_id), block, piece)

    def _write(self, key: object, block: Json, delta: Json) -> list[Json]:
        start: list[Json] = []
        if key not in self._indexes:
            self._indexes[key], self._blocks = self._blocks, self._blocks + 1
            start = [{"type": "content_block_start", "index": self._indexes[key], "content_block": block}]
        return [*start, {"type": "content_block_delta", "index": self._indexes[key], "delta": delta}]

    def _close(self) -> list[Json]:
        indexes, self._indexes = self._indexes.values(), {}
        return [{"type": "content_block_stop", "index": index} for index in indexes]


def _blocks(message: Json) -> list[Json]:
    content = message.get("content")
    if isinstance(content, list):
        blocks = [_part(as_dict(part)) for part in content]
    else:
        blocks = [{"type": "text", "text": content}] if content else []
    if message.get("role") == "tool":
        result = {"type": "tool_result", "tool_use_id": message.get("tool_call_id"), "content": blocks}
        blocks = [result | {"is_error": True} if message.get("is_error") else result]
    blocks += [_call(as_dict(call)) for call in as_list(message.get("tool_calls"))]
    if blocks and message.get("cache_control"):
        blocks[-1] = blocks[-1] | {"cache_control": message["cache_control"]}
    return blocks


def _part(part: Json) -> Json:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            read = {"type": "image", "source": _source(url)}
        case {"type": "file", "file": {"file_data": str(url)}}:
            read = {"type": "document", "source": _source(url)}
        case {"type": "file", "file": {"file_id": file_id}}:
            read = {"type": "document", "source": {"type": "file", "file_id": file_id}}
        case _:
            return part
    return read | {"cache_control": part["cache_control"]} if part.get("cache_control") else read


def _source(url: str) -> Json:
    if not url.startswith("data:"):
        return {"type": "url", "url": url}
    heading, _, data = url.partition(",")
    media_type = heading.removeprefix("data:").partition(";")[0]
    return {"type": "text" if media_type.startswith("text/") else "base64", "media_type": media_type, "data": data}


def _call(call: Json) -> Json:
    function = as_dict(call.get("function"))
    block = {"type": "tool_use", "id": call.get("id"), "name": function.get("name")}
    arguments = function.get("arguments") or {}
    given = loads(arguments) if isinstance(arguments, str) else arguments
    is_cut = given is None and arguments != "null"  # by the output limit
    return block | ({"input": {}, "partial_json": arguments} if is_cut else {"input": given})


def _tool(tool: Json) -> Json:
    if "function" not in tool:
        return tool  # relays pass Anthropic's own tools on
    function = as_dict(tool["function"])
    read = {"name": function.get("name"), "description": function.get("description", "")}
    read["input_schema"] = function.get("parameters")
    mark = tool.get("cache_control") or function.get("cache_control")
    return read | {"cache_control": mark} if mark else read


def _heading(body: Json) -> Json:
    return {"type": "message", "role": "assistant", "id": as_text(body.get("id")), "model": as_text(body.get("model"))}


def _choice(body: Json) -> Json:
    return as_dict(next(iter(as_list(body.get("choices"))), None))


def _thought(message: Json) -> str:
    return as_text(message.get("reasoning_content") or message.get("reasoning"))


def _stop_reason(choice: Json) -> str:
    reason = as_text(choice.get("finish_reason"))
    return _STOP_REASONS.get(reason, reason)


def _usage(body: Json) -> Json:
    """OpenRouter and LiteLLM each have their own names for a write."""
    usage = as_dict(body.get("usage"))
    details = as_dict(usage.get("prompt_tokens_details"))
    read = as_count(details.get("cached_tokens") or usage.get("cache_read_input_tokens"))
    written = as_count(
        details.get("cache_write_tokens")
        or details.get("cache_creation_tokens")
        or usage.get("cache_creation_input_tokens")
    )
    thinking = as_count(as_dict(usage.get("completion_tokens_details")).get("reasoning_tokens"))
    return {
        "input_tokens": _fresh_tokens(usage, read, written),
        "output_tokens": as_count(usage.get("completion_tokens")),
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
        "cache_creation": details.get("cache_creation_token_details"),
        "output_tokens_details": {"thinking_tokens": thinking},
        **{name: usage[name] for name in _USAGE_AS_IT_IS if name in usage},
    }


def _fresh_tokens(usage: Json, read: int, written: int) -> int:
    """`prompt_tokens` should include what was cached. Where a relay leaves that out, the sums show it."""
    prompt = as_count(usage.get("prompt_tokens"))
    beside = as_count(usage.get("total_tokens")) - prompt - as_count(usage.get("completion_tokens"))
    if read > prompt or beside == read + written:
        return prompt
    if read + written > prompt or beside == written:
        return prompt - read
    return prompt - read - written
