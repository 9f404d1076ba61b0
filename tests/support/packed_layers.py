"""Random 32 x 64 layers as other tools packed them, with what each tool's own code makes of them.

The tools are AutoGPTQ 0.7.1, AutoAWQ 0.2.9, compressed-tensors 0.21.0 and bitsandbytes 0.51.0.
"""

import json

import tiny_checkpoints as tiny
import torch
from packed_settings import FILE
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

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


def pack_experts(model, folder):
    """Give a saved gpt-oss random MXFP4 experts, and `model` their values. Return its tensors."""
    tensors = load_file(folder / "model.safetensors")
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = tensors[f"{name}_scales"] = torch.randint(120, 123, shape, dtype=torch.uint8)
            weight.data = convert_moe_packed_tensors(blocks, scales).float()
    save_file(dict(sorted(tensors.items())), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
    return tensors
