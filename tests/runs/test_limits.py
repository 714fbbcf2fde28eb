"""Each limit stops a loop at its exact turn, and nothing is sent after it."""

import asyncio
import copy
import dataclasses
import itertools
import json
import math
import pickle
import time

import anthropic
import pytest

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits
from otel_claude.testing import Call, Fail, FakeClaude, Reply
from tests.support import TOOLS, agent, answer, async_agent, failing, params, result, user

A, B, C = (Call("search", {"q": letter}) for letter in "abc")


def endless(request):
    return Call("search", {"page": request.turn})


def cycle(*rounds, length=60):
    return lambda request: rounds[request.turn % len(rounds)] if request.turn < length else "Done."


def stopped(script, limits, **loop):
    fake = FakeClaude(script)
    with otel_claude.run(limits=limits) as run, pytest.raises(LimitExceeded) as stop:
        agent(fake.client(), **loop)
    assert run.stopped_by == stop.value.reason
    assert run.turns == fake.request_count
    return stop.value, fake.request_count


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("script", "limits", "loop", "reason", "sent"),
    [
        (endless, Limits(turns=5), {}, "turns", 5),
        (endless, Limits.chat(), {}, "turns", 15),
        (cycle(A), Limits(), {}, "stalled_rounds", 21),
        (cycle(A), Limits.chat(), {}, "stalled_rounds", 4),
        (cycle(A, B), Limits.chat(), {}, "stalled_rounds", 5),
        (cycle(A, B, C), Limits.chat(), {}, "stalled_rounds", 6),
        (lambda request: [f"Try {request.turn}.", A], Limits.chat(), {}, "stalled_rounds", 4),
        (cycle([A, B], [B, A]), Limits.chat(), {}, "stalled_rounds", 4),
        (
            cycle(Call("search", {"a": 1, "b": 2}), Call("search", {"b": 2, "a": 1})),
            Limits.chat(),
            {},
            "stalled_rounds",
            4,
        ),
        (cycle(Call("search", {}, "call_0")), Limits.chat(), {}, "stalled_rounds", 4),
        (endless, Limits(), {"handle": failing}, "failed_rounds", 20),
        (endless, Limits.chat(), {"handle": failing}, "failed_rounds", 3),
        (endless, Limits.chat(), {"tool_choice": {"type": "any"}}, "forced_rounds", 3),
        (lambda r: [endless(r), endless(r)], Limits(tool_calls=4), {}, "tool_calls", 3),
        (lambda r: Reply(endless(r), input_tokens=40_000 * (r.turn + 1)), Limits.chat(), {}, "context_tokens", 3),
    ],
)
def test_a_runaway_is_stopped_at_its_exact_turn(seen, script, limits, loop, reason, sent, stream):
    stop, requests = stopped(script, limits, stream=stream, **loop)
    assert (stop.reason, requests, stop.limit) == (reason, sent, getattr(limits, reason))
    assert f"Limits({reason}=" in str(stop)
    assert seen.total("otel_claude_stops_total", reason=reason, action="raise") == 1
    assert seen.total("otel_claude_stop_last_time_seconds") == pytest.approx(time.time(), abs=60)
    assert seen.runs[0].attributes["otel_claude.run.stopped_by"] == reason


def test_the_default_turn_limit_holds_outside_a_block_and_with_a_sliding_history(seen):
    fake, messages, pages = FakeClaude(lambda _: Call("search", {"page": next(pages)})), user(), itertools.count()
    client = fake.client()
    with pytest.raises(LimitExceeded, match="1000 turns"):
        while True:
            reply, messages = client.messages.create(**params(messages=messages, tools=TOOLS)), user()
            answer(messages, reply)
    assert fake.request_count == 1000
    assert seen.runs[0].attributes["error.type"] == "LimitExceeded"


def test_async_loops_are_stopped_too(seen):
    seen.instrument(limits=Limits(turns=2))
    fake = FakeClaude(endless)
    with pytest.raises(LimitExceeded):
        asyncio.run(async_agent(fake.async_client()))
    assert fake.request_count == 2


def test_seconds_count_over_the_run(seen):
    stop, sent = stopped(endless, Limits(seconds=1), handle=lambda block: (time.sleep(1), result(block))[1])
    assert (stop.reason, sent) == ("seconds", 1)


