"""`otel-claude top`, and a pause by a run's ID."""

import asyncio
import json
import os
import re
import threading

import pytest
from typer.testing import CliRunner

import otel_claude
from otel_claude import LimitExceeded, live
from otel_claude.cli import app
from otel_claude.testing import Call, FakeClaude, Reply
from tests.ledger.conftest import shared_store  # noqa: F401
from tests.ledger.support import CALL, REPLY, Unanswered, command, invoke
from tests.support import TOOLS, agent, eventually, params, result, user
from tests.telemetry.traffic import rate_limit

pytestmark = pytest.mark.slow


@pytest.fixture
def url(shared_store, monkeypatch):  # noqa: F811
    monkeypatch.setenv("OTEL_CLAUDE_STORE", shared_store)
    monkeypatch.setattr(live, "EVERY_SECONDS", 0)
    otel_claude.instrument(store=shared_store)
    return shared_store


def rows(*labels):
    return json.loads(command("top", "--json", *labels))


def rows_when(check):
    return eventually(lambda: (found := rows()) and check(found) and found)


def refusal(client):
    try:
        client.messages.create(**params())
    except LimitExceeded as stop:
        return stop.reason
    return None


def test_a_row_says_whose_run_it_is_and_what_it_is_doing_and_has_no_content(url):
    fake = FakeClaude(Reply(Call("search", {"query": "SECRET"}), input_tokens=5, output_tokens=999))
    with otel_claude.run("support", tenant="acme", session=7, labels={"user": "u7"}) as run:
        fake.client().messages.create(**params(tools=TOOLS, messages=user("SECRET")))
        [row] = rows_when(lambda found: found[0]["doing"].startswith("tool"))
        screen = command("top")
    assert re.fullmatch(r"tool search, for \d+ s", row.pop("doing"))
    assert 0 <= row.pop("doing_seconds") <= row.pop("seconds") < 30
    assert 0 < row.pop("usd_per_minute") < 0.11
    assert row.pop("worker").endswith(f":{os.getpid()}")
    names = {"run_id": run.id, "agent": "support", "tenant": "acme", "session": "7", "labels": {"user": "u7"}}
    assert row == names | {"usd": CALL, "turns": 1, "parent_id": None, "stopped_by": None}
    assert re.search(
        rf"{run.id} +support +acme +0\.\d\d +\$0.0150 +1 +0:\d\d +tool search +0:\d\d +session=7 user=u7", screen
    )
    eventually(lambda: not rows())
    assert "No runs are in flight" in command("top")


def test_a_call_and_a_loop_outside_any_block_are_listed(url):
    with Unanswered():
        assert rows_when(len)[0]["doing"].startswith("call, for")
    client = FakeClaude([Call("search"), "Done."]).client()

    def pause_it(block):
        [row] = rows_when(lambda found: "search" in found[0]["doing"])
        assert not invoke("pause", f"run_id={row['run_id']}").stderr
        return result(block)

    with pytest.raises(LimitExceeded, match="paused"):
        agent(client, pause_it)
    assert refusal(client) is None


def beside(look, *works):
    """Call `look` while each piece of work, which is a run's name and what it does first, stays in its run."""

    async def stay(name, work):
        async with otel_claude.run(name):
            await work()
            await asyncio.Event().wait()

    async def main():
        tasks = [asyncio.create_task(stay(*one)) for one in works]
        found = await asyncio.to_thread(look)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        return found

    return asyncio.run(main())


def test_the_run_that_spends_now_comes_before_one_that_spent_more_earlier(url, monkeypatch):
    monkeypatch.setattr(live, "_PACE_SECONDS", 1)
    client, has_faded = FakeClaude(REPLY).async_client(), threading.Event()

    async def earlier():
        await asyncio.gather(*(client.messages.create(**params()) for _ in range(3)))

    async def later():
        await asyncio.to_thread(has_faded.wait, 30)
        await client.messages.create(**params())

    def look():
        rows_when(lambda found: any(row["usd"] > 2 * CALL and row["usd_per_minute"] < 0.2 for row in found))
        has_faded.set()
        return rows_when(lambda found: found[-1]["usd"])

    found = beside(look, ("earlier", earlier), ("later", later))
    assert [(row["agent"], row["usd"]) for row in found] == [("later", CALL), ("earlier", 3 * CALL)]


