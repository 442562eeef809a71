"""What `lpp replay` shows."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lpp.reporting.online import LEAST_GAIN
from lpp.reporting.results import Chart
from lpp.reporting.tables import Column, Row, Table

_COLUMNS = [
    Column("name", "Order"),
    Column("mean_latency_s", "Mean s", ".2f"),
    Column("median_latency_s", "Median s", ".2f"),
    Column("p99_latency_s", "p99 s", ".1f"),
    Column("mean_latency_per_token_s", "s/token", ".4f"),
    Column("failed", "Failed", "d"),
]


def summary(
    rows: Sequence[Row], load: float | None, count: int, skipped: int, assumed: Sequence[str],
    logged_s: float | None,
) -> Table:  # fmt: skip
    """The first three rows are `arrival`, `lpp` and `oracle`."""
    arrival, ours, oracle = (row["mean_latency_s"] for row in rows[:3])
    if oracle > (1 - LEAST_GAIN) * arrival:
        verdict = "There is nothing to gain: even true lengths hardly lower the mean latency."
    elif ours > (1 - LEAST_GAIN) * arrival:
        verdict = (
            "There is nothing to gain: lpp cannot tell these lengths "
            "well enough from their prompts."
        )
    else:
        tail = rows[1]["p99_latency_s"] / rows[0]["p99_latency_s"] - 1
        verdict = (
            f"lpp would lower the mean latency by {1 - ours / arrival:.0%}, "
            f"and change p99 by {tail:+.0%}."
        )
    notes = [
        verdict,
        f"The load is {load:.2f} of the servers' capacity."
        if load
        else "All requests come at once.",
    ]
    if load and load > 1:
        notes.append("Above 1, the queue grows for as long as the log lasts.")
    notes += [
        *assumed,
        f"lpp starts cold, and the first {skipped:,} of {count:,} requests are not scored.",
    ]
    if logged_s is not None:
        notes.append(f"The log's own mean latency was {logged_s:.2f} s.")
    rows = [row | {"load": load, "logged_mean_latency_s": logged_s} for row in rows]
    return Table("replay", "Latency under each order", _COLUMNS, rows, " ".join(notes))


def by_length(latencies: dict[str, NDArray[np.float64]], lengths: NDArray[np.float64]) -> Table:
    edges = np.unique(
        np.append(0, np.quantile(lengths, [0.25, 0.5, 0.75, 0.9, 0.97, 1], method="higher"))
    )
    rows = []
    for low, high in pairwise(edges.tolist()):
        own = (low < lengths) & (lengths <= high)
        before, after = latencies["arrival"][own], latencies["lpp"][own]
        rows.append(
            {
                "name": f"{low + 1:,.0f} to {high:,.0f}",
                "backend": "simulate",
                "share": float(own.mean()),
                **{
                    f"{name}_mean_s": float(each.mean())
                    for name, each in (("arrival", before), ("lpp", after))
                },
                **{
                    f"{name}_p99_s": float(np.quantile(each, 0.99))
                    for name, each in (("arrival", before), ("lpp", after))
                },
                "slower": float((after > 1.05 * before).mean()),
            }
        )
    columns = [
        Column("name", "Answer's tokens"),
        Column("share", "Requests", ".0%"),
        *(
            Column(f"{name}_{kind}_s", f"{name}: {kind} s", ".2f")
            for kind in ("mean", "p99")
            for name in ("arrival", "lpp")
        ),
        Column("slower", "Over 5% slower under lpp", ".0%"),
    ]
    return Table("by_length", "Who waits longer", columns, rows)


def against_load(rows: Sequence[Row]) -> list[Chart]:
    note = "Simulated on the log's first requests. Time to first token is the wait for a slot."
    return [Chart("online", "Latency against load", {"panels": {"": rows}}, note)] if rows else []


def learning(points: Sequence[Row], window: int) -> Chart:
    return Chart(
        "learning",
        "How lpp learns",
        {"points": points},
        f"Each point has the latest {window} forecasts.",
    )
