"""Transformers' own model for a spec."""

import logging
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils import enable_progress_bars
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.utils.logging import disable_progress_bar, get_verbosity, set_verbosity

from lpp.errors import UserError
from lpp.model.device import pick_dtype
from lpp.model.hub import fetching, refuse_damaged
from lpp.model.merging import with_adapter
from lpp.model.spec import ModelSpec

log = logging.getLogger(__name__)

_HUB_KERNEL = "kernels-community/quantization-bitsandbytes"


def import_bitsandbytes() -> None:
    """On some CPUs its import would fetch and run a kernel from the hub; it has one of its own."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    # The `kernels` package looks for it at this path instead, and finds nothing.
    if _HUB_KERNEL not in (given := os.environ.get("LOCAL_KERNELS", "")):
        os.environ["LOCAL_KERNELS"] = f"{given}:{_HUB_KERNEL}={os.devnull}".lstrip(":")
    import bitsandbytes  # noqa: F401


def load_config(spec: ModelSpec) -> Any:
    if spec.random_config:
        return AutoConfig.for_model(**spec.random_config)
    with fetching(spec.name):
        return AutoConfig.from_pretrained(spec.name, trust_remote_code=spec.trust_remote_code)


def count_parameters(spec: ModelSpec) -> int:
    """From the config alone."""
    config, trust = load_config(spec), spec.trust_remote_code
    with fetching(spec.name), torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=trust).num_parameters()


def load_model(spec: ModelSpec, device: torch.device) -> Any:
    """The weights for `w8a8` are as yet unquantized, and training takes them so."""
    dtype = pick_dtype(spec.dtype, device)
    log.info("Loading %s on %s in %s", spec.name, device, spec.quantization or dtype)
    disable_progress_bar()  # its bar for loading; downloads keep theirs
    enable_progress_bars()
    if spec.random_config:
        with torch.random.fork_rng(), device:
            torch.manual_seed(0)
            return AutoModelForCausalLM.from_config(load_config(spec), dtype=dtype).eval()

    options: dict[str, Any] = {"trust_remote_code": spec.trust_remote_code}
    with fetching(spec.name):
        if getattr(load_config(spec).get_text_config(), "attn_logit_softcapping", None):
            options["attn_implementation"] = "eager"  # SDPA has no soft cap
        if spec.uses_bitsandbytes:
            import_bitsandbytes()
            options["device_map"] = {"": device}
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=spec.quantization == "4bit",
                load_in_8bit=spec.quantization != "4bit",
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=dtype,
            )
        # Transformers would pass over this one, and with it some of the tokens that end an answer.
        refuse_damaged(spec.name, "generation_config.json")
        model = pretrained(AutoModelForCausalLM, spec.name, dtype=dtype, **options)
    if not spec.uses_bitsandbytes:
        # Moved one by one, each weight has GPU memory of its own, which fusing can give back.
        # A device map would put them all in one allocation, and strand gigabytes in its holes.
        model.to(device)
    if spec.adapter:
        import_bitsandbytes()  # as peft would
        model = with_adapter(model, Path(spec.adapter))
    for layer in repacking_layers(model):
        if layer.in_features % 64 or layer.out_features % 32:  # the repacking would fail
            layer.support_avx512bf16_for_cpu = False
    return model.eval()


def pretrained(kind: Any, name: str, unused: tuple[str, ...] = (), **options: Any) -> Any:
    """Transformers fills in at random what a checkpoint lacks. Only `unused` prefixes may be."""
    verbosity = get_verbosity()
    set_verbosity(logging.ERROR)  # its report is a page long
    try:
        model, report = kind.from_pretrained(
            name, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    finally:
        set_verbosity(verbosity)
    lacking = [key for key in report["missing_keys"] if not key.startswith(unused)]
    misshapen = [key for key, *_ in report["mismatched_keys"]]
    for keys, fault in ((lacking, "lacks"), (misshapen, "has another shape than its config for")):
        if keys:
            raise UserError(f"the checkpoint of {name} {fault} {_some(keys)}, so it cannot answer")
    if extra := report["unexpected_keys"]:
        log.warning("The config of %s has no place for its %s", name, _some(extra))
    return model


def _some(tensors: Collection[str]) -> str:
    return min(tensors) + (f" and {len(tensors) - 1} other tensors" if len(tensors) > 1 else "")


def repacking_layers(model: Any) -> list[Any]:
    """The 4-bit layers that bitsandbytes would repack for this CPU on their first evaluation."""
    return [m for m in model.modules() if getattr(m, "support_avx512bf16_for_cpu", False)]
