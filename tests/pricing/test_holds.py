"""What a request is held at. The budget is vast, so each hold is the worst case, and the fake reads it in flight."""

import base64
import contextlib
import time
import tracemalloc
import zlib

import pytest
import time_machine
from anthropic.types import Message
from hypothesis import given, settings
from hypothesis import strategies as st

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits
from otel_claude.formats.messages import read_request
from otel_claude.formats.pdf import MOST_PAGES, count_pages
from otel_claude.formats.prompt import NO_TRANSCRIPT, read_transcript
from otel_claude.testing import Call, FakeClaude, Reply
from tests.support import TOOLS, agent, answer, params, result, user

from .test_pricing import bedrock

MARKER = {"cache_control": {"type": "ephemeral"}}
RULES = "rule " * 16_000  # 20,000 tokens
OPUS = "claude-opus-4-8"


def text(words, **more):
    return {"type": "text", "text": words, **more}


class Watched:
    """A fake that keeps what was held for each request."""

    def __init__(self, seen, reply=lambda request: Call("search", {"turn": request.turn})):
        seen.instrument(budgets=[Budget(name="all", usd=10**6, tokens=10**12)], store="memory://")
        self.usd, self.tokens = [], []

        def script(request):
            self.usd.append(otel_claude.balance("all").held)
            self.tokens.append(otel_claude.balance("all", unit="tokens").held - request.body["max_tokens"])
            return reply(request)

        self.fake = FakeClaude(script)
        self.client = self.fake.client()

    def send(self, client=None, **more):
        return (client or self.client).messages.create(**params(**{"max_tokens": 100} | more))


@pytest.fixture
def held(seen):
    return Watched(seen)


DEFERRED = [{"name": "big", "description": "word " * 20_000, "input_schema": {}, "defer_loading": True}]
BIG = "word " * 20_000


@pytest.mark.parametrize("earlier_turns", [1, 40])
@pytest.mark.parametrize(
    "edit",
    [
        lambda messages: messages[2]["content"][0].update(content=BIG),
        lambda messages: messages[-2]["content"].insert(0, text(BIG * 3 + "said the assistant")),
        lambda messages: messages[-1]["content"][0].update(content=[{"type": "tool_reference", "tool_name": "big"}]),
        lambda messages: messages[-1]["content"].append(
            {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "big"}}
        ),
    ],
)
def test_what_grows_anywhere_in_the_history_is_held_for(held, edit, earlier_turns):
    messages = user()
    for _ in range(earlier_turns + 1):
        answer(messages, held.send(tools=TOOLS + DEFERRED, messages=messages))
    edit(messages)
    held.send(tools=TOOLS + DEFERRED, messages=messages)
    assert held.tokens[-1] - held.tokens[-2] > 49_000


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": (text(BIG, **MARKER),)},
        Message.construct(role="user", content=[text(BIG, **MARKER)]),
    ],
)
def test_messages_that_are_not_plain_data_are_held_for(held, message):
    held.send(extra_body={"messages": [message]})
    assert held.tokens[0] > 50_000


def test_a_later_turn_is_held_at_what_was_counted_and_a_trimmed_one_at_what_is_left(held):
    messages = user()
    answer(messages, held.send(tools=TOOLS, messages=messages), lambda block: result(block, BIG))
    reply = held.send(tools=TOOLS, messages=messages)
    answer(messages, reply)
    answer(messages, held.send(tools=TOOLS, messages=messages))
    assert 0 < held.tokens[-1] - reply.usage.input_tokens < 400
    del messages[1:3]
    held.send(tools=TOOLS, messages=messages)
    assert held.tokens[-1] < 2000


@pytest.mark.parametrize(
    ("kind", "own"),
    [("browser_toolset_20260801", 6600), ("computer_toolset_20260801", 4500), ("text_editor_20250728", 974)],
)
def test_a_built_in_tools_own_prompt_is_held_for(held, kind, own):
    held.send(tools=TOOLS)
    held.send(tools=[*TOOLS, {"type": kind, "name": "built_in"}])
    assert own <= held.tokens[1] - held.tokens[0] < 2 * own


