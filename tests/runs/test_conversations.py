"""Outside a block, a dollar cap covers one conversation, whatever the clock says."""

import contextlib
import gc
import itertools
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import otel_claude
from otel_claude import LimitExceeded, Limits
from otel_claude.testing import Call, Fail, FakeClaude, Reply
from tests.runs.harnesses import BARE, harness, last_ten, said
from tests.support import TOOLS, agent, answer, needs_sdk, params, user

CAP = 0.1
DAY = 86_400


@pytest.fixture(autouse=True)
def capped(seen, clock):
    seen.instrument(limits=Limits(usd=CAP))


def numbered(make):
    numbers = itertools.count()
    return FakeClaude(lambda _: make(next(numbers)))


def answers(text="Answer {}."):
    """Each costs about a tenth of the cap."""
    return numbered(lambda n: Reply(text.format(n), output_tokens=600))


def ask(fake, messages, **more):
    return fake.client().messages.create(**params(messages=list(messages), **more))


def ask_elsewhere(fake, messages):
    with ThreadPoolExecutor() as pool:
        return pool.submit(ask, fake, messages).result()


def chat(fake, history, messages, send=ask):
    for number in range(messages):
        history += [said(send(fake, history)), *user(f"Question {number}")]
    return history


def spent_by(history):
    """What the cap counts for a request with this history, as a stop gives it."""
    with pytest.raises(LimitExceeded) as stop:
        ask(FakeClaude(), [*history, *user("A long question. " * 10_000)])
    return stop.value.used


@pytest.mark.parametrize("pause", [0, 3, DAY])
@pytest.mark.parametrize("keep", [list, last_ten, lambda history: history[-3:]], ids=["whole", "window", "last reply"])
@pytest.mark.parametrize("words", ["Question {}", "Go on."])
@pytest.mark.parametrize("text", ["Answer {}.", "Done."])
def test_one_cap_whatever_the_pause(seen, clock, pause, keep, words, text):
    fake = answers(text)
    stop = BARE.stopped(fake, harness(nudge=words.format, keep=keep, before_nudge=lambda: clock(pause)))
    assert (stop.reason, 0.7 * CAP < fake.usd <= CAP) == ("usd", True)
    assert "A run() block for each message gives each a cap of its own." in str(stop)
    assert seen.cost() == pytest.approx(fake.usd)


def test_with_tool_rounds_between_the_replies(way, clock):
    fake = numbered(lambda n: Reply("Three." if n % 2 else Call("lookup", {"n": n}), output_tokens=600))
    stop = way.stopped(fake, harness(nudge="Question {}".format, before_nudge=lambda: clock(DAY)))
    assert (stop.reason, 0.7 * CAP < fake.usd <= CAP) == ("usd", True)


def test_whichever_thread_sends_it():
    fake = answers()
    with pytest.raises(LimitExceeded):
        chat(fake, user(), 20, ask_elsewhere)
    assert 0.7 * CAP < fake.usd <= CAP


def test_where_the_history_leaves_out_the_tools_rounds():
    def job(fake, history):
        with ThreadPoolExecutor() as pool:
            return pool.submit(agent, fake.client(), messages=list(history)).result()

    fake = numbered(lambda n: Reply("Three." if n % 2 else Call("lookup", {"n": n}), output_tokens=600))
    assert spent_by(chat(fake, user(), 3, job)) == pytest.approx(fake.usd)


@needs_sdk(2, 2)
def test_where_the_server_holds_the_history(clock):
    fake, thread = answers(), {"type": "create"}
    with pytest.raises(LimitExceeded):
        for number in range(20):
            reply = fake.client().beta.messages.create(**params(messages=user(f"Question {number}"), thread=thread))
            thread = {"type": "continue", "previous_message_id": reply.id}
            clock(DAY)
    assert fake.usd <= CAP


def test_where_another_process_gave_the_latest_replies():
    fake = answers()
    history = chat(fake, user(), 3)
    for _ in range(40):
        history += [{"role": "assistant", "content": "From elsewhere."}, *user("And then?")]
    assert spent_by(history) == pytest.approx(fake.usd)


