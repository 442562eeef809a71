"""Several runs, such as a sweep's, as one set of tables."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from lpp.reporting.replicates import averaged
from lpp.reporting.results import Results
from lpp.reporting.tables import Column, Row, Table

_NO_SETTING = ("out", "rerun", "wandb")


def gather(runs: Mapping[str, Results]) -> Results:
    """Tables of one name are joined, with a column for each setting in which the runs differ.

    Runs that differ only in their seed are averaged. Figures stay with their own runs.
    """
    configs = {name: dict(_settings(run.config)) for name, run in runs.items()}
    alike: dict[str, dict[str, Table]] = {}
    for name, run in runs.items():
        for table in run.tables:
            alike.setdefault(table.name, {})[name] = table
    return Results(config={}, tables=[_joined(tables, configs) for tables in alike.values()])


def _joined(by_run: dict[str, Table], configs: Mapping[str, Row]) -> Table:
    by_run = {name: table for name, table in by_run.items() if table.rows} or by_run
    merged = _over_seeds(by_run, configs)
    own = {n: configs[n] if merged[n] is by_run[n] else _unseeded(configs[n]) for n in merged}
    by_run, labels, tables = merged, _differences(own), list(merged.values())
    leading = [Column(key, key.removesuffix("._target_")) for key in next(iter(labels.values()))]
    columns = {c.key: c for c in [*leading, *(c for table in tables for c in table.columns)]}
    # A row knows its own backend better than its config does.
    rows = [labels[name] | row for name, table in by_run.items() for row in table.rows]
    measured = {row.get("name") for row in rows}
    return replace(
        tables[0],
        title="; ".join(dict.fromkeys(table.title for table in tables)),
        columns=list(columns.values()),
        rows=rows,
        note=" ".join(dict.fromkeys(table.note for table in tables)).strip(),
        unmeasured=[row for row in tables[0].unmeasured if row.get("name") not in measured],
    )


def _over_seeds(by_run: dict[str, Table], configs: Mapping[str, Row]) -> dict[str, Table]:
    """Runs that differ in nothing but `seed` become one, under the first one's name."""
    groups: dict[str, list[str]] = {}
    for name in by_run:
        groups.setdefault(json.dumps(_unseeded(configs[name]), sort_keys=True), []).append(name)
    merged: dict[str, Table] = {}
    for names in groups.values():
        replicates = len({configs[name].get("seed") for name in names}) == len(names) > 1
        mean = averaged([by_run[name] for name in names]) if replicates else None
        merged |= {names[0]: mean} if mean else {name: by_run[name] for name in names}
    return merged


def _unseeded(config: Row) -> Row:
    return {key: value for key, value in config.items() if key != "seed"}


def flattened(config: Any, prefix: str = "") -> Row:
    """Each value of a nested config under its dotted key."""
    leaves: Row = {}
    for key, value in config.items():
        nested = isinstance(value, dict)
        leaves |= flattened(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return leaves


def _settings(config: Row) -> Iterator[tuple[str, Any]]:
    for key, value in flattened(config).items():
        if key.endswith("_target_"):
            yield key, str(value).rpartition(".")[2]
        elif key.partition(".")[0] not in _NO_SETTING:
            yield key, json.dumps(value) if isinstance(value, list) else value


def _differences(configs: Mapping[str, Row]) -> dict[str, Row]:
    every = dict.fromkeys(key for config in configs.values() for key in config)
    keys = [key for key in every if _differs(key, configs.values())]
    labels = {name: {key: config.get(key) for key in keys} for name, config in configs.items()}
    if len({str(label) for label in labels.values()}) < len(labels):
        return {name: {"run": name, **label} for name, label in labels.items()}
    return labels


def _differs(key: str, configs: Iterable[Row]) -> bool:
    """A class's own setting counts only if it differs between runs of one class."""
    kind = f"{key.rpartition('.')[0]}._target_"
    pairs = {(key == kind or config.get(kind), config.get(key)) for config in configs}
    return len(pairs) > len({kind for kind, _ in pairs})
