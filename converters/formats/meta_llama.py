"""Meta's Llama 1 to 3.2: consolidated.NN.pth shards and params.json."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mlxq import limits
from mlxq.arrays import floats
from mlxq.converters.containers.weight_files import USUAL_NAMES, read_weights
from mlxq.converters.fields import Fields, refuse_other_settings, refuse_unknown_keys
from mlxq.converters.formats import meta_layout
from mlxq.converters.formats.meta_chat import chat_template
from mlxq.converters.formats.meta_layout import EMBEDDING, OUTPUT, LlamaSizes
from mlxq.converters.formats.tokenizer_search import find_tokenizer
from mlxq.converters.source_files import Source
from mlxq.converters.survey import Survey, entries_of, folded
from mlxq.converters.tokenizers.conversion import special_ids
from mlxq.errors import MlxqError
from mlxq.files.textfiles import read_json_object
from mlxq.formatting.lists import listed
from mlxq.tensors.checkpoint import Checkpoint, LazyTensor
from mlxq.tensors.ops import concatenated, is_same

FAMILY = "Meta Llama"
_SHARD = re.compile(r"consolidated\.(\d{1,3})\.pth", re.IGNORECASE)
_READ = (
    *("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "norm_eps", "rope_theta"),
    *("use_scaled_rope", "rope_scaling_factor", "max_seq_len", "norms_may_differ"),
)
_CONFIG_NAMES = {"max_position_embeddings": "max_seq_len", "rms_norm_eps": "norm_eps"}
_HARMLESS = (
    *("multiple_of", "ffn_dim_multiplier", "hidden_dim", "head_dim", "max_batch_size", "dropout"),
    *("vision_chunk_size", "vision_max_num_chunks", "vision_num_cross_attention_layers"),
)
_OTHER_NETWORKS = (
    *("moe", "moe_args", "quantization_args", "lora_args", "sliding_window", "use_qk_norm"),
    *("nope_layer_interval", "attention_chunk_size", "yarn"),
)


def recognises(source: Source) -> bool:
    if _shard_files(source):
        return True
    return meta_layout.has_meta_names(source.tensors) and "model_args" not in _saved(source)


def survey(source: Source) -> Survey:
    tensors, sizes, config, _ = _open(source)
    missing = tuple(name for name in sizes.shapes() if name not in tensors)
    return Survey(FAMILY, entries_of(tensors), config, missing)


def read(source: Source) -> Checkpoint:
    refuse_other_settings(source, (*_READ, *_CONFIG_NAMES))
    tensors, sizes, config, files = _open(source)
    converted = meta_layout.to_hugging_face(tensors, sizes, source.folder)
    tokenizer = find_tokenizer(source, sizes.vocabulary)
    tokenizer |= chat_template(source, tokenizer)
    config |= special_ids(tokenizer)
    return Checkpoint(FAMILY, config, converted, tokenizer, source.origin(files))


def _open(source: Source) -> tuple[dict[str, LazyTensor], LlamaSizes, dict[str, Any], list[Path]]:
    params = _params(source)
    if files := _shard_files(source):
        _check_numbering(files)
        shards = [read_weights(file, source.listener).tensors for file in files]
    else:
        files, shards = list(source.weights.files), [source.tensors]
    tensors = _join([meta_layout.without_buffers(s) for s in shards], files, params)
    sizes = _sizes(params, tensors, source.folder)
    if OUTPUT in tensors and is_same(tensors[EMBEDDING], tensors[OUTPUT]):
        sizes = replace(sizes, tied=True)
        del tensors[OUTPUT]
    config = sizes.config(params.number("norm_eps", 1e-5), params.number("rope_theta", 10000))
    if params.flag("use_scaled_rope", False):
        small = sizes.width in (2048, 3072)  # Llama 3.2 1B and 3B
        config["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": params.number("rope_scaling_factor", 32 if small else 8),
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
    return tensors, sizes, config, files


def _saved(source: Source) -> dict[str, Any]:
    return source.weights.saved if isinstance(source.weights.saved, dict) else {}


def _shard_files(source: Source) -> list[Path]:
    if source.path.is_dir():
        if any((source.path / name).exists() for name in USUAL_NAMES):
            return []
    elif not (_SHARD.fullmatch(source.path.name) or source.path.name == "params.json"):
        return []
    files = (file for file in source.folder.iterdir() if _SHARD.fullmatch(file.name))
    return sorted(files, key=_shard_number)


def _shard_number(file: Path) -> int:
    return int(file.name.split(".")[1])


def _check_numbering(files: list[Path]) -> None:
    for number, file in enumerate(files):
        if _shard_number(file) != number:
            raise MlxqError(f"{file.parent} lacks consolidated.{number:02}.pth. Download it.")


def _params(source: Source) -> Fields:
    path = source.options.config or source.folder / "params.json"
    if not path.exists() and not source.options.settings:
        raise MlxqError(f"{path} is missing. Download it, or name it with --config FILE.")
    values = read_json_object(path) if path.exists() else {}
    if isinstance(values.get("model"), dict):
        values = values["model"]
    values = {_CONFIG_NAMES.get(k, k): v for k, v in source.with_settings(values).items()}
    if other := [key for key in _OTHER_NETWORKS if values.get(key)]:
        raise MlxqError(
            f"{path} sets {listed(other)}, which no Llama 1 to 3.2 has. "
            "Convert the model's Hugging Face form."
        )
    params = Fields(values, path)
    params.count("dim")
    known = (*_READ, *_HARMLESS, *_OTHER_NETWORKS)
    refuse_unknown_keys(path, [key for key in values if key not in known and params.has(key)])
    return params


def _join(
    shards: list[dict[str, LazyTensor]], files: list[Path], params: Fields
) -> dict[str, LazyTensor]:
    """Each tensor whole. Every shard has a slice of each matrix and a copy of each vector."""
    names = list(dict.fromkeys(name for shard in shards for name in shard))
    for shard, file in zip(shards, files, strict=False):
        if absent := [name for name in names if name not in shard]:
            raise MlxqError(f"{file} lacks {listed(folded(absent))}, which other shards hold.")
    joined, unlike = {}, set[Path]()
    for name in names:
        first, *rest = parts = [shard[name] for shard in shards]
        if odd := [part for part in rest if (part.shape, part.dtype) != (first.shape, first.dtype)]:
            raise MlxqError(f"{odd[0].file} and {first.file.name} disagree on the form of {name}.")
        if len(first.shape) == 2 and rest:
            by_columns = name.endswith((".wo.weight", ".w2.weight")) or (
                name == EMBEDDING and first.shape[1] != params.count("dim")
            )
            joined[name] = concatenated(parts, axis=int(by_columns))
        else:
            joined[name] = first
            unlike |= {part.file for part in rest if _copies_differ(name, first, part)}
    if unlike and not params.flag("norms_may_differ", False):
        raise MlxqError(
            f"{min(unlike)} and {files[0].name} hold slightly different norms, so they may be "
            "shards of a model and of its fine-tune. If they are of one, add "
            "--set norms_may_differ=true."
        )
    return joined


def _copies_differ(name: str, first: LazyTensor, other: LazyTensor) -> bool:
    """Return whether the shards' copies of a norm differ. More than a drift is refused."""
    one, two = (floats(tensor.load()) for tensor in (first, other))
    with np.errstate(all="ignore"):
        distance, length = np.linalg.norm(one - two), np.linalg.norm(one)
    if not distance <= 0.1 * length:
        raise MlxqError(
            f"{other.file} and {first.file.name} hold different values of {name}. "
            "One is damaged, or they are shards of different models."
        )
    return bool(distance)


