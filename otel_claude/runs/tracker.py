"""Everything that is open in this process, in bounded tables under one lock."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import Any

from .state import Round, RunState
from .waiting import Waiting

MOST_OPEN = 12_000
"""Of rounds that wait for results, and of runs outside blocks that wait for their next turn."""
IDLE_SECONDS = 600
OUTPUT_SECONDS = 5
"""How long a run waits for a call that looks like structured output."""


class Tracker:
    def __init__(self) -> None:
        self.generation = 0
        """Goes up in a forked child, which must ignore what it inherited."""
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self.blocks: dict[RunState, None] = {}
        self.turns: dict[Any, None] = {}
        self.open_rounds: OrderedDict[Round, None] = OrderedDict()
        self.idle_runs: OrderedDict[RunState, None] = OrderedDict()
        self.forced_runs: dict[RunState, bool] = {}
        """The idle runs that wait for a forced tool that has never had a result, and whether it was the only one."""
        self.streams: set[Any] = set()
        """The watches on the bodies that are still being read."""
        self.waiting = Waiting()


tracker = Tracker()
