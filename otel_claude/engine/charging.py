"""What an attempt is charged, also where its reply does not say. Nothing here changes anything, or takes a lock."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, NamedTuple

from ..faults import report_fault
from ..formats.encoding import encode
from ..formats.reply import Reply, read_reply
from ..ledger.units import Amounts
from ..pricing.cost import Bill, bill, bill_of_hold
from ..pricing.estimates import estimated_usages, text_tokens
from ..pricing.prefixes import cautious_size
from .holding import cached_tokens

if TYPE_CHECKING:
    from .attempt import Attempt

NO_REPLY = read_reply({}, complete=False)


class Output(NamedTuple):
    """The tokens of a reply whose usage never came."""

    likely: int
    """What it is charged for."""
    most: int = 0
    """What a run's cap assumes, if that is more."""


def price(attempt: Attempt, reply: Reply | None, output: Output | None) -> Bill:
    """A reply that we cannot read, which is `None`, or cannot price is charged its hold."""
    request, prompt, hold = attempt.request, attempt.prompt, attempt.hold
    try:
        if reply is not None or hold is None:
            reply = reply or NO_REPLY
            usages = reply.usages
            if not reply.measured:
                tokens = _by_its_size(attempt, reply) if output is None else output.likely
                cached = 0 if usages[-1].prompt else cached_tokens(attempt.turn, request, prompt, attempt.sent_at / 1e9)
                size = cautious_size(prompt, cached)
                usages = estimated_usages(reply, prompt, size, int(cached), min(tokens, request.max_tokens))
            return bill(attempt.turn.setup.prices, reply, usages, request, prompt.ttl, attempt.turn.endpoint)
    except Exception as error:
        report_fault("Pricing a reply", error)
    return bill_of_hold(request.model, hold.amounts if hold else (0, 0), prompt.cautious)


def unseen(attempt: Attempt, paid: Bill, output: Output) -> Amounts:
    """What it may have cost beyond its charge. A run's cap is short-lived, and can afford to count that too."""
    if attempt.admission is None:
        return 0, 0
    more, each = max(0, min(output.most, attempt.request.max_tokens) - paid.output), attempt.admission.need.quote.each
    return int(more * each[0]), more * each[1]


def lost_output(attempt: Attempt) -> Output:
    """Where no response came. An ordinary plain call may have been written to the end of its share."""
    is_ordinary = attempt.delivery.can_repeat and attempt.request.is_repeatable
    if attempt.delivery.can_close:  # a stream begins as soon as the model does
        return Output(0)
    return Output(after_hanging_up(attempt, _by_the_clock(attempt)), attempt.request.max_tokens if is_ordinary else 0)


def after_hanging_up(attempt: Attempt, so_far: int) -> int:
    """A reply that is not stopped by that is billed whole."""
    if attempt.delivery.can_close:
        return so_far
    return so_far + attempt.turn.setup.estimator.unseen_rest(attempt.turn.run.name)


def _by_its_size(attempt: Attempt, reply: Reply) -> int:
    content = reply.message.get("content")
    return int(text_tokens(encode(content))) if content else _by_the_clock(attempt)


def _by_the_clock(attempt: Attempt) -> int:
    speed = attempt.turn.setup.estimator.writer(attempt.request.model).tokens_a_second
    return int((time.time_ns() - attempt.sent_at) / 1e9 * speed) + 1
