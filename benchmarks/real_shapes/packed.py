"""Write a shallow Qwen3 again as an already quantized source, with random codes.

python -m benchmarks.real_shapes.packed SHALLOW gguf|awq|compressed-tensors|bitsandbytes FOLDER
"""

import json
import math
import shutil
import sys
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
Kind = gguf.GGMLQuantizationType

SETTINGS = {
    "awq": {},
    "compressed-tensors": {
        "format": "pack-quantized",
        "config_groups": {"group_0": {"weights": {"num_bits": 4}}},
    },
    "bitsandbytes": {},
}


def _words(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def _scales(*shape: int) -> torch.Tensor:
    return (torch.rand(shape) * 0.002 + 0.002).bfloat16()


def packed_layer(form: str, outputs: int, inputs: int) -> Tensors:
    if form == "awq":
        groups = inputs // 128
        zeros = torch.full((groups, outputs // 8), 0x77777777, dtype=torch.int32)
        return {
            "qweight": _words(inputs, outputs // 8),
            "qzeros": zeros,
            "scales": _scales(groups, outputs),
        }
    if form == "compressed-tensors":
        return {
            "weight_packed": _words(outputs, inputs // 8),
            "weight_scale": _scales(outputs, inputs // 32),
        }
    state = json.dumps({"shape": [outputs, inputs], "blocksize": 64, "dtype": "bfloat16"})
    return {
        "weight": _words(outputs * inputs // 8).view(torch.uint8)[:, None],
        "weight.absmax": _scales(outputs * inputs // 64).float(),
        "weight.quant_map": torch.linspace(-8, 8, 16),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor([*state.encode()], dtype=torch.uint8),
    }


def write_safetensors(shallow: Path, tensors: Tensors, form: str, folder: Path) -> None:
    shutil.copytree(shallow, folder, ignore=shutil.ignore_patterns("model*"))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts = packed_layer(form, *tensors.pop(name).shape)
        tensors |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": form, **SETTINGS[form]}
    (folder / "config.json").write_text(json.dumps(config))


def k_blocks(shape: tuple[int, ...], kind: Kind) -> np.ndarray:
    count, size = math.prod(shape) // 256, gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.random.default_rng(0).integers(256, size=(count, size), dtype=np.uint8)
    if kind == Kind.Q4_K:
        blocks[:, :4] = np.array([1e-4, 7.5e-4], np.float16).view(np.uint8)
    else:
        blocks[:, -2:] = np.array([2e-5], np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def write_gguf(shallow: Path, tensors: Tensors, folder: Path) -> None:
    """As Q4_K_M has them: Q4_K, with a Q6_K head and float routers."""
    config = json.loads((shallow / "config.json").read_text())
    folder.mkdir()
    writer, experts = gguf.GGUFWriter(folder / "model.gguf", "qwen3moe"), config["num_experts"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_expert_count(experts)
    writer.add_expert_used_count(config["num_experts_per_tok"])
    vocabulary = json.loads((shallow / "tokenizer.json").read_text())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, config["num_hidden_layers"])
    for name, tensor in tensors.items():
        is_stack = ".experts.0." in name
        if ".experts." in name and not is_stack:
            continue
        theirs = names.get_name(name.replace(".experts.0.", ".experts."), (".weight",))
        if tensor.ndim == 1 or name.endswith(".gate.weight"):
            writer.add_tensor(theirs, tensor.float().numpy())
        else:
            kind = Kind.Q6_K if name == "lm_head.weight" else Kind.Q4_K
            shape = (*[experts] * is_stack, *tensor.shape)
            writer.add_tensor(theirs, k_blocks(shape, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def main() -> None:
    shallow, form, folder = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    torch.manual_seed(0)
    tensors = {k: v for file in shallow.glob("*.safetensors") for k, v in load_file(file).items()}
    if form == "gguf":
        write_gguf(shallow, tensors, folder)
    else:
        write_safetensors(shallow, tensors, form, folder)


if __name__ == "__main__":
    main()
