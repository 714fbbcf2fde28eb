"""The arguments of `instrument()`, completed from the variables and the file, and checked.

A field of `Settings` whose type is plain data can be set by a variable and in the file too.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from . import checks
from .integrations import NAMES
from .ledger.budgets import Budget, Notice
from .ledger.stores import full_url
from .ledger.zones import zone_named
from .runs.limits import Limits, checked_limits
from .telemetry.export import check_endpoint


class Settings(Struct, frozen=True, kw_only=True):
    limits: Limits | None = None
    budgets: tuple[Budget, ...] = ()
    store: str = ""
    timezones: tuple[str, ...] = ()
    on_store_error: str = "continue"
    on_budget_warning: Callable[[Notice], object] | None = None
    webhook: str | None = None
    max_wait: float = 600
    holds: str = "adaptive"
    integrations: tuple[str, ...] = NAMES
    disabled_integrations: tuple[str, ...] = ()
    prices: Any = None
    tracer_provider: TracerProvider | None = None
    meter_provider: MeterProvider | None = None
    otlp_endpoint: str | None = None
    prometheus_port: int | None = None
    prometheus_host: str = "127.0.0.1"
    prometheus_registry: Any = None
    tool_spans: bool = True
    is_failure: Callable[[str, str], bool | None] | None = None
    record: str | os.PathLike[str] | None = None
    config: str | os.PathLike[str] | None = None
    places: dict[str, str] = {}
    """Where each setting that was no argument is written, by names such as `limits.usd` and `budgets.daily.usd`."""


def checked_settings(arguments: dict[str, Any]) -> Settings:
    given = {name: value for name, value in arguments.items() if value is not None}
    settings = checked(given)
    if "config" in given or any(name.upper().startswith(checks.VARIABLE_PREFIX) for name in os.environ):
        from .configuration import completed

        settings = checked(completed({name: getattr(settings, name) for name in given}))
    if settings.budgets and not settings.store:
        settings = replace(settings, store=full_url(None))
    return settings


def checked(values: dict[str, Any]) -> Settings:
    given = dict(values)
    checked_limits(given.get("limits"))
    given["budgets"] = _checked_budgets(given.get("budgets", ()))
    if "store" in given:
        given["store"] = full_url(given["store"])
    if "timezones" in given:
        given["timezones"] = _checked_names("timezones", given["timezones"], "Europe/Paris", zone_named)
    if "webhook" in given:
        given["webhook"] = _checked_webhook(given["webhook"])
    if "max_wait" in given:
        given["max_wait"] = checks.amount("max_wait", given["max_wait"])
    for name in ("integrations", "disabled_integrations"):
        if name in given:
            given[name] = _checked_names(name, given[name], "anthropic", lambda of, one: checks.choice(of, one, *NAMES))
    settings = Settings(**given)
    checks.choice("holds", settings.holds, "adaptive", "worst_case")
    checks.choice("on_store_error", settings.on_store_error, "continue", "refuse")
    for name, kind in (("tool_spans", bool), ("prometheus_host", str)):
        if not isinstance(getattr(settings, name), kind):
            raise TypeError(f"{name} must be a {kind.__name__}, not {getattr(settings, name)!r:.40}")
    for name, method, kind_name in (
        ("tracer_provider", "get_tracer", "an OpenTelemetry TracerProvider"),
        ("meter_provider", "get_meter", "an OpenTelemetry MeterProvider"),
        ("prometheus_registry", "register", "a prometheus_client CollectorRegistry"),
        ("on_budget_warning", "__call__", "a function"),
        ("is_failure", "__call__", "a function"),
    ):
        if name in given and not hasattr(given[name], method):
            raise TypeError(f"{name} must be {kind_name}, not a {type(given[name]).__name__}")
    for name in ("record", "config"):
        if name in given and not isinstance(given[name], str | os.PathLike):
            raise TypeError(f"{name} must be a file's path, not a {type(given[name]).__name__}")
    check_endpoint(settings.otlp_endpoint)
    if inspect.iscoroutinefunction(settings.is_failure):
        raise TypeError("is_failure must be a plain function, not an async one")
    if settings.is_failure is not None:
        try:
            inspect.signature(settings.is_failure).bind("tool", "text")
        except (TypeError, ValueError):
            raise TypeError("is_failure must be a function of two arguments: the tool's name and the text") from None
    port = settings.prometheus_port
    if port is not None and (type(port) is not int or not 0 < port < 65536):
        raise ValueError(f"prometheus_port must be a whole number from 1 to 65535, not {port!r:.40}")
    if settings.meter_provider is not None and (port is not None or settings.prometheus_registry is not None):
        raise ValueError(
            "give meter_provider, or prometheus_port or prometheus_registry: two routes would count double"
        )
    return settings


def _checked_names(setting: str, names: object, example: str, check: Callable[[str, str], object]) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"{setting} must be a list of names, such as [{example!r}], not {names!r:.40}")
    listed = tuple(names)
    for name in listed:
        check(f"each of {setting}", name)
    return listed


def _checked_webhook(url: object) -> str:
    try:
        parts = urlsplit(text := url.strip() if isinstance(url, str) else "")
        is_plain = text.isascii() and text.isprintable() and " " not in text
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return text
    except ValueError:
        pass
    raise ValueError("webhook must be a URL that begins with https:// or http://, with no spaces and in ASCII")


def _checked_budgets(budgets: object) -> tuple[Budget, ...]:
    listed: tuple[Any, ...] = tuple(budgets) if isinstance(budgets, Iterable) else (None,)
    if not all(isinstance(budget, Budget) for budget in listed):
        raise TypeError("budgets must be a list of Budget(...)")
    names = [budget.name for budget in listed]
    if twice := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"each budget needs a name of its own, and {min(twice)!r} is used twice")
    return listed
