"""Where the money goes: each bill split by source, from sizes and digests and never from content.

The API counts only a whole prompt. What that shares with the turn before keeps the tokens that it had there, and the
growth is split among the new blocks by size. Each token is then paid for at the rate of its place: read from the
cache, written to it, or not cached.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from .. import forks
from ..engine.reports import NO_NAMES, AttemptReport, ChargeReport, Names, ObservedRun
from ..formats.encoding import as_dict, as_text, utf8_size
from ..formats.messages import Reply
from ..formats.prompt import (
    ASSISTANT,
    FEWEST_PLAUSIBLE_BYTES,
    LIKELY_BYTES,
    MOST_PLAUSIBLE_BYTES,
    OTHER,
    SYSTEM,
    TOOL_DEFINITIONS,
    TOOL_PREFIX,
    UNSEEN_TOKENS,
    USER,
    Block,
    Prompt,
    as_blocks,
    tool_source,
)
from ..pricing import NANO
from ..pricing.cost import Line
from ..pricing.estimates import ALWAYS_CACHED
from ..telemetry import table
from ..telemetry.meter import Meter, label_text
from .cache import Makeup, PastTurn, PromptCache
from .findings import LARGE_RESULT_BYTES, Finding, Findings

FEES = "fees"

_HEAD = (TOOL_DEFINITIONS, SYSTEM, OTHER)
"""The sources of a makeup's first pieces. The last is for what the request does not show."""
_IN_HEAD = len(_HEAD)
_OWN_PASSES = ("", "message", "fallback_message")
"""Those over the request's own prompt, as against an advisor's or the writing of a summary."""
_TOKENS_AROUND_A_BLOCK, _BYTES_AROUND_A_CALL = 100, 70
_HEAVY_TOOLS_TOKENS, _HEAVY_TOOLS_SHARE = 10_000, 0.5
_MOST_SOURCES = 500
_NEXT_TO_NOTHING = 1e-3

Sums = defaultdict[str, float]
_NO_MAKEUP = Makeup(0, _HEAD, (0, 0, 0), {}, ())
_lock = forks.leaf_lock()


class Split(Struct, frozen=True, gc=False):
    """One bill, in nano-dollars."""

    by_source: dict[str, float]
    for_output: Mapping[str, float]
    """The part of `by_source` that paid for output."""
    prompt: Mapping[str, float]
    """Not dollars, but the prompt's tokens by source."""


def costs_of(run: ObservedRun, nano: int, most: int = _MOST_SOURCES) -> dict[str, float]:
    """`nano` in dollars by source, the largest first. What is unknown, or not among the `most` largest, is `other`."""
    known = run.costs.copy()
    known.pop(OTHER, None)
    largest = sorted(known.items(), key=itemgetter(1), reverse=True)[:most]
    share = min(1, nano / (sum(known.values()) or 1))  # a call may have ended since the total was read
    costs = {source: round(part * share) for source, part in largest if part >= 1}
    rest = nano - sum(costs.values())
    if rest > len(known):
        costs = dict(sorted([*costs.items(), (OTHER, rest)], key=itemgetter(1), reverse=True))
    elif costs:  # only rounding
        costs[next(iter(costs))] += rest
    return {label_text(source): part / NANO for source, part in costs.items()}


