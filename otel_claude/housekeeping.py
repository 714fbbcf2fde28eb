"""What outlasts one `instrument()` call, and its upkeep: on each tick, at a fork, and at exit."""

from __future__ import annotations

import atexit
import multiprocessing.util
import signal
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import background, forks, hooks, live
from .context import origin
from .engine import runs
from .engine.setup import installed
from .faults import contained, log
from .ledger import finish_notices, unsettled
from .runs.tracker import tracker
from .telemetry.backends import Backends

if TYPE_CHECKING:
    from .ledger.ledger import Ledger

FLUSH_SECONDS = 10
_LAST_NOTICES_SECONDS = 3
_LAST_WORK_SECONDS = 15

lock = threading.RLock()
backends = Backends()
ledgers: dict[str, Ledger] = {}
"""By URL. One that is no longer in use stays until its last charge is written."""


def _all_ledgers() -> set[Ledger]:
    return unsettled | set(ledgers.values())


def tend_ledgers() -> None:
    for ledger in _all_ledgers():
        ledger.tick()
    if lock.acquire(blocking=False):
        accounts = installed.active.accounts if installed.active else None
        for url, ledger in list(ledgers.items()):
            if ledger.idle and ledger.store.blocks and (accounts is None or ledger is not accounts.ledger):
                ledgers.pop(url).store.close()
        lock.release()


def _end_idle_runs() -> None:
    if tracker.idle_runs:
        runs.end_idle_runs(installed.latest)


def _review_streams() -> None:
    for watch in list(tracker.streams):
        watch.review()


def finish_at_exit() -> None:
    """Exit handlers run in reverse, and ours must precede the shutdown of any provider that it reports to.

    So this is called again once a provider that came after us is seen to be in use.
    """
    atexit.unregister(_finish)
    atexit.register(_finish, False)
    if multiprocessing.parent_process() is not None:  # its workers exit without running exit handlers
        multiprocessing.util.Finalize(None, _finish, (True,), exitpriority=0)


def attach_uvicorn() -> None:
    """It ends a graceful shutdown by raising its signal again, and the process dies without running exit handlers."""
    hooks.apply([hooks.Hook("signal", "raise_signal", _raise_signal)])


def _raise_signal(original: hooks.Function, _: object, args: hooks.Args, kwargs: hooks.Kwargs) -> Any:
    if args and args[0] in (signal.SIGTERM, signal.SIGINT) and signal.getsignal(args[0]) == signal.SIG_DFL:
        # On a thread, since the caller may be a signal handler that has interrupted the holder of a lock.
        thread = threading.Thread(target=_finish, args=(True,), daemon=True)
        with suppress(RuntimeError):  # the interpreter is shutting down, so its exit handlers are running
            thread.start()
            thread.join(_LAST_WORK_SECONDS)
    return original(*args, **kwargs)


@contained
def _finish(must_flush: bool) -> None:
    background.catch_up()
    for watch in list(tracker.streams):  # what is still streaming has been paid for
        watch.end(None)
    for block in list(tracker.blocks):
        runs.close(block, None, time.time_ns())
    runs.end_waiting_runs(installed.latest)
    live.writer.withdraw()
    for ledger in _all_ledgers():
        ledger.close()
    finish_notices(_LAST_NOTICES_SECONDS)
    backends.flush(FLUSH_SECONDS) if must_flush else backends.tick()


def _forked() -> None:
    global lock
    lock, run, setup = threading.RLock(), origin().run, installed.active
    tracker.generation += 1
    tracker.reset()
    for ledger in _all_ledgers():
        ledger.forked()
    backends.forked()
    if run is not None and setup is not None and run.has_cap(setup.limits):
        log.warning("A run's cap does not follow into a forked process. Only budgets span processes.")


background.chores += [_review_streams, tend_ledgers, _end_idle_runs, live.writer.tick, backends.tick]
forks.in_child(_forked)
