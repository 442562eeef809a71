"""Figures of how well length is perceived."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def predicted_against_actual(
    predicted: Mapping[str, Sequence[int]], actual: Sequence[int], limit: int, path: Path
) -> None:
    across = min(3, len(predicted))
    down = -(-len(predicted) // across)
    figure = Figure((3.2 * across + 0.6, 3 * down + 0.4), layout="constrained")
    for i, (name, lengths) in enumerate(predicted.items()):
        axes = figure.add_subplot(
            down, across, i + 1, xlim=(0, 1.03 * limit), ylim=(0, 1.03 * limit)
        )
        axes.scatter(actual, lengths, s=5, alpha=min(0.6, 400 / len(actual)), linewidths=0)
        axes.axline((0, 0), slope=1, color="black", linewidth=0.7)
        axes.set_title(name, parse_math=False)
    figure.supxlabel("Longest response (tokens)")
    figure.supylabel("Predicted (tokens)")
    figure.savefig(path, dpi=130)


def calibration(
    levels: Sequence[float], covered: Mapping[str, Sequence[float]], path: Path
) -> None:
    figure = Figure((4, 4), layout="constrained")
    axes = figure.add_subplot(xlim=(0, 1), ylim=(0, 1))
    axes.axline((0, 0), slope=1, color="black", linewidth=0.7, label="calibrated")
    for name, shares in covered.items():
        axes.plot(levels, shares, marker="o", markersize=3, label=name.replace("$", r"\$"))
    axes.set(xlabel="Predicted quantile", ylabel="Share of responses within it")
    axes.legend()
    figure.savefig(path, dpi=130)


def spread(lengths: Sequence[Sequence[int]], path: Path) -> None:
    """How far responses to one prompt differ, which no predictor can know."""
    means = np.array([np.mean(row) for row in lengths])
    ranges = np.array([max(row) - min(row) for row in lengths])
    figure = Figure((7.5, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.hist(ranges, bins=40)
    left.set(xlabel="Longest minus shortest response (tokens)", ylabel="Prompts")
    right.scatter(means, ranges, s=5, alpha=min(0.6, 400 / len(means)), linewidths=0)
    right.set(xlabel="Mean response (tokens)", ylabel="Longest minus shortest")
    figure.savefig(path, dpi=130)
