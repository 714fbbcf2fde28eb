"""One trace for each run, with one span for each turn and each tool call."""

import asyncio
import gc
import json
import time
from pathlib import Path

import anthropic
import pytest
import time_machine
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

import otel_claude
from otel_claude import Limits
from otel_claude.runs import tracker
from otel_claude.testing import Call, Fail, FakeClaude, Reply
from tests.support import (
    MODEL,
    SDK_TRACES,
    TOOLS,
    agent,
    answer,
    async_agent,
    eventually,
    failing,
    needs_sdk,
    params,
    result,
    run_program,
    seconds,
    user,
    uses,
)

PROGRAMS = Path(__file__).parent / "programs"

SCRIPT = [Call("search", {"q": "x"}), [Call("lookup", {"id": 1}), Call("lookup", {"id": 2})], "Done."]
TIMING = "otel_claude.tool.timing"
tracer = trace.get_tracer("app")


@pytest.mark.parametrize("sdk_tracing", [True, False] if SDK_TRACES else [False])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_unchanged_loop_is_one_trace(seen, is_async, stream, sdk_tracing):
    fake, options = FakeClaude(SCRIPT), {"open_telemetry": False} if SDK_TRACES and not sdk_tracing else {}
    if is_async:
        asyncio.run(async_agent(fake.async_client(**options), stream=stream))
    else:
        agent(fake.client(**options), stream=stream)

    (run,) = seen.runs
    assert len(seen.spans()) == 1 + 3 + 3
    assert {span.parent.span_id for span in seen.chats + seen.tools} == {run.context.span_id}
    assert {chat.name for chat in seen.chats} == {"anthropic.messages.create" if sdk_tracing else f"chat {MODEL}"}
    assert [(tool.name, tool.attributes[TIMING]) for tool in seen.tools] == [
        ("execute_tool search", "inferred"),
        ("execute_tool lookup", "shared"),
        ("execute_tool lookup", "shared"),
    ]
    answered = [block["tool_use_id"] for request in fake.requests for block in request.results]
    assert [tool.attributes["gen_ai.tool.call.id"] for tool in seen.tools] == answered
    assert sum(chat.attributes["otel_claude.cost.usd"] for chat in seen.chats) == pytest.approx(fake.usd)
    usage = [chat.attributes[f"gen_ai.usage.{kind}_tokens"] for chat in seen.chats for kind in ("input", "output")]
    assert sum(usage) == run.attributes["otel_claude.run.tokens"] == fake.tokens
    assert run.attributes["otel_claude.run.cost.usd"] == pytest.approx(fake.usd)
    assert not any(name.startswith("gen_ai.usage") for name in run.attributes)
    assert seen.total("gen_ai_execute_tool_duration_seconds_count") == 1  # a shared time is no tool's own
    assert seen.total("gen_ai_invoke_agent_tool_calls_sum") == seen.tool_calls(outcome="ok") == 3
    assert seen.total("gen_ai_client_inference_time_to_first_chunk_seconds_count") == (3 if stream else 0)


def test_a_block_names_its_spans_and_holds_many_loops(seen):
    fake = FakeClaude(lambda request: SCRIPT[request.turn])
    with otel_claude.run("support", tenant="acme", session=7) as run:
        agent(fake.client())
        agent(fake.client())
    (span,) = seen.runs
    assert span.name == "invoke_agent support"
    assert {s.attributes["gen_ai.conversation.id"] for s in seen.spans()} == {"7"}
    assert {f"{s.context.trace_id:032x}" for s in seen.spans()} == {run.trace_id}
    assert json.loads(json.dumps(run.to_dict())) == {
        "name": "support",
        "tenant": "acme",
        "session": "7",
        "usd": pytest.approx(fake.usd),
        "tokens": fake.tokens,
        "turns": 6,
        "tool_calls": 6,
        "stopped_by": None,
        "trace_id": run.trace_id,
        "costs": run.costs,
        "findings": [],
    }
    assert seen.cost(tenant="acme", gen_ai_agent_name="support", basis="list") == pytest.approx(fake.usd)


def test_a_call_without_tools_gets_no_run(seen, caplog):
    FakeClaude().client().messages.create(**params())
    assert len(seen.spans()) == len(seen.chats) == 1
    assert not seen.samples("gen_ai_invoke_agent_duration_seconds_count")
    assert not caplog.messages


