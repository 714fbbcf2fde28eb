"""The gauges of what is in flight, of the fastest spenders and of the rate limits."""

import asyncio
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import anthropic
import pytest
import time_machine
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import multiprocess

import otel_claude
from otel_claude import Limits
from otel_claude.engine import activity
from otel_claude.telemetry import meter
from otel_claude.testing import Call, Fail, FakeClaude, Reply
from tests.support import MODEL, TOOLS, agent, eventually, free_port, params, result, start_program
from tests.telemetry.reading import scrape
from tests.telemetry.traffic import rate_limit


def gauge(seen, name, *labels):
    samples = seen.samples(f"otel_claude_{name}")
    return {tuple(sample.labels.get(label) for label in labels): sample.value for sample in samples}


def tools_in_flight(seen):
    return gauge(seen, "tools_in_flight", "gen_ai_tool_name", "state")


async def until(check):
    async with asyncio.timeout(20):
        while not check():
            await asyncio.sleep(0.01)


def test_hung_calls_are_counted_with_the_age_of_the_oldest_until_they_end(seen):
    fake = FakeClaude(Reply(delay=600))

    async def main():
        async with otel_claude.run("support"):
            client = fake.async_client()
            calls = [asyncio.create_task(client.messages.create(**params())) for _ in range(15)]
            await until(lambda: fake.in_flight == 15)
            labels = "gen_ai_request_model", "gen_ai_agent_name", "state"
            assert gauge(seen, "calls_in_flight", *labels) == {(MODEL, "support", "sent"): 15}
            assert gauge(seen, "runs_in_flight", "gen_ai_agent_name") == {("support",): 1}
            with time_machine.travel(time.time() + 420):
                assert 420 <= seen.total("otel_claude_calls_oldest_seconds") < 480
                assert 420 <= seen.total("otel_claude_calls_longest_silence_seconds") < 480
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)

    asyncio.run(main())
    assert not gauge(seen, "calls_in_flight") and not gauge(seen, "runs_in_flight")


def test_a_call_that_waits_for_money_is_told_apart(seen):
    fake = FakeClaude(Reply(delay=600))

    async def main():
        async with otel_claude.run(limits=Limits(usd=0.025)):
            calls = [asyncio.create_task(fake.async_client().messages.create(**params())) for _ in range(2)]
            await until(lambda: gauge(seen, "calls_in_flight", "state") == {("sent",): 1, ("waiting",): 1})
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)

    asyncio.run(main())


@pytest.mark.parametrize("stream", [False, True])
def test_an_untimed_tool_is_running_in_a_block_and_only_unanswered_outside_one(seen, stream):
    found = []

    def look(block):
        found.append(tools_in_flight(seen))
        return result(block)

    with otel_claude.run():
        agent(FakeClaude([Call("search"), "Done."]).client(), look, stream=stream)
    agent(FakeClaude([Call("search"), "Done."]).client(), look, stream=stream)
    assert found == [{("search", "running"): 1}, {("search", "unanswered"): 1}]
    assert not tools_in_flight(seen)


def test_of_timed_tools_only_the_one_at_work_counts(seen):
    reply = FakeClaude([[Call("search"), Call("lookup")]]).client().messages.create(**params(tools=TOOLS))
    for block in reply.content:
        with otel_claude.tool_call(block):
            assert tools_in_flight(seen) == {(block.name, "running"): 1}
            with time_machine.travel(time.time() + 400):
                assert 400 <= seen.total("otel_claude_tools_oldest_seconds") < 460
    assert not tools_in_flight(seen)


def test_structured_output_and_a_loop_that_was_given_up_are_not_running(seen):
    with otel_claude.run():
        forced = params(tools=TOOLS, tool_choice={"type": "tool", "name": "lookup"})
        FakeClaude(Call("lookup")).client().messages.create(**forced)
        assert not tools_in_flight(seen)
        FakeClaude(Call("search")).client().messages.create(**params(tools=TOOLS))
        FakeClaude().client().messages.create(**params())
        assert tools_in_flight(seen) == {("search", "unanswered"): 1}


