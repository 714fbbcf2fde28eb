"""The ledger in Redis or Valkey, for many hosts. Each atomic step is a script in `lua/`.

Redis does one thing at a time, so whatever is long is asked for a page at a time, and calls get in between.
"""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from operator import methodcaller
from typing import Any, TypeVar

import msgspec
import redis

from .base import (
    BATCH_KEPT_SECONDS,
    DAY,
    FORMAT,
    HISTORY_KEPT_SECONDS,
    HOUR,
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
    StoreError,
    newer_format,
)
from .redis_url import connector

T = TypeVar("T")

_PAGE = 250
_MOST_KEYS = 3000  # ElastiCache Serverless refuses a command with more than 3,999 arguments
# One hash tag for all: a hold on several budgets is one script, so on Redis Cluster they must share a slot.
_PREFIX = f"{{otel-claude}}:{FORMAT}:"
_GROUPS, _CONTROLS, _ESTIMATES, _LAPSES = (_PREFIX + name for name in ("groups", "controls", "estimates", "lapses"))
_WORKERS = f"{_PREFIX}workers"
_FIRST_KEYS = [key.encode() for key in ("{otel-claude}:format", _GROUPS, _CONTROLS, _ESTIMATES, _LAPSES)]


class _Keys(list[bytes]):
    """The keys that a script touches, and the parts of its job that refer to them by position.

    They are bytes, since redis-py is slower to send text.
    """

    def __init__(self) -> None:
        super().__init__(_FIRST_KEYS)

    def position(self, *names: str) -> int:
        self.extend([f"{_PREFIX}{name}".encode() for name in names])
        return len(self) - len(names) + 1

    def account(self, account: Account, **numbers: int | None) -> dict[str, object]:
        both = f"{account.group}:{account.key}"
        at = self.position(f"sums:{both}", f"deadlines:{both}", f"ranking:{account.group}")
        texts = {name: str(number) for name, number in numbers.items() if number is not None}
        return {"at": at, "group": account.group, "key": account.key, "expires": str(account.expires), **texts}

    def claims(self, claims: Sequence[Claim]) -> list[dict[str, object]]:
        return [
            self.account(c.account, limit=c.limit, amount=c.amount, most=c.most, estimated=c.estimated, firm=c.firm)
            for c in claims
        ]

    def lease(self, lease: Lease) -> dict[str, object]:
        estimate = lease.estimate is not None and msgspec.json.encode(lease.estimate).decode()
        return {"id": lease.id, "claims": self.claims(lease.claims), "estimate": estimate}

    def rows(self, entry: Entry) -> Iterator[dict[str, object]]:
        for length, kept in HISTORY_KEPT_SECONDS.items():
            start = entry.at // length * length
            at = self.position(f"history:{length}:{start}")
            yield {"at": at, "expires": str(start + kept), "key": entry.key, "sums": entry.sums}