def test_where_new_words_follow_results_that_were_sent_before():
    fake, history = FakeClaude([Reply(Call("lookup"), output_tokens=600), "Done."]), user()
    agent(fake.client(), messages=history)
    assert spent_by(history) == pytest.approx(fake.usd)


@pytest.mark.parametrize("send", [ask, ask_elsewhere])
@pytest.mark.parametrize("text", ["Answer {}.", "Done."])
def test_branches_cost_each_other_nothing(send, text):
    fake = answers(text)
    trunk, cost = chat(fake, user(), 3, send)[:-1], fake.usd
    for number in range(20):
        send(fake, trunk + user(f"Branch {number}"))
    assert (fake.usd > 2 * CAP, spent_by(trunk)) == (True, pytest.approx(cost))


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from([ask, ask_elsewhere])), min_size=1, max_size=5))
def test_in_any_tree_of_messages_each_has_the_sum_of_its_own_path(steps):
    fake, nodes = answers("Done."), [([], 0)]
    for parent, send in steps:
        history, usd = nodes[parent % len(nodes)]
        history, before = history + user(f"Question {uuid.uuid4()}"), fake.usd
        nodes.append(([*history, said(send(fake, history))], usd + fake.usd - before))
    for history, usd in nodes[1:]:
        assert spent_by(history) == pytest.approx(usd)


@pytest.mark.parametrize("is_branch", [False, True])
def test_strangers_whose_conversations_end_in_the_same_words(is_branch):
    def ending_in_thanks(fake, history, send):
        history = [*chat(fake, history, 2, send)[:-1], *user("Thanks.")]
        return [*history, said(send(fake, history))]

    cheap, dear = FakeClaude(["You are welcome."]), answers("You are welcome.")
    history = ending_in_thanks(cheap, user("I am Ann."), ask_elsewhere)
    if is_branch:
        ask_elsewhere(FakeClaude(["Anything else?"]), history + user("Well."))
    ending_in_thanks(dear, user("I am Bob."), ask)
    assert spent_by(history) == pytest.approx(cheap.usd)


@pytest.mark.parametrize("order", [list, reversed])
def test_of_two_histories_that_are_the_same_the_smaller_sum_counts(order):
    cheap, dear = FakeClaude(["Hello."]), answers("Hello.")
    for fake in order([cheap, dear]):
        reply = ask(fake, user())
    assert spent_by([*user(), said(reply)]) == pytest.approx(cheap.usd)


def test_a_block_for_each_message_has_a_cap_of_its_own():
    fake = answers()
    history = chat(fake, user(), 20, otel_claude.run()(ask))
    assert (fake.usd > CAP, spent_by(history)) == (True, 0)


@pytest.mark.parametrize("limits", [Limits(tool_calls=3), Limits(tokens=9000), Limits(turns=3)])
def test_only_dollars_are_carried(seen, limits):
    seen.instrument(limits=limits)
    fake = numbered(lambda n: Reply("Three." if n % 2 else Call("lookup", {"n": n}), output_tokens=600))
    BARE.play(fake, harness(nudge="Question {}".format, turns=30))
    assert fake.request_count == 30


def test_a_message_that_met_an_error_keeps_the_sum_when_it_is_sent_again(clock):
    def patient(fake, history):
        with contextlib.suppress(anthropic.BadRequestError):
            return ask(fake, history)
        clock(DAY)
        return ask(fake, history)

    fake = numbered(lambda n: Fail(400) if n % 2 else Reply(f"Answer {n}.", output_tokens=600))
    with pytest.raises(LimitExceeded):
        chat(fake, user(), 20, patient)
    assert fake.usd <= CAP


def endless_reply():
    return FakeClaude(Reply(output_tokens=10**9, tokens_per_second=10**7))


def endless_loop():
    return numbered(lambda n: Reply(Call("lookup", {"n": n}), output_tokens=600))


