"""Each finding, where it fires and where it stays quiet."""

import contextlib

import anthropic
import pytest
import time_machine

import otel_claude
from otel_claude import LimitExceeded, Limits, tool_call
from otel_claude.observers.findings import FIXES
from otel_claude.testing import Call, FakeClaude, Reply
from tests.support import TOOLS, agent, failing, params, result, user

ONE = [Call("search"), "Done."]
TWO = [[Call("search"), Call("lookup")], "Done."]
LONG = "policy " * 6000


def rounds(count, same=False):
    return [*(Call("search", {"n": 0 if same else n}) for n in range(count)), "Done."]


def loop(script, handle=result, limits=None, **request):
    def scenario(clock):
        with otel_claude.run(limits=limits), contextlib.suppress(LimitExceeded):
            agent(FakeClaude(script).client(), handle, **request)

    return scenario


def taking(seconds, script=ONE, exact=True):
    def scenario(clock):
        def handle(block):
            with tool_call(block) if exact else contextlib.nullcontext():
                clock.shift(seconds)
            return result(block)

        agent(FakeClaude(script).client(), handle)

    return scenario


def overlapping(clock):
    client = FakeClaude(TWO).client()
    reply = client.messages.create(**params(tools=TOOLS))
    with tool_call(reply.content[0]), contextlib.ExitStack() as second:
        second.enter_context(tool_call(reply.content[1]))
        clock.shift(5)
    send_back(client, reply, list(map(result, reply.content)))


def send_back(client, reply, content, **request):
    messages = [*user(), {"role": "assistant", "content": reply.content}, *user(content)]
    with contextlib.suppress(anthropic.BadRequestError):
        client.messages.create(**params(tools=TOOLS, messages=messages, **request))


def answering(content, first=None, second=None):
    def scenario(clock):
        client = FakeClaude(TWO).client()
        reply = client.messages.create(**params(tools=TOOLS, **first or {}))
        send_back(client, reply, content(reply.content), **second or {})

    return scenario


def all_results(blocks):
    return list(map(result, blocks))


def forcing(name):
    return {"tool_choice": {"type": "tool", "name": name}}


def repeatedly(times, **request):
    def scenario(clock):
        for n in range(times):
            FakeClaude().client().messages.create(**params(messages=user(f"Question {n}"), **request))

    return scenario


def tools_of(size, **more):
    return [{"name": "search", "description": "x" * size, "input_schema": {"type": "object"}, **more}]


