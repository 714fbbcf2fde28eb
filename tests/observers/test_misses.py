"""Cache misses, against the fake's own prefix cache."""

import time

import pytest
import time_machine
from pytest import approx

import otel_claude
from otel_claude import Limits
from otel_claude.testing import Call, FakeClaude, Reply
from tests.support import TOOLS, agent, answer, params, result, user

from .test_costs import CACHING, MARKER, SIZES, play, text, words


def misses(run):
    return [finding for finding in run.findings if finding.code == "cache_miss"]


class Loop:
    """A cached loop of six turns, whose fourth request a test may change."""

    def __init__(self, change=lambda loop: None, **fourth_reply):
        steps = [Reply(Call("search", {"turn": turn}), **fourth_reply if turn == 3 else {}) for turn in range(6)]
        self.fake, self.messages = FakeClaude(steps), user(words(500))
        self.client = self.fake.client()
        self.request = params(system=[text(1000), text(3000, **MARKER)], tools=list(TOOLS), extra_body=dict(MARKER))
        with time_machine.travel(time.time()) as self.clock, otel_claude.run("coder") as self.run:
            for turn in range(6):
                if turn == 3:
                    change(self)
                reply = self.client.messages.create(**self.request | {"messages": self.messages})
                answer(self.messages, reply, lambda block: result(block, words(3000)))


def sets(**fields):
    return lambda loop: loop.request["extra_body"].update(fields)


NEW_TOOL = {"name": "refund", "description": "Refunds.", "input_schema": {"type": "object"}}
CHANGES = [
    (lambda loop: loop.request["system"][0].update(text="Now. " + words(999)), "system_changed", "system[0]"),
    (lambda loop: loop.request["system"][1].update(text=words(2999) + " Now."), "system_changed", "system[1]"),
    (lambda loop: loop.request["tools"].append(NEW_TOOL), "tools_changed", "refund"),
    (lambda loop: loop.request["tools"].insert(1, NEW_TOOL), "tools_changed", "refund"),
    (lambda loop: loop.request["tools"].pop(1), "tools_changed", "lookup"),
    (lambda loop: loop.request["tools"].reverse(), "tools_changed", "job_status"),
    (lambda loop: loop.messages[2]["content"][0].update(content="verb " * 3000), "messages_changed", "messages[2]"),
    (lambda loop: loop.messages[0].update(content="verb " * 500), "messages_changed", "messages[0]"),
    (sets(model="claude-sonnet-4-5"), "model_changed", "model"),
    (sets(tool_choice={"type": "any"}), "settings_changed", "tool_choice"),
    (sets(output_config={"effort": "low"}), "settings_changed", "output_config"),
    (lambda loop: setattr(loop, "client", loop.client.with_options(api_key="other")), "unknown", None),
    (lambda loop: loop.clock.shift(301), "expired", None),
    (lambda loop: loop.messages[-1]["content"].extend([text(0)] * 20), "not_reached", "messages[4]"),
    (lambda loop: loop.fake.expire_cache(), "unknown", None),
]


@pytest.mark.parametrize(("change", "cause", "place"), CHANGES)
def test_a_miss_has_its_cause_its_place_and_the_difference_from_a_clean_run(seen, change, cause, place):
    clean, changed = Loop(), Loop(change)
    (miss,) = misses(changed.run)
    assert (miss.code, miss.cause, miss.place, miss.turn, clean.run.findings) == ("cache_miss", cause, place, 4, [])
    assert miss.usd == approx(changed.fake.usd - clean.fake.usd, rel=0.05)
    assert seen.total("otel_claude_cost_cache_miss_usd_total", gen_ai_agent_name="coder", cause=cause) == miss.usd
    assert (miss.fix == otel_claude.Finding("cache_miss").fix) is (cause == "unknown")


def test_a_change_after_the_cached_prefix_is_not_blamed(seen):
    client, messages = FakeClaude().client(), []
    with time_machine.travel(time.time()) as clock, otel_claude.run() as run:
        for turn in range(3):
            clock.shift(400 * (turn == 2))
            messages += user(f"Question {turn}")
            reply = client.messages.create(**params(system=[text(3000, **MARKER), text(turn)], messages=messages))
            messages.append({"role": "assistant", "content": reply.content})
    assert [(miss.cause, miss.turn) for miss in run.findings] == [("expired", 3)]


