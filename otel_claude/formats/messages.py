"""The Messages format: what a request asks for, and what its reply holds and was billed for.

Anything unknown or malformed is skipped. The other formats are translated into this one.
"""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import Struct

from . import schema
from .encoding import Json, as_count, as_dict, as_list, as_text, decode, encode, encode_sorted, field, utf8_size

SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
SMALLEST_REPLY = 256
"""Twice the median reply. With room for less, a call is refused."""
_WHEN_UNSTATED, _LONGEST_REPLY = 32_000, 128_000
_SERVER_STATE = ("mcp_servers", "container", "thread", "fallback_credit_token")
_RUN_BY_CLIENT = ("custom", "bash", "browser", "computer", "memory", "text_editor", "wait")
_SELDOM_SET = frozenset(
    {"thinking", "tool_choice", "speed", "inference_geo", "fallbacks", "resumption", "metadata", *_SERVER_STATE}
)
WRAP_UP_WORDS = "Stop using tools now. Answer in plain text with what you have, and say what is left undone."
_FREE_REFUSALS = (None, "cyber", "cryptanalysis", "general_harms")
_TIMEOUT = "timeout_error"


# The request


class Hop(Struct, frozen=True):
    """A model that the server may fall back to. No `model` means that the server chooses."""

    model: str | None
    max_tokens: int | None
    fast: bool


class Advisor(Struct, frozen=True):
    """A tool that has another model read the prompt. A limit of 0 is one that the request does not give."""

    model: str
    max_uses: int
    max_tokens: int
    is_cached: bool


class Request(Struct, frozen=True):
    model: str
    max_tokens: int
    fewest_tokens: int
    """How far `max_tokens` may be lowered."""
    messages: list[Any]
    is_repeatable: bool = True
    """Whether sending it twice does nothing twice on the server, but bill it."""
    thinking_budget: int = 0
    """The largest, fallbacks included."""
    forces_tool: bool = False
    forced_name: str | None = None
    fast: bool = False
    geo: str = ""
    fallbacks: tuple[Hop, ...] = ()
    thread: Json | None = None
    advisor: Advisor | None = None
    has_resumption_token: bool = False
    user_id: str = ""


NO_REQUEST = Request("", _LONGEST_REPLY, _LONGEST_REPLY, [], is_repeatable=False)


def read_request(body: Json) -> Request:
    get = body.get
    model, stated, messages = get("model"), get("max_tokens"), get("messages")
    max_tokens = stated if isinstance(stated, int) and stated >= 0 else _WHEN_UNSTATED
    model, messages = model if isinstance(model, str) else "", messages if isinstance(messages, list) else []
    has_server_tools = "tools" in body and _has_server_tools(as_list(body["tools"]))
    if _SELDOM_SET.isdisjoint(body) and not has_server_tools:
        return Request(model, max_tokens, min(max_tokens, SMALLEST_REPLY), messages)
    choice, thread, fast = as_dict(get("tool_choice")), get("thread"), get("speed") == "fast"
    thinking_budget = max(map(_thinking_budget, [body, *as_list(get("fallbacks"))]))
    return Request(
        model,
        max_tokens,
        min(max_tokens, max(SMALLEST_REPLY, thinking_budget + 1)),
        messages,
        is_repeatable=not (has_server_tools or any(map(get, _SERVER_STATE))),
        thinking_budget=thinking_budget,
        forces_tool=choice.get("type") in ("tool", "any"),
        forced_name=as_text(choice.get("name")) if choice.get("type") == "tool" else None,
        fast=fast,
        geo=as_text(get("inference_geo")),
        fallbacks=_hops(body["fallbacks"], fast) if get("fallbacks") else (),
        thread=thread if isinstance(thread, dict) else None,
        advisor=_advisor(body["tools"]) if has_server_tools else None,
        has_resumption_token=bool(as_dict(get("resumption")).get("token")),
        user_id=as_text(as_dict(get("metadata")).get("user_id")),
    )


def unread_request(body: Json) -> Request:
    """For one that we cannot read, which is then sent with its whole `max_tokens` or not at all."""
    most = as_count(body.get("max_tokens")) or _LONGEST_REPLY
    return Request(as_text(body.get("model")), most, most, as_list(body.get("messages")), is_repeatable=False)


def _has_server_tools(tools: list[Any]) -> bool:
    """A kind of tool that we do not know counts as one."""
    for tool in tools:
        kind = tool.get("type") if isinstance(tool, dict) else None
        if kind is not None and not as_text(kind).startswith(_RUN_BY_CLIENT):
            return True
    return False


