"""The libraries that the suite runs, and what it needs to run them."""

import importlib
import importlib.util
import os
from dataclasses import dataclass

import pytest

from otel_claude import LimitExceeded

SYNC, ASYNC, STREAM, ASYNC_STREAM = EVERY_MODE = "sync", "async", "stream", "async_stream"
STRANDS = "strands.telemetry.tracer"


@dataclass(frozen=True)
class Row:
    name: str
    """That of its module in `apps/`, less `_app`."""
    packages: tuple[str, ...]
    modes: tuple[str, ...] = EVERY_MODE
    has_tracing: bool = False
    tracer: str | None = None
    """The name of the one that makes its spans, where we adopt them."""
    is_framework: bool = False
    """Whether an adapter names its runs, times its tools, and unwraps its stops."""

    def load(self):
        require(*self.packages)
        return importlib.import_module(f"tests.frameworks.apps.{self.name}_app")


ROWS = [
    Row("langchain", ("langchain", "langchain_anthropic"), has_tracing=True, is_framework=True),
    Row("pydantic_ai", ("pydantic_ai",), has_tracing=True, tracer="pydantic-ai", is_framework=True),
    Row("strands", ("strands",), (SYNC, ASYNC, ASYNC_STREAM), has_tracing=True, tracer=STRANDS, is_framework=True),
    Row("strands_anthropic", ("strands",), (SYNC,), has_tracing=True, tracer=STRANDS, is_framework=True),
    Row("crewai", ("crewai",), has_tracing=True, is_framework=True),
    Row("litellm", ("litellm",)),
    Row("boto3", ("boto3",), (SYNC, STREAM)),
    Row("openai_agents", ("agents",), (SYNC, ASYNC, ASYNC_STREAM), has_tracing=True),
    Row("agent_sdk", ("claude_agent_sdk",), (ASYNC, ASYNC_STREAM)),
]
FRAMEWORKS = [row for row in ROWS if row.is_framework]


def require(*packages):
    for package in packages:
        if importlib.util.find_spec(package) is None:
            lacks(package)


def lacks(what):
    """Skip for want of it. CI has installed what the tests that it selects need, so there it is a failure."""
    (pytest.fail if os.environ.get("REQUIRE_FRAMEWORKS") else pytest.skip)(f"{what} is not installed")


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.name)


def each_mode(rows):
    cases = [pytest.param(row, mode, id=f"{row.name}-{mode}") for row in rows for mode in row.modes]
    return pytest.mark.parametrize(("row", "mode"), cases)


def each_tracing(rows):
    cases = [pytest.param(row, on, id=f"{row.name}-{word}") for row in rows for on, word in _tracings(row)]
    return pytest.mark.parametrize(("row", "is_traced"), cases)


def each_mode_and_tracing(rows):
    cases = [
        pytest.param(row, mode, on, id=f"{row.name}-{mode}-{word}")
        for row in rows
        for mode in row.modes
        for on, word in _tracings(row)
    ]
    return pytest.mark.parametrize(("row", "mode", "is_traced"), cases)


def _tracings(row):
    return [(False, "untraced"), (True, "traced")][: 1 + row.has_tracing]


def stop_in(error):
    """The stop that this error is, or was raised from."""
    while error is not None and not isinstance(error, LimitExceeded):
        error = error.__context__
    return error
