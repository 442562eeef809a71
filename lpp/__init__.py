"""Predict how long an LLM's response will be, and schedule on that."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lpp.llm import LLM, Output, SamplingParams, StructuredOutputsParams

__all__ = ["LLM", "Output", "SamplingParams", "StructuredOutputsParams"]


def __getattr__(name: str) -> Any:
    # On demand, so that `lpp --help` does not wait for the engine's imports.
    if name in __all__:
        return getattr(import_module("lpp.llm"), name)
    raise AttributeError(f"module 'lpp' has no attribute {name!r}")
