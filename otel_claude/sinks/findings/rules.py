"""The rules that need no memory of their own. Each function looks at one moment of a loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...formats.prompt import LIKELY_BYTES, Toolset
from ...formats.reply import Reply
from ...formats.results import Result, Status
from ...pricing.cost import Bill
from ...pricing.rates import ModelRates
from ...runs.limits import Limits
from ...runs.rules import Streaks
from .finding import Finding

LARGE_RESULT_TOKENS = 20_000
HIGH_CONTEXT_SHARE = 0.8
SLOW_SECONDS = 30
SERIAL_LOSS_SECONDS = 0.1
REPEATS = 3
STALLING_ROUNDS, FAILING_ROUNDS = 3, 5
HEAVY_TOOLS_TOKENS, HEAVY_TOOLS_SHARE = 10_000, 0.5


def in_result(tool: str, result: Result, repeats: int) -> list[Finding]:
    found = []
    if result.size > LARGE_RESULT_TOKENS * LIKELY_BYTES:
        found.append(Finding("large_result", tool))
    if result.status in (Status.UNFLAGGED, Status.INFERRED):
        found.append(Finding("unflagged_error", tool))
    if repeats == REPEATS:
        found.append(Finding("repeated_call", tool))
    return found


def context_rates(reply: Reply, bill: Bill) -> ModelRates | None:
    """Those of the model whose prompt the next turn builds on."""
    if reply.context is None:
        return None
    return bill.lines[reply.usages.index(reply.context) if len(bill.lines) > 1 else 0].rates


def context_share(reply: Reply, bill: Bill) -> float:
    rates = context_rates(reply, bill)
    return reply.context.prompt / rates.window if reply.context and rates and rates.window else 0


def in_schedule(intervals: Sequence[tuple[int, int]]) -> Iterator[Finding]:
    """`intervals` are the exact start and end of a round's calls, in nanoseconds."""
    ordered = sorted(intervals)
    if all(ordered[at][1] <= ordered[at + 1][0] for at in range(len(ordered) - 1)):
        lengths = [end - start for start, end in ordered]
        lost = (sum(lengths) - max(lengths)) / 1e9
        if lost >= SERIAL_LOSS_SECONDS:
            yield Finding("serial_tools", seconds=lost)


def in_streaks(streaks: Streaks, limits: Limits) -> Iterator[Finding]:
    for code, streak, usual, limit in (
        ("stalling", streaks.stalled, STALLING_ROUNDS, limits.stalled_rounds),
        ("failing", streaks.failed, FAILING_ROUNDS, limits.failed_rounds),
        ("failing", streaks.seems_failed, FAILING_ROUNDS, None),
    ):
        if streak and (streak >= usual or (limit is not None and streak >= limit - 1)):
            yield Finding(code)


def in_tool_choice(forced_before: str | None, forced_now: str | None) -> Iterator[Finding]:
    if forced_now is not None and forced_now == forced_before:
        yield Finding("forced_tool_choice", forced_now)


def in_reply(reply: Reply, context_share: float, toolset: Toolset) -> list[Finding]:
    found = [Finding("undescribed_tool", name) for name in toolset.undescribed] if toolset.undescribed else []
    if reply.stop_reason == "refusal":
        found.append(Finding("refusal"))
    if reply.stop_reason == "max_tokens" and reply.ends_in_tool_use:
        found.append(Finding("cut_tool_call", reply.uses[-1].name))
    if context_share > HIGH_CONTEXT_SHARE:
        found.append(Finding("context_high"))
    return found


def has_heavy_definitions(reply: Reply, toolset: Toolset) -> bool:
    tokens, context = toolset.size // LIKELY_BYTES, reply.context
    return tokens >= HEAVY_TOOLS_TOKENS and context is not None and tokens > HEAVY_TOOLS_SHARE * context.prompt