class Costs:
    def __init__(self, meter: Meter, findings: Findings) -> None:
        self._meter, self._findings, self._cache = meter, findings, PromptCache()

    def attempt_ended(self, attempt: AttemptReport) -> None:
        run, prompt, reply = attempt.run, attempt.prompt, attempt.reply
        if reply is None:
            _add_to_runs(run, {}, attempt.is_first)
            return
        bill = attempt.bills[-1]
        found: list[Finding] = []
        split = _split_lone_bill(attempt, reply) or self._split(attempt, reply, found)
        if (rest := bill.nano - sum(split.by_source.values())) >= 1:
            split.by_source[OTHER] = split.by_source.get(OTHER, 0) + rest
        attempt.turn.splits += (split,)
        _add_to_runs(run, split.by_source, attempt.is_first)
        self._count(run.names, split.by_source, prompt.head.toolset.names)
        defined = prompt.head.toolset.outline.size // LIKELY_BYTES
        if defined >= _HEAVY_TOOLS_TOKENS and reply.context and defined > _HEAVY_TOOLS_SHARE * reply.context.prompt:
            found.append(Finding("heavy_tool_definitions", usd=split.by_source.get(TOOL_DEFINITIONS, 0) / NANO))
        if found:
            self._findings.note(run, found, attempt.turn)

    def charged(self, charge: ChargeReport) -> None:
        if charge.totals is not None:
            _add_to_runs(charge.totals.run, {FEES: charge.nano}, False)
        self._count(charge.totals.run.names if charge.totals else NO_NAMES, {FEES: charge.nano}, frozenset())

    def _split(self, attempt: AttemptReport, reply: Reply, found: list[Finding]) -> Split:
        """What is learned on the way is added to `found`."""
        run, request, prompt, lines = attempt.run, attempt.request, attempt.prompt, attempt.bills[-1].lines
        passes = [line for line in lines if line.usage.kind in _OWN_PASSES]
        if not passes or not passes[0].usage.prompt:
            return Split({}, {}, {})
        usage, before = passes[0].usage, self._cache.turn_before(request, prompt)
        # With tools on the server, a usage that has no iterations sums several passes over the prompt.
        is_one_pass = bool(usage.kind) or not reply.server_results
        tokens = usage.prompt if is_one_pass else min(usage.prompt, prompt.likely)
        makeup = None
        if before is not None and (before.model == attempt.model or prompt.is_partial):
            makeup = _grown_makeup(prompt, request.messages, tokens, before)
        makeup = makeup or _makeup_by_size(prompt, request.messages, tokens)
        written = _split_reply(reply, sum([line.usage.output for line in passes]))

        if reply.usages[-1].prompt:  # counts that are our own estimates have nothing to teach the next turn
            is_plain = is_one_pass and passes[0] is lines[0]
            found += self._cache.add(attempt, reply, makeup, written, before, passes[0], is_plain)
        for finding in found:
            if finding.cause is not None:
                labels = run.names.agent or table.UNNAMED, finding.cause
                self._meter.series[table.CACHE_MISS_COST][labels].add(finding.usd)
        for at in makeup.large_results:
            tool, start = makeup.sources[at].removeprefix(TOOL_PREFIX), sum(makeup.tokens[:at])
            if ("large_result", tool, None) in run.findings:
                nano = sum(line.cost_of(start, start + makeup.tokens[at]) for line in passes)
                found.append(Finding("large_result", tool, usd=nano / NANO))

        return _split_bill(lines, reply, makeup, written)

    def _count(self, names: Names, by_source: Mapping[str, float], declared: frozenset[str]) -> None:
        agent, series = names.agent or table.UNNAMED, self._meter.series[table.COST_BY_SOURCE]
        for source, nano in by_source.items():
            tool = source[len(TOOL_PREFIX) :] if source.startswith(TOOL_PREFIX) else ""
            if tool and tool not in declared:
                tool = self._meter.undeclared_tool(tool)
                source = TOOL_PREFIX + tool
            if nano > 0:
                series[agent, source, tool].add(nano / NANO)


def _add_to_runs(run: ObservedRun, by_source: Mapping[str, float], is_new_turn: bool) -> None:
    with _lock:
        for one in (run, *run.outer):
            one.turns += is_new_turn
            costs = one.costs
            for source, nano in by_source.items():
                if source in costs:
                    costs[source] += nano
                elif len(costs) < _MOST_SOURCES:  # a model can make up any number of names
                    costs[source] = nano


# From tokens to dollars


def _split_lone_bill(attempt: AttemptReport, reply: Reply) -> Split | None:
    """The short way, for one small question and a plain answer. It builds on no turn, and has nothing to teach."""
    prompt, lines = attempt.prompt, attempt.bills[-1].lines
    if prompt.length != 1 or prompt.ttl or reply.uses or reply.server_results or attempt.request.thread:
        return None
    line, usage = lines[0], lines[0].usage
    if len(lines) > 1 or line.fees or not usage.prompt or usage.input >= ALWAYS_CACHED:
        return None
    tools, system, unseen, a_byte = _head_by_size(prompt, usage.prompt)
    tokens = {TOOL_DEFINITIONS: tools, SYSTEM: system, USER: prompt.transcript.size * a_byte, OTHER: unseen}
    output = usage.output * line.rates.output
    rate, by_source = (line.nano - output) / usage.prompt, {ASSISTANT: output}
    for source, some in tokens.items():
        if some > _NEXT_TO_NOTHING:
            by_source[source] = some * rate
    return Split(by_source, {ASSISTANT: output}, tokens)


def _split_bill(lines: Sequence[Line], reply: Reply, makeup: Makeup, written: Mapping[str, float]) -> Split:
    """`written` is the reply's tokens by source."""
    costs: Sums = defaultdict(float)
    for_output: Sums = defaultdict(float)
    for line in lines:
        output = line.usage.output * line.rates.output
        if line.fees:
            costs[FEES] += line.fees
        if line.usage.kind not in _OWN_PASSES:
            source = tool_source("advisor") if line.usage.kind == "advisor_message" else OTHER
            costs[source] += line.nano - line.fees
            for_output[source] += output
            continue
        if all_written := sum(written.values()):
            rate = output / all_written
            for source, tokens in written.items():
                costs[source] += tokens * rate
                for_output[source] += tokens * rate
        _add_prompt(costs, line, reply, makeup)
    return Split(costs, for_output, makeup.by_source)


