"""Brings tensor names as people save them to those that the MLX class's `sanitize` takes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxq.converters.byte_ranges import item_of
from mlxq.converters.checkpoint import LazyTensor
from mlxq.converters.sanitize import sanitized_names
from mlxq.errors import MlxqError
from mlxq.mlx_lm_bridge import build_model

Tensors = dict[str, LazyTensor]

_BODIES = ("model.", "transformer.", "backbone.", "gpt_neox.")  # what a bare base model lacks
_DEEPEST_WRAPPER = 3
_CONV1D = re.compile(r".*\b(c_attn|c_proj|c_fc)\.weight")
# From transformers 5's names in memory, which torch.save keeps, to those that it saves.
_SAVED_NAMES = {
    "gpt_neox": [("lm_head.", "embed_out.")],
    "mixtral": [(".mlp.", ".block_sparse_moe.")],
    "phimoe": [(".mlp.router.", ".mlp.gate."), (".mlp.", ".block_sparse_moe.")],
    "minimax_m2": [(".mlp.", ".block_sparse_moe.")],
}
_NUMBERED_EXPERTS = ("mixtral", "phimoe", "minimax_m2", "lfm2_moe")
_SAVED_FUSED = ("llama4", "llama4_text", "qwen3_5_moe", "qwen3_vl_moe", "mistral4")


@dataclass(frozen=True)
class Fitting:
    """Tries tensors against the class of a config, without reading them."""

    config: Mapping[str, Any]
    code: bytes | None = None

    def with_config(self, config: Mapping[str, Any]) -> "Fitting":
        return replace(self, config=config)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        parameters = tree_flatten(build_model(self.config, self.code).parameters())
        return {name: array.shape for name, array in dict(parameters).items()}

    def missing(self, tensors: Mapping[str, LazyTensor]) -> list[str]:
        """The model's parameters that `tensors` do not give."""
        wanted, given = self._names(tensors)
        return [name for name in wanted if name not in given]

    def takes(self, tensors: Mapping[str, LazyTensor], name: str) -> bool:
        """Whether the tensor `name` becomes one of the model's parameters."""
        others = {key: tensor for key, tensor in tensors.items() if key != name}
        (wanted, given), (_, without) = self._names(tensors), self._names(others)
        return not (given - without).isdisjoint(wanted)

    def _names(self, tensors: Mapping[str, LazyTensor]) -> tuple[list[str], set[str]]:
        model = build_model(self.config, self.code)
        try:
            given = sanitized_names(model, tensors)
        except MlxqError:
            given = set()
        return list(dict(tree_flatten(model.parameters()))), given


def is_stored_transposed(config: Mapping[str, Any], name: str) -> bool:
    """GPT-2's Conv1D layers are [inputs, outputs] until `sanitize` puts `model.` before them."""
    return config.get("model_type") == "gpt2" and bool(_CONV1D.fullmatch(name))


def fitted_names(fitting: Fitting, tensors: Tensors) -> Tensors:
    """`tensors` under whichever naming leaves the fewest of the model's parameters missing."""
    tensors = _without_draft_layers(fitting.config, tensors)
    best, fewest = tensors, len(fitting.missing(tensors))
    if fewest == 0:
        return tensors
    for prefixed in _prefix_choices(tensors):
        for choice in (prefixed, _as_saved(str(fitting.config["model_type"]), prefixed)):
            if choice.keys() != tensors.keys() and (count := len(fitting.missing(choice))) < fewest:
                best, fewest = choice, count
        if fewest <= 1:  # only the head, perhaps
            break
    return best


def _prefix_choices(tensors: Tensors) -> list[Tensors]:
    """As they are, without each prefix that a wrapper may have added, and with a body's prefix."""
    choices = [tensors]
    for _ in range(_DEEPEST_WRAPPER):
        deepest = max(choices[-1], key=lambda name: name.count("."))
        prefix = deepest.partition(".")[0] + "."
        shorter = {name.removeprefix(prefix): tensor for name, tensor in choices[-1].items()}
        if len(shorter) < len(tensors):
            break
        choices.append(shorter)
    return choices + [{body + name: t for name, t in tensors.items()} for body in _BODIES]


def _without_draft_layers(config: Mapping[str, Any], tensors: Tensors) -> Tensors:
    """Layers after the last that only guess further tokens; transformers leaves them out too."""
    first, count = config.get("num_hidden_layers"), config.get("num_nextn_predict_layers")
    if type(first) is not int or type(count) is not int:
        return tensors
    drafts = tuple(f"model.layers.{first + n}." for n in range(count))
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(drafts)}


def _as_saved(model_type: str, tensors: Tensors) -> Tensors:
    """With each expert on its own, where transformers 5 holds all of a layer's in two tensors."""
    numbered = model_type in _NUMBERED_EXPERTS
    gate, up, down = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
    saved = {}
    for name, tensor in tensors.items():
        for old, new in _SAVED_NAMES.get(model_type, []):
            name = name.replace(old, new)
        owner, _, kind = name.rpartition(".")
        fused = owner.endswith(".experts") and kind in ("gate_up_proj", "down_proj")
        if not fused or len(tensor.shape) != 3 or not tensor.size or model_type in _SAVED_FUSED:
            saved[name] = tensor
        elif model_type == "gpt_oss":  # its class takes them fused, but outputs first
            experts, inputs, outputs = tensor.shape
            saved[f"{name}.weight"] = tensor.then(_last_axes_swapped, (experts, outputs, inputs))
        else:
            for expert in range(tensor.shape[0]):
                matrix = item_of(tensor, expert)
                parts = {down: matrix} if kind == "down_proj" else _halves(matrix, gate, up)
                saved |= {f"{owner}.{expert}.{key}.weight": part for key, part in parts.items()}
    return saved


def _halves(matrix: LazyTensor, first: str, second: str) -> Tensors:
    rows, columns = matrix.shape
    half = rows // 2
    return {
        first: matrix.then(lambda array: array[:half], (half, columns)),
        second: matrix.then(lambda array: array[half:], (rows - half, columns)),
    }


def _last_axes_swapped(array: mx.array) -> mx.array:
    return array.swapaxes(-1, -2)
