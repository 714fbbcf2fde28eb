"""A cap is one ceiling in one unit: a run's `usd` or `tokens`, or an account of a budget. Also what its stops say."""

from __future__ import annotations

from math import ceil
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..pricing import NANO
from ..stop import Stop
from .budgets import Window
from .controls import Pause, described
from .stores.base import Account
from .units import UNITS, USD, fits, from_units


class Sum(Struct, eq=False, gc=False):
    """A run's account in one unit. `holds.py` alone writes it."""

    spent: int = 0
    unseen: int = 0
    """Counts against the cap, and is no part of the run's cost: what may have been billed out of our sight."""
    held: int = 0
    unused: int = 0
    """The part of `held` that streams which can be closed have yet to use."""


class Cap(Struct, frozen=True):
    unit: int
    limit: int
    account: Sum | Account
    run: Any = None
    """The run whose cap it is."""
    window: Window | None = None
    key: str | None = None
    broken: str | None = None
    """Which of a budget's functions failed, and how."""
    is_stored: bool = False
    """Whether its limit comes from the store."""
    lacks: tuple[str, ...] = ()
    """The labels that its budget is kept by, and that the call does not have."""


def describe(unit: int, amount: int) -> str:
    if unit != USD:
        return f"{amount:,} tokens"
    whole, _, fraction = f"{amount / NANO:,.6f}".partition(".")
    return f"${whole}.{fraction.rstrip('0').ljust(2, '0')}"


def no_room(cap: Cap, spent: int, needed: int, can_lower: bool = True) -> Stop:
    if cap.broken:
        return _stop(cap, spent, f"the {cap.broken}, in {_name(cap)}. Mend that function")
    smallest = max(1, spent + needed)
    if cap.unit == USD:
        smallest = ceil(smallest / 1000) * 1000  # what is printed must fit too
    what = f"{_standing(cap, spent)}, and this request could take {describe(cap.unit, needed)} more"
    cure = _cure(cap) if can_lower else f"We cannot change this request, so lower its max_tokens. {_cure(cap)}"
    return _stop(cap, spent, f"{what}. The smallest cap that fits it is {describe(cap.unit, smallest)}. {cure}")


def with_batches(stop: Stop, cap: Cap, batched: int) -> Stop:
    """No call waits for a batch, so its hold has been counted as spent."""
    more = f" Of what is spent, {describe(cap.unit, batched)} is only held for open batches: read their results."
    return replace(stop, text=stop.text + more) if batched else stop


def no_room_for_batch(cap: Cap, spent: int, needed: int) -> Stop:
    if cap.broken:
        return no_room(cap, spent, needed)
    what = f"{_standing(cap, spent)}, and this batch could take {describe(cap.unit, needed)} more"
    if fits(cap.limit, spent, needed):
        return _stop(cap, spent, f"{what}, which calls in flight hold. Try again", "busy")
    return _stop(cap, spent, f"{what}. A lower max_tokens or fewer requests would take less. {_cure(cap)}")


def cut_short(cap: Cap, spent: int, max_tokens: int, by_other_holds: bool) -> Stop:
    what = f"the reply reached max_tokens={max_tokens}, lowered to fit {_name(cap)} of {describe(cap.unit, cap.limit)}"
    if by_other_holds:
        return _stop(cap, spent, f"{what} beside calls that are still open; it is in .reply. Try again later", "busy")
    return _stop_of_reply(cap, spent, f"{what}; it is in .reply")


def outgrown(cap: Cap, spent: int) -> Stop:
    what = f"{_standing(cap, spent)}, and calls in flight have taken the rest, so this stream was closed"
    return _stop_of_reply(cap, spent, f"{what}; what came is in .reply")


def busy(cap: Cap, spent: int, waited: float | None) -> Stop:
    """No `waited` means that waiting could not have helped."""
    if waited is None:
        what = "the rest is held by a stream that is open but not being read. Finish that, or lower its max_tokens"
    else:
        what = (
            f"other calls held the rest for {waited:.3g} s, as long as max_wait, the client's timeout and the run's"
            " seconds allow. Try again, or raise the cap"
        )
    return _stop(cap, spent, f"{_standing(cap, spent)}, and {what}", "busy")


def paused(pause: Pause) -> Stop:
    since = f"{pause.since:%Y-%m-%d %H:%M} UTC"
    return Stop("paused", None, 0, f"Stopped: {described(pause.labels)} are paused, since {since}. Resume them first.")


def store_down(cap: Cap | None, spent: int) -> Stop:
    if cap is None or cap.window is None:
        return Stop("budget", None, 0, "Stopped: the store is down, and on_store_error is 'refuse'. Try again later.")
    text = f"Stopped: the store of {_name(cap)} is down, and on_store_error is 'refuse'. Try again when it is back."
    return Stop("budget", from_units(cap.unit, cap.limit), from_units(cap.unit, spent), text, cap.window.budget)


def _name(cap: Cap) -> str:
    if cap.window is None:
        return "the run's cap"
    if cap.lacks:
        return f"budget {cap.window.budget!r} for calls with no {' or '.join(map(repr, cap.lacks))}"
    return f"budget {cap.window.budget!r}" + ("" if cap.key is None else f" for {cap.key[:80]!r}")


def _standing(cap: Cap, spent: int) -> str:
    return f"{_name(cap)} is {describe(cap.unit, cap.limit)}, of which {describe(cap.unit, spent)} is spent"


def _cure(cap: Cap) -> str:
    if cap.window is None:
        return f"Raise Limits({UNITS[cap.unit]}=)"
    reset = f", or wait until {cap.window.resets_at:%Y-%m-%d %H:%M} UTC" if cap.window.resets_at else ""
    if cap.is_stored:
        return f"Raise its limit in the store{reset}"
    return f"Raise Budget({UNITS[cap.unit]}=){', or set_limit() for this key' if cap.key else ''}{reset}"


def _stop_of_reply(cap: Cap, spent: int, what: str) -> Stop:
    earlier = f"an earlier reply has run into {_name(cap)} of {describe(cap.unit, cap.limit)}"
    return replace(_stop(cap, spent, f"{what}. {_cure(cap)}"), afterwards=f"Stopped: {earlier}. {_cure(cap)}.")


def _stop(cap: Cap, spent: int, what: str, reason: str | None = None) -> Stop:
    limit, used, text = from_units(cap.unit, cap.limit), from_units(cap.unit, spent), f"Stopped: {what}."
    if cap.window is None:
        return Stop(reason or UNITS[cap.unit], limit, used, text)
    resets_at = None if reason or cap.broken else cap.window.resets_at  # a new window mends no function
    return Stop(reason or "budget", limit, used, text, cap.window.budget, resets_at)
