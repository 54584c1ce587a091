"""The kinds of panel. Each takes its queries as {legend: PromQL}."""

from typing import TypeVar

from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, stat, statetimeline, table
from grafana_foundation_sdk.builders import timeseries as series
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Queries = dict[str, str]
Panel = stat.Panel | series.Panel | statetimeline.Panel | heatmap.Panel | table.Panel
SomePanel = TypeVar("SomePanel", stat.Panel, series.Panel, statetimeline.Panel, heatmap.Panel, table.Panel)
SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")


def _fill(panel: SomePanel, title: str, text: str, queries: Queries, span: int, height: int = 8) -> SomePanel:
    for index, (legend, expression) in enumerate(queries.items()):
        query = prometheus.Dataquery().expr(expression).legend_format(legend).ref_id(chr(ord("A") + index))
        panel.with_target(query.instant() if isinstance(panel, stat.Panel) else query.range())
    return panel.title(title).description(text).datasource(SOURCE).span(span).height(height)


def _steps(low: str, high: str | None = None) -> dashboard.ThresholdsConfig:
    """The colour `low` holds below 1, and `high` from 1 up."""
    steps = [models.Threshold(None, low)]
    if high:
        steps.append(models.Threshold(1, high))
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps)


def figure(title: str, text: str, query: str, alarm: str | None = None) -> stat.Panel:
    panel = stat.Panel().decimals(0).thresholds(_steps("green" if alarm else "text", alarm))
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"])).graph_mode(kinds.BigValueGraphMode.NONE)
    return _fill(panel, title, text, {title: query}, span=4, height=4)


def lines(title: str, text: str, unit: str, queries: Queries) -> series.Panel:
    legend = common.VizLegendOptions().show_legend(True).placement(kinds.LegendPlacement.BOTTOM)
    panel = series.Panel().unit(unit).min(0).fill_opacity(8).legend(legend.display_mode(kinds.LegendDisplayMode.LIST))
    panel.tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI))
    return _fill(panel, title, text, queries, span=8)


def health(title: str, text: str, queries: Queries) -> statetimeline.Panel:
    words = {"0": models.ValueMappingResult("down", "red"), "1": models.ValueMappingResult("up", "green")}
    panel = statetimeline.Panel().mappings([models.ValueMap(options=words)]).merge_values(True).fill_opacity(80)
    panel.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.FIXED))
    return _fill(panel, title, text, queries, span=8)


def heat_over_time(title: str, text: str, queries: Queries) -> heatmap.Panel:
    """A row for each series."""
    colours = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Oranges").steps(64)
    colours.exponent(0.5).fill("dark-orange")  # the schema's defaults, which the SDK leaves empty
    panel = heatmap.Panel().calculate(False).color(colours).cell_gap(1).show_legend().max_data_points(120)
    panel.rows_frame(heatmap.RowsHeatmapOptions().layout(kinds.HeatmapCellLayout.UNKNOWN))
    panel.y_axis(heatmap.YAxisConfig().axis_placement(kinds.AxisPlacement.LEFT)).mode(kinds.TooltipDisplayMode.SINGLE)
    return _fill(panel, title, text, queries, span=12, height=10)


def heat_grid(title: str, text: str, query: str, row: str, column: str, hottest: float) -> table.Panel:
    """A table of coloured cells, since the x axis of Grafana's heatmap is time."""
    cells = kinds.TableColoredBackgroundCellOptions(mode=kinds.TableCellBackgroundDisplayMode.BASIC)
    panel = table.Panel().min(0).max(hottest).decimals(1).min_width(70).cell_height(kinds.TableCellHeight.SM)
    panel.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.CONTINUOUS_BL_YL_RD))
    panel.override_by_field_type("number", [models.DynamicConfigValue("custom.cellOptions", cells)])
    panel.override_by_field_type("string", [models.DynamicConfigValue("unit", "string")])
    for label in (column, row):  # the matrix keeps the order in which labels come
        panel.with_transformation(models.DataTransformerConfig("sortBy", options={"sort": [{"field": label}]}))
    matrix = {"rowField": row, "columnField": column, "valueField": "Value", "emptyValue": "null"}
    panel.with_transformation(models.DataTransformerConfig("groupingToMatrix", options=matrix))
    panel.with_target(prometheus.Dataquery().expr(query).instant().format(PromQueryFormat.TABLE).ref_id("A"))
    return _fill(panel, title, text, {}, span=24, height=16)
