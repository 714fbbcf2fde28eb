"""The known pitfalls of tool use, one small rule each. A finding never stops a call and holds no content."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from .. import forks
from ..engine.reports import (
    EXACT,
    INFERRED,
    UNANSWERED,
    AttemptReport,
    ObservedLoop,
    ObservedRun,
    ObservedTurn,
    RoundReport,
    Streaking,
    ToolsReport,
)
from ..faults import log_once
from ..formats.results import Status
from ..runs.rules import STALL_WINDOW, Answer
from ..telemetry import table
from ..telemetry.meter import Meter, label_text
from . import log

FIXES = {
    "forced_tool_choice": "Reset tool_choice to auto once the forced tool has its result, or the model cannot finish.",
    "stalling": "The loop repeats rounds with the same results: tell the model what to try next, or end the loop.",
    "failing": "Every call fails round after round: make the errors say what to change, or end the loop.",
    "large_result": "Page, filter or summarise this tool's result: it is paid for again on every later turn.",
    "context_high": "The prompt is over 80% of the model's window: compact the history or drop old tool results.",
    "missing_result": "Send a tool_result for every tool_use in the reply, with is_error if it could not run.",
    "unknown_result": "A tool_result names an ID that the reply did not ask for: copy tool_use_id from the block's id.",
    "cut_tool_call": "max_tokens cut the reply inside a tool call: raise max_tokens, and do not run the cut call.",
    "refusal": "The model refused: handle stop_reason 'refusal', and do not resend the same request.",
    "serial_tools": "Parallel calls ran one after another: run them together, as run_tools does.",
    "slow_tool": "This tool took over 30 s: give it a time limit, or have it return a job to poll.",
    "unflagged_error": "Set is_error on a failed result, so that the model treats it as a failure.",
    "repeated_call": "The same call keeps giving the same result: say so in the result, or list it in polling_tools.",
    "same_result": "Calls change and their results do not: tell the model that it learns nothing, or end the loop.",
    "thrash": "One tool keeps failing in new ways while others succeed: look at the run, and cap its cost or turns.",
    "repeated_request": "The same request is paid for again and again: unless you are sampling, find what resends it.",
    "heavy_tool_definitions": "Tool definitions are most of the prompt: send fewer, cache them, or use defer_loading.",
    "undescribed_tool": "Give this tool a description: it is how the model knows when to call it.",
    "uncached_prompt": "A long prompt is sent again and again uncached: add cache_control.",
    "cache_miss": "A cached prompt was paid for again: keep what comes before a cache breakpoint the same.",
}
_FIXES_BY_CAUSE = {
    "system_changed": "The cached system prompt changed: move times, IDs and names after its last cache breakpoint.",
    "tools_changed": "The tools changed: send the same ones in the same order, and add others with defer_loading.",
    "messages_changed": "A cached message was edited or dropped: only append, and trim seldom and in large steps.",
    "model_changed": "Each model and speed has its own cache: keep to one in a conversation, or use a sub-agent.",
    "settings_changed": "The cache depends on this setting: keep it the same on every turn of a conversation.",
    "expired": "The cache expired between turns: ask for the one-hour lifetime, with ttl '1h' in cache_control.",
    "not_reached": "No cache breakpoint is within 20 blocks after the cached prefix: add one in between.",
}


LARGE_RESULT_BYTES = 60_000
_HIGH_CONTEXT_SHARE = 0.8
_SLOW_SECONDS, _SERIAL_LOSS_SECONDS = 30, 0.1
_REPEATS, _SAME_RESULTS, _SAME_REQUESTS = 3, 10, 20
_STALLING_ROUNDS, _FAILING_ROUNDS = 3, 5
_THRASH_FAILURES, _THRASH_WAYS = 8, 4
_MOST_A_RUN, _MOST_FAILING, _MOST_SENDERS = 100, 64, 2000

_lock = forks.leaf_lock()


class Finding(Struct, frozen=True):
    code: str
    """Stable from release to release."""
    tool: str | None = None
    turn: int = 0
    """The run's turn at which it was first seen, from 1."""
    usd: float = 0.0
    """What it has cost the run, where that can be told."""
    seconds: float = 0.0
    cause: str | None = None
    """Of a cache miss."""
    place: str | None = None
    """Where its change was first seen to begin: a position such as `system[0]`, a tool's name, or a setting's."""

    @property
    def fix(self) -> str:
        return _FIXES_BY_CAUSE.get(self.cause or "") or FIXES[self.code]

    def to_dict(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in (*self.__struct_fields__, "fix")}


