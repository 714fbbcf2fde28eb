"""The file of settings."""

import json
import re

import pytest
from typer.main import get_command

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits, balance
from otel_claude.cli import app
from otel_claude.settings import checked_settings
from otel_claude.testing import Call, FakeClaude
from tests.ledger.support import command, invoke
from tests.support import MODEL, agent

SETTINGS = f"""
store = "sqlite://ledger.db"  # café
record = "runs.jsonl"

[limits]
preset = "chat"
turns = 4
usd = 50
context_tokens = "none"
polling_tools = ["search"]

[[budgets]]
name = "daily"
usd = 20

[[budgets]]
name = "seat"
usd = 30
tokens = 1_000_000
window = "month"
per = ["tenant", "user"]
warn_at = [0.5, 0.9]

[prices]
"{MODEL}" = {{ input = 0, output = 1000 }}
our-alias = "{MODEL}"
"""


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "team.toml"
    path.write_text(SETTINGS, encoding="utf-8")
    return path


def stop():
    with pytest.raises(LimitExceeded) as raised:
        agent(FakeClaude([Call("search")]).client())
    return raised.value.reason, raised.value.limit


def test_a_file_sets_limits_budgets_and_prices_and_keeps_its_files_beside_it(config):
    otel_claude.instrument(config=config)
    assert stop() == ("turns", 4)
    (row,) = otel_claude.spend()
    assert row["output_tokens"] > 0
    assert balance("daily").spent == pytest.approx(row["output_tokens"] / 1000)
    assert balance("seat", ("acme", "ann"), unit="tokens").limit == 1_000_000
    assert {"ledger.db", "runs.jsonl"} <= {path.name for path in config.parent.iterdir()}


def test_arguments_win_over_variables_and_those_over_the_file(config, monkeypatch):
    for name, value in {"CONFIG": config, "LIMITS_TURNS": 3, "BUDGET_NAME": "seat", "BUDGET_USD": 7}.items():
        monkeypatch.setenv(f"OTEL_CLAUDE_{name}", str(value))
    otel_claude.instrument()
    assert stop() == ("turns", 3)
    assert (balance("daily").limit, balance("seat", ("acme", "ann")).limit) == (20, 7)

    otel_claude.instrument(limits=Limits(turns=2), budgets=[Budget("daily", usd=9)], store="memory://")
    assert (balance("daily").limit, balance("daily").spent, balance("seat", ("acme", "ann")).limit) == (9, 0, 7)
    assert stop() == ("turns", 2)

    places = checked_settings({"limits": Limits(turns=2)}).places
    assert "limits.turns" not in places
    assert places["limits.usd"] == f"limits.usd in {config}"
    assert places["budgets.seat.usd"] == "OTEL_CLAUDE_BUDGET_USD"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_file_reads_the_same_however_it_was_saved(config, encoding, newline):
    clean = checked_settings({"config": config})
    config.write_text(SETTINGS, encoding=encoding, newline=newline)
    assert checked_settings({"config": config}) == clean


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[limits]\nusd = $5", "team.toml is not valid TOML: Invalid value (at line 2, column 7)"),
        ('[limits]\nusd = "5"', "limits.usd in team.toml: Limits.usd must be a number"),
        ("[limits]\nturns = 3\nusd = nan", "limits.usd in team.toml"),
        ("[limits]\nturn = 3", "limits.turn in team.toml: a file has no such setting. Is turns meant?"),
        ("[limit]\nusd = 3", "Is limits meant?"),
        ("usd = 3", "Move it under [limits]"),
        ('[limits]\nstore = "memory://"', "Move it above the first [table]"),
        ("limits = 3", "limits in team.toml: it must be a table"),
        ("[budgets.daily]\nusd = 3", "begin each budget with [[budgets]]"),
        ("[[budgets]]\nusd = 3", "budgets[0] in team.toml: a budget needs a name"),
        ('[[budgets]]\nname = "a"', "budgets[0].name in team.toml: a budget needs usd or tokens"),
        ('budgets = [{name = "a", usd = 1}, {name = "a", usd = 2}]', "budgets[1].name in team.toml: an earlier"),
        ('budgets = [{name = "a", usd = 1}, {name = "b", usd = 2, window = "daily"}]', "budgets[1].window in"),
        ('budgets = [{name = "a", usd = -1}]', "budgets[0].usd in team.toml"),
        ("[prices.mine]\ninput = 1", "prices in team.toml: prices['mine']"),
        ("[prices.claude-sonnet-4.6]\ninput = 1\noutput = 2", 'needs quotes, as in "claude-sonnet-4.6"'),
        ('[prices]\nglm-4.6 = "claude-haiku-4-5"', 'needs quotes, as in "glm-4.6"'),
        ("[prices]\nacme.large = {input = 1, output = 2}", 'needs quotes, as in "acme.large"'),
        ('store = "postgres://user:secret@db"', "store in team.toml"),
        ("record = 1", "record in team.toml"),
        ('otlp_endpoint = "collector"', "otlp_endpoint in team.toml"),
        ('is_failure = "app.is_failure"', "is_failure in team.toml: a file has no such setting"),
        ('config = "other.toml"', "config in team.toml"),
        ("#" * 2**21, "over 1 MiB"),
        ("a = " + "[" * 50_000, "not valid TOML"),
        ("\n# caf\xe9", "team.toml is not UTF-8 (at line 2)"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_an_error_that_gives_its_place(config, monkeypatch, text, said):
    monkeypatch.chdir(config.parent)
    config.write_text(text, encoding="latin-1")
    with pytest.raises(ValueError, match=re.escape(said)) as error:
        otel_claude.instrument(config="team.toml")
    assert "secret" not in f"{error.value} {error.value.__context__}"


def test_a_missing_file_is_an_error_and_not_a_run_with_no_caps(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_CLAUDE_CONFIG", str(tmp_path / "gone.toml"))
    with pytest.raises(ValueError, match=r"OTEL_CLAUDE_CONFIG: cannot read the settings in .*gone\.toml"):
        otel_claude.instrument()
    failed = invoke("pause")
    assert (failed.exit_code, "gone.toml" in failed.output) == (2, True)


def test_commands_find_the_store_in_the_file(config, tmp_path, monkeypatch):
    otel_claude.instrument(config=config)
    stop()
    assert str(tmp_path / "ledger.db") in command("pause", "--config", str(config))
    command("budgets", "--config", str(config), "set", "daily", "--usd", "5")
    monkeypatch.setenv("OTEL_CLAUDE_CONFIG", str(config))
    assert json.loads(command("budgets", "--budget", "daily", "--json"))[0]["limit"] == 5
    other = f"sqlite://{tmp_path}/other.db"
    assert "other.db" in invoke("budgets", "--store", other, "set", "daily", "--usd", "6").output


def test_every_command_that_takes_a_store_takes_a_file():
    def options(one):
        yield {name for parameter in one.params for name in parameter.opts}
        for inner in getattr(one, "commands", {}).values():
            yield from options(inner)

    with_store = [names for names in options(get_command(app)) if "--store" in names]
    assert len(with_store) >= 6
    assert all("--config" in names for names in with_store)
