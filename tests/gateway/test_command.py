"""`otel-claude run` as a wrapper of a process."""

import json
import os
import pty
import signal
import sys
from functools import partial

import pytest

import otel_claude
from otel_claude import Budget
from otel_claude.testing import Reply
from tests.support import eventually, params

from .conftest import finish

pytestmark = pytest.mark.slow

CURL = 'curl -sN "$ANTHROPIC_BASE_URL/v1/messages" -d "$0"'


def test_the_command_keeps_its_arguments_streams_and_status(shell):
    process = shell.start("sh", "-c", 'cat; echo "$@" >&2; exit 3', "sh", "--usd", "--help")

    out, err = process.communicate("input", timeout=60)

    assert (process.returncode, out) == (3, "input")
    assert err.startswith("--usd --help\notel-claude: no request came")
    assert shell.recorded()["agent"] == "sh"


def test_little_is_added_to_the_environment(shell):
    added = {line.partition("=")[0] for line in shell.run("--", "env").stdout.splitlines()} - shell.env.keys()

    assert added - {"LC_CTYPE"} == {"ANTHROPIC_API_BASE", "no_proxy", "_OTEL_CLAUDE_RUN"}


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--", "no-such-program"], 127, "cannot run 'no-such-program'"),
        (["--", "/"], 126, "cannot run '/'"),
        (["--usd", "-1", "--", "true"], 2, "--usd must be"),
        (["--usd", "nan", "--", "true"], 2, "--usd must be"),
        (["--label", "team", "--", "true"], 2, "--label must be NAME=VALUE"),
        (["--config", "absent.toml", "--", "true"], 2, "absent.toml"),
        (["--usd", "1"], 2, "Missing argument"),
    ],
)
def test_a_command_that_cannot_start_gets_one_clear_error(arguments, status, said, shell):
    done = shell.run(*arguments)

    assert (done.returncode, said in done.stderr, "Traceback" in done.stderr) == (status, True, False), done.stderr


def test_an_address_that_is_no_url_is_refused_under_a_cap(shell):
    shell.env["ANTHROPIC_BASE_URL"] = "relay.invalid"

    done = shell.run("--usd", "1", "--", "echo", "started")

    assert (done.returncode, done.stdout) == (125, "")
    assert "ANTHROPIC_BASE_URL must be" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_reaches_the_command_and_loses_no_charge(number, shell):
    shell.serve(Reply(output_tokens=100_000, input_tokens=100_000, tokens_per_second=100))
    body = json.dumps(params(max_tokens=100_000, stream=True))
    store = f"sqlite://{shell.home}/ledger.db"
    process = shell.start("--store", store, "--", "sh", "-c", f"exec {CURL}", body, start_new_session=True)
    assert process.stdout.readline() == "event: message_start\n"

    process.send_signal(number)

    assert finish(process).returncode == 128 + number
    assert shell.recorded()["usd"] > 0.3
    otel_claude.instrument(store=store)
    assert sum(row["usd"] for row in otel_claude.spend()) == pytest.approx(shell.recorded()["usd"])


def test_a_signal_that_was_ignored_stays_ignored_in_the_command(shell):
    ignore_hangups = partial(signal.signal, signal.SIGHUP, signal.SIG_IGN)

    done = finish(shell.start("--", "sh", "-c", "kill -HUP $$; echo alive", preexec_fn=ignore_hangups))

    assert (done.returncode, done.stdout) == (0, "alive\n")


def test_ctrl_c_reaches_the_command_once(shell):
    terminal, theirs = pty.openpty()
    counter = (
        "import os, signal, sys; signal.signal(signal.SIGINT, lambda *_: os.write(1, b'heard\\n'));"
        "print('ready', flush=True); sys.stdin.readline()"
    )

    def take_terminal():
        os.close(os.open(os.ttyname(theirs), os.O_RDWR))

    process = shell.start(sys.executable, "-c", counter, stdin=theirs, start_new_session=True, preexec_fn=take_terminal)
    assert process.stdout.readline() == "ready\n"
    os.write(terminal, b"\x03")
    assert process.stdout.readline() == "heard\n"
    os.write(terminal, b"\n")

    done = finish(process)
    os.close(terminal), os.close(theirs)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("trap", ["", "trap '' TERM;"])
def test_a_command_that_ignores_a_stop_is_ended(trap, shell):
    api = shell.serve()

    done = shell.run(
        "--usd", "0", "--", "sh", "-c", f"{trap} while :; do {CURL}; sleep 0.1; done", json.dumps(params())
    )

    assert (done.returncode, api.request_count) == (124, 0)
    assert done.stdout.count("billing_error") >= 11


def test_a_call_that_outlives_the_command_is_closed_and_charged(shell):
    api = shell.serve(Reply(output_tokens=100_000, input_tokens=100_000, tokens_per_second=100))
    process = shell.start("--", "sh", "-c", f"{CURL} & read _", json.dumps(params(max_tokens=100_000, stream=True)))
    assert process.stdout.readline() == "event: message_start\n"

    finish(process)

    eventually(lambda: api.in_flight == 0)
    assert shell.recorded()["usd"] > 0.3


INSTRUMENTED = """
import anthropic, json, otel_claude, sys
budgets = [otel_claude.Budget("default", usd=5), otel_claude.Budget("own", usd=5, per="tenant")]
otel_claude.instrument(budgets=budgets, record="runs.jsonl")
with otel_claude.run("inner", tenant="acme"):
    for url in (None, sys.argv[2]):
        anthropic.Anthropic(base_url=url).messages.create(**json.loads(sys.argv[1]))
"""


def test_a_command_that_is_instrumented_too_charges_no_call_twice(shell):
    api, apart = shell.serve(), shell.serve(Reply("Done.", output_tokens=500), variable=None)
    store = f"sqlite://{shell.home}/ledger.db"
    shell.env |= {"OTEL_CLAUDE_STORE": store, "OTEL_CLAUDE_BUDGET_USD": "5"}

    done = shell.run("--", sys.executable, "-c", INSTRUMENTED, json.dumps(params()), apart.url)

    assert (done.returncode, shell.recorded()["usd"]) == (0, pytest.approx(api.usd)), done.stderr
    otel_claude.instrument(store=store, budgets=[Budget("default", usd=5), Budget("own", usd=5, per="tenant")])
    charged = otel_claude.balance("default").spent, otel_claude.balance("own", "acme").spent
    assert (*charged, sum(row["usd"] for row in otel_claude.spend())) == pytest.approx([api.usd + apart.usd] * 3)
