"""The price list that genai-prices bundles. Only this file knows the shape of its data.

Where that shape has changed, a model has no list price, and so is charged as the dearest: never as free.
"""

from __future__ import annotations

import re
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import forks
from ..faults import contained
from .names import ClaudeName, read_name
from .price import Price

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice, Provider

_RATES = ("input", "output", "cache_read", "cache_write", "cache_write_1h")
_LONGEST_NAME = 200

Tiers = dict[int, Price]
"""The price of a prompt of more than so many tokens."""


class Listing(NamedTuple):
    standard: Tiers
    fast: Tiers | None = None


@contained
def claude_listings(now: datetime) -> dict[ClaudeName, Listing]:
    """The clouds and relays charge Anthropic's rates, so their own entries are not read."""
    models = next(provider.models for provider in _providers() if provider.id == "anthropic")
    return {name: listing for model in models if (name := read_name(model.id)) and (listing := _claude(model, now))}


@contained
def _claude(model: ModelInfo, now: datetime) -> Listing:
    standard = _tiers(model, model.get_prices(now))
    if not all(price.input and price.output for price in standard.values()):
        raise ValueError("no Claude model is free")
    fast = _tiers(model, model.get_prices(now, {"speed": "fast"}))
    return Listing(standard, None if fast == standard else fast)


@contained
def other_listing(name: str, host: str, now: datetime) -> Listing | None:
    """Another vendor's model: by the host's list, by OpenRouter's for a name such as `vendor/model`, or by its own."""
    name, providers = name[-_LONGEST_NAME:].lower(), _providers()
    sellers = [provider for provider in providers if re.match(provider.api_pattern, f"https://{host}/")]
    sellers += [provider for provider in providers if provider.id == "openrouter" and "/" in name]
    sellers += [provider for provider in providers if provider.model_match and provider.model_match.is_match(name)]
    for model in filter(None, (seller.find_model(name) for seller in sellers)):
        prices = model.get_prices(now)
        if prices.input_mtok and prices.output_mtok:
            return Listing(_tiers(model, prices, unlisted=prices.input_mtok))
    return None


def _providers() -> list[Provider]:
    with forks.held_off:  # a child would wait for ever for a half-imported module
        from genai_prices.data import providers  # slow to import, so not before the first price

    return providers


def _tiers(model: ModelInfo, prices: ModelPrice, unlisted: object = None) -> Tiers:
    rates = {name: getattr(prices, f"{name}_mtok") or unlisted for name in _RATES}
    rates["web_search"] = prices.web_searches_kcount or Price.web_search
    starts = {0, *(tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ()))}
    window = model.context_window
    return {
        start: Price(**{name: _rate_above(rate, start) for name, rate in rates.items()}, context_window=window)
        for start in starts
    }


def _rate_above(rate: Any, above: int) -> Any:
    if not hasattr(rate, "tiers"):
        return rate
    return next((tier.price for tier in reversed(rate.tiers) if tier.start <= above), rate.base)