@pytest.mark.parametrize(
    ("kind", "more", "tokens", "fees"),
    [
        ("web_search_20250305", {"max_uses": 2}, 30_000, 0.02),
        ("web_search_20260318", {}, 75_000, 0.05),
        ("web_fetch_20260318", {"max_uses": 3, "max_content_tokens": 4000}, 12_000, 0),
    ],
)
def test_searches_are_allowed_for_but_never_refuse_a_call_that_is_alone(held, kind, more, tokens, fees):
    held.send(tools=[{"type": "code_execution_20260521", "name": "web"}], extra_body={"inference_geo": "global"})
    searching = {"tools": [{"type": kind, "name": "web", **more}], "extra_body": {"inference_geo": "global"}}
    held.send(**searching)
    assert held.tokens[1] - held.tokens[0] == pytest.approx(tokens, abs=50)
    assert held.usd[1] - held.usd[0] == pytest.approx(tokens * 3e-6 + fees, abs=2e-4)
    with otel_claude.run(limits=Limits(usd=0.02)):
        held.send(**searching)
    assert held.fake.request_count == 3


def test_a_fallback_is_as_fast_as_the_request_unless_it_says_otherwise(held):
    for hop in ({}, {"speed": "fast"}, {"speed": None}, {"speed": "standard"}):
        held.send(model="claude-opus-5", extra_body={"speed": "fast", "fallbacks": [{"model": OPUS, **hop}]})
    assert held.usd == pytest.approx([held.usd[0] * share for share in (1, 1, 0.75, 0.75)])


def test_max_tokens_is_not_lowered_under_a_fallbacks_thinking_budget(seen):
    fake = FakeClaude()
    fallbacks = [{"model": "claude-haiku-4-5", "thinking": {"type": "enabled", "budget_tokens": 8000}}]
    with otel_claude.run(limits=Limits(usd=0.1)), pytest.raises(LimitExceeded):
        fake.client().messages.create(**params(max_tokens=16_000, extra_body={"fallbacks": fallbacks}))
    assert not fake.requests


@pytest.mark.parametrize(
    ("more", "is_repeatable"),
    [
        ({"tools": [*TOOLS, {"type": "bash_20250124"}, {"type": "browser_toolset_20260801"}]}, True),
        ({"thinking": {"type": "adaptive"}, "container": None}, True),
        ({"tools": [{"type": "web_fetch_20260318"}]}, False),
        ({"tools": [{"type": "something_new_20280101"}], "speed": "fast"}, False),
        ({"mcp_servers": [{"name": "shop"}]}, False),
        ({"container": "container_1"}, False),
        ({"thread": {"type": "create"}}, False),
    ],
)
def test_a_request_that_acts_on_the_server_is_not_repeatable(more, is_repeatable):
    assert read_request(params(**more)).is_repeatable is is_repeatable


def test_an_inference_profile_is_held_at_the_model_that_a_reply_has_named(seen):
    held = Watched(seen, lambda request: Reply("ok", fields={"model": "claude-haiku-4-5-20251001"}))
    for _ in range(2):
        held.send(bedrock(held.fake), model="arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/a")
    assert held.usd[0] == pytest.approx(15 * held.usd[1])


def test_an_alias_is_held_as_the_dearest_model_that_it_has_recently_served(seen):
    served = iter(["claude-haiku-4-5", OPUS, *["claude-haiku-4-5"] * 4])
    held = Watched(seen, lambda request: Reply("ok", fields={"model": next(served)}))
    with time_machine.travel(time.time(), tick=False) as clock:
        for pause in (0, 0, 60, 3000, 9000):
            clock.shift(pause)
            held.send(model="house")
        held.send(held.fake.client(base_url="http://other.invalid"), model="house")
    assert [usd / held.usd[1] for usd in held.usd] == pytest.approx([16.5, 1, 5.5, 5.5, 1, 16.5], rel=1e-4)


def test_a_cheap_name_that_a_gateway_has_served_with_a_dear_model_is_held_as_that_for_an_hour(seen):
    held = Watched(seen, lambda request: Reply("ok", fields={"model": OPUS}))
    with time_machine.travel(time.time(), tick=False) as clock:
        for pause in (0, 3500, 3700):
            clock.shift(pause)
            held.send(model="claude-haiku-4-5")
    assert [usd / held.usd[0] for usd in held.usd] == pytest.approx([1, 5.5, 1], rel=1e-4)


