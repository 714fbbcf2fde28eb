"""The application: threads and tasks that do one job after another, and tally what came of each."""

import asyncio
import contextlib
import random
from functools import partial

import otel_claude
from otel_claude import LimitExceeded, Limits, StoreError
from tests.clients.agents import Messages
from tests.support import TOOLS, answer, params

from . import commands
from .api import CLEAN, COMMAND, ESSAY, ROUGH, TIGHT, TOGGLED
from .clients import FAILURES

USERS = ("ann", "bob", "cat", "dan")
FEE, REFUND = 0.002, 0.0015
LONG = 128_000
_CREDIT = 0.6
"""Enough for three of the long streams to begin, and not for three to finish."""
_CLIENTS = ("anthropic", "async anthropic", "httpx", "async httpx", "boto3", "aiobotocore", "gateway", "command")
MUST_HAPPEN = (
    *(f"{client}, {how}" for client in _CLIENTS for how in ("plain", "streamed")),
    *("holds seen to grow", "long streams cut", "long streams read to their usage", "repeats"),
    *("batches read twice", "async batches read twice", f"fees of {CLEAN}", "rounds dispatched"),
    *("stopped by paused", "stopped by user", "stopped by tenant", "failed", "streams dropped", "runs cancelled"),
    *(f"refunds of {CLEAN}", f"refunds of {ROUGH}", "gateways closed on a stream"),
)


def search(n):
    return n


class Worker:
    """What threads and tasks have in common."""

    def __init__(self, seed, tenant, clients, tally):
        self.dice, self.tenant, self.clients, self.tally = random.Random(seed), tenant, clients, tally

    def block(self, usd=None):
        limits = Limits(usd=usd or self.dice.choice([0.05, 5]), turns=6)
        return otel_claude.run(self.tenant, tenant=self.tenant, labels={"user": self.dice.choice(USERS)}, limits=limits)

    @contextlib.contextmanager
    def outcome(self):
        try:
            yield
        except LimitExceeded as stop:
            self.tally.add(f"stopped by {stop.budget or stop.reason}")
        except FAILURES:
            self.tally.add("failed")

    def sender(self):
        name = self.dice.choice(list(self.clients.senders))
        return name, *self.clients.senders[name]

    def next_request(self, form, messages):
        return form.request(messages, self.dice.choice([4000, LONG])), self.dice.random() < 0.5

    def note_reply(self, name, form, reply, stream):
        """What to add to the history."""
        self.tally.add(f"{name}, {'streamed' if stream else 'plain'}")
        if self.tenant not in (TOGGLED, COMMAND) and self.dice.random() < 0.1:
            otel_claude.charge(FEE, "ocr")
            self.tally.add(f"fees of {self.tenant}")
            if self.dice.random() < 0.5:
                otel_claude.charge(-REFUND, "refund")
                self.tally.add(f"refunds of {self.tenant}")
        return form.answer(reply, failed=False)

    def essay(self, form):
        """Under this cap its share is 11,000 tokens, which the reply reaches."""
        text = [{"text": ESSAY}] if isinstance(form.opening()[0]["content"], list) else ESSAY
        return self.block(usd=0.5), form.request([{"role": "user", "content": text}], LONG)

    def batch_requests(self):
        return [{"custom_id": str(n), "params": params()} for n in range(self.dice.randint(1, 4))]

    def top_up(self):
        with contextlib.suppress(StoreError):
            otel_claude.set_limit("tenant", TIGHT, usd=otel_claude.balance("tenant", TIGHT).spent + _CREDIT)

    @contextlib.contextmanager
    def long_stream(self):
        with self.outcome():
            try:
                yield
            except LimitExceeded as stop:
                if stop.reply is not None:
                    self.note_long_reply(stop.reply)
                raise

    def note_long_reply(self, reply):
        if reply.stop_reason is None:
            self.tally.add("long streams cut")
        else:
            self.tally.add("long streams read to their usage")
            usd = reply.usage.input_tokens * 3e-6 + reply.usage.output_tokens * 15e-6
            self.tally.add("usd of long streams read to their usage", usd)


