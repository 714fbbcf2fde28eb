"""Finds the calls that turn out to be Claude's, as through a router, a preset or a gateway's alias.

Such a request leaves as it is, and its response passes as it comes. If that names Claude, it is charged at its end.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from functools import cache
from typing import Any

from .. import background
from ..engine.setup import installed
from ..faults import contained
from .wire import models_in

Charge = Callable[[Any], object]
"""Takes the whole response."""


@contained
def overhear(response: Any, sent: bytes, charge: Charge) -> None:
    if not response.is_success:
        return
    if not response.is_closed:
        http = sys.modules[type(response).__mro__[-2].__module__.partition(".")[0]]
        response.stream = _stream_class(http)(http, response, sent, charge)
    elif any(map(_is_claude, models_in(response.content))):
        charge(response)


def _is_claude(model: str) -> bool:
    return installed.latest.prices.is_metered(model)


class _Overheard:
    """A response's byte stream, which keeps a copy until another vendor's model is named."""

    def __init__(self, http: Any, response: Any, sent: bytes, charge: Charge) -> None:
        self._http, self._headers, self._inner = http, response.headers, response.stream
        self._sent, self._charge = sent, charge
        self._chunks: list[bytes] | None = []
        self._is_undecided = True

    @property
    def elapsed(self) -> object:
        return getattr(self._inner, "elapsed", None)

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._inner:
            self._hear(chunk)
            yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._inner:
            self._hear(chunk)
            yield chunk

    def close(self) -> None:
        self._end()
        self._inner.close()

    async def aclose(self) -> None:
        self._end()
        await self._inner.aclose()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # modules may be gone, at exit
            background.outside_collector(self._end)

    def _hear(self, chunk: bytes) -> None:
        if self._chunks is None:
            return
        self._chunks.append(chunk)
        if self._is_undecided and (models := models_in(chunk)):
            self._is_undecided = False
            is_echo = models[0].encode() in self._sent  # a router may give its own name first
            if not (is_echo or any(map(_is_claude, models))):
                self._chunks = None

    @contained
    def _end(self) -> None:
        chunks, self._chunks = self._chunks, None
        if chunks:
            overhear(self._http.Response(200, headers=self._headers, content=b"".join(chunks)), b"", self._charge)


@cache
def _stream_class(http: Any) -> Any:
    """httpx and httpx2 each insist on their own base classes."""
    return type("Overheard", (_Overheard, http.SyncByteStream, http.AsyncByteStream), {})
