"""What a converted folder holds, read without mlxq."""

import json

import mlx.core as mx


def tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in mx.load(str(file)).items()}


def weight_bytes(folder):
    return [file.read_bytes() for file in sorted(folder.glob("*.safetensors"))]


def layers(folder):
    report = json.loads((folder / "mlxq-report.json").read_text())
    return {layer["name"]: layer for layer in report["layers"]}


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
