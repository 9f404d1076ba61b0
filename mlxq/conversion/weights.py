"""Fills a folder with a job's weights."""

from itertools import pairwise
from pathlib import Path

from mlxq.conversion.calibration import CalibrationPass
from mlxq.conversion.job import Job
from mlxq.conversion.layer_writer import WeightFiles
from mlxq.conversion.memory import bounded_cache, cache_bytes
from mlxq.conversion.solving import Solver, round_plainly
from mlxq.cpu.arrays import floats
from mlxq.listener import Listener
from mlxq.quantize import native
from mlxq.ranks import Ranks
from mlxq.report.record import LayerRecord


def write_weights(
    job: Job, folder: Path, journal: str | None, ranks: Ranks | None, listener: Listener
) -> tuple[LayerRecord, ...]:
    """Each layer's record, in the model's order. Given a `journal` key, the work can resume."""
    plan, streamed = job.plan, job.streamed
    quantized = [name for name in streamed.order if plan.precisions[name]]
    solver = Solver(plan.storage, ranks)
    cache = cache_bytes(streamed, job.request.recipe, job.windows)
    with bounded_cache(cache), WeightFiles(folder, plan, journal) as files:
        if files.written:
            listener.note(f"Resuming: {len(files.written)} of {len(quantized)} layers are done.")

        def advance() -> None:
            listener.progress("Quantizing", len(files.written), len(quantized))

        if job.windows is not None:
            if not native.IS_NATIVE:
                listener.warn("The C search was not built, so its slower NumPy twin runs.")
            feedback = job.request.recipe.method == "gptq"
            CalibrationPass(streamed, plan, files, solver, feedback, advance).run(job.windows)
        following = dict(pairwise(quantized))
        for name in quantized:
            if name not in files.written and (precision := plan.precisions[name]):
                weight = plan.network.weights[f"{name}.weight"].load()
                if name in following:
                    plan.network.weights[f"{following[name]}.weight"].read_ahead()
                if job.windows is None:
                    packed, method = round_plainly(weight, precision, plan.dtype), "rtn"
                else:
                    solved = solver.solve(floats(weight), precision, None)
                    packed, method = solved.packed, solved.method
                files.add_quantized(name, floats(weight), packed, method)
                advance()
        files.add_floats()
        records = files.finish()
    return tuple(records[name] for name in streamed.order)
