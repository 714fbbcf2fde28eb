"""What the demo and the report both draw: the table of tools, and a waterfall."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from ..report.tools import ToolRow
from .terminal import NOTHING, dollars, duration, escaped, name, percent, table

RUN, CHAT, TOOL, PROBLEM = "magenta", "blue", "green", "red"
SHORT_ID = 8
_FIGURES_WIDTH, _NARROWEST_BARS = 20, 12


def rough(tokens: int) -> str:
    return f"{tokens:,}" if tokens < 10**6 else f"{tokens / 1e6:.1f}M" if tokens < 10**9 else f"{tokens / 1e9:,.1f}B"


def tools_table(tools: Sequence[ToolRow]) -> Table:
    def cells(tool: ToolRow) -> list[Text | str]:
        rate = NOTHING if tool.failure_rate is None else percent(tool.failure_rate, 1)
        timing = ", ".join([*tool.timings, *["unanswered"] * bool(tool.unanswered)])
        times = duration(tool.p50_seconds), duration(tool.p99_seconds)
        counts = f"{tool.calls:,}", Text(rate, PROBLEM if tool.is_failing else "")
        return [name(tool.name), *counts, *times, dollars(tool.usd) if tool.usd else NOTHING, name(timing or NOTHING)]

    return table(["Tool", "Calls>", "Failed>", "P50>", "P99>", "Cost>", "Timing"], map(cells, tools))


class Bar(NamedTuple):
    """A row of a waterfall."""

    depth: int
    label: Text
    colour: str
    start: float
    seconds: float | None
    usd: float | None = None
    problem: str | None = None


class Waterfall:
    """A tree, given in the order of printing, with each row's place in time beside it."""

    def __init__(self, bars: Sequence[Bar]) -> None:
        self._bars = bars

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        bars, plain = self._bars, options.ascii_only
        labels = [
            Text.assemble((guide, "dim"), bar.label, (f" {escaped(bar.problem)}" if bar.problem else "", PROBLEM))
            for guide, bar in zip(_guides([bar.depth for bar in bars], plain), bars, strict=True)
        ]
        room = options.max_width - _FIGURES_WIDTH
        label_width = max(1, min(max(label.cell_len for label in labels), room - _NARROWEST_BARS))
        width = max(1, room - label_width)
        first = min(bar.start for bar in bars)
        scale = width / (max(bar.start + (bar.seconds or 0) for bar in bars) - first or 1)
        grid = Table.grid(padding=(0, 1))
        grid.add_column(width=label_width, overflow="fold")
        grid.add_column(width=width, no_wrap=True)
        grid.add_column(width=8, justify="right")
        grid.add_column(width=9, justify="right")
        for label, bar in zip(labels, bars, strict=True):
            left = min(width - 1, round((bar.start - first) * scale))
            right = min(width, round((bar.start + (bar.seconds or 0) - first) * scale))
            line = Text(
                " " * left + ("=" if plain else "━") * max(1, right - left), PROBLEM if bar.problem else bar.colour
            )
            grid.add_row(label, line, duration(bar.seconds), "" if bar.usd is None else dollars(bar.usd))
        yield grid


def _guides(depths: Sequence[int], plain: bool) -> list[str]:
    through, branch, last = ("| ", "|-", "`-") if plain else ("│ ", "├ ", "└ ")
    guides, continued = [], set[int]()  # the depths at which a later sibling follows
    for depth in reversed(depths):
        above = "".join(through if level in continued else "  " for level in range(1, depth))
        guides.append(above + (branch if depth in continued else last) if depth else "")
        continued = {level for level in continued if level < depth} | {depth}
    return guides[::-1]
