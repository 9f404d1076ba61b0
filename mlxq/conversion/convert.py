"""A conversion from start to finish: the folder, its report and its card."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from mlxq.conversion.awake import kept_awake
from mlxq.conversion.draft_head import draft_output, write_draft_head
from mlxq.conversion.job import Job, prepare
from mlxq.conversion.memory import HELD_OUT_TOKENS, blame_batch
from mlxq.conversion.progress import RunProgress
from mlxq.conversion.request import Request
from mlxq.conversion.weights import write_weights
from mlxq.converters.checkpoint import SourceOptions
from mlxq.converters.source import open_checkpoint
from mlxq.device import full_precision, random_state_kept
from mlxq.errors import MlxqError
from mlxq.evaluate.evaluation import evaluate
from mlxq.evaluate.layer_losses import with_layer_losses
from mlxq.evaluate.pictures import chats_to_score, evaluate_pictures
from mlxq.files.mlx_folder import CARD, is_weight_file, sampled_digest
from mlxq.files.staging import check_free_space, staged_folder
from mlxq.files.textfiles import write_files
from mlxq.listener import Listener, Quiet
from mlxq.network.build import build_network
from mlxq.network.sight import build_sight
from mlxq.ranks import Ranks, join_ranks
from mlxq.report.card import edited_card, model_card
from mlxq.report.record import CARRIED, Calibration, LayerRecord, Report, SourceRecord, write_report
from mlxq.report.verdict import DAMAGED_KL, damage_warning
from mlxq.text.windows import held_out_windows


@full_precision()
@kept_awake()
@random_state_kept()
def run_conversion(request: Request, listener: RunProgress) -> tuple[Path, Report | None]:
    """The new folder and its report. A rank that only helped has no report."""
    ranks = join_ranks()
    writes = ranks is None or ranks.rank == 0
    job = prepare(request, listener, writes)
    if ranks and len(set(ranks.all_gather(job.fingerprint.encode()))) > 1:
        raise MlxqError("The ranks differ in their source, flags, text or version of mlxq.")
    if ranks and not writes:
        _assist(job, ranks, listener)
        return job.output, None

    sources = request.inputs(job.checkpoint.origin)
    key = _journal_key(job, sources) if request.recipe.calibrates else None
    with (
        _draft_head_beside(job, sources, listener),
        staged_folder(
            job.output, force=request.force, sources=sources, job=key, listener=listener
        ) as folder,
    ):
        check_free_space(folder, job.plan.size)
        _write_side_files(job, folder)
        # Without calibration, the other ranks have nothing to share in.
        report = _describe(job, write_weights(job, folder, ranks if key else None, listener))
        if job.windows is not None:
            try:
                report = _measured(report, job, folder, listener)
            except Exception as error:  # even a bug in scoring must not hold back the model
                cause = error if isinstance(error, MlxqError) else f"mlxq failed with {error!r}."
                listener.warn(f"The model is written, but not scored. {cause}")
        write_report(report, folder)
        _write_card(report, job, folder, listener)
        _meet(ranks)
    with suppress(MlxqError):  # the folder is whole, whatever becomes of the others now
        _meet(ranks)
    if warning := damage_warning(report):
        listener.warn(warning)
    return job.output, report


@contextmanager
def _draft_head_beside(job: Job, sources: list[Path], listener: Listener) -> Iterator[None]:
    """Write the draft head now, if there is one, and publish it once the model is."""
    if job.draft_head is None:
        yield
        return
    output = draft_output(job.output)
    with staged_folder(output, force=job.request.force, sources=sources) as folder:
        write_draft_head(job.draft_head, job.checkpoint, folder, job.windows is not None)
        yield
    listener.note(
        f"Wrote the multi-token prediction head to {output}, for mlx-vlm's --draft-model."
    )


def _assist(job: Job, ranks: Ranks, listener: RunProgress) -> None:
    """Solve this rank's share of each layer, then wait until the first has published."""
    if job.windows is not None:
        # The same name each time, so that a rerun clears what a killed one left.
        key = hashlib.sha256(f"{os.getuid()} {job.output.absolute()} {ranks.rank}".encode())
        work = Path(tempfile.gettempdir(), f"mlxq-{key.hexdigest()[:16]}")
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir(mode=0o700)
        try:
            (folder := work / "new").mkdir()
            check_free_space(folder, job.plan.size)
            write_weights(job, folder, ranks, listener)
        finally:
            shutil.rmtree(work, ignore_errors=True)
    _meet(ranks)
    _meet(ranks)


