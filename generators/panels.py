"""Builders for the Grafana panels, variables and dashboards that `dashboards` uses."""

import json
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

_DATA_SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")
_DASHED_LINE = [
    models.DynamicConfigValue(id_val="custom.lineStyle", value={"fill": "dash", "dash": [10, 10]})
]


def build_stat(title, description, unit, query, width=4):
    """Return a panel with the current value of `query`. `width` is in columns, of which a row has 24."""
    panel = _configure_panel(stat.Panel(), title, description, width, height=4)
    panel.unit(unit).color_mode(style.BigValueColorMode.NONE)
    last_value = common.ReduceDataOptions().calcs(["lastNotNull"])
    return panel.reduce_options(last_value).with_target(_build_target(0, query).instant())


def build_time_series(title, description, unit, queries, dashed_queries=None, width=12, stacked=False):
    """Return a time series panel. `queries` and `dashed_queries` map legend formats to PromQL."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(style.LegendDisplayMode.LIST)
    panel = _configure_panel(timeseries.Panel(), title, description, width, height=8).unit(unit).min(0)
    panel.legend(legend.placement(style.LegendPlacement.BOTTOM))
    panel.tooltip(common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI))
    for index, (legend_format, query) in enumerate((queries | (dashed_queries or {})).items()):
        panel.with_target(_build_target(index, query).legend_format(legend_format).range())
        if legend_format not in queries:
            panel.override_by_query(ascii_uppercase[index], _DASHED_LINE)
    if stacked:
        panel.stacking(common.StackingConfig().mode(style.StackingMode.NORMAL)).fill_opacity(40)
    return panel


def build_table(title, description, unit, query, value_column, width=12):
    """Return a table with a row for each series of `query`, and its value in the column `value_column`."""
    options = {"excludeByName": {"Time": True}, "renameByName": {"Value": value_column}}
    panel = _configure_panel(table.Panel(), title, description, width, height=8).filterable(True)
    panel.override_by_name(value_column, [models.DynamicConfigValue(id_val="unit", value=unit)])
    panel.with_transformation(models.DataTransformerConfig(id_val="organize", options=options))
    return panel.with_target(_build_target(0, query).instant().format(PromQueryFormat.TABLE))


def build_label_variable(label, series_selector):
    """Return a dashboard variable whose options are the values of `label` in `series_selector`."""
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(_DATA_SOURCE)
        .query(f"label_values({series_selector}, {label})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
    )


def render_dashboard(name, description, variables, panels_by_row):
    """Return the dashboard's UID, which ends in the last word of `name`, and its JSON."""
    links = dashboard.DashboardLink("Shardwright").type(models.DashboardLinkType.DASHBOARDS)
    builder = (
        dashboard.Dashboard(f"Shardwright / {name.capitalize()}")
        .uid(f"shardwright-{name.split()[-1]}")
        .description(description)
        .tags(["shardwright"])
        .link(links.tags(["shardwright"]).keep_time(True).include_vars(True))
        .time("now-3h", "now")
        .refresh("1m")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Prometheus").type("prometheus"))
    )
    for variable in variables:
        builder.with_variable(variable)
    for row_title, panels in panels_by_row.items():
        builder.with_row(dashboard.Row(row_title))
        for panel in panels:
            builder.with_panel(panel)
    model = builder.build()
    for panel_id, panel in enumerate(model.panels, 1):
        panel.id_val = panel_id
    return model.uid, json.dumps(model, cls=JSONEncoder, indent=1, sort_keys=True) + "\n"


def _configure_panel(builder, title, description, width, height):
    return builder.title(title).description(description).datasource(_DATA_SOURCE).span(width).height(height)


def _build_target(index, query):
    return prometheus.Dataquery().ref_id(ascii_uppercase[index]).datasource(_DATA_SOURCE).expr(query)
