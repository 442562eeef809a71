"""A transformation of Llama-style models: merged projections and fused element-wise work."""

from typing import Any

import torch
from torch import Tensor, nn

from lpp.model.kernels.plain import Kernels
from lpp.model.paged import Attention
from lpp.model.positions import shared_context

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def can_fuse(model: Any) -> bool:
    config = model.config
    return (
        config.model_type in FAMILIES
        and type(model).__module__.startswith("transformers.models.")
        and config.hidden_act == "silu"
        and not getattr(model, "is_quantized", False)
        and not shared_context(config)  # its longer requests need transformers' own layers
    )


def fuse(model: Any, kernels: Kernels) -> None:
    """Replace the layers one by one, so that memory never holds two copies of the model."""
    layers = model.model.layers
    for i in range(len(layers)):
        layers[i] = FusedLayer(layers[i], kernels)
    model.lm_head = _merge(kernels, model.lm_head)


def _merge(kernels: Kernels, *linears: Any) -> nn.Module:
    def join(tensors: list[Tensor]) -> Tensor:
        return (torch.cat(tensors) if len(tensors) > 1 else tensors[0]).detach()

    bias = None if linears[0].bias is None else join([linear.bias for linear in linears])
    return kernels.linear(join([linear.weight for linear in linears]), bias)


def _norm(norm: Any) -> tuple[Tensor, float]:
    return norm.weight.detach(), norm.variance_epsilon


class FusedLayer(nn.Module):
    def __init__(self, layer: Any, kernels: Kernels) -> None:
        super().__init__()
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        self.kernels = kernels
        self.index: int = attention.layer_idx
        self.heads: int = config.num_attention_heads
        self.kv_heads: int = config.num_key_value_heads
        self.scale: float = attention.scaling
        shared_window = config.sliding_window if config.model_type == "mistral" else None
        self.window: int | None = getattr(attention, "sliding_window", shared_window)

        self.norms = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        self.head_norms = None
        if hasattr(attention, "q_norm"):
            self.head_norms = _norm(attention.q_norm), _norm(attention.k_norm)

        # Where each original projection's output now is, for adapters to add to.
        self.projections: dict[str, tuple[nn.Module, int]] = {}
        self.qkv = self._take(attention, "q_proj", "k_proj", "v_proj")
        self.out = self._take(attention, "o_proj")
        self.gate_up = self._take(mlp, "gate_proj", "up_proj")
        self.down = self._take(mlp, "down_proj")

    def _take(self, owner: Any, *names: str) -> nn.Module:
        merged, column = _merge(self.kernels, *(getattr(owner, name) for name in names)), 0
        for name in names:
            self.projections[name] = merged, column
            column += getattr(owner, name).out_features
        return merged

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
            q, k = qkv[:, : self.heads], qkv[:, self.heads : rotated]
            q.copy_(kernels.rms_norm(q, *self.head_norms[0]))
            k.copy_(kernels.rms_norm(k, *self.head_norms[1]))
        cos, sin = position_embeddings
        kernels.rotate(qkv, rotated, cos[0], sin[0])
        attended = lpp(self.index, qkv, self.kv_heads, self.scale, self.window)
        x = self.out(attended.flatten(1)).add_(x)
        gate_up = self.gate_up(kernels.rms_norm(x, *self.norms[1]))
        return self.down(kernels.swiglu(gate_up)).add_(x)[None]
