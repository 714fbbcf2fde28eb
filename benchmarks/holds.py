"""What a cap delivers and charges when the money is short, against a fake that writes 60 tokens a second.

    python -m benchmarks.holds [STORE]

The store is `memory://` unless one is given. The cases run side by side, each for a tenant of its own, and the longest
takes a quarter of an hour.
"""

import asyncio
import itertools
import logging
import sys
import threading

import anthropic

import otel_claude
from otel_claude import Budget, LimitExceeded
from otel_claude.testing import FakeClaude, Reply

SONNET, OPUS = "claude-sonnet-4-6", "claude-opus-4-6"
SPEED, ENDLESS = 60, 10**9
KINDS = {  # a sample, and its characters for each token
    "prose": ("Customers who finish their set-up in the first week renew more often than those who do not. ", 4.0),
    "code": ("def total(items):\n    return sum(item.price * item.count for item in items if item.active)\n\n", 3.2),
    "JSON": ('{"id": 48213, "price": 19.95, "tags": ["a7", "c2"], "at": "2026-03-14T09:26:53Z"}, ', 1.8),
    "CJK": ("第一周完成设置的客户续约率更高因此团队将把重点放在这里", 0.8),
}
DOCUMENTS = [(6000, 1500), (8000, 2000), (10_000, 3000), (12_000, 3000), (15_000, 4000), (20_000, 5000)]
"""Their tokens, and how many of those are thinking."""


def writer(kind):
    """A fake whose replies are as long as each question says, and as dense as that kind of text."""
    sample, characters_a_token = KINDS[kind]
    letters, owed = itertools.cycle(sample), 0.0

    def rewrite(event):
        nonlocal owed
        if text := event.get("delta", {}).get("text"):
            whole, owed = divmod(owed + len(text) / 4 * characters_a_token, 1)
            return event | {"delta": {"type": "text_delta", "text": "".join(itertools.islice(letters, int(whole)))}}
        return event

    def script(request):
        tokens, thinking = map(int, request.messages[0]["content"].split()[:2])
        return Reply(output_tokens=tokens - thinking, thinking_tokens=thinking)

    return FakeClaude(script, relay=rewrite, tokens_per_second=SPEED)


async def ask(client, tenant, agent, tokens, thinking=0, stream=True, pause=0, leave_after=None, **more):
    """Whether the whole reply came."""
    question = [{"role": "user", "content": f"{tokens} {thinking} " + "word " * 1600}]
    request = {"model": SONNET, "max_tokens": 32_000, "messages": question, "timeout": 1800} | more
    try:
        async with otel_claude.run(f"{tenant} {agent}", tenant=tenant):
            if not stream:
                return (await client.messages.create(**request)).stop_reason == "end_turn"
            async with await client.messages.create(**request, stream=True) as events:
                seen = 0
                async for _ in events:
                    await asyncio.sleep(pause)
                    if (seen := seen + 1) == leave_after:
                        return False
            return True
    except LimitExceeded:
        return False


def charged(tenant):
    return otel_claude.balance("credit", tenant).spent


async def documents(usd, stream):
    tenant, prose, code = f"{usd} documents {stream}", writer("prose"), writer("code")
    clients = itertools.cycle([prose.async_client(), code.async_client()])
    whole = await asyncio.gather(*(ask(next(clients), tenant, "writer", *one, stream=stream) for one in DOCUMENTS))
    return (
        f"six {'streamed' if stream else 'plain'} documents under ${usd:.2f}: {sum(whole)} delivered,"
        f" {prose.request_count + code.request_count} requests,"
        f" ${prose.usd + code.usd:.2f} billed, ${charged(tenant):.2f} charged"
    )


