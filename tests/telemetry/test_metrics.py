"""Both routes give the same metrics, and their number is bounded."""

import re
from collections import Counter
from pathlib import Path

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client.openmetrics.parser import text_string_to_metric_families

import otel_claude
from otel_claude.telemetry.table import LABEL_CAPS, METRICS, MOST_UNDECLARED_TOOLS, TENANT
from otel_claude.testing import Call, FakeClaude
from tests.servers import number, otlp_grpc, otlp_http
from tests.support import agent, free_port, params, run_program

PROGRAMS = Path(__file__).parent / "programs"
SHOWN_AT_REST = [metric for metric in METRICS if not re.search("in_flight|oldest|silence", metric.name)]


@pytest.fixture(scope="module")
def scraped():
    text = run_program(PROGRAMS / "scrape_traffic.py", free_port())
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["http by argument", "http by variables", "grpc by variables"])
def test_otlp_delivers_the_spans_and_agrees_with_the_scrape(scraped, how):
    with (otlp_grpc if "grpc" in how else otlp_http)() as (url, received):
        env = {"OTEL_SERVICE_NAME": "shop", "OTEL_EXPORTER_OTLP_HEADERS": "x-team=blue"}
        if "variables" in how:
            env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc" if "grpc" in how else ""}
        run_program(PROGRAMS / "push_traffic.py", *([url] if "argument" in how else []), env=env)

    [run] = [span for span in received.spans if span.name == "invoke_agent support"]
    names = Counter(span.name.split()[0] for span in received.spans if span.trace_id == run.trace_id)
    assert (names["invoke_agent"], names["execute_tool"], names.total()) == (1, 4, 9)
    assert len({span.trace_id for span in received.spans}) == 4
    assert (received.resources[0]["service.name"], {h["x-team"] for h in received.headers}) == ("shop", {"blue"})

    by_name, pushed = {metric.name: metric for metric in METRICS}, {}
    for metric, kind, labels, point in received.points():
        name = by_name[metric.name].prometheus_name + ("_count" if kind == "histogram" else "")
        key = name, frozenset((label.replace(".", "_"), value) for label, value in labels.items())
        pushed[key] = point.count if kind == "histogram" else number(point)
        assert kind != "histogram" or tuple(point.explicit_bounds) == by_name[metric.name].buckets
    pulled = {
        (s.name, frozenset(s.labels.items())): s.value for s in scraped if not s.name.endswith(("_bucket", "_sum"))
    }
    assert {metric.name for metric, *_ in received.points()} == {metric.name for metric in SHOWN_AT_REST}
    assert pushed == pytest.approx(pulled, rel=1e-4)
    exemplars = [e for m, _, _, point in received.points() if "execute_tool" in m.name for e in point.exemplars]
    assert {e.span_id for e in exemplars} & {s.span_id for s in received.spans if s.name.startswith("execute_tool")}


def test_a_bucket_has_an_exemplar_that_opens_its_tool_span(seen):
    agent(FakeClaude([Call("search"), "Done."]).client())
    (exemplar,) = [s.exemplar for s in seen.samples("gen_ai_execute_tool_duration_seconds_bucket") if s.exemplar]
    context = seen.tools[0].context
    assert exemplar.labels == {"trace_id": f"{context.trace_id:032x}", "span_id": f"{context.span_id:016x}"}


def test_counters_go_on_over_a_second_instrument_with_the_same_provider():
    reader, fake = InMemoryMetricReader(), FakeClaude()
    provider = MeterProvider([reader])
    for _ in range(2):
        otel_claude.instrument(meter_provider=provider)
        fake.client().messages.create(**params())
        otel_claude.uninstrument()
    (cost,) = [
        m for m in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics if "cost.usd" in m.name
    ]
    assert cost.data.data_points[0].value == pytest.approx(fake.usd)


@pytest.mark.slow
def test_a_meter_provider_that_is_set_after_instrument_gets_everything():
    assert run_program(PROGRAMS / "late_meter_provider.py") == len(SHOWN_AT_REST)


def test_invented_tools_and_endless_tenants_fold_and_lose_no_count(seen):
    invented = [[Call(f"tool_{at}_{n}") for n in range(100)] for at in range(20)]
    fake = FakeClaude([*invented, Call("search"), "Done."], keep_requests=False)
    client = fake.client()
    agent(client, max_tokens=9000)
    for tenant in range(400):
        with otel_claude.run(tenant=tenant):
            client.messages.create(**params())
    assert len(seen.samples("otel_claude_tool_calls_total")) == MOST_UNDECLARED_TOOLS + 2
    assert (seen.tool_calls(), seen.tool_calls(gen_ai_tool_name="search")) == (2001, 1)
    assert len(seen.samples("otel_claude_cost_usd_total")) == LABEL_CAPS[TENANT] + 2
    assert seen.cost() == pytest.approx(fake.usd)


@pytest.mark.provokes_faults
def test_a_histogram_that_fails_costs_no_other_metric(monkeypatch):
    reader = InMemoryMetricReader()
    monkeypatch.setattr("opentelemetry.sdk.metrics.Histogram.record", None)
    otel_claude.instrument(meter_provider=MeterProvider([reader]))
    agent(FakeClaude([Call("search"), "Done."]).client())
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    totals = {metric.name: metric.data.data_points[0] for metric in scope.metrics}
    assert "gen_ai.execute_tool.duration" not in totals
    assert totals["otel_claude.tool.result.bytes"].value == len("ok")
