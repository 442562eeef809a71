"""A decoder with a LoRA adapter, on our CPU kernels, for training. The adapter stays peft's.

Rows are packed with no padding, and the prefix that they share is computed once.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from lpp.model.fused import merged, norm_terms, window_of
from lpp.model.kernels.cpu import rowwise
from lpp.model.kernels.cpu.kernels import CpuKernels
from lpp.model.torch_private import cpu_has_bfloat16

Map = Callable[[Tensor], Tensor]


class _Function(torch.autograd.Function):
    """`forward(x)`, whose gradient is `backward(grad)`, or `backward(grad, x)` if it `keeps` x."""

    @staticmethod
    def forward(ctx: Any, forward: Map, backward: Any, keeps: bool, x: Tensor) -> Tensor:
        ctx.function = backward
        ctx.save_for_backward(*[x] * keeps)
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None, Tensor]:
        return None, None, None, ctx.function(grad.contiguous(), *ctx.saved_tensors)


def _linear(kernels: CpuKernels, *modules: Any) -> Map:
    """Projections side by side, each with its adapter's update if it has one."""
    bases = [getattr(module, "base_layer", module) for module in modules]
    columns = accumulate((base.out_features for base in bases), initial=0)
    adapted = [(m, at) for m, at in zip(modules, columns, strict=False) if hasattr(m, "lora_A")]
    product = merged(kernels, *bases).forward

    @cache  # the layers below the lowest adapter never need it
    def transposed() -> Map:
        return kernels.linear(torch.cat([base.weight for base in bases]).T, None).forward

    def apply(x: Tensor) -> Tensor:
        out = _Function.apply(product, lambda grad: transposed()(grad), False, x)
        for module, at in adapted:
            (name,) = module.active_adapters
            low, up = module.lora_A[name](module.lora_dropout[name](x)), module.lora_B[name].weight
            target = out if len(modules) == 1 else out[:, at : at + len(up)]
            target.addmm_(low, up.T, alpha=module.scaling[name])
        return out

    return apply


def _norm(kernels: CpuKernels, module: Any) -> Map:
    weight, eps = norm_terms(module, kernels)

    def backward(grad: Tensor, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        kernels.launch(rowwise.rms_norm_backward, len(x), x, weight, len(weight), eps, grad, out)
        return out

    return partial(_Function.apply, lambda x: kernels.rms_norm(x, weight, eps), backward, True)


def _swiglu(kernels: CpuKernels) -> Map:
    def backward(grad: Tensor, gate_up: Tensor) -> Tensor:
        out = torch.empty_like(gate_up)
        kernels.launch(rowwise.swiglu_backward, len(grad), gate_up, grad.shape[1], grad, out)
        return out

    return partial(_Function.apply, kernels.swiglu, backward, True)


class _Layout(NamedTuple):
    spread: Tensor  # [rows, positions]: the packed token at each place
    packed: Tensor  # a place of each packed token, in `spread` flattened
    cos: Tensor
    sin: Tensor


class _Layer:
    def __init__(self, layer: Any, kernels: CpuKernels, dtype: torch.dtype) -> None:
        """`dtype` is attention's."""
        self._dtype = dtype
        attention, mlp = layer.self_attn, layer.mlp
        self._attention, self._kernels, config = attention, kernels, attention.config
        self._heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        self._norms = [
            _norm(kernels, norm) for norm in (layer.input_layernorm, layer.post_attention_layernorm)
        ]
        self._qkv = _linear(kernels, attention.q_proj, attention.k_proj, attention.v_proj)
        self._out, self._down = _linear(kernels, attention.o_proj), _linear(kernels, mlp.down_proj)
        self._gate_up, self._swiglu = _linear(kernels, mlp.gate_proj, mlp.up_proj), _swiglu(kernels)

    def __call__(self, x: Tensor, layout: _Layout) -> Tensor:
        qkv = self._qkv(self._norms[0](x)).view(len(x), sum(self._heads), -1)
        if hasattr(self._attention, "q_norm"):
            q, k, v = qkv.split(self._heads, 1)
            qkv = torch.cat([self._attention.q_norm(q), self._attention.k_norm(k), v], 1)
        turn, back = (partial(self._rotated, layout.cos, s) for s in (layout.sin, -layout.sin))
        x = x + self._out(self._attended(_Function.apply(turn, back, False, qkv), layout))
        return x + self._down(self._swiglu(self._gate_up(self._norms[1](x))))

    def _rotated(self, cos: Tensor, sin: Tensor, qkv: Tensor) -> Tensor:
        self._kernels.rotate(turned := qkv.clone(), sum(self._heads[:2]), cos, sin)
        return turned

    def _attended(self, qkv: Tensor, layout: _Layout) -> Tensor:
        """By plain products, which on short rows are faster than torch's fused attention."""
        (count, size), kv_heads = layout.spread.shape, self._heads[1]
        rows = qkv.to(self._dtype).index_select(0, layout.spread.flatten())
        q, k, v = rows.unflatten(0, (count, size)).transpose(1, 2).split(self._heads, 1)
        scores = (q.reshape(count, kv_heads, -1, q.shape[3]) @ k.mT).unflatten(2, (-1, size))
        seen = torch.ones(size, size).tril().triu(1 - (window_of(self._attention) or size))
        weights = seen.log().to(self._dtype).add(scores, alpha=self._attention.scaling).softmax(4)
        out = (weights.flatten(2, 3) @ v).view(q.shape).transpose(1, 2).reshape(count * size, -1)
        return out.index_select(0, layout.packed).float()


class PackedDecoder:
    def __init__(self, model: Any) -> None:
        self._decoder, self._kernels = model.model, CpuKernels(model.dtype)
        dtype = model.dtype if cpu_has_bfloat16() else torch.float32
        self._layers = [_Layer(layer, self._kernels, dtype) for layer in self._decoder.layers]

    def __call__(self, rows: Sequence[list[int]], shared: int, start: int) -> Tensor:
        """The last hidden states from position `start` on. The first `shared` tokens are common."""
        tokens, positions, places = rows[0][:shared], list(range(shared)), []
        width, packed = max(map(len, rows)), list(range(shared))
        for i, row in enumerate(rows):
            places.append([*range(shared), *range(len(tokens), len(tokens) + len(row) - shared)])
            tokens += row[shared:]
            positions += range(shared, len(row))
            packed += range(i * width + shared, i * width + len(row))

        decoder = self._decoder
        self._kernels.before_step()
        x = decoder.embed_tokens(torch.tensor(tokens)).float()
        cos, sin = decoder.rotary_emb(x, torch.tensor([positions]))
        spread = pad_sequence(list(map(torch.tensor, places)), batch_first=True)
        layout = _Layout(spread, torch.tensor(packed), cos[0].contiguous(), sin[0].contiguous())
        for layer in self._layers:
            again = decoder.gradient_checkpointing
            x = checkpoint(layer, x, layout, use_reentrant=False) if again else layer(x, layout)
        return decoder.norm(x[spread[:, start:]])
