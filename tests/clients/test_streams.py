"""Streams that are left, cut, mangled by a relay, or malformed: settled once, never free, and never our failure."""

import asyncio
import gc
import gzip
import json
import time
import zlib

import anthropic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits
from otel_claude.clients.anthropic.http import http
from otel_claude.testing import Call, Fail, FakeClaude, Reply
from tests.clients import wire
from tests.support import MODEL, TOOLS, agent, eventually, params

LONG = Reply("word " * 400, input_tokens=2000)
USAGE = {"input_tokens": 100, "output_tokens": 50, "cache_read_input_tokens": 1000, "cache_creation_input_tokens": 0}
USD = (100 * 3 + 50 * 15 + 1000 * 0.3) / 1e6
MESSAGE = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "model": MODEL,
    "stop_reason": "tool_use",
    "usage": USAGE,
    "content": [
        {"type": "thinking", "thinking": "Hmm, 考え中", "signature": "s"},
        {"type": "text", "text": 'héllo 世界 🌍\n\nevent: message_stop\ndata: {"x"}'},
        {"type": "tool_use", "id": "toolu_a", "name": "search", "input": {"q": "東京 " * 9}},
        {"type": "tool_use", "id": "toolu_b", "name": "lookup", "input": {}},
    ],
}


@pytest.fixture
def budgeted(seen):
    return seen.instrument(budgets=[Budget("all", usd=1000)], store="memory://")


def assert_settled_once(seen, basis):
    balance = otel_claude.balance("all")
    (chat,) = seen.chats
    assert balance.held == 0
    assert balance.spent == pytest.approx(seen.cost(basis=basis)) == chat.attributes["otel_claude.cost.usd"]
    assert chat.attributes["otel_claude.cost.basis"] == basis
    assert seen.total("otel_claude_attempts_total") == seen.total("gen_ai_client_inference_duration_seconds_count") == 1
    return balance.spent


def some(stream):
    for _ in zip(range(30), stream, strict=False):
        pass


def leave_by_break(stream):
    with stream:
        some(stream)


def close_twice(stream):
    some(stream)
    stream.close()
    stream.close()


def drop_in_a_cycle(stream):
    some(stream)
    cycle = [stream]
    cycle.append(cycle)


@pytest.mark.parametrize("leave", [leave_by_break, close_twice, some, drop_in_a_cycle])
def test_a_stream_left_early_is_charged_its_input_and_what_had_streamed(budgeted, leave):
    began = time.monotonic()
    leave(FakeClaude([LONG]).client().messages.create(**params(stream=True)))
    gc.collect()
    output = (assert_settled_once(budgeted, "estimated") - 2000 * 3e-6) / 15e-6
    unseen = 100 * (time.monotonic() - began)  # the model writes on until the stream is closed
    assert 28 * 4 <= output <= 28 * 8 + unseen  # 28 deltas of 4 tokens had come


@pytest.mark.parametrize("close", [True, False])
def test_a_stream_that_is_never_read_is_not_free(budgeted, close):
    stream = FakeClaude().client().messages.create(**params(stream=True))
    if close:
        stream.close()
    del stream
    gc.collect()
    assert assert_settled_once(budgeted, "estimated") > 0


def test_the_collector_may_drop_a_stream_in_the_middle_of_another_call(budgeted):
    client = FakeClaude([LONG]).client()
    thresholds = gc.get_threshold()
    gc.set_threshold(7, 1, 10**6)
    try:
        for _ in range(40):
            drop_in_a_cycle(client.messages.create(**params(stream=True)))
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert otel_claude.balance("all").held == 0
    assert budgeted.total("otel_claude_attempts_total") == len(budgeted.chats) == 40


@pytest.mark.parametrize("reply", [Reply(LONG.content, event_delay=0.01), Reply(delay=30)], ids=["reading", "waiting"])
def test_a_cancelled_call_is_settled(budgeted, reply):
    fake = FakeClaude([reply])

    async def read():
        async with fake.async_client().messages.stream(**params()) as stream:
            await stream.until_done()

    async def cancel():
        task = asyncio.create_task(read())
        while not fake.request_count:
            await asyncio.sleep(0.05)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(cancel())
    assert assert_settled_once(budgeted, "estimated") > 0


