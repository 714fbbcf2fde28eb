"""Each alert fires and stays quiet under promtool, and a budget's stop goes all the way to a webhook."""

import json
import re

import pytest

import otel_claude
from otel_claude import Budget, LimitExceeded
from otel_claude.telemetry import table
from otel_claude.testing import FakeClaude, Reply
from tests.monitoring import DEPLOY, alertmanager, load, prometheus, promtool_test
from tests.support import ROOT, eventually, free_port, params

RULE_FILES = [DEPLOY / "prometheus/recording.yml", DEPLOY / "prometheus/alerts.yml"]
ALERTS = {rule["alert"]: rule for group in load(RULE_FILES[1])["groups"] for rule in group["rules"]}
MODEL = {"gen_ai_request_model": "m"}
SEARCH = {"gen_ai_tool_name": "search"}
SUPPORT = {"gen_ai_agent_name": "support"}
ACME = {"budget": "day", "key": "acme", "unit": "usd"}
FOREVER = "x300"


def series(metric, values, suffix="", **labels):
    """`values` are a minute apart, in promtool's notation: `_` is a gap, and `1+2x3` is 1 3 5 7."""
    pairs = (f"{name}={json.dumps(value)}" for name, value in ({"job": "app", "instance": "a"} | labels).items())
    return [{"series": f"{metric.prometheus_name}{suffix}{{{','.join(pairs)}}}", "values": values}]


def histogram(metric, *observations, **labels):
    """Each observation is a value, the minute at which it begins to be seen, and how often a minute."""

    def counts(most):
        seen = [(start, often) for value, start, often in observations if value <= most]
        return " ".join(str(sum(max(0, at - start + 1) * often for start, often in seen)) for at in range(130))

    bounds = {str(bound): bound for bound in metric.buckets} | {"+Inf": float("inf")}
    buckets = [one for le, bound in bounds.items() for one in series(metric, counts(bound), "_bucket", le=le, **labels)]
    return buckets + series(metric, counts(float("inf")), "_count", **labels)


def budget(spent, limit=100, resets_in_hours=None, **labels):
    labels = ACME | labels
    reset = series(table.BUDGET_RESET, f"{resets_in_hours * 3600}{FOREVER}", **labels) if resets_in_hours else []
    return (
        series(table.BUDGET_SPENT, spent, **labels) + series(table.BUDGET_LIMIT, f"{limit}{FOREVER}", **labels) + reset
    )


def refusals(counts, key="acme", last="170"):
    """The gauges of one key of a budget, and the time of that budget's last stop."""
    stopped = stop(f"_x3 {last}x30", "budget", budget="day", instance=key)
    return budget("97x30", key=key) + series(table.BUDGET_REFUSED, counts, **ACME | {"key": key}) + stopped


def open_call(silence, age=None, state="sent"):
    labels = SUPPORT | MODEL | {"state": state}
    return series(table.LONGEST_SILENCE, silence, **labels) + series(table.OLDEST_CALL, age or silence, **labels)


def open_tool(age, state="running"):
    return series(table.OLDEST_TOOL, age, state=state, **SUPPORT, **SEARCH)


def rate_limit(remaining, limit="1000x30", **more):
    labels = MODEL | {"kind": "requests"} | more
    return series(table.RATE_LIMIT_REMAINING, remaining, **labels) + series(table.RATE_LIMIT, limit, **labels)


def stop(times, reason="turns", action="raise", **labels):
    return series(table.LAST_STOP, times, reason=reason, action=action, **SUPPORT, **labels)


def cost(values, basis="list", **labels):
    return series(table.COST, values, basis=basis, gen_ai_response_model="m", **labels)


def cache_misses(spent, **causes):
    lost = [
        one for name, values in causes.items() for one in series(table.CACHE_MISS_COST, values, cause=name, **SUPPORT)
    ]
    return cost(spent, **SUPPORT) + lost


def tool_calls(**outcomes):
    return [
        one for name, values in outcomes.items() for one in series(table.TOOL_CALLS, values, outcome=name, **SEARCH)
    ]


def attempts(ok="0+10x30", **errors):
    failed = [
        one for name, values in errors.items() for one in series(table.ATTEMPTS, values, error_type=name, **MODEL)
    ]
    return series(table.ATTEMPTS, ok, **MODEL) + failed


def tool_times(*observations):
    return histogram(table.TOOL_DURATION, *observations, **SEARCH)


def turns(*observations):
    return histogram(table.RUN_TURNS, *observations, **SUPPORT)


