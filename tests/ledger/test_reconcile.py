"""`otel-claude reconcile`, against FakeClaude's reports."""

import json
import os
import time
from datetime import UTC, datetime

import anthropic
import pytest
import time_machine

import otel_claude
from otel_claude import Price
from otel_claude.testing import FakeClaude, Reply, reports, wire
from tests.support import MODEL, params

from .support import CALL, NEEDS_REPORTS, REPLY, invoke

pytestmark = NEEDS_REPORTS
KEY = "sk-ant-admin01-secret"


class Books:
    """A ledger, a fake that bills, and a clock."""

    def __init__(self, fake, store, clock):
        self.fake, self.store, self._clock = fake, store, clock
        self.instrument()

    def instrument(self, **settings):
        otel_claude.instrument(store=self.store, **settings)

    def on(self, day, hour=12, month=1):
        self._clock.move_to(datetime(2027, month, day, hour, tzinfo=UTC))

    def call(self, times=1, **options):
        for _ in range(times):
            self.fake.client(**options).messages.create(**params())

    def call_elsewhere(self, times=1, **settings):
        otel_claude.uninstrument()
        self.call(times, api_key="other")
        self.instrument(**settings)

    def run(self, *options):
        return invoke("reconcile", "--store", self.store, *options)

    def result(self, *options):
        outcome = self.run("--json", *options)
        assert outcome.exit_code == 0, outcome.output
        result = json.loads(outcome.stdout)
        for figures in (result, *result["rows"]):
            assert sum(figures["causes"].values()) == pytest.approx(figures["gap_usd"], abs=1e-8)
        return result

    def exported(self, path, factor=1):
        """The Console's file for January."""
        client = self.fake.client(api_key=KEY)
        rows = client.beta.organization.analytics.cost.list(
            starting_at="2027-01-01T00:00:00Z",
            ending_at="2027-02-01T00:00:00Z",
            time_bucket_width="1d",
            group_by=["model", "token_type"],
            limit=2,
        )
        kinds = {"uncached_input_tokens": "input_no_cache", "output_tokens": "output"}
        lines = [
            f"{row.starting_at:%F},Claude Sonnet 4.6,{kinds[row.group.token_type]},{usd:.2f}\n"
            for row in rows
            if (usd := float(row.cost.list_amount) / 100 * factor)
        ]
        path.write_text("".join(["usage_date_utc,model,token_type,cost_usd\n", *lines]))
        os.utime(path, (time.time(), time.time()))
        return str(path)


@pytest.fixture
def books(tmp_path, monkeypatch):
    script = [REPLY]
    fake = FakeClaude(lambda request: script[0])
    with fake.serve() as url, time_machine.travel(datetime(2027, 1, 2, tzinfo=UTC)) as clock:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("ANTHROPIC_ADMIN_KEY", KEY)
        monkeypatch.setenv("NO_PROXY", "*")
        books = Books(fake, f"sqlite://{tmp_path}/ledger.db", clock)
        books.script = script
        yield books


def test_caching_searches_fast_mode_regions_and_batches_all_agree(books):
    client = books.fake.client()
    books.script[0] = Reply("Yes.", usage={"server_tool_use": {"web_search_requests": 2}})
    for ttl in ("5m", "1h", "1h"):
        system = [{"type": "text", "text": ttl * 9000, "cache_control": {"type": "ephemeral", "ttl": ttl}}]
        client.messages.create(**params(system=system))
    books.script[0] = REPLY
    client.messages.create(**params(inference_geo="us"))
    client.messages.create(**params(model="claude-opus-5"), extra_body={"speed": "fast"})
    batch = client.messages.batches.create(requests=[{"custom_id": "a", "params": params(model="claude-haiku-4-5")}])
    list(client.messages.batches.results(batch.id))
    books.on(3)
    result = books.result("--fail-over", "0%")
    assert result["ledger_usd"] == result["billed_usd"] == pytest.approx(books.fake.usd)
    assert (len(result["rows"]), result["causes"]) == (3, {})
    assert "The ledger and the bill agree." in books.run().stdout


