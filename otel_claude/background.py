"""The one housekeeping thread, and work that must not run inside the garbage collector.

The collector can finalize a dropped stream on any thread at any point, also while that thread holds a lock
that settling needs. Such work is queued here, and done by the housekeeping thread or by whoever next needs
the totals to be current.
"""

from __future__ import annotations

import atexit
import gc
import multiprocessing.util
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from . import forks
from .faults import contained

TICK_SECONDS = 0.5
_LAST_WORK_SECONDS = 15

_chores: list[Callable[[], object]] = []
deferred: deque[Callable[[], object]] = deque()
_draining = threading.RLock()
_collecting_thread: int | None = None
_thread: threading.Thread | None = None
_last_work: Callable[[bool], object] | None = None


def every_tick(chore: Callable[[], object]) -> None:
    _chores.append(contained(chore))


def at_exit(last_work: Callable[[bool], object] | None = None) -> None:
    """Exit handlers run in reverse, and ours must precede the shutdown of any provider that it reports to.

    So this is called again, without an argument, once a provider that came after us is seen to be in use.
    """
    global _last_work
    _last_work = last_work or _last_work
    atexit.unregister(_do_last_work)
    atexit.register(_do_last_work, False)
    if multiprocessing.parent_process() is not None:  # its workers exit without running exit handlers
        multiprocessing.util.Finalize(None, _do_last_work, (True,), exitpriority=0)


def before_death() -> None:
    """On a thread, since the caller may be a signal handler that has interrupted the holder of a lock."""
    thread = threading.Thread(target=_do_last_work, args=(True,), daemon=True)
    with suppress(RuntimeError):  # the interpreter is shutting down, so its exit handlers are running
        thread.start()
        thread.join(_LAST_WORK_SECONDS)


def _do_last_work(must_flush: bool) -> None:
    if _last_work is not None:
        _last_work(must_flush)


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
        for chore in _chores:
            chore()


def _reset() -> None:
    global _thread, _draining, _collecting_thread
    _thread, _draining, _collecting_thread = None, threading.RLock(), None
    deferred.clear()


forks.in_child(_reset)
