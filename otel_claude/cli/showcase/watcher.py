"""Adds up the spans as they end, as a backend would. All that the demo shows is read from here."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from ...engine.reports import FAILED, OK
from ...report.tools import ToolTally
from ...telemetry import table

COST, RUN_COST, TENANT = "otel_claude.cost.usd", "otel_claude.run.cost.usd", "otel_claude.tenant"
LOST_TO_MISSES, _BY_SOURCE = "otel_claude.run.cost.cache_miss.usd", "otel_claude.run.cost.by_source."


@dataclass
class Spend:
    turns: int = 0
    input: int = 0
    cache_read: int = 0
    output: int = 0
    usd: float = 0


def facts(span: ReadableSpan) -> dict[str, Any]:
    return dict(span.attributes or {})


def events(span: ReadableSpan, kind: str) -> list[dict[str, Any]]:
    """The attributes of each `otel_claude.{kind}` event, by their last word."""
    return [
        {key.rpartition(".")[2]: value for key, value in (event.attributes or {}).items()}
        for event in span.events
        if event.name == f"otel_claude.{kind}"
    ]


def seconds(span: ReadableSpan) -> float:
    return ((span.end_time or 0) - (span.start_time or 0)) / 1e9


class Watcher(SpanProcessor):
    def __init__(self) -> None:
        self.runs = 0
        self.tools = ToolTally()
        self.spend: defaultdict[tuple[str, str], Spend] = defaultdict(Spend)
        """By agent and model."""
        self.costs: defaultdict[str, float] = defaultdict(float)
        """By source."""
        self.stops: Counter[tuple[str, str, str]] = Counter()
        """By reason, action and agent."""
        self._kept: list[ReadableSpan] | None = []
        self._lock = threading.Lock()

    def take_spans(self) -> list[ReadableSpan]:
        """Those so far. From now on only the totals are kept."""
        kept, self._kept = self._kept, None
        return kept or []

    def on_end(self, span: ReadableSpan) -> None:
        known = facts(span)
        operation, agent = known.get(table.OPERATION), known.get(table.AGENT, table.UNNAMED)
        with self._lock:
            if self._kept is not None:
                self._kept.append(span)
            if operation == "invoke_agent":
                self.runs += 1
                for name, usd in known.items():
                    if name.startswith(_BY_SOURCE) and span.parent is None:  # a run's include its children's
                        self.costs[name.removeprefix(_BY_SOURCE)] += usd
                self.stops.update((stop["reason"], stop["action"], agent) for stop in events(span, "stop"))
            elif operation == "execute_tool":
                outcome = FAILED if table.ERROR in known else known.get("otel_claude.tool.outcome", OK)
                self.tools.add(known[table.TOOL], outcome, known[table.TIMING], seconds(span))
            elif COST in known:
                spend = self.spend[agent, known[table.REQUEST_MODEL]]
                spend.turns += 1
                spend.usd += known[COST]
                spend.input += known.get("gen_ai.usage.input_tokens", 0)
                spend.cache_read += known.get("gen_ai.usage.cache_read.input_tokens", 0)
                spend.output += known.get("gen_ai.usage.output_tokens", 0)