def test_an_inferred_time_runs_from_the_reply_to_its_answer(seen):
    with time_machine.travel(1_800_000_000, tick=False) as clock:
        agent(FakeClaude([Call("search"), "Done."]).client(), lambda block: (clock.shift(2), result(block))[1])
    assert seconds(seen.tools[0]) == 2
    assert seen.total("gen_ai_execute_tool_duration_seconds_sum", otel_claude_tool_timing="inferred") == 2


@pytest.mark.parametrize(
    ("content", "is_error", "failed"),
    [
        ("boom", True, True),
        ('{"error": "no such city"}', False, True),
        (" {\n 'error': {'code': 1}}", False, True),
        ([{"type": "text", "text": '{"error":"x"}'}], False, True),
        ('{"error": null, "rows": 3}', False, False),
        ('{"error": ""}', False, False),
        ('{"error": false}', False, False),
        ('{"error": {}}', False, False),
        ('{"rows": [], "error": "late"}', False, False),
        ("error: no such branch", False, True),
        ("no error was found", False, False),
        (None, False, False),
    ],
)
def test_what_counts_as_a_failure(seen, content, is_error, failed):
    agent(FakeClaude([Call("search"), "Done."]).client(), lambda block: result(block, content, is_error=is_error))
    assert (seen.tools[0].status.status_code is StatusCode.ERROR) == failed
    assert seen.tool_calls(outcome="error" if failed else "ok") == seen.tool_calls() == 1


def test_the_users_own_spans_keep_their_children(seen):
    client, messages = FakeClaude(SCRIPT).client(), user()
    with tracer.start_as_current_span("request") as request:
        answer(messages, client.messages.create(**params(messages=messages, tools=TOOLS)))
        with tracer.start_as_current_span("the rest") as rest:
            agent(client, messages=messages)
    (run,) = seen.runs
    assert run.parent.span_id == request.context.span_id
    assert [chat.parent.span_id for chat in seen.chats] == [run.context.span_id, *[rest.context.span_id] * 2]
    assert [tool.parent.span_id for tool in seen.tools] == [run.context.span_id, *[rest.context.span_id] * 2]


def test_a_given_tracer_provider_gets_our_spans(seen):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    seen.instrument(tracer_provider=provider)
    agent(FakeClaude(SCRIPT).client(**{"open_telemetry": False} if SDK_TRACES else {}))
    assert (len(exporter.get_finished_spans()), len(seen.spans())) == (7, 0)


def test_an_unsampled_call_is_metered_and_gets_no_span(seen):
    fake = FakeClaude(SCRIPT)
    with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(1, 1, is_remote=True))):
        agent(fake.client(), stream=True)
    assert not seen.spans()
    assert (seen.cost(), seen.tool_calls()) == (pytest.approx(fake.usd), 3)
    assert not any(sample.exemplar for sample in seen.samples("gen_ai_client_inference_duration_seconds_bucket"))


def test_tool_spans_can_be_left_to_a_framework(seen):
    seen.instrument(tool_spans=False)
    agent(FakeClaude(SCRIPT).client())
    assert (seen.tools, seen.tool_calls()) == ([], 3)


@needs_sdk(1, 14)
def test_tool_spans_follow_the_sdks_content_mode(seen):
    agent(
        FakeClaude([Call("search", {"q": "x"}), "Done."]).client(open_telemetry={"traces": {"content_mode": "content"}})
    )
    attributes = seen.tools[0].attributes
    assert (attributes["gen_ai.tool.call.arguments"], attributes["gen_ai.tool.call.result"]) == ('{"q":"x"}', '"ok"')


def test_a_failed_call_marks_its_chat_and_run(seen):
    with pytest.raises(anthropic.RateLimitError):
        agent(FakeClaude([Fail(429)]).client(max_retries=1))
    assert [span.attributes["error.type"] for span in seen.spans()] == ["rate_limit_error"] * 2
    assert seen.total("otel_claude_attempts_total", error_type="rate_limit_error") == 2
    assert seen.total("gen_ai_client_inference_duration_seconds_count", error_type="rate_limit_error") == 1
    assert seen.cost() == 0


def test_old_results_and_retries_count_once(seen):
    client, messages = (
        FakeClaude([Call("search"), Fail(500), Fail(500), Call("lookup"), "Done."]).client(max_retries=1),
        user(),
    )
    with otel_claude.run() as run:
        with pytest.raises(anthropic.InternalServerError):
            agent(client, messages=messages)
        final = agent(client, messages=messages)
        agent(client, messages=[*messages, {"role": "assistant", "content": final.content}, *user("And then?")])
    assert (run.tool_calls, seen.tool_calls(outcome="ok"), len(seen.tools)) == (2, 2, 2)


