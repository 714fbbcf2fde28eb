"""The bill from the cost file that the Console exports, as it comes or as a spreadsheet has saved it."""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

from .bill import OTHER, SEARCH, TOKEN_KINDS, Bill, BillError, Line, Scope

Rows = dict[int, dict[str, str]]
"""The cells by heading, for each line's number."""

_MOST_BYTES = 100_000_000
_LINES_BEFORE_HEADINGS = 20
_DAY, _PAID, _LISTED = "usage_date_utc", "cost_usd", "list_price_usd"
_NEEDED = (_DAY, "model", _PAID)
_TOKEN_TYPES = ("input_no_cache", "input_cache_read", "input_cache_write_5m", "input_cache_write_1h", "output")
_KIND_OF = dict(zip(_TOKEN_TYPES, TOKEN_KINDS, strict=True))

_TIME_OF_DAY = re.compile(r"(?:T|,? +)\d\d?:\d\d.*")
_PLAIN_DATES = ("%Y %m %d", "%Y%m%d", "%d %b %Y", "%d %b %y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_ORDERS = {True: ("%d %m %Y", "%d %m %y"), False: ("%m %d %Y", "%m %d %y")}
_DECIMAL_COMMA = re.compile(r",(\d{1,2}|\d{4,})\b|\b0,|\.\d{3},")
_NOT_OF_A_NUMBER = re.compile(r"USD|US\$|[$\s'\u2019]")
_NUMBER = re.compile(r"[+-]?(\d{1,3}(,\d{3})+|\d{0,15})(\.\d*)?([eE][+-]?\d\d?)?")


def read(path: Path, scope: Scope, day_first: bool | None) -> Bill:
    """Raises `BillError`."""
    try:
        with path.open("rb") as file:
            content, saved_at = file.read(_MOST_BYTES + 1), path.stat().st_mtime
        if len(content) > _MOST_BYTES:
            raise BillError(f"it is over {_MOST_BYTES // 10**6} MB. Export a shorter period")
        if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF", b"\x1f\x8b")):
            raise BillError("it is a workbook, a PDF or an archive, not CSV. Give the Console's cost file as CSV")
        rows = dict(_rows(content.decode(json.detect_encoding(content), errors="replace")))
        return _bill(rows, scope, _days(rows, day_first), datetime.fromtimestamp(saved_at, UTC).date())
    except OSError as error:
        raise BillError(f"cannot read {path}: {error.strerror}") from None
    except (BillError, csv.Error) as error:
        raise BillError(f"{path}: {error}") from None


def _bill(rows: Rows, scope: Scope, days: dict[str, date], saved_on: date) -> Bill:
    has_comma = any(_DECIMAL_COMMA.search(row.get(name, "")) for row in rows.values() for name in (_PAID, _LISTED))
    lines, discount, is_in_cents = [], 0.0, True
    for number, row in rows.items():
        if _matches(row, "api_key", scope.keys) and _matches(row, "workspace", scope.workspaces):
            paid = _dollars(row[_PAID], has_comma, number)
            listed = _dollars(row[_LISTED], has_comma, number) if row.get(_LISTED) else paid
            is_search = "search" in row.get("cost_type", "").lower()
            kind = SEARCH if is_search else _KIND_OF.get(row.get("token_type", "").lower(), OTHER)
            usd, is_batch = paid if scope.discounted else listed, "batch" in row.get("usage_type", "").lower()
            lines.append(Line(days[row[_DAY]], row["model"] or None, row.get("api_key") or None, is_batch, {kind: usd}))
            discount += listed - paid
            is_in_cents = is_in_cents and round(usd, 2) == usd
    if not lines:
        raise BillError("no row has that --key or --workspace" if rows else "it has headings and no rows")
    return Bill(lines, {saved_on, datetime.now(UTC).date()}, discount, 0.005 if is_in_cents else 0.00005)


def _matches(row: dict[str, str], column: str, wanted: Collection[str]) -> bool:
    return not wanted or row.get(column) in wanted or row.get(f"{column}_id") in wanted


def _rows(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    lines = io.StringIO(text, newline=None)
    skipped, delimiter, headings = _headings(lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        number, cells = skipped + reader.line_num, [" ".join(cell.strip("\x1a").split()) for cell in cells]
        row = {name: "" if cell in ("--", "-") else cell for name, cell in zip(headings, cells, strict=False)}
        if not row.get("model") and not any(map(str.isdigit, row.get(_DAY, ""))):  # an empty row, a total or a note
            continue
        if _plain(row.get(_DAY, "")) == _DAY or "total" in (row.get(_DAY, "") + row.get("model", "")).lower():
            continue
        if not row.keys() >= set(_NEEDED) or any(cells[len(headings) :]):
            raise BillError(f"line {number} has {len(cells)} cells, and the headings have {len(headings)}")
        yield number, row


def _headings(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """The number of their line, the delimiter and the names."""
    for number, line in enumerate(itertools.islice(lines, _LINES_BEFORE_HEADINGS), 1):
        for delimiter in ",;\t|":
            names = [_plain(name) for name in line[:10_000].split(delimiter)]
            if twice := [name for name in (*_NEEDED, _LISTED) if names.count(name) > 1]:
                raise BillError(f"it has two columns named {twice[0]}")
            if set(names) >= set(_NEEDED):
                return number, delimiter, names
            if "usage_output_tokens" in names:
                raise BillError("it is the Console's usage file, which has no dollars. Export from the Cost page")
            if _DAY in names:
                raise BillError(f"it lacks the column {min(set(_NEEDED) - set(names))} of the Console's cost file")
    raise BillError(f"it is not the Console's cost file, which has the columns {', '.join(_NEEDED)}")


def _plain(heading: str) -> str:
    return "_".join(re.findall(r"[a-z\d]+", heading.lower()))


def _days(rows: Rows, day_first: bool | None) -> dict[str, date]:
    """By their text. One order of day and month must fit the whole file."""
    line_of = {row[_DAY]: number for number, row in reversed(rows.items())}
    orders = _ORDERS if day_first is None else [day_first]
    readings = [{text: _day(text, order) for text in line_of} for order in orders]
    whole = [{text: day for text, day in reading.items() if day} for reading in readings if all(reading.values())]
    if not whole:
        text = min((text for text, day in readings[0].items() if not day), key=line_of.__getitem__)
        raise BillError(f"line {line_of[text]}: {text[:40]!r} is not a date such as 2027-01-31")
    if whole[0] == whole[-1]:
        return whole[0]
    # An export has no day in the future, and has days of one month rather than one day of several months.
    past = [reading for reading in whole if max(reading.values()) <= datetime.now(UTC).date()] or whole
    months = [len({(day.year, day.month) for day in reading.values()}) for reading in past]
    if months.count(min(months)) > 1:
        text = next(text for text in line_of if whole[0][text] != whole[1][text])
        choice = f"{whole[0][text]} or {whole[1][text]}"
        raise BillError(f"line {line_of[text]}: {text!r} may be {choice}. Give --day-first or --month-first")
    return past[months.index(min(months))]


def _day(text: str, day_first: bool) -> date | None:
    text = _TIME_OF_DAY.sub("", text[:60]).lstrip("'")
    if re.fullmatch(r"[4-6]\d{4}([.,]\d+)?", text):  # as a spreadsheet counts days
        return date(1899, 12, 30) + timedelta(days=int(text[:5]))
    words = " ".join(re.findall(r"\w+", text))
    for form in (*_PLAIN_DATES, *_ORDERS[day_first or "." in text]):
        with suppress(ValueError):
            return datetime.strptime(words, form).date()
    return None


def _dollars(cell: str, has_comma: bool, number: int) -> float:
    text = _NOT_OF_A_NUMBER.sub("", cell).replace("\u2212", "-")
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    if has_comma:
        text = text.translate(str.maketrans(",.", ".,"))
    if text in ("", "-"):
        return 0
    if not _NUMBER.fullmatch(text) or not re.match(r"[+-]?\.?\d", text):
        example = "1234,56, like the file's others" if has_comma else "1234.56"
        raise BillError(f"line {number}: {cell[:40]!r} is not an amount of dollars such as {example}")
    return float(text.replace(",", ""))
