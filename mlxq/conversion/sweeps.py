"""A conversion's three sweeps. Each reads a block's weights in that block's turn, and resumes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from mlxq.conversion.calibration.feeds import Feeds
from mlxq.conversion.calibration.forward import AtBlock, ForwardSweep, Recipient
from mlxq.conversion.calibration.saved import SavedStatistics
from mlxq.conversion.calibration.stages import groups_of
from mlxq.conversion.folder_writers import FolderWriters
from mlxq.conversion.held_out import HeldOut, held_out_texts
from mlxq.conversion.job import Job
from mlxq.conversion.layer_quantizer import LayerQuantizer
from mlxq.conversion.mixed_precision.allocation import with_mixed_precision
from mlxq.conversion.mixed_precision.tower_costs import tower_costs
from mlxq.conversion.mixed_precision.weighing import Weighing
from mlxq.conversion.plan import Plan
from mlxq.conversion.progress import CALIBRATING, RunProgress
from mlxq.conversion.solvers import SOLVERS, LdlqSolver, Solver
from mlxq.files.array_journal import ArrayJournal
from mlxq.files.staging import measurements_of
from mlxq.listener import LOOKING, Listener
from mlxq.network.held_block import one_block_held
from mlxq.network.replay import Replay
from mlxq.quantize.formats import WeightFormat
from mlxq.ranks import Ranks
from mlxq.report.record import LayerRecord
from mlxq.sensitivity.costs import Costs
from mlxq.text.windows import Windows


@dataclass(frozen=True)
class Swept:
    """What the sweeps leave beside the weight files."""

    plans: Sequence[Plan]  # with each layer's format as it was chosen
    layers: Sequence[tuple[LayerRecord, ...]]
    costs: Costs | None = None  # but for the head's
    held_out: Sequence[HeldOut] = ()


def sweep(
    jobs: Sequence[Job], folders: Sequence[Path], ranks: Ranks | None, listener: RunProgress
) -> Swept:
    """Fill each job's folder with its weights. The jobs differ only in their bits."""
    job, method = jobs[0], jobs[0].request.recipe.method
    if job.text is None:
        plans = [each.plan for each in jobs]
        with ExitStack() as stack:
            writers = FolderWriters(stack, job, plans, folders, None, None, listener)
            return Swept(plans, writers.finish())
    journal = ArrayJournal(measurements_of(folders[0]))
    wanted = {name for each in jobs for name in each.layers_to_solve}
    networks = [job.streamed, *([job.towers] if job.towers else [])]
    saved = SavedStatistics(journal, [g for each in networks for g in groups_of(each)], wanted)
    # A sequential method's layers are weighed as the default's, which needs no layer before them.
    first_solver = (LdlqSolver if method.sequential else SOLVERS[method])(job.plan.storage)
    held_out = [] if ranks and ranks.rank else held_out_texts(jobs, journal, listener)
    weighing = Weighing(jobs, saved, first_solver, journal)

    with ExitStack() as stack:
        source = one_block_held(job.streamed)

        # 1. Forward: each layer's statistics, and the held-out text through the source.
        riders = weighing.open(stack, source)
        riders += [rider for text in held_out for rider in text.open(stack, source)]
        with ExitStack() as feeds:
            calibrate(
                job, job.text.first, Feeds(feeds, source), first_solver, saved, listener, riders,
                progress=partial(listener.progress, CALIBRATING), pictures=not method.sequential,
            )  # fmt: skip
        for text in held_out:
            text.finish()

        # 2. Backward: each layer's cost in each format.
        costs = weighing.costs(listener)
    del source, riders
    plans = [_agreed(_allocated(each, costs, listener), ranks) for each in jobs]

    # 3. Forward: solve and write.
    solver = SOLVERS[method](job.plan.storage, weighing.fisher())
    with ExitStack() as stack:
        writers = FolderWriters(stack, job, plans, folders, solver, ranks, listener)
        writers.carry(job.layers)
        for quantizer in writers.quantizers if method.sequential else ():
            _solve_in_sequence(job, quantizer, listener)
        for group in () if method.sequential else saved.groups:
            with saved.open(group[0]) as statistics:
                writers.take(group, statistics)
        layers = writers.finish()
    return Swept(plans, layers, None if costs is None else weighing.costs_before_head(), held_out)


def calibrate(
    job: Job,
    windows: Windows,
    feeds: Feeds,
    solver: Solver,
    recipient: Recipient,
    listener: Listener,
    riders: Sequence[Replay] = (),
    at_block: AtBlock = lambda opening, replays: None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    pictures: bool = True,
) -> None:
    """Sweep the towers, if pictures are to go through them, and then the language model."""
    opened = [feeds.of_text(job.streamed, windows, len(job.tokenizer.opening_ids))]
    vision = job.vision if pictures and any(map(recipient.is_due, job.layers)) else None
    if vision and vision.streamed and vision.chats:
        towers = Feeds(feeds.stack, vision.streamed.towers.weight, feeds.quantized)
        feed = towers.of_towers(vision.streamed, vision.chats)
        listener.progress(LOOKING, 0, len(vision.chats))
        ForwardSweep([feed], vision.layers, solver, recipient).run()
        opened.append(feeds.after_towers(feed, vision.streamed, vision.chats, listener))
    ForwardSweep(opened, job.streamed.layers, solver, recipient, riders, at_block, progress).run()


def _allocated(job: Job, costs: Costs | None, listener: Listener) -> Plan:
    if job.budget is None:
        return job.plan
    towers = {n: sizes for n, sizes in job.budget.sizes.items() if n not in job.streamed.layers}
    of_towers = tower_costs(job.vision, towers, listener) if job.vision and towers else {}
    return with_mixed_precision(job.plan, job.budget, costs or {}, of_towers, job.streamed)


def _agreed(plan: Plan, ranks: Ranks | None) -> Plan:
    """Return the first rank's plan. Machines that round differently may choose differently."""
    if ranks is None:
        return plan
    first = ranks.all_gather(msgspec.json.encode(plan.formats))[0]
    return plan.with_formats(msgspec.json.decode(first, type=dict[str, WeightFormat | None]))


def _solve_in_sequence(job: Job, quantizer: LayerQuantizer, listener: Listener) -> None:
    """Quantize each layer on the inputs that those before it give, once they are quantized."""
    assert job.text is not None and quantizer.solver is not None
    if job.towers:  # their own sweep looks up the chats' text, so the tables must be final by then
        quantizer.quantize_unseen(filter(job.streamed.is_table, job.streamed.wiring.order))
    with ExitStack() as stack:
        feeds = Feeds(stack, job.streamed.weight, quantizer.weight_so_far)
        calibrate(job, job.text.fitted, feeds, quantizer.solver, quantizer, listener)
