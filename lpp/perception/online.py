"""A predictor that learns from each answer as it goes by, with no network and no torch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from lpp.data.chats import as_chat, as_prompt, token_ids
from lpp.data.records import CutQuery, Prompt, Query
from lpp.engine import Work
from lpp.perception.features import Features, features
from lpp.perception.length_model import FILE, LengthModel
from lpp.perception.predictor import Log, Predictor
from lpp.perception.prompting import as_text
from lpp.scheduling import Forecast
from lpp.settings import settings


@settings
class Online(Predictor):
    """Training gives it a head start: it reads the rows in order, as it would have read traffic."""

    reads_with_model: ClassVar[bool] = False

    def fit(self, queries: Sequence[Query], folder: Path, seed: int, log: Log) -> None:
        model = LengthModel()
        for query in queries:
            length = round(self.label(query))
            model.learn(
                self._features(query.prompt),
                length,
                isinstance(query, CutQuery) or length >= self.limit,
            )
        model.save(folder / FILE)

    def load(self, folder: Path) -> None:
        self.model = LengthModel.load(folder / FILE)

    def predict(self, prompts: Sequence[Prompt]) -> list[Forecast]:
        self.work += Work(tokens=len(prompts))  # no forward pass, but not free either
        forecasts = (self.model.forecast(self._features(prompt)) for prompt in prompts)
        return [replace(each, length=min(each.length, self.limit)) for each in forecasts]

    def _features(self, prompt: Prompt) -> Features:
        is_ids = token_ids(prompt := as_prompt(prompt)) is not None
        return features(as_chat(as_text(prompt, self.engine) if is_ids else prompt))
