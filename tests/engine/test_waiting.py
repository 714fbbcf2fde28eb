"""Near a cap, calls wait for one another: in order, for a limited time, and never in a circle.

It takes large holds to make them wait, so these tests hold the worst case.
"""

import asyncio
import contextlib
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits
from otel_claude.ledger import holds
from otel_claude.testing import FakeClaude, Reply
from tests.engine.spending import BIG, CENT
from tests.support import eventually, params, user


@pytest.fixture
def seen(seen, monkeypatch):
    monkeypatch.setenv("OTEL_CLAUDE_HOLDS", "worst_case")
    return seen.instrument()


def test_a_burst_with_a_large_max_tokens_waits_in_order_and_is_not_refused(seen):
    fake = FakeClaude([Reply(delay=0.002)])
    client = fake.async_client(timeout=60)

    async def main():
        await client.messages.create(**params())  # a client's first calls go by way of a thread, in any order
        fake.requests.clear()
        await asyncio.gather(
            *(client.messages.create(**params(messages=user(str(n)), max_tokens=40_000)) for n in range(30))
        )

    with otel_claude.run(limits=Limits(usd=1)):
        asyncio.run(main())
    assert [(int(r.messages[0]["content"]), r.body["max_tokens"]) for r in fake.requests] == [
        (n, 40_000) for n in range(30)
    ]


def test_a_call_inside_the_callers_own_stream_shrinks_or_is_busy_and_never_waits(seen):
    fake = FakeClaude()
    client = fake.client()
    with otel_claude.run(limits=Limits(usd=0.2)):
        with client.messages.stream(**BIG), client.messages.stream(**BIG), pytest.raises(LimitExceeded) as stop:
            client.messages.create(**BIG)
        client.messages.create(**params())
    assert stop.value.reason == "busy"
    assert [request.body["max_tokens"] // 1000 for request in fake.requests] == [8, 3, 1]


def test_two_callers_with_streams_open_do_not_wait_for_each_other(seen, monkeypatch):
    monkeypatch.setattr(holds, "UNREAD_SECONDS", 0.05)
    client, both_open = FakeClaude().client(), threading.Barrier(2)

    def nested(_):
        with client.messages.stream(**BIG) as stream:
            both_open.wait()
            try:
                return client.messages.create(**BIG).stop_reason
            except LimitExceeded as stop:
                return stop.reason
            finally:
                stream.until_done()

    with otel_claude.run(limits=Limits(usd=0.28)), ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(nested, range(2))) in (["busy", "end_turn"], ["end_turn"] * 2)


