"""The schema of `conf/`. A whole config is checked before any model loads."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from hydra.utils import get_class
from pydantic import BeforeValidator, FilePath, NonNegativeInt, TypeAdapter, ValidationError

from lpp.data.datasets import VICUNA, VICUNA_LIMIT, DataSpec
from lpp.engine import EngineSpec, ModelSpec
from lpp.engine.spec import BackendName
from lpp.errors import UserError, describe
from lpp.perception import Predictor
from lpp.reporting.tracking import WandbSpec
from lpp.scheduling import Policy
from lpp.settings import Count, NonNegative, Positive, settings

if TYPE_CHECKING:
    from lpp.experiments.plan import Plan
    from lpp.experiments.run import Run


def _build(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    fields = dict(node)
    if not isinstance(target := fields.pop("_target_", None), str):
        raise ValueError("none is chosen, so its settings have no class to go to")
    try:
        kind = get_class(target)
    except (ImportError, TypeError, ValueError) as error:
        raise ValueError(f"_target_ {target} names no class") from error
    return kind(**fields)


# In a config, the class named by `_target_`, made from the other keys.
Built = BeforeValidator(_build)
AnyPredictor = Annotated[Predictor, Built]
AnyPolicy = Annotated[Policy, Built]


class Experiment(ABC):
    """A subclass's fields are its settings, under the key `experiment`."""

    @abstractmethod
    def plan(self, plan: "Plan") -> None:
        """Tell `plan` all that `run` will need, without doing any of it."""

    @abstractmethod
    def run(self, run: "Run") -> None:
        """Measure, and hand the rows to `run.report`."""


@settings
class Timed(Experiment):
    repeats: Count = 1  # of each timing


@settings
class Scale:
    """Sizes that other config groups refer to."""

    name: str
    sample_limit: Count
    live_limit: Count | None  # prompts in a row that needs real forward passes
    simulate_sweeps: bool
    epochs: Count
    batch_size: Count
    learning_rate: Positive
    lora_learning_rate: Positive = 1.5e-3
    fetch_wild: bool = True  # for `+exp=paper`, which otherwise uses it only if it is at hand


@settings
class Config:
    model: ModelSpec
    engine: EngineSpec
    data: DataSpec
    predictor: AnyPredictor
    policy: AnyPolicy
    policy_name: str
    scale: Scale
    wandb: WandbSpec
    experiment: Annotated[Experiment, Built] | None
    backend: BackendName | None
    trace: FilePath | None
    replicas: Count
    max_tokens: Count | None
    temperature: NonNegative
    seed: NonNegativeInt
    sample_seed: NonNegativeInt
    out: Path
    use_shipped: bool
    rerun: bool

    def __post_init__(self) -> None:
        if self.data.is_paper and (self.max_tokens or 0) > VICUNA_LIMIT:
            raise ValueError(f"max_tokens: the recorded Vicuna lengths end at {VICUNA_LIMIT}")
        name = self.model.name
        if (name.startswith((".", "/", "~")) or name.count("/") > 1) and not self.model.is_folder:
            raise ValueError(f"model.name: there is no folder {name}")

    @property
    def simulates_vicuna(self) -> bool:
        """Such a run must work on any machine, so it never loads the model."""
        return self.backend == "simulate" and self.model.name == VICUNA


def check(config: dict[str, Any]) -> Config:
    try:
        return TypeAdapter(Config).validate_python(config)
    except ValidationError as error:
        raise UserError(describe(error)) from error
