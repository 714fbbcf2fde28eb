"""The Admin API's cost and usage reports, from the fake's own bill."""

from __future__ import annotations

import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any
from urllib.parse import parse_qs, urlsplit

from .billing import Item, price
from .script import Json
from .wire import HttpRequest, Rejected, Response, as_json

PATHS = ("/v1/organizations/analytics/cost", "/v1/organizations/analytics/usage")
_WIDTHS = {"1m": 60, "1h": 3600, "1d": 86400}
_DIMENSIONS = ("model", "api_key_id", "workspace_id", "product", "service_tier", "speed", "inference_geo")
_PARTS = ("cost_type", "token_type")
_WRITTEN_5M, _WRITTEN_1H = "ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens"


def respond(request: HttpRequest, items: Sequence[Item], lag: float) -> Response:
    """The reports leave out what was billed in the last `lag` seconds, and what a cloud bills."""
    if "admin" not in request.headers.get("x-api-key", "") + request.headers.get("authorization", ""):
        raise Rejected(403, "This needs an Admin key, or the scope read:analytics.")
    url = urlsplit(request.url)
    query = {name.removesuffix("[]"): values for name, values in parse_qs(url.query).items()}
    (start, end, width), group_by = _range(query), query.get("group_by", [])
    if len(set(group_by) - set(_PARTS)) > 5:
        raise Rejected(400, "group_by takes at most 5 dimensions.")
    is_cost, counted_until = url.path.endswith("cost"), time.time() - lag
    sums: defaultdict[tuple[Any, ...], Any] = defaultdict(Counter)
    for item in items:
        if start <= item.at < end and item.at <= counted_until and "/model" not in item.path:
            for group, amounts in _parts(item):
                if all(group[name] in query[f"{name}s"] for name in _DIMENSIONS if f"{name}s" in query):
                    bucket = start + (item.at - start) // width * width
                    sums[bucket, *((name, group.get(name)) for name in group_by)].update(amounts)
    rows = [
        {"starting_at": _text(bucket), "ending_at": _text(bucket + width), "group": dict(group)}
        | (_cost(amounts, group_by) if is_cost else _usage(amounts))
        for (bucket, *group), amounts in sums.items()
        if amounts["usd"] or not is_cost
    ]
    first = int(query.get("page", ["0"])[0])
    after = first + int(query.get("limit", ["20"])[0])
    more = {"has_more": after < len(rows), "next_page": str(after) if after < len(rows) else None}
    return as_json(200, {"data": rows[first:after], "data_refreshed_at": _text(counted_until), **more})


def _range(query: dict[str, list[str]]) -> tuple[float, float, float]:
    try:
        start = datetime.fromisoformat(query["starting_at"][0]).timestamp()
        end = min(time.time(), start + 31 * 86400)
        if "ending_at" in query or "time_bucket_width" in query:
            end = datetime.fromisoformat(query["ending_at"][0]).timestamp()
        width = _WIDTHS[query["time_bucket_width"][0]] if "time_bucket_width" in query else end - start
    except (KeyError, ValueError) as error:
        raise Rejected(400, f"The range is not valid: {error!r}") from error
    if not 0 < end - start <= 31 * 86400:
        raise Rejected(400, "The range may span at most 31 days.")
    return start, end, width


def _parts(item: Item) -> Iterator[tuple[Json, Json]]:
    """The group and the amounts of each kind of thing that one reply is billed for."""
    usage, is_batch = item.usage, item.path.endswith("/batches")
    group = {
        "model": item.model,
        "api_key_id": f"apikey_{hashlib.sha256(item.key.encode()).hexdigest()[:8]}",
        "workspace_id": "wrkspc_fake",
        "product": "message_batches_api" if is_batch else "messages_api",
        "service_tier": "batch" if is_batch else "standard",
        "speed": usage.get("speed") or "standard",
        "inference_geo": usage.get("inference_geo") or "global",
    }
    yield group, {"requests": 1}
    if searches := (usage.get("server_tool_use") or {}).get("web_search_requests"):
        alone = {"input_tokens": 0, "output_tokens": 0, "server_tool_use": usage["server_tool_use"]}
        usd, _ = price(item.path, {"model": item.model, "usage": alone})
        yield group | {"cost_type": "web_search"}, {"usd": usd, "web_search_requests": searches}
    for part in usage.get("iterations") or [usage]:
        model = part.get("model") or item.model
        for kind, tokens, usd in _token_costs(item, model, part):
            yield group | {"model": model, "cost_type": "tokens", "token_type": kind}, {"usd": usd, kind: tokens}


def _token_costs(item: Item, model: str, part: Json) -> Iterator[tuple[str, int, Any]]:
    """A rate can depend on the prompt's length. So each is that of a prompt as long as this, all of one kind."""

    def cost(**counts: Any) -> Any:
        terms = {name: item.usage.get(name) for name in ("speed", "inference_geo")}
        return price(item.path, {"model": model, "usage": {"input_tokens": 0, "output_tokens": 0, **terms, **counts}})[
            0
        ]

    read, written = part.get("cache_read_input_tokens") or 0, part.get("cache_creation_input_tokens") or 0
    long, prompt = (part.get("cache_creation") or {}).get(_WRITTEN_1H, 0), part["input_tokens"] + read + written
    all_written = {"cache_creation_input_tokens": prompt}
    for kind, tokens, counts in (
        ("uncached_input_tokens", part["input_tokens"], {"input_tokens": prompt}),
        ("cache_read_input_tokens", read, {"cache_read_input_tokens": prompt}),
        (f"cache_creation.{_WRITTEN_5M}", written - long, all_written),
        (f"cache_creation.{_WRITTEN_1H}", long, all_written | {"cache_creation": {_WRITTEN_1H: prompt}}),
    ):
        if tokens:
            yield kind, tokens, cost(**counts) * tokens / prompt
    output = part["output_tokens"]
    yield "output_tokens", output, cost(input_tokens=prompt, output_tokens=output) - cost(input_tokens=prompt)


def _cost(amounts: Json, group_by: list[str]) -> Json:
    cents, requests = f"{amounts['usd'] * 100:f}", None if set(_PARTS) & set(group_by) else amounts["requests"]
    return {"cost": {"amount": cents, "list_amount": cents, "currency": "USD", "requests": requests}}


def _usage(amounts: Json) -> Json:
    plain = ("uncached_input_tokens", "cache_read_input_tokens", "output_tokens", "requests")
    usage = {name: amounts[name] for name in plain}
    usage["cache_creation"] = {name: amounts[f"cache_creation.{name}"] for name in (_WRITTEN_5M, _WRITTEN_1H)}
    usage["server_tool_use"] = {"web_search_requests": amounts["web_search_requests"]}
    usage["total_tokens"] = sum(count for name, count in amounts.items() if name.endswith("_tokens"))
    return {"usage": usage}


def _text(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat().replace("+00:00", "Z")
