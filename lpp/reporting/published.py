"""The papers' own figures, by our rows' names. A cell that is not here stays blank."""

from collections.abc import Iterable, Mapping

from lpp.reporting.layouts import ACCURACY, SPEED
from lpp.reporting.tables import Row

Cells = Mapping[str, Row]


def _cells(keys: str, rows: Mapping[str, tuple[float | None, ...]]) -> dict[str, Row]:
    names = [f"published_{key}" for key in keys.split()]
    return {name: dict(zip(names, row, strict=False)) for name, row in rows.items()}


# Zheng et al. (2023), for Vicuna-7B. Table 3 is on the first 1,008 validation prompts.
PERCEPTION = _cells(ACCURACY, {"po": (193,), "lora_paper": (63, 0.56, 0.81)})

TABLE_4 = _cells(
    SPEED,
    {
        "vanilla": (1.22, None, 377),
        "oracle_max": (2.52, 2.07, 201),  # "ground truth" in the authors' code: the longest of four
        "pooling": (1.96, 1.61, 216),
        "len_token": (2.10, 1.72, 210),
        "po": (1.40, 1.15, 328),
        "mean_target": (1.77, 1.45, 211, 0.298),
        "max_target": (2.27, 1.86, 208, 0.153),
    },
)
TABLE_5 = _cells(
    SPEED,
    {
        "sorted": (1.73, 1.42, 271),
        "sorted+fcr": (1.76, 1.44, 222),
        "sorted+fcr+vbs": (2.22, 1.82, 209),
        "sorted+binning": (1.58, 1.30, 300),
        "sorted+binning+fcr": (1.86, 1.52, 209),
        "sorted+binning+fcr+vbs": (2.27, 1.86, 203),
    },
)
TABLE_6 = _cells(SPEED, {"vanilla": (0.78,), "max_target": (1.24,)})  # known at second hand
SCHEDULING = (
    TABLE_4 | TABLE_5 | dict.fromkeys(("paper", "lora", "lora_paper"), TABLE_4["max_target"])
)

# Samples/s of vanilla batches by their size, read off the paper's figure.
UNTIL_FINISHED = {1: 0.25, 2: 0.33, 4: 0.49, 8: 0.66, 16: 0.94, 32: 0.93, 64: 0.65}
ALWAYS_512 = {1: 0.06, 2: 0.12, 4: 0.24, 8: 0.30, 16: 0.50, 32: 0.57, 64: 0.62}

# Arango et al. (2025): the change in latency against Preble on 8 GPUs, by requests/s.
ROUTING: dict[float, float] = {64: -0.1431, 128: -0.2889}


def beside(rows: Iterable[Row], cells: Cells) -> list[Row]:
    """The paper gave true lengths to one row only, so no other that has them is like its own."""
    return [
        row
        if row.get("predictor") == "oracle" and row["name"] != "oracle_max"
        else row | cells.get(row["name"], {})
        for row in rows
    ]
