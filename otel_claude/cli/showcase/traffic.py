"""Which agents run, for whom and when: a short tour, and then steady traffic for as long as is asked."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import anthropic

from ... import Budget, LimitExceeded, Limits
from ...clients.anthropic.http import http
from ...testing import Call, Fail, Reply
from .shop import HAIKU, OPUS, SONNET, UNREACHABLE, Scene, one_by_one

TENANTS = ("acme", "globex", "acme", "initech", "acme", "globex", "acme")
TRIAL = "free-trial"
_TRIAL_USD = 0.25
_BURST = 30
_WORKERS = 12
_RUNS_A_SECOND = 4
_USD_A_MINUTE = {"acme": 7, "globex": 4, "initech": 3}
_TOKENS_A_MINUTE = 6_000_000

_ORDER, _REFUND = Call("get_order", {"order": 4821}), Call("refund", {"order": 4821})
_TRACK, _TRACK_IN_VAIN = (Call("track_parcel", {"order": 4821, "carrier": name}) for name in ("swiftpost", UNREACHABLE))
_STOCK, _ASK_POLICY = Call("check_stock", {"sku": "K-1042"}), Call("ask_policy", {"question": "late parcels"})
_SEARCHES = [Call("search_docs", {"query": topic}) for topic in ("returns", "damage", "postage", "stock", "gifts")]
_QUERIES = [Call("run_sql", {"query": f"SELECT week, count(*) FROM orders WHERE region = {n}"}) for n in range(20)]
_THOUGHT = {"type": "thinking", "thinking": "Compare the regions week by week.", "signature": "scripted"}
_THINKING = {"output_tokens_details": {"thinking_tokens": 420}}
_WEB_SEARCH = Reply(
    [
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "postal strike"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
        "No strike is planned.",
    ],
    usage={"server_tool_use": {"web_search_requests": 1}},
)
_API_ERRORS = (LimitExceeded, anthropic.APIError, http.TransportError)
_CUT_STREAM = Reply("Sales were steady. " * 40, cut_after=30, event_delay=0.004)

_LATE_PARCEL = Scene(  # parallel tools, a failure and a sub-agent
    "support",
    SONNET,
    [[_ORDER, _TRACK, _TRACK_IN_VAIN], _ASK_POLICY, _REFUND, "Your parcel is four days late, so I have refunded it."],
    system_tokens=6000,
    cached=True,
)
_ORDER_STATUS = Scene(
    "support", SONNET, [[_ORDER, _TRACK], "It is at the depot."], system_tokens=6000, cached=True, streamed=True
)
_SALES_QUESTION = Scene(  # thinks, runs its tools by hand, and forgets to cache a long prompt
    "analyst",
    OPUS,
    [*(Reply([_THOUGHT, query], output_tokens=700, usage=_THINKING) for query in _QUERIES[:3]), "Up 8%."],
    system_tokens=5000,
    dispatch=one_by_one,
)
_RETURN_REQUEST = Scene(  # writes the cache on every turn, and never reads it
    "returns",
    SONNET,
    [_ORDER, *_SEARCHES[:3], _STOCK, _SEARCHES[3], _REFUND, "We have none left, so I have refunded it."],
    system_tokens=4000,
    cached=True,
    tells_the_time=True,
)
_RUNAWAY = Scene("restock", SONNET, [_STOCK], Limits.chat())
_SUMMARY = Scene("digest", SONNET, [Reply("A long digest of the week.", output_tokens=900)])
_MIX = [
    *[_ORDER_STATUS] * 12,
    *[_LATE_PARCEL, _SALES_QUESTION, _SUMMARY] * 2,
    _RETURN_REQUEST,
    _RUNAWAY,
    # Structured output, whose call gets no result; two tools that share one time; a server's tool.
    *[Scene("triage", HAIKU, [Call("file_ticket", {"topic": "delivery"})], dispatch=lambda reply, tools: [])] * 3,
    *[Scene("analyst", SONNET, [[_QUERIES[7], _STOCK], "Reorder it."], dispatch=one_by_one)] * 2,
    Scene("analyst", SONNET, [_WEB_SEARCH]),
    # A retry that works, and retries that do not.
    Scene("triage", HAIKU, [Fail(429, retry_after=0.1), "Filed."]),
    Scene("support", SONNET, [Fail(529, retry_after=0.05)], raises=_API_ERRORS),
    # A cost that is estimated, and one that is assumed.
    Scene("digest", SONNET, [_CUT_STREAM], streamed=True, raises=_API_ERRORS),
    Scene("triage", "house-relay-large", ["Delivery."], system_tokens=100),
    # A prompt that nearly fills the window, and a reply that outgrows its share of the cap and is asked for again.
    Scene("digest", HAIKU, ["Clause 212 matters."], system_tokens=172_000),
    Scene("digest", HAIKU, [Reply("The year in full.", output_tokens=12_000)], Limits(usd=0.15), max_tokens=20_000),
    # A limit that wraps up, one that only warns, and a cap.
    Scene("support", HAIKU, [_TRACK_IN_VAIN], Limits.chat(on_limit="wrap_up")),
    Scene("policy", HAIKU, [*_SEARCHES, "Found it."], Limits(turns=4, on_limit="warn"), cached=True, streamed=True),
    Scene("analyst", OPUS, _QUERIES, Limits(usd=0.1), cached=True),
]


class Tour(NamedTuple):
    featured_trace: str | None
    runaway_trace: str | None
    runaway_stop: Exception | None


def budgets(seconds: float) -> list[Budget]:
    """Sized so that the gauges climb for the whole time, and only the trial runs out."""
    minutes = 1 + seconds / 60

    def allowance(tenant: str) -> float:
        return _TRIAL_USD if tenant == TRIAL else round(_USD_A_MINUTE[tenant] * minutes)

    return [
        Budget("tenant-day", usd=allowance, per="tenant", window="day"),
        Budget("shop-month", tokens=round(_TOKENS_A_MINUTE * minutes), window="month"),
    ]


def tour() -> Tour:
    _ORDER_STATUS.play(TENANTS[0])  # a first call loads much, which would show in the featured trace
    featured, _ = _LATE_PARCEL.play(TENANTS[0])
    everyday = [_RETURN_REQUEST, _LATE_PARCEL] + [_ORDER_STATUS] * 14 + [_SALES_QUESTION] * 3
    with ThreadPoolExecutor(_WORKERS) as pool:
        runaway = pool.submit(_RUNAWAY.play, TENANTS[1])
        list(pool.map(Scene.play, everyday, itertools.cycle(TENANTS)))
    with ThreadPoolExecutor(_BURST) as pool:
        list(pool.map(_SUMMARY.play, [TRIAL] * _BURST))
    return Tour(featured, *runaway.result())


def keep_busy(seconds: float, show_elapsed: Callable[[float], object]) -> None:
    """Everything happens at least once, however short the time."""
    began, running = time.monotonic(), set[Future[object]]()
    with ThreadPoolExecutor(_WORKERS) as pool:
        list(pool.map(Scene.play, dict.fromkeys(_MIX), itertools.cycle(TENANTS)))
        for scene, tenant in _shuffled_runs():
            if (left := began + seconds - time.monotonic()) <= 0:
                break
            running.add(pool.submit(scene.play, tenant))
            time.sleep(min(left, random.expovariate(_RUNS_A_SECOND)))
            done, running = wait(running, None if len(running) >= _WORKERS else 0, FIRST_COMPLETED)
            for future in done:
                future.result()
            show_elapsed(time.monotonic() - began)
    for future in running:
        future.result()


def _shuffled_runs() -> Iterator[tuple[Scene, str]]:
    """Dealt from a deck, so that no rare event stays away long enough to empty a panel."""
    while True:
        deck = [(scene, random.choice(TENANTS)) for scene in _MIX] + [(_SUMMARY, TRIAL)]
        yield from random.sample(deck, len(deck))
