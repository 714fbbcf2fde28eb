"""The panels' PromQL, from the metric table. A label that a metric does not have is refused here."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from otel_claude.telemetry import table
from otel_claude.telemetry.table import Metric, prometheus_label

JOB = "job"
AGENT, TOOL, MODEL, RESPONSE_MODEL, TIMING = "agent", "tool", "model", "response_model", "timing"
ERROR = prometheus_label(table.ERROR)
RAW_LABELS = {
    AGENT: prometheus_label(table.AGENT),
    TOOL: prometheus_label(table.TOOL),
    MODEL: prometheus_label(table.REQUEST_MODEL),
    RESPONSE_MODEL: prometheus_label(table.RESPONSE_MODEL),
    TIMING: prometheus_label(table.TIMING),
}
"""The rollups give these labels short names, without which a query with three filters is hard to read."""
_SHORT_LABELS = {raw: short for short, raw in RAW_LABELS.items()}

RANGE, STEP = "$__range", "$__interval"
MINUTES, BUCKET_MINUTES = 1, 2
"""Between a rollup's samples. Buckets are most of all series, and a week of them by the minute is slow to read."""
PEAKS = (table.CONTEXT_USED, table.LARGEST_RESULT, table.LAST_STOP)
"""The gauges that have a rollup. The others say what is so now, and are read as they are."""


@dataclass(frozen=True)
class Series:
    """A selector of a metric's rollup, if it has one. For a histogram, take `.count`, `.sum` or `.quantile` of it."""

    metric: Metric
    matchers: tuple[str, ...] = ()
    suffix: str = ""
    is_raw: bool = False

    @classmethod
    def of(cls, metric: Metric) -> Series:
        return cls(metric, is_raw=metric.kind == "gauge" and metric not in PEAKS)

    def __str__(self) -> str:
        matchers = (re.sub(r"^\w+", lambda label: self.spelt(label[0]), matcher) for matcher in self.matchers)
        return f"{self.name}{{{', '.join(matchers)}}}" if self.matchers else self.name

    @property
    def name(self) -> str:
        name = self.metric.prometheus_name + self.suffix
        if self.is_raw:
            return name
        operation = "max" if self.metric.kind == "gauge" else "increase"
        return f"job:{name.removesuffix('_total')}:{operation}{self.minutes}m"

    @property
    def minutes(self) -> int:
        return BUCKET_MINUTES if self.suffix == "_bucket" else MINUTES

    @property
    def labels(self) -> tuple[str, ...]:
        """By their short names. Buckets keep only those that percentiles are shown by."""
        labels = [_SHORT_LABELS.get(label, label) for label in map(prometheus_label, self.metric.labels)]
        if self.suffix == "_bucket":
            return (JOB, *(label for label in labels if label in (AGENT, MODEL, TOOL)), "le")
        return (JOB, *labels)

    def spelt(self, label: str) -> str:
        return RAW_LABELS.get(label, label) if self.is_raw else label

    def where(self, *matchers: str) -> Series:
        self._require(*(re.split("[=!]", matcher)[0] for matcher in matchers))
        return replace(self, matchers=(*self.matchers, *matchers))

    @property
    def raw(self) -> Series:
        return replace(self, is_raw=True)

    @property
    def count(self) -> Series:
        return replace(self, suffix="_count")

    @property
    def sum(self) -> Series:
        return replace(self, suffix="_sum")

    @property
    def buckets(self) -> Series:
        return replace(self, suffix="_bucket")

    def total(self, window: str, *by: str) -> str:
        """How much a counter grew in the window."""
        return self.aggregate("sum", f"sum_over_time({self}[{window}])", *by)

    def per(self, seconds: int, *by: str) -> str:
        """The pace in a graph's step, for each `seconds`."""
        return f"{self.total(STEP, *by)} / ($__interval_ms / 1000) * {seconds}"

    def quantile(self, quantile: float, window: str, *by: str) -> str:
        """Left out, rather than NaN, where nothing was observed."""
        return f"histogram_quantile({quantile}, {self.buckets.total(window, 'le', *by)}) >= 0"

    def mean(self, window: str, *by: str) -> str:
        return ratio(self.sum.total(window, *by), self.count.total(window, *by))

    def peak(self, window: str, *by: str) -> str:
        return self.aggregate("max", f"max_over_time({self}[{window}])", *by)

    def now(self, function: str, *by: str) -> str:
        """A gauge, over the workers. The comparison drops the NaN of a series that has gone."""
        return self.aggregate(function, f"{self} >= 0", *by)

    def aggregate(self, function: str, expression: str, *by: str) -> str:
        self._require(*by)
        return aggregate(function, expression, *map(self.spelt, by))

    def _require(self, *labels: str) -> None:
        for label in labels:
            if label not in self.labels:
                raise ValueError(f"{self.name} has no label {label}")


def aggregate(function: str, expression: str, *by: str) -> str:
    grouping = f" by ({', '.join(by)}) " if by else ""
    if "\n" in expression:
        expression = "\n  " + expression.replace("\n", "\n  ") + "\n"
    return f"{function}{grouping}({expression})"


def ratio(part: str, whole: str) -> str:
    """Left out, rather than NaN, where the whole is nothing."""
    return f"{part}\n/ ({whole} > 0)"


def share(part: str, whole: str) -> str:
    """For one figure, whose part may have no series yet."""
    return ratio(f"({part} or vector(0))", whole)


def named(expression: str, label: str) -> str:
    """Give a name to the series that lack the label."""
    return f'label_replace({expression}, "{label}", "(none)", "{label}", "")'
