"""One script and one bill behind Converse, InvokeModel and Chat Completions, read by their real clients."""

import json

import boto3
import botocore.config
import openai
import pytest

from otel_claude.testing import Call, Fail, FakeClaude, Reply
from tests.support import MODEL, params, user

STEP = Reply(["Looking.", Call("search", {"q": "the tides of March"}, "toolu_1")], input_tokens=2000, output_tokens=100)
USD = 0.0075
MODEL_ID = f"global.anthropic.{MODEL}"
CONVERSE = {
    "modelId": MODEL_ID,
    "messages": user([{"text": "Hello"}]),
    "toolConfig": {"tools": [{"toolSpec": {"name": "search", "inputSchema": {"json": {"type": "object"}}}}]},
}


@pytest.fixture
def fake():
    return FakeClaude(lambda request: Fail(429) if request.body["max_tokens"] == 429 else STEP)


@pytest.fixture
def bedrock(fake):
    with fake.serve() as url:
        keys = {"aws_access_key_id": "fake", "aws_secret_access_key": "fake", "region_name": "us-east-1"}
        config = botocore.config.Config(retries={"total_max_attempts": 1}, proxies={})
        yield boto3.client("bedrock-runtime", endpoint_url=url, config=config, **keys)


@pytest.fixture
def chat(fake):
    with fake.serve() as url:
        yield openai.OpenAI(api_key="fake", base_url=f"{url}/v1", max_retries=0).chat.completions


def test_converse_answers_and_takes_results(fake, bedrock):
    reply = bedrock.converse(**CONVERSE)
    message = reply["output"]["message"]
    assert (reply["stopReason"], message["content"][1]["toolUse"]["name"], fake.usd) == ("tool_use", "search", USD)
    failed = {"toolResult": {"toolUseId": "toolu_1", "content": [{"text": "no"}], "status": "error"}}
    bedrock.converse(**CONVERSE | {"messages": [*CONVERSE["messages"], message, *user([failed])]})
    assert (fake.requests[1].turn, fake.requests[1].results[0]["is_error"]) == (1, True)
    with pytest.raises(bedrock.exceptions.ThrottlingException):
        bedrock.converse(**CONVERSE, inferenceConfig={"maxTokens": 429})


def test_converse_stream_gives_usage_last_and_honours_cache_points(bedrock):
    if "ttl" not in bedrock.meta.service_model.shape_for("CachePointBlock").members:
        pytest.skip("this botocore has no lifetime for a cache point")
    request = CONVERSE | {"system": [{"text": "Rules"}, {"cachePoint": {"type": "default", "ttl": "1h"}}]}
    first, second = (list(bedrock.converse_stream(**request)["stream"]) for _ in range(2))
    deltas = [event["contentBlockDelta"]["delta"] for event in first if "contentBlockDelta" in event]
    assert json.loads("".join(d["toolUse"]["input"] for d in deltas if "toolUse" in d)) == {"q": "the tides of March"}
    read = second[-1]["metadata"]["usage"]["cacheReadInputTokens"]
    assert read > 1900 and first[-1]["metadata"]["usage"]["cacheDetails"] == [{"ttl": "1h", "inputTokens": read}]


def test_invoke_model_plain_and_streamed(fake, bedrock):
    request = {"modelId": MODEL_ID, "body": json.dumps({"max_tokens": 1024, "messages": user()})}
    assert json.load(bedrock.invoke_model(**request)["body"])["stop_reason"] == "tool_use"
    events = list(bedrock.invoke_model_with_response_stream(**request)["body"])
    assert (json.loads(events[-1]["chunk"]["bytes"]), fake.usd) == ({"type": "message_stop"}, 2 * USD)


def test_chat_completions_answers_and_takes_results(fake, chat):
    reply = chat.create(model=MODEL, messages=user())
    choice = reply.choices[0]
    assert (choice.finish_reason, reply.usage.total_tokens, fake.usd) == ("tool_calls", 2100, USD)
    asked = [*user(), choice.message]
    chat.create(model=MODEL, messages=[*asked, {"role": "tool", "tool_call_id": "toolu_1", "content": "ok"}])
    assert (fake.requests[1].turn, fake.requests[1].results[0]["content"]) == (1, "ok")
    with pytest.raises(openai.BadRequestError, match="tool_use"):
        chat.create(model=MODEL, messages=asked + user())


@pytest.mark.parametrize("asked", [False, True])
def test_a_chat_stream_has_usage_only_if_asked(fake, chat, asked):
    with chat.stream(model=MODEL, messages=user(), stream_options={"include_usage": asked}) as stream:
        reply = stream.get_final_completion()
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {"q": "the tides of March"}
    assert (reply.usage is not None, fake.usd) == (asked, USD)


def test_counting_tokens_is_free_and_agrees_with_the_bill():
    fake = FakeClaude()
    counted = fake.client().messages.count_tokens(model=MODEL, messages=user()).input_tokens
    assert (fake.usd, fake.request_count) == (0, 0)
    assert fake.client().messages.create(**params()).usage.input_tokens == counted
