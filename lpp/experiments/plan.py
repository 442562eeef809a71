"""All that a run will need, gathered before it does any work."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lpp.data.records import Query
from lpp.engine import ModelSpec
from lpp.engine.spec import BackendName
from lpp.experiments.run import Run
from lpp.perception import Predictor
from lpp.settings import digest


class Plan:
    """An experiment says what it will do, and from that follow the config keys that it reads."""

    def __init__(self, run: Run) -> None:
        self.run, self.config = run, run.config
        # Whether each key is read. The longest one that begins a setting's key speaks for it.
        self.reads = dict.fromkeys(("out", "rerun", "wandb", "policy_name", "experiment"), True)
        self.models: dict[str, ModelSpec] = {}  # that will run here
        self.labelled: list[Query] = []
        self.afresh: list[Query] = []
        self.predictors: dict[str, Predictor] = {}
        # By backend and number of prompts, a digest of each row and repeat that is scheduled.
        self.rows: dict[tuple[BackendName, int], set[str]] = defaultdict(set)
        self.other: list[str] = []  # the rest of its work, in words
        self._configured = {"predictor": self.config.predictor}
        self._configured |= _predictors(vars(self.config.experiment), "experiment")
        self.read(*self._configured, only_if=False)

    def read(self, *keys: str, only_if: object = True) -> None:
        """Without `only_if`, the keys are not read, though the group around them may be."""
        for key in keys:
            self.reads[key] = self.reads.get(key, False) or bool(only_if)

    def read_prompts(self) -> None:
        data = self.config.data
        self.read("data", "max_tokens", "scale.name", "scale.sample_limit")
        self.read("data.name", only_if=not data.is_users)
        self.read("data.column", only_if=data.is_users)
        self.read("data.hub", "data.split", only_if=data.hub and not data.path)
        self.read("data.train_limit", "data.proxy", only_if=False)
        if not data.answered_by:
            self.read("model.name")  # whose lengths they are

    def label(self, queries: Sequence[Query]) -> None:
        """Stage 1, for those that come with no lengths."""
        self.read_prompts()
        if missing := [query for query in queries if not query.lengths]:
            self.labelled += missing
            self._read_model()
            self.read("sample_seed", "use_shipped", "replicas")

    def label_afresh(self, queries: Sequence[Query]) -> None:
        """Stage 1 on this machine, whatever is recorded or shipped."""
        self.afresh += [Query(query.prompt) for query in queries]
        self.read("replicas")

    def load(self, model: ModelSpec) -> None:
        self.models[model.name] = model
        self.read("engine.device")
        if model is self.config.model:
            self._read_model()

    def predict(self, predictor: Predictor) -> None:
        """Stage 2, unless it is done, and the predictor's passes."""
        for key, configured in self._configured.items():
            if replace(predictor, reader=None) == replace(configured, reader=None):
                self.read(key)
                self.read(f"{key}.reader", only_if=predictor.reads_with_model)
        if (key := digest(predictor)) in self.predictors:
            return
        self.predictors[key] = predictor
        if predictor.learns and not predictor.saved:
            self.label(self.run.data.train)
            self.read("data.train_limit", "use_shipped")
            self.read("seed", only_if=self.run.seeds_training)
        if reader := self.run.predictors.reader(predictor):
            self.load(reader)
            self.read("data.proxy", only_if=reader.name == self.config.data.proxy)
        self.read("engine.device", only_if=self.run.predictors.has_own_weights(predictor))

    def _read_model(self) -> None:
        self.read("model", "model.name", "scale.name", "engine", "engine.device")
        self.read("engine.cost", only_if=False)


def _predictors(node: Any, key: str) -> dict[str, Predictor]:
    """Those among a config's settings, by their keys."""
    if not isinstance(node, dict):
        return {key: node} if isinstance(node, Predictor) else {}
    return {
        k: p for name, item in node.items() for k, p in _predictors(item, f"{key}.{name}").items()
    }
