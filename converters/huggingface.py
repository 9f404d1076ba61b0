"""A model as transformers or mlx-lm saves it: config.json, weights and tokenizer."""

from mlxq.converters.checkpoint import Checkpoint
from mlxq.converters.source_files import Source
from mlxq.errors import MlxqError


def recognises(source: Source) -> bool:
    return bool(source.tensors)


def read(source: Source) -> Checkpoint:
    config = dict(source.config)
    if not config:
        raise MlxqError(f"{source.config_file} is missing. Give a config with --config FILE.")
    config.setdefault("tie_word_embeddings", config.get("model_type") == "gpt2")
    config |= config.get("rope_parameters") or {}
    if config.get("model_type") == "gpt2":
        config.setdefault("n_ctx", config["n_positions"])
    tensors = source.tensors
    if config.get("model_type") == "gpt2":
        tensors = {name.removeprefix("transformer."): t for name, t in tensors.items()}
    files = source.tokenizer_files()
    return Checkpoint("Hugging Face", config, tensors, files, source.origin(source.weights.files))
