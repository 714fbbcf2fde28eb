"""What an attempt needs held, and from which caps. `ledger/sizing.py` then decides how much."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

from ..formats.prompt import Prompt
from ..formats.reply import Reply
from ..formats.request import Request
from ..ledger.admission import Admission, Applicant
from ..ledger.labels import PROVIDER
from ..ledger.sizing import SMALLEST_SHARE, Kind, Need
from ..ledger.units import Amounts
from ..pricing.cost import quote
from ..pricing.estimates import SHORTEST_GUESS
from . import stops
from .events import WARN
from .inputs import ANTHROPIC, Delivery

if TYPE_CHECKING:
    from .turn import Turn


def cache_account(turn: Turn, prompt: Prompt) -> Hashable:
    """`None` unless the prompt asks for caching, and is sent as it was measured: a wrap-up or a resume is not."""
    return turn.endpoint.account() if prompt.ttl and prompt is turn.prompt and turn.wraps_up is None else None


def need(turn: Turn, request: Request, prompt: Prompt, delivery: Delivery, repeats: Reply | None) -> Need:
    setup, limits = turn.setup, turn.run.limits(turn.setup.limits)
    account = cache_account(turn, prompt)
    cached = 0 if account is None else setup.prefixes.known(account, request, prompt)
    price, most = quote(setup.prices, request, prompt, turn.endpoint, cached), request.max_tokens
    if not delivery.can_change:
        return Need(price, most, price.with_allowance(most), most, Kind.WORST_CASE, most, can_lower=False)
    if limits.reply_tokens is not None and limits.on_limit != WARN:
        most = min(most, max(limits.reply_tokens, request.thinking_budget + 1))
    recent = setup.recent_replies.longest(turn.run.name)  # with room for less, the reply would be paid for and cut
    fewest, kind = min(most, max(request.fewest_tokens, min(recent, SHORTEST_GUESS))), Kind.WORST_CASE
    if repeats is not None:  # asking again for no more than last time would only pay for the same cut
        fewest = min(most, repeats.usages[-1].output + fewest)
    elif setup.holds_worst_case:
        pass
    elif delivery.is_stream and delivery.can_close and turn.endpoint.provider == ANTHROPIC:
        kind = Kind.GROWING
    elif not delivery.is_stream and delivery.can_repeat and request.is_repeatable:
        kind = Kind.SHARE
    smallest_share = max(SMALLEST_SHARE + request.thinking_budget, 2 * recent)
    return Need(price, most, price.with_allowance(most), fewest, kind, smallest_share, is_repeat=repeats is not None)


def admission(turn: Turn, model: str, need: Need, least: Amounts, delivery: Delivery) -> Admission | None:
    """`None` if no cap or budget applies."""
    setup, origin, run, caps = turn.setup, turn.origin, turn.run, stops.enforced_caps(turn, least)
    if not caps and setup.accounts is None:
        return None
    patience = stops.seconds_left(turn, min(setup.max_wait, delivery.timeout or setup.max_wait))
    keys = run.keys | {PROVIDER: turn.endpoint.billed_by()}
    applicant = Applicant(caps, keys, model, run, patience, origin.open_streams, origin.event_loop, delivery.is_async)
    return Admission(applicant, need, setup.accounts)
