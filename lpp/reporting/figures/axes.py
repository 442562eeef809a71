"""What the figures' axes have in common."""

from collections.abc import Iterable

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullLocator


def log_x(axes: Axes, ticks: Iterable[float]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(sorted(set(ticks)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())


def log_y(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())
