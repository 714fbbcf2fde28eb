"""Loops that go on past a final reply or a summary, and the programs that only look like them."""

import asyncio
import itertools
import json

import pytest

import otel_claude
from otel_claude import LimitExceeded, Limits
from otel_claude.engine import conversations
from otel_claude.testing import Call, FakeClaude, Reply
from tests.runs.harnesses import BARE, IN_BLOCK, harness, last_ten, said, text_of
from tests.support import TOOLS, agent, needs_sdk, params, result, user, uses

pytestmark = pytest.mark.usefixtures("clock")


def go_on(_):
    return "Go on."


def numbered(make):
    """A script of the request's number, from 0."""
    numbers = itertools.count()
    return FakeClaude(lambda _: make(next(numbers)))


def looks_then_answers(**reply):
    return numbered(lambda n: Reply("Three are open." if n % 2 else Call("lookup"), **reply))


def new_answers(**reply):
    return numbered(lambda n: Reply(f"Answer {n}.", **reply))


def test_a_nudge_does_not_reset_a_loop(seen, way):
    fake = looks_then_answers()
    stop = way.stopped(fake, harness(nudge=go_on))
    assert (stop.reason, fake.request_count) == ("stalled_rounds", 24)
    assert "(a follow-up message, 'lookup')" in str(stop) or "('lookup', a follow-up message)" in str(stop)


def without_rounds(history):
    is_final = isinstance(history[-1]["content"], str)
    kept = [m for m in history if isinstance(m["content"], str) or getattr(m["content"][0], "type", "") == "text"]
    return kept if is_final else history


@pytest.mark.parametrize(
    "keep",
    [
        list,
        last_ten,
        lambda history: history[-5:] if isinstance(history[-1]["content"], str) else history,
        without_rounds,
    ],
    ids=["whole", "window", "no first message", "rounds left out"],
)
@pytest.mark.parametrize("script", [looks_then_answers, lambda: FakeClaude(["Nothing to do."])])
def test_however_the_history_is_kept(seen, keep, script):
    fake = script()
    assert BARE.stopped(fake, harness(nudge=go_on, keep=keep)).reason == "stalled_rounds"
    assert fake.request_count <= 24


@pytest.mark.parametrize(
    ("how", "sent"),
    [
        ({"nudge": lambda turn: ["Go on.", "Use a tool."][turn % 2]}, 24),
        ({"nudge": lambda _: [{"type": "text", "text": "Go on.", "cache_control": {"type": "ephemeral"}}]}, 22),
    ],
    ids=["two nudges in turn", "in a block of text"],
)
def test_other_nudges(seen, how, sent):
    keep = lambda history: [history[0], *history[1:][-6:]]  # noqa: E731
    fake = FakeClaude(["Nothing to do."])
    assert IN_BLOCK.stopped(fake, harness(keep=keep, **how)).reason == "stalled_rounds"
    assert fake.request_count == sent


@pytest.mark.parametrize(("pause", "sent"), [(0, 22), (10, 28), (20, 41), (30, 79)])
def test_the_longer_the_pause_the_less_a_nudge_counts(seen, clock, pause, sent):
    fake = FakeClaude(["Nothing to do."])
    assert BARE.stopped(fake, harness(nudge=go_on, before_nudge=lambda: clock(pause))).reason == "stalled_rounds"
    assert fake.request_count == pytest.approx(sent, abs=1)


@pytest.mark.parametrize("pause", [45, 300, 3600])
def test_a_scheduled_check_is_no_nudge(seen, way, clock, pause):
    seen.instrument(limits=Limits.chat())
    fake = looks_then_answers()
    way.play(fake, harness(nudge=go_on, turns=50, before_nudge=lambda: clock(pause)))
    assert fake.request_count == 50


@pytest.mark.parametrize("keep", [last_ten, lambda history: [history[0], *history[-2:]]])
def test_quick_nudges_that_get_new_answers_are_one_loops_turns(seen, keep):
    seen.instrument(limits=Limits.chat())
    fake = new_answers()
    assert BARE.stopped(fake, harness(nudge=go_on, keep=keep)).reason == "turns"
    assert fake.request_count == 16


def test_a_judge_between_the_nudges_changes_nothing(seen, way):
    async def program(ask):
        history = user()
        for _ in range(60):
            reply = await ask(history)
            await ask(user(f"Is this done? {text_of(reply)}"), tools=[])
            history = last_ten([*history, {"role": "assistant", "content": text_of(reply).strip()}, *user("Not yet.")])

    fake = FakeClaude(lambda request: " I think so.\n" if request.tools else "No.")
    assert way.stopped(fake, program).reason == "stalled_rounds"


