"""What earlier releases stored opens whole, and their workers can share a store with this one's."""

import io
import json
import re
import shlex
import sqlite3
import subprocess
import tarfile
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
import time_machine

import otel_claude
from otel_claude import Budget, LimitExceeded, balance, spend
from tests.support import ROOT, finish, params, run_program, start_program

from .support import CALL, call, command
from .test_fleet import BUDGETS, SHIFT, batches, create_batch, nano

RELEASES = {"0.1": "ca66194", "0.2": "9c6f391"}
SAMPLES = Path(__file__).parent / "samples"
LA = "America/Los_Angeles"


def load(name, store, request, batch="msgbatch_"):
    """Put a sample in the store. Its batch gets the ID `batch`."""
    is_sqlite = store.startswith("sqlite")
    text = re.sub(r"msgbatch_\w+", batch, (SAMPLES / f"{name}.{'sql' if is_sqlite else 'redis'}").read_text())
    if is_sqlite:
        with closing(sqlite3.connect(store.removeprefix("sqlite://"))) as database:
            database.executescript(text)
        return
    redis = request.getfixturevalue("redis_server").client
    for line in text.splitlines():
        redis.execute_command(*(line.split() if name == "ledger-1" else shlex.split(line)))
    lapses = "{otel-claude}:1:lapses"
    for hold in redis.zrange(lapses, 0, -1):  # Redis has its own clock, by which these must not be too old to keep
        redis.zadd(lapses, {hold: redis.time()[0] - 1})


def test_the_first_releases_ledger_opens_whole(shared_store, request):
    load("ledger-1", shared_store, request)
    otel_claude.instrument(budgets=[Budget("all", usd=5, window="total", per="tenant")], store=shared_store)
    acme = balance("all", "acme")
    assert (acme.spent, acme.estimated, acme.held) == (1.75, 0.25, 0)


@time_machine.travel(datetime(2027, 1, 5, 12, tzinfo=UTC))
def test_the_second_releases_ledger_opens_whole(shared_store, request, fake, tmp_path):
    """On 4 January, acme made two calls, globex spent its stored limit and was refused, initech left a batch open,
    umbrella was paused, and a worker died in a call of stark's."""
    client = fake.client()
    batch = client.messages.batches.create(requests=[{"custom_id": "a", "params": params()}])
    load("ledger-0.2", shared_store, request, batch.id)
    otel_claude.instrument(
        budgets=[Budget("all", usd=5, window="total", per="tenant")], store=shared_store, timezones=[LA]
    )
    globex, stark = balance("all", "globex"), balance("all", "stark")
    assert (globex.spent, globex.limit, globex.refused) == (2, 2, 1)
    assert stark.spent == stark.estimated > CALL
    spent = {"acme": 2 * CALL, "globex": 2, "stark": stark.spent}
    assert {tenant: balance("all", tenant).spent for tenant in spent} == spent
    for timezone in ("UTC", LA):
        rows = spend(by=("tenant", "day"), timezone=timezone)
        assert {(row["tenant"], row["day"]): row["usd"] for row in rows if row["tenant"] != "initech"} == {
            (tenant, "2027-01-04"): usd for tenant, usd in spent.items()
        }
    assert {"user": "ann", "provider": "clinic"}.items() <= spend(by="user,provider")[1].items()
    with pytest.raises(LimitExceeded, match="paused"):
        call(fake, tenant="umbrella")
    (tmp_path / "costs.csv").write_text("usage_date_utc,model,cost_usd\n2027-01-04,Claude Sonnet 4.6,0.04\n")
    reconcile = ("reconcile", str(tmp_path / "costs.csv"), "--store", shared_store)
    assert json.loads(command(*reconcile, "--json"))["older_usd"] >= 2 * CALL + stark.spent - 1e-9
    assert "older rows that name no provider, and counts as Anthropic's" in command(*reconcile)
    list(client.messages.batches.results(batch.id))
    assert (balance("all", "initech").spent, balance("all", "initech").held) == (CALL / 2, 0)


