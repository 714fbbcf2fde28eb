"""A month of a service's life: its invoices add up in each zone, and `reconcile` accounts for the whole bill."""

import csv
import io
import itertools
import json
import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import time_machine

import otel_claude
from otel_claude import Budget, balance
from otel_claude.testing import FakeClaude, Reply
from tests.support import eventually, params, start_program

from .support import NEEDS_REPORTS, PROGRAMS, command, invoke

pytestmark = [pytest.mark.slow, NEEDS_REPORTS]
ZONES = ("UTC", "America/Los_Angeles", "Asia/Kolkata")
MONTHS = ("2027-02-01", "2027-03-01", "2027-04-01", "2027-05-01")
LONG = Reply("Once upon a time", input_tokens=400, output_tokens=60_000, tokens_per_second=300)


def nano(usd):
    return round(float(usd) * 1e9)


def test_a_month_with_closed_streams_a_killed_worker_a_batch_a_refund_and_a_stray_key(tmp_path, monkeypatch):
    chance, store = random.Random(3), f"sqlite://{tmp_path}/ledger.db"

    def script(request):
        if request.body.get("stream"):
            return LONG
        return Reply(input_tokens=chance.randrange(20_000), output_tokens=chance.randrange(1, 1000))

    def instrument():
        otel_claude.instrument(budgets=[Budget("all", usd=1000, window="total")], store=store, timezones=ZONES)

    fake, known = FakeClaude(script), []
    client = fake.client(api_key="ours")
    with fake.serve() as api, time_machine.travel(datetime(2027, 2, 27, tzinfo=UTC)) as clock:
        instrument()
        for hours in range(0, 35 * 24, 5):  # from before March in any zone until after it, through a change of clocks
            clock.move_to(now := datetime(2027, 2, 27, 0, 10, tzinfo=UTC) + timedelta(hours=hours))
            tenant, before = chance.choice(["acme", "initech"]), fake.usd
            with otel_claude.run(tenant=tenant):
                client.messages.create(**params(model=chance.choice(["claude-sonnet-4-6", "claude-haiku-4-5"])))
            known.append((now, tenant, fake.usd - before))
            if hours == 100:
                estimated_from = fake.usd
                for _ in range(3):
                    with (
                        otel_claude.run(tenant="globex"),
                        client.messages.stream(**params(max_tokens=64_000)) as stream,
                    ):
                        next(stream.text_stream)
                worker = start_program(PROGRAMS / "streamer.py", store, api, now.timestamp())
                try:
                    assert worker.stdout.readline()
                finally:
                    worker.kill()
                    worker.communicate()
                eventually(lambda: not fake.in_flight)
                really_used = fake.usd - estimated_from
            elif hours == 300:
                before = fake.usd
                with otel_claude.run(tenant="acme"):
                    requests = [{"custom_id": str(number), "params": params()} for number in range(20)]
                    list(client.messages.batches.results(client.messages.batches.create(requests=requests).id))
                    otel_claude.charge(-0.25, "refund")
                known.append((now, "acme", fake.usd - before - 0.25))
            elif hours == 500:
                otel_claude.uninstrument()
                before = fake.usd
                for _ in range(10):
                    fake.client(api_key="stray").messages.create(**params())
                stray = fake.usd - before
                instrument()
        clock.move_to(datetime(2027, 5, 2, tzinfo=UTC))
        ledger = balance("all")
        for zone in ZONES:
            invoiced, wanted = Counter(), Counter()
            for since, until in itertools.pairwise(MONTHS):
                options = ("--since", since, "--until", until, "--timezone", zone, "--csv")
                for row in csv.DictReader(io.StringIO(command("spend", "--store", store, *options))):
                    invoiced[since, row["tenant"]] += nano(row["usd"])
            for moment, tenant, usd in known:
                wanted[f"{moment.astimezone(ZoneInfo(zone)):%Y-%m-01}", tenant] += nano(usd)
            assert sum(invoiced.values()) == nano(ledger.spent)
            estimated = invoiced.pop(("2027-03-01", "globex")) / 1e9
            assert invoiced == wanted
        monkeypatch.setenv("ANTHROPIC_BASE_URL", api)
        monkeypatch.setenv("ANTHROPIC_ADMIN_KEY", "sk-ant-admin01-fake")
        monkeypatch.setenv("NO_PROXY", "*")
        reconcile = ("reconcile", "--store", store, "--since", MONTHS[0])
        result = json.loads(command(*reconcile, "--json"))
        assert invoke(*reconcile, "--fail-over", "1%").exit_code == 1
    assert (result["billed_usd"], result["ledger_usd"]) == pytest.approx((fake.usd, ledger.spent + 0.25))
    assert sum(result["causes"].values()) == pytest.approx(result["billed_usd"] - result["ledger_usd"])
    assert result["causes"].keys() <= {"unseen", "estimates", "rounding"}
    assert result["causes"]["unseen"] == pytest.approx(stray)
    assert result["causes"].get("estimates", 0) == pytest.approx(really_used - estimated, abs=1e-4)
    assert estimated == pytest.approx(really_used, abs=0.1)  # which is less than one hold
