"""Bedrock's Converse, translated to the Messages shape and back. Bodies are as on the wire, with media in base64."""

from __future__ import annotations

from collections.abc import Callable

from .encoding import Json, as_dict, as_list, as_text, encode
from .messages import WRAP_UP_WORDS

_STOP_REASONS = {"guardrail_intervened": "refusal", "content_filtered": "refusal"}


def read_request(body: Json) -> Json:
    """The Messages body. Its model is in the path, and it has `max_tokens` only if the request gives a limit."""
    read = dict(as_dict(body.get("additionalModelRequestFields")))  # such as `thinking`, in Anthropic's own shape
    read["messages"] = [
        {"role": message.get("role"), "content": _marked(message.get("content"), _block)}
        for message in map(as_dict, as_list(body.get("messages")))
    ]
    if "maxTokens" in (settings := as_dict(body.get("inferenceConfig"))):
        read["max_tokens"] = settings["maxTokens"]
    if body.get("system"):
        read["system"] = _marked(body["system"], _block)
    if body.get("outputConfig"):
        read["output_format"] = body["outputConfig"]
    if tools := as_dict(body.get("toolConfig")):
        read["tools"] = _marked(tools.get("tools"), _tool) + as_list(read.get("tools"))
        for kind, details in as_dict(tools.get("toolChoice")).items():
            read["tool_choice"] = {**as_dict(details), "type": kind}
    return read


def change_request(body: Json, changes: Json) -> Json:
    """A copy of a Converse body, with changes that were made to its Messages form."""
    changed = dict(body)
    extra = as_dict(body.get("additionalModelRequestFields"))
    if "max_tokens" in changes:
        changed["inferenceConfig"] = as_dict(body.get("inferenceConfig")) | {"maxTokens": changes["max_tokens"]}
        if "max_tokens" in extra:
            changed["additionalModelRequestFields"] = extra | {"max_tokens": changes["max_tokens"]}
    # Converse has no `none`, and rejects results without their tools, so a wrap-up is always in words.
    if "tool_choice" in changes or "messages" in changes:
        if "toolConfig" in body:
            changed["toolConfig"] = {name: value for name, value in body["toolConfig"].items() if name != "toolChoice"}
        *earlier, last = body["messages"]
        words = {"text": WRAP_UP_WORDS}
        if last["role"] == "user":
            changed["messages"] = [*earlier, last | {"content": [*last["content"], words]}]
        else:
            changed["messages"] = [*earlier, last, {"role": "user", "content": [words]}]
    return changed


def read_reply(body: Json) -> Json:
    content = _marked(as_dict(as_dict(body.get("output")).get("message")).get("content"), _block)
    reply = {"type": "message", "role": "assistant", "content": content}
    return reply | {"stop_reason": _stop_reason(body), "usage": _usage(body)}


def read_event(name: str, event: Json) -> list[Json]:
    """An event of ConverseStream, as those of Messages. Only a tool call's block is announced."""
    index = event.get("contentBlockIndex", 0)
    match name:
        case "contentBlockDelta":
            return [
                {"type": "content_block_delta", "index": index, "delta": one} for one in _deltas(event.get("delta"))
            ]
        case "contentBlockStart" if "toolUse" in as_dict(event.get("start")):
            return [{"type": "content_block_start", "index": index, "content_block": _block(event["start"])}]
        case "contentBlockStop":
            return [{"type": "content_block_stop", "index": index}]
        case "messageStart":
            return [{"type": "message_start", "message": {"type": "message", "role": "assistant"}}]
        case "messageStop":
            return [{"type": "message_delta", "delta": {"stop_reason": _stop_reason(event)}}]
        case "metadata":  # the last event, and the only one with usage
            return [{"type": "message_delta", "usage": _usage(event)}, {"type": "message_stop"}]
    return []


