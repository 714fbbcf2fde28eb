"""Every way to call the Messages API is metered, unchanged, and refusable."""

import asyncio
import contextlib
import inspect
import json
import re
from typing import NamedTuple

import anthropic
import pydantic
import pytest

import otel_claude
from otel_claude import LimitExceeded, Limits
from otel_claude.testing import Call, Fail, FakeClaude, Reply
from tests.support import MODEL, SDK_VERSION, needs_sdk, params, user

# Each path is written once, as a coroutine. These helpers bridge to a sync client.


async def got(value):
    return await value if inspect.isawaitable(value) else value


async def listed(items):
    return [item async for item in items] if hasattr(items, "__aiter__") else list(items)


@contextlib.asynccontextmanager
async def entered(manager):
    async with contextlib.AsyncExitStack() as stack:
        is_async = hasattr(manager, "__aenter__")
        yield await stack.enter_async_context(manager) if is_async else stack.enter_context(manager)


async def create(client, **more):
    return await got(client.messages.create(**params(**more)))


async def beta_create(client):
    return await got(client.beta.messages.create(**params()))


async def events(client):
    stream = await create(client, stream=True)
    assert type(stream) in (anthropic.Stream, anthropic.AsyncStream)
    return type(stream.response), await listed(stream)


async def helper(client, messages=None):
    async with entered((messages or client.messages).stream(**params())) as stream:
        return type(stream), await listed(stream.text_stream), await got(stream.get_final_message())


async def beta_helper(client):
    return await helper(client, client.beta.messages)


async def until_done(client):
    async with entered(client.messages.stream(**params())) as stream:
        await got(stream.until_done())
        return stream.response.status_code, stream.current_message_snapshot


class Answer(pydantic.BaseModel):
    city: str


async def parse(client):
    return (await got(client.messages.parse(**params(output_format=Answer)))).parsed_output


async def raw(client):
    response = await got(client.messages.with_raw_response.create(**params()))
    return type(response), await got(response.parse())


async def raw_stream(client):
    return await listed(await got((await got(client.messages.with_raw_response.create(**params(stream=True)))).parse()))


async def streaming_response(client):
    async with entered(client.messages.with_streaming_response.create(**params())) as response:
        assert not response.http_response.is_stream_consumed
        return type(response), await got(response.parse())


async def streaming_lines(client):
    async with entered(client.messages.with_streaming_response.create(**params(stream=True))) as response:
        return await listed(response.iter_lines())


async def copied(client):
    return await create(client.with_options(timeout=9).with_options(max_retries=1))


async def posted(client):
    return await got(client.post("/v1/messages", body=params(), cast_to=anthropic.types.Message))


async def odd_arguments(client):
    first = await create(client, messages=(m for m in user()), tools=(tool for tool in ()), system=anthropic.omit)
    blocks = ({"type": "text", "text": text} for text in "ab")
    history = (*user(), {"role": "assistant", "content": first.content}, {"role": "user", "content": blocks})
    return await create(client, messages=history, metadata=anthropic.NOT_GIVEN, extra_body={"max_tokens": 77})


def runner_of(client, **more):
    def search(q: str) -> str:
        """Searches."""
        return "found"

    async def async_search(q: str) -> str:
        """Searches."""
        return "found"

    is_async = isinstance(client, anthropic.AsyncAnthropic)
    tool = anthropic.beta_async_tool(async_search, name="search") if is_async else anthropic.beta_tool(search)
    return client.beta.messages.tool_runner(**params(tools=[tool], **more))


async def runner(client, **more):
    return await got(runner_of(client, **more).until_done())


async def thread(client):
    held = client.beta.messages.thread(model=MODEL, max_tokens=1024)
    return [await got(held.send(*user(text))) for text in ("Hello", "And then?")]


class Path(NamedTuple):
    call: object
    script: tuple = ("Hello there, 世界. " * 3,)
    turns: int = 1
    tool_calls: int = 0
    since: tuple = (0, 0)
    client: str = "Anthropic"
    options: object = dict


