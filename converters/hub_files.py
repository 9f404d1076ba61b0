"""Which files of a Hub repository a source needs. Repositories often hold a model several times."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mlxq.converters.adapters.merge import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from mlxq.converters.containers.gguf_file import models_among
from mlxq.converters.containers.weight_files import INDEX_SUFFIX, USUAL_NAMES, could_be_weights
from mlxq.converters.quantized.methods import SETTINGS_FILES
from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import (
    CARD,
    CONFIG,
    GENERATION_CONFIG,
    is_licence_file,
    is_processor_file,
    is_tokenizer_file,
    read_index,
)
from mlxq.formatting.lists import listed
from mlxq.hub.download import Located, locate
from mlxq.listener import Listener

# `org/repo:Q8_0`, as llama.cpp takes it, or `org/repo/file.gguf`.
_PICKED_GGUF = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+)|/(.+\.(?i:gguf)))", re.ASCII)

Check = Callable[[Path, list[str]], None]


def locate_source(
    name: str,
    revision: str | None,
    with_code: bool,
    listener: Listener,
    check: Check,
) -> Located:
    """A path as it is, or a Hub id downloaded: its config, small files and then its weights.

    `check` is shown the path, and the names in its folder or repo, before any weights are fetched.
    """
    index: list[str] = []
    picked = _PICKED_GGUF.fullmatch(name)
    if picked and not os.path.lexists(name.partition("/")[0]):
        return _locate_gguf(picked[1], picked[2] or picked[3], revision, listener, check)
    only_gguf, listing = False, list[str]()

    def config_alone(names: list[str]) -> list[str]:
        nonlocal only_gguf
        only_gguf = bool(models_among(names)) and not any(map(could_be_weights, names))
        listing[:] = names
        if only_gguf:
            return _checked_gguf_files(name, None, names, check)
        return [CONFIG] if CONFIG in names else first(names)

    def first(names: list[str]) -> list[str]:
        small = [n for n in names if _is_small_file(n) or (with_code and n.endswith(".py"))]
        if usual := next((n for n in USUAL_NAMES if n in names), None):
            index.extend([usual] if usual.endswith(INDEX_SUFFIX) else [])
            return [*small, usual]
        return small + [n for n in names if n not in small and _is_of_another_format(n)]

    located = locate(name, revision, listener, config_alone)
    if only_gguf:
        return _locate_gguf(name, None, revision, listener, check)
    if located.hub_id is None:
        folder = located.path if located.path.is_dir() else located.path.parent
        check(located.path, [file.name for file in folder.iterdir()])
        return located
    check(located.path, listing)
    index.clear()
    located = locate(name, revision, listener, first)
    if not index:
        return located
    shards = set(read_index(located.path / index[0]).values())
    return locate(
        name, located.revision, listener, lambda names: first(names) + sorted(shards & set(names))
    )


def _locate_gguf(
    repo: str, wanted: str | None, revision: str | None, listener: Listener, check: Check
) -> Located:
    chosen: list[str] = []

    def choose(names: list[str]) -> list[str]:
        chosen[:] = _checked_gguf_files(repo, wanted, names, check)
        return chosen

    located = locate(repo, revision, listener, choose)
    return replace(located, path=located.path / chosen[0])


def _checked_gguf_files(repo: str, wanted: str | None, names: list[str], check: Check) -> list[str]:
    files = _gguf_files(repo, wanted, names)
    check(Path(repo, files[0]), names)
    return files


def _gguf_files(repo: str, wanted: str | None, names: list[str]) -> list[str]:
    """Return the files of the one GGUF model that a file's name or a type such as Q8_0 picks."""
    models = models_among(names)
    word = rf"(.*[-._/])?{re.escape(wanted or '')}"
    fitting = [files for files in models.values() if wanted is None or wanted in files]
    for pattern in (word, rf"{word}[-./].*"):
        named = [f for model, f in models.items() if re.fullmatch(pattern, model, re.IGNORECASE)]
        fitting = fitting or named or ([[wanted]] if wanted and wanted in names else [])
    if len(fitting) != 1:
        firsts = [files[0] for files in fitting or models.values()]
        problem = "several GGUF models" if fitting else f"no GGUF model called {wanted}"
        choices = (
            f" Name one, as {repo}/FILE or {repo}:TYPE: {listed(firsts, 30)}." if firsts else ""
        )
        raise MlxqError(f"{repo} holds {problem}.{choices}")
    return fitting[0] + [name for name in names if name == CARD or is_licence_file(name)]


def locate_tokenizer(name: str, with_code: bool, listener: Listener) -> Located:
    def choose(names: list[str]) -> list[str]:
        return [n for n in names if _is_small_file(n) or (with_code and n.endswith(".py"))]

    return locate(name, None, listener, choose)


def fetch_adapter(repo: str, revision: str | None, listener: Listener) -> Path:
    """Download the adapter that a repo holds beside its weights, and return its folder."""

    def choose(names: list[str]) -> list[str]:
        return [n for n in names if n in (CONFIG, ADAPTER_CONFIG, *ADAPTER_WEIGHTS)]

    return locate(repo, revision, listener, choose).path


def _is_small_file(name: str) -> bool:
    return (
        name in (CONFIG, GENERATION_CONFIG, CARD, *SETTINGS_FILES)
        or is_tokenizer_file(name)
        or is_processor_file(name)
        or is_licence_file(name)
    )


def _is_of_another_format(name: str) -> bool:
    described = name.endswith((".json", ".model")) or name.startswith("tokenizer.")
    return "/" not in name and (described or could_be_weights(name))