def test_a_key_that_is_used_elsewhere_is_named_and_fails_the_check(books):
    books.call(9)
    books.call_elsewhere()
    books.on(3)
    result = books.result("--fail-over", "10%")
    assert (result["causes"], result["prices"]) == ({"unseen": CALL}, {})
    outcome = books.run("--fail-over", "5%")
    assert (outcome.exit_code, "10.00% of the bill" in outcome.stderr) == (1, True)
    ours = outcome.stdout.split("keys most: ")[1].split()[0]
    assert books.result("--key", ours)["gap_usd"] == 0


@pytest.mark.parametrize("price", [Price(input=2, output=10), Price(input=3, output=20)], ids=["low", "high"])
def test_the_printed_prices_close_a_gap_of_price_beside_unseen_spending(books, price):
    books.script[0] = Reply(input_tokens=5000, output_tokens=1000)
    books.instrument(prices={MODEL: price})
    books.call(2)
    books.call_elsewhere()
    books.on(3)
    result = books.result()
    assert result["causes"] == pytest.approx({"unseen": 0.03, "price": 0.06 - result["ledger_usd"]})
    printed = json.loads(books.run().stdout.split("prices=")[1].splitlines()[0])
    books.instrument(prices=printed)
    books.call()
    books.on(4)
    assert books.result("--since", "2027-01-03")["causes"] == {}


@pytest.mark.parametrize("factor", [0.8, 1, 1.25])
def test_a_file_with_no_tokens_tells_a_price_from_unseen_spending(books, tmp_path, factor):
    books.script[0] = Reply(input_tokens=150_000, output_tokens=1000)
    for day, times in ((2, 20), (3, 30), (4, 10)):
        books.on(day)
        books.call(times)
    books.call_elsewhere(10)
    books.on(20)
    result = books.result(books.exported(tmp_path / "costs.csv", factor))
    assert result["causes"]["unseen"] == pytest.approx(4.65 * factor, abs=0.03)
    assert result["causes"].get("price", 0) == pytest.approx(27.9 * (factor - 1), abs=0.05)
    inputs = [price["input"] for price in result["prices"].values()]
    assert inputs == ([] if factor == 1 else [pytest.approx(3 * factor, rel=0.001)])


def test_a_day_that_is_not_finished_is_marked_and_is_no_gap(books):
    books.on(2, 23)
    books.call()
    books.on(3, 1)
    books.fake.report_lag = 3 * 3600
    [row] = books.result("--fail-over", "0%")["rows"]
    assert (row["ledger_usd"], row["billed_usd"], row["gap_usd"], row["finished"]) == (CALL, 0, 0, False)
    assert "not finished" in books.run().stdout


def test_a_batch_that_is_billed_the_next_day_cancels_out(books):
    client = (fake := books.fake).client()
    fake._batches._held = True
    batch = client.messages.batches.create(requests=[{"custom_id": "a", "params": params()}])
    books.on(3)
    fake.end_batches()
    list(client.messages.batches.results(batch.id))
    books.on(4)
    rows = books.result("--fail-over", "0%")["rows"]
    assert [row["causes"] for row in rows] == [{"timing": -CALL / 2}, {"timing": CALL / 2}]


def test_an_unread_batch_is_a_gap_of_estimates(books):
    books.fake.client().messages.batches.create(requests=[{"custom_id": "a", "params": params(max_tokens=9000)}])
    books.on(9)
    result = books.result()
    assert result["causes"] == {"estimates": pytest.approx(CALL / 2 - result["ledger_usd"])}


def test_what_others_bill_is_left_out(books):
    import httpx

    other = FakeClaude([REPLY])
    books.call()
    books.call(base_url="https://proxy.invalid")
    otel_claude.charge(3, "ocr")
    otel_claude.charge(-1, "refund")
    vertex = anthropic.AnthropicVertex(
        region="global", project_id="p", access_token="t", http_client=other.http_client()
    )
    vertex.messages.create(**params())
    login = {"authorization": "Bearer sk-ant-oat01-x"}
    other.http_client(httpx).post("http://fake-claude.invalid/v1/messages", json=params(), headers=login)
    books.on(3)
    result = books.result("--include", "proxy.invalid")
    assert (result["ledger_usd"], result["gap_usd"]) == (2 * CALL, 0)
    assert result["left_out_usd"] == {"charge()": 2, "gcp.vertex_ai": CALL, "subscription": CALL}
    assert "proxy.invalid $0.0150" in books.run().stdout


