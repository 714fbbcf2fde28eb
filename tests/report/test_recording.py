"""What instrumented programs write, as the report reads it."""

import contextlib
import json
import os
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import pytest

import otel_claude
from otel_claude.testing import Call, Fail, FakeClaude, Reply
from tests.report.records import by_name, invoke, report
from tests.support import MODEL, agent, params, result, run_program, start_program, user

PROGRAMS = Path(__file__).parent / "programs"


def test_nested_runs_are_counted_once_in_any_order_of_lines_and_files(path, tmp_path):
    otel_claude.instrument(record=path)
    fake = FakeClaude(lambda request: Call("search", {"page": request.turn}) if request.turn < 3 else "Done.")

    def delegate(block):
        with otel_claude.run("inner"):
            agent(fake.client())
        return result(block)

    with otel_claude.run("outer") as outer:
        agent(fake.client(), delegate)
    whole = report(path)
    assert (whole["runs"], whole["turns"], whole["tool_calls"]) == (4, fake.request_count, outer.tool_calls)
    assert whole["usd"] == pytest.approx(fake.usd) == whole["costliest"][0]["usd"]

    lines = path.read_text().splitlines(keepends=True)
    assert len(lines) > whole["runs"]
    random.Random(1).shuffle(lines)
    (tmp_path / "old").write_text("".join(lines[:3]))
    (tmp_path / "new").write_text("".join(lines[3:]))
    assert report(tmp_path / "new", tmp_path / "old", tmp_path / "new") == whole


@pytest.mark.slow
def test_the_workers_of_a_forked_pool_record_the_runs_that_they_leave_open(path):
    run_program(PROGRAMS / "forked_pool.py", path)
    assert report(path)["runs"] == 6


def paging(pages):
    return lambda request: Call("search", {"page": request.turn}) if request.turn < pages else "Done."


def lines_of(path):
    return [json.loads(one) for one in path.read_text().splitlines()]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("in_block", [False, True])
def test_a_live_run_shows_each_turn_as_soon_as_it_is_paid(in_block, stream, path):
    otel_claude.instrument(record=path)
    fake, seen = FakeClaude(paging(3)), []

    def look(block):
        found = report(path)
        (run,) = found["open"]
        assert found["usd"] == run["usd"] == pytest.approx(fake.usd)
        assert run["seconds"] > 0
        seen.append(run["turns"])
        return result(block)

    with otel_claude.run("support") if in_block else contextlib.nullcontext():
        agent(fake.client(), look, stream=stream)
    found = report(path)
    assert seen == [1, 2, 3]
    assert (found["runs"], found["open"], found["turns"], found["tool_calls"]) == (1, [], 4, 3)
    assert len(lines_of(path)) == 4 + in_block


def test_a_live_run_with_no_turn_of_its_own_shows_what_is_spent_inside_it(path):
    otel_claude.instrument(record=path)
    fake = FakeClaude()
    with otel_claude.run("planner"):
        for _ in range(3):
            with otel_claude.run("worker"):
                agent(fake.client())
        (run,) = report(path, "--agent", "planner")["open"]
        assert (run["agent"], run["usd"]) == ("planner", pytest.approx(fake.usd))
    assert report(path)["open"] == []


@pytest.mark.slow
@pytest.mark.parametrize("in_block", ["block", ""])
def test_a_killed_workers_paid_turns_are_in_the_report(in_block, path):
    with start_program(PROGRAMS / "endless_worker.py", path, in_block) as worker:
        try:
            bill = float(worker.stdout.readline())
        finally:
            worker.kill()
    found = report(path)
    assert (found["turns"], found["open_runs"], found["usd"]) == (30, 1, pytest.approx(bill))
    assert re.search(r"Open runs +1 still going, or cut off", invoke(path).stdout)


def test_a_run_records_its_first_stop_for_each_reason(path):
    otel_claude.instrument(record=path)
    client = FakeClaude(paging(9)).client()
    with otel_claude.run(limits=otel_claude.Limits(turns=2, context_tokens=5000)):
        for words in ("a", "b", "word " * 9000):
            with pytest.raises(otel_claude.LimitExceeded):
                agent(client, messages=user(words))
    turns, context = (stop for one in lines_of(path) for stop in one.get("stops", ()))
    assert [turns[field] for field in ("reason", "limit", "used", "refused")] == ["turns", 2, 2, True]
    assert (context["reason"], context["limit"]) == ("context_tokens", 5000)
    assert f"{context['used']:,} tokens" in context["text"]


def test_a_lone_call_takes_one_line_and_a_failed_one_is_kept(path):
    otel_claude.instrument(record=path)
    client = FakeClaude(["Done.", Fail(400)]).client()
    client.messages.create(**params())
    assert [line.get("open") for line in lines_of(path)] == [None]
    with pytest.raises(anthropic.BadRequestError):
        client.messages.create(**params())
    found = report(path)
    assert (found["turns"], found["open_runs"], found["costliest"][1]["error"]) == (2, 0, "invalid_request_error")


