"""The fake's own token counts and bill. It shares no code with the library's pricing, so each checks the other."""

from __future__ import annotations

import json
import math
import re
import threading
import time
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from .script import Json, Request

BYTES_A_TOKEN = 4
_BASE64 = re.compile(r'"data": "[A-Za-z0-9+/=]{200,}"')
_TOKENS_AN_IMAGE = 1500


def count_tokens(value: object) -> int:
    text, images = _BASE64.subn("", json.dumps(value, ensure_ascii=False))
    return max(1, len(text.encode(errors="replace")) // BYTES_A_TOKEN) + images * _TOKENS_AN_IMAGE


@dataclass(eq=False)
class Pace:
    """When each token of a reply is written, on the monotonic clock. Without a speed, that is when it is sent."""

    start: float
    tokens_per_second: float | None
    sent: float = 0

    def send(self, tokens: float) -> float:
        """The next event shows that many. Returns when it is due."""
        self.sent = tokens
        return self.time_of(tokens)

    def time_of(self, tokens: float) -> float:
        return self.start + (tokens / self.tokens_per_second if self.tokens_per_second else 0)

    def written_now(self, most: int) -> int:
        if self.tokens_per_second is None:
            return min(most, round(self.sent))
        return min(most, max(0, math.ceil((time.monotonic() - self.start) * self.tokens_per_second)))


class Item(NamedTuple):
    """One reply on the bill."""

    at: float
    key: str
    path: str
    model: str
    usage: Json


class Bill:
    """What is owed, with the streams that are still being written."""

    def __init__(self, itemised: bool) -> None:
        self.items: list[Item] = []
        self._itemised = itemised
        self._lock = threading.RLock()  # the garbage collector may close a stream while this thread holds it
        self._dollars, self._tokens = Decimal(0), 0
        self._running: dict[Pace, tuple[Request, Json]] = {}

    def add(self, request: Request, message: Json) -> None:
        dollars, tokens = price(request.path, message)
        with self._lock:
            self._dollars += dollars
            self._tokens += tokens
            if self._itemised:
                key = request.headers.get("x-api-key") or request.headers.get("authorization", "")
                self.items.append(Item(time.time(), key, request.path, message["model"], message["usage"]))

    def start(self, pace: Pace, request: Request, message: Json) -> None:
        """Bill this message as it is written, until `stop`."""
        with self._lock:
            self._running[pace] = (request, message)

    def stop(self, pace: Pace) -> None:
        with self._lock:
            if running := self._running.pop(pace, None):
                self.add(running[0], _so_far(pace, running[1]))

    def total(self) -> tuple[Decimal, int]:
        with self._lock:
            dollars, tokens, running = self._dollars, self._tokens, self._running.copy()
        prices = [price(request.path, _so_far(pace, message)) for pace, (request, message) in running.items()]
        return dollars + sum(price[0] for price in prices), tokens + sum(price[1] for price in prices)


def _so_far(pace: Pace, message: Json) -> Json:
    usage = message["usage"]
    return message | {"usage": usage | {"output_tokens": pace.written_now(usage["output_tokens"])}}


def price(path: str, message: Json) -> tuple[Decimal, int]:
    """Dollars and tokens, by genai-prices. A model that it does not know costs no dollars."""
    from genai_prices import Usage, calc_price

    usage, dollars, tokens = message["usage"], Decimal(0), 0
    searches = (usage.get("server_tool_use") or {}).get("web_search_requests", 0)
    for part in usage.get("iterations") or [usage]:
        read, written = part.get("cache_read_input_tokens") or 0, part.get("cache_creation_input_tokens") or 0
        counts = Usage(
            input_tokens=part["input_tokens"] + read + written,
            cache_read_tokens=read,
            cache_write_tokens=written,
            cache_write_1h_tokens=(part.get("cache_creation") or {}).get("ephemeral_1h_input_tokens", 0),
            output_tokens=part["output_tokens"],
        )
        tokens += part["input_tokens"] + read + written + part["output_tokens"]
        model, context = part.get("model") or message["model"], {"speed": usage.get("speed") or "standard"}
        try:
            dollars += calc_price(counts, model, provider_id="anthropic", price_context=context).total_price
        except LookupError:
            continue
    is_regional = path.startswith("/model/") or "/locations/" in path
    if usage.get("inference_geo") == "us" or (is_regional and "global" not in path):
        dollars *= Decimal("1.1")
    if path.endswith("/batches"):
        dollars /= 2
    return dollars + searches * Decimal("0.01"), tokens
