"""What plans and credit need: refunds, `when=`, windows, top-ups, and a stop that a customer may read."""

import json
import queue
import time
from datetime import UTC, datetime
from decimal import Decimal

import pytest
import time_machine
from prometheus_client import generate_latest

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits, balance, charge, instrument, set_limit, spend
from otel_claude.ledger import ledger
from otel_claude.ledger.stores import open_store
from otel_claude.ledger.stores.base import Account, Charge, Claim, Entry, Lease, Sums

from .support import CALL, Unanswered, call, calls_until_refused, command

YEAR = datetime.now(UTC).year + 2  # Redis forgets by its own clock


def charge_to(tenant, usd, what="work"):
    with otel_claude.run(tenant=tenant):
        charge(usd, what)


def test_a_refund_is_a_row_of_its_own_and_takes_no_balance_below_zero(seen, store):
    seen.instrument(budgets=[Budget("all", usd=20, window="total"), Budget("own", usd=20, per="tenant")], store=store)
    charge_to("acme", 2)
    charge_to("globex", 5)
    charge_to("acme", Decimal("-3.5"), "refund")
    assert (balance("all").spent, balance("own", "acme").spent, balance("own", "globex").spent) == (3.5, 0, 5)
    assert [(row["fee"], row["usd"]) for row in spend(by="fee")] == [("work", 7), ("refund", -3.5)]
    charge_to("acme", 1)
    assert balance("own", "acme").spent == 1


def test_a_refund_leaves_runs_and_metrics_alone(seen, fake):
    seen.instrument(store="memory://")
    with otel_claude.run(limits=Limits(usd=1)) as run:
        charge(1, "ocr")
        charge(-1, "refund")
        with pytest.raises(LimitExceeded):
            call(fake)
    assert run.usd == run.costs["fees"] == 1
    assert b" -" not in b"".join(line for line in generate_latest(seen.registry).splitlines() if line[:1] != b"#")


def test_a_refund_shows_in_the_table_and_the_csv(shared_store):
    instrument(store=shared_store)
    charge_to("acme", -1.5, "refund")
    assert "-$1.5000" in command("spend", "--store", shared_store)
    assert "acme,refund,-1.500000000," in command("spend", "--store", shared_store, "--by", "tenant,fee", "--csv")


def test_a_refund_with_no_ledger_is_not_lost_in_silence(seen, caplog):
    charge(-1, "refund")
    assert "refund of $1 is not kept" in caplog.text


def test_a_refund_of_a_lapsed_hold_and_its_late_settling_stay_above_zero(store, monkeypatch):
    instrument(budgets=[Budget("all", usd=20, window="total")], store=store)
    monkeypatch.setattr(ledger, "LEASE_SECONDS", -1)
    with Unanswered():
        charge(-1, "refund")
        assert (balance("all").spent, balance("all").estimated) == (0, 0)
    assert balance("all").spent == CALL


def test_a_refund_keeps_its_place_among_the_charges_of_an_outage(redis_server):
    instrument(budgets=[Budget("all", usd=2000, window="total")], store=redis_server.url)
    redis_server.stop()
    for usd in [1] * 150 + [-500] + [1] * 300:
        charge(usd, "work")
    redis_server.start()
    assert balance("all").spent == 300


def test_credit_ignores_what_was_spent_on_another_plan(store, fake):
    plans = {"acme": "monthly"}
    monthly = Budget("monthly", usd=12, per="tenant", window="month", when=lambda key: plans[key] == "monthly")
    credit = Budget("credit", usd=0, per="tenant", window="total", when=lambda key: plans[key] == "credit")
    instrument(budgets=[monthly, credit], store=store)
    call(fake, tenant="acme")
    charge_to("acme", 12)
    assert calls_until_refused(fake, tenant="acme") == 0
    plans["acme"] = "credit"
    set_limit("credit", "acme", usd=10)
    assert (balance("credit", "acme").spent, balance("credit", "acme").limit) == (0, 10)
    call(fake, tenant="acme")
    assert (balance("credit", "acme").spent, balance("monthly", "acme").spent) == (CALL, 12 + CALL)
    assert spend(by="tenant")[0]["usd"] == 12 + 2 * CALL


@pytest.mark.parametrize("broken", [{"when": {}.__getitem__}, {"starts_on": {}.__getitem__}, {"starts_on": len}])
def test_a_broken_function_refuses_calls_and_loses_no_charge(fake, broken):
    instrument(budgets=[Budget("month", usd=5, per="tenant", window="month", **broken)], store="memory://")
    set_limit("month", usd=100)
    with pytest.raises(LimitExceeded, match="when= or starts_on= function failed"):
        call(fake, tenant="")
    charge_to("", 1)
    instrument(budgets=[Budget("month", usd=5, per="tenant", window="month")], store="memory://")
    assert balance("month", "").spent == 1


