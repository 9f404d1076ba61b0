"""llama2.c's models: training checkpoints, and weight files in its four layouts."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq import limits
from mlxq.arrays import view
from mlxq.converters.containers import byte_ranges
from mlxq.converters.fields import Fields, refuse_config, refuse_other_settings
from mlxq.converters.formats import llama2c_layout, meta_layout
from mlxq.converters.formats.llama2c_layout import (
    EPS,
    ROTARY_TABLES,
    THETA,
    Layout,
    Section,
    Version,
)
from mlxq.converters.formats.meta_layout import EMBEDDING, OUTPUT, LlamaSizes
from mlxq.converters.formats.tokenizer_search import find_tokenizer
from mlxq.converters.padding import UNPADDED_WIDTH, resized_mlp
from mlxq.converters.source_files import Source
from mlxq.converters.survey import Survey, entries_of
from mlxq.converters.tokenizers.conversion import special_ids
from mlxq.errors import MlxqError
from mlxq.formatting.lists import listed
from mlxq.quantize.packing import GROUP_SIZES
from mlxq.tensors.checkpoint import Checkpoint, LazyTensor
from mlxq.tensors.ops import is_same

_PAD_TO = 64
_SUFFIXES = (".bin", ".q8")
_SETTINGS = ("rms_norm_eps", "rope_theta", "tie_word_embeddings")


@dataclass(frozen=True)
class _Model:
    kind: str
    file: Path
    sizes: LlamaSizes
    tensors: dict[str, LazyTensor]  # under Meta's names
    eps: float = EPS
    quantized: str | None = None


def recognises(source: Source) -> bool:
    if source.tensors:
        return meta_layout.has_meta_names(source.tensors)
    return bool(_weight_files(source))


def survey(source: Source) -> Survey:
    model = _open(source)
    entries = entries_of(model.tensors, model.quantized)
    missing = tuple(name for name in model.sizes.shapes() if name not in entries)
    size = byte_ranges.file_size(model.file) if model.quantized else None
    return Survey(f"llama2.c {model.kind}", entries, _config(source, model), missing, size)


def read(source: Source) -> Checkpoint:
    refuse_config(source)
    refuse_other_settings(source, _SETTINGS)
    model = _open(source)
    if model.kind == Version.U8.value and not model.sizes.tied and OUTPUT not in model.tensors:
        raise MlxqError(
            f"{model.file} has no classifier ({OUTPUT}): early 8-bit writers dropped it. "
            "Convert the original, or if this model is tied add --set tie_word_embeddings=true."
        )
    tensors = meta_layout.to_hugging_face(model.tensors, model.sizes, model.file)
    config = _config(source, model)
    tensors = {n: resized_mlp(n, t, config["intermediate_size"]) for n, t in tensors.items()}
    tokenizer = find_tokenizer(source, model.sizes.vocabulary)
    config |= special_ids(tokenizer)
    if config.get("bos_token_id") == 1:  # its texts end where the next begins
        config["eos_token_id"] = sorted({1, *config.get("eos_token_id", ())})
    if model.quantized:
        source.listener.warn(
            f"{model.file} is already quantized ({model.quantized}). It is expanded to floats, "
            "and quantizing again adds to its error."
        )
    family = f"llama2.c {model.kind}"
    return Checkpoint(family, config, tensors, tokenizer, source.origin([model.file]))


def _weight_files(source: Source) -> list[Path]:
    if not source.path.is_dir():
        meant = source.path.suffix.lower() in _SUFFIXES or llama2c_layout.has_header(source.path)
        return [source.path] if meant else []
    files = [
        file
        for file in sorted(source.path.iterdir())
        if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".") and file.is_file()
    ]
    damaged = [file for file in files if not file.name.lower().startswith(("tok", "training_args"))]
    return [file for file in files if llama2c_layout.has_header(file)] or damaged[:1]


def _open(source: Source) -> _Model:
    if source.tensors:
        return _open_training_checkpoint(source)
    file, *others = files = _weight_files(source)
    if others:
        raise MlxqError(
            f"{source.path} holds several checkpoints: {listed(file.name for file in files)}. "
            "Name the one to read as the source."
        )
    layout = llama2c_layout.read_layout(file)
    sections = (section for section in layout.sections() if section.name != ROTARY_TABLES)
    tensors = {section.name: _tensor(file, layout, section) for section in sections}
    quantized = {
        Version.V2: f"8 bits in groups of {layout.group}",
        Version.U8: "8 bits with one scale a tensor",
    }.get(layout.version)
    # The first 8-bit writers dropped a separate classifier, and left a file that looks tied.
    sizes = layout.sizes
    early = layout.version is Version.U8 and layout.table_bytes == 4 and sizes.tied
    tied = Fields(source.options.settings, file).flag(
        "tie_word_embeddings", sizes.tied and not early
    )
    return _Model(layout.version.value, file, replace(sizes, tied=tied), tensors, EPS, quantized)


def _open_training_checkpoint(source: Source) -> _Model:
    file, tensors = source.weights.files[0], meta_layout.without_buffers(source.tensors)
    args = Fields(source.weights.saved, file).inner("model_args")
    gate = tensors.get("layers.0.feed_forward.w1.weight")
    if gate is None or len(gate.shape) != 2 or EMBEDDING not in tensors:
        raise MlxqError(f"{file} lacks {EMBEDDING} or layers.0.feed_forward.w1.weight.")
    tied = OUTPUT not in tensors or is_same(tensors[EMBEDDING], tensors[OUTPUT])
    if tied:
        tensors.pop(OUTPUT, None)
    sizes = LlamaSizes(
        width=args.count("dim"),
        hidden=gate.shape[0],
        layers=args.count("n_layers", most=limits.LAYER_COUNT),
        heads=args.count("n_heads"),
        kv_heads=args.count("n_kv_heads", args.count("n_heads")),
        vocabulary=args.count("vocab_size"),
        context=args.count("max_seq_len"),
        tied=Fields(source.options.settings, file).flag("tie_word_embeddings", tied),
    )
    sizes.check(file)
    return _Model("training checkpoint", file, sizes, tensors, args.number("norm_eps", EPS))


def _config(source: Source, model: _Model) -> dict[str, Any]:
    settings = Fields(source.options.settings, model.file)
    eps, theta = settings.number("rms_norm_eps", model.eps), settings.number("rope_theta", THETA)
    config, hidden = model.sizes.config(eps, theta), model.sizes.hidden
    if hidden % min(GROUP_SIZES):
        config |= {"intermediate_size": hidden + -hidden % _PAD_TO, UNPADDED_WIDTH: hidden}
    return config


def _tensor(file: Path, layout: Layout, section: Section) -> LazyTensor:
    count, start = math.prod(section.shape), section.offset

    def part(offset: int, shape: tuple[int, ...], dtype: mx.Dtype) -> LazyTensor:
        return byte_ranges.tensor_at(file, start + offset, shape, dtype, section.name)

    if layout.version is Version.U8:
        load = partial(_ranged, part(8, section.shape, mx.uint8), part(0, (2,), mx.float32))
        return LazyTensor.whole(section.shape, mx.float32, load, file, "uint8")
    if layout.version is Version.V2 and len(section.shape) == 2:
        scales = part(count, (count // layout.group,), mx.float32)
        load = partial(_grouped, part(0, section.shape, mx.int8), scales)
        return LazyTensor.whole(section.shape, mx.float32, load, file, "int8")
    return part(0, section.shape, mx.float32)


def _grouped(codes: LazyTensor, scales: LazyTensor) -> mx.array:
    return (codes.load().reshape(scales.size, -1) * scales.load()[:, None]).reshape(codes.shape)


def _ranged(codes: LazyTensor, grid: LazyTensor) -> mx.array:
    low, scale = view(grid.load())
    with np.errstate(all="ignore"):  # NaN and infinity are refused later, by name
        values = low + scale * np.arange(256, dtype=np.float32)
    return mx.array(values[view(codes.load())])
