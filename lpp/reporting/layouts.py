"""The columns and titles of the perception and scheduling tables."""

from lpp.reporting.tables import Column

TITLES = {
    "table1": "Perception in Advance, by model: the paper's Table 1",
    "table2": "Perceiving in advance or alone: the paper's Table 2",
    "table3": "Accuracy of length perception: the paper's Table 3",
    "table4": "Sequence scheduling, by predictor: the paper's Table 4",
    "table5": "Binning, FCR and VBS: the paper's Table 5",
    "table6": "Sequence scheduling on Instruction-in-the-Wild: the paper's Table 6",
    "policies": "Sequence scheduling against continuous batching",
    "after_continuous": "What length prediction adds to continuous batching",
}

_OURS = [
    Column("name", "Name"),
    Column("method", "Method"),
    Column("predictor", "Predictor"),
    Column("unit", "Unit"),
    Column("model", "Model"),
    Column("binning", "Binning"),
    Column("fcr", "FCR"),
    Column("vbs", "VBS"),
    Column("batch_size", "Batch size"),
    Column("group_size", "Group size"),
    Column("n", "Scored", ",d"),
    Column("error", "Error", ".1f", "error_interval"),
    Column("acc50", "Acc-50", ".1%"),
    Column("acc100", "Acc-100", ".1%"),
    Column("kendall_tau", "Kendall tau", ".2f"),
    Column("underestimated", "Under", ".0%"),
    Column("unusable", "No number", ".0%"),
    Column("no_answer", "No answer", ".0%"),
    Column("length_ratio", "Length against plain", ".2f"),
    *(Column(f"coverage_{q}", f"In q{q}", ".1%") for q in (50, 80, 90)),
    Column("ms_per_query", "ms/query", ".2f", "ms_per_query_range"),
    Column("train_s", "Train s", ".0f"),
    Column("trained", "Trained"),
    Column("samples_per_s", "Samples/s", ".2f", "samples_per_s_range"),
    Column("speedup", "Speed-up", ".2f", "speedup_range"),
    Column("avg_length", "Avg. length", ".0f"),
    Column("effective_token_ratio", "Effective", ".1%"),
    Column("recompute_ratio", "Recomputed", ".1%"),
    Column("decode_steps", "Steps", ",d"),
    Column("largest_batch", "Largest batch", ",d"),
    Column("split_ratio", "In split batches", ".0%"),
    Column("as_recorded", "As recorded", ".0%"),
    Column("predict_s", "Predict s", ".2f"),
    Column("unusable_predictions", "No number", "d"),
]
_BY_KEY = {column.key: column for column in _OURS}
_COARSE = {"error": ".0f", "acc50": ".0%", "acc100": ".0%"}  # as they were published


def columns(ours: str, published: str = "") -> list[Column]:
    """Both are keys, parted by spaces."""
    theirs = (_BY_KEY[key] for key in published.split())
    return [
        *(_BY_KEY[key] for key in ours.split()),
        *(Column(f"published_{c.key}", c.title, _COARSE.get(c.key, c.format)) for c in theirs),
    ]


BLANK_IF_ZERO = ("unusable_predictions", "split_ratio")  # so that their columns seldom show
ACCURACY = "error acc50 acc100"
SPEED = "samples_per_s speedup avg_length recompute_ratio"
WORK = (
    "effective_token_ratio decode_steps largest_batch split_ratio as_recorded predict_s "
    "unusable_predictions"
)

ADVANCE = columns(
    f"method unit model n {ACCURACY} kendall_tau unusable no_answer length_ratio", ACCURACY
)
PERCEPTION = columns(
    f"name n {ACCURACY} kendall_tau underestimated unusable coverage_50 coverage_80 coverage_90 "
    "ms_per_query train_s trained",
    ACCURACY,
)
SCHEDULING = columns(
    f"name predictor binning fcr vbs batch_size group_size error kendall_tau {SPEED} {WORK}",
    "speedup",
)
