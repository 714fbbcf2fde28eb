"""Dollars by source. What the fake charged for a source is the difference from the same run with that source empty."""

import importlib.util
import json
from contextlib import nullcontext

import anthropic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import otel_claude
from otel_claude.testing import Call, Fail, FakeClaude, Reply
from tests.support import SHARED, TOOLS, agent, answer, needs_sdk, params, result, user

MARKER = {"cache_control": {"type": "ephemeral"}}
SIZES = {
    "system": 3000,
    "tool_definitions": 2000,
    "user": 1500,
    "assistant": 300,
    "tool:search": 1200,
    "tool:lookup": 500,
}
CACHING = {
    "uncached": ({}, {}),
    "system only": (MARKER, {}),
    "automatic": ({}, MARKER),
    "for an hour": ({"cache_control": {"type": "ephemeral", "ttl": "1h"}}, MARKER),
}


def words(count):
    return "word " * count + "end"


def text(count, **more):
    return {"type": "text", "text": words(count), **more}


def play(sizes, caching="uncached", stream=False, between=lambda messages: None):
    """Eight rounds. `search` has long results, and `lookup` long calls."""

    def script(request):
        turn = fake.request_count
        calls = [Call("search", {"turn": turn}), Call("lookup", {"note": words(sizes["tool:lookup"]), "turn": turn})]
        return [words(sizes["assistant"]), *calls[: 1 + turn % 2]] if turn <= 8 else "Done."

    def handle(block):
        return result(block, words(sizes["tool:search"]) if block.name == "search" else "ok")

    fake, (on_system, on_request) = FakeClaude(script), CACHING[caching]
    tools = [{**TOOLS[0], "description": words(sizes["tool_definitions"])}, *TOOLS[1:]]
    messages, client = user(words(sizes["user"])), fake.client()
    request = params(max_tokens=4000, system=[text(sizes["system"], **on_system)], tools=tools, extra_body=on_request)
    with otel_claude.run("coder") as run:
        while True:
            if stream:
                with client.messages.stream(**request | {"messages": messages}) as events:
                    reply = events.get_final_message()
            else:
                reply = client.messages.create(**request | {"messages": messages})
            if not answer(messages, reply, handle):
                return run, fake
            between(messages)


def trim(messages):
    if len(messages) > 7:
        del messages[1:3]


def clear_old_results(messages):
    if len(messages) > 5:
        messages[-5]["content"][0]["content"] = "cleared"


@pytest.mark.parametrize(
    "how",
    [
        *({"caching": caching} for caching in CACHING),
        {"caching": "automatic", "stream": True},
        {"between": trim},
        {"between": clear_old_results, "caching": "system only"},
    ],
)
def test_each_large_source_is_within_a_twentieth_of_what_the_fake_charged(seen, how):
    run, fake = play(SIZES, **how)
    assert sum(run.costs.values()) == approx(run.usd) == approx(fake.usd)
    assert list(run.costs.values()) == sorted(run.costs.values(), reverse=True)
    for source, usd in run.costs.items():
        without, bill = play(SIZES | {source: 0}, **how)
        frames = without.costs[source]  # an empty call or result still has an ID and a name
        assert frames < 0.2 * usd == approx(0.2 * (fake.usd - bill.usd + frames), rel=0.05), source
    assert run.costs.keys() == SIZES.keys()


def test_the_growth_that_the_api_counted_goes_to_what_is_new(seen):
    """The first result has four times as many tokens for its size as the second."""
    counts = [100, 8100, 10_100, 10_200]
    script = [Call("search"), Call("lookup"), Call("job_status"), "Done."]
    fake = FakeClaude([Reply(step, input_tokens=n, output_tokens=1) for step, n in zip(script, counts, strict=True)])
    with otel_claude.run() as run:
        agent(fake.client(), lambda block: result(block, "ok" if block.name == "job_status" else "x" * 10_000))
    assert (run.costs["tool:search"], run.costs["tool:lookup"]) == approx((3 * 8000 * 3e-6, 2 * 2000 * 3e-6), rel=0.01)


def test_a_thread_is_split_like_the_same_loop_with_its_history(seen):
    script = [[words(200), Call("search")], Call("lookup"), Call("job_status"), "Done."]
    first = params(system=words(1000), tools=TOOLS)

    def handle(block):
        return result(block, words(2000) if block.name == "search" else "ok")

    with otel_claude.run() as whole:
        agent(FakeClaude(script).client(), handle, **first | {"messages": user()})
    client = FakeClaude(script).client()
    with otel_claude.run() as threaded:
        reply = client.messages.create(**first, extra_body={"thread": {"type": "create"}})
        while answer(messages := [], reply, handle):
            thread = {"type": "continue", "previous_message_id": reply.id}
            reply = client.messages.create(**params(messages=messages[1:]), extra_body={"thread": thread})
    assert threaded.costs == approx(whole.costs, rel=0.05, abs=2e-4)


