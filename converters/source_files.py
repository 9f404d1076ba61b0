"""A source on disk, as each format is shown it."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mlxq.converters.containers import side_files
from mlxq.converters.containers.weight_files import Weights, read_weights
from mlxq.converters.tokenizers import tekken
from mlxq.converters.tokenizers.conversion import convert_tokenizer
from mlxq.files.mlx_folder import (
    CONFIG,
    GENERATION_CONFIG,
    is_vocabulary_file,
)
from mlxq.files.textfiles import read_json_object
from mlxq.listener import Listener
from mlxq.tensors.checkpoint import Checkpoint, LazyTensor, Origin, SourceOptions

_SETTINGS = "tokenizer_config.json"


@dataclass(frozen=True)
class Source:
    path: Path  # a folder or one file; a Hub id is downloaded by now
    options: SourceOptions
    listener: Listener
    tokenizer: Path | None  # the file or folder that --tokenizer names, downloaded
    open_other: Callable[[str], Checkpoint]  # opens another source, such as --base
    hub_id: str | None = None
    revision: str | None = None  # the commit that was downloaded

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def config_file(self) -> Path:
        return self.options.config or self.folder / CONFIG

    @cached_property
    def config(self) -> dict[str, Any]:
        """--config, else config.json, else nothing; with --set on top."""
        present = self.options.config or os.path.lexists(self.config_file)
        return self.with_settings(read_json_object(self.config_file) if present else {})

    @cached_property
    def weights(self) -> Weights:
        """What its safetensors or PyTorch files hold; no tensors if it has no such file."""
        return read_weights(self.path, self.listener)

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        return self.weights.tensors

    def with_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        """`config` with each --set applied. A dotted key reaches into nested objects."""
        for key, value in self.options.settings.items():
            config = _with_key(config, key.split("."), value)
        return config

    def origin(self, weight_files: Iterable[Path]) -> Origin:
        name = self.hub_id or Path(os.path.normpath(self.path.absolute())).name
        card = side_files.card_data(self.folder, self.listener)
        return Origin(name, tuple(weight_files), self.hub_id, self.revision, card)

    def tokenizer_files(self) -> dict[str, bytes]:
        """The tokenizer of --tokenizer, else the folder's; and the folder's generation config."""
        place = self.tokenizer or self.folder
        files = side_files.tokenizer_files(place) if place.is_dir() else convert_tokenizer(place)
        if [*filter(is_vocabulary_file, files)] == [tekken.FILE]:
            converted = convert_tokenizer(place / tekken.FILE)
            stated, own = (json.loads(each.get(_SETTINGS, "{}")) for each in (files, converted))
            files |= converted | {_SETTINGS: json.dumps(stated | own, indent=2).encode()}
        if self.options.trust_remote_code and place.is_dir():
            settings = json.loads(files.get(_SETTINGS, "{}"))
            files |= side_files.code_files(place, settings, place / _SETTINGS)
        if os.path.lexists(path := self.folder / GENERATION_CONFIG):
            files[path.name] = side_files.readable(path)
        return files


def _with_key(config: dict[str, Any], keys: list[str], value: Any) -> dict[str, Any]:
    first, *rest = keys
    if rest:
        inner = config.get(first)
        value = _with_key(inner if isinstance(inner, dict) else {}, rest, value)
    return config | {first: value}
