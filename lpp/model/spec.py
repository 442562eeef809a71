"""Which model to load, and in which types."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from lpp.settings import settings

DType = Literal["auto", "float32", "bfloat16", "float16"]
# In a spec, and so in all that is stored, `8bit` is bitsandbytes' LLM.int8(). From a user it asks
# for the device's fastest scheme, and `llm_int8` for that one; `precision.resolved` translates.
Quantization = Literal["4bit", "8bit", "w8a8", "llm_int8"]


@settings
class ModelSpec:
    name: str  # a hub id or a folder
    dtype: DType = "auto"
    quantization: Quantization | None = None
    tokenizer: str | None = None  # when it is not the model's own
    chat_template: str | None = None  # when the tokenizer has none, or the wrong one
    random_config: dict[str, Any] | None = None  # a transformers config to fill with random weights
    trust_remote_code: bool = False
    adapter: str | None = None  # the folder of a peft LoRA adapter, to merge into the weights

    unnamed_if_none: ClassVar[tuple[str, ...]] = ("adapter",)  # so that stored digests still match

    def __post_init__(self) -> None:
        if self.random_config and self.uses_bitsandbytes:
            raise ValueError("random weights cannot be quantized")

    @property
    def uses_bitsandbytes(self) -> bool:
        return self.quantization not in (None, "w8a8")

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()
