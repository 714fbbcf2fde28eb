"""The Claude Agent SDK with a tool of one's own. One query is answered, and a runaway is stopped at its cap."""

import asyncio
from dataclasses import replace

import scripted
from claude_agent_sdk import ClaudeAgentOptions, ResultMessage, create_sdk_mcp_server, query, tool

import otel_claude
from otel_claude import LimitExceeded, Limits

otel_claude.instrument(limits=Limits(usd=0.10))


@tool("track_parcel", "Say where an order's parcel is.", {"order": int})
async def track_parcel(arguments):
    return {"content": [{"type": "text", "text": f"Order {arguments['order']} is at the depot."}]}


OPTIONS = ClaudeAgentOptions(
    model="claude-haiku-4-5",
    thinking={"type": "disabled"},
    tools=[],
    mcp_servers={"shop": create_sdk_mcp_server("shop", tools=[track_parcel])},
    allowed_tools=["mcp__shop__track_parcel"],
    setting_sources=[],
)


async def ask(question: str, options: ClaudeAgentOptions) -> None:
    with otel_claude.run("support", tenant="acme") as run:
        try:
            async for message in query(prompt=question, options=options):
                if isinstance(message, ResultMessage):
                    print(message.result)
        except LimitExceeded as stop:
            print(stop)
    print(f"${run.usd:.4f} in {run.turns} turns\n")


with scripted.cli_environment(scripted.parcels) as environment:
    for question in ("Where is order 1058?", "Track every order from 1 upward, one at a time."):
        asyncio.run(ask(question, replace(OPTIONS, env=environment)))
