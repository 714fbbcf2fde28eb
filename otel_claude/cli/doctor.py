"""`otel-claude doctor`: which clients and frameworks are installed, and whether our hooks fit them."""

from __future__ import annotations

import logging
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import redirect_stdout
from importlib import import_module, metadata
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from msgspec import Struct
from msgspec.structs import replace
from rich.text import Text

from .. import integrations
from ..faults import log
from ..integrations import INTEGRATIONS, SUPPORTING, Integration
from ..ledger.stores import open_store
from ..ledger.stores.base import StoreError
from .store import ConfigOption, StoreOption, read_settings, shown
from .terminal import escaped, name, new_console, print_json, table

COVERED, CALLS_ONLY, LEFT_OUT, UNSEEN, BROKEN = "covered", "calls only", "left out", "not covered", "broken"
_COLOURS = {COVERED: "green", CALLS_ONLY: "yellow", LEFT_OUT: "yellow", UNSEEN: "yellow", BROKEN: "bold red"}

_PACKAGES = {"pydantic_ai": "pydantic-ai-slim", "strands": "strands-agents"}
"""By module, where the two names differ by more than a dash."""
_NO_HOOKS = {
    "anthropic": ("langchain-anthropic", "llama-index-llms-anthropic"),
    "botocore": ("boto3", "langchain-aws"),
    "httpx": ("agno", "dspy", "google-adk", "instructor", "litellm", "mini-swe-agent", "openai", "openai-agents"),
}
"""Packages that have no hook of their own, by the integration that sees their calls."""
_NO_ADAPTER = ("agno", "dspy", "google-adk", "llama-index-llms-anthropic", "mini-swe-agent", "openai-agents")
"""Those of them that run tools."""
_CALLS_THROUGH = {
    "crewai": ("anthropic", "httpx", "botocore"),
    "langchain": ("anthropic", "httpx", "botocore"),
    "pydantic_ai": ("anthropic", "httpx", "botocore"),
    "smolagents": ("httpx", "botocore"),
    "strands": ("anthropic", "httpx", "botocore"),
}
"""An adapter meters nothing itself."""


class Verdict(Struct, frozen=True):
    package: str
    version: str
    status: str
    integration: str | None
    detail: str = ""


