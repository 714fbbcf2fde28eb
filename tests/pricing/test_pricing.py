"""What a call costs. Expected figures are worked by hand, in dollars a million tokens."""

import anthropic
import pytest
import time_machine
from genai_prices import Usage, calc_price
from genai_prices.data import providers
from hypothesis import given, settings
from hypothesis import strategies as st

import otel_claude
from otel_claude import Limits, Price
from otel_claude.testing import FakeClaude, Reply
from tests.support import MODEL, params, user

M = 1_000_000


def cached(ttl):
    return user([{"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral", "ttl": ttl}}])


def cost(usage, model=MODEL, served=None, client=FakeClaude.client, stream=False, content=(), **request):
    """Of a reply that reports exactly `usage`."""
    usage = {"input_tokens": 0, "output_tokens": 0} | usage

    def relay(event):
        event = event | {"message": relay(event["message"])} if "message" in event else event
        return event | {"usage": usage} if "usage" in event else event

    fake = FakeClaude([Reply(list(content), fields={"model": served} if served else {})], relay=relay)
    with otel_claude.run() as run:
        list(client(fake).messages.create(**params(model=model, stream=stream, **request)))
    return pytest.approx(run.usd, abs=1e-8)


BOTH = {"input_tokens": 100_000, "output_tokens": 100_000}
WRITTEN = {"cache_creation_input_tokens": M}
SPLIT = {"cache_creation": {"ephemeral_5m_input_tokens": 300_000, "ephemeral_1h_input_tokens": 200_000}}
ITERATIONS = [
    {"type": "compaction", **BOTH},
    {"type": "advisor_message", "model": "claude-opus-4-8", **BOTH},
    {"type": "message", "input_tokens": 1000, "output_tokens": 0},
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("usage", "request_", "usd"),
    [
        (BOTH, {}, 1.8),
        ({"cache_read_input_tokens": M}, {}, 0.3),
        ({"cache_read_input_tokens": M}, {"model": "claude-fable-5-1"}, 0.25),
        (WRITTEN, {"messages": cached("5m")}, 3.75),
        (WRITTEN, {"messages": cached("1h")}, 6),
        (WRITTEN | SPLIT, {"messages": cached("1h")}, 0.3 * 3.75 + 0.7 * 6),
        (BOTH | {"output_tokens_details": {"thinking_tokens": 90_000}}, {}, 1.8),
        ({"input_tokens": 1000, "output_tokens": 1, "iterations": ITERATIONS}, {}, 1.8 + 3 + 0.003),
        (BOTH | {"speed": "fast"}, {"model": "claude-opus-5"}, 6),
        (BOTH | {"speed": "standard"}, {"model": "claude-opus-5", "extra_body": {"speed": "fast"}}, 3),
        (BOTH | {"speed": "fast", "inference_geo": "us"}, {"model": "claude-opus-5"}, 6.6),
        (BOTH | {"speed": "fast"}, {"model": "claude-opus-4-6"}, 18),
        (BOTH, {"model": "anthropic/claude-opus-4.7-fast"}, 18),
        (BOTH, {"model": "claude-mythos-preview"}, 15),
        (BOTH, {"model": "claude-mythos-5"}, 6),
        ({"cache_read_input_tokens": M}, {"model": "claude-mythos-5-1"}, 0.25),
        (BOTH | {"inference_geo": "us"}, {}, 1.98),
        (BOTH | {"inference_geo": "us"}, {"model": "claude-sonnet-4-5"}, 1.8),
        ({"input_tokens": 200_000}, {"model": "claude-sonnet-4-5"}, 0.6),
        (BOTH | {"cache_read_input_tokens": 200_000}, {"model": "claude-sonnet-4-5"}, 0.6 + 2.25 + 0.12),
        ({"input_tokens": 900_000}, {}, 2.7),
        (BOTH | {"server_tool_use": {"web_search_requests": 3, "web_fetch_requests": 9}}, {}, 1.83),
        (BOTH, {"served": "claude-opus-4-8"}, 3),
        (BOTH, {"model": "my-deployment", "served": "claude-haiku-4-5-20251001"}, 0.6),
        (BOTH, {"model": "anthropic/claude-sonnet-4.6"}, 1.8),
    ],
)
def test_list_prices(seen, usage, request_, usd, stream):
    assert cost(usage, stream=stream, **request_) == usd
    assert seen.cost(basis="list") == pytest.approx(usd)


