"""Crashes, and a store that is down, slow, locked or unfit."""

import asyncio
import gc
import os
import signal
import sqlite3
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import otel_claude
from otel_claude import Budget, LimitExceeded, StoreError, balance
from otel_claude.ledger import ledger
from otel_claude.ledger.stores import open_store, redis_url, sqlite_file
from otel_claude.ledger.stores.base import Account, Claim, Entry, Lease, Sums
from otel_claude.testing import FakeClaude
from tests.support import eventually, params, run_program, start_program

from .support import ALL, CALL, PROGRAMS, Unanswered, call, calls_until_refused

WORKER = PROGRAMS / "worker.py"


@pytest.mark.slow
def test_the_default_store_remembers_over_restarts(tmp_path):
    assert [run_program(WORKER, "spend all", "") for _ in range(2)] == [6, 0]
    assert (tmp_path / "state" / "otel-claude" / "ledger.db").exists()


@pytest.mark.slow
def test_a_long_calls_hold_lasts_and_a_killed_workers_becomes_a_charge(seen, fake, shared_store):
    worker = start_program(WORKER, "hang in a call", shared_store)
    worker.stdout.readline()
    seen.instrument(budgets=[ALL], store=shared_store)
    time.sleep(2.5)
    held = eventually(lambda: balance("all").held)
    worker.send_signal(signal.SIGKILL)
    worker.communicate()
    eventually(lambda: balance("all").held == 0)
    assert balance("all").spent == balance("all").estimated == held
    calls_until_refused(fake)
    assert 0.095 - CALL < fake.usd + held <= 0.095


@pytest.mark.slow
def test_a_stream_still_open_at_exit_is_charged_and_not_left_held(seen, tmp_path):
    store = f"sqlite://{tmp_path}/ledger.db"
    run_program(WORKER, "leave a stream open", store)
    seen.instrument(budgets=[ALL], store=store)
    assert (balance("all").held, balance("all").spent > 0) == (0, True)


def test_through_a_redis_restart_the_cap_holds_and_each_charge_is_written_once(seen, fake, redis_server, caplog):
    seen.instrument(budgets=[ALL], store=redis_server.url)
    call(fake)
    with Unanswered():
        redis_server.stop()
    assert calls_until_refused(fake) == 4
    assert (seen.total("otel_claude_store_up"), balance("all").spent) == (0, pytest.approx(6 * CALL))
    assert seen.total("otel_claude_budget_spent") == pytest.approx(6 * CALL)
    redis_server.start()
    eventually(lambda: seen.total("otel_claude_store_up"))
    assert (balance("all").spent, balance("all").held) == (pytest.approx(6 * CALL), 0)
    assert run_program(WORKER, "balance", redis_server.url) == pytest.approx(6 * CALL)
    assert sum("cut off from their store" in message for message in caplog.messages) == 1


def test_a_hold_that_was_taken_during_an_outage_counts_once_the_store_is_back(seen, fake, redis_server):
    seen.instrument(budgets=[ALL], store=redis_server.url)
    redis_server.stop()
    call(fake)
    with Unanswered():
        redis_server.start()
        eventually(lambda: seen.total("otel_claude_store_up"))
        with closing(open_store(redis_server.url)) as others:
            [(_, level)] = others.fullest(*others.groups(), None)
        assert (level.spent, level.held > CALL * 1e9) == (CALL * 1e9, True)
    assert (balance("all").spent, balance("all").held) == (2 * CALL, 0)


def test_a_long_outage_takes_no_more_memory_than_a_short_one(redis_server):
    own, accounts = ledger.Ledger(redis_server.url), [Account("group", key) for key in "abc"]
    redis_server.stop()
    own.connect()

    def memory_after(calls):
        for number in range(calls):
            hold, claims = own.new_id(), [Claim(accounts[number % 3], 10**9, 7)]
            assert own.hold(Lease(hold, claims), False, {}) is None
            own.charge(hold, claims, [Entry(int(time.time()), "{}", Sums(7, calls=1))])
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    growth = -memory_after(600) + memory_after(6000)
    tracemalloc.stop()
    assert growth < 300_000  # one charge for each call would be 3 MB
    redis_server.start()
    assert [own.read(account).spent for account in accounts] == [7 * 2200] * 3
    today = int(time.time()) // 86400 * 86400
    assert sum(sums[0] for day in (today - 86400, today) for _, sums in own.store.history(86400, day)) == 7 * 6600


