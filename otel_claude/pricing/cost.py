"""The bill for a reply, and the worst that a request could cost."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import ceil
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import astuple, replace

from ..formats.messages import Reply, Request, Usage
from ..formats.prompt import NO_CACHE, ONE_HOUR, Prompt
from . import NANO
from .estimates import NOTHING_CACHED, Cached
from .rates import NO_RATES, ModelRates, PriceList, Rates

if TYPE_CHECKING:
    from ..engine.inputs import Endpoint

LIST, ESTIMATED, ASSUMED = "list", "estimated", "assumed"
BASES = (LIST, ESTIMATED, ASSUMED)
"""From the surest to the least sure."""

_SURCHARGE, _GOVCLOUD_SURCHARGE = 1.1, 1.2
_REGIONAL_SINCE, _US_ONLY_SINCE = (4, 5), (4, 6)
_LIKELY_ADVICE = 4096


class Line(Struct, frozen=True, gc=False):
    """What one model was paid."""

    model: str
    nano: int
    basis: str
    usage: Usage
    rates: Rates
    """With any surcharge."""
    window: int | None = None
    fees: int = 0
    """The part of `nano` that paid for searches."""
    written_1h: int = 0

    def bands(self) -> list[tuple[int, float]]:
        """The parts of the prompt that were each paid at one rate, in their order: where each ends, and its rate."""
        usage, rates, bands = self.usage, self.rates, []
        if usage.cache_read:
            bands.append((usage.cache_read, rates.cache_read))
        if self.written_1h:
            bands.append((usage.cache_read + self.written_1h, rates.write_1h))
        if usage.cache_write > self.written_1h:
            bands.append((usage.cache_read + usage.cache_write, rates.write_5m))
        if usage.input:
            bands.append((usage.prompt, rates.input))
        return bands

    def cost_of(self, start: float, end: float) -> float:
        """The nano-dollars of these tokens of the prompt."""
        nano, low = 0.0, 0
        for high, rate in self.bands():
            nano += max(0, min(end, high) - max(start, low)) * rate
            low = high
        return nano


class Bill(Struct, frozen=True, gc=False):
    lines: tuple[Line, ...] = ()
    nano: int = 0
    input: int = 0
    """All billed input, cached too."""
    output: int = 0
    basis: str = LIST
    searches: int = 0


class Quote(Struct, frozen=True, gc=False):
    """A request's worst case, as a fixed part and a part for each of `max_tokens`: (nano-dollars, tokens)."""

    fixed: tuple[float, int]
    each: tuple[float, int]
    allowance: tuple[int, int] = (0, 0)
    """For searches, and an advisor with no limits. They have no bound, so this is likely, and not in `amounts`."""

    def amounts(self, max_tokens: int) -> tuple[int, int]:
        return ceil(self.fixed[0] + self.each[0] * max_tokens), self.fixed[1] + self.each[1] * max_tokens

    def with_allowance(self, max_tokens: int) -> tuple[int, int]:
        usd, tokens = self.amounts(max_tokens)
        return usd + self.allowance[0], tokens + self.allowance[1]

    def affordable(self, unit: int, room: int, most: int) -> int:
        """The largest `max_tokens` that fits in `room`; negative if the input alone does not."""
        spare, each = room - self.fixed[unit], self.each[unit]
        if spare < 0:
            return -1
        return min(most, int(spare // each)) if each else most


def bill_of_hold(model: str, held: tuple[int, int], prompt_tokens: int) -> Bill:
    """For a reply that cannot be read or priced. It needs no price list."""
    nano, tokens = held
    prompt = min(tokens, prompt_tokens)
    line = Line(model, nano, ESTIMATED, Usage("", prompt, prompt, 0, 0, tokens - prompt), NO_RATES.at(0))
    return Bill((line,), nano, prompt, tokens - prompt, ESTIMATED)


def bill(
    prices: PriceList, reply: Reply, usages: tuple[Usage, ...], request: Request, ttl: int, endpoint: Endpoint
) -> Bill:
    """`usages` are the reply's own, or estimates. `ttl` prices the cache writes whose lifetime the usage omits."""
    fast, us_only, basis = reply.fast, reply.us_only, LIST
    if not reply.measured:  # the request shows what the reply did not get to say
        fast = fast or (request.fast and not reply.usages[-1].prompt)
        us_only, basis = us_only or request.geo == "us", ESTIMATED
    served = prices.of_reply(reply.model, request, fast, endpoint)
    lines: list[Line] = []
    nano = input_tokens = output_tokens = 0
    least_sure = basis
    for usage in usages:
        name, model = usage.model or reply.model or request.model, served
        if usage.model and usage.model != reply.model:
            model = prices.rates(name, name, fast and name == request.model, endpoint)
        rates, long = _rates_for(usage.prompt, model, request, endpoint, us_only), 0
        cost = usage.input * rates.input + usage.cache_read * rates.cache_read + usage.output * rates.output
        if usage.cache_write:
            long = _written_for_an_hour(usage, ttl)
            cost += long * rates.write_1h + (usage.cache_write - long) * rates.write_5m
        fees = 0 if lines or not reply.searches else round(reply.searches * model.search)
        amount = round(cost) + fees
        lines.append(Line(name, amount, ASSUMED if model.assumed else basis, usage, rates, model.window, fees, long))
        nano, input_tokens, output_tokens = nano + amount, input_tokens + usage.prompt, output_tokens + usage.output
        if model.assumed:
            least_sure = ASSUMED
    paid = Bill(tuple(lines), nano, input_tokens, output_tokens, least_sure, reply.searches)
    if not reply.stated_usd or served.is_fixed:
        return paid
    if reply.is_fee_only:
        return _restated(paid, paid.nano + round(reply.stated_usd * NANO), paid.basis)
    return _restated(paid, round(reply.stated_usd * NANO), LIST)


def _restated(listed: Bill, nano: int, basis: str) -> Bill:
    """With another total, which its lines and their rates share in proportion."""
    scale, left, lines = nano / (listed.nano or 1), nano, []
    for line in listed.lines:
        amount = left if line is listed.lines[-1] else int(line.nano * scale)
        lines.append(
            replace(line, nano=amount, basis=basis, rates=_scaled(line.rates, scale), fees=int(line.fees * scale))
        )
        left -= amount
    return replace(listed, lines=tuple(lines), nano=nano, basis=basis)


def total(bills: Sequence[Bill]) -> tuple[int, str]:
    """Nano-dollars, and the least sure basis."""
    return sum(bill.nano for bill in bills), max((bill.basis for bill in bills), key=BASES.index, default=LIST)


def _written_for_an_hour(usage: Usage, ttl: int) -> int:
    """A stream's split can be stale. What it leaves out has the longest lifetime that was asked for."""
    long = min(usage.written_1h, usage.cache_write)
    return max(long, usage.cache_write - usage.written_5m) if ttl == ONE_HOUR else long


def _rates_for(prompt: int, model: ModelRates, request: Request, endpoint: Endpoint, us_only: bool) -> Rates:
    """With any surcharge. A reply names no region, and older models cost the same in all but GovCloud."""
    rates = model.at(prompt)
    if endpoint.provider == "aws.bedrock":
        if "us-gov" in request.model or (endpoint.region or "").startswith("us-gov"):
            return _scaled(rates, _GOVCLOUD_SURCHARGE)
        is_regional = "global." not in request.model
    else:
        is_regional = endpoint.provider == "gcp.vertex_ai" and endpoint.region != "global"
    if (is_regional and model.version >= _REGIONAL_SINCE) or (us_only and model.version >= _US_ONLY_SINCE):
        return _scaled(rates, _SURCHARGE)
    return rates


@lru_cache(256)
def _scaled(rates: Rates, factor: float) -> Rates:
    above, *each = astuple(rates)
    return Rates(above, *[rate * factor for rate in each])


def _most_in(rates: Rates, ttl: int) -> float:
    """The most that a token of a prompt can cost."""
    if ttl == NO_CACHE:
        return rates.input
    return max(rates.input, rates.write_1h if ttl == ONE_HOUR else rates.write_5m)


def quote(
    prices: PriceList, request: Request, prompt: Prompt, endpoint: Endpoint, known: Cached = NOTHING_CACHED
) -> Quote:
    """A cautious input at the dearest rate that it can incur, and the same again for an advisor or a fallback.

    `known` tokens are held at the read price, except for those two, whose models have their own caches.
    """
    cached, tokens = known.tokens, max(known.tokens, prompt.cautious - known.overestimate)
    model, toolset = prices.dearest(request.model, request.fast, endpoint), prompt.head.toolset
    us_only = request.geo != "global"  # a workspace's default may be US-only, which the request does not show
    own = _rates_for(tokens, model, request, endpoint, us_only)
    own_input = _most_in(own, prompt.ttl)
    fixed, fixed_tokens = cached * own.cache_read + (tokens - cached) * own_input, tokens
    each, each_tokens = own.output, 1
    likely, likely_tokens = toolset.found_tokens * own_input + toolset.searches * model.search, toolset.found_tokens
    if (advisor := request.advisor) is not None:
        # Each use has the advisor read all that there is so far, and the model then read it again and write on.
        uses, advice = advisor.max_uses or 1, advisor.max_tokens or _LIKELY_ADVICE
        model = prices.dearest(advisor.model, False, endpoint)
        other = _rates_for(tokens + uses * advice, model, request, endpoint, us_only)
        other_input = _most_in(other, ONE_HOUR if advisor.is_cached else NO_CACHE)
        earlier = advice * (uses - 1) // 2  # the advice before a use, on average
        a_use = (tokens + earlier) * other_input + advice * other.output + fixed + (earlier + advice) * own_input
        tokens_a_use = 2 * (tokens + earlier + advice)
        if advisor.max_uses and advisor.max_tokens:
            fixed, fixed_tokens = fixed + uses * a_use, fixed_tokens + uses * tokens_a_use
            each, each_tokens = each + uses * (own.output + other_input + own_input), each_tokens + 3 * uses
        else:
            likely, likely_tokens = likely + uses * a_use, likely_tokens + uses * tokens_a_use
    for hop in request.fallbacks:
        other = _rates_for(tokens, prices.rates("", hop.model or "", hop.fast), request, endpoint, us_only)
        fixed += tokens * _most_in(other, prompt.ttl) + (hop.max_tokens or 0) * other.output
        fixed_tokens += tokens + (hop.max_tokens or 0)
        if hop.max_tokens is None:
            each, each_tokens = each + other.output, each_tokens + 1
    return Quote((fixed, fixed_tokens), (each, each_tokens), (ceil(likely), likely_tokens))
