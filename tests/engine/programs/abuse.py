"""Abuse the library in FOLDER for SECONDS, and weigh its memory over at least REQUESTS.

Then print what happened, what is left open and what each tenant was charged.
"""

import asyncio
import contextlib
import gc
import json
import logging
import mmap
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import otel_claude
from otel_claude.engine.conversations import Recent, index
from otel_claude.observers import cache, findings
from otel_claude.runs import tracker
from otel_claude.telemetry.meter import Buckets
from otel_claude.testing import FakeClaude
from tests.engine.soak.api import CLEAN, COMMAND, ROUGH, TENANTS, TIGHT, TOGGLED, Tally, fake_for
from tests.engine.soak.clients import AsyncClients, Clients
from tests.engine.soak.commands import Command, top
from tests.engine.soak.shift import Shift
from tests.engine.soak.troubles import BUDGETS, Troubles
from tests.engine.soak.workers import MUST_HAPPEN, USERS, Task, Thread, compete
from tests.servers import RedisServer
from tests.support import eventually, free_port, params

FEWEST_REQUESTS = 30
MOST_EXTRA_SECONDS = 240
REQUESTS_BETWEEN_WEIGHINGS = 500


class Census(SpanProcessor):
    def __init__(self):
        self.open = {}

    def on_start(self, span, parent_context=None):
        self.open[span.context.span_id] = span.name

    def on_end(self, span):
        self.open.pop(span.context.span_id, None)


class Faults(logging.Handler):
    """The faults that the library kept from its callers."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.logged = []

    def emit(self, record):
        if "cut off from their store" not in record.msg:
            self.logged.append(record.getMessage())


def resident_megabytes():
    """0 where there is no /proc."""
    pages = Path("/proc/self/statm")
    return round(int(pages.read_text().split()[1]) * mmap.PAGESIZE / 2**20, 1) if pages.exists() else 0


def shrink_tables():
    """A table that is still filling looks like a leak, and at their real sizes these would take an hour to fill."""
    with tracker.tracker.lock:
        index.counted_elsewhere = Recent(100)
        index.answered_tools = Recent(100)
        index.points = Recent(100)


def drop_exemplars():
    """A histogram keeps one for each bucket, and the rare buckets go on getting their first."""
    for one in gc.get_objects():
        if type(one) is Buckets:
            one._latest.clear()


def drop_cancelled_timers():
    """Each keeps its task's run alive. An event loop drops them only once it has over a hundred."""

    async def cancel_many():
        for _ in range(1000):
            asyncio.get_running_loop().call_later(3600, int).cancel()
        await asyncio.sleep(0.01)

    for one in gc.get_objects():
        if issubclass(type(one), asyncio.BaseEventLoop) and one.is_running():
            asyncio.run_coroutine_threadsafe(cancel_many(), one).result(60)