def _meet(ranks: Ranks | None) -> None:
    if ranks:
        ranks.all_gather(b"")


def _journal_key(job: Job, sources: list[Path]) -> str:
    """Return a name for the job, which also changes with any file that the job reads."""
    origin, adapter = job.checkpoint.origin, job.request.options.adapter
    # Configs and manifests say how the weights are decoded.
    folders = {file.parent for file in origin.weight_files} | set(filter(Path.is_dir, sources))
    beside = [file for folder in sorted(folders) for file in sorted(folder.glob("*.json"))]
    files = [f for f in (*sources, *(adapter.glob("*") if adapter else ())) if f.is_file()]
    stamps = [(file.name, file.stat().st_mtime_ns) for file in files]
    content = sampled_digest([*files, *filter(Path.is_file, beside)])
    facts = (job.fingerprint, job.command, stamps, content)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _write_side_files(job: Job, folder: Path) -> None:
    """Write the config and the source's small files, before the work that takes long."""
    for path in folder.iterdir():  # a run that stopped may have had others
        if not is_weight_file(path.name):
            (shutil.rmtree if path.is_dir() else os.remove)(path)
    write_files(folder, job.checkpoint.files)
    job.plan.write_config(folder)


def _describe(job: Job, layers: tuple[LayerRecord, ...]) -> Report:
    plan, recipe, origin = job.plan, job.request.recipe, job.checkpoint.origin
    calibration = None
    is_carried = all(layer.method in (None, CARRIED) for layer in layers)
    if job.windows is not None and not is_carried:
        file = recipe.calibration.name if recipe.calibration else None
        pictures = len(job.seeing.chats) if job.seeing else 0
        calibration = Calibration(file=file, tokens=job.windows.size, pictures=pictures)
    usual = plan.usual
    return Report(
        source=SourceRecord(name=origin.name, hub_id=origin.hub_id, revision=origin.revision),
        command=job.command,
        method=(CARRIED if is_carried else recipe.method.name) if usual else None,
        bits=usual.bits if usual else None,
        group_size=usual.group_size if usual else None,
        dtype=plan.storage,
        calibration=calibration,
        parameters=plan.parameters,
        bytes_before=sum(file.stat().st_size for file in origin.weight_files),
        bytes_after=plan.size,
        vision_parameters=plan.sight.parameters if plan.sight else 0,
        vision_bytes=plan.vision_bytes,
        layers=layers,
    )


@full_precision()
def _measured(report: Report, job: Job, folder: Path, listener: Listener) -> Report:
    """Return the report with its quality, scored from the files so that a writing fault shows."""
    options = SourceOptions(trust_remote_code=job.request.options.trust_remote_code)
    quiet = Quiet(listener)
    written = build_network(open_checkpoint(str(folder), options, quiet), quiet)
    count = -(-HELD_OUT_TOKENS // job.window_length)
    windows = held_out_windows(job.tokenizer, count, job.window_length)
    quality = evaluate(job.streamed, [written], windows, listener)[0].quality()
    if (seeing := job.seeing) and seeing.streamed and seeing.processor:
        chats = chats_to_score(seeing.processor, HELD_OUT_TOKENS)
        sight = build_sight(written, quiet)
        (on_pictures,) = evaluate_pictures(seeing.streamed, [sight], chats, listener)
        report = replace(report, picture_quality=on_pictures)
    # Swapped alone into the source, a gptq layer would be blamed for the errors that it corrects.
    if quality.kl >= DAMAGED_KL and not job.request.recipe.method.feedback:
        try:
            report = with_layer_losses(
                report, job.streamed, written, job.tokenizer, listener, blame_batch(job.streamed)
            )
        except MlxqError as error:
            listener.warn(f"The layers' shares of the KL are left out. {error}")
    elif total := sum(job.plan.losses.values()):
        shares = {name: quality.kl * loss / total for name, loss in job.plan.losses.items()}
        layers = tuple(replace(layer, kl=shares.get(layer.name)) for layer in report.layers)
        report = replace(report, layers=layers)
    return replace(report, quality=quality)


def _write_card(report: Report, job: Job, folder: Path, listener: Listener) -> None:
    if (card := edited_card(job.output)) is not None:
        listener.warn(f"Kept your edited {job.output / CARD}. Any figures in it are the old ones.")
    else:
        card = model_card(report, job.checkpoint.origin, job.checkpoint.config).encode()
    (folder / CARD).write_bytes(card)
