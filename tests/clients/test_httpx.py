"""What is particular to the hook on httpx: what it leaves alone, retries, signatures, and Chat Completions."""

import asyncio
import contextlib
import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import httpx2
import openai
import pytest

import otel_claude
from otel_claude import LimitExceeded, Limits
from otel_claude.testing import Call, Fail, FakeClaude, Reply
from tests.clients.agents import run_agent, stopped
from tests.support import MODEL, TOOLS, agent, eventually, params, user

URL = "http://fake.invalid"


def chat(fake):
    return openai.OpenAI(api_key="k", base_url=f"{URL}/v1", http_client=fake.http_client(httpx2)).chat.completions


@pytest.mark.parametrize("http", [httpx, httpx2])
@pytest.mark.parametrize(
    ("method", "path", "content"),
    [
        ("GET", "/v1/messages", json.dumps(params())),
        ("POST", "/v1/orders", json.dumps(params())),
        ("POST", "/v1/messages", '{"messages": [{"to": "+15550100", "text": "Hi"}]}'),
        ("POST", "/v1/messages", "to=%2B15550100"),
        ("POST", "/v1/messages", "[" * 100_000),
        ("POST", "/v1/messages/count_tokens", json.dumps(params())),
        ("POST", "/v1/chat/completions", json.dumps(params(model="gpt-5"))),
        ("POST", "/model/amazon.nova-pro-v1:0/converse", json.dumps(params())),
        ("POST", "/v1/responses", json.dumps({"model": "gpt-5", "input": "Hi"})),
        ("POST", "/survey/responses", json.dumps({"model": MODEL, "stars": 5})),
        ("POST", "/log/responses", json.dumps({"model": MODEL, "input": "Hi", "output": "Hello."})),
        ("POST", "/chain/invoke", json.dumps(params())),
    ],
    ids=lambda value: value[:30],
)
def test_any_other_request_passes_untouched_even_with_no_money_left(seen, http, method, path, content):
    seen.instrument(limits=Limits(usd=0))
    arrived, answer = [], http.Response(200, text="fine")
    client = http.Client(transport=http.MockTransport(lambda request: arrived.append(request) or answer))
    request = client.build_request(method, URL + path, content=content)
    headers = request.headers.raw
    assert client.send(request) is answer
    assert (arrived[0] is request, request.headers.raw, request.content) == (True, headers, content.encode())
    assert not seen.spans()


def test_a_streamed_upload_is_never_read(seen):
    class Unread(httpx.BaseTransport):
        def handle_request(self, request):
            return httpx.Response(200)

    upload = iter([json.dumps(params()).encode()])
    httpx.Client(transport=Unread()).post(f"{URL}/v1/messages", content=upload)
    assert (len(list(upload)), seen.spans()) == (1, [])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("names", "share"), [(None, 1), (["httpx"], 1), (["anthropic"], 1), (["botocore"], 0)])
def test_the_anthropic_package_is_metered_once(seen, names, share, stream):
    seen.instrument(integrations=names)
    fake = FakeClaude([Call("search"), "Done."])
    agent(fake.client(), stream=stream)
    assert (seen.cost(), seen.tool_calls()) == (pytest.approx(share * fake.usd), share)


def test_a_model_of_ones_own_counts_once_it_has_a_price(seen):
    seen.instrument(prices={"house-large": MODEL})
    chat(FakeClaude(Reply(input_tokens=1000, output_tokens=100))).create(model="house-large", messages=user())
    assert seen.cost() == pytest.approx(0.0045)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("region", ["global", "us-east5"])
def test_vertex_has_its_model_and_region_in_the_path(seen, region, stream):
    fake, action = FakeClaude(), "streamRawPredict" if stream else "rawPredict"
    path = f"/v1/projects/p/locations/{region}/publishers/anthropic/models/{MODEL}:{action}"
    fake.http_client(httpx).post(URL + path, json={"max_tokens": 99, "messages": user(), "stream": stream})
    assert (seen.cost(), seen.chats[0].attributes["gen_ai.provider.name"]) == (pytest.approx(fake.usd), "gcp.vertex_ai")


