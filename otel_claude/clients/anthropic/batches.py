"""Catches the two requests of a batch that concern money: the one that creates it, and the one for its results."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from ...context import origin
from ...engine.inputs import Endpoint
from ...engine.setup import installed
from ...faults import contained
from ...formats.encoding import as_dict
from ...formats.errors import is_gateways_timeout, may_be_billed
from ...offload import finished, in_background
from ..responses import decoder_for
from ..tap import tap

if TYPE_CHECKING:
    from ...engine.batches import BatchHold, ResultsWatch

_CREATION = re.compile(r"/v1/messages/batches/?(\?|$)")
_RESULTS = re.compile(r"/v1/messages/batches/([\w-]{1,200})/results(\?|$)", re.ASCII)

Exchange = tuple[Any, Any]
"""What the SDK's attempt returns: the response, and the options as they were sent."""


class _Created(msgspec.Struct):
    id: str


def attempt(send: Callable[[], Exchange], endpoint: Callable[[], Endpoint], options: Any) -> Exchange:
    """Any attempt that is not a Messages call."""
    if (take_hold := _holder(endpoint, options)) is None or (hold := take_hold()) is None:
        exchange = send()
        _watch_results(options, exchange[0], is_async=False)
        return exchange
    response = None
    try:
        response, _ = exchange = send()
        response.read()
    except BaseException as error:
        _close(hold, response, error)
        raise
    _close(hold, response, None)
    return exchange


async def async_attempt(
    send: Callable[[], Awaitable[Exchange]], endpoint: Callable[[], Endpoint], options: Any
) -> Exchange:
    if (take_hold := _holder(endpoint, options)) is None or (hold := await _off_loop(take_hold)) is None:
        exchange = await send()
        if (watch := _watch_results(options, exchange[0], is_async=True)) and watch.written is not None:
            await finished(watch.written)
        return exchange
    response = None
    try:
        response, _ = exchange = await send()
        await response.aread()
    except BaseException as error:
        await finished(in_background(partial(_close, hold, response, error)))
        raise
    await finished(in_background(partial(_close, hold, response, None)))
    return exchange


def _holder(endpoint: Callable[[], Endpoint], options: Any) -> Callable[[], BatchHold | None] | None:
    setup = installed.active
    if setup is None or setup.accounts is None:
        return None
    if options.method.lower() != "post" or not _CREATION.search(str(options.url)):
        return None
    from ...engine.batches import hold_batch

    body = {**as_dict(options.json_data), **(options.extra_json or {})}
    return partial(hold_batch, setup, setup.accounts, origin().run, endpoint(), body)


async def _off_loop(take_hold: Callable[[], BatchHold | None]) -> BatchHold | None:
    holding = in_background(partial(copy_context().run, take_hold))  # an amount function may read the context

    def release() -> None:
        if holding.exception() is None and (hold := holding.result()) is not None:
            hold.release()

    try:
        await finished(holding)
    except BaseException:  # cancelled, while the hold is still being taken
        in_background(contained(release))
        raise
    return holding.result()


@contained
def _close(hold: BatchHold, response: Any, error: BaseException | None) -> None:
    if response is None:
        hold.lose() if error is not None and may_be_billed(error) else hold.release()
    elif not response.is_success:
        body, media = None if error else response.content, response.headers.get("content-type", "")
        hold.lose() if is_gateways_timeout(response.status_code, body, media) else hold.release()
    else:
        try:
            batch_id = msgspec.json.decode(b"" if error else response.content, type=_Created).id
        except msgspec.DecodeError:
            hold.lose()
        else:
            hold.created(batch_id)


@contained
def _watch_results(options: Any, response: Any, is_async: bool) -> ResultsWatch | None:
    setup, match = installed.active, _RESULTS.search(str(options.url))
    if match is None or setup is None or setup.accounts is None or not response.is_success:
        return None
    from ...engine.batches import ResultsWatch

    unpack = None if response.is_closed else decoder_for(response)
    watch = ResultsWatch(setup.prices, setup.accounts.ledger, match[1], is_async, unpack)
    if response.is_closed:
        watch.feed(response.content)
        watch.finish()
    else:
        tap(response, watch, is_async)
    return watch
