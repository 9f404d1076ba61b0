"""Write a published model's own tensor names and shapes, with random bfloat16 weights.

    python -m benchmarks.real_shapes.checkpoints MODEL headers|shallow|vision|whole FOLDER

`headers` is the whole model in files that are holes but for their headers, so it takes no disk.
`vision` is `shallow` with what a processor needs to read pictures.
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
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|end|>{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)
_RUN = 2**21  # values that are drawn together, from a pool of twice as many


def tensor_shapes(config: dict) -> dict[str, tuple[int, ...]]:
    settings = json.loads(json.dumps(config))  # transformers changes what it is given
    kind = settings.pop("model_type")
    sees = "text_config" in settings
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(transformers.AutoConfig.for_model(kind, **settings))
    tensors = dict(model.state_dict())
    if config["tie_word_embeddings"]:
        del tensors["lm_head.weight"]
    if not kind.startswith(("qwen3_5", "gemma4")):  # these two are published with fused experts
        tensors = revert_weight_conversion(model, tensors)
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def write_shard(path: Path, shapes: dict[str, tuple[int, ...]], with_values: bool) -> None:
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    random = np.random.default_rng(list(path.name.encode()))
    pool = random.standard_normal(2 * _RUN, np.float32)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, shape in shapes.items() if with_values else ():
            is_matrix = len(shape) > 1 and not name.endswith("bias")
            mean = not is_matrix and ("norm" in name or "scal" in name)
            values = pool * np.float32(shape[-1] ** -0.5 if is_matrix else 0.05) + np.float32(mean)
            bits = (values.view(np.uint32) >> 16).astype(np.uint16)
            for left in range(math.prod(shape), 0, -_RUN):
                file.write(bits[random.integers(_RUN) :][: min(left, _RUN)].data)
        file.truncate(8 + len(header) + end)


def write_tokenizer(folder: Path) -> None:
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocabulary = {letter: place for place, letter in enumerate(sorted(byte_level.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, tokenizers.decoders.ByteLevel()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")
    fast.save_pretrained(folder)


def with_processor(folder: Path, config: dict) -> dict:
    """Add a picture's tokens and a template, and return the config with their ids."""
    roles = ("image", "video", "vision_start", "vision_end", "boi", "eoi")
    named = {f"{role}_token": f"<{role}>" for role in roles}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=named)
    is_qwen = config["model_type"].startswith("qwen")
    mark = "<vision_start><image><vision_end>" if is_qwen else "<image>"
    tokenizer.chat_template = _TEMPLATE.replace("MARK", mark)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")  # the defaults are the published ones
    return config | {f"{key}_id": tokenizer.convert_tokens_to_ids(t) for key, t in named.items()}


def write_checkpoint(model: str, form: str, folder: Path) -> None:
    config = MODELS[model].config(whole=form in ("headers", "whole"))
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
        write_shard(folder / file, shapes, with_values=form != "headers")
        files |= dict.fromkeys(shapes, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    write_tokenizer(folder)
    if form == "vision":
        config = with_processor(folder, config)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    write_checkpoint(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