@pytest.mark.parametrize("script", [endless_reply, endless_loop])
def test_a_job_that_ran_into_the_cap_is_not_paid_for_again_by_a_retry(seen, clock, script):
    def job():
        with pytest.raises(LimitExceeded) as stop:
            agent(fake.client(), max_tokens=16_000)
        return stop.value

    fake, stops = script(), []
    for _ in range(4):
        stops.append(job())
        clock(DAY)
    assert ({stop.reason for stop in stops}, fake.usd <= CAP) == ({"usd"}, True)
    assert (stops[-1].reply is not None) == (script is endless_reply)

    for afresh in (otel_claude.run()(job), lambda: ThreadPoolExecutor().submit(job).result()):
        sent = fake.request_count
        afresh()
        assert fake.request_count > sent
    assert answer(user(), ask(FakeClaude([Call("lookup")]), user("Another job."), tools=TOOLS))


def test_until_the_cap_is_raised(seen):
    with pytest.raises(LimitExceeded):
        ask(endless_reply(), user(), max_tokens=16_000)
    seen.instrument(limits=Limits(usd=1))
    assert ask(FakeClaude(), user(), max_tokens=16_000).stop_reason == "end_turn"


def ask_in_a_stream(fake, messages):
    with fake.client().messages.stream(**params(messages=list(messages), max_tokens=16_000)) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize(
    "send", [lambda *given: ask(*given, max_tokens=16_000), ask_in_a_stream], ids=["plain", "stream"]
)
@pytest.mark.parametrize(("keeps_questions", "window"), [(False, 100), (True, 100), (False, 3)])
def test_a_new_message_after_a_cut_reply_brings_no_fresh_cap(send, keeps_questions, window):
    fake, history = numbered(lambda n: Reply(f"Answer {n}.", output_tokens=2500)), []
    for number in range(40):
        history += user(f"Question {number}")
        try:
            history.append(said(send(fake, history[-window:])))
        except LimitExceeded:
            if not keeps_questions:
                history.pop()
    assert 0.7 * CAP < fake.usd <= CAP


def test_a_branch_that_runs_into_the_cap_costs_the_others_nothing():
    fake = numbered(lambda n: Reply(f"Answer {n}.", output_tokens=100_000 if n == 2 else 100))
    history = chat(fake, user(), 1)[:-1]
    ask(fake, history + user("One way"))
    with pytest.raises(LimitExceeded):
        ask(fake, history + user("A long way"), max_tokens=16_000)
    assert ask(fake, history + user("Another way")).stop_reason == "end_turn"


@pytest.mark.parametrize("stranger", [{"api_key": "another"}, {"metadata": {"user_id": "another"}}])
def test_a_stranger_on_the_same_thread_is_not_handed_a_refused_reply(stranger):
    fake = numbered(lambda n: Reply(f"Story {n}.", output_tokens=100 if n else 100_000))
    with pytest.raises(LimitExceeded):
        ask(fake, user(), max_tokens=16_000)
    request = params(messages=user(), max_tokens=16_000) | stranger
    client = fake.client(api_key=request.pop("api_key")) if "api_key" in request else fake.client()
    assert client.messages.create(**request).content[0].text.startswith("Story 1.")


def as_text(messages, reply):
    messages += [{"role": "assistant", "content": "I searched."}, *user(f"Result {len(messages)}")]


@pytest.mark.parametrize("go_on", [answer, as_text])
def test_what_is_kept_of_a_turn_does_not_grow_with_its_history(seen, go_on):
    seen.instrument()
    client = FakeClaude(lambda request: Call("search", {"n": len(request.messages)}), keep_requests=False).client()
    messages = [{"role": role, "content": f"Words {n}"} for n in range(500) for role in ("user", "assistant")] + user()

    def blocks_after(turns):
        for _ in range(turns):
            go_on(messages, client.messages.create(**params(messages=messages, tools=TOOLS)))
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(5)
    assert (blocks_after(10) - before) / 10 < len(messages) / 2