async def chats():
    tenant, client = "0.75 chats", writer("prose").async_client()

    async def chat(number):
        await asyncio.sleep(5 + 4 * number)
        return await ask(client, tenant, "chat", 300, timeout=30)

    long = [ask(client, tenant, "writer", *DOCUMENTS[size]) for size in (1, 2)]
    whole = await asyncio.gather(*long, *map(chat, range(15)))
    return f"15 chats beside two documents, with $0.75: {sum(whole[2:])} chats and {sum(whole[:2])} documents delivered"


async def left_streams():
    ratios = []
    for kind in KINDS:
        client, fake, tenant = writer(kind).async_client(), writer(kind), f"9 left {kind}"
        await asyncio.gather(*(ask(client, "9 lessons", "chat", 900, 200, model=OPUS) for _ in range(3)))
        question = [{"role": "user", "content": "3000 200"}]
        await ask(fake.async_client(), tenant, "chat", 0, leave_after=200, model=OPUS, messages=question)
        ratios.append(f"{kind} {charged(tenant) / fake.usd:.2f}")
    return f"a stream that its reader leaves, charged against billed: {', '.join(ratios)}"


async def endless(kind, pause, mixed=False):
    tenant, fake = f"0.7 endless {kind} {pause} {mixed}", writer(kind)
    clients = [fake.async_client()] * 8
    await ask(clients[0], tenant, "writer", 10)  # so that all eight begin at once
    calls = [ask(client, tenant, "writer", ENDLESS, 500, pause=pause, max_tokens=128_000) for client in clients]
    if mixed:
        bedrock = anthropic.AsyncAnthropicBedrock(
            api_key="fake", aws_region="us-east-1", http_client=fake.async_http_client()
        )
        for at in (1, 4):
            calls.insert(at, ask(bedrock, tenant, "writer", ENDLESS, max_tokens=6000))
    await asyncio.gather(*calls)
    how = ("slowly" if pause else "quickly") + (", beside two on Bedrock" if mixed else "")
    return f"eight endless replies in {kind}, read {how}: {fake.usd / 0.7:.2f} times the cap"


async def killed_worker(store):
    fake = writer("prose")
    with fake.serve() as url:
        worker = await asyncio.create_subprocess_exec(sys.executable, "-m", "benchmarks.holds", store, url)
        while fake.in_flight < 4:
            await asyncio.sleep(0.1)
        await asyncio.sleep(5)
        worker.kill()
        await asyncio.sleep(65)
    return (
        f"a worker that is killed 5 s into four streams: charged {charged('20 killed') / fake.usd:.2f} times the bill"
    )


async def worker(url):
    client = anthropic.AsyncAnthropic(api_key="fake", base_url=url)
    await asyncio.gather(*(ask(client, "20 killed", "chat", 3000, max_tokens=64_000) for _ in range(4)))


def threads():
    client, before = writer("prose").client(), threading.active_count()
    with otel_claude.run(tenant="150 threads"):
        question = [{"role": "user", "content": "100 0"}]
        streams = [
            client.messages.create(model=SONNET, max_tokens=64_000, messages=question, stream=True) for _ in range(500)
        ]
        more = threading.active_count() - before
        for stream in streams:
            stream.close()
    return f"threads for 500 open streams, with the one for upkeep: {more}"


async def main(store):
    print(threads(), flush=True)
    cases = [documents(usd, True) for usd in (0.5, 0.8, 1.2, 1.5)] + [documents(3, False), chats(), left_streams()]
    cases += [endless(kind, pause) for kind in KINDS for pause in (0, 0.5)] + [endless("prose", 0, mixed=True)]
    if store != "memory://":
        cases.append(killed_worker(store))
    for case in asyncio.as_completed(cases):
        print(await case, flush=True)


if __name__ == "__main__":
    logging.getLogger("otel_claude").setLevel(logging.ERROR)
    store, *url = sys.argv[1:] or ["memory://"]
    credit = Budget("credit", usd=lambda tenant: float(tenant.split()[0]), per="tenant", window="total")
    otel_claude.instrument(budgets=[credit], store=store)
    asyncio.run(worker(*url) if url else main(store))
