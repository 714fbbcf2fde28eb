"""The table of examples for the rules, and for what they take from a result."""

import json

import pytest

from otel_claude import Limits
from otel_claude.formats.drift import without_drift
from otel_claude.formats.results import Result, Status, read_result
from otel_claude.runs import rules
from otel_claude.runs.rules import Answer, Streaks
from tests.support import SHARED

_STATUS = {"!": Status.FLAGGED, "?": Status.INFERRED}


def result_for(mark):
    return Result(_STATUS.get(mark, Status.OK), mark in _STATUS, 0, 0)


def streaks_after(rounds):
    """A word is a round and a letter a call. `!` is a flagged failure, `?` an inferred one, and `~` 2 seconds."""
    streaks = Streaks()
    for word in rounds.split():
        pairs = zip(word, word[1:] + " ", strict=True)
        answers = [Answer(one, hash(one), result_for(mark), 0) for one, mark in pairs if one.isalpha()]
        streaks = rules.after_round(streaks, answers, waited=2 * word.count("~"))
    return streaks


@pytest.mark.parametrize(
    ("rounds", "repeats", "failed", "seems_failed"),
    [
        ("a b c", 0, 0, 0),
        ("a a a", 2, 0, 0),
        ("a b a b", 2, 0, 0),
        ("ab ba", 1, 0, 0),
        ("a a a b", 0, 0, 0),
        ("a~ a~ a~", 0.5, 0, 0),
        ("a~~ a~~", 1 / 16, 0, 0),
        ("a a~~~~~~~~", 1 / 20, 0, 0),
        ("s~ a s~ a s~ a", 1, 0, 0),
        ("s~ a a a", 2, 0, 0),
        ("s a s~ a a a a a a", 2.5, 0, 0),
        ("a! b! c!", 0, 3, 3),
        ("a! b!c", 0, 0, 0),
        ("a? b? c?", 0, 0, 3),
        ("a! b? c!", 0, 1, 3),
    ],
)
def test_how_rounds_count(rounds, repeats, failed, seems_failed):
    streaks = streaks_after(rounds)
    assert (streaks.repeats, streaks.failed, streaks.seems_failed) == (repeats, failed, seems_failed)


@pytest.mark.parametrize(
    ("limits", "streaks", "reason"),
    [
        (Limits(), Streaks(repeats=19.95), None),
        (Limits(), Streaks(repeats=20), "stalled_rounds"),
        (Limits.chat(), Streaks(failed=3), "failed_rounds"),
        (Limits.chat(), Streaks(seems_failed=19, same_failures=19), None),
        (Limits.chat(), Streaks(seems_failed=20), "failed_rounds"),
        (Limits.chat(), Streaks(same_failures=20), "failed_rounds"),
        (Limits(failed_rounds=50), Streaks(seems_failed=49, same_failures=49), None),
        (Limits(failed_rounds=None), Streaks(failed=99, seems_failed=99, same_failures=99), None),
    ],
)
def test_which_counts_stop_a_loop(limits, streaks, reason):
    assert getattr(rules.loop_stop(limits, 1, streaks, False), "reason", None) == reason


NOW = 1_800_000_000


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("2027-01-02T10:00:59.123Z refused", "2027-01-03T11:01:00.4Z refused"),
        ("Sat Jan  2 9:59:59 UTC", "Sat Jan  2 10:00:01 UTC"),
        ("[2027/01/02 10:00:01,200] down at 9:15 PM", "[2027/01/02 10:00:07,913] down at 9:16 PM"),
        ("see /tmp/run-20270102-100001.log", "see /tmp/run-20270102-100009.log"),
        ("3 failed in 0.52s", "3 failed in 11.07s"),
        ("real 0m1.204s, ping 12 ms, up 3 minutes", "real 1m0.9s, ping 130 ms, up 4 minutes"),
        ("datetime.datetime(2027, 1, 2, 10, 0, 7, 5)", "datetime.datetime(2027, 1, 2, 10, 1)"),
        ("see out_20270102_100007.log", "see out_20270102_100108.log"),
        ("deploy[pid 4001] PID: 7 sshd[311]: no", "deploy[pid 4002] PID: 19 sshd[4312]: no"),
        ('{"elapsed": 1.5, "duration_ms": 3, "took": 7}', '{"elapsed": 2, "duration_ms": 40, "took": 8}'),
        ('{"updatedAt": 1500000000}', '{"updatedAt": 1500000009}'),
        ("run 01JGK5R8ZXWQTNMBVCH4DPSAFE", "run 01JGK5T2AYHQ7NMBKCRWDPEVFS"),
        (f"[{NOW}] [{NOW}123] [{NOW}.5] down", f"[{NOW + 9}] [{NOW + 9}456] [{NOW + 9}.25] down"),
        ("job 123e4567-e89b-12d3-a456-426614174000 lost", "job 9f1c2a70-0b1d-4c55-8e0a-77aa01c3d9e2 lost"),
        ("ref 9f3a1c2e, <Job at 0x7f3a5c01d2e0>", "ref 0be77a41, <Job at 0x7f3a5c09aa10>"),
        ("busy (req_011CRk8vXb2Qm7TzL4pWn9aD)", "busy (req_011CRk9Hs5Ye3JuG8dKc1oVf)"),
        ('{"request_id": "abc", "up": false}', '{"request_id": "xyz", "up": false}'),
    ],
)
def test_drift_is_no_news(one, other):
    assert without_drift(one, NOW) == without_drift(other, NOW)


