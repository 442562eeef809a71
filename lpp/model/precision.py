"""Which types and which scheme of 8 bits a model runs in, given what its device has kernels for."""

from dataclasses import replace

from lpp.errors import UserError
from lpp.model.hub import with_base
from lpp.model.spec import ModelSpec


def resolved(spec: ModelSpec, device: str) -> ModelSpec:
    """A user's spec, with its quantization under the name that is stored. Apply it only once."""
    spec = with_base(spec)
    if spec.quantization == "8bit" and has_own_products(spec, device):
        return replace(spec, quantization="w8a8")
    if spec.adapter and spec.uses_bitsandbytes:
        raise UserError(
            "an adapter is merged into the weights, which bitsandbytes would round away"
        )
    return replace(spec, quantization="8bit") if spec.quantization == "llm_int8" else spec


def for_generating(spec: ModelSpec, device: str) -> ModelSpec:
    """Our products widen bfloat16 as they go, so that it is the fastest type on any x86 CPU."""
    widened = spec.dtype == "auto" and not spec.uses_bitsandbytes
    if (widened or spec.quantization == "w8a8") and has_own_products(spec, device):
        return replace(spec, dtype="bfloat16") if widened else spec
    if spec.quantization == "w8a8":
        raise UserError(
            "w8a8 needs an x86 CPU with AVX2, a Llama, Mistral or Qwen model, and a dtype other "
            "than float16; 8bit chooses a scheme that can run"
        )
    return spec


def has_own_products(spec: ModelSpec, device: str) -> bool:
    from lpp.model.device import pick_device
    from lpp.model.fused import can_fuse_config
    from lpp.model.loading import load_config

    if pick_device(device).type != "cpu" or spec.dtype == "float16":
        return False
    from lpp.model.kernels.cpu.kernels import fits

    config = load_config(spec)
    own_code = spec.trust_remote_code and getattr(config, "auto_map", None)
    return not own_code and can_fuse_config(config) and fits(config)
