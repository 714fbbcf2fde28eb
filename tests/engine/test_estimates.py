"""What is charged when the usage never comes."""

import asyncio
import socket

import anthropic
import pytest

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits
from otel_claude.clients.anthropic.http import http
from otel_claude.testing import Fail, FakeClaude, Reply
from tests.engine.spending import ENDLESS, HUGE, async_ask, connected
from tests.support import eventually, params, user

DOCUMENT = user("word " * 20_000)


async def cancel_when(check, calls):
    tasks = [asyncio.ensure_future(call) for call in calls]
    await asyncio.to_thread(eventually, check)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def test_a_call_that_is_cancelled_before_it_connects_is_free(seen):
    async def main(port):
        client = anthropic.AsyncAnthropic(api_key="k", base_url=f"https://127.0.0.1:{port}")  # no handshake comes
        call = client.messages.create(**params(messages=DOCUMENT))
        await cancel_when(lambda: accepted.append(server.accept()) or True, [call])

    with socket.create_server(("127.0.0.1", 0)) as server, otel_claude.run() as run:
        accepted = []
        asyncio.run(main(server.getsockname()[1]))
        accepted[0][0].close()
    assert (run.turns, run.usd) == (1, 0)


def test_calls_that_are_cancelled_in_the_pools_queue_are_free(seen):
    fake = FakeClaude(Reply(delay=30))

    async def main(url):
        pool = anthropic.DefaultAsyncHttpxClient(limits=http.Limits(max_connections=2))
        async with anthropic.AsyncAnthropic(api_key="k", base_url=url, http_client=pool) as client:
            calls = [client.messages.create(**params(messages=DOCUMENT)) for _ in range(10)]
            await cancel_when(lambda: fake.request_count == 2 and run.turns == 10, calls)

    with fake.serve() as url, otel_claude.run() as run:
        asyncio.run(main(url))
    assert fake.usd < run.usd < 3 * fake.usd


@pytest.mark.parametrize("earlier", [None, 5000])
def test_a_plain_call_that_is_cancelled_is_charged_for_a_whole_reply(seen, earlier):
    fake = FakeClaude([Reply(output_tokens=earlier or 10), Reply(output_tokens=earlier or 1000, delay=30)])

    async def main():
        client = fake.async_client(timeout=60)
        await async_ask(client, False)
        await cancel_when(lambda: fake.request_count == 2, [async_ask(client, False)])

    with otel_claude.run() as run:
        asyncio.run(main())
    assert fake.usd < run.usd < 3 * fake.usd


def test_a_runs_cap_assumes_that_a_cancelled_call_used_its_whole_share(seen):
    fake = FakeClaude(Reply(output_tokens=ENDLESS, delay=30))

    async def main():
        for sent in range(1, 20):
            call = asyncio.ensure_future(async_ask(fake.async_client(timeout=60), False))
            await cancel_when(lambda: fake.request_count == sent or call.done(), [call])  # noqa: B023
            if not call.cancelled():
                return call.exception()
        return None

    with otel_claude.run(limits=Limits(usd=2)):
        assert isinstance(asyncio.run(main()), LimitExceeded)
    assert 1.5 < fake.usd <= 2


def test_a_stream_on_bedrock_that_is_closed_is_charged_for_a_whole_reply(seen):
    fake = FakeClaude(Reply(output_tokens=1000, tokens_per_second=1000))
    client = anthropic.AnthropicBedrock(api_key="k", aws_region="us-east-1", http_client=fake.http_client())
    with otel_claude.run() as run, client.messages.create(**params(stream=True, **HUGE)) as stream:
        next(stream)
    assert fake.usd < run.usd < 2 * fake.usd


@pytest.mark.parametrize("until", ["the first word", "it is still thinking"])
def test_hidden_thinking_counts_by_the_clock(seen, until):
    fake = FakeClaude(Reply(thinking_tokens=60, output_tokens=ENDLESS, tokens_per_second=100, input_tokens=1))
    with otel_claude.run() as run, connected(fake) as client, client.messages.stream(**params(**HUGE)) as stream:
        if until == "the first word":
            next(stream.text_stream)
        else:
            next(event for event in stream if event.type == "content_block_start")
            eventually(lambda: fake.tokens > 30)
    assert run.usd > 0.5 * fake.usd > 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("status", [504, 524])
def test_a_gateway_that_gives_up_is_charged_like_a_timeout_and_the_apis_own_error_is_free(seen, status, stream):
    seen.instrument(budgets=[Budget("day", usd=9)], store="memory://")
    page = http.MockTransport(lambda _: http.Response(status, html="<h1>The gateway timed out</h1>"))
    api = FakeClaude(Fail(504)).client(max_retries=0)
    spent = []
    for client in (api, api.with_options(http_client=http.Client(transport=page))):
        with pytest.raises(anthropic.APIStatusError):
            client.messages.create(**params(messages=DOCUMENT, stream=stream))
        spent.append(otel_claude.balance("day").spent)
    assert spent == [0, pytest.approx(seen.cost(basis="estimated"))]
    assert spent[1] > 25_000 * 3e-6