def _add_prompt(costs: Sums, line: Line, reply: Reply, makeup: Makeup) -> None:
    counted = line.usage.prompt
    if counted < makeup.total:  # a fallback model counts the same prompt in its own way
        rate = line.cost_of(0, counted) / makeup.total
        for source, tokens in makeup.by_source.items():
            costs[source] += tokens * rate
        return
    cheaper: Mapping[str, float] = {}
    for end, rate in line.bands():
        up_to_end = makeup.by_source if end >= makeup.total else _first_tokens(makeup, end)
        for source, tokens in up_to_end.items():
            if (within := tokens - cheaper.get(source, 0)) > _NEXT_TO_NOTHING:
                costs[source] += within * rate
        cheaper = up_to_end
    if counted > makeup.total:  # what tools on the server found, and the passes that they caused
        sources = [tool_source(use.name) for use in reply.uses if use.on_server] or [OTHER]
        for source in sources:
            costs[source] += line.cost_of(makeup.total, counted) / len(sources)


def _first_tokens(makeup: Makeup, count: float) -> Mapping[str, float]:
    """Whose the first `count` tokens are. A cached part mostly ends near the head or near the end, so this is quick."""
    rest = makeup.total - count
    if count - sum(makeup.tokens[:_IN_HEAD]) < rest:
        sums, order, left, sign = {}, range(len(makeup.tokens)), count, 1
    else:
        sums, order, left, sign = dict(makeup.by_source), range(len(makeup.tokens) - 1, -1, -1), rest, -1
    for at in order:
        source, tokens = makeup.sources[at], makeup.tokens[at]
        sums[source] = sums.get(source, 0) + sign * min(left, tokens)
        left -= tokens
        if left <= 0:
            break
    return sums


# Whose the tokens are


def _split_reply(reply: Reply, tokens: int) -> dict[str, float]:
    """A tool pays for the writing of its calls. Text and thinking are the assistant's."""
    written: dict[str, float] = {ASSISTANT: tokens}
    if not reply.uses:
        return written
    size = utf8_size(reply.text) + (0 if reply.reasoning else reply.thinking_size)
    for use in reply.uses:
        size += use.size + len(use.name) + _BYTES_AROUND_A_CALL
    shown = max(0, tokens - reply.reasoning)
    rate = min(shown / size, 1 / FEWEST_PLAUSIBLE_BYTES)  # the rest is thinking that is hidden
    for use in reply.uses:
        source, some = tool_source(use.name), (use.size + len(use.name) + _BYTES_AROUND_A_CALL) * rate
        written[source] = written.get(source, 0) + some
        written[ASSISTANT] -= some
    if written[ASSISTANT] < _NEXT_TO_NOTHING:
        written[ASSISTANT] = 0
    return written


def _head_by_size(prompt: Prompt, total: float) -> tuple[float, float, float, float]:
    """The tokens of each source in `_HEAD`, and those of a byte of the messages. `total` is the API's count."""
    head, size = prompt.head, prompt.head.size + prompt.transcript.size
    most = size / FEWEST_PLAUSIBLE_BYTES + prompt.transcript.margin + UNSEEN_TOKENS
    if total > most or (prompt.is_partial and total > size / LIKELY_BYTES):
        in_head = in_messages = 1 / LIKELY_BYTES
    elif total < size / MOST_PLAUSIBLE_BYTES:  # the server has cleared or summarised messages, and we cannot tell which
        in_head, in_messages = min(1 / LIKELY_BYTES, total / (head.size or 1)), 0
    else:
        in_head = in_messages = total / size if size else 0
    tools, shown = head.toolset.outline.size * in_head, head.size * in_head
    return tools, shown - tools, max(0, total - shown - prompt.transcript.size * in_messages), in_messages


def _makeup_by_size(prompt: Prompt, messages: list[Any], total: float) -> Makeup:
    """`messages` are read only for their roles and IDs."""
    *head, a_byte = _head_by_size(prompt, total)
    blocks = prompt.transcript.blocks if a_byte else ()
    return _joined(_NO_MAKEUP, _IN_HEAD, tuple(head), blocks, {}, a_byte, messages, total)


