"""Computes steps on one KV cache: a step in, tokens out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from lpp.engine.capacity import Capacity
from lpp.engine.sampler import sample
from lpp.model.device import current
from lpp.model.free_cores import FreeCores
from lpp.model.padded import UnpaddedModel
from lpp.model.paths import ModelPath
from lpp.scheduling import Request, Step

# Gives a token for each of the step's sampled requests, and may change the logits.
Sampler = Callable[[torch.Tensor, Step], list[int]]


def plainly(logits: torch.Tensor, step: Step) -> list[int]:
    return sample(logits, step.sampled())


class Executor:
    def __init__(
        self, path: ModelPath, attention: str | None, capacity: Capacity, sampler: Sampler = plainly
    ) -> None:
        """`attention` is the model's own, if it now has ours."""
        self.capacity, self._device, self._sampler = capacity, path.model.device, sampler
        self._cores: Callable[[], Any] = (
            FreeCores().only if self._device.type == "cpu" else nullcontext
        )
        self._paths: list[ModelPath] = [path, UnpaddedModel(path.model, attention)]

    def forward(self, step: Step) -> list[int]:
        with self._computing():
            return self._sampler(self._step(step), step)

    def logits(self, step: Step, tokens: list[int]) -> torch.Tensor:
        """Of `tokens` alone, for each of the step's sampled requests."""
        with self._computing():
            logits = self._step(step)
            return logits[:, tokens].float().cpu() if len(logits) else logits

    def close(self) -> None:
        self._paths = []

    def _step(self, step: Step) -> torch.Tensor:
        """Logits for the step's sampled requests, and then for its scored positions."""
        if not self._paths:
            raise RuntimeError("this core's model was unloaded, or a later core has its KV cache")
        if not self.capacity.shared_context:
            return self._paths[0](step)
        shared, alone, rows = Step(copies=step.copies), Step(), dict[Request, torch.Tensor]()
        for request, count in zip(step.requests, step.counts, strict=True):
            (alone if request.alone else shared).add(request, count)
        scored: list[torch.Tensor] = []
        for path, part in zip(self._paths, (shared, alone), strict=True):
            if part.requests:
                sampled, logits = part.sampled(), path(part)
                rows |= zip(sampled, logits[: len(sampled)], strict=True)
                scored += logits[len(sampled) :].unbind()
        joined = [*(rows[request] for request in step.sampled()), *scored]
        return torch.stack(joined) if joined else torch.empty(0)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        try:
            with torch.inference_mode(), current(self._device), self._cores():
                yield
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                raise MemoryError(str(error)) from None
            raise
