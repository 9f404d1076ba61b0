"""Builds the network of a folder around its weights as they are stored, packed or not."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.converters.architectures.heads import embedding_in, head_in
from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import CONFIG, file_inside
from mlxq.files.textfiles import read_bytes
from mlxq.formatting.lists import listed
from mlxq.models import own_classes
from mlxq.models.mlx_lm_bridge import build_model
from mlxq.quantize.formats import GLOBAL_SCALE, format_of
from mlxq.runtime.folder import CONVERT_IT, ModelFolder, lazy_weights


def assemble(folder: ModelFolder, trust_remote_code: bool) -> nn.Module:
    """The network, with every tensor checked against the config and none of them read yet."""
    _refuse_foreign_packing(folder)
    network = build_model(folder.config, _model_code(folder) if trust_remote_code else None)
    stored = lazy_weights(folder)
    weights = sanitized(network, dict(stored), folder)
    _check_dropped_head(stored, weights, folder)
    fill(network, weights, folder)
    return network


def fill(network: nn.Module, weights: Mapping[str, mx.array], folder: ModelFolder) -> None:
    """Pack the layers of `network` as `weights` are packed, and give it those."""
    nn.quantize(network, class_predicate=lambda path, layer: _packing(path, layer, weights, folder))
    _check_fit(dict(tree_flatten(network.parameters())), weights, folder)
    network.load_weights(list(weights.items()))
    network.eval()


def _model_code(folder: ModelFolder) -> bytes | None:
    file = folder.config.get("model_file")
    if file is None or own_classes.installed_classes(folder.config):
        return None
    return read_bytes(file_inside(folder.path, str(file), folder.path / CONFIG))


def _refuse_foreign_packing(folder: ModelFolder) -> None:
    config = folder.config
    if config.get("quantize_activations"):
        raise MlxqError(f"{folder.name} sets quantize_activations, which mlxq does not run.")
    if not isinstance(config.get("quantization") or {}, dict):
        raise MlxqError(f"{folder.path / 'config.json'}: quantization must be a JSON object.")
    foreign = config.get("quantization_config")
    method = foreign.get("quant_method") if isinstance(foreign, dict) else None
    if method not in (None, "mxfp4", "mxfp8") and not config.get("quantization"):
        raise MlxqError(
            f"{folder.name} is quantized with {method}, not in MLX's format. "
            "Run `mlxq convert` on it, or on the float model that it was made from."
        )


def sanitized(
    network: nn.Module, weights: dict[str, mx.array], folder: ModelFolder
) -> dict[str, mx.array]:
    if not hasattr(network, "sanitize"):
        return weights
    try:
        return dict(network.sanitize(weights))
    except Exception as error:  # it indexes and reshapes whatever it is given
        raise MlxqError(
            f"The tensors of {folder.name} are not those of a {folder.config['model_type']} model "
            f"({type(error).__name__}: {error}). {CONVERT_IT}"
        ) from error


def _check_dropped_head(
    stored: Mapping[str, mx.array], kept: Mapping[str, mx.array], folder: ModelFolder
) -> None:
    """Refuse a stored head that a tied class would drop, if it is not the embedding."""
    head, embedding = head_in(stored), embedding_in(stored)
    if head is None or embedding is None or any(array is stored[head] for array in kept.values()):
        return
    if not head_in(kept) and not mx.array_equal(stored[head], stored[embedding], stream=mx.cpu):
        raise MlxqError(
            f"{folder.name}: {head} differs from {embedding}, but with this config's "
            "tie_word_embeddings it would not be used. `mlxq convert` settles that."
        )


def _packing(
    path: str, layer: nn.Module, weights: Mapping[str, mx.array], folder: ModelFolder
) -> dict[str, Any] | bool:
    """How one layer is packed, or False. As in mlx-lm, shapes tell what the config does not."""
    words, scales = weights.get(f"{path}.weight"), weights.get(f"{path}.scales")
    if words is None or scales is None or not hasattr(layer, "to_quantized"):
        return False
    width = layer.weight.shape[-1]
    bits = words.shape[-1] * 32 / width if words.ndim else 0
    group_size = width / scales.shape[-1] if scales.ndim and scales.size else 0
    if format_ := format_of(bits, group_size, scales.dtype):
        _check_stated(path, format_.settings, folder)
        has_global_scale = f"{path}.{GLOBAL_SCALE}" in weights
        return format_.settings | ({GLOBAL_SCALE: True} if has_global_scale else {})
    raise MlxqError(
        f"{folder.name}: {path} has weights of the shape {list(words.shape)} and scales of "
        f"{list(scales.shape)}, which is no packing of the {list(layer.weight.shape)} that the "
        "config gives. Is the config this model's?"
    )


def _check_stated(path: str, packing: Mapping[str, Any], folder: ModelFolder) -> None:
    stated = (folder.config.get("quantization") or {}).get(path)
    if isinstance(stated, dict) and any(stated.get(k) not in (None, v) for k, v in packing.items()):
        raise MlxqError(
            f"{folder.name}: {path} is stored as {packing}, but the config gives {stated}. "
            "Is the config this model's?"
        )


def _check_fit(
    wanted: Mapping[str, mx.array], weights: Mapping[str, mx.array], folder: ModelFolder
) -> None:
    if missing := [name for name in wanted if name not in weights]:
        raise MlxqError(
            f"{folder.name} lacks tensors that its config needs: {listed(missing)}. {CONVERT_IT}"
        )
    if extra := [name for name in weights if name not in wanted]:
        raise MlxqError(
            f"{folder.name} holds tensors that its config has no place for: {listed(extra)}. "
            f"{CONVERT_IT}"
        )
    for name, parameter in wanted.items():
        tensor = weights[name]
        if tensor.shape != parameter.shape:
            raise MlxqError(
                f"{folder.name}: {name} has the shape {list(tensor.shape)}, "
                f"but the config gives {list(parameter.shape)}. Is the config this model's?"
            )
        if _kind(tensor) != _kind(parameter):
            raise MlxqError(
                f"{folder.name}: {name} holds {_kind(tensor)}, where {_kind(parameter)} belong. "
                f"{CONVERT_IT}"
            )


def _kind(array: mx.array) -> str:
    if mx.issubdtype(array.dtype, mx.floating):
        return "floats"
    return "packed words" if array.dtype == mx.uint32 else "integers"