def spend(reply, **more):
    with otel_claude.run() as run:
        FakeClaude([reply]).client().messages.create(**params(**more))
    assert sum(run.costs.values()) == approx(run.usd)
    return run.costs


def test_what_the_request_does_not_show_is_other(seen):
    assert spend(Reply(input_tokens=50_000))["other"] == approx(0.15, rel=0.01)


def test_a_thread_that_another_process_began_is_other(seen):
    client = FakeClaude().client()
    first = client.messages.create(**params(system=words(4000)), extra_body={"thread": {"type": "create"}})
    otel_claude.uninstrument()
    seen.instrument()
    with otel_claude.run() as run:
        client.messages.create(**params(), extra_body={"thread": {"type": "continue", "previous_message_id": first.id}})
    assert run.costs["other"] == approx(5000 * 3e-6, rel=0.02)


def test_a_summary_is_other_and_what_it_replaced_is_no_longer_paid_for(seen):
    summary = {"type": "compaction", "content": words(500)}
    passes = [
        {"type": "compaction", "input_tokens": 12_600, "output_tokens": 600},
        {"type": "message", "input_tokens": 750, "output_tokens": 20},
    ]
    script = [Call("search"), Reply([summary, Call("lookup")], usage={"iterations": passes}), Reply(input_tokens=800)]
    with otel_claude.run() as run:
        agent(FakeClaude(script).client(), lambda block: result(block, words(10_000 * (block.name == "search"))))
    assert run.costs["other"] == approx(12_600 * 3e-6 + 600 * 15e-6, rel=0.05)
    assert run.costs["tool:search"] < 0.001 < run.costs["assistant"]


def test_a_search_has_its_fee_and_the_input_that_it_added(seen):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    usage = {"server_tool_use": {"web_search_requests": 2}}
    costs = spend(Reply([search, found, "So."], input_tokens=30_000, usage=usage), system=words(600))
    assert costs["fees"] == approx(0.02)
    assert (costs["tool:web_search"], costs["system"]) == approx((29_000 * 3e-6, 1000 * 3e-6), rel=0.05)


def test_a_charge_is_a_fee(seen):
    with otel_claude.run("outer") as outer, otel_claude.run("inner"):
        otel_claude.charge(0.25, "ocr")
    otel_claude.charge(0.5, "ocr")
    assert outer.costs == {"fees": 0.25}
    assert seen.total("otel_claude_cost_by_source_usd_total", source="fees", gen_ai_agent_name="inner") == 0.25
    assert seen.total("otel_claude_cost_by_source_usd_total", source="fees") == 0.75


def test_an_advisor_has_its_own_models_dollars(seen):
    own = {"type": "message", "input_tokens": 10, "output_tokens": 10}
    advice = {"type": "advisor_message", "model": "claude-opus-4-8", "input_tokens": 10_000, "output_tokens": 1000}
    assert spend(Reply(usage={"iterations": [own, advice, own]}))["tool:advisor"] == approx(0.075)


def test_thinking_is_the_assistants_even_when_it_is_hidden(seen):
    costs = spend(Reply(Call("search"), thinking_tokens=900), tools=TOOLS)
    assert costs["assistant"] == approx(900 * 15e-6, rel=0.1)


def test_a_parent_includes_its_children_and_the_counter_does_not(seen):
    client = FakeClaude(
        lambda request: "Done." if request.turn else Call("search" if request.system else "lookup")
    ).client()

    def delegate(block):
        with otel_claude.run("child") as child:
            agent(client)
        children.append(child)
        return result(block)

    children = []
    with otel_claude.run("parent") as parent:
        agent(client, delegate, system="Lead.")
    assert parent.costs["tool:lookup"] == children[0].costs["tool:lookup"]
    assert json.loads(json.dumps(parent.to_dict()))["costs"] == parent.costs
    counter, prefix = "otel_claude_cost_by_source_usd_total", "otel_claude.run.cost.by_source."
    assert {source: seen.total(counter, source=source) for source in parent.costs} == approx(parent.costs, abs=1e-8)
    assert seen.total(counter, gen_ai_agent_name="child") == approx(children[0].usd)
    assert seen.total(counter, gen_ai_tool_name="search") == approx(parent.costs["tool:search"], abs=1e-8)
    attributes = seen.runs[-1].attributes
    assert {name.removeprefix(prefix): usd for name, usd in attributes.items() if prefix in name} == parent.costs


