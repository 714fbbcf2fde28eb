"""Adds runs up into the report, whose fields are also the output of `--json`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from math import inf
from operator import is_

from msgspec import Struct

from .distribution import Distribution
from .families import Family, select, trees
from .findings import FindingRow, FindingTally
from .periods import PeriodTally, SpendOverTime
from .ranking import Ranking
from .reader import Damage
from .record import NANO_DIGITS, RunEntry
from .spend import Spend, SpendTally, ranked, ranked_dollars
from .suggestions import Needs, Suggestion
from .tools import ToolRow, ToolTally
from .what_if import WhatIf, WhatIfResult


class RunRow(Struct):
    id: str
    trace_id: str | None
    agent: str | None
    tenant: str | None
    session: str | None
    labels: dict[str, str]
    started: datetime
    last_active: datetime
    seconds: float
    turns: int
    usd: float
    """The runs inside it included."""
    open: bool
    stopped_by: str | None
    error: str | None
    """What it failed with."""


class Report(Struct, kw_only=True):
    runs: int
    open_runs: int
    failed_runs: int
    turns: int
    tool_calls: int
    input_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    output_tokens: int
    usd: float
    usd_by_basis: dict[str, float]
    usd_by_source: dict[str, float]
    charges: dict[str, float]
    """The part of `fees` that `charge()` added, by what it was for."""
    p50_run_usd: float | None
    p99_run_usd: float | None
    """Of the outermost runs, each with the runs inside it."""
    first_run: datetime | None
    last_run: datetime | None
    over_time: SpendOverTime
    agents: list[Spend]
    tenants: list[Spend]
    labels: dict[str, list[Spend]]
    models: list[Spend]
    tools: list[ToolRow]
    costliest: list[RunRow]
    errors: dict[str, int]
    stops: dict[str, int]
    """Runs, by what they failed with, and by what stopped them."""
    failed: list[RunRow]
    stopped: list[RunRow]
    open: list[RunRow]
    findings: list[FindingRow]
    suggestions: list[Suggestion]
    what_if: list[WhatIfResult]
    skipped: list[Damage]


class RunList:
    """Counts runs by their kind of ending, and keeps the costliest."""

    def __init__(self, top: int) -> None:
        self.counts, self._top, self._ranking = Counter[str](), top, Ranking[tuple[RunEntry, Family]](top)
        self._leaders: dict[str, tuple[RunEntry, Family]] = {}

    def add(self, run: RunEntry, family: Family, kind: str = "") -> None:
        self.counts[kind] += 1
        self._ranking.add(run.usd, (run, family))
        if kind not in self._leaders or run.usd > self._leaders[kind][0].usd:
            self._leaders[kind] = run, family

    def best(self, most: int | None = None) -> list[Family]:
        """Each with the runs inside it. Every kind has a place, however cheap its runs."""
        leaders = [self._leaders[kind] for kind, _ in self.counts.most_common(self._top)]
        distinct = list({run.id: (run, family) for run, family in leaders + self._ranking.best()}.values())
        chosen = sorted(distinct[: self._top][:most], key=lambda one: -one[0].usd)
        return [select(family, partial(is_, run)) for run, family in chosen]


class Summary:
    def __init__(self, top: int, what_ifs: Sequence[WhatIf] = ()) -> None:
        self.top, self._what_ifs = top, what_ifs
        self.damage: list[Damage] = []
        self._spend, self._periods, self._findings = SpendTally(), PeriodTally(), FindingTally()
        self._tools, self._needs, self._run_costs = ToolTally(), Needs(), Distribution()
        self.costliest, self.failed, self.stopped, self.open = (RunList(top) for _ in range(4))
        self._first, self._last = inf, -inf

    def add(self, family: Family) -> None:
        for run in family:
            for tally in (self._spend, self._periods, self._findings, self._needs):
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
            self._first, self._last = min(self._first, run.start), max(self._last, run.start)
        for tree in trees(family):
            self._run_costs.add(tree[0].usd)
        for what_if in self._what_ifs:
            what_if.add(family)

    def report(self) -> Report:
        spend, total = self._spend, self._spend.total()
        sources = ranked_dollars(spend.sources)
        tools = self._tools.rows(sources)
        return Report(
            runs=total.runs,
            open_runs=self.open.counts.total(),
            failed_runs=self.failed.counts.total(),
            turns=total.turns,
            tool_calls=sum(tool.calls for tool in tools),
            input_tokens=total.input_tokens,
            cache_read_tokens=total.cache_read_tokens,
            cache_write_tokens=total.cache_write_tokens,
            output_tokens=total.output_tokens,
            usd=round(total.usd, NANO_DIGITS),
            usd_by_basis=ranked_dollars(spend.bases),
            usd_by_source=sources,
            charges=ranked_dollars(spend.charges),
            p50_run_usd=self._run_costs.percentile(50),
            p99_run_usd=self._run_costs.percentile(99),
            first_run=datetime.fromtimestamp(self._first, UTC) if total.runs else None,
            last_run=datetime.fromtimestamp(self._last, UTC) if total.runs else None,
            over_time=self._periods.result(),
            agents=ranked(spend.agents),
            tenants=ranked(spend.tenants),
            labels={label: ranked(spend.labels[label]) for label in sorted(spend.labels)},
            models=ranked(spend.models),
            tools=tools,
            costliest=_rows(self.costliest),
            errors=dict(self.failed.counts.most_common()),
            stops=dict(self.stopped.counts.most_common()),
            failed=_rows(self.failed),
            stopped=_rows(self.stopped),
            open=_rows(self.open),
            findings=self._findings.rows(),
            suggestions=self._needs.suggestions(),
            what_if=[what_if.result() for what_if in self._what_ifs],
            skipped=self.damage,
        )


def _rows(runs: RunList) -> list[RunRow]:
    return [
        RunRow(
            id=run.id,
            trace_id=run.trace_id,
            agent=run.agent,
            tenant=run.tenant,
            session=run.session,
            labels=run.labels,
            started=datetime.fromtimestamp(run.start, UTC),
            last_active=datetime.fromtimestamp(run.last_active, UTC),
            seconds=run.seconds,
            turns=len(run.turns),
            usd=run.usd,
            open=run.open,
            stopped_by=run.stopped_by,
            error=run.failure,
        )
        for run, *_ in runs.best()
    ]
