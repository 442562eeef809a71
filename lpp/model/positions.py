"""What a config says of positions: how many there are, and when they depend on a batch."""

from typing import Any


def context(config: Any) -> int | None:
    """The most tokens in a prompt with its answer."""
    rope, size = _rope(config), getattr(config, "max_position_embeddings", None)
    if not size or rope.get("rope_type") not in ("yarn", "linear", "dynamic", "longrope"):
        return size
    unscaled = rope.get("original_max_position_embeddings") or size
    return max(size, int(unscaled * (rope.get("factor") or 1)))


def shared_context(config: Any) -> int | None:
    """Past this, transformers rescales a whole batch's positions by its longest row."""
    rope = _rope(config)
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return config.max_position_embeddings if rope.get("rope_type") == "dynamic" else None


def counts_its_own(config: Any) -> bool:
    """Llama 4's layers with no rotary embedding take a token's place in the batch for its
    position. That shows only thousands of tokens in, far past the check at load."""
    return getattr(config, "attn_temperature_tuning", False) and not all(config.no_rope_layers)


def _rope(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or {}
