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


class Executor:
    def __init__(self, path: ModelPath, attention: str | None, capacity: Capacity) -> None:
        """`attention` is the model's own, if it now has ours."""
        self.capacity, self._device = capacity, path.model.device
        self._cores: Callable[[], Any] = (
            FreeCores().only if self._device.type == "cpu" else nullcontext
        )
        self._paths: list[ModelPath] = [path, UnpaddedModel(path.model, attention)]

    def forward(self, step: Step) -> list[int]:
        with self._computing():
            return sample(self._step(step), step.sampled())

    def logits(self, step: Step, tokens: list[int]) -> torch.Tensor:
        """Of `tokens` alone, for each of the step's sampled requests."""
        with self._computing():
            logits = self._step(step)
            return logits[:, tokens].float().cpu() if len(logits) else logits

    def close(self) -> None:
        self._paths = []

    def _step(self, step: Step) -> torch.Tensor:
        """Logits for the step's sampled requests."""
        if not self._paths:
            raise RuntimeError("this core's model was unloaded, or a later core has its KV cache")
        if not self.capacity.shared_context:
            return self._paths[0](step)
        shared, alone, rows = Step(copies=step.copies), Step(), dict[Request, torch.Tensor]()
        for request, count in zip(step.requests, step.counts, strict=True):
            (alone if request.alone else shared).add(request, count)
        for path, part in zip(self._paths, (shared, alone), strict=True):
            if part.requests:
                rows |= zip(part.sampled(), path(part), strict=True)
        return torch.stack([rows[r] for r in step.sampled()]) if rows else torch.empty(0)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        try:
            with torch.inference_mode(), current(self._device), self._cores():
                yield
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                raise MemoryError(str(error)) from None
            raise
