"""Runs transformers' own model for a check, quickly also where torch must emulate bfloat16."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lpp.model.torch_private import cpu_has_bfloat16


class _Widened(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not F.linear or kwargs or args[1].dtype != torch.bfloat16:
            return function(*args, **(kwargs or {}))
        x, weight, *bias = args
        # In slices, so that each stays in the cache between being widened and being used.
        wide, rows = x.float(), max(1, (1 << 20) // weight.shape[1])
        out = torch.cat([F.linear(wide, part.float()) for part in weight.split(rows)], -1)
        return (out + bias[0] if bias and bias[0] is not None else out).to(x.dtype)


def own_logits(model: Any, tokens: list[int]) -> Tensor:
    emulated = (
        model.device.type == "cpu" and model.dtype == torch.bfloat16 and not cpu_has_bfloat16()
    )
    with _Widened() if emulated else nullcontext():
        return model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0]
