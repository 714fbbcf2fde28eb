"""`spend()` and `charge()`."""

import asyncio
import time
from datetime import UTC, date, datetime, timedelta

import pytest
import time_machine

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits, balance, charge, spend
from otel_claude.ledger import ledger
from otel_claude.testing import Fail, FakeClaude, Reply
from tests.support import MODEL, params

from .support import CALL, Unanswered, call


def usd(**question):
    return sum(row["usd"] for row in spend(by=(), **question))


def test_rows_have_their_labels_and_the_invoices_kinds_with_the_largest_first(seen, fake, store):
    seen.instrument(store=store)
    call(fake, "helper", tenant="globex", session="s1", labels={"user": "u1"})
    for session in "ab":
        call(fake, "helper", tenant="acme", session=session, labels={"user": session})
    assert spend()[0] == {
        "tenant": "acme",
        "model": MODEL,
        "usd": 2 * CALL,
        "estimated_usd": 0,
        "calls": 2,
        "uncached_input_tokens": 10,
        "cache_read_input_tokens": 0,
        "output_tokens": 1998,
        "cache_creation_5m_input_tokens": 0,
        "cache_creation_1h_input_tokens": 0,
        "web_search_requests": 0,
    }
    assert [row["tenant"] for row in spend()] == ["acme", "globex"]
    assert {row["user"] for row in spend(by="user")} == {"a", "b", "u1"}
    [row] = spend(by=("agent", "day", "service_tier", "fee"))
    assert list(row.values())[:5] == ["helper", f"{datetime.now(UTC):%Y-%m-%d}", "standard", None, 3 * CALL]


@pytest.mark.parametrize("ttl", ["5m", "1h"])
@pytest.mark.parametrize("stream", [False, True])
def test_cached_tokens_are_counted_by_kind(seen, ttl, stream):
    seen.instrument(store="memory://")
    fake, cache = FakeClaude(["Yes."]), {"type": "ephemeral", "ttl": ttl}
    request = params(system=[{"type": "text", "text": "Be brief. " * 8000, "cache_control": cache}], max_tokens=128_000)
    client = fake.client(timeout=60)
    for _ in range(3):
        if stream:
            with client.messages.stream(**request) as events:
                usage = events.get_final_message().usage
        else:
            usage = client.messages.create(**request).usage
    [row], cached = spend(), usage.cache_read_input_tokens
    assert (row[f"cache_creation_{ttl}_input_tokens"], row["cache_read_input_tokens"]) == (cached, 2 * cached)
    assert cached > 10_000
    assert (row["usd"], row["estimated_usd"]) == (pytest.approx(fake.usd, abs=1e-12), 0)


def test_each_model_that_served_has_its_own_row(seen):
    seen.instrument(store="memory://")
    passes = [
        {"type": "message", "input_tokens": 100, "output_tokens": 10},
        {"type": "advisor_message", "model": "claude-opus-4-6", "input_tokens": 1000, "output_tokens": 100},
        {"type": "message", "input_tokens": 200, "output_tokens": 20},
    ]
    usage = {"iterations": passes, "server_tool_use": {"web_search_requests": 2}}
    call(FakeClaude([Reply(input_tokens=300, output_tokens=30, usage=usage)]))
    rows = [(row["model"], row["calls"], row["output_tokens"], row["web_search_requests"]) for row in spend()]
    assert rows == [(MODEL, 1, 30, 2), ("claude-opus-4-6", 0, 100, 0)]
    assert usd() == pytest.approx(seen.cost())


def test_what_is_not_known_is_marked_and_what_is_free_is_left_out(seen, store, monkeypatch):
    seen.instrument(store=store)
    with pytest.raises(Exception, match="400"):
        call(FakeClaude([Fail(400)]))
    assert spend() == []
    monkeypatch.setattr(ledger, "LEASE_SECONDS", -1)
    with Unanswered():
        [lapsed] = spend()
        assert lapsed["usd"] == lapsed["estimated_usd"] > CALL
    assert [(row["usd"], row["estimated_usd"], row["calls"]) for row in spend()] == [(CALL, 0, 1)]