@pytest.mark.parametrize(
    ("script", "changing", "limits"),
    [
        (cycle(Call("job_status"), length=12), True, Limits.chat()),
        (cycle(Call("job_status"), length=12), False, Limits.chat(polling_tools=["job_status"])),
        (cycle(Call("job_status"), A, length=12), False, Limits.chat(polling_tools=["job_status"])),
        (cycle(A, B, length=12), True, Limits.chat()),
        (cycle(A, length=3), False, Limits.chat()),
    ],
    ids=["polling", "declared polling", "polling and waiting", "edit and test", "a call repeated twice"],
)
def test_progress_is_not_stopped(seen, script, changing, limits):
    counter = itertools.count()
    with otel_claude.run(limits=limits):
        reply = agent(FakeClaude(script).client(), lambda block: result(block, str(next(counter) * changing)))
    assert reply.stop_reason == "end_turn"


def test_one_success_in_a_round_breaks_a_failing_streak(seen):
    script = lambda request: [endless(request), Call("lookup", {"n": request.turn})] if request.turn < 8 else "Done."  # noqa: E731
    with otel_claude.run(limits=Limits.chat()) as run:
        agent(FakeClaude(script).client(), lambda block: failing(block) if block.name == "search" else result(block))
    assert run.turns == 9


def test_turns_count_over_a_loop_and_not_a_block(seen):
    client = FakeClaude().client()
    with otel_claude.run(limits=Limits(turns=3)) as run:
        for _ in range(20):
            client.messages.create(**params())
    assert (run.turns, run.stopped_by) == (20, None)


@pytest.mark.parametrize("on_limit", ["raise", "wrap_up"])
@pytest.mark.parametrize(
    "field", ["turns", "stalled_rounds", "failed_rounds", "context_tokens", "tool_calls", "seconds", "usd", "tokens"]
)
def test_zero_allows_nothing(seen, field, on_limit):
    stop, sent = stopped(endless, Limits(**{field: 0}, on_limit=on_limit))
    assert (stop.reason, sent) == (field, 0)


