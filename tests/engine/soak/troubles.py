"""What happens to the process, its store and its settings while the calls are in flight."""

import contextlib
import gc
import os
import signal
import time

import pytest

import otel_claude
from otel_claude import Budget, LimitExceeded, StoreError
from otel_claude.testing import FakeClaude
from tests.ledger.support import command
from tests.support import Seen, eventually, params, user

from . import commands
from .api import CLEAN, ROUGH, RUNAWAY, TIGHT

BUDGETS = [
    Budget("tenant", usd=10**6, window="total", per="tenant"),
    Budget("user", usd=10**6, window="total", per=("tenant", "user")),
]
_RUNAWAY = params(messages=user(RUNAWAY), max_tokens=128_000)


def _runaway():
    return otel_claude.run("runaway", tenant=ROUGH, labels={"user": "dan"})


class Troubles:
    def __init__(self, redis, rough_client):
        self._redis, self._client, self.seen = redis, rough_client, Seen(None)

    def instrument(self):
        self.seen.instrument(budgets=BUDGETS, store=self._redis.url)

    def toggle(self):
        otel_claude.uninstrument()
        time.sleep(0.02)
        self.instrument()

    def collect(self):
        gc.collect()

    def restart_redis(self):
        self._redis.stop()
        time.sleep(0.3)
        self._redis.start()

    def fork(self):
        if (child := os.fork()) == 0:
            try:
                signal.alarm(60)  # one that hangs must not outlive the test
                gc.collect()
                with otel_claude.run(tenant="child") as run:
                    FakeClaude().client().messages.create(**params())
                os._exit(run.turns != 1)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0

    def pause(self):
        """Not of the clean tenant, since a pause ends streams."""
        with contextlib.suppress(StoreError):  # the first use of a connection that a restart has broken
            for tenant in (TIGHT, ROUGH):
                otel_claude.pause(tenant=tenant, user="ann")
            time.sleep(0.2)
            for tenant in (TIGHT, ROUGH):
                otel_claude.resume(tenant=tenant, user="ann")

    def stop_a_runaway(self):
        with _runaway() as run, self._client.messages.stream(**_RUNAWAY) as events, self._paused_from_top(run):
            with pytest.raises(LimitExceeded, match="paused"):
                events.until_done()
            with pytest.raises(LimitExceeded, match="paused"):
                self._client.messages.create(**params())

    def stop_a_runaway_behind_a_gateway(self):
        with (
            _runaway() as run,
            commands.gateway_to(str(self._client.base_url)) as url,
            commands.posted(url, _RUNAWAY, True) as response,
            self._paused_from_top(run),
            pytest.raises(commands.GatewayError, match="paused"),
        ):
            commands.events_of(response)

    @contextlib.contextmanager
    def _paused_from_top(self, run):
        """Once `top` shows it, pause it by its ID, and each of its tenant's other runs too."""

        def listed():
            time.sleep(0.3)
            ids = [row["run_id"] for row in commands.top(self._redis.url, f"tenant={ROUGH}")]
            return run.id in ids and ids

        ids = eventually(listed, timeout=60)
        for run_id in ids:
            command("pause", f"run_id={run_id}", "--store", self._redis.url)
        yield
        for run_id in ids:
            command("resume", f"run_id={run_id}", "--store", self._redis.url)

    def set_limit(self):
        with contextlib.suppress(StoreError):
            otel_claude.set_limit("user", (CLEAN, "bob"), usd=0)
            time.sleep(0.2)
            otel_claude.set_limit("user", (CLEAN, "bob"))
