"""Each feature's work at a given size, over canned replies. Each function returns `work(n)`, which does it n times."""

import asyncio
import json
from functools import partial
from types import SimpleNamespace

import anthropic
import httpx
import httpx2
from botocore.awsrequest import AWSResponse

import otel_claude
from otel_claude.testing import Call, FakeClaude
from otel_claude.testing.chat import ChatCompletions
from otel_claude.testing.converse import Converse
from otel_claude.testing.responses import Responses
from tests.clients import wire

from . import workloads
from .clients import AWS
from .workloads import MODEL, QUESTION, REQUEST, SENTENCE, awaited, repeated, reply, serial, text, use

URL = "http://bench.invalid"
LONG_REQUEST = REQUEST | {"max_tokens": 64_000, "timeout": 600}
SSE, JSON = {"content-type": "text/event-stream"}, {"content-type": "application/json"}
ON_BEDROCK = f"global.anthropic.{MODEL}"


def sdk(respond, is_async=False):
    http = (httpx2.AsyncClient if is_async else httpx2.Client)(transport=httpx2.MockTransport(respond), trust_env=False)
    kind = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
    return kind(api_key="bench", base_url=URL, http_client=http)


def relay(respond):
    client = httpx.Client(transport=httpx.MockTransport(respond), trust_env=False)
    return client, f"{URL}/v1/chat/completions"


def bedrock(chunks):
    client = AWS.client("bedrock-runtime", endpoint_url=URL)
    raw = SimpleNamespace(stream=lambda: iter(chunks()), close=lambda: None)
    client.meta.events.register("before-send", lambda request, **_: AWSResponse(request.url, 200, {}, raw))
    return client


def numbered(answer):
    """Gives a function that returns it as bytes, with a fresh number for each `@`."""
    body = json.dumps(answer).encode()
    return lambda: body.replace(b"@", b"%024d" % next(serial))


def events(deltas):
    return list(wire.events(reply(text("sixteen letters " * deltas))))


def growing_stream(deltas, is_async=False):
    """Each is a session of its own, so that a small budget for sessions is never used up."""
    chunks = list(map(wire.as_sse, events(deltas)))

    async def flow():
        for chunk in chunks:
            yield chunk

    api = sdk(lambda _: httpx2.Response(200, headers=SSE, content=flow() if is_async else iter(chunks)), is_async)

    def call():
        with otel_claude.run(session=next(serial)):
            assert sum(1 for _ in api.messages.create(**LONG_REQUEST, stream=True)) > deltas

    async def async_call():
        with otel_claude.run(session=next(serial)):
            assert sum([1 async for _ in await api.messages.create(**LONG_REQUEST, stream=True)]) > deltas

    return awaited(async_call) if is_async else repeated(call)


def chat_stream(deltas):
    body = REQUEST | {"stream": True, "stream_options": {"include_usage": True}}
    return relayed_stream(ChatCompletions(), body, "chat/completions", deltas)


def responses_stream(deltas):
    body = {"model": MODEL, "max_output_tokens": 1024, "input": SENTENCE, "stream": True}
    return relayed_stream(Responses(), body, "responses", deltas)


def relayed_stream(form, body, path, deltas):
    form.read(body)
    chunks = [chunk for event in events(deltas) for chunk in form.write_event(event)]
    client, _ = relay(lambda _: httpx.Response(200, headers=SSE, content=iter(chunks)))

    def call():
        with client.stream("POST", f"{URL}/v1/{path}", json=body) as response:
            assert sum(1 for _ in response.iter_lines()) > deltas

    return repeated(call)


def converse_stream(deltas):
    form = Converse(ON_BEDROCK, stream=True)
    frames = [frame for event in events(deltas) for frame in form.write_event(event)]
    client, messages = bedrock(lambda: frames), [{"role": "user", "content": [{"text": SENTENCE}]}]

    def call():
        assert sum(1 for _ in client.converse_stream(modelId=ON_BEDROCK, messages=messages)["stream"]) > deltas

    return repeated(call)


