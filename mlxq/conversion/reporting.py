"""The report of each folder that a conversion has written."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

from mlxq.conversion.job import Job
from mlxq.conversion.mixed_precision.allocation import cost_at, read_ratio
from mlxq.conversion.plan import Plan
from mlxq.conversion.request import published
from mlxq.conversion.sweeps import Swept
from mlxq.converters.source import open_checkpoint
from mlxq.device import full_precision
from mlxq.errors import MlxqError
from mlxq.evaluation.quality import SCORED_TOKENS
from mlxq.evaluation.vision import chats_to_score, evaluate_pictures
from mlxq.listener import Listener, Quiet
from mlxq.models.context_limit import context_limit
from mlxq.models.corrections.stock_config import stock_caveat
from mlxq.network.build import build_network
from mlxq.network.vision import build_vision_model
from mlxq.report.record import (
    CARRIED,
    CacheSize,
    Calibration,
    LayerRecord,
    OwnTextScore,
    Quality,
    Report,
    Score,
    SourceRecord,
)
from mlxq.sensitivity.blame import shares_of
from mlxq.sensitivity.costs import Costs
from mlxq.tensors.checkpoint import SourceOptions

_CONTEXTS = [2**power for power in range(11, 21)]  # tokens, for the card's Macs
_LONGEST_UNSTATED = 2**17


def reports_of(
    jobs: Sequence[Job], swept: Swept, folders: Sequence[Path], listener: Listener
) -> list[Report]:
    reports = list(map(_describe, jobs, swept.plans, swept.layers))
    try:
        return _measured(reports, jobs[0], swept, folders, listener) if swept.held_out else reports
    except Exception as error:  # even a bug in scoring must not hold back the model
        jobs[0].checkpoint.verify()
        cause = error if isinstance(error, MlxqError) else f"mlxq failed with {error!r}."
        listener.warn(f"The model is written, but not scored. {cause}")
        return reports


def _describe(job: Job, plan: Plan, layers: tuple[LayerRecord, ...]) -> Report:
    recipe, origin = job.request.recipe, job.checkpoint.origin
    calibration = None
    is_carried = all(layer.method in (None, CARRIED) for layer in layers)
    if job.text is not None and not is_carried:
        file = recipe.calibration.name if recipe.calibration else None
        pictures = len(job.vision.chats) if job.vision else 0
        calibration = Calibration(file=file, tokens=job.text.fitted.size, pictures=pictures)
    usual, limit = plan.usual, context_limit(plan.network.model, plan.network.config)
    is_mixed = plan.formats != job.plan.formats  # it stays uniform where little would be gained
    is_mixed_mixture = is_mixed and job.streamed.is_mixture
    caches = _cache_sizes(job, limit.length if limit else _LONGEST_UNSTATED)
    return Report(
        source=SourceRecord(name=origin.name, hub_id=origin.hub_id, revision=origin.revision),
        command=published(job.command, origin),
        method=(CARRIED if is_carried else recipe.method.name) if usual else None,
        bits=usual.bits if usual else None,
        group_size=usual.group_size if usual else None,
        mixed=is_mixed and plan.nominal is not None,
        read_ratio=read_ratio(plan, job.plan, job.streamed) if is_mixed_mixture else None,
        dtype=plan.storage,
        calibration=calibration,
        parameters=plan.parameters,
        bytes_before=sum(file.stat().st_size for file in origin.weight_files),
        bytes_after=plan.size,
        vision_parameters=plan.vision_model.parameters if plan.vision_model else 0,
        vision_bytes=plan.vision_bytes,
        head=job.streamed.head,
        context_length=limit.length if limit else None,
        stock_caveat=stock_caveat(plan.network.config),
        cache=next((each for each in caches if each.tokens == job.context), None),
        cache_sizes=caches,
        layers=layers,
    )


def _cache_sizes(job: Job, longest: int) -> tuple[CacheSize, ...]:
    contexts = sorted({job.context, longest, *(n for n in _CONTEXTS if n < longest)})
    with suppress(Exception):  # a card can do without it, and the model must not be lost for it
        if cache := job.cache:
            return tuple(CacheSize(tokens=tokens, bytes=cache(tokens)) for tokens in contexts)
    return ()


@full_precision()
def _measured(
    reports: Sequence[Report], job: Job, swept: Swept, folders: Sequence[Path], listener: Listener
) -> list[Report]:
    """Return the reports with their quality, taken from the files so that a writing fault shows."""
    trusted = job.request.options.trust_remote_code
    options = SourceOptions(trust_remote_code=trusted, allow_zeros=True)
    quiet = Quiet(listener)
    written = [build_network(open_checkpoint(str(f), options, quiet), quiet) for f in folders]
    shipped, *own = swept.held_out
    scored = zip(reports, swept.plans, shipped.score(written), strict=True)
    measured = [_blamed(report, plan, job, swept.costs, *score) for report, plan, score in scored]
    for text in own:
        pairs = zip(measured, text.score(written), strict=True)
        measured = [_with_own_text(report, job, quality) for report, (quality, _) in pairs]
    vision = None if job.request.recipe.stream else job.vision  # that would take another sweep
    if not (vision and vision.streamed and vision.processor):
        return measured
    chats = chats_to_score(vision.processor, SCORED_TOKENS)
    vision_models = [build_vision_model(network, quiet) for network in written]
    scores = evaluate_pictures(vision.streamed, vision_models, chats, listener)
    return [replace(r, picture_quality=score) for r, score in zip(measured, scores, strict=True)]


def _with_own_text(report: Report, job: Job, quality: Quality) -> Report:
    if report.calibration is None or job.text is None:  # every layer is carried, and none fitted
        return report
    score = {each.name: getattr(quality, each.name) for each in fields(Score)}
    own = OwnTextScore(**score, is_fitted=job.text.scored_is_fitted, plain_kl=quality.plain_kl)
    return replace(report, own_quality=own)


def _blamed(
    report: Report, plan: Plan, job: Job, costs: Costs | None, quality: Quality, of_head: float
) -> Report:
    """Return the report with its quality, and the measured KL shared out as the layers' costs."""
    if costs is None:
        return replace(report, quality=quality)
    losses, head = dict.fromkeys(job.streamed.order, 0.0), job.streamed.head
    losses |= {
        n: cost_at(costs[n], each) for n, each in plan.formats.items() if each and n in costs
    }
    shares = shares_of(quality.kl, losses, head, of_head)
    layers = tuple(replace(layer, kl=shares.get(layer.name)) for layer in report.layers)
    return replace(report, quality=quality, layers=layers)