@pytest.mark.parametrize(("limits", "is_refused"), [({"max_uses": 2, "max_tokens": 2000}, True), ({}, False)])
def test_an_advisor_is_held_for_and_refuses_a_call_only_if_it_has_limits(held, limits, is_refused):
    advisor = {"type": "advisor_20260301", "name": "advisor", "model": "claude-fable-5", **limits}
    request = {"model": "claude-haiku-4-5", "messages": user(RULES), "tools": [advisor]}
    held.send(**request)
    assert held.usd[0] > limits.get("max_uses", 1) * (20_000 * 10e-6 + 2000 * 50e-6)
    with otel_claude.run(limits=Limits(usd=0.2)) as run, contextlib.suppress(LimitExceeded):
        held.send(**request)
    assert (run.stopped_by == "usd") is is_refused


def test_counting_a_pdfs_pages_takes_little_memory():
    data = pdf(0, (400_000,))
    tracemalloc.start()
    try:
        assert count_pages(data) == MOST_PAGES
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def pdf(plain=0, packed=(), pack=zlib.compress):
    """With `plain` pages in view, and an object stream of each size in `packed`, as pdfTeX writes them."""
    page = b"<< /Type /Page /Parent 1 0 R >>\n"
    head = b"9 0 obj\n<< /Type /ObjStm /N 9 /Filter /FlateDecode >>\nstream\n"
    streams = b"".join(head + pack(page * pages) + b"\nendstream\nendobj\n" for pages in packed)
    return base64.b64encode(b"%PDF-1.5\n<< /Type /Pages >>\n" + page * plain + streams).decode()


def test_every_page_of_a_compressed_pdf_is_held_for(held):
    source = {"type": "base64", "media_type": "application/pdf", "data": pdf(2, (20, 14))}
    held.send(messages=user([{"type": "document", "source": source}]))
    assert 36 * 4600 < held.tokens[0] < 37 * 4600


@pytest.mark.parametrize(
    ("data", "pages"),
    [
        (lambda: pdf(3), 3),
        (lambda: pdf(1, (1000,), pack=bytes), 17),
        (lambda: pdf(0, (5,))[:-40], 1),
        (lambda: pdf(0, (5000,)), MOST_PAGES),
        (lambda: pdf(0, (1,), pack=lambda page: zlib.compress(bytes(70 << 20), 1)), 161),
        (lambda: base64.b64encode(b"/ObjStm " * 1_000_000).decode(), MOST_PAGES),
        (lambda: "not base64 ☃", 1),
    ],
)
def test_a_pdf_that_cannot_be_read_is_counted_by_its_size(data, pages):
    assert count_pages(data()) >= pages


CALLS = st.builds(
    lambda n, name: {"type": "tool_use", "id": f"t{n}", "name": name}, st.integers(0, 3), st.sampled_from("ab")
)
RESULTS = st.builds(lambda n: {"type": "tool_result", "tool_use_id": f"t{n}"}, st.integers(0, 4))
OTHERS = st.sampled_from(
    [text("a"), text("a", **MARKER), {"type": "image"}, {"type": "compaction", "content": "so far"}, 7]
)
MESSAGES = st.lists(
    st.fixed_dictionaries(
        {"role": st.sampled_from(["user", "assistant"]), "content": st.lists(CALLS | RESULTS | OTHERS, max_size=2)}
    )
    | st.none(),
    max_size=4,
)


@settings(max_examples=100)
@given(MESSAGES, st.sampled_from([0, 28, 60]), MESSAGES, MESSAGES, MESSAGES)
def test_reading_on_from_an_earlier_turn_equals_reading_afresh(first, padding, shared, before, after):
    common = first + user() * padding + shared
    earlier = read_transcript(common + before, NO_TRANSCRIPT, {})
    assert read_transcript(common + after, earlier, {}) == read_transcript(common + after, NO_TRANSCRIPT, {})


def independent(client, model, **more):
    for n in range(1000):
        client.messages.create(**params(model=model, system=[text(RULES, **MARKER)], messages=user(f"Q{n}"), **more))


