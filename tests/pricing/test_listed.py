"""Any later genai-prices may be installed. These notice when its data changes shape, and show what happens then."""

import copy
import sys
from datetime import UTC, datetime
from decimal import Decimal

import genai_prices.data
import pytest
from genai_prices import Usage, calc_price
from genai_prices.types import ModelInfo, ModelPrice

from otel_claude import Price
from otel_claude.pricing import names
from otel_claude.pricing.names import read_name
from otel_claude.pricing.rates import PriceList, claude_listings

from .test_pricing import BOTH, cost

NOW = datetime(2027, 1, 2, tzinfo=UTC)
ANTHROPIC = next(provider for provider in genai_prices.data.providers if provider.id == "anthropic")


def test_every_listed_claude_model_is_read_under_a_name_of_its_own():
    assert len(claude_listings(NOW)) == len(ANTHROPIC.models)


def test_the_list_still_has_every_kind_of_rate_in_the_same_units():
    listings = claude_listings(NOW)
    rates = {"cache_read": 0.3, "cache_write": 3.75, "cache_write_1h": 6, "web_search": 10, "context_window": 200_000}
    tiers = listings[read_name("claude-sonnet-4-5")].standard
    assert (tiers[0], tiers[200_000].input) == (Price(input=3, output=15, **rates), 6)
    assert listings[read_name("claude-opus-5")].fast[0].output == 50


def test_the_list_has_no_rate_for_claude_that_we_ignore():
    used = {name for model in ANTHROPIC.models for name, rate in vars(model.get_prices(NOW)).items() if rate}
    rates = ("input", "output", "cache_read", "cache_write", "cache_write_1h")
    assert used == {"web_searches_kcount", *(f"{rate}_mtok" for rate in rates)}


def priced(prices):
    def change(monkeypatch):
        provider = copy.copy(ANTHROPIC)
        provider.models = [ModelInfo(id="claude-sonnet-4-6", match=None, prices=prices)]
        monkeypatch.setattr(genai_prices.data, "providers", [provider])

    return change


@pytest.mark.provokes_faults
@pytest.mark.parametrize(
    "change",
    [
        lambda monkeypatch: monkeypatch.setitem(sys.modules, "genai_prices.data", None),
        lambda monkeypatch: monkeypatch.setattr(genai_prices.data, "providers", []),
        lambda monkeypatch: monkeypatch.setattr(genai_prices.data, "providers", {"anthropic": ANTHROPIC}),
        priced({"input": 3, "output": 15}),
        priced(ModelPrice(input_per_token=Decimal(3), output_per_token=Decimal(15))),
        priced(ModelPrice(input_mtok=Decimal(0), output_mtok=Decimal(0))),
        priced(ModelPrice(input_mtok={"usd": 3}, output_mtok={"usd": 15})),
    ],
)
def test_a_changed_shape_gives_the_dearest_price_and_an_error(seen, monkeypatch, caplog, change):
    calc_price(Usage(), "claude-sonnet-4-6")  # the fake's own bill loads the list while it is whole
    change(monkeypatch)
    assert cost(BOTH) == 9 == pytest.approx(seen.cost(basis="assumed"))
    assert "ERROR" in {record.levelname for record in caplog.records}


PROFILE = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/abc"


@pytest.mark.parametrize(
    ("model", "is_metered", "most_output"),
    [
        ("us.anthropic.claude-opus-4-1-20250805-v1:0", True, 32_000),
        ("anthropic/claude-3.5-haiku", True, 8192),
        ("claude-3-haiku-20240307", True, 4096),
        ("claude-haiku-4-5", True, 64_000),
        ("claude-opus-5-6", True, 128_000),
        ("claude-ballad-latest", True, 128_000),
        (PROFILE, True, 128_000),
        ("house", True, 64_000),
        ("gpt-5", False, 128_000),
        ("us.amazon.nova-pro-v1:0", False, 128_000),
        ("arn:aws:bedrock:us-east-1:123456789012:inference-profile/us.amazon.nova-pro-v1:0", False, 128_000),
    ],
)
def test_which_models_are_metered_and_how_much_they_can_write(model, is_metered, most_output):
    prices = PriceList({"house": "claude-sonnet-4-5"})
    (served,) = prices.stands_for(model, ("", 0))
    assert (prices.is_metered(model), names.most_output(read_name(served))) == (is_metered, most_output)
