"""The `otel-claude` command. Each subcommand imports what is slow only when it runs."""

from __future__ import annotations

import io
import sys
from typing import Annotated

import typer

from . import budgets, check, demo, doctor, pause, reconcile, report, run, spend, stack, top

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they can show locals, and a local can be a key
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(demo.demo)
app.command()(report.report)
app.command()(check.check)
app.command()(doctor.doctor)
app.command()(stack.stack)
app.command()(spend.spend)
app.command()(reconcile.reconcile)
app.command()(top.top)
app.command()(pause.pause)
app.command()(pause.resume)
app.add_typer(budgets.app, name="budgets")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"otel-claude {version('otel-claude')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Traces, tool metrics, true cost and spending caps for Claude tool-use agents."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the terminal's encoding lacks
    app(prog_name="otel-claude")