def _advisor(tools: list[Any]) -> Advisor | None:
    for tool in map(as_dict, tools):
        if as_text(tool.get("type")).startswith("advisor_"):
            uses, tokens = as_count(tool.get("max_uses")), as_count(tool.get("max_tokens"))
            return Advisor(as_text(tool.get("model")), uses, tokens, bool(tool.get("caching")))
    return None


def _thinking_budget(attempt: object) -> int:
    return as_count(as_dict(as_dict(attempt).get("thinking")).get("budget_tokens"))


def _hops(fallbacks: object, fast: bool) -> tuple[Hop, ...]:
    """A fallback that leaves out `speed` has the request's. One that sets it to null is standard."""
    if not isinstance(fallbacks, list):
        return (Hop(None, None, fast),)
    return tuple(
        Hop(
            as_text(hop.get("model")),
            as_count(hop.get("max_tokens")) or None,
            hop["speed"] == "fast" if "speed" in hop else fast,
        )
        for hop in map(as_dict, fallbacks)
    )


# The reply


class Usage(Struct, frozen=True, gc=False):
    """Tokens billed at one model."""

    model: str
    """Empty for the reply's own model."""
    prompt: int
    """The sum of the next three."""
    input: int
    cache_read: int
    cache_write: int
    output: int
    written_5m: int = 0
    written_1h: int = 0
    kind: str = ""
    """Its type among `usage.iterations`, such as `compaction`."""


class ToolUse(Struct, frozen=True):
    id: str
    name: str
    input: Any
    on_server: bool
    signature: int
    size: int
    """Bytes of its input as JSON."""


class ServerResult(Struct, frozen=True):
    id: str
    failed: bool


class Reply(Struct, frozen=True):
    source: Json | bytes
    id: str
    model: str
    stop_reason: str
    is_resumable: bool
    usages: tuple[Usage, ...]
    context: Usage | None
    """The pass whose prompt the next turn builds on, if the usage shows it."""
    reasoning: int
    searches: int
    fast: bool
    us_only: bool
    uses: list[ToolUse]
    server_results: list[ServerResult]
    ends_in_tool_use: bool
    complete: bool
    """Whether the final usage arrived."""
    measured: bool
    """Whether its own counts can be billed as they are."""
    error: str | None
    cache_miss_reason: str = ""
    """The API's own diagnosis, where the request asked for one."""
    thinking_size: int = 0
    text: str = ""
    stated_usd: float = 0
    """What a relay says that it billed."""
    is_fee_only: bool = False
    """Whether the model's own price comes on top of that."""

    @property
    def message(self) -> Json:
        """Everything in it, which is seldom needed."""
        return decode(self.source) if isinstance(self.source, bytes) else self.source

    def output(self) -> tuple[int, bool]:
        """The bytes that the model wrote, and whether any of it is an answer and not only thinking."""
        content = as_list(self.message.get("content"))
        has_answer = any(block.get("text") or block.get("input") for block in map(as_dict, content))
        return len(encode(content)) if content else 0, has_answer


def read_body(body: bytes) -> Reply:
    """A reply that came as one JSON document."""
    try:
        return _reply(schema.decode(body), body, True, None)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        message = decode(body)
        return read_reply(message, complete=bool(message))


def read_reply(message: Json, complete: bool = True, error: str | None = None) -> Reply:
    return _reply(schema.salvage(message, schema.Message), message, complete, error)


def read_tool_use(block: object) -> ToolUse:
    return tool_use(as_text(field(block, "id")), as_text(field(block, "name")), field(block, "input"))


def tool_use(call_id: str, name: str, given: Any, on_server: bool = False) -> ToolUse:
    """Two calls with the same name and input have the same signature, whatever the order of their keys."""
    tool_input = given or {}
    encoded = encode_sorted(tool_input)
    return ToolUse(call_id, name, tool_input, on_server, hash((name, encoded)), len(encoded))


def read_usage(usage: Json) -> Usage:
    return _usage(schema.salvage(usage, schema.Usage))


def error_type(error: object) -> str:
    if as_dict(error).get("code") in (504, 524):
        return _TIMEOUT
    kind = as_text(as_dict(error).get("type"))
    return kind if kind.isidentifier() else "api_error"  # a relay's free text could quote the prompt


