"""Claude behind a relay, in Chat Completions and the Responses API: routers, rejections, efforts and signatures."""

import asyncio
import contextlib
import gc
import gzip
import json
import time

import httpx
import httpx2
import openai
import pytest
import time_machine

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits
from otel_claude.testing import Call, FakeClaude, Reply
from tests.clients.agents import CLIENTS, run_agent, stopped
from tests.support import MODEL, eventually, params, user

URL = "http://fake.invalid"
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
both_formats = pytest.mark.parametrize("form", ["chat", "responses"])
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


def body_for(form, stream=False, text="Hello", **more):
    if form == "responses":
        return {"input": text, "stream": stream, **more}
    return {"messages": user(text), "stream": stream, "stream_options": {"include_usage": True}, **more}


def router(*models):
    """Serves each model in turn, and then the last. Sonnet's reply costs $0.018."""
    replies = [Reply(input_tokens=1000, output_tokens=1000, fields={"model": model}) for model in models]
    return FakeClaude(replies)


def ask(fake, form, stream=False, url=URL, **more):
    body = body_for(form, stream, **{"model": "openrouter/auto"} | more)
    with fake.http_client(httpx).stream("POST", url + PATHS[form], json=body) as response:
        return response.read()


@both_formats
@both_ways
@pytest.mark.parametrize(
    "route",
    [
        {"model": "openrouter/auto"},
        {"model": "@preset/support"},
        {"model": "gpt-4o"},
        {"model": "openai/gpt-5", "models": [MODEL]},
    ],
    ids=str,
)
def test_a_name_that_claude_answers_to_is_charged_and_then_capped(seen, form, stream, route):
    fake = router(MODEL)
    with otel_claude.run(limits=Limits(usd=0.1)) as run, stopped("usd"):
        for n in range(20):
            ask(fake, form, stream, text=f"Question {n}. " * 200, **route)
    assert 0.07 < fake.usd <= 0.1
    assert run.usd == pytest.approx(fake.usd) == seen.cost(basis="list")


@both_formats
@both_ways
def test_another_vendors_reply_passes_untouched_and_uncounted(seen, form, stream):
    seen.instrument(limits=Limits(usd=0))
    fake = router("gpt-5")
    assert all(b"Done." in ask(fake, form, stream, model=model) for model in ("gpt-5", "openrouter/auto") * 2)
    assert (json.loads(fake.requests[-1].raw), seen.spans()) == (body_for(form, stream, model="openrouter/auto"), [])


@both_ways
def test_only_claudes_replies_to_a_router_are_charged(seen, stream):
    fake = router(MODEL, "gpt-5", MODEL)
    with otel_claude.run() as run:
        for _ in range(3):
            ask(fake, "chat", stream)
    assert run.usd == pytest.approx(0.036) == sum(run.costs.values())


def test_a_router_is_held_only_under_that_name_at_that_address_and_for_an_hour(seen):
    seen.instrument(budgets=[Budget("all", usd=1)], store="memory://")
    fake = router(MODEL, "gpt-5")
    with time_machine.travel(time.time(), tick=False) as clock:
        ask(fake, "chat", model="gpt-5", models=[MODEL])
        otel_claude.pause()
        ask(fake, "chat", model="gpt-5")
        ask(fake, "chat", url="http://other.invalid", model="gpt-5", models=[MODEL])
        clock.shift(3500)
        with pytest.raises(LimitExceeded):
            ask(fake, "chat", model="gpt-5", models=[MODEL])
        clock.shift(200)
        ask(fake, "chat", model="gpt-5", models=[MODEL])
    assert (fake.request_count, otel_claude.balance("all").spent) == (4, pytest.approx(0.018))


@pytest.mark.parametrize("name", ["openai", "async openai", "responses", "async responses"])
@both_ways
def test_a_routers_loop_is_one_trace_from_its_first_call(seen, name, stream):
    named = {"model": MODEL}
    fake = FakeClaude([Reply(Call("search"), fields=named, delay=0.05), Reply(fields=named)])
    run_agent(name, fake, stream, extra_body={"model": "house"})
    assert (len(seen.runs), len(seen.chats), len(seen.tools), seen.cost()) == (1, 2, 1, pytest.approx(fake.usd))
    assert seen.chats[0].end_time - seen.chats[0].start_time > 0.05e9


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_routers_stream_that_is_left_is_charged_to_the_block_that_began_it(seen, is_dropped):
    client = router(MODEL).http_client(httpx)
    request = client.build_request("POST", URL + PATHS["chat"], json=body_for("chat", True, model="house"))
    with otel_claude.run("early"):
        response = client.send(request, stream=True)
    with otel_claude.run("late"):
        next(response.iter_bytes())
        if not is_dropped:
            response.close()
        del response
        gc.collect()
    eventually(seen.cost)
    assert seen.cost(basis="estimated") == seen.cost(gen_ai_agent_name="early") > 0