def _deltas(delta: object) -> list[Json]:
    match delta:
        case {"text": text}:
            return [{"type": "text_delta", "text": text}]
        case {"toolUse": {"input": piece}}:
            return [{"type": "input_json_delta", "partial_json": piece}]
        case {"reasoningContent": {"signature": signature}}:  # it comes alone where the thinking is hidden
            return [{"type": "thinking_delta"}, {"type": "signature_delta", "signature": signature}]
        case {"reasoningContent": {"text": text}}:
            return [{"type": "thinking_delta", "thinking": text}]
    return []


def _marked(parts: object, read: Callable[[Json], Json]) -> list[Json]:
    """A cache point becomes `cache_control` on the block before it."""
    blocks: list[Json] = []
    for part in map(as_dict, as_list(parts)):
        if "cachePoint" not in part:
            blocks.append(read(part))
        elif blocks:
            blocks[-1]["cache_control"] = as_dict(part["cachePoint"]) | {"type": "ephemeral"}
    return blocks


def _tool(tool: Json) -> Json:
    if "toolSpec" not in tool:
        return {"type": "system_tool", **as_dict(tool.get("systemTool"))}
    spec = as_dict(tool["toolSpec"])
    schema = as_dict(spec.get("inputSchema")).get("json")
    return {"name": spec.get("name"), "description": spec.get("description", ""), "input_schema": schema}


def _block(block: Json) -> Json:
    """The usual three are found without patterns, which are slow for a long history."""
    if "text" in block:
        return {"type": "text", "text": block["text"]}
    if isinstance(call := block.get("toolUse"), dict):
        kind = "server_tool_use" if call.get("type") == "server_tool_use" else "tool_use"
        return {"type": kind, "id": call.get("toolUseId"), "name": call.get("name"), "input": call.get("input", {})}
    if isinstance(result := block.get("toolResult"), dict):
        read = {"type": "tool_result", "tool_use_id": result.get("toolUseId")}
        read["content"] = _marked(result.get("content"), _block)
        return read | {"is_error": True} if result.get("status") == "error" else read
    match block:
        case {"guardContent": {"text": {"text": text}}}:
            return {"type": "text", "text": text}
        case {"json": value}:
            return {"type": "text", "text": encode(value).decode()}
        case {"reasoningContent": {"reasoningText": {**thought}}}:
            return {"type": "thinking", "thinking": thought.get("text"), "signature": thought.get("signature")}
        case {"reasoningContent": {"redactedContent": data}}:
            return {"type": "redacted_thinking", "data": data}
        case {"image": dict(media)} | {"guardContent": {"image": dict(media)}}:
            return {"type": "image", "source": _source(media, f"image/{media.get('format')}")}
        case {"document": dict(media)}:
            return {
                "type": "document",
                "source": _source(media, "application/pdf" if media.get("format") == "pdf" else ""),
            }
    return {**block, "type": next(iter(block), "")}


def _source(media: Json, media_type: str) -> Json:
    """Without a `media_type` it is a document that the model reads as text, so its size says what it costs."""
    source = as_dict(media.get("source"))
    if "s3Location" in source:
        return {"type": "url", "url": as_dict(source["s3Location"]).get("uri")}
    if "content" in source:
        return {"type": "content", "content": _marked(source["content"], _block)}
    if media_type and "bytes" in source:
        return {"type": "base64", "media_type": media_type, "data": source["bytes"]}
    return {"type": "text", "data": source.get("text") or source.get("bytes")}


def _stop_reason(body: Json) -> str:
    reason = as_text(body.get("stopReason"))
    return _STOP_REASONS.get(reason, reason)


def _usage(body: Json) -> Json:
    usage = as_dict(body.get("usage"))
    details = map(as_dict, as_list(usage.get("cacheDetails")))
    return {
        "input_tokens": usage.get("inputTokens", 0),
        "output_tokens": usage.get("outputTokens", 0),
        "cache_read_input_tokens": usage.get("cacheReadInputTokens"),
        "cache_creation_input_tokens": usage.get("cacheWriteInputTokens"),
        "cache_creation": {f"ephemeral_{one.get('ttl')}_input_tokens": one.get("inputTokens") for one in details},
    }
