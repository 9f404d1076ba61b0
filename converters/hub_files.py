"""Which files of a Hub repository a source needs. Repositories often hold a model several times."""

from collections.abc import Callable
from pathlib import Path

from mlxq.converters.containers.weight_files import INDEX_SUFFIX, USUAL_NAMES, could_be_weights
from mlxq.converters.quantized.expand import SETTINGS_FILES
from mlxq.files.mlx_folder import (
    CARD,
    CONFIG,
    GENERATION_CONFIG,
    is_licence_file,
    is_processor_file,
    is_tokenizer_file,
    read_index,
)
from mlxq.hub.download import Located, locate
from mlxq.listener import Listener


def locate_source(
    name: str,
    revision: str | None,
    with_code: bool,
    listener: Listener,
    check: Callable[[Path], None],
) -> Located:
    """A path as it is, or a Hub id downloaded: its config, small files and then its weights.

    `check` is shown the path before any weights are fetched.
    """
    index: list[str] = []

    def first(names: list[str]) -> list[str]:
        small = [n for n in names if _is_small_file(n) or (with_code and n.endswith(".py"))]
        if usual := next((n for n in USUAL_NAMES if n in names), None):
            index.extend([usual] if usual.endswith(INDEX_SUFFIX) else [])
            return [*small, usual]
        return small + [n for n in names if n not in small and _is_of_another_format(n)]

    located = locate(
        name, revision, listener, lambda names: [CONFIG] if CONFIG in names else first(names)
    )
    check(located.path)
    if located.hub_id is None:
        return located
    index.clear()
    located = locate(name, revision, listener, first)
    if not index:
        return located
    shards = set(read_index(located.path / index[0]).values())
    return locate(
        name, located.revision, listener, lambda names: first(names) + sorted(shards & set(names))
    )


def locate_tokenizer(name: str, with_code: bool, listener: Listener) -> Located:
    def choose(names: list[str]) -> list[str]:
        return [n for n in names if _is_small_file(n) or (with_code and n.endswith(".py"))]

    return locate(name, None, listener, choose)


def _is_small_file(name: str) -> bool:
    return (
        name in (CONFIG, GENERATION_CONFIG, CARD, *SETTINGS_FILES)
        or is_tokenizer_file(name)
        or is_processor_file(name)
        or is_licence_file(name)
    )


def _is_of_another_format(name: str) -> bool:
    described = name.endswith((".json", ".model")) or name == "tokenizer.bin"
    return "/" not in name and (described or could_be_weights(name))
