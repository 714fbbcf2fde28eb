import asyncio
import contextvars
import operator
import re
import subprocess
import sys
import time
from types import SimpleNamespace
from typing import Annotated, TypedDict

import pytest
from opentelemetry import trace

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits
from otel_claude.testing import Fail, Reply
from tests.support import ROOT, eventually

from .apps import BEDROCK_MODEL
from .scripts import CAP, calling, lookup, runaway, search
from .table import require
from .test_every_framework import DURATION, outcomes

pytestmark = pytest.mark.slow
LONG = Reply("Again.", output_tokens=900)


@pytest.fixture
def lc():
    require("langchain", "langchain_anthropic")
    from langchain.agents import create_agent, middleware
    from langchain_core import tools
    from langgraph import graph, types
    from langgraph.checkpoint.memory import InMemorySaver

    from .apps import langchain_app as app

    modules = {"app": app, "graph": graph, "middleware": middleware, "tools": tools, "types": types}
    return SimpleNamespace(create_agent=create_agent, InMemorySaver=InMemorySaver, **modules)


class State(TypedDict):
    messages: Annotated[list, operator.add]


def graph_of(lc, *nodes, is_cycle=False, checkpointer=None, **options):
    builder, names = lc.graph.StateGraph(State), [f"node{number}" for number in range(len(nodes))]
    for before, name, node in zip([lc.graph.START, *names], names, nodes, strict=False):
        builder.add_node(name, node, **options).add_edge(before, name)
    builder.add_edge(names[-1], names[0] if is_cycle else lc.graph.END)
    return builder.compile(name="flow", checkpointer=checkpointer)


def asking(model):
    def node(state):
        model.invoke(f"Improve draft {time.perf_counter_ns()}.")
        return {}

    return node


def test_a_cycle_without_tools_has_one_cap(lc, seen, serve):
    seen.instrument(limits=Limits(usd=CAP))
    api, url = serve(LONG)
    graph = graph_of(lc, asking(lc.app.model(url)), asking(lc.app.model(url)), is_cycle=True)

    with pytest.raises(LimitExceeded):
        graph.invoke({}, {"recursion_limit": 40})

    assert CAP / 2 < api.usd <= CAP
    assert seen.cost(gen_ai_agent_name="flow") == pytest.approx(api.usd)


def test_a_subgraph_is_a_child_and_keeps_its_parents_name_unless_it_has_one(lc, seen, serve):
    api, url = serve("Done.")
    named, unnamed = lc.create_agent(lc.app.model(url), name="writer"), lc.create_agent(lc.app.model(url))

    graph_of(lc, lambda _: named.invoke(lc.app.INPUT) and {}, unnamed).invoke(lc.app.INPUT)

    writer, child, root = seen.runs
    assert [run.name for run in seen.runs] == ["invoke_agent writer", "invoke_agent flow", "invoke_agent flow"]
    assert writer.parent.span_id == child.parent.span_id == root.context.span_id
    assert root.attributes["otel_claude.run.cost.usd"] == pytest.approx(api.usd)


def test_a_bare_model_call_or_chain_is_no_run(lc, seen, serve):
    _, url = serve("Done.")

    (lc.app.model(url) | (lambda reply: reply.text)).invoke("Hello")

    assert (len(seen.chats), seen.runs) == (1, [])


@pytest.mark.parametrize("by_id", [True, False])
def test_tools_in_a_hand_written_loop_are_timed(lc, by_id, seen, serve):
    _, url = serve(calling(["search", "lookup"]))
    tools = {one.__name__: lc.tools.tool(one) for one in (search, lookup)}
    model, messages = lc.app.model(url).bind_tools(list(tools.values())), [("user", "Hello")]

    while (reply := model.invoke(messages)).tool_calls:
        messages.append(reply)
        for call in reply.tool_calls:
            result = tools[call["name"]].invoke(call if by_id else call["args"])
            messages.append(result if by_id else {"role": "tool", "content": result, "tool_call_id": call["id"]})

    assert seen.total(f"{DURATION}_count", otel_claude_tool_timing="exact") == 2
    assert outcomes(seen) == {("search", "ok"): 1, ("lookup", "ok"): 1}


def test_the_reader_of_a_stream_is_not_in_its_run(lc, seen, serve):
    api, url = serve(calling(["search"]))
    stream = lc.create_agent(lc.app.model(url), [search], name="support").stream(lc.app.INPUT)

    next(stream)
    assert trace.get_current_span() is trace.INVALID_SPAN
    lc.app.model(url).invoke("Meanwhile")
    while contextvars.Context().run(next, stream, None):  # as a web server reads it
        pass

    assert [chat.attributes.get("gen_ai.agent.name") for chat in seen.chats] == ["support", None, "support"]
    assert seen.cost() == pytest.approx(api.usd)


