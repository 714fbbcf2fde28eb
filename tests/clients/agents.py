"""The usual tool loop, written for each client in that client's own format."""

import asyncio
import contextlib
import json
import os
from functools import partial

import aiobotocore.config
import aiobotocore.session
import boto3
import botocore.config
import httpx
import httpx2
import openai
import pytest

from otel_claude import LimitExceeded
from tests.support import MODEL, user

BEDROCK_MODEL = f"us.anthropic.{MODEL}"
AWS_KEYS = {"aws_access_key_id": "fake", "aws_secret_access_key": "fake"}
SCHEMA = {"type": "object", "properties": {}}
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}
os.environ.update(OFFLINE)
_boto3, _aiobotocore = boto3.Session(), aiobotocore.session.get_session()


class Messages:
    """A format: how to write a request, and how to add a reply and its results to the history."""

    opening = staticmethod(user)

    def request(self, messages, limit):
        tools = [{"name": "search", "description": "Finds.", "input_schema": SCHEMA}]
        return {"messages": messages, "tools": tools, "max_tokens": limit or 64_000}

    def join(self, events):
        blocks = [event["content_block"] for event in events if event["type"] == "content_block_start"]
        for event in events:
            if text := event.get("delta", {}).get("text"):
                blocks[event["index"]]["text"] += text
        return {"content": blocks}

    def text(self, reply):
        return "".join(block.get("text", "") for block in reply["content"])

    def answer(self, reply, failed):
        ids = [block["id"] for block in reply["content"] if block["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": id, "content": "ok", "is_error": failed} for id in ids]
        return ids and [{"role": "assistant", "content": reply["content"]}, *user(results)]


class Chat:
    opening = staticmethod(user)

    def request(self, messages, limit):
        tools = [{"type": "function", "function": {"name": "search", "description": "Finds.", "parameters": SCHEMA}}]
        return {"messages": messages, "tools": tools} | ({"max_tokens": limit} if limit else {})

    def join(self, chunks):
        deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
        calls = [call for delta in deltas for call in delta.get("tool_calls") or () if call.get("id")]
        message = {"content": "".join(delta.get("content") or "" for delta in deltas), "tool_calls": calls}
        return {"choices": [{"message": message}]}

    def text(self, reply):
        return reply["choices"][0]["message"]["content"]

    def answer(self, reply, failed):
        ids = [call["id"] for call in reply["choices"][0]["message"].get("tool_calls") or ()]
        calls = [{"id": id, "type": "function", "function": {"name": "search", "arguments": "{}"}} for id in ids]
        content = '{"error": "it broke"}' if failed else "ok"
        results = [{"role": "tool", "tool_call_id": id, "content": content} for id in ids]
        return ids and [{"role": "assistant", "content": self.text(reply) or None, "tool_calls": calls}, *results]


class Responses(Chat):
    def request(self, messages, limit):
        tools = [{"type": "function", "name": "search", "description": "Finds.", "parameters": SCHEMA}]
        return {"input": messages, "tools": tools} | ({"max_output_tokens": limit} if limit else {})

    def join(self, events):
        return events[-1]["response"]

    def text(self, reply):
        return "".join(part["text"] for item in reply["output"] for part in item.get("content", ()))

    def answer(self, reply, failed):
        ids = [item["call_id"] for item in reply["output"] if item["type"] == "function_call"]
        output = '{"error": "it broke"}' if failed else "ok"
        results = [{"type": "function_call_output", "call_id": id, "output": output} for id in ids]
        return ids and [*reply["output"], *results]


class Converse:
    def opening(self):
        return user([{"text": "Hello"}])

    def request(self, messages, limit):
        tools = [{"toolSpec": {"name": "search", "description": "Finds.", "inputSchema": {"json": SCHEMA}}}]
        settings = {"inferenceConfig": {"maxTokens": limit}} if limit else {}
        return {"messages": messages, "toolConfig": {"tools": tools}, **settings}

    def join(self, events):
        text = "".join(event.get("contentBlockDelta", {}).get("delta", {}).get("text", "") for event in events)
        starts = [event["contentBlockStart"]["start"] for event in events if "contentBlockStart" in event]
        calls = [{"toolUse": start["toolUse"] | {"input": {}}} for start in starts]
        return {"output": {"message": {"role": "assistant", "content": [{"text": text}] * bool(text) + calls}}}

    def text(self, reply):
        return "".join(block.get("text", "") for block in reply["output"]["message"]["content"])

    def answer(self, reply, failed):
        message, status = reply["output"]["message"], "error" if failed else "success"
        ids = [block["toolUse"]["toolUseId"] for block in message["content"] if "toolUse" in block]
        results = [{"toolResult": {"toolUseId": id, "content": [{"text": "ok"}], "status": status}} for id in ids]
        return ids and [message, *user(results)]


# Each of these sends one request, and gives the reply, or a stream's events.


def _events(lines):
    return [json.loads(line[5:]) for line in lines if line.startswith("data:")]


async def plain_httpx(http, url, request, stream):
    with http.Client(trust_env=False, verify=False, headers={"x-api-key": "k"}) as client:
        response = client.post(f"{url}/v1/messages", json=request | {"model": MODEL, "stream": stream})
    return _events(response.raise_for_status().iter_lines()) if stream else response.raise_for_status().json()


async def async_httpx(http, url, request, stream):
    body = request | {"model": MODEL, "stream": stream}
    async with http.AsyncClient(trust_env=False, verify=False) as client:
        if not stream:
            return (await client.post(f"{url}/v1/messages", json=body)).raise_for_status().json()
        async with client.stream("POST", f"{url}/v1/messages", json=body) as response:
            return _events([line async for line in response.raise_for_status().aiter_lines()])


