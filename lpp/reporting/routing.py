"""Tables of routing rows."""

from collections.abc import Sequence

from lpp.reporting.results import Chart
from lpp.reporting.tables import Column, Row, Table, caption

_WHO = [Column("name", "Router"), Column("rate", "Requests/s", "g")]
_LATENCY = [
    Column("mean_latency_s", "Mean s", ".2f", "mean_latency_s_ci"),
    Column("p99_latency_s", "p99 s", ".1f"),
    Column("mean_latency_per_token_s", "s/token", ".4f"),
]
_BRACKETS = "Brackets hold 95% intervals over seeds."
PLOTTED = {
    "mean_latency_s": "Mean latency (s)",
    "p99_latency_s": "p99 latency (s)",
    "mean_latency_per_token_s": "Mean latency per output token (s)",
    "mean_ttft_s": "Mean time to first token (s)",
    "cache_hit_ratio": "Prompt tokens found in the cache",
    "imbalance": "Busiest replica's output over the mean",
}


def results(rows: Sequence[Row]) -> Table:
    columns = [
        *_WHO,
        *_LATENCY,
        Column("mean_ttft_s", "TTFT s", ".2f"),
        Column("cache_hit_ratio", "Hits", ".1%"),
        Column("imbalance", "Imbalance", ".2f"),
        Column("host_decision_s", "Decision s", ".5f"),
        _change("mean_latency_s_vs_preble", "Mean against preble"),
        _change("mean_latency_per_token_s_vs_preble", "Per token against preble"),
        Column("published_vs_preble", "Against preble", "+.2%"),
    ]
    told = {row["name"]: row["lengths"] for row in rows if row["lengths"] != "none"}
    notes = [_BRACKETS, *(f"Lengths for {name}: {source}." for name, source in told.items())]
    if refused := max(row["requests"] - row["completed"] for row in rows):
        notes.append(f"Up to {refused} requests a run fit in no replica and are left out.")
    return Table("routing", "Routing", columns, rows, " ".join(notes))


def comparisons(rows: Sequence[Row], target_s: float | None) -> list[Table]:
    """Other views of the same rows."""
    against_best = [*_WHO, Column("best_other", "Best other"), _change("vs_best_other", "Mean")]
    held = [Column("name", "Router"), Column("highest_rate", "Requests/s", ".3g")]
    once = list({row["name"]: row for row in rows}.values())
    return [
        Table(key, title, columns, shown)
        for title, columns, key, among in (
            ("Latency against the best other router", against_best, "vs_best_other", rows),
            (f"Highest rate with a mean latency within {target_s} s", held, "highest_rate", once),
        )
        if (shown := [row for row in among if row.get(key) is not None])
    ]


def chart(rows: Sequence[Row]) -> Chart:
    keys = ["name", "rate", *PLOTTED, *(f"{key}_ci" for key in PLOTTED)]
    data = {"rows": [{key: row[key] for key in keys} for row in rows]}
    note = f"{caption(rows[0])} Bands are 95% intervals over seeds."
    return Chart("routing", "Latency against request rate", data, note)


def _change(key: str, title: str) -> Column:
    return Column(key, title, "+.1%", f"{key}_ci")