@pytest.mark.parametrize("value", [-1, math.nan, math.inf, True, "5", [1]])
@pytest.mark.parametrize("field", ["turns", "seconds", "usd", "tokens"])
def test_a_senseless_limit_is_refused_where_it_is_written(field, value):
    with pytest.raises((TypeError, ValueError), match=f"Limits.{field}"):
        Limits(**{field: value})
    with pytest.raises((TypeError, ValueError), match=r"Budget\.usd"):
        Budget("day", usd=value)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Limits(5), "keywords"),
        (lambda: Limits(turns=1.5), "whole"),
        (lambda: Limits(on_limit="ignore"), "on_limit"),
        (lambda: Limits(polling_tools="job_status"), "tuple of names"),
        (lambda: Budget("day"), "usd= or tokens="),
        (lambda: Budget("", usd=1), "name"),
        (lambda: Budget("day", usd=1, window="fortnight"), "window"),
        (lambda: Budget("day", usd=1, per=5), "per"),
        (lambda: Budget("day", usd=1, timezone="Mars/Olympus"), "timezone"),
        (lambda: otel_claude.run(limits={"usd": 1}), "Limits"),
        (lambda: otel_claude.run(tenant=object()), "tenant"),
        (lambda: otel_claude.run(endless), "with the brackets"),
    ],
)
def test_other_mistakes_name_their_cause(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()


def test_limits_are_frozen_and_survive_copying(seen):
    with pytest.raises(dataclasses.FrozenInstanceError):
        Limits().usd = 1
    seen.instrument(limits=Limits(turns=2))
    assert stopped(endless, copy.deepcopy(pickle.loads(pickle.dumps(Limits(usd=9)))))[1] == 2


def test_a_run_overrides_only_what_it_sets(seen):
    seen.instrument(limits=Limits(turns=2, usd=0))
    assert stopped(endless, Limits.chat())[0].reason == "usd"
    assert stopped(endless, Limits(usd=None))[1] == 2
    with otel_claude.run(limits=Limits(usd=5, turns=3)):
        assert stopped(endless, Limits(tool_calls=99))[1] == 3


@pytest.mark.parametrize("in_block", [False, True])
def test_a_swallowed_stop_buys_nothing(seen, in_block):
    seen.instrument(limits=Limits(turns=2))
    fake, messages = FakeClaude(endless), user()

    def retry_on_anything():
        for _ in range(5):
            with pytest.raises(LimitExceeded):
                agent(fake.client(), messages=messages)
            messages.extend(user("Try again."))

    if in_block:
        with otel_claude.run():
            retry_on_anything()
    else:
        retry_on_anything()
    assert (fake.request_count, seen.total("otel_claude_stops_total"), len(seen.runs)) == (2, 1, 1)


def test_a_loops_stop_spares_other_loops_and_a_runs_stop_does_not(seen):
    client = FakeClaude(endless).client()
    with otel_claude.run(limits=Limits(turns=2, tool_calls=3)) as run:
        for reason in ("turns", "turns", "tool_calls"):
            with pytest.raises(LimitExceeded) as stop:
                agent(client)
            assert stop.value.reason == reason
        with otel_claude.run("child", limits=Limits(tool_calls=None)), pytest.raises(LimitExceeded):
            agent(client)
    assert run.turns == 4


def test_a_tool_that_swallows_a_sub_agents_stop_cannot_outspend_the_parent(seen):
    fake = FakeClaude(lambda request: Reply(endless(request), output_tokens=1000))

    def delegate(block):
        try:
            with otel_claude.run("sub"):
                agent(fake.client())
        except LimitExceeded:
            sent_at_stop.append(fake.request_count)
        return result(block)

    sent_at_stop = []
    with otel_claude.run(limits=Limits(usd=0.1)) as run, pytest.raises(LimitExceeded):
        agent(fake.client(), delegate)
    assert sent_at_stop == [fake.request_count]
    assert run.usd == pytest.approx(fake.usd)
    assert (run.stopped_by, fake.usd <= 0.1) == ("usd", True)


def test_the_same_history_sent_again_is_one_run_under_one_cap(seen):
    seen.instrument(limits=Limits(usd=0.1))
    fake, messages = FakeClaude([A, Reply(output_tokens=1000)]), user()
    client, refused = fake.client(), 0
    answer(messages, client.messages.create(**params(tools=TOOLS)))
    for _ in range(50):
        sent = fake.request_count
        try:
            client.messages.create(**params(tools=TOOLS, messages=messages))
        except LimitExceeded:
            refused += fake.request_count == sent
    assert 0.07 < fake.usd <= 0.1
    assert (len(seen.runs), len(seen.tools), refused) == (1, 1, 51 - fake.request_count)
    assert len({span.context.trace_id for span in seen.spans()}) == 1


def test_a_shortened_history_is_let_through_after_a_context_stop(seen):
    client, messages = FakeClaude([A, "Done."]).client(), user()
    with otel_claude.run(limits=Limits(context_tokens=5000)):
        with pytest.raises(LimitExceeded) as stop:
            agent(client, lambda block: result(block, "漢" * 6000), messages)
        assert stop.value.used == pytest.approx(6000, rel=0.1)
        messages[-1]["content"][0]["content"] = "a summary"
        assert agent(client, messages=messages).stop_reason == "end_turn"


def test_clearing_old_results_keeps_a_long_loop_under_the_context_limit(seen):
    messages = user()

    def handle(block):
        for message in messages[2::2]:
            message["content"][0]["content"] = "cleared"
        return result(block, "x" * 20_000)

    with otel_claude.run(limits=Limits(context_tokens=9000)) as run:
        agent(FakeClaude(lambda r: endless(r) if r.turn < 6 else "Done.").client(), handle, messages)
    assert run.turns == 7


def test_an_image_is_not_sized_by_its_base64(seen):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A" * 3_000_000}}
    with otel_claude.run(limits=Limits.chat(usd=0.05)) as run:
        agent(FakeClaude([A, "Done."]).client(), lambda block: result(block, [image]), user([image]))
    assert run.turns == 2


@pytest.mark.parametrize("limits", [{"turns": 2}, {"usd": 0.001}, {"context_tokens": 10}, {"tool_calls": 1}])
def test_warn_stops_nothing_and_says_so_once(seen, caplog, limits):
    fake = FakeClaude(lambda request: endless(request) if request.turn < 5 else "Done.")
    with otel_claude.run(limits=Limits(**limits, on_limit="warn")) as run:
        agent(fake.client())
    assert (run.turns, run.stopped_by) == (6, None)
    assert {request.body["max_tokens"] for request in fake.requests} == {1024}
    assert seen.total("otel_claude_stops_total", action="warn", reason=min(limits)) == 1
    assert sum("on_limit is 'warn'" in message for message in caplog.messages) == 1


def test_the_exception_is_plain_and_complete(seen):
    stop, _ = stopped(endless, Limits(turns=2))
    assert (type(stop).__mro__[1], stop.__cause__, stop.__context__) == (Exception, None, None)
    assert (stop.used, stop.budget, stop.resets_at, stop.thread, stop.reply) == (2, None, None, None, None)
    assert stop.trace_id == f"{seen.runs[0].context.trace_id:032x}"
    assert len(json.loads(json.dumps(stop.messages))) == 5
    twin = pickle.loads(pickle.dumps(stop))
    assert (vars(twin), str(twin)) == (vars(stop), str(stop))
    assert json.loads(json.dumps(stop.to_dict()))["reason"] == "turns"


def test_resuming_runs_no_tool_twice(seen):
    client, ran = FakeClaude(lambda request: endless(request) if request.turn < 5 else "Done.").client(), []

    def handle(block):
        ran.append(block.input["page"])
        return result(block)

    with otel_claude.run(limits=Limits(turns=3)), pytest.raises(LimitExceeded) as stop:
        agent(client, handle)
    with otel_claude.run(limits=Limits(turns=3)), pytest.raises(LimitExceeded) as again:
        agent(client, handle, stop.value.messages)
    with otel_claude.run(limits=Limits(turns=6)):
        assert agent(client, handle, again.value.messages).stop_reason == "end_turn"
    assert ran == [0, 1, 2, 3, 4]
    assert seen.tool_calls() == len(seen.tools) == 5


@pytest.mark.parametrize("stream", [False, True])
def test_wrap_up_ends_the_loop_with_an_answer(seen, stream):
    fake, messages, choice = FakeClaude(endless), user(), {"type": "auto"}
    with otel_claude.run(limits=Limits.chat(on_limit="wrap_up")) as run:
        reply = agent(fake.client(), failing, messages, stream, tool_choice=choice)
        with pytest.raises(LimitExceeded):
            agent(fake.client(), failing, messages)
    assert ([block.type for block in reply.content], run.stopped_by) == (["text"], "failed_rounds")
    assert [request.body["tool_choice"]["type"] for request in fake.requests] == ["auto"] * 3 + ["none"]
    assert (choice, len(messages)) == ({"type": "auto"}, 7)
    assert seen.total("otel_claude_stops_total", action="wrap_up") == seen.total("otel_claude_stops_total") == 1


@pytest.mark.parametrize("stream", [False, True])
def test_wrap_up_raises_where_the_model_asks_for_a_tool_again(seen, stream):
    stop, sent = stopped(lambda r: Reply(endless(r), stubborn=True), Limits(turns=2, on_limit="wrap_up"), stream=stream)
    assert (stop.reason, sent, stop.reply.content[0].input) == ("turns", 3, {"page": 2})


def test_a_wrap_up_that_fails_can_be_sent_again(seen):
    client, messages = FakeClaude([A, Fail(500), A]).client(max_retries=0), user()
    with otel_claude.run(limits=Limits(turns=1, on_limit="wrap_up")):
        with pytest.raises(anthropic.InternalServerError):
            agent(client, messages=messages)
        assert agent(client, messages=messages).stop_reason == "end_turn"


def test_a_run_that_has_wrapped_up_starts_no_new_loop(seen):
    client = FakeClaude(endless).client()
    with otel_claude.run(limits=Limits(tool_calls=1, on_limit="wrap_up")) as run:
        assert agent(client).stop_reason == "end_turn"
        with pytest.raises(LimitExceeded):
            agent(client)
    assert run.turns == 3