def test_many_threads_in_one_run_lose_no_turn(path):
    otel_claude.instrument(record=path)
    fake = FakeClaude(paging(2))
    with otel_claude.run() as run, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: agent(fake.client(), messages=user(str(n))), range(24)))
    found = report(path)
    assert (found["runs"], found["open_runs"], found["turns"], found["tool_calls"]) == (1, 0, 72, 48)
    assert found["usd"] == pytest.approx(run.usd)


def test_a_stream_that_outlives_its_block_is_in_that_run(path):
    otel_claude.instrument(record=path)
    fake = FakeClaude()
    with otel_claude.run("outer"), otel_claude.run("inner"):
        stream = fake.client().messages.create(**params(stream=True))
    list(stream)
    found = report(path)
    assert (found["open_runs"], [run["usd"] for run in found["costliest"]]) == (0, [fake.usd] * 2)


def test_a_finding_is_written_when_it_changes_and_again_at_the_end(path):
    otel_claude.instrument(record=path)
    with otel_claude.run():
        agent(FakeClaude(paging(3)).client(), tools=[{"name": "search", "input_schema": {"type": "object"}}])
    assert [len(line.get("findings", ())) for line in lines_of(path)] == [1, 0, 0, 0, 1]
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:3]))
    assert [row["code"] for row in report(path)["findings"]] == ["undescribed_tool"]


def test_an_advisor_is_listed_under_its_own_model(path):
    otel_claude.instrument(record=path)
    own = {"type": "message", "input_tokens": 1000, "output_tokens": 100}
    advice = {"type": "advisor_message", "model": "claude-opus-4-8", "input_tokens": 2000, "output_tokens": 400}
    fake = FakeClaude(Reply("Done.", input_tokens=2000, output_tokens=200, usage={"iterations": [own, advice, own]}))
    fake.client().messages.create(**params())
    found = report(path)
    assert by_name(found["models"], "usd") == {"claude-opus-4-8": 0.02, MODEL: 0.009}
    assert by_name(found["models"], "output_tokens") == {"claude-opus-4-8": 400, MODEL: 200}
    assert (found["turns"], found["usd"]) == (1, 0.029)


def test_cache_reads_and_writes_are_those_of_the_replies(path):
    otel_claude.instrument(record=path)
    client, cached = FakeClaude().client(), params(system="Be brief. " * 900, cache_control={"type": "ephemeral"})
    first, second = (client.messages.create(**cached).usage for _ in range(2))
    (model,) = report(path)["models"]
    assert model["cache_write_tokens"] == first.cache_creation_input_tokens > 2000
    assert model["cache_read_tokens"] == second.cache_read_input_tokens > 2000


def test_a_name_that_the_record_shortens_is_found_whole(path):
    otel_claude.instrument(record=path)
    for ending in "ab":
        with otel_claude.run(session="s" * 300 + ending):
            pass
    assert report(path, "--session", "s" * 300 + "a")["runs"] == 1


def test_labels_are_inherited_and_divide_the_spend(path):
    otel_claude.instrument(record=path)
    fakes = {7: FakeClaude(paging(1)), 8: FakeClaude(paging(2))}
    for number, fake in fakes.items():
        with otel_claude.run(labels={"user": number}), otel_claude.run("inner", labels={"feature": "search"}):
            agent(fake.client())
    assert by_name(report(path)["labels"]["user"], "usd") == pytest.approx({"7": fakes[7].usd, "8": fakes[8].usd})
    assert report(path, "--label", "user=8", "--label", "feature=search")["turns"] == 3


def test_a_charge_is_written_at_once_in_a_run_or_outside_one(path):
    otel_claude.instrument(record=path)
    fake = FakeClaude()
    with otel_claude.run("scanner") as run:
        otel_claude.charge(0.25, "ocr")
        assert [one["usd"] for one in report(path)["open"]] == [0.25]
        agent(fake.client())
    otel_claude.charge(2, "geocoding")
    found = report(path)
    assert (found["charges"], found["usd_by_source"]["fees"]) == ({"geocoding": 2, "ocr": 0.25}, 2.25)
    assert by_name(found["agents"], "usd") == pytest.approx({None: 2, "scanner": run.usd})
    assert (found["usd"], found["open_runs"]) == (pytest.approx(2.25 + fake.usd), 0)
    assert re.search(r"charge ocr .*\$0.2500", invoke(path, "--run", run.id).stdout)


def test_threads_that_ask_for_a_runs_id_at_once_get_the_same(monkeypatch):
    both, urandom = threading.Barrier(2, timeout=20), os.urandom

    def slow_urandom(size):
        both.wait()
        return urandom(size)

    with otel_claude.run() as run, ThreadPoolExecutor(2) as pool, monkeypatch.context() as patch:
        patch.setattr(os, "urandom", slow_urandom)
        first, second = pool.map(lambda _: run.id, range(2))
    assert first == second == run.id
