"""How the last turn is asked for, where `tool_choice` is rejected or costly."""

import asyncio
import copy

import anthropic
import pytest

import otel_claude
from otel_claude import Limits
from otel_claude.formats.messages import WRAP_UP_WORDS
from otel_claude.testing import Call, FakeClaude, Reply
from tests.clients.agents import CLIENTS, run_agent
from tests.support import TOOLS, agent, needs_sdk, params, user

CACHED = {"cache_control": {"type": "ephemeral"}}
WORDS = {"type": "text", "text": WRAP_UP_WORDS}
LONG = "A long report. " * 1000
CUT = Reply("So far", "max_tokens", fields={"stop_details": {"resumption": {"type": "available", "token": "t"}}})


@pytest.fixture(autouse=True)
def one_turn(seen):
    seen.instrument(limits=Limits(turns=1, on_limit="wrap_up"))


@pytest.mark.parametrize(
    "request_", [{"messages": user(LONG), **CACHED}, {"messages": user([{"type": "text", "text": LONG, **CACHED}])}]
)
def test_a_cached_history_is_asked_in_words_and_keeps_its_cache(request_):
    fake, request_ = FakeClaude([Call("search")]), copy.deepcopy(request_)
    reply = agent(fake.client(), **request_)
    last = fake.requests[-1].body
    assert (reply.stop_reason, "tool_choice" in last, last["messages"][-1]["content"][-1]) == ("end_turn", False, WORDS)
    assert reply.usage.cache_read_input_tokens > 3000
    assert WORDS not in request_["messages"][-1]["content"]


@pytest.mark.parametrize(
    "request_", [{"system": [{"type": "text", "text": LONG, **CACHED}]}, {"tool_choice": {"type": "any"}, **CACHED}]
)
def test_but_not_where_that_saves_nothing_or_cannot_work(request_):
    fake = FakeClaude([Call("search")])
    assert agent(fake.client(), **request_).stop_reason == "end_turn"
    assert fake.requests[-1].body["tool_choice"] == {"type": "none"}


def test_a_request_with_a_resumption_token_goes_as_it_is():
    fake = FakeClaude([CUT, "Done."])
    with otel_claude.run() as run:
        reply = fake.client().messages.create(**params(tools=TOOLS))
        history = [*user(), {"role": "assistant", "content": reply.content}]
        token = {"resumption": {"type": "enabled", "token": "t"}}
        fake.client().messages.create(**params(tools=TOOLS, messages=history, extra_body=token))
    last = fake.requests[-1].body
    assert (run.stopped_by, "tool_choice" in last, len(last["messages"])) == ("turns", False, 2)


@needs_sdk(2, 25)
@pytest.mark.parametrize("more", [{}, CACHED])
def test_a_last_turn_is_resumed_as_it_was_sent(more):
    steps = iter([Call("search"), CUT, "Done."])
    fake, history = FakeClaude(lambda _: next(steps)), user()
    client = fake.client(middleware=[anthropic.BetaAutoResumeMiddleware(max_resumes=1)])
    reply = client.beta.messages.create(**params(tools=TOOLS, messages=history, **more))
    done = {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": "ok"}
    history += [{"role": "assistant", "content": reply.content}, *user([done])]
    client.beta.messages.create(**params(tools=TOOLS, messages=history, **more))
    _, sent, resumed = (request.body for request in fake.requests)
    assert (resumed["messages"][:-1], resumed.get("tool_choice")) == (sent["messages"], sent.get("tool_choice"))
    assert ("tool_choice" in sent) != (WORDS in sent["messages"][-1]["content"])


@pytest.mark.parametrize("model", ["claude-opus-5-5", "claude-fable-5-1", "my-deployment"])
def test_no_words_come_before_thinking_that_is_bound_to_its_prompt(model):
    fake, messages = FakeClaude([Call("search")]), user(LONG)
    assert agent(fake.client(), model=model, messages=messages, **CACHED).stop_reason == "end_turn"
    assert (fake.requests[-1].body["tool_choice"], WRAP_UP_WORDS in str(fake.requests[-1].raw)) == (
        {"type": "none"},
        False,
    )


@pytest.mark.parametrize("name", ["openai", "responses", "converse"])
def test_a_cached_history_is_asked_in_words_in_every_format(name):
    fake, field = FakeClaude([Call("search")]), "additionalModelRequestFields" if name == "converse" else "extra_body"
    assert run_agent(name, fake, False, **{field: CACHED}) == "Here is what I have so far."
    assert WORDS in fake.requests[-1].messages[-1]["content"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["converse", "async converse"])
@pytest.mark.parametrize(("model", "is_bound"), [("claude-opus-5-5", True), ("claude-opus-4-8", False)])
def test_converse_can_only_ask_in_words_so_bound_thinking_is_left_out(monkeypatch, name, stream, model, is_bound):
    monkeypatch.setattr("tests.clients.agents.BEDROCK_MODEL", f"us.anthropic.{model}")
    fake, (form, send) = FakeClaude(Reply(Call("search"), thinking_tokens=20)), CLIENTS[name]

    async def loop(url):
        first = await send(url, form.request(form.opening(), 999), False)
        return first, await send(url, form.request(form.opening() + form.answer(first, False), 999), stream)

    with fake.serve() as url:
        first, last = asyncio.run(loop(url))
    assert form.text(form.join(last) if stream else last) == "Here is what I have so far."
    assert ("reasoningContent" in str(first), "reasoningContent" in str(last)) == (True, not is_bound)
