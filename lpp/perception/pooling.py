"""The paper's "pooling + MLP": a regression on the mean of the last layer's states."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F

from lpp.data.records import Prompt, Query
from lpp.perception.heads import Ensemble
from lpp.perception.predictor import Log, Predictor
from lpp.perception.prompting import encode
from lpp.perception.reading import read_features
from lpp.scheduling import Forecast
from lpp.scheduling.blocks import common
from lpp.settings import Count, Positive, settings


@settings
class Pooling(Predictor):
    width: Count = 256
    epochs: Count = 10
    learning_rate: Positive = 1e-3

    def fit(self, queries: Sequence[Query], folder: Path, seed: int, log: Log) -> None:
        features = self._features([query.prompt for query in queries])
        targets = torch.tensor([[self.label(query) / self.limit] for query in queries])
        torch.manual_seed(seed)
        head = Ensemble(1, features.shape[1], self.width, 1, dropout=0.1)
        head.learn(
            features,
            targets,
            F.l1_loss,
            epochs=self.epochs,
            learning_rate=self.learning_rate,
            log=log,
        )
        head.save(folder)

    def load(self, folder: Path) -> None:
        self._head = Ensemble.load(folder)

    def predict(self, prompts: Sequence[Prompt]) -> list[Forecast]:
        return self.from_shares(self._head(self._features(prompts)).flatten().tolist())

    def _features(self, prompts: Sequence[Prompt]) -> torch.Tensor:
        # The template's opening is the same in every prompt, so it is left to the prefix cache.
        opening = self.engine.tokenizer.encode("?")
        features, work = read_features(
            self.engine,
            [encode(prompt, self.engine.tokenizer) for prompt in prompts],
            depths=[1.0],
            observed=lambda tokens: len(tokens) - common(tokens, opening),
            pool=lambda states: F.rms_norm(states[:, 0].float(), states.shape[-1:]).mean(0),
        )
        self.work += work
        return features
