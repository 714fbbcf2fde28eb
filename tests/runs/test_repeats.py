"""Inexact repeats, waits, and failures that have no flag or come among successes."""

import asyncio
import contextlib
import itertools
import uuid

import anthropic
import pytest

import otel_claude
from otel_claude import LimitExceeded, Limits
from otel_claude.testing import Call, Fail, FakeClaude
from tests.runs.harnesses import BARE, IN_BLOCK, harness, said
from tests.support import TOOLS, agent, failing, params, result, seconds, user, uses

pytestmark = pytest.mark.usefixtures("clock")
WITH_WAIT = [*TOOLS, {"type": "wait_20261101", "name": "wait"}]


def rounds(make, length=10**6):
    """`make(n)` gives the calls of each round, and after `length` of them the model is done."""
    numbers = itertools.count()
    return FakeClaude(lambda _: make(n) if (n := next(numbers)) < length else "Done.")


def giving(make, **more):
    numbers = itertools.count()
    return lambda block: result(block, make(next(numbers)), **more)


def guesses(n):
    return Call("search", {"path": n})


def codes(run):
    return {(finding.code, finding.tool) for finding in run.findings}


def test_a_result_that_only_drifts_is_a_repeat(seen, way):
    fake = rounds(lambda n: Call("lookup"))
    log = giving(
        lambda n: f"10:{n // 60:02}:{n % 60:02} job {uuid.uuid4()} (pid {n}) is stuck after {n / 7:.2f}s\n" * 50
    )
    stop = way.stopped(fake, harness(log))
    assert (stop.reason, fake.request_count, "('lookup')" in str(stop)) == ("stalled_rounds", 22, True)


def test_polling_whose_progress_moves(seen, way):
    fake = rounds(lambda n: Call("job_status"), 60)
    way.play(fake, harness(giving(lambda n: f"10:00:{n:02} {n // 5 * 8}% done after {n}s")))
    assert fake.request_count == 61


@pytest.mark.parametrize("checks", [0, 1, 3])
def test_a_quiet_wait_is_not_stopped(seen, way, clock, checks):
    def handle(block):
        clock(30 if block.name == "job_status" else 0)
        return result(block, "no news")

    fake = rounds(lambda n: Call("lookup" if n % (checks + 1) else "job_status"), 40)
    way.play(fake, harness(handle))
    assert fake.request_count == 41


@pytest.mark.parametrize(("pause", "sent"), [(0.5, 4), (1.2, 6), (1.9, 12), (2.9, 27), (5, 61), (600, 61)])
def test_but_an_endless_one_is_and_the_later_the_longer_it_waits(seen, clock, pause, sent):
    seen.instrument(limits=Limits.chat(turns=None))
    fake = rounds(lambda n: Call("job_status"))
    stop = BARE.stopped(fake, harness(lambda block: clock(pause) or result(block)))
    assert (fake.request_count, "those that waited" in str(stop)) == (sent, pause > 1)


def test_a_job_of_ten_minutes_that_is_polled_every_five_seconds(seen, clock):
    fake = rounds(lambda n: Call("job_status" if n % 2 else "lookup"), 240)
    BARE.play(fake, harness(lambda block: clock(5 * (block.name == "lookup")) or result(block), turns=300))
    assert fake.request_count == 241


@pytest.mark.parametrize("form", ["{}", '"{}"\n', '{{"id": "{}"}}', "UUID: {}"])
def test_a_result_that_is_only_a_new_id_is_new(seen, form):
    fake = rounds(lambda n: Call("lookup"), 30)
    BARE.play(fake, harness(giving(lambda n: form.format(uuid.uuid4()))))
    assert fake.request_count == 31


@pytest.mark.parametrize("together", [False, True])
def test_samples_of_one_history_do_not_add_up(seen, way, together):
    async def program(ask):
        async def go_on(history):
            while calls := uses(reply := await ask(history)):
                history = [*history, said(reply), *user([result(*calls)])]

        reply = await ask(user())
        samples = [go_on([*user(), said(reply), *user([result(*uses(reply))])]) for _ in range(25)]
        for work in [asyncio.gather(*samples)] if together else samples:
            await work

    seen.instrument(limits=Limits.chat())
    fake = FakeClaude(lambda request: [Call("lookup"), Call("search"), "Done."][request.turn])
    way.play(fake, program)
    assert fake.request_count == 51


