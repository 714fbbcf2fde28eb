"""Caps, holds and budgets, and the stores that keep their sums."""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .ledger import Ledger

NOTICE_THREAD = "otel-claude-notice"

unsettled: set[Ledger] = set()
"""The ledgers that may have holds or debts. A call can still bring one here after `instrument()` has let it go."""


def finish_notices(seconds: float) -> None:
    """Give the notices that are on their way a little time, as before an exit. No process would send them again."""
    deadline = time.monotonic() + seconds
    for thread in threading.enumerate():
        if thread.name == NOTICE_THREAD and thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))
