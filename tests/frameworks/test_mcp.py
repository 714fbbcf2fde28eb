"""Tools that a hand-written loop runs through the `mcp` package's client."""

import asyncio
import time

import pytest

import otel_claude
from otel_claude.testing import Call, FakeClaude
from tests.support import params, result, seconds, uses

from .table import require

pytestmark = pytest.mark.slow


@pytest.fixture
def server():
    require("mcp")
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("shop")

    @server.tool()
    async def wait(pause: float) -> str:
        if pause < 0:
            raise ValueError("time goes forwards")
        await asyncio.sleep(pause)
        return "Waited."

    return server


async def loop(server, calls, by_session=False, prefix="", wrap=lambda function: function):
    """It drops each result's flag, as many loops do. Returns how long each call took."""
    from mcp import Client

    claude, took = FakeClaude([calls, "Done."]).async_client(), []
    request = params(tools=[{"name": f"{prefix}wait", "input_schema": {"type": "object"}}])

    async def run(block):
        began, sender = time.perf_counter(), client.session if by_session else client

        @wrap
        async def wait(pause):
            return await sender.call_tool(block.name.removeprefix(prefix), block.input)

        await wait(**block.input)
        took.append(time.perf_counter() - began)
        return result(block)

    async with Client(server, mode="legacy") as client:
        await client.list_tools()
        reply = await claude.messages.create(**request)
        results = await asyncio.gather(*map(run, uses(reply)))
        request["messages"] += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
        await claude.messages.create(**request)
    return sorted(took)


@pytest.mark.parametrize("prefix", ["", "shop__"])
@pytest.mark.parametrize("by_session", [False, True])
def test_parallel_calls_have_exact_times_in_the_runs_trace(server, seen, by_session, prefix):
    calls = [Call(f"{prefix}wait", {"pause": pause}) for pause in (0, 0.5)]

    took = asyncio.run(loop(server, calls, by_session, prefix))

    ours = sorted((span for span in seen.tools if "otel_claude.tool.timing" in span.attributes), key=seconds)
    assert [span.attributes["otel_claude.tool.timing"] for span in ours] == ["exact"] * 2
    assert seconds(ours[0]) <= took[0] and 0.5 <= seconds(ours[1]) <= took[1]
    theirs = [span for span in seen.spans() if "tools/call" in span.name]
    assert len(theirs) == 4
    assert {span.context.trace_id for span in theirs + ours} == {seen.runs[0].context.trace_id}


@pytest.mark.parametrize("wrap", [lambda function: function, otel_claude.tool], ids=["bare", "marked"])
def test_each_call_is_counted_once(server, seen, wrap):
    asyncio.run(loop(server, [Call("wait", {"pause": 0})] * 2, wrap=wrap))

    assert seen.tool_calls() == seen.tool_calls(outcome="ok") == 2


def test_a_servers_error_is_a_failure_whatever_the_model_is_sent(server, seen):
    asyncio.run(loop(server, [Call("wait", {"pause": -1}), Call("wait", {"pause": 0})]))

    assert (seen.tool_calls(outcome="error"), seen.tool_calls(outcome="ok")) == (1, 1)
