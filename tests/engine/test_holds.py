"""A cap costs no speed and can be spent to the end, at the settings that frameworks send. Over real sockets."""

import asyncio
import contextlib
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import pytest

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits
from otel_claude.ledger.holds import Admission
from otel_claude.testing import Call, FakeClaude, Reply
from tests.engine.spending import ENDLESS, HUGE, OPUS, SPEED, ask, async_ask, connected
from tests.support import MODEL, async_agent, eventually, finish, needs_sdk, params, start_program, user

streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["plain", "stream"])


@pytest.fixture(params=["run", "budget"])
def capped(request, seen, tmp_path):
    """Makes a block whose calls are under a cap of that many dollars, of each kind."""

    def block(usd):
        if request.param == "run":
            return otel_claude.run(limits=Limits(usd=usd))
        seen.instrument(budgets=[Budget("day", usd=usd)], store=f"sqlite://{tmp_path}/ledger.db")
        return otel_claude.run()

    return block


def lengths(request):
    """Each question is the number of tokens that it wants."""
    return Reply(output_tokens=int(request.messages[0]["content"]), tokens_per_second=SPEED)


def has_short_replies():
    """Gives the unnamed agent a history."""
    FakeClaude().client().messages.create(**params())


def at_once(fake, questions, stream, **more):
    async def main():
        async with connected(fake, anthropic.AsyncAnthropic) as client:
            calls = (async_ask(client, stream, messages=user(str(one)), **more) for one in questions)
            return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(main())


def test_calls_that_all_saw_an_empty_cap_do_not_all_take_their_worst_case(seen, monkeypatch):
    together, take, first_tries = threading.Barrier(8), Admission._take, set()

    def take_together(admission, *given):
        if admission not in first_tries:
            first_tries.add(admission)
            together.wait(10)
        return take(admission, *given)

    def script(request):
        eventually(lambda: len(fake.requests) == 8, timeout=10)
        return Reply()

    seen.instrument(store="memory://")  # with no ledger, looking and taking are one step
    has_short_replies()
    monkeypatch.setattr(Admission, "_take", take_together)
    fake = FakeClaude(script)
    with otel_claude.run(limits=Limits(usd=20)), ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: fake.client(timeout=60).messages.create(**params(**HUGE)), range(8)))
    assert [request.body["max_tokens"] for request in fake.requests].count(128_000) == 2


@streamed_or_not
def test_eight_agents_are_all_in_flight_at_once(capped, stream):
    def script(request):
        eventually(lambda: len(fake.requests) >= 8 * (request.turn + 1), timeout=10)  # none ends until all have come
        return Reply(Call("search", {"n": request.turn}) if request.turn < 2 else "Done.", output_tokens=130)

    async def main():
        async with connected(fake, anthropic.AsyncAnthropic) as client:
            agents = (async_agent(client, messages=user(f"Job {n}"), stream=stream, **HUGE) for n in range(8))
            return await asyncio.gather(*agents)

    fake = FakeClaude(script)
    block = capped(2)
    has_short_replies()
    with block as run:
        assert [reply.stop_reason for reply in asyncio.run(main())] == ["end_turn"] * 8
    assert (fake.request_count, run.usd) == (24, pytest.approx(fake.usd))


@streamed_or_not
@pytest.mark.parametrize("usd", [20, 30, 100])
def test_so_are_eighty_calls_under_a_larger_cap(capped, stream, usd):
    def script(request):
        eventually(lambda: len(fake.requests) == 80, timeout=30)
        return Reply(output_tokens=130)

    fake = FakeClaude(script)
    with capped(usd):
        has_short_replies()
        assert [getattr(reply, "stop_reason", reply) for reply in at_once(fake, range(80), stream)] == ["end_turn"] * 80
    assert (fake.request_count, fake.most_in_flight) == (80, 80)