def _streaming(stream):
    return {"stream": True, "stream_options": {"include_usage": True}} if stream else {}


async def sync_openai(url, request, stream):
    with openai.OpenAI(api_key="k", base_url=f"{url}/v1", http_client=httpx2.Client(verify=False)) as client:
        reply = client.chat.completions.create(model=MODEL, **request, **_streaming(stream))
        return [chunk.to_dict() for chunk in reply] if stream else reply.to_dict()


async def async_openai(url, request, stream):
    http_client = httpx2.AsyncClient(verify=False)
    async with openai.AsyncOpenAI(api_key="k", base_url=f"{url}/v1", http_client=http_client) as client:
        reply = await client.chat.completions.create(model=MODEL, **request, **_streaming(stream))
        return [chunk.to_dict() async for chunk in reply] if stream else reply.to_dict()


async def sync_responses(url, request, stream):
    with openai.OpenAI(api_key="k", base_url=f"{url}/v1", http_client=httpx2.Client(verify=False)) as client:
        reply = client.responses.create(model=MODEL, **request, stream=stream)
        return [event.to_dict() for event in reply] if stream else reply.to_dict()


async def async_responses(url, request, stream):
    http_client = httpx2.AsyncClient(verify=False)
    async with openai.AsyncOpenAI(api_key="k", base_url=f"{url}/v1", http_client=http_client) as client:
        reply = await client.responses.create(model=MODEL, **request, stream=stream)
        return [event.to_dict() async for event in reply] if stream else reply.to_dict()


def bedrock(url, **config):
    config = botocore.config.Config(proxies={}, **config)
    return _boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, config=config, **AWS_KEYS)


def async_bedrock(url, **config):
    config = aiobotocore.config.AioConfig(proxies={}, **config)
    return _aiobotocore.create_client("bedrock-runtime", "us-east-1", endpoint_url=url, config=config, **AWS_KEYS)


async def converse(url, request, stream):
    with contextlib.closing(bedrock(url)) as client:
        if stream:
            return list(client.converse_stream(modelId=BEDROCK_MODEL, **request)["stream"])
        return client.converse(modelId=BEDROCK_MODEL, **request)


async def async_converse(url, request, stream):
    async with async_bedrock(url) as client:
        if stream:
            return [event async for event in (await client.converse_stream(modelId=BEDROCK_MODEL, **request))["stream"]]
        return await client.converse(modelId=BEDROCK_MODEL, **request)


async def invoke_model(url, request, stream):
    request = {"modelId": BEDROCK_MODEL, "body": json.dumps(request)}
    with contextlib.closing(bedrock(url)) as client:
        if stream:
            events = client.invoke_model_with_response_stream(**request)["body"]
            return [json.loads(event["chunk"]["bytes"]) for event in events]
        return json.load(client.invoke_model(**request)["body"])


async def async_invoke_model(url, request, stream):
    request = {"modelId": BEDROCK_MODEL, "body": json.dumps(request)}
    async with async_bedrock(url) as client:
        if stream:
            events = (await client.invoke_model_with_response_stream(**request))["body"]
            return [json.loads(event["chunk"]["bytes"]) async for event in events]
        async with (await client.invoke_model(**request))["body"] as body:
            return json.loads(await body.read())


def _litellm_request(provider, url, request, stream):
    if provider == "bedrock":
        where = {"model": f"bedrock/{BEDROCK_MODEL}", "aws_bedrock_runtime_endpoint": url, **AWS_KEYS}
        return request | where | {"aws_region_name": "us-east-1", "stream": stream}
    return request | {"model": f"anthropic/{MODEL}", "api_base": url, "api_key": "k", "stream": stream}


async def sync_litellm(provider, url, request, stream):
    import litellm

    reply = litellm.completion(**_litellm_request(provider, url, request, stream))
    return [chunk.model_dump() for chunk in reply] if stream else reply.model_dump()


async def async_litellm(provider, url, request, stream):
    import litellm

    reply = await litellm.acompletion(**_litellm_request(provider, url, request, stream))
    return [chunk.model_dump() async for chunk in reply] if stream else reply.model_dump()


CLIENTS = {
    "httpx": (Messages(), partial(plain_httpx, httpx)),
    "async httpx2": (Messages(), partial(async_httpx, httpx2)),
    "openai": (Chat(), sync_openai),
    "async openai": (Chat(), async_openai),
    "responses": (Responses(), sync_responses),
    "async responses": (Responses(), async_responses),
    "converse": (Converse(), converse),
    "async converse": (Converse(), async_converse),
    "invoke_model": (Messages(), invoke_model),
    "async invoke_model": (Messages(), async_invoke_model),
    "litellm": (Chat(), partial(sync_litellm, "anthropic")),
    "async litellm": (Chat(), partial(async_litellm, "anthropic")),
    "litellm on bedrock": (Chat(), partial(sync_litellm, "bedrock")),
    "async litellm on bedrock": (Chat(), partial(async_litellm, "bedrock")),
}


def run_agent(name, fake, stream, limit=1024, failed=False, **more):
    """The last reply's text. A `limit` of `None` gives none, where the format allows that."""
    form, send = CLIENTS[name]

    async def loop(url):
        messages = form.opening()
        while True:
            reply = await send(url, form.request(messages, limit) | more, stream)
            reply = form.join(reply) if stream else reply
            if not (added := form.answer(reply, failed)):
                return form.text(reply)
            messages = messages + added

    with fake.serve() as url:
        return asyncio.run(loop(url))


@contextlib.contextmanager
def stopped(reason):
    """A library may wrap the stop in an error of its own."""
    with pytest.raises(Exception) as caught:
        yield
    error = caught.value
    while not isinstance(error, LimitExceeded):
        error = error.__cause__ or error.__context__
        assert error is not None, caught.value
    assert error.reason == reason
