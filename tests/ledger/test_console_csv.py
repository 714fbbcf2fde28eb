"""The Console's cost file, as it comes and as spreadsheets save it."""

import csv
import io
import json
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest
import time_machine

import otel_claude

from .support import invoke

CLEAN = (Path(__file__).parent / "samples" / "costs.csv").read_text(encoding="utf-8")
BILLED = [
    ("2026-12-03", "claude-sonnet-4-6", 1534.5),
    ("2026-12-04", "claude-haiku-4-5", 3),
    ("2026-12-11", None, 0.1),
]


@pytest.fixture
def reconcile(tmp_path):
    def run(content, *options):
        (tmp_path / "costs.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return invoke("reconcile", str(tmp_path / "costs.csv"), "--store", store, "--json", *options)

    otel_claude.instrument(store=(store := f"sqlite://{tmp_path}/ledger.db"))
    with time_machine.travel(datetime(2027, 1, 2, tzinfo=UTC)):
        yield run


def billed(outcome):
    assert outcome.exit_code == 0, outcome.output
    return [(row["day"], row["model"], row["billed_usd"]) for row in json.loads(outcome.stdout)["rows"]]


def saved(delimiter=",", amount=str, day=None):
    text, (headings, *rows) = io.StringIO(), csv.reader(io.StringIO(CLEAN))
    for row in rows:
        row[7:9] = [amount(float(cell)) for cell in row[7:9]]
        row[0] = day.format(d=datetime.fromisoformat(row[0])) if day else row[0]
    csv.writer(text, delimiter=delimiter).writerows([headings, *rows])
    return text.getvalue()


def german(usd):
    return f"{usd:,.2f}".translate(str.maketrans(",.", ".,"))


FORMS = {
    "clean": CLEAN,
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "Windows code page": saved().encode("cp1252", errors="replace"),
    "Unicode text": saved("\t").encode("utf-16"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "American": saved(amount="${:,.2f}".format, day="{d.month}/{d.day}/{d:%y}"),
    "British": saved(day="{d:%d/%m/%Y} 00:00"),
    "German": "sep=;\r\n" + saved(";", german, "{d:%d.%m.%Y}"),
    "named months": saved(day="{d.day}-{d:%b-%y}"),
    "hours": saved(day="{d:%Y-%m-%d}T13:00:00Z"),
    "day numbers": re.sub(r"2026-12-(\d\d)", lambda day: str(46356 + int(day[1])), CLEAN),
    "a title, gaps and a total": f"December,,\n,,\n{CLEAN}\n,,,,\nTotal,,,,,,,1383.84,1537.60\n",
    "headings retyped": CLEAN.replace("usage_date_utc,model", "Usage date (UTC), Model "),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_file_reads_like_a_clean_one(reconcile, form):
    assert billed(reconcile(FORMS[form])) == BILLED


def test_options_choose_the_amounts_and_the_rows(reconcile):
    assert billed(reconcile(CLEAN, "--discounted", "--workspace", "Research, EU")) == [(*BILLED[1][:2], 2.7)]
    assert billed(reconcile(CLEAN, "--key", "apikey_01", "--since", "2026-12-04")) == BILLED[2:]
    assert billed(reconcile(CLEAN, "--until", "2026-12-04")) == BILLED[:1]


def test_a_date_that_reads_both_ways_is_not_guessed(reconcile):
    content = "usage_date_utc,model,cost_usd\n3/12/2026,--,1\n"
    assert "line 2: '3/12/2026' may be 2026-12-03 or 2026-03-12. Give --day-first" in reconcile(content).stderr
    assert billed(reconcile(content, "--month-first")) == [("2026-03-12", None, 1)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not the Console's cost file"),
        ("tenant,model,usd\nacme,claude,1\n", "not the Console's cost file"),
        ("usage_date_utc,model_version,usage_output_tokens\n", "usage file, which has no dollars"),
        (b"PK\x03\x04\0\0", "workbook"),
        (CLEAN.replace("cost_usd", "cost_eur"), "lacks the column cost_usd"),
        (CLEAN.partition("\n")[0], "no rows"),
        (CLEAN[:-60], "line 6 has"),
        (CLEAN.replace("1234.50", "1,234.50"), "line 3 has 15 cells"),
        (CLEAN.replace("1234.50", "#####"), "line 3: '#####' is not an amount"),
        (CLEAN.replace("1234.50", "nan"), "not an amount"),
        (CLEAN.replace("2026-12-11", "2026-13-11"), "line 6: '2026-13-11' is not a date"),
        (CLEAN.replace("2026-12-11", "2024-12-11"), "keeps 400 days"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_of_another_kind_is_explained(reconcile, content, cause):
    outcome = reconcile(content)
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert cause in outcome.stderr
