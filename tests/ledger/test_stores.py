"""One conformance suite for every store."""

import itertools
import time
from collections import defaultdict

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from otel_claude.ledger.stores import open_store
from otel_claude.ledger.stores.base import BATCH, Account, Charge, Claim, Lease

LIMITS = {"a": 100, "b": 60, "c": 2**62}
AMOUNTS = st.dictionaries(st.sampled_from(list(LIMITS)), st.integers(0, 70), min_size=1)
numbers = itertools.count(1)


@pytest.fixture
def opened(store):
    one = open_store(store)
    yield one
    one.close()


def test_a_store_behaves_like_the_model(opened):
    class Ledger(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.group = f"group{next(numbers)}"
            self.spent, self.estimated = defaultdict(int), defaultdict(int)
            self.live, self.expired, self.sent = {}, {}, []

        def claims(self, amounts):
            return [Claim(Account(self.group, key), LIMITS[key], amount) for key, amount in amounts.items()]

        def held(self, key):
            return sum(amounts.get(key, 0) for amounts in self.live.values())

        def expire(self, hold):
            self.expired[hold] = self.live.pop(hold)
            for key, amount in self.expired[hold].items():
                self.spent[key] += amount
                self.estimated[key] += amount

        def live_on(self, key, kind):
            return [amounts[key] for hold, amounts in self.live.items() if key in amounts and hold.startswith(kind)]

        @rule(amounts=AMOUNTS, kind=st.sampled_from(["", BATCH]), dies=st.booleans(), twice=st.booleans())
        def hold(self, amounts, kind, dies, twice):
            hold = f"{kind}hold{next(numbers)}"
            fits = all(self.spent[key] + self.held(key) + amount <= LIMITS[key] for key, amount in amounts.items())
            granted, levels = opened.hold(Lease(hold, self.claims(amounts)), -1 if dies else 600, {})
            assert granted == fits
            assert [(level.spent, level.held) for level in levels] == [(self.spent[k], self.held(k)) for k in amounts]
            if twice:
                assert opened.hold(Lease(hold, self.claims(amounts)), -1 if dies else 600, {})[0] == fits
            if fits:
                self.live[hold] = amounts
                if dies:
                    self.expire(hold)

        @rule(data=st.data(), cost=st.integers(0, 50), unheld=AMOUNTS, resent=st.integers(0, 2))
        def settle(self, data, cost, unheld, resent):
            hold = data.draw(st.sampled_from([*self.live, *self.expired, "taken during an outage"]))
            keys = list(self.live.pop(hold, None) or self.expired.get(hold) or unheld)
            for key, amount in self.expired.pop(hold, {}).items():
                self.spent[key] -= amount
                self.estimated[key] -= amount
            for key in keys:
                self.spent[key] += cost
            self.sent.append(Charge(next(numbers), hold, self.claims(dict.fromkeys(keys, cost))))
            levels = opened.settle(self.group, self.sent[-1 - resent :])
            assert [level.spent for level in levels[-len(keys) :]] == [self.spent[key] for key in keys]

        @precondition(lambda self: self.live)
        @rule(data=st.data(), lapses=st.booleans())
        def renew(self, data, lapses):
            hold = data.draw(st.sampled_from(list(self.live)))
            opened.renew([Lease(hold, self.claims(self.live[hold]))], -1 if lapses else 600)
            if lapses:
                self.expire(hold)

        @rule(key=st.sampled_from(list(LIMITS)))
        def reset(self, key):
            opened.reset(Account(self.group, key))
            self.spent[key] = self.estimated[key] = 0
            self.expired = {hold: {k: a * (k != key) for k, a in held.items()} for hold, held in self.expired.items()}

        @invariant()
        def sums_agree(self):
            for key in LIMITS:
                level = opened.read(Account(self.group, key))
                assert (level.spent, level.held, level.estimated) == (
                    self.spent[key],
                    self.held(key),
                    self.estimated[key],
                )
                assert level.batched == sum(self.live_on(key, BATCH))

    run_state_machine_as_test(Ledger, settings=settings(max_examples=30, stateful_step_count=25))


@pytest.mark.parametrize("lease", [600, -1], ids=["live", "lapsed"])
def test_a_hold_that_is_renewed_changes_on_every_account_whether_or_not_it_fits(opened, lease):
    wide, narrow = Account("group", "wide"), Account("group", "narrow")

    def stream(amount, name="stream"):
        return Lease(name, [Claim(wide, 1000, amount, None, 7, 5), Claim(narrow, 100, amount, None, 7, 5)])

    assert opened.hold(stream(20, "other.1"), 600, {})[0] and opened.hold(stream(30), lease, {})[0]
    assert [(level.spent, level.held) for level in opened.renew([stream(90)], 600)] == [(0, 110)] * 2
    assert (opened.committed(narrow, "nobody"), opened.committed(narrow, "other")) == (10, 5)
    opened.renew([stream(90)], -1)
    assert [(level.spent, level.held) for level in map(opened.read, (wide, narrow))] == [(7, 20)] * 2


def test_large_amounts_stay_exact(opened):
    account = Account("group", "key")
    for number in (1, 2):
        opened.hold(Lease(str(number), [Claim(account, 2**62, 2**60 + 1)]), 60, {})
        opened.settle("writer", [Charge(number, str(number), [Claim(account, 2**62, 2**55 + 1)])])
    assert (opened.read(account).spent, opened.read(account).held) == (2**56 + 2, 0)


def test_old_windows_expire_and_a_total_never_does(opened):
    now = int(time.time())
    accounts = [Account("old", "key", now - 1), Account("current", "key", now + 600), Account("total", "key", 0)]
    opened.settle("writer", [Charge(1, "hold", [Claim(account, 10, 5) for account in accounts])])
    opened.check()
    assert sorted(opened.groups()) == ["current", "total"]
    assert [opened.read(account).spent for account in accounts] == [0, 5, 5]


def test_accounts_are_listed_by_how_full_they_are(opened):
    claims = [Claim(Account("group", key), limit, 5) for key, limit in (("half", 10), ("tenth", 50), ("full", 5))]
    opened.settle("writer", [Charge(1, "hold", claims)])
    assert [(account.key, level.limit) for account, level in opened.fullest("group", 2)] == [("full", 5), ("half", 10)]
    assert len(opened.fullest("group", None)) == 3
