"""OpenAI's Responses API, as relays in front of Claude serve it. It is read by way of Chat Completions."""

from __future__ import annotations

from . import chat
from .encoding import Json, as_dict, as_list, as_text
from .messages import WRAP_UP_WORDS

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_ENDINGS = ("response.completed", "response.done", "response.incomplete", "response.failed")
_TEXTS = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "content",
    "response.reasoning.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
}
_ARGUMENTS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
_FINISH_REASONS = {"max_output_tokens": "length", "content_filter": "content_filter"}
_USAGE_NAMES = {
    "input_tokens": "prompt_tokens",
    "output_tokens": "completion_tokens",
    "input_tokens_details": "prompt_tokens_details",
    "output_tokens_details": "completion_tokens_details",
}


def read_request(body: Json) -> Json:
    """The Messages body. It has `max_tokens` only if the request gives a limit."""
    messages = [{"role": "system", "content": body.get("instructions")}, *_messages(body.get("input"))]
    choice = body.get("tool_choice")
    read = chat.read_request(
        body
        | {
            "messages": messages,
            "max_tokens": body.get("max_output_tokens"),
            "tools": [_tool(as_dict(tool)) for tool in as_list(body.get("tools"))],
            "tool_choice": {"function": choice} if isinstance(choice, dict) else choice,
            "response_format": as_dict(body.get("text")).get("format"),
        }
    )
    if previous := body.get("previous_response_id"):
        read["thread"] = {"type": "continue", "previous_message_id": previous}
    return read


def change_request(body: Json, changes: Json) -> Json:
    """A copy of a Responses body, with changes that were made to its Messages form."""
    changed = dict(body)
    if "max_tokens" in changes:
        changed["max_output_tokens"] = changes["max_tokens"]
    if "messages" in changes and isinstance(body.get("input"), list):
        changed["input"] = [*body["input"], {"role": "user", "content": WRAP_UP_WORDS}]
    elif "tool_choice" in changes or "messages" in changes:
        changed["tool_choice"] = "none"
    return changed


def read_reply(body: Json) -> Json:
    if body.get("status") in ("queued", "in_progress"):  # in the background, where we never see its usage
        return {}
    return chat.read_reply(_completion(body))


class Stream(chat.Stream):
    """Turns the events of a streamed response into those of Messages.

    Text and arguments come in pieces, and again whole at the end. Some relays send only the whole.
    """

    def __init__(self) -> None:
        super().__init__()
        self._heading: Json = {}
        self._has_text = False
        self._calls: dict[object, str] = {}
        """Each call's ID, by its item's ID and by its place in the output."""
        self._with_arguments: set[str] = set()

    def translate(self, chunk: Json) -> list[Json]:
        if self._has_text and chunk.get("type") == "response.output_text.delta":  # nearly every event
            return self._write("text", {"type": "text"}, {"type": "text_delta", "text": chunk.get("delta")})
        kind, response = as_text(chunk.get("type")), as_dict(chunk.get("response"))
        if kind in _ENDINGS:
            return self._finish(_completion(response))
        if kind == "error" or chunk.get("error"):
            return super().translate({"error": chunk.get("error") or chunk})
        if response:  # passed on with the first output, since a rejection can still follow
            self._heading = {"id": response.get("id"), "model": response.get("model")}
        delta = self._delta(kind, chunk)
        return super().translate(self._heading | {"choices": [{"delta": delta}]}) if delta else []

    def _delta(self, kind: str, event: Json) -> Json:
        item, piece, place = as_dict(event.get("item")), as_text(event.get("delta")), str(event.get("output_index"))
        if kind in _TEXTS and piece:
            self._has_text |= _TEXTS[kind] == "content"
            return {_TEXTS[kind]: piece}
        if kind in _ARGUMENTS and piece:
            call_id = self._calls.get(as_text(event.get("item_id")) or place) or self._calls.get(place, "")
            self._with_arguments.add(call_id)
            return {"tool_calls": [{"id": call_id, "function": {"arguments": piece}}]}
        if kind == "response.output_item.added" and item.get("type") in _CALLS:
            call_id = self._calls[place] = self._calls[as_text(item.get("id"))] = _call(item)["id"]
            return {"tool_calls": [{"id": call_id, "function": {"name": item.get("name")}}]}
        if kind == "response.output_item.done" and item.get("type") in _CALLS:
            return {"tool_calls": self._unsent([_call(item)])}
        if kind == "response.output_item.added":
            return {"role": "assistant"}
        return {}

    def _unsent(self, calls: list[Json]) -> list[Json]:
        unsent = [call for call in calls if call["id"] not in self._with_arguments]
        self._with_arguments.update(call["id"] for call in unsent)
        return unsent

    def _finish(self, completion: Json) -> list[Json]:
        error = completion.pop("error")
        if not completion["choices"]:
            return super().translate({"error": error})
        (choice,) = completion["choices"]
        whole = choice["message"]
        choice["delta"] = {"tool_calls": self._unsent(whole["tool_calls"])}
        if not self._has_text:
            choice["delta"]["content"] = "".join(as_text(part.get("text")) for part in whole["content"])
        if self._calls and choice["finish_reason"] == "stop":
            choice["finish_reason"] = "tool_calls"
        events = super().translate(completion)
        return events + (super().translate({"error": error}) if error else self.end())