@pytest.mark.parametrize("short_ones", [0, 24])
def test_endless_plain_replies_stay_under_the_cap(capped, short_ones):
    fake = FakeClaude(lengths)
    with capped(1) as run:
        at_once(fake, [100] * short_ones, False)
        outcomes = at_once(fake, [ENDLESS] * 8, False)
    assert all(isinstance(one, LimitExceeded) for one in outcomes)
    assert 0.5 < fake.usd <= min(1, run.usd + 1e-9)


@streamed_or_not
def test_a_call_after_a_cut_reply_is_not_told_that_it_has_one(seen, stream):
    fake = FakeClaude(lengths)
    with otel_claude.run(limits=Limits(usd=0.5)):
        at_once(fake, [ENDLESS] * (3 if stream else 1), stream)
        (later,) = at_once(fake, [10], stream)
    assert str(later) == "Stopped: an earlier reply has run into the run's cap of $0.50. Raise Limits(usd=)."


@pytest.mark.slow
@streamed_or_not
def test_endless_replies_in_4_processes_stay_under_a_budget(redis_server, stream):
    fake = FakeClaude(Reply(output_tokens=ENDLESS, tokens_per_second=5000 if stream else 50_000))
    with fake.serve() as url:
        program = Path(__file__).parent / "programs" / "endless.py"
        workers = [start_program(program, redis_server.url, url, stream) for _ in range(4)]
        for worker in workers:
            worker.stdout.readline()
        for worker in workers:
            print(file=worker.stdin, flush=True)
        spent = max(map(finish, workers))
        eventually(lambda: fake.in_flight == 0)
    assert 1 < fake.usd <= min(2, spent + 1e-9)


@streamed_or_not
@pytest.mark.parametrize(("model", "tokens", "usd"), [(OPUS, 16_000, 2), (MODEL, 5000, 0.1)])
def test_a_long_reply_that_is_alone_arrives_whole_and_is_paid_for_once(capped, stream, model, tokens, usd):
    fake = FakeClaude(lengths)
    with capped(usd) as run:
        (reply,) = at_once(fake, [tokens], stream, model=model)
    assert (reply.stop_reason, reply.usage.output_tokens, fake.request_count) == ("end_turn", tokens, 1)
    assert run.usd == pytest.approx(fake.usd)


@streamed_or_not
@pytest.mark.parametrize("place", [0, 7])
def test_a_long_reply_among_short_ones_arrives_whole(capped, stream, place):
    fake, wanted = FakeClaude(lengths), [130] * place + [12_000] + [130] * (7 - place)
    with capped(2) as run:
        replies = at_once(fake, wanted, stream)
    assert [(reply.stop_reason, reply.usage.output_tokens) for reply in replies] == [("end_turn", n) for n in wanted]
    assert (run.turns, run.usd) == (8, pytest.approx(fake.usd))


def test_a_repeat_waits_for_slow_short_calls_and_is_not_cut_by_their_holds(capped, monkeypatch):
    monkeypatch.setattr("otel_claude.ledger.holds._HURRY_SECONDS", 0.02)
    fake = FakeClaude(lambda request: Reply(output_tokens=(n := int(request.messages[0]["content"])), delay=n == 130))
    with capped(2):
        replies = at_once(fake, [45_000, 130, 130], stream=False)
    assert [getattr(reply, "stop_reason", reply) for reply in replies] == ["end_turn"] * 3


def test_a_reply_that_reaches_its_share_is_asked_for_again_and_the_guard_shows_it(seen):
    fake = FakeClaude(Reply(["Working.", Call("search")], output_tokens=30_000))
    with otel_claude.run("writer", limits=Limits(usd=2)) as run:
        reply = ask(fake.client(timeout=60), False)
    share, whole = (request.body["max_tokens"] for request in fake.requests)
    assert (reply.stop_reason, 20_000 < share < 30_000 < whole) == ("tool_use", True)
    assert (run.turns, run.tool_calls, run.findings, run.usd) == (1, 1, [], pytest.approx(fake.usd))
    shown = {name.removeprefix("otel_claude.hold."): value for name, value in seen.chats[0].attributes.items()}
    wasted = pytest.approx(share * 25e-6, rel=0.01)
    assert [shown[name] for name in ("max_tokens", "lowered_by", "repeats", "repeat.cost.usd")] == [
        whole,
        "cap",
        1,
        wasted,
    ]
    assert seen.total("otel_claude_hold_repeat_cost_usd_total", gen_ai_agent_name="writer") == wasted
    assert (
        seen.total("otel_claude_hold_repeats_total")
        == seen.total("otel_claude_hold_lowered_total", reason="share")
        == 1
    )


