"""The committed dashboards: their form, and what each query returns from a real Prometheus."""

import itertools
import math
import re
import time
from collections import Counter
from contextlib import contextmanager, suppress

import pytest
from prometheus_client import CollectorRegistry

import otel_claude
from dashboards.promql import Series
from dashboards.recording import growth
from otel_claude import Budget, LimitExceeded, Limits
from otel_claude.telemetry import table
from otel_claude.testing import Call, Fail, FakeClaude, Reply
from tests import monitoring
from tests.conftest import EXPORTER
from tests.monitoring import DASHBOARDS, DEPLOY, ROLLUPS, load, prometheus, promtool_test, replayed
from tests.support import MODEL, agent, failing, free_port, params, result, seconds
from tests.telemetry.traffic import crowd_a_cap, rate_limit

each_dashboard = pytest.mark.parametrize("name", DASHBOARDS)
PANELS = {
    (name, panel["title"]): panel
    for name, dashboard in DASHBOARDS.items()
    for panel in dashboard["panels"]
    if panel["type"] != "row"
}
QUERIES = [(place, target) for place, panel in PANELS.items() for target in panel["targets"] if "expr" in target]
RANGE_SECONDS, STEP_SECONDS = 1800, 120
AWKWARD = 'a.b "c" \\ (d|e) $job Ünï'


def interpolate(query, chosen):
    return monitoring.interpolate(query, chosen, RANGE_SECONDS, STEP_SECONDS)


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")  # files are provisioned in the classic form
def test_the_generated_files_are_current():
    from dashboards import files

    generated = files.generated()
    assert not [path.name for path, text in generated.items() if path.read_text() != text], "run python -m dashboards"
    assert {path.stem for path in generated if path.suffix == ".json"} == DASHBOARDS.keys()


@each_dashboard
def test_the_panels_fill_the_grid_without_overlapping(name):
    places = [panel["gridPos"] for panel in DASHBOARDS[name]["panels"]]
    cells = Counter((p["x"] + x, p["y"] + y) for p in places for x in range(p["w"]) for y in range(p["h"]))
    assert cells == Counter(itertools.product(range(24), range(max(p["y"] + p["h"] for p in places))))


@each_dashboard
def test_a_dashboard_can_be_imported_anywhere_and_leads_to_the_others(name):
    dashboard = DASHBOARDS[name]
    [link] = dashboard["links"]
    assert all(set(link["tags"]) <= set(other["tags"]) for other in DASHBOARDS.values())
    assert link["includeVars"] and link["keepTime"]
    for key in ("id", "title"):
        assert len({panel[key] for panel in dashboard["panels"]}) == len(dashboard["panels"])
    declared = {one["name"] for one in dashboard["templating"]["list"]}
    assert set(re.findall(r"\$\{?([a-z]+)", str(dashboard))) == declared
    for panel in (panel for (board, _), panel in PANELS.items() if board == name):
        assert panel["description"]
        assert panel["type"] == "table" or panel["fieldConfig"]["defaults"]["unit"]
        assert {one["datasource"]["uid"] for one in (panel, *panel["targets"])} in ({"${datasource}"}, {"${traces}"})


def selectors(query):
    """Each metric of ours that a query names, with the labels that it matches on."""
    for name, matchers in re.findall(r"(?<![\w:])((?:otel_claude|gen_ai)_\w+)(?=[{\[) ])(\{[^}]*\})?", query):
        if name not in LABELS:
            yield name, set(re.findall(r"(\w+)[=!][=~]?\"", matchers))


LABELS = {table.prometheus_label(label) for metric in table.METRICS for label in metric.labels}
EMITTED = {
    metric.prometheus_name + suffix: {"job", "instance", *map(table.prometheus_label, metric.labels)}
    for metric in table.METRICS
    for suffix in (("_bucket", "_count", "_sum") if metric.kind == "histogram" else ("",))
}


