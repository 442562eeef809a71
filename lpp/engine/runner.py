"""A loaded model with its memory budget: a step in, tokens out."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch

from lpp.engine.budget import UNPAGED, plan
from lpp.engine.device import current, dtype_name, pick_device
from lpp.engine.job import Memory
from lpp.engine.loading import load_model
from lpp.engine.padded import PaddedModel, UnpaddedModel
from lpp.engine.paged import PagedModel
from lpp.engine.paths import choose_path
from lpp.engine.positions import context, shared_context
from lpp.engine.sampler import sample
from lpp.engine.spec import HELPER_KV_TOKENS, EngineSpec, ModelSpec
from lpp.engine.states import decoder_layers
from lpp.scheduling import Request, Step


class Runner:
    def __init__(self, model: ModelSpec, spec: EngineSpec) -> None:
        self.device = pick_device(spec.device)
        with current(self.device):
            self.path_name, self.path = choose_path(lambda: load_model(model, self.device))
        self.model = self.path.model
        self.vocab_size: int = self.model.get_input_embeddings().num_embeddings
        config = self.model.config.get_text_config()
        self.context, self.shared_context = context(config), shared_context(config)
        self._alone = UnpaddedModel(self.model, getattr(self.path, "own_attention", None))
        eos = self.model.generation_config.eos_token_id
        self.eos: set[int] = set(eos if isinstance(eos, list) else [eos]) - {None}

        budget = UNPAGED
        if isinstance(self.path, PagedModel):
            budget = plan(self.model, self.path.cache.token_bytes)
            with current(self.device):
                self.path.resize(spec.kv_tokens or budget.kv_tokens)
                self.path.prepare(spec.max_rows or budget.limits.rows)
        self.limits, self.memory = budget.limits, Memory(spec.kv_tokens or budget.kv_tokens)
        self._aside_tokens = min(budget.aside_tokens, max(HELPER_KV_TOKENS, self.memory.tokens))

    @cached_property
    def parameters(self) -> int:
        """Those that every token goes through: all but the embeddings and the output head."""
        with torch.device("meta"):  # the loaded ones may be packed or quantized
            return sum(
                p.numel() for p in decoder_layers(type(self.model)(self.model.config)).parameters()
            )

    @property
    def paged(self) -> bool:
        return isinstance(self.path, PagedModel)

    @property
    def dtype_name(self) -> str:
        return dtype_name(self.model.dtype)

    def forward(self, step: Step) -> list[int]:
        with self._computing():
            return sample(self._step(step), step.sampled())

    def logits(self, step: Step, tokens: list[int]) -> torch.Tensor:
        """Of `tokens` alone, for each of the step's sampled requests."""
        with self._computing():
            logits = self._step(step)
            return logits[:, tokens].float().cpu() if len(logits) else logits

    def _step(self, step: Step) -> torch.Tensor:
        """Logits for the step's sampled requests."""
        if not self.shared_context:
            return self.path(step)
        shared, alone, rows = Step(copies=step.copies), Step(), dict[Request, torch.Tensor]()
        for request, count in zip(step.requests, step.counts, strict=True):
            (alone if request.alone else shared).add(request, count)
        for path, part in ((self.path, shared), (self._alone, alone)):
            if part.requests:
                rows |= zip(part.sampled(), path(part), strict=True)
        return torch.stack([rows[r] for r in step.sampled()]) if rows else torch.empty(0)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        try:
            with torch.inference_mode(), current(self.device):
                yield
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
        self.memory = Memory(self._aside_tokens)
        if isinstance(self.path, PagedModel):
            self.path = PagedModel(self.model, self.path.cache.kernels, self._aside_tokens)
        elif isinstance(self.path, PaddedModel | UnpaddedModel):
            self.path = type(self.path)(self.model)
        try:
            yield
        finally:
            self.path, self.memory = main

    def close(self) -> None:
        del self.path, self.model, self._alone
        gc.collect()
        torch.cuda.empty_cache()
