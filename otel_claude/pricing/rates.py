"""What a model's tokens cost: the user's prices first, then the list, and else the dearest that is likely.

The list is the one that genai-prices bundles. Where the shape of its data has changed, a model has no list price, and
so is charged as the dearest: never as free.
"""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from .. import checks, forks
from ..faults import contained
from .names import NO_VERSION, ClaudeName, Version, is_inference_profile, read_name

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice, Provider

    from ..engine.inputs import Endpoint
    from ..formats.messages import Request

_NANO_A_TOKEN = 1000  # for a price of one dollar a million
_NANO_A_SEARCH = 1e6  # for a price of one dollar a thousand
_FAST_FACTOR = 2
_DEARER_FAST_FACTORS = {ClaudeName("opus", (4, 6)): 6, ClaudeName("opus", (4, 7)): 6}
_MOST_REMEMBERED, _MOST_SERVED = 4096, 16
_RECENT_SECONDS = 3600
_FRESH_SECONDS = 1800  # list prices change on the hour or the half hour
_CURRENT_SINCE, _NEWEST = (4, 5), (99, 0)
_SAME_FAMILY = {"mythos": "fable"}  # one model under two names, which the list prices alike
_RATES = ("input", "output", "cache_read", "cache_write", "cache_write_1h")
_LONGEST_NAME = 200


@dataclass(frozen=True, kw_only=True)
class Price:
    """Dollars per million tokens.

    Cache rates left out keep the listed model's ratios to `input`, or else the usual 0.1, 1.25 and 2.
    """

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    cache_write_1h: float | None = None
    web_search: float = 10.0
    """Dollars per thousand searches."""
    context_window: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, checks.amount(f"Price.{field.name}", value))


Tiers = dict[int, Price]
"""The price of a prompt of more than so many tokens."""


class Listing(NamedTuple):
    standard: Tiers
    fast: Tiers | None = None


_DEAREST_KNOWN = Listing({0: Price(input=15, output=75)})
_LEFT_OFF_THE_LIST = {ClaudeName("mythos", NO_VERSION): Listing({0: Price(input=25, output=125)})}  # the preview

PriceSetting = Price | Mapping[str, float] | str
Server = tuple[str, int]


class Rates(Struct, frozen=True, gc=False):
    """Nano-dollars a token, for prompts of more than `above` tokens."""

    above: int
    input: float
    cache_read: float
    write_5m: float
    write_1h: float
    output: float


_USUAL_RATIOS = Rates(0, 1, 0.1, 1.25, 2, 5)


class ModelRates(Struct, frozen=True, gc=False):
    """One model's rates as they are now."""

    tiers: tuple[Rates, ...]
    """The one for the longest prompts first."""
    search: float
    window: int | None
    version: Version
    assumed: bool = False
    is_fixed: bool = False
    """Whether they stand against a cost that a relay states, as those of `prices=` do."""
    is_alias: bool = False
    """Whether the request's name is not this model's own."""

    def at(self, prompt: int) -> Rates:
        for tier in self.tiers:
            if prompt > tier.above:
                break
        return tier


NO_RATES = ModelRates((Rates(0, 0, 0, 0, 0, 0),), 0, None, NO_VERSION, is_fixed=True)


