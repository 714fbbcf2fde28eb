"""A gateway on loopback, for programs whose requests leave from another process.

`upstreams.py` says where a request goes on to, `server.py` carries it there through the engine, and `claude_code.py`
has what is particular to that program. One thread serves all of a process's gateways, each under a secret path.
"""

from __future__ import annotations

import asyncio
import math
import secrets
import socket
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextvars import Context
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from ... import forks
from ...context import origin
from ...engine.setup import installed
from ...stop import LimitExceeded
from .upstreams import Upstream

HOST = "127.0.0.1"

gateways: WeakValueDictionary[str, Gateway] = WeakValueDictionary()
"""The open ones, by their secrets."""
_starting = threading.Lock()


class Gateway:
    """One program's way to the API. A subclass knows the program. Its methods are called on the server's thread."""

    def __init__(self) -> None:
        self._secret = secrets.token_hex(16)
        self.upstreams: dict[str, Upstream] = {}
        """By the part of the path that follows the secret."""
        self.port = 0
        self.calls = 0
        """How many requests for a reply have come."""
        self.in_flight: set[asyncio.Task[Any]] = set()
        self.files: list[Path] = []
        """Those that were written for the program, and go with the gateway."""

    @property
    def is_open(self) -> bool:
        return self._secret in gateways

    def open(self) -> str:
        """Returns its URL."""
        with _starting:
            self.port, self._loop = _start_server()
        gateways[self._secret] = self
        return f"http://{HOST}:{self.port}/{self._secret}"

    def context_for(self, headers: Mapping[str, str], body: bytes) -> Context:
        """Where the request counts as made, which gives it its run and its span. The next two are called in it."""
        raise NotImplementedError

    def check(self, headers: Mapping[str, str]) -> None:
        """Raises `LimitExceeded` to refuse a request before the engine sees it."""

    def refused(self, stop: LimitExceeded) -> str:
        """Returns what the program is told."""
        raise NotImplementedError

    def close(self) -> Future[None]:
        """Take no more requests, and end those in flight. The future completes once they have been charged."""
        gateways.pop(self._secret, None)
        for path in self.files:
            path.unlink(missing_ok=True)
        if self.in_flight:
            return asyncio.run_coroutine_threadsafe(self._cancel_requests(), self._loop)
        nothing: Future[None] = Future()
        nothing.set_result(None)
        return nothing

    async def _cancel_requests(self) -> None:
        for task in self.in_flight:
            if not task.cancelling():  # a second time would cut its charging short
                task.cancel()
        await asyncio.gather(*self.in_flight, return_exceptions=True)


def is_capped() -> bool:
    """Whether a cap or a budget applies to the running code."""
    return installed.latest.is_capped(origin().run)


def seconds_to_retry(stop: LimitExceeded) -> int | None:
    """For a refusal that will pass within a minute. Any other is a stop."""
    if stop.reason == "busy":
        return 1
    if stop.resets_at is None or (stop.limit is not None and not stop.used):  # it would not fit a fresh window either
        return None
    seconds = math.ceil(stop.resets_at.timestamp() - time.time())
    return max(seconds, 1) if seconds <= 60 else None


@cache
def _start_server() -> tuple[int, asyncio.AbstractEventLoop]:
    """Connections queue from now on, so the program can start while the thread is still importing the server."""
    listener, loop = socket.create_server((HOST, 0), backlog=1024), asyncio.new_event_loop()

    def serve() -> None:
        with listener:
            from .server import serve_forever

            loop.run_until_complete(serve_forever(listener))

    thread = threading.Thread(target=serve, name="otel-claude-gateway", daemon=True)
    Context().run(thread.start)  # so that it does not take the caller's run along
    return listener.getsockname()[1], loop


forks.in_child(_start_server.cache_clear)