TOOL_SCRIPT = ([Call("search", {"q": "a"}), Call("search", {"q": "b"})], "Done.")
REFUSAL = Reply(
    "I will",
    "refusal",
    fields={"stop_details": {"type": "refusal", "fallback_credit_token": "t", "fallback_has_prefill_claim": False}},
)
PAUSE = Reply(
    "So far",
    "max_tokens",
    fields={"stop_details": {"type": "max_tokens", "resumption": {"type": "available", "token": "t"}}},
)


def fallback():
    return {"middleware": [anthropic.BetaRefusalFallbackMiddleware([{"model": "claude-opus-4-8"}])]}


def resume():
    return {"middleware": [anthropic.BetaAutoResumeMiddleware(max_resumes=2)]}


def bedrock():
    return {"aws_access_key": "fake", "aws_secret_key": "fake", "aws_region": "us-east-1"}


CLOUDS = {
    "AnthropicBedrock": bedrock,
    "AnthropicVertex": lambda: {"access_token": "fake", "project_id": "project", "region": "us-east5"},
    "AnthropicFoundry": lambda: {"api_key": "fake"},
    "AnthropicAWS": lambda: bedrock() | {"workspace_id": "workspace"},
}
PLAIN = (create, beta_create, events, helper, beta_helper, until_done, raw, raw_stream, streaming_response)
PATHS = {
    **{call.__name__: Path(call) for call in (*PLAIN, streaming_lines, copied, posted)},
    "parse": Path(parse, ('{"city": "Paris"}',)),
    "odd_arguments": Path(odd_arguments, turns=2),
    "retries": Path(create, (Fail(529), Fail(429), "Done.")),
    "stream_retries": Path(helper, (Fail(500), "Done.")),
    "runner": Path(runner, TOOL_SCRIPT, 2, 2),
    "streamed_runner": Path(lambda client: runner(client, stream=True), TOOL_SCRIPT, 2, 2),
    "eager_runner": Path(lambda c: runner(c, stream=True, run_tools_eagerly=True), TOOL_SCRIPT, 2, 2, (1, 17)),
    "thread": Path(thread, turns=2, since=(2, 2)),
    "fallback": Path(beta_create, (REFUSAL, "Done."), options=fallback),
    "streamed_fallback": Path(beta_helper, (REFUSAL, "Done."), options=fallback),
    "resume": Path(beta_create, (PAUSE, PAUSE, "Done."), since=(2, 25), options=resume),
    "streamed_resume": Path(beta_helper, (PAUSE, PAUSE, "Done."), since=(2, 25), options=resume),
    **{
        f"{name}_{call.__name__}": Path(call, client=name, options=options)
        for name, options in CLOUDS.items()
        for call in (create, events)
    },
    "bedrock_with_middleware": Path(helper, client="AnthropicBedrock", options=lambda: bedrock() | fallback()),
}


def take(path, is_async, fake, http_client=None, base_url="http://fake-claude.invalid"):
    if path.since > SDK_VERSION:
        pytest.skip("this anthropic has no such path")
    kind = getattr(anthropic, "Async" * is_async + path.client)

    async def go():
        http = http_client() if http_client else fake.async_http_client() if is_async else fake.http_client()
        credentials = {"api_key": "fake"} if path.client == "Anthropic" else {}
        async with entered(kind(base_url=base_url, http_client=http, **credentials, **path.options())) as client:
            return await path.call(client)

    return asyncio.run(go())


def without_ids(value):
    return re.sub(r"(msg|toolu)_[0-9a-f]{24}", "ID", repr(value))


