"""The shop's tools, and the usual hand-written tool loop on a real SDK client whose API follows a script.

Each tool takes a plausible time, and fails when its input says so.
"""

from __future__ import annotations

import json
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from anthropic import Anthropic
from anthropic.types import Message

from ... import LimitExceeded, Limits, run, run_tools
from ...testing import Call, Fail, FakeClaude, Reply, Request
from ...testing.script import Json, Step

OPUS, SONNET, HAIKU = "claude-opus-4-8", "claude-sonnet-4-6", "claude-haiku-4-5"
_INSTRUCTION = "Be brief, be kind, and check an order before you promise anything about it. "
_TOKENS_AN_INSTRUCTION = 19
UNREACHABLE = "parcelwing"
"""The carrier whose service is down."""


def _take(usual_seconds: float) -> None:
    time.sleep(usual_seconds * min(4, random.lognormvariate(0, 0.4)))


def get_order(order: int) -> Json:
    """Look up an order by its number."""
    _take(0.02)
    return {"order": order, "status": "shipped", "items": [{"sku": f"K-{order + n}", "count": 1} for n in range(3)]}


def track_parcel(order: int, carrier: str) -> Json:
    """Ask a carrier where an order is."""
    _take(0.07)
    if carrier == UNREACHABLE:
        raise ConnectionError(f"{carrier} did not answer")
    return {"order": order, "carrier": carrier, "last_seen": "the regional depot", "days_late": 4}


def search_docs(query: str) -> list[str]:
    """Search the shop's policies."""
    _take(0.035)
    return [f"Section {n} on {query}: " + "late parcels are refunded in full. " * 20 for n in range(1, 5)]


def refund(order: int) -> Json:
    """Refund an order."""
    _take(0.05)
    return {"order": order, "refunded": True}


def run_sql(query: str) -> list[Json]:
    """Query the sales database."""
    _take(0.06)
    return [{"week": week, "orders": 400 + week * len(query)} for week in range(1, 53)]


def check_stock(sku: str) -> Json:
    """See how many of an item are in the warehouse."""
    _take(0.01)
    return {"sku": sku, "in_stock": 0}


def file_ticket(topic: str) -> str:
    """File a ticket under its topic."""
    return f"Filed under {topic}."


def ask_policy(question: str) -> str:
    """Put a question to the policy agent."""
    _POLICY.play(None)
    return "It is due a refund."


_TOOLS = get_order, track_parcel, search_docs, refund, run_sql, check_stock, file_ticket, ask_policy
_FUNCTIONS: dict[str, Callable[..., Any]] = {tool.__name__: tool for tool in _TOOLS}
_DEFINITIONS = [{"name": t.__name__, "description": t.__doc__, "input_schema": {"type": "object"}} for t in _TOOLS]


def one_by_one(reply: Message, functions: dict[str, Callable[..., Any]]) -> list[Any]:
    """Runs the tools with no help from the library, which then has only the traffic to time them by."""
    return [
        {"type": "tool_result", "tool_use_id": call.id, "content": json.dumps(functions[call.name](**call.input))}
        for call in reply.content
        if call.type == "tool_use"
    ]


@dataclass(eq=False)
class Scene:
    """One thing that can happen to an agent."""

    agent: str
    model: str
    script: Sequence[Step]
    limits: Limits | None = None
    system_tokens: int = 1500
    max_tokens: int = 1024
    cached: bool = False
    tells_the_time: bool = False
    streamed: bool = False
    dispatch: Callable[[Message, Any], list[Any]] = run_tools
    raises: tuple[type[Exception], ...] = (LimitExceeded,)

    def play(self, tenant: str | None) -> tuple[str | None, Exception | None]:
        """Makes one run. Returns its trace's ID, and the stop or scripted error that ended it."""
        _scripts[str(id(self))] = self.script
        trace_id = None
        try:
            with run(self.agent, tenant=tenant, limits=self.limits) as current, _api.client() as client:
                trace_id = current.trace_id
                messages: list[Any] = [{"role": "user", "content": "Please take care of this."}]
                while results := self.dispatch(reply := self._ask(client, messages), _FUNCTIONS):
                    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
        except self.raises as error:
            return trace_id, error
        return trace_id, None

    def _ask(self, client: Anthropic, messages: list[Any]) -> Message:
        opening = f"It is now {datetime.now(UTC).isoformat()}. " if self.tells_the_time else ""
        system: Json = {"type": "text", "text": opening + _INSTRUCTION * (self.system_tokens // _TOKENS_AN_INSTRUCTION)}
        if self.cached:
            system["cache_control"] = {"type": "ephemeral"}
        request: Json = {"model": self.model, "max_tokens": self.max_tokens, "metadata": {"user_id": str(id(self))}}
        request.update(tools=_DEFINITIONS, system=[system], messages=messages)
        if self.streamed:
            with client.messages.stream(**request) as stream:
                return stream.get_final_message()
        reply: Message = client.messages.create(**request)
        return reply


def _next_step(request: Request) -> Step:
    """A reply comes much sooner than a model's, so that the demo is short."""
    script, retries = _scripts[request.body["metadata"]["user_id"]], int(request.headers["x-stainless-retry-count"])
    step = script[min(request.turn + retries, len(script) - 1)]
    if isinstance(step, Fail):
        return step
    reply = step if isinstance(step, Reply) else Reply(step)
    output_tokens = reply.output_tokens or random.randint(80, 240)
    return replace(reply, delay=0.06 * random.lognormvariate(0, 0.3), output_tokens=output_tokens)


# One API for all, so that conversations share its prompt cache. Each names its script in its metadata.
_scripts: dict[str, Sequence[Step]] = {}
_RATE_LIMITS = {"anthropic-ratelimit-requests-limit": "1000", "anthropic-ratelimit-requests-remaining": "940"}
_api = FakeClaude(_next_step, keep_requests=False, headers=_RATE_LIMITS)
_POLICY = Scene("policy", HAIKU, [Call("search_docs", {"query": "late parcels"}), "Refund it."], Limits(usd=0.05))
