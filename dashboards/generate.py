"""`python -m dashboards.generate` writes lapstrake.json from rows.py, and prometheusrule.yaml from alerts.yaml."""

from itertools import count
from pathlib import Path
from textwrap import indent

from grafana_foundation_sdk.builders.dashboard import Dashboard, DatasourceVariable, QueryVariable, Row
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync, VariableRefresh, VariableSort

from dashboards.panels import SOURCE
from dashboards.rows import ROWS, selector

FOLDER = Path(__file__).parent
RULE = """\
# Generated from alerts.yaml by `python -m dashboards.generate`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: lapstrake
  labels:
    release: prometheus  # the name of your kube-prometheus-stack release
spec:
"""


def _variable(name: str, series: str, label: str) -> QueryVariable:
    variable = QueryVariable(name).label(name.title()).datasource(SOURCE).query(f"label_values({series}, {label})")
    return variable.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED).sort(VariableSort.ALPHABETICAL_ASC)


def dashboard() -> Dashboard:
    board = Dashboard("Lapstrake").uid("lapstrake").tags(["lapstrake"]).refresh("30s").time("now-30m", "now")
    board.tooltip(DashboardCursorSync.CROSSHAIR)
    board.with_variable(DatasourceVariable("datasource").label("Data source").type("prometheus"))
    board.with_variable(_variable("model", "lapstrake_layers_uncovered", "model_name"))
    board.with_variable(_variable("layer", selector("expert_imbalance"), "layer"))
    ids = count(1)
    for title, panels in ROWS.items():
        board.with_row(Row(title).id(next(ids)))
        for panel in panels():
            board.with_panel(panel.id(next(ids)))
    return board


def files() -> dict[str, str]:
    return {
        "lapstrake.json": JSONEncoder(sort_keys=True, indent=1).encode(dashboard().build()) + "\n",
        "prometheusrule.yaml": RULE + indent((FOLDER / "alerts.yaml").read_text(), "  "),
    }


if __name__ == "__main__":
    for name, text in files().items():
        (FOLDER / name).write_text(text)
