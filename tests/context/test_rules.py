"""Which run a call belongs to, once blocks have exited, and where they decorate a function."""

import asyncio
import contextlib
import contextvars
import dataclasses
import inspect
import logging
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits, faults
from otel_claude.engine import conversations
from otel_claude.runs import tracker
from otel_claude.testing import Call, FakeClaude, Reply
from tests.support import TOOLS, answer, params, run_program, user


@pytest.fixture
def payer(seen):
    """Makes a call, and says which tenant paid for it."""
    payers, client = [], FakeClaude().client()
    seen.instrument(budgets=[Budget("day", usd=payers.append, per="tenant")], store="memory://")
    return lambda: client.messages.create(**params()) and payers[-1]


def events_of(tenant):
    with otel_claude.run(tenant=tenant):
        yield from range(9)


def test_a_suspended_generators_block_yields_to_the_drivers_own(payer):
    with (
        contextlib.closing(events_of("acme")) as events,
        otel_claude.run(tenant="globex"),
        ThreadPoolExecutor() as pool,
    ):
        next(events)
        assert (pool.submit(payer).result(), payer()) == ("globex", "globex")


def test_and_to_that_of_a_driver_that_is_a_generator_too(payer):
    def relay(events):
        with otel_claude.run():
            for _ in events:
                yield payer()

    with contextlib.closing(events_of("acme")) as events, contextlib.closing(relay(events)) as outer:
        assert [next(outer), contextvars.Context().run(next, outer)] == [None, None]


def test_a_task_that_a_generator_starts_keeps_its_cap_and_one_that_its_driver_starts_does_not(payer):
    async def later(go):
        await go.wait()
        return payer()

    async def starter(go):
        async with otel_claude.run(tenant="acme"):
            yield asyncio.create_task(later(go))

    async def main():
        generator = starter(go := asyncio.Event())
        own, drivers = await anext(generator), asyncio.create_task(later(go))
        await generator.aclose()
        go.set()
        return await own, await drivers

    assert asyncio.run(main()) == ("acme", None)


@pytest.mark.parametrize("uvloop", [False, True], ids=["asyncio", "uvloop"])
def test_work_that_a_loop_callback_begins_after_the_block_has_no_run(payer, seen, uvloop):
    async def call():
        return payer()

    async def main():
        loop, began = asyncio.get_running_loop(), asyncio.Queue()
        async with otel_claude.run(tenant="acme"):
            handed_off = asyncio.create_task(call())
            loop.call_later(0.01, lambda: began.put_nowait((payer(), asyncio.ensure_future(call()))))
        direct, task = await began.get()
        return await handed_off, direct, await task

    assert (pytest.importorskip("uvloop") if uvloop else asyncio).run(main()) == ("acme", None, None)
    assert [chat.parent is None for chat in seen.chats] == [False, True, True]


def test_a_coroutine_that_a_thread_hands_to_a_loop_keeps_the_run(payer):
    async def call():
        return payer()

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        with otel_claude.run(tenant="acme"):
            handed_off = asyncio.run_coroutine_threadsafe(call(), loop)
        assert loop.run_until_complete(asyncio.wrap_future(handed_off, loop=loop)) == "acme"


def after_its_block(work, **block):
    """Runs `work` in a pool job that outlives the block that submitted it."""
    with ThreadPoolExecutor(1) as pool:
        with otel_claude.run("api", **block):
            job = pool.submit(lambda: exited.wait() and work()) if (exited := threading.Event()) else None
        exited.set()
        return job.result()


def test_a_block_after_its_parents_has_exited_takes_only_its_name_and_labels(seen):
    def job():
        with otel_claude.run(session="job") as run:
            FakeClaude().client().messages.create(**params())
        return run.to_dict()

    got = after_its_block(job, tenant="acme", limits=Limits(usd=0, turns=0))
    assert [got[key] for key in ("name", "tenant", "session", "turns")] == ["api", "acme", "job", 1]
    assert [(run.parent, run.attributes["otel_claude.run.turns"]) for run in seen.runs] == [(None, 0), (None, 1)]


def test_but_an_open_block_further_out_still_caps_it(seen):
    def job():
        with otel_claude.run("job"):
            FakeClaude().client().messages.create(**params())

    with otel_claude.run(limits=Limits(usd=0)), pytest.raises(LimitExceeded):
        after_its_block(job)


