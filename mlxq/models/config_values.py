"""Refuses config numbers that no model has, before a class builds a billion layers from them."""

import math
import re
from collections.abc import Mapping
from typing import Any

from mlxq import limits
from mlxq.errors import MlxqError

# A pattern of keys, and the least and the most that they may be.
_RANGES = [
    (r"(n|num)_(hidden_)?(layer|block)s?|depth", 1, limits.LAYER_COUNT),
    (r"(n|num)_\w*layers?", 0, limits.LAYER_COUNT),
    (r"(\w*_)?(n|num)_\w*experts?", 0, limits.EXPERT_COUNT),
    (r"hidden_size|vocab_size|n_embd|n_head|n_positions|d_model", 1, limits.CONFIG_NUMBER),
    (r"num_(attention|key_value)_heads|max_position_embeddings", 1, limits.CONFIG_NUMBER),
    (r"\w*norm_eps(ilon)?", 0, 1),
    (r"rope_theta|rotary_emb_base|rope_local_base_freq|factor", 1e-6, 1e30),
]


def check_values(config: Mapping[str, Any], where: str, with_towers: bool = False) -> None:
    for key, value in config.items():
        if isinstance(value, dict) and (with_towers or not re.search("vision|audio", key)):
            check_values(value, where, with_towers)
        elif key in ("layer_types", "layers_block_type") and isinstance(value, list):
            check_values({"num_layers": len(value)}, where)
        elif isinstance(value, int | float | str):
            _check_number(key, value, where)


def _check_number(key: str, value: float | str, where: str) -> None:
    wrong = f"{where} gives {key} as {repr(value)[:40]}."
    for pattern, least, most in _RANGES:
        if re.fullmatch(pattern, key) and (isinstance(value, str) or not least <= value <= most):
            raise MlxqError(f"{wrong} It must be a number from {least:,} to {most:,}.")
    if isinstance(value, float) and math.isnan(value):
        raise MlxqError(wrong)
