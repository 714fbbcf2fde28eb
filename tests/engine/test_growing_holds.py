"""Streams near a cap, at a real model's pace. Most run on a clock that skips the waiting."""

import contextlib
import itertools
import threading
import time
from pathlib import Path

import anthropic
import httpx
import pytest

import otel_claude
from otel_claude import Budget, LimitExceeded, Limits
from otel_claude.clients.anthropic.http import http
from otel_claude.testing import FakeClaude, Reply
from tests.engine.spending import ENDLESS
from tests.support import MODEL, eventually, params, start_program, user

LONG = params(max_tokens=128_000, stream=True)
DENSE = {"prose": None, "JSON": '{"n":481}', "CJK": "设置的客户"}
"""What takes the place of each delta, which the fake bills as four tokens."""


@pytest.fixture(autouse=True)
def skipping_clock(request, monkeypatch):
    if "slow" in request.keywords:
        return
    real_sleep, own_thread, now = time.sleep, threading.get_ident(), [time.monotonic()]

    def sleep(seconds):
        if threading.get_ident() == own_thread:
            now[0] += max(0, seconds)
        else:
            real_sleep(seconds)

    monkeypatch.setattr(time, "sleep", sleep)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr("otel_claude.engine.streams.monotonic", lambda: now[0])


@pytest.fixture(params=["run", "memory", "sqlite"])
def capped(request, seen, tmp_path):
    """Makes a block under a cap of that many dollars, for an agent whose replies have been short."""

    def block(usd):
        if request.param != "run":
            store = "memory://" if request.param == "memory" else f"sqlite://{tmp_path}/ledger.db"
            seen.instrument(budgets=[Budget("day", usd=usd)], store=store)
        FakeClaude().client().messages.create(**params())
        return otel_claude.run(limits=Limits(usd=usd if request.param == "run" else None))

    return block


def writer(kind="prose", speed=60, **more):
    """Each question is the number of tokens that it wants."""

    def rewrite(event):
        if DENSE[kind] and event.get("delta", {}).get("text"):
            return event | {"delta": {"type": "text_delta", "text": DENSE[kind]}}
        return event

    def script(request):
        return Reply(output_tokens=int(request.messages[-1]["content"]), **more)

    return FakeClaude(script, relay=rewrite, tokens_per_second=speed)


def begin(client, *lengths):
    return [client.messages.create(**LONG | {"messages": user(str(length))}) for length in lengths]


def read_in_turn(streams, pause=0):
    """An event of each, until all have ended. Gives each one's last event, or its stop."""
    outcomes, unfinished = {}, dict(enumerate(streams))
    while unfinished:
        time.sleep(pause)
        for number, stream in list(unfinished.items()):
            try:
                outcomes[number] = next(stream).type
            except LimitExceeded as stop:
                outcomes[number] = stop
                del unfinished[number]
            except StopIteration:
                del unfinished[number]
    return [outcomes[number] for number in range(len(streams))]


@pytest.mark.parametrize(("kind", "pause"), [("prose", 0), ("JSON", 0), ("CJK", 0), ("prose", 2)])
def test_endless_streams_are_closed_at_the_cap_however_they_are_read(capped, kind, pause):
    fake = writer(kind, thinking_tokens=300)
    with capped(0.22):
        stops = read_in_turn(begin(fake.client(), *[ENDLESS] * 3), pause)
    assert all(isinstance(stop, LimitExceeded) and stop.reply.content[-1].text for stop in stops)
    assert (fake.in_flight, 0.11 < fake.usd <= 0.22) == (0, True)


def test_slow_readers_of_a_model_that_is_faster_than_we_guess_do_not_pass_the_cap(capped):
    fake = writer(speed=300)
    with capped(0.5):
        stops = read_in_turn(begin(fake.client(), *[ENDLESS] * 3), pause=0.2)
    assert all(isinstance(stop, LimitExceeded) for stop in stops)
    assert 0.25 < fake.usd <= 0.5 * 1.05


