"""A conversion's three sweeps. Each reads a block's weights in that block's turn, and resumes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from mlxq.conversion.calibration.feeds import Feeds
from mlxq.conversion.calibration.forward import ForwardSweep, Recipient
from mlxq.conversion.calibration.saved import SavedStatistics
from mlxq.conversion.calibration.stages import groups_of
from mlxq.conversion.held_out import HeldOut, held_out_texts
from mlxq.conversion.job import Job
from mlxq.conversion.layer_quantizer import LayerQuantizer
from mlxq.conversion.layer_writer import LayerWriter
from mlxq.conversion.mixed_precision.allocation import with_mixed_precision
from mlxq.conversion.mixed_precision.tower_costs import tower_costs
from mlxq.conversion.mixed_precision.weighing import Weighing
from mlxq.conversion.plan import Plan
from mlxq.conversion.progress import CALIBRATING, QUANTIZING, RunProgress
from mlxq.conversion.solvers import SOLVERS, LdlqSolver, Solver
from mlxq.files.array_journal import ArrayJournal
from mlxq.files.staging import measurements_of
from mlxq.listener import LOOKING, Listener
from mlxq.network.blocks import find_parts
from mlxq.network.held_block import one_block_held
from mlxq.network.replay import Replay
from mlxq.quantize import native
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
        return Swept(plans, _write(job, plans, folders, None, None, None, listener))
    if not native.IS_NATIVE:
        listener.warn("The C search was not built, so its slower NumPy fallback runs.")
    journal = ArrayJournal(measurements_of(folders[0]))
    wanted = {name for each in jobs for name in each.layers_to_solve}
    networks = [job.streamed, *([job.towers] if job.towers else [])]
    saved = SavedStatistics(journal, [g for each in networks for g in groups_of(each)], wanted)
    # A sequential method's layers are weighed as the default's, which needs no layer before them.
    first_solver = (LdlqSolver if method.sequential else SOLVERS[method])(job.plan.storage)
    held_out = [] if ranks and ranks.rank else held_out_texts(jobs, journal, listener)
    weighing = Weighing(jobs, saved, first_solver, journal)

    with ExitStack() as stack:
        parts = find_parts(job.streamed)
        source = one_block_held(job.streamed, parts)

        # 1. Forward: each layer's statistics, and the held-out text through the source.
        riders = weighing.open(stack, parts, source)
        riders += [rider for text in held_out for rider in text.open(stack, parts, source)]
        with ExitStack() as feeds:
            _calibrate(
                job, job.text.first, Feeds(feeds, source), first_solver, saved, listener,
                pictures=not method.sequential, riders=riders,
                progress=partial(listener.progress, CALIBRATING),
            )  # fmt: skip
        for text in held_out:
            text.finish()

        # 2. Backward: each layer's cost in each format.
        costs = weighing.costs(listener)
    del source, riders
    plans = [_agreed(_allocated(each, costs, listener), ranks) for each in jobs]

    # 3. Forward: solve and write.
    solver = SOLVERS[method](job.plan.storage, weighing.fisher())
    layers = _write(job, plans, folders, solver, saved, ranks, listener)
    return Swept(plans, layers, None if costs is None else weighing.costs_before_head(), held_out)


def _calibrate(
    job: Job,
    windows: Windows,
    feeds: Feeds,
    solver: Solver,
    recipient: Recipient,
    listener: Listener,
    pictures: bool = True,
    riders: Sequence[Replay] = (),
    progress: Callable[[int, int], None] = lambda done, total: None,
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
    ForwardSweep(opened, job.streamed.layers, solver, recipient, riders, progress).run()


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


def _write(
    job: Job,
    plans: Sequence[Plan],
    folders: Sequence[Path],
    solver: Solver | None,
    saved: SavedStatistics | None,
    ranks: Ranks | None,
    listener: RunProgress,
) -> list[tuple[LayerRecord, ...]]:
    """Return each layer's record, in the model's order. Layers already in a folder are kept."""
    streamed, is_sequential = job.streamed, job.request.recipe.method.sequential and saved
    towers = [n for n in job.layers if n not in streamed.layers and plans[0].formats.get(n)]
    order, quantizers = [*towers, *streamed.order], list[LayerQuantizer]()
    turns = sorted(order, key=lambda name: (name not in job.plan.carried, name == streamed.head))
    total = sum(bool(plan.formats[name]) for plan in plans for name in order)

    def written() -> int:
        return sum(len(each.writer.written) for each in quantizers)

    def advance(name: str) -> None:
        listener.progress(QUANTIZING, written(), total)

    with ExitStack() as stack:
        for plan, folder in zip(plans, folders, strict=True):
            writer = stack.enter_context(LayerWriter(folder, plan, advance))
            writer.resume(ranks)
            quantizers.append(LayerQuantizer(job.layers, plan, writer, solver, ranks))
        if written():
            listener.note(f"Resuming: {written()} of {total} layers are done.")
        # A family is written block by block, unless each follows its own quantized layers.
        passes = [[each] for each in quantizers] if is_sequential else [quantizers]
        due = [n for some in passes for n in turns for each in some if each.is_due(n)]
        sizes = [job.plan.weights[f"{name}.weight"].size for name in due]
        listener.begin(QUANTIZING, [0] * written() + sizes)
        for together in passes:
            for each in together:
                for name in filter(each.is_due, each.plan.carried):
                    each.carry(name)
            if is_sequential:
                _solve_in_sequence(job, together[0], listener)
            for group in saved.groups if saved and not is_sequential else ():
                assert saved is not None
                with saved.open(group[0]) as statistics:
                    for each in together:
                        if names := list(filter(each.is_due, group)):
                            each.take(names, statistics)
            for each in together:
                each.quantize_unseen(turns)
        records = [each.writer.finish() for each in quantizers]
    return [tuple(found[name] for name in order) for found in records]


def _solve_in_sequence(job: Job, quantizer: LayerQuantizer, listener: Listener) -> None:
    """Quantize each layer on the inputs that those before it give, once they are quantized."""
    assert job.text is not None and quantizer.solver is not None
    if job.towers:  # their own sweep looks up the chats' text, so the tables must be final by then
        quantizer.quantize_unseen(filter(job.streamed.is_table, job.streamed.wiring.order))
    with ExitStack() as stack:
        feeds = Feeds(stack, job.streamed.weight, quantizer.weight_so_far)
        _calibrate(job, job.text.fitted, feeds, quantizer.solver, quantizer, listener)