@pytest.mark.parametrize(
    "after",
    [
        user("Also, hurry."),
        [{"role": "assistant", "content": "The answer is"}],
        [{"role": "assistant", "content": "Noted."}, *user("Go on.")],
    ],
)
def test_a_fresh_result_need_not_be_in_the_last_message(seen, after):
    client, messages = FakeClaude([Call("search"), "Done."]).client(), user()
    answer(messages, client.messages.create(**params(tools=TOOLS)))
    client.messages.create(**params(tools=TOOLS, messages=messages + after))
    assert (len(seen.runs), len(seen.tools), seen.tool_calls(outcome="ok")) == (1, 1, 1)


def test_parallel_results_may_come_in_separate_messages(seen):
    client, messages = FakeClaude([[Call("search", {"n": n}) for n in range(20)], "Done."]).client(), user()
    for block in client.messages.create(**params(tools=TOOLS)).content:
        messages += [{"role": "assistant", "content": [block]}, {"role": "user", "content": [result(block)]}]
    client.messages.create(**params(tools=TOOLS, messages=messages))
    assert seen.tool_calls(outcome="ok") == seen.tool_calls() == 20


def history(rounds, is_error=False):
    messages = user()
    for n in range(rounds):
        use = {"type": "tool_use", "id": f"toolu_past{n}", "name": "search", "input": {"n": n}}
        done = {"type": "tool_result", "tool_use_id": use["id"], "content": "x", "is_error": is_error}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [done]}]
    return messages


def test_a_loop_met_halfway_counts_its_last_round_with_no_time(seen):
    agent(FakeClaude().client(), messages=history(3))
    assert (seen.tool_calls(outcome="ok"), seen.tool_calls(), seen.tools) == (1, 1, [])
    assert not seen.samples("gen_ai_execute_tool_duration_seconds_count")


@pytest.mark.parametrize(("limits", "reason"), [(Limits(turns=3), "turns"), (Limits.chat(), "failed_rounds")])
def test_a_loop_met_halfway_takes_its_past_from_the_history(seen, limits, reason):
    earlier_chat = [*history(9), {"role": "assistant", "content": "Done."}]
    with otel_claude.run(limits=limits):
        agent(FakeClaude().client(), messages=earlier_chat + history(2, is_error=True))
    with otel_claude.run(limits=limits), pytest.raises(otel_claude.LimitExceeded) as stop:
        agent(FakeClaude().client(), messages=history(3, is_error=True))
    assert (stop.value.reason, stop.value.used) == (reason, 3)


def extract(client):
    return client.messages.create(**params(tools=TOOLS, tool_choice={"type": "tool", "name": "lookup"}))


def live(kind):
    gc.collect()
    return sum(type(thing).__name__ == kind for thing in gc.get_objects())


def test_calls_that_are_never_answered_end_with_their_block(seen):
    client, before = FakeClaude(keep_requests=False).client(), live("Round")
    with otel_claude.run():
        for _ in range(100):
            extract(client)
        otel_claude.flush()
        assert not seen.tools
    assert len(seen.tools) == seen.tool_calls(outcome="unanswered") == seen.tool_calls() == 100
    assert {(seconds(tool), tool.status.status_code) for tool in seen.tools} == {(0, StatusCode.UNSET)}
    assert live("Round") <= before


def test_outside_a_block_they_end_when_idle_and_are_dated_to_their_last_activity(seen):
    client = FakeClaude().client()
    for _ in range(100):
        extract(client)
    last_activity = time.time_ns()
    with time_machine.travel(time.time() + 601):
        eventually(lambda: len(seen.runs) == 100)
    assert len(seen.tools) == seen.tool_calls(outcome="unanswered") == 100
    assert max(run.end_time for run in seen.runs) <= last_activity


def test_too_many_open_runs_evict_the_oldest(seen, monkeypatch):
    monkeypatch.setattr(tracker, "MOST_OPEN", 10)
    client = FakeClaude().client()
    first = [extract(client) for _ in range(25)][0]  # noqa: RUF015
    ours = {chat.context.trace_id for chat in seen.chats}  # what earlier tests left open is evicted too
    runs, tools = ([span for span in spans if span.context.trace_id in ours] for spans in (seen.runs, seen.tools))
    assert len(runs) == len(tools) == 15
    assert tools[0].attributes["gen_ai.tool.call.id"] == uses(first)[0].id