def test_refuse_stops_calls_for_as_long_as_the_store_is_down(seen, fake, redis_server):
    seen.instrument(budgets=[ALL], store=redis_server.url, on_store_error="refuse")
    call(fake)
    redis_server.stop()
    for _ in range(2):
        with pytest.raises(LimitExceeded, match="is down"):
            call(fake)
    redis_server.start()
    call(fake)
    assert (fake.request_count, balance("all").spent, balance("all").held) == (2, 2 * CALL, 0)


def test_charges_owed_at_exit_are_written_by_the_next_process(seen, redis_server):
    redis_server.stop()
    run_program(WORKER, "call, and fork to call", redis_server.url)
    redis_server.start()
    for _ in range(2):
        seen.instrument(budgets=[ALL], store=redis_server.url)
        assert balance("all").spent == 2 * CALL
        otel_claude.uninstrument()


def test_a_state_folder_that_cannot_be_read_does_not_keep_the_store_down(seen, fake, redis_server, monkeypatch, caplog):
    def forbid(original):
        def look(path, *args, **kwargs):
            if "otel-claude/unwritten" in str(path):
                raise PermissionError(13, "Permission denied", str(path))
            return original(path, *args, **kwargs)

        return look

    for holder, name in ((os, "stat"), (os, "listdir"), (os, "scandir"), (Path, "iterdir")):  # root may read anything
        monkeypatch.setattr(holder, name, forbid(getattr(holder, name)))
    seen.instrument(budgets=[ALL], store=redis_server.url, on_store_error="refuse")
    with Unanswered():
        redis_server.stop()
    redis_server.start()
    assert calls_until_refused(fake) == 5
    assert (seen.total("otel_claude_store_up"), balance("all").spent) == (1, pytest.approx(6 * CALL))
    assert sum("state folder cannot be read" in message for message in caplog.messages) == 1


def longest_of(calls, fake):
    """The seconds that the slowest took, of that many at once, and how many were refused."""

    def timed(_):
        began = time.monotonic()
        try:
            client.messages.create(**params())
        except LimitExceeded:
            return time.monotonic() - began, True
        return time.monotonic() - began, False

    client = fake.client()
    with ThreadPoolExecutor(calls) as pool:
        seconds, refused = zip(*pool.map(timed, range(calls)), strict=True)
    return max(seconds), sum(refused)


