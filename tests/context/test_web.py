"""Runs, holds and telemetry inside a web framework, which has its own ways with threads, tasks and signals."""

import asyncio
import gc
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import anyio
import pytest
from fastapi import Depends, FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from starlette.concurrency import run_in_threadpool

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits
from otel_claude.testing import FakeClaude, Reply
from tests.monitoring import try_fetch
from tests.servers import otlp_http
from tests.support import eventually, params, program_env

PROGRAMS = Path(__file__).parent / "programs"

BIG = params(max_tokens=8000)


@pytest.fixture
def fake():
    return FakeClaude([Reply(input_tokens=50, output_tokens=1000)])


async def in_task_group(call):
    async with asyncio.TaskGroup() as group:
        group.create_task(call())


async def in_anyio_group(call):
    async with anyio.create_task_group() as group:
        group.start_soon(call)


@pytest.mark.parametrize("uvloop", [False, True], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize(
    "start",
    [
        lambda call, _: asyncio.gather(call()),
        lambda call, _: asyncio.wait_for(call(), 60),
        lambda call, _: in_task_group(call),
        lambda call, _: in_anyio_group(call),
        lambda _, call: asyncio.to_thread(call),
        lambda _, call: run_in_threadpool(call),
        lambda _, call: asyncio.get_running_loop().run_in_executor(None, call),
    ],
    ids=["gather", "wait_for", "TaskGroup", "anyio group", "to_thread", "run_in_threadpool", "run_in_executor"],
)
def test_work_that_a_generator_starts_has_its_run_when_a_keep_alive_task_resumes_it(seen, fake, start, uvloop):
    async def async_call():
        await fake.async_client().messages.create(**params())

    async def events():
        async with otel_claude.run(tenant="acme"):
            for _ in range(3):
                yield "data: thinking\n\n"
                await start(async_call, lambda: fake.client().messages.create(**params()))

    async def main():
        generator = events()
        while await asyncio.ensure_future(anext(generator, None)):
            pass
        await async_call()

    (pytest.importorskip("uvloop") if uvloop else asyncio).run(main())
    assert seen.cost(tenant="acme") == pytest.approx(fake.usd * 3 / 4)
    assert [chat.parent and chat.parent.span_id for chat in seen.chats] == [seen.runs[0].context.span_id] * 3 + [None]


def direct():
    with otel_claude.run(tenant="acme", limits=Limits(usd=0.05)) as run:
        yield run


def delegating():
    yield from direct()


@pytest.mark.parametrize("billed", [direct, delegating])
@pytest.mark.parametrize("path", ["/sync", "/async", "/stream"])
def test_a_block_in_a_sync_dependency_covers_its_request_and_no_other(seen, fake, path, billed):
    app = FastAPI()

    def spend():
        with pytest.raises(LimitExceeded):
            for _ in range(10):
                fake.client().messages.create(**params())
        yield "stopped"

    @app.get("/sync", dependencies=[Depends(billed)])
    def in_thread():
        return next(spend())

    @app.get("/async", dependencies=[Depends(billed)])
    async def on_loop():
        return next(spend())

    @app.get("/stream", dependencies=[Depends(billed)])
    def streamed():
        return StreamingResponse(spend())

    @app.get("/free")
    def free():
        return fake.client().messages.create(**params()).stop_reason

    with TestClient(app) as http:
        assert "stopped" in http.get(path).text
        assert seen.cost(tenant="acme") == pytest.approx(capped := fake.usd)
        assert "end_turn" in http.get("/free").text
    assert seen.cost(tenant="acme") == pytest.approx(capped)
    *billed_traces, free_trace = (chat.context.trace_id for chat in seen.chats)
    assert set(billed_traces) == {seen.runs[0].context.trace_id} != {free_trace}


def test_a_block_entered_and_left_on_threads_stays_with_its_tasks_and_not_with_its_awaiter(seen, fake):
    async def call(after):
        await after.wait()
        await fake.async_client().messages.create(**params())

    async def main():
        block, left = otel_claude.run(tenant="acme"), asyncio.Event()
        await run_in_threadpool(block.__enter__)
        task = asyncio.create_task(call(left))
        await run_in_threadpool(block.__exit__, None, None, None)
        left.set()
        await task
        assert seen.cost(tenant="acme") == pytest.approx(fake.usd)
        await call(left)

    asyncio.run(main())
    assert (seen.cost(tenant="acme"), seen.chats[1].parent) == (pytest.approx(fake.usd / 2), None)


def words(client):
    with otel_claude.run(tenant="acme"), client.messages.stream(**BIG) as stream:
        yield from stream.text_stream


@pytest.mark.parametrize("pool", ["anyio", "executor", "to_thread"])
def test_a_request_waits_for_the_stream_that_another_left_open_on_its_thread(seen, caplog, pool):
    seen.instrument(budgets=[Budget("day", usd=0.15, per="tenant")], store="memory://", holds="worst_case")
    fake = FakeClaude([Reply("one two three " * 10)])

    def other():
        with otel_claude.run(tenant="acme"):
            return fake.client().messages.create(**BIG).stop_reason

    async def main(executor):
        (loop := asyncio.get_running_loop()).set_default_executor(executor)
        ways = {"anyio": run_in_threadpool, "executor": partial(loop.run_in_executor, None)}
        on_thread = ways.get(pool, asyncio.to_thread)
        await on_thread(next, generator := words(fake.client()))
        waiting = asyncio.ensure_future(on_thread(other))
        while "Calls are waiting" not in caplog.text and not waiting.done():
            await asyncio.sleep(0.005)
        assert (waiting.done(), fake.request_count) == (False, 1)
        list(generator)
        return await waiting

    with ThreadPoolExecutor(1) as executor:
        assert asyncio.run(main(executor)) == "end_turn"
    assert [request.body["max_tokens"] for request in fake.requests] == [8000, 8000]


def test_the_hold_of_a_response_that_a_server_dropped_without_closing_is_freed_for_the_next_call(seen):
    seen.instrument(budgets=[Budget("day", usd=0.15, per="tenant")], store="memory://", max_wait=20)
    fake = FakeClaude([Reply("one two three " * 10)])
    gc.disable()
    try:
        cycle = [words(fake.client())]
        cycle.append(cycle)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(next, cycle[0]).result()
        del cycle
        with otel_claude.run(tenant="acme"):
            assert fake.client().messages.create(**BIG).stop_reason == "end_turn"
    finally:
        gc.enable()
    assert otel_claude.balance("day", "acme").held == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGTERM")
def test_uvicorn_exports_before_it_dies_of_the_signal_that_shut_it_down():
    with otlp_http() as (url, received), socket.create_server(("127.0.0.1", 0)) as listener:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url}
        env |= {"OTEL_METRIC_EXPORT_INTERVAL": "600000", "OTEL_BSP_SCHEDULE_DELAY": "600000"}
        command = [sys.executable, "-m", "uvicorn", "web:app", f"--fd={listener.fileno()}"]
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with subprocess.Popen(command, cwd=PROGRAMS, env=program_env(env), pass_fds=[listener.fileno()]) as server:
            try:
                eventually(lambda: try_fetch(f"{address}/ready"), timeout=90)
                assert "end_turn" in try_fetch(address)
            finally:
                server.terminate()
    assert server.returncode == -signal.SIGTERM
    assert received.values("otel_claude.attempts") == [1]
    assert "invoke_agent web" in [span.name for span in received.spans]
