"""Our predictor: a small head on frozen hidden states that gives a distribution over lengths."""

import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from lpp.data.records import Prompt, Query
from lpp.engine import Engine
from lpp.engine.backends import Backend
from lpp.engine.states import StateReader
from lpp.model.device import pick_device
from lpp.perception.cells import KINDS, Cells, Floats
from lpp.perception.heads import Ensemble
from lpp.perception.predictor import Log, Predictor
from lpp.perception.prompting import encode
from lpp.perception.reading import layers_at, read_features
from lpp.scheduling import Forecast, Request
from lpp.settings import Count, Positive, Share, settings

# The chat template's closing tokens. They sum up the prompt, and no prefix cache ever skips them.
TAIL = 5
CELLS = 48
FOLDS = 3
_CALIBRATION = "calibration.json"


@settings
class Probe(Predictor):
    """depths: the layers that it reads, as shares of the model's depth."""

    read_out_by: ClassVar[tuple[str, ...]] = ("target",)

    depths: Annotated[tuple[Share, ...], Field(min_length=1)] = (0.46, 0.54, 0.6, 0.67)
    members: Count = 6
    width: Count = 128
    dropout: Share = 0.2
    epochs: Count = 6
    learning_rate: Positive = 2e-3

    def fit(self, queries: Sequence[Query], folder: Path, seed: int, log: Log) -> None:
        features = self._features([query.prompt for query in queries])
        torch.manual_seed(seed)
        targets = torch.from_numpy(np.stack(list(map(self._cells.labels, queries)))).float()

        def trained(rows: Tensor) -> Ensemble:
            head = Ensemble(
                self.members, features.shape[1], self.width, targets[0].numel(), self.dropout
            )
            head.learn(
                features[rows],
                targets[rows],
                _loss,
                epochs=self.epochs,
                learning_rate=self.learning_rate,
                log=log,
            )
            return head

        # Calibrate on what heads say of rows that they were not fitted to.
        folds = torch.randperm(len(queries)) % FOLDS
        mass = np.empty((len(queries), len(KINDS), CELLS + 1))
        for fold in folds.unique():
            rest = folds != fold if len(queries) > 1 else folds == fold
            mass[(folds == fold).numpy()] = _mass(trained(rest), features[folds == fold])
        (folder / _CALIBRATION).write_text(json.dumps(self._cells.calibration(mass, queries)))
        trained(folds >= 0).save(folder)

    def load(self, folder: Path) -> None:
        self._head = Ensemble.load(folder).to(pick_device(self.engine.spec.device))
        self._calibration = json.loads((folder / _CALIBRATION).read_text())

    def predict(self, prompts: Sequence[Prompt]) -> list[Forecast]:
        return self._forecasts(self._features(prompts)) if prompts else []

    def tail_read(self, engine: Engine) -> int:
        return TAIL if engine is self.engine else 0

    def prefill_reader(self, backend: Backend, timed: Callable[[float], None]) -> Backend:
        def receive(requests: list[Request], states: list[Tensor]) -> None:
            began = time.perf_counter()
            forecasts = self._forecasts(torch.stack([_pool(s) for s in states]))
            for request, forecast in zip(requests, forecasts, strict=True):
                request.forecast = forecast
            timed(time.perf_counter() - began)

        return StateReader(backend, layers_at(self.engine, self.depths), receive, lambda _: TAIL)

    def _features(self, prompts: Sequence[Prompt]) -> Tensor:
        rows = [encode(prompt, self.engine.tokenizer) for prompt in prompts]
        features, work = read_features(self.engine, rows, self.depths, lambda _: TAIL, _pool)
        self.work += work
        return features

    @property
    def _cells(self) -> Cells:
        return Cells(self.limit, CELLS, growth=1.6)

    def _forecasts(self, features: Tensor) -> list[Forecast]:
        mass = _mass(self._head, features.to(self._head.mean.device))
        return self._cells.forecasts(mass, self.target, self._calibration)


def _pool(states: Tensor) -> Tensor:
    """The last token's states at each layer, and the mean of those before it at every other."""
    unit = F.rms_norm(states.float(), states.shape[-1:], eps=1e-6)
    earlier = unit[:-1] if len(unit) > 1 else unit
    return torch.cat([unit[-1].flatten(), earlier[:, ::2].mean(0).flatten()])


def _mass(head: Ensemble, features: Tensor) -> Floats:
    """The members' mean distributions: [rows, kinds, cells]."""
    return head(features).unflatten(2, (len(KINDS), -1)).softmax(3).mean(0).cpu().double().numpy()


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    return -(logits.view(targets.shape).log_softmax(3) * targets).sum(3).mean()
