"""Periods of `spend()` in time zones: each dollar is on one invoice."""

import json
import random
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import time_machine

import otel_claude
from otel_claude import Budget, charge, instrument, spend
from otel_claude.testing import FakeClaude
from tests.support import params

from .support import CALL, REPLY, call, command, invoke

LA, INDIA = ZoneInfo("America/Los_Angeles"), ZoneInfo("Asia/Kolkata")
YEAR = datetime.now(UTC).year + 2  # Redis forgets by its own clock


def charge_at(moment, usd, **keys):
    with time_machine.travel(moment.timestamp(), tick=False), otel_claude.run(**keys):
        charge(usd, "work")


def at(month, day, hour=0, zone=UTC):
    return datetime(YEAR, month, day, hour, tzinfo=zone)


def usd(**question):
    return sum(row["usd"] for row in spend(by=(), **question))


def test_months_in_a_budgets_zone_are_exact_however_they_are_asked_for(store):
    instrument(budgets=[Budget("month", usd=500, window="month", timezone=LA.key)], store=store)
    charge_at(at(1, 31, 18, LA), 7)
    charge_at(at(2, 1, 10, LA), 5)
    with time_machine.travel(at(2, 2, 20)):
        assert usd(since=at(1, 1, zone=LA), until=at(2, 1, zone=LA)) == usd(until=at(2, 1, zone=LA)) == 7
        assert usd(since=date(YEAR, 1, 1), until=f"{YEAR}-02-01", timezone=LA.key) == 7
        assert usd(since=f"{YEAR}-02-01T00:00-08:00") == usd(since=datetime(YEAR, 2, 1), timezone=LA.key) == 5
        assert usd(timezone=LA.key) == usd(since="yesterday", until="today", timezone=LA.key) == 5
        assert usd(since="1d", timezone=LA.key) == 5
        assert (usd(), usd(until=date(YEAR, 2, 1))) == (12, 0)


@pytest.mark.parametrize("begins", [(3, 1), (9, 1), (10, 20)], ids=str)
def test_every_zones_days_match_a_count_by_hand_across_changes_of_the_clock(store, begins):
    names = [LA.key, INDIA.key, "America/Santiago", "America/Havana", "Australia/Lord_Howe", "Pacific/Kiritimati"]
    instrument(store=store, timezones=[*names, "Europe/London"])
    chance = random.Random(1)
    moments = [at(*begins) + timedelta(minutes=15 * chance.randrange(35 * 96), seconds=-(n % 2)) for n in range(400)]
    for moment in moments:
        charge_at(moment, 1)
    first = date(YEAR, *begins) + timedelta(days=2)
    with time_machine.travel(at(*begins) + timedelta(days=40)):
        for name in (*names, "Europe/London", "UTC"):
            days = Counter(moment.astimezone(ZoneInfo(name)).date() for moment in moments)
            rows = spend(since=first, until=first + timedelta(days=30), by="day", timezone=name)
            wanted = {str(day): count for day, count in days.items() if 0 <= (day - first).days < 30}
            assert {row["day"]: row["usd"] for row in rows} == wanted


@pytest.mark.parametrize(
    ("question", "cause"),
    [
        ({"timezone": "Asia/Tokyo"}, r"instrument\(timezones=\['Asia/Tokyo'\]\)"),
        ({"timezone": "Pacific"}, "timezone must be an IANA name"),
        ({"since": datetime(2026, 2, 1, tzinfo=INDIA)}, "since must be a midnight in UTC or America/Los_Angeles"),
        ({"since": "2026-02-01", "until": "2026-02-03T12:30"}, r"until must be a midnight.*timezones="),
    ],
)
def test_any_other_time_is_an_error_that_says_what_to_set(question, cause):
    instrument(store="memory://", timezones=[LA.key])
    with pytest.raises(ValueError, match=cause):
        spend(**question)


