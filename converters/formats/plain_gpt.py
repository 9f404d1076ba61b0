"""A GPT written in plain PyTorch. Shapes give its sizes; its config or --set gives the rest."""

from collections.abc import Collection
from typing import Any

from mlxq import limits
from mlxq.converters.fields import Fields, refuse_other_settings, refuse_to_guess
from mlxq.converters.formats.own_class import TOKEN_IDS, checkpoint_with_class
from mlxq.converters.source_files import Source
from mlxq.converters.survey import Survey, entries_of, folded, layer_count
from mlxq.errors import MlxqError
from mlxq.formatting.lists import listed
from mlxq.tensors.checkpoint import Checkpoint

FAMILY = "plain GPT"
_HEADS = "num_attention_heads"
# What shapes cannot tell, under each name that people give it.
_SPELLINGS = {
    _HEADS: ("n_head", "n_heads", "num_heads", "nhead", "heads", "num_head"),
    "hidden_act": ("activation", "activation_function"),
    "layer_norm_eps": ("layer_norm_epsilon", "norm_eps", "eps"),
    "norm_first": ("pre_norm", "prenorm"),
}
_USUAL = {"hidden_act": "gelu", "layer_norm_eps": 1e-5, "norm_first": True}
_BIASED = (
    *("attention.q_proj", "attention.k_proj", "attention.v_proj", "attention.out_proj"),
    *("layer_norm1", "layer_norm2", "mlp.0", "mlp.2"),
)


def recognises(source: Source) -> bool:
    return has_its_names(source.tensors) and "quantization" not in source.config


def has_its_names(names: Collection[str]) -> bool:
    marks = ("position_embedding.weight", "output_head.weight", "layers.0.layer_norm1.weight")
    return sum(mark in names for mark in marks) >= 2


def missing_from(names: Collection[str]) -> tuple[str, ...]:
    layers = range(min(layer_count(names), limits.LAYER_COUNT))
    modules = [
        *(f"layers.{n}.{kind}" for n in layers for kind in _BIASED),
        "layer_norm",
        "output_head",
    ]
    needed = [f"{module}.{part}" for module in modules for part in ("weight", "bias")]
    needed += ["embedding.weight", "position_embedding.weight"]
    return tuple(name for name in needed if name not in names)


def survey(source: Source) -> Survey:
    entries, missing = entries_of(source.tensors), missing_from(source.tensors)
    if missing:
        return Survey(FAMILY, entries, missing=missing)
    stated = _stated(source)
    problems = () if _HEADS in stated else (_no_head_count(source),)
    return Survey(FAMILY, entries, _sizes(source) | stated, problems=problems)


def read(source: Source) -> Checkpoint:
    spellings = [name for key, others in _SPELLINGS.items() for name in (key, *others)]
    refuse_other_settings(source, [*spellings, *TOKEN_IDS])
    if missing := missing_from(source.tensors):
        raise MlxqError(f"{source.path} lacks {listed(folded(missing))}.")
    config = _sizes(source) | _stated(source)
    if _HEADS not in config:
        raise MlxqError(_no_head_count(source))
    refuse_to_guess(source.path, {key: value for key, value in _USUAL.items() if key not in config})
    return checkpoint_with_class(source, FAMILY, config, source.tensors, config["vocab_size"])


def _sizes(source: Source) -> dict[str, Any]:
    def rows(name: str) -> int:
        tensor = source.tensors.get(name)
        if tensor is None or len(tensor.shape) != 2 or not tensor.size:
            raise MlxqError(f"{source.path} lacks the matrix {name}.")
        return tensor.shape[0]

    sizes = {
        "vocab_size": rows("embedding.weight"),
        "hidden_size": rows("layers.0.attention.out_proj.weight"),
        "intermediate_size": rows("layers.0.mlp.0.weight"),
        "num_hidden_layers": layer_count(source.tensors),
        "max_position_embeddings": rows("position_embedding.weight"),
    }
    Fields(sizes, source.path).count("num_hidden_layers", most=limits.LAYER_COUNT)
    for key in ("num_hidden_layers", "n_layer", "n_layers", "num_layers"):
        if source.config.get(key) not in (None, sizes["num_hidden_layers"]):
            raise MlxqError(
                f"{source.config_file} has {key}={source.config[key]!r}, "
                f"and {source.path} holds {sizes['num_hidden_layers']} layers."
            )
    return {"model_type": "plain_gpt", **sizes}


def _stated(source: Source) -> dict[str, Any]:
    """What the config says, under the class's keys. --set wins, whichever spelling it uses."""
    fields, stated = Fields(source.config, source.config_file), dict[str, Any]()
    for key, others in _SPELLINGS.items():
        present = [name for name in (key, *others) if fields.has(name)]
        if not present:
            continue
        name = max(present, key=lambda name: name in source.options.settings)
        rivals = [other for other in present if fields.values[other] != fields.values[name]]
        if rivals and name not in source.options.settings:
            both = " and ".join(f"{n}={fields.values[n]!r}" for n in (name, rivals[0]))
            raise MlxqError(f"{fields.file} has both {both}. Choose with --set {key}=VALUE.")
        if key == _HEADS:
            stated[key] = fields.count(name)
        elif key == "hidden_act":
            stated[key] = fields.text(name).lower()
        else:
            stated[key] = fields.flag(name, True) if key == "norm_first" else fields.number(name)
    return stated


def _no_head_count(source: Source) -> str:
    return (
        f"{source.path} does not say how many attention heads it has, and its shapes cannot. "
        f"Add --set {_HEADS}=N."
    )
