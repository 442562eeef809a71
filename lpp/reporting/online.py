"""Tables of the latency under each order."""

from collections.abc import Sequence

from lpp.reporting.results import Chart
from lpp.reporting.tables import Column, Row, Table, caption

LEAST_GAIN = 0.05  # of the mean latency; less is reported as nothing
COMPARED = ("mean_latency_s", "p50_latency_s", "p99_latency_s", "mean_latency_per_token_s")
PLOTTED = {
    "mean_latency_s": "Mean latency (s)",
    "p99_latency_s": "p99 latency (s)",
    "mean_latency_per_token_s": "Mean latency per output token (s)",
    "mean_ttft_s": "Mean time to first token (s)",
}
_ARRIVALS = {
    "burst": "A burst",
    "poisson": "Poisson arrivals",
    "bursty": "Bursty arrivals",
    "log": "The log's own times",
}
_COLUMNS = [
    Column("name", "Order"),
    Column("predictor", "Predictor"),
    Column("rate", "Requests/s", "g"),
    Column("mean_latency_s", "Mean s", ".2f", "mean_latency_s_ci"),
    Column("p50_latency_s", "Median s", ".2f"),
    Column("p99_latency_s", "p99 s", ".1f"),
    Column("mean_ttft_s", "TTFT s", ".2f"),
    Column("mean_latency_per_token_s", "s/token", ".4f"),
    Column(
        "mean_latency_s_over_arrival", "Mean over arrival", ".2f", "mean_latency_s_over_arrival_ci"
    ),
    Column("p99_latency_s_over_arrival", "p99 over arrival", ".2f"),
    Column("mean_latency_per_token_s_over_arrival", "Per token over arrival", ".2f"),
    Column("preempted_ratio", "Recomputed", ".0%"),
    Column("highest_rate", "Highest rate", ".3g"),
]


def table(rows: Sequence[Row], target_s: float) -> Table:
    """`rows` have one kind of arrivals and one KV size."""
    first, notes = rows[0], ["Times include prediction. Brackets hold 95% intervals over seeds."]
    if first["rate"]:
        notes.append(
            f"The highest rate has a mean latency of {target_s:g} s, or is the last tried."
        )
    if first["arrivals"] == "log":
        notes.append(
            "Every row is sent, and those that the predictor was not trained on are scored."
        )
    if refused := max(row["requests"] - row["completed"] for row in rows):
        notes.append(f"Up to {refused} requests a run do not fit, and are left out.")
    gaining = {row["rate"] for row in rows if row["mean_latency_s_over_arrival"] < 1 - LEAST_GAIN}
    if flat := sorted({row["rate"] for row in rows} - gaining):
        where = f" at {', '.join(f'{rate:g}' for rate in flat)} requests/s" if first["rate"] else ""
        notes.append(
            f"No order, even with true lengths, gains {LEAST_GAIN:.0%} on the mean{where}."
        )
    name = f"{first['arrivals']}_{first['kv_tokens']}"
    return Table(name, _title(first), _COLUMNS, rows, " ".join(notes))


def chart(rows: Sequence[Row]) -> Chart:
    keys = ["name", "rate", *PLOTTED, *(f"{key}_ci" for key in PLOTTED)]
    panels: dict[str, list[Row]] = {}
    for row in rows:
        panels.setdefault(_title(row), []).append({key: row[key] for key in keys})
    note = f"{caption(rows[0])} Bands are 95% intervals over seeds."
    return Chart("online", "Latency against load", {"panels": panels}, note)


def _title(row: Row) -> str:
    return f"{_ARRIVALS[row['arrivals']]}, with KV for {row['kv_tokens']:,} tokens"
