"""lpp as a peer, and the hardware's limit for the work that it did."""

import time
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from lpp.engine import Engine, answers, make_request
from lpp.experiments.peers.peer import Peer, Workload
from lpp.model.kernels import fast_kernels
from lpp.model.paged import PagedModel
from lpp.scheduling import Continuous, LengthAware, SamplingParams


class Ours(Peer):
    package: ClassVar[str] = "lpp"

    def load(self, workload: Workload) -> None:
        self._engine = Engine(self.model, self.engine)

    def answer(self, workload: Workload) -> list[list[int]]:
        policy = Continuous() if self.setting.get("policy") == "continuous" else LengthAware()
        self._core = self._engine.core(policy, "replay")
        params = SamplingParams(
            max_tokens=max(512, *workload.lengths), temperature=workload.temperature, seed=0
        )
        requests = [make_request(i, prompt, params) for i, prompt in enumerate(workload.prompts)]
        list(answers(self._core, requests, workload.lengths.__getitem__))
        return [request.response for request in requests]

    def facts(self) -> dict[str, Any]:
        """The limit is the matrix products at the best measured rate, and then the reads of the KV
        cache at the measured bandwidth. It charges nothing for reading weights in small batches."""
        runner, work = self._engine.runner, self._core.work
        facts = {"path": runner.path_name, "largest_batch": self._core.largest_batch}
        if not isinstance(runner.path, PagedModel):
            return facts
        device, dtype, config = runner.device, runner.model.dtype, runner.model.config
        kv_bytes = work.keys * runner.path.cache.token_bytes
        products = (
            runner.parameters * work.tokens + config.vocab_size * config.hidden_size * work.samples
        )
        del runner
        self._engine.unload()

        size = 8192 if device.type == "cuda" else 1536
        x, block = (
            torch.randn(size, size, device=device).to(dtype),
            torch.ones(1 << 27, device=device),
        )
        linear = fast_kernels(device).linear(x, None)
        rate = size**3 / _best_time(lambda: linear(x)[0, 0].item())
        bandwidth = block.nbytes / _best_time(lambda: block.sum().item())
        return facts | {"limit_s": products / rate + kv_bytes / bandwidth}


def _best_time(action: Callable[[], object]) -> float:
    times = []
    for _ in range(12):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return min(times)
