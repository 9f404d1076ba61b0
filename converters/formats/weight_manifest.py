"""LARQL's vindex folder: weight_manifest.json, index.json and raw .bin files."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.converters.architectures.config_translation import translated
from mlxq.converters.fields import Fields, refuse_other_settings, refuse_to_guess
from mlxq.converters.formats import weight_manifest_files as stored_files
from mlxq.converters.formats.manifest_ranges import unlisted_bytes
from mlxq.converters.formats.own_class import TOKEN_IDS
from mlxq.converters.formats.tokenizer_search import find_tokenizer
from mlxq.converters.formats.weight_manifest_config import (
    assumed_config,
    guessed_config,
    missing_keys,
    stated_config,
)
from mlxq.converters.formats.weight_manifest_files import EMBEDDING, FLOAT_TYPES, ManifestTensor
from mlxq.converters.source_files import Source
from mlxq.converters.survey import Entry, Survey, folded, layer_count
from mlxq.converters.tokenizers.conversion import special_ids
from mlxq.errors import MlxqError
from mlxq.files.textfiles import read_json, read_json_object
from mlxq.formatting.lists import listed
from mlxq.tensors.checkpoint import Checkpoint, LazyTensor
from mlxq.tensors.ops import cast, is_same

FAMILY = "weight manifest"
_MANIFEST, _INDEX, _HEAD = "weight_manifest.json", "index.json", "lm_head.weight"
_PREFIX = re.compile(r"^(model\.language_model\.|language_model\.(model\.)?|model\.)")


@dataclass(frozen=True)
class _Folder:
    manifest: Path
    index: Fields | None
    stored: dict[str, ManifestTensor]  # by key: Hugging Face's name without its prefix
    config: dict[str, Any]
    missing: tuple[str, ...]


def recognises(source: Source) -> bool:
    if not source.path.is_dir() and source.path.name != _INDEX:
        return source.path.name.endswith(_MANIFEST)
    return (source.folder / _MANIFEST).exists() or (source.folder / "gate_vectors.bin").exists()


def is_manifest(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(v, dict) and "key" in v for v in value[:1])


def survey(source: Source) -> Survey:
    return survey_manifest(*_read_manifest(source))


def survey_manifest(value: Any, path: Path) -> Survey:
    folder, problems = _open(value, path), []
    entries = {
        key: Entry(s.shape, s.stored_as, None, None if s.stored_as in FLOAT_TYPES else s.stored_as)
        for key, s in folder.stored.items()
    }
    present = {key: s for key, s in folder.stored.items() if s.place.file.exists()}
    if gone := {s.place.file.name for key, s in folder.stored.items() if key not in present}:
        problems.append(f"Its files are not here: {listed(sorted(gone))}.")
    try:
        stored_files.check_places(present.values(), path)
        floats = (key for key, s in present.items() if s.stored_as in FLOAT_TYPES)
        entries |= {key: replace(entries[key], tensor=present[key].tensor()) for key in floats}
    except MlxqError as error:
        problems.append(str(error))
    size = sum(s.place.length for s in folder.stored.values())
    guessed = "vocab_size" not in folder.config
    return Survey(FAMILY, entries, folder.config, folder.missing, size, tuple(problems), guessed)


def read(source: Source) -> Checkpoint:
    folder = _open(*_read_manifest(source))
    if packed := [key for key, s in folder.stored.items() if s.stored_as not in FLOAT_TYPES]:
        raise MlxqError(
            f"{folder.manifest} stores {listed(folded(packed))} as "
            f"{folder.stored[packed[0]].stored_as}, which mlxq does not read. Convert the original."
        )
    if source.options.base and source.options.config:
        raise MlxqError("--base gives the config. Leave out --config.")
    if folder.missing and not source.options.base:
        no_index = "" if folder.index else f" There is no {_INDEX} beside it either."
        raise MlxqError(
            f"{folder.manifest} lacks tensors: {listed(folded(folder.missing), most=20)}."
            f"{no_index} Add --base SOURCE to take them from the original model."
        )
    stored_files.check_places(folder.stored.values(), folder.manifest)
    files = sorted({s.place.file for s in folder.stored.values()})
    if folder.index:
        stored_files.verify_checksums(folder.index, files, source.listener)
    tensors = {key: s.tensor() for key, s in folder.stored.items()}
    if {_HEAD, EMBEDDING} <= tensors.keys() and is_same(tensors[_HEAD], tensors[EMBEDDING]):
        del tensors[_HEAD]
    if source.options.base:
        checkpoint = _over_base(source, folder, tensors, source.open_other(source.options.base))
        files += checkpoint.origin.weight_files
    else:
        checkpoint = _alone(source, folder, tensors)
    return replace(checkpoint, origin=source.origin(files))


def _read_manifest(source: Source) -> tuple[Any, Path]:
    named = source.path.name.endswith(_MANIFEST)
    path = source.path if named else source.folder / _MANIFEST
    return read_json(path) if path.exists() else [], path


def _open(value: Any, manifest: Path) -> _Folder:
    stored, path = stored_files.in_manifest(value, manifest), manifest.with_name(_INDEX)
    index = Fields(read_json_object(path), path) if path.exists() else None
    if index:
        stored = stored_files.outside_manifest(index) | stored
    shapes = {key: part.shape for key, part in stored.items()}
    described = index is not None and index.has("model_config")
    config = stated_config(index, shapes) if index and described else guessed_config(shapes)
    return _Folder(manifest, index, stored, config, missing_keys(config, shapes))


def _alone(source: Source, folder: _Folder, tensors: dict[str, LazyTensor]) -> Checkpoint:
    if folder.index is None:
        raise MlxqError(
            f"{folder.manifest.with_name(_INDEX)} is missing. Add it, or --base SOURCE."
        )
    _check_unlisted(source, folder)
    files = find_tokenizer(source, folder.index.count("vocab_size"))
    given = source.config_file if source.options.config or source.config_file.exists() else None
    config = _given_config(source) if given else _completed_config(source, folder.index, folder)
    config = {"tie_word_embeddings": True} | special_ids(files) | config
    if _HEAD in folder.stored:  # a head equal to the embedding is dropped
        config["tie_word_embeddings"] = _HEAD not in tensors
    config = translated(
        config, given or folder.index.file, source.listener, source.options.settings
    )
    named = {key if key == _HEAD else f"model.{key}": tensor for key, tensor in tensors.items()}
    return Checkpoint(FAMILY, config, named, files, source.origin(()))


def _given_config(source: Source) -> dict[str, Any]:
    """The folder holds only the language part of a multimodal model."""
    fields = Fields(source.config, source.config_file)
    return source.with_settings(dict(fields.inner("text_config", source.config).values))


def _completed_config(source: Source, index: Fields, folder: _Folder) -> dict[str, Any]:
    assumed = assumed_config(index, folder.config)
    refuse_other_settings(source, [*folder.config, *assumed, *TOKEN_IDS])
    unset = {key: value for key, value in assumed.items() if key not in source.options.settings}
    refuse_to_guess(index.file, unset, ", or give the original's config with --config FILE.")
    return source.with_settings(folder.config)


def _check_unlisted(source: Source, folder: _Folder) -> None:
    """Refuse a head that lies in the folder and is not in the manifest.

    A manifest with no head means a tied model, unless the head is there and left off it.
    """
    spare = unlisted_bytes(part.place for part in folder.stored.values())
    if _HEAD not in folder.stored and "tie_word_embeddings" not in source.options.settings:
        head_bytes = 2 * math.prod(folder.stored[EMBEDDING].shape)
        suspects = [file for file, size in spare.items() if size >= head_bytes]
        if suspects := suspects + list(source.folder.glob("lm_head.bin")):
            raise MlxqError(
                f"{folder.manifest} lists no {_HEAD}, but {suspects[0].name} may hold one. "
                "If the model is tied, add --set tie_word_embeddings=true."
            )
    for file, size in spare.items():
        source.listener.warn(f"{file} has {size:,} bytes that {_MANIFEST} does not list.")


def _over_base(
    source: Source, folder: _Folder, own: dict[str, LazyTensor], base: Checkpoint
) -> Checkpoint:
    """The base's config, tokenizer and tensors, with the folder's own tensors in their places."""
    names = {_PREFIX.sub("", name): name for name in base.tensors}
    other = f"--base {source.options.base} is not this model"
    if EMBEDDING not in names:
        raise MlxqError(f"{other}: it has no {EMBEDDING}.")
    layers = layer_count(key for key in names if key.startswith("layers."))
    if folder.config["num_hidden_layers"] not in (0, layers):
        raise MlxqError(
            f"{other}: it has {layers} layers, not {folder.config['num_hidden_layers']}."
        )
    prefix, tensors = names[EMBEDDING].removesuffix(EMBEDDING), dict(base.tensors)
    for key, tensor in own.items():
        name = names.get(key, key if key == _HEAD else prefix + key)
        original = tensors.get(name, tensor)
        if original.shape != tensor.shape:
            raise MlxqError(
                f"{other}: {key} is {list(original.shape)} there "
                f"and {list(tensor.shape)} in {tensor.file}."
            )
        if (original.dtype, tensor.dtype) == (mx.bfloat16, mx.float16):  # undo the writer's cast
            tensor = cast(tensor, mx.bfloat16)
        tensors[name] = tensor
    config = dict(base.config)
    if _HEAD in own and _HEAD not in names:
        config["tie_word_embeddings"] = False
        if isinstance(config.get("text_config"), dict):
            config["text_config"] = config["text_config"] | {"tie_word_embeddings": False}
    files = dict(base.files)
    if source.tokenizer:
        files |= find_tokenizer(source, tensors[names[EMBEDDING]].shape[0])
    taken = [key for key in names if key not in own]
    source.listener.note(f"From the base: {listed(folded(taken)) or 'only the config'}.")
    return Checkpoint(FAMILY, source.with_settings(config), tensors, files, base.origin)
