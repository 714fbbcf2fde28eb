"""A fake API for each tenant. Each meets other troubles, so that the ledger can be checked exactly for some."""

import random
import threading
from collections import Counter

from otel_claude.testing import Call, Fail, FakeClaude, Reply

CLEAN = "clean"
"""Its calls may be rejected or refused, but every reply is read whole."""
TIGHT = "tight"
"""Its long streams compete for a little credit."""
ROUGH = "rough"
"""Its replies are cut, dropped and cancelled."""
TOGGLED = "toggled"
"""Like the rough one, while the hooks go on and off."""
COMMAND = "command"
"""Like the clean one, through `otel-claude run` in another process."""
TENANTS = (CLEAN, TIGHT, ROUGH, TOGGLED, COMMAND)
ESSAY, RUNAWAY = "Write an essay.", "Never stop."


class Tally:
    """Sums that many threads add to."""

    def __init__(self):
        self._lock, self._sums = threading.Lock(), Counter()

    def add(self, name, amount=1):
        with self._lock:
            self._sums[name] += amount

    def read(self):
        with self._lock:
            return self._sums.copy()


def fake_for(tenant, tally):
    dice = random.Random(tenant)

    def next_step(request):
        roll = dice.random()
        if tenant == TIGHT:
            return Reply(output_tokens=18_000, tokens_per_second=20_000)  # longer than a stream is first held for
        if RUNAWAY in str(request.messages[0]):
            return Reply(output_tokens=30_000, tokens_per_second=200)
        if roll < 0.1:
            return Fail(dice.choice([429, 529]))
        if ESSAY in str(request.messages[0]):
            return Reply(output_tokens=15_000)
        content = [Call("search", {"n": n}) for n in range(dice.randint(1, 3))] if roll < 0.7 else "word " * 99
        if tenant in (CLEAN, COMMAND):
            return Reply(content)
        if roll > 0.95:
            return Fail("disconnect")
        return Reply(content, **dice.choice([{}, {}, {"cut_after": 4}, {"error_after": 3}, {"event_delay": 0.002}]))

    def script(request):
        step = next_step(request)
        if isinstance(step, Reply) or step.how == "disconnect":
            tally.add(f"billed to {tenant}")
        return step

    return FakeClaude(script, keep_requests=False)
