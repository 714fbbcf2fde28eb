"""Posts notices to a URL, in order and on a thread of its own. The URL is a secret, so no log line has it."""

from __future__ import annotations

import json
import threading
from base64 import b64encode
from collections import deque
from http.client import HTTPException
from typing import Any
from urllib import request
from urllib.parse import unquote, urlsplit

import tenacity

from .. import forks
from ..faults import log
from . import NOTICE_THREAD

FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 60
_TRIES = 15  # about ten minutes
_TIMEOUT_SECONDS = 10
_MOST_WAITING = 10_000


_lock = forks.leaf_lock()


class _NotDelivered(Exception):
    """Its text is safe to log."""


class _WorthRetrying(_NotDelivered):
    pass


class Webhook:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        login, _, place = parts.netloc.rpartition("@")
        self._url = parts._replace(netloc=place).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "otel-claude"}
        if login:
            self._headers["Authorization"] = f"Basic {b64encode(unquote(login).encode()).decode()}"
        self._waiting: deque[bytes] = deque()
        self._sender: threading.Thread | None = None

    def post(self, body: dict[str, Any]) -> None:
        with _lock:
            if self._sender is None or not self._sender.is_alive():  # after a fork, what waits is the parent's
                self._waiting.clear()
                self._sender = threading.Thread(target=self._deliver_all, name=NOTICE_THREAD, daemon=True)
                self._sender.start()
            if len(self._waiting) < _MOST_WAITING:
                self._waiting.append(json.dumps(body).encode())
                return
        log.error("A notice is dropped, since %d are waiting for the webhook.", _MOST_WAITING)

    def _deliver_all(self) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_WorthRetrying),
            wait=tenacity.wait_exponential(FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS),
            stop=tenacity.stop_after_attempt(_TRIES),
            reraise=True,
        )
        while True:
            with _lock:
                if not self._waiting:
                    self._sender = None
                    return
                body = self._waiting.popleft()
            try:
                retrying(self._send, body)
            except Exception as error:
                cause = str(error) if isinstance(error, _NotDelivered) else type(error).__name__
                log.error("A notice did not reach the webhook, and is dropped: %s.", cause)

    def _send(self, body: bytes) -> None:
        opener = request.OpenerDirector()  # without redirects, which would turn the POST into a GET
        for handler in (request.ProxyHandler(), request.HTTPHandler(), request.HTTPSHandler()):
            opener.add_handler(handler)
        try:
            with opener.open(request.Request(self._url, body, self._headers), timeout=_TIMEOUT_SECONDS) as response:
                status = response.status
        except (OSError, HTTPException) as error:
            raise _WorthRetrying(type(getattr(error, "reason", error)).__name__) from None
        if status >= 300:
            raise (_WorthRetrying if status in (408, 429) or status >= 500 else _NotDelivered)(f"it answered {status}")
