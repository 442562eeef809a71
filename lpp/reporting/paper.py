"""Our rows in the shape of the papers' tables, with the published ones beside them."""

from collections.abc import Sequence
from dataclasses import replace

from lpp.reporting import published
from lpp.reporting.tables import ACCURACY, PUBLISHED_ACCURACY, Column, Row, Table

_TITLES = {
    "table1": "Perception in Advance, by model: the paper's Table 1",
    "table2": "Perceiving in advance or alone: the paper's Table 2",
    "table3": "Accuracy of length perception: the paper's Table 3",
    "table4": "Sequence scheduling, by predictor: the paper's Table 4",
    "table5": "Binning, FCR and VBS: the paper's Table 5",
    "table6": "Sequence scheduling on Instruction-in-the-Wild: the paper's Table 6",
    "policies": "Sequence scheduling against continuous batching",
    "after_continuous": "What length prediction adds to continuous batching",
    "routing": "Routing on prefixes and output lengths",
}
_METHODS = {
    "vanilla": "Vanilla",
    "oracle": "Ground truth, exact",
    "oracle_max": "Ground truth, longest of four",
    "pooling": "Pooling + MLP",
    "len_token": "[LEN] token",
    "po": "Perception Only",
    "lora": "Instruction tuning",
    "mean_target": "Tuned to the mean",
    "max_target": "Tuned to the maximum",
}
_CELLS = {
    "table3": published.PERCEPTION,
    "table4": published.TABLE_4,
    "table5": published.TABLE_5,
    "table6": published.TABLE_6,
}
_SPEED = [
    Column("samples_per_s", "Samples/s", ".2f", "samples_per_s_range"),
    Column("speedup", "Speed-up", ".2f", "speedup_range"),
    Column("avg_length", "Avg. length", ".0f"),
    Column("recompute_ratio", "Recomputed", ".1%"),
]
_PUBLISHED_SPEED = [Column(f"published_{c.key}", c.title, c.format) for c in _SPEED]
_METHOD, _PREDICTOR = Column("method", "Method"), Column("predictor", "Predictor")
_SWITCHES = [Column("binning", "Binning"), Column("fcr", "FCR"), Column("vbs", "VBS")]
_POLICIES = [
    Column("name", "Policy"),
    _PREDICTOR,
    *_SPEED,
    Column("effective_token_ratio", "Effective", ".1%"),
    Column("decode_steps", "Steps", ",d"),
    Column("predict_s", "Predict s", ".2f"),
]
_COLUMNS = {
    "table3": [
        _METHOD,
        Column("n", "Prompts", ",d"),
        *ACCURACY,
        Column("kendall_tau", "Kendall tau", ".2f"),
        Column("ms_per_query", "ms/query", ".2f"),
        *PUBLISHED_ACCURACY,
    ],
    "table4": [_METHOD, _PREDICTOR, *_SPEED, *_PUBLISHED_SPEED],
    "table5": [*_SWITCHES, _PREDICTOR, *_SPEED, *_PUBLISHED_SPEED],
    "table6": [_METHOD, _PREDICTOR, *_SPEED, *_PUBLISHED_SPEED],
    "policies": _POLICIES,
    "after_continuous": _POLICIES,
}
_INTERVALS = "Brackets hold 95% bootstrap intervals over prompts."
_RANGES = "Speeds include prediction. Medians, with the range over orders of the prompts."
_THEIRS = "Published figures are for Vicuna-7B, from Zheng et al. (2023)."
_STAND_IN = "stand_in is TF-IDF, in place of a predictor that needs the model."


def advance(by_model: Table, against_alone: Table) -> list[Table]:
    blank = {column.key: None for column in PUBLISHED_ACCURACY}
    return [
        replace(
            table,
            name=name,
            title=_TITLES[name],
            rows=[row | blank for row in table.rows],
            note=f"{table.note} {_INTERVALS} We do not have the published cells.",
        )
        for name, table in (("table1", by_model), ("table2", against_alone))
    ]


def perception(rows: Sequence[Row]) -> Table:
    medians = "Instruction tuning rounds up to its cell, where our other predictors give a median."
    return _table("table3", rows, f"{_INTERVALS} {medians}")


def scheduling(name: str, rows: Sequence[Row]) -> Table:
    return _table(name, rows, _RANGES)


def skipped(name: str, why: str) -> Table:
    return replace(_table(name, [], ""), skipped=why)


def routing(table: Table) -> Table:
    left_out = ("mean_ttft_s", "cache_hit_ratio", "imbalance", "host_decision_s")
    return replace(
        table,
        title=_TITLES["routing"],
        columns=[column for column in table.columns if column.key not in left_out],
        note=f"{table.note} Published figures are from Arango et al. (2025).",
    )


def _table(name: str, rows: Sequence[Row], note: str) -> Table:
    cells, measured = _CELLS.get(name, {}), {row["name"] for row in rows}
    unmeasured = [{"name": key} for key in cells if key not in measured]
    ours, theirs = (
        [
            {"method": _METHODS.get(row["name"], row["name"]), **row}
            for row in published.beside(some, cells)
        ]
        for some in (rows, unmeasured)
    )
    stood_in = any("stand_in" in (row["name"], row.get("predictor")) for row in rows)
    notes = [note, _THEIRS * bool(cells), _STAND_IN * stood_in]
    return Table(
        name, _TITLES[name], _COLUMNS.get(name, []), ours, " ".join(filter(None, notes)), theirs
    )
