"""Each figure is a function from the data in `results.json` to a matplotlib figure."""

import io
from collections.abc import Callable

import matplotlib
from matplotlib.figure import Figure

from lpp.reporting.figures import perception, routing, scheduling
from lpp.reporting.results import Chart

_FIGURES: dict[str, Callable[..., Figure]] = {
    figure.__name__: figure
    for figure in (
        perception.lengths,
        perception.spread,
        perception.predicted,
        perception.calibration,
        perception.learning,
        scheduling.batch_size,
        scheduling.group_size,
        scheduling.step_time,
        scheduling.overhead,
        scheduling.timeline,
        routing.routing,
        routing.online,
    )
}
_STYLE = {
    "figure.constrained_layout.use": True,
    "savefig.dpi": 150,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # journals refuse Type 3
    "text.parse_math": False,  # a dollar sign in a name stays one
}


def draw(chart: Chart) -> dict[str, bytes]:
    """Its PNG and its PDF, by file name."""
    png, pdf = io.BytesIO(), io.BytesIO()
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = _FIGURES[chart.name](**chart.data)
        figure.savefig(png, format="png")
        figure.set_layout_engine("none")  # half of a drawing's time, and already done
        figure.savefig(pdf, format="pdf")
    return {f"{chart.name}.png": png.getvalue(), f"{chart.name}.pdf": pdf.getvalue()}
