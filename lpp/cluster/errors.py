"""A real predictor's errors, to give realistic forecasts to requests that have no text."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError

from lpp.errors import UserError, describe
from lpp.settings import Count, Positive, settings

SHIPPED = Path(__file__).with_name("errors.json")

_GROUPS, _QUANTILES = 10, 50


@settings
class ErrorTable:
    """Quantiles of predicted over actual length, for equally large groups of actual lengths.

    The groups keep a predictor's pull towards the mean: short responses are predicted too long,
    and long ones too short. `edges` are the lengths at which the second and later groups begin.
    """

    predictor: str
    prompts: Count
    edges: list[Positive]
    ratios: list[list[Positive]]

    def __post_init__(self) -> None:
        sizes = {len(group) for group in self.ratios}
        if len(self.ratios) != len(self.edges) + 1 or len(sizes) != 1 or 0 in sizes:
            raise ValueError("it needs equally long lists of ratios, one more than it has edges")

    @classmethod
    def fit(cls, predictor: str, predicted: Sequence[float], actual: Sequence[int]) -> "ErrorTable":
        lengths = np.maximum(actual, 1)
        edges = np.unique(np.quantile(lengths, np.arange(_GROUPS) / _GROUPS, method="lower"))[1:]
        ratios, groups = np.array(predicted) / lengths, edges.searchsorted(lengths, "right")
        middles = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
        table = [np.quantile(ratios[groups == group], middles) for group in range(len(edges) + 1)]
        rounded = [[float(f"{ratio:.3g}") for ratio in group] for group in table]
        return cls(predictor=predictor, prompts=len(actual), edges=edges.tolist(), ratios=rounded)

    @classmethod
    def read(cls, path: Path) -> "ErrorTable":
        try:
            return TypeAdapter(cls).validate_json(path.read_bytes())
        except ValidationError as error:
            raise UserError(f"{path} is no table of errors: {describe(error)[:200]}") from error

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)).replace("], ", "],\n") + "\n")

    def predict(self, actual: Sequence[int], rng: np.random.Generator) -> list[int]:
        groups = np.searchsorted(self.edges, actual, "right")
        table = np.array(self.ratios)
        ratios = table[groups, rng.integers(table.shape[1], size=len(actual))]
        return np.maximum(1, np.rint(ratios * actual)).astype(int).tolist()
