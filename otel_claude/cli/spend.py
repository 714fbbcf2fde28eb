"""`otel-claude spend`: the history in a store, as a table, CSV or JSON."""

from __future__ import annotations

import gc
import json
import re
import time
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import Annotated

import typer
from rich.console import RenderableType
from rich.text import Text

from ..ledger import history
from ..ledger.history import Period, Row
from ..ledger.labels import COLUMNS
from ..ledger.stores.base import DAY
from ..ledger.zones import Zones
from ..times import unix_time
from .store import ConfigOption, StoreOption, checked_url, opened, shown
from .terminal import NOTHING, bad_options, dollars, escaped, fail, name, new_console, note, table

_TOP = 20
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_AFTER_SEPARATOR = re.compile(r'(?<=;)(?=[\s"]*[=+\-@])')  # in much of Europe, a spreadsheet splits at semicolons


def spend(
    context: typer.Context,
    store: StoreOption = None,
    config: ConfigOption = None,
    by: Annotated[
        str,
        typer.Option(metavar="NAMES", help="Any of tenant, agent, model, provider, day, service_tier, fee, a label."),
    ] = "tenant,model",
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as 10m, 7d or 2027-01-01. Default: the month's start.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Up to, but not including. Default: now.")] = None,
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="Where days begin, such as Europe/Paris. Default: UTC.")
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help=f"The largest rows. Default: {_TOP}; in CSV and JSON, all."),
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Show what has been spent, and by whom."""
    if as_csv and as_json:
        fail("give --csv or --json, not both", 2)
    with bad_options():
        names = history.checked_by(by)
        unix_time("since", since or "today")
        unix_time("until", until or "today")
    url = checked_url(store, config)
    gc.disable()  # the rows have no cycles, and searching them for some would take a third of the time
    context.call_on_close(gc.enable)
    with opened(url) as ledger, bad_options():
        period = history.period(since, until, timezone, Zones().shared_with(ledger))
        rows = history.spend(ledger, period, names)
    if as_csv:
        _print_csv(names, rows[:top])
    elif as_json:
        print("[" + ",\n ".join(map(json.dumps, rows[:top])) + "]")
    else:
        _show(f"{shown(url)}, {_described(period)}", names, rows, top or _TOP)


def _print_csv(names: Sequence[str], rows: Sequence[Row]) -> None:
    """Each label is made safe once, however many rows have it, which halves the time that the csv module takes."""
    cell, labels = cache(_as_cell), len(names)
    line = ",".join(["%s"] * labels + ["%.9f" if column.endswith("usd") else "%d" for column in COLUMNS])
    values = (tuple(row.values()) for row in rows)
    lines = [line % (*map(cell, each[:labels]), *each[labels:]) for each in values]
    print("\n".join([",".join((*names, *COLUMNS)), *lines]))


def _as_cell(label: str | None) -> str:
    """An apostrophe keeps a spreadsheet from running it as a formula. Line breaks have become escapes."""
    text = _AFTER_SEPARATOR.sub("'", escaped(label or ""))
    text = f"'{text}" if _FORMULA.match(text) else text
    return '"' + text.replace('"', '""') + '"' if "," in text or '"' in text else text


def _described(period: Period) -> str:
    zone, end = period.zone, min(period.end, time.time())
    start = datetime.fromtimestamp(period.start, zone)
    if period.step == DAY:
        return f"{start:%Y-%m-%d} to {datetime.fromtimestamp(max(0, end - 1), zone):%Y-%m-%d}, whole days in {zone}"
    return f"{start:%H:%M} to {datetime.fromtimestamp(end, zone):%H:%M} {zone}"


def _show(source: str, names: Sequence[str], rows: Sequence[Row], top: int) -> None:
    if not rows:
        print(escaped(f"Nothing was spent in {source}."))
        return
    total = {column: sum(row[column] for row in rows) for column in COLUMNS}
    body = [[*(name(row[label], NOTHING) for label in names), *_figures(row)] for row in rows[:top]]
    if len(rows) > 1:
        body.append([Text("Total", "bold"), *[""] * (len(names) - 1), *_figures(total)])
    console = new_console()
    console.print(note(escaped(f"Spending in {source}")), soft_wrap=True)
    headings = ["Cost>", "Calls>", "Input>", "Cache\nread>", "Cache\nwrite>", "Output>"]
    console.print(table([*(label.capitalize() for label in names), *headings], body))
    if total["estimated_usd"]:
        console.print(note(f"* {dollars(total['estimated_usd'])} in all is estimated: see `estimated_usd` in --csv."))
    if len(rows) > top:
        console.print(note(f"The largest {top:,} rows of {len(rows):,} are shown: see --top, --csv or --json."))


def _figures(row: Row) -> list[RenderableType]:
    written = row["cache_creation_5m_input_tokens"] + row["cache_creation_1h_input_tokens"]
    tokens = (row["uncached_input_tokens"], row["cache_read_input_tokens"], written, row["output_tokens"])
    return [dollars(row["usd"]) + "*" * bool(row["estimated_usd"]), f"{row['calls']:,}", *map(_short, tokens)]


def _short(tokens: int) -> str:
    """Short enough to leave room for the names in 80 columns. CSV and JSON have every digit."""
    for size, letter in ((10**9, "B"), (10**6, "M"), (10**3, "K")):
        if tokens >= 10 * size:
            return f"{tokens / size:,.0f}{letter}"
    return f"{tokens:,}"
