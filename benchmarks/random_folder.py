"""A 4-bit MLX folder of a published model's widths, a few blocks deep, with random weights."""

import json
import math
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from benchmarks.real_shapes.checkpoints import write_tokenizer
from benchmarks.real_shapes.published import MODELS
from mlxq.models.mlx_lm_bridge import build_model

VOCABULARY = 512


def write_folder(model: str, blocks: int, folder: Path) -> None:
    """The layers have the bits that mlx-lm would give them. No float weight is ever made.

    The vocabulary is tiny, or at this depth the head would be most of the work.
    """
    shallow = {"num_hidden_layers": blocks, "vocab_size": VOCABULARY}
    if kinds := MODELS[model].text.get("layer_types"):
        shallow["layer_types"] = kinds[:blocks]
    config = replace(MODELS[model], shallow=shallow).config(whole=False)
    config.pop("vision_config", None)
    config |= {"vocab_size": VOCABULARY, "quantization": {"bits": 4, "group_size": 64}}
    network = build_model(config)
    rule = getattr(network, "language_model", network).quant_predicate

    def layer_format(path: str, layer: nn.Module) -> bool | dict:
        chosen = hasattr(layer, "to_quantized") and rule(path, layer)
        if chosen and config["model_type"] == "gpt_oss" and ".experts." in path:
            chosen = {"bits": 4, "group_size": 32, "mode": "mxfp4"}  # as they are published
        if isinstance(chosen, dict):
            config["quantization"][path] = chosen
        return chosen

    nn.quantize(network, bits=4, group_size=64, class_predicate=layer_format)
    random, weights = np.random.default_rng(0), dict(tree_flatten(network.parameters()))
    for name, layer in network.named_modules():
        if "scales" in layer:
            top, shape = 2**layer.bits - 1, layer.weight.shape
            step = 3 / top / math.sqrt(layer.scales.shape[-1] * layer.group_size)
            words = random.bit_generator.random_raw(math.prod(shape) // 2).view(np.uint32)
            weights[f"{name}.weight"] = mx.array(words.reshape(shape))
            if layer.mode == "mxfp4":
                exponent = 127 + round(math.log2(step))
                weights[f"{name}.scales"] = mx.full(layer.scales.shape, exponent, mx.uint8)
                continue
            weights[f"{name}.scales"] = mx.full(layer.scales.shape, step, mx.bfloat16)
            weights[f"{name}.biases"] = mx.full(layer.scales.shape, -step * top / 2, mx.bfloat16)
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