class PriceList:
    def __init__(self, prices: Mapping[str, PriceSetting] | None = None) -> None:
        if not isinstance(prices, Mapping | None):
            raise TypeError(f"prices must map model names to Price(...), not be a {type(prices).__name__}")
        self._own = {model: _checked(model, price) for model, price in (prices or {}).items()}
        self._found = lru_cache(_MOST_REMEMBERED)(self._find)
        self._served: LRUCache[tuple[Server, str], dict[str, float]] = LRUCache(_MOST_REMEMBERED)
        """The models that have answered to a name, and when each last did, the latest last."""
        self._has_served = False

    def rates(self, served: str, requested: str, fast: bool, endpoint: Endpoint | None = None) -> ModelRates:
        """Of the model that a reply names, or else of the one requested."""
        model, period = served or requested, time.time() // _FRESH_SECONDS
        rates = self._found(model, requested, fast, "", period)
        if endpoint is None or not (rates.assumed or rates.version == NO_VERSION):  # Claude's are the same anywhere
            return rates
        return self._found(model, requested, fast, endpoint.server()[0], period)

    def of_reply(self, served: str, request: Request, fast: bool, endpoint: Endpoint) -> ModelRates:
        """Also remembers which model an alias has stood for."""
        rates = self.rates(served, request.model, fast, endpoint)
        if not served or (served == request.model and rates.assumed):
            return self.dearest(request.model, fast, endpoint)
        is_routed = endpoint.is_routed
        if is_routed and not self.is_metered(served):
            return NO_RATES
        if (is_routed or rates.is_alias) and not request.fallbacks:
            key = endpoint.server(), request.model
            with forks.held_off:
                others = [pair for pair in self._served.get(key, {}).items() if pair[0] != served]
                self._served[key], self._has_served = dict([*others[-_MOST_SERVED:], (served, time.time())]), True
        return rates

    def dearest(self, name: str, fast: bool, endpoint: Endpoint) -> ModelRates:
        """Where no reply says which model serves: the dearest that has recently answered to this name."""
        own = self.rates("", name, fast, endpoint)
        if not self._has_served:
            return own
        served = self._served_as(endpoint.server(), name, or_last=own.assumed)
        models = [self.rates(model, name, fast, endpoint) for model in served]
        if not (models and (own.assumed or endpoint.is_routed)):
            models.append(own)
        return _dearest(models)

    def has_served_claude(self, server: Server, name: str) -> bool:
        """Whether it has recently, so that a request for this name is held though the name is not Claude's."""
        return any(map(self.is_metered, self._served_as(server, name, or_last=False)))

    def _served_as(self, server: Server, name: str, or_last: bool) -> list[str]:
        """The recent ones. `or_last` falls back on the last of all, since most aliases mean one model for good."""
        if not self._has_served:
            return []
        with forks.held_off:
            served = self._served.get((server, name), {})
        since = time.time() - _RECENT_SECONDS
        recent = [model for model, at in served.items() if at > since]
        return list(served)[-1:] if or_last and not recent else recent

    def is_metered(self, model: str) -> bool:
        """Whether a call counts, in a format that other vendors' models use too."""
        return model in self._own or read_name(model) is not None or is_inference_profile(model)

    def stands_for(self, name: str, server: Server) -> list[str]:
        """The models behind an alias, as far as `prices=` and its replies have shown; or else the name itself."""
        if isinstance(alias := self._own.get(name), str):
            return [alias]
        if read_name(name) is None:
            return self._served_as(server, name, or_last=True) or [name]
        return [name]

    def _find(self, served: str, requested: str, fast: bool, host: str, period: float) -> ModelRates:
        now = datetime.fromtimestamp(period * _FRESH_SECONDS, UTC)
        name, asked = read_name(served), read_name(requested)
        listing = _listing(served, host, now)
        is_as_asked = name is None or asked is None or name.at_standard_speed() == asked.at_standard_speed()
        fast = fast or _is_sold_fast(served) or (is_as_asked and _is_sold_fast(requested))
        # The requested name may be an alias, or a relay's name for the model.
        may_be_alias = is_as_asked or listing is None or _listing(requested, host, now) is None
        key = self._own_key([served, requested] if may_be_alias else [served], name, fast)
        own = None if key is None else self._own[key]
        if isinstance(own, Price):
            rates = _own_rates(own, listing, name, _fast_factor(name) if fast and not _is_sold_fast(key or "") else 1)
        else:
            if own is not None:
                name, listing, fast = read_name(own), _listing(own, host, now), fast or _is_sold_fast(own)
            rates = _assumed_rates(name, fast, now) if listing is None else _listed_rates(listing, name, fast)
        is_alias = served != requested and (asked is None or asked != read_name(served))
        return replace(rates, is_fixed=own is not None, is_alias=is_alias)

    def _own_key(self, spellings: list[str], name: ClaudeName | None, fast: bool) -> str | None:
        """The user's entry under one of these very names, or else under another name of the same model."""
        keys = [spelling for spelling in spellings if spelling in self._own]
        if name is not None and name.version != NO_VERSION:
            for same in (name._replace(fast=fast), name.at_standard_speed()):
                keys += [key for key in self._own if read_name(key) == same]
        return keys[0] if keys else None


