"""`otel-claude reconcile`: the ledger beside Anthropic's own figures."""

from __future__ import annotations

import json
import re
import time
from datetime import UTC, date, timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from ..ledger import history
from ..ledger.stores.base import DAY, HISTORY_KEPT_SECONDS
from ..ledger.zones import day_at, midnight
from ..reconcile import console_csv, gaps
from ..reconcile.bill import Bill, BillError, Scope
from .store import ConfigOption, StoreOption, checked_url, opened, shown
from .terminal import NOTHING, bad_options, dollars, escaped, fail, name, new_console, note, print_json, table

_KEYS_SHOWN = 5
_EXPLANATIONS = {
    "unseen": "is spending that we never saw. A key is used where otel-claude is not installed, or has another store.",
    "estimates": "is the error of our estimates, as for a closed stream, a killed worker or an unread batch.",
    "price": "is a price that differs.",
    "unbilled": "is in the ledger and not on this bill. It may be another organization's, key's or workspace's.",
    "rounding": "is rounding.",
}


def reconcile(
    file: Annotated[Path | None, typer.Argument(help="The Console's cost file, in place of the Admin API.")] = None,
    store: StoreOption = None,
    config: ConfigOption = None,
    since: Annotated[
        str | None, typer.Option(metavar="DAY", help="In UTC. Default: the month's start, or the file's first day.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="DAY", help="Up to, but not including.")] = None,
    key: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this API key's bill. In a file, its name will do.")
    ] = None,
    workspace: Annotated[list[str] | None, typer.Option(metavar="ID", help="The same, for a workspace.")] = None,
    include: Annotated[
        list[str] | None, typer.Option(metavar="HOST", help="A proxy of yours, whose calls Anthropic bills you for.")
    ] = None,
    discounted: Annotated[
        bool, typer.Option("--discounted", help="Compare with what you pay, and not with list prices.")
    ] = False,
    day_first: Annotated[
        bool | None, typer.Option("--day-first/--month-first", help="For a file whose dates can be read both ways.")
    ] = None,
    fail_over: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="Exit with 1 if the gaps are over this share, such as 5%.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Set the ledger beside Anthropic's own figures, by UTC day and model, and explain each gap.

    Without a file it asks the Admin API, with the key in ANTHROPIC_ADMIN_KEY.
    """
    if fail_over is not None and not re.fullmatch(r"\d{1,6}(\.\d+)? ?%", fail_over):
        fail(f"--fail-over must be a percentage, such as 5%, not {fail_over[:40]!r}", 2)
    if any(one.startswith("sk-ant-") for one in key or ()):
        fail("--key takes a key's ID, such as apikey_01AB, and not the key itself", 2)
    url, scope = checked_url(store, config), Scope(key or (), workspace or (), discounted)
    with opened(url) as ledger, bad_options():
        first, end = _days(since, until)
        try:
            if file is None:
                from ..reconcile import admin_api  # the SDK is slow to import

                bill = admin_api.fetch(first, end, scope)
            else:
                bill = console_csv.read(file, scope, day_first)
                first, end = _narrowed(bill, first if since else None, end if until else None)
        except BillError as error:
            fail(str(error), 2)
        if midnight(first, UTC) <= time.time() - HISTORY_KEPT_SECONDS[DAY]:
            fail(f"the ledger no longer has {first}: it keeps 400 days. Give a later --since", 2)
        period = history.Period(midnight(first, UTC), midnight(end, UTC), DAY)
        comparison = gaps.compare(ledger, period, bill, include or ())
    summary = _summary(comparison, first, end)
    if as_json:
        print_json(summary)
    else:
        _show(f"{shown(url)} beside {file or 'the Admin API'}", comparison, summary)
        _show_notes(comparison, bill, discounted)
    if fail_over is not None and summary["gap_share"] * 100 > float(fail_over.rstrip(" %")):
        fail(f"the gaps come to {summary['gap_share']:.2%} of the bill, which is over {fail_over}")


def _days(since: str | None, until: str | None) -> tuple[date, date]:
    """The first, and the one after the last."""
    period = history.period(since, until)
    return day_at(period.start, UTC), day_at(min(period.end - 1, time.time()), UTC) + timedelta(days=1)


def _narrowed(bill: Bill, first: date | None, end: date | None) -> tuple[date, date]:
    """Leave only those days in a file's bill. By default, the period is the file's."""
    days = [line.day for line in bill.lines]
    first, end = first or min(days), end or max(days) + timedelta(days=1)
    bill.lines = [line for line in bill.lines if first <= line.day < end]
    if not bill.lines:
        raise BillError(f"the file has no day of that period: it goes from {min(days)} to {max(days)}")
    return first, end


def _summary(comparison: gaps.Comparison, first: date, end: date) -> dict[str, Any]:
    rows = comparison.rows
    finished = [row for row in rows if row.is_finished]
    # Gaps of opposite signs are two faults, so they must not cancel.
    gross = sum(abs(usd) for row in rows for cause, usd in row.causes.items() if cause not in ("timing", "rounding"))
    whole = sum(row.billed_usd for row in finished) or sum(row.ledger_usd for row in finished)
    return {
        "since": first.isoformat(),
        "until": end.isoformat(),
        **_figures(rows),
        "gap_share": round(gross / whole, 9) if whole > 0 else 0,
        "prices": comparison.prices,
        "left_out_usd": {provider: round(usd, 9) for provider, usd in comparison.left_out.items()},
        "older_usd": round(comparison.older_usd, 9),
        "rows": [
            {"day": row.day.isoformat(), "model": row.model, **_figures([row]), "finished": row.is_finished}
            for row in rows
        ],
    }


def _figures(rows: list[gaps.Row]) -> dict[str, Any]:
    causes = {cause: round(sum(row.causes.get(cause, 0) for row in rows), 9) for cause in gaps.CAUSES}
    return {
        "ledger_usd": round(sum(row.ledger_usd for row in rows), 9),
        "billed_usd": round(sum(row.billed_usd for row in rows), 9),
        "gap_usd": round(sum(row.gap for row in rows), 9) + 0.0,
        "causes": {cause: usd for cause, usd in causes.items() if usd},
    }


def _show(source: str, comparison: gaps.Comparison, summary: dict[str, Any]) -> None:
    console, last = new_console(), date.fromisoformat(summary["until"]) - timedelta(days=1)
    console.print(note(escaped(f"{source}, {summary['since']} to {last} in UTC")), soft_wrap=True)
    body = [[row["day"], name(row["model"], NOTHING), *_amounts(row), _why(row)] for row in summary["rows"]]
    console.print(
        table(["Day", "Model", "Ledger>", "Billed>", "Gap>", "Why"], [*body, ["Total", "", *_amounts(summary)]])
    )
    print()
    for cause, explanation in _EXPLANATIONS.items():
        rows = [row for row in comparison.rows if cause in row.causes]
        if rows and (cause != "rounding" or abs(summary["causes"].get(cause, 0)) >= 0.00005):
            print(f"{dollars(sum(row.causes[cause] for row in rows))} {explanation}")
        if cause == "unseen" and (keys := gaps.by_key(rows)):
            listed = ", ".join(f"{key[:80]} {dollars(usd)}" for key, usd in keys[:_KEYS_SHOWN])
            print(escaped(f"  In those rows, Anthropic billed these keys most: {listed}."))
        if cause == "price" and comparison.prices:
            print(f"  To close it: prices={json.dumps(comparison.prices)}")
    if any("timing" in row.causes for row in comparison.rows):
        print("Timing is a call or a batch that the two sides have on neighbouring days. It cancels out.")
    if not summary["gap_share"]:
        has_finished = any(row.is_finished for row in comparison.rows)
        print(
            "The ledger and the bill agree." if has_finished else "There is no finished day with spending to compare."
        )


def _amounts(figures: dict[str, Any]) -> list[str]:
    gap = round(figures["gap_usd"], 4)
    return [dollars(figures["ledger_usd"]), dollars(figures["billed_usd"]), dollars(gap) if gap else NOTHING]


def _why(row: dict[str, Any]) -> str:
    return ", ".join(cause for cause in row["causes"] if cause != "rounding") if row["finished"] else "not finished"


def _show_notes(comparison: gaps.Comparison, bill: Bill, discounted: bool) -> None:
    if not all(row.is_finished for row in comparison.rows):
        print("A day that Anthropic has not finished counting is no gap.")
    if any("unseen" in row.causes for row in comparison.rows) and not any(line.counts for line in bill.lines):
        print("This bill has no tokens, so a higher price is told from unseen spending only if it recurs.")
    if not discounted and bill.discount >= 0.005:
        print(f"These are list prices, and you pay {dollars(bill.discount)} less: see --discounted.")
    if comparison.older_usd:
        print(f"{dollars(comparison.older_usd)} is in older rows that name no provider, and counts as Anthropic's.")
    if comparison.left_out:
        listed = ", ".join(f"{provider} {dollars(usd)}" for provider, usd in comparison.left_out.items())
        print(escaped(f"Left out, as not Anthropic's to bill: {listed}. For a proxy of your own, see --include."))
