"""Brings tensor names as people save them to those that the MLX class's `sanitize` takes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mlx.utils import tree_flatten

from mlxq.converters.architectures.sanitize import sanitized_names
from mlxq.converters.architectures.saved_names import as_saved
from mlxq.converters.checkpoint import LazyTensor
from mlxq.errors import MlxqError
from mlxq.models.mlx_lm_bridge import build_model

Tensors = dict[str, LazyTensor]

_BODIES = ("model.", "transformer.", "backbone.", "gpt_neox.")  # what a bare base model lacks
_DEEPEST_WRAPPER = 3
_CONV1D = re.compile(r".*\b(c_attn|c_proj|c_fc)\.weight")


@dataclass(frozen=True)
class Fitting:
    """Tries tensors against the class of a config, without reading them."""

    config: dict[str, Any]
    code: bytes | None = None

    def with_config(self, config: dict[str, Any]) -> "Fitting":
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
    """Return whether this is one of GPT-2's Conv1D weights, still [inputs, outputs]."""
    return config.get("model_type") == "gpt2" and bool(_CONV1D.fullmatch(name))


def fitted_names(fitting: Fitting, tensors: Tensors) -> Tensors:
    """`tensors` under whichever naming leaves the fewest of the model's parameters missing."""
    best, fewest = tensors, len(fitting.missing(tensors))
    if fewest == 0:
        return tensors
    for prefixed in _prefix_choices(tensors):
        for choice in (prefixed, as_saved(str(fitting.config["model_type"]), prefixed)):
            if choice.keys() != tensors.keys() and (count := len(fitting.missing(choice))) < fewest:
                best, fewest = choice, count
        if fewest <= 1:  # only the head, perhaps
            break
    return best


def _prefix_choices(tensors: Tensors) -> list[Tensors]:
    """Give the names as they are, without each wrapper's prefix, and with a body's prefix."""
    choices = [tensors]
    for _ in range(_DEEPEST_WRAPPER):
        deepest = max(choices[-1], key=lambda name: name.count("."))
        prefix = deepest.partition(".")[0] + "."
        shorter = {name.removeprefix(prefix): tensor for name, tensor in choices[-1].items()}
        if len(shorter) < len(tensors):
            break
        choices.append(shorter)
    return choices + [{body + name: t for name, t in tensors.items()} for body in _BODIES]


def draft_tensors_in(config: Mapping[str, Any], tensors: Tensors) -> Tensors:
    """Return the tensors of the layers that only guess further tokens."""
    section = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    first, count = section.get("num_hidden_layers"), section.get("num_nextn_predict_layers")
    layers = range(first, first + count) if type(first) is int and type(count) is int else ()
    bodies = ("model", "model.language_model")
    drafts = ("mtp.", "model.mtp.", *(f"{body}.layers.{n}." for body in bodies for n in layers))
    return {name: tensor for name, tensor in tensors.items() if name.startswith(drafts)}
