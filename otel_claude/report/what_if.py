"""What a set of limits would have stopped and saved: a record's turns, played past the guard's own rules in its order.

A stop takes away the turns that it would stick to: the rest of that loop, or of that run and the runs inside it.
Other turns are taken to go on as recorded, as they do where the application catches the exception.
"""

from __future__ import annotations

import ast
import dataclasses
from bisect import bisect_left, insort
from collections import Counter
from operator import itemgetter

from msgspec import Struct

from ..engine.reports import SERVER
from ..ledger import units
from ..ledger.units import TOKENS, UNITS, USD
from ..pricing import NANO
from ..runs import rules
from ..runs.limits import Limits
from .families import Family
from .record import NANO_DIGITS, RunEntry, TurnEntry

_LONGEST_TEXT = 1000
_NOT_REPLAYED = ("polling_tools", "on_limit")
_FIELDS = [field.name for field in dataclasses.fields(Limits) if field.name not in _NOT_REPLAYED]


class StoppedRun(Struct):
    id: str
    agent: str | None
    tenant: str | None
    reason: str
    turns_refused: int
    saved_usd: float


class WhatIf(Struct, dict=True):
    """Its fields are also the output of `--json`."""

    limits: str
    """As `parse_limits` takes them, or else it raises `ValueError`."""
    runs_stopped: int = 0
    ended_well: int = 0
    """Those of them that in fact ended with no stop and no error."""
    turns_refused: int = 0
    saved_usd: float = 0.0
    stops: dict[str, int] = {}
    """By reason. Each of a run's loops can have a stop of its own."""
    largest: list[StoppedRun] = []

    def __post_init__(self) -> None:
        self.limits, self._parsed = parse_limits(self.limits)

    def replay(self, family: Family) -> list[ReplayedStop]:
        return _Replay(family, self._parsed).stops

    def add(self, family: Family, top: int) -> None:
        by_run: dict[str, list[ReplayedStop]] = {}
        for stop in self.replay(family):
            self.stops[stop.reason] = self.stops.get(stop.reason, 0) + 1
            by_run.setdefault(stop.run.id, []).append(stop)
        for stops in by_run.values():
            run, refused = stops[0].run, sum(len(stop.refused) for stop in stops)
            saved = sum(stop.saved_nano for stop in stops) / NANO
            self.runs_stopped += 1
            self.ended_well += run.ended_well
            self.turns_refused += refused
            self.saved_usd = round(self.saved_usd + saved, NANO_DIGITS)
            row = StoppedRun(run.id, run.agent, run.tenant, stops[0].reason, refused, saved)
            insort(self.largest, row, key=lambda one: -one.saved_usd)
            del self.largest[top:]


def parse_limits(text: str) -> tuple[str, Limits]:
    """From `usd=2,turns=15`, `chat`, or the Python that makes them, which is also returned. Nothing is evaluated."""
    text = text.strip()
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"it is longer than {_LONGEST_TEXT} characters")
    first, _, rest = (piece.strip() for piece in text.partition(","))
    source = text if text.startswith("Limits") else f"Limits.chat({rest})" if first == "chat" else f"Limits({text})"
    try:
        call = ast.parse(source, mode="eval").body
        if not isinstance(call, ast.Call) or call.args:
            raise SyntaxError
        make = {"Limits": Limits, "Limits.chat": Limits.chat}[ast.unparse(call.func)]
        given = {
            str(keyword.arg): _value(keyword.value) if keyword.arg in _FIELDS else None for keyword in call.keywords
        }
    except (SyntaxError, ValueError, KeyError, TypeError, RecursionError, MemoryError):
        raise ValueError("write limits as in usd=0.50,turns=15 or chat or 'Limits.chat(usd=0.50)'") from None
    if unknown := given.keys() - _FIELDS:
        raise ValueError(f"{min(unknown)} is not a limit that can be replayed. These are: {', '.join(_FIELDS)}")
    try:
        return ast.unparse(call), make(**given)  # type: ignore[operator]
    except (TypeError, OverflowError) as error:
        raise ValueError(str(error)) from None


def _value(node: ast.expr) -> object:
    return None if isinstance(node, ast.Name) and node.id == "none" else ast.literal_eval(node)


class ReplayedStop(Struct):
    run: RunEntry
    """The run whose limit it is."""
    reason: str
    turn: TurnEntry
    """The first turn that is refused, or the one whose reply is cut at the cap."""
    refused: list[TurnEntry] = []
    saved_nano: int = 0


class _Run:
    """A run's state as the guard would have had it. Amounts are by unit, and include the runs inside."""

    tool_calls = calls_not_asked = 0
    stop: ReplayedStop | None = None
    round_lost_to: ReplayedStop | None = None
    """The stop that kept the latest turn from asking for its tools."""

    def __init__(self, entry: RunEntry, parent: _Run | None) -> None:
        self.entry, self.parent = entry, parent
        self.around: tuple[_Run, ...] = (*parent.around, parent) if parent else ()
        self.spent, self.saved = [0, 0], [0, 0]
        self.loop_stops: dict[int, ReplayedStop] = {}


