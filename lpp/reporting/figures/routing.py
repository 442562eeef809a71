"""Routers' figures against the request rate."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from lpp.reporting.figures.axes import log_y
from lpp.reporting.routing import PLOTTED
from lpp.reporting.tables import Row


def routing(rows: Sequence[Row]) -> Figure:
    figure = Figure((11, 6.4))
    names = list(dict.fromkeys(row["name"] for row in rows))
    for axes, (key, label) in zip(figure.subplots(2, 3).flat, PLOTTED.items(), strict=True):
        for i, name in enumerate(names):
            line = sorted((row for row in rows if row["name"] == name), key=lambda r: r["rate"])
            rates, values = [row["rate"] for row in line], np.array([row[key] for row in line])
            ends = np.array([row[f"{key}_ci"] or (row[key], row[key]) for row in line]).T
            style = {"color": "black", "zorder": 3} if name == "lpp" else {"color": f"C{i}"}
            dashes = "--" if name.endswith("_oracle") else "-"
            axes.plot(rates, values, dashes, marker="os^vD"[i % 5], ms=4, label=name, **style)
            axes.fill_between(rates, *np.maximum(ends, values / 2), alpha=0.1, lw=0, **style)
        values = np.array([row[key] for row in rows])
        if key.endswith("_s") and values.max() > 5 * values.min():
            log_y(axes)
        axes.set(title=label, xlabel="Requests/s")
        axes.grid(alpha=0.3)
    figure.legend(axes.lines, names, loc="outside lower center", ncols=4)
    return figure
