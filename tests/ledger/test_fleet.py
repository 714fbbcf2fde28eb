"""Several processes on one store: the books against the API's own bill."""

import itertools
import threading
import time

import anthropic
import pytest

import otel_claude
from otel_claude import Budget, balance, spend
from otel_claude.testing import FakeClaude, Reply
from tests.support import eventually, finish, params, run_program, start_program

from .support import CALL, PROGRAMS, REPLY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
SHIFT = PROGRAMS / "shift.py"
BUDGETS = [Budget("all", usd=3, window="total")]


def batches(api):
    return anthropic.Anthropic(base_url=api, api_key="x").messages.batches


def create_batch(api, store):
    otel_claude.instrument(budgets=BUDGETS, store=store)
    with otel_claude.run(tenant="batches"):
        requests = [{"custom_id": str(number), "params": params()} for number in range(5)]
        return batches(api).create(requests=requests).id


def nano(dollars):
    return round(dollars * 1e9)


def test_history_is_the_bill_after_a_kill_a_restart_and_a_batch_that_is_read_twice(redis_server):
    sizes, is_hanging = itertools.count(1), threading.Event()

    def script(request):
        size = next(sizes)
        time.sleep(0.02)
        return Reply(input_tokens=size * 7, output_tokens=size % 89 + 1)

    def hang(request):
        is_hanging.set()
        killed.wait()
        return REPLY

    url, fake = redis_server.url, FakeClaude(script)
    with fake.serve() as api, FakeClaude(hang).serve() as silent_api:
        killed = start_program(SHIFT, url, silent_api, "hang")
        batch = create_batch(api, url)
        assert is_hanging.wait(120)
        killed.kill()
        killed.communicate()
        workers = [start_program(SHIFT, url, api, "calls", 60) for _ in range(4)]
        eventually(lambda: fake.request_count > 40, timeout=120)
        redis_server.stop()
        stopped_at = fake.request_count
        eventually(lambda: fake.request_count > stopped_at + 40 or fake.request_count >= 240, timeout=120)
        redis_server.start()
        assert run_program(SHIFT, url, api, "read", batch) == len(list(batches(api).results(batch)))
        for worker in workers:
            finish(worker)
    rows = {row["tenant"]: row for row in spend(since="2d", by="tenant")}
    lost = rows.pop("killed")
    assert lost["usd"] == lost["estimated_usd"] == balance("all").estimated > CALL
    assert sum(nano(row["usd"]) for row in rows.values()) == nano(fake.usd)
    assert [sum(row[column] for row in rows.values()) for column in ("calls", "estimated_usd")] == [245, 0]
    assert (nano(balance("all").spent), balance("all").held) == (nano(fake.usd) + nano(lost["usd"]), 0)
