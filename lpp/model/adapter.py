"""A peft LoRA adapter applied on top of the engine's one copy of the model."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from lpp.errors import UserError
from lpp.model.fused import FusedLayer

_REFUSED = (
    "use_dora",
    "modules_to_save",
    "rank_pattern",
    "alpha_pattern",
    "alora_invocation_tokens",
)


class Adapter:
    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "adapter_config.json").read_text())
        weights = load_file(folder / "adapter_model.safetensors")
        unknown = [name for name in _REFUSED if config.get(name)]
        unknown += [
            key for key in weights if not key.endswith((".lora_A.weight", ".lora_B.weight"))
        ]
        if unknown:
            raise UserError(f"the adapter in {folder} has {unknown[0]}, which a predictor's cannot")
        scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
        self._factors = {
            key.removeprefix("base_model.model.").removesuffix(".lora_A.weight"): (
                down.T,
                weights[key.replace("lora_A", "lora_B")].T.float() * scale,
            )
            for key, down in weights.items()
            if key.endswith(".lora_A.weight")
        }

    @contextmanager
    def applied(self, model: Any) -> Iterator[None]:
        """Add its updates through hooks. No weight changes, so nothing can stay behind."""
        tokens = torch.zeros(1, dtype=torch.long, device=model.device)
        dtype = model.get_input_embeddings()(tokens).dtype  # that of the activations
        with ExitStack() as hooks:
            for name, factors in self._factors.items():
                module, column = _find(model, name)
                down, up = (f.to(model.device, dtype).contiguous() for f in factors)
                hooks.enter_context(module.register_forward_hook(partial(_add, column, down, up)))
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