@pytest.mark.parametrize("by", ["tasks", "threads"])
def test_streams_that_are_opened_together_and_read_later_do_not_wait_for_each_other(seen, monkeypatch, by):
    monkeypatch.setattr(holds, "UNREAD_SECONDS", 0.05)
    fake = FakeClaude()

    async def in_tasks():
        opening = [fake.async_client().messages.create(**BIG, stream=True) for _ in range(3)]
        return await asyncio.gather(*opening, return_exceptions=True)

    def in_threads():
        with ThreadPoolExecutor(3) as pool:
            jobs = [pool.submit(client.messages.create, **BIG, stream=True) for _ in range(3)]
        return [job.exception() or job.result() for job in jobs]

    client = fake.client()
    with otel_claude.run(limits=Limits(usd=0.2)):
        opened = asyncio.run(in_tasks()) if by == "tasks" else in_threads()
    assert [one.reason for one in opened if isinstance(one, LimitExceeded)] == ["busy"]
    assert [request.body["max_tokens"] // 1000 for request in fake.requests] == [8, 3]


@pytest.mark.parametrize("reader", ["sync", "async"])
def test_a_stream_whose_reader_waits_for_the_model_is_waited_for(seen, monkeypatch, reader):
    monkeypatch.setattr(holds, "UNREAD_SECONDS", 0.6)
    fake = FakeClaude([Reply("word", event_delay=1.8), "Done."])

    async def read():
        await anext(await fake.async_client().messages.create(**BIG, stream=True))

    def read_sync():
        with fake.client().messages.create(**BIG, stream=True) as stream:
            next(stream)

    with otel_claude.run(limits=Limits(usd=0.2)), ThreadPoolExecutor(1) as pool:
        pool.submit(read_sync if reader == "sync" else lambda: asyncio.run(read()))
        eventually(lambda: fake.request_count)
        fake.client().messages.create(**BIG)
    assert fake.requests[1].body["max_tokens"] == 8000


def test_running_out_of_patience_is_busy_and_does_not_stick(seen):
    seen.instrument(max_wait=0.05)
    client = FakeClaude().client()
    with otel_claude.run(limits=Limits(usd=0.15)), ThreadPoolExecutor(1) as pool:
        stream = contextvars.copy_context().run(client.messages.create, **BIG, stream=True)
        stop = pool.submit(client.messages.create, **BIG).exception()
        list(stream)
        assert pool.submit(client.messages.create, **BIG).result().stop_reason == "end_turn"
    assert (stop.reason, "max_wait" in str(stop)) == ("busy", True)


def test_one_tenants_queue_does_not_hold_up_another(seen, store):
    seen.instrument(budgets=[Budget("each", usd=0.15, per="tenant"), Budget("all", usd=9)], store=store)
    client = FakeClaude().client()

    def call(tenant):
        with otel_claude.run(tenant=tenant):
            return client.messages.create(**BIG)

    with ThreadPoolExecutor(2) as pool:
        with otel_claude.run(tenant="a"):
            stream = contextvars.copy_context().run(client.messages.create, **BIG, stream=True)
        waiting = pool.submit(call, "a")
        assert pool.submit(call, "b").result(20)
        assert not waiting.done()
        list(stream)
        assert waiting.result(20)


def test_cancelled_waiters_leave_nothing_behind(seen, store):
    seen.instrument(budgets=[Budget("day", usd=0.15)], store=store)
    client = FakeClaude([Reply(delay=0.002)]).async_client()

    async def main():
        for ticks in range(40):
            tasks = [asyncio.create_task(client.messages.create(**BIG)) for _ in range(3)]
            for _ in range(ticks):
                await asyncio.sleep(0)
            tasks[ticks % 3].cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    with contextlib.suppress(LimitExceeded):
        asyncio.run(main())
    eventually(lambda: otel_claude.balance("day").held == 0)
    assert otel_claude.balance("day").spent == pytest.approx(seen.cost())


def test_tasks_wait_for_one_another_under_trio_too(seen, tmp_path):
    seen.instrument(budgets=[Budget("day", usd=0.2)], store=f"sqlite://{tmp_path}/ledger.db")
    fake = FakeClaude([CENT])
    client = fake.async_client()

    async def main():
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(lambda: client.messages.create(**BIG))

    trio.run(main)
    assert [request.body["max_tokens"] for request in fake.requests] == [8000] * 5
    assert (otel_claude.balance("day").spent, otel_claude.balance("day").held) == (pytest.approx(fake.usd), 0)


def test_a_call_does_not_wait_for_ever_on_the_stream_of_the_task_that_awaits_it(seen):
    fake = FakeClaude([Reply(input_tokens=50, output_tokens=10)])
    client, big = fake.async_client(), params(max_tokens=8000)

    async def main():
        async with otel_claude.run(limits=Limits(usd=0.2)), client.messages.stream(**big):
            await asyncio.create_task(client.messages.create(**big))

    asyncio.run(main())
    assert [request.body["max_tokens"] // 1000 for request in fake.requests] == [8, 3]


def test_streams_that_each_await_a_child_tasks_call_do_not_wait_for_each_other(seen, monkeypatch):
    fake = FakeClaude([Reply(input_tokens=50, output_tokens=10)])
    monkeypatch.setattr(holds, "UNREAD_SECONDS", 0.05)
    seen.instrument(max_wait=20)
    client, big, both_open = fake.async_client(), params(max_tokens=8000), asyncio.Barrier(2)

    async def moderated():
        async with client.messages.stream(**big):
            await both_open.wait()
            return await asyncio.create_task(client.messages.create(**big))

    async def main():
        async with otel_claude.run(limits=Limits(usd=0.28)):
            return await asyncio.gather(moderated(), moderated(), return_exceptions=True)

    outcomes = asyncio.run(main())
    assert max(getattr(one, "stop_reason", None) or one.reason for one in outcomes) == "end_turn"
    assert not any("max_wait" in str(one) for one in outcomes)
