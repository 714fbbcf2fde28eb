"""`otel-claude top`: the runs in flight in every worker that shares the store."""

from __future__ import annotations

import heapq
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import msgspec
import typer
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from .. import live
from ..engine.activity import RateLimit
from ..ledger.controls import RUN_ID, Pauses
from ..ledger.stores.base import Store, StoreError
from .pause import parsed_labels
from .store import ConfigOption, StoreOption, checked_url, opened, shown
from .terminal import NOTHING, counted, dollars, escaped, name, note, print_json

_REFRESH_SECONDS = 0.9
_PIPED_WIDTH, _PIPED_HEIGHT = 160, 60
_MOST_LIMITS, _MOST_STUCK = 3, 5
_LOW_LIMIT, _STUCK_SECONDS = 0.1, 300  # as in the alerts
_NEEDS_WIDTH = {"Agent": 55, "Tenant": 65, "Spent": 75, "Turns": 80, "Age": 100, "Labels": 120}
"""The columns that a narrower screen does without."""


def top(
    labels: Annotated[
        list[str] | None, typer.Argument(metavar="[LABEL=VALUE]...", help="Only such runs, as in tenant=acme.")
    ] = None,
    store: StoreOption = None,
    config: ConfigOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every run once, as JSON.")] = False,
) -> None:
    """Watch the runs in flight in every worker, the fastest spender first."""
    url, wanted = checked_url(store, config), parsed_labels(labels)
    console = Console(markup=False, emoji=False, highlight=False)
    with opened(url) as ledger:
        if as_json:
            print_json(msgspec.to_builtins(live.read(ledger, wanted).runs))
        elif console.is_terminal and not console.is_dumb_terminal:
            _watch(console, ledger, url, wanted)
        else:
            console.size = _PIPED_WIDTH, _PIPED_HEIGHT
            console.print(_screen(console, ledger, url, wanted))


def _watch(console: Console, store: Store, url: str, wanted: dict[str, str]) -> None:
    """The last screen stays after Ctrl-C, so that a run's ID can be copied from it."""
    first = _screen(console, store, url, wanted)  # a store that never answers is an error
    with suppress(KeyboardInterrupt), Live(first, console=console, auto_refresh=False) as display:
        while True:
            display.refresh()
            time.sleep(_REFRESH_SECONDS)
            try:
                display.update(_screen(console, store, url, wanted))
            except StoreError as error:
                display.update(Text(escaped(f"Trying again: {error}"), "red"))


def _screen(console: Console, store: Store, url: str, wanted: dict[str, str]) -> RenderableType:
    listing = live.read(store, wanted)
    rows = listing.runs
    head = [_totals(rows, url, wanted), *map(_rate_limit, listing.rate_limits[:_MOST_LIMITS])]
    for line in head:
        line.no_wrap, line.overflow = True, "ellipsis"
    if not rows:
        return Group(*head)
    room = max(3, console.height - len(head) - 5)
    fastest, stuck = rows, []
    if len(rows) > room:  # a run that hangs spends nothing, and would be the last to show
        places = min(_MOST_STUCK, room // 2)
        fastest = rows[: room - places - 1]
        stuck = heapq.nlargest(places, rows[len(fastest) :], key=_seconds_at_work)
    pauses, parents = Pauses.read(store), {row.run_id: row.parent_id for row in rows}
    cells = [_cells(row, _is_paused(row, pauses, parents)) for row in (*fastest, *stuck)]
    if stuck:
        cells.insert(len(fastest), {"Run": note(f"Slowest of {len(rows) - len(fastest):,}")})
    return Group(*head, Text(), _table(cells, console.width), note("To stop a run: otel-claude pause run_id=ID"))


def _totals(rows: Sequence[live.Row], url: str, wanted: dict[str, str]) -> Text:
    if not rows:
        which = "".join(f" with {label}={value}" for label, value in wanted.items())
        return Text(escaped(f"No runs{which} are in flight in {shown(url)}."))
    ids = {row.run_id for row in rows}
    outermost = [row for row in rows if row.parent_id not in ids]
    runs, workers = counted(len(rows), "run"), counted(len({row.worker for row in rows}), "worker")
    pace, spent = sum(row.usd_per_minute for row in outermost), sum(row.usd for row in outermost)
    return Text(f"{runs} in {workers}: {dollars(pace)} a minute, and {dollars(spent)} so far", "bold")


def _rate_limit(limit: RateLimit) -> Text:
    share, what = limit.remaining / limit.limit, limit.kind.replace("_", " ")
    words = f"Rate limit of {limit.model}: {share:.0%} left of {limit.limit:,} {what}"
    return Text(escaped(words), "bold red" if share < _LOW_LIMIT else "dim")


def _is_paused(row: live.Row, pauses: Pauses, parents: dict[str, str | None]) -> bool:
    """A pause by ID also stops the runs inside that one."""
    run_id: str | None = row.run_id
    while run_id is not None and not pauses.matching(row.keys | {RUN_ID: run_id}):
        run_id = parents.get(run_id)
    return run_id is not None


def _table(rows: Sequence[dict[str, Text]], width: int) -> Table:
    columns = [
        column for column in rows[0] if width >= _NEEDS_WIDTH.get(column, 0) and any(row.get(column) for row in rows)
    ]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, int(width >= 100), 0, 0), border_style="dim")
    for column in columns:
        if column in ("Agent", "Tenant", "Doing", "Labels"):
            table.add_column(column)  # rich narrows only the columns that may wrap, and their cells end in "…"
        else:
            table.add_column(column, justify="left" if column == "Run" else "right", no_wrap=True)
    for row in rows:
        for cell in row.values():
            cell.no_wrap, cell.overflow = True, "ellipsis"
        table.add_row(*(row.get(column) for column in columns))
    return table


def _cells(row: live.Row, is_paused: bool) -> dict[str, Text]:
    labels = {"session": row.session, **row.labels}
    doing = row.doing.rpartition(", for ")[0]
    return {
        "Run": Text(escaped(row.run_id)),
        "Agent": name(row.agent, NOTHING),
        "Tenant": name(row.tenant, NOTHING),
        "$/min": Text(f"{row.usd_per_minute:,.2f}"),
        "Spent": Text(dollars(row.usd)),
        "Turns": Text(f"{row.turns:,}"),
        "Age": Text(_clock(row.seconds)),
        "Doing": Text.assemble(("paused: " if is_paused else "", "yellow"), name(doing)),
        "For": Text(_clock(row.doing_seconds), "bold red" if _seconds_at_work(row) > _STUCK_SECONDS else ""),
        "Labels": Text(escaped(" ".join(f"{label}={value}" for label, value in labels.items() if value is not None))),
    }


def _seconds_at_work(row: live.Row) -> float:
    return 0 if row.doing.startswith("idle") else row.doing_seconds


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes}:{seconds:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