class Findings:
    """`costs.py` notes those that are about dollars."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._sender = lru_cache(_MOST_SENDERS)(lambda key: _Sender())

    def in_attempt(self, attempt: AttemptReport) -> None:
        reply = attempt.reply
        if reply is None or attempt.is_dropped:
            return
        found = []
        for name in attempt.prompt.head.toolset.undescribed:
            found.append(Finding("undescribed_tool", name))
        if reply.stop_reason == "refusal":
            found.append(Finding("refusal"))
        if reply.stop_reason == "max_tokens" and reply.ends_in_tool_use:
            found.append(Finding("cut_tool_call", reply.uses[-1].name))
        if reply.context is not None:
            lines = attempt.bills[-1].lines
            window = lines[reply.usages.index(reply.context) if len(lines) > 1 else 0].window
            if window and (share := reply.context.prompt / window):
                labels = attempt.model, attempt.run.names.agent or table.UNNAMED
                self._meter.series[table.CONTEXT_USED][labels].add(share)
                if share > _HIGH_CONTEXT_SHARE:
                    found.append(Finding("context_high"))
        if self._times_sent(attempt) == _SAME_REQUESTS:
            found.append(Finding("repeated_request"))
        if attempt.nudged is not None:
            found += _in_streaks(attempt.nudged)
        if found:
            self.note(attempt.run, found, attempt.turn)

    def in_tools(self, tools: ToolsReport) -> None:
        for ended in tools.ended:
            seconds = (ended.end - ended.start) / 1e9
            if seconds > _SLOW_SECONDS and ended.timing in (EXACT, INFERRED) and ended.outcome != UNANSWERED:
                self.note(ended.tool.run, [Finding("slow_tool", ended.tool.name, seconds=seconds)])
        if tools.round is not None and (found := self._in_round(tools.round)):
            self.note(tools.round.run, found)

    def note(self, run: ObservedRun, findings: Sequence[Finding], turn: ObservedTurn | None = None) -> None:
        """A run has each code once for each tool or cause. A repeat adds to its dollars and seconds."""
        for found in findings:
            if not (found.usd or found.seconds) and (found.code, found.tool, found.cause) in run.findings:
                continue
            found = replace(found, tool=found.tool and label_text(found.tool))
            with _lock:
                new = _merge(run.findings, found, run.turns)
                for outer in (run, *run.outer):
                    if outer.is_block:
                        _merge(outer.all_findings, found, outer.turns)
            if new is not None:
                self._announce(new, run, turn)

    def _announce(self, finding: Finding, run: ObservedRun, turn: ObservedTurn | None) -> None:
        tool = self._meter.undeclared_tool(finding.tool or "")
        self._meter.series[table.FINDINGS][finding.code, tool, run.names.agent or table.UNNAMED].add(1)
        about = f"run {log.name(run.names)!r}, turn {finding.turn}"
        if finding.tool is not None:
            about += f", tool {finding.tool!r}"
        if finding.place is not None:
            about += f", at {finding.place!r}"
        key = finding.code, finding.tool, finding.cause
        log_once(key, logging.WARNING, "Finding %s (%s): %s", finding.code, about, finding.fix)
        span = run.span or (turn.span if turn else None)
        if span is not None and span.is_recording():
            facts: dict[str, Any] = {
                f"otel_claude.finding.{k}": value for k, value in finding.to_dict().items() if value
            }
            span.add_event("otel_claude.finding", facts)

    def _times_sent(self, attempt: AttemptReport) -> int:
        """How often in a row its block, or outside one its task or thread, has paid for this very request."""
        prompt, run = attempt.prompt, attempt.run
        if len(attempt.bills) > 1 or prompt.is_partial or not prompt.length:
            return 0
        key = (id(run), run.started_at) if run.is_block else attempt.caller  # the table must not keep a run alive
        request = hash((attempt.model, prompt.head.fingerprint, prompt.transcript.digest))
        sender = self._sender(key)
        with _lock:
            if sender.request != request:
                sender.request, sender.times = request, 0
            sender.times += 1
            return sender.times

    def _in_round(self, round: RoundReport) -> list[Finding]:
        found = []
        if round.forced_again is not None:
            found.append(Finding("forced_tool_choice", round.forced_again))
        for name in round.missing:
            found.append(Finding("missing_result", name))
        intervals = []
        for answer in round.answers:
            if answer.result.size > LARGE_RESULT_BYTES:
                found.append(Finding("large_result", answer.tool))
            if answer.result.failed and answer.result.status is not Status.FLAGGED:
                found.append(Finding("unflagged_error", answer.tool))
            if answer.repeats == _REPEATS:
                found.append(Finding("repeated_call", answer.tool))
            if answer.timed is not None:
                intervals.append(answer.timed)
        if round.has_unknown_result:
            found.append(Finding("unknown_result"))
        if len(intervals) > 1 and (lost := _lost_in_series(intervals)) >= _SERIAL_LOSS_SECONDS:
            found.append(Finding("serial_tools", seconds=lost))
        if round.answers and round.loop is not None and round.streaking is not None:
            with _lock:
                found += _in_loop(round.loop, round.answers, round.streaking.streaks.repeats > 0)
            found += _in_streaks(round.streaking)
        return found


def _merge(known: dict[Hashable, Finding], found: Finding, turn: int) -> Finding | None:
    """The finding, if it is new."""
    key = found.code, found.tool, found.cause
    before = known.get(key)
    if before is None and len(known) < _MOST_A_RUN:
        return known.setdefault(key, replace(found, turn=max(1, turn)))
    if before is not None and (found.usd or found.seconds):
        known[key] = replace(before, usd=before.usd + found.usd, seconds=before.seconds + found.seconds)
    return None


def _lost_in_series(intervals: list[tuple[int, int]]) -> float:
    """The seconds that a round's calls would have saved by running together, if no two of them did."""
    if any(earlier[1] > later[0] for earlier, later in pairwise(sorted(intervals))):
        return 0
    lengths = [end - start for start, end in intervals]
    return (sum(lengths) - max(lengths)) / 1e9