QUIET = None
TOKENS, DAY, STOPPED = ACME | {"unit": "tokens"}, {"budget": "day"}, SUPPORT | {"reason": "turns"}
# For each alert: what happens, the series, the minute at which to look, and the labels with which it then fires.
CASES = {
    "ClaudeBudgetNearlySpent": [
        ("80% of the dollars, at first sight", budget("_x3 80"), 4, ACME),
        ("80% of the tokens", budget("800x5", 1000, unit="tokens"), 4, TOKENS),
        ("79%", budget("79x5"), 4, QUIET),
        ("two workers report the same 50%", budget("50x5") + budget("50x5", instance="b"), 4, QUIET),
        ("the window has reset", budget("90 90 0x5"), 4, QUIET),
        ("a key with no limit", series(table.BUDGET_SPENT, "900x5", **ACME), 4, QUIET),
    ],
    "ClaudeBudgetExhausted": [
        ("all spent", budget("100x5", key=""), 4, DAY),
        ("a first refusal, at 97%", refusals("0x3 1x5", key=""), 4, DAY),
        ("both at once", budget("100x5", key="") + stop("_x3 170x5", "budget", budget="day"), 4, DAY),
        ("97% and no refusal", budget("97x5", key=""), 4, QUIET),
        ("one tenant is refused", refusals("0x3 1x5"), 4, QUIET),
        ("one tenant has spent it all", budget("100x5"), 4, QUIET),
        (
            "a tenant was refused, and the process has gone",
            budget("97x3 stale") + stop("_x3 170 stale", "budget", budget="day"),
            8,
            QUIET,
        ),
        ("an old refusal", stop("10x20", "budget", budget="day"), 12, QUIET),
        ("a wait that timed out", stop("10x5", "busy", budget="day"), 4, QUIET),
    ],
    "ClaudeKeyOutOfBudget": [
        ("a first refusal", refusals("0x3 1x5"), 4, DAY | {"key": "acme"}),
        (
            "only the key that is still refused",
            refusals("1x30") + refusals("0+1x30", "b", "900"),
            16,
            DAY | {"key": "b"},
        ),
        ("calls with no key, beside a key", refusals("0x30") + refusals("0x3 1x5", ""), 4, DAY),
        ("a budget with no keys has its own alert", refusals("0x3 1x5", ""), 4, QUIET),
        ("ten minutes later", refusals("0x3 1x30"), 16, QUIET),
        ("old refusals, after a gap", refusals("_x20 5x9"), 25, QUIET),
    ],
    "ClaudeBudgetRunningOut": [
        ("$30 an hour with hours to go", budget("0+0.5x90", resets_in_hours=6), 70, ACME),
        (
            "the same, over a restart",
            budget("0+0.5x60 stale", resets_in_hours=6) + budget("_x62 31+0.5x20", resets_in_hours=6, instance="b"),
            75,
            ACME,
        ),
        ("the reset comes first", budget("0+0.5x90", resets_in_hours=2), 70, QUIET),
        ("little is spent yet", budget("0+0.2x90", resets_in_hours=20), 70, QUIET),
        ("spending has ended", budget("60x90", resets_in_hours=20), 70, QUIET),
        ("one busy hour of a month", budget("300+0.2x90", 1000, resets_in_hours=480), 70, QUIET),
        ("a pace that a month cannot bear", budget("300+1x90", 1000, resets_in_hours=480), 70, ACME),
        ("it never resets", budget("0+0.5x90"), 70, QUIET),
    ],
    "ClaudeRunStopped": [
        ("the first stop", stop("_x3 170x5"), 3, STOPPED),
        ("a wrap-up", stop("_x3 170x5", action="wrap_up"), 3, STOPPED),
        ("one stop before a restart, and one after", stop("10x15 stale _ 1070x5"), 18, STOPPED),
        ("the process died of it", stop("_x3 170 stale"), 6, STOPPED),
        ("ten minutes later", stop("10x15"), 11, QUIET),
        ("warn stops nothing", stop("170x5", action="warn"), 4, QUIET),
        ("budgets have their own alert", stop("170x5", "budget", budget="day"), 4, QUIET),
    ],
    "ClaudeContextNearlyFull": [
        ("one prompt at 85%", series(table.CONTEXT_USED, "_ 0.85 stale", **SUPPORT, **MODEL), 4, SUPPORT | MODEL),
        ("75%", series(table.CONTEXT_USED, "0.75x5", **SUPPORT, **MODEL), 4, QUIET),
    ],
    "ClaudeBudgetStoreDown": [
        ("for one worker of two", series(table.STORE_UP, "0x5") + series(table.STORE_UP, "1x5", instance="b"), 2, {}),
        ("a blip", series(table.STORE_UP, "1 1 0 1"), 2, QUIET),
        ("no longer in use, in multiprocess mode", series(table.STORE_UP, "1 NaN NaN NaN"), 3, QUIET),
    ],
    "ClaudeSpendSpike": [
        ("ten times the usual", cost("0+0.1x90 10+1x20"), 105, {}),
        ("a script spends $12 and exits", cost("0+0.01x120") + cost("_x90 12", instance="b"), 95, {}),
        ("just after a restart", cost("0+0.1x90 stale 3+3x10"), 99, {}),
        ("twice the usual", cost("0+1x90 92+2x20"), 108, QUIET),
        ("a hundred times the usual, in cents", cost("0+0.001x90 0.19+0.1x20"), 108, QUIET),
        ("a restart at the usual pace", cost("0+1x90 stale 1+1x20"), 99, QUIET),
        ("a gap in the scrapes", cost("0+1x80 stale _x9 91+1x30"), 103, QUIET),
    ],
    "ClaudeCacheMisses": [
        (
            "a deploy breaks the cache",
            cache_misses("0+0.1x60 6.5+0.5x30", system_changed="_x61 0.4+0.4x30"),
            70,
            SUPPORT,
        ),
        ("two causes add up", cache_misses("0+1x60", expired="0+0.06x60", unknown="0+0.06x60"), 45, SUPPORT),
        (
            "another agent's spend does not dilute it",
            cache_misses("0+1x60", expired="0+0.2x60") + cost("0+100x60", gen_ai_agent_name="big"),
            45,
            SUPPORT,
        ),
        ("a twentieth", cache_misses("0+1x60", expired="0+0.05x60"), 45, QUIET),
        ("half, in cents", cache_misses("0+0.02x60", expired="0+0.01x60"), 45, QUIET),
        ("it was mended", cache_misses("0+1x90", system_changed="0+0.5x30 15x60"), 65, QUIET),
    ],
    "ClaudeUnknownModel": [
        ("the first call", cost("_x3 0.01", "assumed"), 3, {"gen_ai_response_model": "m"}),
        ("after a restart", cost("0.01 stale _x20 0.01", "assumed"), 22, {"gen_ai_response_model": "m"}),
        ("it has been given a price", cost("0.01 stale", "assumed") + cost("_ _ 1+1x20"), 12, QUIET),
        ("a cut stream", cost("1x5", "estimated"), 4, QUIET),
    ],
    "ClaudeToolFailing": [
        ("one in ten", tool_calls(ok="0+9x20", error="0+1x20"), 15, SEARCH),
        ("its first five calls", tool_calls(error="_x5 5x10"), 8, SEARCH),
        ("just after a restart", tool_calls(error="40x20 stale 6x10"), 25, SEARCH),
        ("structured output does not dilute it", tool_calls(error="0+1x20", unanswered="0+100x20"), 15, SEARCH),
        ("one in twenty-five", tool_calls(ok="0+24x20", error="0+1x20"), 15, QUIET),
        ("two of three", tool_calls(ok="1x20", error="2x20"), 5, QUIET),
        ("long ago", tool_calls(ok="0+1x20", error="50x20"), 15, QUIET),
    ],
    "ClaudeToolSlow": [
        ("one in twenty takes 45 s", tool_times((0.2, 0, 19), (45, 0, 1)), 10, SEARCH),
        ("one in a thousand does", tool_times((0.2, 0, 999), (45, 0, 1)), 10, QUIET),
        ("all take 20 s", tool_times((20, 0, 5)), 10, QUIET),
        ("too few calls", tool_times((45, 0, 1)), 7, QUIET),
    ],
    "ClaudeToolHung": [
        ("six minutes", open_tool("0+60x9"), 6, SUPPORT | SEARCH),
        ("four minutes", open_tool("0+60x9"), 4, QUIET),
        ("it has returned", open_tool("0+60x7 stale"), 8, QUIET),
        ("a sub-agent is at work", open_tool("0+60x9", "delegating"), 9, QUIET),
        ("a loop that may have been given up", open_tool("0+60x9", "unanswered"), 9, QUIET),
    ],
    "ClaudeChainsLong": [
        ("40 turns where 4 are usual", turns((4, 0, 1), (40, 80, 1)), 95, SUPPORT),
        ("40 turns, with no history", turns((40, 0, 1)), 12, SUPPORT),
        ("100 turns, as always", turns((100, 0, 1)), 95, QUIET),
        ("10 turns where 2 are usual", turns((2, 0, 1), (10, 80, 1)), 95, QUIET),
        ("too few runs", turns((40, 0, 0.25)), 12, QUIET),
    ],
    "ClaudeCallHung": [
        ("silent for six minutes", open_call("0+60x9"), 6, SUPPORT | MODEL),
        ("nothing but pings for over an hour", open_call("5x70", "0+60x70"), 62, SUPPORT | MODEL),
        ("silent for four", open_call("0+60x9"), 4, QUIET),
        ("a reply that flows for forty", open_call("1x70", "0+60x70"), 40, QUIET),
        ("it waits for money", open_call("0x9", "0+60x9", "waiting"), 9, QUIET),
        ("it has ended, by OTLP", open_call("0+60x7 0"), 8, QUIET),
    ],
    "ClaudeApiErrors": [
        ("two kinds add up", attempts(overloaded_error="0+0.4x30", api_error="0+0.4x30"), 15, MODEL),
        ("the first burst", attempts(overloaded_error="_x12 9x10"), 15, MODEL),
        ("one in a hundred", attempts("0+99x30", overloaded_error="0+1x30"), 15, QUIET),
        ("too few", attempts("1x30", overloaded_error="3x30"), 5, QUIET),
        ("rate limits have their own alert", attempts(rate_limit_error="0+5x30"), 15, QUIET),
    ],
    "ClaudeRateLimitNearlyUsed": [
        ("a twentieth is left", rate_limit("50x9"), 3, MODEL | {"kind": "requests"}),
        (
            "beside an idle worker",
            rate_limit("0x9") + rate_limit("1000x9", instance="b"),
            3,
            MODEL | {"kind": "requests"},
        ),
        ("a fifth is left", rate_limit("200x9"), 3, QUIET),
        ("one burst", rate_limit("900 900 10 10 1000"), 3, QUIET),
        ("no longer known, in multiprocess mode", rate_limit("0x9", "0x9"), 3, QUIET),
    ],
    "ClaudeRateLimited": [
        ("a third", attempts(rate_limit_error="0+5x30"), 15, MODEL),
        ("the first burst", attempts(rate_limit_error="_x12 9x10"), 15, MODEL),
        ("one in a hundred", attempts("0+99x30", rate_limit_error="0+1x30"), 15, QUIET),
        ("too few", attempts("1x30", rate_limit_error="3x30"), 5, QUIET),
        ("other errors", attempts(overloaded_error="0+5x30"), 15, QUIET),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_fires_and_stays_quiet(alert, tmp_path):
    assert {labels is QUIET for *_, labels in CASES[alert]} == {True, False}
    cases = []
    for name, inputs, minute, labels in CASES[alert]:
        expected = [] if labels is QUIET else [labels | {"job": "app"}]
        samples = [
            {"labels": "{" + ",".join(f'{k}="{v}"' for k, v in one.items()) + "}", "value": 1} for one in expected
        ]
        # The case's name is in the query, which is all that promtool prints of a failure.
        firing = f'sum without (alertname, alertstate, severity) (ALERTS{{alertname="{alert}", alertstate="firing"}})'
        check = {"expr": f"{firing} # {name}", "eval_time": f"{minute}m", "exp_samples": samples}
        cases.append({"input_series": inputs, "promql_expr_test": [check]})
    promtool_test(tmp_path, cases, RULE_FILES)


def test_each_alert_has_a_section_in_the_runbook():
    assert re.findall(r"^### (\w+)$", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE) == list(ALERTS)
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"
        assert rule["labels"]["severity"] in ("warning", "critical")


@pytest.mark.slow
def test_a_tenants_stop_reaches_a_webhook_by_name_and_is_no_page(tmp_path):
    port, tenant = free_port(), 'A "B" {{ .C }} \\ Ünï'
    with alertmanager(tmp_path) as (address, delivered), prometheus(tmp_path, [("shop", port)], address) as server:
        otel_claude.instrument(prometheus_port=port, budgets=[Budget("each", usd=0.05, per="tenant", window="total")])
        client = FakeClaude(Reply(input_tokens=10, output_tokens=300)).client()
        client.messages.create(**params(max_tokens=300))
        server.wait_for_scrapes()
        assert not server.query("ALERTS")

        with pytest.raises(LimitExceeded), otel_claude.run("support", tenant=tenant):
            for _ in range(20):
                client.messages.create(**params(max_tokens=300))
        eventually(lambda: len({alert["labels"]["alertname"] for alert in delivered}) >= 2, timeout=60)

    alerts = {alert["labels"]["alertname"]: alert for alert in delivered}
    assert alerts.keys() == {"ClaudeKeyOutOfBudget", "ClaudeBudgetNearlySpent"}
    assert 0.04 < otel_claude.balance("each", tenant).spent < 0.05
    assert {alert["labels"]["severity"] for alert in delivered} == {"warning"}
    summary = alerts["ClaudeKeyOutOfBudget"]["annotations"]["summary"]
    assert summary == f"shop: budget each is refusing the calls of {tenant}."
    summary = alerts["ClaudeBudgetNearlySpent"]["annotations"]["summary"]
    assert re.fullmatch(rf"shop: budget each for {re.escape(tenant)} has spent [89]\d\.\d+% of its usd\.", summary)
