"""The `anthropic` package, caught at two private methods that every call of every client passes through."""

from __future__ import annotations

import sys

from ... import hooks
from ...context.handoffs import keep_block
from ...hooks import Hook, Unfit

_OLDEST = (0, 108)
_CLIENT = "anthropic._base_client"
_SENT_WHEN_ENTERED = (
    ("anthropic.lib.streaming", "MessageStreamManager"),
    ("anthropic.lib.streaming", "AsyncMessageStreamManager"),
    ("anthropic.lib.streaming", "BetaMessageStreamManager"),
    ("anthropic.lib.streaming", "BetaAsyncMessageStreamManager"),
    ("anthropic._response", "ResponseContextManager"),
    ("anthropic._response", "AsyncResponseContextManager"),
)


def is_too_old() -> bool:
    return tuple(map(int, sys.modules["anthropic"].__version__.split(".")[:2])) < _OLDEST


def attach() -> None:
    if is_too_old():
        return  # its calls are caught at httpx
    from anthropic._models import FinalRequestOptions

    from . import calls, runner

    for name in ("url", "method", "json_data", "extra_json", "post_parser"):
        if name not in FinalRequestOptions.model_fields:
            raise Unfit(f"it lacks FinalRequestOptions.{name}")
    hooks.apply(
        [
            Hook(_CLIENT, "SyncAPIClient.request", calls.request, ("cast_to", "options")),
            Hook(_CLIENT, "AsyncAPIClient.request", calls.async_request, ("cast_to", "options")),
            Hook(_CLIENT, "SyncAPIClient._attempt_request", calls.attempt, ("options",), ("stream",)),
            Hook(_CLIENT, "AsyncAPIClient._attempt_request", calls.async_attempt, ("options",), ("stream",)),
        ]
    )
    hooks.apply(Hook(module, f"{name}.__init__", keep_block) for module, name in _SENT_WHEN_ENTERED)
    runner.attach()
