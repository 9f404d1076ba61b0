"""OLMo, in AI2's layout or transformers'. Both become AI2's, which mlxq's own class runs."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

from mlxq import limits
from mlxq.converters.fields import Fields, refuse_other_settings
from mlxq.converters.formats.own_class import TOKEN_IDS, checkpoint_with_class
from mlxq.converters.source_files import Source
from mlxq.converters.survey import Survey, entries_of, folded, layer_count
from mlxq.errors import MlxqError
from mlxq.formatting.lists import listed
from mlxq.models.olmo import SUPPORTED, ModelArgs
from mlxq.tensors.checkpoint import Checkpoint, LazyTensor
from mlxq.tensors.ops import concatenated, is_same

FAMILY = "OLMo"
ROOT = "model.transformer."
EMBEDDING, HEAD = f"{ROOT}wte.weight", f"{ROOT}ff_out.weight"
# Each of AI2's matrices, and those of transformers that it stacks.
FUSED = {
    "att_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attn_out": ("self_attn.o_proj",),
    "ff_proj": ("mlp.up_proj", "mlp.gate_proj"),
    "ff_out": ("mlp.down_proj",),
}
# AI2's name for each size in transformers' config.
CONFIG_NAMES = {
    "d_model": "hidden_size",
    "n_heads": "num_attention_heads",
    "n_layers": "num_hidden_layers",
    "vocab_size": "vocab_size",
}
_AI2_KEYS = (*SUPPORTED, *(field.name for field in dataclasses.fields(ModelArgs)))
_TRANSFORMERS_KEYS = (
    *("model_type", "intermediate_size", "num_key_value_heads", "max_position_embeddings"),
    *("hidden_act", "attention_bias", "clip_qkv", "tie_word_embeddings"),
    *("rope_theta", "rope_parameters", "rope_scaling"),
)


def recognises(source: Source) -> bool:
    if not source.tensors or "quantization" in source.config:
        return False
    return has_its_names(source.tensors) or source.config.get("model_type") in ("olmo", "hf_olmo")


def has_its_names(names: Collection[str]) -> bool:
    return any(name.endswith("transformer.blocks.0.att_proj.weight") for name in names)


def missing_from(names: Collection[str]) -> tuple[str, ...]:
    """Return the matrices that every OLMo in AI2's layout has, and this one lacks."""
    blocks = range(min(layer_count(names), limits.LAYER_COUNT))
    needed = [EMBEDDING, *(f"{ROOT}blocks.{n}.{kind}.weight" for n in blocks for kind in FUSED)]
    return tuple(name for name in needed if name not in names)


def survey(source: Source) -> Survey:
    config, tensors = _open(source)
    layout = "AI2's" if has_its_names(source.tensors) else "transformers'"
    entries = entries_of(source.tensors)
    return Survey(f"{FAMILY} in {layout} layout", entries, config, missing_from(tensors))


def read(source: Source) -> Checkpoint:
    config, tensors = _open(source)
    rows = config.get("embedding_size") or config["vocab_size"]
    return checkpoint_with_class(source, FAMILY, config, tensors, rows)


def _open(source: Source) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    if not source.config:
        raise MlxqError(f"{source.config_file} is missing. Give a config with --config FILE.")
    fields = Fields(source.config, source.config_file)
    if fields.has("d_model") or has_its_names(source.tensors):
        tensors = {re.sub(r"^transformer\.", ROOT, name): t for name, t in source.tensors.items()}
        refuse_other_settings(source, [*_AI2_KEYS, *TOKEN_IDS])
        config = _ai2_config(fields, tensors)
    else:
        refuse_other_settings(source, [*CONFIG_NAMES.values(), *_TRANSFORMERS_KEYS, *TOKEN_IDS])
        config = _transformers_config(fields)
        tensors = _fused(source, config["n_layers"])
    if config["weight_tying"] and HEAD in tensors and EMBEDDING in tensors:
        if is_same(tensors[HEAD], tensors[EMBEDDING]):
            del tensors[HEAD]
        else:
            config["weight_tying"] = False
            source.listener.warn(
                f"{source.config_file} ties the head to the embedding, but the checkpoint holds "
                "a head that differs from it. Using that head."
            )
    return config, tensors


