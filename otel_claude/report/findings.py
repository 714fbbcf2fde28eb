"""Ranks the findings of many runs by what fixing them would save."""

from __future__ import annotations

from collections import defaultdict

from msgspec import Struct

from ..observers.findings import FIXES, Finding
from ..telemetry.table import UNNAMED
from .record import NANO_DIGITS, FindingEntry, RunEntry


class FindingRow(Struct):
    code: str
    tool: str | None
    cause: str | None
    place: str | None
    """Of the places where it was seen, the costliest."""
    fix: str | None
    runs: int
    usd: float
    seconds: float
    agents: list[str]
    """The costliest first."""


class FindingTally:
    def __init__(self) -> None:
        self._losses: defaultdict[tuple[str, str | None, str | None], _Losses] = defaultdict(_Losses)

    def add(self, run: RunEntry) -> None:
        for finding in run.findings:
            losses = self._losses[finding.code, finding.tool, finding.cause]
            losses.runs += 1
            losses.seconds += finding.seconds
            losses.usd_by_agent[run.agent or UNNAMED] += finding.usd
            losses.usd_by_place[finding.place or ""] += finding.usd

    def rows(self) -> list[FindingRow]:
        """By dollars, then by time lost, then by runs."""
        rows = []
        for (code, tool, cause), lost in self._losses.items():
            place, agents = _costliest_first(lost.usd_by_place)[0] or None, _costliest_first(lost.usd_by_agent)
            usd, seconds = round(sum(lost.usd_by_agent.values()), NANO_DIGITS), round(lost.seconds, NANO_DIGITS)
            rows.append(FindingRow(code, tool, cause, place, fix(code, cause), lost.runs, usd, seconds, agents))
        return sorted(rows, key=lambda row: (-row.usd, -row.seconds, -row.runs, row.code, row.tool or ""))


class _Losses:
    def __init__(self) -> None:
        self.runs, self.seconds = 0, 0.0
        self.usd_by_agent, self.usd_by_place = defaultdict[str, float](float), defaultdict[str, float](float)


def _costliest_first(usd: dict[str, float]) -> list[str]:
    return sorted(usd, key=lambda name: (-usd[name], name))


def fix(code: str, cause: str | None) -> str | None:
    """`None` for a code from a later release."""
    return Finding(code, cause=cause).fix if code in FIXES else None


def subject(finding: FindingEntry | FindingRow) -> str:
    """What it is about, such as `search` or `system_changed at system[0]`."""
    is_news = finding.place is not None and finding.cause != f"{finding.place}_changed"
    place = f"at {finding.place}" if is_news else None
    return " ".join(filter(None, (finding.tool, finding.cause, place)))
