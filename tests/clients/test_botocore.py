"""What is particular to the hook on botocore: signatures, its own retries, its streams, and what it leaves alone."""

import asyncio
import gc
import io
import json
from functools import partial

import pytest
from aiobotocore.httpxsession import HttpxSession
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import EndpointConnectionError, EventStreamError

import otel_claude
from otel_claude import LimitExceeded, Limits
from otel_claude.testing import Fail, FakeClaude, Reply
from tests.clients.agents import BEDROCK_MODEL, async_bedrock, bedrock
from tests.support import MODEL, free_port, user

pytestmark = pytest.mark.slow
HELLO = {"modelId": BEDROCK_MODEL, "messages": user([{"text": "Hello"}])}
INVOKE = {"modelId": BEDROCK_MODEL, "body": json.dumps({"max_tokens": 1024, "messages": user()})}


def test_a_changed_request_has_a_true_signature(seen):
    seen.instrument(limits=Limits(reply_tokens=50))
    fake = FakeClaude()
    with fake.serve() as url:
        bedrock(url).converse(**HELLO, inferenceConfig={"temperature": 0})
    (arrived,) = fake.requests
    assert json.loads(arrived.raw)["inferenceConfig"] == {"temperature": 0, "maxTokens": 50}
    names = arrived.headers["authorization"].partition("SignedHeaders=")[2].partition(",")[0].split(";")
    request = AWSRequest("POST", url + arrived.path, {name: arrived.headers[name] for name in names}, arrived.raw)
    request.context["timestamp"] = arrived.headers["x-amz-date"]
    signer = SigV4Auth(Credentials("fake", "fake"), "bedrock", "us-east-1")
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    assert arrived.headers["authorization"].endswith(signature)


def test_another_vendors_model_is_sent_byte_for_byte_even_with_no_money_left(seen):
    fake, request = FakeClaude(), HELLO | {"modelId": "amazon.nova-pro-v1:0"}
    with fake.serve() as url:
        client = bedrock(url)
        otel_claude.uninstrument()
        client.converse(**request)
        seen.instrument(limits=Limits(usd=0))
        client.converse(**request)
        with pytest.raises(LimitExceeded) as caught:  # and a client that was made earlier is covered
            client.converse(**HELLO)
    before, after = fake.requests
    assert (before.raw, list(before.headers), caught.value.messages) == (
        after.raw,
        list(after.headers),
        HELLO["messages"],
    )


def test_its_retries_are_one_turn_in_which_a_lost_reply_is_charged(seen):
    fake = FakeClaude([Fail("disconnect"), Reply(input_tokens=1000, output_tokens=100)])
    with fake.serve() as url, otel_claude.run() as run:
        bedrock(url).converse(**HELLO)
    assert (fake.request_count, run.turns, len(seen.chats)) == (2, 1, 1)
    assert run.usd > 0.0045 * 1.1 and "error.type" not in seen.chats[0].attributes


def refuse(**_):
    raise ValueError("The hook says no.")


@pytest.mark.parametrize(
    ("event", "step", "is_billed"),
    [("before-send", Reply(), False), ("before-parse", Fail(429), False), ("before-parse", Reply(), True)],
)
def test_a_call_whose_hook_raises_is_charged_only_if_it_was_billed(seen, event, step, is_billed):
    fake = FakeClaude(step)
    with fake.serve() as url, otel_claude.run() as run, pytest.raises(ValueError, match="says no"):
        client = bedrock(url)
        client.meta.events.register(event, refuse)
        client.converse(**HELLO)
    assert (fake.usd > 0, run.usd > 0, run.usd >= fake.usd) == (is_billed, is_billed, True)


@pytest.mark.parametrize("event", ["response-received", "needs-retry", "after-call"])
def test_a_hook_that_raises_on_a_parsed_reply_does_not_hide_its_cost(seen, event):
    fake = FakeClaude()
    with fake.serve() as url, otel_claude.run() as run:
        client = bedrock(url)
        client.meta.events.register(event, refuse)
        for call in (partial(client.converse, **HELLO), partial(client.invoke_model, **INVOKE)):
            with pytest.raises(ValueError, match="says no"):
                call()
        assert run.usd == pytest.approx(fake.usd) and fake.request_count == 2
        with pytest.raises(ValueError, match="says no"):
            client.converse_stream(**HELLO)
        gc.collect()  # botocore's stream is in a cycle, so only this frees one that is dropped
    assert run.usd >= fake.usd and run.turns == 3