def test_a_lowered_request_is_a_copy_with_everything_else_in_it(seen):
    seen.instrument(limits=Limits(reply_tokens=50))
    fake, body = FakeClaude(), params(messages=user("é \ud83d"), metadata={"user_id": "7"})
    client = fake.http_client(httpx)
    request = client.build_request("POST", f"{URL}/v1/messages", content=json.dumps(body), headers={"x-mine": "1"})
    client.send(request)
    (arrived,) = fake.requests
    assert (arrived.body, arrived.headers["x-mine"]) == (body | {"max_tokens": 50}, "1")
    assert (int(arrived.headers["content-length"]), json.loads(request.content)) == (len(arrived.raw), body)


@pytest.mark.parametrize(
    ("given", "sent"),
    [({}, {"max_tokens": 50}), ({"max_completion_tokens": 900}, {"max_completion_tokens": 50})],
)
def test_a_lower_limit_goes_in_the_field_that_the_caller_used(seen, given, sent):
    seen.instrument(limits=Limits(reply_tokens=50))
    fake = FakeClaude()
    chat(fake).create(model=MODEL, messages=user(), **given)
    assert json.loads(fake.requests[0].raw) == {"model": MODEL, "messages": user(), **sent}


def test_a_signed_body_is_held_at_its_worst_and_never_changed(seen):
    seen.instrument(limits=Limits(usd=1, reply_tokens=50))
    fake, signed = FakeClaude(), {"authorization": "AWS4-HMAC-SHA256 Credential=fake/20270102, Signature=0"}
    path, client = f"{URL}/model/global.anthropic.{MODEL}/invoke", fake.http_client(httpx)
    content = json.dumps({"max_tokens": 60_000, "messages": user()}, indent=1).encode()
    client.post(path, content=content, headers=signed)
    with pytest.raises(LimitExceeded):
        client.post(path, json={"max_tokens": 70_000, "messages": user()}, headers=signed)
    assert [request.raw for request in fake.requests] == [content]


def adding(header):
    def auth(request):
        request.headers[header] = "1"
        return request

    return auth


def test_a_signature_that_auth_adds_later_gives_no_second_last_answer(seen):
    fake = FakeClaude(lambda request: Call("search", {"n": request.turn}))
    client, messages = fake.http_client(httpx), user()
    with otel_claude.run(limits=Limits(turns=1, on_limit="wrap_up")), pytest.raises(LimitExceeded):
        for _ in range(5):
            request = params(messages=messages, tools=TOOLS)
            content = client.post(f"{URL}/v1/messages", json=request, auth=adding("x-signature")).json()["content"]
            if call_id := content[-1].get("id"):
                results = [{"type": "tool_result", "tool_use_id": call_id, "content": "ok"}]
                messages += [{"role": "assistant", "content": content}, *user(results)]
    assert fake.request_count == 2


def test_a_key_that_auth_adds_later_does_not_make_lost_calls_cheaper(seen):
    def sent(auth):
        fake = FakeClaude(Fail("timeout"))
        with otel_claude.run(limits=Limits(usd=0.5)), pytest.raises(LimitExceeded):
            for _ in range(100):
                with contextlib.suppress(httpx.TimeoutException):
                    fake.http_client(httpx).post(f"{URL}/v1/messages", json=params(max_tokens=8000), auth=auth)
        return fake.request_count

    assert sent(adding("idempotency-key")) == sent(None)


def test_a_reply_that_reaches_its_share_is_asked_for_again_unseen(seen):
    fake = FakeClaude(lambda request: Reply(output_tokens=50_000))
    with otel_claude.run(limits=Limits(usd=2)) as run:
        reply = chat(fake).create(model=MODEL, messages=user())
    assert (reply.usage.completion_tokens, fake.request_count, run.usd) == (50_000, 2, pytest.approx(fake.usd))


@pytest.mark.parametrize("stream", [False, True])
def test_eight_calls_with_no_limit_share_a_small_cap_at_once(seen, stream):
    everyone = threading.Barrier(8, timeout=20)
    fake = FakeClaude(lambda request: (everyone.wait(), "Done.")[1])

    def ask():
        list(chat(fake).create(model="claude-opus-4-6", messages=user(), stream=stream))

    FakeClaude().client().messages.create(model=MODEL, max_tokens=99, messages=user())  # its replies are short
    with otel_claude.run(limits=Limits(usd=2)) as run, ThreadPoolExecutor(8) as pool:
        for job in [pool.submit(ask) for _ in range(8)]:
            job.result()
    assert run.turns == 8
    assert (fake.most_in_flight, fake.request_count) == (8, 8)


