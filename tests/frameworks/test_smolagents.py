"""smolagents, whose history has no call IDs, and whose `CodeAgent` calls its tools from code."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import otel_claude
from otel_claude import LimitExceeded, Limits
from otel_claude.testing import Call, Reply
from tests.support import MODEL, seconds

from .scripts import CAP
from .table import require
from .test_every_framework import outcomes

pytestmark = pytest.mark.slow
KINDS = ["ToolCallingAgent", "CodeAgent"]


def lookup(n: int) -> str:
    """Find an order.

    Args:
        n: Its number.
    """
    if n < 0:
        raise ValueError("no such order")
    return f"Order {n}" if n else "Error: the shop is closed"


def calling(kind, tool, **arguments):
    if kind == "ToolCallingAgent":
        return Call(tool, arguments)
    return f"<code>\nprint({tool}(**{arguments}))\n</code>"


def done(kind):
    return calling(kind, "final_answer", answer="Done.")


@pytest.fixture
def agent_of():
    require("smolagents", "litellm", "openai")
    import smolagents

    def agent_of(kind, url, tools=(lookup,), client="litellm", **options):
        if client == "litellm":
            model = smolagents.LiteLLMModel(f"anthropic/{MODEL}", api_base=url, max_tokens=1000)
        else:
            model = smolagents.OpenAIModel(MODEL, api_base=f"{url}/v1", max_tokens=1000)
        options = {"name": "support", "max_steps": 60, "verbosity_level": -1} | options
        return getattr(smolagents, kind)([*map(smolagents.tool, tools)], model, **options)

    return agent_of


def in_order(*replies):
    """smolagents' history does not show FakeClaude its turn."""
    rest = iter(replies)
    return lambda request: next(rest)


