"""`top` and a pause by ID, on a command under `otel-claude run`."""

import json

import pytest

from otel_claude.testing import Reply
from tests.ledger.support import command
from tests.support import eventually, params
from tests.telemetry.traffic import rate_limit

from .conftest import ask, finish

pytestmark = pytest.mark.slow


def test_a_command_shows_in_top_and_a_pause_ends_its_stream_and_refuses_the_rest(shell):
    api = shell.serve(Reply(output_tokens=100_000, tokens_per_second=100), headers=rate_limit(30))
    store = "--store", f"sqlite://{shell.home}/ledger.db"
    process, client = shell.open(*store, "--name", "nightly", "--tenant", "acme")

    def spending():
        return [row for row in json.loads(command("top", "--json", *store)) if row["usd"]]

    with client.stream("POST", "/v1/messages", json=params(max_tokens=128_000, stream=True)) as response:
        [row] = eventually(spending)
        assert (row["agent"], row["tenant"], row["doing"][:4]) == ("nightly", "acme", "call")
        assert "3% left of 1,000 requests" in command("top", *store)
        command("pause", f"run_id={row['run_id']}", *store)
        last_event = response.read().decode().split("\n\n")[-2]

    assert last_event.startswith("event: error") and "are paused" in last_event
    eventually(lambda: not api.in_flight)
    assert (ask(client).status_code, api.request_count) == (402, 1)
    assert finish(process).returncode == 124
    assert shell.recorded()["id"] == row["run_id"]
    assert not spending()
