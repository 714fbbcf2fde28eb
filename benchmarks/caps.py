"""How much longer eight agents take under a cap than with none, at the `max_tokens` that frameworks send."""

import asyncio
import logging
import statistics
import tempfile
import time

import anthropic

import otel_claude
from otel_claude import Budget, Limits
from otel_claude.testing import Call, FakeClaude, Reply

REQUEST = {"model": "claude-opus-4-6", "max_tokens": 128_000}
TOOLS = [{"name": "search", "description": "Searches.", "input_schema": {"type": "object"}}]


def script(request):
    content = Call("search", {"page": request.turn}) if request.turn < 2 else "Done."
    return Reply(content, output_tokens=130, tokens_per_second=300)


async def agent(client, number, stream):
    messages = [{"role": "user", "content": f"Job {number}"}]
    while True:
        if stream:
            async with client.messages.stream(**REQUEST, tools=TOOLS, messages=messages) as events:
                reply = await events.get_final_message()
        else:
            reply = await client.messages.create(**REQUEST, tools=TOOLS, messages=messages)
        if reply.stop_reason != "tool_use":
            return
        found = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "Found."}
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [found]}]


async def seconds(url, agents, stream):
    async with anthropic.AsyncAnthropic(api_key="fake", base_url=url, timeout=600) as client, otel_claude.run():
        began = time.perf_counter()
        await asyncio.gather(*(agent(client, number, stream) for number in range(agents)))
        return time.perf_counter() - began


def median_seconds(url, agents, stream, settings, has_history=True):
    times = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            otel_claude.instrument(**settings, store=f"sqlite://{folder}/ledger.db" if "budgets" in settings else None)
            if has_history:
                FakeClaude().client(timeout=600).messages.create(
                    **REQUEST, messages=[{"role": "user", "content": "Hi"}]
                )
            times.append(asyncio.run(seconds(url, agents, stream)))
            otel_claude.uninstrument()
    return statistics.median(times)


def main():
    logging.getLogger("otel_claude").setLevel(logging.ERROR)
    with FakeClaude(script, keep_requests=False).serve() as url:
        for agents, scale in ((8, 1), (80, 10)):
            caps = {
                f"a ${2 * scale} run": {"limits": Limits(usd=2 * scale)},
                f"a ${3 * scale} budget": {"budgets": [Budget("day", usd=3 * scale)]},
            }
            if agents == 8:
                caps["a $2 run, holding the worst case"] = {"limits": Limits(usd=2), "holds": "worst_case"}
            for stream in (False, True):
                free = median_seconds(url, agents, stream, {})
                for name, settings in caps.items():
                    known, new = (median_seconds(url, agents, stream, settings, one) / free for one in (True, False))
                    what = f"{agents} agents, {'streamed' if stream else 'plain'}, {name}"
                    print(f"{what}: {known:.2f}x with a history, {new:.2f}x without", flush=True)


if __name__ == "__main__":
    main()
