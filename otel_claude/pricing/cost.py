"""The bill for a reply, and the worst that a request could cost."""

from __future__ import annotations

from math import ceil
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from ..formats.prompt import FIVE_MINUTES, NO_CACHE, ONE_HOUR, Prompt
from ..formats.reply import Reply, Usage
from ..formats.request import Request
from . import NANO
from .prefixes import CachedTokens
from .rates import ModelRates, PriceList, Rates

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
    (nano, tokens), rates = held, ModelRates((Rates(0, 0, 0, 0, 0, 0),), 0, None, (0, 0))
    prompt = min(tokens, prompt_tokens)
    line = Line(model, nano, ESTIMATED, Usage("", prompt, prompt, 0, 0, tokens - prompt), rates)
    return Bill((line,), nano, prompt, tokens - prompt, ESTIMATED)


def _cloud_surcharge(endpoint: Endpoint, model: str) -> float:
    """What an endpoint adds to the list price. Only the request shows it: a reply names no region."""
    provider, region = endpoint.provider, endpoint.region
    if provider == "aws.bedrock":
        if "us-gov" in model or (region or "").startswith("us-gov"):
            return _GOVCLOUD_SURCHARGE
        return 1 if "global." in model else _SURCHARGE
    return _SURCHARGE if provider == "gcp.vertex_ai" and region != "global" else 1


def bill(
    prices: PriceList, reply: Reply, usages: tuple[Usage, ...], request: Request, ttl: int, endpoint: Endpoint
) -> Bill:
    """`usages` are the reply's own, or estimates. `ttl` prices the cache writes whose lifetime the usage omits."""
    measured, surcharge = reply.measured, _cloud_surcharge(endpoint, request.model)
    fast = reply.fast or (request.fast and not measured and not reply.usages[-1].prompt)
    us_only = reply.us_only or (request.geo == "us" and not measured)
    stands_in, is_claudes = _identify(prices, reply.model, request, endpoint)
    lines: list[Line] = []
    nano = input_tokens = output_tokens = 0
    basis = line_basis = LIST if measured else ESTIMATED
    for usage in usages:
        model = usage.model or reply.model or request.model
        own = not usage.model or usage.model in (reply.model, request.model)
        if own and stands_in:
            rates = prices.dearest(request.model, fast, endpoint)
        else:
            rates = prices.rates(model, request.model if own else model, fast and own, endpoint)
        size, factor = usage.prompt, _factor(rates, surcharge, us_only)
        fees = 0 if lines else round(reply.searches * rates.search)
        amount = round(_token_cost(rates.at(size), usage, ttl) * factor) + fees
        lines.append(Line(model, amount, ASSUMED if rates.assumed else line_basis, usage, rates, factor, fees, ttl))
        nano, input_tokens, output_tokens = nano + amount, input_tokens + size, output_tokens + usage.output
        if rates.assumed:
            basis = ASSUMED
    listed = Bill(tuple(lines), nano, input_tokens, output_tokens, basis)
    if not is_claudes:
        return _restated(listed, 0, LIST)
    if not reply.stated_usd or lines[-1].rates.is_own:
        return listed
    if reply.is_fee_only:
        return _restated(listed, nano + round(reply.stated_usd * NANO), basis)
    return _restated(listed, round(reply.stated_usd * NANO), LIST)


def _identify(prices: PriceList, served: str, request: Request, endpoint: Endpoint) -> tuple[bool, bool]:
    """Whether the reply leaves its model unsaid, and whether it counts. Remembers what an alias stood for."""
    if not served:
        return True, True
    if served == request.model and not endpoint.is_routed():
        return prices.rates("", served, False, endpoint).assumed, True
    asked = prices.rates("", request.model, False, endpoint)
    if served == request.model and asked.assumed:
        return True, True
    if endpoint.is_routed() and not prices.is_metered(served):
        return False, False
    is_alias = endpoint.is_routed() or asked != prices.rates(served, request.model, False, endpoint)
    if is_alias and not request.fallbacks:
        prices.note_served(endpoint.server(), request.model, served)
    return False, True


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


