"""Builds the setup from the settings, wires them in, and takes them out again."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Literal

from . import background, housekeeping
from . import integrations as libraries
from .enclosing import Enclosing, record_name, store_name
from .engine import runs
from .engine.conversations import index
from .engine.setup import Setup, installed
from .faults import forget_logged, log
from .ledger import finish_notices
from .ledger.budgets import Budget, Notice
from .observers import Observers
from .observers.record import Record, RecordFile
from .observers.spans import Spans
from .pricing.rates import PriceList, PriceSetting
from .runs.limits import Limits
from .runs.tracker import tracker
from .settings import Settings, checked_settings

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry


def instrument(
    *,
    limits: Limits | None = None,
    budgets: Iterable[Budget] | None = None,
    store: str | None = None,
    timezones: Iterable[str] | None = None,
    on_store_error: Literal["continue", "refuse"] | None = None,
    on_budget_warning: Callable[[Notice], object] | None = None,
    webhook: str | None = None,
    max_wait: float | None = None,
    holds: Literal["adaptive", "worst_case"] | None = None,
    integrations: Iterable[str] | None = None,
    disabled_integrations: Iterable[str] | None = None,
    prices: Mapping[str, PriceSetting] | None = None,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
    otlp_endpoint: str | None = None,
    prometheus_port: int | None = None,
    prometheus_host: str | None = None,
    prometheus_registry: CollectorRegistry | None = None,
    tool_spans: bool | None = None,
    is_failure: Callable[[str, str], bool | None] | None = None,
    record: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
) -> None:
    """Trace, price and guard every call to Claude, from clients that are made before or after.

    A setting that is left out comes from its `OTEL_CLAUDE_*` variable, then from the file of settings, or else has
    its default. A second call replaces all the settings, and keeps open runs, balances, metric totals and the port.
    A call that raises changes nothing.

    Args:
        limits: For each run. The default is a safety net with no cap on money.
        budgets: Ceilings across runs and processes.
        store: Where the ledger is kept: `sqlite:///path`, `redis://...` or `memory://`. It turns on history and pauses
            even with no budgets. Default, with budgets: a file in the user's state folder.
        timezones: The zones in which history keeps days, besides UTC and those of the budgets.
        on_store_error: While the store is down, `"continue"` from the last known balance (default), or `"refuse"`.
        on_budget_warning: Called with a `Notice`, on a thread of its own, when a budget passes one of its `warn_at`
            or first refuses a call.
        webhook: A URL that gets each notice as JSON, in a form that Slack accepts.
        max_wait: Seconds that a call may wait for other calls' holds. Default: 600.
        holds: `"worst_case"` holds each call's whole `max_tokens`, for a relay that goes on billing a closed stream.
        integrations: The clients and frameworks to hook, by name. Default: all.
        disabled_integrations: Those to leave out. Under a cap or a budget, a client that cannot be hooked is an error.
        prices: Your own rates, by model name.
        tracer_provider: Default: the global one.
        meter_provider: Default: the global one.
        otlp_endpoint: Where to export, for an application that has no providers of its own.
        prometheus_port: Serve metrics for scraping, in place of a meter provider.
        prometheus_host: The address of that port. Default: 127.0.0.1.
        prometheus_registry: Put metrics in this registry, in place of a meter provider.
        tool_spans: `False` for a framework that makes its own. Metrics are not affected.
        is_failure: Your own test of a result with no `is_error`. It gets the tool's name and the result's text, and
            returns whether it failed, or `None` for the usual test.
        record: A file that gets one content-free line for each run, for `otel-claude report`.
        config: A TOML file with any of these settings that is plain data.
    """
    install(checked_settings(locals()))


def install(settings: Settings) -> None:
    names = libraries.chosen(settings.integrations, settings.disabled_integrations)
    is_capped = bool(settings.budgets) or (settings.limits is not None and settings.limits.has_cap)
    with housekeeping.lock:
        with libraries.switching_to(names, is_capped):
            setup = _build(settings)
        if installed.active is not None:
            _warn_of_removed_caps(installed.active, setup)
        installed.active = installed.latest = setup
        if setup.accounts or housekeeping.backends.is_scraped:  # else at the first call: gevent wants no early thread
            background.start()
        housekeeping.finish_at_exit()


def uninstrument() -> None:
    """Take the hooks off, end the runs that wait outside blocks, and close the port. Calls in flight are settled."""
    with housekeeping.lock:
        setup, installed.active = installed.active, None
        if setup is None:
            return
        libraries.switch_off()
        background.catch_up()
        runs.end_waiting_runs(setup)
        with tracker.lock:
            index.forget()
        housekeeping.backends.close_port()
        housekeeping.tend_ledgers()
        housekeeping.ledgers.pop("memory://", None)
        forget_logged()


def flush(timeout: float = housekeeping.FLUSH_SECONDS) -> None:
    """Export the spans and metrics that are waiting, write any charges, and send any notices.

    It ends no run, but one that waits for the result of what looks like structured output.
    """
    background.catch_up()
    if installed.active is not None:
        runs.end_forced_runs(installed.active)
    housekeeping.tend_ledgers()
    housekeeping.backends.flush(timeout)
    finish_notices(timeout)


def _build(settings: Settings) -> Setup:
    """Everything that can fail comes before anything that is in use is changed."""
    prices = PriceList(settings.prices)
    ledger = housekeeping.ledgers.get(settings.store)
    if settings.store and ledger is None:
        from .ledger.ledger import Ledger

        ledger = Ledger(settings.store)
        ledger.connect()
    enclosing, record = Enclosing.read(), None
    if settings.record is not None and not (enclosing.record and enclosing.record == record_name(settings.record)):
        record = Record(RecordFile(settings.record))
    tracer, meter = housekeeping.backends.configure(settings)
    accounts = None
    if ledger is not None:
        from .ledger.accounts import Accounts

        strict = settings.on_store_error == "refuse"
        accounts = Accounts(settings.budgets, ledger, strict, settings.on_budget_warning, settings.webhook)
        if store_name(settings.store) == enclosing.store:
            accounts.share_with(enclosing.server, enclosing.accounts)
        ledger.keep_zones([*settings.timezones, *(budget.timezone for budget in settings.budgets)])
        housekeeping.ledgers[settings.store] = ledger
    observers = Observers(Spans(tracer, settings.tool_spans), meter, record)
    return Setup(
        limits=settings.limits or Limits(),
        accounts=accounts,
        max_wait=settings.max_wait,
        holds_worst_case=settings.holds == "worst_case",
        prices=prices,
        is_failure=settings.is_failure,
        observer=observers,
        tracing=observers,
        keeps_record=record is not None,
    )


def _warn_of_removed_caps(before: Setup, after: Setup) -> None:
    def caps(setup: Setup) -> set[str]:
        limits, budgets = setup.limits, setup.accounts.budgets.values() if setup.accounts else ()
        enforced = ("usd", "tokens") if limits.on_limit != "warn" else ()
        return {f"Limits.{unit}" for unit in enforced if getattr(limits, unit) is not None} | {
            f"the {unit} of budget {budget.name!r}"
            for budget in budgets
            for unit in ("usd", "tokens")
            if getattr(budget, unit) is not None
        }

    if removed := caps(before) - caps(after):
        log.warning("instrument() replaces all settings, and this call removes a cap: %s.", ", ".join(sorted(removed)))
