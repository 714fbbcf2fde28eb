"""Many calls under one cap, and a small budget spent to its end, through clients other than `anthropic`."""

import asyncio

import pytest

import otel_claude
from otel_claude import Budget, Limits
from otel_claude.testing import FakeClaude, Reply
from tests.clients.agents import CLIENTS, stopped
from tests.support import MODEL, eventually, user

pytestmark = pytest.mark.slow
RULES = "rule" * 20_000


def at_once(name, fake, count, stream, usd):
    form, send = CLIENTS[name]

    async def main(url):
        with otel_claude.run(limits=Limits(usd=usd)):
            calls = [send(url, form.request(form.opening(), 128_000), stream) for _ in range(count)]
            return await asyncio.gather(*calls, return_exceptions=True)

    with fake.serve() as url:
        outcomes = asyncio.run(main(url))
        eventually(lambda: not fake.in_flight)
    return outcomes


@pytest.mark.parametrize("name", ["async openai", "async litellm"])
def test_endless_streams_are_cut_within_the_cap(seen, name):
    FakeClaude().client().messages.create(model=MODEL, max_tokens=99, messages=user())  # so all four begin at once
    fake = FakeClaude(Reply(output_tokens=10**9, tokens_per_second=2000))
    for outcome in at_once(name, fake, 4, stream=True, usd=0.4):
        with stopped("usd"):
            raise outcome
    assert fake.most_in_flight == 4 and 0.1 < fake.usd <= 0.4


@pytest.mark.parametrize("name", ["async converse", "async invoke_model", "async litellm"])
def test_eight_plain_calls_with_huge_limits_go_at_once(seen, name):
    FakeClaude().client().messages.create(model=MODEL, max_tokens=99, messages=user())  # with no history, five fit
    fake = FakeClaude(lambda request: eventually(lambda: fake.most_in_flight == 8) and "Done.")
    outcomes = at_once(name, fake, 8, stream=False, usd=2)
    assert [CLIENTS[name][0].text(reply) for reply in outcomes] == ["Done."] * 8


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("converse", {"system": [{"text": RULES}, {"cachePoint": {"type": "default"}}]}),
        ("httpx", {"system": RULES, "cache_control": {"type": "ephemeral"}}),
    ],
)
def test_a_small_budget_with_a_cached_prompt_can_be_spent(seen, name, more):
    seen.instrument(budgets=[Budget("day", usd=0.5)], store="memory://")
    form, send = CLIENTS[name]
    fake = FakeClaude(Reply(output_tokens=200))

    async def main(url):
        while True:
            await send(url, form.request(form.opening(), None) | more, False)

    with fake.serve() as url, stopped("budget"):
        asyncio.run(main(url))
    assert 0.45 <= fake.usd <= 0.5
