"""How to make a loop's last turn answer in plain text."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..formats.encoding import Json, as_dict
from ..formats.messages import WRAP_UP_WORDS, Request
from ..formats.prompt import as_blocks
from ..pricing.names import binds_thinking

if TYPE_CHECKING:
    from ..call import Turn


def changes(turn: Turn, request: Request) -> Json:
    """The fields to replace. The turn's first request decides how, since one that resumes it must be like it.

    `tool_choice: none` is sure to work. But a thread or a resumed turn rejects a change to it, and a cached history
    would be written again, so there we ask in words. Those are missing from the caller's own history, so they may
    not come before thinking that is bound to its prompt.
    """
    first, prompt = turn.request or request, turn.prompt
    if first.has_resumption_token:
        return {}
    ends_with_reply = not first.messages or as_dict(first.messages[-1]).get("role") == "assistant"
    prefers_words = bool(prompt.transcript.breakpoints or prompt.head.automatic_ttl) and not binds_thinking(first.model)
    if first.thread is None and not prompt.head.toolset.names:
        return {}
    if first.thread is None and (ends_with_reply or first.forces_tool or not prefers_words):
        return {"tool_choice": {"type": "none"}}
    if ends_with_reply:  # no words may come between a paused turn and its end
        return {}
    asked = len(first.messages)
    return {"messages": [*_with_words(request.messages[:asked]), *request.messages[asked:]]}


def _with_words(messages: list[Any]) -> list[Any]:
    """The user's own lists stay untouched."""
    words, last = {"type": "text", "text": WRAP_UP_WORDS}, as_dict(messages[-1])
    if last.get("role") != "user":
        return [*messages, {"role": "user", "content": [words]}]
    return [*messages[:-1], {**last, "content": [*as_blocks(last.get("content")), words]}]
