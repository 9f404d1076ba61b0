"""Fills folders with their jobs' weights."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from mlxq.conversion.calibration.sequential import calibrate
from mlxq.conversion.fisher import Fisher
from mlxq.conversion.job import Job
from mlxq.conversion.layer_quantizer import Solver
from mlxq.conversion.layer_writer import LayerWriter
from mlxq.conversion.progress import QUANTIZING, RunProgress
from mlxq.files.scratch import Scratch
from mlxq.quantize import native
from mlxq.ranks import Ranks
from mlxq.report.record import LayerRecord


def write_weights(
    jobs: Sequence[Job], folders: Sequence[Path], ranks: Ranks | None, listener: RunProgress
) -> list[tuple[LayerRecord, ...]]:
    """Return each layer's record, in the model's order. Layers already in a folder are kept.

    The jobs differ only in their bits, so one calibration serves them all. With feedback it follows
    the layers that are quantized so far, and each needs its own.
    """
    first = jobs[0]
    streamed, vision, method = first.streamed, first.vision, first.request.recipe.method
    planned = first.plan.formats
    towers = {n: t for n, t in vision.layers.items() if planned.get(n)} if vision else {}
    order, solvers = [*towers, *streamed.order], list[Solver]()
    quantized = [name for name in order if planned[name]]
    total = len(quantized) * len(jobs)

    def written() -> int:
        return sum(len(solver.writer.written) for solver in solvers)

    def advance(name: str) -> None:
        listener.progress(QUANTIZING, written(), total)

    def turn(name: str) -> tuple[bool, bool]:
        return name not in first.plan.carried, name == streamed.head

    def due(solver: Solver) -> list[str]:
        return sorted(filter(solver.writer.is_due, quantized), key=turn)

    with ExitStack() as stack:
        for job, folder in zip(jobs, folders, strict=True):
            writer = stack.enter_context(LayerWriter(folder, job.plan, advance))
            writer.resume(ranks)
            solvers.append(Solver(streamed.layers | towers, job.plan, writer, ranks))
        if written():
            listener.note(f"Resuming: {written()} of {total} layers are done.")
        is_open = any(set(due(solver)) - solver.plan.carried.keys() for solver in solvers)
        if method.gradients and first.windows is not None and is_open:
            scratch = stack.enter_context(Scratch())
            fisher = Fisher.measure(streamed, first.windows, scratch, listener)
            solvers[:] = [replace(solver, fisher=fisher) for solver in solvers]
        passes = [[solver] for solver in solvers] if method.feedback else [solvers]
        sizes = [
            solver.plan.weights[f"{name}.weight"].size
            for together in passes
            for name in sorted(quantized, key=turn)
            for solver in together
            if solver.writer.is_due(name)
        ]
        listener.begin(QUANTIZING, [0] * written() + sizes)
        for together in passes:
            for solver in together:
                for name in filter(solver.plan.carried.__contains__, due(solver)):
                    solver.carry(name)
            if first.windows is not None and any(map(due, together)):
                if not native.IS_NATIVE:
                    listener.warn("The C search was not built, so its slower NumPy fallback runs.")
                opening = len(first.tokenizer.opening_ids)
                calibrate(streamed, first.windows, opening, vision, together, method, listener)
            for solver in together:
                solver.solve_unreached(due(solver), searches=first.windows is not None)
        records = [solver.writer.finish() for solver in solvers]
    return [tuple(found[name] for name in order) for found in records]