def test_in_a_block_each_step_may_be_a_task_of_its_own(seen):
    def program(ask):
        return harness(nudge=go_on, keep=list)(lambda history: asyncio.ensure_future(ask(history)))

    assert IN_BLOCK.stopped(looks_then_answers(), program).reason == "stalled_rounds"


@pytest.mark.parametrize("first", [[], [Call("lookup")]])
def test_a_blank_reply_that_is_left_out_of_the_history(seen, way, first):
    async def program(ask):
        history = user()
        for _ in range(60):
            reply = await ask(history)
            history += [said(reply), *user([result(uses(reply)[0])])] if uses(reply) else user("Please continue.")

    assert way.stopped(FakeClaude([*first, *[Reply([])] * 60]), program).reason == "stalled_rounds"


@pytest.mark.parametrize("words", ["Writing it.", "Try {}: writing it.", ""])
def test_a_call_that_is_cut_again_and_again(seen, way, words):
    async def program(ask):
        history = user()
        for _ in range(60):
            text = text_of(await ask(history))
            history = last_ten([*history, {"role": "assistant", "content": text or "(cut)"}, *user("Continue.")])

    call = Call("search", {"text": "long"})
    fake = numbered(lambda n: Reply([words.format(n), call] if words else [call], stop_reason="max_tokens"))
    stop = way.stopped(fake, program)
    assert (stop.reason, fake.request_count) == ("failed_rounds", 21)
    assert "'search', cut off by max_tokens" in str(stop)


def calls_as_text(observe, turns=60):
    async def program(ask):
        history = user()
        for _ in range(turns):
            (call,) = uses(await ask(history))
            history = last_ten([*history, *done(f"Calling {call.name}"), *user(f"Observation: {observe(call)}")])

    return program


def test_calls_and_results_that_are_written_as_text(seen, way):
    assert way.stopped(FakeClaude([Call("lookup")]), calls_as_text(lambda _: "nothing")).reason == "stalled_rounds"


def test_keep_their_cap(seen):
    seen.instrument(limits=Limits(usd=0.1))
    fake = FakeClaude([Reply(Call("lookup"), output_tokens=500)])
    assert (BARE.stopped(fake, calls_as_text(lambda call: call.id)).reason, fake.usd <= 0.1) == (
        "usd",
        True,
    )


def test_and_may_wait(seen, clock):
    fake = FakeClaude([Call("job_status")])
    BARE.play(fake, calls_as_text(lambda _: clock(30), turns=30))
    assert fake.request_count == 30


def test_a_sub_agent_that_is_handed_the_history_leaves_its_parents_round_open(seen):
    history, helper = user(), FakeClaude().client()
    parent = FakeClaude(lambda request: Call("lookup", {"n": request.turn}) if request.turn < 25 else "Done.")
    agent(
        parent.client(),
        lambda block: result(block, agent(helper, messages=[*history[:-1], *done("Hm."), *user("Help.")]).id),
        history,
    )
    assert seen.tool_calls(outcome="ok") == seen.tool_calls() == 25
    assert seen.runs[-1].attributes["otel_claude.run.turns"] == 51


def test_structured_output_for_each_turn_of_a_transcript_is_no_follow_up(seen):
    seen.instrument(limits=Limits(usd=0.05))
    fake, history = FakeClaude([Reply(Call("search"), output_tokens=500)]), user()
    for _ in range(20):
        fake.client().messages.create(**params(messages=history, tools=TOOLS[:1], tool_choice={"type": "any"}))
        history += [*done(), *user()]
    assert fake.request_count == 20


@needs_sdk(2, 2)
def test_a_nudge_on_a_thread(seen):
    client, thread = FakeClaude(["Nothing to do."]).client(), {"type": "create"}
    with pytest.raises(LimitExceeded, match="follow-up"):
        for _ in range(60):
            reply = client.beta.messages.create(**params(messages=user("Go on."), thread=thread))
            thread = {"type": "continue", "previous_message_id": reply.id}


def test_each_runs_span_is_exported_with_its_own_cost_and_links_to_the_last(seen):
    fake, exported = looks_then_answers(), []
    BARE.play(fake, harness(nudge=go_on, turns=6, before_nudge=lambda: exported.append(len(seen.runs))))
    assert exported == [1, 2, 3]
    ids = [span.context.span_id for span in seen.runs]
    assert [[link.context.span_id for link in span.links] for span in seen.runs] == [[], ids[:1], ids[1:2]]
    assert sum(span.attributes["otel_claude.run.cost.usd"] for span in seen.runs) == pytest.approx(fake.usd)


