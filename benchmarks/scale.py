"""What we add to other kinds of work, at a usual size and at ten times that. Nothing may grow faster than its input."""

import argparse
import gc
import statistics
import tempfile
import time
from contextlib import contextmanager
from datetime import date, timedelta
from functools import partial
from pathlib import Path

from prometheus_client import CollectorRegistry, generate_latest
from typer.testing import CliRunner

import otel_claude
from otel_claude import Budget, cli
from tests.servers import RedisServer

from . import contenders, features, method, workloads
from .contenders import OUT_OF_REACH, budgeted, scraped

# Each of these makes the contender for a row, from an empty folder and the size.


def plainly(folder, size):
    return scraped


def on_sqlite(folder, size):
    return budgeted(f"sqlite://{folder}/ledger.db")


def recorded(folder, size):
    return partial(scraped, record=f"{folder}/runs.jsonl")


def near_a_budget(folder, size, **settings):
    """Six of the worst case of `features.LONG_REQUEST` fit."""
    budgets = [Budget("session", usd=2, per="session")]
    return partial(scraped, store=f"sqlite://{folder}/ledger.db", budgets=budgets, **settings)


def with_budgets(folder, count):
    budgets = [Budget(f"budget {number}", usd=OUT_OF_REACH, per="tenant") for number in range(count)]
    return partial(scraped, store=f"sqlite://{folder}/ledger.db", budgets=budgets)


def with_pauses(folder, count):
    ours = on_sqlite(folder, count)
    with ours():
        for number in range(count):
            otel_claude.pause(tenant=number)
    return ours


def one_result(megabytes):
    return workloads.tool_turn(calls=1, content=workloads.SENTENCE * 5200 * megabytes)


def paired(make, ours, seconds):
    return method.compare(make, {"ours": ours}, seconds)[1]["ours"][0]


def once(work):
    gc.collect()
    return method.cpu_per_call(work, 1, warm_up=0)


def whole(make, ours, seconds):
    """For jobs that are too long to repeat often. The garbage collections that they bring about count too."""
    added, give_up = [], time.process_time() + seconds
    while not added or time.process_time() < give_up:
        bare = once(make())
        with ours():
            added.append(once(make()) - bare)
    return statistics.median(added)


ADDED = [
    ("streamed tool input, deltas", 500, lambda size: workloads.stream(deltas=size, tool_input=True), plainly, paired),
    ("growing hold, deltas", 500, features.growing_stream, near_a_budget, paired),
    ("growing hold, async, deltas", 500, partial(features.growing_stream, is_async=True), near_a_budget, paired),
    ("Chat stream, deltas", 500, features.chat_stream, plainly, paired),
    ("Responses stream, deltas", 500, features.responses_stream, plainly, paired),
    ("Converse stream, deltas", 500, features.converse_stream, plainly, paired),
    ("cached history, messages", 200, features.cached_history, plainly, paired),
    ("Chat history, messages", 200, features.chat_history, plainly, paired),
    ("Converse history, messages", 200, features.converse_history, plainly, paired),
    ("tool definitions", 30, features.definitions, plainly, paired),
    ("one tool result, MB", 1, one_result, plainly, paired),
    ("three JSON results, KB each", 100, features.json_results, plainly, paired),
    ("images of 500 KB", 2, features.images, plainly, paired),
    ("parallel calls", 100, lambda size: workloads.tool_turn(calls=size), plainly, paired),
    ("run_tools, calls", 10, features.dispatched, plainly, paired),
    ("tool_runner, turns", 3, features.runner, plainly, paired),
    ("nudged loop, nudges", 10, features.nudged_loop, plainly, paired),
    ("run record, turns", 10, features.block_of_turns, recorded, paired),
    ("labels", 1, features.labelled, on_sqlite, paired),
    ("budgets", 1, lambda _: features.labelled(0), with_budgets, paired),
    ("pauses in force", 100, lambda _: features.labelled(0), with_pauses, paired),
    ("batch, requests", 1000, partial(features.batch, reads_results=False), on_sqlite, whole),
    ("batch and its results, requests", 1000, partial(features.batch, reads_results=True), on_sqlite, whole),
    ("waiters near a budget", 200, features.waiters, partial(near_a_budget, holds="worst_case"), whole),
    ("concurrent loops", 500, features.concurrent_loops, plainly, whole),
    ("tenants with a budget each", 500, features.tenants, on_sqlite, whole),
]


