"""A transformation of Llama-style models: merged projections and fused element-wise work."""

from typing import Any

import torch
from torch import Tensor, nn

from lpp.model.kernels.plain import Kernels
from lpp.model.paged import Attention
from lpp.model.positions import shared_context

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def can_fuse_config(config: Any) -> bool:
    return (
        config.model_type in FAMILIES
        and config.hidden_act == "silu"
        and not getattr(config, "quantization_config", None)
        and not shared_context(config)  # its longer requests need transformers' own layers
    )


def can_fuse(model: Any) -> bool:
    own = type(model).__module__.startswith("transformers.models.")
    return own and can_fuse_config(model.config) and not getattr(model, "is_quantized", False)


def fuse(model: Any, kernels: Kernels) -> None:
    """Replace the layers one by one, so that memory never holds two copies of the model."""
    layers = model.model.layers
    for i in range(len(layers)):
        layers[i] = FusedLayer(layers[i], kernels)
    model.lm_head = merged(kernels, model.lm_head)
    table = model.model.embed_tokens.weight
    model.model.embed_tokens = _Embedding(table, kernels.activations(table.dtype))


class _Embedding(nn.Embedding):
    """Every later layer, and the rotary embedding, follows the type that this gives."""

    def __init__(self, table: Tensor, dtype: torch.dtype) -> None:
        super().__init__(len(table), table.shape[1], _weight=table, _freeze=True)
        self._dtype = dtype

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).to(self._dtype)


def merged(kernels: Kernels, *linears: Any) -> nn.Module:
    def join(tensors: list[Tensor]) -> Tensor:
        return (torch.cat(tensors) if len(tensors) > 1 else tensors[0]).detach()

    bias = None if linears[0].bias is None else join([linear.bias for linear in linears])
    return kernels.linear(join([linear.weight for linear in linears]), bias)


def norm_terms(norm: Any, kernels: Kernels) -> tuple[Tensor, float]:
    weight = norm.weight.detach()
    return weight.to(kernels.activations(weight.dtype)), float(norm.variance_epsilon)


def window_of(attention: Any) -> int | None:
    config = attention.config
    shared = config.sliding_window if config.model_type == "mistral" else None
    return getattr(attention, "sliding_window", shared)


class FusedLayer(nn.Module):
    def __init__(self, layer: Any, kernels: Kernels) -> None:
        super().__init__()
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        self.kernels = kernels
        self.index: int = attention.layer_idx
        self.heads: int = config.num_attention_heads
        self.kv_heads: int = config.num_key_value_heads
        self.scale: float = attention.scaling
        self.window = window_of(attention)

        self.norms = [
            norm_terms(norm, kernels)
            for norm in (layer.input_layernorm, layer.post_attention_layernorm)
        ]
        self.head_norms = None
        if hasattr(attention, "q_norm"):
            self.head_norms = [norm_terms(n, kernels) for n in (attention.q_norm, attention.k_norm)]

        # Where each original projection's output now is, for adapters to add to.
        self.projections: dict[str, tuple[nn.Module, int]] = {}
        self.qkv = self._take(attention, "q_proj", "k_proj", "v_proj")
        self.out = self._take(attention, "o_proj")
        self.gate_up = self._take(mlp, "gate_proj", "up_proj")
        self.down = self._take(mlp, "down_proj")

    def _take(self, owner: Any, *names: str) -> nn.Module:
        whole, column = merged(self.kernels, *(getattr(owner, name) for name in names)), 0
        for name in names:
            self.projections[name] = whole, column
            column += getattr(owner, name).out_features
        return whole

    def forward(
        self,
        hidden: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        lpp: Attention,
        **_: Any,
    ) -> Tensor:
        kernels, x = self.kernels, hidden[0]
        rotated = self.heads + self.kv_heads
        qkv = self.qkv(kernels.rms_norm(x, *self.norms[0])).view(
            len(x), rotated + self.kv_heads, -1
        )
        if self.head_norms:
            kernels.norm_heads(qkv[:, : self.heads], *self.head_norms[0])
            kernels.norm_heads(qkv[:, self.heads : rotated], *self.head_norms[1])
        cos, sin = position_embeddings
        kernels.rotate(qkv, rotated, cos[0], sin[0])
        attended = lpp(self.index, qkv, self.kv_heads, self.scale, self.window)
        x = self.out(attended.flatten(1), x)
        gate_up = self.gate_up(kernels.rms_norm(x, *self.norms[1]))
        return self.down(kernels.swiglu(gate_up), x)[None]
