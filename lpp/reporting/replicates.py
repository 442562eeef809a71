"""Rows that differ only in their seed, as one row of means with intervals."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev

from lpp.reporting.layouts import BLANK_IF_ZERO
from lpp.reporting.tables import Column, Row, Table

_NOTE = "Figures are means over seeds, and brackets hold 95% intervals of those means."
# These get an interval on the page even where one run gives none.
_RESULTS = ("error", "kendall_tau", "samples_per_s", "speedup", "mean_latency_s", "p99_latency_s")


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """The 95% confidence interval of the mean, by Student's t."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    half = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / len(values) ** 0.5
    return fmean(values) - half, fmean(values) + half


def means(runs: Sequence[Row]) -> Row:
    """Of each figure over seeds, with its interval."""
    row: Row = {}
    for key in runs[0]:
        values = [figures[key] for figures in runs]
        if key in ("requests", "completed"):
            row[key] = round(fmean(values))
        else:
            row[key], row[f"{key}_ci"] = fmean(values), interval(values)
    return row


def paired(own: Sequence[Row], other: Sequence[Row], keys: Sequence[str], name: str) -> Row:
    """Ratios over the row called `name`, taken seed by seed, since both met the same requests."""
    pairs = zip(own, other, strict=True)
    return means([{f"{key}_over_{name}": a[key] / b[key] for key in keys} for a, b in pairs])


def averaged(tables: Sequence[Table]) -> Table | None:
    """One table for those of several seeds, unless they do not have the same rows.

    Rows that are themselves means over seeds stay apart, because their seeds may overlap.
    """
    if any(row.get("seeds", 1) > 1 for table in tables for row in table.rows):
        return None
    if len({tuple(map(_identity, table.rows)) for table in tables}) > 1:
        return None
    first = tables[0]
    rows = [_mean(same) for same in zip(*(table.rows for table in tables), strict=True)]
    columns = [_with_interval(column) for column in first.columns]
    return replace(first, rows=rows, columns=columns, note=f"{first.note} {_NOTE}".strip())


def _identity(row: Row) -> tuple[object, ...]:
    return row.get("name"), row.get("rate")


def _with_interval(column: Column) -> Column:
    spread = f"{column.key}_ci" if column.spread or column.key in _RESULTS else ""
    return column._replace(spread=spread, format=column.format.replace("d", ".0f"))


def _mean(rows: Sequence[Row]) -> Row:
    mean: Row = {}
    for key in dict.fromkeys(key for row in rows for key in row):
        values = [row[key] for row in rows if row.get(key) is not None]
        if not values or isinstance(values[0], list | tuple):  # one run's own interval
            continue
        if all(value == values[0] for value in values) and len(values) == len(rows):
            mean[key] = values[0]
        elif all(type(value) in (int, float) for value in values):
            if key in BLANK_IF_ZERO:
                values += [0] * (len(rows) - len(values))
            mean[key], mean[f"{key}_ci"] = fmean(values), interval(values)
        else:
            mean[key] = ", ".join(dict.fromkeys(map(str, values)))
    return mean | {"replicates": len(rows)}
