"""A loaded model with its memory budget."""

import gc
from dataclasses import replace
from functools import cached_property, partial

import torch

from lpp.engine.capacity import Capacity
from lpp.engine.executor import Executor, Sampler, plainly
from lpp.engine.spec import HELPER_KV_TOKENS, EngineSpec
from lpp.engine.states import decoder_layers
from lpp.model.budget import UNPAGED, plan
from lpp.model.device import current, dtype_name, pick_device
from lpp.model.loading import load_model
from lpp.model.paged import PagedModel
from lpp.model.paths import ModelPath, choose_path, w8a8_path
from lpp.model.positions import context, shared_context
from lpp.model.precision import for_generating
from lpp.model.spec import ModelSpec
from lpp.model.threads import release_threads


class Runner:
    def __init__(self, model: ModelSpec, spec: EngineSpec) -> None:
        self.device = pick_device(spec.device)
        load = partial(load_model, for_generating(model, spec.device), self.device)
        self._w8a8 = model.quantization == "w8a8"
        with current(self.device):
            self.path_name, self.path = w8a8_path(load()) if self._w8a8 else choose_path(load)
        self.model = self.path.model
        eos = self.model.generation_config.eos_token_id
        self.eos: set[int] = set(eos if isinstance(eos, list) else [eos]) - {None}

        self.vocab_size: int = self.model.get_input_embeddings().num_embeddings
        config, path = self.model.config.get_text_config(), self.path
        budget = (
            plan(self.model, path.cache.token_bytes) if isinstance(path, PagedModel) else UNPAGED
        )
        self.capacity = spec.applied_to(
            Capacity(
                budget.kv_tokens,
                budget.limits,
                budget.idle_tokens,
                context=context(config),
                vocab_size=self.vocab_size,
                shared_context=shared_context(config),
                scores_prompts=isinstance(path, PagedModel),
            )
        )
        self._side_tokens = min(budget.side_tokens, max(HELPER_KV_TOKENS, self.capacity.kv_tokens))
        if isinstance(path, PagedModel):
            with current(self.device):
                path.resize(self.capacity.kv_tokens)
                path.prepare(self.capacity.limits.tokens)
        self._attention = getattr(path, "own_attention", None)
        self._executor = Executor(path, self._attention, self.capacity)
        release_threads()  # another thread may be the one that steps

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
        return "w8a8" if self._w8a8 else dtype_name(self.model.dtype)

    def executor(self, sampler: Sampler = plainly) -> Executor:
        """On the main KV cache, which has room for one core's blocks. The earlier one is closed."""
        self._executor.close()
        self._executor = Executor(self.path, self._attention, self.capacity, sampler)
        return self._executor

    def side_executor(self) -> Executor:
        """On a small cache of its own, and with no CUDA graph, so that hooks are called."""
        path: ModelPath
        if isinstance(self.path, PagedModel):
            path = PagedModel(self.model, self.path.cache.kernels, self._side_tokens)
        else:
            path = type(self.path)(self.model)  # type: ignore[call-arg]
        return Executor(path, self._attention, replace(self.capacity, kv_tokens=self._side_tokens))

    def close(self) -> None:
        self._executor.close()
        del self.path, self.model
        gc.collect()
        torch.cuda.empty_cache()
