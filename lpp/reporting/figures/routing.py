"""Routers' and orders' figures against the request rate."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lpp.reporting import online as orders
from lpp.reporting.figures.axes import log_y
from lpp.reporting.routing import PLOTTED
from lpp.reporting.tables import Row


def routing(rows: Sequence[Row]) -> Figure:
    figure = Figure((11, 6.4))
    for axes, (key, label) in zip(figure.subplots(2, 3).flat, PLOTTED.items(), strict=True):
        _against_rate(axes, rows, key, label)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def online(panels: dict[str, Sequence[Row]]) -> Figure:
    figure = Figure((12, 0.6 + 3 * len(panels)))
    grid = figure.subplots(len(panels), len(orders.PLOTTED), squeeze=False)
    for line, (title, rows) in zip(grid, panels.items(), strict=True):
        for axes, (key, label) in zip(line, orders.PLOTTED.items(), strict=True):
            _against_rate(axes, rows, key, label)
        line[0].set_ylabel(title)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6)
    return figure


def _against_rate(axes: Axes, rows: Sequence[Row], key: str, label: str) -> None:
    for i, name in enumerate(dict.fromkeys(row["name"] for row in rows)):
        line = sorted((row for row in rows if row["name"] == name), key=lambda r: r["rate"])
        rates, values = [row["rate"] for row in line], np.array([row[key] for row in line])
        ends = np.array([row.get(f"{key}_ci") or (row[key], row[key]) for row in line]).T
        style: dict[str, Any] = (
            {"color": "black", "zorder": 3} if name == "lpp" else {"color": f"C{i}"}
        )
        dashes = "--" if name.endswith("oracle") else "-"
        axes.plot(rates, values, dashes, marker="os^vD"[i % 5], ms=4, label=name, **style)
        axes.fill_between(rates, *np.maximum(ends, values / 2), alpha=0.1, lw=0, **style)
    values = np.array([row[key] for row in rows])
    if key.endswith("_s") and values.max() > 5 * values.min():
        log_y(axes)
    axes.set(title=label, xlabel="Requests/s")
    axes.grid(alpha=0.3)