def _in_streaks(streaking: Streaking) -> list[Finding]:
    streaks, limits, found = streaking.streaks, streaking.limits, []
    if streaks.repeats and _is_long(streaks.stalled, _STALLING_ROUNDS, limits.stalled_rounds):
        found.append(Finding("stalling"))
    if streaks.seems_failed >= _FAILING_ROUNDS or _is_long(streaks.failed, _FAILING_ROUNDS, limits.failed_rounds):
        found.append(Finding("failing"))
    return found


def _is_long(streak: int, usual: int, limit: int | None) -> bool:
    return streak > 0 and (streak >= usual or (limit is not None and streak >= limit - 1))


class _Sender(Struct, gc=False):
    request: int = 0
    times: int = 0


def _in_loop(loop: ObservedLoop, answers: Sequence[Answer], is_stalled: bool) -> list[Finding]:
    """Repetition that may be honest work, and so stops nothing."""
    found, results, is_excused = [], [], False
    for answer in answers:
        results.append((answer.tool, answer.result.digest))
        # A failure has its own findings, and a polling tool is expected to say the same.
        is_excused = is_excused or answer.result.failed or answer.is_polling
        if not answer.result.failed:
            loop.successes += 1
            if loop.failures:
                loop.failures.pop(answer.tool, None)
                loop.failures.pop(answer.call, None)
        elif _thrashes(loop, answer):
            found.append(Finding("thrash", answer.tool))
    results.sort()
    digest = hash(tuple(results))
    if is_excused or digest not in loop.recent:
        loop.same_results = 0
    elif not is_stalled:
        loop.same_results += 1
    loop.recent = (digest, *loop.recent[: STALL_WINDOW - 1])
    if loop.same_results == _SAME_RESULTS:
        found.append(Finding("same_result", answers[0].tool))
    return found


def _thrashes(loop: ObservedLoop, answer: Answer) -> bool:
    """A shell both edits and tests, so each call counts by itself too."""
    thrashes = False
    for key in (answer.tool, answer.call):
        earlier = loop.failures.pop(key, [])[1 - _THRASH_FAILURES :]
        failures = loop.failures[key] = [*earlier, (answer.steady, loop.successes)]
        ways, successes = map(set, zip(*failures, strict=True))
        if len(failures) == _THRASH_FAILURES and min(len(ways), len(successes)) >= _THRASH_WAYS:
            thrashes = True
    while len(loop.failures) > _MOST_FAILING:
        del loop.failures[next(iter(loop.failures))]
    return thrashes
