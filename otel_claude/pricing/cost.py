"""The bill for a reply, and the worst that a request could cost."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from ..formats.messages import Reply, Request, Usage
from ..formats.prompt import FIVE_MINUTES, NO_CACHE, ONE_HOUR, Prompt
from . import NANO
from .estimates import NOTHING_CACHED, Cached
from .rates import NO_RATES, ModelRates, PriceList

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
    rates: ModelRates
    surcharge: float = 1
    fees: int = 0
    """The part of `nano` that paid for searches."""
    ttl: int = 0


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
    line = Line(model, nano, ESTIMATED, Usage("", prompt, prompt, 0, 0, tokens - prompt), NO_RATES)
    return Bill((line,), nano, prompt, tokens - prompt, ESTIMATED)


def bill(
    prices: PriceList, reply: Reply, usages: tuple[Usage, ...], request: Request, ttl: int, endpoint: Endpoint
) -> Bill:
    """`usages` are the reply's own, or estimates. `ttl` prices the cache writes whose lifetime the usage omits."""
    measured = reply.measured
    fast = reply.fast or (request.fast and not measured and not reply.usages[-1].prompt)
    us_only = reply.us_only or (request.geo == "us" and not measured)
    served = prices.of_reply(reply.model, request, fast, endpoint)
    lines: list[Line] = []
    nano = input_tokens = output_tokens = 0
    basis = line_basis = LIST if measured else ESTIMATED
    for usage in usages:
        model, rates = usage.model or reply.model or request.model, served
        if usage.model and usage.model != reply.model:
            rates = prices.rates(model, model, fast and model == request.model, endpoint)
        size, factor = usage.prompt, _surcharge(rates, request, endpoint, us_only)
        tier, long = rates.at(size), written_for_an_hour(usage, ttl) if usage.cache_write else 0
        cost = usage.input * tier.input + usage.cache_read * tier.cache_read + usage.output * tier.output
        cost += long * tier.write_1h + (usage.cache_write - long) * tier.write_5m
        fees = 0 if lines else round(reply.searches * rates.search)
        amount = round(cost * factor) + fees
        lines.append(Line(model, amount, ASSUMED if rates.assumed else line_basis, usage, rates, factor, fees, ttl))
        nano, input_tokens, output_tokens = nano + amount, input_tokens + size, output_tokens + usage.output
        if rates.assumed:
            basis = ASSUMED
    listed = Bill(tuple(lines), nano, input_tokens, output_tokens, basis, reply.searches)
    if not reply.stated_usd or served.is_fixed:
        return listed
    if reply.is_fee_only:
        return _restated(listed, nano + round(reply.stated_usd * NANO), basis)
    return _restated(listed, round(reply.stated_usd * NANO), LIST)


def _restated(listed: Bill, nano: int, basis: str) -> Bill:
    """With another total, which its lines and their rates share in proportion."""
    scale, left, lines = nano / (listed.nano or 1), nano, []
    for line in listed.lines:
        amount = left if line is listed.lines[-1] else int(line.nano * scale)
        lines.append(
            replace(line, nano=amount, basis=basis, surcharge=line.surcharge * scale, fees=int(line.fees * scale))
        )
        left -= amount
    return replace(listed, lines=tuple(lines), nano=nano, basis=basis)


def total(bills: Sequence[Bill]) -> tuple[int, str]:
    """Nano-dollars, and the least sure basis."""
    return sum(bill.nano for bill in bills), max((bill.basis for bill in bills), key=BASES.index, default=LIST)


def written_for_an_hour(usage: Usage, ttl: int) -> int:
    """A stream's split can be stale. What it leaves out has the longest lifetime that was asked for."""
    long = min(usage.written_1h, usage.cache_write)
    return max(long, usage.cache_write - usage.written_5m) if ttl == ONE_HOUR else long


def _surcharge(rates: ModelRates, request: Request, endpoint: Endpoint, us_only: bool) -> float:
    """The factor on the list price. A reply names no region, and older models cost the same in all but GovCloud."""
    if endpoint.provider == "aws.bedrock":
        if "us-gov" in request.model or (endpoint.region or "").startswith("us-gov"):
            return _GOVCLOUD_SURCHARGE
        is_regional = "global." not in request.model
    else:
        is_regional = endpoint.provider == "gcp.vertex_ai" and endpoint.region != "global"
    if (is_regional and rates.version >= _REGIONAL_SINCE) or (us_only and rates.version >= _US_ONLY_SINCE):
        return _SURCHARGE
    return 1


class _Pass(Struct, frozen=True, gc=False):
    """The most that a token of each kind can cost in one pass over a prompt."""

    input: float
    cache_read: float
    output: float


def _pass(model: ModelRates, tokens: int, ttl: int, request: Request, endpoint: Endpoint) -> _Pass:
    us_only = request.geo != "global"  # a workspace's default may be US-only, which the request does not show
    rates, factor = model.at(tokens), _surcharge(model, request, endpoint, us_only)
    written = {FIVE_MINUTES: rates.write_5m, ONE_HOUR: rates.write_1h}.get(ttl, 0)
    return _Pass(max(rates.input, written) * factor, rates.cache_read * factor, rates.output * factor)


def quote(
    prices: PriceList, request: Request, prompt: Prompt, endpoint: Endpoint, known: Cached = NOTHING_CACHED
) -> Quote:
    """A cautious input at the dearest rate that it can incur, and the same again for an advisor or a fallback.

    `known` tokens are held at the read price, except for those two, whose models have their own caches.
    """
    cached, tokens = known.tokens, max(known.tokens, prompt.cautious - known.overestimate)
    model, toolset = prices.dearest(request.model, request.fast, endpoint), prompt.head.toolset
    own = _pass(model, tokens, prompt.ttl, request, endpoint)
    fixed, fixed_tokens = cached * own.cache_read + (tokens - cached) * own.input, tokens
    each, each_tokens = own.output, 1
    likely, likely_tokens = toolset.found_tokens * own.input + toolset.searches * model.search, toolset.found_tokens
    if (advisor := request.advisor) is not None:
        # Each use has the advisor read all that there is so far, and the model then read it again and write on.
        uses, advice = advisor.max_uses or 1, advisor.max_tokens or _LIKELY_ADVICE
        model, ttl = prices.dearest(advisor.model, False, endpoint), ONE_HOUR if advisor.is_cached else NO_CACHE
        other = _pass(model, tokens + uses * advice, ttl, request, endpoint)
        earlier = advice * (uses - 1) // 2  # the advice before a use, on average
        a_use = (tokens + earlier) * other.input + advice * other.output + fixed + (earlier + advice) * own.input
        tokens_a_use = 2 * (tokens + earlier + advice)
        if advisor.max_uses and advisor.max_tokens:
            fixed, fixed_tokens = fixed + uses * a_use, fixed_tokens + uses * tokens_a_use
            each, each_tokens = each + uses * (own.output + other.input + own.input), each_tokens + 3 * uses
        else:
            likely, likely_tokens = likely + uses * a_use, likely_tokens + uses * tokens_a_use
    for hop in request.fallbacks:
        other = _pass(prices.rates("", hop.model or "", hop.fast), tokens, prompt.ttl, request, endpoint)
        fixed += tokens * other.input + (hop.max_tokens or 0) * other.output
        fixed_tokens += tokens + (hop.max_tokens or 0)
        if hop.max_tokens is None:
            each, each_tokens = each + other.output, each_tokens + 1
    return Quote((fixed, fixed_tokens), (each, each_tokens), (ceil(likely), likely_tokens))
