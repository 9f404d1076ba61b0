"""What a conversion will take and give, told from its source's headers before any download."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mlxq.conversion.calibration.splits import probed_tokens
from mlxq.conversion.forecast.disk import Disk, disks_for, needs_of
from mlxq.conversion.forecast.duration import seconds_for
from mlxq.conversion.job import Job, prepare
from mlxq.conversion.request import ConversionRequest
from mlxq.conversion.stream.turns import shards_for
from mlxq.converters.containers.weight_files import could_be_weights
from mlxq.converters.source import find_source
from mlxq.errors import MlxqError, NoHeaders
from mlxq.files.staging import OVERRULE, check_output, is_space_checked
from mlxq.formatting.sizes import format_size
from mlxq.hub.outline import Outline, outlining
from mlxq.listener import Listener, Quiet
from mlxq.quantize.methods import IMATRIX, LDLQ, METHODS, RTN, Method


@dataclass(frozen=True)
class Forecast:
    request: ConversionRequest  # as it was given, before --fit settled on any bits
    jobs: Sequence[Job]  # whose weights have no values
    download_bytes: int
    disks: Sequence[Disk]

    @property
    def method(self) -> Method:
        recipe = self.jobs[0].request.recipe
        return recipe.method if recipe.quantize else RTN

    def seconds(self) -> dict[Method, float]:
        """Return the time of each method that the request allows, the quickest first."""
        job, recipe = self.jobs[0], self.jobs[0].request.recipe
        methods = [m for m in METHODS.values() if m.tokens or not self.request.recipe.has_budget]
        if recipe.stream:
            methods = [m for m in methods if m.tokens and not m.sequential]
        times = {}
        for method in methods if recipe.quantize else [RTN]:
            tokens = recipe.calibration_tokens or method.tokens_for(job.streamed.wiring.filling)
            if job.text and method is recipe.method:  # the user's text may be shorter
                tokens = job.text.fitted.size
            mixed = bool(job.budget) or (method is not RTN and replace(recipe, method=method).mixes)
            probed = 0 if recipe.stream else probed_tokens(method, tokens, mixed)
            times[method] = seconds_for(job.streamed, method, tokens, probed, mixed, len(self.jobs))
        return dict(sorted(times.items(), key=lambda item: (item[0].time, item[0].tokens)))


def forecast(request: ConversionRequest, listener: Listener) -> Forecast:
    with outlining(could_be_weights, listener) as outline:
        jobs = prepare(request, listener, writes=False, dry_run=True)
    disks = disks_for(needs_with_source(jobs, outline))
    for disk in filter(_is_short, disks):
        listener.warn(f"There is no room for this: {_shortage(disk, request, jobs, outline)}")
    return Forecast(request, jobs, outline.download_bytes, disks)


def check_before_download(request: ConversionRequest, writes: bool, listener: Listener) -> None:
    """If weights are still to be fetched, refuse now what their headers and the disks rule out."""
    if os.path.lexists(request.source):
        return
    jobs: list[Job] = []
    with outlining(could_be_weights, listener) as outline:
        try:
            find_source(request.source, request.options, Quiet(), any_model=False)
            if not outline.stand_ins:
                return
            planned = prepare(request, Quiet(), writes=False, dry_run=True)
            for job in (jobs := planned if writes else []):
                sources = request.inputs(job.checkpoint.origin)
                check_output(job.output, force=request.force, sources=sources)
        except NoHeaders:
            pass  # so only the download's size is known
    if disk := next(filter(_is_short, disks_for(needs_with_source(jobs, outline))), None):
        raise MlxqError(
            f"There is no room to convert {request.source}, whose download is "
            f"{format_size(outline.download_bytes)}: {_shortage(disk, request, jobs, outline)}"
        )


def needs_with_source(jobs: Sequence[Job], outline: Outline) -> list[tuple[Path, int]]:
    """Return the most bytes that each folder gets: the output's, TMPDIR and the Hub's cache."""
    needs = needs_of(jobs) if jobs else []
    if jobs and jobs[0].request.recipe.stream:
        # What is read before the sweep, as to compare a stored head with its table, waits too.
        ahead = sum(sum(each.passed_over.values()) for each in outline.stand_ins.values())
        pieces = shards_for(jobs, outline).peak_bytes()
        return [*needs, (needs[0][0], pieces), (Path(tempfile.gettempdir()), ahead)]
    if outline.cache and outline.missing:
        needs.append((outline.cache, outline.download_bytes))
    return needs


def _is_short(disk: Disk) -> bool:
    return disk.needed > disk.free and is_space_checked()


def _shortage(disk: Disk, request: ConversionRequest, jobs: Sequence[Job], outline: Outline) -> str:
    return (
        f"the disk of {disk.place} needs {format_size(disk.needed)}, and has "
        f"{format_size(disk.free)} free. {_by_streaming(request, jobs, outline)}You can use "
        "another disk for the download with HF_HUB_CACHE, for the output with -o, or for "
        f"temporary files with TMPDIR. {OVERRULE}."
    )


def _by_streaming(request: ConversionRequest, jobs: Sequence[Job], outline: Outline) -> str:
    """Return a sentence with the command for --stream, if there is room for that."""
    if not (jobs and request.recipe.quantize):
        return ""
    method = IMATRIX if request.recipe.method is IMATRIX else LDLQ
    dtype = None if request.recipe.dtype == "float16" else request.recipe.dtype

    def streaming(asked: ConversionRequest) -> ConversionRequest:
        return replace(asked, recipe=replace(asked.recipe, stream=True, method=method, dtype=dtype))

    others = [replace(job, request=streaming(job.request)) for job in jobs]
    disks = disks_for(needs_with_source(others, outline))
    if any(map(_is_short, disks)):
        return ""
    command = streaming(request).command(keeps_formats=True)
    if request.widths:
        command = command.changed(["--bits"], ("--bits", ",".join(map(str, request.widths))))
    command = command.changed((), ("-o", str(request.output))) if request.output else command
    return f"`{command}` needs only {format_size(sum(disk.needed for disk in disks))}. "
