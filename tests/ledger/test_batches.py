"""Message batches, and the other requests that start spending on the server."""

import asyncio
import contextlib
import gzip
import time

import anthropic
import pytest
import time_machine

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits, balance, spend
from otel_claude.clients.anthropic.http import http
from otel_claude.ledger.stores.redis import RedisStore
from otel_claude.testing import Fail, FakeClaude, Reply
from tests.support import MODEL, eventually, params, run_program

from .support import CALL, PROGRAMS, REPLY, call

DAY = Budget("day", usd=1, tokens=10**6, per="tenant")


def requests(count, **more):
    return [{"custom_id": str(number), "params": params(**more)} for number in range(count)]


def create(client, count=4, tenant="acme", **more):
    with otel_claude.run(tenant=tenant):
        return client.messages.batches.create(requests=requests(count, **more)).id


def sums(tenant="acme"):
    found = balance("day", tenant)
    return found.spent, found.held, found.estimated


def through(handle):
    """A client whose requests go to `handle`."""
    transport = http.MockTransport(handle)
    return anthropic.Anthropic(
        api_key="x", base_url="http://127.0.0.1:1", max_retries=0, http_client=http.Client(transport=transport)
    )


def test_a_batch_is_held_at_half_price_and_settled_once_on_its_creators_accounts(seen, store):
    seen.instrument(budgets=[DAY], store=store)
    fake = FakeClaude([REPLY, Fail(400), REPLY, Fail("timeout")])
    batch = create(client := fake.client())
    spent, held, _ = sums()
    assert (spent, 4 * 1024 * 7.5e-6 < held < 4 * 1024 * 15e-6) == (0, True)
    for _ in range(2):
        with otel_claude.run(tenant="reader") as run:
            assert len(list(client.messages.batches.results(batch))) == 4
        assert (sums(), sums("reader"), run.usd) == ((CALL, 0, 0), (0, 0, 0), 0)
    assert (balance("day", "acme", unit="tokens").spent, fake.usd) == (2008, CALL)
    [row] = spend(by=("tenant", "model", "service_tier"))
    assert list(row.values())[:6] == ["acme", MODEL, "batch", CALL, 0, 2]


@pytest.mark.parametrize("beta", [False, True])
def test_the_async_client_the_beta_twin_and_requests_from_a_generator(seen, shared_store, beta):
    async def main():
        client = fake.async_client()
        batches = (client.beta if beta else client).messages.batches
        async with otel_claude.run(tenant="acme"):
            batch = await batches.create(requests=iter(requests(3)))
        assert sums()[1] > 3 * CALL / 2
        return [line async for line in await batches.results(batch.id)]

    seen.instrument(budgets=[DAY], store=shared_store)
    fake = FakeClaude([Reply(input_tokens=5, output_tokens=999, usage={"server_tool_use": {"web_search_requests": 1}})])
    assert len(asyncio.run(main())) == 3
    assert sums() == (pytest.approx(3 * (CALL / 2 + 0.01)), 0, 0) == (fake.usd, 0, 0)


def test_a_batch_that_does_not_fit_or_is_paused_is_never_sent(seen, fake, caplog):
    seen.instrument(budgets=[Budget("day", usd={"acme": 1, "free": 0}.get, per="tenant")], store="memory://")
    otel_claude.pause(tenant="paused")
    for tenant, count, reason in (("acme", 200, "budget"), ("free", 1, "budget"), ("paused", 1, "paused")):
        with pytest.raises(LimitExceeded) as stop:
            create(fake.client(), count, tenant)
        assert stop.value.reason == reason
    assert (fake.client().messages.batches.list().data, sums()) == ([], (0, 0, 0))
    assert "Budget 'day' for 'acme' has refused a call" in caplog.text


def test_no_call_waits_for_a_batch_and_a_runs_cap_does_not_count_it(seen, store, caplog):
    seen.instrument(budgets=[Budget("day", usd=0.1, per="tenant")], store=store, max_wait=60)
    fake = FakeClaude([REPLY], hold_batches=True)
    with otel_claude.run(limits=Limits(usd=0.01)):
        create(fake.client(), 10, max_tokens=900)
    assert "not against a run's cap" in caplog.text
    with pytest.raises(LimitExceeded) as stop:
        for _ in range(10):
            call(fake, tenant="acme")
    assert stop.value.reason == "budget"
    assert 0.09 < sum(sums()) <= 0.1
    with pytest.raises(LimitExceeded, match=r"Of what is spent, \$0\.0[89]\d* is only held for open batches"):
        call(fake, tenant="acme")


def test_an_unread_batch_becomes_an_estimate_after_two_days_and_a_later_read_corrects_it(seen, fake):
    seen.instrument(budgets=[Budget("day", usd=1, per="tenant", window="total")], store="memory://")
    batch, began = create(client := fake.client()), time.time()
    held = sums()[1]
    with time_machine.travel(began + 47 * 3600) as clock:
        assert (sums(), spend(since="30d")) == ((0, held, 0), [])
        clock.shift(2 * 3600)
        assert sums() == (held, 0, held)
        assert [(row["usd"], row["estimated_usd"]) for row in spend(since="30d")] == [(held, held)]
        clock.shift(26 * 86400)
        list(client.messages.batches.results(batch))
        assert sums() == (2 * CALL, 0, 0)
        assert [(row["usd"], row["estimated_usd"]) for row in spend(since="30d")] == [(2 * CALL, 0)]


