"""How the commands print: one look for headings, tables and figures, with names always as plain text."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import typer
from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

NARROWEST, WIDEST = 72, 100  # any narrower, and rich would drop digits to fit a table
NOTHING = "-"
# Control codes, line separators, direction overrides and lone surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LONGEST_NAME = 300


def new_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    console.width = min(max(console.width, NARROWEST), WIDEST)
    return console


def escaped(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def name(text: str | None, absent: str = "(none)") -> Text:
    """Someone else's words, safe to print."""
    if text is None:
        return Text(absent, "dim")
    return Text(escaped(text if len(text) <= _LONGEST_NAME else text[:_LONGEST_NAME] + "...") or '""')


def without_secrets(url: str) -> str:
    """A password can be before the host or in the query, and people do not always percent-encode it."""
    scheme, separator, rest = url.partition("://")
    before, _, place = rest.rpartition("@")
    return f"{scheme}://{'...' if '?' in before else re.split('[?#]', place)[0]}" if separator else "..."


def warn(message: str) -> None:
    print(f"Warning: {escaped(message)}", file=sys.stderr)


def fail(message: str, status: int = 1) -> NoReturn:
    print(f"Error: {escaped(message)}", file=sys.stderr)
    raise typer.Exit(status)


@contextmanager
def bad_options() -> Iterator[None]:
    """A `ValueError` in the block is a mistake in what the command was given."""
    try:
        yield
    except ValueError as error:
        fail(str(error), 2)


def print_json(value: object) -> None:
    """In ASCII, so that no name can reach a terminal as a control code."""
    print(json.dumps(value, indent=2))


def section(console: Console, title: str, aside: str | Text, *parts: RenderableType) -> None:
    console.print()
    console.print(Text.assemble((title, "bold cyan"), "  " if aside else "", Text.assemble(aside, style="dim")))
    for part in parts:
        console.print(Padding(part, (0, 0, 0, 2), expand=False))


def note(text: str) -> Text:
    return Text(text, "dim")


def table(columns: Sequence[str], rows: Iterable[Sequence[RenderableType]]) -> Table:
    """A heading that ends in `>` is over figures, which keep their width while words fold."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim", collapse_padding=True)
    for heading in columns:
        if heading.endswith(">"):
            made.add_column(heading[:-1], justify="right", no_wrap=True)
        else:
            made.add_column(heading, overflow="fold")
    for row in rows:
        made.add_row(*row)
    return made


def dollars(amount: float) -> str:
    if amount < 0:
        return f"-{dollars(-amount)}"
    if 0 < amount < 0.00005:
        return "<$0.0001"
    return f"${amount:,.2f}" if amount >= 100 else f"${amount:.4f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    if seconds < 0.9995:
        return f"{seconds * 1000:.{1 if seconds < 0.00995 else 0}f} ms"
    if seconds < 600:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def percent(part: float, whole: float) -> str:
    if not whole:
        return NOTHING
    return "<0.1%" if 0 < part / whole < 0.0005 else f"{part / whole:.1%}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
