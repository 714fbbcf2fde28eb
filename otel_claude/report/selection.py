"""Which runs a question is about."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ..telemetry.meter import label_text
from ..telemetry.table import UNNAMED
from .families import Family, add_up, select
from .record import RunEntry, StopEntry


class Selection(Struct, frozen=True):
    labels: Sequence[tuple[str, str]] = ()
    """Names and values, all of which a run must have. `agent`, `tenant` and `session` count as labels."""
    since: float | None = None
    until: float | None = None

    def of(self, family: Family) -> Family:
        """Its runs, with the runs inside them. If it names a tenant, no figure of another comes along."""
        runs = select(family, self._includes)
        if (tenant := dict(self.labels).get("tenant")) is None:
            return runs
        own = (None, tenant, label_text(tenant))
        runs = [replace(run, usd=0, tokens=0) for run in runs if run.tenant in own]
        is_mixed = any(run.tenant not in own for run in family)
        for run in runs:  # a budget's figures, and a cap's around another's run, count what others spent
            run.stops = [StopEntry(s.reason, s.at, s.refused) if is_mixed or s.budget else s for s in run.stops]
            if is_mixed:
                run.turns = [replace(turn, tool_calls=0, spent_usd=0, spent_tokens=0) for turn in run.turns]
        add_up(runs)
        return runs

    def _includes(self, run: RunEntry) -> bool:
        # Who is spending now matters more than when they began.
        if self.since is not None and (run.last_active if run.open else run.start) < self.since:
            return False
        if self.until is not None and run.start >= self.until:
            return False
        labels = {**run.labels, "agent": run.agent or UNNAMED, "tenant": run.tenant, "session": run.session}
        return all(labels.get(name) in (value, label_text(value)) for name, value in self.labels)
