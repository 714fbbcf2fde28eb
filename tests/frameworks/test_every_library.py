"""Real libraries against FakeClaude on loopback, with `instrument()` as the only added line and no block."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from otel_claude import Budget, LimitExceeded, Limits
from tests.support import eventually, run_program

from .scripts import CAP, calling, lookup, runaway, search
from .table import ROWS, each, each_mode, each_mode_and_tracing, stop_in

pytestmark = pytest.mark.slow

MCP_HANDSHAKE = ("initialize", "notifications/initialized", "tools/list")
"""The `mcp` package makes these spans as the Agent SDK connects, which is before any query."""


@each_mode_and_tracing(ROWS)
def test_the_cost_is_the_bill_and_nothing_is_counted_twice(row, mode, is_traced, seen, serve, monkeypatch):
    app = row.load()
    api, url = serve(calling(["search", "lookup"], ["search"]))
    if row.has_tracing:
        app.set_tracing(is_traced, monkeypatch, url)

    assert app.ask(url, [search, lookup], mode) == "Done."

    eventually(lambda: seen.runs)
    assert seen.cost() == pytest.approx(api.usd)
    assert api.usd > 0
    assert len(seen.chats) == api.request_count == seen.total("otel_claude_attempts_total") == 3
    assert sum(chat.attributes["otel_claude.cost.usd"] for chat in seen.chats) == pytest.approx(api.usd)
    assert len(seen.tools) == len({tool.attributes["gen_ai.tool.call.id"] for tool in seen.tools}) == 3
    assert seen.tool_calls() == seen.tool_calls(outcome="ok") == 3
    spans = [span for span in seen.spans() if span.name not in MCP_HANDSHAKE]
    assert len({span.context.trace_id for span in spans}) == 1
    (root,) = [span for span in spans if span.parent is None]
    assert root.attributes["otel_claude.run.cost.usd"] == pytest.approx(api.usd)
    assert len({run.name for run in seen.runs}) == len(seen.runs)


@each_mode(ROWS)
def test_a_runaway_stays_within_its_cap(row, mode, seen, serve):
    app = row.load()
    seen.instrument(limits=Limits(usd=CAP))
    api, url = serve(runaway())

    with pytest.raises(LimitExceeded if row.is_framework else Exception) as raised:
        app.ask(url, [search], mode)

    assert stop_in(raised.value).reason == "usd"
    assert CAP / 2 < api.usd <= CAP
    assert seen.cost() == pytest.approx(api.usd)
    assert seen.total("otel_claude_stops_total") == 1


@each(ROWS)
@pytest.mark.parametrize("agents", [1, 5])
def test_runaways_stay_within_a_budget(row, agents, seen, serve):
    app = row.load()
    seen.instrument(budgets=[Budget("all", usd=CAP)], store="memory://")
    api, url = serve(runaway())

    with ThreadPoolExecutor(agents) as pool:
        asked = [pool.submit(app.ask, url, [search], row.modes[0]) for _ in range(agents)]

    assert [stop_in(one.exception()).reason for one in asked] == ["budget"] * agents
    assert CAP / 2 < api.usd <= CAP
    assert seen.cost() == pytest.approx(api.usd)


@each(ROWS)
def test_a_library_that_is_imported_after_instrument_is_covered(row, serve):
    row.load()
    api, url = serve(calling(["search"]))

    costs = run_program(Path(__file__).parent / "programs/import_late.py", row.name, url, row.modes[0])

    assert sum(costs.values()) == pytest.approx(api.usd)
    assert not row.is_framework or list(costs) == ["support"]
