"""A bill split by source. Each token is paid for at the rate of its place: read, then written, then uncached."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

from msgspec import Struct

from ..formats.prompt import ASSISTANT, OTHER, tool_source
from ..formats.reply import Reply
from ..pricing.cost import Bill, Line, written_for_an_hour
from .tokens import Makeup, Piece

FEES = "fees"
_OWN_PASSES = ("", "message", "fallback_message")


class Bands(Struct, frozen=True, gc=False):
    """What one pass paid for a token of its prompt, by the token's place."""

    read_tokens: int
    read_rate: float
    all: list[tuple[float, float, float]]
    """The start, end and nano-dollars a token of each band that has tokens."""

    @classmethod
    def of(cls, line: Line) -> Bands:
        usage, rates, factor = line.usage, line.rates.at(line.usage.prompt), line.surcharge
        long = written_for_an_hour(usage, line.ttl) if usage.cache_write else 0
        bands: list[tuple[float, float, float]] = []
        start = 0
        for tokens, rate in (
            (usage.cache_read, rates.cache_read),
            (long, rates.write_1h),
            (usage.cache_write - long, rates.write_5m),
            (usage.input, rates.input),
        ):
            if tokens:
                bands.append((start, start := start + tokens, rate * factor))
        return cls(usage.cache_read, rates.cache_read * factor, bands)

    def cost(self, start: float, end: float) -> float:
        cost = 0.0
        for low, high, rate in self.all:
            if start < high and low < end:
                cost += (min(end, high) - max(start, low)) * rate
        return cost


class Costs(Struct, frozen=True, gc=False):
    """Nano-dollars."""

    by_source: dict[str, float]
    for_output: dict[str, float]
    """The part of `by_source` that paid for output."""
    large_results: dict[str, float]
    """The part that paid for carrying large results."""
    prompt: dict[str, float]
    """Not dollars, but the prompt's tokens by source."""


def own_passes(bill: Bill) -> list[Line]:
    """Those over the request's own prompt, as against an advisor's or the writing of a summary."""
    return [line for line in bill.lines if line.usage.kind in _OWN_PASSES]


def split_bill(bill: Bill, reply: Reply, makeup: Makeup, written: dict[str, float]) -> Costs:
    """`written` is the reply's tokens by source."""
    costs = Costs({}, {}, {}, makeup.by_source)
    for line in bill.lines:
        usage, output = line.usage, _output_cost(line)
        if line.fees:
            _add(costs.by_source, FEES, line.fees)
        if usage.kind not in _OWN_PASSES:
            source = tool_source("advisor") if usage.kind == "advisor_message" else OTHER
            _add(costs.by_source, source, line.nano - line.fees)
            _add(costs.for_output, source, output)
            continue
        if all_written := sum(written.values()):
            for source, tokens in written.items():
                _add(costs.by_source, source, output * tokens / all_written)
                _add(costs.for_output, source, output * tokens / all_written)
        if usage.prompt:
            _add_prompt(costs, Bands.of(line), usage.prompt, reply, makeup)
    return costs


def split_lone_bill(line: Line, tokens: dict[str, float]) -> Costs:
    """For one pass with no tool calls, where every token of the prompt cost the same."""
    output = _output_cost(line)
    rate = (line.nano - output) / line.usage.prompt
    by_source = {source: some * rate for source, some in tokens.items()}
    by_source[ASSISTANT] = output
    return Costs(by_source, {ASSISTANT: output}, {}, tokens)


def _add_prompt(costs: Costs, bands: Bands, tokens: int, reply: Reply, makeup: Makeup) -> None:
    if tokens < makeup.total:  # a fallback model counts the same prompt in its own way
        for source, some in makeup.by_source.items():
            _add(costs.by_source, source, bands.cost(0, tokens) * some / makeup.total)
        return
    # Everything is priced as the longest band, and only the pieces before and after that are looked at.
    start, end, usual = max(bands.all, key=lambda band: min(band[1], makeup.total) - band[0])
    for source, some in makeup.by_source.items():
        _add(costs.by_source, source, some * usual)
    if start:
        for source, near, far in _first(chain(makeup.head, makeup.messages), start):
            _add(costs.by_source, source, bands.cost(near, far) - (far - near) * usual)
    if end < makeup.total:
        for source, near, far in _first(chain(reversed(makeup.messages), reversed(makeup.head)), makeup.total - end):
            _add(costs.by_source, source, bands.cost(makeup.total - far, makeup.total - near) - (far - near) * usual)
    for offset, piece in makeup.large_results:
        at = makeup.head_tokens + offset
        _add(costs.large_results, piece.source, bands.cost(at, at + piece.tokens))
    if tokens > makeup.total:  # what tools on the server found, and the passes that they caused
        sources = [tool_source(use.name) for use in reply.uses if use.on_server] or [OTHER]
        for source in sources:
            _add(costs.by_source, source, bands.cost(makeup.total, tokens) / len(sources))


def _first(pieces: Iterable[Piece], tokens: float) -> Iterable[tuple[str, float, float]]:
    """The source, start and end of each piece within the first `tokens`."""
    start = 0.0
    for piece in pieces:
        if piece.tokens > 1e-3:
            yield piece.source, start, min(start + piece.tokens, tokens)
        start += piece.tokens
        if start >= tokens:
            return


def _output_cost(line: Line) -> float:
    return line.usage.output * line.rates.at(line.usage.prompt).output * line.surcharge


def _add(sums: dict[str, float], source: str, amount: float) -> None:
    if amount:
        sums[source] = sums.get(source, 0) + amount