@pytest.mark.parametrize("how", ["litellm", "openai", "streamed"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_call_has_its_true_outcome_in_one_trace(kind, how, agent_of, seen, serve):
    api, url = serve(in_order(*(calling(kind, "lookup", n=n) for n in (1, -1, 0, 2)), done(kind)))

    if how == "streamed":
        assert list(agent_of(kind, url, stream_outputs=True).run("Go", stream=True))[-1].output == "Done."
    else:
        assert agent_of(kind, url, client=how).run("Go") == "Done."

    others = {("final_answer", "ok"): 1}
    if kind == "CodeAgent":
        others = {("python_interpreter", "ok"): 3, ("python_interpreter", "error"): 2}
    assert outcomes(seen) == {("lookup", "ok"): 2, ("lookup", "error"): 2} | others
    errors = [span.attributes.get("error.type") for span in seen.tools if span.name == "execute_tool lookup"]
    assert errors == [None, "ValueError", "inferred_error", None]
    assert {span.attributes["otel_claude.tool.timing"] for span in seen.tools} == {"exact"}
    assert seen.cost(gen_ai_agent_name="support") == pytest.approx(api.usd)
    assert (len(seen.runs), len({span.context.trace_id for span in seen.spans()})) == (1, 1)


def test_parallel_calls_have_their_own_times_even_if_they_are_equal(agent_of, seen, serve):
    pauses, all_began = [0, 0, 0.6], threading.Barrier(3, timeout=30)

    def work() -> str:
        """Work."""
        all_began.wait()
        time.sleep(pauses.pop())
        return "Worked."

    _, url = serve(in_order([Call("work")] * 3, done("ToolCallingAgent")))
    agent_of("ToolCallingAgent", url, [work]).run("Go")

    times = sorted(seconds(span) for span in seen.tools if span.name == "execute_tool work")
    assert len(times) == 3 and times[1] < times[2] - 0.2


@pytest.mark.parametrize(("n", "reason"), [(-1, "failed_rounds"), (1, "stalled_rounds")])
@pytest.mark.parametrize("kind", KINDS)
def test_a_loop_is_stopped(kind, n, reason, agent_of, seen, serve):
    seen.instrument(limits=Limits(**{reason: 3}))
    api, url = serve(lambda request: calling(kind, "lookup", n=n))

    with pytest.raises(LimitExceeded) as raised:
        agent_of(kind, url).run("Go")

    assert (raised.value.reason, api.request_count) == (reason, 3 if n < 0 else 4)


def test_so_is_a_code_agent_that_writes_no_code(agent_of, seen, serve):
    seen.instrument(limits=Limits(failed_rounds=3))
    api, url = serve(lambda request: "I would rather not.")

    with pytest.raises(LimitExceeded):
        agent_of("CodeAgent", url).run("Go")

    assert (api.request_count, outcomes(seen)) == (3, {("python_interpreter", "error"): 3})


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_healthy_run_finishes_though_it_plans_and_always_forces_a_tool(kind, agent_of, seen, serve):
    steps = in_order(*(calling(kind, "lookup", n=n) for n in range(1, 31)), done(kind))
    _, url = serve(lambda request: "A plan." if "<end_plan>" in request.body["stop_sequences"] else steps(request))

    assert agent_of(kind, url, planning_interval=4).run("Go") == "Done."


@pytest.mark.parametrize("kind", KINDS)
def test_tools_that_raise_give_no_fresh_cap(kind, agent_of, seen, serve):
    seen.instrument(limits=Limits(usd=3 * CAP, failed_rounds=None))
    numbers = itertools.count(1)
    api, url = serve(lambda request: Reply(calling(kind, "lookup", n=-next(numbers)), output_tokens=900))

    with pytest.raises(LimitExceeded) as raised:
        agent_of(kind, url).run("Go")

    assert raised.value.reason == "usd"
    assert CAP < api.usd <= 3 * CAP


def test_a_stop_is_not_taken_for_a_rate_limit(agent_of, seen, serve, monkeypatch):
    agent = agent_of("CodeAgent", serve("Hello.")[1])
    seen.instrument(limits=Limits(context_tokens=429))
    clock = SimpleNamespace(time=time.time, sleep=lambda _: pytest.fail("it waits to retry"))
    monkeypatch.setattr("smolagents.utils.time", clock)  # our own threads sleep too

    with pytest.raises(LimitExceeded):
        agent.run("Go")


def test_a_stop_after_max_steps_is_not_taken_for_the_answer(agent_of, seen, serve):
    api, url = serve(lambda request: Call("lookup", {"n": 1}) if request.tools else "So far.")
    assert agent_of("ToolCallingAgent", url, max_steps=2).run("Go") == "So far."

    def pausing(*_, **__):
        otel_claude.pause()

    seen.instrument(store="memory://")
    with pytest.raises(LimitExceeded) as raised:
        agent_of("ToolCallingAgent", url, max_steps=1, step_callbacks=[pausing]).run("Go")

    assert (raised.value.reason, api.request_count) == ("paused", 4)


def test_wrap_up_ends_with_an_answer(agent_of, seen, serve):
    seen.instrument(limits=Limits(turns=3, on_limit="wrap_up"))
    numbers = itertools.count(1)
    api, url = serve(lambda request: Call("lookup", {"n": next(numbers)}) if api.request_count <= 3 else "So far.")

    assert agent_of("ToolCallingAgent", url).run("Go") == "So far."
    assert api.request_count == 4


@pytest.mark.parametrize("kind", KINDS)
def test_a_managed_agent_is_a_child(kind, agent_of, seen, serve):
    api, url = serve(in_order(calling(kind, "helper", task="Look"), calling(kind, "lookup", n=1), *[done(kind)] * 2))
    helper = agent_of(kind, url, name="helper", description="Helps.")

    agent_of(kind, url, managed_agents=[helper]).run("Go")

    runs = {span.attributes["gen_ai.agent.name"]: span for span in seen.runs}
    assert runs["support"].attributes["otel_claude.run.cost.usd"] == pytest.approx(api.usd)
    assert runs["helper"].parent.span_id in {span.context.span_id for span in seen.tools}
    assert seen.tool_calls(gen_ai_agent_name="helper", gen_ai_tool_name="lookup", outcome="ok") == 1
    assert seen.tool_calls() == seen.tool_calls(outcome="ok")


@pytest.mark.parametrize("kind", KINDS)
def test_agents_in_one_block_keep_their_own_counts(kind, agent_of, seen, serve):
    api, url = serve(lambda request: calling(kind, "lookup", n=-1))

    with otel_claude.run("mine", limits=Limits(failed_rounds=3)), ThreadPoolExecutor() as pool:
        runs = [pool.submit(agent_of(kind, url).run, "Go") for _ in range(3)]

    assert ([run.exception().reason for run in runs], api.request_count) == (["failed_rounds"] * 3, 9)