@pytest.mark.slow
def test_open_runs_are_exported_at_exit_even_to_a_provider_set_later():
    assert run_program(PROGRAMS / "exit_with_open_runs.py") == [100, 100]


@pytest.mark.parametrize("in_blocks", [False, True])
def test_colliding_ids_do_not_mix_concurrent_loops(seen, in_blocks):
    def script(request):
        rounds = int(request.messages[0]["content"])
        return Call("search", {"q": "same"}, id="call_0") if request.turn < rounds else "Done."

    client = FakeClaude(script).async_client()

    async def one(rounds):
        if not in_blocks:
            return await async_agent(client, messages=user(str(rounds)))
        async with otel_claude.run(tenant=rounds):
            return await async_agent(client, messages=user(str(rounds)))

    async def everyone():
        await asyncio.gather(*map(one, [*range(1, 9), 4, 4]))

    asyncio.run(everyone())
    for run in seen.runs:
        assert run.attributes["otel_claude.run.turns"] - 1 == sum(
            t.parent.span_id == run.context.span_id for t in seen.tools
        )
    assert sorted(run.attributes["otel_claude.run.tool_calls"] for run in seen.runs) == [1, 2, 3, 4, 4, 4, 5, 6, 7, 8]
    assert seen.tool_calls(outcome="ok") == seen.tool_calls() == 44


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("call_id", ["twice", ""])
def test_one_id_twice_in_a_turn_is_two_spans(seen, call_id, stream):
    script = [[Call("search", {"n": 1}, call_id), Call("lookup", {"n": 2}, call_id)], "Done."]
    agent(FakeClaude(script).client(), lambda b: failing(b) if b.name == "lookup" else result(b), stream=stream)
    assert [(tool.name, tool.status.is_ok) for tool in seen.tools] == [
        ("execute_tool search", True),
        ("execute_tool lookup", False),
    ]


def server_use(name, call_id, kind="server_tool_use"):
    return {"type": kind, "id": call_id, "name": name, "input": {"q": 1}}


def server_result(name, call_id, content, **more):
    return {"type": f"{name}_tool_result", "tool_use_id": call_id, "content": content, **more}


@pytest.mark.parametrize("stream", [False, True])
def test_server_tools_get_a_span_and_an_outcome_each(seen, stream):
    paused = [
        server_use("code_execution", "outer"),
        server_use("web_search", "inner"),
        server_result("web_search", "inner", {"type": "web_search_tool_result_error", "error_code": "unavailable"}),
        server_use("web_fetch", "late"),
    ]
    resumed = [
        server_result("web_fetch", "late", {"type": "web_fetch_result"}),
        server_result("code_execution", "outer", {"type": "code_execution_result", "return_code": 1}),
        server_use("jira", "mcp", "mcp_tool_use"),
        server_result("mcp", "mcp", "denied", is_error=True),
        server_use("advisor", "never"),
    ]
    client = FakeClaude([Reply(paused, "pause_turn"), resumed]).client()
    for messages in (user(), [*user(), {"role": "assistant", "content": paused}]):
        list(client.messages.create(**params(tools=TOOLS, messages=messages, stream=stream)))
    assert len(seen.runs) == 1
    assert {tool.attributes[TIMING] for tool in seen.tools} == {"server"}
    assert sorted(t.attributes["gen_ai.tool.call.id"] for t in seen.tools) == ["inner", "late", "mcp", "never", "outer"]
    outcomes = {s.labels["gen_ai_tool_name"]: s.labels["outcome"] for s in seen.samples("otel_claude_tool_calls_total")}
    assert outcomes == {
        **dict.fromkeys(("code_execution", "web_search", "jira"), "error"),
        "web_fetch": "ok",
        "advisor": "unanswered",
    }
    assert not seen.samples("gen_ai_execute_tool_duration_seconds_count")


def test_a_stream_that_outlives_its_block_is_still_that_runs(seen):
    fake = FakeClaude()
    with otel_claude.run("late") as run:
        events = fake.client().messages.create(**params(stream=True))
    list(events)
    assert run.usd == seen.runs[0].attributes["otel_claude.run.cost.usd"] == pytest.approx(fake.usd)


def test_a_stream_that_is_dropped_after_its_block_ends_the_run(seen):
    with otel_claude.run():
        events = FakeClaude([Call("search")]).client().messages.create(**params(tools=TOOLS, stream=True))
    next(events), next(events)
    del events
    gc.collect()
    otel_claude.flush()
    assert (len(seen.runs), seen.tool_calls(outcome="unanswered")) == (1, 1)