STRAY = {"type": "tool_result", "tool_use_id": "toolu_stray", "content": "x"}
CASES = [
    (
        "forced_tool_choice",
        "search",
        answering(all_results, forcing("search"), forcing("search")),
        answering(all_results, forcing("search"), forcing("lookup")),
    ),
    ("stalling", None, loop(rounds(4, same=True)), loop(rounds(3, same=True))),
    (
        "stalling",
        None,
        loop(rounds(3, same=True), limits=Limits.chat()),
        loop(rounds(2, same=True), limits=Limits.chat()),
    ),
    ("failing", None, loop(rounds(5), failing), loop(rounds(4), failing)),
    ("failing", None, loop(rounds(2), failing, Limits.chat()), loop(rounds(1), failing, Limits.chat())),
    (
        "large_result",
        "search",
        loop(ONE, lambda b: result(b, "x" * 61_000)),
        loop(ONE, lambda b: result(b, "x" * 50_000)),
    ),
    (
        "large_result",
        "search",
        loop(ONE, lambda b: result(b, [{"type": "document", "source": {"type": "text", "data": "x" * 61_000}}])),
        loop(ONE, lambda b: result(b, [{"type": "image", "source": {"type": "base64", "data": "x" * 61_000}}])),
    ),
    (
        "context_high",
        None,
        loop([Reply(input_tokens=161_000)], model="claude-haiku-4-5"),
        loop([Reply(input_tokens=161_000)]),
    ),
    ("missing_result", "lookup", answering(lambda blocks: [result(blocks[0])]), answering(all_results)),
    ("missing_result", "search", answering(lambda blocks: "Never mind."), answering(all_results)),
    ("unknown_result", None, answering(lambda blocks: [*all_results(blocks), STRAY]), answering(all_results)),
    ("unknown_result", None, answering(lambda blocks: [STRAY]), answering(all_results)),
    (
        "cut_tool_call",
        "search",
        loop([Reply(Call("search"), output_tokens=2000), "Done."]),
        loop([Reply(output_tokens=2000)]),
    ),
    ("refusal", None, loop([Reply(stop_reason="refusal")]), loop(["No."])),
    ("serial_tools", None, taking(1, TWO), overlapping),
    ("serial_tools", None, taking(0.2, TWO), taking(0.01, TWO)),
    ("slow_tool", "search", taking(31), taking(29)),
    ("slow_tool", "search", taking(31, exact=False), taking(31, TWO, exact=False)),
    ("unflagged_error", "search", loop(ONE, lambda b: result(b, '{"error": "x"}')), loop(ONE, failing)),
    (
        "repeated_call",
        "search",
        loop(rounds(3, same=True)),
        loop(rounds(3, same=True), limits=Limits(polling_tools=["search"])),
    ),
    (
        "heavy_tool_definitions",
        None,
        loop(["Hi"], tools=tools_of(40_000)),
        loop(["Hi"], tools=tools_of(40_000, defer_loading=True)),
    ),
    (
        "heavy_tool_definitions",
        None,
        loop(["Hi"], tools=tools_of(40_000)),
        loop(["Hi"], tools=tools_of(40_000), system=LONG * 3),
    ),
    (
        "undescribed_tool",
        "search",
        loop(["Hi"], tools=tools_of(0)),
        loop(["Hi"], tools=[{"type": "bash_20250124", "name": "bash"}]),
    ),
    (
        "uncached_prompt",
        None,
        loop(rounds(2), system=LONG),
        loop(rounds(2), system=LONG, cache_control={"type": "ephemeral"}),
    ),
    ("uncached_prompt", None, repeatedly(3, system=LONG), repeatedly(2, system=LONG)),
    ("uncached_prompt", None, loop(rounds(2), messages=user(LONG)), repeatedly(9, system="Be brief.")),
]


def findings_of(scenario, seen):
    seen.instrument()
    with time_machine.travel(1_800_000_000, tick=False) as clock, otel_claude.run() as run:
        scenario(clock)
    return run


def test_every_code_has_a_case():
    elsewhere = {"cache_miss", "thrash", "same_result", "repeated_request"}  # in test_misses.py and tests/runs
    assert {case[0] for case in CASES} == set(FIXES) - elsewhere


@pytest.mark.parametrize(("code", "tool", "fires", "quiet"), CASES, ids=[case[0] for case in CASES])
def test_a_finding(seen, caplog, code, tool, fires, quiet):
    assert code not in [finding.code for finding in findings_of(quiet, seen).findings]
    (finding,) = [found for found in findings_of(fires, seen).findings if found.code == code and found.tool == tool]
    assert (finding.fix, finding.turn >= 1) == (FIXES[code], True)
    events = [
        event for span in seen.runs for event in span.events if event.attributes.get("otel_claude.finding.code") == code
    ]
    assert len(events) == seen.total("otel_claude_findings_total", code=code) == 1
    assert sum(code in message for message in caplog.messages) == 1


def test_a_finding_is_counted_for_each_run_and_logged_once(seen, caplog):
    for _ in range(3):
        findings_of(loop([Reply(stop_reason="refusal")]), seen)
    assert (seen.total("otel_claude_findings_total"), sum("refusal" in message for message in caplog.messages)) == (
        3,
        1,
    )


def test_serial_tools_says_how_much_time_was_lost(seen):
    assert [(f.code, f.seconds) for f in findings_of(taking(2, TWO), seen).findings] == [("serial_tools", 2)]


def test_uncached_prompt_says_what_caching_would_have_saved(seen):
    plain, cached = FakeClaude(rounds(8)), FakeClaude(rounds(8))
    agent(cached.client(), system=LONG, cache_control={"type": "ephemeral"})
    (finding,) = findings_of(lambda clock: agent(plain.client(), system=LONG), seen).findings
    assert finding.usd == pytest.approx(plain.usd - cached.usd, rel=0.01)