def test_another_task_may_finish_a_stream(budgeted):
    fake = FakeClaude([LONG])

    async def events():
        async with otel_claude.run():
            async for event in await fake.async_client().messages.create(**params(stream=True)):
                yield event

    async def main():
        stream = events()

        async def first():
            return await anext(stream)

        await asyncio.create_task(first())
        return [event async for event in stream][-1]

    assert asyncio.run(main()).type == "message_stop"
    assert assert_settled_once(budgeted, "list") == pytest.approx(fake.usd)


@pytest.mark.parametrize(("how", "error"), [("error_after", "overloaded_error"), ("cut_after", "connection_error")])
def test_a_stream_that_fails_has_that_error_and_the_usage_so_far(budgeted, how, error):
    with pytest.raises((anthropic.APIError, http.TransportError)):
        agent(FakeClaude([Reply(LONG.content, input_tokens=2000, **{how: 20})]).client(), stream=True)
    assert 0.006 < assert_settled_once(budgeted, "estimated") < 0.009
    assert budgeted.chats[0].attributes["error.type"] == error
    assert budgeted.total("gen_ai_client_inference_duration_seconds_count", error_type=error) == 1


@pytest.mark.parametrize("transport", ["DefaultAsyncHttpxClient", "DefaultAioHttpClient"])
@pytest.mark.parametrize("how", ["timeout", "disconnect", "refused"])
def test_only_a_request_that_never_left_is_free(budgeted, transport, how):
    async def call(url):
        http_client = getattr(anthropic, transport)()
        async with anthropic.AsyncAnthropic(
            api_key="k", base_url=url, http_client=http_client, max_retries=0
        ) as client:
            with pytest.raises(anthropic.APIConnectionError):
                await client.messages.create(**params(timeout=0.5))

    with FakeClaude([Fail("timeout" if how == "timeout" else "disconnect")]).serve() as url:
        if how != "refused":
            asyncio.run(call(url))
    if how == "refused":
        asyncio.run(call(url))
    assert otel_claude.balance("all").held == 0
    assert (budgeted.cost(basis="estimated") > 0) == (otel_claude.balance("all").spent > 0) == (how != "refused")


def serving(chunks, media="text/event-stream", kind=anthropic.Anthropic, headers=(), **options):
    def respond(_):
        return http.Response(200, headers={"content-type": media, **dict(headers)}, content=iter(chunks))

    client = http.Client(transport=http.MockTransport(respond))
    return kind(api_key="k", base_url="http://relay.invalid", http_client=client, max_retries=0, **options)


def record_of(seen, client, limits=None, max_tokens=1024):
    """All that we make of one streamed reply."""
    before = len(seen.tools)
    with otel_claude.run(limits=limits) as run:
        with client.messages.with_streaming_response.create(**params(stream=True, max_tokens=max_tokens)) as response:
            body = response.read()
        with otel_claude.tool_call(MESSAGE["content"][3]):
            pass
        otel_claude.tool(name="search")(lambda q: q)(MESSAGE["content"][2]["input"]["q"])  # found only by its input
    tools = sorted(
        (t.attributes["gen_ai.tool.call.id"], t.attributes["otel_claude.tool.timing"]) for t in seen.tools[before:]
    )
    return (pytest.approx(run.usd), run.tokens, tools), body


CLEAN = (USD, 1150, [("toolu_a", "exact"), ("toolu_b", "exact")])


