"""A peft LoRA adapter applied on top of the engine's one copy of the model."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from lpp.engine.fused import FusedLayer


@contextmanager
def adapted(model: Any, folder: Path) -> Iterator[None]:
    """Add the adapter's updates through hooks. No weight changes, so nothing can stay behind."""
    config = json.loads((folder / "adapter_config.json").read_text())
    scale = config["lora_alpha"] / config["r"]
    weights = load_file(folder / "adapter_model.safetensors")
    with ExitStack() as hooks:
        for key in (key for key in weights if key.endswith(".lora_A.weight")):
            down, up = weights[key], weights[key.replace("lora_A", "lora_B")] * scale
            name = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            module, column = _find(model, name)
            factors = (factor.T.to(model.device, model.dtype).contiguous() for factor in (down, up))
            hooks.enter_context(module.register_forward_hook(partial(_add, column, *factors)))
        yield


def _find(model: Any, name: str) -> tuple[nn.Module, int]:
    """The module that computes projection `name`, and the output column where it starts."""
    *layer, _, projection = name.split(".")
    owner = model.get_submodule(".".join(layer))
    if isinstance(owner, FusedLayer):
        return owner.projections[projection]
    return model.get_submodule(name), 0


def _add(
    column: int, down: Tensor, up: Tensor, _: nn.Module, inputs: tuple[Tensor], out: Tensor
) -> None:
    out[..., column : column + up.shape[1]] += inputs[0] @ down @ up
