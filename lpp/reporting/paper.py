"""Our rows in the shape of the papers' tables, with the published ones beside them."""

from collections.abc import Sequence
from dataclasses import replace

from lpp.reporting import published
from lpp.reporting.layouts import ACCURACY, SPEED, TITLES, WORK, columns
from lpp.reporting.tables import Row, Table

_METHODS = {
    "vanilla": "Vanilla",
    "oracle": "Ground truth, exact",
    "oracle_max": "Ground truth, longest of four",
    "pooling": "Pooling + MLP",
    "len_token": "[LEN] token",
    "po": "Perception Only",
    "lora_paper": "Instruction tuning",
    "lora": "Instruction tuning, read as a distribution",
    "mean_target": "Predicting the mean",
    "max_target": "Predicting the maximum",
}
_CELLS = {
    "table3": published.PERCEPTION,
    "table4": published.TABLE_4,
    "table5": published.TABLE_5,
    "table6": published.TABLE_6,
}
_COLUMNS = {
    "table3": columns(f"method n {ACCURACY} kendall_tau ms_per_query", ACCURACY),
    "table5": columns(f"binning fcr vbs predictor {SPEED} split_ratio", SPEED),
    **dict.fromkeys(("table4", "table6"), columns(f"method predictor {SPEED} split_ratio", SPEED)),
    **dict.fromkeys(("policies", "after_continuous"), columns(f"name predictor {SPEED} {WORK}")),
}
_INTERVALS = "Brackets hold 95% bootstrap intervals over prompts."
_RANGES = "Speeds include prediction. Medians, with the range over orders of the prompts."
_THEIRS = "Published figures are for Vicuna-7B, from Zheng et al. (2023)."
_STAND_IN = "stand_in is TF-IDF, charged what the paper's adapter would cost."


def advance(by_model: Table, against_alone: Table) -> list[Table]:
    blank = {column.key: None for column in columns("", ACCURACY)}
    return [
        replace(
            table,
            name=name,
            rows=[row | blank for row in table.rows],
            note=f"{table.note} {_INTERVALS} We do not have the published cells.",
        )
        for name, table in (("table1", by_model), ("table2", against_alone))
    ]


def perception(rows: Sequence[Row]) -> Table:
    medians = "The paper's recipe rounds up to its cell, where our other predictors give a median."
    return _table("table3", rows, f"{_INTERVALS} {medians}")


def scheduling(name: str, rows: Sequence[Row]) -> Table:
    return _table(name, rows, _RANGES)


def skipped(name: str, why: str) -> Table:
    return replace(_table(name, [], ""), skipped=why)


def routing(table: Table) -> Table:
    left_out = ("mean_ttft_s", "cache_hit_ratio", "imbalance", "host_decision_s")
    return replace(
        table,
        title="Routing on prefixes and output lengths",
        columns=[column for column in table.columns if column.key not in left_out],
        note=f"{table.note} Published figures are from Arango et al. (2025).",
    )


def _table(name: str, rows: Sequence[Row], note: str) -> Table:
    cells = _CELLS.get(name, {})
    ours = published.beside(rows, cells)
    compared = {row["name"] for row, plain in zip(ours, rows, strict=True) if row != plain}
    own = {row["name"]: {key: row.get(key) for key in ("binning", "fcr", "vbs")} for row in rows}
    theirs = [{"name": k, **own.get(k, {}), **cells[k]} for k in cells if k not in compared]
    ours, theirs = (
        [{"method": _METHODS.get(row["name"], row["name"]), **row} for row in some]
        for some in (ours, theirs)
    )
    stood_in = any("stand_in" in (row["name"], row.get("predictor")) for row in rows)
    note = " ".join(filter(None, [note, _THEIRS * bool(cells), _STAND_IN * stood_in]))
    return Table(name, TITLES[name], _COLUMNS.get(name, []), ours, note, theirs)