def _grown_makeup(prompt: Prompt, messages: list[Any], total: float, before: PastTurn) -> Makeup | None:
    """`None` where the count does not fit what is new."""
    earlier, earlier_blocks = before.makeup, before.prompt.transcript.blocks
    head, spare = earlier.tokens[:_IN_HEAD], total - earlier.total
    known: dict[int, float] = {}  # the tokens of blocks that have only moved, since an edited history keeps most
    if prompt.is_partial:  # the server puts the last reply before what the request shows
        echo = [Block(source, 0, -at, 0, 0) for at, source in enumerate(before.written)]
        known = {block.digest: before.written[block.source] for block in echo}
        kept, new = len(earlier.tokens), (*echo, *_named(prompt.transcript.blocks, messages, before.callers))
    elif before.prompt.is_partial or len(earlier.tokens) != _IN_HEAD + len(earlier_blocks):
        return None
    else:
        shared = prompt.transcript.shared_with(before.prompt.transcript)
        kept, new = _IN_HEAD + shared, prompt.transcript.blocks[shared:]
        for block, tokens in zip(earlier_blocks[shared:], earlier.tokens[kept:], strict=True):
            known[block.digest] = tokens
            spare += tokens
        if prompt.head is not before.prompt.head:
            head = _resized_head(prompt, before)
            spare -= sum(head) - sum(earlier.tokens[:_IN_HEAD])
    size = margin = 0
    for block in new:
        margin += block.margin
        if block.digest in known:
            spare -= known[block.digest]
        else:
            size += block.size
    if not size or spare < size / MOST_PLAUSIBLE_BYTES:
        return None
    rate = spare / size
    if spare > size / FEWEST_PLAUSIBLE_BYTES + margin + len(new) * _TOKENS_AROUND_A_BLOCK:
        rate = 1 / LIKELY_BYTES
        head = (*head[:-1], head[-1] + spare - size * rate)
    return _joined(earlier, kept, head, new, known, rate, messages, total)


def _resized_head(prompt: Prompt, before: PastTurn) -> tuple[float, ...]:
    """Tools or a system prompt that have changed have as many tokens for their size as they had."""
    was, now = (
        (head.toolset.outline.size, head.size - head.toolset.outline.size) for head in (before.prompt.head, prompt.head)
    )
    tokens = before.makeup.tokens
    return *(now[at] * (tokens[at] / was[at] if was[at] else 1 / LIKELY_BYTES) for at in (0, 1)), tokens[2]


def _named(blocks: Sequence[Block], messages: list[Any], callers: Mapping[str, str]) -> list[Block]:
    """A thread's request has results without their calls."""
    contents = (as_dict(block) for message in messages for block in as_blocks(as_dict(message).get("content")))
    call_ids = (as_text(content.get("tool_use_id")) for content in contents)
    return [replace(block, source=callers.get(next(call_ids, ""), block.source)) for block in blocks]


def _joined(
    earlier: Makeup,
    kept: int,
    head: tuple[float, ...],
    blocks: Sequence[Block],
    known: Mapping[int, float],
    a_byte: float,
    messages: list[Any],
    total: float,
) -> Makeup:
    """The first `kept` pieces of `earlier` under a new head, and then blocks whose tokens are `known` or go by size."""
    by_source, large = earlier.by_source.copy(), earlier.large_results
    if head != earlier.tokens[:_IN_HEAD]:
        for source, now, was in zip(_HEAD, head, earlier.tokens, strict=False):
            by_source[source] = by_source.get(source, 0) + now - was
    if kept < len(earlier.tokens):
        large = large[: bisect_left(large, kept)]
        for source, tokens in zip(earlier.sources[kept:], earlier.tokens[kept:], strict=True):
            by_source[source] = by_source.get(source, 0) - tokens
    sources: list[str] = []
    counts = []
    for block in blocks:
        if block.size > LARGE_RESULT_BYTES and _is_result(block, messages):
            large += (kept + len(sources),)
        tokens = known.get(block.digest, block.size * a_byte)
        sources.append(block.source)
        counts.append(tokens)
        by_source[block.source] = by_source.get(block.source, 0) + tokens
    if min(by_source.values(), default=1) <= _NEXT_TO_NOTHING:
        by_source = {source: tokens for source, tokens in by_source.items() if tokens > _NEXT_TO_NOTHING}
    pieces = head + earlier.tokens[_IN_HEAD:kept] + tuple(counts)
    return Makeup(total, earlier.sources[:kept] + tuple(sources), pieces, by_source, large)


def _is_result(block: Block, messages: list[Any]) -> bool:
    role = as_dict(messages[block.position]).get("role") if block.position < len(messages) else None
    return role == "user" and block.source.startswith(TOOL_PREFIX)
