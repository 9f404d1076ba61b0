"""Fills a folder with a job's weights."""

from pathlib import Path

from mlxq.conversion.calibration import calibrate
from mlxq.conversion.job import Job
from mlxq.conversion.layer_writer import LayerWriter
from mlxq.conversion.progress import QUANTIZING, RunProgress
from mlxq.conversion.solving import Solver
from mlxq.quantize import native
from mlxq.ranks import Ranks
from mlxq.report.record import LayerRecord


def write_weights(
    job: Job, folder: Path, ranks: Ranks | None, listener: RunProgress
) -> tuple[LayerRecord, ...]:
    """Return each layer's record, in the model's order. Layers already in `folder` are kept."""
    plan, streamed, seeing = job.plan, job.streamed, job.seeing
    towers = {n: t for n, t in seeing.layers.items() if plan.precisions.get(n)} if seeing else {}
    order = [*towers, *streamed.order]
    quantized = [name for name in order if plan.precisions[name]]

    def advance(name: str) -> None:
        listener.progress(QUANTIZING, len(writer.written), len(quantized))

    def turn(name: str) -> tuple[bool, bool]:
        return name not in plan.carried, name == streamed.head

    with LayerWriter(folder, plan, advance) as writer:
        writer.resume(ranks)
        if writer.written:
            listener.note(f"Resuming: {len(writer.written)} of {len(quantized)} layers are done.")
        due = sorted(filter(writer.is_due, quantized), key=turn)
        sizes = [plan.weights[f"{name}.weight"].size for name in due]
        listener.begin(QUANTIZING, [0] * len(writer.written) + sizes)
        solver = Solver(streamed.layers | towers, plan, writer, ranks)
        for name in filter(plan.carried.__contains__, due):
            solver.carry(name)
        if job.windows is not None and not writer.is_complete:
            if not native.IS_NATIVE:
                listener.warn("The C search was not built, so its slower NumPy fallback runs.")
            feedback = job.request.recipe.method.feedback
            calibrate(streamed, job.windows, seeing, solver, feedback, listener)
        solver.solve_unreached(due, searches=job.windows is not None)
        records = writer.finish()
    return tuple(records[name] for name in order)