@pytest.mark.parametrize("how", ["closed", "dropped", "kept"])
def test_a_stream_that_is_left_ends_its_run(lc, how, seen, serve, caplog):
    _, url = serve(runaway())
    agent, kept = lc.create_agent(lc.app.model(url), [search], name="support"), []

    async def leave():
        stream = agent.astream(lc.app.INPUT)
        await anext(stream)
        if how == "closed":
            await stream.aclose()
        elif how == "kept":
            kept.append(stream)

    asyncio.run(leave())

    (run,) = eventually(lambda: seen.runs)
    assert run.status.is_ok
    complaints = [record.getMessage() for record in caplog.records if record.name == "asyncio"]
    assert not [one for one in complaints if "AsyncClient.aclose" not in one]  # an earlier test's client is collected


def test_events_and_batches_are_runs(lc, seen, serve):
    _, url = serve(calling(["search"]))
    agent = lc.create_agent(lc.app.model(url), [search], name="support")

    async def use():
        assert [event async for event in agent.astream_events(lc.app.INPUT)]
        await agent.abatch([lc.app.INPUT] * 3)

    asyncio.run(use())

    assert [(run.parent, run.attributes["otel_claude.run.turns"]) for run in seen.runs] == [(None, 2)] * 4


def test_an_interrupt_in_a_tool_is_a_pause(lc, seen, serve):
    def refund(query: str) -> str:
        """Refund an order."""
        return lc.types.interrupt("May I?")

    _, url = serve(calling(["search", "refund"]))
    agent = lc.create_agent(lc.app.model(url), [search, refund], name="support", checkpointer=lc.InMemorySaver())

    for chunk in agent.stream(lc.app.INPUT, lc.app.CONFIG):
        if "__interrupt__" in chunk:
            break
    assert ("refund", "error") not in outcomes(seen)
    agent.invoke(lc.types.Command(resume="Yes."), lc.app.CONFIG)

    assert outcomes(seen)[("refund", "ok")] == 1
    assert {outcome for _, outcome in outcomes(seen)} == {"ok"}
    assert [span.name for span in seen.spans() if "refund" in span.name] == ["pause refund", "execute_tool refund"]
    assert all(span.status.is_ok for span in seen.spans())


def test_the_answer_to_an_interrupt_carries_only_the_dollars(lc, seen, serve):
    seen.instrument(limits=Limits(usd=CAP))
    api, url = serve(LONG)
    nodes = asking(lc.app.model(url)), lambda _: lc.types.interrupt("And now?") and {}
    graph = graph_of(lc, *nodes, is_cycle=True, checkpointer=lc.InMemorySaver())

    graph.invoke({}, lc.app.CONFIG)
    with pytest.raises(LimitExceeded):
        for _ in range(10):
            graph.invoke(lc.types.Command(resume="More."), lc.app.CONFIG)

    assert api.usd <= CAP
    tokens = sum(span.attributes["gen_ai.usage.output_tokens"] for span in seen.chats if span.status.is_ok)
    seen.instrument(limits=Limits(tokens=2 * tokens))
    config = {"configurable": {"thread_id": "another"}}
    graph.invoke({}, config)
    for _ in range(10):
        graph.invoke(lc.types.Command(resume="More."), config)
    assert api.usd > 2 * CAP


def test_a_handoff_is_no_failure(lc, seen, serve):
    def transfer(query: str):
        """Hand over."""
        return lc.types.Command(goto="node1", graph=lc.types.Command.PARENT)

    _, url = serve(calling(["transfer"]))

    graph_of(lc, lc.create_agent(lc.app.model(url), [transfer], name="triage"), lambda _: {}).invoke(lc.app.INPUT)

    assert outcomes(seen) == {("transfer", "ok"): 1}
    assert all(span.status.is_ok for span in seen.spans())


def test_a_tool_that_succeeds_when_retried_is_one_good_call(lc, seen, serve):
    errors = [TimeoutError()]

    def flaky(query: str) -> str:
        """Fail once."""
        if errors:
            raise errors.pop()
        return "Found."

    _, url = serve(calling(["flaky"]))

    lc.app.ask(url, [flaky], "sync", middleware=[lc.middleware.ToolRetryMiddleware(initial_delay=0)])

    assert (outcomes(seen), len(seen.tools)) == ({("flaky", "ok"): 1}, 1)


