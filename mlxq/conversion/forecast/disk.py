"""How much disk a conversion takes: its download, its output, and what waits between the sweeps."""

import math
import shutil
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlxq.conversion.calibration.stages import groups_of
from mlxq.conversion.calibration.statistics import EXAMPLES
from mlxq.conversion.job import Job
from mlxq.evaluation.quality import SCORED_TOKENS
from mlxq.models.layer_names import block_number
from mlxq.network.streaming import StreamedNetwork
from mlxq.quantize.ldlq import RANK
from mlxq.quantize.methods import IMATRIX
from mlxq.quantize.yaqa import band_for

_BESIDE_DIRECTIONS = 16  # floats for each column: the importance, the diagonal, the openings
_BANDED = 0.3  # of the rows make up for each other; with a sequential method's text, up to all
_STATES_A_TOKEN = 3  # a block's input, and the outputs of its two halves


@dataclass(frozen=True)
class Disk:
    place: Path  # a folder on it that exists
    needed: int
    free: int


def disks_for(needs: Sequence[tuple[Path, int]]) -> list[Disk]:
    """Return each disk that these folders are or will be on, with the sum of their bytes."""
    places, sums = dict[int, Path](), Counter[int]()
    for folder, size in needs:
        place = _existing(folder)
        places.setdefault(device := place.stat().st_dev, place)
        sums[device] += size
    return [Disk(places[n], size, shutil.disk_usage(places[n]).free) for n, size in sums.items()]


def needs_of(jobs: Sequence[Job]) -> list[tuple[Path, int]]:
    """Return the most bytes that the output's folder and TMPDIR get."""
    drafts = sum(job.draft_head.size for job in jobs if job.draft_head)
    beside, temporary = jobs[0].output.resolve().parent, Path(tempfile.gettempdir())
    scratch, recipe = _scratch(jobs), jobs[0].request.recipe
    is_one_disk = _existing(beside).stat().st_dev == temporary.stat().st_dev
    if is_one_disk and not (recipe.method.sequential or recipe.stream):
        scratch -= sum(job.most_bytes for job in jobs)  # it is gone before the weights are written
    return [(beside, staged_bytes(jobs) + drafts), *([(temporary, scratch)] if scratch > 0 else [])]


def staged_bytes(jobs: Sequence[Job]) -> int:
    """Return the bytes of the folders, and of the measurements that lie beside them meanwhile."""
    job, method = jobs[0], jobs[0].request.recipe.method
    files = sum(map(len, job.checkpoint.files.values()))
    written = sum(each.most_bytes + files for each in jobs)
    if job.text is None:
        return written
    floats = (1 + len(jobs)) * SCORED_TOKENS * _width(job.streamed)  # the held-out text's states
    if job.request.recipe.stream:  # the states before a block, and those that replace them
        return written + 4 * (3 * floats + 2 * job.text.first.size * _width(job.streamed))
    for network in filter(None, (job.streamed, job.towers)):
        for name, used in _observed(network).items():
            *matrices, _, columns = network.layers[name].shape
            stack = math.prod(matrices)
            rank = min(RANK, columns // 4, int(job.text.first.size * used / stack / 4))
            each = 1 if method is IMATRIX else rank + _BESIDE_DIRECTIONS
            floats += columns * (stack * each + EXAMPLES)
    for name in job.streamed.wiring.called_once if method.across_rows else ():
        rows = job.streamed.layers[name].shape[-2]
        share = 1 if method.sequential else _BANDED
        floats += int(share * rows * min(rows, band_for(job.text.probed.size)))
    return written + 4 * floats


def _existing(folder: Path) -> Path:
    return next(each for each in (folder.resolve(), *folder.resolve().parents) if each.exists())


def _scratch(jobs: Sequence[Job]) -> int:
    """Return the bytes of the activations that wait in TMPDIR."""
    job, method = jobs[0], jobs[0].request.recipe.method
    if (text := job.text) is None:
        return 0
    streamed, width = job.streamed, _width(job.streamed)
    inputs, experts = Counter[int | None](), 0.0
    for name, used in _observed(streamed).items():
        *matrices, _, columns = streamed.layers[name].shape
        inputs[block_number(name)] += 0 if method is IMATRIX else int(used * columns)
        experts = max(experts, used * columns if matrices else 0)
    riding = text.first.size + (1 + len(jobs)) * SCORED_TOKENS
    probed = 0 if job.request.recipe.stream else text.probed.size
    floats = width * (len(inputs) * probed + _STATES_A_TOKEN * riding)
    floats += text.first.size * max(inputs.values(), default=0)
    if method.sequential:  # the source's and the quantized model's, once the first sweeps are over
        floats = max(floats, 2 * text.fitted.size * int(_STATES_A_TOKEN * width + experts))
    return 4 * floats


def _observed(streamed: StreamedNetwork) -> Mapping[str, float]:
    """Return the layers whose inputs are kept, with the rows that a token gives each."""
    uses = streamed.wiring.uses
    return {group[0]: uses[group[0]] for group in groups_of(streamed) if group[0] in uses}


def _width(streamed: StreamedNetwork) -> int:
    return streamed.layers[streamed.head].shape[-1] if streamed.head else streamed.wiring.widest