def test_jobs_that_each_start_the_next_do_not_pile_up(seen):
    async def job(left, done):
        async with otel_claude.run("poll"):
            if left:
                tasks.append(asyncio.create_task(job(left - 1, done)))
            else:
                (thread := threading.Thread(target=int)).start()
                done.set_result(thread.join())

    async def main():
        await job(1500, done := asyncio.Future())
        await done

    tasks = []
    asyncio.run(main())
    assert [run.parent for run in seen.runs] == [None] * 1501


def test_another_tenants_block_in_another_task_takes_nothing_and_warns_once_of_the_cap(seen, caplog):
    async def serve(tenant):
        async with otel_claude.run(tenant=tenant) as run:
            await FakeClaude().async_client().messages.create(**params())
        return run.to_dict()["name"]

    async def main():
        async with otel_claude.run("first", tenant="acme", limits=Limits(usd=0)):
            assert await asyncio.gather(serve("globex"), serve("initech")) == [None, None]
            for work in (asyncio.create_task(serve("acme")), serve("globex")):
                with pytest.raises(LimitExceeded):
                    await work

    asyncio.run(main())
    assert sum("free of its cap" in message for message in caplog.messages) == 1


@pytest.mark.slow
def test_greenlets_keep_the_run():
    pytest.importorskip("gevent")
    bill, counted, acme, after = run_program(Path(__file__).parent / "programs" / "greenlets.py")
    assert 0.09 < bill == pytest.approx(counted) == acme <= 0.1
    assert after == "refused"


def test_it_decorates_each_kind_of_function_with_a_new_run_for_each_call(seen):
    client, billed = FakeClaude().client(), otel_claude.run("job", tenant="acme", limits=Limits(usd=0.03))

    def call():
        return client.messages.create(**params()).stop_reason

    @billed
    def plain(word):
        """Its own words."""
        return word, call()

    @billed
    async def coroutine(word):
        return word, call()

    @billed
    def generator():
        return (yield call()), call()

    @billed
    async def async_generator():
        try:
            yield (yield call())
        except KeyError:
            yield call()

    async def drive():
        steps = async_generator()
        got = [await anext(steps), await steps.asend("sent"), await steps.athrow(KeyError())]
        await steps.aclose()
        return got

    assert plain("a") == plain("a") == asyncio.run(coroutine("a")) == ("a", "end_turn")
    assert (next(steps := generator()), list(steps)) == ("end_turn", [])
    assert asyncio.run(drive()) == ["end_turn", "sent", "end_turn"]
    assert [(run.name, run.attributes["otel_claude.run.turns"]) for run in seen.runs] == [
        ("invoke_agent job", turns) for turns in (1, 1, 1, 2, 2)
    ]
    assert seen.cost(tenant="acme") == seen.cost()
    assert (plain.__doc__, list(inspect.signature(plain).parameters)) == ("Its own words.", ["word"])
    assert inspect.iscoroutinefunction(coroutine) and inspect.isasyncgenfunction(async_generator)


def test_a_decorated_context_manager_covers_its_body(payer):
    @contextlib.contextmanager
    @otel_claude.run(tenant="acme")
    def billed():
        yield

    with otel_claude.run():
        with billed():
            assert payer() == "acme"
        assert payer() is None


def test_limits_that_dataclasses_replace_has_changed_still_inherit_the_rest(seen):
    seen.instrument(limits=Limits(usd=0.001))
    changed = dataclasses.replace(dataclasses.replace(Limits(turns=5), seconds=60), tool_calls=9)
    with otel_claude.run(limits=changed), pytest.raises(LimitExceeded, match=r"\$0\.001"):
        FakeClaude().client().messages.create(**params())
    with otel_claude.run(limits=dataclasses.replace(Limits(usd=None), turns=5)):
        assert FakeClaude().client().messages.create(**params()).stop_reason == "end_turn"


def test_an_amount_function_sees_its_callers_context_from_an_async_client(seen, store):
    plan = contextvars.ContextVar("plan", default=None)
    seen.instrument(budgets=[Budget("day", usd=lambda _: plan.get())], store=store)

    async def main():
        plan.set(0.001)
        await FakeClaude().async_client().messages.create(**params())

    with pytest.raises(LimitExceeded, match="budget 'day'"):
        asyncio.run(main())