def _ai2_config(fields: Fields, tensors: Mapping[str, LazyTensor]) -> dict[str, Any]:
    """The keys that the class reads or refuses. Where one is absent the tensors tell it."""
    config = {key: fields.values[key] for key in _AI2_KEYS if fields.has(key)}
    for key in (*CONFIG_NAMES, "embedding_size", "n_kv_heads", "mlp_hidden_size", "mlp_ratio"):
        if key in CONFIG_NAMES or key in config:
            fields.count(
                key, most=limits.LAYER_COUNT if key == "n_layers" else limits.CONFIG_NUMBER
            )
    for key in {"clip_qkv", "rope_theta", "layer_norm_eps"} & config.keys():
        fields.number(key)
    block = f"{ROOT}blocks.0"
    flags = {
        "rope": f"{ROOT}wpe.weight" not in tensors,
        "include_bias": f"{block}.att_proj.bias" in tensors,
        "layer_norm_with_affine": f"{block}.attn_norm.weight" in tensors,
        "weight_tying": HEAD not in tensors,
        "scale_logits": False,
    }
    config |= {key: fields.flag(key, default) for key, default in flags.items()}
    for key in {"multi_query_attention", "bias_for_layer_norm"} & config.keys():
        fields.flag(key, False)
    for name, key, lacks_it in (("wpe", "rope", True), ("ln_f", "layer_norm_with_affine", False)):
        if (tensor := tensors.get(f"{ROOT}{name}.weight")) and config[key] is lacks_it:
            raise MlxqError(
                f"{tensor.file} holds {ROOT}{name}.weight, which has no place in a model with "
                f"{key}={str(lacks_it).lower()}. Is {fields.file.name} this model's?"
            )
    if EMBEDDING in tensors and tensors[EMBEDDING].shape:
        config.setdefault("embedding_size", tensors[EMBEDDING].shape[0])
    context = fields.count("max_sequence_length", 2048)
    return config | _identity(context)


def _transformers_config(fields: Fields) -> dict[str, Any]:
    rope = fields.inner("rope_parameters" if fields.has("rope_parameters") else "rope_scaling", {})
    settings = {
        "hidden_act": (fields.text("hidden_act", "silu"), ("silu", "swish")),
        "attention_bias": (fields.flag("attention_bias", False), (False,)),
        "rope_type": (rope.text("rope_type", rope.text("type", "default")), ("default",)),
        "rope_scaling": (fields.inner("rope_scaling", {}).values.get("factor"), (None,)),
    }
    for key, (value, computed) in settings.items():
        if value not in computed:
            raise MlxqError(f"{fields.file}: mlxq's OLMo does not compute {key}={value!r}.")
    fields.count("num_hidden_layers", most=limits.LAYER_COUNT)
    config: dict[str, Any] = {own: fields.count(other) for own, other in CONFIG_NAMES.items()}
    config |= {
        "embedding_size": config["vocab_size"],
        "n_kv_heads": fields.count("num_key_value_heads", config["n_heads"]),
        "mlp_hidden_size": 2 * fields.count("intermediate_size"),
        "clip_qkv": fields.number("clip_qkv") if fields.has("clip_qkv") else None,
        "rope_theta": fields.number("rope_theta", rope.number("rope_theta", 10000)),
        "weight_tying": fields.flag("tie_word_embeddings", False),
        "rope": True,
        "include_bias": False,
        "layer_norm_with_affine": False,
    }
    return config | _identity(fields.count("max_position_embeddings", 2048))


def _identity(context: int) -> dict[str, Any]:
    return {
        "model_type": "olmo",
        "max_sequence_length": context,
        "max_position_embeddings": context,
    }


def _fused(source: Source, layers: int) -> dict[str, LazyTensor]:
    """transformers' tensors under AI2's names. Any others stay as they are, to be reported."""
    left = dict(source.tensors)
    made_of = {EMBEDDING: ["model.embed_tokens.weight"]}
    made_of |= {HEAD: ["lm_head.weight"]} if "lm_head.weight" in left else {}
    for n in range(layers):
        for kind, stacked in FUSED.items():
            made_of[f"{ROOT}blocks.{n}.{kind}.weight"] = [
                f"model.layers.{n}.{part}.weight" for part in stacked
            ]
    if missing := [part for parts in made_of.values() for part in parts if part not in left]:
        raise MlxqError(f"{source.path} lacks {listed(folded(missing))}.")
    fused = {}
    for name, parts in made_of.items():
        first, *rest = tensors = [left.pop(part) for part in parts]
        forms = {(tensor.shape[1:], tensor.dtype) for tensor in tensors}
        if len(first.shape) != 2 or len(forms) > 1 or len({t.shape for t in tensors[-2:]}) > 1:
            raise MlxqError(f"{first.file}: the shapes or types of {listed(parts)} do not fit.")
        fused[name] = concatenated(tensors, axis=0) if rest else first
    if inside := [n for n in left if n.startswith("model.") and not n.endswith("inv_freq")]:
        raise MlxqError(
            f"{source.path} holds {listed(folded(inside))}, which OLMo has no place for."
        )
    return fused | left
