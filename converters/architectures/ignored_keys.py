"""Refuses config keys that change transformers' result and that the MLX class would pass over.

A class that does not read a key has one value built in: transformers' default, unless `BUILT_IN`
says otherwise. So transformers is shown only the keys that the MLX class reads, and each setting
that then comes out differently is one that would be lost.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from mlxq.converters.architectures.class_quirks import BUILT_IN, settled_keys
from mlxq.converters.architectures.rope_config import ROPE_KEYS
from mlxq.converters.architectures.sliding_window import WINDOW_KEYS, lacks_window
from mlxq.converters.architectures.transformers_config import Resolved, resolve
from mlxq.errors import MlxqError

HARMLESS = re.compile(
    # Training, initialisation and other tasks' heads.
    r".*(drop|jitter|_loss|init|_token_id|_token_index|mtp|nextn|classifier).*|summary_.*"
    r"|time_step_(min|max|floor|scale)|linear_(a_log|dt)_.*|rescale_prenorm_residual"
    # How it is computed, not what.
    r"|output_.*s|return_dict|use_cache|pretraining_tp|use_(mambapy|mamba_kernels|associative_scan)"
    r"|.*in_fp32|reorder_and_upcast_attn|(mamba_)?chunk_size.*|.*_dtype|num_logits_to_keep"
    r"|is_decoder|moe_shared_expert_overlap|max_seq_len|(model_)?max_(length|position_embeddings)"
    # The tensors tell: a class without these finds one missing, left over or of another shape.
    r"|.*_bias|.*head_dim|.*intermediate_size|n_inner|(mamba_)?expand|lru_width|qk_layernorm"
    r"|num_key_value_heads|mlp_layer_types|mlp_only_layers|decoder_sparse_step|moe_layers"
    r"|first_k_dense_replace|per_layer_config|tie_word_embeddings"
)
_GELUS = {"gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python", "gelu_accurate"}
_ALIKE = (_GELUS, {"silu", "swish"})  # the GELUs differ by at most 0.0005


def check_ignored_keys(
    section: Mapping[str, Any], resolved: Resolved, read: set[str], where: str, prefix: str
) -> None:
    """`section` is the config as the MLX class gets it, and `read` the keys that it uses.

    `prefix` leads to the section in a --set.
    """
    read = read | settled_keys(resolved.config_class.model_type, resolved.values)
    kept = {key: value for key, value in section.items() if key in read or HARMLESS.fullmatch(key)}
    try:
        assumed = dict(resolve(resolved.config_class, kept).values)
    except Exception:  # without the other keys, these need not make a valid config
        assumed = dict(resolve(resolved.config_class, {}).values)
    assumed |= BUILT_IN.get(resolved.config_class.model_type, {})
    windowed = lacks_window(resolved, read)
    for key, value in resolved.values.items():
        if (
            resolved.names_of(key).isdisjoint(read)
            and key not in ROPE_KEYS | WINDOW_KEYS
            and not (key == "layer_types" and windowed)
            and not HARMLESS.fullmatch(key)
            and (key, value) != ("use_bidirectional_attention", "vision")
            and not _is_alike(value, assumed.get(key))
            and resolved.affects_result(key)
        ):
            raise _refusal(where, prefix + key, value, assumed.get(key))
    if read.isdisjoint({"partial_rotary_factor", "rotary_pct", "rope_parameters", "rotary_dim"}):
        share, usual = (_rotated_share(values) for values in (resolved.values, assumed))
        if share != usual:
            raise _refusal(where, f"{prefix}partial_rotary_factor", share, usual)


def _rotated_share(values: Mapping[str, Any]) -> Any:
    return (values.get("rope_parameters") or {}).get("partial_rotary_factor") or 1.0


def _is_alike(value: Any, other: Any) -> bool:
    if isinstance(value, str) and isinstance(other, str):
        return value == other or any({value, other} <= names for names in _ALIKE)
    return bool(value == other) or not (value or other)


def _refusal(where: str, key: str, value: Any, assumed: Any) -> MlxqError:
    stated, built_in = (json.dumps(v, default=str)[:80] for v in (value, assumed))
    return MlxqError(
        f"{where} has {key} = {stated}, but mlx-lm's class for this model ignores that key and "
        f"always computes {built_in}. The converted model would be a different one. "
        f"`mlxq convert --set {key}={built_in}` accepts that."
    )
