"""Merges a LoRA adapter, PEFT's or mlx-lm's, into a checkpoint as its tensors are loaded."""

from dataclasses import replace
from pathlib import Path

from mlxq.converters.adapters.mlx_lora import merge_mlx
from mlxq.converters.adapters.peft_lora import merge_peft
from mlxq.converters.containers import side_files
from mlxq.converters.containers.weight_files import read_weights
from mlxq.converters.fields import Fields
from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import is_tokenizer_file, is_vocabulary_file
from mlxq.files.textfiles import read_json_object
from mlxq.listener import Listener
from mlxq.tensors.checkpoint import Checkpoint, SourceOptions

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")


def with_adapter(checkpoint: Checkpoint, options: SourceOptions, listener: Listener) -> Checkpoint:
    """Merge --adapter in. It names a folder or a weight file, such as an earlier step's."""
    if (path := options.adapter) is None:
        return checkpoint
    if not path.exists():
        raise MlxqError(f"--adapter {path} does not exist.")
    folder = path if path.is_dir() else path.parent
    file = path
    if path.is_dir() or path.name == ADAPTER_CONFIG:
        file = next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).exists()), folder)
    if file == folder:
        raise MlxqError(f"{folder} holds no adapter: none of {', '.join(ADAPTER_WEIGHTS)}.")
    settings = Fields(read_json_object(folder / ADAPTER_CONFIG), folder / ADAPTER_CONFIG)
    if not (tensors := read_weights(file, listener).tensors):
        raise MlxqError(f"{file} holds no tensors. Save or download the adapter again.")
    merge = merge_peft if settings.has("peft_type") else merge_mlx
    merged = merge(checkpoint, tensors, settings, listener)
    return merged if options.tokenizer else _with_tokenizer_of(folder, merged, listener)


def _with_tokenizer_of(folder: Path, checkpoint: Checkpoint, listener: Listener) -> Checkpoint:
    """Use the tokenizer beside the adapter, which has the tokens and template that it learnt."""
    own = side_files.tokenizer_files(folder)
    if not any(map(is_vocabulary_file, own)):
        return checkpoint
    listener.note(f"Tokenizer: the adapter's, from {folder}")
    others = {n: f for n, f in checkpoint.files.items() if not is_tokenizer_file(n)}
    return replace(checkpoint, files=others | own)