def test_days_are_in_utc_a_month_is_the_default_and_400_days_are_kept(seen, fake):
    seen.instrument(store="memory://")
    for moment in ("2030-01-31 23:59", "2030-02-01 00:00", "2030-02-10 12:00", "2030-02-10 13:00"):
        with time_machine.travel(datetime.fromisoformat(moment + "Z"), tick=False):
            call(fake)
    with time_machine.travel(datetime(2030, 2, 20, tzinfo=UTC)) as clock:
        assert [(row["day"], row["calls"]) for row in spend(by="day")] == [("2030-02-10", 2), ("2030-02-01", 1)]
        assert usd(until=date(2030, 2, 1)) == usd(since="2030-01-01", until="2030-02-01") == CALL
        clock.move_to(datetime(2030, 2, 10, 18, tzinfo=UTC) + timedelta(days=400))
        otel_claude.flush()
        assert usd(since=date(1, 1, 1)) == 2 * CALL


def test_the_last_hour_is_kept_by_the_minute(seen, fake, store):
    seen.instrument(store=store)
    now = time.time()
    for minutes, tenant in ((55, "earlier"), (12, "earlier"), (8, "now"), (0, "now")):
        with time_machine.travel(now - minutes * 60, tick=False):
            call(fake, tenant=tenant)
    assert [(row["tenant"], row["calls"]) for row in spend(since="10m")] == [("now", 2)]
    assert [(row["tenant"], row["calls"]) for row in spend(since="1h", until=timedelta(minutes=10))] == [("earlier", 2)]


def test_odd_labels_stay_text_and_apart(seen, fake, store):
    seen.instrument(store=store)
    tenants = ["", "null", '","model":"x', "a\0b", "\ud800", "é", "\\", "x" * 300, "x" * 301]
    for tenant in tenants:
        call(fake, tenant=tenant)
    rows = spend()
    assert (len(rows), {row["model"] for row in rows}) == (len(tenants), {MODEL})
    assert {row["tenant"] for row in rows} > set(tenants[:-2])


@pytest.mark.parametrize(
    ("question", "cause"),
    [
        ({"by": "session"}, "not kept by session"),
        ({"by": "usd"}, "cannot be a label"),
        ({"by": 5}, "names of labels"),
        ({"since": "soon"}, "since must be a time"),
        ({"until": 5}, "until must be a date"),
        ({"since": "1d", "until": "2d"}, "later than until"),
    ],
)
def test_a_bad_question_is_explained(seen, question, cause):
    seen.instrument(store="memory://")
    with pytest.raises((TypeError, ValueError), match=cause):
        spend(**question)


def test_a_charge_counts_for_the_runs_the_budgets_and_history(seen, fake, store):
    seen.instrument(budgets=[Budget("day", usd=1, tokens=10**6, per="tenant")], store=store)
    with otel_claude.run(tenant="acme") as outer, otel_claude.run() as inner:
        call(fake)
        charge(2, "ocr")
        with pytest.raises(LimitExceeded, match="budget 'day'"):
            call(fake)
    assert outer.usd == inner.usd == balance("day", "acme").spent == 2 + CALL
    assert outer.costs["fees"] == 2
    assert balance("day", "acme", unit="tokens").spent == outer.tokens == 1004
    rows = spend(by=("tenant", "fee", "model", "service_tier"))
    assert list(rows[0].values())[:7] == ["acme", "ocr", None, None, 2, 0, 0]


def test_a_charge_uses_up_a_runs_cap_with_no_ledger(seen, fake):
    with otel_claude.run(limits=Limits(usd=1)), pytest.raises(LimitExceeded, match="the run's cap"):
        charge(1, "search")
        call(fake)


def test_a_charge_on_an_event_loop_does_not_wait_for_the_store(seen, relay):
    async def seconds_to_charge():
        began = time.monotonic()
        charge(0.5, "ocr")
        return time.monotonic() - began

    seen.instrument(budgets=[Budget("day", usd=1)], store=relay.url)
    relay.lag = 1.5
    assert asyncio.run(seconds_to_charge()) < 1.5
    relay.lag = 0
    assert balance("day").spent == 0.5


@pytest.mark.parametrize("wrong", [(-(10**7), "x"), (float("nan"), "x"), ("1", "x"), (10**7, "x"), (1, ""), (1, None)])
def test_a_bad_charge_is_refused_and_adds_nothing(seen, wrong):
    with otel_claude.run() as run, pytest.raises((TypeError, ValueError), match=r"^(usd|what) must be"):
        charge(*wrong)
    assert run.usd == 0