def split(data, cuts):
    edges = [0, *sorted({cut % len(data) for cut in cuts}), len(data)]
    return [data[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


@settings(max_examples=150)
@given(
    cuts=st.lists(st.integers(0, 10**6), max_size=60) | st.just(range(5000)),
    newline=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    space=st.booleans(),
    comments=st.booleans(),
    data_first=st.booleans(),
    gap=st.integers(1, 3),
    encoding=st.sampled_from(["identity", "gzip", "deflate"]),
    near_cap=st.booleans(),
)
def test_any_chunking_and_spelling_gives_the_same_record(
    seen, cuts, newline, space, comments, data_first, gap, encoding, near_cap
):
    body = b""
    for event in wire.events(MESSAGE):
        event = event | {"index": event["index"] * gap} if "index" in event else event
        fields = [(b"event", event["type"].encode()), (b"data", json.dumps(event, ensure_ascii=False).encode())]
        lines = [name + b":" + b" " * space + value for name, value in (fields[::-1] if data_first else fields)]
        body += newline.join([*[b": keep-alive", b"", b":"] * comments, *lines, b"", b""])
    packed = {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress}[encoding](body)
    client = serving(split(packed, cuts), headers={"content-encoding": encoding})
    assert record_of(seen, client, Limits(usd=0.05) if near_cap else None, 8000) == (CLEAN, body)


@settings(max_examples=30)
@given(cuts=st.lists(st.integers(0, 10**6), max_size=60), near_cap=st.booleans())
def test_any_chunking_of_bedrocks_frames_gives_the_same_record(seen, cuts, near_cap):
    body = b"".join(map(wire.as_bedrock_frame, wire.events(MESSAGE)))
    client = serving(
        split(body, cuts), "application/vnd.amazon.eventstream", anthropic.AnthropicBedrock, aws_region="us-east-1"
    )
    assert record_of(seen, client, Limits(usd=0.05) if near_cap else None, 8000) == ((USD * 1.1, *CLEAN[1:]), body)


def with_usage(start, delta):
    def change(events):
        events[0]["message"]["usage"], events[-2]["usage"] = start, delta
        return events

    return change


def without(kind):
    return lambda events: [event for event in events if event["type"] != kind]


STRANGE = [
    {"type": "brand_new", "x": 1},
    {"type": "content_block_start", "index": 9, "content_block": {"type": "hologram"}},
    {"type": "content_block_delta", "index": 9, "delta": {"type": "hologram_delta"}},
    {"type": "ping"},
]
RELAYS = {
    "unknown events and blocks": lambda events: [events[0], *STRANGE, *events[1:]],
    "an unknown stop reason": lambda e: [*e[:-2], e[-2] | {"delta": {"stop_reason": "lunch"}}, e[-1]],
    "no message_stop": without("message_stop"),
    "no content_block_stop": without("content_block_stop"),
    "the usage after the stop": lambda events: [*events[:-2], events[-1], events[-2]],
    "the start last": lambda events: [*events[1:], events[0]],
    "null fields": with_usage(USAGE, dict.fromkeys(USAGE) | {"output_tokens": 50}),
    "zero fields": with_usage(USAGE, dict.fromkeys(USAGE, 0) | {"output_tokens": 50}),
    "a late zero": lambda events: [*events[:-1], events[-2] | {"usage": dict.fromkeys(USAGE, 0)}, events[-1]],
    "cached tokens first counted as input": with_usage({"input_tokens": 1100, "output_tokens": 99}, USAGE),
    "all the usage at the end": with_usage({"input_tokens": 0, "output_tokens": 0}, USAGE),
}


@pytest.mark.parametrize("relay", RELAYS)
def test_a_relays_quirk_gives_the_same_record(seen, relay):
    assert record_of(seen, serving(map(wire.as_sse, RELAYS[relay](list(wire.events(MESSAGE))))))[0] == CLEAN
    assert seen.cost(basis="list") == seen.cost()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("usage", [None, {}, {"input_tokens": 0, "output_tokens": 0}])
def test_a_reply_without_usage_is_estimated_and_never_free(seen, usage, stream):
    def relay(event):
        event = event | {"message": relay(event["message"])} if "message" in event else event
        return event | {"usage": usage} if "usage" in event else event

    fake = FakeClaude([LONG.content], relay=relay)
    list(fake.client().messages.create(**params(stream=stream)))
    assert fake.usd <= seen.cost(basis="estimated") <= 2 * fake.usd


def test_an_empty_reply_is_billed_as_it_says(seen):
    fake = FakeClaude([Reply([], output_tokens=0)])
    agent(fake.client(), stream=True)
    agent(fake.client())
    assert seen.cost(basis="list") == pytest.approx(fake.usd)


def test_a_call_cut_in_the_middle_of_its_input_is_unanswered(seen):
    fake = FakeClaude([Reply(Call("search", {"q": "x" * 200}), cut_after=6)])
    with otel_claude.run(), pytest.raises((anthropic.APIError, http.TransportError)):
        list(fake.client().messages.create(**params(tools=TOOLS, stream=True)))
    assert seen.tool_calls(outcome="unanswered") == len(seen.tools) == 1


JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "tool_use", "error", "\ud83d", "x_tool_result"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "id", "input_tokens"]), inner),
    max_leaves=3,
)
RICH = MESSAGE | {
    "stop_details": {"resumption": {}},
    "usage": USAGE
    | {"iterations": [USAGE | {"type": "message", "model": MODEL}], "cache_creation": {}, "speed": "fast"},
    "content": [
        *MESSAGE["content"],
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"q": 1}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"type": "x", "return_code": 0}},
    ],
}


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(max_examples=400)
@given(
    stream=st.booleans(),
    near_cap=st.booleans(),
    changes=st.lists(st.tuples(st.integers(0, 999), JUNK), min_size=1, max_size=6),
)
def test_no_mutation_of_a_reply_makes_us_raise_or_hold_on(budgeted, stream, near_cap, changes):
    budgeted.instrument(budgets=[Budget("all", usd=10**9)], store="memory://")
    document = json.loads(json.dumps(list(wire.events(RICH)) if stream else [RICH]))
    names = [event["type"] for event in document]
    for position, junk in changes:
        everywhere = list(places(document))
        holder, key = everywhere[position % len(everywhere)]
        holder[key] = junk
    parts = [json.dumps(part) for part in document]
    chunks = [(f"event: {n}\ndata: {p}\n\n" if stream else p).encode() for n, p in zip(names, parts, strict=True)]
    create = serving(chunks, "text/event-stream" if stream else "application/json").messages.with_raw_response.create
    with otel_claude.run(limits=Limits(usd=0.05 if near_cap else None)) as run:
        body = create(**params(stream=stream, tools=TOOLS, max_tokens=8000)).http_response.read()
    assert body == b"".join(chunks)
    assert run.usd > 0
    assert otel_claude.balance("all").held == 0


