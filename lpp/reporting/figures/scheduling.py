"""Figures of where a batch job's time goes."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from lpp.reporting.figures.axes import log_x, log_y

# A curve's points: x, y, and the ends of y's range over the repeats.
Curve = Sequence[tuple[float, float, float, float]]
# Of one request: what its tokens were, and when they began and ended.
Spans = Sequence[tuple[str, float, float]]

_KINDS = {
    "useful": ("#2166ac", "the response"),
    "wasted": ("#e34a33", "computed after its end"),
    "discarded": ("#f2b705", "cut off, to be recomputed"),
}


def batch_size(ours: Mapping[str, Curve], published: Mapping[str, Curve]) -> Figure:
    figure = Figure((7.5, 3.6))
    axes = figure.add_subplot(xlabel="Batch size", ylabel="Samples/s")
    _curves(axes, ours)
    for i, (name, curve) in enumerate(published.items()):
        x, y = np.array(curve).T[:2]
        axes.plot(x, y, f"C{i}s--", ms=4, mfc="white", label=f"published: {name}")
    log_x(axes, (point[0] for curve in (*ours.values(), *published.values()) for point in curve))
    log_y(axes)
    figure.legend(loc="outside right center")
    return figure


def group_size(curves: Mapping[str, Curve], vanilla: float) -> Figure:
    figure = Figure((5, 3.4))
    axes = figure.add_subplot(xlabel="Group size", ylabel="Samples/s")
    _curves(axes, curves)
    axes.axhline(vanilla, color="black", linewidth=0.8, linestyle=":", label="vanilla")
    log_x(axes, (point[0] for curve in curves.values() for point in curve))
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.legend(loc="lower right")
    return figure


def step_time(curves: Mapping[str, Curve]) -> Figure:
    figure = Figure((5, 3.4))
    axes = figure.add_subplot(xlabel="Position in the response", ylabel="Step time (ms)")
    _curves(axes, curves)
    axes.set_ylim(bottom=0)
    figure.legend(loc="outside upper center", ncols=3)
    return figure


def overhead(shares: Mapping[str, float], ms_per_query: Mapping[str, float]) -> Figure:
    figure = Figure((6.5, 1 + 0.35 * len(shares)))
    axes = figure.add_subplot(xlabel="Share of the job's time spent predicting")
    bars = axes.barh(list(shares), list(shares.values()), height=0.6)
    labels = [
        f"{share:.1%} ({ms_per_query[name]:.3g} ms a query)" for name, share in shares.items()
    ]
    axes.bar_label(bars, labels, padding=4)
    axes.xaxis.set_major_formatter("{x:.1%}")
    axes.margins(x=0.45)
    axes.invert_yaxis()
    return figure


def timeline(jobs: Mapping[str, Sequence[Spans]]) -> Figure:
    """A line for each request, in the order in which they first ran."""
    figure = Figure((8.5, 0.7 + 1.25 * len(jobs)))
    panels = figure.subplots(len(jobs), sharex=True, squeeze=False)[:, 0]
    for axes, (name, requests) in zip(panels, jobs.items(), strict=True):
        ordered = sorted(requests, key=lambda spans: (spans[0][1], spans[0][2]))
        for kind, (color, _) in _KINDS.items():
            boxes = [
                [(began, i), (ended, i), (ended, i + 1), (began, i + 1)]
                for i, spans in enumerate(ordered)
                for span_kind, began, ended in spans
                if span_kind == kind
            ]
            axes.add_collection(PolyCollection(boxes, color=color, lw=0, antialiased=False))
        axes.set(ylim=(len(ordered), 0), yticks=[], ylabel="Requests")
        axes.set_title(name, loc="left")
    axes.set(xlabel="Seconds", xlim=(0, max(s[-1][2] for job in jobs.values() for s in job)))
    legend = [Patch(color=color, label=label) for color, label in _KINDS.values()]
    figure.legend(handles=legend, loc="outside upper center", ncols=3)
    return figure


def _curves(axes: Axes, curves: Mapping[str, Curve]) -> None:
    for i, (name, curve) in enumerate(curves.items()):
        x, y, low, high = np.array(curve).T
        axes.plot(x, y, f"C{i}o-", ms=3, label=name)
        axes.fill_between(x, low, high, color=f"C{i}", alpha=0.2, lw=0)
    axes.grid(alpha=0.3)
