"""The Agent SDK with its real CLI, beyond what `test_every_library.py` asks of each library."""

import asyncio
import copy
import inspect
import itertools
import json
import subprocess
import sys
import threading
import time
from contextlib import aclosing, nullcontext, suppress
from pathlib import Path

import pytest

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits
from otel_claude.testing import Call, Fail, Reply
from tests.support import MODEL, ROOT, eventually, params, seconds

from .scripts import CAP, calling, lookup, rounds_in, runaway, search
from .table import require

pytestmark = pytest.mark.slow

SEARCH = "mcp__shop__search"
ENDLESS = Reply(output_tokens=10**9, tokens_per_second=2000)


@pytest.fixture
def app():
    require("claude_agent_sdk")
    from .apps import agent_sdk_app

    return agent_sdk_app


@pytest.fixture
def ask(app):
    def ask(url, functions=(search,), **more):
        with app.options(url, functions, **more) as given:
            return asyncio.run(app.by_query(given))

    return ask


@pytest.fixture
def in_client(app):
    """Runs a coroutine function of a connected client."""

    def in_client(url, work):
        async def main(given):
            async with app.sdk.ClaudeSDKClient(given) as client:
                return await work(client)

        with app.options(url, [search]) as given:
            return asyncio.run(main(given))

    return in_client


@pytest.fixture
def helpers(app):
    """Options for an agent that has sub-agents."""

    def helpers(model="inherit"):
        return {
            "tools": ["Agent"],
            "agents": {"helper": app.sdk.AgentDefinition("Helps.", "Help.", [SEARCH], model=model)},
        }

    return helpers


def delegating(sub_agent, count=1, background=False):
    def script(request):
        if "SUBTASK" in json.dumps(request.messages[0]):
            return sub_agent(request)
        task = {"description": "Look", "subagent_type": "helper", "run_in_background": background}
        return (
            "Done." if rounds_in(request) else [Call("Agent", task | {"prompt": f"SUBTASK {n}"}) for n in range(count)]
        )

    return script


def thinking_helper(request):
    """Its output cannot be told from its content."""
    return Reply("Found." if rounds_in(request) > 1 else Call(SEARCH, {"query": "q"}), output_tokens=700)


def with_budget(seen, usd=100):
    seen.instrument(budgets=[Budget("all", usd=usd)])
    return lambda: otel_claude.balance("all")


@pytest.mark.parametrize(
    ("count", "model", "background"), [(1, "haiku", False), (3, "inherit", False), (2, "inherit", True)]
)
def test_sub_agents_are_billed_and_traced(count, model, background, app, helpers, seen, serve):
    balance = with_budget(seen)
    api, url = serve(delegating(thinking_helper, count, background))

    with app.options(url, [search], **helpers(model)) as given, otel_claude.run("support") as run:
        asyncio.run(app.by_query(given))

    assert (run.usd, seen.cost()) == pytest.approx((api.usd, api.usd))
    assert (balance().spent, balance().held) == (pytest.approx(api.usd), 0)
    assert sorted(chat.name for chat in seen.chats) == sorted(f"chat {one.body['model']}" for one in api.requests)
    assert len({span.context.trace_id for span in seen.spans()}) == 1
    for call in [tool for tool in seen.tools if tool.name == "execute_tool Agent"]:
        inside = [span.name.split()[0] for span in seen.spans() if span.parent == call.context]
        assert sorted(inside) == ["chat"] * 3 + ["execute_tool"] * 2
    assert seen.tool_calls(outcome="ok") == seen.tool_calls() == 3 * count


@pytest.mark.parametrize("background", [False, True])
def test_a_runaway_sub_agent_is_stopped(background, app, helpers, seen, serve):
    seen.instrument(limits=Limits(usd=CAP))
    api, url = serve(delegating(runaway(), background=background))

    with app.options(url, [search], **helpers()) as given, pytest.raises(LimitExceeded) as raised:
        asyncio.run(app.by_query(given))

    assert raised.value.reason == "usd"
    assert CAP / 2 < api.usd <= CAP
    assert seen.cost() == pytest.approx(api.usd)


