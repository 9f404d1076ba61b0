"""A folder that transformers loads: float safetensors, config and tokenizer."""

import json
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from mlxq.arrays import view
from mlxq.export.huggingface_names import in_transformers_form
from mlxq.files.mlx_folder import CONFIG
from mlxq.files.shards import ShardWriter, TensorSpec, dtype_name, shard_bytes
from mlxq.files.textfiles import write_files
from mlxq.listener import Listener
from mlxq.network.build import Network
from mlxq.tensors.checkpoint import Checkpoint
from mlxq.tensors.chunks import spans
from mlxq.tensors.ops import cast

_MLX_KEYS = ("quantization", "quantization_config", "model_file")


class HuggingFaceWriter:
    def __init__(self, checkpoint: Checkpoint, network: Network, listener: Listener) -> None:
        self._listener = listener
        network = _in_one_float_type(network) if checkpoint.quantized else network
        config, self._tensors = in_transformers_form(network, listener)
        self._specs = {name: TensorSpec(t.shape, t.dtype) for name, t in self._tensors.items()}
        self.size = shard_bytes(self._specs)
        dtype = dtype_name(max(self._specs.values(), key=lambda spec: spec.nbytes).dtype)
        config = {k: v for k, v in config.items() if k not in _MLX_KEYS and k[:5] != "mlxq_"}
        config |= dict.fromkeys({"dtype"} | ({"torch_dtype"} & config.keys()), dtype)
        own_class = network.config.get("model_file")
        self._files = {name: data for name, data in checkpoint.files.items() if name != own_class}
        self._files[CONFIG] = (json.dumps(config, indent=2, sort_keys=True) + "\n").encode()

    def write(self, folder: Path) -> None:
        shards = ShardWriter(folder, self._specs, "pt")
        for done, (name, tensor) in enumerate(self._tensors.items(), 1):
            for span in spans(tensor):
                shards.write(name, view(tensor.read(span)))
            self._listener.progress("Writing", done, len(self._tensors))
        shards.finish()
        write_files(folder, self._files)


def _in_one_float_type(network: Network) -> Network:
    """Cast the unpacked layers from float32 to the type that the model computes in."""
    stated = network.config.get("dtype") or network.config.get("torch_dtype")
    if stated not in ("float16", "bfloat16"):
        return network
    dtype = getattr(mx, stated)
    casts = getattr(network.model, "cast_predicate", lambda name: True)
    weights = {
        name: cast(tensor, dtype) if tensor.dtype == mx.float32 and casts(name) else tensor
        for name, tensor in network.weights.items()
    }
    return replace(network, weights=weights)