def _checked(model: object, price: object) -> Price | str:
    if not isinstance(model, str):
        raise TypeError(f"prices: a model's name must be text, not {model!r}")
    if isinstance(price, Mapping):
        try:
            return Price(**price)
        except (TypeError, ValueError) as error:
            raise type(error)(f"prices[{model!r}]: {error}") from None
    if isinstance(price, str) and _listing(price, "", datetime.now(UTC)) is None:
        raise ValueError(f"prices[{model!r}]: there is no list price for {price!r}; give a Price(input=, output=)")
    if not isinstance(price, Price | str):
        raise TypeError(f"prices[{model!r}] must be a Price, a dict of its fields, or a listed model's name")
    return price


def _is_sold_fast(model: str) -> bool:
    name = read_name(model)
    return name is not None and name.fast


def _fast_factor(name: ClaudeName | None) -> float:
    """For a model whose fast rates are not on the list."""
    return _DEARER_FAST_FACTORS.get(name.at_standard_speed(), _FAST_FACTOR) if name else _FAST_FACTOR


def _listing(model: str, host: str, now: datetime) -> Listing | None:
    name = read_name(model)
    if name is None:
        return _other_listing(model, host, now)
    name, listings = name.at_standard_speed(), claude_listings(now) or {}
    return listings.get(name) or listings.get(name._replace(family=_family(name))) or _LEFT_OFF_THE_LIST.get(name)


def _in_nano(above: int, price: Price, factor: float, like: Rates = _USUAL_RATIOS) -> Rates:
    """Cache rates that `price` leaves out get the ratios that they have in `like`."""

    def nano(rate: float | None, usual: float) -> float:
        return (price.input * usual / like.input if rate is None else rate) * factor * _NANO_A_TOKEN

    return Rates(
        above,
        nano(price.input, like.input),
        nano(price.cache_read, like.cache_read),
        nano(price.cache_write, like.write_5m),
        nano(price.cache_write_1h, like.write_1h),
        nano(price.output, like.output),
    )


def _listed_rates(listing: Listing, name: ClaudeName | None, fast: bool) -> ModelRates:
    prices = listing.fast if fast and listing.fast else listing.standard
    factor = _fast_factor(name) if fast and not listing.fast else 1
    tiers = tuple(_in_nano(above, prices[above], factor) for above in sorted(prices, reverse=True))
    base = prices[0]
    return ModelRates(tiers, base.web_search * _NANO_A_SEARCH, base.context_window, _version(name))


def _own_rates(price: Price, listing: Listing | None, name: ClaudeName | None, factor: float) -> ModelRates:
    like = _in_nano(0, listing.standard[0], 1) if listing else _USUAL_RATIOS
    window = price.context_window or (listing.standard[0].context_window if listing else None)
    return ModelRates((_in_nano(0, price, factor, like),), price.web_search * _NANO_A_SEARCH, window, _version(name))


def _assumed_rates(name: ClaudeName | None, fast: bool, now: datetime) -> ModelRates:
    """The highest rates among the current models of its family, or else among all of Claude's."""
    listings = claude_listings(now) or {}
    relatives = [
        listing
        for other, listing in listings.items()
        if name is not None and _family(other) == _family(name) and other.version >= _CURRENT_SINCE
    ]
    models = [_listed_rates(listing, None, fast) for listing in relatives or (*listings.values(), _DEAREST_KNOWN)]
    return ModelRates(_dearest(models).tiers, Price.web_search * _NANO_A_SEARCH, None, _NEWEST, assumed=True)


def _dearest(models: list[ModelRates]) -> ModelRates:
    """The highest of each rate."""
    if len(models) == 1:
        return models[0]
    tiers = []
    for above in sorted({tier.above for model in models for tier in model.tiers}, reverse=True):
        candidates = [model.at(above + 1) for model in models]
        dearest = (max(getattr(tier, rate) for tier in candidates) for rate in Rates.__struct_fields__[1:])
        tiers.append(Rates(above, *dearest))
    search, version = max(model.search for model in models), max(model.version for model in models)
    return ModelRates(tuple(tiers), search, None, version, any(model.assumed for model in models))


def _family(name: ClaudeName) -> str:
    return _SAME_FAMILY.get(name.family, name.family)


def _version(name: ClaudeName | None) -> Version:
    if name is None:
        return NO_VERSION
    return _NEWEST if name.version == NO_VERSION else name.version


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
def _other_listing(name: str, host: str, now: datetime) -> Listing | None:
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
