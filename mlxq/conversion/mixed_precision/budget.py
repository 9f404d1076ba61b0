"""The bytes that mixed precision may share out, for --bits, --bpw, --max-size or --fit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from mlxq.conversion.mixed_precision.fit import Fit
from mlxq.conversion.plan import Plan
from mlxq.conversion.recipe import Recipe
from mlxq.conversion.vision import VisionSetup
from mlxq.errors import MlxqError
from mlxq.quantize.formats import WeightFormat
from mlxq.quantize.packing import BITS, GROUP_SIZES

# Room for the config, index, report and card, which are written after the plan is made.
_TEXT_BYTES = 20_000
_TEXT_BYTES_PER_LAYER = 2_000
_INDEX_BYTES = 150  # for one tensor


@dataclass(frozen=True)
class Budget:
    sizes: Mapping[str, Mapping[WeightFormat, int]]  # of each layer that is free, in each format
    limit: int  # of the weight files
    counts_towers: bool  # --bpw is about the language model alone

    def counted(self, plan: Plan) -> int:
        """Return the plan's bytes that the limit is about."""
        return plan.size - (0 if self.counts_towers else plan.vision_bytes)

    def smallest(self, plan: Plan) -> Plan:
        return plan.with_formats({n: min(s, key=s.__getitem__) for n, s in self.sizes.items()})

    def most_bytes(self, plan: Plan) -> int:
        """Return a size that the weight files will not pass, and will nearly reach."""
        widest = {  # a tower's layers may stay float
            name: max(some, key=some.__getitem__)
            if f"{name}.weight" in plan.network.weights
            else None
            for name, some in self.sizes.items()
        }
        return min(self.limit + plan.size - self.counted(plan), plan.with_formats(widest).size)


def budget_for(
    plan: Plan,
    recipe: Recipe,
    files: Mapping[str, bytes],
    vision: VisionSetup | None,
    fit: Fit | None = None,
) -> Budget | None:
    """Return None if the plan's formats are final. `files` are the folder's small ones."""
    if not (recipe.has_budget or plan.nominal):
        return None
    free = [n for n, each in plan.formats.items() if each and f"{n}.weight" in plan.network.weights]
    if (recipe.max_size or recipe.fit) and vision and vision.streamed and vision.chats:
        free += (name for name in vision.layers if name in vision.streamed.towers.places)
    sizes = {name: some for name in free if name not in plan.fixed and (some := _sizes(plan, name))}
    if recipe.bpw is None and (table := plan.vision_model and plan.vision_model.copied_to_head):
        for weight_format in sizes.get(table, ()):
            sizes[table][weight_format] *= 2
    if not recipe.has_budget:
        return Budget(sizes, plan.size, counts_towers=True)
    budget = Budget(sizes, 0, counts_towers=recipe.bpw is None)
    floor = budget.smallest(plan)
    if fit:
        if floor.size > fit.weight_bytes:
            raise fit.refusal(floor)
        return replace(budget, limit=fit.weight_bytes)
    return replace(budget, limit=_limit(floor, budget.counted(floor), recipe, files))


def _sizes(plan: Plan, name: str) -> dict[WeightFormat, int]:
    shape = plan.weights[f"{name}.weight"].shape
    groups = [group for group in GROUP_SIZES if shape[-1] % group == 0]
    formats = (WeightFormat(bits, group) for bits in BITS for group in groups)
    return {each: each.stored_bytes(shape, plan.dtype) for each in formats}


def _limit(floor: Plan, size: int, recipe: Recipe, files: Mapping[str, bytes]) -> int:
    """Return the bytes that the weight files may take. --max-size is for the whole folder."""
    if recipe.bpw is not None:
        limit = math.floor(recipe.bpw * floor.parameters / 8)
        least = f"--bpw {math.floor(800 * size / floor.parameters + 1) / 100}"
    else:
        others = sum(map(len, files.values())) + 2 * len(repr(floor.source_config))
        others += _TEXT_BYTES + _TEXT_BYTES_PER_LAYER * len(floor.formats)
        others += _INDEX_BYTES * len(floor.vision_model.tensors) if floor.vision_model else 0
        limit = (recipe.max_size or 0) - others
        total = size + others
        unit, name = (10**6, "MB") if total >= 10**8 else (10**3, "kB")
        least = f"--max-size {math.ceil(total / unit)}{name}"
        if floor.vision_model:
            pictures = " or with calibration pictures" if recipe.calibration_pictures == 0 else ""
            least += f", or less with --text-only{pictures}"
    if size > limit:
        raise MlxqError(f"This model cannot be made so small. The least that it fits is {least}.")
    return limit
