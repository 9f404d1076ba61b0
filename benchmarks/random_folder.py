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


def write_folder(model: str, blocks: int, folder: Path) -> None:
    """The layers have the bits that mlx-lm would give them. No float weight is ever made."""
    shallow = replace(MODELS[model], shallow={"num_hidden_layers": blocks})
    config = shallow.config(whole=False) | {"quantization": {"bits": 4, "group_size": 64}}
    config.pop("vision_config", None)
    network = build_model(config)
    nn.quantize(
        network,
        **config["quantization"],
        class_predicate=lambda path, layer: (
            hasattr(layer, "to_quantized") and network.quant_predicate(path, layer)
        ),
    )
    random, weights = np.random.default_rng(0), dict(tree_flatten(network.parameters()))
    for name, layer in network.named_modules():
        if "scales" in layer:
            top, shape = 2**layer.bits - 1, layer.weight.shape
            step = 3 / top / math.sqrt(layer.scales.shape[-1] * layer.group_size)
            words = random.bit_generator.random_raw(math.prod(shape) // 2).view(np.uint32)
            weights[f"{name}.weight"] = mx.array(words.reshape(shape))
            weights[f"{name}.scales"] = mx.full(layer.scales.shape, step, mx.bfloat16)
            weights[f"{name}.biases"] = mx.full(layer.scales.shape, -step * top / 2, mx.bfloat16)
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
