"""Figures of response lengths, and of how well they are perceived."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def lengths(edges: Sequence[float], shares: Mapping[str, Sequence[float]]) -> Figure:
    figure = Figure((6.5, 3.2))
    axes = figure.add_subplot(xlabel="Response length (tokens)", ylabel="Share of prompts")
    for name, values in shares.items():
        axes.stairs(values, edges, label=name, linewidth=1.4)
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.legend(loc="upper center")
    return figure


def spread(means: Sequence[float], ranges: Sequence[int]) -> Figure:
    figure = Figure((7.5, 3.2))
    left, right = figure.subplots(1, 2)
    left.hist(ranges, bins=40)
    left.set(xlabel="Longest minus shortest response (tokens)", ylabel="Prompts")
    _cloud(right, means, ranges)
    right.set(xlabel="Mean response (tokens)", ylabel="Longest minus shortest")
    return figure


def predicted(estimates: Mapping[str, Sequence[int]], actual: Sequence[int], limit: int) -> Figure:
    across = min(3, len(estimates))
    down = -(-len(estimates) // across)
    figure, ends = Figure((2.5 * across + 0.6, 2.3 * down + 0.4)), (0, 1.03 * limit)
    for i, (name, values) in enumerate(estimates.items()):
        axes = figure.add_subplot(down, across, i + 1, xlim=ends, ylim=ends, title=name)
        _cloud(axes, actual, values)
        axes.axline((0, 0), slope=1, color="black", linewidth=0.7)
    figure.supxlabel("Longest response (tokens)", size="medium")
    figure.supylabel("Predicted (tokens)", size="medium")
    return figure


def calibration(levels: Sequence[float], covered: Mapping[str, Sequence[float]]) -> Figure:
    figure = Figure((3.6, 3.6))
    axes = figure.add_subplot(xlim=(0, 1), ylim=(0, 1))
    axes.axline((0, 0), slope=1, color="black", linewidth=0.7, label="calibrated")
    for name, shares in covered.items():
        axes.plot(levels, shares, marker="o", markersize=3, label=name)
    axes.set(xlabel="Predicted quantile", ylabel="Share of responses within it")
    axes.legend()
    return figure


def _cloud(axes: Axes, x: Sequence[float], y: Sequence[float]) -> None:
    alpha = float(np.clip(400 / len(x), 0.02, 0.6))
    axes.scatter(x, y, s=6, alpha=alpha, linewidths=0, rasterized=len(x) > 2000)


def learning(points: Sequence[dict[str, float | None]]) -> Figure:
    figure = Figure((8, 3))
    titles = {"tau": "Kendall tau", "coverage": "Answers within the 0.9 quantile"}
    for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        axes.plot(*np.array([(point["requests"], point[key]) for point in points], float).T, ".-")
        axes.set(title=title, xlabel="Requests so far")
        axes.grid(alpha=0.3)
    return figure