def test_a_hung_run_and_a_low_rate_limit_show_among_many_runs_that_spend(url):
    client = FakeClaude(REPLY, headers=rate_limit(30)).async_client()

    async def hang():
        await FakeClaude(Reply(delay=600)).async_client().messages.create(**params())

    async def spend():
        await asyncio.sleep(0.3)
        await client.messages.create(**params())

    def look():
        rows_when(lambda found: sum(row["usd"] > 0 for row in found) == 70)
        return command("top"), rows("agent=stuck")

    screen, [stuck] = beside(look, ("stuck", hang), *[("busy", spend)] * 70)
    assert screen.startswith("71 runs in 1 worker: ") and "$1.0500 so far" in screen
    assert "Rate limit of claude-sonnet-4-6: 3% left of 1,000 requests" in screen
    assert stuck["run_id"] in screen and len(screen.splitlines()) <= 60


def test_names_stay_text(url):
    with otel_claude.run("[b]\x1b[2J\n\ud800", tenant="t" * 10_000):
        [row] = rows_when(len)
        assert "[b]\\x1b[2J\\n\\ud800" in command("top")
        command("pause", f"tenant={row['tenant']}")
        assert refusal(FakeClaude().client()) == "paused"
        assert "paused: idle" in command("top")


def test_a_pause_by_id_stops_that_run_and_those_inside_it_and_no_other(url):
    fake = FakeClaude()
    client = fake.client()
    with otel_claude.run("outer", tenant="acme"):
        with otel_claude.run("job") as job:
            assert refusal(client) is None
            command("pause", f"run_id={job.id}")
            with otel_claude.run("inner"):
                assert (refusal(client), fake.request_count) == ("paused", 1)
            with pytest.raises(LimitExceeded, match=job.id):
                client.messages.batches.create(requests=[{"custom_id": "a", "params": params()}])
            assert otel_claude.resume(run_id=job.id) and refusal(client) is None
            assert otel_claude.pause(run_id=job.id) and refusal(client) == "paused"
        assert refusal(client) is None


def test_a_label_named_run_id_can_still_be_paused(url):
    otel_claude.pause(run_id="nightly-7")
    with otel_claude.run(labels={"run_id": "nightly-7"}):
        assert refusal(FakeClaude().client()) == "paused"


def test_a_mistyped_id_gets_a_warning(url):
    assert "no such run is in flight" in invoke("pause", "run_id=abc").stderr


def test_the_runs_inside_a_paused_one_are_marked_too(url):
    with otel_claude.run("outer"), otel_claude.run("job") as job, otel_claude.run("inner"):
        rows_when(lambda found: len(found) == 3)
        otel_claude.pause(run_id=job.id)
        assert sorted(line.split()[1] for line in command("top").splitlines() if "paused:" in line) == ["inner", "job"]


def test_a_label_that_matches_nothing_does_not_pass_for_an_idle_service(url):
    assert "No runs with tenant=acne are in flight" in command("top", "tenant=acne")


def test_a_small_pane_still_says_what_each_run_is_doing(url, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("otel_claude.cli.top.time", type("Clock", (), {"sleep": interrupt}))
    client = FakeClaude(Call("search")).async_client()

    def look():
        rows_when(lambda found: sum("search" in row["doing"] for row in found) == 9)
        pane = {"COLUMNS": "45", "LINES": "9", "TERM": "xterm", "FORCE_COLOR": "1"}
        return CliRunner().invoke(app, ["top"], env=pane).stdout

    screen = beside(look, *[("a long name", lambda: client.messages.create(**params(tools=TOOLS)))] * 9)
    assert "tool search" in screen and "Slowest of" in screen and "To stop a run" in screen
    assert "..." not in screen
