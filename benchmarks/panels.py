"""How long each of the dashboards' panels takes on a real Prometheus that holds a week of a fleet's metrics.

A panel's figure is Prometheus's CPU time for all its queries, one after another.
"""

import re
import tempfile
import time
from functools import partial
from pathlib import Path

from dashboards import recording
from dashboards.promql import BUCKET_MINUTES, MINUTES
from tests.monitoring import DASHBOARDS, Prometheus, fetch, interpolate, program, server

from . import fleet

RANGES = {"30 minutes": 1800, "24 hours": 86_400, "7 days": 604_800}
GRAFANA_STEPS = (60, 120, 300, 600, 900, 1200, 1800, 3600, 7200, 10_800)
PATIENCE_SECONDS = 20


def cpu_seconds(prometheus, work, *arguments):
    def used():
        return float(re.search(r"^process_cpu_seconds_total (.*)", fetch(f"{prometheus.url}/metrics"), re.M)[1])

    before = used()
    try:
        work(*arguments)
    except TimeoutError:
        return float("inf")
    except AssertionError as error:
        if "timed out" not in str(error) and "too many samples" not in str(error):
            raise
        return float("inf")
    return used() - before


def load_panel(prometheus, panel, end, seconds):
    wanted = max(seconds / panel.get("maxDataPoints", 1), 60 * int(panel.get("interval", "1m")[:-1]))
    step = min(GRAFANA_STEPS, key=lambda step: abs(step - wanted))
    for target in (target for target in panel["targets"] if "expr" in target):
        query, span = interpolate(target["expr"], {}, seconds, step), {"start": end - seconds, "end": end}
        if target.get("instant"):
            prometheus.api("query", query=query, time=end)
        else:
            found = prometheus.api("query_range", query=query, step=step, **span)
            assert found["result"] or target.get("exemplar"), f"{panel['title']} is empty"


def time_dashboards(prometheus, end):
    for title, seconds in RANGES.items():
        times = {}
        for name, dashboard in DASHBOARDS.items():
            for panel in (panel for panel in dashboard["panels"] if panel["type"] != "row"):
                times[f"{name}: {panel['title']}"] = cpu_seconds(
                    prometheus, load_panel, prometheus, panel, end, seconds
                )
        over = sum(took > 2 for took in times.values())
        print(f"{title}: {sum(times.values()):.1f} s in all, {over} of {len(times)} panels over 2 s")
        for name in sorted(times, key=times.get, reverse=True)[:8]:
            print(f"  {times[name]:6.2f} s  {name}", flush=True)


def time_rules(prometheus, end):
    """Also shows that the backfilled rollups of counters are what the rules would have recorded."""
    ask = partial(prometheus.query, time=end)
    took = sum(cpu_seconds(prometheus, ask, one) for one in recording.for_alerts().values())
    print(f"The alerts' recording rules: {took:.1f} s each time")
    for minutes in (MINUTES, BUCKET_MINUTES):
        at, results = end - 60 * minutes + 0.001, {}

        def evaluate(minutes=minutes, at=at, results=results):
            for name, expression in recording.rollups(minutes).items():
                results[name] = prometheus.query(expression, time=at)

        print(f"The {minutes}-minute rollups: {cpu_seconds(prometheus, evaluate):.1f} s each time")
        for name, result in results.items():
            stored = prometheus.query(name, time=at)
            totals = [sum(value for _, value in one) for one in (result, stored)]
            assert len(result) == len(stored), name
            assert ":max" in name or abs(totals[0] - totals[1]) <= 1e-6 * totals[0], name


def main():
    end = int(time.time()) // 3600 * 3600
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print("\nDashboards, on {:,} raw series and {:,} recorded ones".format(*fleet.backfill(folder / "data", end)))
        (folder / "empty.yml").touch()
        options = [f"--config.file={folder}/empty.yml", f"--storage.tsdb.path={folder}/data"]
        options += ["--storage.tsdb.max-block-duration=2h", f"--query.timeout={PATIENCE_SECONDS}s"]  # no compaction
        with server([program("prometheus"), *options], folder) as address:
            time_rules(Prometheus(address), end)
            time_dashboards(Prometheus(address), end)


if __name__ == "__main__":
    main()