class RedisStore:
    blocks = True

    def __init__(self, url: str) -> None:
        self._connect = connector(url)
        self._client: Any = None
        self._pid = os.getpid()
        self._inherited: list[object] = []

    def check(self) -> bool:
        return bool(self._run("check", _FIRST_KEYS, estimates_kept=HISTORY_KEPT_SECONDS[DAY]))

    def hold(self, lease: Lease, seconds: float, assumed: Controls) -> tuple[bool, list[Level]]:
        keys = _Keys()
        answer = self._run("hold", keys, lease=keys.lease(lease), seconds=seconds, assumed=assumed)
        return answer["granted"], _levels(answer["levels"])

    def renew(self, leases: Sequence[Lease], seconds: float) -> list[Level]:
        levels = []
        for page in _pages(leases, lambda lease: 3 * len(lease.claims)):
            keys = _Keys()
            levels += _levels(self._run("renew", keys, leases=[keys.lease(lease) for lease in page], seconds=seconds))
        return levels

    def committed(self, account: Account, writer: str) -> int:
        keys = _Keys()
        return int(self._run("committed", keys, account=keys.account(account), own=f"{writer}."))

    def settle(self, writer: str, charges: Sequence[Charge]) -> list[Level]:
        pages = _pages(charges, lambda charge: 3 * len(charge.claims) + 2 * len(charge.entries))
        return [level for page in pages for level in self._settle(writer, page)]

    def _settle(self, writer: str, charges: Sequence[Charge]) -> list[Level]:
        keys = _Keys()
        described = [
            {
                "number": charge.number,
                "hold": charge.hold,
                "claims": keys.claims(charge.claims),
                "rows": [row for entry in charge.entries for row in keys.rows(entry)],
            }
            for charge in charges
        ]
        at = keys.position(f"writer:{writer}")
        return _levels(self._run("settle", keys, charges=described, writer=at, writer_kept=WRITER_KEPT_SECONDS))

    def mark(self, marks: Sequence[Mark]) -> list[bool]:
        keys = _Keys()
        described = [keys.account(m.account, limit=m.limit, times=m.times) | {"name": m.name} for m in marks]
        return list(self._run("mark", keys, marks=described))

    def marked(self, account: Account, name: str) -> int | None:
        limit = self._ask(lambda client: client.hget(f"{_PREFIX}sums:{account.group}:{account.key}", f"mark:{name}"))
        return None if limit is None else int(limit)

    def eviction_policy(self) -> str | None:
        """`None` if the server does not say."""
        info = self._ask(lambda client: client.info("memory"))
        policy: str | None = info.get("maxmemory_policy")
        return policy

    def read(self, account: Account) -> Level:
        return self._read([account])[0]

    def groups(self) -> list[str]:
        self.check()
        return [group.decode() for group in self._ask(lambda client: client.zrange(_GROUPS, 0, -1))]

    def fullest(self, group: str, most: int | None) -> list[tuple[Account, Level]]:
        ranking = f"{_PREFIX}ranking:{group}"
        if most is not None and most <= _PAGE:
            keys = self._ask(lambda client: client.zrevrange(ranking, 0, most - 1))
        else:
            shares = self._ask(lambda client: dict(client.zscan_iter(ranking, count=_PAGE)))
            keys = sorted(shares, key=shares.get, reverse=True)[:most]
        accounts = [Account(group, key.decode()) for key in keys]
        return list(zip(accounts, (level for page in _pages(accounts) for level in self._read(page)), strict=True))

    def reset(self, account: Account) -> None:
        keys = _Keys()
        self._run("reset", keys, account=keys.account(account))

    def controls(self, names: Sequence[str] | None) -> Controls:
        if names is None:
            return self._scan(_CONTROLS)
        values = self._ask(lambda client: client.hmget(_CONTROLS, names))
        return {name: (value or b"").decode() for name, value in zip(names, values, strict=True)}

    def set_controls(self, values: Controls, assumed: Controls) -> None:
        self._run("control", _FIRST_KEYS, values=values, assumed=assumed)

    def history(self, length: int, start: int) -> Sequence[tuple[str, Sequence[int]]]:
        rows = self._scan(f"{_PREFIX}history:{length}:{start}")
        return list(zip(rows, msgspec.json.decode(f"[{','.join(rows.values())}]"), strict=True))

    def lapsed(self) -> list[Entry]:
        found: dict[str, str] = {}
        skip = 0
        while page := self._run("lapsed", _FIRST_KEYS, skip=skip):
            found.update(page)
            skip += len(page)
        return [msgspec.json.decode(entry, type=Entry) for entry in found.values()]

    def keep_batch(self, batch_id: str, record: str) -> None:
        self._ask(lambda client: client.set(f"{_PREFIX}batch:{batch_id}", record, ex=BATCH_KEPT_SECONDS))

    def batch(self, batch_id: str) -> str | None:
        record = self._ask(lambda client: client.get(f"{_PREFIX}batch:{batch_id}"))
        return None if record is None else str(record.decode())

    def keep_listing(self, worker: str, listing: bytes, seconds: int) -> None:
        def keep(client: Any) -> None:
            steps, key, now = client.pipeline(transaction=False), f"{_PREFIX}listing:{worker}", time.time()
            if seconds:
                steps.set(key, listing, ex=seconds)
                steps.zadd(_WORKERS, {key: now})
                steps.zremrangebyscore(_WORKERS, 0, now - HOUR)  # generous, since these are the workers' clocks
                steps.expire(_WORKERS, seconds)
            else:
                steps.delete(key)
                steps.zrem(_WORKERS, key)
            steps.execute()

        self._ask(keep)

    def listings(self) -> list[bytes]:
        keys = self._ask(lambda client: client.zrange(_WORKERS, 0, -1))
        return [one for page in _pages(keys) for one in self._ask(methodcaller("mget", page)) if one is not None]

    def close(self) -> None:
        """The client closes itself once no thread uses it. Closing it here would break a command in flight."""
        self._client = None

    def _read(self, accounts: Sequence[Account]) -> list[Level]:
        keys = _Keys()
        return _levels(self._run("read", keys, accounts=[keys.account(account) for account in accounts]))

    def _scan(self, key: str) -> dict[str, str]:
        found: dict[str, str] = {}
        cursor = "0"
        while True:
            cursor, fields = self._run("scan", [*_FIRST_KEYS, key.encode()], cursor=cursor)
            flat = list(fields)
            found.update(zip(flat[::2], flat[1::2], strict=True))
            if cursor == "0":
                return found

    def _run(self, name: str, keys: list[bytes], **job: object) -> Any:
        args = (len(keys), *keys, FORMAT, msgspec.json.encode(job))

        def run(client: Any) -> Any:
            source, digest = _script(name)
            try:
                return msgspec.json.decode(client.evalsha(digest, *args))
            except redis.exceptions.NoScriptError:
                return msgspec.json.decode(client.eval(source, *args))

        answer = self._ask(run)
        if isinstance(answer, dict) and "outdated" in answer:
            raise Outdated(answer["outdated"])
        return answer

    def _ask(self, command: Callable[[Any], Any]) -> Any:
        if self._pid != os.getpid():  # a parent's thread may have held the client's locks, so it is not even freed
            self._inherited.append(self._client)
            self._client, self._pid = None, os.getpid()
        try:
            if (client := self._client) is not None:
                # Its connections may be to a server that has restarted, or that a failover has made a replica.
                with suppress(redis.ConnectionError, redis.ReadOnlyError):
                    return command(client)
            client = self._client = self._connect()
            return command(client)
        except Exception as error:  # whatever it is, the charge must be kept as in any outage
            self._client = None
            if "LEDGERFORMAT " in str(error):
                raise newer_format("the Redis store", str(error).split("LEDGERFORMAT ")[1]) from None
            raise StoreError(f"the Redis store is unusable: {type(error).__name__}: {error}") from None


def _levels(rows: list[dict[str, Any]]) -> list[Level]:
    return msgspec.convert(rows or [], list[Level], strict=False)  # Lua writes an empty list as {}


def _pages(items: Sequence[T], keys_of: Callable[[T], int] = lambda item: 3) -> Iterator[Sequence[T]]:
    size = max(1, min(_PAGE, _MOST_KEYS // max([1, *map(keys_of, items)])))
    return (items[start : start + size] for start in range(0, len(items), size))


@cache
def _script(name: str) -> tuple[bytes, str]:
    folder = files(__package__) / "lua"
    source = (folder / "common.lua").read_bytes() + (folder / f"{name}.lua").read_bytes()
    return source, hashlib.sha1(source, usedforsecurity=False).hexdigest()
