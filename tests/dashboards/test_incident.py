"""An incident in two workers, as someone on call meets it: with the alerts and the command line alone."""

import json
import re
import shutil
from pathlib import Path

from tests import monitoring
from tests.ledger.support import command
from tests.support import MODEL, eventually, finish, free_port, start_program

WORKER = Path(__file__).parent / "programs/worker.py"


def in_seconds(folder):
    """The shipped files, with alerts that wait for seconds where they would for minutes."""
    deploy = shutil.copytree(monitoring.DEPLOY, folder / "deploy")
    rules = deploy / "prometheus/alerts.yml"
    rules.write_text(
        re.sub(r"for: (\d+)m", r"for: \1s", rules.read_text()).replace('"running"}) > 300', '"running"}) > 3')
    )
    return deploy


def test_a_runaway_a_hung_tool_and_a_rate_limit_are_found_and_that_one_run_is_stopped(
    redis_server, tmp_path, monkeypatch
):
    monkeypatch.setattr(monitoring, "DEPLOY", in_seconds(tmp_path))
    monkeypatch.setenv("OTEL_CLAUDE_STORE", redis_server.url)
    ports = {"first": free_port(), "second": free_port()}

    def top():
        return json.loads(command("top", "--json"))

    with (
        monitoring.alertmanager(tmp_path) as (address, delivered),
        monitoring.prometheus(tmp_path, [("shop", port) for port in ports.values()], address),
    ):
        first, second = (start_program(WORKER, role, redis_server.url, port) for role, port in ports.items())
        try:
            expected = {"ClaudeSpendSpike", "ClaudeToolHung", "ClaudeRateLimitNearlyUsed"}
            eventually(lambda: {alert["labels"]["alertname"] for alert in delivered} >= expected, timeout=90)
            alerts = {alert["labels"]["alertname"]: alert["annotations"]["summary"] for alert in delivered}
            assert alerts.keys() == expected
            assert re.fullmatch(r"shop: support has been in a call to lookup for [\dms. ]+\.", alerts["ClaudeToolHung"])
            assert alerts["ClaudeRateLimitNearlyUsed"] == f"shop: 2% is left of the limit on input_tokens for {MODEL}."

            rows = top()
            assert len({row["worker"] for row in rows}) == 2
            assert (rows[0]["agent"], rows[0]["tenant"]) == ("research", "acme")
            assert [row["tenant"] for row in rows if row["doing"].startswith("tool lookup")] == ["globex"]
            assert f"Rate limit of {MODEL}: 2% left of 1,000 input tokens" in command("top")

            command("pause", f"run_id={rows[0]['run_id']}")
            eventually(lambda: {row["agent"] for row in top()} == {"report", "support"})
            print(file=first.stdin, flush=True)
            assert finish(first) == ["paused", "Done."]
            assert [row["agent"] for row in top()] == ["support"]

            second.kill()
            eventually(lambda: not top(), timeout=30)
        finally:
            for worker in (first, second):
                worker.kill()
                worker.wait()
