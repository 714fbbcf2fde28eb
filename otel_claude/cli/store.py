"""How the commands find and open a ledger's store. None of them creates one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from ..ledger.stores import full_url, open_store
from ..ledger.stores.base import Store, StoreError
from ..settings import Settings, checked_settings
from .terminal import fail, without_secrets

_HELP = "sqlite:///path or redis://host. Default: the file in your state folder."
StoreOption = Annotated[str | None, typer.Option("--store", metavar="URL", envvar="OTEL_CLAUDE_STORE", help=_HELP)]
ConfigOption = Annotated[
    str | None, typer.Option("--config", metavar="FILE", help="A TOML file of settings. Default: OTEL_CLAUDE_CONFIG.")
]


def read_settings(config: str | None, **options: Any) -> Settings:
    """The command's options, named as the arguments of `instrument()`, over the variables and the file."""
    try:
        return checked_settings({"config": config, **options})
    except (TypeError, ValueError) as error:
        fail(str(error), 2)


def checked_url(store: str | None, config: str | None = None) -> str:
    if config is not None or (store is None and os.environ.get("OTEL_CLAUDE_CONFIG")):
        store = read_settings(config, store=store).store or None
    try:
        url = full_url(store)
    except ValueError as error:
        fail(f"--store or OTEL_CLAUDE_STORE: {error}", 2)
    if url.startswith("memory:"):
        fail("a memory:// store is inside the process that uses it. Reach it there, as with otel_claude.balance().", 2)
    return url


def shown(url: str) -> str:
    return url.removeprefix("sqlite://") if url.startswith("sqlite:") else without_secrets(url)


def is_missing(url: str) -> bool:
    """Opening a file that is not there, or is empty, would make a ledger of it."""
    try:
        return url.startswith("sqlite:") and not Path(shown(url)).stat().st_size
    except FileNotFoundError:
        return True
    except OSError as error:
        fail(f"cannot read {shown(url)}: {error.strerror}")


def no_ledger(url: str) -> str:
    return f"There is no ledger at {shown(url)}. Name the application's store with --store."


@contextmanager
def opened(url: str) -> Iterator[Store]:
    if is_missing(url):
        fail(no_ledger(url))
    try:
        with closing(open_store(url)) as store:
            yield store
    except (StoreError, ValueError, ModuleNotFoundError) as error:
        fail(str(error))
