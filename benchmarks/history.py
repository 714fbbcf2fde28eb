"""A month's CSV from a store with 10,000 tenants and 90 days of history, and what it does to calls meanwhile.

With --zones, history is kept in two more zones, and every tenant spends in each part of each of 33 days.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import otel_claude
from otel_claude.ledger import history
from otel_claude.ledger.stores import open_store
from otel_claude.ledger.stores.base import DAY, Charge, Sums
from otel_claude.ledger.zones import Zones
from otel_claude.testing import FakeClaude
from tests.servers import RedisServer

from .workloads import REQUEST

ZONES = ["America/Los_Angeles", "Asia/Kolkata"] if "--zones" in sys.argv else []
TENANTS, DAYS, HOURS = 10_000, 33 if ZONES else 90, (3, 12, 20) if ZONES else (12,)
A_TENANTS_DAY = Sums(1_234_567_890, 0, 85, 41_000, 1_530_000, 92_000, 0, 23_000, 0)


def fill(url):
    """Every tenant uses one agent and one model on every day."""
    store, numbers = open_store(url), itertools.count(1)
    zones, today = Zones(ZONES).shared_with(store), time.time() // DAY * DAY
    labels = [history.members({"agent": "support", "tenant": f"tenant-{number:05}"}) for number in range(TENANTS)]
    for day, hour, start in itertools.product(range(DAYS), HOURS, range(0, TENANTS, 1000)):
        at = today - (DAYS - day) * DAY + hour * 3600
        sums = A_TENANTS_DAY._replace(nano=10**9 + (start * day) % 999_983)
        entries = [history.entry(one, REQUEST["model"], sums, at) for one in labels[start : start + 1000]]
        store.settle("benchmark", [Charge(next(numbers), "", [], list(map(zones.placed, entries)))])
        store.check()  # which forgets the minutes, as time would have
    store.close()


def call_times(client, goes_on):
    """In ms, at about a hundred calls a second."""
    times = []
    while goes_on():
        began = time.perf_counter()
        with otel_claude.run(tenant=len(times)):
            client.messages.create(**REQUEST)
        times.append((time.perf_counter() - began) * 1000)
        time.sleep(0.01)
    return times


def cpu_of_children():
    return os.times().children_user + os.times().children_system


def spread(times):
    return f"{statistics.median(times):.1f} / {max(times):.0f}"


def measure(name, url, size):
    fill(url)
    megabytes = size() / 1e6
    otel_claude.instrument(budgets=[otel_claude.Budget("day", usd=100, per="tenant")], store=url)
    client, calls = FakeClaude(keep_requests=False).client(), itertools.count()
    quiet = call_times(client, lambda: next(calls) < 220)[20:]
    seconds, busy = [], []
    for by in ("tenant,model", "tenant,day"):
        command = [sys.executable, "-m", "otel_claude", "spend", "--store", url, "--since", "31d", "--by", by, "--csv"]
        command += ["--timezone", ZONES[0]] if ZONES else []
        with tempfile.TemporaryFile() as output:
            began, used = time.perf_counter(), cpu_of_children()
            process = subprocess.Popen(command, stdout=output)
            busy += call_times(client, lambda process=process: process.poll() is None)
            seconds.append(f"{time.perf_counter() - began:.1f} ({cpu_of_children() - used:.1f})")
            output.seek(0)
            assert sum(1 for _ in output) > TENANTS * (30 if "day" in by else 1)
    otel_claude.uninstrument()
    print(f"| {name} | {megabytes:.0f} | {seconds[0]} | {seconds[1]} | {spread(quiet)} | {spread(busy)} |")


def main():
    print("| Store | Size, MB | By tenant, s (CPU) | By tenant and day, s (CPU) | A call, ms | A call meanwhile, ms |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ledger.db")
        measure("SQLite", f"sqlite://{path}", lambda: path.stat().st_size)
        with RedisServer(folder, "--appendonly", "no") as redis:
            measure("Redis", redis.url, lambda: redis.client.info("memory")["used_memory"])


if __name__ == "__main__":
    main()