def test_a_chat_stream_that_is_closed_while_it_thinks_is_charged_by_the_clock(seen):
    fake = FakeClaude(Reply(thinking_tokens=10**9, tokens_per_second=100))
    with otel_claude.run(limits=Limits(usd=1)) as run, chat(fake).create(model=MODEL, messages=user(), stream=True):
        eventually(lambda: fake.tokens > 60)
    assert run.usd >= 0.8 * fake.usd


def test_a_chat_stream_with_no_usage_is_estimated_and_its_loop_followed(seen):
    fake = FakeClaude(Reply([Call("search", id="call_1")], output_tokens=2000, tokens_per_second=10**6))
    list(chat(fake).create(model=MODEL, messages=user("word " * 4000), stream=True))
    assert fake.usd <= seen.cost() <= 2 * fake.usd
    call = {"id": "call_1", "type": "function", "function": {"name": "search", "arguments": "{}"}}
    answered = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "ok"},
    ]
    chat(FakeClaude()).create(model=MODEL, messages=user("word " * 4000) + answered)
    assert (len(seen.runs), seen.tool_calls(outcome="ok")) == (1, 1)


def test_a_chat_prompts_cache_is_priced(seen):
    fake, mark = FakeClaude(), {"type": "ephemeral", "ttl": "5m"}
    system = {"role": "system", "content": [{"type": "text", "text": "rule " * 9000, "cache_control": mark}]}
    replies = [chat(fake).create(model=MODEL, messages=[system, *user()]) for _ in range(2)]
    assert replies[1].usage.prompt_tokens_details.cached_tokens > 10_000
    assert seen.cost() == pytest.approx(fake.usd)


def test_a_rejection_is_free_and_a_timeout_is_not(seen):
    client = FakeClaude([Fail(429), Fail("timeout")]).http_client(httpx)
    assert (client.post(f"{URL}/v1/messages", json=params()).status_code, seen.cost()) == (429, 0)
    with pytest.raises(httpx.ReadTimeout):
        client.post(f"{URL}/v1/messages", json=params())
    assert seen.cost() > 0
    assert [span.attributes["error.type"] for span in seen.chats] == ["rate_limit_error", "client_timeout_error"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_packed_reply_that_is_read_bit_by_bit_is_metered(seen, stream):
    fake, body = FakeClaude(), params(stream=stream, stream_options={"include_usage": True})
    otel_claude.uninstrument()
    plain = fake.http_client(httpx).post(f"{URL}/v1/chat/completions", json=body)
    seen.instrument()
    headers = {"content-type": plain.headers["content-type"], "content-encoding": "gzip"}
    packed = httpx.Response(200, headers=headers, content=(bytes([byte]) for byte in gzip.compress(plain.content)))
    client = httpx.Client(transport=httpx.MockTransport(lambda request: packed))
    with client.stream("POST", f"{URL}/v1/chat/completions", json=body) as response:
        assert b"".join(response.iter_bytes()) == plain.content
    assert seen.cost() == pytest.approx(fake.usd)


@pytest.mark.parametrize("stream", [False, True])
def test_a_retry_of_a_paid_stop_sends_nothing_until_there_is_a_new_run(seen, stream):
    seen.instrument(limits=Limits(usd=0.03))
    fake = FakeClaude(Reply(output_tokens=10**9, tokens_per_second=10**6))

    def ask():
        with pytest.raises((LimitExceeded, openai.APIConnectionError)) as caught:  # older versions wrap it
            list(chat(fake).create(model=MODEL, messages=user(), stream=stream))
        return caught.value if caught.type is LimitExceeded else caught.value.__cause__

    stops = [ask() for _ in range(3)]
    assert (fake.request_count, stops[2].messages, stops[2].reason) == (1, user(), "usd")
    assert stops[2].reply["content"][0]["text"].startswith("Done.")
    with otel_claude.run():
        ask()
    assert fake.request_count == 2


def test_a_retry_of_a_stopped_loop_sends_nothing(seen):
    seen.instrument(limits=Limits(turns=2), integrations=["httpx"])
    fake, messages = FakeClaude(Call("search")), user()
    with stopped("turns"):
        agent(fake.client(max_retries=0), messages=messages)
    with stopped("turns"):
        fake.client(max_retries=0).messages.create(**params(messages=messages, tools=TOOLS))
    assert fake.request_count == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["litellm", "async litellm"])
