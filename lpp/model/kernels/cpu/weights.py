"""Linear layers whose weights are packed once, for our own product or for oneDNN's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lpp.model.kernels.cpu import linear
from lpp.model.kernels.cpu.launcher import Launcher, aligned_empty
from lpp.model.kernels.cpu.linear import BLOCK, PANEL, ZERO
from lpp.model.kernels.cpu.simd import LANES
from lpp.model.kernels.cpu.tile import OPERANDS
from lpp.model.kernels.plain import Linear
from lpp.model.torch_private import onednn_linear, onednn_takes, packed_for_onednn


class PackedLinear(nn.Module):
    """It takes and gives float32. Its inputs must come to whole vectors."""

    def __init__(self, launch: Launcher, weight: Tensor, bias: Tensor | None, w8a8: bool) -> None:
        super().__init__()
        self._launch, self.width = launch, len(weight)
        terms = torch.zeros(2, -(-self.width // PANEL) * PANEL)
        if bias is not None:
            terms[0, : self.width] = bias
        if w8a8:
            whole, scales = self._quantized(weight.contiguous(), torch.int8)
            weight, terms[1, : self.width] = whole.view(torch.uint8) ^ ZERO, scales[:, 0]
            if OPERANDS[torch.uint8] == torch.int16:  # as `Tile` takes a word apart
                weight = weight.unflatten(1, (-1, 2, 2)).transpose(2, 3).flatten(1)
        if spare := -self.width % PANEL:
            weight = F.pad(weight, (0, 0, 0, spare))
        words = weight.contiguous().view(torch.int32).unflatten(0, (-1, PANEL)).transpose(1, 2)
        self._weights = aligned_empty(words.shape, torch.int32).copy_(words).view(weight.dtype)
        self._terms = terms.unflatten(1, (-1, PANEL)).transpose(0, 1).contiguous()

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """The result is added to `residual` in place."""
        launch, operand = self._launch, OPERANDS[self._weights.dtype]
        left = scales = x.contiguous().view(-1, x.shape[-1])
        rows, width = len(left), -(-self.width // LANES) * LANES
        if operand == torch.bfloat16:
            left = launch.empty(*left.shape, dtype=operand)
            launch(linear.convert, rows, scales, left.shape[1], left)
        elif operand != torch.float32:
            left, scales = self._quantized(left, operand)
        product = linear.matmul, rows, left, left.shape[1], scales, self._weights, self._terms
        if residual is not None and width == self.width:
            launch(*product, residual, width, 1)
            return residual
        launch(*product, out := launch.empty(*x.shape[:-1], width), width, 0)
        out = out if width == self.width else out[..., : self.width]
        return out if residual is None else residual.add_(out)

    def _quantized(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        (rows, size), launch = x.shape, self._launch
        padded = -(-size // BLOCK) * BLOCK
        whole, scales = launch.empty(rows, padded, dtype=dtype), launch.empty(rows, 2)
        launch(linear.quantize, rows, x, size, whole, scales, scratch=padded)
        return whole, scales


class LibraryLinear(Linear):
    """For Arm, AMX and odd sizes. `F.linear` would rearrange the weight on every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        packs = onednn_takes(weight.dtype)
        super().__init__(packed_for_onednn(weight, 64) if packs else weight, bias)
        self._product = onednn_linear() if packs else F.linear

    def product(self, x: Tensor) -> Tensor:
        return self._product(x.to(self.weight.dtype), self.weight, self.bias).float()
