"""--bpw and --max-size: each layer's bits and group, by its effect on the model's output."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mlxq.conversion.budget.sensitivity import Sensitivity, measure_sensitivities
from mlxq.conversion.budget.vision import rounding_kl
from mlxq.conversion.plan import Plan
from mlxq.conversion.progress import TRYING
from mlxq.conversion.recipe import Recipe
from mlxq.conversion.vision import VisionSetup
from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.network.gradients import NoGradients
from mlxq.network.streaming import StreamedNetwork
from mlxq.quantize.allocation import Choice, allocate
from mlxq.quantize.formats import WeightFormat
from mlxq.quantize.packing import BITS, GROUP_SIZES
from mlxq.quantize.search import search
from mlxq.tensors.chunks import take_rows
from mlxq.text.windows import Windows

_FEWEST_ROWS = 64
_ROW_SHARE = 64  # of a tall layer, one row in this many is tried
_MOST_WEIGHTS = 2**22  # in the rows that are tried
# Room for the config, index, report and card, which are written after the plan is made.
_TEXT_BYTES = 20_000
_TEXT_BYTES_PER_LAYER = 2_000
_INDEX_BYTES = 150  # for one tensor
_TRIAL_BITS = 4
_PICTURE_SHARE = 0.5  # of a model's use: a tower's errors spare its text


def fit_budget(
    plan: Plan,
    recipe: Recipe,
    files: Mapping[str, bytes],
    streamed: StreamedNetwork,
    windows: Windows,
    vision: VisionSetup | None,
    listener: Listener,
) -> Plan:
    """`plan` with the layers that are not fixed given the precisions that lose least."""
    sizes = {
        name: _sizes(plan, name) for name, weight_format in plan.formats.items() if weight_format
    }
    towers = _open_towers(plan, vision) if recipe.max_size else {}
    if (
        recipe.max_size
        and plan.vision_model
        and (table := plan.vision_model.copied_to_head) in sizes
    ):
        sizes[table] = {weight_format: 2 * size for weight_format, size in sizes[table].items()}
    if recipe.bpw:
        sizes = {name: some for name, some in sizes.items() if name in streamed.layers}
    sizes |= towers
    smallest = {name: min(some, key=some.__getitem__) for name, some in sizes.items()}
    floor = replace(plan, formats={**plan.formats, **smallest})
    limit = _weight_limit(floor, recipe, files)
    sensitivities = _sensitivities(streamed, windows, recipe, listener)
    choices = _choices(plan, sizes, sensitivities, listener)
    if vision and towers:
        choices |= _tower_choices(plan, {name: choices[name] for name in towers}, vision, listener)
    room = limit - _counted(floor, recipe) + sum(sizes[name][smallest[name]] for name in sizes)
    while True:
        chosen = allocate(choices, room)
        formats = {
            name: choice.weight_format for name, choice in chosen.items() if choice.weight_format
        }
        fitted = replace(plan, formats={**plan.formats, **formats})
        if (excess := _counted(fitted, recipe) - limit) <= 0:
            return fitted
        room -= excess  # the headers grow a little with the tensors


def _counted(plan: Plan, recipe: Recipe) -> int:
    """Return the bytes that the budget is about. --bpw is the language model's."""
    return plan.size - (plan.vision_bytes if recipe.bpw else 0)


def _sizes(plan: Plan, name: str) -> dict[WeightFormat, int]:
    shape = plan.weights[f"{name}.weight"].shape
    formats = (WeightFormat(bits, group) for bits in BITS for group in GROUP_SIZES)
    return {
        weight_format: weight_format.stored_bytes(shape, plan.dtype)
        for weight_format in formats
        if shape[-1] % weight_format.group_size == 0
        and (name not in plan.fixed or weight_format == plan.formats[name])
    }


def _open_towers(plan: Plan, vision: VisionSetup | None) -> dict[str, dict[WeightFormat, int]]:
    """Return the sizes of the towers' layers that pictures reach, and that may be quantized."""
    if not (vision and vision.streamed and vision.chats):
        return {}
    reached = set(vision.streamed.towers.wiring.order) - plan.fixed
    sizes = {name: _sizes(plan, name) for name in vision.layers if name in reached}
    return {name: some for name, some in sizes.items() if some}


def _tower_choices(
    plan: Plan, choices: Mapping[str, list[Choice]], vision: VisionSetup, listener: Listener
) -> dict[str, list[Choice]]:
    """Scale the layers' weight errors to KL, by one trial of them all, and let each stay float."""
    tried = {
        name: next(c for c in some if c.weight_format and c.weight_format.bits == _TRIAL_BITS)
        for name, some in choices.items()
    }
    formats = {name: choice.weight_format for name, choice in tried.items() if choice.weight_format}
    rate = rounding_kl(vision, formats, listener) / (sum(c.loss for c in tried.values()) or 1)
    return {
        name: [
            *(replace(choice, loss=choice.loss * rate * _PICTURE_SHARE) for choice in some),
            Choice(None, plan.weights[f"{name}.weight"].size * plan.dtype.size, 0.0),
        ]
        for name, some in choices.items()
    }


def _weight_limit(floor: Plan, recipe: Recipe, files: Mapping[str, bytes]) -> int:
    """The bytes that the safetensors files may take. --max-size is for the whole folder."""
    size = _counted(floor, recipe)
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


def _sensitivities(
    streamed: StreamedNetwork, windows: Windows, recipe: Recipe, listener: Listener
) -> dict[str, Sensitivity]:
    try:
        return measure_sensitivities(streamed, windows, listener, recipe.method)
    except NoGradients as error:
        listener.warn(
            f"Bits are shared out by weight error alone, which is a poorer guide. {error}"
        )
        return {}


def _choices(
    plan: Plan,
    sizes: Mapping[str, Mapping[WeightFormat, int]],
    sensitivities: Mapping[str, Sensitivity],
    listener: Listener,
) -> dict[str, list[Choice]]:
    """Quantize some rows of each layer at every precision, and see what that would cost."""
    choices: dict[str, list[Choice]] = {}
    rates = []  # KL for each unit of squared relative error, in the layers that have both
    for done, (name, some) in enumerate(sizes.items(), 1):
        weight = plan.weights[f"{name}.weight"]
        height, most = weight.size // weight.shape[-1], _MOST_WEIGHTS // weight.shape[-1]
        count = min(height, max(_FEWEST_ROWS, min(height // _ROW_SHARE, most)))
        if sensitivity := sensitivities.get(name):
            rows, importance = sensitivity.sample(count), sensitivity.importance
        else:
            rows, importance = np.linspace(0, height - 1, count).astype(np.intp), None
        sample = take_rows(weight, rows)
        norm = float(np.square(sample, dtype=np.float64).sum()) or 1.0
        choices[name] = []
        for weight_format, size in some.items():
            error = search(sample, importance, weight_format, plan.storage).dense() - sample
            loss = relative = float(np.square(error, dtype=np.float64).sum()) / norm
            if sensitivity and relative:
                loss = sensitivity.kl(error, rows)
                rates.append(loss / relative)
            choices[name].append(Choice(weight_format, size, loss))
        listener.progress(TRYING, done, len(sizes))
    typical = statistics.median(rates) if rates else 1.0
    for name in sizes.keys() - sensitivities.keys():
        choices[name] = [replace(choice, loss=choice.loss * typical) for choice in choices[name]]
    return choices
