"""Limits that are kept in the store, and pauses. A store of its own stands for the operator's process."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import time_machine

import otel_claude
from otel_claude import Budget, LimitExceeded, StoreError, balance, pause, resume, set_limit
from otel_claude.ledger import controls
from otel_claude.ledger.holds import Admission
from otel_claude.ledger.stores import open_store
from tests.support import params

from .support import CALL, call, calls_until_refused, command


def reason(fake, **keys):
    try:
        call(fake, **keys)
    except LimitExceeded as stop:
        return stop.reason
    return None


def test_a_stored_limit_wins_over_the_codes_until_it_is_cleared(seen, fake, store):
    seen.instrument(budgets=[Budget("day", usd=0.05, per="tenant")], store=store)
    set_limit("day", "acme", usd=0.08)
    assert [calls_until_refused(fake, tenant=tenant) for tenant in ("acme", "globex")] == [5, 3]
    assert balance("day", "acme").limit == seen.total("otel_claude_budget_limit", key="acme") == 0.08
    with pytest.raises(LimitExceeded, match="Raise its limit in the store"):
        call(fake, tenant="acme")
    set_limit("day", "acme")
    assert balance("day", "acme").limit == 0.05


def test_a_limit_with_no_key_is_for_every_key_that_has_none_of_its_own(seen, fake):
    seen.instrument(budgets=[Budget("day", usd={}.__getitem__, per="tenant")], store="memory://")
    set_limit("day", usd=0.05)
    set_limit("day", "small", usd=0.02)
    assert [calls_until_refused(fake, tenant=tenant) for tenant in ("acme", "small", None)] == [3, 1, 3]


def test_a_stored_limit_outlasts_the_window_and_keeps_to_its_unit(seen, fake):
    seen.instrument(budgets=[Budget("day", usd=1, tokens=10**6)], store="memory://")
    set_limit("day", tokens=5000)
    set_limit("day", usd=2)
    with time_machine.travel("2040-01-01"):
        assert (balance("day").limit, balance("day", unit="tokens").limit) == (2, 5000)


def test_another_process_changes_a_limit_for_the_very_next_call(seen, fake, shared_store):
    seen.instrument(budgets=[Budget("credit", usd=0, per="tenant", window="total")], store=shared_store)
    acme = ("budgets", "set", "credit", "--key", "acme", "--store", shared_store)
    assert reason(fake, tenant="acme") == "budget"
    for change, outcome in (("--usd=100", None), ("--usd=0.016", "budget"), ("--usd=100", None), ("--clear", "budget")):
        command(*acme, change)
        assert reason(fake, tenant="acme") == outcome
    assert balance("credit", "acme").spent == fake.usd == 2 * CALL


def test_a_pause_refuses_the_calls_that_have_all_of_its_labels(seen, fake, store):
    seen.instrument(store=store)
    assert (pause(tenant="acme", user=7), pause(user="7", tenant="acme"), pause(agent="digest")) == (True, False, True)
    assert reason(fake, tenant="acme", session="s", labels={"user": "7", "feature": "x"}) == "paused"
    assert reason(fake, name="digest") == "paused"
    assert [reason(fake, tenant=t, labels={"user": u}) for t, u in (("acme", 8), ("globex", 7), (None, None))] == [
        None
    ] * 3
    assert (resume(tenant="acme"), resume(tenant="acme", user=7)) == (False, True)
    assert reason(fake, tenant="acme", labels={"user": 7}) is None
    assert (fake.request_count, seen.total("otel_claude_stops_total", reason="paused")) == (4, 2)


def test_a_pause_of_everything_does_not_stick_to_a_run_and_ignores_on_limit(seen, fake):
    seen.instrument(limits=otel_claude.Limits(on_limit="warn"), store="memory://")
    pause(tenant="abuser")
    with otel_claude.run(tenant="acme"):
        pause()
        with pytest.raises(LimitExceeded, match="all calls are paused"):
            fake.client().messages.create(**params(stream=True))
        resume()
        call(fake)
    assert reason(fake, tenant="abuser") == "paused"


def test_another_process_pauses_and_resumes_calls_that_come_all_at_once(seen, fake, shared_store):
    async def reasons():
        async def one():
            async with otel_claude.run(tenant="acme"):
                await client.messages.create(**params())

        client = fake.async_client()
        outcomes = await asyncio.gather(*(one() for _ in range(20)), return_exceptions=True)
        return {outcome and outcome.reason for outcome in outcomes}

    seen.instrument(budgets=[Budget("day", usd=100)], store=shared_store)
    assert asyncio.run(reasons()) == {None}
    command("pause", "tenant=acme", "--store", shared_store)
    assert asyncio.run(reasons()) == {"paused"}
    command("resume", "tenant=acme", "--store", shared_store)
    assert asyncio.run(reasons()) == {None}
    assert (fake.request_count, balance("day").held) == (40, 0)


def test_operators_who_pause_at_once_lose_no_pause(shared_store):
    def pause_one(number):
        with closing(open_store(shared_store)) as store:
            controls.set_paused(store, {"tenant": str(number)}, True)

    with ThreadPoolExecutor(8) as pool, closing(open_store(shared_store)) as store:
        list(pool.map(pause_one, range(24)))
        assert len(controls.Pauses.read(store).all) == 24


def test_what_was_known_holds_through_an_outage_and_changes_fail_aloud(seen, fake, redis_server):
    seen.instrument(budgets=[Budget("day", usd=9, per="tenant")], store=redis_server.url)
    pause(tenant="abuser")
    set_limit("day", "acme", usd=0.05)
    redis_server.stop()
    assert (reason(fake, tenant="abuser"), calls_until_refused(fake, tenant="acme")) == ("paused", 3)
    for change in (pause, lambda: set_limit("day", usd=1), otel_claude.spend):
        with pytest.raises(StoreError):
            change()
    redis_server.start()
    assert balance("day", "acme").refused == 1


def test_with_no_budgets_an_outage_refuses_calls_only_if_asked_to(seen, fake, redis_server):
    seen.instrument(store=redis_server.url)
    redis_server.stop()
    assert reason(fake) is None
    seen.instrument(store=redis_server.url, on_store_error="refuse")
    assert reason(fake, limits=otel_claude.Limits(usd=1)) == reason(fake) == "budget"
    redis_server.start()
    assert otel_claude.spend(by=())[0]["usd"] == CALL


@pytest.mark.provokes_faults
def test_with_no_budgets_a_fault_in_the_ledger_fails_no_call(seen, fake, monkeypatch):
    seen.instrument(store="memory://")
    monkeypatch.setattr(Admission, "advance", None)
    assert (reason(fake), reason(fake, limits=otel_claude.Limits(usd=1))) == (None, "fault")


def test_limits_pauses_and_history_add_no_round_trip(seen, fake, relay):
    seen.instrument(budgets=[Budget("day", usd=0, per=("tenant", "user"))], store=relay.url)
    pause(tenant="other")
    set_limit("day", ("acme", "u7"), usd=100)
    call(fake, tenant="acme", labels={"user": "u7"})
    relay.trips = 0
    call(fake, tenant="acme", labels={"user": "u7"})
    assert relay.trips == 2
    assert otel_claude.spend(by="user")[0]["calls"] == 2


def test_mistakes_are_named(seen):
    for function in (pause, resume, otel_claude.spend, lambda: set_limit("day", usd=1)):
        with pytest.raises(RuntimeError, match="budgets= or store="):
            function()
    seen.instrument(budgets=[Budget("day", usd=1)], store="memory://")
    for mistake, cause in (
        (lambda: set_limit("days", usd=1), "no budget named 'days'"),
        (lambda: set_limit("day", "acme", usd=1), "has no per="),
        (lambda: set_limit("day", tokens=1), "counts usd"),
        (lambda: set_limit("day", usd=float("nan")), "finite"),
        (lambda: set_limit("day", None, usd=10), "give no key"),
        (lambda: pause(tenant=None), "tenant is None"),
        (lambda: pause(model="opus"), "cannot be a label"),
    ):
        with pytest.raises((KeyError, TypeError, ValueError), match=cause):
            mistake()
    assert balance("day").limit == 1


def test_a_long_tenant_can_be_steered_by_the_name_that_spend_shows(seen, fake):
    seen.instrument(budgets=[Budget("day", usd=5, per="tenant")], store="memory://")
    call(fake, tenant=(tenant := "L" * 300))
    shown = otel_claude.spend(by="tenant")[0]["tenant"]
    set_limit("day", shown, usd=2)
    pause(tenant=shown)
    assert (balance("day", tenant).limit, reason(fake, tenant=tenant)) == (2, "paused")
    assert reason(fake, tenant=shown) is None
