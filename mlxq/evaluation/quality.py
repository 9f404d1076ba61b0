"""What a report says of quality: the KL, plain rounding's beside it, and each layer's share."""

from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx

from mlxq.device import full_precision
from mlxq.errors import MlxqError
from mlxq.evaluation.scoring import score_models, score_text
from mlxq.listener import Listener
from mlxq.network.build import Network
from mlxq.network.plain_rounding import nearest_stock_format, plainly_rounded, stock_formats
from mlxq.network.streaming import StreamedNetwork, Subject
from mlxq.quantize.formats import FLOAT_FORMATS, WeightFormat
from mlxq.quantize.methods import METHODS
from mlxq.report.record import CARRIED, Report
from mlxq.sensitivity.blame import layer_losses, shares_of
from mlxq.text.scoring import ScoringText, scoring_text
from mlxq.text.tokenizer import Tokenizer
from mlxq.text.user_file import UserText

SCORED_TOKENS, _WINDOW_TOKENS = 1024, 256
_BLAMED_TOKENS, _BLAMED_WINDOW = 512, 64
_WORTH_A_TRIAL, _MOST_TRIALS = 0.08, 2  # a smaller share of the KL is lost in a trial's noise


def text_to_score(
    source: StreamedNetwork, tokenizer: Tokenizer, file: UserText | None, listener: Listener
) -> ScoringText:
    """Return the text of a report's KL: some of `file`, or the shipped text that no fit sees."""
    length = source.network.window_length(_WINDOW_TOKENS)
    count = -(-SCORED_TOKENS // length)
    return scoring_text(tokenizer, file, count, length, listener if file else None)


@full_precision()
def assessed(
    reports: Sequence[Report],
    models: Sequence[Network],
    source: StreamedNetwork,
    tokenizer: Tokenizer,
    file: UserText | None,
    listener: Listener,
) -> list[Report]:
    """Return the report of each model with its quality. The source's passes serve them all."""
    text = text_to_score(source, tokenizer, file, listener)
    subjects = [Subject(StreamedNetwork(model), splits_head=True) for model in models]
    baselines = [_baseline(source, report) for report in reports]
    scores = score_text(source, subjects, baselines, text, listener)
    methods = [METHODS.get(report.method or "") for report in reports]
    short = source.network.window_length(_BLAMED_WINDOW)
    try:
        windows = scoring_text(tokenizer, file, _BLAMED_TOKENS // short, short).windows
        losses = layer_losses(source, subjects, methods, windows, listener)
        shares = [
            shares_of(quality.kl, found, source.head, own.head_fraction)
            for (quality, own), found in zip(scores, losses, strict=True)
        ]
        for model, method, share in zip(subjects, methods, shares, strict=True):
            if not (method and method.sequential):  # or the trial would undo corrections too
                _confirm_culprit(share, source, model, text, listener)
    except MlxqError as error:
        listener.warn(f"The layers' shares of the KL are left out. {error}")
        shares = [{} for _ in reports]
    return [
        replace(
            report,
            quality=replace(quality, plain_bytes=_plain_bytes(source, report)),
            head=source.head,
            layers=tuple(replace(layer, kl=share.get(layer.name)) for layer in report.layers),
        )
        for report, (quality, _), share in zip(reports, scores, shares, strict=True)
    ]


def _confirm_culprit(
    shares: dict[str, float],
    source: StreamedNetwork,
    model: Subject,
    text: ScoringText,
    listener: Listener,
) -> None:
    """Measure the largest share, if that is an estimate, by putting the source's layer back.

    A layer that does so much harm is often past the reach of a second-order estimate.
    """
    kl, estimated = sum(shares.values()), shares.keys() - {source.head}
    for _ in range(_MOST_TRIALS):
        name = max(shares, key=shares.__getitem__, default="")
        if name not in estimated or shares[name] <= _WORTH_A_TRIAL * kl:
            return
        eased = Subject(model.streamed, {name: source.weight(name)})
        (scores,) = score_models(source, [eased], [text.windows], listener)
        saved = kl - scores.part(text.counted).kl
        estimated.remove(name)
        others = sum(shares[each] for each in shares if each in estimated)
        both = others + shares[name]
        shares[name] = min(max(saved, 0), both) if others else both
        for each in estimated if others else ():
            shares[each] *= (both - shares[name]) / others


def _baseline(source: StreamedNetwork, report: Report) -> Subject | None:
    return plainly_rounded(source, _plain_formats(source, report), getattr(mx, report.dtype))


def _plain_bytes(source: StreamedNetwork, report: Report) -> int | None:
    """Return the size of the report's folder, had its layers the baseline's formats."""
    formats, dtype = _plain_formats(source, report), getattr(mx, report.dtype)
    size = report.bytes_after
    for layer in report.layers:
        if layer.name in source.layers and layer.method != CARRIED:
            plain = formats.get(layer.name)
            size += (
                plain.stored_bytes(layer.shape, dtype) if plain else layer.parameters * dtype.size
            )
            size -= layer.bytes
    return size if formats else None


def _plain_formats(source: StreamedNetwork, report: Report) -> dict[str, WeightFormat]:
    """Return what mlx-lm would make at the report's bits. Carried layers stay the source's."""
    layers = [layer for layer in report.layers if layer.bits and layer.name in source.layers]
    if not (layers and report.bits and report.group_size):
        return {}
    mode = max(layers, key=lambda layer: layer.parameters).mode
    usual = FLOAT_FORMATS.get(mode) or WeightFormat(report.bits, report.group_size)
    own = {each.name: each.bits for each in layers}
    is_stock = own == {name: each.bits for name, each in stock_formats(source, usual).items()}
    if not (is_stock or report.width or report.carried):  # a mix of no one width
        usual = nearest_stock_format(report.bits_per_weight)
    carried = {layer.name for layer in layers if layer.method == CARRIED}
    return {n: each for n, each in stock_formats(source, usual).items() if n not in carried}
