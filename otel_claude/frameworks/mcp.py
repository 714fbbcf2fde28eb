"""The `mcp` package's client. Its calls are timed as tool calls, so its own spans go under theirs."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from .. import hooks
from ..engine import tools
from ..engine.rounds import TOOL_ERROR
from ..faults import contained
from ..hooks import Args, Function, Hook, Kwargs, Unfit
from ..runs.state import ToolCall
from ..tools.timing import Timed, claim_by_arguments


def attach() -> None:
    hooks.apply([Hook("mcp.client.session", "ClientSession.call_tool", _call_tool, ("name", "arguments"))])
    with suppress(Unfit):  # since 2.0; one call of it may be several of its session
        hooks.apply([Hook("mcp.client.client", "Client.call_tool", _call_tool, ("name", "arguments"))])


async def _call_tool(original: Function, _: object, args: Args, kwargs: Kwargs) -> Any:
    with Timed(_claim(*args, **kwargs)) as timed:
        result = await original(*args, **kwargs)
        if getattr(result, "is_error", False) or getattr(result, "isError", False):  # the second before 2.0
            timed.error = TOOL_ERROR
    return result


@contained
def _claim(name: str, arguments: dict[str, Any] | None = None, *_: object, **__: object) -> ToolCall | None:
    def claim(name: str) -> ToolCall | None:
        return claim_by_arguments(name, lambda: [arguments or {}])

    return claim(name) or next(filter(None, map(claim, tools.prefixed_names(name))), None)
