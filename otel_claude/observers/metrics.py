"""Turns reports into points of the metrics in `telemetry/table.py`. Costs and findings add their own."""

from __future__ import annotations

import time

from ..engine.reports import EXACT, INFERRED, UNANSWERED, AttemptReport, RunReport, StopReport, ToolsReport, TurnReport
from ..ledger.units import USD
from ..pricing import NANO
from ..telemetry import table
from ..telemetry.meter import Meter, label_text
from ..telemetry.table import UNNAMED


class Metrics:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def attempt_ended(self, attempt: AttemptReport) -> None:
        series, names, model = self._meter.series, attempt.run.names, attempt.model
        agent = names.agent or UNNAMED
        series[table.ATTEMPTS][model, agent, attempt.error or ""].add(1)
        if attempt.lowered_by is not None:
            series[table.LOWERED][agent, attempt.lowered_by].add(1)
        if attempt.reply is None:
            return
        bill = attempt.bills[-1]
        for line in bill.lines:
            series[table.COST][model, line.model, agent, names.tenant or "", line.basis].add(line.nano / NANO)
            usage, labels = line.usage, ("chat", attempt.endpoint.provider, model, line.model, "unknown")
            if usage.prompt:
                series[table.INPUT_TOKENS][labels].add(usage.prompt)
            if usage.output:
                series[table.OUTPUT_TOKENS][labels].add(usage.output)
            if usage.cache_read:
                series[table.CACHE_READ_TOKENS][labels].add(usage.cache_read)
            if usage.cache_write:
                series[table.CACHE_WRITE_TOKENS][labels].add(usage.cache_write)
        if attempt.reply.reasoning:
            series[table.REASONING_TOKENS][labels].add(attempt.reply.reasoning)
        if attempt.is_dropped:
            series[table.REPEATS][(agent,)].add(1)
            series[table.REPEAT_COST][(agent,)].add(bill.nano / NANO)
        if names.tenant:
            self._meter.spenders.add(names.tenant, bill.nano)

    def turn_ended(self, turn: TurnReport) -> None:
        series, span = self._meter.series, turn.turn.span
        if turn.waited:
            series[table.HOLD_WAIT][(turn.run.names.agent or UNNAMED,)].add(turn.waited, span)
        if turn.model is None:
            return
        labels = ("chat", turn.provider, turn.model, turn.reply.model if turn.reply else "", turn.error or "")
        seconds = (turn.ended_at - turn.started_at) / 1e9 - turn.waited
        series[table.CALL_DURATION][labels].add(max(0, seconds), span)
        if turn.first_content_at is not None:
            seconds = (turn.first_content_at - turn.started_at) / 1e9 - turn.waited
            series[table.FIRST_CHUNK][labels[:-1]].add(max(0, seconds), span)
        tokens = 0
        for bill in turn.bills:
            tokens += bill.input
        if tokens:
            series[table.CALL_INPUT][labels].add(tokens, span)

    def tools_ended(self, tools: ToolsReport) -> None:
        meter, series = self._meter, self._meter.series
        for ended in tools.ended:
            tool, agent = ended.tool, ended.tool.run.names.agent or UNNAMED
            name = tool.name if tool.is_declared else meter.undeclared_tool(tool.name)
            series[table.TOOL_CALLS][name, agent, ended.outcome].add(1)
            if ended.timing in (EXACT, INFERRED) and ended.outcome != UNANSWERED:
                duration = series[table.TOOL_DURATION][name, "function", agent, ended.error or "", ended.timing]
                duration.add((ended.end - ended.start) / 1e9, ended.call.span or tool.run.span)
        if tools.round is not None:
            agent = tools.round.run.names.agent or UNNAMED
            for answer in tools.round.answers:
                labels = answer.tool if answer.is_declared else meter.undeclared_tool(answer.tool), agent
                series[table.RESULT_BYTES][labels].add(answer.result.size)
                series[table.LARGEST_RESULT][labels].add(answer.result.size)

    def run_ended(self, totals: RunReport) -> None:
        run, series = totals.run, self._meter.series
        if totals.endings == 1 and (run.is_block or totals.has_tools):
            agent, seconds = run.names.agent or UNNAMED, max(0, totals.active_at - run.started_at) / 1e9
            series[table.RUN_DURATION][agent, totals.error or ""].add(seconds, run.span)
            series[table.RUN_TURNS][(agent,)].add(totals.turns, run.span)
            series[table.RUN_TOOL_CALLS][(agent,)].add(totals.tool_calls, run.span)
            series[table.RUN_COST][(agent,)].add(totals.spent[USD] / NANO, run.span)

    def stopped(self, report: StopReport) -> None:
        agent, budget = report.run.names.agent or UNNAMED, label_text(report.stop.budget or "")
        labels = (report.stop.reason, report.action, agent, budget)
        self._meter.series[table.STOPS][labels].add(1)
        self._meter.series[table.LAST_STOP][labels].add(time.time())
