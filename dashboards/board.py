"""What the dashboards share: the filters, the links between them, and the grid."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.models import dashboard as model

from otel_claude.telemetry import table

from . import promql
from .panels import PROMETHEUS, TEMPO, Panel
from .promql import RANGE, Series

_TAG = "otel-claude"
_COLUMNS = 24


class Filter(NamedTuple):
    variable: str
    title: str
    label: str
    sources: tuple[table.Metric, ...]
    """The metrics whose values it offers."""

    @property
    def matcher(self) -> str:
        return f'{self.label}=~"${self.variable}"'


# A process that has only been refused, or has only read its budgets, has sent no request.
_SIGNS_OF_LIFE = (table.ATTEMPTS, table.STOPS, table.STORE_UP)
SERVICE = Filter("job", "Service", promql.JOB, _SIGNS_OF_LIFE)
AGENT = Filter("agent", "Agent", promql.AGENT, (table.ATTEMPTS, table.STOPS))
MODEL = Filter("model", "Model", promql.MODEL, (table.ATTEMPTS,))
TOOL = Filter("tool", "Tool", promql.TOOL, (table.TOOL_CALLS,))
BUDGET = Filter("budget", "Budget", "budget", (table.BUDGET_SPENT,))


class Board:
    def __init__(self, name: str, description: str, filters: Sequence[Filter], traces: bool = False) -> None:
        self._filters = (SERVICE, *filters)
        self._ids, self._top = itertools.count(1), 0
        others = build.DashboardLink("Claude").type(model.DashboardLinkType.DASHBOARDS).tags([_TAG])
        self.dashboard = (
            build.Dashboard(f"Claude / {name}")
            .uid(f"{_TAG}-{name.lower()}")
            .description(f"{description} Needs the rules in deploy/prometheus/rollups.yml.")
            .tags([_TAG])
            .time("now-30m", "now")
            .refresh("30s")
            .tooltip(model.DashboardCursorSync.CROSSHAIR)
            .link(others.include_vars(True).keep_time(True))
            .with_variable(build.DatasourceVariable("datasource").label("Metrics").type("prometheus"))
        )
        if traces:
            self.dashboard.with_variable(build.DatasourceVariable("traces").label("Traces").type(str(TEMPO.type_val)))
        for one in self._filters:
            self.dashboard.with_variable(_variable(one))

    def series(self, metric: table.Metric) -> Series:
        """The metric, under each of the board's filters whose label it has."""
        series = Series.of(metric)
        return series.where(*(one.matcher for one in self._filters if one.label in series.labels))

    def or_zero(self, expression: str) -> str:
        """For a count of rare events. A service that reports nothing must not pass for a healthy one."""
        return f"{expression}\nor 0 * {Series(table.ATTEMPTS).where(SERVICE.matcher).total(RANGE)}"

    def heading(self, title: str) -> None:
        self.dashboard.with_row(build.Row(title).id(next(self._ids)).grid_pos(self._place(0, _COLUMNS, 1)))
        self._top += 1

    def line(self, height: int, *panels: Panel, widths: Sequence[int] = ()) -> None:
        """Panels side by side, equally wide unless `widths` says otherwise."""
        left = 0
        for panel, width in zip(panels, widths or [_COLUMNS // len(panels)] * len(panels), strict=True):
            self._name_ignored_filters(panel)
            self.dashboard.with_panel(panel.id(next(self._ids)).grid_pos(self._place(left, width, height)))
            left += width
        self._top += height

    def _place(self, left: int, width: int, height: int) -> model.GridPos:
        return model.GridPos(h=height, w=width, x=left, y=self._top)

    def _name_ignored_filters(self, panel: Panel) -> None:
        built = panel.build()
        queries = " ".join(getattr(target, "expr", "") for target in built.targets or ())
        if ignored := [one.title.lower() for one in self._filters if f"${one.variable}" not in queries]:
            panel.description(f"{built.description} Not filtered by {' or '.join(ignored)}.")


def _variable(one: Filter) -> build.QueryVariable:
    names = "|".join(metric.prometheus_name for metric in one.sources)
    matchers = [f'__name__=~"{names}"', *([] if one is SERVICE else [SERVICE.matcher])]
    query = f"label_values({{{', '.join(matchers)}}}, {promql.RAW_LABELS.get(one.label, one.label)})"
    return (
        build.QueryVariable(one.variable)
        .label(one.title)
        .datasource(PROMETHEUS)
        .query(query)
        .definition(query)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_CASE_INSENSITIVE_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")  # also matches a series that lacks the label
        .current(model.VariableOption(selected=True, text=["All"], value=["$__all"]))
    )
