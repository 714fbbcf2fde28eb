"""The scrape port. Of a server's workers, whichever holds it reports for them all, through a temporary folder.

Each keeps a lock on a file of its own, which shows that it lives, and writes its totals beside it. Those of dead
workers are folded into one file, so that counters never fall. The first process to arrive clears the folder, unless
it is a worker of the same server as the last: a server may replace all its workers at once.
"""

from __future__ import annotations

import errno
import multiprocessing
import os
import stat
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote
from wsgiref.simple_server import WSGIServer

import msgspec
from prometheus_client import CollectorRegistry, start_http_server

from .. import forks
from ..faults import contained
from . import gauges
from .meter import Labels, Point, Snapshot
from .prometheus_route import ScrapedMeter
from .table import COMBINE, METRICS

_CAN_SHARE = sys.platform != "win32"  # it has no forking servers, and no flock
if _CAN_SHARE:
    import fcntl

_SHARED_FILES = ("retired", "lock", "server")
_FORKED_AND_NOT_EXECUTED = 0x40  # a process flag of Linux
_decoder = msgspec.msgpack.Decoder(Snapshot)


class Port:
    def __init__(self, address: tuple[str, int], registry: CollectorRegistry, meter: ScrapedMeter) -> None:
        self.address, self.registry, self._meter = address, registry, meter
        self._server: WSGIServer | None = None
        self._workers: Workers | None = None
        self._lock = threading.RLock()

    def open(self) -> None:
        """Raises `OSError` unless this process or another worker now serves the port."""
        host, number = self.address
        workers = contained(Workers)(host, number, self._meter) if _CAN_SHARE else None
        with self._lock, workers.arriving() if workers else nullcontext(False) as has_company:
            self._workers = self._meter.workers = workers
            try:
                self._serve()
            except OSError as error:
                if error.errno != errno.EADDRINUSE or not has_company:
                    self._workers = self._meter.workers = None
                    raise OSError(error.errno, f"prometheus_port: cannot listen on {host}:{number}: {error}") from None

    def tick(self) -> None:
        """Publish this worker's totals, and take the port over if its holder has gone."""
        with self._lock:  # or a tick could open the port again just as it is closed
            if self._workers is not None:
                self._workers.publish()
                if self._server is None:
                    with suppress(OSError):
                        self._serve()

    def forked(self) -> None:
        forks.renew_locks(self, self.registry)
        if self._server is not None:
            self._server.socket.close()
            self._server = None
        if self._workers is not None:
            self._workers.forked()

    def close(self) -> None:
        with self._lock:
            if self._server is not None:
                self._server.shutdown()
                self._server.server_close()
            if self._workers is not None:
                self._workers.leave()
            self._server = self._workers = self._meter.workers = None

    def _serve(self) -> None:
        self._server, _ = start_http_server(self.address[1], self.address[0], self.registry)