@contextmanager
def collection(tools, is_scrape):
    """Gives a function that collects the metrics, once each of that many tools has been called."""
    registry = CollectorRegistry()
    with contenders.ours(**{"prometheus_registry": registry} if is_scrape else {}):
        features.dispatched(tools)(2)
        yield partial(generate_latest, registry) if is_scrape else method.READER.get_metrics_data


@contextmanager
def commands(tenants, on_redis):
    """Gives a function that runs `budgets` and `spend`, on a store in which each of that many tenants has spent."""
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder, "--appendonly", "no") as redis:
        url = redis.url if on_redis else f"sqlite://{folder}/ledger.db"
        with budgeted(url)():
            for tenant in range(tenants):
                with otel_claude.run(tenant=tenant):
                    otel_claude.charge(0.01, "search")

        def run():
            for command in ("budgets", "spend"):
                output = CliRunner().invoke(cli.app, [command, "--store", url, "--json"]).stdout
                assert output.count("\n") >= tenants

        yield run


@contextmanager
def reconciling(rows):
    """Gives a function that sets a cost file of that many rows, over the last month, beside a small ledger."""
    days = [date.today() - timedelta(days=ago) for ago in range(31)]
    lines = [f"{days[row % 31]},Claude Sonnet 4.6,key {row // 31},0.04\n" for row in range(rows)]
    with tempfile.TemporaryDirectory() as folder:
        url, costs = f"sqlite://{folder}/ledger.db", Path(folder, "costs.csv")
        costs.write_text("".join(["usage_date_utc,model,api_key,cost_usd\n", *lines]))
        with budgeted(url)():
            workloads.plain_call()(1)

        def run():
            assert "gap_usd" in CliRunner().invoke(cli.app, ["reconcile", str(costs), "--store", url, "--json"]).stdout

        yield run


OWN = [
    ("reconcile, rows", 10_000, reconciling),
    ("scrape, tools", 20, partial(collection, is_scrape=True)),
    ("OpenTelemetry collection, tools", 20, partial(collection, is_scrape=False)),
    ("budgets and spend, SQLite, tenants", 500, partial(commands, on_redis=False)),
    ("budgets and spend, Redis, tenants", 500, partial(commands, on_redis=True)),
]


def added(make, contender, measure, seconds, size):
    with tempfile.TemporaryDirectory() as folder:
        return measure(partial(make, size), contender(folder, size), seconds)


def own(prepared, size):
    with prepared(size) as job:
        return statistics.median(method.cpu_per_call(workloads.repeated(job), 1, warm_up=0) for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="of CPU at least, for each row and size")
    parser.add_argument("--times", type=int, default=1, help="multiplies every size")
    parser.add_argument("only", nargs="*", help="words from the names of rows")
    options = parser.parse_args()
    method.set_up()
    rows = [(name, size, partial(added, *how, options.seconds)) for name, size, *how in ADDED]
    rows += [(name, size, partial(own, prepared)) for name, size, prepared in OWN]
    print(f"{'The CPU that we add':<38}{'size':>7}{'ms':>10}{'at ten times':>14}")
    for name, size, cost in rows:
        if not options.only or any(word in name for word in options.only):
            size *= options.times
            usual, large = cost(size) / 1000, cost(size * 10) / 1000
            print(f"{name:<38}{size:>7,}{usual:>10,.2f}{large:>14,.2f}{large / usual:>7.1f}x", flush=True)


if __name__ == "__main__":
    main()