@pytest.mark.parametrize("limits", [Limits(turns=4), Limits(usd=0.05), Limits(turns=4, on_limit="wrap_up")])
def test_a_stop_sticks_through_slow_retries(seen, clock, limits):
    seen.instrument(limits=limits)
    fake, history = new_answers(output_tokens=500), user()
    with pytest.raises(LimitExceeded):
        for _ in range(20):
            history += [said(agent(fake.client(), messages=history)), *user("Go on.")]
    sent = fake.request_count
    for _ in range(3):
        clock(5)
        with pytest.raises(LimitExceeded):
            agent(fake.client(), messages=history)
        history += user("Try again.")
    assert fake.request_count == sent


@pytest.mark.provokes_faults
@pytest.mark.parametrize("step", ["_ending_before", "Exchanges", "Ending"])
@pytest.mark.parametrize("usd", [5, None])
def test_a_fault_in_following_refuses_only_a_capped_call(seen, monkeypatch, step, usd):
    seen.instrument(limits=Limits(usd=usd))
    monkeypatch.setattr(conversations, step, None)
    fake, program = new_answers(), harness(nudge=go_on, turns=3)
    if usd:
        assert (BARE.stopped(fake, program).reason, fake.request_count <= 1) == ("fault", True)
    else:
        BARE.play(fake, program)
        assert fake.request_count == 3


@pytest.mark.provokes_faults
@pytest.mark.parametrize("unreadable", ["engine.conversations.estimate", "formats.messages._reply"])
def test_the_cap_holds_where_a_prompt_or_a_reply_cannot_be_read(seen, monkeypatch, unreadable):
    async def program(ask):
        await harness(nudge="Question {}".format)(lambda history: ask(history, tools=[]))

    seen.instrument(limits=Limits(usd=0.1))
    monkeypatch.setattr(f"otel_claude.{unreadable}", None)
    fake = new_answers(output_tokens=500)
    assert (BARE.stopped(fake, program).reason, fake.usd <= 0.1) == ("usd", True)


def test_a_new_block_begins_afresh(seen):
    seen.instrument(limits=Limits.chat())
    fake, history = FakeClaude(["Nothing to do."]), user()
    for _ in range(20):
        with otel_claude.run():
            history += [said(agent(fake.client(), messages=history)), *user("Go on.")]
    assert fake.request_count == 20


def test_a_scripted_chat_of_different_questions(seen, way):
    seen.instrument(limits=Limits.chat())
    fake = looks_then_answers()
    way.play(fake, harness(nudge="Question {}".format, turns=100))
    assert fake.request_count == 100


@pytest.mark.parametrize(("limits", "seconds"), [(Limits.chat(), 3), (Limits(), 0)])
def test_a_person_who_types_yes_and_gets_new_answers(seen, way, clock, limits, seconds):
    seen.instrument(limits=limits)
    fake = new_answers()
    way.play(fake, harness(nudge=lambda _: "yes", turns=25, before_nudge=lambda: clock(seconds)))
    assert fake.request_count == 25


def done(text="Done."):
    return [{"role": "assistant", "content": text}]


@pytest.mark.parametrize(
    "prompt",
    [
        lambda n: user("Write a poem."),
        lambda n: user("Write a poem.") + done() + user("Another."),
        lambda n: user("An example.") + done() + user(f"Item {n}"),
        lambda n: user(f"Example {n}") + done() + user("The same question."),
        lambda n: user("The rules.") + user(f"Item {n}"),
    ],
    ids=["one prompt", "one chat", "examples", "changing examples", "two messages"],
)
def test_independent_calls_share_nothing_even_if_the_reply_is_in_their_prompts(seen, prompt):
    seen.instrument(limits=Limits.chat(usd=0.05))
    fake = FakeClaude([Reply(output_tokens=500)])
    for number in range(25):
        agent(fake.client(), messages=prompt(number))
    assert fake.request_count == 25


def test_many_samples_of_one_follow_up(seen):
    seen.instrument(limits=Limits.chat(usd=0.05))
    fake, history = new_answers(output_tokens=500), user()
    for _ in range(2):
        history += [said(agent(fake.client(), messages=history)), *user("Better.")]
    for _ in range(25):
        agent(fake.client(), messages=list(history))
    assert fake.request_count == 27