def test_a_stop_in_the_background_reaches_a_client_that_has_had_its_result(app, helpers, seen, serve):
    balance, spend, has_result = with_budget(seen, usd=0.7), runaway(), threading.Event()
    api, url = serve(delegating(lambda request: has_result.wait(30) and spend(request), background=True))

    async def main(given):
        async with app.sdk.ClaudeSDKClient(given) as client:
            await app.turn(client)
            has_result.set()
            async for _ in client.receive_messages():
                pass

    with app.options(url, [search], **helpers()) as given, pytest.raises(LimitExceeded) as raised:
        asyncio.run(asyncio.wait_for(main(given), 40))

    assert (raised.value.budget, type(raised.value.reply)) == ("all", app.sdk.ResultMessage)
    assert (balance().spent, balance().held) == (pytest.approx(api.usd), 0)


def test_a_loop_keeps_its_counts_through_a_compaction(ask, seen, serve):
    seen.instrument(limits=Limits(turns=7))
    numbers = itertools.count()

    def script(request):
        if "<summary>" in json.dumps(request.messages[-1]) and rounds_in(request):
            return Reply("<summary>All of it.</summary>", input_tokens=1000)
        number = next(numbers)
        return Reply(Call(SEARCH, {"query": f"q{number}"}), input_tokens=170_000 if number == 3 else 1000)

    api, url = serve(script)

    with pytest.raises(LimitExceeded, match="7 turns"):
        ask(url)

    assert (api.request_count, seen.cost(), seen.tool_calls(outcome="ok")) == (8, pytest.approx(api.usd), 7)


def test_a_session_is_billed_once_through_compaction_clearing_and_resuming(app, seen, serve):
    balance = with_budget(seen)
    api, url = serve("<summary>All of it.</summary>")

    async def main(given):
        async with app.sdk.ClaudeSDKClient(given) as client:
            for prompt in ("One", "Two", "/compact", "Three", "/clear", "Four"):
                result = (await app.turn(client, prompt))[-1]
                assert balance().spent == pytest.approx(api.usd)
        given.resume = result.session_id
        await app.by_query(given, "Five")
        await app.by_query(given, "/compact")
        await app.by_query(given, "/usage")  # which makes no request, and ends with the whole session's totals

    with app.options(url) as given:
        asyncio.run(main(given))

    assert seen.cost() == pytest.approx(api.usd)
    assert len(seen.chats) == api.request_count == 7


def test_a_relay_that_renames_the_model_is_not_charged_twice(ask, seen, serve):
    seen.instrument(prices={"house": MODEL})
    api, url = serve(calling(["search"]), relay=lambda sent: json.loads(json.dumps(sent).replace(MODEL, "house")))

    ask(url)

    assert seen.cost() == pytest.approx(api.usd)


def test_each_query_of_a_client_belongs_to_the_block_that_it_is_made_in(app, in_client, seen, serve):
    seen.instrument(budgets=[Budget("each", usd=CAP, per="tenant")], store="memory://")
    spend = runaway()
    api, url = serve(lambda request: "Done." if "Second" in json.dumps(request.messages) else spend(request))

    async def work(client):
        with otel_claude.run(tenant="acme") as first, pytest.raises(LimitExceeded) as raised:
            await app.turn(client)
        with otel_claude.run(tenant="zenith") as second:
            assert (await app.turn(client, "Second"))[-1].result == "Done."
        return first, second, raised.value

    first, second, stop = in_client(url, work)

    assert (stop.budget, first.stopped_by, second.stopped_by, second.turns) == ("each", "budget", None, 1)
    assert stop.reply.total_cost_usd == pytest.approx(first.usd)
    assert otel_claude.balance("each", "zenith").spent == pytest.approx(api.usd - first.usd)


def test_a_clients_queries_share_a_cap(app, in_client, seen, serve):
    seen.instrument(limits=Limits(usd=CAP))
    api, url = serve(Reply("More.", output_tokens=900))

    async def work(client):
        for _ in range(30):
            await app.turn(client, "Go on.")

    with pytest.raises(LimitExceeded):
        in_client(url, work)

    assert CAP / 2 < api.usd <= CAP


def test_a_long_cached_prompt_is_held_at_its_read_price(ask, seen, serve):
    seen.instrument(limits=Limits(usd=0.25))
    api, url = serve(calling(*[["search"]] * 10))

    assert ask(url, system_prompt="A rule of the shop. " * 5000)[-1].result == "Done."

    assert 0.15 < api.usd < 0.25


def test_a_spent_budget_lets_no_request_leave(ask, seen, serve):
    with_budget(seen, usd=0.001)
    api, url = serve("Done.")

    with pytest.raises(LimitExceeded):
        ask(url)

    assert api.request_count == 0


