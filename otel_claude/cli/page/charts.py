"""The page's stacked bar charts and their colours. Places are percentages, so one drawing fits any screen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from math import ceil, floor, log10
from typing import NamedTuple

from ...formats.prompt import ASSISTANT, OTHER, SYSTEM, TOOL_DEFINITIONS, TOOL_PREFIX, USER
from ...observers.costs import FEES
from ...report.record import TurnEntry
from ...report.spend import ranked
from ...report.summary import Report
from ...telemetry.table import UNNAMED
from ..terminal import dollars

REST = "rest"
"""Like each colour, a variable in page.css."""
_AGENT_COLOURS = ("blue", "orange", "teal", "purple", "pink", "yellow", "green", "brown")
_TOOL_COLOURS = ("orange", "teal", "pink", "yellow", "green", "brown")
_PROMPT_COLOURS = {TOOL_DEFINITIONS: "sky", SYSTEM: "blue", USER: "slate", ASSISTANT: "purple"}  # in a prompt's order
_DAY = 86400
_UNITS = (("week", 7 * _DAY), ("day", _DAY), ("hour", 3600), ("minute", 60), ("second", 1))
_MOST_TURNS, _MOST_TICKS = 50, 8


class Bar(NamedTuple):
    title: str
    tick: str
    """Empty for a bar that is at no round value."""
    values: Mapping[str, float]


class Chart:
    """The values whose names have no colour are added up under `rest`."""

    def __init__(self, about: str, bars: Sequence[Bar], colours: Mapping[str, str], rest: str) -> None:
        self.about, self.bars, self.stacks = about, bars, []
        for bar in bars:
            stack = [(name, colour, bar.values.get(name, 0)) for name, colour in colours.items()]
            stack.append((rest, REST, sum(value for name, value in bar.values.items() if name not in colours)))
            self.stacks.append([piece for piece in stack if piece[2]])
        drawn = {colour for stack in self.stacks for _, colour, _ in stack}
        self.legend = [(name, colour) for name, colour in (*colours.items(), (rest, REST)) if colour in drawn]
        highest = max(sum(bar.values.values()) for bar in bars) or 1
        step = next(step for n in (1, 2, 5, 10) if (step := n * 10 ** floor(log10(highest / 5))) >= highest / 5)
        self.levels = [step * n for n in range(ceil(highest / step) + 1)]
        ticks = [n for n, bar in enumerate(bars) if bar.tick]
        self.ticks = ticks[:: ceil(len(ticks) / _MOST_TICKS) or 1]


def source_colours(sources_by_cost: Iterable[str]) -> dict[str, str]:
    """A costly tool has one colour all through the page."""
    tools = (source for source in sources_by_cost if source.startswith(TOOL_PREFIX))
    return _PROMPT_COLOURS | {FEES: "red"} | dict(zip(tools, _TOOL_COLOURS, strict=False))


def spend_over_time(report: Report) -> Chart:
    over_time = report.periods.result()
    periods, seconds = over_time.periods, over_time.period_seconds
    agents = list(dict.fromkeys(spend.name or UNNAMED for spend in ranked(report.spend.agents) if spend.usd))
    colours = dict(zip(agents, _AGENT_COLOURS, strict=False))
    bars = [Bar(*_time_words(one.start, seconds, seconds * len(periods)), one.usd_by_agent) for one in periods]
    count, unit = next((seconds // length, unit) for unit, length in _UNITS if seconds >= length)
    period = unit if count == 1 else f"{count} {unit}s"
    return Chart(f"By agent, for each {period}.", bars, colours, f"{len(agents) - len(colours):,} more")


def prompt_growth(turns: Sequence[TurnEntry], colours: Mapping[str, str]) -> Chart:
    turns, each = sorted(turns, key=lambda turn: turn.at), ceil(len(turns) / _MOST_TURNS)
    places = range(len(turns))
    chosen = (max(places[first : first + each], key=lambda n: turns[n].usd) for first in places[::each])
    bars = [Bar(f"Turn {n + 1}", str(n + 1), turns[n].prompt or {OTHER: turns[n].input}) for n in chosen]
    totals = Counter[str]()
    for bar in bars:
        totals.update(bar.values)
    own = {source: colour for source, colour in colours.items() if source in totals}
    # The other tools borrow the colours that this chart does not use, for as long as those last.
    others = [source for source, _ in totals.most_common() if source.startswith(TOOL_PREFIX) and source not in own]
    own.update(zip(others, [colour for colour in _TOOL_COLOURS[::-1] if colour not in own.values()], strict=False))
    return Chart("turn by turn" if each == 1 else f"at the costliest of each {each} turns", bars, own, OTHER)


def money(usd: float, largest: float | None = None) -> str:
    """In cents from a dollar up. The `largest` amount in a column gives them all the same digits."""
    if (usd if largest is None else largest) < 1 and usd:
        return dollars(usd)
    return "<$0.01" if 0 < usd < 0.005 else f"${usd:,.2f}"


def round_dollars(usd: float) -> str:
    digits = f"{usd:,.8f}".rstrip("0").rstrip(".")
    return f"${digits}0" if "." in digits[-2:] else f"${digits}"


def round_tokens(tokens: float) -> str:
    return f"{tokens / 1e6:g}M" if tokens >= 1e6 else f"{tokens / 1e3:g}k" if tokens >= 1e3 else f"{tokens:g}"


def _time_words(start: datetime, period_seconds: int, span_seconds: int) -> tuple[str, str]:
    """For a bar's tooltip, and for the axis."""
    day = f"{start.day} {start:%b}" + (f" {start.year}" if span_seconds > 365 * _DAY else "")
    if period_seconds >= _DAY:
        return day, day
    time = f"{start:%H:%M}" if period_seconds >= 60 else f"{start:%H:%M:%S}"
    if time == "00:00":
        return f"{day} {time}", day
    return f"{day} {time}", "" if span_seconds > 2 * _DAY else time
