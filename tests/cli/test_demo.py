"""The demo, run as a user runs it. What it prints is compared with what a backend received."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from collections import Counter
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from otel_claude.cli import app
from otel_claude.telemetry import table
from tests.servers import attributes, number, otlp_http
from tests.support import ROOT, free_port


def start_demo(*args, **env):
    command = [sys.executable, "-m", "otel_claude", "demo", *map(str, args)]
    env = os.environ | {"COLUMNS": "80", "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"} | env
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")


def run_demo(*args, **env):
    process = start_demo(*args, **env)
    out, err = process.communicate(timeout=150)
    return SimpleNamespace(status=process.returncode, out=out, err=err)


def last_section(text, title):
    return [part for part in text.split("\n\n") if part.startswith(title)][-1]


@pytest.mark.slow
def test_with_a_duration_a_backend_gets_every_metric_and_the_figures_shown(tmp_path):
    with otlp_http() as (url, received):
        demo = run_demo("--otlp-endpoint", url, "--duration", 0.5, "--record", tmp_path / "runs.jsonl")
    assert (demo.status, demo.err) == (0, "")
    points = [(metric.name, labels, point) for metric, _, labels, point in received.points()]

    def values(metric, label):
        return {labels.get(label) for name, labels, _ in points if name == metric.name}

    def totals(metric, label):
        sums = Counter()
        for name, labels, point in points:
            sums[labels.get(label)] += number(point) if name == metric.name else 0
        return +sums

    assert {name for name, _, _ in points} >= {metric.name for metric in table.METRICS if not metric.is_live}
    assert values(table.COST, "basis") == {"list", "estimated", "assumed"}
    assert min(len(values(table.COST, label)) for label in (table.AGENT, table.REQUEST_MODEL, table.TENANT)) >= 3
    assert values(table.STOPS, "action") == {"raise", "warn", "wrap_up"}
    assert values(table.STOPS, "reason") >= {"budget", "usd", "stalled_rounds"}
    assert values(table.TOOL_CALLS, "outcome") == {"ok", "error", "unanswered"}
    assert len(values(table.ATTEMPTS, table.ERROR) - {None}) >= 3
    assert values(table.BUDGET_SPENT, "unit") == {"usd", "tokens"}
    assert "context_high" in values(table.FINDINGS, "code")
    assert {attributes(span).get(table.TIMING) for span in received.spans} >= {"exact", "inferred", "shared", "server"}
    assert {resource["service.name"] for resource in received.resources} == {"otel-claude-demo"}

    shown_calls = re.findall(r"^  ([a-z_]+) +(\d+) ", last_section(demo.out, "Tools"), re.MULTILINE)
    assert {tool: int(calls) for tool, calls in shown_calls} == totals(table.TOOL_CALLS, table.TOOL)
    shown_usd = re.findall(r"^  ([a-z_]+) .* \$([\d.]+) ", last_section(demo.out, "Tools"), re.MULTILINE)
    by_tool = {tool: usd for tool, usd in totals(table.COST_BY_SOURCE, table.TOOL).items() if tool}
    assert {tool: float(usd) for tool, usd in shown_usd} == pytest.approx(by_tool, abs=1e-4)
    cost = totals(table.COST, "basis").total()
    assert float(re.search(r"\$([\d.]+) in all", last_section(demo.out, "Cost"))[1]) == pytest.approx(cost, abs=1e-4)
    runs = [json.loads(line) for line in (tmp_path / "runs.jsonl").read_text().splitlines()]
    assert sum(turn["usd"] for run in runs for turn in run.get("turns", ())) == pytest.approx(cost)
    assert max(map(len, demo.out.splitlines())) <= 80


@pytest.mark.slow
def test_the_users_own_settings_neither_bend_it_nor_are_touched(tmp_path):
    demo = run_demo(
        OTEL_CLAUDE_STORE=f"sqlite://{tmp_path}/ledger.db",
        OTEL_CLAUDE_RECORD=str(tmp_path / "runs.jsonl"),
        OTEL_CLAUDE_LIMITS_USD="0",
        otel_claude_tool_spans="false",
        ANTHROPIC_BASE_URL=f"http://127.0.0.1:{free_port()}",
        ANTHROPIC_LOG="debug",
        OTEL_TRACES_SAMPLER="always_off",
        OTEL_SDK_DISABLED="true",
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{free_port()}",
        PYTHONIOENCODING="ascii",
    )
    assert (demo.status, demo.err) == (0, "")
    assert not list(tmp_path.rglob("*"))
    text = " ".join(demo.out.split())
    assert "The model is scripted" in text
    assert "\\u" not in text
    assert re.search(r"invoke_agent support .*\|-execute_tool track_parcel failed .*`-invoke_agent policy", text)
    first_in_table = last_section(demo.out, "Tools").splitlines()[3].split()[0]
    assert f"The costliest tool is {first_in_table}: $0." in text
    assert re.search(r"returns agent missed its cache: system_changed at system\[0\]\. That added \$0\.1", text)
    assert re.search(r"After 4 turns .* LimitExceeded: Stopped: 3 rounds in a row", text)
    assert 0.2 < float(re.search(r"with \$0.25 for the day.* the bill is \$(\d+\.\d+)", text)[1]) <= 0.25


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_it_can_be_scraped_while_spans_go_by_the_standard_variable_and_ctrl_c_ends_it_well():
    port = free_port()
    with otlp_http() as (url, received):
        process = start_demo("--prometheus-port", port, "--duration", 600, OTEL_EXPORTER_OTLP_ENDPOINT=url)
        try:
            assert any(f"127.0.0.1:{port}/metrics" in line for line in process.stdout)
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
                families = list(text_string_to_metric_families(response.read().decode()))
            process.send_signal(signal.SIGINT)
            out, err = process.communicate(timeout=100)
        finally:
            process.kill()
    assert (process.returncode, err) == (0, "")
    assert sum(s.value for family in families for s in family.samples if s.name == table.COST.prometheus_name) > 0.5
    assert "Stops" in out
    assert received.spans
    assert not list(received.points())  # two routes would count double


@pytest.mark.slow
def test_it_writes_a_page_with_the_cost_that_it_printed_and_leaves_no_record(tmp_path):
    demo = run_demo("--html", tmp_path / "report.html", TMPDIR=str(tmp_path))
    assert (demo.status, demo.err, [file.name for file in tmp_path.iterdir()]) == (0, "", ["report.html"])
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    printed = float(re.search(r"\$([\d.]+) in all", demo.out)[1])
    assert float(re.search(r'<data value="([\d.]+)">', page)[1]) == pytest.approx(printed, abs=1e-4)


@pytest.mark.slow
def test_a_collector_that_is_not_there_is_one_clear_error():
    url = f"http://127.0.0.1:{free_port()}"
    demo = run_demo("--otlp-endpoint", url, OTEL_EXPORTER_OTLP_TIMEOUT="0.2")
    assert demo.status == 1
    assert demo.err.startswith(f"Error: could not export to {url}")
    assert demo.err.count("\n") == 1


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--duration", "nan"], "--duration must be"),
        (["--duration", "-1"], "--duration must be"),
        (["--prometheus-port", "70000"], "--prometheus-port"),
        (["--otlp-endpoint", "localhost:4318"], "http://localhost:4318"),
        (["--record", "no/such/folder/runs.jsonl"], "cannot write to"),
    ],
)
def test_a_wrong_option_is_named(args, cause, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    result = CliRunner().invoke(app, ["demo", *args])
    assert result.exit_code == 2
    assert cause in result.output


def test_an_sdk_that_a_framework_holds_back_is_one_clear_error(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("anthropic.__version__", "0.73.0")
    result = CliRunner().invoke(app, ["demo"])
    assert (result.exit_code, "needs anthropic 0.108 or later" in result.output) == (1, True)


def test_the_picture_fetches_nothing():
    picture = (ROOT / "docs" / "demo.svg").read_text(encoding="utf-8")
    assert "invoke_agent" in picture
    assert re.findall(r"\w+://[^\s\"')]+", picture) == ["http://www.w3.org/2000/svg"]