def _reply(message: schema.Message, source: Json | bytes, complete: bool, error: str | None) -> Reply:
    uses, server_results, texts, kind, thinking_size = [], [], [], "", 0
    for block in message.content:
        kind = block.type
        if kind == "tool_use" or kind in SERVER_CALLS:
            uses.append(tool_use(block.id, block.name, block.input, kind != "tool_use"))
        elif kind == "text":
            texts.append(block.text)
        elif kind == "thinking":
            thinking_size += utf8_size(block.thinking)
        elif kind.endswith("_tool_result"):
            server_results.append(ServerResult(block.tool_use_id, _server_call_failed(block)))
    usage = message.usage
    total = _usage(usage)
    # With server tools the total sums several passes over the prompt, and says nothing of its size.
    usages: tuple[Usage, ...] = (total,)
    context = total if total.prompt and not server_results else None
    if usage.iterations:  # the total leaves out compaction, advisors and declined fallbacks
        passes = tuple(_usage(entry, entry.type) for entry in usage.iterations)
        if any(one.prompt for one in passes):
            usages = passes
            context = next((one for one in reversed(passes) if one.kind in ("message", "fallback_message")), None)
    last, details, server_use = usages[-1], usage.output_tokens_details, usage.server_tool_use
    has_counts = last.prompt > 0 and (last.output > 0 or all(block.type == "fallback" for block in message.content))
    if complete and (message.stop_reason == "refusal" or len(usages) > 1):
        usages = _without_free_refusals(message, usages)
    if context is not None and context not in usages:
        context = None
    miss = as_dict(message.diagnostics).get("cache_miss_reason") if message.diagnostics else None
    if message.type == "error":
        error = error_type(message.error)
    # An error with no sign of a reply is a rejection, whatever the status. After a timeout the model may be writing.
    is_rejected = error not in (None, _TIMEOUT) and not (message.id or message.content or last.prompt or last.output)
    stated_usd, is_fee_only = _stated_cost(usage) if complete and (usage.cost or usage.is_byok) else (0, False)
    return Reply(
        source,
        message.id,
        message.model,
        message.stop_reason or "",
        message.stop_details is not None and bool(message.stop_details.get("resumption")),
        usages,
        context,
        details.thinking_tokens if details else 0,
        server_use.web_search_requests if server_use else 0,
        usage.speed == "fast",
        usage.inference_geo == "us",
        uses,
        server_results,
        kind == "tool_use",
        complete and not is_rejected,
        (complete and (has_counts or usages[-1] is not last)) or is_rejected or _ran_no_model(message, last),
        error,
        as_text(as_dict(miss).get("type")) if miss else "",
        thinking_size,
        "".join(texts),
        stated_usd,
        is_fee_only,
    )


def _stated_cost(usage: schema.Usage) -> tuple[float, bool]:
    """With the caller's own key behind it, a relay's `cost` is only its fee."""
    cost = _as_dollars(usage.cost)
    if not usage.is_byok:
        return cost, False
    upstream = _as_dollars(as_dict(usage.cost_details).get("upstream_inference_cost"))
    return cost + upstream, not upstream


def _as_dollars(value: object) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e6:
        return value
    return 0


def _without_free_refusals(message: schema.Message, usages: tuple[Usage, ...]) -> tuple[Usage, ...]:
    """A model that refuses before any output is not paid, for most categories of refusal."""
    handovers = [as_dict(block.trigger) for block in message.content if block.type == "fallback"]
    refusals = dict(enumerate(handovers)) if len(handovers) == len(usages) - 1 else {}
    if message.stop_reason == "refusal" and len(handovers) == len(message.content):
        refusals[len(usages) - 1] = message.stop_details or {}
    return tuple(
        Usage(usage.model, 0, 0, 0, 0, 0)
        if at in refusals and not usage.output and refusals[at].get("category") in _FREE_REFUSALS
        else usage
        for at, usage in enumerate(usages)
    )


def _ran_no_model(message: schema.Message, usage: Usage) -> bool:
    """While the model's code calls one tool after another, the API passes each call on and bills nothing."""
    if usage.prompt or usage.output or message.stop_reason != "tool_use" or not message.content:
        return False
    return all(as_text(as_dict(block.caller).get("type")).startswith("code_execution") for block in message.content)


def _usage(usage: schema.Usage, kind: str = "") -> Usage:
    split, written = usage.cache_creation, usage.cache_creation_input_tokens
    short, long = (split.ephemeral_5m_input_tokens, split.ephemeral_1h_input_tokens) if split else (0, 0)
    if written is None:
        written = short + long
    fresh, read = usage.input_tokens, usage.cache_read_input_tokens or 0
    prompt = fresh + read + written
    return Usage(usage.model or "", prompt, fresh, read, written, usage.output_tokens, short, long, kind)


def _server_call_failed(block: schema.Block) -> bool:
    content = as_dict(block.content)
    return bool(block.is_error or as_text(content.get("type")).endswith("_error") or content.get("return_code"))


NO_REPLY = read_reply({}, complete=False)
