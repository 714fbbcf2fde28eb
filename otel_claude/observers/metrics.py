"""Turns reports into points of the metrics in `telemetry/table.py`. Costs and findings add their own."""

from __future__ import annotations

import time

from ..engine.reports import EXACT, INFERRED, UNANSWERED, AttemptReport, RunReport, StopReport, ToolsReport, TurnReport
from ..ledger.units import USD
from ..pricing import NANO
from ..telemetry import table
from ..telemetry.meter import Meter, Points, label_text
from ..telemetry.table import UNNAMED


class Metrics:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def attempt_ended(self, attempt: AttemptReport) -> None:
        names, model = attempt.run.names, attempt.model
        agent = names.agent or UNNAMED
        points: Points = [(table.ATTEMPTS, 1, (model, agent, attempt.error or ""))]
        if attempt.lowered_by is not None:
            points.append((table.LOWERED, 1, (agent, attempt.lowered_by)))
        if attempt.reply is not None:
            bill = attempt.bills[-1]
            for line in bill.lines:
                usage, labels = line.usage, ("chat", attempt.endpoint.provider, model, line.model, "unknown")
                points.append(
                    (table.COST, line.nano / NANO, (model, line.model, agent, names.tenant or "", line.basis))
                )
                if usage.prompt:
                    points.append((table.INPUT_TOKENS, usage.prompt, labels))
                if usage.output:
                    points.append((table.OUTPUT_TOKENS, usage.output, labels))
                if usage.cache_read:
                    points.append((table.CACHE_READ_TOKENS, usage.cache_read, labels))
                if usage.cache_write:
                    points.append((table.CACHE_WRITE_TOKENS, usage.cache_write, labels))
            if attempt.reply.reasoning:
                points.append((table.REASONING_TOKENS, attempt.reply.reasoning, labels))
            if attempt.is_dropped:
                points += [(table.REPEATS, 1, (agent,)), (table.REPEAT_COST, bill.nano / NANO, (agent,))]
            if names.tenant:
                self._meter.spenders.add(names.tenant, bill.nano)
        self._meter.add(points)

    def turn_ended(self, turn: TurnReport) -> None:
        points: Points = []
        if turn.waited:
            points.append((table.HOLD_WAIT, turn.waited, (turn.run.names.agent or UNNAMED,)))
        if turn.model is not None:
            labels = ("chat", turn.provider, turn.model, turn.reply.model if turn.reply else "")
            with_error = (*labels, turn.error or "")
            seconds = max(0, (turn.ended_at - turn.started_at) / 1e9 - turn.waited)
            points.append((table.CALL_DURATION, seconds, with_error))
            if turn.first_content_at is not None:
                seconds = max(0, (turn.first_content_at - turn.started_at) / 1e9 - turn.waited)
                points.append((table.FIRST_CHUNK, seconds, labels))
            tokens = 0
            for bill in turn.bills:
                tokens += bill.input
            if tokens:
                points.append((table.CALL_INPUT, tokens, with_error))
        self._meter.add(points, turn.turn.span)

    def tools_ended(self, tools: ToolsReport) -> None:
        meter = self._meter
        points: Points = []
        for ended in tools.ended:
            tool, agent = ended.tool, ended.tool.run.names.agent or UNNAMED
            name = tool.name if tool.is_declared else meter.undeclared_tool(tool.name)
            points.append((table.TOOL_CALLS, 1, (name, agent, ended.outcome)))
            if ended.timing in (EXACT, INFERRED) and ended.outcome != UNANSWERED:
                labels = (name, "function", agent, ended.error or "", ended.timing)
                meter.add(
                    [(table.TOOL_DURATION, (ended.end - ended.start) / 1e9, labels)], ended.call.span or tool.run.span
                )
        if tools.round is not None:
            agent = tools.round.run.names.agent or UNNAMED
            for answer in tools.round.answers:
                name = answer.tool if answer.is_declared else meter.undeclared_tool(answer.tool)
                points.append((table.RESULT_BYTES, answer.result.size, (name, agent)))
                points.append((table.LARGEST_RESULT, answer.result.size, (name, agent)))
        meter.add(points)

    def run_ended(self, totals: RunReport) -> None:
        run = totals.run
        if totals.endings == 1 and (run.is_block or totals.has_tools):
            agent, seconds = run.names.agent or UNNAMED, max(0, totals.active_at - run.started_at) / 1e9
            points: Points = [
                (table.RUN_DURATION, seconds, (agent, totals.error or "")),
                (table.RUN_TURNS, totals.turns, (agent,)),
                (table.RUN_TOOL_CALLS, totals.tool_calls, (agent,)),
                (table.RUN_COST, totals.spent[USD] / NANO, (agent,)),
            ]
            self._meter.add(points, run.span)

    def stopped(self, report: StopReport) -> None:
        agent, budget = report.run.names.agent or UNNAMED, label_text(report.stop.budget or "")
        labels = (report.stop.reason, report.action, agent, budget)
        self._meter.add([(table.STOPS, 1, labels), (table.LAST_STOP, time.time(), labels)])