def test_an_agents_share_follows_its_recent_replies(seen):
    fake = FakeClaude([Reply(output_tokens=n) for n in (100, 9000, 9000, 9000)])
    for usd in (2, 0.5, 1.6):
        with otel_claude.run("writer", limits=Limits(usd=usd)):
            ask(fake.client(timeout=60), False)
    new, short, _, long = (request.body["max_tokens"] for request in fake.requests)
    assert (new >= 24_000, 4096 <= short < 9000, 18_000 <= long < 24_000) == (True, True, True)


def test_a_wait_is_shown_and_is_no_part_of_the_calls_duration(seen):
    seen.instrument(holds="worst_case")
    with otel_claude.run(limits=Limits(usd=2)):
        at_once(FakeClaude([Reply(delay=0.3), "Done."]), [1, 2], False)
    (waited,) = (chat for chat in seen.chats if "otel_claude.hold.wait" in chat.attributes)
    wait = waited.attributes["otel_claude.hold.wait"]
    assert 0.2 < wait == seen.total("otel_claude_hold_wait_seconds_sum")
    spans = sum(chat.end_time - chat.start_time for chat in seen.chats) / 1e9
    assert seen.total("gen_ai_client_inference_duration_seconds_sum") < spans - wait / 2


@pytest.mark.parametrize("limit", [{"timeout": 0.05}, {"seconds": 0.5}], ids=["client's timeout", "run's seconds"])
def test_a_call_waits_no_longer_than_its_own_deadlines(seen, limit):
    seen.instrument(holds="worst_case")
    fake = FakeClaude()
    with otel_claude.run(limits=Limits(usd=2, seconds=limit.get("seconds"))), ThreadPoolExecutor(1) as pool:
        stream = pool.submit(fake.client().messages.create, **params(stream=True, **HUGE)).result()
        with pytest.raises(LimitExceeded) as stop:
            ask(fake.client(timeout=limit.get("timeout", 600)), False)
        list(stream)
    assert (stop.value.reason, fake.request_count) == ("busy", 1)


def test_older_runs_go_first(seen):
    seen.instrument(budgets=[Budget("day", usd=2)], store="memory://", holds="worst_case")
    fake = FakeClaude()
    client = fake.async_client(timeout=60)

    async def agent(name, go):
        async with otel_claude.run(name):
            await go.wait()
            await async_ask(client, False, messages=user(name))

    async def main():
        gates = {name: asyncio.Event() for name in ("old", "middle", "young")}
        agents = [asyncio.create_task(agent(*pair)) for pair in gates.items()]
        stream = await asyncio.create_task(client.messages.create(**params(stream=True, **HUGE)))
        for gate in reversed(gates.values()):
            gate.set()
            await asyncio.sleep(0.02)
        await stream.close()
        await asyncio.gather(*agents)

    asyncio.run(main())
    assert [request.messages[0]["content"] for request in fake.requests[1:]] == ["old", "middle", "young"]


