"""Notices: one when an account passes each threshold, and one when it first refuses a call.

Any process may see it happen. Each then asks the store to mark the account, and the one that is first sends the notice.
"""

from __future__ import annotations

import asyncio
import dataclasses
import html
import inspect
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from cachetools import LRUCache, TTLCache

from ..faults import contained, log
from . import NOTICE_THREAD
from .budgets import Budget, Notice, Window, balance_of
from .caps import describe
from .ledger import Ledger
from .stores.base import HOUR, MINUTE, REFUSED, Account, Claim, Level, Mark, StoreError
from .units import UNITS, UNLIMITED

_MOST_REMEMBERED = 10_000


class Notices:
    def __init__(
        self,
        budgets: Mapping[str, Budget],
        ledger: Ledger,
        callback: Callable[[Notice], object] | None,
        webhook: str | None,
    ) -> None:
        self._budgets, self._ledger, self._callback, self._webhook = budgets, ledger, callback, None
        if webhook is not None:
            from .webhook import Webhook

            self._webhook = Webhook(webhook)
        self._lowest = min((share for budget in budgets.values() for share in budget.warn_at), default=None)
        self._lines: LRUCache[tuple[Account, float], tuple[int, int]] = LRUCache(_MOST_REMEMBERED)
        """A limit, and the spending at which its notice is due. That saves asking the store after every call."""
        self._quiet: TTLCache[tuple[str, str, str], bool] = TTLCache(_MOST_REMEMBERED, HOUR, time.time)
        """A busy key would earn a throttle's notices every minute."""

    def review(self, claim: Claim, level: Level) -> None:
        """After a charge. The limit may have been changed since its call was held."""
        account = claim.account
        stored = self._ledger.controls.limit(account)
        limit = claim.limit if stored is None else stored
        if self._lowest is None or not 0 < limit < UNLIMITED or level.spent < round(self._lowest * limit):
            return
        budget = self._budgets.get(Window.named(account.group).budget)
        for share in budget.warn_at if budget else ():
            if level.spent < round(share * limit):
                continue
            known_limit, line = self._lines.get((account, share), (0, 0))
            has_just_passed = level.spent - claim.amount < round(share * limit)  # as it can again, after a reset
            if has_just_passed or known_limit != limit:
                try:
                    line = self._line(account, share, limit)
                except StoreError:  # the next charge will look again
                    return
            if level.spent >= line:
                self._ledger.mark(Mark(account, repr(share), limit))
                line = UNLIMITED
            self._lines[account, share] = limit, line

    def _line(self, account: Account, share: float, limit: int) -> int:
        """Where a budget never resets, a raised limit is a top-up, and the share is of the new money."""
        before = None if account.expires else self._ledger.store.marked(account, repr(share))
        if before is None or before >= limit:
            before = 0
        return before + round(share * (limit - before))

    def send(self, mark: Mark) -> None:
        window = Window.named(mark.account.group)
        if window.end == window.start + MINUTE:
            if (which := (window.budget, mark.account.key, mark.name)) in self._quiet:
                return
            self._quiet[which] = True
        notice = _notice(mark, self._ledger.own_level(mark.account))
        log.warning("%s", notice.text)
        if self._callback is not None:  # on a thread of its own, since it may hang
            threading.Thread(target=_call, args=(self._callback, notice), name=NOTICE_THREAD, daemon=True).start()
        if self._webhook is not None:
            self._webhook.post(_body(notice))


def _notice(mark: Mark, level: Level) -> Notice:
    balance = balance_of(mark.account, level, mark.limit)
    unit, share = UNITS.index(balance.unit), None if mark.name == REFUSED else float(mark.name)
    whose = "" if balance.key is None else f" for {balance.key!r}"
    what = "has refused a call" if share is None else f"has passed {share * 100:g}%"
    amounts = f"{describe(unit, level.spent)} of {describe(unit, mark.limit)} is spent"
    text = f"Budget {balance.budget!r}{whose} {what}: {amounts}."
    fields: dict[str, Any] = vars(balance) | {"refused": max(balance.refused, mark.times if share is None else 0)}
    return Notice(**fields, kind="refused" if share is None else "threshold", threshold=share, text=text)


@contained
def _call(callback: Callable[[Notice], object], notice: Notice) -> None:
    if inspect.iscoroutine(outcome := callback(notice)):
        asyncio.run(outcome)


def _body(notice: Notice) -> dict[str, Any]:
    """Slack shows the block, in which a name can be neither a mention nor a link. Other receivers read the rest."""
    text = html.escape(notice.text, quote=False)
    return dataclasses.asdict(notice) | {
        "resets_at": notice.resets_at and notice.resets_at.isoformat(),
        "text": text,
        "mrkdwn": False,
        "blocks": [{"type": "section", "text": {"type": "plain_text", "text": text[:3000], "emoji": False}}],
    }