async def later(key):
    return True


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"when": True}, "function of the key"),
        ({"when": later}, "async"),
        ({"starts_on": 15}, "needs window='month'"),
        ({"starts_on": 32, "window": "month"}, "from 1 to 31"),
        ({"starts_on": "1", "window": "month"}, "must be a number"),
    ],
)
def test_a_wrong_budget_is_explained(wrong, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Budget("any", usd=1, **wrong)


@pytest.mark.parametrize(
    ("options", "now", "resets_at"),
    [
        ({"window": "minute"}, "2030-03-05 10:15:59", "2030-03-05 10:16"),
        ({"window": "week"}, "2030-03-10 23:59", "2030-03-11 00:00"),
        ({"window": "week", "timezone": "America/Los_Angeles"}, "2030-03-04 08:00", "2030-03-11 07:00"),
        ({"window": "month", "starts_on": 15}, "2030-12-15 00:00", "2031-01-15 00:00"),
        ({"window": "month", "starts_on": 15}, "2031-01-14 23:59", "2031-01-15 00:00"),
        ({"window": "month", "starts_on": 31}, "2030-02-27 12:00", "2030-02-28 00:00"),
        ({"window": "month", "starts_on": 31}, "2030-02-28 12:00", "2030-03-31 00:00"),
        ({"window": "month", "starts_on": lambda key: None}, "2030-02-28 12:00", "2030-03-01 00:00"),
    ],
)
def test_a_window_ends_when_it_should(fake, options, now, resets_at):
    instrument(budgets=[Budget("some", usd=1, **options)], store="memory://")
    end = datetime.fromisoformat(resets_at + "Z")
    with time_machine.travel(datetime.fromisoformat(now + "Z"), tick=False) as clock:
        charge(1, "work")
        clock.move_to(end.timestamp() - 1)
        with pytest.raises(LimitExceeded) as refusal:
            call(fake)
        assert refusal.value.resets_at == end
        clock.move_to(end)
        call(fake)
        assert balance("some").spent == CALL


def test_each_key_has_its_own_month_in_balances_listings_and_gauges(seen, shared_store):
    days = {"acme": 5, "globex": 20}
    seen.instrument(
        budgets=[Budget("plan", usd=9, per="tenant", window="month", starts_on=days.get)], store=shared_store
    )
    with time_machine.travel(datetime(YEAR, 3, 10, tzinfo=UTC)) as clock:
        charge_to("acme", 1)
        charge_to("globex", 2)
        listed = json.loads(command("budgets", "--store", shared_store, "--json"))
        assert [(row["key"], row["resets_at"][5:10]) for row in listed] == [("globex", "03-20"), ("acme", "04-05")]
        gauges = [line for line in generate_latest(seen.registry).decode().splitlines() if "budget_spent" in line]
        assert sorted(line.split()[-1] for line in gauges if line[0] != "#") == ["1.0", "2.0"]
        clock.move_to(datetime(YEAR, 3, 20, tzinfo=UTC))
        assert (balance("plan", "acme").spent, balance("plan", "globex").spent) == (1, 0)


def test_the_new_settings_can_come_from_a_file(tmp_path):
    file = tmp_path / "settings.toml"
    file.write_text(
        'store = "memory://"\ntimezones = ["Asia/Tokyo"]\n'
        '[[budgets]]\nname = "plan"\nusd = 5\nwindow = "month"\nstarts_on = 9\n'
        '[[budgets]]\nname = "throttle"\ntokens = 5\nwindow = "minute"\n'
    )
    instrument(config=file)
    assert balance("plan").resets_at.day == 9
    assert balance("throttle").resets_at.timestamp() <= time.time() + 60
    assert spend(timezone="Asia/Tokyo") == []


def heard(notices):
    otel_claude.flush()
    return [notices.get().spent for _ in range(notices.qsize())]


def test_a_top_up_earns_no_notice_until_the_new_money_runs_low(store):
    notices = queue.Queue()
    instrument(budgets=[Budget("credit", usd=100, window="total")], store=store, on_budget_warning=notices.put)
    charge(95, "work")
    assert heard(notices) == [95]
    set_limit("credit", usd=110)
    for usd in (1, 11):
        charge(usd, "work")
    assert heard(notices) == []
    for usd in (1, 1):
        charge(usd, "work")
    assert heard(notices) == [108]


def test_a_throttle_earns_a_notice_an_hour_and_not_one_a_minute():
    notices = queue.Queue()
    instrument(budgets=[Budget("rate", usd=1, window="minute")], store="memory://", on_budget_warning=notices.put)
    for minute in range(70):
        with time_machine.travel(datetime(2030, 1, 1, tzinfo=UTC).timestamp() + 60 * minute, tick=False):
            charge(0.9, "work")
    assert heard(notices) == [0.9, 0.9]


@pytest.mark.parametrize(
    "settings", [{"budgets": [Budget("day", usd=0)]}, {"limits": Limits(usd=0)}, {"limits": Limits(turns=0)}]
)
def test_what_a_customer_is_sent_has_no_advice_for_the_programmer(fake, settings):
    instrument(store="memory://", **settings)
    with pytest.raises(LimitExceeded, match=r"(Budget|Limits)\(") as refusal:
        call(fake)
    facts = refusal.value.to_dict()
    assert "(" not in json.dumps(facts)
    assert ("resets at" in facts["message"]) == ("budgets" in settings)


def test_no_command_to_redis_has_more_arguments_than_a_serverless_one_takes(redis_server, monkeypatch):
    import redis

    sizes, execute = [], redis.Redis.execute_command
    monkeypatch.setattr(
        redis.Redis, "execute_command", lambda *args, **more: sizes.append(len(args)) or execute(*args, **more)
    )
    store, claims = open_store(redis_server.url), [Claim(Account(f"group{n}", "key"), 10**6, 1) for n in range(8)]
    store.renew([Lease(str(n), claims) for n in range(250)], 60)
    entries = [Entry(int(time.time()), "{}", Sums(1))]
    levels = store.settle("writer", [Charge(n + 1, str(n), claims, entries) for n in range(250)])
    assert (len(levels), levels[-1].spent, levels[-1].held) == (2000, 250, 0)
    assert 1000 < max(sizes) < 3999


def test_a_budget_whose_function_fails_promises_the_customer_no_reset(fake):
    instrument(budgets=[Budget("plan", usd=5, per="tenant", when={}.__getitem__)], store="memory://")
    with pytest.raises(LimitExceeded) as stop:
        call(fake, tenant="acme")
    assert stop.value.resets_at is None
    assert "resets" not in stop.value.to_dict()["message"]
