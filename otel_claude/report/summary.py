"""Adds runs up into the report."""

from __future__ import annotations

from bisect import insort
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cached_property, partial
from math import inf
from operator import is_

from .distribution import Distribution
from .families import Family, select, trees
from .findings import FindingTally
from .reader import Damage
from .record import NANO_DIGITS, RunEntry
from .spend import PeriodTally, SpendTally, ranked, ranked_dollars
from .suggestions import Needs
from .tools import ToolRow, ToolTally
from .what_if import WhatIf


class RunList:
    """Counts runs by their kind of ending, and keeps the costliest."""

    def __init__(self, top: int) -> None:
        self.counts, self._top = Counter[str](), top
        self._costliest: list[tuple[RunEntry, Family]] = []
        self._leaders: dict[str, tuple[RunEntry, Family]] = {}

    def __len__(self) -> int:
        return self.counts.total()

    def add(self, run: RunEntry, family: Family, kind: str = "") -> None:
        self.counts[kind] += 1
        insort(self._costliest, (run, family), key=lambda one: -one[0].usd)
        del self._costliest[self._top :]
        if kind not in self._leaders or run.usd > self._leaders[kind][0].usd:
            self._leaders[kind] = run, family

    def best(self, most: int | None = None) -> list[Family]:
        """Each with the runs inside it. Every kind has a place, however cheap its runs."""
        leaders = [self._leaders[kind] for kind, _ in self.counts.most_common(self._top)]
        distinct = list({run.id: (run, family) for run, family in leaders + self._costliest}.values())
        chosen = sorted(distinct[: self._top][:most], key=lambda one: -one[0].usd)
        return [select(family, partial(is_, run)) for run, family in chosen]


class Report:
    """Add every family before reading it."""

    def __init__(self, top: int, what_ifs: Sequence[WhatIf] = ()) -> None:
        self.top, self.what_ifs = top, what_ifs
        self.skipped: list[Damage] = []
        self.spend, self.periods, self.findings, self.needs = SpendTally(), PeriodTally(), FindingTally(), Needs()
        self.total, self._tools = self.spend.total, ToolTally()
        self.run_costs = Distribution()
        """Of the outermost runs, each with the runs inside it."""
        self.costliest, self.failed, self.stopped, self.open = (RunList(top) for _ in range(4))
        self.first_start, self.last_start = inf, -inf

    def add(self, family: Family) -> None:
        for run in family:
            for tally in (self.spend, self.periods, self.findings, self.needs):
                tally.add(run)
            for tool in run.tools:
                self._tools.add(tool.name, tool.outcome, tool.timing, tool.seconds)
            self.costliest.add(run, family)
            if failure := run.failure:
                self.failed.add(run, family, failure)
            if run.stopped_by is not None:
                self.stopped.add(run, family, run.stopped_by)
            if run.open:
                self.open.add(run, family)
            self.first_start, self.last_start = min(self.first_start, run.start), max(self.last_start, run.start)
        for tree in trees(family):
            self.run_costs.add(tree[0].usd)
        for what_if in self.what_ifs:
            what_if.add(family, self.top)

    @cached_property
    def sources(self) -> dict[str, float]:
        return ranked_dollars(self.spend.sources)

    @cached_property
    def charges(self) -> dict[str, float]:
        """The part of `fees` that `charge()` added, by what it was for."""
        return ranked_dollars(self.spend.charges)

    @cached_property
    def tools(self) -> list[ToolRow]:
        return self._tools.rows(self.sources)

    @property
    def tool_calls(self) -> int:
        return sum(tool.calls for tool in self.tools)

    def as_json(self) -> dict[str, object]:
        spend, total = self.spend, self.total
        return {
            "runs": total.runs,
            "open_runs": len(self.open),
            "failed_runs": len(self.failed),
            "turns": total.turns,
            "tool_calls": self.tool_calls,
            "input_tokens": total.input_tokens,
            "cache_read_tokens": total.cache_read_tokens,
            "cache_write_tokens": total.cache_write_tokens,
            "output_tokens": total.output_tokens,
            "usd": round(total.usd, NANO_DIGITS),
            "usd_by_basis": ranked_dollars(spend.bases),
            "usd_by_source": self.sources,
            "charges": self.charges,
            "p50_run_usd": self.run_costs.percentile(50),
            "p99_run_usd": self.run_costs.percentile(99),
            "first_run": utc(self.first_start) if total.runs else None,
            "last_run": utc(self.last_start) if total.runs else None,
            "over_time": self.periods.result(),
            "agents": ranked(spend.agents),
            "tenants": ranked(spend.tenants),
            "labels": {label: ranked(spend.labels[label]) for label in sorted(spend.labels)},
            "models": ranked(spend.models),
            "tools": self.tools,
            "costliest": _rows(self.costliest),
            "errors": dict(self.failed.counts.most_common()),
            "stops": dict(self.stopped.counts.most_common()),
            "failed": _rows(self.failed),
            "stopped": _rows(self.stopped),
            "open": _rows(self.open),
            "findings": self.findings.rows(),
            "suggestions": self.needs.suggestions(),
            "what_if": self.what_ifs,
            "skipped": self.skipped,
        }


def utc(unix_time: float) -> datetime:
    return datetime.fromtimestamp(unix_time, UTC)


def _rows(runs: RunList) -> list[dict[str, object]]:
    return [
        {
            "id": run.id,
            "trace_id": run.trace_id,
            "agent": run.agent,
            "tenant": run.tenant,
            "session": run.session,
            "labels": run.labels,
            "started": utc(run.start),
            "last_active": utc(run.last_active),
            "seconds": run.seconds,
            "turns": len(run.turns),
            "usd": run.usd,
            "open": run.open,
            "stopped_by": run.stopped_by,
            "error": run.failure,
        }
        for run, *_ in runs.best()
    ]