def test_but_a_history_that_keeps_failing_runs_out_of_turns(seen):
    seen.instrument(limits=Limits(turns=5))
    fake, history = FakeClaude([Call("lookup"), Fail(400)]), user()
    with pytest.raises(LimitExceeded, match="turns"):
        for _ in range(10):
            with contextlib.suppress(anthropic.BadRequestError):
                agent(fake.client(), messages=history)
    assert fake.request_count == 5


def test_a_tool_of_ones_own_named_wait_has_to_take_time(seen):
    fake = rounds(lambda n: Call("wait"))
    assert (BARE.stopped(fake, harness()).reason, fake.request_count) == ("stalled_rounds", 21)


@pytest.mark.parametrize(
    "calls",
    [lambda n: [Call("lookup"), guesses(n)], lambda n: guesses(n) if n % 2 else Call("lookup")],
    ids=["beside", "between"],
)
@pytest.mark.parametrize("failure", [{"is_error": True}, {"status": "failed"}, {}])
def test_successes_do_not_hide_one_call_that_keeps_failing(seen, calls, failure):
    fails = giving(lambda n: f"Error: the token expired {n} seconds ago", **failure)
    stop = BARE.stopped(rounds(calls), harness(lambda block: fails(block) if block.name == "lookup" else result(block)))
    assert (stop.reason, stop.used, seen.tool_calls(outcome="error")) == ("failed_rounds", 20, 20)
    assert "one call has failed in the same way 20 times ('lookup')" in str(stop)


@pytest.mark.parametrize(
    ("outcome", "limits"),
    [
        (lambda n: "ok" if n % 15 == 14 else "Error: busy", Limits()),
        (lambda n: f"Error: {50 - n} tests fail", Limits()),
        (lambda n: "Error: not up yet", Limits(polling_tools=["lookup"])),
    ],
    ids=["a success of its own", "in changing ways", "declared polling"],
)
def test_failures_that_are_not_that(seen, outcome, limits):
    seen.instrument(limits=limits)
    fake, handle = rounds(lambda n: [Call("lookup"), guesses(n)], 45), giving(outcome)
    IN_BLOCK.play(fake, harness(lambda block: handle(block) if block.name == "lookup" else result(block)))
    assert fake.request_count == 46


@pytest.mark.parametrize("limits", [Limits(), Limits.chat(turns=None)])
def test_failures_in_plain_text_count_and_stop_a_loop_at_twenty(seen, way, limits):
    seen.instrument(limits=limits)
    fake = rounds(guesses)
    stop = way.stopped(fake, harness(giving("Error executing tool search: no file {}".format)))
    assert (stop.reason, fake.request_count, "('search')" in str(stop)) == ("failed_rounds", 20, True)
    assert seen.tool_calls(outcome="error") == seen.tool_calls() == 20
    assert {span.attributes["error.type"] for span in seen.tools} == {"inferred_error"}
    assert seen.total("gen_ai_execute_tool_duration_seconds_count", error_type="inferred_error") == 20


def test_run_tools_counts_such_text_and_does_not_flag_it(seen):
    functions, sent = {"search": lambda path: f"Error: no file {path}"}, []
    with otel_claude.run(limits=Limits.chat()):
        agent(rounds(guesses, 5).client(), lambda b: sent.extend(otel_claude.run_tools([b], functions)) or sent[-1])
    assert [block.get("is_error") for block in sent] == [None] * 5
    assert [span.attributes["error.type"] for span in seen.tools] == ["inferred_error"] * 5


@pytest.mark.parametrize(
    ("tool", "text", "error"),
    [
        ("search", "KO", "tool_error"),
        ("search", "Error: a line of the log", None),
        ("lookup", "Error: denied", "inferred_error"),
        ("job_status", "Error: denied", "inferred_error"),
    ],
    ids=["failed", "succeeded", "no verdict", "the test raises"],
)
@pytest.mark.parametrize("dispatched", [False, True])
def test_ones_own_test_of_failure(seen, tool, text, error, dispatched):
    seen.instrument(is_failure=lambda name, text: {"search": text == "KO", "lookup": None}[name])
    dispatch = lambda block: otel_claude.run_tools([block], {tool: lambda: text})[0]  # noqa: E731
    agent(FakeClaude([Call(tool), "Done."]).client(), dispatch if dispatched else giving(lambda _: text))
    assert [span.attributes.get("error.type") for span in seen.tools] == [error]


def test_that_test_must_be_a_plain_function():
    async def is_failure(name, text): ...

    for wrong in ("Error", is_failure, lambda text: True):
        with pytest.raises(TypeError, match="is_failure must be a"):
            otel_claude.instrument(is_failure=wrong)


