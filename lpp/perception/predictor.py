"""The interface of a predictor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import ClassVar, Literal, Self

from lpp.data.records import Prompt, Query
from lpp.engine import Engine, ModelSpec, Work
from lpp.engine.backends import Backend
from lpp.scheduling import Forecast
from lpp.settings import settings

# Receives training metrics as they come.
Log = Callable[[dict[str, float]], None]


@settings
class Predictor(ABC):
    """A subclass's fields are its settings. It is bound to an engine, then fitted or loaded.

    target: what `Forecast.length` estimates, out of several responses to the same prompt.
    reader: the model that reads the prompts, when it is not the one that generates.
    saved: for experiments, a folder in which it is already trained.
    """

    learns: ClassVar[bool] = True  # from recorded lengths
    reads_with_model: ClassVar[bool] = True
    # Settings that only choose how a trained predictor is read, so that one training serves all.
    read_out_by: ClassVar[tuple[str, ...]] = ()

    target: Literal["max", "mean"] = "max"
    reader: str | None = None
    saved: Path | None = None

    @property
    def name(self) -> str:
        """Its module's name, which is also its config's."""
        return type(self).__module__.rpartition(".")[2]

    def reader_spec(self, model: ModelSpec) -> ModelSpec:
        return model if self.reader in (None, model.name) else ModelSpec(name=str(self.reader))

    def has_own_weights(self, model: ModelSpec) -> bool:
        """Whether it puts a network on the device beside `model`."""
        return self.reads_with_model and self.reader_spec(model) is not model

    def as_trained(self) -> Self:
        """With the settings that training ignores at their defaults."""
        defaults = {name: getattr(type(self), name) for name in self.read_out_by}
        return replace(self, saved=None, **defaults)

    def can_vary(self, name: str) -> bool:
        """Whether another value of setting `name` can be had."""
        return hasattr(self, name) and (not self.saved or name in self.read_out_by)

    def bind(self, engine: Engine, limit: int) -> None:
        """`limit` is the most tokens that the responses in question may have."""
        reader = self.reader_spec(engine.model)
        self.engine = engine if reader is engine.model else Engine(reader, engine.spec.for_helper())
        self.limit = limit
        self.work = Work()  # of all its forward passes so far, for simulation to price
        self.train_s = 0.0

    def label(self, query: Query) -> float:
        return max(query.lengths) if self.target == "max" else fmean(query.lengths)

    def from_shares(self, shares: Iterable[float]) -> list[Forecast]:
        """Forecasts from a regression's output, which is a share of the limit."""
        return [Forecast(round(min(self.limit, max(1, share * self.limit)))) for share in shares]

    def warm_up(self) -> None:
        """Load and compile whatever predicting needs, so that a timing leaves it out."""
        self.predict(["Hello"])

    def fit(self, queries: Sequence[Query], folder: Path, seed: int, log: Log) -> None:  # noqa: B027
        """Learn from `queries`, and leave the result in `folder` as safetensors and JSON."""

    def load(self, folder: Path) -> None:  # noqa: B027
        """Get ready to predict from what `fit` left."""

    @abstractmethod
    def predict(self, prompts: Sequence[Prompt]) -> list[Forecast]:
        """One forecast for each prompt, even an empty or overlong one."""

    def predict_each(self, prompts: Sequence[Prompt]) -> Sequence[Forecast | Exception]:
        """Like `predict`, but a prompt that it fails on gets the error, and stops no other."""
        try:
            return self.predict(prompts) if prompts else []
        except Exception as error:
            if (half := len(prompts) // 2) == 0:
                return [error]
            return [*self.predict_each(prompts[:half]), *self.predict_each(prompts[half:])]

    def parameters(self) -> int | None:
        """In the network that its `work` goes through."""
        return self.engine.runner.parameters if self.reads_with_model and self.work.tokens else None

    def tail_read(self, engine: Engine) -> int:
        """How many last tokens of `engine`'s own prefills it can read; 0 if it needs a pass."""
        return 0

    def prefill_reader(self, backend: Backend, timed: Callable[[float], None]) -> Backend:
        """With a `tail_read`: a backend that forecasts as prefills end, and reports its seconds."""
        raise NotImplementedError
