"""Write a published model's own tensor names and shapes, with random bfloat16 weights.

    python -m benchmarks.real_shapes.checkpoints MODEL FOLDER

It has just enough blocks to have each kind.
The names and shapes are transformers'. The tokenizer has one token for each byte.
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from benchmarks.real_shapes.published import MODELS

_SHARD_BYTES = 5 * 10**9
_RUN = 2**21  # values that are drawn together, from a pool of twice as many


def tensor_shapes(config: dict) -> dict[str, tuple[int, ...]]:
    settings = json.loads(json.dumps(config))  # transformers changes what it is given
    kind = settings.pop("model_type")
    sees = "text_config" in settings
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(transformers.AutoConfig.for_model(kind, **settings))
    tensors = dict(model.state_dict())
    if not kind.startswith("qwen3_5"):  # which is published with fused experts
        tensors = revert_weight_conversion(model, tensors)
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def write_shard(path: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    random = np.random.default_rng(list(path.name.encode()))
    pool = random.standard_normal(2 * _RUN, np.float32)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, shape in shapes.items():
            is_matrix = len(shape) > 1 and not name.endswith("bias")
            mean = not is_matrix and ("norm" in name or "scal" in name)
            values = pool * np.float32(shape[-1] ** -0.5 if is_matrix else 0.05) + np.float32(mean)
            bits = (values.view(np.uint32) >> 16).astype(np.uint16)
            for left in range(math.prod(shape), 0, -_RUN):
                file.write(bits[random.integers(_RUN) :][: min(left, _RUN)].data)


def write_tokenizer(folder: Path) -> None:
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocabulary = {letter: place for place, letter in enumerate(sorted(byte_level.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, tokenizers.decoders.ByteLevel()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")
    fast.save_pretrained(folder)


def write_checkpoint(model: str, folder: Path) -> None:
    config = MODELS[model].config()
    shards, filled = [{}], 0
    for name, shape in tensor_shapes(config).items():
        if filled and filled + 2 * math.prod(shape) > _SHARD_BYTES:
            shards, filled = [*shards, {}], 0
        shards[-1][name] = shape
        filled += 2 * math.prod(shape)
    folder.mkdir(parents=True, exist_ok=True)
    files = {}
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_shard(folder / file, shapes)
        files |= dict.fromkeys(shapes, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    write_checkpoint(sys.argv[1], Path(sys.argv[2]))
