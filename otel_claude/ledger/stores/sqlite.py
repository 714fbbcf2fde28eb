"""The ledger in SQLite: a file that a host's processes share, or a database in memory."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from .base import (
    BATCH,
    BATCH_KEPT_SECONDS,
    DAY,
    HISTORY_KEPT_SECONDS,
    REFUSED,
    WRITER_KEPT_SECONDS,
    Account,
    Charge,
    Claim,
    Controls,
    Entry,
    Lease,
    Level,
    Mark,
    Outdated,
)
from .sqlite_file import NEVER, SUMS, Connection, Database

_FORGOTTEN_AT_ONCE = 2000  # rows of each table, so that the write lock is soon free again

_ONE = "grp = ? AND key = ?"
_ITS = "h.grp = a.grp AND h.key = a.key"
_WITH_USES = "holds h LEFT JOIN uses u USING (grp, key, id)"
_WITH_HOLD = f"""SELECT spent, held, estimated, due, amount, deadline FROM accounts a
    LEFT JOIN holds h ON {_ITS} AND h.id = ? WHERE a.grp = ? AND a.key = ?"""
_SAVE = """INSERT INTO accounts (grp, key, cap, expires, spent, held, estimated, due) VALUES (?,?,?,?,?,?,?,?)
    ON CONFLICT (grp, key) DO UPDATE SET cap = excluded.cap, spent = excluded.spent, held = excluded.held,
    estimated = excluded.estimated, due = min(due, excluded.due)"""
_ADD_HISTORY = f"""INSERT INTO history VALUES (?,?,?{",?" * len(SUMS)})
    ON CONFLICT (length, start, key) DO UPDATE SET {", ".join(f"{sum} = {sum} + excluded.{sum}" for sum in SUMS)}"""
_LEVELS = f"""SELECT key, expires, spent, held, estimated, cap,
    (SELECT coalesce(sum(amount), 0) FROM holds h WHERE {_ITS} AND deadline <= now),
    (SELECT coalesce(sum(coalesce(u.estimated, amount)), 0) FROM {_WITH_USES} WHERE {_ITS} AND deadline <= now),
    (SELECT coalesce(sum(amount), 0) FROM holds h WHERE {_ITS} AND deadline > now AND id GLOB '{BATCH}*'),
    (SELECT coalesce(sum(times), 0) FROM marks h WHERE {_ITS} AND name = '{REFUSED}')
    FROM (SELECT ? AS now),"""
_FULLNESS = "CASE cap WHEN 0 THEN 1 ELSE 1.0 * spent / cap END DESC"


class SqliteStore:
    def __init__(self, path: Path | None) -> None:
        """With no path it is one process's own ledger, in memory."""
        self.blocks = path is not None
        self._calls = Connection(path)
        self._reports = Connection(path) if self.blocks else self._calls  # a long read must not take calls' turns

    def check(self) -> bool:
        with self._calls.transaction() as database:
            return _forget_expired(database)

    def hold(self, lease: Lease, seconds: float, assumed: Controls) -> tuple[bool, list[Level]]:
        with self._calls.transaction() as database:
            _confirm(database, assumed)
            now = time.time()
            found = [(claim, _without(database, claim.account, lease.id, now)) for claim in lease.claims]
            if all(at.spent + at.held + claim.amount <= claim.most for claim, at in found):
                for claim, at in found:
                    _save_held(database, claim, at, lease.id, now + seconds)
                _save_estimate(database, lease, now + seconds)
                return True, [Level(at.spent, at.held, at.estimated, claim.limit) for claim, at in found]
            for claim, at in found:
                _save_released(database, claim, at, lease.id)
            return False, [_read(database, claim.account) for claim in lease.claims]

    def renew(self, leases: Sequence[Lease], seconds: float) -> list[Level]:
        with self._calls.transaction() as database:
            now, levels = time.time(), []
            for lease in leases:
                for claim in lease.claims:
                    at = _without(database, claim.account, lease.id, now)
                    _save_held(database, claim, at, lease.id, now + seconds)
                    levels.append(Level(at.spent, at.held + claim.amount, at.estimated, claim.limit))
                _save_estimate(database, lease, now + seconds)
            return levels

    def committed(self, account: Account, writer: str) -> int:
        query = f"""SELECT coalesce(sum(coalesce(firm, amount)), 0) FROM {_WITH_USES}
            WHERE {_ONE} AND deadline > ? AND id NOT GLOB ?"""
        with self._calls.transaction(writes=False) as database:
            (firm,) = database.execute(query, (account.group, account.key, time.time(), f"{writer}.*")).fetchone()
            return int(_read(database, account).spent + firm)

    def settle(self, writer: str, charges: Sequence[Charge]) -> list[Level]:
        with self._calls.transaction() as database:
            now, levels = time.time(), []
            (applied,) = database.execute("SELECT number FROM writers WHERE id = ?", (writer,)).fetchone() or (0,)
            for charge in charges:
                if charge.number > applied:
                    levels += _charge(database, charge, now)
                else:
                    levels += [_read(database, claim.account) for claim in charge.claims]
            database.execute("REPLACE INTO writers VALUES (?,?,?)", (writer, max(applied, charges[-1].number), now))
            return levels

    def mark(self, marks: Sequence[Mark]) -> list[bool]:
        with self._calls.transaction() as database:
            return [_mark(database, mark) for mark in marks]

    def marked(self, account: Account, name: str) -> int | None:
        rows = self._calls.rows(f"SELECT cap FROM marks WHERE {_ONE} AND name = ?", account.group, account.key, name)
        return int(rows[0][0]) if rows else None

    def read(self, account: Account) -> Level:
        with self._calls.transaction(writes=False) as database:
            return _read(database, account)

    def groups(self) -> list[str]:
        with self._reports.transaction(writes=False) as database:
            return [group for group, _ in _groups(database, "accounts")]

    def fullest(self, group: str, most: int | None) -> list[tuple[Account, Level]]:
        accounts = f"SELECT * FROM accounts WHERE grp = ? ORDER BY {_FULLNESS} LIMIT ?"
        rows = self._reports.rows(f"{_LEVELS} ({accounts}) a ORDER BY {_FULLNESS}", time.time(), group, most or -1)
        return [(Account(group, key, expires), _level(*sums)) for key, expires, *sums in rows]

    def reset(self, account: Account) -> None:
        with self._calls.transaction() as database:
            where = (account.group, account.key)
            _lapse(database, account, time.time())
            database.execute(f"DELETE FROM holds WHERE {_ONE} AND deadline IS NULL", where)
            database.execute(f"DELETE FROM marks WHERE {_ONE}", where)
            database.execute(f"UPDATE accounts SET spent = 0, estimated = 0, warned = 0 WHERE {_ONE}", where)

    def controls(self, names: Sequence[str] | None) -> Controls:
        if names is None:
            return dict(self._reports.rows("SELECT name, value FROM controls"))
        with self._calls.transaction(writes=False) as database:
            return _controls(database, names)

    def set_controls(self, values: Controls, assumed: Controls) -> None:
        with self._calls.transaction() as database:
            _confirm(database, assumed)
            for name, value in values.items():
                if value:
                    database.execute("REPLACE INTO controls VALUES (?,?)", (name, value))
                else:
                    database.execute("DELETE FROM controls WHERE name = ?", (name,))

    def history(self, length: int, start: int) -> Sequence[tuple[str, Sequence[int]]]:
        query = f"SELECT key, {', '.join(SUMS)} FROM history WHERE length = ? AND start = ?"
        return [(row[0], row[1:]) for row in self._reports.rows(query, length, start)]

    def lapsed(self) -> list[Entry]:
        rows = self._reports.rows("SELECT entry FROM estimates WHERE deadline <= ?", time.time())
        return [msgspec.json.decode(entry, type=Entry) for (entry,) in rows]

    def keep_batch(self, batch_id: str, record: str) -> None:
        with self._calls.transaction() as database:
            database.execute(
                "REPLACE INTO batches VALUES (?,?,?)", (batch_id, record, time.time() + BATCH_KEPT_SECONDS)
            )

    def batch(self, batch_id: str) -> str | None:
        rows = self._calls.rows("SELECT record FROM batches WHERE id = ?", batch_id)
        return str(rows[0][0]) if rows else None

    def keep_listing(self, worker: str, listing: bytes, seconds: int) -> None:
        with self._calls.transaction() as database:
            database.execute("REPLACE INTO listings VALUES (?,?,?)", (worker, time.time() + seconds, listing))

    def listings(self) -> list[bytes]:
        rows = self._reports.rows("SELECT listing FROM listings WHERE expires > ?", time.time())
        return [listing for (listing,) in rows]

    def close(self) -> None:
        self._reports.close()
        self._calls.close()


