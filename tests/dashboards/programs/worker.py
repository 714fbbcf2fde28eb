"""One of two workers in an incident. A line on its input lets the report finish."""

import asyncio
import json
import sys

import otel_claude
from otel_claude.testing import Call, FakeClaude, Reply
from tests.support import TOOLS, async_agent, params, result
from tests.telemetry.traffic import rate_limit

role, store, port = sys.argv[1:]
otel_claude.instrument(store=store, prometheus_port=int(port), limits=otel_claude.Limits(turns=None))


async def runaway():
    """Each round looks like progress, so no limit stops it."""
    fake = FakeClaude(
        lambda request: Reply(Call("search", {"page": request.turn}), input_tokens=150_000, delay=0.3),
        headers=rate_limit(20, "input-tokens"),
    )
    try:
        async with otel_claude.run("research", tenant="acme"):
            await async_agent(fake.async_client(), lambda block: result(block, f"Page {'i' * block.input['page']}"))
    except otel_claude.LimitExceeded as stop:
        return stop.reason


async def hung_tool():
    async with otel_claude.run("support", tenant="globex"):
        await FakeClaude(Call("lookup")).async_client().messages.create(**params(tools=TOOLS))
        await asyncio.Event().wait()


async def report():
    async with otel_claude.run("report", tenant="acme"):
        client = FakeClaude("Done.").async_client()
        await client.messages.create(**params())
        await asyncio.to_thread(sys.stdin.readline)
        return (await client.messages.create(**params())).content[0].text


async def main():
    if role == "first":
        print(json.dumps(await asyncio.gather(runaway(), report())))
    else:
        await hung_tool()


asyncio.run(main())
