"""A language model's towers, and mlx-vlm's form of that model, which reads what they see."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlxq.converters.architectures.heads import embedding_in
from mlxq.converters.architectures.sanitize import sanitized, sanitized_names
from mlxq.converters.architectures.tower_config import for_mlx_vlm, towers_for
from mlxq.errors import MlxqError
from mlxq.formatting.lists import listed
from mlxq.listener import Listener
from mlxq.models.mlx_lm_bridge import build_model
from mlxq.models.mlx_vlm_bridge import (
    HEAD,
    LANGUAGE,
    LanguageModel,
    Towers,
    claims_vision,
)
from mlxq.network.build import Network, checked_weights
from mlxq.network.layers import Call, Tap, Weights
from mlxq.network.streaming import StreamedNetwork
from mlxq.network.wiring import Sample
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.text.windows import Windows
from mlxq.vision.processor import Processed

_WRAPPERS = ("model", "vision_model")  # parts of a name that transformers' versions add and drop
_SYNONYMS = {"visual": "vision_tower"}


@dataclass(frozen=True)
class VisionModel:
    towers: Network  # from a chat's pixels to the reader's inputs; it holds the reader too
    reader: Network  # mlx-vlm's class of the language model, on the same weights
    tensors: Mapping[str, LazyTensor]  # the towers' own
    copied_to_head: str | None  # a tied embedding, if mlx-vlm also needs it stored as the head

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())


def towers_of(network: Network) -> Mapping[str, LazyTensor]:
    """Return its source's towers. mlx-lm's converter drops them, and keeps the config's claim."""
    others = (name for name, tensor in network.unused.items() if len(tensor.shape) > 1)
    sees = claims_vision(network.config) and any("language_model" not in name for name in others)
    return network.unused if sees else {}


def build_vision_model(network: Network, listener: Listener) -> VisionModel:
    """Pair the tensors that the language model does not use with mlx-vlm's towers."""
    config = for_mlx_vlm(network.config)
    model, embedding = towers_for(config), embedding_in(network.weights)
    copied = None
    if embedding and "lm_head" in model.language_model and f"{HEAD}.weight" not in network.weights:
        model.tie_head(copied := embedding.removesuffix(".weight"))
    parameters: dict[str, mx.array] = dict(tree_flatten(model.parameters()))
    own = {name: array for name, array in parameters.items() if not name.startswith(LANGUAGE)}
    tensors, made_from = sanitized(model, {**network.unused, **network.weights})
    if not own.keys() <= tensors.keys():
        tensors, made_from = sanitized(model, {**_renamed(network.unused, own), **network.weights})
    if missing := [name for name in own if name not in tensors]:
        raise MlxqError(f"It lacks tensors that its towers need: {listed(missing, 3)}.")
    stems = tuple({name.partition(".")[0] + "." for name in own})
    if extra := [name for name in tensors if name.startswith(stems) and name not in own]:
        raise MlxqError(f"mlx-vlm's towers have no place for {listed(extra, 3)}.")
    towers = checked_weights(own, tensors, made_from)
    weights = {**network.weights, **towers}
    _check_both_load(model, config, network, weights)
    whole = Network(model, {name: weights[name] for name in parameters}, config)
    language = {name: weights[name] for name in parameters if name not in own}
    return VisionModel(whole, Network(LanguageModel(model), language, config), towers, copied)


def _renamed(
    tensors: Mapping[str, LazyTensor], parameters: Mapping[str, mx.array]
) -> dict[str, LazyTensor]:
    def bare(name: str) -> tuple[str, ...]:
        parts = (_SYNONYMS.get(part, part) for part in name.split(".") if part not in _WRAPPERS)
        return tuple(
            part for part, run in groupby(parts) for _ in (run if part.isdecimal() else [1])
        )

    names = {bare(name): name for name in parameters}
    return {names.get(bare(name), name): tensor for name, tensor in tensors.items()}


def _check_both_load(
    model: Towers, config: Mapping[str, Any], network: Network, weights: Mapping[str, LazyTensor]
) -> None:
    """Refuse unless mlx-vlm would take the folder's tensors as they are, and mlx-lm its own."""
    stored = {name: replace(tensor) for name, tensor in weights.items()}  # no two are one object
    loaded, _ = sanitized(model, stored)
    shapes = {name: array.shape for name, array in dict(tree_flatten(model.parameters())).items()}
    if unlike := [
        name
        for name in sorted({*loaded, *shapes})
        if name not in stored
        or loaded.get(name) is not stored[name]
        or shapes.get(name) != stored[name].shape
    ] or sorted(sanitized_names(build_model(config), weights) ^ set(network.weights)):
        raise MlxqError(
            f"mlx-lm and mlx-vlm cannot load one folder of it: they differ on {listed(unlike, 3)}."
        )


class StreamedVisionModel:
    def __init__(self, vision_model: VisionModel, sample: Processed) -> None:
        self.sample = sample
        self.towers = StreamedNetwork(vision_model.towers, Sample(window_of(sample), sample.inputs))
        self.reader = StreamedNetwork(vision_model.reader)

    def see(self, chat: Processed, tap: Tap = Call.apply, weights: Weights | None = None) -> Any:
        """Return the reader's inputs for a chat."""
        return self.towers.forward(window_of(chat), tap, weights, inputs=chat.inputs)

    def answer_states(self, chat: Processed, seen: Any) -> mx.array:
        """Return the head's inputs, [tokens, width], that predict the answer and its end."""
        return self.reader.forward(window_of(chat), inputs=seen)[0, -chat.answer_tokens - 1 :]


def window_of(chat: Processed) -> Windows:
    return np.array([chat.ids], np.int32)
