"""A transformers model on packed tokens, with our attention over a paged KV cache."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from lpp.model.batch import LAST, Batch, index_lists
from lpp.model.kernels.plain import Kernels, LayerCache
from lpp.scheduling import Step
from lpp.scheduling.blocks import BLOCK_SIZE


class KVCache:
    """Each layer's pool is shaped after the first keys that it is given."""

    def __init__(self, kernels: Kernels, tokens: int) -> None:
        self.kernels = kernels
        self.scratch = tokens // BLOCK_SIZE  # one block past the pool's, for padding rows
        self.layers: dict[int, LayerCache] = {}

    def layer(self, index: int, heads: int, like: Tensor) -> LayerCache:
        if index not in self.layers:
            self.layers[index] = self.kernels.cache(self.scratch + 1, heads, like)
        return self.layers[index]

    @property
    def token_bytes(self) -> int:
        return sum(2 * layer.keys[0, 0].nbytes for layer in self.layers.values())


@dataclass
class Attention:
    """One step's attention. It reaches each layer as the keyword argument `lpp`."""

    cache: KVCache
    batch: Batch

    def __call__(
        self, layer: int, qkv: Tensor, kv_heads: int, scale: float, window: int | None
    ) -> Tensor:
        pool = self.cache.layer(layer, kv_heads, qkv)
        return self.cache.kernels.attend(qkv, pool, self.batch, scale, window or 0)


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, *,
    lpp: Attention, scaling: float | None = None, sliding_window: int | None = None, **options: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    # The check at load is too short to notice these, so they are refused by name.
    if any(options.get(name) is not None for name in ("softcap", "s_aux")):
        raise NotImplementedError("its attention has a soft cap or sinks")
    if (sliding_window or None) != _configured_window(module.config, module.layer_idx):
        raise NotImplementedError("its sliding window exists only in the mask")
    qkv = torch.cat([x[0].transpose(0, 1) for x in (q, k, v)], dim=1).contiguous()
    scale = q.shape[-1] ** -0.5 if scaling is None else float(scaling)
    return lpp(module.layer_idx, qkv, k.shape[1], scale, sliding_window)[None], None


def _configured_window(config: Any, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    sliding = not kinds or kinds[layer] == "sliding_attention"
    return (getattr(config, "sliding_window", None) or None) if sliding else None


AttentionInterface.register("lpp", _attention)


class PagedModel:
    def __init__(self, model: Any, kernels: Kernels, kv_tokens: int) -> None:
        config = model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        if not model.is_backend_compatible() or kinds - {"full_attention", "sliding_attention"}:
            raise NotImplementedError("it has layers that our attention cannot stand in for")
        self.own_attention: str = model.config._attn_implementation
        model.set_attn_implementation("lpp")
        self.model = model
        self.device: torch.device = model.device
        self.cache = KVCache(kernels, kv_tokens)
        heads = config.num_attention_heads
        self._group: int = heads // (getattr(config, "num_key_value_heads", None) or heads)
        self._tile = kernels.tile(self._group)

    def resize(self, kv_tokens: int) -> None:
        self.cache = KVCache(self.cache.kernels, kv_tokens)

    def prepare(self, tokens: int) -> None:
        """Do now what would otherwise stall the first steps of up to so many tokens."""

    def __call__(self, step: Step) -> Tensor:
        """Logits for the step's sampled requests, and then for its scored positions."""
        self.cache.kernels.before_step()
        fields = index_lists(step, self._tile)
        if fields[LAST]:
            return self.forward(Batch.joined(fields, self.device))
        fields[LAST].append(0)  # not every kernel takes an empty tensor
        return self.forward(Batch.joined(fields, self.device))[:0]

    def forward(self, batch: Batch) -> Tensor:
        return self.model(
            input_ids=batch.tokens[None],
            position_ids=batch.positions[None],
            use_cache=False,
            logits_to_keep=batch.last,
            lpp=Attention(self.cache, batch),
        ).logits[0]
