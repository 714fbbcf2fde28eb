"""What an attempt needs held, and from which caps. `ledger/sizing.py` then decides how much."""

from __future__ import annotations

import time
from collections.abc import Hashable
from typing import TYPE_CHECKING

from ..formats.prompt import Prompt
from ..formats.reply import Reply
from ..formats.request import Request
from ..ledger.admission import Admission, Applicant
from ..ledger.labels import PROVIDER
from ..ledger.sizing import Kind, Need
from ..ledger.units import Amounts
from ..pricing.cost import quote
from ..pricing.estimates import SHORTEST_EXPECTED, SHORTEST_GUESS
from . import stops
from .inputs import Delivery
from .reports import WARN

if TYPE_CHECKING:
    from .turn import Turn


_FIRST_HOLD = 12_000
"""The most that a stream begins with, since it can grow and chats must fit beside it. Also that of a new agent."""
_FIRST_SHARE = 24_000
"""The smallest share of an agent that has no history, since a repeat costs real money."""


def cache_account(turn: Turn, prompt: Prompt) -> Hashable:
    """`None` unless the prompt asks for caching, and is sent as it was measured: a wrap-up or a resume is not."""
    return turn.endpoint.account() if prompt.ttl and prompt is turn.prompt and turn.wraps_up is None else None


def cached_tokens(turn: Turn, request: Request, prompt: Prompt, sent_at: float) -> int:
    account = cache_account(turn, prompt)
    return 0 if account is None else turn.setup.prefixes.known(account, request, prompt, sent_at)


def need(turn: Turn, request: Request, prompt: Prompt, delivery: Delivery, repeats: Reply | None) -> Need:
    setup, limits = turn.setup, turn.run.limits(turn.setup.limits)
    cached = cached_tokens(turn, request, prompt, time.time())
    price, most = quote(setup.prices, request, prompt, turn.endpoint, cached), request.max_tokens
    if_lost = 0 if delivery.can_close else setup.estimator.unseen_rest(turn.run.name)
    if not delivery.can_change:
        return Need(price, most, price.with_allowance(most), most, Kind.WORST_CASE, most, if_lost, can_lower=False)
    if limits.reply_tokens is not None and limits.on_limit != WARN:
        most = min(most, max(limits.reply_tokens, request.thinking_budget + 1))
    recent = setup.estimator.longest(turn.run.name)  # with room for less, the reply would be paid for and cut
    fewest, kind = min(most, max(request.fewest_tokens, min(recent or 0, SHORTEST_GUESS))), Kind.WORST_CASE
    expected = max(SHORTEST_EXPECTED + request.thinking_budget, _FIRST_SHARE if recent is None else 2 * recent)
    if repeats is not None:  # asking again for no more than last time would only pay for the same cut
        fewest = min(most, repeats.usages[-1].output + fewest)
    elif setup.holds_worst_case:
        pass
    elif delivery.can_close:
        kind, expected = Kind.GROWING, min(expected, _FIRST_HOLD)
    elif not delivery.is_stream and delivery.can_repeat and request.is_repeatable:
        kind = Kind.SHARE
    return Need(price, most, price.with_allowance(most), fewest, kind, expected, if_lost, is_repeat=repeats is not None)


def admission(turn: Turn, model: str, need: Need, least: Amounts, delivery: Delivery) -> Admission | None:
    """`None` if no cap or budget applies."""
    setup, origin, run, caps = turn.setup, turn.origin, turn.run, stops.enforced_caps(turn, least)
    if not caps and setup.accounts is None:
        return None
    patience = stops.seconds_left(turn, min(setup.max_wait, delivery.timeout or setup.max_wait))
    keys, accounts = run.keys, setup.accounts
    if accounts is not None:
        if accounts.gateway is not None and accounts.gateway == turn.endpoint.server():
            accounts = accounts.behind_gateway
        keys = keys | {PROVIDER: turn.endpoint.billed_by()}
    applicant = Applicant(caps, keys, model, run, patience, origin.open_streams, origin.event_loop, delivery.is_async)
    return Admission(applicant, need, accounts)
