"""What the report adds up, and how it prints it."""

import random
import re
import subprocess
import sys
from datetime import datetime

import pytest

from otel_claude.report import distribution
from tests.report.records import FORMAT_1, RELEASE_0_2, by_name, invoke, line, profiled, report, turn

SONNET_TURN, HAIKU_TURN = 0.0045, 0.0015  # the sample's turns are 1,000 tokens in and 100 out


def test_a_record_of_format_1_opens_whole():
    found = report(FORMAT_1)
    assert (found["runs"], found["turns"], found["tool_calls"], found["skipped"]) == (5, 11, 8, [])
    assert found["usd"] == pytest.approx(9 * SONNET_TURN + 2 * HAIKU_TURN)
    assert by_name(found["agents"], "turns") == {"support": 4, "restock": 4, "résumé": 2, None: 1}
    assert by_name(found["tenants"], "usd") == pytest.approx(
        {"acme": 6 * SONNET_TURN, "株式会社": 2 * SONNET_TURN + 2 * HAIKU_TURN, None: SONNET_TURN}
    )
    assert by_name(found["models"], "input_tokens") == {"claude-sonnet-4-6": 9000, "claude-haiku-4-5": 2000}
    assert by_name(found["tools"], "failure_rate") == {"job_status": 0, "search": 0.5, "lookup": 0.5}
    assert [(run["agent"], run["turns"]) for run in found["costliest"][:2]] == [("restock", 4), ("support", 2)]
    assert found["costliest"][1]["usd"] == pytest.approx(2 * SONNET_TURN + 2 * HAIKU_TURN)
    assert found["stops"] == {"stalled_rounds": 1}
    assert {(row["code"], row["runs"]) for row in found["findings"]} == {("stalling", 1), ("repeated_call", 1)}


def test_a_record_of_release_0_2_opens_whole():
    found, billed = report(RELEASE_0_2), 0.0965  # by the fake API, for 27,300 tokens
    assert (found["runs"], found["turns"], found["tool_calls"], found["skipped"]) == (6, 10, 5, [])
    assert (found["usd"], found["charges"]) == (pytest.approx(billed + 0.25), {"ocr": 0.25})
    assert found["input_tokens"] + found["output_tokens"] == 27_300
    assert (found["cache_write_tokens"], found["cache_read_tokens"]) == (10_000, 5000)
    assert sum(found["usd_by_source"].values()) == pytest.approx(found["usd"])
    assert by_name(found["models"], "usd")["claude-opus-4-8"] == 0.02
    assert by_name(found["labels"]["version"], "usd") == {"7": 0.304, "8": SONNET_TURN}
    assert by_name(found["tools"], "failure_rate") == {"job_status": 0, "search": 0, "lookup": 1}
    assert (found["stops"], [run["agent"] for run in found["open"]]) == ({"turns": 1}, ["killed"])
    assert [(row["code"], row["usd"]) for row in found["findings"]] == [("cache_miss", 0.01725)]


def test_the_tables_show_it():
    text = invoke(FORMAT_1).stdout
    for expected in (
        r"\$0.0435 in 5 runs, 11 turns, 8 tool calls",
        r"restock +1 +4 +4,000 +- +400 +\$0.0180 +41.4%",
        r"search +2 +50.0% ",
        r"Stopped runs +1 by stalled_rounds",
        r"repeated_call +job_status +restock +1 ",
    ):
        assert re.search(expected, text), expected
    assert "and 3 more" in invoke(FORMAT_1, "--top", 1).stdout


def test_percentiles_leave_out_shared_times_and_the_rate_leaves_out_unanswered_calls(saved):
    calls = [{"name": "t", "outcome": "ok", "at": 0, "timing": "exact", "seconds": n / 100} for n in range(1, 101)]
    calls += [{"name": "t", "outcome": "error", "at": 0, "timing": "shared", "seconds": 50}] * 25
    calls += [{"name": "t", "outcome": "unanswered", "at": 0, "timing": "inferred"}] * 75
    (tool,) = report(saved(line(tools=calls)))["tools"]
    assert (tool["calls"], tool["failure_rate"], tool["p50_seconds"], tool["p99_seconds"]) == (200, 0.2, 0.5, 0.99)


def test_percentiles_of_many_values_stay_within_half_a_percent(saved, monkeypatch):
    monkeypatch.setattr(distribution, "MOST_EXACT", 300)
    chance = random.Random(2)
    times = [chance.lognormvariate(-2, 1) for _ in range(5000)]
    calls = [{"name": "t", "outcome": "ok", "at": 0, "timing": "exact", "seconds": seconds} for seconds in times]
    (tool,) = report(saved(line(tools=calls)))["tools"]
    assert [tool["p50_seconds"], tool["p99_seconds"]] == pytest.approx([sorted(times)[n] for n in (2499, 4949)], 0.005)


