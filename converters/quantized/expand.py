"""Expands a source that another tool quantized to floats, or refuses it by its method's name."""

from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx

from mlxq.converters.architectures.tensor_names import is_stored_transposed
from mlxq.converters.quantized.awq_gptq import expand_awq, expand_gptq
from mlxq.converters.quantized.bitsandbytes import expand_bitsandbytes
from mlxq.converters.quantized.compressed_tensors import expand_packed
from mlxq.converters.quantized.scaled_floats import expand_fp8, expand_mxfp4, is_fp8
from mlxq.converters.source_files import Source
from mlxq.errors import MlxqError
from mlxq.files.textfiles import read_json_object
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.ops import transposed

Tensors = dict[str, LazyTensor]
Settings = Mapping[str, Any]

_METHODS: dict[str, Callable[[Tensors, Settings], Tensors]] = {
    "awq": expand_awq,
    "gptq": expand_gptq,
    "compressed-tensors": expand_packed,
    "bitsandbytes": expand_bitsandbytes,
    "fp8": expand_fp8,
    "fbgemm_fp8": expand_fp8,
    "mxfp4": expand_mxfp4,
}
# Where tools kept their settings before config.json had a place for them.
SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def expand_quantized(source: Source) -> Tensors:
    """The source's tensors, with floats in place of any that are quantized."""
    tensors, settings = source.tensors, _settings(source)
    if not settings and not any(map(is_fp8, tensors.values())):
        _refuse_packed(tensors, source.config_file.name)
        return tensors
    method = _method(settings)
    if method not in _METHODS:
        raise MlxqError(
            f"{source.path} is already quantized with {method[:60]}, which mlxq does not read. "
            "Convert from the model's float weights."
        )
    expanded = _METHODS[method](tensors, settings)
    changed = [name for name, tensor in expanded.items() if tensors.get(name) is not tensor]
    if any(not expanded[name].packing for name in changed) or any(map(is_fp8, tensors.values())):
        warn_of_expanding(source, method)
    for name in changed if method != "fp8" else ():
        if is_stored_transposed(source.config, name):
            expanded[name] = transposed(expanded[name])
    return expanded


def warn_of_expanding(source: Source, method: str) -> None:
    source.listener.warn(
        f"{source.path} is already quantized ({method.upper()}). It is expanded first, so the "
        "two losses add up, and the report sees only the second. Float weights are better."
    )


def _refuse_packed(tensors: Tensors, config_name: str) -> None:
    for name, tensor in tensors.items():
        by_mlx = name.endswith(".weight") and tensor.dtype == mx.uint32
        if by_mlx or name.endswith(".qweight"):
            tool, key = (
                ("MLX", "quantization") if by_mlx else ("AWQ or GPTQ", "quantization_config")
            )
            raise MlxqError(
                f"{tensor.file}: {name} is packed as by {tool}, but {config_name} has no {key} "
                "to say how. Is the config this model's?"
            )


def _settings(source: Source) -> Settings:
    inner = source.config.get("text_config")
    for config in (source.config, inner if isinstance(inner, dict) else {}):
        for key in ("quantization_config", "compression_config"):
            if stated := config.get(key):
                if not isinstance(stated, dict):
                    raise MlxqError(f"{source.config_file}: {key} must be an object.")
                return stated
    for name, method in SETTINGS_FILES.items():
        if (source.folder / name).is_file():
            return {"quant_method": method} | read_json_object(source.folder / name)
    return {}


def _method(settings: Settings) -> str:
    if not settings:
        return "fp8"
    unnamed = "bitsandbytes" if "load_in_8bit" in settings else "a method that it does not name"
    method = str(settings.get("quant_method", unnamed)).lower()
    if method == "compressed-tensors":
        if settings.get("transform_config"):
            return f"{method} and rotations"
        kind = settings.get("format")
        if kind == "pack-quantized":
            return method
        return "fp8" if kind in ("float-quantized", "naive-quantized") else f"{method} ({kind})"
    if method == "modelopt":
        return "fp8" if settings.get("quant_algo") == "FP8" else method
    if method == "awq":
        layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
        return method if layout == "gemm" else f"AWQ in the {layout} layout"
    if method == "gptq":
        layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        layout = "marlin" if settings.get("is_marlin_format") else layout
        return method if layout in ("gptq", "gptq_v2") else f"GPTQ in the {layout} layout"
    return method
