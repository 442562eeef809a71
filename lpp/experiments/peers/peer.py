"""What every engine is given, and the interface that it is timed through."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from lpp.atomic import staged
from lpp.engine import EngineSpec, ModelSpec
from lpp.model.hub import revision
from lpp.settings import cache_dir, digest


@dataclass(frozen=True)
class Workload:
    prompts: list[list[int]]
    lengths: list[int]  # tokens to generate for each, whatever the model says
    temperature: float

    def warm_up(self) -> "Workload":
        """Other prompts, so that the timed ones find nothing in a prefix cache."""
        prompts = [prompt[::-1][:32] for prompt in self.prompts[:4]]
        return Workload(prompts, [4] * len(prompts), self.temperature)


@dataclass
class Peer(ABC):
    """An engine at one setting. `model.dtype` is never `auto`, so all run at one precision."""

    package: ClassVar[str]

    model: ModelSpec
    engine: EngineSpec
    setting: dict[str, Any]

    @classmethod
    def installed(cls) -> bool:
        return find_spec(cls.package) is not None

    @property
    def eight_bits(self) -> bool:
        return self.model.quantization == "w8a8"

    def converted(self, form: str, write: Callable[[Path], None]) -> Path:
        """The model in the peer's own `form`, which is written once and then kept."""
        source = ModelSpec(name=self.model.name, random_config=self.model.random_config)
        path = cache_dir() / "peers" / f"{digest(source, revision(source))}.{form}"
        if not path.exists():
            with staged(path) as draft:
                write(draft)
        return path

    @abstractmethod
    def load(self, workload: Workload) -> None:
        """Everything that is not timed."""

    @abstractmethod
    def answer(self, workload: Workload) -> list[list[int]]:
        """Each prompt's response."""

    def facts(self) -> dict[str, Any]:
        """Whatever else its row should say about the run that has just ended."""
        return {"weights": self.model.dtype, "kv": self.model.dtype}