def test_a_large_cap_makes_no_query_wait(app, seen, serve):
    seen.instrument(budgets=[Budget("all", usd=2)], store="memory://")
    _, url = serve(Reply("Done.", delay=2))

    async def main(given):
        await asyncio.gather(*(app.by_query(given) for _ in range(5)))

    with app.options(url, model="claude-opus-4-6") as given:
        asyncio.run(main(given))

    assert len(seen.chats) == 5
    assert not any("otel_claude.hold.wait" in chat.attributes for chat in seen.chats)


def test_an_endless_reply_is_closed(ask, seen, serve):
    balance = with_budget(seen, usd=CAP)
    api, url = serve(ENDLESS)

    with pytest.raises(LimitExceeded):
        ask(url)

    eventually(lambda: api.in_flight == 0)
    assert CAP / 2 < api.usd < 1.1 * CAP  # to its end, it would be $0.48
    assert (balance().spent, balance().held) == (pytest.approx(api.usd, rel=0.4), 0)


def test_a_stop_hook_that_never_lets_go_is_stopped(app, ask, seen, serve):
    with_budget(seen, usd=0.05)
    api, url = serve(Reply("Done.", output_tokens=900, event_delay=0.02))

    async def go_on(*_):
        return {"decision": "block", "reason": "Go on."}

    with pytest.raises(LimitExceeded):
        ask(url, hooks={"Stop": [app.sdk.HookMatcher(hooks=[go_on])]})

    assert api.usd <= 0.05


def test_sub_agents_that_write_at_length_stay_within_the_cap(ask, helpers, seen, serve):
    api, url = serve(delegating(lambda _: Reply(output_tokens=30_000, tokens_per_second=6000), count=3))

    with otel_claude.run(limits=Limits(usd=0.25)), pytest.raises(LimitExceeded):
        ask(url, **helpers())

    assert 0.12 < api.usd <= 0.27


def test_a_stop_takes_the_place_of_the_clis_own_report_of_it(app, seen, serve):
    seen.instrument(limits=Limits(turns=1))
    _, url = serve(runaway())
    messages = []

    async def main(given):
        async for message in app.sdk.query(prompt="Hello", options=given):
            messages.append(message)

    with app.options(url, [search]) as given, pytest.raises(LimitExceeded) as raised:
        asyncio.run(main(given))

    assert "API Error" not in str(messages)
    assert raised.value.reply.session_id == messages[0].data["session_id"]


def test_bedrock_in_a_file_of_settings_is_capped_at_its_price(app, seen, serve):
    api, url = serve(runaway())
    aws = {"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_BEDROCK_BASE_URL": url, "AWS_REGION": "us-east-1"}

    with app.options(url, [search], model=f"us.anthropic.{MODEL}", setting_sources=["user"]) as given:
        (Path(given.cwd) / "settings.json").write_text(json.dumps({"env": aws}))
        with otel_claude.run(limits=Limits(usd=CAP)) as run, pytest.raises(LimitExceeded):
            asyncio.run(app.by_query(given))

    assert api.requests[-1].headers["authorization"].startswith("AWS4-HMAC-SHA256 Credential=fake/")
    assert CAP / 2 < run.usd == pytest.approx(api.usd)
    assert api.usd <= CAP


@pytest.mark.parametrize(
    ("limits", "tool", "requests"),
    [({"turns": 3}, SEARCH, 3), ({"stalled_rounds": 2}, SEARCH, 4), ({"failed_rounds": 2}, "absent", 2)],
)
def test_loop_limits(limits, tool, requests, ask, seen, serve):
    seen.instrument(limits=Limits(**limits))
    api, url = serve(Call(tool, {"query": "q"}))

    with pytest.raises(LimitExceeded) as raised:
        ask(url)

    assert ([raised.value.reason], api.request_count) == (list(limits), requests)
    assert seen.runs[0].attributes["otel_claude.run.stopped_by"] == raised.value.reason


def test_wrapping_up_and_a_limit_on_replies(ask, seen, serve):
    seen.instrument(limits=Limits(turns=2, on_limit="wrap_up", reply_tokens=2000))
    call = Call(SEARCH, {"query": "q"})
    api, url = serve(lambda request: "So far." if "Stop using tools" in json.dumps(request.messages) else call)

    assert ask(url)[-1].result == "So far."

    assert [request.body["max_tokens"] for request in api.requests] == [2000] * 3