def _sizes(params: Fields, tensors: dict[str, LazyTensor], folder: Path) -> LlamaSizes:
    def rows(name: str) -> int:
        if name not in tensors or len(tensors[name].shape) != 2 or not tensors[name].size:
            raise MlxqError(f"{folder} lacks the matrix {name}.")
        return tensors[name].shape[0]

    width, heads = params.count("dim"), params.count("n_heads")
    if (found := rows("layers.0.attention.wq.weight")) != width:
        raise MlxqError(
            f"{params.file} gives a width of {width}, and the shards add up to {found}. "
            "A consolidated.NN.pth is missing or left over, or the file is another model's."
        )
    stated = params.has("vocab_size") and params.values["vocab_size"] != -1
    sizes = LlamaSizes(
        width=width,
        hidden=rows("layers.0.feed_forward.w1.weight"),
        layers=params.count("n_layers", most=limits.LAYER_COUNT),
        heads=heads,
        kv_heads=params.count("n_kv_heads", heads),
        vocabulary=params.count("vocab_size") if stated else rows(EMBEDDING),
        context=params.count("max_seq_len", _context(params, rows(EMBEDDING))),
        tied=False,
    )
    sizes.check(params.file)
    return sizes


def _context(params: Fields, vocabulary: int) -> int:
    """Return the context length of this Llama's generation, as no file stores it."""
    theta, width = params.number("rope_theta", 10000), params.count("dim")
    if params.flag("use_scaled_rope", False):
        return 131072
    if vocabulary >= 128000 or theta == 500000:
        return 8192
    if theta > 10000:
        return 16384  # Code Llama
    only_llama_1 = width == 6656 or (width == 8192 and not params.has("n_kv_heads"))
    return 2048 if only_llama_1 else 4096
