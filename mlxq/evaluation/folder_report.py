"""A report on any MLX folder, whoever made it, measured against its source."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mlxq.device import full_precision
from mlxq.errors import MlxqError
from mlxq.evaluation.folders import (
    Model,
    check_same_tokens,
    open_with_source,
    picture_scores,
    why_unrelated,
)
from mlxq.evaluation.quality import SCORED_TOKENS, assessed
from mlxq.files.mlx_folder import REPORT_FILE
from mlxq.files.shards import dtype_name
from mlxq.listener import Listener
from mlxq.network.build import Network
from mlxq.network.streaming import StreamedNetwork
from mlxq.quantize.formats import GLOBAL_SCALE, PARTS
from mlxq.report.layer_stats import measure_layer
from mlxq.report.record import LayerRecord, Report, SourceRecord, read_report
from mlxq.tensors.checkpoint import SourceOptions
from mlxq.text.scoring import scoring_text
from mlxq.text.user_file import read_user_file


@full_precision()
def measured_reports(
    names: Sequence[str],
    source_name: str | None,
    options: SourceOptions,
    text: Path | None,
    listener: Listener,
) -> list[Report]:
    """Return reports that are measured afresh, with what only the stored ones can tell."""
    file = read_user_file(text, SCORED_TOKENS, listener) if text else None
    source, models = open_with_source(names, source_name, options, listener)
    sample = scoring_text(source.tokenizer, file, 4, SCORED_TOKENS // 4).windows
    for model in models:
        if reason := why_unrelated(source, model):
            raise MlxqError(reason)
        check_same_tokens(source, model, sample)
    streamed, reports = StreamedNetwork(source.network), []
    for model in models:
        layers = _measure_layers(streamed.order, source.network, model.network, model, listener)
        report = _fresh_report(source, model, _measure_towers(source, model, listener) + layers)
        report = _stored_if_true(model, report, listener) or report
        if report.picture_quality is None:
            (on_pictures,) = picture_scores(source, [model], None, SCORED_TOKENS, listener)
            report = replace(report, picture_quality=on_pictures)
        # The verdict on the text that is asked about is not that on the calibration text.
        reports.append(replace(report, own_quality=None) if file else report)
    networks = [model.network for model in models]
    return assessed(reports, networks, streamed, source.tokenizer, file, listener)


def _measure_towers(source: Model, model: Model, listener: Listener) -> tuple[LayerRecord, ...]:
    """Measure the towers' quantized layers, if there are any and mlx-vlm can place them."""
    if names := [name for name in model.checkpoint.quantized if f"{name}.weight" in model.towers]:
        with suppress(MlxqError):  # scoring on pictures gives the reason
            return _measure_layers(
                names, source.vision_model.towers, model.vision_model.towers, model, listener
            )
    return ()


def _measure_layers(
    names: Sequence[str], before: Network, after: Network, model: Model, listener: Listener
) -> tuple[LayerRecord, ...]:
    stored = _stored_bytes(model)
    records = []
    for name in names:
        tensor = after.weights[f"{name}.weight"]
        format_ = model.checkpoint.quantized.get(name)
        size = stored[name] if format_ and stored[name] else tensor.nbytes
        records.append(measure_layer(name, before.weights[f"{name}.weight"], tensor, format_, size))
        listener.progress("Comparing weights", len(records), len(names))
    return tuple(records)


def _stored_bytes(model: Model) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for name, tensor in model.stored.items():
        layer, _, part = name.rpartition(".")
        if part in (*PARTS, GLOBAL_SCALE):
            sizes[layer] += tensor.nbytes
    return sizes


def _fresh_report(source: Model, model: Model, layers: tuple[LayerRecord, ...]) -> Report:
    formats: Counter[tuple[int | None, int | None]] = Counter({(None, None): 0})
    for layer in layers:
        formats[layer.bits, layer.group_size] += layer.parameters if layer.bits else 0
    (bits, group_size), origin = formats.most_common(1)[0][0], source.checkpoint.origin
    return Report(
        source=SourceRecord(name=origin.name, hub_id=origin.hub_id, revision=origin.revision),
        method=None,
        bits=bits,
        group_size=group_size,
        dtype=dtype_name(model.dtype),
        parameters=model.parameters,
        bytes_before=source.size,
        bytes_after=model.size,
        vision_parameters=sum(tensor.size for tensor in model.towers.values()),
        vision_bytes=model.vision_bytes,
        layers=layers,
    )


def _stored_if_true(model: Model, fresh: Report, listener: Listener) -> Report | None:
    """The folder's own report, if it has one that describes these weights and this source."""
    folder = model.checkpoint.origin.weight_files[0].parent
    if not (folder / REPORT_FILE).exists():
        return None
    try:
        stored = read_report(folder)
    except MlxqError:
        listener.warn(f"{folder / REPORT_FILE} cannot be read, so it is left out.")
        return None
    errors = {layer.name: layer.weight_error for layer in stored.layers}
    # Without mlx-vlm, the towers' layers are not measured.
    if (stored.vision_bytes or len(errors) == len(fresh.layers)) and all(
        math.isclose(layer.weight_error, errors.get(layer.name, -1), rel_tol=0.01, abs_tol=1e-6)
        for layer in fresh.layers
    ):
        return replace(stored, dtype=fresh.dtype)
    listener.warn(
        f"The weight errors differ from those in {folder / REPORT_FILE}, so it is left out. "
        "Either --source is not what the model was made from, or its weights have changed."
    )
    return None
