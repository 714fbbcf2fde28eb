"""Keeps threads and tasks at their jobs, and can have them all rest between two jobs."""

import asyncio
import contextlib
import time

from tests.support import eventually


class Shift:
    def __init__(self):
        self.is_over = self._is_resting = False
        self._busy = set()

    def repeat(self, job):
        while not self.is_over:
            self._busy.add(job)
            if not self._is_resting:
                job()
            self._busy.remove(job)
            while self._is_resting:
                time.sleep(0.02)

    async def repeat_async(self, job, rest=0):
        """After each time, it rests for `rest` times as long as the job took."""
        while not self.is_over:
            began = time.monotonic()
            self._busy.add(job)
            if not self._is_resting:
                await job()
            self._busy.remove(job)
            await asyncio.sleep(0)  # a job that is refused at once never lets the other tasks run
            until = time.monotonic() + rest * (time.monotonic() - began)
            while self._is_resting or (rest and time.monotonic() < until and not self.is_over):
                await asyncio.sleep(0.02)

    @contextlib.contextmanager
    def rest(self):
        self._is_resting = True
        try:
            eventually(lambda: not self._busy, timeout=120)
            yield
        finally:
            self._is_resting = False