def independent_with_two_breakpoints(client, model):
    independent(client, model, extra_body=MARKER)


def loop_with_cached_system(client, model):
    agent(client, model=model, system=[text(RULES, **MARKER)])


def loop_with_automatic_breakpoint(client, model):
    agent(client, model=model, system=RULES, extra_body=MARKER)


def chat_with_moving_breakpoint(client, model):
    messages, words = [], RULES
    for n in range(1000):
        reply = client.messages.create(**params(model=model, messages=messages + user([text(words, **MARKER)])))
        messages, words = [*messages, *user(words), {"role": "assistant", "content": reply.content}], f"And {n}?"


@pytest.mark.parametrize("model", ["claude-sonnet-4-6", OPUS])
@pytest.mark.parametrize(
    "program",
    [
        independent,
        independent_with_two_breakpoints,
        loop_with_cached_system,
        loop_with_automatic_breakpoint,
        chat_with_moving_breakpoint,
    ],
)
def test_a_cached_prompt_can_use_nine_tenths_of_a_small_budget(seen, program, model):
    seen.instrument(budgets=[Budget(name="all", usd=0.5)], store="memory://", limits=Limits(turns=None))
    fake = FakeClaude(
        lambda request: Reply(Call("search", {"n": request.turn}) if request.tools else "Yes.", output_tokens=130)
    )
    with pytest.raises(LimitExceeded):
        program(fake.client(), model)
    assert 0.45 <= fake.usd <= 0.5


READ, WRITE = 20_000 * 0.3e-6, 20_000 * 3.75e-6
CACHED = {"system": [text(RULES, **MARKER)], "tools": TOOLS}


@pytest.mark.parametrize(
    "change",
    [
        {"model": "claude-sonnet-4-5"},
        {"system": [text("Hello. " + RULES, **MARKER)]},
        {"system": RULES},
        {"tools": TOOLS[::-1]},
        {"tool_choice": {"type": "any"}},
        {"thinking": {"type": "adaptive"}},
        {"extra_body": {"speed": "fast"}},
    ],
)
def test_a_prefix_is_not_counted_on_once_anything_that_it_depends_on_has_changed(held, change):
    held.send(**CACHED)
    held.send(**CACHED)
    held.send(**CACHED | change)
    assert READ < held.usd[1] < 2 * READ
    assert held.usd[2] > WRITE


@pytest.mark.parametrize(("ttl", "lifetime"), [("5m", 300), ("1h", 3600)])
def test_a_prefix_is_counted_on_for_its_lifetime_from_its_last_use(held, ttl, lifetime):
    with time_machine.travel(time.time(), tick=False) as clock:
        for pause in (0, lifetime - 20, lifetime - 20, lifetime - 5):
            clock.shift(pause)
            held.send(system=[text(RULES, cache_control={"type": "ephemeral", "ttl": ttl})])
    assert [usd > WRITE for usd in held.usd] == [True, False, False, True]


def test_one_miss_ends_the_trust_until_the_prefix_is_read_again(held):
    for is_evicted in (False, True, True, False, False):
        if is_evicted:
            held.fake.expire_cache()
        held.send(**CACHED)
    assert [usd > WRITE for usd in held.usd] == [True, False, True, True, False]


def test_a_prefix_that_is_out_of_the_breakpoints_reach_is_not_counted_on(held):
    for more in (0, 19, 39):
        held.send(messages=user([text(RULES), *[text("more")] * more]), extra_body=MARKER)
    assert [usd > WRITE for usd in held.usd] == [True, False, True]


@pytest.mark.parametrize(("words", "is_reached"), [(0, True), (17, True), (18, False)])
def test_parallel_calls_are_one_position_of_that_reach_and_so_are_their_results(seen, words, is_reached):
    calls = [Call("search", {"n": n}) for n in range(30)]
    held = Watched(seen, lambda request: "Done." if request.turn else ["word"] * words + calls)
    reply = agent(held.client, messages=user(RULES * 5), max_tokens=2000, extra_body=MARKER)
    assert (held.usd[1] < 5 * WRITE, reply.usage.cache_read_input_tokens > 0) == (is_reached, is_reached)