@pytest.fixture(scope="module", params=RELEASES)
def released(request, tmp_path_factory):
    """The environment in which a program runs on an earlier release."""
    try:
        archive = subprocess.run(
            ["git", "archive", RELEASES[request.param], "otel_claude"], cwd=ROOT, capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this is not a checkout with the release in its history")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": str(folder), "RELEASE": request.param}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_old_and_new_workers_share_one_balance_and_lose_no_charge(shared_store, released, fake):
    with fake.serve() as api:
        assert run_program(SHIFT, shared_store, api, "calls", 2, env=released) == 2 * CALL
        batch = create_batch(api, shared_store)
        otel_claude.pause(tenant="other")
        otel_claude.set_limit("all", usd=3)
        workers = [start_program(SHIFT, shared_store, api, "until refused", env=env) for env in (released, None) * 2]
        sources = [json.loads(worker.stdout.readline()) for worker in workers]
        assert [source.startswith(released["PYTHONPATH"]) for source in sources] == [True, False] * 2
        list(batches(api).results(batch))
        for worker in workers:
            worker.stdin.write("\n")
            worker.stdin.flush()
        reasons, balances = zip(*map(finish, workers), strict=True)
    assert set(reasons) == {"budget"}
    assert all(2.9 < spent <= balance("all").spent for spent in balances)
    assert 2.95 < fake.usd <= 3
    assert (nano(balance("all").spent), balance("all").held) == (nano(fake.usd), 0)
    in_history = nano(sum(row["usd"] for row in spend(since="2d")))
    if released["RELEASE"] == "0.1":  # which keeps none
        assert 0 < in_history < nano(fake.usd - 2 * CALL)
    else:
        assert in_history == nano(fake.usd)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_charges_that_an_old_worker_left_on_disk_are_written_by_a_new_one(redis_server, released, fake):
    redis_server.stop()
    with fake.serve() as api:
        run_program(SHIFT, redis_server.url, api, "calls", 3, env=released)
    redis_server.start()
    otel_claude.instrument(budgets=BUDGETS, store=redis_server.url)
    assert balance("all").spent == 3 * CALL


@pytest.mark.slow
@pytest.mark.parametrize("released", ["0.2"], indirect=True)
def test_both_releases_write_the_same_invoice_during_a_rolling_deploy(shared_store, released, fake):
    throttle, plan = Budget("rate", usd=9, window="minute"), Budget("plan", usd=9, window="month", starts_on=9)
    otel_claude.instrument(budgets=[*BUDGETS, throttle, plan], store=shared_store, timezones=[LA])
    with fake.serve() as api:
        call(fake, tenant="tenant0")
        assert run_program(SHIFT, shared_store, api, "calls", 3, env=released) == 4 * CALL
        with otel_claude.run(tenant="tenant1"):
            otel_claude.charge(-CALL, "refund")
        batch = create_batch(api, shared_store)
        run_program(SHIFT, shared_store, api, "read", batch, env=released)

    def old(*arguments):
        options = (*arguments, "--store", shared_store, "--json")
        process = start_program("-m", "otel_claude", *options, env=released, cwd=released["PYTHONPATH"])
        return json.loads(process.communicate(timeout=150)[0])

    invoice = old("spend", "--since", "3d", "--by", "tenant")
    assert sorted(invoice, key=str) == sorted(spend(since="3d", by="tenant"), key=str)
    in_la = {row["tenant"]: row["usd"] for row in spend(since="3d", by="tenant", timezone=LA)}
    assert in_la == {"tenant0": 2 * CALL, "tenant1": 0, "tenant2": CALL, "batches": 2.5 * CALL}
    assert {row["budget"]: nano(row["spent"]) for row in old("budgets")}["all"] == nano(5.5 * CALL)
