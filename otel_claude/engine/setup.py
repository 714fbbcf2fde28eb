"""What `instrument()` built for the engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec import Struct, field

from ..pricing.estimates import CachedPrefixes, Estimator

if TYPE_CHECKING:
    from ..formats.results import FailureTest
    from ..ledger.accounts import Accounts
    from ..pricing.rates import PriceList
    from ..runs.limits import Limits
    from ..runs.state import RunState
    from .reports import Observer, Tracing


class Setup(Struct, frozen=True, kw_only=True):
    limits: Limits
    accounts: Accounts | None
    """`None` unless the ledger is on."""
    max_wait: float
    holds_worst_case: bool
    prices: PriceList
    observer: Observer
    tracing: Tracing
    keeps_record: bool
    """Some of what the reports can say is wanted only by the run record."""
    is_failure: FailureTest | None = None
    prefixes: CachedPrefixes = field(default_factory=CachedPrefixes)
    estimator: Estimator = field(default_factory=Estimator)
    last_headers: dict[str, tuple[Mapping[str, str], float]] = {}
    """Those of the last response for each model, and when it came."""

    @property
    def has_budgets(self) -> bool:
        return self.accounts is not None and bool(self.accounts.budgets)

    def is_capped(self, run: RunState | None) -> bool:
        """Whether a cap or a budget applies to a call in that run, or outside any."""
        if run is None:
            return self.has_budgets or self.limits.has_cap
        return self.has_budgets or run.has_cap(self.limits)


class Installed:
    active: Setup | None = None
    """`None` unless we are switched on now."""
    latest: Setup
    """Outlasts `uninstrument()`, for the runs that are still open then."""


installed = Installed()
