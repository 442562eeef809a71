"""A loaded model with its memory budget: a step in, tokens out."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import psutil
import torch

from lpp.engine.job import Memory
from lpp.engine.loading import load_model, pick_device
from lpp.engine.padded import PaddedModel
from lpp.engine.paged import PagedModel
from lpp.engine.paths import choose_path
from lpp.engine.sampler import sample
from lpp.engine.spec import EngineSpec, ModelSpec
from lpp.scheduling import Limits, Step

_UNPAGED_KV_TOKENS = 1 << 17
_ASIDE_KV_TOKENS = 8192


class Runner:
    def __init__(self, model: ModelSpec, spec: EngineSpec) -> None:
        self.device = pick_device(spec.device)
        with self._on_device():
            self.path_name, self.path = choose_path(lambda: load_model(model, self.device))
        self.model = self.path.model
        self.vocab_size: int = self.model.get_input_embeddings().num_embeddings
        self.context = _context(self.model.config.get_text_config())
        eos = self.model.generation_config.eos_token_id
        self.eos: set[int] = set(eos if isinstance(eos, list) else [eos]) - {None}  # type: ignore[arg-type]

        if isinstance(self.path, PagedModel):
            self.limits = Limits(512, 8192) if self.device.type == "cuda" else Limits(256, 1024)
            self.memory = Memory(spec.kv_tokens or self._kv_bytes() // self.path.cache.token_bytes)
            self.path.resize(self.memory.tokens)
        else:
            self.limits = Limits(32, _UNPAGED_KV_TOKENS)
            self.memory = Memory(spec.kv_tokens or _UNPAGED_KV_TOKENS)

    @property
    def paged(self) -> bool:
        return isinstance(self.path, PagedModel)

    @torch.inference_mode()
    def forward(self, step: Step) -> list[int]:
        try:
            with self._on_device():
                return sample(self.path(step), step.sampled())
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                raise MemoryError(str(error)) from None
            raise

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Run jobs on the same weights but in a small cache of their own, and with no CUDA graph.

        Predictors work here, so that their hooks are called and a suspended job keeps its KV.
        """
        main = self.path, self.memory
        self.memory = Memory(_ASIDE_KV_TOKENS)
        if isinstance(self.path, PagedModel):
            self.path = PagedModel(self.model, self.path.cache.kernels, _ASIDE_KV_TOKENS)
        elif isinstance(self.path, PaddedModel):
            self.path = PaddedModel(self.model)
        try:
            yield
        finally:
            self.path, self.memory = main

    def close(self) -> None:
        del self.path, self.model
        gc.collect()
        torch.cuda.empty_cache()

    def _on_device(self) -> Any:
        """Triton and CUDA graphs work on the current device, whichever the tensors are on."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def _kv_bytes(self) -> int:
        if self.device.type == "cpu":
            return psutil.virtual_memory().available // 2
        gc.collect()
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(self.device)
        return int(0.85 * free)  # the rest is for activations, logits and graphs


def _context(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this, it rescales the whole batch, and an answer would depend on its batch mates.
        return rope["original_max_position_embeddings"]
    return getattr(config, "max_position_embeddings", None)
