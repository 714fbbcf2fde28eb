"""What `otel-claude top` costs its reader and each worker, with 50 workers and 5,000 runs in flight on Redis.

The runs are real, and wait in a tool. One process has them all, and stores their rows as 50 workers' lists.
Run it as `python -m benchmarks.top`.
"""

import asyncio
import resource
import subprocess
import sys
import tempfile
import time
import zlib

import msgspec

import otel_claude
from otel_claude import live
from otel_claude.ledger.stores import open_store
from otel_claude.testing import Call, FakeClaude
from tests.servers import RedisServer
from tests.support import TOOLS, params

WORKERS, EACH = 50, 100


async def stay(client, number, has_asked):
    async with otel_claude.run(f"agent-{number % 7}", tenant=f"tenant-{number}", labels={"user": number}):
        await client.messages.create(**params(tools=TOOLS))
        has_asked.set()
        await asyncio.Event().wait()


def time_a_write(runs):
    live.EVERY_SECONDS, began = 0, time.thread_time()
    live.writer.tick()
    live.EVERY_SECONDS = float("inf")
    print(f"A worker writes its list of {runs:,} runs in {(time.thread_time() - began) * 1000:.1f} ms of CPU")


async def main(url):
    otel_claude.instrument(store=url)
    live.EVERY_SECONDS = float("inf")
    client, tasks = FakeClaude(Call("search"), keep_requests=False).async_client(), []
    for number in range(1, WORKERS * EACH + 1):
        tasks.append(asyncio.create_task(stay(client, number, has_asked := asyncio.Event())))
        await has_asked.wait()
        if number in (EACH, WORKERS * EACH):
            time_a_write(number)
    store = open_store(url)
    rows = live.read(store, {}).runs
    live.writer.withdraw()
    for worker in range(WORKERS):
        own = [msgspec.structs.replace(row, worker=f"host:{worker}") for row in rows[worker::WORKERS]]
        store.keep_listing(str(worker), listing := zlib.compress(msgspec.json.encode(live.Listing(own)), 1), 60)
    print(f"A list of {EACH} runs takes {len(listing):,} bytes")
    for options in (["--version"], ["top", "--store", url], ["top", "--store", url, "--json"]):
        began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([sys.executable, "-m", "otel_claude", *options], check=True, capture_output=True)
        after, seconds = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter() - began
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        print(f"otel-claude {' '.join(options).replace(url, 'URL')}: {seconds:.2f} s, with {cpu:.2f} s of CPU")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        asyncio.run(main(server.url))
        otel_claude.uninstrument()
