"""Our predictor: a small head on frozen hidden states that gives a distribution over lengths."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from lpp.data.records import Prompt, Query
from lpp.engine import Engine, Job
from lpp.engine.backends import Simulate
from lpp.engine.states import StateReader
from lpp.perception.heads import Ensemble
from lpp.perception.metrics import coverage
from lpp.perception.predictor import Log, Predictor
from lpp.perception.prompting import encode
from lpp.perception.reading import layers_at, read_features
from lpp.scheduling import Forecast, Request
from lpp.settings import Count, Positive, Share, settings

# The chat template's closing tokens. They sum up the prompt, and no prefix cache ever skips them.
TAIL = 5
CELLS = 48  # up to the limit; one more holds the responses that were cut there
KINDS = ("one", "max", "mean")  # a distribution for one response, and one for each target
FOLDS = 3
_LEVELS = (0, 0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.96, 1)  # where quantiles are calibrated
_CALIBRATION = "calibration.json"


@settings
class Probe(Predictor):
    """depths: the layers that it reads, as shares of the model's depth."""

    depths: Annotated[tuple[Share, ...], Field(min_length=1)] = (0.46, 0.54, 0.6, 0.67)
    members: Count = 6
    width: Count = 128
    dropout: Share = 0.2
    epochs: Count = 6
    learning_rate: Positive = 2e-3

    def fit(self, queries: Sequence[Query], folder: Path, seed: int, log: Log) -> None:
        features = self._features([query.prompt for query in queries])
        torch.manual_seed(seed)
        targets = torch.stack([self._targets(query) for query in queries])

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
        cdfs = np.empty((len(queries), len(KINDS), CELLS + 1))
        for fold in folds.unique():
            rest = folds != fold if len(queries) > 1 else folds == fold
            cdfs[(folds == fold).numpy()] = _cdfs(trained(rest), features[folds == fold])
        (folder / _CALIBRATION).write_text(json.dumps(self._calibration(cdfs, queries)))
        trained(folds >= 0).save(folder)

    def load(self, folder: Path) -> None:
        self._head = Ensemble.load(folder)
        self._covered = json.loads((folder / _CALIBRATION).read_text())

    def predict(self, prompts: Sequence[Prompt]) -> list[Forecast]:
        return self._forecasts(self._features(prompts)) if prompts else []

    def tail_read(self, job: Job, engine: Engine) -> int:
        return TAIL if engine is self.engine and job.policy.waits_for_prefill else 0

    def forecasting(
        self, job: Job, engine: Engine, pairs: Iterable[tuple[Prompt, Request]]
    ) -> Iterator[Request]:
        if not self.tail_read(job, engine) or isinstance(job.backend, Simulate):
            return super().forecasting(job, engine, pairs)

        def receive(requests: list[Request], states: list[Tensor]) -> None:
            began = time.perf_counter()
            forecasts = self._forecasts(torch.stack([_pool(s) for s in states]))
            for request, forecast in zip(requests, forecasts, strict=True):
                request.forecast = forecast
            self.predict_s += time.perf_counter() - began

        def observed(request: Request) -> Request:
            request.observed = min(TAIL, request.prompt_len)
            return request

        job.backend = StateReader(job.backend, layers_at(engine, self.depths), receive)
        return (observed(request) for _, request in pairs)

    def _features(self, prompts: Sequence[Prompt]) -> Tensor:
        rows = [encode(prompt, self.engine.tokenizer) for prompt in prompts]
        features, work = read_features(self.engine, rows, self.depths, lambda _: TAIL, _pool)
        self.work += work
        return features

    @property
    def _edges(self) -> Tensor:
        """Cells widen with length, as errors do."""
        return self.limit * torch.linspace(0, 1, CELLS + 1, dtype=torch.float64) ** 1.6

    def _targets(self, query: Query) -> Tensor:
        """[kinds, cells]. A length is smoothed over nearby cells; one at the limit is censored."""
        lengths = torch.tensor([*query.lengths, max(query.lengths), fmean(query.lengths)])[:, None]
        below = torch.special.ndtr(
            (self._edges[1:].sqrt() - lengths.sqrt()) / (self.limit / 512) ** 0.5 / 0.8
        )
        below[:, -1] = 1
        cdf = F.pad(F.pad(below * (lengths < self.limit), (1, 0)), (0, 1), value=1)
        mass = cdf.diff().float()
        return torch.stack([mass[:-2].mean(0), mass[-2], mass[-1]])

    def _calibration(
        self, cdfs: NDArray[np.float64], queries: Sequence[Query]
    ) -> dict[str, list[float]]:
        """For each kind, the share of labels that really lie within each of `_LEVELS`."""
        edges, inner = self._edges.numpy(), np.array(_LEVELS[1:-1])
        labels = [(q.lengths, [max(q.lengths)], [fmean(q.lengths)]) for q in queries]
        trust = len(queries) / (len(queries) + 50)  # a handful of rows should move little
        covered = {}
        for i, kind in enumerate(KINDS):
            forecasts = [Forecast(1, edges, cdf) for cdf in cdfs[:, i]]
            shares = coverage(forecasts, [row[i] for row in labels], self.limit, inner.tolist())
            covered[kind] = [0, *(inner + trust * (shares - inner)).round(4).tolist(), 1]
        return covered

    def _forecasts(self, features: Tensor) -> list[Forecast]:
        cdfs, edges = _cdfs(self._head.to(features.device), features), self._edges.numpy()
        kinds = (np.interp(cdfs[:, i], _LEVELS, self._covered[k]) for i, k in enumerate(KINDS))
        forecasts = []
        for one, longest, mean in zip(*kinds, strict=True):
            median = np.interp(0.5, longest if self.target == "max" else mean, edges)
            forecasts.append(Forecast(max(1, round(median)), edges, one, longest))
        return forecasts


def _pool(states: Tensor) -> Tensor:
    """The last token's states at each layer, and the mean of those before it at every other."""
    unit = F.rms_norm(states.float(), states.shape[-1:], eps=1e-6)
    earlier = unit[:-1] if len(unit) > 1 else unit
    return torch.cat([unit[-1].flatten(), earlier[:, ::2].mean(0).flatten()])


def _cdfs(head: Ensemble, features: Tensor) -> NDArray[np.float64]:
    """The members' mean distributions, at each edge: [rows, kinds, edges]."""
    mass = head(features).unflatten(2, (len(KINDS), -1)).softmax(3).mean(0).cpu().double()
    return F.pad(mass.cumsum(2)[..., :-1].clamp(max=1), (1, 0)).numpy()


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    return -(logits.view(targets.shape).log_softmax(3) * targets).sum(3).mean()
