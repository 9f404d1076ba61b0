"""Looks at a source as closely as its state allows: whole, damaged, or only its index."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxq.converters.architectures.config_translation import translated
from mlxq.converters.architectures.sanitize import sanitized
from mlxq.converters.containers.byte_ranges import file_size
from mlxq.converters.listing import listing_of, survey_listing
from mlxq.converters.source import own_survey, read_source, require_tokenizer
from mlxq.converters.source_files import Source
from mlxq.converters.survey import Survey, entries_of
from mlxq.errors import MlxqError
from mlxq.listener import Quiet
from mlxq.models.mlx_lm_bridge import build_model
from mlxq.network.build import Network, build_network
from mlxq.tensors.checkpoint import Checkpoint, LazyTensor


@dataclass(frozen=True)
class Findings:
    survey: Survey
    network: Network | None  # what a conversion would write, where that can be told


def examine(source: Source) -> Findings:
    source = replace(source, listener=Quiet(source.listener))  # no conversion to warn about
    try:
        checkpoint = read_source(source)
    except MlxqError as refusal:
        return _refused(_survey_unread(source, refusal), refusal, source)
    survey = own_survey(source) or _survey_of(checkpoint)
    try:
        require_tokenizer(source, checkpoint)
        return Findings(survey, build_network(checkpoint, source.listener))
    except MlxqError as refusal:
        return _refused(replace(survey, missing=_missing(checkpoint)), refusal, source)


def _survey_unread(source: Source, refusal: MlxqError) -> Survey:
    """Return what can be told of a refused source, or raise `refusal` if nothing can."""
    with suppress(MlxqError):
        if survey := own_survey(source):
            return survey
    config: Mapping[str, Any] = {}
    with suppress(MlxqError):
        if source.path.is_dir() or source.options.config:
            config = translated(source.config, source.config_file, source.listener)
    if listing := listing_of(source):
        return survey_listing(listing, config)
    with suppress(MlxqError):
        if source.tensors:
            return Survey("unknown", entries_of(source.tensors), config)
    raise refusal


def _survey_of(checkpoint: Checkpoint) -> Survey:
    entries = entries_of(checkpoint.tensors)
    for name, tensor in checkpoint.tensors.items():
        if tensor.stored_as not in (None, "float64"):
            entries[name] = replace(entries[name], quantized=tensor.stored_as)
    for layer, format_ in checkpoint.quantized.items():
        if entry := entries.get(f"{layer}.weight"):
            bits = format_.bits
            how = f"{bits} bits in groups of {format_.group_size}"
            entries[f"{layer}.weight"] = replace(entry, stored_as=f"uint{bits}", quantized=how)
    size = sum(map(file_size, checkpoint.origin.weight_files))
    return Survey(checkpoint.family, entries, checkpoint.config, stored_bytes=size)


def _refused(survey: Survey, refusal: MlxqError, source: Source) -> Findings:
    if not survey.problems:
        survey = replace(survey, problems=(str(refusal),))
    return Findings(survey, None if survey.guessed else _outline(survey.config, source))


def _missing(checkpoint: Checkpoint) -> tuple[str, ...]:
    with suppress(MlxqError):
        model = build_model(checkpoint.config)
        present, _ = sanitized(model, checkpoint.tensors)
        return tuple(name for name in dict(tree_flatten(model.parameters())) if name not in present)
    return ()


def _outline(config: Mapping[str, Any], source: Source) -> Network | None:
    """The network of a config, with its shapes and no values."""

    def absent() -> mx.array:
        raise MlxqError(f"{source.path} does not hold the model's weights.")

    with suppress(MlxqError):
        model = build_model(config)
        shapes: dict[str, mx.array] = dict(tree_flatten(model.parameters()))
        weights = {
            n: LazyTensor.whole(p.shape, p.dtype, absent, source.path) for n, p in shapes.items()
        }
        return Network(model, weights, config)
    return None