@pytest.mark.slow
@pytest.mark.parametrize("on_store_error", ["continue", "refuse"])
def test_calls_wait_for_a_locked_file_together_and_not_in_turn(seen, fake, tmp_path, monkeypatch, on_store_error):
    monkeypatch.setattr(sqlite_file, "TIMEOUT_SECONDS", 0.5)
    seen.instrument(budgets=[Budget("all", usd=100)], store=f"sqlite://{tmp_path}/l.db", on_store_error=on_store_error)
    with closing(sqlite3.connect(tmp_path / "l.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        for _ in range(2):
            seconds, refused = longest_of(40, fake)
            assert seconds < 8  # in turn, they would take 20
            assert refused == 40 * (on_store_error == "refuse")
    assert (balance("all").spent, balance("all").held) == (pytest.approx(fake.usd), 0)


def test_calls_wait_for_a_frozen_redis_together_and_not_in_turn(seen, fake, redis_server, monkeypatch):
    monkeypatch.setattr(redis_url, "TIMEOUT_SECONDS", 0.5)
    seen.instrument(budgets=[Budget("all", usd=100)], store=redis_server.url, on_store_error="refuse")
    redis_server.process.send_signal(signal.SIGSTOP)
    for _ in range(2):
        seconds, refused = longest_of(40, fake)
        assert (seconds < 8, refused) == (True, 40)
    redis_server.process.send_signal(signal.SIGCONT)
    eventually(lambda: seen.total("otel_claude_store_up"))
    assert (balance("all").spent, balance("all").held) == (0, 0)


def test_calls_share_their_writes_to_a_slow_redis(seen, fake, relay):
    seen.instrument(budgets=[Budget("all", usd=100)], store=relay.url)
    call(fake)
    relay.trips, relay.lag = 0, 0.5
    assert longest_of(40, fake)[0] < 8
    assert relay.trips < 40 + 20
    relay.lag = 0
    assert (balance("all").spent, balance("all").held) == (pytest.approx(fake.usd), 0)


def test_reads_do_not_need_the_files_write_lock(seen, fake, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_file, "TIMEOUT_SECONDS", 0.2)
    seen.instrument(budgets=[ALL], store=(url := f"sqlite://{tmp_path}/l.db"))
    call(fake)
    with closing(sqlite3.connect(tmp_path / "l.db", isolation_level=None)) as other, closing(open_store(url)) as store:
        other.execute("BEGIN IMMEDIATE")
        assert [level.spent for _, level in store.fullest(*store.groups(), None)] == [CALL * 1e9]
        assert balance("all").spent == seen.total("otel_claude_budget_spent") == CALL
        assert seen.total("otel_claude_store_up") == 1


@pytest.mark.parametrize("lose", [(), (1,), (2,), (1, 2), (2, 3)])
def test_a_call_is_two_round_trips_and_a_lost_reply_charges_nothing_twice(seen, fake, relay, lose):
    budgets = [Budget("all", usd=9, window="total"), Budget("more", usd=9, tokens=10**6)]
    seen.instrument(budgets=budgets, store=relay.url)
    call(fake)
    relay.trips, relay.lose = 0, lose
    call(fake)
    assert relay.trips == 2 or lose
    assert (balance("all").spent, balance("all").held) == (2 * CALL, 0)
    assert seen.total("otel_claude_store_up") == 1


def test_a_frozen_store_blocks_neither_the_call_nor_the_event_loop(seen, fake, redis_server, monkeypatch):
    monkeypatch.setattr(redis_url, "TIMEOUT_SECONDS", 0.5)
    seen.instrument(budgets=[ALL], store=redis_server.url)
    call(fake)

    async def ticks_before_sending():
        task, ticks = asyncio.create_task(fake.async_client().messages.create(**params())), 0
        while fake.request_count == 1:
            ticks += await asyncio.sleep(0.01, 1)
        await task
        return ticks

    redis_server.process.send_signal(signal.SIGSTOP)
    assert asyncio.run(ticks_before_sending()) > 5
    redis_server.process.send_signal(signal.SIGCONT)
    eventually(lambda: seen.total("otel_claude_store_up"))
    assert (balance("all").spent, balance("all").held) == (2 * CALL, 0)


def newer(path):
    otel_claude.instrument(budgets=[ALL], store=f"sqlite://{path}")
    otel_claude.uninstrument()
    sqlite3.connect(path).execute("PRAGMA user_version = 2").connection.close()


def truncated(path):
    otel_claude.instrument(budgets=[ALL], store=f"sqlite://{path}")
    otel_claude.uninstrument()
    path.write_bytes(path.read_bytes()[:1500])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (newer, "format 2.*upgrade"),
        (truncated, "malformed"),
        (lambda path: path.write_text("my notes\n" * 100), "not a database"),
        (lambda path: sqlite3.connect(path).execute("CREATE TABLE mine (x)").connection.close(), "another program's"),
    ],
)
def test_an_unfit_file_is_refused_and_left_as_it_is(tmp_path, spoil, cause):
    path = tmp_path / "ledger.db"
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=cause):
        otel_claude.instrument(budgets=[ALL], store=f"sqlite://{path}")
    assert path.read_bytes() == before


def test_a_stalled_workers_lapsed_hold_is_corrected_by_its_settle(seen, store, monkeypatch):
    monkeypatch.setattr(ledger, "LEASE_SECONDS", -1)
    seen.instrument(budgets=[ALL], store=store)
    with Unanswered():
        assert balance("all").estimated > CALL
    assert (balance("all").spent, balance("all").estimated, balance("all").held) == (CALL, 0, 0)


def test_a_call_whose_hold_is_under_way_at_uninstrument_is_charged(seen, redis_server):
    budgets, fake = [Budget("day", usd=5)], FakeClaude()
    seen.instrument(budgets=budgets, store=redis_server.url)
    redis_server.client.execute_command("CLIENT PAUSE", 1500, "WRITE")
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(fake.client().messages.create, **params())
        eventually(lambda: call.done() or redis_server.client.info("clients")["blocked_clients"])
        otel_claude.uninstrument()
        call.result()
    seen.instrument(budgets=budgets, store=redis_server.url)
    eventually(lambda: otel_claude.balance("day").spent == pytest.approx(fake.usd))


def test_a_charge_to_a_store_that_was_given_up_in_mid_call_outlasts_an_outage(seen, redis_server):
    def give_up_the_store(_):
        seen.instrument()
        otel_claude.flush()
        redis_server.stop()
        return 5

    fake = FakeClaude()
    seen.instrument(budgets=[Budget("day", usd=give_up_the_store)], store=redis_server.url)
    fake.client().messages.create(**params())
    gc.collect()
    redis_server.start()
    seen.instrument(budgets=[Budget("day", usd=5)], store=redis_server.url)
    eventually(lambda: otel_claude.balance("day").spent == pytest.approx(fake.usd), timeout=10)