class Soak:
    def __init__(self, folder, stack):
        self.tally, self.memory, self.began = Tally(), [], time.monotonic()
        self.redis = stack.enter_context(RedisServer(folder, "--appendfsync", "always"))
        self.fakes = {tenant: fake_for(tenant, self.tally) for tenant in TENANTS}
        self.urls = {tenant: stack.enter_context(fake.serve()) for tenant, fake in self.fakes.items()}
        self.troubles = Troubles(self.redis, Clients(self.urls[ROUGH]).sdk)
        self.troubles.instrument()
        self.command = Command(Path(folder), stack, self.urls[COMMAND], self.redis.url, BUDGETS)

    @contextlib.contextmanager
    def traffic(self, tenants):
        """Two threads and two tasks for each tenant but the tight one, and a thread for the command."""
        shift = self._shift = Shift()
        threads = [Thread(n, one, Clients(self.urls[one]), self.tally) for n, one in enumerate(tenants * 2)]

        async def in_loop():
            async with contextlib.AsyncExitStack() as stack, asyncio.TaskGroup() as group:
                clients = {one: await AsyncClients.open(self.urls[one], stack) for one in tenants}
                tasks = [Task(-n, one, clients[one], self.tally) for n, one in enumerate(tenants * 2, 1)]
                for task in tasks:
                    if task.tenant != TIGHT:
                        group.create_task(shift.repeat_async(task.do_a_job))
                if TIGHT in tenants:
                    at = tenants.index(TIGHT)
                    group.create_task(shift.repeat_async(partial(compete, threads[at], tasks[at]), rest=3))

        with ThreadPoolExecutor(len(threads) + 2) as pool:
            self.jobs = [pool.submit(shift.repeat, thread.do_a_job) for thread in threads if thread.tenant != TIGHT]
            self.jobs.append(pool.submit(asyncio.run, in_loop()))
            program = Thread(COMMAND, COMMAND, None, self.tally)
            self.jobs.append(pool.submit(shift.repeat, partial(program.loop_through_command, self.command.url)))
            try:
                yield
            finally:
                shift.is_over = True
            for job in self.jobs:
                job.result(60)

    def phase(self, troubles, seconds, is_done=lambda: True):
        """A busy machine gets more time, so that the phase still does its work."""
        until = time.monotonic() + seconds
        while not any(job.done() for job in self.jobs):
            for trouble in troubles:
                time.sleep(0.1)
                trouble()
                self.tally.add(trouble.__name__)
            if time.monotonic() > until + (0 if is_done() else MOST_EXTRA_SECONDS):
                return

    def weigh(self):
        """With no call in flight and no charge unwritten, since those come and go, and would drown a leak."""
        if self.requests_since_instrument() < len(self.memory) * REQUESTS_BETWEEN_WEIGHINGS:
            return
        with self._shift.rest():
            self.is_settled()
            trace.get_tracer_provider().force_flush()
            drop_exemplars()
            drop_cancelled_timers()
            sys._clear_type_cache()  # it keeps the names that were looked up, and botocore makes new ones all the time
            gc.collect()
            sample = {"seconds": round(time.monotonic() - self.began), "requests": self.requests_since_instrument()}
            self.memory.append(sample | {"blocks": sys.getallocatedblocks(), "MB": resident_megabytes()})

    def requests(self, *tenants):
        return sum(self.fakes[tenant].request_count for tenant in tenants)

    def requests_since_instrument(self):
        return self.requests(CLEAN, TIGHT, ROUGH) - self._requests_before

    def happened(self):
        return {"repeats": self.troubles.seen.total("otel_claude_hold_repeats_total"), **self.tally.read()}

    def has_seen_everything(self):
        return all(map(self.happened().get, MUST_HAPPEN))

    def run(self, seconds, fewest_weighed):
        do = self.troubles
        steering = [do.pause, do.set_limit, do.stop_a_runaway, do.stop_a_runaway_behind_a_gateway]
        with self.traffic([CLEAN, TIGHT, ROUGH]):
            # No fork comes until every path has been taken, since no thread may be in the middle of an import then.
            self.phase([do.collect, do.pause, do.set_limit], 0, self.has_seen_everything)
            self.phase([do.collect, do.instrument, do.restart_redis, do.fork, *steering], seconds * 0.25)
            # Without `instrument()`, which would hide a leak in whatever it replaces.
            self._requests_before = self.requests(CLEAN, TIGHT, ROUGH)
            shrink_tables()
            steady = [self.weigh, do.restart_redis, *steering]
            self.phase(steady, seconds * 0.65, lambda: self.requests_since_instrument() >= fewest_weighed)
        with self.traffic([TOGGLED]):
            self.phase([do.collect, do.toggle], seconds * 0.1, lambda: self.requests(TOGGLED) >= FEWEST_REQUESTS)

    def is_settled(self):
        gc.collect()
        otel_claude.flush(timeout=0.1)  # the collector is dead, so a flush always takes its whole time
        return not any(otel_claude.balance("tenant", tenant).held for tenant in TENANTS)

    def account(self, tenant):
        fake, balance = self.fakes[tenant], otel_claude.balance("tenant", tenant)
        users = {user: otel_claude.balance("user", (tenant, user)) for user in USERS}
        rows = otel_claude.spend(since="2d", by=("tenant", "user", "service_tier", "fee"))
        return {
            "requests": fake.request_count,
            "bill": fake.usd,
            "spent": balance.spent,
            "held": balance.held + sum(one.held for one in users.values()),
            "estimated": balance.estimated,
            "users": {user: one.spent for user, one in users.items()},
            "history": [row for row in rows if row["tenant"] == tenant],
            "metrics": {basis: self.troubles.seen.cost(tenant=tenant, basis=basis) for basis in ("list", "estimated")},
        }


def abuse(folder, seconds, fewest_weighed):
    # A reply that asks for tools may never reach its caller, and its run then waits ten minutes for their results.
    tracker.IDLE_SECONDS = 1
    cache._MOST_BLOCKS, findings._MOST_SENDERS = 10_000, 100  # see shrink_tables()
    census, provider = Census(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(census)
    dead = OTLPSpanExporter(f"http://127.0.0.1:{free_port()}", timeout=0.1)
    # A long queue would fill and empty, and blur the weighing.
    provider.add_span_processor(BatchSpanProcessor(dead, max_queue_size=32, max_export_batch_size=32))
    trace.set_tracer_provider(provider)
    logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
    logging.getLogger("otel_claude").addHandler(faults := Faults())
    FakeClaude().client().messages.create(**params())  # what a forked child will need is imported now
    with contextlib.ExitStack() as stack:
        soak = Soak(folder, stack)
        soak.run(seconds, fewest_weighed)
        figures = {"otel-claude run": soak.command.stop()}
        with contextlib.suppress(AssertionError):  # the figures will show what is left
            eventually(lambda: soak.is_settled() and not census.open and not top(soak.redis.url), timeout=30)
        figures |= {"open spans": list(census.open.values()), "faults": faults.logged, "top": top(soak.redis.url)}
        figures |= {"happened": soak.happened(), "memory": soak.memory}
        return figures | {tenant: soak.account(tenant) for tenant in TENANTS}


print(json.dumps(abuse(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))))
