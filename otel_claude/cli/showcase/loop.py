"""The usual hand-written tool loop, on a real SDK client whose API follows a script."""

from __future__ import annotations

import itertools
import json
import random
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from anthropic import Anthropic
from anthropic.types import Message

from ...testing import FakeClaude, Reply
from ...testing.script import Block, Step
from ...tools.dispatch import run_tools
from . import shop

OPUS, SONNET, HAIKU = "claude-opus-4-8", "claude-sonnet-4-6", "claude-haiku-4-5"
_INSTRUCTION = "Be brief, be kind, and check an order before you promise anything about it. "
_TOKENS_AN_INSTRUCTION = 19

# One API for all, so that conversations share its prompt cache. Each names its script in its metadata.
_scripts: dict[str, Iterator[Step]] = {}
_api = FakeClaude(
    lambda request: next(_scripts[request.body["metadata"]["user_id"]]),
    keep_requests=False,
    headers={"anthropic-ratelimit-requests-limit": "1000", "anthropic-ratelimit-requests-remaining": "940"},
)


def says(*content: Block, **more: Any) -> Reply:
    """A reply, much sooner than a model's so that the demo is short."""
    usual: dict[str, Any] = {"delay": 0.06 * random.lognormvariate(0, 0.3), "output_tokens": random.randint(80, 240)}
    return Reply(content, **usual | more)


def one_by_one(reply: Message, functions: shop.Functions) -> list[Any]:
    """Runs the tools with no help from the library, which then has only the traffic to time them by."""
    return [
        {"type": "tool_result", "tool_use_id": call.id, "content": json.dumps(functions[call.name](**call.input))}
        for call in reply.content
        if call.type == "tool_use"
    ]


def converse(
    script: Sequence[Step],
    model: str,
    *,
    system_tokens: int = 1500,
    max_tokens: int = 1024,
    cached: bool = False,
    tells_the_time: bool = False,
    streamed: bool = False,
    functions: shop.Functions = shop.FUNCTIONS,
    dispatch: Callable[[Message, shop.Functions], list[Any]] = run_tools,
) -> str:
    """Until a reply asks for no tools, or `dispatch` gives no results."""
    messages: list[Any] = [{"role": "user", "content": "Please take care of this."}]
    request: dict[str, Any] = {
        "model": model,
        "max_tokens": max_tokens,
        "tools": shop.definitions(functions),
        "messages": messages,
    }
    with _playing(script) as user_id, _api.client() as client:
        while True:
            request |= {"system": [_system(system_tokens, cached, tells_the_time)], "metadata": {"user_id": user_id}}
            reply = _ask(client, request, streamed)
            results = dispatch(reply, functions)
            if not results:
                return "".join(block.text for block in reply.content if block.type == "text")
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


@contextmanager
def _playing(script: Sequence[Step]) -> Iterator[str]:
    user_id = uuid.uuid4().hex
    _scripts[user_id] = itertools.chain(script, itertools.repeat(script[-1]))
    try:
        yield user_id
    finally:
        del _scripts[user_id]


def _system(tokens: int, cached: bool, tells_the_time: bool) -> dict[str, Any]:
    opening = f"It is now {datetime.now(UTC).isoformat()}. " if tells_the_time else ""
    block = {"type": "text", "text": opening + _INSTRUCTION * (tokens // _TOKENS_AN_INSTRUCTION)}
    return block | {"cache_control": {"type": "ephemeral"}} if cached else block


def _ask(client: Anthropic, request: dict[str, Any], streamed: bool) -> Message:
    if streamed:
        with client.messages.stream(**request) as stream:
            return stream.get_final_message()
    reply: Message = client.messages.create(**request)
    return reply
