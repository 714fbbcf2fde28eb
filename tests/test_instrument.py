"""Setting up, changing and removing the instrumentation."""

import concurrent.futures
import json
import logging
import socket
import threading
import urllib.request
from pathlib import Path

import anthropic
import pytest
from anthropic._base_client import AsyncAPIClient, SyncAPIClient
from opentelemetry.sdk.metrics import MeterProvider

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits, Price
from otel_claude.testing import Call, FakeClaude
from tests.support import agent, free_port, params, run_program

PROGRAMS = Path(__file__).parent / "programs"

ONE = [Call("search"), "Done."]


def test_it_covers_clients_made_before_and_comes_off_cleanly(seen):
    def seams():
        names = ("request", "_attempt_request")
        clients = [vars(kind)[name] for kind in (SyncAPIClient, AsyncAPIClient) for name in names]
        return [*clients, vars(threading.Thread)["start"], vars(concurrent.futures.ThreadPoolExecutor)["submit"]]

    otel_claude.uninstrument()
    before, fake = seams(), FakeClaude()
    raw = fake.client().messages.with_raw_response
    seen.instrument().instrument()
    raw.create(**params())
    otel_claude.uninstrument()
    otel_claude.uninstrument()
    raw.create(**params())
    assert seen.cost() == pytest.approx(fake.usd / 2)
    assert all(now is then for now, then in zip(seams(), before, strict=True))


def test_a_second_call_replaces_the_settings_and_keeps_runs_balances_and_the_port(caplog):
    port, fake, budgets = free_port(), FakeClaude(), [Budget("day", usd=1)]
    otel_claude.instrument(limits=Limits(usd=5), budgets=budgets, store="memory://", prometheus_port=port)
    with otel_claude.run() as run:
        fake.client().messages.create(**params())
        otel_claude.instrument(budgets=budgets, store="memory://")
        fake.client().messages.create(**params())
        assert otel_claude.balance("day").spent == run.usd == fake.usd
        otel_claude.instrument(limits=Limits(turns=0))
        with pytest.raises(LimitExceeded):
            fake.client().messages.create(**params())
    assert ["Limits.usd" in caplog.messages[0], "budget 'day'" in caplog.messages[1]] == [True, True]
    assert b'agent_name="unnamed",gen_ai_request_model="claude-sonnet-4-6"} 2.0' in scrape(port)


def scrape(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        return response.read()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"limits": 5}, "limits must be a Limits"),
        ({"budgets": Budget("a", usd=1)}, "list of Budget"),
        ({"budgets": [Budget("a", usd=1), Budget("a", tokens=1)]}, "'a' is used twice"),
        ({"store": "postgres://user:secret@db"}, "store must be a URL"),
        ({"store": "ledger.db"}, "store must be a URL"),
        ({"budgets": [Budget("a", usd=1)], "store": "redis://user:secret@127.0.0.1:port"}, "Redis URL"),
        ({"budgets": [Budget("a", usd=1)], "store": f"sqlite://{__file__}/ledger.db"}, "ledger"),
        ({"on_store_error": "ignore"}, "on_store_error"),
        ({"on_budget_warning": "mail"}, "on_budget_warning"),
        ({"max_wait": -1}, "max_wait"),
        ({"prices": [Price(input=1, output=1)]}, "prices must map"),
        ({"prices": {"m": {"input": -1, "output": 1}}}, r"prices\['m'\].*input"),
        ({"prices": {"m": {"inptu": 1}}}, r"prices\['m'\].*inptu"),
        ({"prices": {"m": "no-such-model"}}, "no list price"),
        ({"tracer_provider": "otlp"}, "tracer_provider"),
        ({"meter_provider": MeterProvider(), "prometheus_port": 9464}, "count double"),
        ({"otlp_endpoint": "localhost:4318"}, "otlp_endpoint"),
        ({"prometheus_port": "9464"}, "prometheus_port"),
        ({"prometheus_registry": {}}, "prometheus_registry"),
        ({"tool_spans": "no"}, "tool_spans"),
        ({"record": f"{__file__}/runs.jsonl"}, "record: cannot write"),
    ],
)
def test_a_wrong_setting_is_named_and_changes_nothing(seen, settings, cause):
    seen.instrument(limits=Limits(turns=1))
    with pytest.raises((TypeError, ValueError, OSError, otel_claude.StoreError), match=cause) as error:
        otel_claude.instrument(**settings)
    assert "secret" not in str(error.value)
    with pytest.raises(LimitExceeded):
        agent(FakeClaude(ONE).client())
    assert seen.cost() > 0


def test_a_port_that_another_program_holds_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(OSError, match="prometheus_port"):
        otel_claude.instrument(limits=Limits(usd=0), prometheus_port=other.getsockname()[1])
    assert agent(FakeClaude().client()).stop_reason == "end_turn"


@pytest.mark.parametrize("change", ["gone", "other arguments"])
def test_a_hook_that_no_longer_fits_says_so_and_takes_no_other_down(monkeypatch, caplog, change):
    if change == "gone":
        monkeypatch.delattr(AsyncAPIClient, "_attempt_request")
    else:
        monkeypatch.setattr(AsyncAPIClient, "_attempt_request", lambda self, options: None)
    otel_claude.instrument()
    assert [(r.levelno, "AsyncAPIClient._attempt_request" in r.getMessage()) for r in caplog.records] == [
        (logging.ERROR, True)
    ]
    assert hasattr(threading.Thread.start, "__wrapped__")


def test_limits_on_a_run_without_instrument_are_warned_of(caplog):
    with otel_claude.run(limits=Limits(usd=0)) as run:
        agent(FakeClaude().client())
    assert (run.turns, "limits nothing" in caplog.text) == (0, True)


def test_a_call_in_flight_is_settled_after_uninstrument(seen):
    fake = FakeClaude()
    with otel_claude.run() as run:
        stream = fake.client().messages.create(**params(stream=True))
        otel_claude.uninstrument()
        assert isinstance(list(stream)[-1], anthropic.types.RawMessageStopEvent)
    assert (run.usd, len(seen.runs)) == (fake.usd, 1)


def test_concurrent_writers_leave_one_whole_line_each_even_after_a_cut_one(seen, tmp_path):
    (path := tmp_path / "runs.jsonl").write_text('{"v":1,"id"')
    seen.instrument(record=path)

    def empty_runs(count):
        for _ in range(count):
            with otel_claude.run("x" * 100):
                pass

    empty_runs(1)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(empty_runs, [500] * 4))
    assert len({json.loads(line)["id"] for line in path.read_text().splitlines()[1:]}) == 2001


@pytest.mark.slow
def test_with_no_budget_or_backend_no_thread_starts_before_the_first_call():
    """gevent cannot patch the standard library's locks once there is a second thread."""
    assert run_program(PROGRAMS / "count_threads.py") == 1


@pytest.mark.slow
def test_a_program_with_no_ledger_imports_none_of_its_machinery(tmp_path):
    program = tmp_path / "plain.py"
    program.write_text(
        """
import json, sys
import otel_claude
from otel_claude.testing import FakeClaude

otel_claude.instrument(limits=otel_claude.Limits(usd=1))
question = [{"role": "user", "content": "x"}]
FakeClaude("Hi").client().messages.create(model="claude-sonnet-4-6", max_tokens=9, messages=question)
otel_claude.flush()
print(json.dumps(list(sys.modules)))
"""
    )
    ours = {f"otel_claude.ledger.{name}" for name in ("ledger", "accounts", "history", "notices", "outbox", "webhook")}
    assert not {"sqlite3", "redis", *ours} & set(run_program(program))
