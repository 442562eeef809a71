"""lpp as a peer."""

from typing import Any, ClassVar

from lpp.engine import Engine, Work, answers, make_request
from lpp.engine.backends import Backend, Watcher
from lpp.experiments.peers.limit import limit_s
from lpp.experiments.peers.peer import Peer, Workload
from lpp.model.paged import PagedModel
from lpp.scheduling import Continuous, LengthAware, SamplingParams, Step


class _Steps(Watcher):
    def __init__(self, works: list[Work], backend: Backend) -> None:
        super().__init__(backend)
        self._works = works

    def run(self, step: Step, until: float) -> tuple[list[int], Work]:
        tokens, work = self.backend.run(step, until)
        self._works.append(work)
        return tokens, work


class Ours(Peer):
    package: ClassVar[str] = "lpp"

    def load(self, workload: Workload) -> None:
        self._engine = Engine(self.model, self.engine)

    def answer(self, workload: Workload) -> list[list[int]]:
        policy = Continuous() if self.setting.get("policy") == "continuous" else LengthAware()
        self._steps: list[Work] = []
        self._core = self._engine.core(policy, "replay", watch=lambda b: _Steps(self._steps, b))
        params = SamplingParams(
            max_tokens=max(512, *workload.lengths), temperature=workload.temperature, seed=0
        )
        requests = [make_request(i, prompt, params) for i, prompt in enumerate(workload.prompts)]
        list(answers(self._core, requests, workload.lengths.__getitem__))
        return [request.response for request in requests]

    def facts(self) -> dict[str, Any]:
        runner = self._engine.runner
        facts = {"path": runner.path_name, "largest_batch": self._core.largest_batch}
        facts |= super().facts() | {"weights": runner.dtype_name}
        if isinstance(runner.path, PagedModel):
            facts["limit_s"] = limit_s(self._engine, self._steps)
        return facts