def test_rules_and_panels_name_only_what_there_is_and_panels_show_every_metric():
    def rules(path):
        return [rule for group in load(path)["groups"] for rule in group["rules"]]

    sources = {rule["record"]: rule["expr"] for rule in rules(ROLLUPS)}
    panels = [target["expr"] for _, target in QUERIES if not target.get("exemplar")]
    rolled_up = [sources[name] for query in panels for name in re.findall(r"job:[\w:]+", query)]
    alerts = [rule["expr"] for file in ("recording", "alerts") for rule in rules(DEPLOY / f"prometheus/{file}.yml")]
    for query in (*panels, *sources.values(), *alerts):
        for name, labels in selectors(query):
            assert labels <= EMITTED[name], name
    shown = {re.sub("_(bucket|count|sum)$", "", name) for query in panels + rolled_up for name, _ in selectors(query)}
    assert shown == {metric.prometheus_name for metric in table.METRICS}


def test_a_query_is_short_and_needs_only_grafanas_times_and_the_filters():
    filters = {one["name"] for name in DASHBOARDS for one in monitoring.filters(name)}
    for place, target in QUERIES:
        assert len(target["expr"]) <= 300, place
        named = set(re.findall(r"\$([a-z_]+)", target["expr"]))
        assert "job" in named and named - filters <= {"__range", "__range_s", "__interval", "__interval_ms"}, place


def test_the_generator_refuses_a_label_that_a_metric_lacks():
    with pytest.raises(ValueError, match="has no label tenant"):
        Series(table.TOOL_CALLS).where('tenant="acme"')
    with pytest.raises(ValueError, match="has no label tenant"):
        Series(table.TOOL_CALLS).total("5m", "tenant")
    with pytest.raises(ValueError, match="has no label error_type"):
        Series(table.TOOL_DURATION).quantile(0.99, "5m", "error_type")


@pytest.mark.slow
def test_growth_counts_what_increase_misses(tmp_path):
    """The window is the last 10 of 30 minutes. A series has a point a minute, and `_` is a gap."""
    truths = {
        "steady": ("0+1x30", 10),
        "idle": ("7x30", 0),
        "born in the window": ("_x25 10+1x2", 12),
        "a script that exported once": ("_x25 12", 12),
        "ended in the window": ("0+1x25 stale", 5),
        "a failed scrape where the window opens": ("100+1x18 stale _ _ 122+1x8", 12),
        "restarted where the window opens": ("100x18 stale _ _ _ 3x7", 3),
        "restarted in the window": ("100x24 3x5", pytest.approx(3, rel=0.12)),
    }
    cases = []
    for name, (values, truth) in truths.items():
        exact, tolerance = (truth, 0) if isinstance(truth, int) else (truth.expected, truth.tolerance)
        query = f"abs(sum({growth('spend_total', '10m')}) - {exact}) <= bool {tolerance} # {name}"
        check = {"expr": query, "eval_time": "30m", "exp_samples": [{"labels": "{}", "value": 1}]}
        cases.append({"input_series": [{"series": "spend_total", "values": values}], "promql_expr_test": [check]})
    promtool_test(tmp_path, cases)


class Traffic:
    """Does one of everything each time that it is played, and keeps its own accounts."""

    def __init__(self):
        self.usd, self.tokens, self.requests = Counter(), 0, 0
        self.costs = Counter()

    def play(self):
        cached = {"cache_read_input_tokens": 6000, "cache_creation_input_tokens": 1000}
        thinking = {"output_tokens_details": {"thinking_tokens": 40}}
        first = Reply(Call("search"), input_tokens=3000, output_tokens=100, usage=cached | thinking)
        together = [Call("search", {"page": 2}), Call("lookup")]
        with self._run("support", [Fail(529), first, together, Call("lookup"), "Done."], tenant="acme") as client:
            agent(client, self._handle, stream=True)
        with self._run(AWKWARD, [Call("lookup"), "Done."], tenant=AWKWARD) as client:
            agent(client, failing)
        with self._run("looper", [Call("job_status")], limits=Limits(turns=5)) as client:
            agent(client)
        never_read = [Reply(step, usage={"cache_creation_input_tokens": 5000}) for step in (Call("search"), "Done.")]
        with self._run("watched", never_read, limits=Limits(turns=1, on_limit="warn")) as client:
            agent(client)
        with self._run("support", [Reply(input_tokens=1000, output_tokens=100)]) as client:
            client.messages.create(**params(model="claude-unheard-of"))

    @staticmethod
    def _handle(block):
        if block.name != "search":
            return result(block)
        with otel_claude.tool_call(block):
            time.sleep(0.03)
        return result(block, "x" * 2000)

    @contextmanager
    def _run(self, name, script, **settings):
        fake = FakeClaude(script, headers=rate_limit(900))
        with suppress(LimitExceeded), otel_claude.run(name, **settings) as run:
            yield fake.client()
        self.usd[name] += run.usd
        self.costs.update(run.costs)
        self.tokens += fake.tokens
        self.requests += fake.request_count


