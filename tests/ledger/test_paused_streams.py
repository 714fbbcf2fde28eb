"""A pause ends the streams that are flowing, where that stops their bill."""

import asyncio
import json

import anthropic
import pytest

import otel_claude
from otel_claude import Budget, LimitExceeded, live
from otel_claude.testing import FakeClaude, Reply
from otel_claude.testing.transports import sdk_library
from tests.support import eventually, params

from .support import command

pytestmark = pytest.mark.slow

LONG = params(max_tokens=128_000)
ENDLESS = Reply(output_tokens=100_000, tokens_per_second=200)


@pytest.fixture(autouse=True)
def at_each_tick(monkeypatch):
    monkeypatch.setattr(live, "EVERY_SECONDS", 0)


@pytest.mark.parametrize(
    "budgets", [[], [Budget("day", usd=1)], [Budget("day", usd=1000)]], ids=["none", "near", "far"]
)
def test_a_pause_from_elsewhere_ends_a_stream_and_its_bill(shared_store, budgets):
    otel_claude.instrument(store=shared_store, budgets=budgets)
    fake = FakeClaude(ENDLESS)
    with fake.serve() as url, otel_claude.run("writer", tenant="acme") as run:
        client = anthropic.Anthropic(api_key="fake", base_url=url)
        with pytest.raises(LimitExceeded, match=run.id) as stop, client.messages.stream(**LONG) as stream:
            for number, _ in enumerate(stream.text_stream):
                if number == 3:
                    command("pause", f"run_id={run.id}", "--store", shared_store)
        eventually(lambda: not fake.in_flight)
    assert (stop.value.reason, run.stopped_by) == ("paused", "paused")
    assert stop.value.reply.content[0].text
    assert 0 < run.usd < 0.1 and fake.usd < 0.1
    assert otel_claude.spend(by="tenant")[0]["usd"] == pytest.approx(run.usd)


@pytest.mark.parametrize(
    "reply", [ENDLESS, Reply(thinking_tokens=100_000, tokens_per_second=200)], ids=["text", "thought"]
)
def test_a_tenants_pause_ends_only_that_tenants_stream(reply):
    otel_claude.instrument(store="memory://")
    client = FakeClaude(reply).async_client()

    async def read(tenant):
        async with otel_claude.run(tenant=tenant), client.messages.stream(**LONG) as stream:
            async for _ in stream:
                otel_claude.pause(tenant="acme")

    async def main():
        other = asyncio.create_task(read("globex"))
        with pytest.raises(LimitExceeded, match="'acme' are paused"):
            await read("acme")
        await asyncio.sleep(0.6)
        assert not other.done()
        other.cancel()

    asyncio.run(main())


def test_a_stream_that_arrives_in_pieces_which_split_its_events_is_ended_too():
    otel_claude.instrument(store="memory://")
    http, inner = sdk_library(), FakeClaude(ENDLESS).http_client()

    def split(response):
        rest = b""
        for chunk in response.iter_raw():
            yield rest + chunk[:-9]
            rest = chunk[-9:]

    def relay(request):
        response = inner._transport.handle_request(request)
        return http.Response(200, headers=response.headers, content=split(response))

    client = anthropic.Anthropic(api_key="fake", http_client=http.Client(transport=http.MockTransport(relay)))
    with pytest.raises(LimitExceeded, match="paused"):
        for _ in client.messages.create(**params(max_tokens=3000), stream=True):
            otel_claude.pause()


@pytest.mark.parametrize("where", ["vertex", "a relay that goes on billing"])
def test_a_stream_that_would_go_on_billing_is_left_to_finish(where):
    fake = FakeClaude(Reply(output_tokens=300, tokens_per_second=200))
    if where == "vertex":
        otel_claude.instrument(store="memory://")
        client = anthropic.AnthropicVertex(
            region="global", project_id="p", access_token="fake", http_client=fake.http_client()
        )
    else:
        otel_claude.instrument(store="memory://", holds="worst_case")
        client = fake.client()
    with client.messages.stream(**LONG) as stream:
        otel_claude.pause()
        assert stream.get_final_message().stop_reason == "end_turn"


def test_top_and_the_gauges_count_what_a_stream_is_writing(seen, tmp_path):
    seen.instrument(store=(url := f"sqlite://{tmp_path}/ledger.db"))
    fake = FakeClaude(ENDLESS)
    with (
        otel_claude.run("outer", tenant="acme"),
        otel_claude.run("inner"),
        fake.client().messages.stream(**LONG) as stream,
    ):
        for _ in stream.text_stream:
            rows = json.loads(command("top", "--json", "--store", url))
            if rows and min(row["usd"] for row in rows) > 0.004:
                break
        assert rows[0]["usd"] == rows[1]["usd"] < 2 * fake.usd
        assert 0.004 < seen.total("otel_claude_tenant_recent_cost_usd", tenant="acme") < 2 * fake.usd
        assert (
            seen.total("otel_claude_calls_oldest_seconds") - seen.total("otel_claude_calls_longest_silence_seconds")
            > 0.3
        )
