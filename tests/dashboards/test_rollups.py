"""The rollups give the panels true figures, however the workers come and go."""

import pytest

from tests.monitoring import DASHBOARDS, ROLLUPS, interpolate, promtool_test

PANELS = {panel["title"]: panel for dashboard in DASHBOARDS.values() for panel in dashboard["panels"]}
COST = 'otel_claude_cost_usd_total{{job="shop", instance="{}", tenant="acme", basis="list"}}'
BUCKET = 'gen_ai_execute_tool_duration_seconds_bucket{{job="shop", instance="{}", gen_ai_tool_name="search", le="{}"}}'
BUDGET = 'otel_claude_budget_{}{{job="shop", instance="a", budget="day", key="acme", unit="usd"}}'
SERIES = {
    COST.format("steady"): "0+1x20 20x40",
    COST.format("a script that exported once"): "_x12 7",
    COST.format("restarted"): "0+1x3 3x5 stale _x8 2x40",
    **{BUCKET.format("a", le): f"0+{step}x20 {20 * step}x40" for le, step in (("1", 1), ("2", 2), ("+Inf", 2))},
    **{BUCKET.format("b", le): f"_x9 {count}x50" for le, count in (("1", 0), ("2", 40), ("+Inf", 40))},
    BUDGET.format("spent"): "3x60",
    BUDGET.format("limit"): "4x60",
}


def case(series, truths, window=3600):
    def check(title, truth):
        query = interpolate(PANELS[title]["targets"][0]["expr"], {}, window, window)
        samples = [{"labels": "{}", "value": 1}]
        return {
            "expr": f"abs(sum({query}) - {truth}) < bool 1e-9 # {title}",
            "eval_time": "40m10s",
            "exp_samples": samples,
        }

    inputs = [{"series": name, "values": values} for name, values in series.items()]
    return {"input_series": inputs, "promql_expr_test": [check(*truth) for truth in truths.items()]}


@pytest.mark.slow
def test_counters_add_up(tmp_path):
    script = {COST.format("a script that exported once"): "_x12 7"}
    up = 'up{job="shop", instance="a"}'
    cases = [
        # After a restart a series is born again, here above its old value. After a failed scrape it only goes on.
        case({up: "1x10 0 1x40", COST.format("a"): "2x10 stale _x8 5x30"}, {"Spend": 2 + 5}),
        case({up: "1x10 0x8 1x30", COST.format("a"): "2x10 stale _x8 5x30"}, {"Spend": 5}),
        case(SERIES, {"Spend": 20 + 7 + 3 + 2, "Budget use": 0.75}),
        case(script, {"Spend": 7, "Spend per hour by tenant": 7}),
        case({COST.format("steady"): "0+1x60"}, {"Spend per hour by tenant": 60, "Hourly pace, last 5 min": 60}, 600),
    ]
    promtool_test(tmp_path, cases, [ROLLUPS])


@pytest.mark.slow
def test_percentiles_are_of_all_the_workers_calls(tmp_path):
    promtool_test(tmp_path, [case(SERIES, {"Latency, P50": 1 + 1 / 3})], [ROLLUPS], evaluation_interval="2m")
