"""Each layer's format, and from that every tensor that will be written."""

import json
import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.conversion.passthrough import other_format
from mlxq.conversion.recipe import Recipe
from mlxq.conversion.vision import VisionSetup
from mlxq.converters.architectures.tower_config import without_towers
from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import CONFIG
from mlxq.files.shards import TensorSpec, shard_bytes
from mlxq.formatting.lists import listed
from mlxq.listener import Listener
from mlxq.models.context_limit import POSITION_TABLE
from mlxq.models.layer_names import in_any_block, is_router, matches
from mlxq.models.mlx_vlm_bridge import HEAD, LANGUAGE
from mlxq.network.build import Network
from mlxq.network.layers import Layer
from mlxq.network.plain_rounding import class_rules
from mlxq.network.unpadding import parameter_count
from mlxq.network.vision import VisionModel
from mlxq.quantize.formats import AFFINE, WeightFormat
from mlxq.quantize.packing import BITS
from mlxq.quantize.storage import Storage
from mlxq.tensors.checkpoint import LazyTensor, Packing

_SMALL = 0.02  # of the largest layer


@dataclass(frozen=True)
class Plan:
    network: Network
    formats: Mapping[str, WeightFormat | None]  # by layer; None stays float, as towers do
    fixed: frozenset[str]  # layers whose format the user or the model's class has set
    storage: Storage = "float16"
    vision_model: VisionModel | None = None
    carried: Mapping[str, LazyTensor] = field(default_factory=dict)  # tables of the source's codes
    nominal: WeightFormat | None = None  # what mixed precision is no larger than, for --bits

    def with_formats(self, formats: Mapping[str, WeightFormat | None]) -> "Plan":
        return replace(self, formats={**self.formats, **formats})

    def layer_bytes(self, name: str) -> int:
        weight, weight_format = self.weights[f"{name}.weight"], self.formats[name]
        if weight_format is None:
            return weight.size * self.dtype.size
        return weight_format.stored_bytes(weight.shape, self.dtype)

    @cached_property
    def weights(self) -> dict[str, LazyTensor]:
        return {**self.network.weights, **(self.vision_model.tensors if self.vision_model else {})}

    @property
    def source_config(self) -> Mapping[str, Any]:
        return (
            self.vision_model.towers.config
            if self.vision_model
            else without_towers(self.network.config)
        )

    @property
    def copies(self) -> dict[str, str]:
        """The tensors that are another's bytes again, with the name of that one."""
        if not (self.vision_model and (table := self.vision_model.copied_to_head)):
            return {}
        weight_format = self.formats[table]
        parts = weight_format.parts if weight_format else ("weight",)
        return {f"{HEAD}.{part}": f"{table}.{part}" for part in parts}

    @property
    def vision_bytes(self) -> int:
        """The bytes of the tensors that a folder for text alone would not hold."""
        owners = {name.rpartition(".")[0] for name in self.network.weights}
        specs = self.specs().items()
        return sum(spec.nbytes for name, spec in specs if name.rpartition(".")[0] not in owners)

    @property
    def bits_per_weight(self) -> float:
        """Of the language model."""
        return 8 * (self.size - self.vision_bytes) / self.parameters

    @property
    def dtype(self) -> mx.Dtype:
        dtype: mx.Dtype = getattr(mx, self.storage)
        return dtype

    @property
    def parameters(self) -> int:
        return parameter_count(self.network)

    @property
    def size(self) -> int:
        """The bytes of the safetensors files."""
        return shard_bytes(self.specs())

    @property
    def usual(self) -> WeightFormat | None:
        """The format that was asked for, or else that of most weights."""
        if self.nominal:
            return self.nominal
        weights: Counter[WeightFormat] = Counter()
        for name, weight_format in self.formats.items():
            if weight_format:
                weights[weight_format] += self.weights[f"{name}.weight"].size
        return max(weights, key=weights.__getitem__, default=None)

    def specs(self) -> dict[str, TensorSpec]:
        casts = getattr(self.network.model, "cast_predicate", lambda name: True)
        specs = {}
        for name, tensor in self.weights.items():
            cast = mx.issubdtype(tensor.dtype, mx.floating) and casts(name)
            specs[name] = TensorSpec(tensor.shape, self.dtype if cast else tensor.dtype)
        for name, weight_format in self.formats.items():
            if weight_format:
                parts = weight_format.specs(specs[f"{name}.weight"].shape, self.dtype)
                specs |= {f"{name}.{part}": spec for part, spec in parts.items()}
        return specs | {name: specs[original] for name, original in self.copies.items()}

    def config(self) -> dict[str, Any]:
        """The folder's config.json."""
        config = {**self.source_config, "dtype": self.storage}
        if "torch_dtype" in config:
            config["torch_dtype"] = self.storage
        if usual := self.usual:
            formats = dict(self.formats)
            if self.vision_model and self.vision_model.copied_to_head:
                formats[HEAD] = formats[self.vision_model.copied_to_head]
            exceptions = {
                spelling: weight_format.settings
                if {weight_format.mode, usual.mode} != {AFFINE}
                else {"group_size": weight_format.group_size, "bits": weight_format.bits}
                for name, weight_format in formats.items()
                if weight_format and weight_format != usual
                for spelling in (name, name.removeprefix(LANGUAGE))  # as mlx-swift-lm looks it up
            }
            config["quantization"] = config["quantization_config"] = usual.settings | exceptions
        return config

    def write_config(self, folder: Path) -> None:
        text = json.dumps(dict(sorted(self.config().items())), indent=2)
        (folder / CONFIG).write_text(text + "\n", encoding="utf-8")