def test_the_apis_own_diagnosis_goes_first(seen):
    diagnostics = {"cache_miss_reason": {"type": "tools_changed", "cache_missed_input_tokens": 8000}}
    loop = Loop(lambda loop: loop.fake.expire_cache(), fields={"diagnostics": diagnostics})
    assert [(miss.cause, miss.place) for miss in loop.run.findings] == [("tools_changed", None)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_clock_in_the_system_prompt_adds_up_over_a_loop(seen, stream, caplog):
    def bill(clock):
        fake, system = FakeClaude([*(Call("search", {"n": n}) for n in range(9)), "Done."]), [text(8000, **MARKER)]

        def handle(block):
            system[0]["text"] = f"It is 15:0{clock(block)}. {words(8000)}"
            return result(block, words(300))

        system[0]["text"] = f"It is 15:09. {words(8000)}"
        with otel_claude.run() as run:
            agent(fake.client(), handle, stream=stream, system=system, extra_body=MARKER)
        return fake.usd, run.findings

    (clean, none), (ticking, [miss]) = bill(lambda block: 9), bill(lambda block: block.input["n"])
    assert (miss.cause, miss.turn, miss.usd, none) == ("system_changed", 2, approx(ticking - clean, rel=0.05), [])
    assert seen.runs[-1].attributes["otel_claude.run.cost.cache_miss.usd"] == miss.usd
    (event,) = seen.runs[-1].events
    assert (event.attributes["otel_claude.finding.cause"], event.attributes["otel_claude.finding.place"]) == (
        "system_changed",
        "system[0]",
    )
    assert "at 'system[0]'" in caplog.text and "word" not in caplog.text


def chat(prepare, turns=6):
    """A run for each of the user's messages, as in a web application."""
    client, history, found = FakeClaude(lambda r: f"{r.raw.__hash__()} {words(100)}").client(), [], []
    for turn in range(turns):
        history += user(f"Question {turn}. {words(1000)}")
        with otel_claude.run("chat") as run:
            reply = client.messages.create(**params(messages=prepare(history), extra_body=MARKER))
        history.append({"role": "assistant", "content": reply.content})
        found += [(miss.cause, miss.place) for miss in misses(run)]
    return found


def test_a_chat_is_followed_across_runs_whatever_is_done_to_its_history(seen):
    assert chat(lambda history: history) == []
    assert chat(lambda history: history[-5:]) == [("messages_changed", "messages[0]")] * 3
    with_context = chat(lambda history: [*history[:-1], *user(history[-1]["content"] + " (It is noon.)")], turns=4)
    assert with_context == [("messages_changed", "messages[2]"), ("messages_changed", "messages[4]")]


def one_run_each(systems):
    fake, runs = FakeClaude(), []
    for system in systems:
        with otel_claude.run("support") as run:
            fake.client().messages.create(**params(system=[text(0), {"type": "text", "text": system, **MARKER}]))
        runs.append(run)
    return runs


@pytest.mark.parametrize(
    "template", ["It is 15:0{}. " + words(8000), words(8000) + " Request {}."], ids=["start", "end"]
)
def test_a_cached_system_prompt_that_differs_in_each_run_is_spotted(seen, template):
    clean, runs = one_run_each([template] * 2), one_run_each(map(template.format, range(5)))
    assert [[(miss.cause, miss.place) for miss in run.findings] for run in runs[2:]] == [
        [("system_changed", "system[1]")]
    ] * 3
    assert runs[-1].findings[0].usd == approx(runs[-1].usd - clean[-1].usd, rel=0.05)


@pytest.mark.parametrize(
    "systems",
    [
        [words(8000)] * 5,
        [words(8000)] * 2 + [words(8001)] * 3,
        [words(8000), words(8001)] * 3,
        [f"doc{n} " * 8000 for n in range(5)],
    ],
    ids=["steady", "a deploy", "two variants", "unrelated documents"],
)
def test_other_system_prompts_raise_nothing(seen, systems):
    assert not [run for run in one_run_each(systems) if run.findings]


@pytest.mark.parametrize("caching", CACHING)
def test_an_uncached_program_and_a_healthy_cached_loop_raise_nothing(seen, caching):
    for _ in range(3):
        assert not misses(play(SIZES, caching)[0])


def test_an_uncached_program_with_a_clock_raises_nothing(seen):
    assert not misses(play(SIZES, between=lambda messages: messages[0].update(content=f"{len(messages)}"))[0])


def test_loops_that_open_alike_and_take_turns_are_kept_apart(seen):
    client = FakeClaude(lambda request: Call("search", {"turn": request.turn}, id="call_0")).client()
    loops = [([text(size, **MARKER)], user()) for size in (9000, 2000)]
    with otel_claude.run() as run:
        for system, messages in loops * 4:
            answer(messages, client.messages.create(**params(system=system, messages=messages, extra_body=MARKER)))
    assert not misses(run)


def test_a_wrap_up_is_not_the_programs_miss(seen):
    fake = FakeClaude(lambda request: Call("search", {"turn": request.turn}))
    with otel_claude.run(limits=Limits(turns=3, on_limit="wrap_up")) as run:
        agent(fake.client(), lambda block: result(block, words(2000)), extra_body=MARKER)
    assert (run.stopped_by, misses(run)) == ("turns", [])


def test_twin_conversations_are_not_taken_for_another_agents(seen):
    client = FakeClaude(lambda request: Call("search", {"turn": request.turn})).client()
    first, twin, other = (params(system=[text(3000)], tools=TOOLS) for _ in range(3))
    other.update(model="claude-opus-4-8", system=[text(6000, **MARKER)])
    with otel_claude.run() as run:
        for request in (first, twin, other, first, first, twin):
            answer(request["messages"], client.messages.create(**request))
    assert misses(run) == []


def test_a_cached_system_prompt_for_each_tenant_is_no_miss(seen):
    client = FakeClaude().client()
    for tenant in range(5):
        system = [{"type": "text", "text": f"{words(8000)} You serve tenant {tenant}.", **MARKER}]
        with otel_claude.run("support", tenant=tenant) as run:
            client.messages.create(**params(system=system))
        assert misses(run) == []
