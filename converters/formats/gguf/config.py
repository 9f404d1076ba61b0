"""A GGUF file's settings, as the config.json of the model that it was written from."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mlxq import limits
from mlxq.arrays import Floats, floats
from mlxq.converters.fields import Fields, refuse_unknown_keys
from mlxq.errors import MlxqError
from mlxq.tensors.checkpoint import LazyTensor

Config = dict[str, Any]

_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_OTHER_SECTIONS = ("general", "tokenizer", "split", "quantize")
# The tensors' shapes tell these, or they concern pictures alone.
_HARMLESS = (
    *("vocab_size", "attention.value_length", "attention.value_length_swa"),
    *("rope.dimension_count_swa", "rope.dimension_sections", "n_deepstack_layers"),
    *("rope.scaling.finetuned", "expert_feed_forward_length", "feed_forward_length"),
    *("expert_shared_feed_forward_length", "tensor_data_layout"),
    # These are asked for wherever they count.
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),
    "rope.scaling.original_context_length",
)
_YARN = {
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "attention_factor": "yarn_attn_factor",
}


class _Noted(dict[str, Any]):
    """Remembers which keys were asked for."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.asked: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)


class _Reader:
    def __init__(self, fields: Fields, tensors: Mapping[str, LazyTensor]) -> None:
        self.fields, self.tensors = fields, tensors
        blocks = fields.count("block_count", most=limits.LAYER_COUNT)
        self.depth = blocks - self.maybe("nextn_predict_layers")
        self.width, self.heads = (
            fields.count("embedding_length"),
            fields.count("attention.head_count"),
        )
        self.head_size = fields.count("attention.key_length", self.width // self.heads)

    def maybe(self, key: str) -> int:
        """Return a count for which zero, or none, means that the model has no such thing."""
        return self.fields.count(key) if self.fields.values.get(key) else 0

    def each_layer(self, key: str, default: int | None = None) -> list[int]:
        stated = self.fields.values.get(key)
        if not isinstance(stated, list):
            return [self.fields.count(key, default)] * max(self.depth, 1)
        if len(stated) < max(self.depth, 1) or not all(isinstance(n, int) for n in stated):
            raise MlxqError(f"{self.fields.file}: {key} does not have a number for each layer.")
        return stated[: self.depth]

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)

    def rows(self, ending: str) -> int:
        found = next((t for name, t in self.tensors.items() if name.endswith(ending)), None)
        if found is None or len(found.shape) < 2:
            raise MlxqError(f"{self.fields.file} lacks the matrix {ending}.")
        return found.shape[-2]

    def factors(self, name: str, rotated: int) -> Floats | None:
        """Return what each pair of a head's `rotated` values has its frequency divided by."""
        if (tensor := self.tensors.get(f"{name}.weight")) is None:
            return None
        if tensor.shape != (rotated // 2,) or not ((found := floats(tensor.load())) > 0).all():
            raise MlxqError(f"{self.fields.file}: {name} does not fit the heads' size.")
        return found

    def common(self) -> Config:
        fields = self.fields
        return {
            "vocab_size": self.rows_of_embedding(),
            "hidden_size": self.width,
            "intermediate_size": self.each_layer("feed_forward_length", self.width)[0],
            "num_hidden_layers": self.depth,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.each_layer("attention.head_count_kv", self.heads)[0],
            "head_dim": self.head_size,
            "max_position_embeddings": fields.count("context_length"),
            "rms_norm_eps": fields.number("attention.layer_norm_rms_epsilon", 1e-5),
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "rope_parameters": self.rope(),
        }

    def rows_of_embedding(self) -> int:
        if "token_embd.weight" not in self.tensors:
            raise MlxqError(f"{self.fields.file} lacks token_embd.weight.")
        return self.tensors["token_embd.weight"].shape[0]

    def rope(self, truncates: bool = True) -> Config:
        """`truncates` is whether YaRN rounds its ramp's ends, if the file does not say."""
        fields = self.fields
        rope: Config = {"rope_type": "default", "rope_theta": fields.number("rope.freq_base", 1e4)}
        rotated = fields.count("rope.dimension_count", self.head_size)
        if rotated > self.head_size:
            raise MlxqError(f"{fields.file}: rope.dimension_count is more than a head's size.")
        if rotated != self.head_size:
            rope["partial_rotary_factor"] = rotated / self.head_size
        factor = fields.number("rope.scaling.factor", fields.number("rope.scale_linear", 1))
        kind = fields.text("rope.scaling.type", "linear")
        context = fields.count("context_length")
        original = fields.count("rope.scaling.original_context_length", context)
        if (long := self.factors("rope_factors_long", rotated)) is not None:
            short = self.factors("rope_factors_short", rotated)
            return rope | {
                "rope_type": "longrope",
                "original_max_position_embeddings": original,
                "attention_factor": fields.number("rope.scaling.attn_factor", 1),
                "long_factor": long.tolist(),
                "short_factor": (long if short is None else short).tolist(),
            }
        if (factors := self.factors("rope_freqs", rotated)) is not None:
            return rope | self._by_factors(factors, rope["rope_theta"])
        if kind == "none" or (factor == 1 and kind in ("linear", "yarn")):
            return rope
        if kind == "linear":
            return rope | {"rope_type": kind, "factor": factor}
        if kind != "yarn":
            raise MlxqError(
                f"{fields.file} has {kind[:40]} RoPE scaling, which mlxq does not know."
            )
        rope |= {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
        keys = {ours: f"rope.scaling.{theirs}" for ours, theirs in _YARN.items()}
        rope |= {ours: fields.number(key) for ours, key in keys.items() if fields.has(key)}
        truncates = fields.flag("rope.scaling.yarn_truncate", truncates)
        return rope if truncates else rope | {"truncate": False}

    def _by_factors(self, factors: Floats, theta: float) -> Config:
        """Find the settings from which llama.cpp's converter worked out these factors."""
        if (factors[still := factors > 1e20].size) and (factors[~still] == 1).all():
            return {"rope_type": "proportional", "partial_rotary_factor": float(1 - still.mean())}
        wavelengths = 2 * math.pi * theta ** (np.arange(len(factors)) / len(factors))
        for factor in (float(factors.max()), 8.0, 16.0, 32.0):
            for length in (8192, *(2**power for power in range(4, 21))):
                unscaled = ((length / wavelengths - 1) / 3).clip(0, 1)
                if np.allclose(1 / ((1 - unscaled) / factor + unscaled), factors, rtol=1e-3):
                    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
                    sizes = {"factor": factor, "original_max_position_embeddings": length}
                    return {"rope_type": "llama3", **sizes, **bands}
        raise MlxqError(f"{self.fields.file}: rope_freqs is of no RoPE scaling that mlx-lm has.")

    def experts(self, count_key: str) -> Config:
        count = self.fields.count("expert_count", most=limits.EXPERT_COUNT)
        return {count_key: count, "num_experts_per_tok": self.fields.count("expert_used_count")}

    def expert_width(self) -> int:
        fused = "ffn_gate_up_exps.weight"
        return self.rows(fused) // 2 if self.has(fused) else self.rows("ffn_up_exps.weight")

    def every_nth_full(self, period: int, other: str) -> list[str]:
        return [other if (layer + 1) % period else _FULL for layer in range(self.depth)]


def _llama(read: _Reader) -> Config:
    if read.maybe("expert_count") > 1:
        return {"model_type": "mixtral", **read.experts("num_local_experts")}
    read.maybe("expert_used_count")
    biases = {"attention_bias": read.has("attn_q.bias"), "mlp_bias": read.has("ffn_up.bias")}
    return {"model_type": "llama", **biases}


def _mistral3(read: _Reader) -> Config:
    if not read.fields.has("attention.temperature_scale"):
        return _llama(read)
    rope = read.rope() | {"llama_4_scaling_beta": read.fields.values["attention.temperature_scale"]}
    if read.fields.values.get(key := "rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1.0, "mscale_all_dim": read.fields.number(key)}
    return {"model_type": "ministral3", "rope_parameters": rope}


def _dense(model_type: str) -> Callable[[_Reader], Config]:
    return lambda read: {"model_type": model_type}


def _qwen_moe(model_type: str) -> Callable[[_Reader], Config]:
    def settings(read: _Reader) -> Config:
        config = {"model_type": model_type, **read.experts("num_experts")}
        config |= {
            "moe_intermediate_size": read.expert_width(),
            "norm_topk_prob": model_type != "qwen2_moe",
        }
        read.maybe("expert_shared_feed_forward_length")
        if read.has("ffn_up_shexp.weight"):
            config["shared_expert_intermediate_size"] = read.rows("ffn_up_shexp.weight")
        return config

    return settings


def _with_linear_attention(others: Callable[[_Reader], Config]) -> Callable[[_Reader], Config]:
    def settings(read: _Reader) -> Config:
        fields, value_heads = read.fields, read.fields.count("ssm.time_step_rank")
        kinds = read.every_nth_full(fields.count("full_attention_interval", 4), _LINEAR)
        if fields.has(key := "attention.recurrent_layers"):
            kinds = [_LINEAR if is_linear else _FULL for is_linear in read.each_layer(key)]
        return others(read) | {
            "layer_types": kinds,
            "linear_conv_kernel_dim": fields.count("ssm.conv_kernel"),
            "linear_key_head_dim": fields.count("ssm.state_size"),
            "linear_num_key_heads": fields.count("ssm.group_count"),
            "linear_num_value_heads": value_heads,
            "linear_value_head_dim": fields.count("ssm.inner_size") // value_heads,
            "rope_parameters": {"partial_rotary_factor": 1.0} | read.rope(),
        }

    return settings


def _gemma(read: _Reader, model_type: str, depth_of_27b: int) -> Config:
    # No file holds the scale of attention. Like llama.cpp, tell the 27B by its depth.
    scalar = read.width // read.heads if read.depth == depth_of_27b else read.head_size
    return {"model_type": model_type, "query_pre_attn_scalar": scalar} | _caps(read, "final")


def _caps(read: _Reader, *kinds: str) -> Config:
    keys = (f"{kind}_logit_softcapping" for kind in kinds)
    return {key: read.fields.number(key) if read.fields.values.get(key) else None for key in keys}


def _gemma2(read: _Reader) -> Config:
    window = read.fields.count("attention.sliding_window", 4096)
    return _gemma(read, "gemma2", 46) | _caps(read, "attn") | {"sliding_window": window}


def _two_ropes(read: _Reader) -> Config:
    local = {"rope_type": "default", "rope_theta": read.fields.number("rope.freq_base_swa", 1e4)}
    return {"rope_parameters": {_FULL: read.rope(), _SLIDING: local}}


def _gemma3(read: _Reader) -> Config:
    window = read.maybe("attention.sliding_window")
    period = read.fields.count("attention.sliding_window_pattern", 6) if window else 1
    sliding = {
        "sliding_window": window or 512,
        "layer_types": read.every_nth_full(period, _SLIDING),
    }
    return _gemma(read, "gemma3_text", 62) | _two_ropes(read) | sliding


def _gemma4(read: _Reader) -> Config:
    fields, slides = read.fields, read.each_layer("attention.sliding_window_pattern")
    kv_heads = dict(zip(slides, read.each_layer("attention.head_count_kv"), strict=False))
    widths = read.each_layer("feed_forward_length")
    full = next((layer for layer, is_sliding in enumerate(slides) if not is_sliding), 0)
    config = {
        "model_type": "gemma4_text",
        "layer_types": [_SLIDING if is_sliding else _FULL for is_sliding in slides],
        "sliding_window": fields.count("attention.sliding_window"),
        "head_dim": fields.count("attention.key_length_swa"),
        "global_head_dim": read.head_size,
        "num_key_value_heads": kv_heads.get(True),
        "num_global_key_value_heads": kv_heads.get(False),
        "attention_k_eq_v": f"blk.{full}.attn_k.weight" in read.tensors
        and f"blk.{full}.attn_v.weight" not in read.tensors,
        "num_kv_shared_layers": read.maybe("attention.shared_kv_layers"),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": read.maybe("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": read.rows_of_embedding(),
    }
    if read.maybe("expert_count") and read.has("ffn_gate_inp.weight"):
        count, used = read.experts("num_experts").values()
        config |= {"enable_moe_block": True, "num_experts": count, "top_k_experts": used}
        config["moe_intermediate_size"] = read.expert_width()
    return config | _two_ropes(read) | _caps(read, "final")


def _phi2(read: _Reader) -> Config:
    return {
        "model_type": "phi",
        "layer_norm_eps": read.fields.number("attention.layer_norm_epsilon"),
        "rope_parameters": {"partial_rotary_factor": 1.0} | read.rope(),
    }


def _phi3(read: _Reader) -> Config:
    original = read.fields.count(
        "rope.scaling.original_context_length", read.fields.count("context_length")
    )
    return {
        "model_type": "phi3",
        "original_max_position_embeddings": original,
        "sliding_window": read.maybe("attention.sliding_window") or None,
        "pad_token_id": None,
    }


def _phimoe(read: _Reader) -> Config:
    rope = read.rope()
    rope |= dict.fromkeys(("short_mscale", "long_mscale"), rope.pop("attention_factor", 1.0))
    biases = {"attention_bias": read.has("attn_q.bias"), "lm_head_bias": read.has("output.bias")}
    # No file holds the router's margin. This is that of the one model of this type.
    experts = read.experts("num_local_experts") | {"router_jitter_noise": 0.01}
    return _phi3(read) | {"model_type": "phimoe", "rope_parameters": rope} | experts | biases


def _gpt_oss(read: _Reader) -> Config:
    return {
        "model_type": "gpt_oss",
        **read.experts("num_local_experts"),
        "intermediate_size": read.expert_width(),
        "sliding_window": read.fields.count("attention.sliding_window"),
        "layer_types": read.every_nth_full(2, _SLIDING),
        "rope_parameters": read.rope(truncates=False),  # the published files do not say so
    }


# By llama.cpp's name. Without pictures, a Qwen-VL's language model is a plain Qwen.
ARCHITECTURES: dict[str, Callable[[_Reader], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    **dict.fromkeys(("qwen2", "qwen2vl"), _dense("qwen2")),
    **dict.fromkeys(("qwen3", "qwen3vl"), _dense("qwen3")),
    "qwen2moe": _qwen_moe("qwen2_moe"),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), _qwen_moe("qwen3_moe")),
    "qwen3next": _with_linear_attention(_qwen_moe("qwen3_next")),
    "qwen35": _with_linear_attention(_dense("qwen3_5_text")),
    "qwen35moe": _with_linear_attention(_qwen_moe("qwen3_5_moe_text")),
    "gemma": _dense("gemma"),
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi2": _phi2,
    "phi3": _phi3,
    "phimoe": _phimoe,
    "gpt-oss": _gpt_oss,
}


def config_of(metadata: Mapping[str, Any], tensors: Mapping[str, LazyTensor], file: Path) -> Config:
    general = Fields(metadata, file)
    name = general.text("general.architecture")
    if (kind := general.text("general.type", "model")) != "model" or name == "clip":
        raise MlxqError(
            f"{file} holds no language model: its type is {kind[:40]}, for {name[:40]}."
        )
    if name not in ARCHITECTURES:
        raise MlxqError(
            f"{file} has the architecture {name[:40]}, which mlxq does not read from GGUF. "
            f"Convert the original model. It reads {', '.join(ARCHITECTURES)}."
        )
    others = (key for key in metadata if key.partition(".")[0] not in _OTHER_SECTIONS)
    own = _Noted({key.removeprefix(f"{name}."): metadata[key] for key in others})
    read = _Reader(Fields(own, file), tensors)
    if not read.fields.flag("attention.causal", True) or read.maybe("pooling_type"):
        raise MlxqError(f"{file} is a model for embeddings, not one that writes text.")
    config = read.common() | ARCHITECTURES[name](read)
    # llama.cpp reads only the architecture's own keys, and takes zero for "has none".
    unknown = (f"{name}.{key}" for key in sorted(own.keys() - own.asked - set(_HARMLESS)))
    refuse_unknown_keys(file, [key for key in unknown if metadata.get(key)])
    return config