def refuse(_):
    raise ValueError("The hook says no.")


def interrupt(_):
    raise KeyboardInterrupt


def calling_out(error, by_sdk=False):
    """A hook that makes a request of its own, which fails."""

    def fail(_):
        raise error("The other service is down.")

    def hook(_):
        other = http.Client(transport=http.MockTransport(fail))
        if by_sdk:
            anthropic.Anthropic(api_key="k", http_client=other, max_retries=0).models.list()
        else:
            other.post("http://audit.invalid/")

    return hook


@pytest.mark.parametrize("by_sdk", [True, False])
@pytest.mark.parametrize(
    ("event", "hook", "step", "is_billed"),
    [
        ("request", refuse, Reply(), False),
        ("request", interrupt, Reply(), False),
        ("request", calling_out(http.ReadTimeout), Reply(), False),
        ("request", calling_out(http.ReadTimeout, by_sdk=True), Reply(), False),
        ("response", refuse, Fail(529), False),
        ("response", calling_out(http.ReadTimeout), Fail(529), False),
        ("response", http.Response.raise_for_status, Fail(429), False),
        ("response", refuse, Reply(), True),
        ("response", interrupt, Reply(), True),
        ("response", calling_out(http.ConnectError), Reply(), True),
        ("response", calling_out(http.PoolTimeout), Reply(), True),
        ("response", calling_out(http.ConnectError, by_sdk=True), Reply(), True),
    ],
)
def test_a_call_whose_hook_raises_is_charged_only_if_it_was_billed(seen, by_sdk, event, hook, step, is_billed):
    fake = FakeClaude(step)
    client = fake.http_client()
    client.event_hooks[event].append(hook)
    errors = anthropic.APIConnectionError, ValueError, http.HTTPError, KeyboardInterrupt
    with otel_claude.run() as run, pytest.raises(errors):
        if by_sdk:
            fake.client(http_client=client, max_retries=0).messages.create(**params())
        else:
            client.post("http://fake.invalid/v1/messages", json=params())
    assert (fake.usd > 0, run.usd > 0, run.usd >= fake.usd) == (is_billed, is_billed, True)


def auth_flow(before=None, after=None):
    class Auth(http.Auth):
        def auth_flow(self, request):
            if before:
                before(request)
            response = yield request
            after(response)

    return Auth()


@pytest.mark.parametrize("by_sdk", [True, False])
@pytest.mark.parametrize(
    ("auth", "step", "is_billed"),
    [
        (auth_flow(before=refuse), Reply(), False),
        (auth_flow(before=calling_out(http.ReadTimeout)), Reply(), False),
        (auth_flow(after=refuse), Fail(401), False),
        (auth_flow(after=calling_out(http.ReadTimeout)), Fail(401), False),
        (auth_flow(after=refuse), Reply(), True),
        (auth_flow(after=calling_out(http.ConnectError)), Reply(), True),
    ],
)
def test_a_call_whose_auth_flow_raises_is_charged_only_if_it_was_billed(seen, by_sdk, auth, step, is_billed):
    fake = FakeClaude(step)
    client = fake.http_client()
    client.auth = auth
    with otel_claude.run() as run, pytest.raises((anthropic.APIConnectionError, ValueError, http.HTTPError)):
        if by_sdk:
            fake.client(http_client=client, max_retries=0).messages.create(**params())
        else:
            client.post("http://fake.invalid/v1/messages", json=params())
    assert (fake.usd > 0, run.usd > 0, run.usd >= fake.usd) == (is_billed, is_billed, True)


@pytest.mark.parametrize(("event", "is_billed"), [("request", False), ("response", True)])
def test_a_call_that_is_cancelled_in_a_hook_is_charged_only_if_it_was_billed(seen, event, is_billed):
    fake, reached = FakeClaude(), []

    async def throttle(message):
        reached.append(message)
        await asyncio.Event().wait()

    async def connect(message):  # to another service, under the name that httpcore uses for that
        await throttle(message)

    client = fake.async_http_client()
    client.event_hooks[event].append(connect if is_billed else throttle)
    with otel_claude.run() as run:
        call = fake.async_client(http_client=client).messages.create(**params())
        asyncio.run(cancel_when(lambda: reached, [call]))
    assert (fake.usd > 0, run.usd > 0, run.usd >= fake.usd) == (is_billed, is_billed, True)
