"""A conversion from start to finish: the folder, its report and its card."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mlxq.conversion.awake import kept_awake
from mlxq.conversion.draft_head import draft_output, write_draft_head
from mlxq.conversion.forecast.disk import disks_for, needs_of, staged_bytes
from mlxq.conversion.forecast.needs import check_before_download, needs_with_source
from mlxq.conversion.job import Job, prepare
from mlxq.conversion.progress import RunProgress
from mlxq.conversion.reporting import reports_of
from mlxq.conversion.request import ConversionRequest, published
from mlxq.conversion.stream.sweep import sweep_once
from mlxq.conversion.stream.turns import shards_for
from mlxq.conversion.sweeps import sweep
from mlxq.converters.containers.weight_files import could_be_weights
from mlxq.device import full_precision, random_state_kept
from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import CARD, is_weight_file, sampled_digest
from mlxq.files.staging import check_free_space, measurements_of, shards_of, staged_folder
from mlxq.files.textfiles import write_files
from mlxq.hub.outline import Outline, current_outline, outlining
from mlxq.listener import Listener
from mlxq.quantize import native
from mlxq.ranks import Ranks, join_ranks
from mlxq.report.card import model_card, renewed_card
from mlxq.report.command import Command
from mlxq.report.record import (
    Report,
    write_report,
)
from mlxq.report.verdict import damage_warning


@dataclass(frozen=True)
class Converted:
    folder: Path
    report: Report | None  # None for a rank that only helped
    command: Command


@full_precision()
@kept_awake()
@random_state_kept()
def run_conversion(request: ConversionRequest, listener: RunProgress) -> list[Converted]:
    """Write the request's folder, or its family's folders."""
    ranks = join_ranks()
    if request.recipe.calibrates and not native.IS_NATIVE:
        listener.warn("The C search was not built, so its slower NumPy fallback runs.")
    if not request.recipe.stream:
        check_before_download(request, ranks is None or ranks.rank == 0, listener)
        return _convert(request, ranks, None, listener)
    if ranks:
        raise MlxqError("--stream runs on one machine. Start it without a launcher.")
    with outlining(could_be_weights, listener, has_values=True) as outline:
        return _convert(request, None, outline, listener)


def _convert(
    request: ConversionRequest, ranks: Ranks | None, outline: Outline | None, listener: RunProgress
) -> list[Converted]:
    """With an `outline`, the source is streamed."""
    writes = ranks is None or ranks.rank == 0
    jobs = prepare(request, listener, writes)
    fingerprint = "".join(job.fingerprint for job in jobs)
    if ranks and len(set(ranks.all_gather(fingerprint.encode()))) > 1:
        raise MlxqError("The ranks differ in their source, flags, text or version of mlxq.")
    if ranks and not writes:
        _assist(jobs, ranks, listener)
        return [Converted(job.output, None, job.command) for job in jobs]

    with ExitStack() as stack:
        drafts = [stack.enter_context(_staged_draft_head(job, listener)) for job in jobs]
        folders = [stack.enter_context(_staged(job, fingerprint, listener)) for job in jobs]
        needs = needs_with_source(jobs, outline) if outline else needs_of(jobs)[:1]
        beside = (*folders[1:], measurements_of(folders[0]), shards_of(folders[0]))
        check_free_space(folders[0], disks_for(needs)[0].needed, *beside)
        for job, folder in zip(jobs, folders, strict=True):
            _write_side_files(job, folder)
        if outline:
            stack.enter_context(
                (shards := shards_for(jobs, outline)).kept_in(shards_of(folders[0]))
            )
            swept = sweep_once(jobs, folders, shards, listener)
        else:  # without calibration, the other ranks have nothing to share in
            swept = sweep(jobs, folders, ranks if request.recipe.calibrates else None, listener)
        for job, draft in zip(jobs, drafts, strict=True):
            if job.draft_head and draft:
                write_draft_head(job.draft_head, job.checkpoint, draft, job.text is not None)
        for plan, folder in zip(swept.plans, folders, strict=True):
            plan.write_config(folder)
        reports = reports_of(jobs, swept, folders, listener)
        jobs[0].checkpoint.verify()
        family = {job.output.name: report for job, report in zip(jobs, reports, strict=True)}
        for job, folder, report in zip(jobs, folders, reports, strict=True):
            write_report(report, folder)
            _write_card(report, family, job, folder)
        _meet(ranks)
    with suppress(MlxqError):  # the folder is whole, whatever becomes of the others now
        _meet(ranks)
    for caveat in filter(None, {report.stock_caveat for report in family.values()}):
        listener.note(caveat)
    for name, report in family.items():
        if warning := damage_warning(report):
            listener.warn(f"{name}: {warning}" if request.widths else warning)
    return [Converted(job.output, family[job.output.name], job.command) for job in jobs]


def _staged(job: Job, fingerprint: str, listener: Listener) -> AbstractContextManager[Path]:
    request = job.request
    sources = request.inputs(job.checkpoint.origin)
    key = _journal_key(job, fingerprint, sources) if request.recipe.calibrates else None
    return staged_folder(
        job.output, force=request.force, sources=sources, job=key, listener=listener
    )


@contextmanager
def _staged_draft_head(job: Job, listener: Listener) -> Iterator[Path | None]:
    """Yield a folder for the draft head, if there is one. It is published once the model is."""
    if job.draft_head is None:
        yield None
        return
    output, sources = draft_output(job.output), job.request.inputs(job.checkpoint.origin)
    with staged_folder(output, force=job.request.force, sources=sources) as folder:
        yield folder
    listener.note(
        f"Wrote the multi-token prediction head to {output}, for mlx-vlm's --draft-model."
    )


def _assist(jobs: Sequence[Job], ranks: Ranks, listener: RunProgress) -> None:
    """Solve this rank's share of each layer, then wait until the first has published."""
    if (job := jobs[0]).text is not None:
        # The same name each time, so that a rerun clears what a killed one left.
        key = hashlib.sha256(f"{os.getuid()} {job.output.absolute()} {ranks.rank}".encode())
        work = Path(tempfile.gettempdir(), f"mlxq-{key.hexdigest()[:16]}")
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir(mode=0o700)
        try:
            folders = [work / str(place) / "new" for place in range(len(jobs))]
            for folder in folders:
                folder.mkdir(parents=True)
            check_free_space(work, staged_bytes(jobs))
            sweep(jobs, folders, ranks, listener)
        finally:
            shutil.rmtree(work, ignore_errors=True)
    _meet(ranks)
    _meet(ranks)


