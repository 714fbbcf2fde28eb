"""The kinds of panel, each with the settings that make it readable."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any, TypeVar

from grafana_foundation_sdk.builders import common, prometheus, stat, table, tempo, timeseries
from grafana_foundation_sdk.builders.dashboard import FieldColor, ThresholdsConfig
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat
from grafana_foundation_sdk.models.tempo import SearchTableType

from .promql import BUCKET_MINUTES, MINUTES, STEP, Series

Panel = stat.Panel | table.Panel | timeseries.Panel
P = TypeVar("P", stat.Panel, table.Panel, timeseries.Panel)
Levels = Sequence[tuple[float | None, str]]
"""Each colour, and the value at which it starts."""

PROMETHEUS = style.DataSourceRef(type_val="prometheus", uid="${datasource}")
TEMPO = style.DataSourceRef(type_val="tempo", uid="${traces}")
DOLLARS, SHARE, SECONDS, BYTES, AGO = "currencyUSD", "percentunit", "s", "decbytes", "dateTimeFromNow"
AMOUNT, COUNT = "short", "locale"  # 1.2 K and 1,234

PLAIN: Levels = ((None, "text"),)
FAILURES: Levels = ((None, "green"), (0.01, "orange"), (0.05, "red"))
FULLNESS: Levels = ((None, "green"), (0.8, "orange"), (0.95, "red"))
_MOST_POINTS, _MOST_BARS = 144, 60


@dataclass(frozen=True)
class Column:
    title: str
    query: str
    unit: str = AMOUNT
    levels: Levels = ()
    bar: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)


def number(title: str, description: str, query: str, unit: str, levels: Levels = PLAIN) -> stat.Panel:
    return (
        _described(stat.Panel(), title, description)
        .with_target(_query(query).instant())
        .unit(unit)
        .no_value("No data")
        .thresholds(_thresholds(levels))
        .color_scheme(FieldColor().mode(model.FieldColorModeId.THRESHOLDS))
        .graph_mode(style.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    )


def worst(title: str, description: str, query: str, label: str, unit: str, levels: Levels) -> stat.Panel:
    """The highest of the query's series, with its name."""
    panel = number(title, description, query, unit, levels).text_mode(style.BigValueTextMode.VALUE_AND_NAME)
    return panel.targets([_query(f"topk(1, {query})").instant().legend_format(legend(label))])


