"""Turns events into points of the metrics in `telemetry/table.py`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from ..engine import events
from ..engine.events import EXACT, INFERRED, UNANSWERED, WARN
from ..ledger.units import USD
from ..pricing import NANO
from ..runs.state import RunState, ToolCall
from ..telemetry import table
from ..telemetry.meter import Meter, label_text
from . import spans
from .findings.rules import context_share
from .once import is_first_stop

if TYPE_CHECKING:
    from .findings.finding import Found


def agent_label(run: RunState) -> str:
    return run.name or table.UNNAMED


class MetricSink:
    def __init__(self, meter: Meter) -> None:
        self._meter, self._add = meter, meter.add

    def attempt_sent(self, event: events.AttemptSent) -> None:
        if event.lowered_by is not None:
            self._add(table.LOWERED, 1, (agent_label(event.turn.run), event.lowered_by))

    def attempt_failed(self, event: events.AttemptFailed) -> None:
        self._add(table.ATTEMPTS, 1, (event.request.model, agent_label(event.turn.run), event.error or ""))

    def attempt_settled(self, event: events.AttemptSettled) -> None:
        turn, model, add = event.turn, event.request.model, self._add
        agent, tenant = agent_label(turn.run), turn.run.tenant or ""
        add(table.ATTEMPTS, 1, (model, agent, event.error or ""))
        if tenant:
            self._meter.route.spenders.add(tenant, event.bill.nano)
        for line in event.bill.lines:
            usage, labels = line.usage, ("chat", turn.endpoint.provider, model, line.model, "unknown")
            add(table.COST, line.nano / NANO, (model, line.model, agent, tenant, line.basis))
            if usage.prompt:
                add(table.INPUT_TOKENS, usage.prompt, labels)
            if usage.output:
                add(table.OUTPUT_TOKENS, usage.output, labels)
            if usage.cache_read:
                add(table.CACHE_READ_TOKENS, usage.cache_read, labels)
            if usage.cache_write:
                add(table.CACHE_WRITE_TOKENS, usage.cache_write, labels)
        if event.reply.reasoning:
            add(table.REASONING_TOKENS, event.reply.reasoning, labels)
        if share := context_share(event.reply, event.bill):
            add(table.CONTEXT_USED, share, (model, agent))
        if event.is_dropped:
            add(table.REPEATS, 1, (agent,))
            add(table.REPEAT_COST, event.bill.nano / NANO, (agent,))

    def turn_ended(self, event: events.TurnEnded) -> None:
        turn, add = event.turn, self._add
        span = spans.of_turn(turn)
        if turn.waited:
            add(table.HOLD_WAIT, turn.waited, (agent_label(turn.run),), span)
        if not turn.attempts or turn.request is None:
            return
        labels = ("chat", turn.endpoint.provider, turn.request.model, turn.reply.model if turn.reply else "")
        with_error = (*labels, turn.error or "")
        add(table.CALL_DURATION, turn.seconds_to(event.at) or 0, with_error, span)
        if (first_content := turn.seconds_to(turn.first_content_at)) is not None:
            add(table.FIRST_CHUNK, first_content, labels, span)
        if tokens := turn.bills[0].input if len(turn.bills) == 1 else sum(bill.input for bill in turn.bills):
            add(table.CALL_INPUT, tokens, with_error, span)

    def tool_ended(self, event: events.ToolEnded) -> None:
        call, timing = event.call, event.timing
        run = call.round.loop.run
        name, agent = self._tool_label(call), agent_label(run)
        self._add(table.TOOL_CALLS, 1, (name, agent, event.outcome))
        if timing in (EXACT, INFERRED) and event.outcome != UNANSWERED:
            labels, span = (name, "function", agent, event.error or "", timing), spans.of_tool(call)
            self._add(table.TOOL_DURATION, (event.end - event.start) / 1e9, labels, span or spans.of_run(run))

    def round_answered(self, event: events.RoundAnswered) -> None:
        agent = agent_label(event.turn.run)
        for answer in event.answers:
            labels = self._tool_label(answer.call), agent
            self._add(table.RESULT_BYTES, answer.result.size, labels)
            self._add(table.LARGEST_RESULT, answer.result.size, labels)

    def run_ended(self, event: events.RunEnded) -> None:
        run, add = event.run, self._add
        if event.is_first and (run.is_block or run.has_tools):
            span, agent = spans.of_run(run), agent_label(run)
            add(table.RUN_DURATION, run.seconds, (agent, run.error or ""), span)
            add(table.RUN_TURNS, run.turns, (agent,), span)
            add(table.RUN_TOOL_CALLS, run.tool_calls, (agent,), span)
            add(table.RUN_COST, run.spent[USD] / NANO, (agent,), span)

    def stopped(self, event: events.Stopped) -> None:
        if event.action != WARN or is_first_stop(self, event):
            labels = (event.stop.reason, event.action, agent_label(event.turn.run), label_text(event.stop.budget or ""))
            self._add(table.STOPS, 1, labels)
            self._add(table.LAST_STOP, time.time(), labels)

    def found(self, event: Found) -> None:
        tool = self._meter.undeclared_tool(event.finding.tool or "")
        self._add(table.FINDINGS, 1, (event.finding.code, tool, agent_label(event.run)))

    def _tool_label(self, call: ToolCall) -> str:
        return call.name if call.declared else self._meter.undeclared_tool(call.name)