def _meet(ranks: Ranks | None) -> None:
    if ranks:
        ranks.all_gather(b"")


def _journal_key(job: Job, fingerprint: str, sources: list[Path]) -> str:
    """Return a name for the job, which also changes with any file that the job reads.

    `fingerprint` is its whole family's, as they share what is measured.
    """
    origin, adapter = job.checkpoint.origin, job.request.options.adapter
    # A streamed source's files are made anew for each run. Any commit with the same ones will do.
    outline = current_outline()
    listed = outline.checksums if outline else {}
    checksums = sorted(
        (file.name, checksum)
        for file, checksum in listed.items()
        if file in origin.weight_files or file.suffix == ".json" or file.parent == adapter
    )
    sources = [path for path in sources if not (outline and path.is_relative_to(outline.root))]
    command = published(job.command.changed(["--revision"]), origin)
    # Configs and manifests say how the weights are decoded.
    folders = {file.parent for file in sources if file in origin.weight_files}
    folders |= set(filter(Path.is_dir, sources))
    beside = [file for folder in sorted(folders) for file in sorted(folder.glob("*.json"))]
    files = [f for f in (*sources, *(adapter.glob("*") if adapter else ())) if f.is_file()]
    files = [file for file in files if file not in listed]
    stamps = [(file.name, file.stat().st_mtime_ns) for file in files]
    content = sampled_digest([*files, *filter(Path.is_file, beside)])
    facts = (fingerprint, command, checksums, stamps, content)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _write_side_files(job: Job, folder: Path) -> None:
    """Write the source's small files, before the work that takes long."""
    for path in folder.iterdir():  # a run that stopped may have had others
        if not is_weight_file(path.name):
            (shutil.rmtree if path.is_dir() else os.remove)(path)
    write_files(folder, job.checkpoint.files)


def _write_card(report: Report, family: Mapping[str, Report], job: Job, folder: Path) -> None:
    card = model_card(report, job.checkpoint.origin, job.checkpoint.config, family)
    (folder / CARD).write_bytes(renewed_card(card, job.output))
