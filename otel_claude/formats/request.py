"""What a request asks for."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from .encoding import Json, as_count, as_dict, as_list, as_text

SMALLEST_REPLY = 256
"""Twice the median reply. With room for less, a call is refused."""
_WHEN_UNSTATED, _LONGEST_REPLY = 32_000, 128_000
_SERVER_STATE = ("mcp_servers", "container", "thread", "fallback_credit_token")
_RUN_BY_CLIENT = ("custom", "bash", "browser", "computer", "memory", "text_editor", "wait")
_SELDOM_SET = frozenset(
    {"thinking", "tool_choice", "speed", "inference_geo", "fallbacks", "resumption", "metadata", *_SERVER_STATE}
)
WRAP_UP_WORDS = "Stop using tools now. Answer in plain text with what you have, and say what is left undone."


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