@pytest.mark.parametrize(
    "text",
    [
        "{}% done",
        "{} of 40 steps after 3 s",
        "{} tests passed in 0.5s",
        "main.py:{}:10: unused",
        "copied 150000000{} bytes",
        "loaded up to 2027-01-0{}",
        "wrote part_0000000{}.parquet",
        "offset 0000a0{}0",
        "process {} of 9",
        "rapid {}",
        "26{} seconds remaining",
        "position 00:07:1{} of 00:30:00",
        "it took {} items",
        "at Chapter{}Section12",
        '{{"stopped_at": {}}}',
        "items[1{}] is next",
        '{{"id": {}, "items": 5}}',
        "version 1.2.{}",
        "123e4567-e89b-12d3-a456-42661417400{0}\n" * 9,
    ],
)
def test_other_numbers_may_be_progress(text):
    assert without_drift(text.format(1), NOW) != without_drift(text.format(2), NOW)


FAILURES = {
    "CrewAI": [
        "Error executing tool: no such file",
        "\nError executing tool. coworker mentioned not found, it must be one of the following options:\n- writer\n",
        "I encountered an error while trying to use the tool. This was the error: 404.\n Tool get accepts these",
        "Tool not found",
        "Tool 'search' has reached its usage limit of 3 times and cannot be used anymore.",
        "You tried to use the tool serch, but it doesn't exist.",
    ],
    "Agno": [
        "Error from MCP tool 'read': [TextContent(type='text', text='denied')]",
        "Error: The requested tool does not exist or is not available.",
        "Error while decoding function arguments: bad JSON",
        "Error reading file: denied",
        "Failed to fetch the page: 503",
        '{"status": "error", "message": "denied"}',
    ],
    "LlamaIndex": [
        "Encountered error: division by zero",
        "Tool serch not found. Please select a tool that is available.",
    ],
    "MCP": [
        "Error executing tool read: denied",
        "Error calling tool 'read': denied",
        "MCP error -32602: Invalid request parameters",
        "Input validation error: 'path' is a required property",
        "Unknown tool: reed",
        '{"content": [{"type": "text", "text": "denied"}], "isError": true}',
        "meta=None content=[TextContent(type='text', text='denied')] structuredContent=None isError=True",
        "[{'type': 'text', 'text': 'Error executing tool read: denied', 'annotations': None}]",
    ],
    "others": [
        "Error: ValueError('no')\n Please fix your mistakes.",
        "An error occurred while running the tool.",
        'Traceback (most recent call last):\n  File "a.py", line 1\nKeyError: 1',
        "fatal: not a git repository",
        "Command returned with status 1",
        "[Errno 2] No such file or directory: 'a'",
        "Error: 10.0.0.1 is down",
        "Error: 1.5 is out of range",
        "TimeoutError: 30.0 seconds passed",
        "ValueError: 0.5",
        '{"error": "none of the hosts answered"}',
        "requests.exceptions.ConnectionError: refused",
        "RuntimeError('try again')",
        "1 validation error for Order\nid\n  Field required",
        '"Error: quoted"',
        '{"error": {"code": 404}}',
        '{"data": {"rows": []}, "success": false}',
        "{'ok': False, 'why': 'denied'}",
    ],
}


@pytest.mark.parametrize("text", [text for texts in FAILURES.values() for text in texts])
def test_an_error_report_is_a_failure(text):
    for content in (text, [{"type": "text", "text": text}]):
        assert read_result({"content": content}).status is Status.INFERRED


@pytest.mark.parametrize(
    "content",
    [
        "",
        "No errors found.",
        "Errors: 0, warnings: 2",
        "Error rate: 0.2%",
        "Error handling in Python: a guide",
        "Error correcting codes: an introduction",
        "Exceptional service, five stars",
        "TypeError: x is not a function - Stack Overflow",
        "Error: ENOENT when installing\nURL: https://example.com/q/1\nThe fix is to make the folder.",
        "1. Error: ENOENT when installing",
        "2027-01-02 10:00:00 ERROR the database is down",
        "[ERROR] the database is down",
        "ERROR: the database is down\nINFO: retrying\nINFO: connected",
        "app.log:12:Error: refused",
        "Exit code 0",
        "Tool call finished.",
        '{"error": null, "rows": 3}',
        '{"error": 0.03, "unit": "mm"}',
        '{"success": true, "checks": [{"ok": false}]}',
        "{'checks': [{'ok': False}]}",
        '{"log": "said \\"ok\\": false"}',
        '{"job": 7, "status": "failed"}',
        '[{"level": "error", "success": false}]',
        [{"type": "search_result", "title": "Error: ENOENT", "content": [{"type": "text", "text": "Error: ENOENT"}]}],
        '{"error":"none","row":3}',
        "Error: 0.0032",
    ],
)
def test_a_mention_of_an_error_is_not(content):
    assert read_result({"content": content}).status is Status.OK


@pytest.mark.skipif(not (SHARED / "recordings").exists(), reason="the recordings are not here")
def test_nor_is_any_recorded_success():
    results = []

    def keep(found):
        if found.get("type") == "tool_result" and not found.get("is_error"):
            results.append(found)
        return found

    for path in (SHARED / "recordings" / "conversations").glob("*.json"):
        json.loads(path.read_bytes(), object_hook=keep)
    assert len(results) > 50
    assert [block for block in results if read_result(block).failed] == []


def test_a_stop_counts_one_of_a_thing_in_the_singular():
    assert "has made 1 turn." in rules.loop_stop(Limits(turns=1), 1, Streaks(), False).text
    assert "has made 2 turns." in rules.loop_stop(Limits(turns=2), 2, Streaks(), False).text
    assert "has made 1 tool call." in rules.run_stop(Limits(tool_calls=0), 1, 0).text
    assert "1 round in a row" in rules.loop_stop(Limits(stalled_rounds=1), 2, streaks_after("a a"), False).text
