"""`otel-claude pause` and `resume`: the switch that stops calls in every process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import msgspec
import typer

from .. import live
from ..ledger import history
from ..ledger.controls import RUN_ID, Pause, Pauses, checked_pause, described, set_paused
from ..ledger.stores.base import Store
from .store import ConfigOption, StoreOption, checked_url, opened, shown
from .terminal import bad_options, escaped, fail, print_json, warn

_MOST_SHOWN = 20
_Labels = Annotated[
    list[str] | None,
    typer.Argument(metavar="[LABEL=VALUE]...", help="Such as tenant=acme or run_id=ID. With none, all calls."),
]


def pause(
    labels: _Labels = None,
    store: StoreOption = None,
    config: ConfigOption = None,
    only_list: Annotated[bool, typer.Option("--list", help="Pause nothing, and list the pauses in force.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the pauses in force as JSON.")] = False,
) -> None:
    """Refuse the calls that have all of these labels, and end their streams, in every process, until `resume`."""
    if only_list and labels:
        fail("--list takes no labels", 2)
    url, wanted = checked_url(store, config), parsed_labels(labels)
    with opened(url) as ledger:
        is_new = not only_list and set_paused(ledger, wanted, True)
        pauses = Pauses.read(ledger).all
        if is_new and not live.read(ledger, wanted).runs:
            if RUN_ID in wanted:
                warn("no such run is in flight. `otel-claude top` lists those that are.")
            elif not _has_spent_lately(ledger, wanted):
                warn(f"the store knows of no {described(wanted)} since yesterday. Check the spelling.")
    if as_json:
        print_json(msgspec.to_builtins(pauses))
    elif only_list:
        print("\n".join(lines(pauses, None)) or "Nothing is paused.")
    else:
        print(escaped(f"{'Paused' if is_new else 'Already paused'} in {shown(url)}: {described(wanted)}."))


def resume(labels: _Labels = None, store: StoreOption = None, config: ConfigOption = None) -> None:
    """Lift the pause that has exactly these labels. Other pauses stay."""
    url, wanted = checked_url(store, config), parsed_labels(labels)
    with opened(url) as ledger:
        was_paused = set_paused(ledger, wanted, False)
        left = Pauses.read(ledger).all
    outcome = "Resumed" if was_paused else "There was no such pause"
    print(escaped(f"{outcome} in {shown(url)}: {described(wanted)}."), *lines(left), sep="\n")


def lines(pauses: Sequence[Pause], most: int | None = _MOST_SHOWN) -> list[str]:
    listed = [escaped(f"Paused since {one.since:%b %d %H:%M} UTC: {described(one.labels)}.") for one in pauses[:most]]
    if more := len(pauses) - len(listed):
        listed.append(f"And {more:,} more: see `otel-claude pause --list`.")
    return listed


def _has_spent_lately(store: Store, labels: dict[str, str]) -> bool:
    """A mistyped label would pause nothing, and look as if it had. History does not know sessions."""
    known = {name: value for name, value in labels.items() if name != "session"}
    rows = history.rows(store, history.period("1d", None), list(known)) if known else [{}]
    return any(known.items() <= row.items() for row in rows)


def parsed_labels(pairs: list[str] | None) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs or ():
        name, _, value = pair.partition("=")
        if not value:
            fail(f"give each label with its value, as in tenant=acme, not {pair[:80]!r}", 2)
        if labels.setdefault(name, value) != value:
            fail(f"no call has two values of {name[:80]!r}. Give one to each command", 2)
    with bad_options():
        return checked_pause(labels)
