"""Transformers' own model for a spec, on the best device and in the best type that it has."""

import logging
import sys
from typing import Any

import torch
from huggingface_hub.utils import enable_progress_bars
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.utils.logging import disable_progress_bar

from lpp.engine.hub import fetching
from lpp.engine.spec import DType, ModelSpec
from lpp.errors import UserError

log = logging.getLogger(__name__)


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    count = {"cpu": 1, "cuda": torch.cuda.device_count()}.get(kind, 0)
    if (index or "0") not in map(str, range(count)):
        raise UserError(f"this machine has no device {name!r}; use auto, cpu, cuda or cuda:N")
    return torch.device(name)


def pick_dtype(name: DType, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    # Emulated bf16 is slower than fp32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def import_bitsandbytes() -> None:
    """On some CPUs its import would fetch and run a kernel from the hub; it has one of its own."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    hidden = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        if hidden:
            sys.modules["kernels"] = hidden


def load_model(spec: ModelSpec, device: torch.device) -> Any:
    dtype = pick_dtype(spec.dtype, device)
    log.info("Loading %s on %s in %s", spec.name, device, spec.quantization or dtype)
    disable_progress_bar()  # its bar for loading; downloads keep theirs
    enable_progress_bars()
    if spec.random_config:
        with torch.random.fork_rng(), device:
            torch.manual_seed(0)
            config = AutoConfig.for_model(**spec.random_config)
            return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    options: dict[str, Any] = {"trust_remote_code": spec.trust_remote_code}
    with fetching(spec.name):
        config = AutoConfig.from_pretrained(spec.name, **options)
        if getattr(config.get_text_config(), "attn_logit_softcapping", None):
            options["attn_implementation"] = "eager"  # SDPA has no soft cap
        if spec.quantization:
            import_bitsandbytes()
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=spec.quantization == "4bit",
                load_in_8bit=spec.quantization == "8bit",
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=dtype,
            )
        model = AutoModelForCausalLM.from_pretrained(
            spec.name, dtype=dtype, device_map={"": device}, **options
        )
    for layer in repacking_layers(model):
        if layer.in_features % 64 or layer.out_features % 32:  # the repacking would fail
            layer.support_avx512bf16_for_cpu = False
    return model.eval()


def repacking_layers(model: Any) -> list[Any]:
    """The 4-bit layers that bitsandbytes would repack for this CPU on their first evaluation."""
    return [m for m in model.modules() if getattr(m, "support_avx512bf16_for_cpu", False)]
