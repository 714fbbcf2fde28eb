"""Shows a response's bytes to a watch on their way to the caller, who keeps the client's own objects.

The tap is the response's byte stream. It refers to nothing above it, so a dropped response is freed, and settled, as
promptly as without us.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from functools import cache
from typing import Any

from .. import background
from ..engine.streams import BodyWatch
from ..formats.errors import error_type
from ..offload import finished


def tap(response: Any, watch: BodyWatch, is_async: bool) -> None:
    response.stream = _stream_class(library_of(response), is_async)(response.stream, watch)


def library_of(response: object) -> Any:
    """httpx or httpx2."""
    return sys.modules[type(response).__mro__[-2].__module__.partition(".")[0]]


def _watched(inner: Any, watch: BodyWatch) -> Generator[bytes, None, None]:
    try:
        watch.resume()
        for chunk in inner:
            if watch.skim(chunk):
                yield chunk
            else:
                yield from watch.feed(chunk)
            watch.resume()
    except BaseException as error:
        watch.end(error_type(error))
        if error is watch.refusal:  # a caller that catches it may never close the response
            inner.close()
        elif isinstance(error, Exception):  # what came before the connection broke
            yield from watch.finish()
        raise
    yield from watch.finish()
    watch.resume()


async def _async_watched(inner: Any, watch: BodyWatch) -> AsyncGenerator[bytes, None]:
    chunks = inner.__aiter__()
    try:
        watch.resume()
        async for chunk in chunks:
            if watch.skim(chunk):
                yield chunk
            else:
                pieces = watch.feed(chunk)
                if watch.written is not None:
                    await _charge_written(watch)
                for piece in pieces:
                    yield piece
            watch.resume()
    except BaseException as error:
        watch.end(error_type(error))
        if error is watch.refusal:
            await inner.aclose()
            await _charge_written(watch)
        elif isinstance(error, Exception):
            for piece in watch.finish():
                yield piece
        raise
    finally:
        if hasattr(chunks, "aclose"):
            await chunks.aclose()
    pieces = watch.finish()
    await _charge_written(watch)
    for piece in pieces:
        yield piece
    watch.resume()


async def _charge_written(watch: BodyWatch) -> None:
    """The process may exit as soon as the caller has its reply."""
    if watch.written is not None and not watch.written.done():
        await finished(watch.written)


class _Tap:
    def __init__(self, inner: Any, watch: BodyWatch) -> None:
        self._inner, self._watch, self._loop = inner, watch, asyncio._get_running_loop()

    @property
    def elapsed(self) -> object:
        return getattr(self._inner, "elapsed", None)

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # modules may be gone, at exit
            if self._watch.is_ours:
                self._watch.end(None)
                self._close_dropped()

    def _close_dropped(self) -> None:
        """HTTP libraries leave a dropped response's connection open, and its bill running."""
        raise NotImplementedError


class SyncTap(_Tap):
    def __iter__(self) -> Iterator[bytes]:
        return _watched(self._inner, self._watch)

    def close(self) -> None:
        try:
            self._inner.close()
        finally:
            self._watch.end(None)

    def _close_dropped(self) -> None:
        background.outside_collector(self._inner.close)


class AsyncTap(_Tap):
    def __aiter__(self) -> AsyncIterator[bytes]:
        return _async_watched(self._inner, self._watch)

    async def aclose(self) -> None:
        try:
            await self._inner.aclose()
        finally:
            self._watch.end(None)
        await _charge_written(self._watch)

    def _close_dropped(self) -> None:
        inner, loop = self._inner, self._loop
        if loop is not None and loop.is_running():
            asyncio.run_coroutine_threadsafe(inner.aclose(), loop)


@cache
def _stream_class(http: Any, is_async: bool) -> Any:
    """httpx and httpx2 each insist on their own base class."""
    return type("Tap", (AsyncTap, http.AsyncByteStream) if is_async else (SyncTap, http.SyncByteStream), {})