@pytest.mark.parametrize("is_summarised", [False, True])
def test_a_loop_that_was_forgotten_keeps_what_it_had_spent(seen, monkeypatch, is_summarised):
    monkeypatch.setattr(tracker, "MOST_OPEN", 3)
    monkeypatch.setattr(conversations, "MOST_ANSWERED", 3)
    seen.instrument(limits=Limits(usd=0.015))
    client, loops = FakeClaude(Reply(Call("search"), input_tokens=100, output_tokens=500)).client(), []
    for number in range(20):
        loops.append(messages := user(f"Job {number}"))
        answer(messages, client.messages.create(**params(messages=messages, tools=TOOLS, max_tokens=500)))
    for messages in loops:
        if is_summarised:
            messages[:1] = user("So far, we have begun to search.")
        with pytest.raises(LimitExceeded):
            client.messages.create(**params(messages=messages, tools=TOOLS, max_tokens=500))


@pytest.mark.parametrize("call_id", ["call_0", "functions.search_orders:0"])
@pytest.mark.parametrize("is_dear", [True, False])
def test_forgotten_loops_that_a_relay_gave_one_id_keep_their_own_spending(seen, monkeypatch, call_id, is_dear):
    monkeypatch.setattr(tracker, "MOST_OPEN", 3)
    monkeypatch.setattr(conversations, "MOST_ANSWERED", 3)
    seen.instrument(limits=Limits(usd=0.015))

    def send(messages, call, tokens):
        client = FakeClaude(Reply(call, input_tokens=100, output_tokens=tokens)).client()
        return client.messages.create(**params(messages=messages, tools=TOOLS, max_tokens=500))

    messages, call = user("Our job"), Call("search", id=call_id)
    answer(messages, send(messages, call, 500 if is_dear else 10))
    send(user("A stranger's job"), call, 10 if is_dear else 500)
    for number in range(20):
        send(user(f"Job {number}"), Call("search"), 10)

    with pytest.raises(LimitExceeded) if is_dear else contextlib.nullcontext():
        assert send(messages, Call("search"), 500).stop_reason == "tool_use"


@pytest.mark.slow
def test_half_a_million_forgotten_loops_are_all_kept_in_little_memory():
    keys = [hash((7, number)) for number in range(1_200_000)]
    tracemalloc.start()
    try:
        forgotten = conversations.Forgotten()
        for number, key in enumerate(keys):
            forgotten.put(key, (number * 10**9 + 1, number))
        size, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size < 22_000_000
    oldest = range(700_000, 750_000)
    assert all(forgotten.get(keys[number]) == (number * 10**9 + 1, number) for number in oldest)
    assert forgotten.get(keys[0]) is None


def test_many_different_findings_silence_no_later_warning(seen, caplog, monkeypatch):
    monkeypatch.setattr(faults, "_MOST_REMEMBERED", 20)
    client = FakeClaude().client()
    for name in range(30):
        client.messages.create(**params(tools=[{"name": f"t{name}", "input_schema": {"type": "object"}}]))
    assert sum(record.levelno == logging.WARNING for record in caplog.records) == 30


def test_it_decorates_a_function_whose_kind_another_decorator_hides(payer):
    def billed(function):
        return otel_claude.run(tenant="acme")(lambda: function())

    async def coroutine():
        return payer()

    def generator():
        yield payer()

    async def async_generator():
        yield payer()

    async def drive():
        return [await billed(coroutine)(), *billed(generator)(), *[one async for one in billed(async_generator)()]]

    assert asyncio.run(drive()) == ["acme"] * 3


STREAMS = {
    "stream": lambda client: client.messages.stream(**params()),
    "beta": lambda client: client.beta.messages.stream(**params()),
    "raw": lambda client: client.messages.with_streaming_response.create(**params()),
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_that_is_entered_after_its_block_is_still_that_blocks(seen, kind, is_async):
    fake = FakeClaude()

    async def read(manager):
        if is_async:
            async with manager as stream:
                await (stream.parse() if kind == "raw" else stream.until_done())
        else:
            with manager as stream:
                stream.parse() if kind == "raw" else stream.until_done()

    client = fake.async_client() if is_async else fake.client()
    with otel_claude.run(tenant="acme") as run:
        paid = STREAMS[kind](client)
    with otel_claude.run(limits=Limits(usd=0)):
        refused = STREAMS[kind](client)

    asyncio.run(read(paid))
    with pytest.raises(LimitExceeded):
        asyncio.run(read(refused))
    assert fake.usd > 0
    assert seen.cost(tenant="acme") == pytest.approx(fake.usd) == run.usd
    assert format(seen.chats[0].context.trace_id, "032x") == run.trace_id


def test_but_a_block_inside_that_one_comes_first(seen):
    with otel_claude.run() as outer:
        manager = STREAMS["stream"](FakeClaude().client())
        with otel_claude.run() as inner, manager as stream:
            stream.until_done()
    assert outer.usd == inner.usd > 0
