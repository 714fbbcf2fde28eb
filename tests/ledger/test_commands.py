"""`otel-claude spend`, `pause`, `resume` and `budgets set`, beside a running application."""

import csv
import io
import json
import re

import pytest

import otel_claude
from otel_claude import Budget, balance
from tests.support import MODEL

from .support import CALL, call, calls_until_refused, command, invoke

BUDGETS = [Budget("day", usd=0.05, per="tenant"), Budget("seat", usd=1, tokens=10**6, per=("tenant", "user"))]


@pytest.fixture
def url(shared_store, monkeypatch):
    monkeypatch.setenv("OTEL_CLAUDE_STORE", shared_store)
    otel_claude.instrument(budgets=BUDGETS)


def test_spend_as_a_table_csv_and_json(url, fake):
    assert "Nothing was spent" in command("spend")
    for tenant in ("globex", "acme", "acme", None):
        call(fake, tenant=tenant)
    text = command("spend", "--since", "10m", "--top", "1")
    assert re.search(rf"acme +{MODEL} +\$0.0300 +2 +10 +0 +0 +1,998\nTotal +\$0.0600 +4 ", re.sub(" +\n", "\n", text))
    assert "The largest 1 rows of 3" in text
    assert "has the label 'tennant'" in invoke("spend", "--by", "tennant").stderr
    assert json.loads(command("spend", "--json")) == otel_claude.spend()
    rows = list(csv.DictReader(io.StringIO(command("spend", "--by", "tenant, day", "--csv"))))
    assert list(rows[0]) == list(otel_claude.spend(by=("tenant", "day"))[0])
    assert (rows[0]["tenant"], rows[0]["usd"], rows[0]["output_tokens"]) == ("acme", "0.030000000", "1998")


def test_names_stay_text_in_a_spreadsheet_and_a_terminal(fake):
    otel_claude.instrument(budgets=BUDGETS)
    safe = {"=1+1": "'=1+1", " @x": "' @x", "-2": "'-2", "\t=1": "\\t=1", "a;=1": "a;'=1", 'a,"b"': 'a,"b"'}
    safe |= {"\x1b[2J[b]\n": "\\x1b[2J[b]\\n", "\ud800": "\\ud800", "é": "é"}
    for tenant in safe:
        call(fake, tenant=tenant)
    assert {row["tenant"] for row in csv.DictReader(io.StringIO(command("spend", "--csv")))} == set(safe.values())
    nasty = "\x1b[2J[b]\n"
    printed = [
        command("pause", f"tenant={nasty}"),
        command("budgets", "set", "day", "--key", nasty + "2", "--usd", "1"),
    ]
    printed += [command("spend"), command("spend", "--json"), command("budgets"), command("pause", "--list")]
    assert [("[2J[b]" in text, "\x1b" in text) for text in printed] == [(True, False)] * 6


def test_budgets_shows_the_limit_in_force_the_pauses_and_who_was_refused(url, fake):
    calls_until_refused(fake, tenant="acme", labels={"user": "u7"})
    call(fake, tenant="globex")
    assert "now has a limit of $0.5000 for 'acme'" in command("budgets", "set", "day", "--key", "acme", "--usd", "0.5")
    command("budgets", "set", "day", "--key", "initech", "--usd", "7")
    command("budgets", "set", "seat", "--key", "acme", "--key", "u7", "--tokens", "9000")
    command("pause", "tenant=globex", "user=u1")
    text = command("budgets")
    assert re.search(r"day +acme +\$0.0450 +\$0.0000 +\$0.5000\+ +9% +\w+ \d+ 00:00 +1\n", text)
    assert re.search(r"seat +acme / u7 +3,012 +0 +9,000\+ ", text)
    assert text.count("Set in the store:") == text.count("$7.0000 of budget 'day' for 'initech'") == 1
    assert re.search("Paused since .* UTC: calls with tenant 'globex' and user 'u1'", text)
    [row] = json.loads(command("budgets", "--key", "acme", "--json"))
    assert (row["limit"], row["limit_is_stored"], row["refused"]) == (0.5, True, 1)
    command("budgets", "reset", "seat", "--key", "acme", "--key", "u7", "-y")
    assert (balance("seat", ("acme", "u7")).spent, otel_claude.spend()[0]["usd"]) == (0, 3 * CALL)


def test_resume_lifts_one_pause_and_says_which_stay(url):
    assert "Paused in" in command("pause")
    assert "Already paused" in command("pause")
    command("pause", "tenant=a=b")
    assert re.fullmatch(r"Resumed in .*: all calls.\nPaused since .*: calls with tenant 'a=b'.\n", command("resume"))
    assert "no such pause" in command("resume", "tenant=a")
    assert [one["labels"] for one in json.loads(command("pause", "--list", "--json"))] == [{"tenant": "a=b"}]


def test_a_pause_that_matches_no_recent_call_is_made_with_a_warning(url, fake):
    call(fake, tenant="acme", labels={"user": "u7"})
    for labels in ([], ["tenant=acme"], ["user=u7", "tenant=acme"], ["session=s1"]):
        assert invoke("pause", *labels).stderr == ""
    for labels in (["tenant=acem"], ["tennant=acme"], ["tenant=acme", "user=u8"]):
        assert "Check the spelling" in invoke("pause", *labels).stderr
    assert len(json.loads(command("pause", "--list", "--json"))) == 7


@pytest.mark.parametrize("line", ["seat --key acme", "day --key acme --key u7"])
def test_a_limit_for_a_key_with_the_wrong_number_of_parts_is_refused(url, fake, line):
    call(fake, tenant="acme", labels={"user": "u7"})
    outcome = invoke("budgets", "set", *line.split(), "--usd", "2")
    assert (outcome.exit_code, "once for each part" in outcome.stderr) == (2, True)
    assert "Set in the store" not in command("budgets")


def test_a_limit_for_what_no_call_has_used_is_set_with_a_warning(fake):
    otel_claude.instrument(budgets=BUDGETS)
    call(fake, tenant="acme")
    assert "The store has 'day' in usd" in invoke("budgets", "set", "days", "--usd", "1").stderr
    assert "the key 'Acme'" in invoke("budgets", "set", "day", "--key", "Acme", "--usd", "1").stderr
    assert (invoke("budgets", "set", "day", "--key", "acme", "--usd", "1").stderr, balance("day", "Acme").limit) == (
        "",
        1,
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("pause acme", "as in tenant=acme"),
        ("pause tenant=", "as in tenant=acme"),
        ("pause tenant=a tenant=b", "two values"),
        ("pause --list tenant=a", "takes no labels"),
        ("budgets set day", "--usd or --tokens, or else --clear"),
        ("budgets set day --usd 1 --clear", "--usd or --tokens, or else --clear"),
        ("budgets set day --usd nan", "--usd must be a finite number"),
        ("budgets --key a set day --usd 1", "only --store can come before `set`"),
        ("spend --since soon", "since must be a time"),
        ("spend --by session", "not kept by session"),
        ("spend --csv --json", "not both"),
    ],
)
def test_a_wrong_option_is_explained(line, cause):
    outcome = invoke(*line.split())
    assert (outcome.exit_code, cause in outcome.stderr) == (2, True)


@pytest.mark.parametrize("line", ["pause", "resume", "spend", "budgets set day --usd 1"])
def test_no_command_takes_a_missing_ledger_for_the_applications(line, tmp_path):
    outcome = invoke(*line.split())
    assert (outcome.exit_code, "There is no ledger at" in outcome.stderr, list(tmp_path.iterdir())) == (1, True, [])