def bedrock(fake, region="us-east-1"):
    return anthropic.AnthropicBedrock(api_key="fake", aws_region=region, http_client=fake.http_client())


def vertex(region):
    return lambda fake: anthropic.AnthropicVertex(
        access_token="t", project_id="p", region=region, http_client=fake.http_client()
    )


@pytest.mark.parametrize(
    ("client", "model", "usd"),
    [
        (bedrock, "us.anthropic.claude-haiku-4-5-20251001-v1:0", 0.66),
        (bedrock, "global.anthropic.claude-haiku-4-5-20251001-v1:0", 0.6),
        (bedrock, "us.anthropic.claude-opus-4-6-v1", 3.3),
        (bedrock, "us.anthropic.claude-sonnet-4-20250514-v1:0", 1.8),
        (vertex("us-east5"), "claude-haiku-4-5@20251001", 0.66),
        (vertex("global"), "claude-haiku-4-5@20251001", 0.6),
    ],
)
def test_regional_endpoints_cost_a_tenth_more_from_4_5_on(seen, client, model, usd):
    assert cost(BOTH, model, client=client) == usd


@pytest.mark.parametrize(
    "model", ["us-gov.anthropic.claude-sonnet-4-5-v1:0", "anthropic.claude-3-5-sonnet-20240620-v1:0"]
)
def test_govcloud_costs_a_fifth_more_for_every_model(seen, model):
    assert cost(BOTH, model, client=lambda fake: bedrock(fake, "us-gov-west-1")) == 2.16


@pytest.mark.parametrize(
    ("name", "usd"),
    [
        ("anthropic/claude-4.6-sonnet-20260217", 1.8),
        ("claude-4.5-haiku/anthropic", 0.6),
        ("claude-4-opus-20250514", 9),
        ("claude-opus-41", 9),
        ("claude-opus-4.8", 3),
        ("Claude Opus 4.5", 3),
        ("claude-opus-4-5-thinking", 3),
        ("anthropic/claude-3.7-sonnet:thinking", 1.8),
        ("claude-opus-4-6[1m]", 3),
        ("claude-opus-5-6[1m]", 2.4),
        ("claude-relay/claude-haiku-4.5", 0.6),
        ("claude-2.1", 3.2),
        ("anthropic/claude-opus-4.8-fast", 6),
        ("claude-4.8-opus-fast-20260528", 6),
    ],
)
def test_a_relays_spelling_has_the_models_price(seen, name, usd):
    assert cost(BOTH, name) == cost(BOTH, "my-deployment", served=name).expected == usd
    assert seen.cost() == seen.cost(basis="list")


def test_a_fast_slug_is_fast_once_whatever_the_reply_says(seen):
    slug = "anthropic/claude-opus-4.8-fast"
    assert cost(BOTH, slug, served="claude-opus-4-8") == cost(BOTH | {"speed": "fast"}, slug).expected == 6
    assert cost(BOTH, slug, served="claude-haiku-4-5") == 0.6
    seen.instrument(prices={slug: Price(input=7, output=7)})
    assert (cost(BOTH, slug), cost(BOTH, "claude-opus-4-8")) == (1.4, 3)


@pytest.mark.parametrize(("name", "seller"), [("deepseek-v4-flash", "deepseek"), ("z-ai/glm-4.6", "openrouter")])
def test_another_vendors_model_has_its_listed_price(seen, name, seller):
    with time_machine.travel("2027-01-02 12:00:00+00:00"):
        theirs = calc_price(
            Usage(input_tokens=150_000, cache_read_tokens=50_000, output_tokens=100_000), name, provider_id=seller
        )
        assert cost(BOTH | {"cache_read_input_tokens": 50_000}, name) == float(theirs.total_price)
    assert 0 < seen.cost(basis="list") < 1