def answering(content, media="application/json", **headers):
    def answer(request):
        return httpx.Response(200, headers={"content-type": media, **headers}, content=iter([content]))

    return httpx.Client(transport=httpx.MockTransport(answer))


def test_a_routers_packed_stream_is_charged(seen):
    otel_claude.uninstrument()
    packed = gzip.compress(ask(router(MODEL), "chat", stream=True))
    seen.instrument()
    client = answering(packed, "text/event-stream", **{"content-encoding": "gzip"})
    with client.stream("POST", URL + PATHS["chat"], json=body_for("chat", True, model="house")) as response:
        assert response.read().endswith(b"[DONE]\n\n")
    assert seen.cost() == pytest.approx(0.018)


def sse(*events):
    return b"".join(b"event: %b\ndata: %b\n\n" % (e.get("type", "").encode(), json.dumps(e).encode()) for e in events)


BUSY = {"code": 429, "type": "rate_limit_error", "message": "Upstream is busy"}
CREATED = {"type": "response.created", "response": {"id": "r", "model": MODEL}}


@pytest.mark.parametrize(
    ("form", "content", "is_free"),
    [
        ("chat", {"error": BUSY}, True),
        ("messages", {"type": "error", "error": BUSY}, True),
        ("responses", {"id": "r", "status": "failed", "output": [], "error": BUSY}, True),
        ("chat", b": PROCESSING\n\n" + sse({"error": BUSY}), True),
        ("messages", sse({"type": "error", "error": BUSY}), True),
        ("responses", sse(CREATED, {"type": "response.failed", "response": {"id": "r", "error": BUSY}}), True),
        ("chat", {"error": {"code": 504, "message": "We gave up waiting"}}, False),
        ("chat", {"error": BUSY, "usage": {"prompt_tokens": 50, "completion_tokens": 9}}, False),
        ("chat", sse({"id": "c", "choices": [{"delta": {"content": "So"}}]}, {"error": BUSY}), False),
        ("responses", sse(CREATED, {"type": "response.output_text.delta", "delta": "So"}, {"type": "error"}), False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_inside_a_200_is_free_if_nothing_ran(seen, form, content, is_free):
    stream = isinstance(content, bytes)
    client = answering(content, "text/event-stream") if stream else answering(json.dumps(content).encode())
    with otel_claude.run(limits=Limits(usd=5)) as run:
        client.post(URL + PATHS[form], json=body_for(form, stream, model=MODEL))
    assert (run.usd == 0, "error.type" in seen.chats[0].attributes) == (is_free, True)


@both_ways
@pytest.mark.parametrize(
    ("more", "usd"),
    [
        ({"speed": "fast"}, 0.06),
        ({"inference_geo": "us"}, 0.033),
        ({"cost": 0.5}, 0.5),
        ({"iterations": [{"type": "message", "input_tokens": 1000, "output_tokens": 1000}] * 3}, 0.09),
    ],
    ids=str,
)
def test_what_a_relay_adds_to_a_chat_usage_is_priced(seen, stream, more, usd):
    usage = {"prompt_tokens": 1000, "completion_tokens": 1000, **more}
    reply = {"id": "c", "model": "claude-opus-5", "choices": [{"finish_reason": "stop"}], "usage": usage}
    client = answering(sse(reply), "text/event-stream") if stream else answering(json.dumps(reply).encode())
    client.post(URL + PATHS["chat"], json=body_for("chat", stream, model="claude-opus-5"))
    assert seen.cost(basis="list") == pytest.approx(usd)


@pytest.mark.parametrize(
    ("model", "sent"), [("claude-sonnet-4-5", 16_385), ("claude-opus-5", 2000), ("old", 16_385), ("new", 2000)]
)
def test_an_effort_stands_for_a_thinking_budget_only_before_4_6(seen, model, sent):
    seen.instrument(limits=Limits(reply_tokens=2000), prices={"old": "claude-opus-4-1", "new": "claude-opus-5"})
    fake = FakeClaude()
    ask(fake, "chat", model=model, reasoning_effort="max")
    assert fake.requests[0].body["max_tokens"] == sent


@pytest.mark.parametrize(("usd", "limit"), [(2, 64_000), (0.9, 32_000)])
@pytest.mark.parametrize(
    ("form", "more"),
    [
        ("chat", {"reasoning": {"effort": "high"}}),
        ("chat", {"reasoning_effort": "high", "url": "http://openrouter.ai"}),
        ("responses", {"reasoning": {"effort": "high"}}),
    ],
)
def test_a_limit_that_sets_the_thinking_budget_is_the_same_on_every_turn(seen, usd, limit, form, more):
    fake = FakeClaude(Reply(output_tokens=1000))
    with otel_claude.run(limits=Limits(usd=usd)):
        for n in range(10):
            ask(fake, form, text=str(n), model="anthropic/claude-sonnet-4.5", **more)
    assert {request.body["max_tokens"] for request in fake.requests} == {limit}


@pytest.mark.parametrize(
    ("headers", "is_signed"),
    [
        ({"x-signature": "0"}, True),
        ({"X-Hub-Signature-256": "0"}, True),
        ({"x-ca-sign": "0"}, True),
        ({"x-body-hash": "0"}, True),
        ({"authorization": "HMAC-SHA256 Credential=0"}, True),
        ({"authorization": "Bearer md5-signature"}, False),
        ({"x-design-id": "0"}, False),
    ],
    ids=str,
)
def test_a_body_that_the_caller_has_signed_is_sent_as_it_is(seen, headers, is_signed):
    seen.instrument(limits=Limits(reply_tokens=50))
    fake, content = FakeClaude(), json.dumps(params()).encode()
    fake.http_client(httpx).post(URL + PATHS["messages"], content=content, headers=headers)
    assert (fake.requests[0].raw == content) is is_signed


def too_deep(form):
    return json.dumps(body_for(form, model=MODEL, max_tokens=9, deep=0)).replace("0}", "[" * 10**5 + "]" * 10**5 + "}")


@pytest.mark.parametrize("form", PATHS)
def test_a_body_that_cannot_be_parsed_is_held_by_its_size_and_sent_as_it_is(seen, form):
    arrived = []
    client = httpx.Client(
        transport=httpx.MockTransport(lambda sent: arrived.append(sent.content) or httpx.Response(400))
    )
    for usd in (0.25, 0.5):
        with otel_claude.run(limits=Limits(usd=usd, reply_tokens=5)), contextlib.suppress(LimitExceeded):
            client.post(URL + PATHS[form], content=too_deep(form))
    assert arrived == [too_deep(form).encode()]


def test_a_packed_body_is_read(seen):
    seen.instrument(limits=Limits(reply_tokens=50))
    fake, content = FakeClaude(), gzip.compress(json.dumps(params()).encode())
    fake.http_client(httpx).post(URL + PATHS["messages"], content=content, headers={"content-encoding": "gzip"})
    (arrived,) = fake.requests
    assert (arrived.body["max_tokens"], "content-encoding" in arrived.headers) == (50, False)
    assert seen.cost() == pytest.approx(fake.usd)


def responses(http_client):
    return openai.OpenAI(api_key="k", base_url=f"{URL}/v1", http_client=http_client).responses


def test_the_openai_packages_stream_helper_reads_a_cached_response(seen):
    fake = FakeClaude(Reply(["Looking.", Call("search", {"q": 1})], thinking_tokens=50))
    for _ in range(2):
        request = {"model": MODEL, "instructions": "rule " * 9000, "input": "Hi"}
        with responses(fake.http_client(httpx2)).stream(**request, extra_body={"cache_control": {"ttl": "5m"}}) as s:
            reply = s.get_final_response()
    assert (reply.output_text, reply.output[1].arguments) == ("Looking.", '{"q": 1}')
    assert reply.usage.input_tokens_details.cached_tokens > 10_000
    assert seen.cost(basis="list") == pytest.approx(fake.usd)


def test_a_loop_whose_history_the_relay_keeps_is_one_run_under_one_cap(seen):
    seen.instrument(limits=Limits(usd=0.5))
    sent = []

    def answer(request):
        sent.append(n := len(sent) + 1)
        call = {"type": "function_call", "call_id": f"call_{n}", "name": "search", "arguments": f'{{"n": {n}}}'}
        usage = {"input_tokens": 30_000, "output_tokens": 100}
        return httpx2.Response(200, json={"id": f"resp_{n}", "model": MODEL, "output": [call], "usage": usage})

    api = responses(httpx2.Client(transport=httpx2.MockTransport(answer)))
    request = CLIENTS["responses"][0].request("Go", 500)
    with stopped("usd"):
        for n in range(20):
            reply = api.create(model=MODEL, **request)
            result = {"type": "function_call_output", "call_id": reply.output[0].call_id, "output": f"Page {n}"}
            request |= {"previous_response_id": reply.id, "input": [result]}
    assert (len(sent), len(seen.runs), seen.tool_calls(outcome="ok")) == (5, 1, 5)


def test_a_response_in_the_background_is_not_free(seen):
    client = answering(json.dumps({"id": "r", "status": "queued", "output": [], "model": MODEL}).encode())
    with otel_claude.run(limits=Limits(usd=5)) as run:
        client.post(URL + PATHS["responses"], json=body_for("responses", model=MODEL, max_output_tokens=10_000))
    assert run.usd > 0.15


def test_an_async_routers_stream_of_another_vendor_keeps_its_timing(seen):
    async def main():
        body = body_for("chat", True, model="gpt-5")
        async with router("gpt-5").async_http_client(httpx2).stream("POST", URL + PATHS["chat"], json=body) as response:
            await response.aread()
        return response

    assert asyncio.run(main()).elapsed.total_seconds() > 0