@pytest.mark.filterwarnings("ignore:can_use_tool")
def test_tools_have_exact_times_and_true_outcomes(app, seen, serve):
    def slow(query):
        time.sleep(0.6)
        return "Found."

    def broken(query):
        raise ValueError("It broke.")

    async def approve(name, given, context):
        if name.endswith("lookup"):
            return app.sdk.PermissionResultDeny(message="No.")
        await asyncio.sleep(2 if name == "Write" else 0)
        return app.sdk.PermissionResultAllow()

    calls = [Call(f"mcp__shop__{name}", {"query": "q"}, f"toolu_{name}") for name in ("slow", "broken", "lookup")]
    calls.append(Call("absent", {}, "toolu_absent"))
    _, url = serve(lambda request: "Done." if rounds_in(request) else calls)

    with app.options(url, [slow, broken, lookup], tools=["Write"], allowed_tools=[], can_use_tool=approve) as given:
        calls.append(Call("Write", {"file_path": f"{given.cwd}/note.txt", "content": "x"}, "toolu_write"))
        asyncio.run(app.by_client(given))

    spans = {tool.attributes["gen_ai.tool.call.id"].removeprefix("toolu_"): tool for tool in seen.tools}
    failed = {name for name, span in spans.items() if "error.type" in span.attributes}
    assert (len(seen.tools), failed) == (5, {"broken", "lookup", "absent"})
    assert {span.attributes["otel_claude.tool.timing"] for span in map(spans.get, ("slow", "broken", "write"))} == {
        "exact"
    }
    assert 0.6 <= seconds(spans["slow"]) < 2
    assert seconds(spans["broken"]) < seconds(spans["slow"])
    assert 0 < seconds(spans["write"]) < 2
    assert all(span.parent == seen.runs[0].context for span in seen.tools)


def test_a_tool_that_calls_claude_itself_is_in_the_querys_run(ask, seen, serve):
    api, url = serve(calling(["consult"]))

    def consult(query):
        return api.client().messages.create(**params()).content[0].text

    ask(url, [consult])

    (tool,), (run,) = seen.tools, seen.runs
    assert [chat.parent for chat in seen.chats].count(tool.context) == 1
    assert run.attributes["otel_claude.run.cost.usd"] == pytest.approx(api.usd)


@pytest.mark.parametrize("asks_for_all", [False, True])
def test_the_program_sees_what_it_would_without_us(asks_for_all, app, helpers, seen, serve):
    _, url = serve(delegating(thinking_helper))

    def observe():
        heard = []

        async def hook(told, *_):
            heard.append(told["tool_name"])
            return {}

        hooks = {"PostToolUse": [app.sdk.HookMatcher(hooks=[hook])]}
        shown = dict.fromkeys(
            ("include_partial_messages", "forward_subagent_text", "include_hook_events"), asks_for_all
        )
        with app.options(url, [search], hooks=hooks, **shown, **helpers()) as given:
            before = copy.copy(given), dict(given.env), list(hooks["PostToolUse"])
            messages = asyncio.run(app.by_query(given))
        assert (given, given.env, hooks["PostToolUse"], list(hooks)) == (*before, ["PostToolUse"])
        return heard, sorted((type(one).__name__, getattr(one, "subtype", "")) for one in messages)

    seen.instrument(limits=Limits(usd=5))
    with_us = observe()
    otel_claude.uninstrument()

    assert with_us == observe()
    assert with_us[0] == [SEARCH, SEARCH, "Agent"]


def test_a_loop_that_the_program_ends_is_not_charged_for_another_request(app, ask, seen, serve):
    balance = with_budget(seen)
    api, url = serve(runaway())

    with pytest.raises(app.sdk.ClaudeSDKError, match="maximum number of turns"):
        ask(url, max_turns=2)

    assert (balance().spent, balance().held) == (pytest.approx(api.usd), 0)
    assert seen.runs[0].attributes["otel_claude.run.turns"] == api.request_count == 2


def test_failed_requests_are_counted_and_free(app, in_client, seen, serve):
    balance = with_budget(seen)
    api, url = serve([Fail(529), "Done.", Fail(403)])

    async def work(client):
        return [(await app.turn(client))[-1].is_error for _ in range(2)]

    assert in_client(url, work) == [False, True]

    assert (balance().spent, balance().held) == (pytest.approx(api.usd), 0)
    assert seen.total("otel_claude_attempts_total") == api.request_count
    assert ["error.type" in chat.attributes for chat in seen.chats][:3] == [True, False, True]


