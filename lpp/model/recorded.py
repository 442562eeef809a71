"""A fused model on a CPU, whose layers are recorded once and then run with no Python between."""

from typing import Any

import torch
from torch import Tensor

from lpp.model.batch import LAST, POSITIONS, TOKENS, Batch
from lpp.model.fused import norm_terms
from lpp.model.kernels.cpu import attention
from lpp.model.kernels.cpu.kernels import CpuKernels
from lpp.model.paged import Attention, PagedModel
from lpp.model.torch_private import has_hooks

_LEAST = 1024  # rows or positions to make room for; memory is taken only as it is used


def _room(count: int, least: int) -> int:
    return max(least, 1 << (count - 1).bit_length())


class RecordedModel(PagedModel):
    def __init__(self, model: Any, kernels: CpuKernels, kv_tokens: int) -> None:
        super().__init__(model, kernels, kv_tokens)
        self._kernels, self._decoder = kernels, model.model
        self._modules = list(self._decoder.layers)
        self.resize(kv_tokens)

    def resize(self, kv_tokens: int) -> None:
        super().resize(kv_tokens)
        self._rows = self._positions = self._sampled = 0  # what the recordings have room for

    def forward(self, batch: Batch) -> Tensor:
        """The logits last until the next step."""
        if has_hooks(self._modules):
            return super().forward(batch)
        rows, sampled = batch.count(TOKENS), batch.count(LAST)
        if rows > self._rows or batch.longest > self._positions:
            positions = _room(batch.longest, max(_LEAST, self._positions))
            self._record_layers(batch, _room(rows, max(_LEAST, self._rows)), positions)
        if sampled > self._sampled:
            self._record_head(_room(sampled, 16))
        self._kernels.bind(batch)
        self._layers.run(rows, attention.scratch(batch.longest, self._head_size))
        self._head.run(sampled)
        return self._logits[:sampled]

    def _record_layers(self, batch: Batch, rows: int, positions: int) -> None:
        self._rows = self._sampled = 0  # so that a recording which fails is never run
        kernels, step = self._kernels, Attention(self.cache, batch)
        tables = self._decoder.rotary_emb(torch.empty(0), torch.arange(positions)[None])
        self._head_size = tables[0].shape[2]
        with kernels.launch.recording() as self._layers:
            self._hidden = kernels.gather(self._decoder.embed_tokens.weight, TOKENS, rows)
            angles = [kernels.gather(t[0].contiguous(), POSITIONS, rows)[None] for t in tables]
            for layer in self._modules:
                with kernels.launch.temporaries():  # it updates the hidden states in place
                    layer(self._hidden[None], position_embeddings=angles, lpp=step)
        self._rows, self._positions = rows, positions

    def _record_head(self, rows: int) -> None:
        self._sampled = 0
        kernels, norm = self._kernels, norm_terms(self._decoder.norm, self._kernels)
        with kernels.launch.recording() as self._head:
            last = kernels.gather(self._hidden, LAST, rows)
            self._logits = self.model.lm_head(kernels.rms_norm(last, *norm))
        self._sampled = rows
