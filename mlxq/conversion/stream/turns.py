"""In which turns of the sweep each byte of the source is read."""

from collections.abc import Sequence

from mlxq.conversion.calibration.stages import stages_of
from mlxq.conversion.job import Job
from mlxq.hub.outline import Outline
from mlxq.hub.shards import END, Piece, Shards
from mlxq.models.layer_names import block_number
from mlxq.network.blocks import parts_of


def turns_of(job: Job) -> dict[str, int]:
    """Return the stage of the forward sweep in which each layer that is called gets its inputs."""
    stages = enumerate(stages_of(job.streamed, sequential=False))
    return {name: turn for turn, stage in stages for group in stage.groups for name in group}


def shards_for(jobs: Sequence[Job], outline: Outline) -> Shards:
    job, turns = jobs[0], turns_of(jobs[0])
    streamed, parts = job.streamed, parts_of(job.streamed)
    ends = {parts.block_of.get(name): turn for name, turn in turns.items()}
    # Norms and the like are read at the start, and must meet their checksum before their turn.
    starts = {block_number(name): turn for name, turn in reversed(turns.items())}
    starts[None] = max(turns.values(), default=0)
    spans: dict[str, tuple[float, float]] = {
        name: (starts.get(block_number(name), END), END) for name in streamed.network.weights
    }
    for name, turn in turns.items():
        block = parts.block_of.get(name)
        # Floats are copied last, and the head scores. A resumed run looks at the pictures again.
        is_kept = any(each.plan.formats[name] is None for each in jobs) or name == streamed.head
        is_kept |= block not in parts.modules or bool(job.towers and streamed.is_table(name))
        first = 0 if streamed.layers[name].kind == "embedding" else turn
        spans[f"{name}.weight"] = first, END if is_kept else ends[block]
    towers = job.plan.weights.keys() - streamed.network.weights.keys() if job.towers else ()
    spans |= dict.fromkeys(towers, (0, END))
    tensors = [(each, spans.get(name, (END, END))) for name, each in job.plan.weights.items()]
    if job.draft_head:
        tensors += [(each, (END, END)) for each in job.draft_head.weights.values()]
    used = (
        (file, Piece(start, stop, *span))
        for tensor, span in tensors
        for file, start, stop in tensor.extents
    )
    return Shards(outline.stand_ins, used)
