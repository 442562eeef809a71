"""The interface of a predictor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import ClassVar, Literal

from lpp.data.records import Prompt, Query
from lpp.engine import Engine, Job, ModelSpec, Work
from lpp.scheduling import Forecast, Request
from lpp.settings import settings

# Receives training metrics as they come.
Log = Callable[[dict[str, float]], None]

_CHUNK = 1024  # prompts predicted at a time, ahead of a job


@settings
class Predictor(ABC):
    """A subclass's fields are its settings. It is bound to an engine, then fitted or loaded.

    target: what `Forecast.length` estimates, out of several responses to the same prompt.
    reader: the model that reads the prompts, when it is not the one that generates.
    """

    learns: ClassVar[bool] = True  # from recorded lengths
    reads_with_model: ClassVar[bool] = True

    target: Literal["max", "mean"] = "max"
    reader: str | None = None

    def bind(self, engine: Engine, limit: int) -> None:
        """`limit` is the most tokens that the responses in question may have."""
        if self.reader and self.reader != engine.model.name:
            engine = Engine(ModelSpec(name=self.reader), replace(engine.spec, kv_tokens=None))
        self.engine = engine
        self.limit = limit
        self.work = Work()  # of all its forward passes so far, for simulation to price
        self.train_s = 0.0

    def label(self, query: Query) -> float:
        return max(query.lengths) if self.target == "max" else fmean(query.lengths)

    def fit(self, queries: Sequence[Query], folder: Path, seed: int, log: Log) -> None:  # noqa: B027
        """Learn from `queries`, and leave the result in `folder` as safetensors and JSON."""

    def load(self, folder: Path) -> None:  # noqa: B027
        """Get ready to predict from what `fit` left."""

    @abstractmethod
    def predict(self, prompts: Sequence[Prompt]) -> list[Forecast]:
        """One forecast for each prompt, even an empty or overlong one."""

    def forecasting(
        self, job: Job, engine: Engine, pairs: Iterable[tuple[Prompt, Request]]
    ) -> Iterator[Request]:
        """Pass on the requests, which `job` will run on `engine`, with their forecasts."""
        source = iter(pairs)
        while chunk := list(islice(source, _CHUNK)):
            sound = [(prompt, request) for prompt, request in chunk if not request.error]
            forecasts = self.predict([prompt for prompt, _ in sound]) if sound else []
            for (_, request), forecast in zip(sound, forecasts, strict=True):
                request.forecast = forecast
            yield from (request for _, request in chunk)