class Workers:
    def __init__(self, host: str, port: int, meter: ScrapedMeter) -> None:
        root = Path(tempfile.gettempdir()) / f"otel-claude-{os.getuid()}"
        root.mkdir(mode=0o700, exist_ok=True)
        if root.lstat().st_uid != os.getuid() or not stat.S_ISDIR(root.lstat().st_mode):
            raise PermissionError(f"{root} belongs to another user")
        self._folder = root / f"{quote(host, safe='')}-{port}"
        self._meter = meter
        self._own: Path | None = None
        self._alive: IO[bytes] | None = None
        self._published = b""
        self._lock = threading.RLock()
        with self._exclusive():
            pass  # a folder that cannot be used shows here, where the caller can do without it

    @contextmanager
    def arriving(self) -> Iterator[bool]:
        """Gives whether other workers live, and joins them unless the block raises.

        No other arrives meanwhile, so a port that is taken when none lives is some other program's.
        """
        with self._exclusive():
            yield self._has_company()
            contained(self._join)()

    def publish(self) -> None:
        with self._lock:
            if self._alive is None:
                with self._exclusive():
                    self._join()
            self._write(gauges.of_process(self._meter))
            self._keep_fresh()

    def totals(self) -> Snapshot:
        """Of every worker, living or dead."""
        with self._exclusive():
            own = gauges.of_process(self._meter)
            contained(self._write)(own)  # what a scrape has seen must outlive this process, or the total would fall
            retired_file = self._folder / "retired"
            others = [path for path in self._folder.glob("*.totals") if path != self._own]
            dead = [path for path in others if not _is_alive(path.with_suffix(".alive"))]
            retired = _merge([_read(retired_file), *map(_read, dead)])
            if dead:
                _replace(retired_file, msgspec.msgpack.encode(retired))
            for path in dead:
                path.unlink()
                path.with_suffix(".alive").unlink(missing_ok=True)
            return _merge([own, retired, *(_read(path) for path in others if path not in dead)])

    def forked(self) -> None:
        """The child joins under a name of its own when it first publishes."""
        self._lock = threading.RLock()
        self._release()

    def leave(self) -> None:
        with self._lock:
            if self._own is not None:
                contained(self._write)(gauges.of_process(self._meter))
                self._meter.handed_over[self._folder] = self._published
            self._release()

    def _release(self) -> None:
        if self._alive is not None:
            self._alive.close()
        self._own = self._alive = None

    def _has_company(self) -> bool:
        return any(map(_is_alive, self._folder.glob("*.alive")))

    def _join(self) -> None:
        counted_already = self._meter.handed_over.pop(self._folder, b"")
        if not self._has_company():
            server, last_server = _server(), self._folder / "server"
            if not (server and last_server.exists() and last_server.read_text() == server):
                for path in self._folder.iterdir():
                    if path.name != "lock":
                        path.unlink()
                last_server.write_text(server)
                counted_already = b""
        own = self._folder / f"{os.getpid()}-{time.time_ns()}.totals"
        self._alive = own.with_suffix(".alive").open("wb")
        fcntl.flock(self._alive, fcntl.LOCK_EX)
        self._own, self._published = own, b""
        if counted_already:  # this process was here before, and its totals go on from where they were
            self._write(gauges.of_process(self._meter))
            cancelling = msgspec.msgpack.encode(_negated(_decoder.decode(counted_already)))
            _replace(own.with_stem(f"{own.stem}-before"), cancelling)

    def _write(self, totals: Snapshot) -> None:
        encoded = msgspec.msgpack.encode(totals)
        if self._own is not None and encoded != self._published:
            _replace(self._own, encoded)
            self._published = encoded

    def _keep_fresh(self) -> None:
        """Systems delete old temporary files, and a worker without its own would pass for dead."""
        if self._own is not None:
            for path in (self._own, self._own.with_suffix(".alive"), *map(self._folder.joinpath, _SHARED_FILES)):
                with suppress(FileNotFoundError):
                    os.utime(path)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._lock, (self._folder / "lock").open("ab") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)  # unlike flock, not inherited by a child that is forked meanwhile
            yield


def _server() -> str:
    """What identifies the parent, if this process is one of its workers and not a program that it launched."""
    if multiprocessing.parent_process() is not None:
        return str(os.getppid())
    with suppress(OSError):
        own, parent = (
            Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in ("self", os.getppid())
        )
        if int(own[6]) & _FORKED_AND_NOT_EXECUTED:
            return f"{os.getppid()} since {parent[19]}"
    return ""


def _is_alive(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return False


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_suffix(".draft")
    draft.write_bytes(content)
    draft.replace(path)


def _read(path: Path) -> Snapshot:
    try:
        return _decoder.decode(path.read_bytes())
    except (FileNotFoundError, msgspec.DecodeError):
        return {}


def _negated(totals: Snapshot) -> Snapshot:
    return {
        metric.name: [Point(p.labels, -p.value, [-count for count in p.counts]) for p in totals.get(metric.name, ())]
        for metric in METRICS
        if metric.kind != "gauge"
    }


def _merge(parts: list[Snapshot]) -> Snapshot:
    merged: Snapshot = {}
    now = time.time()
    for metric in METRICS:
        series: dict[Labels, Point] = {}
        for point in (p for part in parts for p in part.get(metric.name, ()) if p.lapses_at > now):
            known = series.get(point.labels) or Point(point.labels, 0, [0] * len(point.counts), lapses_at=0)
            if metric.is_live and point.labels in series:
                value = COMBINE[metric.combined_by]([known.value, point.value])
                series[point.labels] = Point(point.labels, value, lapses_at=min(known.lapses_at, point.lapses_at))
            elif metric.kind == "gauge":
                series[point.labels] = max(known, point, key=lambda one: (one.value, one.lapses_at))
            elif len(known.counts) == len(point.counts):
                series[point.labels] = _sum(known, point, digits=6 if metric.unit == "s" else 9)
        merged[metric.name] = list(series.values())
    return merged


def _sum(known: Point, point: Point, digits: int) -> Point:
    """Rounding makes it the same in any order. Prometheus would take a fall in its last digit for a restart."""
    counts = [a + b for a, b in zip(known.counts, point.counts, strict=True)]
    seen = sorted([*known.exemplars.items(), *point.exemplars.items()], key=lambda item: item[1].at)
    return Point(point.labels, round(known.value + round(point.value, digits), digits), counts, dict(seen))
