"""Opens any source: tells its format by its content, and reads it into a Checkpoint."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Protocol

from mlxq.converters import hub_files
from mlxq.converters.adapters.merge import ADAPTER_CONFIG, with_adapter
from mlxq.converters.architectures.other_models import refuse_other_models
from mlxq.converters.architectures.stop_tokens import warn_of_unreachable_stops
from mlxq.converters.architectures.tower_config import without_towers
from mlxq.converters.companions import refuse_companions
from mlxq.converters.containers import side_files
from mlxq.converters.containers.byte_ranges import refuse_placeholder
from mlxq.converters.containers.integrity import checking
from mlxq.converters.formats import (
    huggingface,
    int8_manifest,
    llama2c,
    meta_llama,
    mistral,
    nanogpt,
    olmo,
    plain_gpt,
    weight_manifest,
)
from mlxq.converters.formats.gguf import reader as gguf
from mlxq.converters.source_files import Source
from mlxq.converters.survey import Survey
from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import (
    is_vocabulary_file,
)
from mlxq.formatting.lists import listed
from mlxq.listener import Listener
from mlxq.tensors.checkpoint import Checkpoint, SourceOptions
from mlxq.text.tokenizer import load_tokenizer


class Format(Protocol):
    """A module that reads one source format."""

    def recognises(self, source: Source) -> bool:
        """Whether the source is meant to be of this format, whole or not."""

    def read(self, source: Source) -> Checkpoint: ...


# The first that recognises a source reads it.
FORMATS: list[Format] = [
    weight_manifest,
    int8_manifest,
    mistral,
    meta_llama,
    nanogpt,
    llama2c,
    olmo,
    plain_gpt,
    huggingface,
    gguf,
]


def open_checkpoint(source: str, options: SourceOptions, listener: Listener) -> Checkpoint:
    """Read a folder, a file or a Hub id of any format. No tensor is loaded yet."""
    with checking() as integrity:
        found = find_source(source, options, listener, any_model=False)
        if found.hub_id and str(options.adapter).lower() == found.hub_id.lower():
            adapter = hub_files.fetch_adapter(found.hub_id, found.revision, listener)
            options = replace(options, adapter=adapter)
        checkpoint = with_adapter(read_source(found), options, listener)
    if options.text_only:
        checkpoint = replace(checkpoint, config=without_towers(checkpoint.config))
    require_tokenizer(found, checkpoint)
    warn_of_unreachable_stops(checkpoint, listener)
    if not options.allow_zeros:
        integrity.refuse_zeros(cache(partial(_token_count, checkpoint, options)))
    return replace(checkpoint, verify=integrity.verify)


def _token_count(checkpoint: Checkpoint, options: SourceOptions) -> int:
    """Return how many rows of an embedding are sure to be trained. Added tokens need not be."""
    files, config = checkpoint.files, checkpoint.config
    tokenizer = load_tokenizer(files, config, options.trust_remote_code, checkpoint.origin.name)
    added = tokenizer.backend.get_added_vocab()
    tokens = tokenizer.backend.get_vocab().items()
    own = (n for text, n in tokens if text not in added and not text.startswith("[PAD"))
    return 1 + max(tokenizer.backend.eos_token_id or 0, *own)


def require_tokenizer(source: Source, checkpoint: Checkpoint) -> None:
    if not any(map(is_vocabulary_file, checkpoint.files)):
        raise MlxqError(
            f"{source.tokenizer or source.folder} has no tokenizer, such as tokenizer.json or "
            "tokenizer.model. Give one with --tokenizer FILE, FOLDER or HUB_ID."
        )


def find_source(
    source: str, options: SourceOptions, listener: Listener, any_model: bool = True
) -> Source:
    """A folder, a file or a Hub id, on disk but not yet read.

    Unless `any_model` will do, one that does not write text, or of which a part would be left out
    unasked, is refused before it is downloaded.
    """
    code = options.trust_remote_code

    def open_other(other: str) -> Checkpoint:
        plain = SourceOptions(
            trust_remote_code=code,
            text_only=options.text_only,
            no_adapter=options.no_adapter or options.adapter is not None,
        )
        return read_source(find_source(other, plain, listener, any_model))

    def check(path: Path, names: list[str]) -> None:
        config = {}
        with suppress(MlxqError):  # the format's reader explains a broken config
            config = Source(path, options, listener, None, open_other).config
        if not any_model:
            refuse_other_models(config, source)
            refuse_companions(source, path, names, options)

    located = hub_files.locate_source(source, options.revision, code, listener, check)
    tokenizer = None
    if options.tokenizer:
        tokenizer = hub_files.locate_tokenizer(options.tokenizer, code, listener).path
    return Source(
        located.path, options, listener, tokenizer, open_other, located.hub_id, located.revision
    )


def read_source(source: Source) -> Checkpoint:
    """The checkpoint in a source, with or without a tokenizer."""
    reader = _reader_of(source)
    if reader is None:
        if not source.path.is_dir():
            refuse_placeholder(source.path)
        if (source.folder / ADAPTER_CONFIG).exists():
            raise MlxqError(
                f"{source.path} is an adapter, not a whole model. "
                "Name the model that it was trained on, and add --adapter with this folder."
            )
        if inner := sorted(file.parent.name for file in source.path.glob("*/config.json")):
            raise MlxqError(
                f"{source.path} holds no weights itself. Name a folder in it: {listed(inner)}."
            )
        raise MlxqError(f"{source.path} holds no weights in a format that mlxq reads.")
    if source.options.base and reader is not weight_manifest:
        raise MlxqError("--base fills the gaps of a weight manifest, and this source is not one.")
    checkpoint = reader.read(source)
    files = side_files.licence_files(source.folder) | dict(checkpoint.files)
    return replace(checkpoint, files=files)


def own_survey(source: Source) -> Survey | None:
    """Return what a format that describes itself says it holds, without reading it whole."""
    reader = _reader_of(source)
    return reader.survey(source) if reader is not None and hasattr(reader, "survey") else None


def _reader_of(source: Source) -> Format | None:
    return next((format_ for format_ in FORMATS if format_.recognises(source)), None)