class Thread(Worker):
    def do_a_job(self):
        jobs = [self.loop] * 6 + [self.dispatch, self.loop_through_gateway] * 2
        jobs += [self.write_essay, self.batch] if self.tenant == CLEAN else [self.drop, self.drop, self.close_gateway]
        with self.outcome():
            self.dice.choice(jobs)()

    def loop(self):
        with self.block():
            self.converse(*self.sender())

    def loop_through_gateway(self):
        with self.block(), commands.gateway_to(self.clients.url) as url:
            self.converse("gateway", Messages(), partial(commands.send, url))

    def loop_through_command(self, url):
        with self.outcome():
            self.converse("command", Messages(), partial(commands.send, url))

    def converse(self, name, form, send):
        messages = added = form.opening()
        while added:
            request, stream = self.next_request(form, messages)
            added = self.note_reply(name, form, send(request, stream), stream)
            messages = messages + added

    def close_gateway(self):
        """As when a command exits in the middle of a reply."""
        with self.block(), commands.gateway_to(self.clients.url) as url:
            with commands.posted(url, params(tools=TOOLS, max_tokens=LONG), True) as response:
                response.readline()
            self.tally.add("gateways closed on a stream")

    def dispatch(self):
        with self.block():
            request = params(tools=TOOLS)
            reply = self.clients.sdk.messages.create(**request)
            results = iter(otel_claude.run_tools(reply, {"search": search}))
            if answer(request["messages"], reply, lambda _: next(results)):
                self.clients.sdk.messages.create(**request)
                self.tally.add("rounds dispatched")

    def drop(self):
        """Only the garbage collector can close it."""
        with self.block():
            cycle = [self.clients.dropper.messages.create(**params(tools=TOOLS, max_tokens=4000), stream=True)]
            cycle += [cycle, next(cycle[0]) if self.dice.random() < 0.5 else None]
            self.tally.add("streams dropped")

    def write_essay(self):
        _, form, send = self.sender()
        block, request = self.essay(form)
        with block:
            send(request, False)

    def batch(self):
        batches = self.clients.sdk.messages.batches
        with self.block():
            batch = batches.create(requests=self.batch_requests())
        assert len(list(batches.results(batch.id))) == len(list(batches.results(batch.id))) > 0
        batches.delete(batch.id)  # or the fake's memory would grow
        self.tally.add("batches read twice")

    def stream_alone(self):
        """Nothing else holds this tenant's money meanwhile, so the balance shows this stream's hold."""
        held = []
        with self.long_stream(), self.block(usd=5):
            with self.clients.sdk.messages.stream(**params(max_tokens=LONG)) as events:
                for n, _ in enumerate(events):
                    if n % 8 == 0:
                        held.append(otel_claude.balance("tenant", TIGHT).held)
                self.note_long_reply(events.get_final_message())
            self.tally.add("holds seen to grow", max(held) > held[0] > 0)

    def stream_in_company(self):
        messages = self.clients.sdk.messages
        with self.long_stream(), self.block(usd=5), messages.stream(**params(max_tokens=LONG)) as events:
            self.note_long_reply(events.get_final_message())


class Task(Worker):
    async def do_a_job(self):
        jobs = [self.two_loops] * 6 + ([self.write_essay, self.batch] if self.tenant == CLEAN else [])
        with self.outcome():
            await self.dice.choice(jobs)()

    async def two_loops(self):
        patience = None if self.tenant == CLEAN else self.dice.expovariate(5)
        try:
            async with self.block(), asyncio.timeout(patience), asyncio.TaskGroup() as group:
                group.create_task(self.loop())
                group.create_task(self.loop())
        except TimeoutError:
            self.tally.add("runs cancelled")

    async def loop(self):
        name, form, send = self.sender()
        with self.outcome():
            messages = added = form.opening()
            while added:
                request, stream = self.next_request(form, messages)
                added = self.note_reply(name, form, await send(request, stream), stream)
                messages = messages + added

    async def write_essay(self):
        _, form, send = self.sender()
        block, request = self.essay(form)
        async with block:
            await send(request, False)

    async def batch(self):
        batches = self.clients.sdk.messages.batches
        async with self.block():
            batch = await batches.create(requests=self.batch_requests())
        for _ in range(2):
            assert [line async for line in await batches.results(batch.id)]
        await batches.delete(batch.id)
        self.tally.add("async batches read twice")

    async def stream_in_company(self):
        with self.long_stream(), self.block(usd=5):
            async with self.clients.sdk.messages.stream(**params(max_tokens=LONG)) as events:
                self.note_long_reply(await events.get_final_message())


async def compete(thread, task):
    """Each time with fresh credit: one long stream alone, and then three that cannot all finish."""
    await asyncio.to_thread(thread.top_up)
    await asyncio.to_thread(thread.stream_alone)
    await asyncio.to_thread(thread.top_up)
    in_thread = asyncio.to_thread(thread.stream_in_company)
    await asyncio.gather(in_thread, task.stream_in_company(), task.stream_in_company())
