"""The baseline that reads nothing: the training set's median."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import ClassVar

from lpp.data.records import Prompt, Query
from lpp.perception.predictor import Log, Predictor
from lpp.scheduling import Forecast
from lpp.settings import settings


@settings
class Constant(Predictor):
    reads_with_model: ClassVar[bool] = False

    def fit(self, queries: Sequence[Query], folder: Path, seed: int, log: Log) -> None:
        (folder / "median.json").write_text(json.dumps(median(map(self.label, queries))))

    def load(self, folder: Path) -> None:
        self._median = json.loads((folder / "median.json").read_text())

    def predict(self, prompts: Sequence[Prompt]) -> list[Forecast]:
        return [Forecast.point(self._median, self.limit)] * len(prompts)
