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
    plan, streamed = job.plan, job.streamed
    quantized = [name for name in streamed.order if plan.precisions[name]]

    def advance(name: str) -> None:
        listener.progress(QUANTIZING, len(writer.written), len(quantized))

    with LayerWriter(folder, plan, advance) as writer:
        writer.resume(ranks)
        if writer.written:
            listener.note(f"Resuming: {len(writer.written)} of {len(quantized)} layers are done.")
        due = sorted(filter(writer.is_due, quantized), key=lambda name: name == streamed.head)
        sizes = [streamed.weight(name).size for name in due]
        listener.begin(QUANTIZING, [0] * len(writer.written) + sizes)
        solver = Solver(streamed, writer, plan.storage, ranks)
        if job.windows is not None:
            if not native.IS_NATIVE:
                listener.warn("The C search was not built, so its slower NumPy fallback runs.")
            calibrate(streamed, job.windows, writer, solver, job.request.recipe.method.feedback)
        for name in filter(writer.is_due, due):
            if job.windows is None:
                solver.round_plainly(name)
            else:
                solver.solve([name], None)
        records = writer.finish()
    return tuple(records[name] for name in streamed.order)