@pytest.mark.parametrize("how", ["cancel", "break", "interrupt", "abandon"])
def test_leaving_early_stops_the_spending_and_leaves_no_hold(how, app, seen, serve):
    balance = with_budget(seen)
    api, url = serve(Reply(output_tokens=10**9, tokens_per_second=200))

    async def read_a_little(messages):
        count = itertools.count()
        async for _ in messages:
            if next(count) > 30:
                return

    async def main(given):
        if how == "cancel":
            task = asyncio.create_task(app.by_query(given))
            await asyncio.to_thread(eventually, lambda: api.in_flight)
            await asyncio.sleep(0.5)
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
        elif how == "interrupt":
            async with app.sdk.ClaudeSDKClient(given) as client:
                await client.query("Tell me everything.")
                await read_a_little(client.receive_response())
                await client.interrupt()
                async for _ in client.receive_response():
                    pass
                await asyncio.to_thread(eventually, lambda: balance().held == 0)
        elif how == "break":
            async with aclosing(app.sdk.query(prompt="Tell me everything.", options=given)) as messages:
                await read_a_little(messages)
            await asyncio.to_thread(eventually, lambda: balance().held == 0)
        else:
            await read_a_little(app.sdk.query(prompt="Tell me everything.", options=given))

    with app.options(url, include_partial_messages=True) as given:
        asyncio.run(main(given))

    eventually(lambda: api.in_flight == 0 and balance().held == 0)
    assert balance().spent == pytest.approx(api.usd, rel=0.5)
    assert len(seen.runs) == 1
    assert not any("error.type" in span.attributes for span in seen.spans())


def test_a_healthy_loop_has_no_findings_and_its_costs_add_up(ask, seen, serve):
    api, url = serve(calling(["search"], ["search"], ["search"]))

    with otel_claude.run() as run:
        ask(url, system_prompt="A rule of the shop. " * 2000)

    assert run.findings == []
    assert sum(run.costs.values()) == pytest.approx(api.usd)
    assert max(run.costs, key=run.costs.get) == "system"


def test_a_prompt_in_the_middle_of_a_loop(app, seen, serve):
    balance, is_in_tool, may_go_on = with_budget(seen), threading.Event(), threading.Event()
    api, url = serve(calling(["search"], ["search"]))

    def search(query):
        is_in_tool.set()
        may_go_on.wait(30)
        return "Found."

    async def main(given):
        async with app.sdk.ClaudeSDKClient(given) as client:
            await client.query("Where is my parcel?")
            await asyncio.to_thread(is_in_tool.wait, 30)
            await client.query("And my other one?")
            await asyncio.sleep(0.2)
            may_go_on.set()
            async for _ in client.receive_response():
                pass

    with app.options(url, [search]) as given:
        asyncio.run(main(given))

    assert (balance().spent, balance().held) == (pytest.approx(api.usd), 0)
    assert (seen.total("otel_claude_attempts_total"), seen.tool_calls(outcome="ok")) == (api.request_count, 2)


def test_a_cap_holds_under_trio(app, seen, serve):
    require("trio")
    import trio

    balance = with_budget(seen, CAP)
    api, url = serve(runaway("Read"))

    with app.options(url, tools=["Read"]) as given, pytest.raises(LimitExceeded):
        trio.run(app.by_query, given)

    assert CAP / 2 < api.usd <= CAP
    assert balance().spent == pytest.approx(api.usd)


@pytest.fixture
def own_transport(app):
    from claude_agent_sdk._internal.transport.subprocess_cli import SubprocessCLITransport

    class Remote(SubprocessCLITransport):
        _build_command = inspect.unwrap(SubprocessCLITransport._build_command)

    return lambda given: Remote("", given)


def test_a_transport_of_ones_own_is_charged_from_its_totals_until_there_is_a_cap(app, own_transport, seen, serve):
    seen.instrument()
    api, url = serve(Reply("Done.", output_tokens=900))

    async def main(given):
        async with app.sdk.ClaudeSDKClient(given, transport=own_transport(given)) as client:
            for _ in range(2):
                await app.turn(client)
            with pytest.raises(LimitExceeded, match="transport of its own"), otel_claude.run(limits=Limits(usd=5)):
                await app.turn(client)

    with app.options(url, system_prompt="A rule of the shop. " * 2000) as given:
        asyncio.run(main(given))

    assert (api.request_count, seen.cost()) == (2, pytest.approx(api.usd))


