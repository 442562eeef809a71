"""Which model to load, and in which types."""

from pathlib import Path
from typing import Any, Literal

from lpp.settings import settings

DType = Literal["auto", "float32", "bfloat16", "float16"]
Quantization = Literal["4bit", "8bit"]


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
