"""An index or manifest on its own, also as it is pasted from a web page."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlxq import limits
from mlxq.converters.containers import byte_ranges
from mlxq.converters.containers.safetensors_file import is_safetensors, read_safetensors
from mlxq.converters.containers.torch_file import is_torch, read_torch, state_dict_in
from mlxq.converters.containers.weight_files import INDEX_SUFFIX
from mlxq.converters.formats import (
    int8_manifest,
    meta_layout,
    meta_llama,
    olmo,
    plain_gpt,
    weight_manifest,
)
from mlxq.converters.source_files import Source
from mlxq.converters.survey import Entry, Survey, entries_of, missing_layers
from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import file_inside
from mlxq.files.textfiles import parse_json, read_text
from mlxq.formatting.lists import listed

_MARK = re.compile(r'["“](weight_map|metadata|key|charset|tensors|dims)["”]\s*:')
# What a page puts around each line of a file: table cells, and the line's number.
_FRAME = re.compile(r'^[| \t]*(?:\d+[| \t]+(?=["{}\[\]]))?')
_START = re.compile(r'\{\s*"|\[\s*\{')
_TYPOGRAPHY = str.maketrans("“”\xa0", '"" ')


def listing_of(source: Source) -> Path | None:
    """The index or manifest that is the source, or the index of a folder."""
    if source.path.is_dir():
        return min(source.path.glob(f"[!.]*{INDEX_SUFFIX}"), default=None)
    if is_safetensors(source.path) or is_torch(source.path):
        return None
    start = byte_ranges.read_start(source.path, 2**16)
    text = start.decode(errors="ignore")
    return source.path if _MARK.search(text) else None


def survey_listing(path: Path, config: Mapping[str, Any]) -> Survey:
    value = _parse_pasted(read_text(path), path)
    if weight_manifest.is_manifest(value):
        return weight_manifest.survey_manifest(value, path)
    if int8_manifest.is_manifest(value):
        return int8_manifest.survey_manifest(value, path)
    where = value.get("weight_map") if isinstance(value, dict) else None
    if not (isinstance(where, dict) and where and all(type(f) is str for f in where.values())):
        raise MlxqError(f"{path} is not an index or a manifest of tensors.")
    if len(where) > limits.TENSOR_COUNT:
        raise MlxqError(f"{path} is over the limit of {limits.TENSOR_COUNT:,} tensors.")
    metadata = value.get("metadata")
    size = metadata.get("total_size") if isinstance(metadata, dict) else None
    present, problems = _in_shards(path, where)
    family, missing = _family(where)
    entries = {name: present.get(name, Entry()) for name in where}
    size = size if type(size) is int and 0 < size < 2**62 else None
    return Survey(f"{family}, by its index", entries, config, missing, size, problems)


def _parse_pasted(text: str, path: Path) -> Any:
    try:
        return parse_json(text, path)
    except MlxqError:
        lines = text.translate(_TYPOGRAPHY).split("\n")
        bare = "\n".join(_FRAME.sub("", line).rstrip("| \t") for line in lines)
        if not (start := _START.search(bare)):
            raise
    try:
        _, end = json.JSONDecoder().raw_decode(bare, start.start())  # a footer may follow
    except (ValueError, RecursionError):
        end = len(bare)
    title_lines = bare.count("\n", 0, start.start())  # kept, so that messages count lines right
    return parse_json("\n" * title_lines + bare[start.start() : end], path)


def _family(names: Mapping[str, str]) -> tuple[str, tuple[str, ...]]:
    """Return the format that these names belong to, and the tensors that it lacks."""
    if olmo.has_its_names(names):
        return f"{olmo.FAMILY} in AI2's layout", olmo.missing_from(names)
    if plain_gpt.has_its_names(names):
        return plain_gpt.FAMILY, plain_gpt.missing_from(names)
    family = meta_llama.FAMILY if meta_layout.has_meta_names(names) else "Hugging Face"
    return family, missing_layers(names)


def _in_shards(index: Path, where: Mapping[str, str]) -> tuple[dict[str, Entry], tuple[str, ...]]:
    """The tensors of those shards that lie beside the index, and what is wrong with the others."""
    entries: dict[str, Entry] = {}
    gone, problems = [], []
    for name in sorted(set(where.values())):
        file = file_inside(index.parent, name, index)
        try:
            if not os.path.lexists(file):
                gone.append(name)
            elif is_torch(file):
                entries |= entries_of(state_dict_in(read_torch(file), file))
            else:
                entries |= entries_of(read_safetensors(file))
        except MlxqError as error:
            problems.append(str(error))
    if gone:
        problems.append(f"Its files are not here: {listed(gone)}.")
    return entries, tuple(problems)