class _Rest(Struct, gc=False):
    """An account's sums without one of its holds."""

    spent: int
    held: int
    estimated: int
    own: int | None
    """That hold's amount, if it is there."""


def _without(database: Database, account: Account, hold: str, now: float) -> _Rest:
    row = database.execute(_WITH_HOLD, (hold, account.group, account.key)).fetchone()
    spent, held, estimated, due, own, deadline = row or (0, 0, 0, NEVER, None, None)
    if due <= now:
        _lapse(database, account, now)
        return _without(database, account, hold, now)
    if deadline is not None:
        return _Rest(spent, held - (own or 0), estimated, own)
    return _Rest(max(0, spent - (own or 0)), held, estimated - (own or 0), own)


def _lapse(database: Database, account: Account, now: float) -> None:
    where, held, lost = (account.group, account.key), 0, 0
    late = f"SELECT id, amount, coalesce(u.estimated, amount) FROM {_WITH_USES} WHERE {_ONE} AND deadline <= ?"
    for hold, amount, used in database.execute(late, (*where, now)).fetchall():
        database.execute(f"UPDATE holds SET deadline = NULL, amount = ? WHERE {_ONE} AND id = ?", (used, *where, hold))
        database.execute(f"DELETE FROM uses WHERE {_ONE} AND id = ?", (*where, hold))
        held, lost = held + amount, lost + used
    database.execute(
        f"""UPDATE accounts SET spent = spent + ?, estimated = estimated + ?, held = held - ?,
        due = (SELECT coalesce(min(deadline), {NEVER}) FROM holds WHERE {_ONE}) WHERE {_ONE}""",
        (lost, lost, held, *where, *where),
    )


