"""A command's exit status, wherever its result states it, is the call's outcome."""

import json
import subprocess

import pytest

from otel_claude import LimitExceeded
from otel_claude.testing import Call, FakeClaude
from tests.support import agent, result

LOG = "collected 12 items\n" * 400
FORMS = {
    "JSON": lambda status: json.dumps({"returncode": status, "output": LOG}, indent=2),
    "JSON, in the middle": lambda status: json.dumps({"stdout": LOG, "exitCode": status, "stderr": LOG}),
    "JSON that was cut": lambda status: json.dumps({"exit_code": status, "stdout": LOG})[:3000],
    "JSON, in its metadata": lambda status: json.dumps({"output": LOG, "metadata": {"exit_code": status}}),
    "a dict": lambda status: str({"stdout": LOG, "exit_status": status}),
    "a process": lambda status: str(subprocess.CompletedProcess(["ls", "-l"], status, LOG)),
    "a tag": lambda status: f"<returncode>{status}</returncode>\n<output>\n{LOG}exit status 3\n</output>",
    "a last tag": lambda status: f"<stdout>{LOG}</stdout>\n<exit_code>{status}</exit_code>",
    "a first line": lambda status: f"Exit code: {status}\nOutput:\n{LOG}",
    "a later line": lambda status: f"Wall time: 0.1 seconds\nProcess exited with code {status}\nOutput:\n{LOG}",
    "a last line": lambda status: f"{LOG}Return code: {status}\r\n\r\n",
    "in brackets": lambda status: f"{LOG}exit status 3\n[The command completed with exit code {status}.]",
    "with a gloss": lambda status: f"exitcode: {status} (execution ended)\nCode output: {LOG}",
    "after an error": lambda status: f"fatal: not a git repository\n[exit code {status}]",
}
NO_STATUS = [
    "The script stops with exit code 1 when the file is missing.",
    f"{LOG}exit status 1\n{LOG}",
    "set -e\nmake\nexit 1",
    "def main():\n    exit_code = 1",
    '{"containers": [{"name": "web", "exit_code": 137}]}',
    "{'containers': [{'name': 'web', 'exit_code': 137}]}",
    json.dumps({"file": json.dumps({"exit_code": 1})}),
    '{"exit_code": null, "state": "running"}',
    '{"returnCode": 200, "data": []}',
    '{"returnCode": "A1", "data": []}',
]


def outcome(seen, text):
    agent(FakeClaude([Call("search"), "Done."]).client(), lambda block: result(block, text))
    (span,) = seen.tools
    return span.attributes.get("error.type")


@pytest.mark.parametrize(("status", "error"), [(0, None), (1, "inferred_error"), (-9, "inferred_error")])
@pytest.mark.parametrize("form", FORMS)
def test_a_status_decides(seen, form, status, error):
    assert outcome(seen, FORMS[form](status)) == error


@pytest.mark.parametrize("command", [["ls", "-l"], "echo " * 400], ids=["short", "long"])
def test_the_text_of_a_called_process_error_is_a_failure(seen, command):
    assert outcome(seen, str(subprocess.CalledProcessError(2, command))) == "inferred_error"


@pytest.mark.parametrize("text", NO_STATUS, ids=lambda text: text[:40])
def test_one_that_is_only_mentioned_does_not(seen, text):
    assert outcome(seen, text) is None


def test_commands_that_all_fail_stop_a_loop_at_twenty(seen):
    fake = FakeClaude(lambda request: Call("search", {"command": f"cat missing{request.turn}"}))
    with pytest.raises(LimitExceeded) as raised:
        agent(fake.client(), lambda block: result(block, FORMS["JSON"](1)))
    assert (raised.value.reason, seen.tool_calls(outcome="error")) == ("failed_rounds", 20)
