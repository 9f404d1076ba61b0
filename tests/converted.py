"""What a converted folder holds, read without mlxq."""

import json

import mlx.core as mx
import numpy as np
from mlx_lm.utils import load_model

TEXT = np.frombuffer(b"A heron stood in the shallows for 40 minutes, then left. " * 2, np.uint8)


def tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in mx.load(str(file)).items()}


def weight_bytes(folder):
    return [file.read_bytes() for file in sorted(folder.glob("*.safetensors"))]


def layers(folder):
    report = json.loads((folder / "mlxq-report.json").read_text())
    return {layer["name"]: layer for layer in report["layers"]}


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def stock_error(folder, source):
    """The relative distance between stock mlx-lm's logits for the two folders."""
    logits = []
    for path in (folder, source):
        model = load_model(path)[0]
        model.set_dtype(mx.float32)
        logits.append(np.array(model(mx.array(TEXT[None].astype(np.int32)))))
    return np.linalg.norm(logits[0] - logits[1]) / np.linalg.norm(logits[1])
