"""Settings from `OTEL_CLAUDE_*` variables."""

from __future__ import annotations

import difflib
import os
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from .checks import VARIABLE_PREFIX as PREFIX
from .faults import log
from .ledger.budgets import Budget
from .ledger.stores import full_url
from .ledger.webhook import checked_url
from .runs.limits import Limits

Count = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def _valid_timezone(name: str) -> str:
    return Budget("any", usd=0, timezone=name).timezone


def _valid_per(names: str) -> Any:
    return Budget("any", usd=0, per=tuple(map(str.strip, names.split(",")))).per


def _valid_thresholds(shares: str) -> Any:
    return Budget("any", usd=0, warn_at=tuple(map(float, shares.split(",")))).warn_at


class Environment(BaseSettings):
    """An empty variable is as good as unset. For a limit, `none` removes the default."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, env_parse_none_str="none")

    limits_preset: Literal["default", "chat"] = "default"
    limits_turns: Count | None = None
    limits_stalled_rounds: Count | None = None
    limits_failed_rounds: Count | None = None
    limits_forced_rounds: Count | None = None
    limits_depth: Count | None = None
    limits_context_tokens: Count | None = None
    limits_tool_calls: Count | None = None
    limits_seconds: Amount | None = None
    limits_usd: Amount | None = None
    limits_tokens: Count | None = None
    limits_reply_tokens: Annotated[int, Field(gt=0)] | None = None
    limits_polling_tools: str = ""
    limits_on_limit: Literal["raise", "warn", "wrap_up"] = "raise"

    budget_name: Annotated[str, Field(max_length=200)] = "default"
    budget_usd: Amount | None = None
    budget_tokens: Count | None = None
    budget_window: Literal["hour", "day", "month", "total"] = "day"
    budget_per: Annotated[str, AfterValidator(_valid_per)] | None = None
    budget_warn_at: Annotated[str, AfterValidator(_valid_thresholds)] | None = None
    budget_timezone: Annotated[str, AfterValidator(_valid_timezone)] = "UTC"

    store: Annotated[str, AfterValidator(full_url)] | None = None
    on_store_error: Literal["continue", "refuse"] | None = None
    webhook: Annotated[str, AfterValidator(checked_url)] | None = None
    max_wait: Amount | None = None
    holds: Literal["adaptive", "worst_case"] | None = None
    integrations: str | None = None
    disabled_integrations: str | None = None
    prometheus_port: Annotated[int, Field(gt=0, lt=65536)] | None = None
    prometheus_host: str | None = None
    tool_spans: bool | None = None
    record: str | None = None


def with_environment(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments win. For limits they do so field by field, so that no cap vanishes by accident."""
    found = _read()
    limits, budget = _section(found, "limits_"), _section(found, "budget_")
    if limits:
        if "polling_tools" in limits:
            limits["polling_tools"] = _listed(limits["polling_tools"])
        base = (Limits.chat if limits.pop("preset", None) == "chat" else Limits)(**limits)
        given = given | {"limits": given["limits"].over(base) if "limits" in given else base}
    if budget.get("usd") is not None or budget.get("tokens") is not None:
        found["budgets"] = [Budget(budget.pop("name", "default"), **budget)]
    elif budget.keys() - {"usd", "tokens"}:
        raise ValueError(f"{PREFIX}BUDGET_{min(budget).upper()} needs {PREFIX}BUDGET_USD or {PREFIX}BUDGET_TOKENS")
    for name in ("integrations", "disabled_integrations"):
        if found.get(name) is not None:
            found[name] = _listed(found[name])
    if "meter_provider" in given:
        found.pop("prometheus_port", None)
    return {name: value for name, value in found.items() if value is not None} | given


def _read() -> dict[str, Any]:
    known = [PREFIX + name.upper() for name in Environment.model_fields]
    for name in os.environ:
        if name.upper().startswith(PREFIX) and name.upper() not in known:
            close = difflib.get_close_matches(name.upper(), known, n=1)
            log.warning("%r is not a setting, and is ignored.%s", name, f" Is {close[0]} meant?" if close else "")
    try:
        return Environment().model_dump(exclude_unset=True, warnings=False)
    except ValidationError as error:  # its own text quotes the values, and a store's URL may hold a password
        problems = [f"{PREFIX}{str(one['loc'][0]).upper()}: {one['msg']}" for one in error.errors()]
    raise ValueError("; ".join(problems))


def _listed(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def _section(found: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): found.pop(name) for name in list(found) if name.startswith(prefix)}