def test_the_record_has_each_turns_dollars_and_tokens_by_source(seen, tmp_path):
    seen.instrument(record=tmp_path / "runs.jsonl")
    run, _ = play(SIZES, "automatic")
    otel_claude.flush()
    turns = [
        turn
        for line in (tmp_path / "runs.jsonl").read_text().splitlines()
        for turn in json.loads(line).get("turns", ())
    ]
    assert {source: sum(turn["costs"].get(source, 0) for turn in turns) for source in SIZES} == approx(
        run.costs, abs=1e-7
    )
    for turn in turns:
        assert sum(turn["costs"].values()) == approx(turn["usd"])
        assert sum(turn["output_costs"].values()) == approx(turn["output"] * 15e-6)
        assert sum(turn["prompt"].values()) == approx(turn["input"], abs=3)


def test_made_up_tool_names_are_bounded_everywhere(seen):
    seen.instrument(tool_spans=False)
    with otel_claude.run() as run:
        agent(FakeClaude([[Call(f"tool_{n}") for n in range(700)], "Done."]).client(), max_tokens=20_000)
    assert len(run.costs) <= 501 and sum(run.costs.values()) == approx(run.usd)
    assert len(seen.samples("otel_claude_cost_by_source_usd_total")) < 110
    assert seen.total("otel_claude_cost_by_source_usd_total") == approx(run.usd)
    on_span = [usd for name, usd in seen.runs[0].attributes.items() if "by_source" in name]
    assert len(on_span) == 31 and sum(on_span) == approx(run.usd)


def test_a_large_result_and_heavy_definitions_have_their_dollars(seen):
    sizes = SIZES | {"tool_definitions": 30_000, "tool:search": 0}
    run, _ = play(sizes, "automatic")
    assert [(f.code, f.usd) for f in run.findings] == [
        ("heavy_tool_definitions", approx(run.costs["tool_definitions"]))
    ]

    def bill(first_result):
        fake = FakeClaude([*(Call("search", {"n": n}) for n in range(5)), "Done."])
        with otel_claude.run() as run:
            agent(fake.client(), lambda b: result(b, words(2000) if b.input["n"] else first_result), extra_body=MARKER)
        return fake.usd, run.findings

    (large, [finding]), (small, none) = bill(words(20_000)), bill(words(2))
    assert (finding.code, finding.tool, finding.usd, none) == (
        "large_result",
        "search",
        approx(large - small, rel=0.05),
        [],
    )


COUNTS = st.none() | st.sampled_from([0, 1, 30, 5000, 150_000])
STEPS = st.builds(
    lambda content, tokens, read, written, output: Reply(
        content,
        input_tokens=tokens,
        output_tokens=output,
        usage={"cache_read_input_tokens": read, "cache_creation_input_tokens": written} if read or written else {},
    ),
    st.sampled_from([Call("search"), [words(50), Call("lookup"), Call("search")]]),
    *[COUNTS] * 3,
    st.sampled_from([None, 1, 900]),
)
EDITS = st.sampled_from([lambda messages: None, trim, clear_old_results])


@settings(max_examples=40)
@given(st.lists(st.tuples(STEPS | st.just(Fail("disconnect")), EDITS, st.sampled_from([0, 50, 20_000])), max_size=7))
def test_the_sources_add_up_whatever_the_api_counts(seen, turns):
    client, messages = FakeClaude([step for step, _, _ in turns] or ["Unused"]).client(max_retries=0), user()
    before = seen.total("otel_claude_cost_by_source_usd_total")
    with otel_claude.run(limits=otel_claude.Limits(context_tokens=None, stalled_rounds=None)) as run:
        for step, edit, size in turns:
            with pytest.raises(anthropic.APIConnectionError) if isinstance(step, Fail) else nullcontext():
                reply = client.messages.create(**params(tools=TOOLS, system=words(size // 10), messages=messages))
                answer(messages, reply, lambda block, size=size: result(block, words(size)))
                edit(messages)
    assert sum(run.costs.values()) == approx(run.usd, abs=1e-8)
    assert seen.total("otel_claude_cost_by_source_usd_total") - before == approx(run.usd, abs=1e-7)
    assert all(usd > 0 for usd in run.costs.values())


RECORDINGS = SHARED / "recordings"


@needs_sdk(1, 0)
@pytest.mark.skipif(not RECORDINGS.exists(), reason="the recordings are not at hand")
def test_the_sources_add_up_for_every_recording_and_little_is_other(seen):
    spec = importlib.util.spec_from_file_location("replay", RECORDINGS / "replay.py")
    spec.loader.exec_module(replay := importlib.util.module_from_spec(spec))
    told = []
    for path in sorted((RECORDINGS / "conversations").glob("*.json")):
        with otel_claude.run() as run:
            list(replay.replay(path))
        assert sum(run.costs.values()) == approx(run.usd, abs=1e-8), path.name
        assert all(usd > 0 for usd in run.costs.values()), path.name
        told.append(run.costs.get("other", 0) <= 0.05 * run.usd)
    assert seen.total("otel_claude_cost_by_source_usd_total") == approx(seen.cost())
    assert sum(told) > 0.9 * len(told)