def test_a_zone_that_has_the_days_of_a_kept_one_needs_no_naming():
    instrument(store="memory://", timezones=[LA.key])
    charge_at(at(1, 31, 18, LA), 7)
    charge_at(at(2, 1, 10, LA), 5)
    with time_machine.travel(at(2, 2, 20)):
        assert (usd(timezone="US/Pacific"), usd(timezone="Etc/UTC")) == (5, 12)
        assert usd(until=at(2, 1, zone=ZoneInfo("US/Pacific"))) == 7
        assert [row["day"][5:] for row in spend(since=at(1, 1), until=at(2, 1, zone=LA), by="day")] == ["01-31"]
        with pytest.raises(ValueError, match="not in Europe/London"):  # it agrees with UTC only in winter
            spend(timezone="Europe/London")


@pytest.mark.parametrize("wrong", ["Europe/Paris", ["Paris"], [None], 5])
def test_bad_zones_are_refused(wrong):
    with pytest.raises((TypeError, ValueError), match="timezones must be"):
        instrument(store="memory://", timezones=wrong)


def test_a_process_that_names_no_zone_keeps_and_reads_the_stores(shared_store):
    instrument(store=shared_store, timezones=[LA.key])
    otel_claude.uninstrument()
    otel_claude.housekeeping.ledgers.clear()
    instrument(store=shared_store)
    charge_at(at(1, 31, 18, LA), 7)
    with time_machine.travel(at(2, 5)):
        options = ("--store", shared_store, "--until", f"{YEAR}-02-01", "--by", "day")
        [row] = json.loads(command("spend", *options, "--timezone", LA.key, "--json"))
        assert (row["day"], row["usd"]) == (f"{YEAR}-01-31", 7)
        assert f"{YEAR}-01-01 to {YEAR}-01-31, whole days in {LA}" in command("spend", *options, "--timezone", LA.key)
        outcome = invoke("spend", *options, "--timezone", INDIA.key)
        assert (outcome.exit_code, "timezones=" in outcome.stderr) == (2, True)


def test_spending_from_before_a_zone_was_named_is_never_guessed_at_an_invoices_edge(store):
    instrument(store=store)
    charge_at(at(1, 1, 3), 1)
    charge_at(at(1, 10, 12), 2)
    instrument(store=store, timezones=[LA.key])
    charge_at(at(1, 31, 18, LA), 4)
    with time_machine.travel(at(2, 5)):
        with pytest.raises(ValueError, match=f"begin the next, at {YEAR}-01-01T00:00Z"):
            spend(until=f"{YEAR}-02-01", timezone=LA.key)
        rows = spend(since=f"{YEAR}-01-01T00:00Z", until=f"{YEAR}-02-01", timezone=LA.key, by="day")
    assert [(row["day"][5:], row["usd"]) for row in rows] == [("01-31", 4), ("01-10", 2), ("01-01", 1)]


def test_a_batch_is_on_the_local_day_of_its_creation(store):
    instrument(store=store, timezones=[LA.key])
    client = FakeClaude([REPLY]).client()
    with time_machine.travel(at(1, 31, 23, LA).timestamp()):
        batch = client.messages.batches.create(requests=[{"custom_id": "a", "params": params()}])
    with time_machine.travel(at(2, 1, 5, LA).timestamp()):
        list(client.messages.batches.results(batch.id))
        assert (usd(until=at(2, 1, zone=LA)), usd(timezone=LA.key)) == (CALL / 2, 0)


def test_an_unknown_name_is_an_error_and_an_idle_label_is_not(fake):
    instrument(budgets=[Budget("team", usd=5, per=("tenant", "team"))], store="memory://")
    with time_machine.travel(at(1, 20)):
        call(fake, labels={"user": "ann"})
    with time_machine.travel(at(2, 2)):
        call(fake)
        assert [list(row.values())[:3] for row in spend(by=("user", "team"))] == [[None, None, CALL]]
        with pytest.raises(ValueError, match="has the label 'inference_geo'"):
            spend(by="inference_geo")


def test_history_has_who_bills_each_call_unless_a_label_has_that_name(fake):
    instrument(store="memory://")
    call(fake)
    call(fake, labels={"provider": "clinic"})
    fake.client(base_url="https://relay.invalid").messages.create(**params())
    charge(1, "ocr")
    assert {row["provider"] for row in spend(by="provider")} == {"anthropic", "clinic", "relay.invalid", None}