def plan_layers(
    network: Network,
    layers: Mapping[str, Layer],
    recipe: Recipe,
    listener: Listener,
    float_only: frozenset[str] = frozenset(),
    vision: VisionSetup | None = None,
    kept: Mapping[str, Packing] | None = None,
    head: str | None = None,
) -> Plan:
    """Return the plan before any budget. Layers in `kept` have the source's format."""
    vision_model, towers = (vision.vision_model, vision.layers) if vision else (None, {})
    if not recipe.quantize:
        return Plan(network, dict.fromkeys(layers), frozenset(), vision_model=vision_model)
    set_apart = _fixed_formats(network, layers, recipe, kept := kept or {})
    set_apart |= {name: each.format for name, each in kept.items() if set_apart.get(name, True)}
    for name, rule in _user_rules(layers, towers, recipe, head).items():
        if not (rule and name in kept and rule.bits == kept[name].format.bits):
            set_apart[name] = rule
    others = other_format(kept, network.weights, recipe)
    usual = vision.connectors if vision and not recipe.has_budget else frozenset()
    chosen = {name: towers[name] for name in towers if set_apart.get(name, name in usual)}
    if float_only:
        set_apart |= dict.fromkeys(float_only)
        names = listed(sorted(float_only), 3)
        listener.warn(f"mlx-lm cannot run this model with {names} quantized: left as float.")
    formats: dict[str, WeightFormat | None] = dict.fromkeys(layers)
    narrowed, unfit, layers = [], [], {**layers, **chosen}
    for name, layer in layers.items():
        if wanted := set_apart.get(name, others):
            if (fitting := wanted.for_width(layer.shape[-1])) is None:
                unfit.append(name)
                continue
            formats[name] = fitting
            if fitting != wanted and not recipe.has_budget:
                narrowed.append(name)
    if not any(formats.values()):
        widths = ", ".join(map(str, sorted({layers[name].shape[-1] for name in unfit})))
        cause = f"32 divides none of its widths ({widths})" if unfit else "every layer stays float"
        raise MlxqError(
            f"This model has nothing to quantize: {cause}. --no-quantize converts it as it is."
        )
    if narrowed:
        listener.warn(
            f"Groups of {others.group_size} do not divide the width of {listed(narrowed, 3)}, "
            "so smaller groups are used there."
        )
    if unfit:
        listener.warn(f"No group size divides the width of {listed(unfit, 3)}: left as float.")
    carried = {n: p.table for n, p in kept.items() if p.table and p.format == formats[n]}
    # A quantized source keeps its bits, and at the most that there are no layer could gain any.
    nominal = others if recipe.mixes and not kept and others.bits < max(BITS) else None
    return Plan(
        network,
        formats,
        frozenset({*set_apart, *unfit}),
        vision_model=vision_model,
        carried=carried,
        nominal=nominal,
    )


def _fixed_formats(
    network: Network, layers: Mapping[str, Layer], recipe: Recipe, kept: Collection[str]
) -> dict[str, WeightFormat | None]:
    """Return the formats of routers and tables of positions; for `rtn`, all that the class sets."""
    rules = class_rules(network.model, layers, recipe.format)
    is_mixture = any(layer.kind == "experts" for layer in layers.values())
    routers = list(filter(is_router, layers if is_mixture else ()))
    if recipe.calibrates:
        # A class may multiply by a small layer's weight itself, and then has it left float.
        floats = (name for name, rule in rules.items() if not rule and _is_small(name, layers))
        rules = {name: rules[name] for name in (*routers, *floats) if name in rules}
    if kept:  # the source's quantizer left them float for a reason, and they are tiny
        rules = dict.fromkeys(n for n in layers if is_router(n) and n not in kept) | rules
    elif recipe.calibrates:  # a gradient cannot see a token go to another expert
        rules = dict.fromkeys(routers, recipe.affine(8)) | rules
    # A table of positions is small, and every error in it reaches each layer after it.
    tables = (name for name, layer in layers.items() if layer.kind == "embedding")
    return dict.fromkeys(filter(POSITION_TABLE.search, tables), recipe.affine(8)) | rules


def _is_small(name: str, layers: Mapping[str, Layer]) -> bool:
    largest = max(math.prod(layer.shape) for layer in layers.values())
    return math.prod(layers[name].shape) < _SMALL * largest


def _user_rules(
    layers: Mapping[str, Layer], towers: Mapping[str, Layer], recipe: Recipe, head: str | None
) -> dict[str, WeightFormat | None]:
    """Return what --layer sets. The last rule that matches wins.

    A rule reaches the towers only if it matches nothing in the language model.
    """

    def matching(names: Mapping[str, Layer], glob: str) -> list[str]:
        return [name for name in names if matches(name, glob, head)]

    rules: dict[str, WeightFormat | None] = {}
    for pattern, bits in recipe.layers.items():
        if not (names := matching(layers, pattern) or matching(towers, pattern)):
            kinds = listed(sorted({in_any_block(name) for name in layers}), 12)
            if stems := sorted({name.partition(".")[0] + ".*" for name in towers}):
                kinds += f"; and in the towers {listed(stems)}"
            raise MlxqError(f"--layer {pattern!r} matches no layer. There are {kinds}.")
        rules |= dict.fromkeys(names, recipe.affine(bits) if bits else None)
    return rules
