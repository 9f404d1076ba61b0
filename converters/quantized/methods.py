"""Tells from a source's settings how another tool quantized it."""

from collections.abc import Mapping
from typing import Any

from mlxq.converters.source_files import Source
from mlxq.errors import MlxqError
from mlxq.files.textfiles import read_json_object

Settings = Mapping[str, Any]

# Where tools kept their settings before config.json had a place for them.
SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
)
_MODELOPT_FORMATS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")
# AutoRound's own packing stores each zero point as it is, as GPTQ's second format does.
_AUTO_ROUND_PACKINGS = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}


def settings_of(source: Source) -> Settings:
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


def method_of(settings: Settings) -> str:
    """Return the name of a layout that mlxq reads, or else words for the one that it does not."""
    if not settings:
        return "fp8"
    unnamed = "bitsandbytes" if "load_in_8bit" in settings else "a method that it does not name"
    unnamed = "modelopt" if "quant_algo" in settings else unnamed
    method = str(settings.get("quant_method", unnamed)).lower()
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    if method.startswith("modelopt"):
        return _modelopt(settings)
    if method in ("auto-round", "intel/auto-round"):
        return _auto_round(settings)
    if method == "awq":
        layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
        return method if layout == "gemm" else f"AWQ in the {layout} layout"
    if method == "gptq":
        layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        layout = "marlin" if settings.get("is_marlin_format") else layout
        return layout if layout in ("gptq", "gptq_v2") else f"GPTQ in the {layout} layout"
    return method


def objects_in(value: Any) -> list[dict[str, Any]]:
    """Return the objects among the items of a list, or the values of an object."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [item for item in items if isinstance(item, dict)]


def _compressed_tensors(settings: Settings) -> str:
    transforms = settings.get("transform_config")
    schemes = transforms.get("config_groups") if isinstance(transforms, dict) else None
    places = [p.get("location") for s in objects_in(schemes) for p in objects_in(s.get("apply"))]
    # One of weights was applied before saving. Any other has to run with the model.
    if any(place not in ("weight_input", "weight_output") for place in places) or (
        transforms and not isinstance(schemes, dict)
    ):
        return "compressed-tensors and rotations of its activations"
    kinds = [settings.get("format")]
    if kinds == ["mixed-precision"]:
        groups = objects_in(settings.get("config_groups"))
        kinds = [group.get("format") for group in groups if group.get("weights")]
    others = [kind for kind in kinds if kind not in _COMPRESSED_FORMATS]
    return f"compressed-tensors ({others[0]})" if others else "compressed-tensors"


def _modelopt(settings: Settings) -> str:
    inner = settings.get("quantization")
    stated = inner if isinstance(inner, dict) else settings
    kinds = [stated.get("quant_algo")]
    if kinds == ["MIXED_PRECISION"]:
        kinds = [layer.get("quant_algo") for layer in objects_in(stated.get("quantized_layers"))]
    others = [kind for kind in kinds if kind and str(kind).upper() not in _MODELOPT_FORMATS]
    return f"ModelOpt's {others[0]}" if others else "modelopt"


def _auto_round(settings: Settings) -> str:
    if settings.get("rotation_config") or settings.get("spinquant_config"):
        return "AutoRound and rotations"
    if not (kind := str(settings.get("data_type", "int"))).startswith("int"):
        return f"AutoRound ({kind})"
    packing = str(settings.get("packing_format") or settings.get("backend") or "auto")
    tool = ":".join(packing.split(":")[:2])  # a kernel's name may follow
    return _AUTO_ROUND_PACKINGS.get(tool, f"AutoRound ({packing})")
