"""A week of made-up metrics from 8 workers, 200 tenants and 30 tools, with their rollups, as Prometheus blocks."""

import itertools
import random
from collections import Counter

from dashboards import recording
from dashboards.promql import PEAKS, Series
from otel_claude.telemetry import table

from .tsdb import write_block

DAY, DAYS, SCRAPE = 86_400, 7, 15
JOB, WORKERS = "shop", [f"worker-{n}" for n in range(8)]
AGENTS = ["support", "research", "triage"]
VALUES = {
    table.TENANT: [f"tenant-{n}" for n in range(200)],
    table.TOOL: [f"tool_{n}" for n in range(30)],
    table.AGENT: AGENTS,
    table.REQUEST_MODEL: ["claude-sonnet-4-6", "claude-haiku-5-5"],
    table.ERROR: ["", "timeout"],
    table.TIMING: ["exact"],
    "key": [f"tenant-{n}" for n in range(100)],  # a process reports only the fullest
    "basis": ["list", "estimated"],
    "outcome": ["ok", "error", "unanswered"],
    "action": ["raise", "warn"],
    "reason": ["turns", "usd", "budget"],
}


def label_sets(metric):
    """Every combination, but each tool and each tenant keeps to one agent, and a model answers as itself."""
    owned = next((label for label in (table.TOOL, table.TENANT) if label in metric.labels), None)
    free = [label for label in metric.labels if label != table.RESPONSE_MODEL and not (owned and label == table.AGENT)]
    for values in itertools.product(*(VALUES.get(label, ["one"]) for label in free)):
        labels = dict(zip(free, values, strict=True))
        if owned and table.AGENT in metric.labels:
            labels[table.AGENT] = AGENTS[VALUES[owned].index(labels[owned]) % len(AGENTS)]
        if table.RESPONSE_MODEL in metric.labels:
            labels[table.RESPONSE_MODEL] = labels.get(table.REQUEST_MODEL, "claude-sonnet-4-6")
        yield {table.prometheus_label(label): value for label, value in labels.items() if value} | {"job": JOB}


def rolled_up(series, labels):
    kept = {label: labels[series.raw.spelt(label)] for label in series.labels if series.raw.spelt(label) in labels}
    return kept | {"__name__": series.name}


def all_series():
    """Each series' labels, and its curve: a kind, the seconds between samples, and a multiple of the common traffic."""
    raw, summed = [], Counter()
    for series in recording.counters():
        bounds = [*map(str, series.metric.buckets), "+Inf"] if series.suffix == "_bucket" else [None]
        for labels, (at, bound) in itertools.product(label_sets(series.metric), enumerate(bounds, 1)):
            labels = labels | ({"le": bound} if bound else {}) | {"__name__": series.raw.name}
            scale = 6 * at // len(bounds) if bound else 6 if series.suffix == "_count" else 0.0123
            raw += [(labels | {"instance": one}, ("total", SCRAPE, scale)) for one in WORKERS]
            summed[tuple(rolled_up(series, labels).items()), 60 * series.minutes] += scale * len(WORKERS)
    recorded = [(dict(labels), ("growth", seconds, scale)) for (labels, seconds), scale in summed.items()]
    for metric in (metric for metric in table.METRICS if metric.kind == "gauge"):
        for labels in label_sets(metric):
            named = labels | {"__name__": metric.prometheus_name}
            raw += [(named | {"instance": one}, ("total", SCRAPE, 0.0123)) for one in WORKERS]
            if metric in PEAKS:
                recorded.append((rolled_up(Series(metric), labels), ("total", 60, 0.0123)))
            if metric is table.BUDGET_SPENT:
                recorded.append((labels | {"__name__": recording.BUDGET_USED}, ("total", 60, 0.0123)))
    return raw, recorded


def backfill(folder, end):
    """Write a block for each day until `end`, and one more. Returns the numbers of raw and of recorded series."""
    start, (raw, recorded), dice = end - (DAYS + 1) * DAY, all_series(), random.Random(0)
    times = range(start - 600, end + 1, SCRAPE)
    traffic = dict(zip(times, itertools.accumulate(dice.randrange(3) for _ in times), strict=True))

    def samples(kind, seconds, scale, day):
        if kind == "total":
            return [(1000 * time, scale * traffic[time]) for time in day[::seconds]]
        ends = {time: time - recording.DELAY_SECONDS for time in day[::seconds]}
        # No rule runs on the very second.
        return [(1000 * time + 1, scale * (traffic[end] - traffic[end - seconds])) for time, end in ends.items()]

    for number in range(DAYS + 1):
        day = range(start + number * DAY, start + (number + 1) * DAY)
        curves = {key: samples(*key, day) for key in {key for _, key in raw + recorded}}
        write_block(folder, number, curves, raw + recorded)
    return len(raw), len(recorded)
