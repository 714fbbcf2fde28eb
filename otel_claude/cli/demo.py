"""`otel-claude demo`: sets the stage, and lets the showcase's agents run."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from .. import flush, instrument
from ..clients.anthropic import is_too_old
from ..faults import log
from ..report.families import Selection
from ..report.reader import RecordError
from ..report.summary import Report
from ..telemetry import export
from . import terminal
from .report import read_records, refuse_to_overwrite
from .terminal import fail, new_console, section, without_secrets

LONGEST_SECONDS = 7 * 86400
_PICTURE_COLUMNS = 92
_FETCHING = re.compile(r"@font-face \{.*?\}|<!--.*?-->", re.DOTALL)  # rich's picture would fetch a font
# The user's settings for their own agents, and those that would hide spans from the demo.
_IGNORED = (
    "OTEL_CLAUDE_",
    "ANTHROPIC_",
    "PROMETHEUS_MULTIPROC_DIR",
    "OTEL_TRACES_SAMPLER",
    "OTEL_SPAN_",
    "OTEL_ATTRIBUTE_",
    "OTEL_EVENT_",
    "OTEL_PYTHON_TRACER_PROVIDER",
    "OTEL_PYTHON_METER_PROVIDER",
)


def demo(
    context: typer.Context,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append a run record, for `otel-claude report`.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report of its runs as a page.")] = None,
    otlp_endpoint: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Export spans and metrics. The standard OTEL_* variables work too."),
    ] = None,
    prometheus_port: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=65535, help="Serve metrics on 127.0.0.1 while it runs.")
    ] = None,
    duration: Annotated[
        float, typer.Option(metavar="SECONDS", help="Then keep up varied traffic for this long, to fill dashboards.")
    ] = 0,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Also save what is printed as a picture.")] = None,
) -> None:
    """Watch scripted agents being traced, priced and stopped.

    It needs no key, network or Docker, and touches none of your budgets.
    """
    if not 0 <= duration <= LONGEST_SECONDS:
        fail(f"--duration must be from 0 to {LONGEST_SECONDS} seconds (a week), not {duration:g}", 2)
    recorded = record
    if html is not None:
        recorded = record or Path(context.with_resource(tempfile.TemporaryDirectory()), "runs.jsonl")
        refuse_to_overwrite(html, [recorded])
    _prepare_environment()
    console, spinner = new_console(), new_console(stderr=True)
    with spinner.status("Loading the SDK"):  # only now: it reads some of its variables as it is imported
        from .showcase import traffic, view
    if is_too_old():
        fail("the demo, unlike the library, needs anthropic 0.108 or later. Run it in an environment of its own.")

    try:
        instrument(
            budgets=traffic.budgets(duration),
            store="memory://",
            otlp_endpoint=otlp_endpoint,
            prometheus_port=prometheus_port,
            record=recorded,
        )
    except (ValueError, OSError) as error:
        fail(getattr(error, "strerror", None) or str(error), 2)
    log.setLevel(logging.ERROR)  # its warnings are about the stops and findings that are shown below
    watcher, export_trouble = view.Watcher(), _ExportTrouble()
    if svg is not None:
        console.record, console.width = True, _PICTURE_COLUMNS

    view.introduction(console)
    with spinner.status("Running the agents"):
        tour = traffic.tour()
    view.tour(console, watcher, tour)
    if duration:
        with contextlib.suppress(KeyboardInterrupt):
            served = [f"Metrics are at http://127.0.0.1:{prometheus_port}/metrics"] if prometheus_port else []
            section(console, f"More traffic for {terminal.duration(duration)}", "Ctrl-C ends it sooner", *served)
            with spinner.status("") as status:
                traffic.keep_busy(duration, lambda done: status.update(f"{done:.0f} s, {watcher.runs:,} runs"))
        view.totals(console, watcher)

    flush()
    if html is not None and recorded is not None:
        _write_page(html, recorded)
    where = without_secrets(otlp_endpoint) if otlp_endpoint else "the endpoint in OTEL_EXPORTER_OTLP_*"
    if export_trouble.failed:
        fail(f"could not export to {where}. Is a collector listening there? {export_trouble.first}")
    is_exported = any(export.target(signal, otlp_endpoint) for signal in ("traces", "metrics"))
    view.next_steps(console, record, html, where if is_exported else None, bool(prometheus_port and not duration))
    if svg is not None:
        try:
            picture = console.export_svg(title="otel-claude demo", unique_id="t")
            svg.write_text(_FETCHING.sub("", picture), encoding="utf-8")
        except OSError as error:
            fail(f"cannot write to {svg}: {error.strerror}")


def _write_page(path: Path, record: Path) -> None:
    from . import page

    summary = Report(page.MOST_RUNS)
    try:
        for family in read_records([record], summary.skipped):
            summary.add(family)
    except RecordError as error:
        fail(str(error))
    page.write(path, summary, Selection())


def _prepare_environment() -> None:
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    for variable in list(os.environ):
        if variable.upper().startswith(_IGNORED) or (is_disabled and variable.startswith("OTEL_")):
            del os.environ[variable]
    if "service.name" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        os.environ.setdefault("OTEL_SERVICE_NAME", "otel-claude-demo")
    os.environ.setdefault("OTEL_METRIC_EXPORT_INTERVAL", "5000")  # so that rates appear within seconds
    os.environ.setdefault("OTEL_EXPORTER_OTLP_TIMEOUT", "3")


class _ExportTrouble(logging.Handler):
    """Exporters only log their failures, at length. This keeps the first line, for one clear error."""

    first = ""
    failed = False

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        logging.getLogger("opentelemetry").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.first = self.first or record.getMessage()
        self.failed = self.failed or record.levelno >= logging.ERROR
