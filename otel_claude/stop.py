"""A refusal: the record of it, and the exception that the user sees."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from msgspec import Struct

_FOR_CUSTOMERS = {
    "budget": "The usage limit does not allow this request.",
    "busy": "Too many requests are under way. Try again shortly.",
    "paused": "Requests are paused.",
    "fault": "The request could not be checked against its limits.",
}


class Stop(Struct, frozen=True):
    reason: str
    limit: float | None
    used: float
    text: str
    budget: str | None = None
    resets_at: datetime | None = None
    afterwards: str = ""
    """The text for the later calls of its run, where `text` is about one reply."""


FAULT = Stop(
    "fault",
    None,
    0,
    "Stopped: otel-claude had a fault of its own, and could not hold this call to its cap. Its log says where.",
)


class LimitExceeded(Exception):
    """A turn was refused before it was sent, or its reply ran into a cap.

    It is no API error and has no `__cause__`, so retry logic leaves it alone. Its text holds no prompt.
    """

    def __init__(
        self,
        message: str,
        *,
        reason: str = "",
        limit: float | None = None,
        used: float = 0,
        budget: str | None = None,
        resets_at: datetime | None = None,
        trace_id: str | None = None,
        messages: list[Any] | None = None,
        thread: dict[str, Any] | None = None,
        reply: Any = None,
    ) -> None:
        super().__init__(message)
        self.reason = reason
        """The `Limits` field that was reached, `"budget"`, `"paused"`, `"busy"`, `"unmetered"` or `"fault"`."""
        self.limit = limit
        self.used = used
        self.budget = budget
        """The budget's name, if one refused."""
        self.resets_at = resets_at
        self.trace_id = trace_id
        self.messages = [] if messages is None else messages
        """What the refused request carried. Send it again in a new run to resume."""
        self.thread = thread
        """The request's `thread`, where the server holds the history."""
        self.reply = reply
        """The SDK's message, if one was paid for."""

    def to_dict(self) -> dict[str, Any]:
        """The facts as JSON values, safe to send to a customer. Advice for the programmer is only in `str()`."""
        message = _FOR_CUSTOMERS.get(self.reason, "This task has reached one of its limits, and was stopped.")
        if self.reason == "budget" and self.resets_at is not None:
            message += f" It resets at {self.resets_at:%Y-%m-%d %H:%M %Z}."
        return {
            "message": message,
            "reason": self.reason,
            "limit": self.limit,
            "used": self.used,
            "budget": self.budget,
            "resets_at": self.resets_at.isoformat() if self.resets_at else None,
            "trace_id": self.trace_id,
        }