def other_model():
    """One that we cannot meter."""
    from langchain_core.language_models import FakeListChatModel

    class Other(FakeListChatModel):
        def bind_tools(self, *_, **__):
            return self

    return Other(responses=["Escaped."])


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("kind", ["retry", "fallback"])
def test_middleware_lets_a_stop_through_and_still_handles_errors(lc, kind, mode, seen, serve):
    seen.instrument(limits=Limits(usd=CAP))
    retry = lc.middleware.ModelRetryMiddleware(initial_delay=0, retry_on=(Exception,))
    middleware = [retry if kind == "retry" else lc.middleware.ModelFallbackMiddleware(other_model())]

    with pytest.raises(LimitExceeded):
        lc.app.ask(serve(runaway())[1], [search], mode, middleware=middleware)
    answer = lc.app.ask(serve([Fail(400), "Done."])[1], [search], mode, middleware=middleware)

    assert answer == ("Done." if kind == "retry" else "Escaped.")


async def _read(stream):
    return [chunk async for chunk in stream]


USES = {
    "invoke": lambda model, given="Hello": model.invoke(given),
    "ainvoke": lambda model, given="Hello": asyncio.run(model.ainvoke(given)),
    "stream": lambda model, given="Hello": list(model.stream(given)),
    "astream": lambda model, given="Hello": asyncio.run(_read(model.astream(given))),
    "batch": lambda model, given="Hello": model.batch([given]),
    "abatch": lambda model, given="Hello": asyncio.run(model.abatch([given])),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_with_fallbacks_lets_a_stop_through_and_still_handles_errors(lc, use, seen, serve):
    _, url = serve(Fail(400))
    model = lc.app.model(url).with_fallbacks([other_model()])
    assert use(model)

    seen.instrument(budgets=[Budget("all", usd=0)], store="memory://")
    with pytest.raises(LimitExceeded):
        use(model)


@pytest.mark.parametrize("kind", ["with_retry", "retry_policy"])
def test_a_stop_is_not_retried(lc, kind, seen, serve):
    seen.instrument(budgets=[Budget("all", usd=0)], store="memory://")
    model = lc.app.model(serve("Done.")[1])

    with pytest.raises(LimitExceeded):
        if kind == "with_retry":
            model.with_retry(wait_exponential_jitter=False).invoke("Hello")
        else:
            graph_of(lc, asking(model), retry_policy=lc.types.RetryPolicy(initial_interval=0)).invoke({})

    assert len(seen.chats) == 1


def test_an_error_that_a_node_raises_from_a_stop_is_its_own(lc, seen, serve):
    def node(_):
        try:
            with otel_claude.run(limits=Limits(usd=0)):
                lc.app.model(serve("Done.")[1]).invoke("Hello")
        except LimitExceeded as stop:
            raise PermissionError from stop

    with pytest.raises(PermissionError):
        graph_of(lc, node).invoke({})


def test_langchain_aws(lc, seen, serve):
    require("langchain_aws")
    from langchain_aws import ChatBedrockConverse

    seen.instrument(limits=Limits(usd=CAP))
    api, url = serve(runaway())
    model = ChatBedrockConverse(model=BEDROCK_MODEL, endpoint_url=url)

    with pytest.raises(LimitExceeded):
        lc.create_agent(model, [search], name="support").invoke(lc.app.INPUT)

    assert CAP / 2 < api.usd <= CAP
    assert seen.cost(gen_ai_agent_name="support") == pytest.approx(api.usd)


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_an_agent_executor_is_a_run(lc, use, seen, serve):
    require("langchain_classic")
    from langchain_classic.agents import AgentExecutor, create_tool_calling_agent
    from langchain_core.prompts import ChatPromptTemplate

    tools = [lc.tools.tool(search), lc.tools.tool(lookup)]
    prompt = ChatPromptTemplate([("user", "{input}"), ("placeholder", "{agent_scratchpad}")])
    agent = create_tool_calling_agent(lc.app.model(serve(calling(["search", "lookup"]))[1]), tools, prompt)

    use(AgentExecutor(agent=agent, tools=tools, name="support"), {"input": "Hello"})

    assert [run.name for run in seen.runs] == ["invoke_agent support"]
    assert seen.total(f"{DURATION}_count", otel_claude_tool_timing="exact") == seen.tool_calls() == 2


def test_the_example(lc):
    done = subprocess.run([sys.executable, ROOT / "examples/langgraph_agent.py"], capture_output=True, text=True)

    approval, answer, stop = done.stdout.splitlines()
    assert (approval, answer) == ("Approving refund {'order': 1059}", "Order 1059 was lost, and has been refunded.")
    assert re.fullmatch(r"Stopped by usd, with \$0\.(0[5-9]|10) spent\.", stop)
    assert done.stderr.count("Run 'support': ") >= 3