def _save(database: Database, claim: Claim, sums: _Rest, more_held: int = 0, due: float = NEVER) -> None:
    account, held = claim.account, sums.held + more_held
    values = (account.group, account.key, claim.limit, account.expires, sums.spent, held, sums.estimated, due)
    database.execute(_SAVE, values)


def _save_held(database: Database, claim: Claim, sums: _Rest, hold: str, deadline: float) -> None:
    _save(database, claim, sums, claim.amount, deadline)
    where = (claim.account.group, claim.account.key, hold)
    database.execute("REPLACE INTO holds VALUES (?,?,?,?,?)", (*where, claim.amount, deadline))
    database.execute("REPLACE INTO uses VALUES (?,?,?,?,?)", (*where, claim.estimated, claim.firm))


def _save_released(database: Database, claim: Claim, sums: _Rest, hold: str) -> None:
    _save(database, claim, sums)
    if sums.own is not None:
        where = (claim.account.group, claim.account.key, hold)
        database.execute(f"DELETE FROM holds WHERE {_ONE} AND id = ?", where)
        database.execute(f"DELETE FROM uses WHERE {_ONE} AND id = ?", where)


def _save_estimate(database: Database, lease: Lease, deadline: float) -> None:
    if lease.estimate is not None:
        entry = msgspec.json.encode(lease.estimate).decode()
        database.execute("REPLACE INTO estimates VALUES (?,?,?)", (lease.id, deadline, entry))


