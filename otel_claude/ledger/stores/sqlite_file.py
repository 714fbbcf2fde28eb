"""A connection to a SQLite ledger: its schema, its transactions and their time limit, and forks."""

from __future__ import annotations

import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ... import forks
from .base import FORMAT, StoreError, StoreUnfit, Sums, newer_format

Database = sqlite3.Connection

TIMEOUT_SECONDS = 5.0
NEVER = 1e18
SUMS = Sums._fields
_APPLICATION_ID = int.from_bytes(b"oCld")
_UNFIT = ("SQLITE_NOTADB", "SQLITE_CORRUPT", "SQLITE_CANTOPEN", "SQLITE_READONLY")

# `due` is never later than the account's first deadline, so most calls need not look at its holds.
# A hold with no deadline has lapsed, and stays so that a late settle can correct its charge.
# Release 0.1 knows the first three tables, and it alone uses `warned`.
_TABLES = {
    "accounts": f"""grp TEXT, key TEXT, spent INT DEFAULT 0, held INT DEFAULT 0, estimated INT DEFAULT 0,
        cap INT, warned INT DEFAULT 0, expires INT, due REAL DEFAULT {NEVER}, PRIMARY KEY (grp, key)""",
    "holds": "grp TEXT, key TEXT, id TEXT, amount INT, deadline REAL, PRIMARY KEY (grp, key, id)",
    "writers": "id TEXT PRIMARY KEY, number INT, seen REAL",
    "marks": "grp TEXT, key TEXT, name TEXT, cap INT, times INT, expires INT, PRIMARY KEY (grp, key, name)",
    "controls": "name TEXT PRIMARY KEY, value TEXT",
    "history": f"length INT, start INT, key TEXT, {' INT, '.join(SUMS)} INT, PRIMARY KEY (length, start, key)",
    "estimates": "id TEXT PRIMARY KEY, deadline REAL, entry TEXT",
    "uses": "grp TEXT, key TEXT, id TEXT, estimated INT, firm INT, PRIMARY KEY (grp, key, id)",
    "batches": "id TEXT PRIMARY KEY, record TEXT, expires REAL",
    "listings": "worker TEXT PRIMARY KEY, expires REAL, listing BLOB",
}


class Connection:
    """Threads take turns. Waiting for a turn and waiting for another process share one time limit."""

    def __init__(self, path: Path | None) -> None:
        """With no path, the database is in memory."""
        self._path = path
        self._database: Database | None = None
        self._patience = 0.0
        self._lock = threading.RLock()
        _connections.add(self)

    def rows(self, query: str, *values: object) -> list[Any]:
        with self.transaction(writes=False) as database:
            return database.execute(query, values).fetchall()

    def close(self) -> None:
        with self._lock:
            if self._database is not None and self._path is not None:
                self._database.close()
                self._database = None

    @contextmanager
    def transaction(self, writes: bool = True) -> Iterator[Database]:
        """One that only reads sees one moment of the file, and neither waits for a writer nor makes one wait."""
        give_up = time.monotonic() + TIMEOUT_SECONDS
        if not self._lock.acquire(timeout=TIMEOUT_SECONDS):
            raise StoreError(f"the ledger {self._path} is unusable: database is locked")
        try:
            database = self._database = self._database or self._open(give_up)
            if (patience := round(give_up - time.monotonic(), 1)) != self._patience:
                database.execute(f"PRAGMA busy_timeout = {patience * 1000:.0f}")
                self._patience = patience
            with database:
                database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield database
        except (sqlite3.Error, OSError, OverflowError) as error:
            unfit = isinstance(error, OSError) or getattr(error, "sqlite_errorname", "").startswith(_UNFIT)
            raise (StoreUnfit if unfit else StoreError)(f"the ledger {self._path} is unusable: {error}") from None
        finally:
            self._lock.release()

    def _open(self, give_up: float) -> Database:
        if self._path is not None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        self._patience = give_up - time.monotonic()
        database = sqlite3.connect(
            self._path or ":memory:", timeout=self._patience, isolation_level=None, check_same_thread=False
        )
        try:
            database.execute("PRAGMA page_size = 1024")  # a commit writes whole pages, and rows are small
            _create_tables(database, self._path)  # first, so that a foreign file is left as it is
            _use_wal(database, give_up)
        except BaseException:
            database.close()
            raise
        return database


def _create_tables(database: Database, path: Path | None) -> None:
    with database:
        database.execute("BEGIN")
        if not _missing_tables(database, path):
            return
    with database:
        database.execute("BEGIN IMMEDIATE")
        for name in _missing_tables(database, path):
            database.execute(f"CREATE TABLE {name} ({_TABLES[name]}) WITHOUT ROWID")
        database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        database.execute(f"PRAGMA user_version = {FORMAT}")


def _missing_tables(database: Database, path: Path | None) -> list[str]:
    (application,), (version,) = (
        database.execute(f"PRAGMA {name}").fetchone() for name in ("application_id", "user_version")
    )
    present = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    if application or version or present:
        if application != _APPLICATION_ID:
            raise StoreUnfit(f"{path} is another program's database, not a ledger: choose another file")
        if version != FORMAT:
            raise newer_format(str(path), version)
    return [name for name in _TABLES if name not in present]


def _use_wal(database: Database, give_up: float) -> None:
    while True:
        try:
            database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            return
        except sqlite3.OperationalError as error:  # this switch ignores the busy timeout
            if error.sqlite_errorname != "SQLITE_BUSY" or time.monotonic() > give_up:
                raise
            time.sleep(0.01)


# A connection must not cross a fork, even unused: the child's SQLite would believe that it holds the parent's
# file locks. So files are closed first, and each side opens its own when it next needs one.
_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _close_files() -> Iterator[object]:
    for connection in sorted(_connections, key=id):
        connection._lock.acquire()
        yield connection._lock
        connection.close()


forks.hold_across(_close_files)