class _Replay:
    def __init__(self, family: Family, limits: Limits) -> None:
        self.stops: list[ReplayedStop] = []
        self._limits = limits
        self._too_deep: ReplayedStop | None = None
        """A stop for depth sticks to the whole tree of loops, which lasts until another begins at the top."""
        caps = ((TOKENS, limits.tokens), (USD, limits.usd))
        self._caps = [(unit, units.to_units(unit, cap)) for unit, cap in caps if cap is not None]
        for _, run, turn, calls in self._steps(family):
            if turn is not None:
                self._play(run, turn, calls)
            elif run.parent is not None:  # the tool call that began this run may never have been asked for
                run.stop = run.parent.round_lost_to

    def _steps(self, family: Family) -> list[tuple[float, _Run, TurnEntry | None, int]]:
        """Each run's start and its turns, by the clock, with the tool calls that each turn's reply asked for."""
        runs: dict[str | None, _Run] = {}
        steps: list[tuple[float, _Run, TurnEntry | None, int]] = []
        for entry in family:
            run = runs[entry.id] = _Run(entry, runs.get(entry.parent))
            turns = sorted(entry.turns, key=lambda turn: turn.at)
            asked = _calls_asked(entry, turns) if len(family) > 1 or self._limits.tool_calls is not None else {}
            steps.append((entry.start, run, None, 0))
            steps += [(entry.start + turn.at, run, turn, asked.get(n, 0)) for n, turn in enumerate(turns)]
        return sorted(steps, key=itemgetter(0))

    def _play(self, run: _Run, turn: TurnEntry, calls: int) -> None:
        lineage = (*run.around, run)
        # The record has the run's own counters, which also cover lines that are not at hand.
        run.tool_calls = turn.tool_calls - run.calls_not_asked
        run.spent[USD] = max(run.spent[USD], round(turn.spent_usd * NANO) - run.saved[USD])
        run.spent[TOKENS] = max(run.spent[TOKENS], turn.spent_tokens - run.saved[TOKENS])
        cost = round(turn.usd * NANO), turn.input + turn.output
        if stop := self._refusal(lineage, turn):
            stop.refused.append(turn)
            paid = 0, 0
        else:
            stop, paid = self._cut_at_cap(lineage[0], turn, cost)
        run.round_lost_to = stop if calls else None
        for outer in lineage:
            outer.spent[USD] += paid[USD]
            outer.spent[TOKENS] += paid[TOKENS]
            if stop is None:
                outer.tool_calls += calls
            else:
                outer.calls_not_asked += calls
                outer.saved[USD] += cost[USD] - paid[USD]
                outer.saved[TOKENS] += cost[TOKENS] - paid[TOKENS]
        if stop is not None:
            stop.saved_nano += cost[USD] - paid[USD]

    def _refusal(self, lineage: tuple[_Run, ...], turn: TurnEntry) -> ReplayedStop | None:
        limits, run = self._limits, lineage[-1]
        if turn.loop in run.loop_stops:
            return run.loop_stops[turn.loop]
        for outer in lineage:
            if outer.stop is not None:
                return outer.stop
        if self._too_deep is not None and (turn.depth or turn.turns):
            return self._too_deep
        self._too_deep = None
        streaks = rules.Streaks(turn.stalled, turn.failed, turn.seems_failed, turn.same_failures, turn.forced)
        if stop := rules.loop_stop(limits, turn.turns, streaks, turn.forces):
            return self._stop_loop(run, stop.reason, turn)
        if stop := rules.depth_stop(limits, turn.depth):
            self._too_deep = self._stop_loop(run, stop.reason, turn)
            return self._too_deep
        for outer in lineage:
            if stop := rules.run_stop(limits, outer.tool_calls, run.entry.start - outer.entry.start + turn.at):
                return self._stop_run(outer, stop.reason, turn)
        if stop := rules.context_stop(limits, turn.context):
            return self._stop_loop(run, stop.reason, turn)
        for outer in lineage:
            for unit, cap in self._caps:
                least = round(turn.least_usd * NANO) if unit == USD else turn.least_tokens
                if not units.fits(cap, outer.spent[unit], least):
                    return self._stop_run(outer, UNITS[unit], turn)
        return None

    def _cut_at_cap(
        self, outermost: _Run, turn: TurnEntry, cost: tuple[int, int]
    ) -> tuple[ReplayedStop | None, tuple[int, int]]:
        """What is paid for a turn that is sent. The guard lowers `max_tokens`, so a reply cannot pass a cap."""
        overruns = [
            ((cap - outermost.spent[unit]) / cost[unit], unit)
            for unit, cap in self._caps
            if not units.fits(cap, outermost.spent[unit], cost[unit])
        ]
        if not overruns:
            return None, cost
        share, unit = min(overruns)
        return self._stop_run(outermost, UNITS[unit], turn), (round(cost[USD] * share), round(cost[TOKENS] * share))

    def _stop_loop(self, run: _Run, reason: str, turn: TurnEntry) -> ReplayedStop:
        run.loop_stops[turn.loop] = stop = ReplayedStop(run.entry, reason, turn)
        self.stops.append(stop)
        return stop

    def _stop_run(self, run: _Run, reason: str, turn: TurnEntry) -> ReplayedStop:
        run.stop = stop = ReplayedStop(run.entry, reason, turn)
        self.stops.append(stop)
        return stop


def _calls_asked(run: RunEntry, turns: list[TurnEntry]) -> dict[int, int]:
    """By the turn's place in `turns`. A call belongs to the last turn that began before it."""
    starts = [turn.at for turn in turns]
    return Counter(bisect_left(starts, tool.at) - 1 for tool in run.tools if tool.timing not in (None, SERVER))
