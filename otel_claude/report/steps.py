"""A run's turns, tool calls, charges, stops and inner runs in order, as the rows of a timeline."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from msgspec import Struct

from ..engine.reports import EXACT, FAILED, INFERRED, UNANSWERED
from .families import Family
from .record import RunEntry, TurnEntry


class Step(Struct):
    kind: str
    """`run`, `turn`, `tool`, `charge`, `stop`, or `gap` for steps that are left out."""
    depth: int
    start: float
    """Unix time."""
    name: str | None = None
    seconds: float | None = None
    usd: float | None = None
    remark: str | None = None
    problem: str | None = None
    number: int | None = None
    turn: TurnEntry | None = None

    @property
    def title(self) -> str:
        return self.kind if self.number is None else f"turn {self.number}"


def steps(family: Family, most: int) -> list[Step]:
    """Of more than `most`, the first and last stay, with the costliest, the slowest and those that went wrong."""
    ids, inside = {run.id for run in family}, defaultdict[str | None, list[RunEntry]](list)
    for run in family:
        inside[run.parent if run.parent in ids else None].append(run)

    def walk(run: RunEntry, depth: int) -> Iterator[Step]:
        remark = "open" if run.open else None
        yield Step("run", depth, run.start, run.agent, run.seconds, run.usd, remark, run.ending)
        turns, parts = 0, list[Step | RunEntry]((*_own_steps(run, depth + 1), *inside[run.id]))
        for part in sorted(parts, key=lambda part: part.start):
            if isinstance(part, RunEntry):
                yield from walk(part, depth + 1)
                continue
            if part.number is not None:
                part.number = turns + 1
                turns += part.kind == "turn"
            yield part

    every = [step for run in inside[None] for step in walk(run, 0)]
    if len(every) <= most:
        return every
    places, few = range(len(every)), most // 5
    kept = {*places[:few], *places[-few:]}
    kept.update(heapq.nlargest(few, places, key=lambda n: every[n].usd or 0))
    kept.update(heapq.nlargest(few // 2, places, key=lambda n: every[n].seconds or 0))
    kept.update(heapq.nlargest(few // 2, places, key=lambda n: (every[n].kind == "stop", bool(every[n].problem))))
    rows: list[Step] = []
    for is_kept, group in groupby(places, kept.__contains__):
        some = [every[n] for n in group]
        rows += some if is_kept or len(some) == 1 else [_gap(some)]
    return rows


def _own_steps(run: RunEntry, depth: int) -> Iterator[Step]:
    """A turn's number is 0 until they are in order."""
    for tool in run.tools:
        step = Step("tool", depth, run.start + tool.at, tool.name, tool.seconds)
        if tool.outcome == FAILED:
            step.problem = "failed"
        if tool.outcome == UNANSWERED:
            step.remark = UNANSWERED
        elif tool.timing not in (EXACT, INFERRED):
            step.remark = tool.timing
        yield step
    for turn in run.turns:
        name = " + ".join(one.model for one in turn.served) or turn.model
        yield Step("turn", depth, run.start + turn.at, name, turn.seconds, turn.usd, None, turn.error, 0, turn)
    for charge in run.charges:
        yield Step("charge", depth, run.start + charge.at, charge.what, usd=charge.usd)
    for stop in run.stops:
        step = Step("stop", depth, run.start + stop.at, problem=f"by {stop.reason}")
        if stop.refused:
            step.number, step.problem = 0, f"refused by {stop.reason}"
        yield step


def _gap(some: list[Step]) -> Step:
    usd = sum(step.usd or 0 for step in some if step.kind != "run")
    return Step("gap", some[0].depth, some[0].start, usd=usd, remark=f"of {len(some):,} steps")