def doctor(
    store: StoreOption = None,
    config: ConfigOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Show which of this environment's clients and frameworks are covered.

    It imports each one and puts the hooks on, makes no call to Claude, and exits with 1 if a hook does not fit.
    It also warns of a Redis store that may evict keys.
    """
    settings = read_settings(config, store=store)
    wanted = integrations.chosen(settings.integrations, settings.disabled_integrations)
    with redirect_stdout(sys.stderr):  # some libraries print as they are imported
        hooked = [*_hooked(wanted), *_broken_supports(wanted)]
    unhooked = [verdict for integration in _NO_HOOKS for verdict in _without_hooks(integration)]
    found = [_with_clients(verdict, hooked) for verdict in (*hooked, *unhooked)]
    verdicts = sorted(found, key=lambda verdict: verdict.package)
    is_sound = all(verdict.status != BROKEN for verdict in verdicts)
    warnings = list(_store_warnings(settings.store))
    if as_json:
        print_json({"ok": is_sound, "packages": msgspec.to_builtins(verdicts), "warnings": warnings})
    else:
        _show(verdicts, is_sound)
        for warning in warnings:
            print(escaped(f"Warning: {warning}."))
    raise typer.Exit(0 if is_sound else 1)


def _store_warnings(url: str) -> Iterator[str]:
    if not url or url.startswith(("sqlite:", "memory:")):
        return
    try:
        redis: Any = open_store(url)
        policy = redis.eviction_policy()
    except (StoreError, ValueError, ModuleNotFoundError) as error:
        yield f"the store {shown(url)} could not be checked: {error}"
        return
    if policy not in (None, "noeviction"):
        yield (
            f"{shown(url)} has maxmemory-policy {policy}, so when it is full it may evict balances and history."
            " Set it to noeviction"
        )


def _hooked(wanted: Collection[str]) -> Iterator[Verdict]:
    by_package: dict[str, list[Integration]] = {}
    for one in INTEGRATIONS:
        if one.name not in SUPPORTING:
            module = one.library.partition(".")[0]
            by_package.setdefault(_PACKAGES.get(module, module.replace("_", "-")), []).append(one)
    for package, rows in by_package.items():
        if (version := _version(package)) is None:
            continue
        integration = rows[0].name
        if integration not in wanted:
            yield Verdict(package, version, LEFT_OUT, integration, "the settings leave its integration out")
        elif problem := next(filter(None, map(_problem, rows)), None):
            yield Verdict(package, version, BROKEN, integration, problem)
        elif package == "anthropic" and import_module("otel_claude.clients.anthropic").is_too_old():
            yield Verdict(package, version, COVERED if "httpx" in wanted else LEFT_OUT, "httpx")
        else:
            yield Verdict(package, version, COVERED, integration)


def _broken_supports(wanted: Collection[str]) -> Iterator[Verdict]:
    """They are no clients or frameworks, so they are listed only if they do not fit."""
    for one in INTEGRATIONS:
        # Those for unseen calls only warn, and LiteLLM goes to the network as it is imported.
        if one.name in SUPPORTING and one.name in wanted and one.name not in ("unseen_calls", "litellm"):
            try:
                import_module(one.library)
            except Exception:
                continue
            if problem := integrations.try_attaching(one):
                package = one.library.partition(".")[0]
                yield Verdict(package, _version(package) or "", BROKEN, one.name, problem)


def _problem(one: Integration) -> str | None:
    """An integration logs an error if only a part of it does not fit."""
    try:
        import_module(one.library)
    except Exception as error:
        return f"{one.library} cannot be imported: {type(error).__name__}: {error}"
    errors = BufferingHandler(sys.maxsize)
    errors.setLevel(logging.ERROR)
    log.addHandler(errors)
    try:
        return integrations.try_attaching(one) or next((record.getMessage() for record in errors.buffer), None)
    finally:
        log.removeHandler(errors)


def _without_hooks(integration: str) -> Iterator[Verdict]:
    for package in _NO_HOOKS[integration]:
        if (version := _version(package)) is None:
            continue
        if package == "dspy" and _has_file(package, "dspy/clients/engines/lm15_engine.py"):
            yield Verdict(package, version, UNSEEN, None, "its own HTTP client passes every cap")
        elif package == "litellm" and _can_only_send_from_rust():
            detail = "except litellm.anthropic.messages, whose native client passes every cap"
            yield Verdict(package, version, COVERED, integration, detail)
        elif package in _NO_ADAPTER:
            yield Verdict(package, version, CALLS_ONLY, integration, "its tools are known only from the traffic")
        else:
            yield Verdict(package, version, COVERED, integration)


def _with_clients(verdict: Verdict, hooked: Sequence[Verdict]) -> Verdict:
    """A package is no better covered than the clients that make its calls."""
    if verdict.status not in (COVERED, CALLS_ONLY) or verdict.integration is None:
        return verdict
    clients = _CALLS_THROUGH.get(verdict.integration, ())
    if verdict not in hooked:
        clients = (verdict.integration,)
    for status in (BROKEN, LEFT_OUT):
        for client in hooked:
            if client.status == status and (client.integration in clients or client.package in clients):
                return replace(verdict, status=status, detail=f"it can call Claude through {client.package}")
    return verdict


def _can_only_send_from_rust() -> bool:
    has_switch = _has_file("litellm", "litellm/rust_bridge/host/http_transport.py")
    return _has_file("litellm", "litellm/rust_bridge/messages") and not has_switch


def _has_file(package: str, path: str) -> bool:
    return Path(str(metadata.distribution(package).locate_file(path))).exists()


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _show(verdicts: Sequence[Verdict], is_sound: bool) -> None:
    console = new_console()
    rows = [
        (one.package, name(one.version), Text(one.status, _COLOURS[one.status]), one.integration or "")
        for one in verdicts
    ]
    console.print(table(("Package", "Version", "Status", "Integration"), rows))
    console.print()
    for one in verdicts:
        if one.detail:
            console.print(escaped(f"{one.package}: {one.detail}."), soft_wrap=True)
    ending = "Every hook fits." if is_sound else "Some calls may pass every cap: upgrade otel-claude."
    console.print(Text(ending, "bold green" if is_sound else "bold red"))