def test_a_throttled_call_and_one_that_never_left_are_free(seen):
    once = {"retries": {"total_max_attempts": 1}}
    with (
        FakeClaude(Fail(429)).serve() as url,
        pytest.raises((client := bedrock(url, **once)).exceptions.ThrottlingException),
    ):
        client.converse(**HELLO)
    with pytest.raises(EndpointConnectionError):
        bedrock(f"http://127.0.0.1:{free_port()}", **once).converse(**HELLO)
    assert seen.cost() == 0
    assert [span.attributes["error.type"] for span in seen.chats] == ["rate_limit_error", "EndpointConnectionError"]


@pytest.mark.parametrize("how", ["closed", "dropped", "failed"])
def test_a_stream_that_never_reports_its_usage_is_estimated(seen, how):
    fake = FakeClaude(Reply("word " * 100, error_after=9 if how == "failed" else None))
    with fake.serve() as url:
        stream = bedrock(url).converse_stream(**HELLO)["stream"]
        next(iter(stream))
        if how == "failed":
            with pytest.raises(EventStreamError):
                list(stream)
        elif how == "closed":
            stream.close()
        else:
            del stream
            gc.collect()
    otel_claude.flush()
    (span,) = seen.chats
    assert seen.cost() > 0
    assert span.attributes.get("error.type") == ("serviceUnavailableException" if how == "failed" else None)


def test_an_async_stream_that_is_closed_is_settled(seen):
    async def main(url):
        async with async_bedrock(url) as client:
            stream = (await client.converse_stream(**HELLO))["stream"]
            await anext(aiter(stream))
            stream.close()
            assert len(seen.chats) == 1 and seen.cost() > 0

    with FakeClaude(Reply(output_tokens=10**9, tokens_per_second=100)).serve() as url:
        asyncio.run(main(url))


def test_aiobotocore_on_httpx_is_metered_once(seen):
    async def main(url):
        async with async_bedrock(url, http_session_cls=HttpxSession) as client:
            await client.converse(**HELLO)
            return json.loads(await (await client.invoke_model(**INVOKE))["body"].read())

    fake = FakeClaude()
    with fake.serve() as url:
        assert asyncio.run(main(url))["content"][0]["text"] == "Done."
    assert (len(seen.chats), seen.cost()) == (2, pytest.approx(fake.usd))


def test_cache_points_are_priced_by_their_lifetime(seen):
    fake, system = FakeClaude(), [{"text": "rule " * 9000}, {"cachePoint": {"type": "default", "ttl": "1h"}}]
    with fake.serve() as url:
        client = bedrock(url)
        list(client.converse_stream(**HELLO, system=system)["stream"])
        assert client.converse(**HELLO, system=system)["usage"]["cacheReadInputTokens"] > 10_000
    assert seen.cost() == pytest.approx(fake.usd)


def test_an_inference_profile_counts_and_is_never_undercounted(seen):
    fake = FakeClaude(Reply(fields={"model": MODEL}))
    with fake.serve() as url:
        profile = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/abc123"
        bedrock(url).converse(**HELLO | {"modelId": profile})
    assert seen.cost() >= fake.usd > 0


def test_a_body_that_is_a_file_is_left_unread_with_a_warning(seen, caplog):
    fake = FakeClaude()
    with fake.serve() as url:
        bedrock(url).invoke_model(**INVOKE | {"body": io.BytesIO(INVOKE["body"].encode())})
    assert (fake.requests[0].raw.decode(), seen.cost()) == (INVOKE["body"], 0)
    assert "passes every cap" in caplog.text


@pytest.mark.parametrize("limits", [Limits(), Limits(usd=0.1)])
def test_a_stream_that_is_left_at_its_stop_reason_is_charged_exactly(seen, limits):
    fake, kept = FakeClaude(Reply("Hello.")), []
    with fake.serve() as url, otel_claude.run(limits=limits) as run:
        for _ in range(3):
            kept.append(iter(bedrock(url).converse_stream(**HELLO, inferenceConfig={"maxTokens": 128_000})["stream"]))
            next(event for event in kept[-1] if "messageStop" in event)
        assert run.usd == pytest.approx(fake.usd) != 0


def test_the_body_of_invoke_model_still_takes_a_timeout(seen):
    with FakeClaude("Hi.").serve() as url:
        body = bedrock(url).invoke_model(**INVOKE)["body"]
        body.set_socket_timeout(30)
        assert json.loads(body.read())["content"][0]["text"] == "Hi."


def test_a_call_from_an_event_handler_is_a_call_of_its_own(seen):
    fake = FakeClaude()
    with fake.serve() as url:
        client, judge = bedrock(url), bedrock(url)
        client.meta.events.register("before-send", lambda **_: judge.converse(**HELLO) and None)
        client.converse(**HELLO)
    assert (fake.request_count, seen.cost()) == (2, pytest.approx(fake.usd))
