"""Each layer's precision, and from that every tensor that will be written."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import mlx.core as mx

from mlxq.conversion.recipe import Recipe
from mlxq.errors import MlxqError
from mlxq.files.shards import TensorSpec, shard_bytes
from mlxq.layer_names import in_any_block
from mlxq.listener import Listener
from mlxq.models.context_limit import POSITION_TABLE
from mlxq.network.build import Network
from mlxq.network.layers import Layer
from mlxq.network.unpadding import parameter_count
from mlxq.quantize.formats import WeightFormat
from mlxq.quantize.packing import group_size_for
from mlxq.quantize.storage import Storage
from mlxq.wording import listed

# A budget weighs layers by gradients, which cannot see a token go to another expert.
_ROUTER = re.compile(r".*\.(gate|router)(\.(layer|proj|wg))?")


@dataclass(frozen=True)
class Plan:
    network: Network
    precisions: Mapping[str, WeightFormat | None]  # by layer; None stays float
    fixed: frozenset[str]  # layers whose precision the user or the model's class has set
    storage: Storage = "float16"
    losses: Mapping[str, float] = field(default_factory=dict)  # as a budget foresaw them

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
        """The precision of most weights."""
        weights: Counter[WeightFormat] = Counter()
        for name, precision in self.precisions.items():
            if precision:
                weights[precision] += self.network.weights[f"{name}.weight"].size
        return max(weights, key=weights.__getitem__, default=None)

    def specs(self) -> dict[str, TensorSpec]:
        casts = getattr(self.network.model, "cast_predicate", lambda name: True)
        specs = {}
        for name, tensor in self.network.weights.items():
            cast = mx.issubdtype(tensor.dtype, mx.floating) and casts(name)
            specs[name] = TensorSpec(tensor.shape, self.dtype if cast else tensor.dtype)
        for name, precision in self.precisions.items():
            if precision:
                parts = precision.specs(specs[f"{name}.weight"].shape, self.dtype)
                specs |= {f"{name}.{part}": spec for part, spec in parts.items()}
        return specs

    def config(self) -> dict[str, Any]:
        """The folder's config.json."""
        config = {**self.network.config, "dtype": self.storage}
        if "torch_dtype" in config:
            config["torch_dtype"] = self.storage
        if usual := self.usual:
            exceptions = {
                name: {"group_size": precision.group_size, "bits": precision.bits}
                for name, precision in self.precisions.items()
                if precision and precision != usual
            }
            config["quantization"] = config["quantization_config"] = usual.settings | exceptions
        return config


def plan_layers(
    network: Network,
    layers: Mapping[str, Layer],
    recipe: Recipe,
    listener: Listener,
    float_only: frozenset[str] = frozenset(),
) -> Plan:
    if not recipe.quantize:
        return Plan(network, dict.fromkeys(layers), frozenset())
    set_apart = _class_rules(network, layers, recipe) | _user_rules(layers, recipe)
    if float_only:
        set_apart |= dict.fromkeys(float_only)
        names = listed(sorted(float_only), 3)
        listener.warn(f"mlx-lm cannot run this model with {names} quantized: left as float.")
    precisions: dict[str, WeightFormat | None] = dict.fromkeys(layers)
    narrowed, unfit = [], []
    for name, layer in layers.items():
        if wanted := set_apart.get(name, WeightFormat(recipe.bits, recipe.group_size)):
            group_size = group_size_for(layer.shape[-1], wanted.group_size)
            if group_size is None:
                unfit.append(name)
                continue
            precisions[name] = WeightFormat(wanted.bits, group_size)
            if group_size != wanted.group_size and not recipe.has_budget:
                narrowed.append(name)
    if not any(precisions.values()):
        widths = ", ".join(map(str, sorted({layers[name].shape[-1] for name in unfit})))
        cause = f"32 divides none of its widths ({widths})" if unfit else "every layer stays float"
        raise MlxqError(
            f"This model has nothing to quantize: {cause}. --no-quantize converts it as it is."
        )
    if narrowed:
        listener.warn(
            f"Groups of {recipe.group_size} do not divide the width of {listed(narrowed, 3)}, "
            "so smaller groups are used there."
        )
    if unfit:
        listener.warn(f"No group size divides the width of {listed(unfit, 3)}: left as float.")
    return Plan(network, precisions, frozenset({*set_apart, *unfit}))


def _class_rules(
    network: Network, layers: Mapping[str, Layer], recipe: Recipe
) -> dict[str, WeightFormat | None]:
    predicate = getattr(network.model, "quant_predicate", None) or (lambda name, module: True)
    weighs_routers = recipe.has_budget and any(layer.kind == "experts" for layer in layers.values())
    rules: dict[str, WeightFormat | None] = {}
    for name, layer in layers.items():
        answer = predicate(name, layer.module)
        # A table of positions is small, and every error in it reaches each layer after it.
        is_positions = layer.kind == "embedding" and POSITION_TABLE.search(name)
        if isinstance(answer, dict):
            rules[name] = WeightFormat(
                answer.get("bits", recipe.bits), answer.get("group_size", recipe.group_size)
            )
        elif not answer:
            rules[name] = None
        elif is_positions or (weighs_routers and _ROUTER.fullmatch(name)):
            rules[name] = WeightFormat(8, recipe.group_size)
    return rules


def _user_rules(layers: Mapping[str, Layer], recipe: Recipe) -> dict[str, WeightFormat | None]:
    """Return what --layer sets. A glob matches a name, or its end from any dot; the last wins."""
    rules: dict[str, WeightFormat | None] = {}
    for pattern, bits in recipe.layers.items():
        glob = pattern.removesuffix(".weight")
        names = [n for n in layers if fnmatchcase(n, glob) or fnmatchcase(n, f"*.{glob}")]
        if not names:
            kinds = sorted({in_any_block(name) for name in layers})
            raise MlxqError(f"--layer {pattern!r} matches no layer. There are {listed(kinds, 12)}.")
        rules |= dict.fromkeys(names, WeightFormat(bits, recipe.group_size) if bits else None)
    return rules
