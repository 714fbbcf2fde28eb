"""The bill from the Admin API: its cost report has the dollars, and its usage report the tokens."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import Any

import anthropic

from ..engine.inputs import ANTHROPICS_HOSTS
from .bill import KINDS, OTHER, SEARCH, TOKEN_KINDS, Bill, BillError, Line, Scope

_VARIABLES = ("ANTHROPIC_ADMIN_KEY", "ANTHROPIC_ADMIN_API_KEY")
_OR_A_FILE = "give the cost file that the Console exports"
_LONGEST_RANGE = timedelta(days=31)
_GROUPS = ("model", "api_key_id", "service_tier", "speed", "product")
_OF_THE_API = (None, "messages_api", "message_batches_api", "managed_agents_api")
_TOKEN_TYPES = (
    "uncached_input_tokens",
    "cache_read_input_tokens",
    "cache_creation.ephemeral_5m_input_tokens",
    "cache_creation.ephemeral_1h_input_tokens",
    "output_tokens",
)
_KIND_OF = dict(zip(_TOKEN_TYPES, TOKEN_KINDS, strict=True))


def fetch(first: date, end: date, scope: Scope) -> Bill:
    """`end` is not included. Raises `BillError`."""
    variable = next((name for name in _VARIABLES if os.environ.get(name, "").strip()), None)
    if variable is None:
        raise BillError(f"set {_VARIABLES[0]} to an Admin API key, or {_OR_A_FILE}")
    key = os.environ[variable].strip()
    if not (key.isascii() and key.isprintable()):
        raise BillError(f"{variable} has a character that no key has. Copy it again")
    try:
        with anthropic.Anthropic(api_key=key, timeout=120) as client:
            return _Reports(client, first, end, scope).read()
    except anthropic.AuthenticationError:
        problem = f"Anthropic does not know the key in {variable} (401). It may have been revoked, or cut short"
    except anthropic.PermissionDeniedError:
        problem = (
            f"the key in {variable} has no permission to read the cost report (403)."
            " It must be an Admin key, or have the scope read:analytics"
        )
    except anthropic.APIStatusError as error:
        said = error.message.replace(key, "...")[:300]
        problem = f"Anthropic did not give the cost report. {said}. Try again, or {_OR_A_FILE}"
    except anthropic.APIConnectionError as error:
        problem = f"the Admin API at {error.request.url.host} did not answer. Try again, or {_OR_A_FILE}"
    except (AttributeError, TypeError, ValueError) as error:  # the SDK does not check what it is sent
        problem = f"the answer is not a cost report that this release can read ({type(error).__name__})"
    raise BillError(problem)


class _Reports:
    def __init__(self, client: anthropic.Anthropic, first: date, end: date, scope: Scope) -> None:
        if client.base_url.host not in ANTHROPICS_HOSTS:
            raise BillError(
                f"ANTHROPIC_BASE_URL names {client.base_url.host}, which must not get an Admin key. Unset it"
            )
        self._analytics: Any = getattr(getattr(client.beta, "organization", None), "analytics", None)
        if not hasattr(self._analytics, "cost"):
            raise BillError(f"anthropic {anthropic.__version__} has no cost report. Upgrade it, or {_OR_A_FILE}")
        self._first, self._end, self._scope = first, end, scope
        self._counted_until = datetime.now(UTC)
        self._lines: dict[tuple[object, ...], Line] = {}

    def read(self) -> Bill:
        discount = 0.0
        for line, row in self._rows(self._analytics.cost, "cost_type", "token_type"):
            listed, paid = float(row.cost.list_amount) / 100, float(row.cost.amount) / 100
            kind = SEARCH if row.group.cost_type == SEARCH else _KIND_OF.get(row.group.token_type, OTHER)
            line.usd[kind] = line.usd.get(kind, 0) + (paid if self._scope.discounted else listed)
            discount += listed - paid
        with suppress(anthropic.NotFoundError):  # tokens only sharpen the explanation
            for line, row in self._rows(self._analytics.usage):
                line.counts, line.requests = dict(zip(KINDS, _counts(row.usage), strict=True)), row.usage.requests
        since = self._counted_until.astimezone(UTC).date()
        unfinished = [since + timedelta(days=number) for number in range((self._end - since).days)]
        return Bill(list(self._lines.values()), unfinished, discount)

    def _rows(self, report: Any, *more_groups: str) -> Iterator[tuple[Line, Any]]:
        filters = {"api_key_ids": list(self._scope.keys), "workspace_ids": list(self._scope.workspaces)}
        start = self._first
        while start < self._end:
            end = min(self._end, start + _LONGEST_RANGE)
            pages = report.list(
                starting_at=f"{start}T00:00:00Z",
                ending_at=f"{end}T00:00:00Z",
                time_bucket_width="1d",
                group_by=[*_GROUPS, *more_groups],
                limit=1000,
                **{name: values for name, values in filters.items() if values},
            )
            for page in pages.iter_pages():
                self._counted_until = min(self._counted_until, page.data_refreshed_at or self._counted_until)
                for row in page.data:
                    # Chat, and Claude Code on a seat, are in the report too. No key is used for them.
                    if row.group.product in _OF_THE_API or row.group.api_key_id:
                        yield self._line(row.starting_at.astimezone(UTC).date(), row.group), row
            start = end

    def _line(self, day: date, group: Any) -> Line:
        identity = (day, *(getattr(group, name) for name in _GROUPS))
        return self._lines.setdefault(identity, Line(day, group.model, group.api_key_id, group.service_tier == "batch"))


def _counts(usage: Any) -> list[int]:
    counts = (
        usage.uncached_input_tokens,
        usage.cache_read_input_tokens,
        getattr(usage.cache_creation, "ephemeral_5m_input_tokens", 0),
        getattr(usage.cache_creation, "ephemeral_1h_input_tokens", 0),
        usage.output_tokens,
        getattr(usage.server_tool_use, "web_search_requests", 0),
    )
    return [count or 0 for count in counts]