def lines(title: str, description: str, queries: Mapping[str, str], unit: str, mark: float = 0) -> timeseries.Panel:
    """`queries` are by their legends. `mark` draws a line at the level of an alert."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(style.LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI).sort(style.SortOrder.DESCENDING)
    panel = (
        _described(timeseries.Panel(), title, description)
        .unit(unit)
        .min(0)
        .color_scheme(FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
        .max_data_points(_MOST_POINTS)
        .interval(f"{MINUTES}m")  # so that each step holds whole samples of a rollup
        .line_width(2)
        .show_points(style.VisibilityMode.AUTO)
        .legend(legend.placement(style.LegendPlacement.BOTTOM))
        .tooltip(tooltip)
    )
    for name, (label, query) in zip(ascii_uppercase, queries.items(), strict=False):
        panel.with_target(_query(query, name).range().legend_format(label))
    if mark:
        dashed = common.GraphThresholdsStyleConfig().mode(style.GraphThresholdsStyleMode.DASHED)
        panel.thresholds(_thresholds(((None, "transparent"), (mark, "red")))).thresholds_style(dashed)
    return panel


def percentile(
    title: str, description: str, series: Series, percent: int, by: str, unit: str, exemplars: bool = True
) -> timeseries.Panel:
    query = series.quantile(percent / 100, STEP, by)
    if unit == COUNT:
        query = f"ceil({query})"  # or runs of 1 turn would read 0.95
    panel = lines(f"{title}, P{percent}", description, {legend(by): query}, unit).interval(f"{BUCKET_MINUTES}m")
    if exemplars:
        raw = f"# Draws no line. Only the raw buckets have exemplars.\n{series.buckets.raw} @ end() < 0"
        panel.with_target(_query(raw, "Exemplars").range().exemplar(True))
        panel.description(f"{description} A diamond opens its trace.")
    return panel


def stacked(title: str, description: str, queries: Mapping[str, str], unit: str) -> timeseries.Panel:
    stacking = common.StackingConfig().mode(style.StackingMode.NORMAL).group("A")
    return lines(title, description, queries, unit).stacking(stacking).fill_opacity(35).line_width(1)


def events(title: str, description: str, queries: Mapping[str, str]) -> timeseries.Panel:
    """Bars for rare things. The queries count over one step, so that the bars add up."""
    panel = stacked(title, description, queries, AMOUNT).draw_style(style.GraphDrawStyle.BARS).fill_opacity(80)
    return panel.max_data_points(_MOST_BARS).decimals(0).show_points(style.VisibilityMode.NEVER).no_value("None")


def listing(
    title: str, description: str, labels: Mapping[str, str], columns: Sequence[Column], sort_by: str
) -> table.Panel:
    """A row for each set of `labels`, which map to their headings."""
    panel = _described(table.Panel(), title, description).no_value("None").cell_height(style.TableCellHeight.SM)
    panel.override_by_regexp("/.*/", [model.DynamicConfigValue("noValue", "-")])  # a cell, as against the whole table
    headings = dict(labels)
    for name, column in zip(ascii_uppercase, columns, strict=False):
        panel.with_target(_query(column.query, name).instant().format(PromQueryFormat.TABLE))
        headings[f"Value #{name}" if len(columns) > 1 else "Value"] = column.title
        configure(panel, column.title, _column_settings(column))
    order = {name: at for at, name in enumerate(headings)}
    arranged = {"excludeByName": {"Time": True}, "indexByName": order, "renameByName": headings}
    return (
        panel.with_transformation(model.DataTransformerConfig(id_val="merge", options={}))
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=arranged))
        .sort_by([common.TableSortByFieldState().display_name(sort_by).desc(True)])
        .min_width(70)
    )


def traces(title: str, description: str, traceql: str) -> table.Panel:
    """Its query takes no filter: Grafana would paste a name into TraceQL unescaped."""
    latest = f"{traceql} with (most_recent=true)"  # or Tempo gives whichever traces it finds first
    query = tempo.Dataquery().ref_id("A").datasource(TEMPO).query_type("traceql").query(latest)
    panel = _described(table.Panel(), title, f"{description} An ID opens its trace. Needs Tempo.").datasource(TEMPO)
    return panel.with_target(query.limit(20).table_type(SearchTableType.SPANS))


def configure(panel: table.Panel, heading: str, settings: Mapping[str, Any]) -> None:
    panel.override_by_name(heading, [model.DynamicConfigValue(name, value) for name, value in settings.items()])


def words(texts: Mapping[str, str]) -> list[model.ValueMapping]:
    """Show these values as text."""
    return [model.ValueMap(options={value: model.ValueMappingResult(text=text) for value, text in texts.items()})]


def _column_settings(column: Column) -> dict[str, Any]:
    settings: dict[str, Any] = {"unit": column.unit}
    if column.unit == COUNT:
        settings["decimals"] = 0
    if column.levels or column.bar:
        settings["thresholds"] = _thresholds(column.levels or ((None, "blue"),)).build()
        settings["color"] = {"mode": "thresholds"}
        settings["custom.cellOptions"] = {"type": "color-text"}
    if column.bar:
        settings["custom.cellOptions"] = {"type": "gauge", "mode": "basic", "valueDisplayMode": "text"}
        settings |= {"min": 0, "max": 1} if column.unit == SHARE else {"min": 0, "fieldMinMax": True}
    return settings | dict(column.settings)


def _described(panel: P, title: str, description: str) -> P:
    return panel.title(title).description(description).datasource(PROMETHEUS)


def _query(expression: str, name: str = "A") -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(name).datasource(PROMETHEUS).expr(expression)


def _thresholds(levels: Levels) -> ThresholdsConfig:
    steps = [model.Threshold(value=value, color=colour) for value, colour in levels]
    return ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)


def legend(*labels: str) -> str:
    return " ".join(f"{{{{{label}}}}}" for label in labels)
