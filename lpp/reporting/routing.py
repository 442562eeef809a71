"""Tables and plots of routing rows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lpp.reporting.tables import Column, Row, Table, show

_WHO = [Column("name", "Router"), Column("rate", "Rate", "g")]
_PANELS = {
    "mean_latency_s": "Mean latency (s)",
    "p99_latency_s": "p99 latency (s)",
    "mean_latency_per_token_s": "Mean latency per output token (s)",
    "mean_ttft_s": "Mean time to first token (s)",
    "cache_hit_ratio": "Prompt tokens found in the cache",
    "imbalance": "Busiest replica's output tokens over the mean",
}


def results(rows: Sequence[Row], title: str) -> Table:
    columns = [
        *_WHO,
        Column("mean_latency_s", "Mean s", ".2f"),
        Column("mean_latency_s_ci", "95% interval", ".2f"),
        Column("p99_latency_s", "p99 s", ".1f"),
        Column("mean_ttft_s", "TTFT s", ".2f"),
        Column("mean_latency_per_token_s", "s/token", ".4f"),
        Column("cache_hit_ratio", "Hits", ".1%"),
        Column("imbalance", "Imbalance", ".2f"),
        Column("host_decision_s", "Decision s", ".5f"),
    ]
    told = {row["name"]: row["lengths"] for row in rows if row["lengths"] != "none"}
    notes = [f"Seeds: {rows[0]['seeds']}.", *(f"Lengths for {n}: {s}." for n, s in told.items())]
    if refused := max(row["requests"] - row["completed"] for row in rows):
        notes.append(f"Up to {refused} requests a run fit in no replica and are left out.")
    return Table("routing", f"Routing, {title}", columns, rows, " ".join(notes))


def analyse(rows: Sequence[Row], target_s: float | None) -> None:
    """Print the comparisons that the rows carry."""
    against_preble = [
        *_WHO,
        Column("mean_latency_s_vs_preble", "Mean", "+.1%"),
        Column("mean_latency_s_vs_preble_ci", "95% interval", "+.1%"),
        Column("p99_latency_s_vs_preble", "p99", "+.1%"),
        Column("mean_latency_per_token_s_vs_preble", "Per token", "+.1%"),
        Column("mean_latency_per_token_s_vs_preble_ci", "95% interval", "+.1%"),
        Column("published_vs_preble", "Published", "+.2%"),
    ]
    against_best = [
        *_WHO,
        Column("best_other", "Best other"),
        Column("vs_best_other", "Mean", "+.1%"),
        Column("vs_best_other_ci", "95% interval", "+.1%"),
    ]
    held = [Column("name", "Router"), Column("highest_rate", "Requests/s", ".3g")]
    once = list({row["name"]: row for row in rows}.values())
    for title, columns, key, among in (
        ("Latency against preble", against_preble, "mean_latency_s_vs_preble", rows),
        ("Latency against the best other router", against_best, "vs_best_other", rows),
        (f"Highest rate with a mean latency within {target_s} s", held, "highest_rate", once),
    ):
        if shown := [row for row in among if row.get(key) is not None]:
            show(Table(key, title, columns, shown))


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    """Each figure against the rate, with its 95% interval over seeds."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure(figsize=(13, 7.5), layout="constrained")
    names = list(dict.fromkeys(row["name"] for row in rows))
    for axes, (key, label) in zip(figure.subplots(2, 3).flat, _PANELS.items(), strict=True):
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
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(NullFormatter())
        axes.set(title=label, xlabel="Requests/s")
        axes.grid(alpha=0.3)
    figure.suptitle(title)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=110)
