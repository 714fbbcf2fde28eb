"""The bill from the Admin API: its cost report has the dollars, and its usage report the tokens."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from operator import attrgetter
from typing import Any

import anthropic

from ..engine.inputs import ANTHROPICS_HOSTS
from .bill import OTHER, SEARCH, Bill, BillError, Line, Scope

_VARIABLES = ("ANTHROPIC_ADMIN_KEY", "ANTHROPIC_ADMIN_API_KEY")
_OR_A_FILE = "give the cost file that the Console exports"
_MOST_DAYS = 31
_GROUPS = ("model", "api_key_id", "service_tier", "speed", "product")
_OF_THE_API = (None, "messages_api", "message_batches_api", "managed_agents_api")
_KIND_OF = {
    "uncached_input_tokens": "input",
    "cache_read_input_tokens": "cache_read",
    "cache_creation.ephemeral_5m_input_tokens": "cache_write",
    "cache_creation.ephemeral_1h_input_tokens": "cache_write_1h",
    "output_tokens": "output",
    "server_tool_use.web_search_requests": SEARCH,
}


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
            return _read(client, first, end, scope)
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


def _read(client: anthropic.Anthropic, first: date, end: date, scope: Scope) -> Bill:
    if client.base_url.host not in ANTHROPICS_HOSTS:
        raise BillError(f"ANTHROPIC_BASE_URL names {client.base_url.host}, which must not get an Admin key. Unset it")
    analytics: Any = getattr(getattr(client.beta, "organization", None), "analytics", None)
    if not hasattr(analytics, "cost"):
        raise BillError(f"anthropic {anthropic.__version__} has no cost report. Upgrade it, or {_OR_A_FILE}")
    lines: dict[tuple[object, ...], Line] = {}
    counted_until, discount = [datetime.now(UTC)], 0.0

    def rows(report: Any, *more_groups: str) -> Iterator[tuple[Line, Any]]:
        for page in _pages(report, first, end, scope, [*_GROUPS, *more_groups]):
            counted_until.append(page.data_refreshed_at or counted_until[0])
            for row in page.data:
                day, group = row.starting_at.astimezone(UTC).date(), row.group
                # Chat, and Claude Code on a seat, are in the report too. No key is used for them.
                if group.product in _OF_THE_API or group.api_key_id:
                    line = Line(day, group.model, group.api_key_id, group.service_tier == "batch")
                    yield lines.setdefault((day, attrgetter(*_GROUPS)(group)), line), row

    for line, row in rows(analytics.cost, "cost_type", "token_type"):
        listed, paid = float(row.cost.list_amount) / 100, float(row.cost.amount) / 100
        kind = SEARCH if row.group.cost_type == SEARCH else _KIND_OF.get(row.group.token_type, OTHER)
        line.usd[kind] = line.usd.get(kind, 0) + (paid if scope.discounted else listed)
        discount += listed - paid
    with suppress(anthropic.NotFoundError):  # tokens only sharpen the explanation
        for line, row in rows(analytics.usage):
            line.requests = row.usage.requests
            for name, kind in _KIND_OF.items():
                with suppress(AttributeError):  # a part of the usage may be null
                    line.counts[kind] = attrgetter(name)(row.usage) or 0
    since = min(counted_until).astimezone(UTC).date()
    return Bill(list(lines.values()), [since + timedelta(days) for days in range((end - since).days)], discount)


def _pages(report: Any, first: date, end: date, scope: Scope, groups: list[str]) -> Iterator[Any]:
    filters = {"api_key_ids": list(scope.keys), "workspace_ids": list(scope.workspaces)}
    for days in range(0, (end - first).days, _MOST_DAYS):
        yield from report.list(
            starting_at=f"{first + timedelta(days)}T00:00:00Z",
            ending_at=f"{min(end, first + timedelta(days + _MOST_DAYS))}T00:00:00Z",
            time_bucket_width="1d",
            group_by=groups,
            limit=1000,
            **{name: values for name, values in filters.items() if values},
        ).iter_pages()
