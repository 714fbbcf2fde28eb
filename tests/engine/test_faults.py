"""A fault of our own, in any observer or any step, lifts no cap, loses no charge, and fails no call that has no cap."""

import asyncio
import contextlib
import inspect
import itertools
import sys
from importlib import import_module
from pathlib import Path

import pytest

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits
from otel_claude.observers.costs import Costs
from otel_claude.observers.findings import Findings
from otel_claude.observers.metrics import Metrics
from otel_claude.observers.record import Record
from otel_claude.observers.spans import Spans
from otel_claude.testing import Call, FakeClaude, Reply
from tests.support import agent, async_agent, params, run_program, user

pytestmark = pytest.mark.provokes_faults

CAP = 0.05
STEPS = [
    "context.scope:origin",
    "clients.anthropic.calls:ClientEndpoint.of",
    "clients.anthropic.calls:ClientEndpoint.account",
    "engine.conversations:join",
    "engine.runs:found_tools",
    "call:read_request",
    "engine.rounds:answer",
    "engine.conversations:estimate",
    "engine.stops:check_limits",
    "call:quote",
    "engine.stops:caps_of",
    "ledger.holds:_plan",
    "ledger.holds:Hold.tokens_left",
    "ledger.holds:Hold.open",
    "ledger.holds:Hold.open_if_small",
    "ledger.holds:Hold.resize",
    "clients.anthropic.calls:SdkSender.change",
    "clients.responses:meter",
    "formats.stream:EventReader.split",
    "formats.stream:EventReader.reply",
    "formats.stream:EventReader.read",
    "formats.messages:_reply",
    "call:bill",
    "ledger.accounts:Tab.write",
    "pricing.estimates:Estimator.note_length",
    "engine.conversations:follow",
    "engine.rounds:ask",
    "engine.runs:after_turn",
    "context.scope:context",
    "observers:get_tracer_provider",
]


def fail(*_, **__):
    raise RuntimeError("MARKER")


def break_step(monkeypatch, step, from_call):
    """From that call of it on. Where the step is a module, every use of it fails."""
    module, _, path = step.partition(":")
    *outer, name = path.split(".")
    owner = import_module(f"otel_claude.{module}")
    for part in outer:
        owner = getattr(owner, part)
    original, calls = getattr(owner, name), itertools.count()

    def broken(*args, **kwargs):
        return original(*args, **kwargs) if next(calls) < from_call else fail()

    is_bound = inspect.ismethod(original)
    monkeypatch.setattr(
        owner, name, None if inspect.ismodule(original) else staticmethod(broken) if is_bound else broken
    )


def runaway(turns=60):
    def script(request):
        call = Call("search", {"n": request.turn}) if request.turn < turns else "Done."
        return Reply(call, input_tokens=100, output_tokens=500)

    return FakeClaude(script)


def drive(fake, way):
    cached = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    more = {"max_tokens": 128_000, "timeout": 60, "system": cached, "stream": "stream" in way}
    if "async" in way:
        return asyncio.run(async_agent(fake.async_client(), **more))
    return agent(fake.client(), **more)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("way", ["plain", "async stream"])
def test_a_fault_in_any_step_lifts_no_cap_and_loses_no_charge(seen, monkeypatch, caplog, step, way):
    for cap, from_call in itertools.product(["block", "loop", "budget"], [0, 2]):
        fake, budgets = runaway(), [Budget(f"from {from_call}", usd=CAP)] * (cap == "budget")
        seen.instrument(
            limits=Limits(usd=CAP if cap == "loop" else None), budgets=budgets, store="memory://" if budgets else None
        )
        block = otel_claude.run(limits=Limits(usd=CAP)) if cap == "block" else contextlib.nullcontext()
        before = seen.cost()
        with monkeypatch.context() as patch:
            break_step(patch, step, from_call)
            with block as run, pytest.raises(LimitExceeded):
                drive(fake, way)
        counted = otel_claude.balance(budgets[0].name).spent if budgets else run.usd if run else seen.cost() - before
        assert fake.usd <= min(CAP, counted + 1e-12), (cap, from_call)
    assert "MARKER" not in caplog.text


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("way", ["async", "stream"])
def test_with_no_cap_the_call_goes_through_any_fault(seen, monkeypatch, step, way):
    for from_call in (0, 2):
        fake = runaway(turns=2)
        with otel_claude.run(), monkeypatch.context() as patch:
            break_step(patch, step, from_call)
            assert drive(fake, way).stop_reason == "end_turn"
        assert [request.body["max_tokens"] for request in fake.requests] == [128_000] * 3