class Viewer:
    """Asks what Grafana would."""

    def __init__(self, server, now):
        self.server, self.now, self.span = server, now, {"start": now - RANGE_SECONDS, "end": now}

    def run(self, target, at=None, **chosen):
        """(labels, values) for each series."""
        query = interpolate(target["expr"], chosen)
        if target.get("instant"):
            return [(labels, [value]) for labels, value in self.server.query(query, time=at or self.now)]
        found = self.server.api("query_range", query=query, step=STEP_SECONDS, **self.span)["result"]
        return [(one["metric"], [float(value) for _, value in one["values"]]) for one in found]

    def number(self, *place, **chosen):
        [(_, [value])] = self.run(PANELS[place]["targets"][0], **chosen)
        return value

    def lines(self, *place, reduce=lambda values: values[-1]):
        """By legend."""
        return {
            re.sub(r"{{(\w+)}}", lambda m, labels=labels: labels.get(m[1], ""), target["legendFormat"]): reduce(values)
            for target in PANELS[place]["targets"]
            for labels, values in self.run(target)
        }

    def areas(self, *place, per):
        """What each line of a pace adds up to."""
        return self.lines(*place, reduce=lambda paces: sum(paces) * STEP_SECONDS / per)

    def column(self, board, title, heading, by, **chosen):
        panel = PANELS[board, title]
        fields = {new: old for old, new in panel["transformations"][1]["options"]["renameByName"].items()}
        [target] = [one for one in panel["targets"] if fields[heading] in ("Value", f"Value #{one['refId']}")]
        rows = self.run(target, **chosen)
        assert all(labels.keys() <= set(fields.values()) for labels, _ in rows), "a column has no heading"
        return {labels.get(fields[by], ""): value for labels, [value] in rows}

    def options(self, variable):
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", interpolate(variable["query"], {})).groups()
        return {one[label] for one in self.server.api("series", **{"match[]": selector}) if label in one}


@pytest.mark.slow
def test_every_query_returns_the_known_traffic(tmp_path):
    """Real scrapes, played back half a minute apart, and the rules as they are shipped."""
    registry, traffic, scrapes = CollectorRegistry(), Traffic(), []
    began = int(time.time()) - 1500
    budgets = [Budget("tenants", usd=5, per="tenant", window="month"), Budget("all", tokens=10**6, window="total")]
    otel_claude.instrument(prometheus_registry=registry, budgets=budgets)
    ledger = {metric.prometheus_name for metric in table.METRICS if metric.from_ledger}

    def scrape(first_minute, last_minute):
        samples = [sample for family in registry.collect() for sample in family.samples]
        for at in range(began + 60 * first_minute, began + 60 * last_minute, 30):
            scrapes.append((at, {"job": "shop", "instance": "busy"}, samples))
            scrapes.append((at, {"job": "shop", "instance": "idle"}, [one for one in samples if one.name in ledger]))

    def scrape_inside_a_tool(block):
        with otel_claude.tool_call(block), FakeClaude().client().messages.create(**params(stream=True)):
            scrape(12, 18)
        return result(block)

    for minutes in ((0, 6), (6, 12)):  # the first scrape finds every series already above 0
        traffic.play()
        scrape(*minutes)
    acme, unnamed = otel_claude.balance("tenants", "acme"), otel_claude.balance("tenants")
    crowd_a_cap()
    with otel_claude.run("support"):
        agent(FakeClaude([Call("search"), "Done."]).client(), scrape_inside_a_tool)
    with replayed(tmp_path, scrapes) as server:
        viewer = Viewer(server, began + 11 * 60)
        check_cost(viewer, traffic)
        check_sources(viewer, traffic)
        check_tools(viewer)
        check_guard(viewer, traffic, acme, unnamed)
        viewer = Viewer(server, began + 16 * 60)
        check_what_is_in_flight(viewer, traffic)
        check_that_nothing_is_empty(viewer)


