"""Files as they come: saved again, cut, damaged, rotated and overlapping."""

import gzip
import json
import math

import pytest

from otel_claude.report import reader, record
from tests.report.records import FORMAT_1, LINES, TEXT, invoke, line, report, turn
from tests.support import ROOT


def test_the_manual_names_every_field_of_the_format():
    manual = (ROOT / "docs/reference/record.md").read_text(encoding="utf-8").partition("## The format")[2]
    kinds = [kind for name, kind in vars(record).items() if name.endswith("Entry")]
    assert len(kinds) >= 6
    assert [field for kind in kinds for field in kind.__struct_fields__ if f"`{field}`" not in manual] == []


def test_a_run_whose_parent_or_first_part_is_elsewhere_still_counts(saved):
    found = report(saved(line("a", parent="open", turns=[turn()]), line("b", part=3, turns=[turn()])))
    assert (found["runs"], found["usd"]) == (2, 0.02)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", "\n\n  \n").encode(),
        TEXT.rstrip().encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        b"".join(f"{one}\n".encode("utf-8-sig") for one in LINES),
        "\n".join(json.dumps(json.loads(one) | {"added_later": 1}, sort_keys=True) for one in LINES).encode(),
        "\n".join(json.dumps(json.loads(one, parse_int=float)) for one in LINES).encode(),
    ],
    ids=["crlf", "cr", "blank lines", "no last newline", "bom", "utf-16", "joined files", "rewritten", "floats"],
)
def test_a_saved_copy_reads_like_the_original(content, path):
    path.write_bytes(content)
    assert report(path) == report(FORMAT_1)


def test_standard_input():
    assert report("-", input=TEXT.encode()) == report(FORMAT_1)


def test_a_line_cut_anywhere_is_reported_and_skipped(path):
    last = next(one for one in LINES if "résumé" in one).encode()
    inside_a_letter, after_a_brace = last.index("é".encode()) + 1, last.index(b"}") + 1
    for length in (2, 10, inside_a_letter, after_a_brace, len(last) - 1):
        path.write_bytes(f"{line()}\n".encode() + last[:length])
        outcome = invoke(path, "--json")
        assert outcome.stderr == f"Warning: {path}, line 2, was skipped: it is cut short.\n"
        assert json.loads(outcome.stdout)["runs"] == 1


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("Traceback", "it is not JSON"),
        ("[]", "Expected `object`"),
        (line(usd="nan"), "$.usd"),
        (line(start=1e300), "$.start"),
        (line(turns=[turn(usd=-1)]), "$.turns[0].usd"),
        (line(turns=[turn(input=10**400)]), "$.turns[0].input"),
        (line(usd=math.nan), "it is not JSON"),
        (line(tools=[{"name": "t", "outcome": "timeout", "at": 0}]), "$.tools[0].outcome"),
        ('{"x":' * 100_000, "line 1"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_damaged_line_is_named_and_the_rest_is_read(bad, cause, saved):
    outcome = invoke(saved(bad, *LINES), "--json")
    assert cause in outcome.stderr
    assert json.loads(outcome.stdout)["runs"] == 5


def test_many_damaged_lines_make_few_warnings(saved):
    outcome = invoke(saved(line(), *["?"] * 500))
    assert outcome.stderr.count("\n") == 4
    assert "500 skipped lines" in outcome.stderr


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([line(v=2)], "line 1, has record format 2, and this release reads up to format 1: upgrade"),
        ([line(), '{"id": 7, "v": 3}'], "line 2, has record format 3"),
        (["agent,usd", "support,2"], "is not a run record (line 1: it is not JSON)"),
        (['{"level": "info"}'], "missing required field `v`"),
        ([line("a", parent="b"), line("b", parent="a")], "is inside itself"),
    ],
)
def test_a_file_that_cannot_be_read_is_one_clear_error(lines, cause, saved):
    outcome = invoke(saved(*lines))
    assert (outcome.exit_code, outcome.stdout) == (1, "")
    assert cause in outcome.stderr


def test_an_endless_line_is_refused(saved, monkeypatch):
    monkeypatch.setattr(reader, "LONGEST_LINE", 1000)
    assert "line 2 is longer than 1,000 characters" in invoke(saved(line(), line("x" * 1000))).stderr


def test_a_missing_file_a_folder_and_an_empty_file(path, tmp_path):
    assert f"cannot read {path}: No such file" in invoke(path).stderr
    assert f"cannot read {tmp_path}" in invoke(tmp_path).stderr
    path.touch()
    assert invoke(path).stdout == "The record has no runs yet.\n"
    assert report(path)["runs"] == 0


def test_overlapping_copies_count_once(path):
    path.write_text(TEXT, encoding="utf-8")
    assert report(FORMAT_1, path) == report(FORMAT_1)


def test_zeros_that_a_crash_left_at_the_start_are_passed_over(path):
    path.write_bytes(bytes(3000) + TEXT.encode())
    assert report(path) == report(FORMAT_1)


def test_a_compressed_record_is_not_said_to_be_cut(tmp_path):
    path = tmp_path / "runs.jsonl.gz"
    path.write_bytes(gzip.compress(TEXT.encode(), mtime=0))
    outcome = invoke(path)
    assert (outcome.exit_code, "is not a run record (line 1: it is not UTF-8)" in outcome.stderr) == (1, True)
