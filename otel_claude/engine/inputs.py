"""What a client tells the engine about a call, besides its body."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec import Struct

from ..formats.encoding import Json
from ..ledger.holds import Hold
from ..runs.state import Caller, Round, RunState, ToolCall
from ..stop import LimitExceeded

if TYPE_CHECKING:
    from ..call import Turn

ANTHROPIC, BEDROCK, VERTEX = "anthropic", "aws.bedrock", "gcp.vertex_ai"
SUBSCRIPTION = "subscription"
SUBSCRIPTION_LOGIN = "Bearer sk-ant-oat"
"""How its Authorization header begins."""
ANTHROPICS_HOSTS = ("", "api.anthropic.com", "localhost", "127.0.0.1", "::1", "fake-claude.invalid")
"""A proxy on this machine is taken to pass calls on under the user's own key."""


class Step(Struct, eq=False):
    """A turn of a framework whose history has calls and results only as text, so that its adapter must name them."""

    answers: Round | None = None
    results: dict[str, list[Json]] = {}
    """That round's `tool_result` blocks, by ID."""
    turn: Turn | None = None
    """Set once the model has replied."""


class Origin(Struct, frozen=True):
    """Where in the program a call is made. `context.origin()` finds out."""

    caller: Caller
    run: RunState | None = None
    call: ToolCall | None = None
    """The timed tool call that it is made in."""
    span: Any = None
    """That of the innermost block or tool. The engine only hands it on."""
    open_streams: tuple[Hold, ...] = ()
    event_loop: object = None
    step: Step | None = None


class Endpoint(Struct):
    """Where a call goes. Each client has a subclass, which overrides what it knows."""

    provider: str = ANTHROPIC
    region: str = ""
    is_routed: ClassVar[bool] = False
    """Whether the request's model name may stand for another vendor's model, so that the reply decides."""

    def server(self) -> tuple[str, int]:
        return "", 0

    def account(self) -> Hashable:
        """Equal for calls that share a prompt cache, as by their key and host. `None` trusts no cache."""
        return None

    def billed_by(self) -> str:
        """History's `provider`: Anthropic, a cloud, a subscription, or else the relay's host."""
        if self.provider != ANTHROPIC:
            return self.provider
        host = self.server()[0]
        return ANTHROPIC if host in ANTHROPICS_HOSTS else host

    def content_limit(self) -> int:
        """Bytes of content that a tool span may carry."""
        return 0

    def as_message(self, message: Json) -> object:
        """A paid reply, for `LimitExceeded.reply`."""
        return message

    def stopped(self, error: LimitExceeded) -> None:
        """Hears of a stop before it is raised, and may put its fields in the client's own terms."""

    def shared_run(self, origin: Origin) -> RunState | None:
        """The run that a new loop outside any block should join, as all those of one tool runner do."""
        return None
