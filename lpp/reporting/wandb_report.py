"""A W&B report on logged runs: their tables, a chart of each ablation, and the training curves."""

from collections.abc import Sequence
from typing import Any

import wandb_workspaces.reports.v2 as wr

from lpp.errors import UserError
from lpp.reporting.results import Results
from lpp.reporting.tracking import row_prefix, table_key

_CHARTED = ("speedup", "error")


def build(runs: Sequence[Results], entity: str) -> Any:
    """It names only what the runs logged. Nothing is sent until its `save` is called."""
    logged = [run.wandb for run in runs if run.wandb]
    if len(logged) < len(runs):
        raise UserError("a run has no W&B log; run it again with wandb.mode=offline or online")
    if len(projects := {log.project for log in logged}) > 1:
        raise UserError(f"the runs are in different W&B projects: {', '.join(sorted(projects))}")

    def grid(panels: list[Any]) -> Any:
        # With no project of its own, a run set is the report's, and is built with no request.
        chosen = wr.Runset(filters=f"Metric('ID') in {[log.id for log in logged]}")
        return wr.PanelGrid(runsets=[chosen], panels=panels)

    blocks: list[Any] = [wr.TableOfContents()]
    tables = [table for run in runs for table in run.tables if table.rows]
    for name, last in {table.name: table for table in tables}.items():
        rows = [row for table in tables if table.name == name for row in table.rows]
        panels = [wr.WeavePanelSummaryTable(table_name=table_key(name), layout=_wide(0))]
        for column in (column for column in last.columns if column.key in _CHARTED):
            named = (row["name"] for row in rows if row.get(column.key) is not None)
            metrics = [f"{row_prefix(name, row)}/{column.key}" for row in dict.fromkeys(named)]
            panels.append(wr.BarPlot(title=column.title, metrics=metrics, layout=_wide(1)))
        blocks += [wr.H1(last.title), wr.P(f"{last.caption} {last.note}"), grid(panels)]
    if curves := dict.fromkeys(curve for log in logged for curve in log.curves):
        lines = [wr.LinePlot(title=curve, y=[curve]) for curve in curves]
        blocks += [wr.H1("Training"), grid(lines)]
    return wr.Report(projects.pop(), entity, title="lpp results", blocks=blocks, width="fluid")


def _wide(place: int) -> Any:
    return wr.Layout(x=0, y=10 * place, w=24, h=10)
