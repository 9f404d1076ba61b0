"""Which safetensors or PyTorch files of a folder are the model, and the tensors in them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlxq import limits
from mlxq.converters.containers.byte_ranges import refuse_placeholder
from mlxq.converters.containers.safetensors_file import is_safetensors, read_safetensors
from mlxq.converters.containers.torch_file import is_torch, read_torch, state_dict_in
from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import INDEX, file_inside, holds_copied_index, indexed_files, read_index
from mlxq.formatting.lists import listed
from mlxq.listener import Listener
from mlxq.tensors.checkpoint import LazyTensor

INDEX_SUFFIX = ".index.json"
# In transformers' order of preference.
USUAL_NAMES = (
    "model.safetensors",
    INDEX,
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TORCH_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".pth.tar")
_NOT_THE_MODEL = re.compile(
    r"(adapter|optimizer|scheduler|scaler|rng_state|training_args|tokenizer|openvino|\.).*"
)
# What a repository holds as the same model in another format.
_COPY = re.compile(r"consolidated\..*|.*\.bin")
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(\.\w+)")
# What DataParallel, torch.compile and FSDP put into names.
_WRAPPERS = re.compile(
    r"(?:^|(?<=\.))(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."
)


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, LazyTensor] = field(default_factory=dict)  # without wrappers' prefixes
    files: tuple[Path, ...] = ()
    saved: Any = None  # all that a lone PyTorch file holds, such as its training settings


def read_weights(path: Path, listener: Listener) -> Weights:
    """The tensors of a folder, an index or one file. Empty where there is no such file."""
    if not path.is_dir():
        known = path.name.endswith((INDEX_SUFFIX, ".safetensors", ".pth", ".pt", ".ckpt"))
        return _read(path, listener) if known or _is_weight_file(path) else Weights()
    candidates = _candidates(path)
    chosen = _choose(path, candidates)
    if chosen is None:
        return Weights()
    weights = _read(chosen, listener)
    suffix, unread = weights.files[0].suffix, [f for f in candidates if f not in weights.files]
    if stale := [f.name for f in unread if f.suffix == suffix or not _COPY.fullmatch(f.name)]:
        listener.warn(f"{path}: {chosen.name} gives the model; not read: {listed(stale)}.")
    if _is_there(path / INDEX) and chosen.name != INDEX and suffix == ".safetensors":
        read = [file.name for file in weights.files]
        if others := sorted(set(read_index(path / INDEX).values()).difference(read)):
            listener.warn(
                f"{path / INDEX} names {listed(others, 2)}, but {listed(read, 2)} gives the model. "
                "The index is of another save."
            )
    return weights


def could_be_weights(name: str) -> bool:
    """Whether a file of this name may hold a model's tensors."""
    name = name.lower()
    return name.endswith((".safetensors", *_TORCH_SUFFIXES)) and not _NOT_THE_MODEL.fullmatch(name)


def unwrapped(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """`tensors` without what training wrappers add to names, such as `module.`."""
    plain = {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}
    if len(plain) < len(tensors):  # a wrapped and a bare copy: let neither pass for the other
        return dict(tensors)
    while plain and all(name.startswith("module.") for name in plain):
        plain = {name.removeprefix("module."): tensor for name, tensor in plain.items()}
    return plain


def _is_weight_file(file: Path) -> bool:
    return is_safetensors(file) or is_torch(file)


def _candidates(folder: Path) -> list[Path]:
    return sorted(f for f in folder.iterdir() if could_be_weights(f.name) and not f.is_dir())


def _choose(folder: Path, candidates: list[Path]) -> Path | None:
    """The index, file or first shard that gives the folder's model."""
    is_copied = not _is_there(folder / USUAL_NAMES[0]) and holds_copied_index(folder)
    copied = {folder / INDEX} if is_copied else set()
    for single, index in (USUAL_NAMES[:2], USUAL_NAMES[2:]):
        present = [folder / name for name in (single, index) if _is_there(folder / name)]
        if len(present) == 2 and single not in read_index(present[1]).values():
            shards = [file_inside(folder, f, present[1]) for f in read_index(present[1]).values()]
            if all(map(_is_there, set(shards))):
                raise MlxqError(
                    f"{folder} holds two saves, {single} and the shards of {index}. "
                    "Name the one to read as the source."
                )
        if present and present[0] not in copied:
            return present[0]
    if len(indexes := set(folder.glob(f"[!.]*{INDEX_SUFFIX}")) - copied) == 1:
        return indexes.pop()
    files = [f for f in candidates if f.suffix.lower() != ".bin" or _is_weight_file(f)]
    models = {_SHARD.sub(r"\1-of-\2\3", file.name): file for file in reversed(files)}
    if len(models) > 1:
        raise MlxqError(
            f"{folder} holds several checkpoints: {listed(f.name for f in files)}. "
            "Name the one to read as the source."
        )
    return next(iter(models.values()), None)


def _is_there(file: Path) -> bool:
    return file.exists() or file.is_symlink()


def _read(path: Path, listener: Listener) -> Weights:
    if path.name.endswith(INDEX_SUFFIX):
        return _read_by_index(path, listener)
    if (shard := _SHARD.fullmatch(path.name)) and 1 < int(shard[2]) <= limits.TENSOR_COUNT:
        stem, count, suffix = shard.groups()
        names = (f"{stem}-{n + 1:0{len(count)}}-of-{count}{suffix}" for n in range(int(count)))
        return _read_shards(path.with_name(name) for name in names)
    tensors, saved = _read_file(path)
    return Weights(unwrapped(tensors), (path,), saved)


def _read_file(file: Path) -> tuple[dict[str, LazyTensor], Any]:
    refuse_placeholder(file)
    if is_safetensors(file) or (file.suffix == ".safetensors" and not is_torch(file)):
        return read_safetensors(file), None
    saved = read_torch(file)
    return state_dict_in(saved, file), saved


def _read_shards(files: Iterable[Path]) -> Weights:
    tensors: dict[str, LazyTensor] = {}
    read = []
    for file in files:
        shard = _read_file(file)[0]
        if twice := next((name for name in shard if name in tensors), None):
            raise MlxqError(f"{twice} is in both {tensors[twice].file} and {file.name}.")
        tensors |= shard
        read.append(file)
    return Weights(unwrapped(tensors), tuple(read))


def _read_by_index(index: Path, listener: Listener) -> Weights:
    where, files = read_index(index), indexed_files(index)
    shards = {name: _read_file(file)[0] for name, file in files.items()}
    tensors = {}
    for name, file in where.items():
        if name not in shards[file]:
            raise MlxqError(
                f"{index} places {name} in {file}, which lacks it. "
                "The two are from different saves; download both again."
            )
        tensors[name] = shards[file][name]
    unlisted = {n: t for shard in shards.values() for n, t in shard.items() if n not in where}
    if unlisted:
        listener.warn(f"{index} does not list {listed(unlisted)}, which its shards hold.")
    return Weights(unwrapped(tensors | unlisted), tuple(files.values()))
