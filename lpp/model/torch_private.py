"""Every private name of torch's that lpp uses. `pyproject.toml` bounds the versions for them."""

from collections.abc import Callable

import torch
from torch import Tensor


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def packed_for_onednn(weight: Tensor, rows: int) -> Tensor:
    """`weight` in the layout that oneDNN prefers for inputs of about `rows` rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def onednn_linear() -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """`F.linear` for such a weight."""
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x, weight, bias: product(x, weight, bias, "none", [], "")
