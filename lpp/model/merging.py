"""Merges a user's LoRA adapter into the weights, so that it costs nothing as the model runs."""

from pathlib import Path
from typing import Any

import torch

from lpp.errors import UserError, one_line
from lpp.model.device import TOLERANCE
from lpp.model.reference import own_logits


@torch.no_grad()
def with_adapter(model: Any, folder: Path) -> Any:
    """peft does the merging, and the result is held to the logits of peft's unmerged model."""
    from peft import PeftConfig, PeftModel

    tokens = list(range(3, 35))
    try:
        config = PeftConfig.from_pretrained(folder)
        if config.peft_type != "LORA":
            raise UserError(f"it is {config.peft_type.value}, and only LoRA is supported")
        adapted = PeftModel(model, config).eval()
        report = adapted.load_adapter(str(folder), "default", torch_device=str(model.device))
        for keys, fault in (
            (report.missing_keys, "lacks"),
            (report.unexpected_keys, "has an unused"),
        ):
            if keys:
                raise UserError(f"it {fault} {min(keys)}")
        expected = own_logits(adapted, tokens).float()
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        if any(hasattr(end, "base_layer") for end in ends):
            # They may share their weight, and merging into one would then change the other.
            head = getattr(ends[1], "base_layer", ends[1])
            head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
            model.config.tie_word_embeddings = False
        merged = adapted.merge_and_unload(safe_merge=True)
        error = (own_logits(merged, tokens) - expected).norm() / expected.norm()
        if not error <= TOLERANCE[merged.dtype]:
            raise UserError(f"merging it changes its logits by {error:.1%}")
    except Exception as fault:  # peft has an error of its own for each variant that cannot merge
        raise UserError(f"cannot use the adapter in {folder}: {one_line(fault)}") from fault
    return merged