def check(seen, path, outcome_of):
    otel_claude.uninstrument()
    bare, fake = FakeClaude(path.script), FakeClaude(path.script)
    expected = outcome_of(bare)
    earlier = len(seen.spans())

    seen.instrument(limits=Limits(usd=100))
    with otel_claude.run() as run:
        outcome = outcome_of(fake)

    assert without_ids(outcome) == without_ids(expected)
    assert without_ids([(r.path, r.raw) for r in fake.requests]) == without_ids(
        [(r.path, r.raw) for r in bare.requests]
    )
    assert fake.usd > 0
    assert (run.usd, run.tokens, run.turns) == (pytest.approx(fake.usd, abs=1e-8), fake.tokens, path.turns)
    assert seen.cost(basis="list") == pytest.approx(fake.usd, abs=1e-8)
    spans = seen.spans()[earlier:]
    operations = [span.attributes["gen_ai.operation.name"] for span in spans]
    assert (operations.count("chat"), operations.count("execute_tool")) == (path.turns, path.tool_calls)
    assert sum(span.attributes.get("otel_claude.cost.usd", 0) for span in spans) == pytest.approx(fake.usd, abs=1e-8)
    assert len({span.context.trace_id for span in spans}) == 1
    assert seen.total("gen_ai_client_inference_duration_seconds_count") == path.turns
    assert seen.total("gen_ai_execute_tool_duration_seconds_count", otel_claude_tool_timing="exact") == path.tool_calls

    seen.instrument(limits=Limits(usd=0))
    refused = FakeClaude(path.script)
    with pytest.raises(LimitExceeded):
        outcome_of(refused)
    assert refused.request_count == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("name", PATHS)
def test_a_path(seen, name, is_async):
    check(seen, PATHS[name], lambda fake: take(PATHS[name], is_async, fake))


@pytest.mark.parametrize("transport", ["DefaultHttpxClient", "DefaultAsyncHttpxClient", "DefaultAioHttpClient"])
@pytest.mark.parametrize("name", ["create", "helper", "streaming_response", "retries", "streamed_runner"])
def test_a_path_over_a_real_socket(seen, name, transport):
    def outcome_of(fake):
        with fake.serve() as url:
            return take(PATHS[name], transport != "DefaultHttpxClient", fake, getattr(anthropic, transport), url)

    check(seen, PATHS[name], outcome_of)


@pytest.mark.parametrize("name", ["resume", "fallback"])
def test_a_later_hop_that_is_refused_hands_over_the_paid_reply(seen, name):
    first = PATHS[name].script[0]
    fake = FakeClaude([Reply(first.content, first.stop_reason, output_tokens=1000, fields=first.fields)])
    with otel_claude.run(limits=Limits(usd=0.021)), pytest.raises(LimitExceeded) as stop:
        take(PATHS[name], False, fake)
    assert (fake.request_count, stop.value.reply.content[0].text) == (1, first.content)


def test_a_generator_that_raises_is_the_users_own_error(seen):
    def messages():
        yield from user()
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        FakeClaude().client().messages.create(**params(messages=messages()))


def test_other_endpoints_are_left_alone_and_server_side_spending_is_warned_of_once(seen, caplog):
    client = FakeClaude().client()

    def create_batch():
        client.messages.batches.create(requests=[{"custom_id": "a", "params": params()}])

    create_batch()
    assert not caplog.messages
    seen.instrument(limits=Limits(usd=0))
    client.messages.count_tokens(model=MODEL, messages=user())
    create_batch()
    create_batch()
    (warning,) = caplog.messages
    assert "/v1/messages/batches spends on the server" in warning


def test_a_lowered_max_tokens_also_wins_over_extra_body(seen):
    fake, extra = FakeClaude(), {"max_tokens": 20_000}
    with otel_claude.run(limits=Limits(usd=0.05)):
        fake.client().messages.create(**params(extra_body=extra))
    assert 1024 < json.loads(fake.requests[0].raw)["max_tokens"] < 3334
    assert extra == {"max_tokens": 20_000}


@needs_sdk(2, 25)
def test_a_call_that_middleware_rescues_has_not_failed(seen):
    good = []

    def last_good(request, call_next):
        if (response := call_next(request)).status_code == 200:
            good.append(response)
        return good[-1]

    client = FakeClaude(["Done.", Fail(529)]).client(middleware=[last_good])
    assert [client.messages.create(**params()).content[0].text for _ in range(2)] == ["Done.", "Done."]
    durations = seen.samples("gen_ai_client_inference_duration_seconds_count")
    assert {sample.labels.get("error_type") for sample in durations} == {None}
    assert seen.total("otel_claude_attempts_total", error_type="overloaded_error") == 1
