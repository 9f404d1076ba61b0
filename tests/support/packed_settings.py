"""The quantization_config of each layer that packed_layers.py reads."""

from pathlib import Path

FILE = Path(__file__).parents[1] / "converters/packed/layers.safetensors"
KEY = "model.layers.0.self_attn.k_proj"


def _compressed(**weights):
    groups = {"group_0": {"weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }


SETTINGS = {
    "awq": {"quant_method": "awq"},
    **{f"gptq{kind}": {"quant_method": "gptq"} for kind in (2, 3, 4, 8, "4_act_order")},
    "int4": _compressed(num_bits=4),
    "int4_zeros": _compressed(num_bits=4, symmetric=False),
    "int8_rows": _compressed(num_bits=8),
    **{kind: {"quant_method": "bitsandbytes"} for kind in ("int8", "nf4", "fp4")},
}