def check_what_is_in_flight(viewer, traffic):
    assert viewer.column("guard", "Calls in flight", "Calls", by="Model") == {MODEL: 1}
    assert viewer.column("guard", "Tools in flight", "Calls", by="Tool") == {"search": 1}
    assert viewer.lines("guard", "Runs in flight")["support"] >= 1
    assert viewer.lines("guard", "Rate limits left")[f"{MODEL} requests"] == 0.9
    spenders = viewer.column("guard", "Fastest spenders", "Spend", by="Tenant")
    assert spenders[AWKWARD] == pytest.approx(traffic.usd[AWKWARD])


def check_that_nothing_is_empty(viewer):
    for place, target in QUERIES:
        values = [value for _, some in viewer.run(target) for value in some]
        assert bool(values) != target.get("exemplar", False), (place, target["refId"])
        assert all(0 <= value < math.inf for value in values), (place, target["refId"])
        assert any(values) or re.search("budget_held|budget_refused|exemplars", target["expr"]), (
            place,
            target["refId"],
        )
        assert not viewer.run(target, job="another"), place
    offered = {one["name"]: viewer.options(one) for name in DASHBOARDS for one in monitoring.filters(name)}
    assert offered == {
        "job": {"shop"},
        "agent": {"support", "looper", "watched", "crowded", AWKWARD},
        "model": {MODEL, "claude-unheard-of"},
        "tool": {"search", "lookup", "job_status"},
        "budget": {"tenants", "all"},
    }


def check_cost(viewer, traffic):
    approx, spend = pytest.approx, traffic.usd.total()
    assumed = viewer.number("cost", "Spend", model="claude-unheard-of")
    assert viewer.number("cost", "Spend") == approx(spend)
    assert viewer.number("cost", "Spend", agent=AWKWARD) == approx(traffic.usd[AWKWARD])
    assert viewer.number("cost", "Hourly pace, last 5 min", at=viewer.now - 120) == approx(spend / 2 * 12)
    assert viewer.number("cost", "Mean cost of a run") == approx(spend / 10)
    assert viewer.number("cost", "Estimated or assumed") == approx(assumed / spend)
    assert viewer.number("cost", "Estimated or assumed", agent="looper") == 0
    assert viewer.number("cost", "Failed requests") == approx(2 / traffic.requests)
    assert viewer.column("cost", "Spend by agent", "Spend", by="Agent") == approx(dict(traffic.usd))
    assert viewer.column("cost", "Spend by tenant", "Spend", by="Tenant") == approx(
        {
            "acme": traffic.usd["support"] - assumed,
            AWKWARD: traffic.usd[AWKWARD],
            "(none)": traffic.usd["looper"] + traffic.usd["watched"] + assumed,
        }
    )
    for by in ("model", "agent", "tenant", "basis"):
        assert sum(viewer.areas("cost", f"Spend per hour by {by}", per=3600).values()) == approx(spend)
    tokens = viewer.areas("cost", "Tokens per minute by kind", per=60)
    assert tokens["input"] + tokens["output"] == approx(traffic.tokens)
    assert [tokens["cache read"], tokens["cache write"], tokens["thinking"]] == approx([12_000, 22_000, 80])
    assert viewer.number("cost", "Cache hit rate") == approx(12_000 / tokens["input"])
    assert viewer.lines("cost", "API errors", reduce=sum) == {"overloaded_error": 2}


def check_sources(viewer, traffic):
    approx, lost = pytest.approx, 2 * 5000 * (3.75 - 0.3) / 1e6
    by_tool = {source.removeprefix("tool:"): usd for source, usd in traffic.costs.items() if source.startswith("tool:")}
    assert viewer.column("cost", "Spend by source", "Spend", by="Source") == approx(dict(traffic.costs), rel=1e-4)
    assert viewer.column("tools", "Each tool", "Spend", by="Tool") == approx(by_tool, rel=1e-4)
    per_call = viewer.column("tools", "Each tool", "Spend a call", by="Tool")
    assert per_call["job_status"] == approx(by_tool["job_status"] / 10, rel=1e-4)
    assert list(viewer.lines("tools", "Costliest tool")) == [max(by_tool, key=by_tool.get)]
    assert viewer.column("cost", "Cache misses", "Lost", by="Cause") == approx({"unknown": lost})
    shares = viewer.lines("cost", "Share of spend lost to cache misses")
    assert shares == approx({"watched": lost / traffic.usd["watched"]})


