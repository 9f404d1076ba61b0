"""The last step for a format that runs on a class in mlxq/models."""

from collections.abc import Mapping
from typing import Any

from mlxq.converters.architectures.stop_tokens import with_stop_tokens
from mlxq.converters.containers import side_files
from mlxq.converters.formats.tokenizer_search import find_tokenizer
from mlxq.converters.source_files import Source
from mlxq.converters.tokenizers.conversion import special_ids
from mlxq.files.mlx_folder import GENERATION_CONFIG
from mlxq.models import own_classes
from mlxq.tensors.checkpoint import Checkpoint, LazyTensor

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def checkpoint_with_class(
    source: Source,
    family: str,
    config: Mapping[str, Any],
    tensors: Mapping[str, LazyTensor],
    vocabulary: int,
) -> Checkpoint:
    """Adds the tokenizer, the stop tokens, and the file with which stock mlx-lm runs the model."""
    own_classes.installed_classes(config)  # refuses what the class does not compute
    files = find_tokenizer(source, vocabulary)
    stated = {key: source.config[key] for key in TOKEN_IDS if source.config.get(key) is not None}
    config = special_ids(files) | stated | dict(config)
    if (path := source.folder / GENERATION_CONFIG).exists():
        files[path.name] = side_files.readable(path)
    config = with_stop_tokens(config, files, source.config_file)
    if own := own_classes.model_file(config):
        config, files = own_classes.with_model_file(config, own[0]), files | dict([own])
    return Checkpoint(family, config, tensors, files, source.origin(source.weights.files))