def _completion(response: Json) -> Json:
    usage = {_USAGE_NAMES.get(name, name): count for name, count in as_dict(response.get("usage")).items()}
    output, error = list(map(as_dict, as_list(response.get("output")))), response.get("error")
    if error and not (output or usage.get("prompt_tokens")):
        return {"error": error, "choices": []}
    texts = [part for item in output if item.get("type") == "message" for part in _parts(item.get("content"))]
    message = {
        "content": [part for part in texts if part.get("text")],
        "reasoning": "".join(_thought(item) for item in output if item.get("type") == "reasoning"),
        "tool_calls": [_call(item) for item in output if item.get("type") in _CALLS],
    }
    reason = _FINISH_REASONS.get(as_text(as_dict(response.get("incomplete_details")).get("reason")))
    if reason is None and response.get("status") == "incomplete":
        reason = "length"
    choice = {"message": message, "finish_reason": reason or ("tool_calls" if message["tool_calls"] else "stop")}
    return {
        "id": response.get("id"),
        "model": response.get("model"),
        "choices": [choice],
        "usage": usage,
        "error": error,
    }


def _messages(items: object) -> list[Json]:
    """All that the model wrote in one turn is one message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Json] = []
    for message in map(_message, map(as_dict, as_list(items))):
        if messages and messages[-1]["role"] == message["role"] == "assistant":
            messages[-1]["content"] += message["content"]
            messages[-1].setdefault("tool_calls", []).extend(message.get("tool_calls", ()))
        else:
            messages.append(message)
    return messages


def _message(item: Json) -> Json:
    kind = item.get("type")
    if kind in _CALLS:
        return {"role": "assistant", "content": [], "tool_calls": [_call(item)]}
    if kind in _RESULTS:
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": _parts(item.get("output"))}
    if kind == "reasoning":
        thinking = {"type": "thinking", "thinking": _thought(item), "signature": item.get("encrypted_content")}
        return {"role": "assistant", "content": [thinking]}
    if "role" in item:
        return {"role": item["role"], "content": _parts(item.get("content"))}
    return {"role": "user" if as_text(kind).endswith("_output") else "assistant", "content": [item]}


def _parts(content: object) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return [_part(as_dict(part)) for part in as_list(content)]


def _part(part: Json) -> Json:
    read: Json
    match part:
        case {"text": text} | {"refusal": text}:
            read = {"type": "text", "text": text}
        case {"type": "input_image"}:
            read = {"type": "image_url", "image_url": as_text(part.get("image_url"))}
        case {"type": "input_file"}:
            read = {"type": "file", "file": {"file_data": as_text(part.get("file_data") or part.get("file_url"))}}
        case _:
            return part
    mark = part.get("cache_control") or (part.get("prompt_cache_breakpoint") and {"type": "ephemeral"})
    return read | {"cache_control": mark} if mark else read


def _thought(item: Json) -> str:
    return "".join(as_text(part.get("text")) for part in _parts(item.get("content") or item.get("summary")))


def _call(item: Json) -> Json:
    function = {"name": item.get("name"), "arguments": item.get("arguments") or item.get("input")}
    return {"id": as_text(item.get("call_id") or item.get("id")), "function": function}


def _tool(tool: Json) -> Json:
    return {"function": tool} if tool.get("type") == "function" else tool