@pytest.mark.parametrize(("host", "usd"), [("api.z.ai", 0.42), ("open.bigmodel.cn", 0.3035)])
def test_a_model_that_two_vendors_sell_has_the_price_of_its_address(seen, host, usd):
    tokens = {"input_tokens": 10_000, "output_tokens": 10_000}
    assert cost(tokens, "glm-5", client=lambda fake: fake.client(base_url=f"https://{host}/api/anthropic")) == usd / 10


BYOK = {"is_byok": True, "cost": 0.05}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stated", "usd"),
    [
        ({"cost": 2.5}, 2.5),
        ({"cost": 0.9}, 0.9),
        ({"cost": 2.5, "iterations": ITERATIONS}, 2.5),
        ({"cost": 2.5, "is_byok": False, "cost_details": {"upstream_inference_cost": 2}}, 2.5),
        (BYOK | {"cost_details": {"upstream_inference_cost": 2}}, 2.05),
        (BYOK | {"cost": 0, "cost_details": {"upstream_inference_cost": 2}}, 2),
        (BYOK | {"cost_details": {"upstream_inference_cost": None}}, 1.85),
        *(({"cost": nonsense}, 1.8) for nonsense in (0, -1, True, "free", {"total": 1}, 1e300)),
    ],
)
def test_the_cost_that_a_relay_states_is_the_cost(seen, stated, usd, stream):
    assert cost(BOTH | stated, stream=stream) == usd == pytest.approx(seen.cost(basis="list"))


def test_a_stated_cost_is_split_by_source_and_gives_way_to_an_own_price(seen):
    fake = FakeClaude(Reply(input_tokens=100_000, output_tokens=100_000, usage={"cost": 3.6}))
    with otel_claude.run() as run:
        fake.client().messages.create(**params(max_tokens=100_000, timeout=20))
    assert (run.usd, run.costs["assistant"]) == (3.6, pytest.approx(3))
    seen.instrument(prices={MODEL: Price(input=1, output=1)})
    assert cost(BOTH | {"cost": 3.6}) == 0.2


def refusal(category, content=(), output=0, **usage):
    usage = {"input_tokens": 200_000, "output_tokens": output} | usage
    details = {"stop_details": {"type": "refusal", "category": category}}

    def relay(event):
        event = event | {"message": relay(event["message"])} if "message" in event else event
        event = event | {"delta": event["delta"] | details} if event["type"] == "message_delta" else event
        return event | {"usage": usage} if "usage" in event else event

    return FakeClaude([Reply(list(content), stop_reason="refusal", fields=details)], relay=relay)


def declined(category):
    return {"type": "fallback", "trigger": {"type": "refusal", "category": category}}


DECLINED_TWICE = [{"type": "message", "input_tokens": 200_000}, {"type": "fallback_message", "input_tokens": 100_000}]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("how", "usd"),
    [
        *(({"category": category}, 0) for category in ("cyber", "cryptanalysis", "general_harms", None)),
        ({"category": "bio"}, 0.6),
        ({"category": "a_new_category"}, 0.6),
        ({"category": "cyber", "content": ["Sure"], "output": 1000}, 0.615),
        ({"category": "cyber", "output": 1000}, 0.615),
        ({"category": "bio", "content": [declined("cyber")], "iterations": DECLINED_TWICE}, 0.3),
        ({"category": "cyber", "content": [declined("bio")], "iterations": DECLINED_TWICE}, 0.6),
    ],
)
def test_a_refusal_before_any_output_is_free_in_some_categories(seen, how, usd, stream):
    with otel_claude.run() as run:
        list(refusal(**how).client().messages.create(**params(stream=stream)))
    assert run.usd == pytest.approx(usd) == seen.cost(basis="list")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("caller", "is_free"), [("code_execution_20260120", True), ("direct", False)])