def test_a_transport_of_ones_own_is_refused_under_a_budget_and_closed(app, own_transport, seen, serve):
    with_budget(seen)
    api, url = serve("Done.")

    async def main(given):
        transport = own_transport(given)
        with pytest.raises(LimitExceeded, match="transport of its own") as stop:
            await anext(app.sdk.query(prompt="Hello", options=given, transport=transport))
        return stop.value.reason, transport.is_ready()

    with app.options(url) as given:
        assert (*asyncio.run(main(given)), api.request_count) == ("unmetered", False, 0)


def test_bedrock_without_botocore_is_refused_under_a_cap(app, seen, serve, monkeypatch):
    seen.instrument(limits=Limits(usd=5))
    monkeypatch.setattr("otel_claude.clients.gateway.upstreams.find_spec", lambda _: None)
    api, url = serve("Done.")
    aws = {"AWS_ACCESS_KEY_ID": "FAKE", "AWS_SECRET_ACCESS_KEY": "fake", "AWS_REGION": "eu-west-1"}

    with app.options(url) as given, pytest.raises(LimitExceeded, match=r"otel-claude\[bedrock\]"):
        given.env |= aws | {"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_BEDROCK_BASE_URL": url}
        asyncio.run(app.by_client(given))

    assert api.request_count == 0


def test_a_cli_that_is_found_to_have_another_address_is_charged_and_stopped(app, seen, serve, monkeypatch):
    balance = with_budget(seen)
    monkeypatch.setattr("otel_claude.clients.gateway.claude_code.addresses", lambda *_: {})
    api, url = serve("Done.")

    async def main(given):
        async with app.sdk.ClaudeSDKClient(given) as client:
            for _ in range(2):
                with pytest.raises(LimitExceeded, match="another address"):
                    await app.turn(client)

    with app.options(url) as given:
        asyncio.run(main(given))

    assert (api.request_count, balance().spent) == (1, pytest.approx(api.usd))


def test_a_broken_stream_is_charged_and_its_retry_too(ask, seen, serve):
    balance = with_budget(seen)
    api, url = serve([Reply("Do", cut_after=3, event_delay=0.3), "Done."])

    assert ask(url)[-1].result == "Done."

    assert (balance().spent, balance().held) == (pytest.approx(api.usd, rel=0.1), 0)
    assert [chat.attributes.get("error.type") for chat in seen.chats] == ["connection_error", None]


@pytest.mark.provokes_faults
@pytest.mark.parametrize("usd", [None, 5])
def test_a_fault_of_ours_refuses_only_a_query_that_has_a_cap(usd, ask, seen, serve, monkeypatch):
    seen.instrument(limits=Limits(usd=usd))
    monkeypatch.setattr("otel_claude.clients.gateway.claude_code.read_settings", None)
    api, url = serve("Done.")

    with pytest.raises(LimitExceeded, match="fault") if usd else nullcontext():
        ask(url)

    assert (api.request_count, seen.cost()) == (0 if usd else 1, pytest.approx(api.usd))


def test_the_example(app):
    done = subprocess.run([sys.executable, ROOT / "examples/agent_sdk.py"], capture_output=True, text=True, timeout=120)

    assert (done.returncode, "the call goes on" in done.stderr) == (0, False), done.stderr
    assert "Order 1058 is at the depot." in done.stdout
    assert "Raise Limits(usd=)" in done.stdout


def test_no_content_is_emitted(app, seen, serve, caplog, tmp_path):
    def search(query):
        raise ValueError("SECRET error")

    seen.instrument(limits=Limits(turns=2), record=tmp_path / "runs.jsonl")
    _, url = serve(Reply(["SECRET reply", Call(SEARCH, {"query": "SECRET input"})]))

    with app.options(url, [search], system_prompt="SECRET rules") as given, pytest.raises(LimitExceeded) as raised:
        asyncio.run(app.by_query(given, "SECRET question"))
    otel_claude.uninstrument()

    emitted = [span.to_json() for span in seen.spans()], list(seen.registry.collect()), raised.value.to_dict()
    record = (tmp_path / "runs.jsonl").read_text()
    assert len(seen.tools) == 2 and SEARCH in record
    assert "SECRET" not in f"{emitted}{record}{caplog.text}"