@pytest.mark.parametrize(("thought", "outcome"), [(500, str), (31_000, LimitExceeded)])
def test_a_stream_needs_no_room_for_its_whole_thinking_budget(seen, thought, outcome):
    fake = writer(thinking_tokens=thought)
    request = LONG | {"messages": user("100"), "thinking": {"type": "enabled", "budget_tokens": 31_999}}
    with otel_claude.run(limits=Limits(usd=0.15)):
        (last,) = read_in_turn([fake.client().messages.create(**request)])
    assert (type(last), fake.requests[0].body["max_tokens"], fake.usd <= 0.15) == (outcome, 32_000, True)


def test_thinking_that_ends_while_the_reader_is_away_still_counts(capped):
    fake = writer(thinking_tokens=4000)
    request = LONG | {"messages": user(str(ENDLESS)), "thinking": {"type": "enabled", "budget_tokens": 16_000}}
    with capped(0.1):
        streams = [fake.client().messages.create(**request)]
        next(streams[0])
        time.sleep(70)
        (stop,) = read_in_turn(streams)
    assert (type(stop), fake.usd <= 0.105) == (LimitExceeded, True)


def test_a_slow_readers_later_pauses_are_not_taken_for_thinking(seen):
    def billed(thought):
        fake = writer(thinking_tokens=thought)
        FakeClaude().client().messages.create(**params())
        with otel_claude.run(limits=Limits(usd=0.22)):
            read_in_turn(begin(fake.client(), *[ENDLESS] * 3), pause=0.5)
        return fake.usd

    assert billed(thought=100) == pytest.approx(billed(thought=0), rel=0.05)


def test_a_slow_reader_gets_every_event_that_came_before_the_connection_broke(capped):
    fake, events = writer(cut_after=10), []
    with capped(0.1), pytest.raises((http.TransportError, anthropic.APIConnectionError)):
        for event in begin(fake.client(), 400)[0]:
            events.append(event)
            time.sleep(3)
    assert len(events) == 10


def test_a_stream_outgrows_its_hold_into_what_others_hold_and_have_not_used(capped):
    fake = writer()
    with capped(0.22) as run:
        client = fake.client()
        *idle, long = begin(client, 40, 40, 9000)
        assert read_in_turn([long]) == ["message_stop"]
        assert read_in_turn(idle) == ["message_stop"] * 2  # though they have been left for minutes
    assert run.usd == pytest.approx(fake.usd)


def test_the_whole_hold_of_a_call_that_cannot_be_closed_counts_against_a_stream(capped):
    fake = writer()
    bedrock = anthropic.AnthropicBedrock(api_key="k", aws_region="us-east-1", http_client=fake.http_client())
    with capped(0.2):
        streams = [
            *begin(fake.client(), ENDLESS),
            bedrock.messages.create(**LONG | {"messages": user("5000"), "max_tokens": 6000}),
        ]
        stop, last = read_in_turn(streams[:1]) + read_in_turn(streams[1:])
    assert (isinstance(stop, LimitExceeded), last, fake.usd <= 0.2) == (True, "message_stop", True)


def test_a_stream_that_is_alone_gets_all_that_the_cap_pays_for_though_its_count_is_high(capped):
    with capped(0.1):
        assert read_in_turn(begin(writer("JSON").client(), 5500)) == ["message_stop"]


@pytest.mark.parametrize("kind", DENSE)
def test_a_stream_that_is_left_is_charged_by_what_its_model_has_taught(seen, kind):
    for _ in range(3):
        read_in_turn(begin(writer(kind, thinking_tokens=200).client(), 600))
    fake = writer(kind, thinking_tokens=400)
    with otel_claude.run() as run, begin(fake.client(), ENDLESS)[0] as stream:
        list(itertools.islice(stream, 200))
    assert run.usd == pytest.approx(fake.usd, rel=0.03)


def test_lessons_from_prose_do_not_let_denser_text_pass_a_cap(capped):
    with capped(0.22) as run:
        read_in_turn(begin(writer().client(), 400))
        fake, before = writer("JSON"), run.usd
        read_in_turn(begin(fake.client(), *[ENDLESS] * 3))
    assert before + fake.usd <= 0.22


def test_the_time_that_a_reader_is_away_before_it_leaves_is_charged(seen):
    read_in_turn(begin(writer().client(), 1200))
    fake = writer()
    with otel_claude.run() as run, begin(fake.client(), ENDLESS)[0] as stream:
        list(itertools.islice(stream, 20))
        time.sleep(30)
    assert run.usd == pytest.approx(fake.usd, rel=0.03)


