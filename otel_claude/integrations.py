"""The libraries that we hook. Each is hooked when the application imports it, and none is imported for that."""

from __future__ import annotations

import logging
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import wrapt

from . import hooks
from .faults import describe_fault, log_once


class Integration(NamedTuple):
    name: str
    """As `instrument()` knows it."""
    library: str
    """The module whose import switches it on."""
    attach: str
    """Our function that does so, as `module:name`. It is called after each `instrument()`, and may raise `Unfit`."""


INTEGRATIONS = (
    Integration("threading", "threading", ".context.handoffs:attach_threads"),
    Integration("threading", "multiprocessing.pool", ".context.handoffs:attach_thread_pool"),
    Integration("asyncio", "asyncio", ".context.handoffs:attach_asyncio"),
    Integration("asyncio", "uvloop", ".context.handoffs:attach_uvloop"),
    Integration("anyio", "anyio.to_thread", ".context.handoffs:attach_anyio"),
    Integration("gevent", "gevent", ".context.handoffs:attach_gevent"),
    Integration("uvicorn", "uvicorn", ".housekeeping:attach_uvicorn"),
    Integration("anthropic", "anthropic", ".clients.anthropic:attach"),
    Integration("httpx", "httpx", ".clients.httpx:attach_httpx"),
    Integration("httpx", "httpx2", ".clients.httpx:attach_httpx2"),
    Integration("litellm", "litellm.messages.dispatch", ".clients.httpx:attach_litellm"),
    Integration("botocore", "botocore.endpoint", ".clients.botocore:attach_botocore"),
    Integration("botocore", "aiobotocore.endpoint", ".clients.botocore:attach_aiobotocore"),
    Integration("agent_sdk", "claude_agent_sdk", ".clients.agent_sdk:attach"),
    Integration("langchain", "langchain_core.tools.base", ".frameworks.langchain:attach_tools"),
    Integration("langchain", "langchain_core.runnables.fallbacks", ".frameworks.langchain:attach_fallbacks"),
    Integration("langchain", "langchain_core.runnables.retry", ".frameworks.langchain:attach_retries"),
    Integration("langchain", "langgraph.pregel.main", ".frameworks.langchain:attach_graphs"),
    Integration("langchain", "langgraph.prebuilt.tool_node", ".frameworks.langchain:attach_tool_node"),
    Integration("langchain", "langchain.agents.middleware", ".frameworks.langchain:attach_middleware"),
    Integration("langchain", "langchain_classic.agents.agent", ".frameworks.langchain:attach_executor"),
    Integration("pydantic_ai", "pydantic_ai", ".frameworks.pydantic_ai:attach"),
    Integration("strands", "strands", ".frameworks.strands:attach"),
    Integration("strands", "strands.multiagent", ".frameworks.strands:attach_teams"),
    Integration("crewai", "crewai", ".frameworks.crewai:attach"),
    Integration("smolagents", "smolagents", ".frameworks.smolagents:attach"),
    Integration("mcp", "mcp", ".frameworks.mcp:attach"),
    Integration("unseen_calls", "dspy.clients.engines.lm15_engine", ".clients.unseen:watch_dspy"),
    Integration("unseen_calls", "requests", ".clients.unseen:watch_requests"),
    Integration("unseen_calls", "aiohttp", ".clients.unseen:watch_aiohttp"),
    Integration("unseen_calls", "urllib.request", ".clients.unseen:watch_urllib"),
    Integration("unseen_calls", "httpx", ".clients.unseen:watch_httpx"),
    Integration("unseen_calls", "httpx2", ".clients.unseen:watch_httpx2"),
    Integration("unseen_calls", "botocore.client", ".clients.unseen:watch_botocore"),
    Integration("unseen_calls", "aiobotocore.client", ".clients.unseen:watch_aiobotocore"),
    Integration("unseen_calls", "claude_agent_sdk", ".clients.unseen:watch_agent_sdk"),
)
NAMES = tuple(dict.fromkeys(one.name for one in INTEGRATIONS))
CLIENTS = ("anthropic", "httpx", "botocore", "agent_sdk")
"""A call that one of these misses passes every cap."""
SUPPORTING = ("threading", "asyncio", "anyio", "gevent", "uvicorn", "litellm", "unseen_calls")
"""Caps rely on these whatever the client, so they are on unless they are disabled by name."""

_wanted: set[str] = set()
_awaited: set[str] = set()
"""The libraries whose import wrapt will tell us of. It cannot be told to forget one."""


def is_on(name: str) -> bool:
    return name in _wanted


def chosen(listed: Collection[str], disabled: Collection[str]) -> set[str]:
    return {*listed, *SUPPORTING}.difference(disabled)


@contextmanager
def switching_to(names: set[str], is_capped: bool) -> Iterator[None]:
    """Hooks these and no others. If that fails, or the block does, those from before are put back."""
    before = set(_wanted)
    try:
        for one, problem in _switch_to(names):
            if is_capped and one.name in CLIENTS:
                raise RuntimeError(
                    f"This version of {one.library} cannot be hooked, as {problem}, so its calls could pass your caps. "
                    f"Upgrade otel-claude, or leave that client out with disabled_integrations=[{one.name!r}] or "
                    f"OTEL_CLAUDE_DISABLED_INTEGRATIONS={one.name}."
                )
            _log_unfit(one, problem)
        yield
    except BaseException:
        _switch_to(before)
        raise


def switch_off() -> None:
    _switch_to(set())


def try_attaching(one: Integration) -> str | None:
    """Why it does not fit, if it does not. That takes no other down."""
    module, _, function = one.attach.partition(":")
    try:
        getattr(import_module(module, __package__), function)()
    except hooks.Unfit as error:
        return str(error)
    except Exception as error:
        return describe_fault(error)
    return None


def _switch_to(names: set[str]) -> list[tuple[Integration, str]]:
    """Returns those that do not fit, and why."""
    if not names or not _wanted <= names:
        _wanted.clear()
        hooks.remove_all()
    _wanted.update(names)
    unfit = []
    for one in INTEGRATIONS:
        if one.name not in names:
            continue
        if sys.modules.get(one.library) is not None:
            if problem := try_attaching(one):
                unfit.append((one, problem))
        elif one.library not in _awaited:
            _awaited.add(one.library)
            wrapt.register_post_import_hook(_imported, one.library)
    return unfit


def _imported(module: ModuleType) -> None:
    _awaited.discard(module.__name__)
    for one in INTEGRATIONS:
        if one.library == module.__name__ and one.name in _wanted and (problem := try_attaching(one)):
            _log_unfit(one, problem)


def _log_unfit(one: Integration, problem: str) -> None:
    message = "This version of %s cannot be hooked, as %s. Its calls may pass every cap: upgrade otel-claude."
    log_once(one, logging.ERROR, message, one.library, problem)