def test_only_all_of_the_results_settle_it_and_the_reader_need_not_look_for_more(seen, fake):
    def cut_short(request):
        response = fake.client()._client.send(request)
        lines = iter(response.content.splitlines(keepends=True)[:3])
        return http.Response(200, content=lines) if request.url.path.endswith("/results") else response

    seen.instrument(budgets=[DAY], store="memory://")
    batch = create(client := fake.client())
    assert (len(list(through(cut_short).messages.batches.results(batch))), sums()[0]) == (3, 0)
    with contextlib.closing(client.messages.batches.results(batch)) as results:
        for _ in range(4):
            next(results)
    assert sums() == (2 * CALL, 0, 0)


def test_results_that_come_packed_and_in_small_pieces(seen, fake):
    def repack(request):
        response = direct.send(request)
        if not request.url.path.endswith("/results"):
            return response
        packed = gzip.compress(response.content.replace(b"\n", b"\r\n").rstrip())
        pieces = (packed[start : start + 7] for start in range(0, len(packed), 7))
        return http.Response(200, headers={"content-encoding": "gzip"}, content=pieces)

    seen.instrument(budgets=[DAY], store="memory://")
    direct, client = fake.client()._client, through(repack)
    batch = create(client)
    client.messages.batches.results(batch).http_response.read()
    assert sums() == (2 * CALL, 0, 0)


@pytest.mark.parametrize(
    ("answer", "is_charged"),
    [
        (http.Response(400, json={}), False),
        (http.ConnectError("refused"), False),
        (http.ReadTimeout("silent"), True),
        (http.Response(504, text="<html>"), True),
    ],
)
def test_a_creation_that_fails_is_free_unless_it_may_have_worked(seen, answer, is_charged):
    def handle(request):
        if isinstance(answer, Exception):
            raise answer
        return answer

    seen.instrument(budgets=[DAY], store="memory://")
    with pytest.raises(anthropic.APIError):
        create(through(handle))
    spent, held, _ = sums()
    assert (spent > 2 * CALL, held) == (is_charged, 0)
    assert [row["estimated_usd"] for row in spend()] == [spent] * is_charged


def test_a_batch_that_the_ledger_never_held_is_read_and_not_counted(seen, fake):
    batch = create(client := fake.client())
    seen.instrument(budgets=[DAY], store="memory://")
    assert (len(list(client.messages.batches.results(batch))), spend()) == (4, [])


def test_a_batch_that_is_created_and_read_during_an_outage_is_settled_afterwards(seen, fake, redis_server):
    seen.instrument(budgets=[DAY], store=redis_server.url)
    redis_server.stop()
    read, _ = create(client := fake.client()), create(client, tenant="globex")
    list(client.messages.batches.results(read))
    redis_server.start()
    eventually(lambda: sums() == (2 * CALL, 0, 0))
    assert sums("globex")[1] > 2 * CALL


def test_a_batch_that_is_created_and_read_while_an_outage_ends_is_settled(seen, fake, redis_server, monkeypatch):
    def keep_batch(*args):
        monkeypatch.setattr(RedisStore, "keep_batch", original)
        list(client.messages.batches.results(create(client)))
        original(*args)

    original = RedisStore.keep_batch
    monkeypatch.setattr(RedisStore, "keep_batch", keep_batch)
    seen.instrument(budgets=[DAY], store=redis_server.url)
    redis_server.stop()
    create(client := fake.client(), tenant="globex")
    redis_server.start()
    eventually(lambda: sums() == (2 * CALL, 0, 0))


def test_a_batch_outlives_a_creator_that_exits_during_an_outage(seen, redis_server):
    redis_server.stop()
    with (fake := FakeClaude([REPLY])).serve() as api:
        batch = run_program(PROGRAMS / "shift.py", redis_server.url, api, "create")
        redis_server.start()
        seen.instrument(store=redis_server.url)
        list(anthropic.Anthropic(base_url=api, api_key="x").messages.batches.results(batch))
    assert [(row["tenant"], row["usd"]) for row in spend()] == [("batches", fake.usd)]


STARTS_SPENDING = [
    "sessions",
    "sessions/s1/events",
    "deployments",
    "deployments/d1/run",
    "deployments/d1/unpause",
    "dreams",
]


@pytest.mark.parametrize("path", [*STARTS_SPENDING, "messages/batches"])
def test_each_endpoint_that_starts_spending_out_of_sight_warns_under_a_cap(seen, caplog, path):
    def warnings_after(method, path):
        getattr(client, method)(f"/v1/{path}?beta=true", cast_to=object)
        return caplog.text.count("spends on the server")

    client = through(lambda request: http.Response(200, json={}))
    assert warnings_after("post", path) == 0
    seen.instrument(limits=Limits(usd=1))
    assert warnings_after("get", path) == warnings_after("post", f"{path}/x1/archive") == 0
    assert warnings_after("post", path) == warnings_after("post", path.replace("1", "2")) == 1