def total(bills: list[Bill]) -> tuple[int, str]:
    """Nano-dollars, and the least sure basis."""
    return sum(bill.nano for bill in bills), max((bill.basis for bill in bills), key=BASES.index, default=LIST)


def _token_cost(rates: Rates, usage: Usage, ttl: int) -> float:
    cost = usage.input * rates.input + usage.cache_read * rates.cache_read + usage.output * rates.output
    if usage.cache_write:
        long = written_for_an_hour(usage, ttl)
        cost += long * rates.write_1h + (usage.cache_write - long) * rates.write_5m
    return cost


def written_for_an_hour(usage: Usage, ttl: int) -> int:
    """A stream's split can be stale. What it leaves out has the longest lifetime that was asked for."""
    long = min(usage.written_1h, usage.cache_write)
    return max(long, usage.cache_write - usage.written_5m) if ttl == ONE_HOUR else long


def _factor(rates: ModelRates, surcharge: float, us_only: bool) -> float:
    """Older models cost the same in every region but GovCloud."""
    if surcharge > _SURCHARGE or (surcharge > 1 and rates.version >= _REGIONAL_SINCE):
        return surcharge
    return _SURCHARGE if us_only and rates.version >= _US_ONLY_SINCE else 1


def quote(prices: PriceList, request: Request, prompt: Prompt, endpoint: Endpoint, cached: int = 0) -> Quote:
    """A cautious input at the dearest rate that it can incur, and the same again for each server-side fallback.

    `cached` tokens are held at the read price, except for a fallback, whose model has its own cache.
    """
    surcharge = _cloud_surcharge(endpoint, request.model)
    us_only = request.geo != "global"  # a workspace's default may be US-only, which the request does not show
    tokens = max(cached, prompt.cautious - (cached.overestimate if isinstance(cached, CachedTokens) else 0))
    model, toolset = prices.dearest(request.model, request.fast, endpoint), prompt.head.toolset
    rates, factor = model.at(tokens), _factor(model, surcharge, us_only)
    input_rate = _dearest_input(rates, prompt.ttl) * factor
    fixed, each = cached * rates.cache_read * factor + (tokens - cached) * input_rate, rates.output * factor
    allowance, more_tokens = toolset.found_tokens * input_rate + toolset.searches * model.search, toolset.found_tokens
    fixed_tokens, passes = tokens, 1
    if (advisor := request.advisor) is not None:
        # Each use has the advisor read all that there is so far, and the model then read it again and write on.
        uses, advice = advisor.max_uses or 1, advisor.max_tokens or _LIKELY_ADVICE
        model = prices.dearest(advisor.model, False, endpoint)
        rates, factor = model.at(tokens + uses * advice), _factor(model, surcharge, us_only)
        reading = _dearest_input(rates, ONE_HOUR if advisor.is_cached else NO_CACHE) * factor
        earlier = advice * (uses - 1) // 2  # the advice before a use, on average
        a_use = (tokens + earlier) * reading + advice * rates.output * factor + fixed + (earlier + advice) * input_rate
        tokens_a_use = 2 * (tokens + earlier + advice)
        if advisor.max_uses and advisor.max_tokens:
            fixed, fixed_tokens = fixed + uses * a_use, fixed_tokens + uses * tokens_a_use
            each, passes = each + uses * (each + reading + input_rate), passes + 3 * uses
        else:
            allowance, more_tokens = allowance + uses * a_use, more_tokens + uses * tokens_a_use
    for hop in request.fallbacks:
        model = prices.rates("", hop.model or "", hop.fast)
        rates, factor = model.at(tokens), _factor(model, surcharge, us_only)
        fixed += (tokens * _dearest_input(rates, prompt.ttl) + (hop.max_tokens or 0) * rates.output) * factor
        fixed_tokens += tokens + (hop.max_tokens or 0)
        if hop.max_tokens is None:
            each, passes = each + rates.output * factor, passes + 1
    return Quote((fixed, fixed_tokens), (each, passes), (ceil(allowance), more_tokens))


def _dearest_input(rates: Rates, ttl: int) -> float:
    return max(rates.input, rates.write_1h if ttl == ONE_HOUR else rates.write_5m if ttl == FIVE_MINUTES else 0)