@pytest.mark.parametrize(("last", "outcome"), [("failed", "error"), ("completed", "ok"), ("running", "unanswered")])
@pytest.mark.parametrize("timed", [False, True])
def test_a_running_call_stays_open_until_its_last_result(seen, way, clock, last, outcome, timed):
    async def program(ask):
        history = user()
        (build,) = uses(reply := await ask(history, tools=WITH_WAIT))
        if timed:
            with otel_claude.tool_call(build):
                pass
        results = [result(build, "started", status="running")]
        for turn in range(7):
            history += [said(reply), *user(results)]
            reply = await ask(history, tools=WITH_WAIT)
            clock(1)
            news = [result(build, "news", status=last if turn == 5 else "running")] * (turn in (2, 5))
            results = news + [result(block, "The wait ended.") for block in uses(reply)]

    seen.instrument(limits=Limits.chat())
    way.play(rounds(lambda n: Call("wait" if n else "lookup"), 7), program)
    otel_claude.uninstrument()
    (span,) = [span for span in seen.tools if span.name == "execute_tool lookup"]
    assert seen.tool_calls(gen_ai_tool_name="lookup", outcome=outcome) == seen.tool_calls() - 6 == 1
    assert round(seconds(span)) == (0 if last == "running" else 6)
    assert seen.total("otel_claude_findings_total", code="unknown_result") == 0


def test_its_last_result_may_come_after_a_final_reply(seen, clock):
    client, history = FakeClaude([Call("lookup"), "It is building.", "It failed."]).client(), user()
    reply = client.messages.create(**params(tools=WITH_WAIT, messages=history))
    (build,) = uses(reply)
    for status in ("running", "failed"):
        history += [said(reply), *user([result(build, "news", status=status)])]
        reply = client.messages.create(**params(tools=WITH_WAIT, messages=history))
        clock(60)
    assert ([round(seconds(span)) for span in seen.tools], seen.tool_calls(outcome="error")) == ([60], 1)
    assert [span.attributes["otel_claude.run.turns"] for span in seen.runs] == [3]


@pytest.mark.parametrize(
    ("calls", "test_fails", "found"),
    [
        (lambda n: Call("lookup") if n % 2 else guesses(n), lambda n: True, {("thrash", "lookup")}),
        (lambda n: Call("search", {"run": "tests"}) if n % 2 else guesses(n), lambda n: True, {("thrash", "search")}),
        (lambda n: Call("lookup") if n % 2 else guesses(n), lambda n: n % 5, set()),
    ],
    ids=["two tools", "one shell", "tests that pass at times"],
)
def test_thrash_is_a_finding_and_stops_nothing(seen, calls, test_fails, found):
    numbers = itertools.count()

    def handle(block):
        if "path" in block.input:
            return result(block, f"Edited {block.input}")
        return result(block, f"assert {(n := next(numbers))} == 99", is_error=bool(test_fails(n)))

    with otel_claude.run() as run:
        agent(rounds(calls, 50).client(), handle)
    assert (run.turns, codes(run)) == (51, found)


def test_failing_alone_is_not_thrash(seen):
    with otel_claude.run() as run:
        agent(rounds(guesses, 12).client(), giving(str, is_error=True))
    assert codes(run) == {("failing", None)}


@pytest.mark.parametrize(("handle", "found"), [(result, {("same_result", "search")}), (giving(str), set())])
def test_a_throwaway_argument_is_a_finding(seen, handle, found):
    with otel_claude.run() as run:
        agent(rounds(guesses, 30).client(), handle)
    assert (run.turns, codes(run)) == (31, found)


@pytest.mark.parametrize(("prompt", "found"), [("Explain it.", 1), ("Explain part {}.", 0)])
def test_a_storm_of_one_request_is_a_finding(seen, way, prompt, found):
    async def program(ask):
        for number in range(25):
            await ask(user(prompt.format(number)))

    way.play(FakeClaude(), program)
    assert seen.total("otel_claude_findings_total", code="repeated_request") == found


def test_a_made_up_name_is_cut_and_stays_text_in_the_message(seen):
    seen.instrument(limits=Limits.chat())
    stop = BARE.stopped(rounds(lambda n: Call("\x1b[2J" + "x" * 9999)), harness(failing))
    assert ("\x1b" in str(stop), len(str(stop)) < 300) == (False, True)