@pytest.mark.parametrize("together", [False, True])
def test_many_conversations_with_the_same_few_nudges(seen, together):
    async def step(ask, history):
        history += [said(await ask(history)), *user("Are you sure?")]

    async def program(ask):
        histories = [user("The rules.") + user(f"Question {number}") for number in range(20)]
        for _ in range(4):
            steps = [step(ask, history) for history in histories]
            for work in [asyncio.gather(*steps)] if together else steps:
                await work

    seen.instrument(limits=Limits.chat())
    fake = FakeClaude(["Yes."])
    IN_BLOCK.play(fake, program)
    assert fake.request_count == 80


@pytest.mark.slow
@pytest.mark.parametrize(("calls", "prompt"), [(5000, "Item {}"), (1000, "Write a poem.")])
def test_thousands_of_independent_calls_in_a_block(seen, calls, prompt):
    client = FakeClaude(keep_requests=False).client()
    with otel_claude.run() as run:
        for number in range(calls):
            client.messages.create(**params(messages=user(prompt.format(number))))
    assert (run.turns, run.stopped_by) == (calls, None)


SUMMARY = "<analysis>Part {0} is read.</analysis>\n<summary>Part {0}: the agent is reading the build log.</summary>"


def summarising(request, numbers=itertools.count()):  # noqa: B008
    is_asked = "Summarise" in json.dumps(request.messages[-1])
    return SUMMARY.format(next(numbers)) if is_asked else Call("lookup")


async def apart(ask, history):
    return user(text_of(await ask(user(f"Summarise {len(history)} messages."), tools=[])))


async def in_the_loop(ask, history):
    summary = text_of(await ask(history + user("Summarise."))).partition("<summary>")[2]
    return user(f"The story so far: {summary} Go on.")


async def as_a_reply(ask, history):
    return history[:1] + done((await apart(ask, history))[0]["content"]) + user(f"Go on from {id(history)}.")


def compacting(compact):
    async def program(ask):
        history = user()
        for _ in range(60):
            reply = await ask(history)
            history += [said(reply), *user([result(block) for block in uses(reply)])]
            if len(history) > 10:
                history = await compact(ask, history)

    return program


@pytest.mark.parametrize("compact", [apart, in_the_loop, as_a_reply])
def test_a_summary_does_not_reset_a_loop(seen, way, compact):
    fake = FakeClaude(summarising)
    stop = way.stopped(fake, compacting(compact))
    assert (stop.reason, "('lookup')" in str(stop), fake.request_count <= 35) == ("stalled_rounds", True, True)


def test_nor_a_cap(seen):
    seen.instrument(limits=Limits(usd=0.1, stalled_rounds=None))
    fake = FakeClaude(lambda request: Reply(summarising(request), output_tokens=300))
    assert (BARE.stopped(fake, compacting(apart)).reason, 0.08 < fake.usd <= 0.1) == ("usd", True)


def test_a_chain_of_jobs_whose_results_all_come_with_a_reminder(seen):
    async def program(ask):
        context = ""
        for number in range(8):
            history = user(f"Job {number}. So far: {context}")
            while calls := uses(reply := await ask(history)):
                history += [said(reply), *user([result(*calls), {"type": "text", "text": "Think it over."}])]
            context = text_of(reply)

    seen.instrument(limits=Limits.chat())
    fake = FakeClaude(lambda request: [Call("lookup"), Call("search"), "Here is all that I found."][request.turn])
    BARE.play(fake, program)
    assert fake.request_count == 24


@pytest.mark.parametrize("ending", ["a final reply", "a call", "a call, then a grader"])
def test_a_hundred_jobs_that_begin_with_the_same_lookup(seen, ending):
    last = "The job is done, and here is all about it." if ending == "a final reply" else Call("job_status")
    client = FakeClaude(lambda r: [Call("lookup"), last][r.turn] if r.tools else "That is well done.").client()
    with otel_claude.run(limits=Limits.chat()) as run:
        for number in range(100):
            history = user(f"Job {number}. The last said: The job is done, and here is all about it.")
            reply = client.messages.create(**params(tools=TOOLS, messages=history))
            client.messages.create(
                **params(tools=TOOLS, messages=[*history, said(reply), *user([result(*uses(reply))])])
            )
            if "grader" in ending:
                client.messages.create(**params(messages=user(f"Grade job {number}.")))
    assert (run.stopped_by, run.turns >= 200) == (None, True)
