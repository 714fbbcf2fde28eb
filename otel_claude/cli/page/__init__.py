"""The report as one page of HTML. It has no script and fetches nothing, so it can be mailed as it is."""

from __future__ import annotations

from datetime import UTC, datetime
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ...formats.prompt import ASSISTANT, OTHER, SYSTEM, TOOL_DEFINITIONS, TOOL_PREFIX, USER
from ...observers.costs import FEES
from ...report.comparison import AGENT_MIX, CACHE_MISSES, FAILED_RUNS, MODEL, OUTPUT, TURNS, Comparison
from ...report.families import Selection
from ...report.findings import subject
from ...report.steps import steps
from ...report.suggestions import HEADROOM
from ...report.summary import Report, utc
from ...report.tools import notable
from ...telemetry.meter import label_text
from .. import comparison_view, report_view, terminal
from . import charts

MOST_ROWS, MOST_RUNS, MOST_STEPS = 100, 10, 120
"""In a table, a list of runs and a timeline. With these, the page's size does not depend on the record's."""
_LONGEST_TEXT = 400
_SOURCES = {
    SYSTEM: "System prompt",
    TOOL_DEFINITIONS: "Tool definitions",
    USER: "User messages",
    ASSISTANT: "Replies and thinking",
    FEES: "Fees and charges",
    OTHER: "Other",
}
_CAUSES = _SOURCES | {
    TURNS: "Number of turns",
    CACHE_MISSES: "Cache misses",
    MODEL: "Model",
    OUTPUT: "Output",
    AGENT_MIX: "Mix of agents",
    FAILED_RUNS: "Failed runs",
}


def write(path: Path, report: Report, selection: Selection, comparison: Comparison | None = None) -> None:
    template = _environment().get_template("page.html")
    html = template.render(
        report=report,
        total=report.total,
        findings=report.findings.rows(),
        top=min(report.top, MOST_ROWS),
        scope=_scope(selection, comparison),
        comparison=comparison,
        colours=charts.source_colours(report.sources),
        tools_usd=sum(usd for source, usd in report.sources.items() if source.startswith(TOOL_PREFIX)),
        made=datetime.now(UTC),
    )
    try:
        path.write_text(html, encoding="utf-8")
    except OSError as error:
        terminal.fail(f"cannot write to {path}: {error.strerror}")


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        money=charts.money,
        duration=terminal.duration,
        percent=terminal.percent,
        counted=terminal.counted,
        rough=report_view.rough,
        number="{:,}".format,
        source_name=_source_name,
        cause_name=lambda cause: _CAUSES.get(cause) or _source_name(cause),
        subject=subject,
        brief=label_text,
        every=lambda family, field: [one for run in family for one in getattr(run, field)],
        utc=utc,
        breakable=_breakable,
    )
    environment.globals.update(
        report_view=report_view,
        comparison_view=comparison_view,
        charts=charts,
        notable=notable,
        steps=lambda family: steps(family, MOST_STEPS),
        time_range=_time_range,
        FEES=FEES,
        OTHER=OTHER,
        TOOL_PREFIX=TOOL_PREFIX,
        MOST_RUNS=MOST_RUNS,
        HEADROOM=HEADROOM,
    )
    return environment


def _as_text(value: object) -> object:
    """Beyond HTML's own escaping, no name may reorder the words around it or fill the page."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return terminal.escaped(value if len(value) <= _LONGEST_TEXT else value[:_LONGEST_TEXT] + "…")


def _breakable(name: str) -> Markup:
    """The long names of MCP tools wrap between their parts."""
    return Markup("__<wbr>").join(terminal.escaped(label_text(name)).split("__"))


def _time_range(first: datetime, last: datetime) -> str:
    start, end = (f"{moment.day} {moment:%b %Y, %H:%M}" for moment in (first, last))
    if start == end:
        return f"{start} UTC"
    return f"{start} to {last:%H:%M} UTC" if first.date() == last.date() else f"{start} to {end} UTC"


def _source_name(source: str) -> str:
    return _SOURCES.get(source) or source.removeprefix(TOOL_PREFIX)


def _scope(selection: Selection, comparison: Comparison | None) -> list[str]:
    """What the page's runs were chosen by."""
    times = {"since": selection.since, "until": selection.until}
    return [
        *([comparison.after.name] if comparison else []),
        *(f"{name}={value}" for name, value in selection.labels),
        *(f"{word} {utc(at):%Y-%m-%d %H:%M}" for word, at in times.items() if at and at > 0),
    ]
