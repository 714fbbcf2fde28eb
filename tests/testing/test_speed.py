"""Replies that are written over time, and what they cost when they are cut short."""

import asyncio
import contextlib
import json
import time

import anthropic
import pytest

from otel_claude.testing import Call, FakeClaude, Reply
from tests.support import eventually, params

ENDLESS = Reply(input_tokens=0, output_tokens=10**9, tokens_per_second=1000)


@pytest.fixture(params=["in process", "over a socket"])
def connect(request):
    with contextlib.ExitStack() as stack:

        def connect(fake):
            if request.param == "in process":
                return fake.client()
            return anthropic.Anthropic(api_key="k", base_url=stack.enter_context(fake.serve()))

        yield connect


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_is_padded_and_takes_its_time(connect, stream):
    fake = FakeClaude(Reply(["Hi.", Call("search")], input_tokens=0, output_tokens=500), tokens_per_second=5000)
    messages, start = connect(fake).messages, time.monotonic()
    if stream:
        with messages.stream(**params()) as events:
            reply = events.get_final_message()
    else:
        reply = messages.create(**params())
    assert time.monotonic() - start >= 0.1
    assert (len(reply.content[0].text), reply.stop_reason, fake.usd) == (2000, "tool_use", 0.0075)
    assert (fake.in_flight, fake.most_in_flight) == (0, 1)


def test_an_unread_stream_is_billed_by_the_clock_until_it_is_closed(connect):
    fake = FakeClaude(ENDLESS)
    stream = connect(fake).messages.create(**params(max_tokens=128_000), stream=True)
    eventually(lambda: fake.tokens > 50)
    stream.close()
    eventually(lambda: fake.in_flight == 0)
    billed = fake.tokens
    time.sleep(0.03)
    assert fake.tokens == billed < 64_000
    assert fake.usd == pytest.approx(billed * 15e-6)


@pytest.mark.parametrize("path", ["/model/{model}/invoke-with-response-stream", "/models/{model}:streamRawPredict"])
def test_closing_saves_nothing_on_bedrock_or_vertex(path):
    fake = FakeClaude(ENDLESS)
    with fake.http_client().stream("POST", "http://fake.invalid" + path.format(**params()), json=params()):
        pass
    assert fake.tokens == 1024


def test_a_plain_call_that_times_out_is_billed_whole(connect):
    fake = FakeClaude(ENDLESS)
    with pytest.raises(anthropic.APITimeoutError):
        connect(fake).with_options(max_retries=0).messages.create(**params(max_tokens=100_000), timeout=0.05)
    eventually(lambda: (fake.tokens, fake.in_flight) == (100_000, 0))


def test_cancelled_streams_stop_billing_and_were_all_in_flight():
    fake = FakeClaude(ENDLESS)

    async def read(client):
        async with client.messages.stream(**params(max_tokens=128_000)) as events:
            await events.get_final_message()

    async def main():
        client = fake.async_client()
        tasks = asyncio.gather(*(read(client) for _ in range(8)))
        while fake.in_flight < 8:
            await asyncio.sleep(0.01)
        tasks.cancel()
        await asyncio.wait([tasks])

    asyncio.run(main())
    assert (fake.most_in_flight, fake.in_flight) == (8, 0)
    assert fake.tokens < 128_000


def test_hidden_thinking_comes_first_with_pings_and_is_billed():
    fake = FakeClaude(Reply("Yes.", input_tokens=0, output_tokens=1, thinking_tokens=500, tokens_per_second=10_000))
    start = time.monotonic()
    with fake.client().messages.stream(**params()) as events:
        next(events.text_stream)
        assert time.monotonic() - start >= 0.05
        reply = events.get_final_message()
    assert ([block.type for block in reply.content], reply.content[0].thinking) == (["thinking", "text"], "")
    assert reply.usage.output_tokens == fake.tokens == 501
    assert "event: ping" in fake.http_client().post("http://fake.invalid/v1/messages", json=params(stream=True)).text


def test_max_tokens_can_cut_the_thinking():
    reply = FakeClaude(Reply(thinking_tokens=5000)).client().messages.create(**params())
    assert ([b.type for b in reply.content], reply.stop_reason) == (["thinking"], "max_tokens")


def test_max_tokens_cuts_a_streamed_text_before_the_call_that_would_follow():
    fake = FakeClaude(Reply(Call("search"), output_tokens=10**9, tokens_per_second=10**6))
    with fake.client().messages.stream(**params()) as events:
        reply = events.get_final_message()
    assert ([len(block.text) for block in reply.content], reply.stop_reason) == ([4096], "max_tokens")


def test_a_streamed_call_that_max_tokens_cuts_is_left_unfinished():
    fake = FakeClaude(Call("write", {"text": "a" * 1000}))
    events = list(fake.client().messages.create(**params(max_tokens=10), stream=True))
    written = "".join(event.delta.partial_json for event in events if event.type == "content_block_delta")
    assert len(written) > 30 and json.dumps({"text": "a" * 1000}).startswith(written)
    assert [event.type for event in events[-3:]] == ["content_block_delta", "message_delta", "message_stop"]


def test_a_speed_must_be_positive():
    for make in (Reply, FakeClaude):
        with pytest.raises(ValueError, match="tokens_per_second"):
            make(tokens_per_second=0)


def test_a_stream_with_no_speed_is_billed_for_what_had_been_sent():
    fake = FakeClaude(Reply("word " * 320, input_tokens=0, output_tokens=400))  # 100 deltas of 4 tokens
    with fake.client().messages.create(**params(), stream=True) as stream:
        for _ in range(2 + 10):
            next(stream)
    assert fake.tokens == 40
