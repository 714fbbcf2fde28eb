"""Which calls are one loop: across blocks, trimmed histories and tool calls that the program made up."""

import contextlib

import pytest

import otel_claude
from otel_claude import LimitExceeded, Limits, run_tools
from otel_claude.testing import Call, FakeClaude, Reply
from tests.support import TOOLS, agent, answer, failing, params, result, user


@pytest.fixture
def fake():
    return FakeClaude([Reply(input_tokens=50, output_tokens=10)])


def in_steps(client, handle, keep=99, reminder=()):
    """A block for each turn, and a history that may be trimmed."""
    messages = user()
    while True:
        with otel_claude.run("step"):
            reply = client.messages.create(**params(tools=TOOLS, messages=[*messages[:1], *messages[1:][-keep:]]))
        with otel_claude.run("tools"):
            if not answer(messages, reply, handle):
                return
        messages += reminder


@pytest.mark.parametrize("handle", [result, lambda block: run_tools([block], {"search": lambda n: n})[0]])
def test_a_loop_through_blocks_within_a_block_counts_each_call_once(seen, handle):
    with otel_claude.run(limits=Limits(tool_calls=3)) as run:
        in_steps(FakeClaude([*(Call("search", {"n": n}) for n in range(3)), "Done."]).client(), handle)
    assert run.tool_calls == len(seen.tools) == seen.tool_calls(outcome="ok") == seen.tool_calls() == 3


@pytest.mark.parametrize(
    ("limits", "how", "sent"),
    [(Limits(turns=5), {"handle": result, "keep": 2}, 5), (Limits.chat(), {"handle": failing, "reminder": user()}, 3)],
)
def test_and_keeps_its_limits(seen, limits, how, sent):
    fake = FakeClaude([Call("search")] * 30 + ["Done."])
    with otel_claude.run(limits=limits), pytest.raises(LimitExceeded):
        in_steps(fake.client(), **how)
    assert fake.request_count == sent


def test_a_childs_open_calls_end_with_the_outermost_block(seen, tmp_path):
    seen.instrument(record=tmp_path / "runs.jsonl")
    with otel_claude.run(), otel_claude.run("extract"):
        FakeClaude([Call("lookup")]).client().messages.create(**params(tools=TOOLS))
    assert seen.tool_calls(outcome="unanswered", gen_ai_agent_name="extract") == len(seen.tools) == 1
    assert (tmp_path / "runs.jsonl").read_text().count("unanswered") == 1


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("in_block", [False, True])
def test_an_example_of_a_call_in_every_prompt_does_not_make_them_one_loop(seen, fake, merged, in_block):
    seen.instrument(limits=Limits.chat())
    shown = {"role": "assistant", "content": [{"type": "tool_use", "id": "toolu_shown", "name": "search", "input": {}}]}
    done = {"type": "tool_result", "tool_use_id": "toolu_shown", "content": "x"}
    with otel_claude.run() if in_block else contextlib.nullcontext():
        for number in range(20):
            question = {"type": "text", "text": f"Question {number}"}
            rest = user([done, question]) if merged else user([done]) + user([question])
            agent(fake.client(), messages=[*user(), shown, *rest])
    assert (fake.request_count, seen.tool_calls()) == (20, merged)


def shown_result(content="x"):
    return {"type": "tool_result", "tool_use_id": "toolu_01ShownInEveryPrompt", "content": content}


def document(number):
    return {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": f"Invoice {number}"}}


@pytest.mark.parametrize(
    "job",
    [
        lambda number: ("Hi", [shown_result(), document(number), {"type": "text", "text": "Extract it."}]),
        lambda number: ("Hi", [shown_result(), {"type": "text", "text": "The same question."}]),
        lambda number: ("Hi", [shown_result(f"Passage {number}")]),
        lambda number: ("Hi", [shown_result([document(number)])]),
        lambda number: (f"Question {number}", [shown_result()]),
        lambda number: ("Hi", [shown_result([{"type": "text", "text": "x"}])]),
    ],
    ids=["documents", "one question", "passages", "documents as results", "first messages", "one history again"],
)
def test_jobs_that_share_a_made_up_call_do_not_add_up(seen, fake, job):
    seen.instrument(limits=Limits.chat())
    call = {"type": "tool_use", "id": shown_result()["tool_use_id"], "name": "search", "input": {}}
    with contextlib.suppress(LimitExceeded):
        for first, last in map(job, range(20)):
            agent(fake.client(), messages=[*user(first), {"role": "assistant", "content": [call]}, *user(last)])
    assert (fake.request_count, seen.tool_calls()) == (20, 1)


def made_up(call_id, content):
    call = {"type": "tool_use", "id": call_id, "name": "lookup", "input": {}}
    done = {"type": "tool_result", "tool_use_id": call_id, "content": content}
    return [{"role": "assistant", "content": [call]}, *user([done])]


@pytest.mark.parametrize(
    "job",
    [
        lambda number: {"messages": user() + made_up("one", f"Document {number}") + made_up("two", "Style guide")},
        lambda number: {"messages": user() + made_up("one", "Document"), "system": f"Into language {number}."},
    ],
    ids=["in the middle", "in the system prompt"],
)
def test_jobs_that_end_alike_and_differ_elsewhere_are_not_one_loop(seen, fake, job):
    seen.instrument(limits=Limits.chat())
    for number in range(20):
        agent(fake.client(), **job(number))
    assert fake.request_count == 20


@pytest.mark.parametrize("call_id", ["state", "toolu_{:024x}"])
@pytest.mark.parametrize("keep", [4, 99])
def test_a_loop_that_adds_a_call_of_its_own_to_each_result_is_still_one_loop(seen, call_id, keep):
    seen.instrument(limits=Limits(turns=5))
    fake, history = FakeClaude([Call("search")]), []
    with pytest.raises(LimitExceeded):
        for number in range(10):
            answer(history, fake.client().messages.create(**params(tools=TOOLS, messages=user() + history[-keep:])))
            history += made_up(call_id.format(2**95 + number), f"State {number}")
    assert (fake.request_count, len(seen.runs), seen.tool_calls(), seen.tool_calls(outcome="ok")) == (5, 1, 5, 5)


def test_a_loop_that_comes_back_from_another_process_counts_the_turns_made_there(seen):
    seen.instrument(limits=Limits(turns=2))
    client, messages = FakeClaude([Call("search")]).client(), user()
    answer(messages, reply := client.messages.create(**params(tools=TOOLS, messages=messages)))
    with pytest.raises(LimitExceeded):
        client.messages.create(**params(tools=TOOLS, messages=messages + made_up(reply.content[0].id[:-2] + "zz", "x")))


def test_a_new_question_after_a_stop_is_a_new_loop_in_a_new_block(seen):
    seen.instrument(limits=Limits(turns=2))
    client = FakeClaude([Call("search"), Call("search"), "Done."]).client()
    with otel_claude.run(), pytest.raises(LimitExceeded) as stop:
        agent(client)
    with otel_claude.run():
        assert agent(client, messages=stop.value.messages + user("Something else.")).stop_reason == "end_turn"
    assert seen.tool_calls() == 2