@pytest.mark.parametrize("observer", [Spans, Metrics, Costs, Findings, Record], ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("way", ["plain", "async stream"])
def test_a_broken_observer_is_logged_once_and_reaches_neither_the_call_nor_the_guard(
    seen, monkeypatch, caplog, tmp_path, observer, way
):
    for name, _ in inspect.getmembers(observer, inspect.isfunction):
        if not name.startswith("_") and name != "trace_id":
            monkeypatch.setattr(observer, name, fail)
    seen.instrument(budgets=[Budget("day", usd=9)], store="memory://", record=tmp_path / "runs.jsonl")
    fake = runaway()
    assert drive(runaway(turns=1), way).stop_reason == "end_turn"
    before = otel_claude.balance("day").spent
    with otel_claude.run(limits=Limits(usd=CAP)) as run, pytest.raises(LimitExceeded) as stop:
        drive(fake, way)
    assert (stop.value.reason, CAP - 0.015 < fake.usd <= CAP) == ("usd", True)
    assert run.usd == pytest.approx(fake.usd) == otel_claude.balance("day").spent - before
    faults = [message for message in caplog.messages if "the call goes on" in message]
    assert len(faults) == len(set(faults)) > 0
    assert "MARKER" not in caplog.text


def test_a_hold_that_fails_refuses_the_call_as_a_fault_and_does_not_stick(seen, monkeypatch):
    fake = FakeClaude()
    with otel_claude.run(limits=Limits(usd=1)) as run:
        with monkeypatch.context() as patch, pytest.raises(LimitExceeded) as stop:
            break_step(patch, "ledger.holds:Hold.open_if_small", 0)
            fake.client().messages.create(**params())
        assert (stop.value.reason, run.stopped_by, fake.request_count, stop.value.__cause__) == (
            "fault",
            "fault",
            0,
            None,
        )
        assert fake.client().messages.create(**params()).stop_reason == "end_turn"


def test_a_request_that_cannot_be_read_is_held_by_its_size_and_max_tokens(seen, monkeypatch):
    for step in ("call:read_request", "engine.conversations:estimate"):
        break_step(monkeypatch, step, 0)
    fake = FakeClaude()
    with otel_claude.run(limits=Limits(usd=0.1)) as run:
        fake.client().messages.create(**params())
    assert run.usd == pytest.approx(fake.usd)
    for too_large in (params(max_tokens=8000), params(messages=user("word " * 20_000))):
        with otel_claude.run(limits=Limits(usd=0.1)), pytest.raises(LimitExceeded) as stop:
            fake.client().messages.create(**too_large)
        assert stop.value.reason == "usd"


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_cannot_be_read_is_charged_its_hold(seen, stream):
    seen.instrument(budgets=[Budget("day", usd=9)], store="memory://")
    client, held = FakeClaude().client(), []
    http = sys.modules[type(client._client).__module__.partition(".")[0]]

    def garbage(request):
        held.append(otel_claude.balance("day").held)
        return http.Response(200, content=iter([b"<html>Welcome to the hotel's network.</html>"]))

    client = client.with_options(http_client=http.Client(transport=http.MockTransport(garbage)))
    with client.messages.with_streaming_response.create(**params(stream=stream)) as response:
        response.read()
    assert [otel_claude.balance("day").spent] == held == [pytest.approx(seen.cost(basis="estimated"))]


@pytest.mark.slow
def test_the_engine_imports_no_client_and_no_telemetry():
    assert run_program(Path(__file__).parent / "programs" / "engine_imports.py") == []
