"""CPU kernels: weights packed once for oneDNN, and Numba for everything between the products."""

from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor, nn

from lpp.model.batch import Batch
from lpp.model.kernels import cpu_matmul
from lpp.model.kernels.compiling import kernel
from lpp.model.kernels.cpu_attention import attend
from lpp.model.kernels.plain import Kernels, LayerCache
from lpp.model.kernels.simd import LANES, aligned_empty, exp, load, splat, store, total
from lpp.model.torch_private import onednn_linear, packed_for_onednn

Array = NDArray[Any]


@kernel(parallel=True)
def _rms_norm(x: Array, weight: Array, eps: float, out: Array) -> None:
    size = len(weight)
    for row in prange(x.size // size):
        at, squares = np.int64(row) * size, splat(0.0)
        for i in range(at, at + size, LANES):
            squares = squares + load(x, i) * load(x, i)
        scale = 1 / np.sqrt(total(squares) / size + eps)
        for i in range(0, size, LANES):
            store(out, at + i, load(x, at + i) * scale * load(weight, i))


@kernel(parallel=True)
def _swiglu(gate_up: Array, out: Array) -> None:
    rows, size = out.shape
    for row in prange(rows):
        at = np.int64(row) * size
        for i in range(size // LANES):
            gate, up = load(gate_up, 2 * at + i * LANES), load(gate_up, 2 * at + size + i * LANES)
            store(out, at + i * LANES, gate * up / (1.0 + exp(0.0 - gate)))


@kernel(parallel=True)
def _rotate(qkv: Array, heads: int, cos: Array, sin: Array) -> None:
    tokens, width, size = qkv.shape
    for row in prange(tokens):
        token = np.int64(row)
        for i in range(0, size // 2, LANES):
            c, s = load(cos, token * size + i), load(sin, token * size + i)
            for head in range(heads):
                at = (token * width + head) * size + i
                low, high = load(qkv, at), load(qkv, at + size // 2)
                store(qkv, at, low * c - high * s)
                store(qkv, at + size // 2, high * c + low * s)


def _array(tensor: Tensor) -> Array:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class PackedLinear(nn.Module):
    """`F.linear` rearranges the weight on every call; this does it once."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = packed_for_onednn(weight, 64)
        self.bias = bias
        self._product = onednn_linear()

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x, self.packed, self.bias)


class StreamedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed, self.width = cpu_matmul.pack(_array(weight.contiguous())), len(weight)
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        inputs = _array(x.contiguous())
        out = np.empty((*inputs.shape[:-1], self.width), np.int16)
        cpu_matmul.matmul(inputs.ravel(), self.packed, out.reshape(-1, self.width))
        result = torch.from_numpy(out).view(torch.bfloat16)
        return result if self.bias is None else result.add_(self.bias)


@dataclass
class _CpuCache(LayerCache):
    arrays: tuple[Array, Array]


class CpuKernels(Kernels):
    """Sizes that are no multiple of the vector width go to the plain kernels."""

    def __init__(self) -> None:
        threads = torch.get_num_threads()
        self.before_step()
        torch.set_num_threads(threads)  # starting Numba's pool resets OpenMP's count

    def before_step(self) -> None:
        self._threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._threads)  # each Python thread has a count of its own

    def tile(self, group: int) -> int:
        return 16

    def cache(self, blocks: int, heads: int, like: Tensor) -> LayerCache:
        size = like.shape[-1]
        if size % LANES or like.dtype not in (torch.float32, torch.bfloat16):
            raise NotImplementedError(f"no CPU kernel for heads of {size} in {like.dtype}")
        keys, values = aligned_empty((2, blocks, heads, size * LANES), _array(like).dtype)
        arrays = (
            keys.reshape(blocks, heads, size, LANES),
            values.reshape(blocks, heads, LANES, size),
        )
        k, v = (torch.from_numpy(array).view(like.dtype) for array in arrays)
        return _CpuCache(k.permute(0, 3, 1, 2), v.transpose(1, 2), arrays)

    def linear(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        whole_panels = not (weight.shape[0] % cpu_matmul.PANEL or weight.shape[1] % 2)
        if weight.dtype == torch.bfloat16 and whole_panels and cpu_matmul.supported():
            return StreamedLinear(weight, bias)
        if not torch.backends.mkldnn.is_available():
            return super().linear(weight, bias)
        return PackedLinear(weight, bias)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if len(weight) % LANES:
            return super().rms_norm(x, weight, eps)
        x = x.contiguous()
        out = torch.empty_like(x)
        _rms_norm(_array(x).ravel(), _array(weight), eps, _array(out).ravel())
        return out

    def swiglu(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape
        if width % (2 * LANES):
            return super().swiglu(gate_up)
        out = gate_up.new_empty(rows, width // 2)
        _swiglu(_array(gate_up), _array(out))
        return out

    def rotate(self, qkv: Tensor, heads: int, cos: Tensor, sin: Tensor) -> None:
        if qkv.shape[2] % (2 * LANES):
            return super().rotate(qkv, heads, cos, sin)
        _rotate(_array(qkv), heads, _array(cos), _array(sin))

    def attend(
        self, qkv: Tensor, cache: LayerCache, batch: Batch, scale: float, window: int
    ) -> Tensor:
        assert isinstance(cache, _CpuCache)
        tokens, width, size = qkv.shape
        out = qkv.new_empty(tokens, width - 2 * cache.keys.shape[2], size)
        attend(_array(qkv), *cache.arrays, *batch.arrays, scale, window, _array(out), self._threads)
        return out