@pytest.mark.parametrize("body", [b"", b"<html>Bad gateway</html>", b"\xff\xfe"])
def test_a_200_that_is_no_message_is_estimated(seen, body):
    serving([body], "application/json").messages.with_raw_response.create(**params())
    assert seen.cost(basis="estimated") > 0


@pytest.mark.parametrize("shape", ["one chunk", "read already", "bedrock"])
def test_a_cut_short_stream_raises_in_place_of_message_stop(seen, shape):
    events = list(wire.events(MESSAGE | {"stop_reason": "max_tokens"}))
    body = b"".join(map(wire.as_bedrock_frame if shape == "bedrock" else wire.as_sse, events))
    client = serving([body])
    if shape == "bedrock":
        client = serving(
            [body], "application/vnd.amazon.eventstream", anthropic.AnthropicBedrock, aws_region="us-east-1"
        )
    if shape == "read already":
        client._client.event_hooks["response"].append(lambda response: response.read())
    kinds = []
    with otel_claude.run(limits=Limits(usd=0.05)), pytest.raises(LimitExceeded) as stop:
        for event in client.messages.create(**params(stream=True, max_tokens=8000)):
            kinds.append(event.type)
    assert kinds == ([] if shape == "read already" else [event["type"] for event in events[:-1]])  # the hook got it
    assert [block.to_dict() for block in stop.value.reply.content] == MESSAGE["content"]


def test_a_dropped_stream_is_settled_with_no_further_call(seen):
    drop_in_a_cycle(FakeClaude([LONG]).client().messages.create(**params(stream=True)))
    gc.collect()
    assert eventually(seen.cost) > 0
