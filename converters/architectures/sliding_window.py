"""Notes in a config the sliding window that its MLX class lacks, for mlxq to add."""

from collections.abc import Mapping
from typing import Any

from mlxq.converters.architectures.transformers_config import Resolved
from mlxq.models.context_limit import stated_length
from mlxq.models.corrections.stock_config import LENGTH, WINDOW, scaled_rope

WINDOW_KEYS = frozenset({"sliding_window", "use_sliding_window", "max_window_layers"})
WINDOW_SIZES = frozenset({"sliding_window", "sliding_window_size", "attention_window_size"})
_SLIDING, _FULL = "sliding_attention", "full_attention"
_NEED_A_FULL_LAYER = ("mistral", "ministral3", "smollm3")  # or mlx-lm cannot build them


def lacks_window(resolved: Resolved, read: set[str]) -> bool:
    """Return whether transformers attends through a window, and a class that uses `read` not."""
    size, kinds = resolved.values.get("sliding_window"), resolved.values.get("layer_types")
    if type(size) is not int or size <= 0 or not resolved.affects_result("sliding_window"):
        return False
    if kinds and _SLIDING not in kinds:
        return False
    if read.isdisjoint(WINDOW_SIZES):
        return True
    # mlx-lm's Llama, which also runs Mistral, has a window only in the layers that are named.
    if not kinds:
        return "layer_types" in read
    return _FULL not in kinds and resolved.config_class.model_type in _NEED_A_FULL_LAYER


def with_window_noted(section: Mapping[str, Any], resolved: Resolved) -> dict[str, Any]:
    """Return `section` with the window that its class lacks, and the length that this leaves."""
    values, noted = resolved.values, dict(section)
    size, length = values["sliding_window"], stated_length(section)
    kinds = values.get("layer_types") or [_SLIDING] * values["num_hidden_layers"]
    if _FULL not in kinds and resolved.config_class.model_type in _NEED_A_FULL_LAYER:
        noted.pop("layer_types", None)
    if length and size > length:
        return noted
    window = {"size": size, "layers": [i for i, kind in enumerate(kinds) if kind == _SLIDING]}
    # Apps take this as the context's limit. A scaled RoPE may compute with it, so there it stays.
    rope = scaled_rope(section)
    if LENGTH in section and (rope.get("rope_type") or rope.get("type")) in (None, "default"):
        window[LENGTH], noted[LENGTH] = section[LENGTH], size
    return noted | {WINDOW: window}
