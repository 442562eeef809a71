"""Every private name of torch's that lpp uses. `pyproject.toml` bounds the versions for them."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def onednn_takes(dtype: torch.dtype) -> bool:
    return torch.backends.mkldnn.is_available() and (
        dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def has_hooks(modules: Iterable[torch.nn.Module]) -> bool:
    return any(module._forward_hooks for module in modules)


def packed_for_onednn(weight: Tensor, rows: int) -> Tensor:
    """`weight` in the layout that oneDNN prefers for inputs of about `rows` rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def onednn_linear() -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """`F.linear` for such a weight."""
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x, weight, bias: product(x, weight, bias, "none", [], "")


def onednn_int8_product(size: int) -> Callable[[], Tensor]:
    """Multiplies two square matrices of bytes, to be timed."""
    ops, ones, zeros = torch.ops.onednn, torch.ones(size), torch.zeros(size, dtype=torch.int64)
    x = torch.randint(128, (size, size), dtype=torch.uint8)
    weight = ops.qlinear_prepack(x.to(torch.int8), [size, size])
    rest: tuple[object, ...] = None, 1.0, 0, torch.float32, "none", [], ""
    return lambda: ops.qlinear_pointwise(x, 1.0, 0, weight, ones, zeros, *rest)
