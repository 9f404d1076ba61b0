"""What a conversion will take and give, told from its source's headers before any download."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mlxq.conversion.forecast.disk import Disk, disks_for, needs_of
from mlxq.conversion.forecast.duration import seconds_for
from mlxq.conversion.job import Job, prepare
from mlxq.conversion.request import ConversionRequest
from mlxq.converters.containers.weight_files import could_be_weights
from mlxq.converters.source import find_source
from mlxq.errors import MlxqError
from mlxq.files.staging import OVERRULE, check_output, is_space_checked
from mlxq.formatting.sizes import format_size
from mlxq.hub.outline import NoHeaders, Outline, outlining
from mlxq.listener import Listener, Quiet
from mlxq.quantize.methods import METHODS, RTN, Method


@dataclass(frozen=True)
class Forecast:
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
        methods = [m for m in METHODS.values() if m.tokens or not recipe.has_budget]
        times = {}
        for method in methods if recipe.quantize else [RTN]:
            tokens = recipe.calibration_tokens or method.tokens_for(job.streamed.wiring.filling)
            if job.text and method is recipe.method:  # the user's text may be shorter
                tokens = job.text.fitted.size
            mixed = bool(job.budget) or (method is not RTN and replace(recipe, method=method).mixes)
            times[method] = seconds_for(job.streamed, method, tokens, mixed, len(self.jobs))
        return dict(sorted(times.items(), key=lambda item: (item[0].time, item[0].tokens)))


def forecast(request: ConversionRequest, listener: Listener) -> Forecast:
    with outlining(could_be_weights, listener) as outline:
        jobs = prepare(request, listener, writes=False, dry_run=True)
    disks = disks_for(needs_of(jobs) + _download(outline))
    for disk in filter(_is_short, disks):
        listener.warn(f"There is no room for this: {_shortage(disk)}")
    return Forecast(jobs, outline.download_bytes, disks)


def check_before_download(request: ConversionRequest, writes: bool, listener: Listener) -> None:
    """If weights are still to be fetched, refuse now what their headers and the disks rule out."""
    if os.path.lexists(request.source):
        return
    needs: list[tuple[Path, int]] = []
    with outlining(could_be_weights, listener) as outline:
        try:
            find_source(request.source, request.options, Quiet(), any_model=False)
            if not outline.stand_ins:
                return
            jobs = prepare(request, Quiet(), writes=False, dry_run=True)
            for job in jobs if writes else ():
                sources = request.inputs(job.checkpoint.origin)
                check_output(job.output, force=request.force, sources=sources)
            needs = needs_of(jobs) if writes else []
        except NoHeaders:
            pass  # so only the download's size is known
    if disk := next(filter(_is_short, disks_for(needs + _download(outline))), None):
        raise MlxqError(
            f"There is no room to convert {request.source}, whose download is "
            f"{format_size(outline.download_bytes)}: {_shortage(disk)}"
        )


def _is_short(disk: Disk) -> bool:
    return disk.needed > disk.free and is_space_checked()


def _shortage(disk: Disk) -> str:
    return (
        f"the disk of {disk.place} needs {format_size(disk.needed)}, and has "
        f"{format_size(disk.free)} free. Use another disk for the download with HF_HUB_CACHE, for "
        f"the output with -o, or for temporary files with TMPDIR. {OVERRULE}."
    )


def _download(outline: Outline) -> list[tuple[Path, int]]:
    return [(outline.cache, outline.download_bytes)] if outline.cache and outline.missing else []
