"""Every metric, declared once. Both routes, the dashboards and the reference page are made from this table."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

SCOPE = "otel_claude"

Kind = Literal["counter", "histogram", "gauge"]
COMBINE: dict[str, Callable[[list[float]], float]] = {"sum": sum, "max": max, "min": min}


class Metric(Struct, frozen=True, eq=False):
    name: str
    kind: Kind
    unit: str
    description: str
    labels: tuple[str, ...]
    buckets: tuple[float, ...] = ()
    from_ledger: bool = False
    """Read from the budget store at collection, so every process reports the same value."""
    lasts: float | None = None
    """For a gauge: it shows the largest value of about this many seconds, and is absent without one."""
    is_live: bool = False
    """A gauge that is read at collection from what this process is doing."""
    combined_by: str = "max"
    """For a gauge: what makes one value of several, as of the workers that share a port."""

    @property
    def prometheus_name(self) -> str:
        """The name by scrape, which is also what Prometheus makes of the name by OTLP."""
        suffix = ("_seconds" if self.unit == "s" else "") + ("_total" if self.kind == "counter" else "")
        return prometheus_label(self.name) + suffix


def prometheus_label(name: str) -> str:
    return name.replace(".", "_")


def _steps(steps: tuple[float, ...], lowest: float, highest: float) -> tuple[float, ...]:
    bounds = (float(f"{step}e{power}") for power in range(-6, 10) for step in steps)
    return tuple(bound for bound in bounds if lowest <= bound <= highest)


# Ten a decade keep a P99 within 10%; the conventions' advised buckets do not.
_SLOW_TOOL_ALERT = 30.0
_SECONDS = tuple(sorted((_SLOW_TOOL_ALERT, *_steps((1, 1.25, 1.6, 2, 2.5, 3.15, 4, 5, 6.3, 8), 0.001, 630))))
_RUN_SECONDS = _steps((1, 1.6, 2.5, 4, 6.3), 0.1, 10_000)
_WAITS = _steps((1, 2.5, 5), 0.01, 1000)
_COUNTS = (0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0, *_steps((1, 1.5, 2, 3, 5, 7.5), 10, 1000))
_SIZES = _steps((1, 2, 5), 10, 10_000_000)
_DOLLARS = _steps((1, 2, 3, 5), 0.0001, 100)

OPERATION, PROVIDER = "gen_ai.operation.name", "gen_ai.provider.name"
REQUEST_MODEL, RESPONSE_MODEL = "gen_ai.request.model", "gen_ai.response.model"
AGENT, TOOL, TOOL_TYPE = "gen_ai.agent.name", "gen_ai.tool.name", "gen_ai.tool.type"
ERROR, TIMING, MODALITY = "error.type", "otel_claude.tool.timing", "gen_ai.token.modality"
TENANT, SOURCE = "tenant", "source"

OTHER, UNNAMED = "other", "unnamed"
LABEL_CAPS = {REQUEST_MODEL: 50, RESPONSE_MODEL: 50, AGENT: 100, TOOL: 400, ERROR: 50, TENANT: 200, SOURCE: 406}
"""How many values of each label that comes from outside are kept. Later ones fold into `OTHER`."""
MOST_UNDECLARED_TOOLS = 100
MOST_SPENDERS = 10
MOST_SERIES = 1500
"""For each metric."""

_CALL = (OPERATION, PROVIDER, REQUEST_MODEL, RESPONSE_MODEL)
_ACCOUNT = ("budget", "key", "unit")
_OPEN_CALL, _OPEN_TOOL = (REQUEST_MODEL, AGENT, "state"), (TOOL, AGENT, "state")
_STOP = ("reason", "action", AGENT, "budget")
METRICS: list[Metric] = []


def _declare(metric: Metric) -> Metric:
    METRICS.append(metric)
    return metric


def _histogram(name: str, unit: str, description: str, labels: tuple[str, ...], buckets: tuple[float, ...]) -> Metric:
    return _declare(Metric(name, "histogram", unit, description, labels, buckets))


def _counter(name: str, unit: str, description: str, labels: tuple[str, ...]) -> Metric:
    return _declare(Metric(name, "counter", unit, description, labels))


def _recent_peak(name: str, unit: str, what: str, labels: tuple[str, ...]) -> Metric:
    return _declare(Metric(name, "gauge", unit, f"{what} in the last 2 to 4 minutes.", labels, lasts=120))


def _usage(name: str, description: str) -> Metric:
    return _counter(f"gen_ai.client.inference.usage.{name}", "{token}", description, (*_CALL, MODALITY))


def _ledger(name: str, unit: str, description: str, labels: tuple[str, ...] = _ACCOUNT) -> Metric:
    return _declare(Metric(name, "gauge", unit, description, labels, from_ledger=True))


def _live(name: str, unit: str, description: str, labels: tuple[str, ...], combined_by: str) -> Metric:
    return _declare(Metric(name, "gauge", unit, description, labels, is_live=True, combined_by=combined_by))


CALL_DURATION = _histogram(
    "gen_ai.client.inference.duration",
    "s",
    "Time of one call, with its retries, less any wait for a hold.",
    (*_CALL, ERROR),
    _SECONDS,
)
FIRST_CHUNK = _histogram(
    "gen_ai.client.inference.time_to_first_chunk", "s", "Time to a stream's first content.", _CALL, _SECONDS
)
CALL_INPUT = _histogram(
    "gen_ai.client.inference.operation.input_tokens",
    "{token}",
    "Input tokens of one SDK call, cached ones included.",
    (*_CALL, ERROR),
    _SIZES,
)
INPUT_TOKENS = _usage("input_tokens", "Input tokens billed, cache reads and writes included.")
OUTPUT_TOKENS = _usage("output_tokens", "Output tokens billed, thinking included.")
CACHE_READ_TOKENS = _usage("cache_read.input_tokens", "Input tokens read from the cache.")
CACHE_WRITE_TOKENS = _usage("cache_write.input_tokens", "Input tokens written to the cache.")
REASONING_TOKENS = _usage("reasoning.output_tokens", "Output tokens spent on thinking.")
ATTEMPTS = _counter(
    "otel_claude.attempts",
    "{request}",
    "HTTP requests sent, each retry too. A failed one has an error type.",
    (REQUEST_MODEL, AGENT, ERROR),
)
COST = _counter(
    "otel_claude.cost.usd",
    "{USD}",
    "Dollars spent. The basis is list, estimated or assumed.",
    (REQUEST_MODEL, RESPONSE_MODEL, AGENT, TENANT, "basis"),
)
COST_BY_SOURCE = _counter(
    "otel_claude.cost.by_source.usd",
    "{USD}",
    "The same dollars, by what they paid for. The source tool:NAME also has the tool's label.",
    (AGENT, SOURCE, TOOL),
)
CACHE_MISS_COST = _counter(
    "otel_claude.cost.cache_miss.usd", "{USD}", "The dollars that cache misses added.", (AGENT, "cause")
)
CONTEXT_USED = _recent_peak(
    "otel_claude.context.used.ratio",
    "{ratio}",
    "The largest share of a model's context window that a prompt used",
    (REQUEST_MODEL, AGENT),
)
TOOL_DURATION = _histogram(
    "gen_ai.execute_tool.duration",
    "s",
    "Time of one tool call, where that is exact or can be inferred.",
    (TOOL, TOOL_TYPE, AGENT, ERROR, TIMING),
    _SECONDS,
)
TOOL_CALLS = _counter(
    "otel_claude.tool.calls",
    "{tool_call}",
    "Tool calls. The outcome is ok, error or unanswered.",
    (TOOL, AGENT, "outcome"),
)
RESULT_BYTES = _counter("otel_claude.tool.result.bytes", "{byte}", "Text in tool results.", (TOOL, AGENT))
LARGEST_RESULT = _recent_peak(
    "otel_claude.tool.largest_result.bytes", "{byte}", "The most text in one tool result", (TOOL, AGENT)
)
RUN_DURATION = _histogram("gen_ai.invoke_agent.duration", "s", "Time of one run.", (AGENT, ERROR), _RUN_SECONDS)
RUN_TURNS = _histogram(
    "gen_ai.invoke_agent.inference_calls", "{inference_call}", "Turns in one run.", (AGENT,), _COUNTS
)
RUN_TOOL_CALLS = _histogram(
    "gen_ai.invoke_agent.tool_calls", "{tool_call}", "Tool calls in one run.", (AGENT,), _COUNTS
)
RUN_COST = _histogram("otel_claude.run.cost.usd", "{USD}", "Cost of one run, children included.", (AGENT,), _DOLLARS)
STOPS = _counter("otel_claude.stops", "{stop}", "Stops. The action is raise, wrap_up, or warn for one not made.", _STOP)
LAST_STOP = _declare(Metric("otel_claude.stop.last_time", "gauge", "s", "Unix time of the latest stop.", _STOP))
HOLD_WAIT = _histogram(
    "otel_claude.hold.wait", "s", "Time that a call waited for other calls' holds, if it did.", (AGENT,), _WAITS
)
LOWERED = _counter(
    "otel_claude.hold.lowered",
    "{request}",
    "Requests sent with a lower max_tokens. The reason is share, cap or reply_tokens.",
    (AGENT, "reason"),
)
REPEATS = _counter(
    "otel_claude.hold.repeats", "{request}", "Replies that reached their share, and were asked for again.", (AGENT,)
)
REPEAT_COST = _counter("otel_claude.hold.repeat.cost.usd", "{USD}", "Dollars spent on those dropped replies.", (AGENT,))
FINDINGS = _counter("otel_claude.findings", "{finding}", "Findings, each once for a run.", ("code", TOOL, AGENT))
RUNS_IN_FLIGHT = _live("otel_claude.runs.in_flight", "{run}", "Runs under way.", (AGENT,), "sum")
CALLS_IN_FLIGHT = _live(
    "otel_claude.calls.in_flight",
    "{call}",
    "Calls under way. The state is sent, or waiting for a hold.",
    _OPEN_CALL,
    "sum",
)
OLDEST_CALL = _live("otel_claude.calls.oldest", "s", "The age of the oldest of those calls.", _OPEN_CALL, "max")
LONGEST_SILENCE = _live(
    "otel_claude.calls.longest_silence", "s", "The longest that one of them has now had no bytes.", _OPEN_CALL, "max"
)
TOOLS_IN_FLIGHT = _live(
    "otel_claude.tools.in_flight",
    "{tool_call}",
    "Tool calls under way. The state is running, delegating or unanswered.",
    _OPEN_TOOL,
    "sum",
)
OLDEST_TOOL = _live("otel_claude.tools.oldest", "s", "The age of the oldest of those tool calls.", _OPEN_TOOL, "max")
FASTEST_SPENDERS = _live(
    "otel_claude.tenant.recent_cost.usd",
    "{USD}",
    f"Dollars of the last 4 to 5 minutes, for the {MOST_SPENDERS} tenants with the most. None is folded.",
    (TENANT,),
    "sum",
)
RATE_LIMIT = _live(
    "otel_claude.rate_limit.limit",
    "{amount}",
    "One of Anthropic's limits for a minute. The kind is requests, input_tokens, output_tokens or another.",
    (REQUEST_MODEL, "kind"),
    "max",
)
RATE_LIMIT_REMAINING = _live(
    "otel_claude.rate_limit.remaining",
    "{amount}",
    "What the last response said is left of it, or all of it after a minute with no response.",
    (REQUEST_MODEL, "kind"),
    "min",
)
BUDGET_SPENT = _ledger(
    "otel_claude.budget.spent", "{amount}", "Spent in the current window. The unit is usd or tokens."
)
BUDGET_HELD = _ledger("otel_claude.budget.held", "{amount}", "Held for calls in flight.")
BUDGET_LIMIT = _ledger("otel_claude.budget.limit", "{amount}", "The ceiling. Absent for a key that has none.")
BUDGET_REFUSED = _ledger("otel_claude.budget.refused", "{call}", "Calls refused in the current window.")
BUDGET_RESET = _ledger("otel_claude.budget.reset_time", "s", "Unix time at which the window ends. Absent for total.")
STORE_UP = _ledger("otel_claude.store.up", "{store}", "1 while the budget store answers, else 0.", ())
