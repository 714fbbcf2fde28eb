"""Runs that give every metric a value."""

import asyncio

import pytest

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits
from otel_claude.testing import Call, Fail, FakeClaude, Reply
from tests.support import TOOLS, agent, answer, failing, params, user


def rate_limit(remaining, kind="requests"):
    return {f"anthropic-ratelimit-{kind}-limit": "1000", f"anthropic-ratelimit-{kind}-remaining": str(remaining)}


def traffic(**route):
    otel_claude.instrument(
        limits=Limits(turns=3), budgets=[Budget("day", usd=5, per="tenant")], store="memory://", **route
    )
    thinking = Reply([Call("search"), Call("lookup")], usage={"output_tokens_details": {"thinking_tokens": 5}})
    client = FakeClaude([Fail(429), thinking, Call("search")]).client()
    with otel_claude.run("support", tenant="acme"), pytest.raises(LimitExceeded):
        agent(client, failing, stream=True, system="Be kind. " * 1000, cache_control={"type": "ephemeral"})
    miss_the_cache()
    crowd_a_cap()


def miss_the_cache():
    """The system prompt changes between two turns of one loop."""
    client, messages = FakeClaude([Call("search"), "Done."]).client(), user()
    with otel_claude.run("crowded"):
        for minute in range(2):
            cached = {"system": f"It is 9:0{minute}. " + "Be kind. " * 1000, "cache_control": {"type": "ephemeral"}}
            answer(messages, client.messages.create(**params(tools=TOOLS, messages=messages, **cached)))


def crowd_a_cap():
    """A reply reaches its share and is asked for again, and then one call waits for another."""
    client = FakeClaude([Reply(output_tokens=30_000)] * 2 + [Reply(delay=0.01)], headers=rate_limit(900)).async_client(
        timeout=60
    )

    async def main():
        async with otel_claude.run("crowded", limits=Limits(usd=1.2)):
            await client.messages.create(**params(max_tokens=128_000))
        async with otel_claude.run("crowded", limits=Limits(usd=0.025)):
            await asyncio.gather(*(client.messages.create(**params()) for _ in range(2)))

    asyncio.run(main())
