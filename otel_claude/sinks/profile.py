"""Keeps each run's and turn's dollars by source, and gives findings their dollars. The arithmetic is in `profile/`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from msgspec import Struct

from ..engine import events
from ..formats.prompt import OTHER, TOOL_DEFINITIONS, TOOL_PREFIX, tool_source
from ..ledger.labels import bounded
from ..ledger.units import USD
from ..pricing import NANO
from ..pricing.cost import Line
from ..profile import misses
from ..profile.conversations import Conversations, PastTurn, marks_of
from ..profile.costs import FEES, Bands, Costs, own_passes, split_bill, split_lone_bill
from ..profile.misses import Miss, SystemWatch
from ..profile.tokens import split_lone_prompt, split_prompt, split_reply
from ..runs.tracker import tracker
from ..telemetry import table
from ..telemetry.meter import Meter, label_text
from .findings import Finding, rules
from .findings.sink import FindingSink, findings_of

if TYPE_CHECKING:
    from ..engine.turn import Turn
    from ..runs.state import RunState

_KEY = "costs"
_MOST_SOURCES = 500


class TurnProfile(Struct, gc=False):
    costs: dict[str, float] = {}
    """Nano-dollars by source, of all its attempts."""
    output_costs: dict[str, float] = {}
    prompt: Mapping[str, float] = {}
    """Tokens by source."""


def profile_of(turn: Turn) -> TurnProfile:
    profile = TurnProfile()
    for attempt in turn.notes.get(_KEY, ()):
        _add_to(profile.costs, attempt.by_source)
        _add_to(profile.output_costs, attempt.for_output)
        profile.prompt = attempt.prompt or profile.prompt
    return profile


def costs_of(run: RunState, most: int = _MOST_SOURCES) -> dict[str, float]:
    """Dollars by source, the largest first. Whatever is not among the `most` largest, or is not known, is `other`."""
    known = dict(run.notes.get(_KEY, ()))  # before the total is read, which goes up first
    known.pop(OTHER, None)
    costs = {source: round(nano) for source, nano in sorted(known.items(), key=_largest_first)[:most] if nano >= 1}
    rest = run.spent[USD] - sum(costs.values())
    if rest > len(known):
        costs = dict(sorted([*costs.items(), (OTHER, rest)], key=_largest_first))
    elif costs:  # only rounding
        costs[next(iter(costs))] += rest
    return {label_text(source): nano / NANO for source, nano in costs.items()}


def lost_to_misses(run: RunState) -> float:
    return sum(finding.usd for finding in findings_of(run, run.is_block) if finding.code == "cache_miss")


def _largest_first(item: tuple[str, float]) -> float:
    return -item[1]


class ProfileSink:
    def __init__(self, meter: Meter, findings: FindingSink) -> None:
        self._meter, self._findings = meter, findings
        self._conversations, self._system_watch = Conversations(), SystemWatch()

    def attempt_settled(self, event: events.AttemptSettled) -> None:
        turn, bill = event.turn, event.bill
        if _is_lone(event):
            costs = split_lone_bill(bill.lines[0], split_lone_prompt(turn.prompt, bill.input))
        elif (passes := own_passes(bill)) and passes[0].usage.prompt:
            costs = self._split(event, passes)
        else:
            costs = Costs({}, {}, {}, {})
        if (rest := bill.nano - sum(costs.by_source.values())) >= 1:
            costs.by_source[OTHER] = costs.by_source.get(OTHER, 0) + rest
        turn.notes.setdefault(_KEY, []).append(costs)
        self._count(turn.run, costs.by_source, turn.prompt.head.toolset.names)
        if costs.large_results or turn.prompt.head.toolset.size > rules.HEAVY_TOOLS_TOKENS:
            self._findings.note(turn.run, _priced_findings(event, costs), turn)

    def charged(self, event: events.Charged) -> None:
        self._count(event.run, {FEES: event.nano}, frozenset())

    def _split(self, event: events.AttemptSettled, passes: list[Line]) -> Costs:
        turn, reply, usage = event.turn, event.reply, passes[0].usage
        request, prompt = turn.request or event.request, turn.prompt  # a resume or a fallback has changed its own
        before = self._conversations.before(request, prompt)
        # With tools on the server, a usage that has no iterations sums several passes over the prompt.
        is_one_pass = bool(usage.kind) or not reply.server_results
        tokens = usage.prompt if is_one_pass else min(usage.prompt, prompt.likely)
        is_like_before = before is not None and before.model == event.request.model
        makeup = split_prompt(prompt, request.messages, tokens, before if is_like_before or prompt.is_partial else None)
        written = split_reply(reply, sum(line.usage.output for line in passes))
        if reply.usages[-1].prompt:  # counts that are our own estimates have nothing to teach the next turn
            is_plain = is_one_pass and usage is event.bill.lines[0].usage
            past = PastTurn(
                prompt,
                makeup,
                written,
                callers={use.id: tool_source(use.name) for use in reply.uses} if request.thread else {},
                model=event.request.model,
                fast=reply.fast,
                account=turn.endpoint.account() if usage.cache_read or usage.cache_write or before else None,
                sent_at=turn.started_at / 1e9 + turn.waited,
                cached=usage.cache_read + usage.cache_write if is_plain else 0,
                marks=marks_of(request, prompt, reply),
            )
            self._conversations.add(past, before)
            if is_plain and (past.cached or (before is not None and before.cached)):
                self._look_for_miss(event, before, past, Bands.of(passes[0]))
        return split_bill(event.bill, reply, makeup, written)

    def _look_for_miss(
        self, event: events.AttemptSettled, before: PastTurn | None, now: PastTurn, bands: Bands
    ) -> None:
        turn, agent = event.turn, event.turn.run.name or table.UNNAMED
        miss: Miss | None = None
        if before is None:
            tenant = bounded(turn.run.keys.get("tenant"))
            miss = self._system_watch.in_first_turn(agent, tenant, now, bands) if len(turn.bills) == 1 else None
        elif turn.wraps_up is None:  # a wrap-up's changes are ours
            miss = misses.in_conversation(before, now, bands, event.reply.cache_miss_reason)
        if miss is not None and miss.nano > 0:
            place, usd = miss.place and label_text(miss.place), miss.nano / NANO
            self._meter.add(table.CACHE_MISS_COST, usd, (agent, miss.cause))
            self._findings.note(turn.run, [Finding("cache_miss", usd=usd, cause=miss.cause, place=place)], turn)

    def _count(self, run: RunState | None, by_source: dict[str, float], declared: frozenset[str]) -> None:
        with tracker.lock:
            for one in run.lineage if run else ():
                _add_to(one.notes.setdefault(_KEY, {}), by_source)
        agent, meter = (run.name if run else None) or table.UNNAMED, self._meter
        for source, nano in by_source.items():
            tool = source[len(TOOL_PREFIX) :] if source.startswith(TOOL_PREFIX) else ""
            if tool and tool not in declared:
                tool = meter.undeclared_tool(tool)
                source = TOOL_PREFIX + tool
            if nano > 0:
                meter.add(table.COST_BY_SOURCE, nano / NANO, (agent, source, tool))


def _is_lone(event: events.AttemptSettled) -> bool:
    """One uncached question and a plain answer. It builds on no turn, and has nothing to teach the next."""
    prompt, reply, lines = event.turn.prompt, event.reply, event.bill.lines
    if prompt.length != 1 or prompt.ttl or reply.uses or reply.server_results or event.request.thread:
        return False
    return len(lines) == 1 and lines[0].usage.prompt > 0 and not lines[0].fees


def _priced_findings(event: events.AttemptSettled, costs: Costs) -> Iterator[Finding]:
    large = {finding.tool for finding in findings_of(event.turn.run) if finding.code == "large_result"}
    for source, nano in costs.large_results.items():
        if (tool := source.removeprefix(TOOL_PREFIX)) in large:
            yield Finding("large_result", tool, usd=nano / NANO)
    if rules.has_heavy_definitions(event.reply, event.turn.prompt.head.toolset):
        yield Finding("heavy_tool_definitions", usd=costs.by_source.get(TOOL_DEFINITIONS, 0) / NANO)


def _add_to(sums: dict[str, float], more: dict[str, float]) -> None:
    for source, nano in more.items():
        if source in sums:
            sums[source] += nano
        elif len(sums) < _MOST_SOURCES:
            sums[source] = nano
        else:  # a model can make up any number of names
            sums[OTHER] = sums.get(OTHER, 0) + nano
