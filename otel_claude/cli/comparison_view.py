"""A comparison as a table."""

from __future__ import annotations

from rich.console import Console
from rich.text import Text

from ..report.comparison import Cause, Comparison, SideTotals
from ..report.tools import HEALTHY_FAILURE_RATE
from .report_view import by_reason
from .terminal import NOTHING, counted, dollars, escaped, name, note, percent, section, table

_LEAST_SHARE = 0.005
_MOST_CAUSES = 12


def show(console: Console, result: Comparison) -> None:
    before, after = result.before, result.after
    for sentence in failures(result):
        console.print(Text(escaped(sentence), "bold red"))
    amounts = f", from {dollars(before.usd_per_run)} to {dollars(after.usd_per_run)}"
    console.print(Text.assemble("The cost of a run ", (verdict(result), f"bold {_colour(result.usd)}"), amounts))
    console.print(note(escaped(f"Before: {describe(before)}. After: {describe(after)}.")))
    rows = []
    for one in main_causes(result):
        usd = Text(f"{'+' * (one.usd > 0)}{dollars(one.usd)}", _colour(one.usd))
        rows.append((name(one.cause), usd, signed_share(one, result), Text(escaped(one.evidence))))
    if rows:
        causes = table(["Cause", "Cost>", "Change>", "Evidence"], rows)
        section(console, "Why", "what each cause added to a run", causes)


def failures(result: Comparison) -> list[str]:
    """What makes a run cheap for the wrong reason."""
    old, new, sentences = result.before, result.after, []

    def say(what: str, now: int, of_now: int, then: int, of_then: int, more: str = "") -> None:
        share = f"{now:,} of {of_now:,} {what} in {new.name} ({percent(now, of_now)})"
        sentences.append(f"{share}, against {then:,} of {of_then:,} before{more and ': '}{more}.")

    if old.failed_runs or new.failed_runs:
        say("runs failed", new.failed_runs, new.runs, old.failed_runs, old.runs, by_reason(new.errors))
    if old.stopped_runs or new.stopped_runs:
        say("runs were stopped", new.stopped_runs, new.runs, old.stopped_runs, old.runs)
    if old.partly_failed_runs or new.partly_failed_runs:
        say("runs had a sub-agent fail", new.partly_failed_runs, new.runs, old.partly_failed_runs, old.runs)
    if new.open_runs:
        begun = new.open_runs, new.runs + new.open_runs, old.open_runs, old.runs + old.open_runs
        say("runs have not ended", *begun, "still going, or cut off with a process")
    old_rate, new_rate = (side.failed_tool_calls / (side.tool_calls or 1) for side in (old, new))
    if new_rate - old_rate > HEALTHY_FAILURE_RATE:
        say("tool calls failed", new.failed_tool_calls, new.tool_calls, old.failed_tool_calls, old.tool_calls)
    return sentences


def verdict(result: Comparison) -> str:
    if not result.usd:
        return "did not change"
    size = dollars(result.usd) if result.change is None else f"{abs(result.change):,.1%}"
    return f"{'rose' if result.usd > 0 else 'fell'} by {size}"


def describe(side: SideTotals) -> str:
    left_out = f", and {side.open_runs:,} left out as still open" if side.open_runs else ""
    return f"{side.name}, {counted(side.runs, 'run')}{left_out}"


def main_causes(result: Comparison) -> list[Cause]:
    """The largest, whichever way they push, still in order."""
    least = _LEAST_SHARE * result.before.usd_per_run
    largest = sorted(result.causes, key=lambda one: -abs(one.usd))[:_MOST_CAUSES]
    return [one for one in result.causes if abs(one.usd) >= least and one in largest]


def signed_share(cause: Cause, result: Comparison) -> str:
    return f"{cause.usd / result.before.usd_per_run:+,.1%}" if result.before.usd_per_run else NOTHING


def _colour(usd: float) -> str:
    return "red" if usd > 0 else "green"
