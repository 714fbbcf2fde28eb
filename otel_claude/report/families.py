"""Puts lines together into runs, and runs into families, and chooses those that a question is about."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from ..telemetry.meter import label_text
from ..telemetry.table import UNNAMED
from .reader import RecordError, RecordFile
from .record import NANO_DIGITS, RunEntry, StopEntry

DEEPEST = 200

Family = list[RunEntry]
"""Whole runs, each after its parent. A parent can be missing: it may still be open, or be in another file."""


def families(files: Sequence[RecordFile]) -> Iterator[Family]:
    """A first reading counts each family's lines, so that the second holds one only until it is complete."""
    parents: dict[str, str] = {}
    lines: dict[str, int] = {}
    for link in (link for file in files for link in file.links()):
        lines[link.id] = max(link.part, lines.get(link.id, 1))
        if link.parent is not None:
            parents[link.id] = link.parent
    for run in parents:
        root = _ancestry(run, parents)[0]
        lines[root] = lines.get(root, 1) + lines.pop(run)
    waiting: defaultdict[str, dict[tuple[str, int], RunEntry]] = defaultdict(dict)
    done: set[int] = set()  # copies and rotated files can overlap
    for entry in (entry for file in files for entry in file.entries()):
        root = _ancestry(entry.id, parents)[0] if entry.id in parents else entry.id
        if hash(root) in done:
            continue
        waiting[root][entry.id, entry.part] = entry
        if len(waiting[root]) >= lines.get(root, 1):
            done.add(hash(root))
            lines.pop(root, None)
            yield _joined(waiting.pop(root).values(), parents)
    for entries in waiting.values():
        yield _joined(entries.values(), parents)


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
        _add_up(runs)
        return runs

    def _includes(self, run: RunEntry) -> bool:
        # Who is spending now matters more than when they began.
        if self.since is not None and (run.last_active if run.open else run.start) < self.since:
            return False
        if self.until is not None and run.start >= self.until:
            return False
        labels = {**run.labels, "agent": run.agent or UNNAMED, "tenant": run.tenant, "session": run.session}
        return all(labels.get(name) in (value, label_text(value)) for name, value in self.labels)


def select(family: Family, is_wanted: Callable[[RunEntry], bool]) -> Family:
    """The wanted runs, with the runs inside them."""
    kept: dict[str, RunEntry] = {}
    for run in family:
        if is_wanted(run) or run.parent in kept:
            kept[run.id] = run
    return list(kept.values())


def trees(family: Family) -> list[Family]:
    """Each run whose parent is not at hand, with the runs inside it."""
    found: list[Family] = []
    tree_of: dict[str | None, Family] = {}
    for run in family:
        if run.parent not in tree_of:
            found.append([])
        tree_of[run.id] = tree_of.get(run.parent, found[-1])
        tree_of[run.id].append(run)
    return found


def _ancestry(run: str, parents: Mapping[str, str]) -> tuple[str, int]:
    """The outermost run, and how far out it is."""
    for depth in range(DEEPEST + 1):
        if run not in parents:
            return run, depth
        run = parents[run]
    raise RecordError(f"run {run[:40]!r} is inside itself, or in runs nested more than {DEEPEST} deep.")


def _joined(entries: Iterable[RunEntry], parents: Mapping[str, str]) -> Family:
    parts: defaultdict[str, list[RunEntry]] = defaultdict(list)
    for entry in sorted(entries, key=attrgetter("part")):
        parts[entry.id].append(entry)
    runs = list(map(_whole, parts.values()))
    if len(runs) > 1:
        runs.sort(key=lambda run: (_ancestry(run.id, parents)[1], run.start))
        _add_up(runs)
    return runs


def _whole(parts: list[RunEntry]) -> RunEntry:
    run = parts[-1]
    if len(parts) > 1:
        run.turns = [turn for part in parts for turn in part.turns]
        run.tools = [tool for part in parts for tool in part.tools]
        run.charges = [charge for part in parts for charge in part.charges]
        run.stops = [stop for part in parts for stop in part.stops]
        run.findings = next((part.findings for part in reversed(parts) if part.findings), [])
    run.part = 1
    return run


def _add_up(family: Family) -> None:
    """A run's latest line knows nothing of what the runs inside it have done since."""
    inside: defaultdict[str | None, list[RunEntry]] = defaultdict(list)
    for run in reversed(family):
        children = inside[run.id]
        usd = sum(one.usd for paid in (run.turns, run.charges, children) for one in paid)
        tokens = sum(turn.input + turn.output for turn in run.turns) + sum(child.tokens for child in children)
        run.usd, run.tokens = max(run.usd, round(usd, NANO_DIGITS)), max(run.tokens, tokens)
        run.seconds = max([run.seconds, *(child.last_active - run.start for child in children)])
        inside[run.parent].append(run)