def check_tools(viewer):
    def column(heading):
        return viewer.column("tools", "Each tool", heading, by="Tool")

    assert viewer.number("tools", "Tool calls") == 22
    assert viewer.number("tools", "Tool calls", tool="lookup", agent="support") == 4
    assert viewer.number("tools", "Failure rate") == pytest.approx(2 / 22)
    assert viewer.number("tools", "Timed exactly") == pytest.approx(4 / 22)
    assert column("Calls") == {"search": 6, "lookup": 6, "job_status": 10}
    assert column("Failure rate") == pytest.approx({"lookup": 2 / 6})
    assert viewer.lines("tools", "Most failing tool") == pytest.approx({"lookup": 2 / 6})
    assert viewer.lines("tools", "Turns in a run, P95")["looper"] == 5
    assert column("Mean result") == pytest.approx({"search": 8004 / 6, "lookup": 24 / 6, "job_status": 2})
    assert viewer.lines("tools", "Largest result") == {"search": 2000, "lookup": len("it broke"), "job_status": 2}
    slowest = max([seconds(one) for one in EXPORTER.get_finished_spans() if one.name == "execute_tool search"][:-1])
    p50, p99 = (viewer.column("tools", "Latency of each tool", name, by="Tool")["search"] for name in ("P50", "P99"))
    assert 0.025 < p50 < p99 == pytest.approx(slowest, rel=0.28)  # the width of a bucket
    by_timing = viewer.areas("tools", "Calls per minute by timing", per=60)
    assert by_timing == pytest.approx({"exact": 4, "inferred": 16, "all answered": 22})


def check_guard(viewer, traffic, acme, unnamed):
    fullest = max(unnamed.spent / 5, acme.spent / 5, traffic.tokens / 10**6)

    def column(heading, budget):
        return viewer.column("guard", "Budgets", heading, by="Key", budget=budget)

    assert column("Spent", "all") == {"": traffic.tokens}, "two workers report it, and it must count once"
    assert column("Limit", "all") == {"": 10**6}
    assert column("Used", "tenants")["acme"] == pytest.approx(acme.spent / 5)
    assert column("Resets", "tenants")[AWKWARD] == acme.resets_at.timestamp() * 1000
    assert viewer.number("guard", "Fullest budget") == pytest.approx(fullest)
    assert viewer.number("guard", "Budget store") == 1
    assert viewer.number("guard", "Stops") == viewer.number("guard", "Would have stopped") == 2
    assert viewer.number("guard", "Stops", agent="support") == 0
    assert viewer.lines("guard", "Stops by reason", reduce=sum) == {"turns": 2}
    assert viewer.column("guard", "What was stopped", "Stops", by="Agent") == {"looper": 2, "watched": 2}
    assert 0 < time.time() - viewer.column("guard", "What was stopped", "Latest", by="Agent")["looper"] / 1000 < 300
    findings = viewer.column("guard", "Findings and their fixes", "Runs", by="Fix")
    assert findings["stalling"] == 2
    assert viewer.number("guard", "Findings") == sum(findings.values())


@pytest.mark.slow
def test_the_panels_lead_to_real_traces(tmp_path):
    """Tempo cannot be run, so of a TraceQL query this shows only that some span has all that it names."""
    port = free_port()
    otel_claude.instrument(prometheus_port=port)
    Traffic().play()
    spans = EXPORTER.get_finished_spans()
    with prometheus(tmp_path, [("shop", port)]) as server:
        server.wait_for_scrapes()
        for place, target in QUERIES:
            if target.get("exemplar"):
                found = server.api("query_exemplars", query=interpolate(target["expr"], {}))
                ids = {int(exemplar["labels"]["trace_id"], 16) for one in found for exemplar in one["exemplars"]}
                assert ids and ids <= {span.context.trace_id for span in spans}, place
    for place in (("tools", "Failed tool calls"), ("guard", "Stopped runs")):
        named = set(re.findall(r"span\.([\w.]+)", PANELS[place]["targets"][0]["query"]))
        assert named and any(named <= span.attributes.keys() for span in spans), place