def tool_loop(question, send, answer, messages):
    """Each call answers the last reply's tool call, after a history of that many messages."""
    past = [question]
    for _ in range(messages // 2):
        past += answer(send([question]))
    tail = []

    def call():
        tail[:] = answer(send(past + tail))

    return repeated(call)


def chat_history(messages):
    content = numbered(ChatCompletions().write(reply(use(0))))
    client, url = relay(lambda _: httpx.Response(200, headers=JSON, content=content()))
    tools = [{"type": "function", "function": {"name": "tool_0", "parameters": workloads.SCHEMA}}]

    def send(history):
        return client.post(url, json=REQUEST | {"messages": history, "tools": tools}).json()["choices"][0]["message"]

    def answer(said):
        return [said, {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": SENTENCE}]

    return tool_loop(QUESTION[0], send, answer, messages)


def converse_history(messages):
    content = numbered(Converse(ON_BEDROCK, stream=False).write(reply(use(0))))
    client = bedrock(lambda: [content()])
    tools = {"tools": [{"toolSpec": {"name": "tool_0", "inputSchema": {"json": workloads.SCHEMA}}}]}

    def send(history):
        return client.converse(modelId=ON_BEDROCK, messages=history, toolConfig=tools)["output"]["message"]

    def answer(said):
        result = {"toolUseId": said["content"][0]["toolUse"]["toolUseId"], "content": [{"text": SENTENCE}]}
        return [said, {"role": "user", "content": [{"toolResult": result}]}]

    return tool_loop({"role": "user", "content": [{"text": SENTENCE}]}, send, answer, messages)


def cached_history(messages):
    def marked_results(message):
        *results, last = workloads.results([block.id for block in message.content[1:]])["content"]
        return [*results, last | {"cache_control": {"type": "ephemeral"}}]

    return workloads.tool_turn(history=messages, run=marked_results)


def nudged_loop(nudges):
    api = workloads.client(reply(text("Step @ is done.")))

    def call():
        history = list(QUESTION)
        for _ in range(nudges):
            said = api.messages.create(**REQUEST | {"messages": history}).content[0].text
            history += [{"role": "assistant", "content": said}, {"role": "user", "content": "Go on."}]

    return repeated(call)


def runner(turns):
    @anthropic.beta_tool
    def search(page: int) -> str:
        """Searches."""
        return "found"

    fake = FakeClaude(lambda r: Call("search", {"page": r.turn}) if r.turn < turns else "Done.", keep_requests=False)
    start = partial(fake.client().beta.messages.tool_runner, **REQUEST, tools=[search])
    return repeated(lambda: start().until_done())


def dispatched(calls):
    functions = {f"tool_{n}": lambda q: {"found": q} for n in range(calls)}
    return workloads.tool_turn(calls=calls, run=lambda said: otel_claude.run_tools(said, functions))


def images(count):
    source = {"type": "base64", "media_type": "image/png", "data": "iVBO" * 125_000}
    return workloads.plain_call(messages=[{"role": "user", "content": [{"type": "image", "source": source}] * count}])


def json_results(kilobytes):
    """The same each time, so every round is a repeat, and an object, so it is searched for signs of failure."""
    rows = [{"id": number, "at": "2027-01-01T12:00:00Z", "note": SENTENCE[:48]} for number in range(kilobytes * 10)]
    return workloads.tool_turn(content=json.dumps({"rows": rows}))


def definitions(count):
    api = workloads.client(reply(text()))
    return repeated(partial(api.messages.create, **REQUEST, tools=workloads.tools(count)))


def block_of_turns(turns):
    def call():
        with otel_claude.run("support", tenant="acme"):
            workloads.tool_turn()(turns)

    return repeated(call)


def labelled(count):
    call, labels = workloads.plain_call(), {f"label_{number}": "value" for number in range(count)}
    return repeated(otel_claude.run(tenant="acme", labels=labels)(lambda: call(1)))


def batch(requests, reads_results):
    result = {"type": "succeeded", "message": reply(text())}
    lines = [json.dumps({"custom_id": str(n), "result": result}).encode() + b"\n" for n in range(requests)]
    chunks = [b"".join(lines[start : start + 100]) for start in range(0, requests, 100)]

    def respond(request):
        if request.url.path.endswith("/results"):
            return httpx2.Response(200, content=iter(chunks))
        status = {"id": f"msgbatch_{next(serial)}", "processing_status": "ended"}
        return httpx2.Response(200, json=status | {"results_url": f"{request.url}/results"})

    batches = sdk(respond).messages.batches
    asked = [{"custom_id": str(number), "params": REQUEST} for number in range(requests)]

    def call():
        made = batches.create(requests=asked)
        assert not reads_results or sum(1 for _ in batches.results(made.id)) == requests

    return repeated(call)


def waiters(count):
    """All begin at once, in one session. Each reply takes a millisecond and costs a fiftieth of a cent."""
    content = numbered(reply(text()) | {"usage": {"input_tokens": 100, "output_tokens": 20}})

    async def respond(_):
        await asyncio.sleep(0.001)
        return httpx2.Response(200, headers=JSON, content=content())

    api = sdk(respond, is_async=True)

    async def everyone():
        with otel_claude.run(session=next(serial)):
            await asyncio.gather(*(api.messages.create(**LONG_REQUEST) for _ in range(count)))

    return awaited(everyone)


def concurrent_loops(count):
    """All are open at once, outside any block, and every tool is found by the decorator."""
    api = workloads.client(reply(use(0, q="@")), is_async=True)
    last = workloads.client(reply(text()), is_async=True)
    tool, request = otel_claude.tool(name="tool_0")(lambda q: q), REQUEST | {"tools": workloads.tools(1)}

    async def loop(all_open):
        (block,) = (await api.messages.create(**request)).content
        await all_open.wait()
        tail = [{"role": "assistant", "content": [block]}, workloads.results([block.id], tool(**block.input))]
        await last.messages.create(**request | {"messages": QUESTION + tail})

    async def everyone():
        all_open = asyncio.Barrier(count)
        await asyncio.gather(*(loop(all_open) for _ in range(count)))

    return awaited(everyone)


def tenants(count):
    call = workloads.plain_call()

    def everyone():
        for tenant in range(count):
            with otel_claude.run(tenant=tenant):
                call(1)

    return repeated(everyone)