@pytest.mark.parametrize("stream", [False, True])
def test_litellms_own_retries_send_nothing(seen, name, stream):
    seen.instrument(limits=Limits(usd=0.03))
    fake = FakeClaude(Reply(output_tokens=10**9))
    with stopped("usd"):
        run_agent(name, fake, stream, limit=None, num_retries=2)
    assert fake.request_count == 1


def test_a_chat_stream_with_no_usage_that_reaches_its_limit_is_charged_all_of_it(seen):
    fake = FakeClaude(Reply("x", output_tokens=50_000))
    list(chat(fake).create(model=MODEL, messages=user(), max_tokens=6000, stream=True))
    assert 0.09 <= fake.usd <= seen.cost() <= 1.1 * fake.usd


def test_a_chat_stream_with_no_usage_is_charged_for_thinking_that_it_hides(seen):
    fake = FakeClaude(Reply("Yes.", thinking_tokens=40, tokens_per_second=50))
    with fake.serve() as url:
        body = {"model": MODEL, "messages": user(), "max_tokens": 6000, "stream": True}
        httpx.post(f"{url}/v1/chat/completions", json=body)
    assert seen.total("gen_ai_client_inference_usage_output_tokens_total") >= 40


@pytest.mark.parametrize(("options", "warnings"), [({}, 1), ({"stream_options": {"include_usage": True}}, 0)])
def test_a_chat_stream_that_asks_for_no_usage_is_warned_of_once(seen, caplog, options, warnings):
    for _ in range(2):
        FakeClaude().http_client(httpx).post(f"{URL}/v1/chat/completions", json=params(stream=True, **options))
    assert caplog.text.count("include_usage") == warnings
    assert seen.cost(basis="estimated" if warnings else "list") > 0


@pytest.mark.parametrize("event", ["request", "response"])
@pytest.mark.parametrize("outer", ["anthropic", "openai"])
def test_a_call_from_an_event_hook_is_a_call_of_its_own(seen, event, outer):
    fake, judge = FakeClaude(), FakeClaude()
    http = fake.http_client() if outer == "anthropic" else fake.http_client(httpx2)
    http.event_hooks[event].append(lambda _: chat(judge).create(**params()))
    if outer == "anthropic":
        anthropic.Anthropic(api_key="k", base_url=URL, http_client=http).messages.create(**params())
    else:
        openai.OpenAI(api_key="k", base_url=f"{URL}/v1", http_client=http).chat.completions.create(**params())
    assert (judge.request_count, seen.cost()) == (1, pytest.approx(fake.usd + judge.usd))


def test_so_is_one_from_a_task_that_a_hook_starts(seen):
    fake, judge, tasks = FakeClaude(), FakeClaude(), []

    async def start_grading(response):
        grading = judge.async_http_client(httpx).post(f"{URL}/v1/messages", json=params())
        tasks.append(asyncio.create_task(grading))

    async def main():
        http = fake.async_http_client(httpx2)
        http.event_hooks["response"].append(start_grading)
        await openai.AsyncOpenAI(api_key="k", base_url=f"{URL}/v1", http_client=http).chat.completions.create(
            **params()
        )
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert (judge.request_count, seen.cost()) == (1, pytest.approx(fake.usd + judge.usd))


def test_a_transport_that_passes_a_request_to_another_client_makes_no_second_call(seen):
    fake = FakeClaude()

    def forward(request):
        return httpx.Response(200, json=fake.http_client(httpx2).post(str(request.url), content=request.content).json())

    httpx.Client(transport=httpx.MockTransport(forward)).post(f"{URL}/v1/messages", json=params())
    assert (len(seen.chats), seen.cost()) == (1, pytest.approx(fake.usd))
