"""Finds the calls that turn out to be Claude's, as through a router, a preset or a gateway's alias.

Such a request leaves as it is, and its response passes as it comes. If that names Claude, it is charged at its end.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import background
from ..engine.setup import installed
from ..engine.streams import BodyWatch
from ..faults import contained
from ..runs.tracker import tracker
from .tap import library_of, tap
from .wire import models_in

Charge = Callable[[Any], object]
"""Takes the whole response."""


@contained
def overhear(response: Any, sent: bytes, charge: Charge, is_async: bool = False) -> None:
    if not response.is_success:
        return
    if not response.is_closed:
        tap(response, _Overheard(response, sent, charge), is_async)
    elif any(map(_is_claude, models_in(response.content))):
        charge(response)


def _is_claude(model: str) -> bool:
    return installed.latest.prices.is_metered(model)


class _Overheard(BodyWatch):
    """Keeps a copy of a body until another vendor's model is named. It has no turn yet."""

    def __init__(self, response: Any, sent: bytes, charge: Charge) -> None:
        self.is_open, self._generation = True, tracker.generation
        self._http, self._headers = library_of(response), response.headers
        self._sent, self._charge = sent, charge
        self._chunks: list[bytes] = []
        self._is_undecided = True

    @property
    def is_ours(self) -> bool:
        return self.is_open and self._generation == tracker.generation

    def feed(self, chunk: bytes) -> tuple[bytes]:
        if self.is_open:
            self._chunks.append(chunk)
        if self._is_undecided and (models := models_in(chunk)):
            is_echo = models[0].encode() in self._sent  # a router may give its own name first
            self._is_undecided, self.is_open = False, is_echo or any(map(_is_claude, models))
        return (chunk,)

    def end(self, error: str | None) -> None:
        if self.is_ours:
            self.is_open = False
            background.outside_collector(self._hear_whole)

    @contained
    def _hear_whole(self) -> None:
        chunks, self._chunks = self._chunks, []
        overhear(self._http.Response(200, headers=self._headers, content=b"".join(chunks)), b"", self._charge)
