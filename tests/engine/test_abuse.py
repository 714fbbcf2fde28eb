"""Everything at once, over real sockets. `make soak` runs it for minutes, and then looks at memory too."""

import json
import os
import statistics
from pathlib import Path

import pytest

from tests.engine.soak.api import CLEAN, COMMAND, ROUGH, TENANTS, TIGHT, TOGGLED
from tests.engine.soak.workers import FEE, MUST_HAPPEN, REFUND
from tests.servers import RedisServer
from tests.support import run_program

PROGRAM = Path(__file__).parent / "programs" / "abuse.py"
SECONDS = float(os.environ.get("SOAK_SECONDS", 6))
IS_LONG = SECONDS >= 60
REQUESTS_TO_FILL, REQUESTS_TO_WATCH = 3000, 12_000
"""Memory grows until the bounded tables are full. The soak makes the large ones small."""


def exactly(usd):
    return pytest.approx(usd, rel=0, abs=1e-7)


def total(rows, column="usd", **labels):
    return sum(row[column] for row in rows if labels.items() <= row.items())


def measured(account):
    """What was charged for the replies that reported their usage."""
    return total(account["history"], fee=None) - total(account["history"], "estimated_usd")


def check_that_our_records_agree(account, fees, refunds):
    history = account["history"]
    assert account["held"] == 0
    assert total(history, "estimated_usd") == exactly(account["estimated"])
    assert total(history) == exactly(account["spent"])
    assert {user: total(history, user=user) for user in account["users"]} == exactly(account["users"])
    assert total(history, fee="ocr") == exactly(fees * FEE)
    assert total(history, fee="refund") == exactly(-refunds * REFUND)


def check_that_the_metrics_agree(account):
    """A hold that had lapsed would be an estimate in the ledger alone."""
    history = account["history"]
    assert total(history, "estimated_usd") == exactly(account["metrics"]["estimated"])
    assert measured(account) - total(history, service_tier="batch") == exactly(account["metrics"]["list"])


def check_against_the_bill(figures):
    happened = figures["happened"]
    calls = {tenant: total(figures[tenant]["history"], "calls", fee=None) for tenant in TENANTS}
    for tenant in (CLEAN, COMMAND):
        assert measured(figures[tenant]) == exactly(figures[tenant]["bill"])
        assert total(figures[tenant]["history"], "estimated_usd") == 0
    assert measured(figures[TIGHT]) == exactly(happened["usd of long streams read to their usage"])
    for tenant in (CLEAN, TIGHT, COMMAND):
        assert calls[tenant] == happened[f"billed to {tenant}"]
    assert calls[ROUGH] >= happened[f"billed to {ROUGH}"]  # a call may be cancelled on its way, and estimated
    for tenant in (TIGHT, ROUGH, TOGGLED):
        assert measured(figures[tenant]) <= figures[tenant]["bill"] + 1e-7


def check_the_command(command, bill):
    assert (command["status"], command["stopped by"], command["usd"]) == (124, "paused", exactly(bill))
    assert "the call goes on" not in command["said"] and "the request is refused" not in command["said"]


def check_that_memory_is_flat(samples):
    samples = [one for one in samples if one["requests"] >= REQUESTS_TO_FILL]
    requests, blocks, resident = ([one[name] for one in samples] for name in ("requests", "blocks", "MB"))
    assert samples and requests[-1] >= REQUESTS_TO_FILL + REQUESTS_TO_WATCH / 2, "the machine was too slow to tell"
    blocks_a_request = statistics.linear_regression(requests, blocks).slope
    print(f"Once the tables were full, memory grew by {blocks_a_request:.2f} blocks a request.")
    assert blocks_a_request < 0.5  # the smallest leak in every call would add 1
    assert resident[-1] <= resident[0] * 1.05


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 600)
@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_afterwards_nothing_is_open_and_the_ledger_agrees_with_the_bill(tmp_path):
    RedisServer(tmp_path)  # skips here if there is none
    steady_requests = REQUESTS_TO_FILL + REQUESTS_TO_WATCH if IS_LONG else 0
    figures = run_program(PROGRAM, tmp_path, SECONDS, steady_requests, timeout=SECONDS + 550)
    for name, value in figures.items():
        print(name, json.dumps(value))
    happened = figures["happened"]
    assert [name for name in MUST_HAPPEN if not happened.get(name)] == []
    assert (figures["open spans"], figures["faults"], figures["top"]) == ([], [], [])
    for tenant in TENANTS:
        assert figures[tenant]["spent"] > 0
        fees, refunds = (happened.get(f"{what} of {tenant}", 0) for what in ("fees", "refunds"))
        check_that_our_records_agree(figures[tenant], fees, refunds)
        if tenant != COMMAND:  # whose metrics are in its own process
            check_that_the_metrics_agree(figures[tenant])
    check_the_command(figures["otel-claude run"], figures[COMMAND]["bill"])
    check_against_the_bill(figures)
    if IS_LONG:
        check_that_memory_is_flat(figures["memory"])
