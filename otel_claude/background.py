"""The one housekeeping thread, and work that must not run inside the garbage collector.

The collector can finalize a dropped stream on any thread at any point, also while that thread holds a lock
that settling needs. Such work is queued here, and done by the housekeeping thread or by whoever next needs
the totals to be current.
"""

from __future__ import annotations

import gc
import threading
import time
from collections import deque
from collections.abc import Callable

from . import forks
from .faults import contained

TICK_SECONDS = 0.5

chores: list[Callable[[], object]] = []
"""For each tick."""
deferred: deque[Callable[[], object]] = deque()
_draining = threading.RLock()
_collecting_thread: int | None = None
_thread: threading.Thread | None = None


def start() -> None:
    """Start the thread if this process has none yet. Cheap enough for every call."""
    global _thread
    if _thread is None:
        with _draining:
            if _thread is None:
                if _note_collection not in gc.callbacks:
                    gc.callbacks.append(_note_collection)
                _thread = threading.Thread(target=_keep_house, name="otel-claude", daemon=True)
                _thread.start()


def outside_collector(work: Callable[[], object]) -> None:
    """Do `work` now, or soon if the garbage collector is the caller."""
    if _collecting_thread is not None and _collecting_thread == threading.get_ident():
        deferred.append(work)
    else:
        work()


def catch_up() -> None:
    """Return once the work deferred so far is done."""
    if deferred and _collecting_thread != threading.get_ident():
        with _draining:
            while deferred:
                work = deferred[0]  # left in place meanwhile, so that other callers wait for it
                deferred[0] = _nothing
                contained(work)()
                if deferred and deferred[0] is _nothing:
                    deferred.popleft()


def _nothing() -> None:
    """Stands in for deferred work that has been taken up."""


def _note_collection(phase: str, _: object, ident: Callable[[], int] = threading.get_ident) -> None:
    global _collecting_thread
    _collecting_thread = ident() if phase == "start" else None


def _keep_house() -> None:
    while True:
        time.sleep(TICK_SECONDS)
        catch_up()
        for chore in chores:
            contained(chore)()


def _reset() -> None:
    global _thread, _draining, _collecting_thread
    _thread, _draining, _collecting_thread = None, threading.RLock(), None
    deferred.clear()


forks.in_child(_reset)
