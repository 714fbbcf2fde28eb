"""Rewrites the metrics and their bounds in reference/telemetry.md from the metric table."""

import re
import textwrap
from pathlib import Path

from otel_claude.telemetry import table

PAGE = Path(__file__).parent / "reference/telemetry.md"


def metrics() -> list[str]:
    rows = ["| Name, and in Prometheus | Kind, unit | Labels | Meaning |", "|---|---|---|---|"]
    for metric in table.METRICS:
        names, labels = f"`{metric.name}`<br>`{metric.prometheus_name}`", ", ".join(f"`{x}`" for x in metric.labels)
        rows.append(f"| {names} | {metric.kind}, `{metric.unit}` | {labels} | {metric.description} |")
    return rows


def bounds() -> list[str]:
    values = ", ".join(f"`{label}` {most}" for label, most in table.LABEL_CAPS.items())
    text = (
        f"A process keeps {table.MOST_SERIES:,} series of each metric, {table.MOST_UNDECLARED_TOOLS} names of tools "
        f"that no request declared, and this many values of each label: {values}. Later ones become `other`, and no "
        "count is lost."
    )
    return textwrap.wrap(text, 120)


def current_page() -> str:
    def filled(match: re.Match[str]) -> str:
        return "\n".join([f"<!-- {match[1]} -->", *{"metrics": metrics, "bounds": bounds}[match[1]](), "<!-- end -->"])

    return re.sub(r"<!-- (\w+) -->.*?<!-- end -->", filled, PAGE.read_text(), flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(current_page())