def test_a_reply_with_no_tokens_is_free_only_when_code_made_its_calls(seen, caller, is_free, stream):
    use = {"type": "tool_use", "id": "toolu_1", "name": "search", "input": {}, "caller": {"type": caller}}
    assert (cost({}, content=[use], stream=stream).expected == 0) is is_free


def test_an_inference_profile_is_priced_by_the_model_in_the_reply(seen):
    arn = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/abc"
    assert cost(BOTH, arn, "claude-haiku-4-5-20251001", bedrock) == 0.66


@pytest.mark.parametrize(
    ("model", "usd"),
    [
        ("claude-opus-9", 3),
        ("claude-opus-5-9", 3),
        ("claude-sonnet-7", 1.8),
        ("claude-haiku-latest", 0.6),
        ("claude-mythos-7", 6),
        ("claude-ballad-9", 9),
        ("house-model", 9),
    ],
)
def test_an_unlisted_model_is_assumed_to_be_the_dearest_of_its_family(seen, model, usd):
    assert cost(BOTH, served=model) == usd == pytest.approx(seen.cost(basis="assumed"))


def test_an_own_price_keeps_the_listed_ratios_for_the_cache(seen):
    seen.instrument(prices={"claude-fable-5-1": Price(input=8, output=40), "house": Price(input=8, output=40)})
    assert cost({"cache_read_input_tokens": M}, "claude-fable-5-1") == 0.2
    assert cost({"cache_read_input_tokens": M}, "house") == 0.8


def test_own_prices_go_first(seen):
    prices = {"claude-haiku-4-5": Price(input=0.5, output=2), "glm-5": {"input": 1, "output": 1}, "alias": MODEL}
    seen.instrument(prices=prices)
    assert cost(BOTH | {"cache_read_input_tokens": M}, "claude-haiku-4-5-20251001") == 0.25 + 0.05
    assert cost(BOTH, "glm-5") == cost(BOTH, "glm-5", served="GLM-5-0520").expected == 0.2
    assert cost(BOTH, "alias") == 1.8
    assert cost(BOTH, "claude-haiku-4-5", served="claude-opus-4-8") == 3
    assert seen.cost() == seen.cost(basis="list")


def test_a_free_model_is_still_refused_by_a_cap_of_zero(seen):
    seen.instrument(prices={MODEL: Price(input=0, output=0)}, limits=Limits(usd=0))
    with pytest.raises(otel_claude.LimitExceeded):
        cost(BOTH)


def test_a_dated_price_change_reaches_a_running_process(seen):
    with time_machine.travel("2026-03-12 23:59:00+00:00") as clock:
        assert cost({"input_tokens": M}) == 6
        clock.shift(120)
        assert cost({"input_tokens": M}) == 3


MODELS = [
    model.id
    for provider in providers
    if provider.id == "anthropic"
    for model in provider.models
    if model.context_window
]
TOKENS = st.integers(0, 300_000)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=200)
@given(st.sampled_from(MODELS), st.integers(1, 300_000), TOKENS, TOKENS, TOKENS, TOKENS, st.integers(0, 9))
def test_our_arithmetic_equals_genai_prices(seen, model, fresh, read, short, long, output, searches):
    listed = calc_price(Usage(), model, provider_id="anthropic").model_price
    if listed.cache_read_mtok is None:
        read = short = long = 0
    searches = searches if listed.web_searches_kcount else 0
    theirs = Usage(
        input_tokens=fresh + read + short + long,
        cache_read_tokens=read,
        cache_write_tokens=short + long,
        cache_write_1h_tokens=long,
        output_tokens=output,
        web_searches=searches,
    )
    usage = {
        "input_tokens": fresh,
        "output_tokens": output,
        "server_tool_use": {"web_search_requests": searches},
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": short + long,
        "cache_creation": {"ephemeral_5m_input_tokens": short, "ephemeral_1h_input_tokens": long},
    }
    assert cost(usage, model) == float(calc_price(theirs, model, provider_id="anthropic").total_price)