def test_a_stall_is_not_charged_and_the_balance_shows_the_estimate(seen):
    seen.instrument(budgets=[Budget("day", usd=1)], store="memory://")
    fake = FakeClaude(Reply("word " * 1000, input_tokens=10, event_delay=30))
    with fake.client().messages.create(**LONG) as stream:
        list(itertools.islice(stream, 12))
    balance = otel_claude.balance("day")
    assert fake.usd <= balance.estimated == balance.spent < 1.5 * fake.usd


@pytest.mark.parametrize("library", ["anthropic", "httpx"])
def test_a_response_hook_that_reads_a_stream_changes_nothing(capped, library):
    fake = writer()
    client = fake.http_client(httpx if library == "httpx" else None)
    client.event_hooks["response"].append(lambda response: response.read())
    other = LONG | {"messages": user("10"), "max_tokens": 4000}
    with (
        capped(0.2),
        fake.client().messages.create(**other),
        pytest.raises(LimitExceeded, match="this stream was closed"),
    ):
        if library == "httpx":
            client.post("http://fake.invalid/v1/messages", json=LONG | {"messages": user(str(ENDLESS))})
        else:
            begin(fake.client(http_client=client), ENDLESS)
    assert (fake.request_count, 0.08 < fake.usd <= 0.2) == (2, True)


@pytest.mark.parametrize(
    ("url", "more"),
    [
        ("https://openrouter.ai/api", {}),
        ("https://relay.invalid", {"provider": {"only": ["amazon-bedrock"]}}),
        ("https://relay.invalid", {"model": f"bedrock/us.anthropic.{MODEL}"}),
    ],
)
def test_a_stream_that_a_relay_would_go_on_billing_holds_its_worst_case(seen, url, more):
    seen.instrument(budgets=[Budget("day", usd=1)], store="memory://")
    with FakeClaude().http_client().stream("POST", f"{url}/v1/messages", json=LONG | more):
        assert otel_claude.balance("day").held > 0.99


def test_so_does_one_that_turns_out_to_be_on_http2_and_the_next_from_the_start(seen):
    seen.instrument(budgets=[Budget("day", usd=9)], store="memory://")
    transport, held = FakeClaude().http_client()._transport, []

    def answer(request):
        held.append(otel_claude.balance("day").held)
        response = transport.handle_request(request)
        response.extensions["http_version"] = b"HTTP/2"
        return response

    client = FakeClaude().client(http_client=http.Client(transport=http.MockTransport(answer)))
    for _ in range(2):
        with client.messages.create(**LONG) as stream:
            next(stream)
            held.append(otel_claude.balance("day").held)
    assert [round(usd) for usd in held] == [0, 2, 2, 2]


def test_open_streams_take_no_threads_and_ten_times_the_money_admits_ten_times_as_many(seen):
    def fit(usd):
        seen.instrument(budgets=[Budget(f"of {usd}", usd=usd)], store="memory://", max_wait=0)
        client, streams = FakeClaude().client(), []
        with contextlib.suppress(LimitExceeded):
            while True:
                streams.append(client.messages.create(**LONG))
        threads = threading.active_count()
        for stream in streams:
            stream.close()
        return len(streams), threads

    (few, threads), (many, more_threads) = fit(2), fit(20)
    assert (many >= 9 * few > 0, more_threads <= threads) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
def test_a_killed_workers_stream_is_charged_what_it_had_used(seen, store):
    seen.instrument(budgets=[Budget("all", usd=20, window="total")], store=store)
    fake = FakeClaude(Reply(output_tokens=ENDLESS, tokens_per_second=200))
    with fake.serve() as url:
        worker = start_program(Path(__file__).parent / "programs" / "killed.py", store, url)
        worker.stdout.readline()
        worker.kill()
        worker.communicate()
        eventually(lambda: not fake.in_flight and not otel_claude.balance("all").held)
    balance, (row,) = otel_claude.balance("all"), otel_claude.spend(by="model")
    assert fake.usd / 2 < balance.spent == balance.estimated == row["usd"] < 2 * fake.usd
    assert row["output_tokens"] > 400
