"""Which model to run, and how."""

from pathlib import Path
from typing import Any, Literal

from lpp.engine.cost import CostModel
from lpp.settings import Count, settings

BackendName = Literal["live", "replay", "simulate"]
DType = Literal["auto", "float32", "bfloat16", "float16"]
Quantization = Literal["4bit", "8bit"]

HELPER_KV_TOKENS = 2048  # a few prompts of the most that a predictor reads


@settings
class ModelSpec:
    name: str  # a hub id or a folder
    dtype: DType = "auto"
    quantization: Quantization | None = None
    tokenizer: str | None = None  # when it is not the model's own
    chat_template: str | None = None  # when the tokenizer has none, or the wrong one
    random_config: dict[str, Any] | None = None  # a transformers config to fill with random weights
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        if self.random_config and self.quantization:
            raise ValueError("random weights cannot be quantized")

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()


@settings
class EngineSpec:
    """Whatever is left unset is chosen from the device."""

    device: str = "auto"
    kv_tokens: Count | None = None
    max_rows: Count | None = None
    max_step_tokens: Count | None = None
    cost: CostModel | None = None  # the machine that `simulate` stands in for

    def for_helper(self) -> "EngineSpec":
        """For a second, smaller model on the same device, which must leave it the memory."""
        return EngineSpec(device=self.device, kv_tokens=HELPER_KV_TOKENS)