def test_a_sync_call_on_an_event_loop_does_not_wait_for_the_tasks_that_it_blocks(seen):
    seen.instrument(holds="worst_case")
    fake = FakeClaude([Reply(delay=0.05), "Done."])

    async def main():
        other = asyncio.create_task(async_ask(fake.async_client(timeout=60), False, max_tokens=40_000))
        while not fake.request_count:
            await asyncio.sleep(0)
        ask(fake.client(timeout=60), False)
        await other

    with otel_claude.run(limits=Limits(usd=2)):
        asyncio.run(main())
    assert [request.body["max_tokens"] // 10_000 for request in fake.requests] == [4, 3]


def test_a_large_call_is_not_starved_by_another_process_that_is_never_done(seen, monkeypatch):
    monkeypatch.setattr("otel_claude.ledger.holds._HURRY_SECONDS", 0.02)
    seen.instrument(holds="worst_case")
    fake = FakeClaude()
    with otel_claude.run(limits=Limits(usd=2)), ThreadPoolExecutor(1) as pool:
        small = pool.submit(fake.client().messages.create, **params(stream=True)).result()
        assert ask(fake.client(timeout=20), False).stop_reason == "end_turn"
        small.close()
    assert 70_000 < fake.requests[1].body["max_tokens"] < 72_500


@pytest.mark.parametrize(
    "unsafe",
    [
        {"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]},
        {"extra_body": {"mcp_servers": [{"type": "url", "name": "crm", "url": "https://crm.invalid"}]}},
        {"extra_headers": {"Idempotency-Key": "once"}},
    ],
    ids=["server tools", "MCP", "idempotency key"],
)
def test_a_call_that_is_not_safe_to_repeat_is_sent_once(seen, unsafe):
    fake = FakeClaude(Reply(output_tokens=30_000))
    with otel_claude.run(limits=Limits(usd=2)):
        assert ask(fake.client(timeout=60), False, **unsafe).stop_reason == "end_turn"
    assert fake.request_count == 1


def test_a_plain_call_whose_body_the_caller_reads_is_sent_once(seen):
    fake = FakeClaude(Reply(output_tokens=30_000))
    with otel_claude.run(limits=Limits(usd=2)):
        with fake.client(timeout=60).messages.with_streaming_response.create(**params(**HUGE)) as response:
            assert response.parse().stop_reason == "end_turn"
        assert fake.request_count == 1


@pytest.mark.parametrize("where", ["bedrock", "relay"])
def test_a_stream_whose_bill_goes_on_when_it_is_closed_holds_its_worst_case(seen, where):
    seen.instrument(budgets=[Budget("day", usd=2)], store="memory://", holds="worst_case" if where == "relay" else None)
    fake = FakeClaude()
    bedrock = anthropic.AnthropicBedrock(api_key="k", aws_region="us-east-1", http_client=fake.http_client())
    with (bedrock if where == "bedrock" else fake.client()).messages.create(**params(stream=True, **HUGE)):
        assert otel_claude.balance("day").held > 1.99


def test_reply_tokens_lowers_every_call_and_reaching_it_raises_nothing(seen):
    seen.instrument(limits=Limits(reply_tokens=2000))
    fake = FakeClaude(Reply(output_tokens=ENDLESS))
    client, thinking = fake.client(timeout=60), {"type": "enabled", "budget_tokens": 3000}
    with otel_claude.run(limits=Limits(usd=2)):
        assert ask(client, True).stop_reason == "max_tokens"
    assert ask(client, False).stop_reason == ask(client, False, thinking=thinking).stop_reason == "max_tokens"
    ask(client, False, max_tokens=50)
    assert [request.body["max_tokens"] for request in fake.requests] == [2000, 2000, 3001, 50]


@streamed_or_not
def test_warn_changes_no_request(seen, stream):
    fake = FakeClaude()
    with otel_claude.run(limits=Limits(usd=0.5, reply_tokens=100, on_limit="warn")):
        ask(fake.client(timeout=60), stream)
    assert fake.requests[0].body["max_tokens"] == 128_000


def test_the_start_of_a_stream_corrects_its_hold(seen):
    seen.instrument(budgets=[Budget("day", usd=2)], store="memory://")
    fake = FakeClaude(Reply(input_tokens=10_000, output_tokens=ENDLESS, tokens_per_second=10))
    with fake.client().messages.create(**params(stream=True, messages=user("word " * 40_000), **HUGE)) as stream:
        next(stream)
        assert otel_claude.balance("day").held == pytest.approx(10_000 * 5e-6 + 12_000 * 27.5e-6, rel=0.01)


def test_a_slow_store_closes_no_stream(seen, tmp_path, monkeypatch):
    from otel_claude.ledger.stores.sqlite import SqliteStore

    seen.instrument(budgets=[Budget("day", usd=2)], store=f"sqlite://{tmp_path}/ledger.db")
    fake, renew = FakeClaude(lengths), SqliteStore.renew
    monkeypatch.setattr(SqliteStore, "renew", lambda *args: time.sleep(0.3) or renew(*args))
    assert ask(fake.client(), True, messages=user("18000")).stop_reason == "end_turn"
    assert (otel_claude.balance("day").spent, otel_claude.balance("day").held) == (pytest.approx(fake.usd), 0)


@pytest.mark.parametrize("how", ["closed", "dropped", "cancelled"])
def test_a_stream_near_its_cap_ends_with_its_reader(seen, how):
    fake = FakeClaude(Reply(output_tokens=ENDLESS, tokens_per_second=200))

    async def main():
        async with connected(fake, anthropic.AsyncAnthropic) as client:
            reading = asyncio.create_task(async_ask(client, True))
            await asyncio.to_thread(eventually, lambda: fake.tokens > 40)
            reading.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await reading
            await asyncio.to_thread(eventually, lambda: fake.in_flight == 0)

    with otel_claude.run(limits=Limits(usd=2)) as run:
        if how == "cancelled":
            asyncio.run(main())
        else:
            with connected(fake) as client:
                stream = client.messages.create(**params(stream=True, **HUGE))
                for _ in range(10):
                    next(stream)
                stream = stream.close() if how == "closed" else None
                eventually(lambda: gc.collect() >= 0 and fake.in_flight == 0)
    assert 0 < run.usd == pytest.approx(seen.cost(basis="estimated"))
    assert fake.usd < 0.1


def test_a_call_is_refused_and_not_cut_where_its_agents_usual_reply_would_not_fit(seen):
    fake = FakeClaude(Reply(output_tokens=1000))
    with otel_claude.run(limits=Limits(usd=0.045)), pytest.raises(LimitExceeded) as stop:
        for _ in range(3):
            fake.client().messages.create(**params())
    assert (fake.request_count, stop.value.reply) == (2, None)


@pytest.mark.parametrize("kind", ["sync", "async", "aiohttp"])
def test_a_stream_that_is_dropped_unread_far_from_any_cap_stops_being_billed(seen, kind):
    fake = FakeClaude(Reply(output_tokens=ENDLESS, tokens_per_second=100))

    def has_stopped():
        return gc.collect() >= 0 and otel_claude.flush() is None and fake.in_flight == 0

    async def main(url):
        http = anthropic.DefaultAioHttpClient() if kind == "aiohttp" else None
        async with anthropic.AsyncAnthropic(api_key="k", base_url=url, http_client=http) as client:
            await client.messages.create(**params(stream=True, **HUGE))
            await asyncio.to_thread(eventually, has_stopped)

    with fake.serve() as url, anthropic.Anthropic(api_key="k", base_url=url) as client:
        if kind == "sync":
            client.messages.create(**params(stream=True, **HUGE))
            eventually(has_stopped)
        else:
            asyncio.run(main(url))
    assert seen.cost(basis="estimated") > 0


@needs_sdk(2, 2)
def test_a_cached_prompt_on_a_thread_can_spend_nearly_all_of_a_budget(seen):
    @anthropic.beta_tool
    def search(page: int) -> str:
        """Searches."""
        return f"Page {page}."

    seen.instrument(budgets=[Budget("day", usd=0.5)], store="memory://")
    fake = FakeClaude(lambda request: Reply(Call("search", {"page": request.turn}), output_tokens=130))
    system = [{"type": "text", "text": "word " * 16_000, "cache_control": {"type": "ephemeral"}}]
    with pytest.raises(LimitExceeded):
        fake.client(timeout=60).beta.messages.tool_runner(**params(system=system, tools=[search], **HUGE)).until_done()
    assert "previous_message_id" in fake.requests[-1].body["thread"]
    assert 0.45 < fake.usd <= 0.5