def test_findings_come_by_what_they_cost_and_an_unknown_code_is_kept(saved):
    often = [line(str(n), findings=[{"code": "from_a_later_release"}]) for n in range(3)]
    dear = [line("x", findings=[{"code": "uncached_prompt", "usd": usd}], part=n) for n, usd in ((1, 0.5), (2, 2))]
    findings = report(saved(*often, *dear))["findings"]
    assert [(row["code"], row["usd"]) for row in findings] == [("uncached_prompt", 2), ("from_a_later_release", 0)]
    assert "from_a_later_release" in invoke(saved(*often)).stdout


@pytest.mark.parametrize("options", [[], ["--run", "["], ["--what-if", "turns=0"], ["--json"]])
def test_names_stay_text(options, saved):
    odd = "[/b]:tada:\x1b[2J\x9b\u202e\n"
    fields = dict.fromkeys(("agent", "tenant", "session", "trace_id", "stopped_by", "error"), odd)
    fields["turns"] = [profiled({odd: 1}, model=odd, basis=odd, error=odd)]
    fields |= {"labels": {odd: odd}, "open": True, "charges": [{"what": odd, "usd": 1, "at": 0}]}
    fields["tools"] = [{"name": odd, "outcome": "error", "timing": odd, "at": 0}]
    fields["findings"] = [{"code": odd, "tool": odd, "cause": odd, "place": odd}]
    outcome = invoke(saved(line(odd, **fields), line("b", agent=odd, turns=[turn()])), *options, color=True)
    assert outcome.exit_code == 0
    assert "[/b]:tada:\\" in outcome.stdout
    assert not set(outcome.stdout) & set("\x1b\x9b\u202e")


@pytest.mark.slow
def test_it_does_not_load_the_sdk_or_the_pages_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "otel_claude", "report", FORMAT_1]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "| otel_claude" in done.stderr
    assert not re.search(r"\| +(anthropic|jinja2)\b", done.stderr)


def test_a_finding_is_ranked_by_cause_with_its_costliest_place_and_agent(saved):
    def miss(id, agent, cause, place, usd):
        return line(id, agent=agent, findings=[{"code": "cache_miss", "cause": cause, "place": place, "usd": usd}])

    path = saved(
        miss("a", "chat", "messages_changed", "messages[2]", 1),
        miss("b", "coder", "messages_changed", "messages[8]", 3),
        miss("c", "chat", "expired", None, 2),
    )
    rows = [(row["cause"], row["place"], row["agents"], row["usd"]) for row in report(path)["findings"]]
    assert rows == [("messages_changed", "messages[8]", ["coder", "chat"], 4), ("expired", None, ["chat"], 2)]
    assert re.search(r"cache_miss +messages_changed at messages\[8\] +coder \+1 +2 +\$4.0000", invoke(path).stdout)


def test_the_sources_add_up_with_charges_and_with_turns_that_have_none(saved):
    turns = [profiled({"system": 1000, "tool:search": 3000}), turn(0.5)]
    tools = [{"name": name, "outcome": "ok", "at": 0} for name in ("cheap", "cheap", "search")]
    path = saved(line(turns=turns, tools=tools, charges=[{"what": "ocr", "usd": 0.25, "at": 0}]))
    found = report(path)
    sources = {"other": 0.5, "fees": 0.25, "tool:search": 0.009, "system": 0.003, "assistant": 0.0015}
    assert list(found["usd_by_source"].items()) == list(sources.items())
    assert found["usd"] == pytest.approx(sum(sources.values())) == found["agents"][0]["usd"]
    assert [(tool["name"], tool["usd"]) for tool in found["tools"]] == [("search", 0.009), ("cheap", 0)]
    assert re.search(r"fees +\$0.2500 +32.7%\s+ocr +\$0.2500", invoke(path).stdout)


@pytest.mark.parametrize(
    ("length", "period"), [(0, 1), (500, 15), (86400, 900), (30 * 86400, 86400), (400 * 86400, 7 * 86400)]
)
def test_spend_over_time_keeps_each_dollar_in_its_period_in_any_order(length, period, saved):
    chance = random.Random(3)
    starts = [1e9, 1e9 + length, *(1e9 + chance.uniform(0, length) for _ in range(200))]
    chance.shuffle(starts)
    over_time = report(saved(*(line(str(n), start=at, turns=[turn(1)]) for n, at in enumerate(starts))))["over_time"]
    assert over_time["period_seconds"] == period
    assert sum(sum(one["usd_by_agent"].values()) for one in over_time["periods"]) == len(starts)
    for one in over_time["periods"]:
        begins = datetime.fromisoformat(one["start"]).timestamp()
        assert one["usd_by_agent"].get("unnamed", 0) == sum(begins <= at < begins + period for at in starts)


def test_an_open_run_has_what_the_runs_inside_it_have_spent_since_its_last_line(saved):
    outer = line("outer", open=True, usd=1, turns=[turn(1)])
    inner = line("inner", open=True, parent="outer", start=1e9 + 50, usd=2, turns=[turn(2)])
    found = report(saved(outer, inner))
    assert [(run["id"], run["usd"], run["seconds"]) for run in found["open"]] == [("outer", 3, 51), ("inner", 2, 1)]
    assert (found["usd"], found["open_runs"], found["suggestions"]) == (3, 2, [])
