"""The operations of a decoder layer, on a CPU."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lpp.model.batch import Batch
from lpp.model.kernels.cpu import attention, header, isa, rowwise
from lpp.model.kernels.cpu.launcher import Launcher, aligned_empty
from lpp.model.kernels.cpu.program import use_threads
from lpp.model.kernels.cpu.simd import LANES
from lpp.model.kernels.cpu.tile import OPERANDS
from lpp.model.kernels.cpu.weights import LibraryLinear, PackedLinear
from lpp.model.kernels.plain import Kernels, LayerCache


@dataclass
class _Pages(LayerCache):
    """`keys` and `values` have the usual size, but not the usual order."""

    pages: Tensor


def fits(config: Any) -> bool:
    """Whether this CPU has one of our kernels for every operation of a fused model's layers."""
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    sizes = config.hidden_size, config.intermediate_size, head // 2
    return isa.AVX2 and not any(size % LANES for size in sizes)


class CpuKernels(Kernels):
    """Sizes that are no multiple of the vector width go to the plain kernels."""

    def __init__(self, dtype: torch.dtype, w8a8: bool = False) -> None:
        if dtype not in OPERANDS:
            raise NotImplementedError(f"there are no CPU kernels for {dtype}")
        self._dtype, self._w8a8 = dtype, w8a8
        # oneDNN has the products for Arm, and for AMX tiles.
        self._library = not isa.AVX2 or (isa.AMX and dtype == torch.bfloat16 and not w8a8)
        self.launch = Launcher()
        self._header = torch.zeros(header.SIZE, dtype=torch.int64)
        self._batch: Batch | None = None

    def before_step(self) -> None:
        use_threads()

    def tile(self, group: int) -> int:
        return 16

    def activations(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def cache(self, blocks: int, heads: int, like: Tensor) -> LayerCache:
        size = like.shape[-1]
        if size % LANES:
            raise NotImplementedError(f"there is no CPU kernel for heads of {size}")
        # A tile reads whole registers, and so may pass the end of a narrow head's last page.
        pages = aligned_empty((blocks + 1, 2, LANES, heads, size), self._dtype)
        return _Pages(pages[:, 0], pages[:, 1], pages)

    def can_record(self, config: Any) -> bool:
        return fits(config) and not self._library

    def linear(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        if self._library or weight.shape[1] % LANES:
            return LibraryLinear(weight, bias)
        return PackedLinear(self.launch, weight, bias, self._w8a8)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if (size := len(weight)) % LANES:
            return super().rms_norm(x, weight, eps)
        out = self.launch.empty(*x.shape)
        self.launch(rowwise.rms_norm, len(x), x, size, 1, weight, size, eps, out)
        return out

    def norm_heads(self, heads: Tensor, weight: Tensor, eps: float) -> None:
        tokens, count, size = heads.shape
        if size % LANES:
            return super().norm_heads(heads, weight, eps)
        self.launch(
            rowwise.rms_norm, tokens, heads, heads.stride(0), count, weight, size, eps, heads
        )

    def swiglu(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape
        if width % (2 * LANES):
            return super().swiglu(gate_up)
        out = self.launch.empty(rows, width // 2)
        self.launch(rowwise.swiglu, rows, gate_up, width // 2, out)
        return out

    def rotate(self, qkv: Tensor, heads: int, cos: Tensor, sin: Tensor) -> None:
        tokens, width, size = qkv.shape
        if size % (2 * LANES):
            return super().rotate(qkv, heads, cos, sin)
        self.launch(rowwise.rotate, tokens, qkv, width, size, heads, cos, sin)

    def bind(self, batch: Batch) -> Tensor:
        """Point every attention kernel at `batch`, recorded ones included."""
        if batch is not self._batch:
            self._batch = batch
            self._header.numpy()[:] = header.of(batch)
        return self._header

    def gather(self, table: Tensor, field: int, rows: int) -> Tensor:
        """The rows of `table` that a field of the bound batch names."""
        out = self.launch.empty(rows, table.shape[1])
        self.launch(rowwise.gather, rows, table, table.shape[1], self._header, field, out)
        return out

    def attend(
        self, qkv: Tensor, cache: LayerCache, batch: Batch, scale: float, window: int
    ) -> Tensor:
        assert isinstance(cache, _Pages)
        (tokens, width, size), kv_heads = qkv.shape, cache.keys.shape[2]
        launch, heads, bound = self.launch, width - 2 * kv_heads, self.bind(batch)
        out, operand = (
            launch.empty(tokens, heads, size),
            torch.empty(0, dtype=OPERANDS[self._dtype]),
        )
        common = qkv.float(), cache.pages, bound, heads, kv_heads, size
        launch(attention.store_kv, tokens, *common, scratch=2 * kv_heads * size)
        launch(attention.copy_kv, tokens, cache.pages, bound, kv_heads, size)
        scratch = attention.scratch(batch.longest, size)
        launch(attention.attend, tokens, *common, scale, window, operand, out, scratch=scratch)
        return out.to(qkv.dtype)
