"""Hooks for the SDK's tool runner: exact tool times, and its spans adopted as ours."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from opentelemetry import trace

from ... import background, forks, hooks
from ...engine import runs
from ...engine.inputs import Origin
from ...faults import contained, log_once
from ...formats.encoding import as_dict
from ...hooks import Args, Function, Hook, Kwargs, Unfit
from ...observers import spans
from ...runs.state import RunState, ToolCall
from ...tools.timing import Timed, claim_by_arguments, claim_by_id

_RUNNER, _TOOLS = "anthropic.lib.tools._beta_runner", "anthropic.lib.tools"
SPAN_NAME = "anthropic.messages.tool_runner"

_runs: dict[int, RunState] = {}
"""Those of the runners outside blocks, by the ID of their span."""
forks.in_child(_runs.clear)


def attach() -> None:
    traced = [Hook(_RUNNER, "tool_use_span", _tool_use_span), Hook(_RUNNER, "end_tool_runner_span", _end_runner_span)]
    # Before anthropic 1.14 the runner has no hook of its own, so its tools are wrapped.
    untraced = [Hook(_TOOLS, "BetaFunctionTool.call", _call), Hook(_TOOLS, "BetaAsyncFunctionTool.call", _async_call)]
    for wanted in (traced, untraced):
        with suppress(Unfit):
            return hooks.apply(wanted)
    log_once("runner", logging.ERROR, "This anthropic has an unknown tool runner: its tools get no exact times.")
    return None


@contained
def run_of(span: trace.Span, origin: Origin) -> RunState | None:
    """All the loops of one tool runner share a run, and its span."""
    if not span.is_recording():
        return None
    if (run := _runs.get(spans.span_id(span))) is None:
        run = _runs[spans.span_id(span)] = runs.open_shared(origin.run)
        spans.adopt(run.observed, span)
    return run


@contextmanager
def _tool_use_span(original: Function, _: object, args: Args, kwargs: Kwargs) -> Iterator[Any]:
    call = claim_by_id({"id": kwargs.get("tool_use_id"), "name": kwargs.get("tool_name"), "input": kwargs.get("input")})
    parent = (
        trace.get_current_span() if call is None else spans.parent_for_tool(call.as_tool())
    )  # tools may be run by hand
    with trace.use_span(parent, False, False, False), original(*args, **kwargs) as tool_run:
        span = trace.get_current_span()
        with Timed(call, span if span is not parent and spans.is_decided(span, parent) else None) as timed:
            yield tool_run
            timed.result = tool_run.result
        if timed.error and timed.result is not None:  # only the SDK's span reads this, to set its status
            tool_run.result = {**timed.result, "is_error": True}


def _end_runner_span(original: Function, _: object, args: Args, kwargs: Kwargs) -> Any:
    if args and (run := _runs.pop(spans.span_id(args[0]), None)) is not None:
        spans.show_totals(run.totals())  # they must go on now, even if the rest has to wait
        now = time.time_ns()
        background.outside_collector(lambda: runs.close(run, run.error, now))
    return original(*args, **kwargs)


def _call(original: Function, tool: Any, args: Args, kwargs: Kwargs) -> Any:
    with Timed(_claim(tool, args)):
        return original(*args, **kwargs)


async def _async_call(original: Function, tool: Any, args: Args, kwargs: Kwargs) -> Any:
    with Timed(_claim(tool, args)):
        return await original(*args, **kwargs)


def _claim(tool: Any, args: Args) -> ToolCall | None:
    return claim_by_arguments(tool.name, lambda: map(as_dict, args))
