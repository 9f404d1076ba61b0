"""Which layers of an already quantized source keep their format, and their very codes."""

from collections import Counter
from collections.abc import Iterable, Mapping

from mlxq.conversion.recipe import DEFAULT, Recipe
from mlxq.converters.quantized.trained_grid import on_trained_grid
from mlxq.network.build import Network
from mlxq.quantize.formats import WeightFormat
from mlxq.tensors.checkpoint import Checkpoint, LazyTensor, Packing


def kept_packings(
    checkpoint: Checkpoint, network: Network, layers: Iterable[str], recipe: Recipe
) -> dict[str, Packing]:
    """Return the packing of each layer that has one, unless the user asked for another."""
    if not recipe.quantize or recipe.has_budget:
        return {}
    weights = {name: network.weights[f"{name}.weight"] for name in layers}
    weights |= on_trained_grid(weights)
    packings = {name: weight.packing for name, weight in weights.items() if weight.packing}
    if checkpoint.quantized:  # nobody converts an MLX folder to have it as it is
        return {name: each for name, each in packings.items() if each.format == recipe.format}
    return {name: each for name, each in packings.items() if recipe.allows(each.format)}


def other_format(
    kept: Mapping[str, Packing], weights: Mapping[str, LazyTensor], recipe: Recipe
) -> WeightFormat:
    """Return the format of layers that were left float, which get no fewer bits than the rest."""
    sizes: Counter[int] = Counter()
    for name, packing in kept.items():
        sizes[packing.format.bits] += weights[f"{name}.weight"].size
    bits = max(sizes, key=sizes.__getitem__, default=0)
    is_open = recipe.bits is None and recipe.format == recipe.affine(DEFAULT.bits)
    return recipe.affine(bits) if is_open and bits > DEFAULT.bits else recipe.format