def _charge(database: Database, charge: Charge, now: float) -> list[Level]:
    levels = []
    for claim in charge.claims:
        at = _without(database, claim.account, charge.hold, now)
        at.spent = max(0, at.spent + claim.amount)
        at.estimated += claim.estimated or 0
        _save_released(database, claim, at, charge.hold)
        levels.append(Level(at.spent, at.held, at.estimated, claim.limit))
    database.execute("DELETE FROM estimates WHERE id = ?", (charge.hold,))
    for entry in charge.entries:
        for length in HISTORY_KEPT_SECONDS:
            database.execute(_ADD_HISTORY, (length, entry.at // length * length, entry.key, *entry.sums))
    return levels


def _mark(database: Database, mark: Mark) -> bool:
    account = mark.account
    where = (account.group, account.key, mark.name)
    query = f"SELECT cap, times FROM marks WHERE {_ONE} AND name = ?"
    limit, times = database.execute(query, where).fetchone() or (-1, 0)
    values = (*where, mark.limit, times + mark.times, account.expires)
    database.execute("REPLACE INTO marks VALUES (?,?,?,?,?,?)", values)
    _save(database, Claim(account, mark.limit, 0), _without(database, account, "", time.time()))
    return bool(mark.limit > limit)


def _level(spent: int, held: int, estimated: int, limit: int, lapsed: int, lost: int, *rest: int) -> Level:
    """A read writes nothing, so it adds up the holds that have lapsed since the last write."""
    return Level(spent + lost, held - lapsed, estimated + lost, limit, *rest)


def _read(database: Database, account: Account) -> Level:
    row = database.execute(f"{_LEVELS} accounts a WHERE {_ONE}", (time.time(), account.group, account.key)).fetchone()
    return _level(*row[2:]) if row else Level()


def _groups(database: Database, table: str) -> list[tuple[str, int]]:
    """With when each expires. It looks at one row of each, however many keys there are."""
    groups: list[tuple[str, int]] = []
    query = f"SELECT grp, expires FROM {table} WHERE grp > ? ORDER BY grp LIMIT 1"
    while row := database.execute(query, (groups[-1][0] if groups else "",)).fetchone():
        groups.append(row)
    return groups


def _controls(database: Database, names: Sequence[str]) -> Controls:
    query = f"SELECT name, value FROM controls WHERE name IN ({','.join('?' * len(names))})"
    return dict.fromkeys(names, "") | dict(database.execute(query, names))


def _confirm(database: Database, assumed: Controls) -> None:
    if assumed and (current := _controls(database, list(assumed))) != assumed:
        raise Outdated(current)


def _forget_expired(database: Database) -> bool:
    now = time.time()
    old: list[tuple[str, str, str, tuple[object, ...]]] = [
        ("writers", "id", "seen < ?", (now - WRITER_KEPT_SECONDS,)),
        ("listings", "worker", "expires < ?", (now,)),
        ("batches", "id", "expires < ?", (now,)),
        ("estimates", "id", "deadline < ?", (now - HISTORY_KEPT_SECONDS[DAY],)),
    ]
    for length, kept in HISTORY_KEPT_SECONDS.items():
        old.append(("history", "length, start, key", "length = ? AND start < ?", (length, now - kept)))
    for table, key in (("accounts", "grp, key"), ("marks", "grp, key, name")):
        for group in [group for group, expires in _groups(database, table) if 0 < expires <= now][:1]:
            old += [(table, key, "grp = ?", (group,))]
            old += [(of_holds, "grp, key, id", "grp = ?", (group,)) for of_holds in ("holds", "uses")]
    before = database.total_changes
    for table, key, condition, values in old:
        some = f"SELECT {key} FROM {table} WHERE {condition} LIMIT {_FORGOTTEN_AT_ONCE}"
        database.execute(f"DELETE FROM {table} WHERE ({key}) IN ({some})", values)
    return database.total_changes > before
