"""Random 32 x 64 layers as other tools packed them, with what each tool's own code makes of them.

The tools are AutoGPTQ 0.7.1, AutoAWQ 0.2.9, compressed-tensors 0.21.0 and bitsandbytes 0.51.0.
"""

import tiny_checkpoints as tiny
import torch
from packed_settings import FILE
from safetensors.torch import load_file, save_file

PACKED = load_file(FILE)


def save_with(folder, layer, parts, quantization, hidden=128):
    config, arrays = tiny.llama(hidden, quantization_config=quantization)
    tiny.save(folder, (config, arrays), shards=0)
    tensors = {k: torch.tensor(v) for k, v in arrays.items() if k != f"{layer}.weight"}
    tensors |= {f"{layer}.{name}": part for name, part in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def packed(name):
    parts = {k.partition(".")[2]: v for k, v in PACKED.items() if k.startswith(f"{name}.")}
    return parts, parts.pop("expected").float().numpy()
