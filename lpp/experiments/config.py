"""The schema of `conf/`. A whole config is checked before any model loads."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from hydra.utils import get_class
from pydantic import BeforeValidator, FilePath, NonNegativeInt, TypeAdapter, ValidationError

from lpp.data.datasets import VICUNA, Data, DataSpec
from lpp.engine import EngineSpec, ModelSpec
from lpp.engine.spec import BackendName
from lpp.errors import UserError, describe
from lpp.model.precision import resolved
from lpp.perception import Predictor
from lpp.reporting.tracking import WandbSpec
from lpp.scheduling import Order, Policy
from lpp.settings import Count, NonNegative, Positive, settings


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
    if "order" in fields:
        fields["order"] = _build(fields["order"])
    return kind(**fields)


# In a config, the class named by `_target_`, made from the other keys.
Built = BeforeValidator(_build)
AnyPredictor = Annotated[Predictor, Built]
AnyOrder = Annotated[Order, Built]
AnyPolicy = Annotated[Policy, Built]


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
    experiment: Annotated[Any, Built]  # an `Experiment`, which itself needs this module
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
    order: AnyOrder | None = None

    def __post_init__(self) -> None:
        if self.data.answered_by and (self.max_tokens or 0) > (limit := Data(self.data).limit()):
            raise ValueError(f"max_tokens: the recorded lengths end at {limit}")
        name = self.model.name
        if (name.startswith((".", "/", "~")) or name.count("/") > 1) and not self.model.is_folder:
            raise ValueError(f"model.name: there is no folder {name}")

    @property
    def simulates_vicuna(self) -> bool:
        """Such a run must work on any machine, so it never loads the model."""
        return self.backend == "simulate" and self.model.name == VICUNA


def check(config: dict[str, Any]) -> Config:
    try:
        checked = TypeAdapter(Config).validate_python(config)
    except ValidationError as error:
        raise UserError(describe(error)) from error
    if checked.simulates_vicuna:
        return checked
    return replace(checked, model=resolved(checked.model, checked.engine.device))