def test_a_tool_whose_sub_agent_is_at_work_is_delegating(seen):
    found = []

    def look(block):
        found.append(tools_in_flight(seen))
        return result(block)

    def delegate(block):
        with otel_claude.tool_call(block), otel_claude.run("researcher"):
            agent(FakeClaude([Call("lookup"), "Found."]).client(), look)
        return result(block)

    with otel_claude.run("lead"):
        agent(FakeClaude([Call("search"), "Done."]).client(), delegate)
    assert found == [{("search", "delegating"): 1, ("lookup", "running"): 1}]


def test_a_big_spender_is_named_after_any_number_of_small_ones_and_for_five_minutes(seen, monkeypatch):
    monkeypatch.setattr(meter, "_MOST_TENANTS", 40)
    small, big = FakeClaude(keep_requests=False).client(), FakeClaude(Reply(output_tokens=1000))
    for tenant in range(300):
        with otel_claude.run(tenant=tenant):
            small.messages.create(**params())
        if tenant > 200 and tenant % 30 == 0:
            with otel_claude.run(tenant="burner"):
                big.client().messages.create(**params())
    spenders = gauge(seen, "tenant_recent_cost_usd", "tenant")
    assert (len(spenders), spenders["burner",]) == (10, pytest.approx(big.usd))
    assert not seen.cost(tenant="burner")
    with time_machine.travel(time.time() + 301):
        assert not gauge(seen, "tenant_recent_cost_usd")


@pytest.mark.parametrize("step", ["Hi.", Fail(429)])
def test_rate_limits_come_from_the_last_response_and_fill_up_again(seen, step, monkeypatch):
    fake = FakeClaude(step, headers=rate_limit(30) | rate_limit(0, "output-tokens") | rate_limit("many", "tokens"))
    try:
        fake.client(max_retries=0).messages.create(**params())
    except anthropic.RateLimitError:
        assert isinstance(step, Fail)
    left = gauge(seen, "rate_limit_remaining", "gen_ai_request_model", "kind")
    assert left == {(MODEL, "requests"): 30, (MODEL, "output_tokens"): 0}
    monkeypatch.setattr(activity, "_REFILL_SECONDS", 0)
    full = {("requests",): 1000, ("output_tokens",): 1000}
    assert gauge(seen, "rate_limit_remaining", "kind") == gauge(seen, "rate_limit_limit", "kind") == full


def test_a_pushed_gauge_falls_to_zero_rather_than_go_missing():
    reader = InMemoryMetricReader()
    otel_claude.instrument(meter_provider=MeterProvider([reader]))

    def runs():
        metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        return [point.value for m in metrics if m.name == "otel_claude.runs.in_flight" for point in m.data.data_points]

    with otel_claude.run("support"):
        assert runs() == [1]
    assert runs() == [0]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="its workers share nothing")
@pytest.mark.parametrize("route", ["shared port", "multiprocess mode"])
def test_workers_that_are_scraped_as_one_add_up_until_one_dies(route, tmp_path):
    port, names = free_port(), ("tools_in_flight", "tenant_recent_cost_usd", "rate_limit_remaining")

    def shown():
        if route == "shared port":
            values = scrape(f"http://127.0.0.1:{port}")
        else:
            families = multiprocess.MultiProcessCollector(None, tmp_path).collect()
            values = {family.name: [sample.value for sample in family.samples] for family in families}
        return [values.get(f"otel_claude_{name}") for name in names]

    with ExitStack() as stack:

        def start(remaining):
            program = Path(__file__).parent / "programs/in_a_tool.py"
            if route == "shared port":
                worker = start_program(program, remaining, port, env={"TMPDIR": tmp_path})
            else:
                worker = start_program(program, remaining, env={"PROMETHEUS_MULTIPROC_DIR": tmp_path})
            stack.enter_context(worker)
            stack.callback(worker.kill)
            return worker

        start(700)
        doomed = start(30)
        eventually(lambda: shown() == [[2], [0.03], [30]], timeout=60)
        doomed.kill()
        doomed.wait()
        multiprocess.mark_process_dead(doomed.pid, tmp_path)
        eventually(lambda: shown()[:2] == [[1], [0.015]], timeout=60)