def test_gaps_of_opposite_signs_do_not_cancel(books):
    FakeClaude([REPLY]).client().messages.create(**params())
    books.on(9)
    books.call_elsewhere()
    books.on(10)
    assert books.result()["causes"] == {"unseen": CALL, "unbilled": -CALL}
    assert books.run("--fail-over", "50%").exit_code == 1


def test_a_period_of_several_months_is_asked_for_in_parts(books):
    for month in (1, 2, 3):
        books.on(15, month=month)
        books.call()
    books.on(1, month=4)
    result = books.result("--since", "2027-01-01")
    assert [(row["day"][5:], row["gap_usd"]) for row in result["rows"]] == [("01-15", 0), ("02-15", 0), ("03-15", 0)]


@pytest.mark.parametrize(
    ("variables", "options", "cause"),
    [
        ({"ANTHROPIC_ADMIN_KEY": ""}, [], "set ANTHROPIC_ADMIN_KEY"),
        ({"ANTHROPIC_ADMIN_KEY": "sk-ant-api03-secret"}, [], "must be an Admin key"),
        ({"ANTHROPIC_ADMIN_KEY": "sk-ant-admin\nsecret"}, [], "a character that no key has"),
        ({}, ["--key", KEY], "not the key itself"),
        ({}, ["--fail-over", "0.05"], "such as 5%"),
        ({}, ["--since", "2027-01-01T09:00"], "must be a midnight"),
        ({}, ["missing.csv"], "cannot read missing.csv"),
    ],
)
def test_a_failure_names_its_cause_and_never_the_key(books, monkeypatch, variables, options, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    outcome = books.run(*options)
    assert (outcome.exit_code, cause in outcome.stderr, "secret" in outcome.output) == (2, True, False)


def test_an_admin_key_goes_to_no_relay(books, monkeypatch):
    monkeypatch.setattr("otel_claude.reconcile.admin_api.ANTHROPICS_HOSTS", ())  # so the fake counts as one
    outcome = books.run()
    assert (outcome.exit_code, "must not get an Admin key" in outcome.stderr) == (2, True)


@pytest.mark.parametrize(
    ("status", "cause"), [(401, "does not know the key"), (400, "HIPAA"), (200, "not a cost report")]
)
def test_an_answer_that_quotes_the_key_is_explained_without_it(books, monkeypatch, status, cause):
    body = {"error": {"type": "any", "message": f"HIPAA, {KEY}"}, "data": [{"cost": KEY}]}
    monkeypatch.setattr(reports, "respond", lambda *_: wire.as_json(status, body))
    outcome = books.run()
    assert (outcome.exit_code, cause in outcome.stderr, "secret" in outcome.output) == (2, True, False)


def test_a_report_with_a_discount_chat_and_searches_that_have_no_model(books, monkeypatch):
    def row(cents, **group):
        cost = {"list_amount": str(cents), "amount": str(cents * 0.8), "currency": "USD"}
        return {"starting_at": "2027-01-02T00:00:00Z", "cost": cost, "group": group}

    def respond(request, *_):
        if "/usage" in request.url:
            raise wire.Rejected(404, "There is no such report.")
        rows = [
            row(1.5, model=f"{MODEL}-20260101"),
            row(900, model=MODEL, product="chat"),
            row(2, cost_type="web_search"),
        ]
        return wire.as_json(200, {"data": rows, "has_more": False})

    monkeypatch.setattr(reports, "respond", respond)
    books.script[0] = Reply(input_tokens=5, output_tokens=999, usage={"server_tool_use": {"web_search_requests": 2}})
    books.call()
    books.on(3)
    [only] = books.result()["rows"]
    assert (only["model"], only["billed_usd"], only["causes"]) == (MODEL, 0.035, {})
    assert "you pay $0.0070 less" in books.run().stdout
    discounted = books.result("--discounted")
    assert discounted["causes"] == {"price": -0.007}
    assert {"input": 2.4, "output": 12, "web_search": 8}.items() <= discounted["prices"][MODEL].items()
