"""`otel-claude run`: one run, with its cap, trace and bill, around a program of any kind."""

from __future__ import annotations

import logging
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import wait
from contextlib import suppress
from contextvars import Context, copy_context
from pathlib import Path
from typing import Annotated, Any

import typer

from ..clients.gateway import HOST, Gateway, claude_code, is_capped, seconds_to_retry
from ..clients.gateway.claude_code import Launch
from ..clients.gateway.upstreams import Unroutable
from ..context import block, origin
from ..enclosing import Enclosing, record_name, store_name
from ..engine.inputs import SUBSCRIPTION_LOGIN
from ..instrumentor import install
from ..ledger.budgets import stored_key
from ..ledger.stores.base import StoreError
from ..runs.limits import Limits
from ..settings import Settings
from ..stop import LimitExceeded
from .store import ConfigOption, read_settings
from .terminal import bad_options, counted, dollars, escaped, fail, warn

STOPPED, CANNOT_START, NOT_EXECUTABLE, NOT_FOUND = 124, 125, 126, 127  # as `timeout` has them

_OF_THE_WHOLE_RUN = ("usd", "tokens", "tool_calls", "seconds", "budget", "paused")
_MOST_REFUSALS, _SECONDS_TO_KILL, _SECONDS_TO_CHARGE = 10, 10, 15
_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGINT", "SIGQUIT")
_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT")
_SAID_ELSEWHERE = ("Finding ", "Calls are waiting", "Run ", "Budget ")
"""Of the log's lines: advice is in the record and the trace, and a stop is in the last line."""
_MOST_WARNINGS = 20
_IN_PYTHON = re.compile(r"(Limits|Budget)\((\w+)=([^)]*)\)")
_OF_NO_USE = re.compile(r"; (?:it|what came) is in \.reply|, or set_limit\(\) for this key")


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND [ARGUMENT]...", show_default=False)],
    usd: Annotated[float | None, typer.Option(metavar="DOLLARS", help="The most that it may spend.")] = None,
    name: Annotated[str | None, typer.Option(help="The run's name. Default: the command's.")] = None,
    tenant: Annotated[str | None, typer.Option(help="Whom the cost belongs to.")] = None,
    session: Annotated[str | None, typer.Option(help="The session that the run is part of.")] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Give it once for each.")] = None,
    record: Annotated[str | None, typer.Option(metavar="FILE", help="Add the run to this record.")] = None,
    store: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The ledger, for top, pause and spend. Default: OTEL_CLAUDE_STORE."),
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Run a command, and hold its calls to Claude to a cap. The exit status is 124 if it was stopped."""
    if usd is not None and not 0 <= usd < float("inf"):
        fail(f"--usd must be a number of dollars, 0 or more, not {usd}", 2)
    limits = None if usd is None else Limits(usd=usd)
    settings = read_settings(config, limits=limits, record=record, store=store)
    with bad_options():
        this_run = block.run(name or Path(command[0]).stem, tenant=tenant, session=session, labels=_labels(label))
    try:
        install(settings)
    except (ValueError, OSError, ImportError, StoreError) as error:
        fail(str(error), CANNOT_START)
    logging.getLogger().addHandler(held_back := _HeldBack())
    with this_run:
        program = Program(settings)
        status = program.run(command)
    held_back.show()
    is_stopped = program.stop is not None or (this_run.stopped_by is not None and not program.was_asked_to_wait)
    with suppress(OSError):  # the terminal may have gone
        print(escaped(f"otel-claude: {_summary(this_run, program)}"), file=sys.stderr)
    raise typer.Exit(STOPPED if is_stopped else status)


class Program(Gateway):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings, self._places = settings, {"limits.usd": "--usd"} | settings.places
        self._context, self._sub_agents = copy_context(), claude_code.SubAgents()
        self._process: subprocess.Popen[bytes] | None = None
        self._refusals = 0
        self.stop: str | None = None
        """The text of the first."""
        self.was_asked_to_wait = self.has_subscription = False
        self.obstacle: str | None = None
        """Why a Claude Code that the command starts cannot be capped, and is refused."""

    def run(self, command: list[str]) -> int:
        launch = self._route(command)
        launch.variables.update(self._introduction())
        try:
            status = self._wait_for(launch)
        finally:
            wait([self.close()], _SECONDS_TO_CHARGE)
            self._sub_agents.interrupt()
        return 128 - status if status < 0 else status

    def context_for(self, headers: Mapping[str, str], body: bytes) -> Context:
        if claude_code.SESSION_HEADER not in headers:
            return self._context
        self.has_subscription |= headers.get("authorization", "").startswith(SUBSCRIPTION_LOGIN)
        return self._sub_agents.context_for(self._context, headers, body) or self._context

    def check(self, headers: Mapping[str, str]) -> None:
        if self.obstacle is not None and claude_code.SESSION_HEADER in headers:
            raise LimitExceeded(f"Stopped: {self.obstacle}.", reason="unmetered")

    def refused(self, stop: LimitExceeded) -> str:
        text = _IN_PYTHON.sub(lambda found: self._place_of(found, stop), _OF_NO_USE.sub("", str(stop)))
        if seconds_to_retry(stop) is not None:
            self.was_asked_to_wait = True
            return text
        self.stop = self.stop or text
        if stop.reason in _OF_THE_WHOLE_RUN:
            self._refusals += 1
            if self._refusals == 1 + _MOST_REFUSALS and not os.isatty(0):
                self._end_command()
        return text

    def _place_of(self, found: re.Match[str], stop: LimitExceeded) -> str:
        """The setting as this person has given it, or could."""
        kind, field, value = found.groups()
        if kind == "Budget":
            return self._places.get(f"budgets.{stop.budget}.{field}", f"the budget's {field}")
        place = self._places.get(f"limits.{field}", f"OTEL_CLAUDE_LIMITS_{field.upper()}")
        return f"{place} ({value})" if value else place

    def _end_command(self) -> None:
        assert self._process is not None
        self._process.terminate()
        killer = threading.Timer(_SECONDS_TO_KILL, self._process.kill)
        killer.daemon = True
        killer.start()

    def _route(self, command: list[str]) -> Launch:
        env, folder, is_claude_code = os.environ, Path.cwd(), claude_code.is_claude_code(command)
        try:
            if is_claude_code:
                return claude_code.route_claude_code(self, command, env, folder)
            return claude_code.route_other(self, command, env, claude_code.read_settings((), env, folder))
        except Unroutable as error:
            obstacle = str(error)
        if is_claude_code and is_capped():
            fail(f"Claude Code cannot be capped here: {obstacle}.", CANNOT_START)
        try:
            launch = claude_code.route_other(self, command, env, ())
        except Unroutable as error:
            if is_capped():
                fail(f"the command cannot be capped: {error}.", CANNOT_START)
            self.close()
            launch = Launch(command, {})
        if not is_capped():
            warn(f"calls may go uncounted: {obstacle}.")
            return launch
        # Most commands never start Claude Code. If this one does, it comes to the gateway after all, to be refused.
        self.obstacle = f"a Claude Code that this command starts cannot be capped, as {obstacle}"
        return Launch(command, launch.variables | {claude_code.IGNORE_SETTINGS: "1"})

    def _introduction(self) -> dict[str, str]:
        """For a command that is instrumented too."""
        settings, this_run = self._settings, origin().run
        if this_run is None or not self.is_open or not (settings.store or settings.record):
            return {}
        accounts = frozenset((budget.name, stored_key(budget.key(this_run.keys))) for budget in settings.budgets)
        record = "" if settings.record is None else record_name(settings.record)
        return Enclosing((HOST, self.port), store_name(settings.store), accounts, record).as_variable()

    def _wait_for(self, launch: Launch) -> int:
        early: list[int] = []

        def pass_on(number: int, _: object) -> None:
            if self._process is None:
                early.append(number)
            elif not (signal.Signals(number).name in _FROM_THE_KEYBOARD and _is_in_foreground()):
                self._process.send_signal(number)

        for number in filter(None, (getattr(signal, name, None) for name in _PASSED_ON)):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup, which the command should inherit
                signal.signal(number, pass_on)
        try:
            self._process = subprocess.Popen(launch.command, env=os.environ | launch.variables, close_fds=False)
        except OSError as error:
            status = NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE
            fail(f"cannot run {launch.command[0]!r}: {error.strerror}", status)
        for number in early:
            self._process.send_signal(number)
        return self._process.wait()


class _HeldBack(logging.Handler):
    """The terminal is the command's until it exits."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._lines: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        is_left_out = text.startswith(_SAID_ELSEWHERE) and "on_limit" not in text
        if not is_left_out and len(self._lines) < _MOST_WARNINGS:
            self._lines[text] = None

    def show(self) -> None:
        logging.getLogger().removeHandler(self)
        for text in self._lines:
            warn(text)


def _is_in_foreground() -> bool:
    """Then the terminal has sent Ctrl-C to the command too, and a second one would mean more than the first."""
    if sys.platform == "win32":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _labels(pairs: list[str] | None) -> dict[str, Any]:
    labels = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise ValueError(f"--label must be NAME=VALUE, such as team=search, not {pair!r:.80}")
        labels[name] = value
    return labels


def _summary(this_run: block.Run, program: Program) -> str:
    if not program.calls:
        why = program.obstacle or "if the command called Claude, it did not use ANTHROPIC_BASE_URL, and had no cap"
        return f"no request came, so nothing was counted: {why}."
    cost = dollars(this_run.usd)
    if program.has_subscription:
        cost += " at list prices, which a subscription is not billed,"
    line = f"{cost} for {counted(this_run.turns, 'turn')} and {counted(this_run.tool_calls, 'tool call')}."
    if program.stop is not None:
        return f"{line} {program.stop}"
    if this_run.stopped_by is not None and not program.was_asked_to_wait:
        return f"{line} It was stopped by {this_run.stopped_by}."
    return line
