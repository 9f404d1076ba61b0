"""Brings tensor names as people save them to those that the MLX class's `sanitize` takes."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.converters.architectures.litgpt_names import from_litgpt, has_litgpt_names
from mlxq.converters.architectures.roots import language_roots, layouts, may_be_misplaced
from mlxq.converters.architectures.sanitize import sanitized_shapes
from mlxq.converters.architectures.saved_names import as_saved
from mlxq.errors import MlxqError
from mlxq.models.mlx_lm_bridge import build_model
from mlxq.tensors.checkpoint import LazyTensor

Tensors = dict[str, LazyTensor]
Shapes = dict[str, tuple[int, ...]]
Misfit = tuple[int, int, int]

_BODIES = ("model.", "transformer.", "backbone.", "gpt_neox.")  # what a bare base model lacks
_DEEPEST_WRAPPER = 3
_WRAPPED_DRAFT = re.compile(r"^(?!model\.mtp\.)(\w+\.)+(?=mtp\.)")
_CONV1D = re.compile(r".*\b(c_attn|c_proj|c_fc)\.weight")


@dataclass(frozen=True)
class Fitting:
    """Tries tensors against the class of a config, without reading them."""

    config: dict[str, Any]
    code: bytes | None = None

    def with_config(self, config: dict[str, Any]) -> "Fitting":
        return replace(self, config=config)

    def shapes(self) -> Shapes:
        return _shapes_of(build_model(self.config, self.code))

    def missing(self, tensors: Mapping[str, LazyTensor]) -> list[str]:
        """The model's parameters that `tensors` do not give."""
        wanted, given = self._names(tensors)
        return [name for name in wanted if name not in given]

    def misfit(self, tensors: Mapping[str, LazyTensor]) -> Misfit:
        """Return how many parameters are missing and misshapen, and how many tensors are spare."""
        wanted, given = self._names(tensors)
        misshapen = sum(given.get(name, shape) != shape for name, shape in wanted.items())
        return len(wanted.keys() - given), misshapen, len(given.keys() - wanted)

    def takes(self, tensors: Mapping[str, LazyTensor], name: str) -> bool:
        """Whether the tensor `name` becomes one of the model's parameters."""
        others = {key: tensor for key, tensor in tensors.items() if key != name}
        (wanted, given), (_, without) = self._names(tensors), self._names(others)
        return not (given.keys() - without).isdisjoint(wanted)

    def _names(self, tensors: Mapping[str, LazyTensor]) -> tuple[Shapes, Shapes]:
        model = build_model(self.config, self.code)
        try:
            given = sanitized_shapes(model, tensors)
        except MlxqError:
            given = {}
        return _shapes_of(model), given


def _shapes_of(model: nn.Module) -> Shapes:
    return {name: array.shape for name, array in dict(tree_flatten(model.parameters())).items()}


def is_stored_transposed(config: Mapping[str, Any], name: str) -> bool:
    """Return whether this is one of GPT-2's Conv1D weights, still [inputs, outputs]."""
    return config.get("model_type") == "gpt2" and bool(_CONV1D.fullmatch(name))


def fitted_names(fitting: Fitting, tensors: Tensors) -> Tensors:
    """`tensors` under whichever naming leaves the fewest of the model's parameters missing."""
    model_type = str(fitting.config["model_type"])
    if has_litgpt_names(tensors):
        tensors = from_litgpt(fitting.config, tensors)
    missing, _, spare = as_given = fitting.misfit(tensors)
    if not missing and not (spare and any(map(may_be_misplaced, tensors))):
        return tensors

    def best_of(choices: Iterable[Tensors]) -> tuple[Misfit, Tensors]:
        best = as_given, tensors
        for prefixed in choices:
            for choice in (prefixed, as_saved(model_type, prefixed)):
                if choice.keys() != tensors.keys() and (misfit := fitting.misfit(choice)) < best[0]:
                    best = misfit, choice
            if not any(best[0]):
                break
        return best

    roots = language_roots(tensors)
    if missing and len(roots) > 1:
        whole = [root for root in roots if best_of(layouts(tensors, root))[0][0] <= 1]
        if len(whole) > 1:
            raise MlxqError(
                f"{next(iter(tensors.values())).file} holds two models that fit its config, under "
                f"{whole[0]!r} and {whole[1]!r}. Save the one that you want by itself."
            )
    found = chain.from_iterable(layouts(tensors, root) for root in roots)
    return best_of(chain([tensors], _prefix_choices(tensors) if missing else (), found))[1]


def _prefix_choices(tensors: Tensors) -> list[Tensors]:
    """Give the names without each wrapper's prefix, and with a body's prefix."""
    choices = [tensors]
    for _ in range(_DEEPEST_WRAPPER):
        deepest = max(choices[-1], key=lambda name: name.count("."))
        prefix = deepest.partition(".")[0] + "."
        shorter = {name.removeprefix(prefix): tensor for name, tensor in choices[-1].items()}
        if len(shorter) < len(tensors):
            break
        choices.append(shorter)
    return choices[1:] + [{body + name: t for name, t in tensors.items()} for body in _BODIES]


def draft_tensors_in(config: Mapping[str, Any], tensors: Tensors) -> Tensors:
    """Return the tensors of the layers that only guess further tokens."""
    section = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    first, count = section.get("num_hidden_layers"), section.get("num_nextn_predict_layers")
    layers = range(first, first + count) if type(first) is int and type(count) is int else ()
    bodies = ("model", "model.language_model")
    drafts = ("mtp.", "model.mtp.", *(f"{body}.layers.{n}." for body in bodies for n in layers))
    return {name: tensor for name, tensor in tensors.items() if name.startswith(drafts)}


def with_plain_draft_names(tensors: Tensors) -> Tensors:
    plain = {_WRAPPED_DRAFT.sub("", name): tensor for name, tensor in tensors.items()}
    return plain if len(plain) == len(tensors) else tensors
