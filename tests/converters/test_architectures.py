"""What transformers saves converts to a folder in which stock mlx-lm computes the same."""

import json

import mlx.core as mx
import numpy as np
import pytest
import torch
from stock_mlx_lm import distance, mixture_distance, stock_logits
from tiny_checkpoints import write_tokenizer
from tiny_transformers import TOKENS, randomised, save_model, tiny_config, tiny_model, torch_logits
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

from mlxq.converters.architectures.config_translation import translated
from mlxq.errors import MlxqError


def rope(kind="default", theta=500000.0, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}
WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
RECURRENT = {"layer_types": ["linear_attention", "full_attention"]}
TIED = {"tie_word_embeddings": True}

# By name: the model type is the part before any dash.
CONVERTED = {
    "llama": rope(),
    "llama-llama3": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCH),
    "llama-yarn": rope("yarn", **STRETCH),
    "llama-linear": rope("linear", factor=4.0) | TIED,
    "mistral": rope(),
    "qwen2": rope(),
    "qwen3": rope(),
    "gemma": rope(),
    "gemma2": rope(),
    "gemma3_text": WINDOWED,
    "phi": rope(partial_rotary_factor=0.5),
    "phi3": rope(),
    "granite": rope() | {"attention_multiplier": 0.3, "logits_scaling": 2.0},
    "starcoder2": rope(),
    "gpt2": {},
    "gpt_neox": rope(partial_rotary_factor=0.5) | {"intermediate_size": 256},
    "gpt_bigcode": {},
    "cohere": rope(),
    "olmo2": rope(),
    "stablelm": rope(partial_rotary_factor=0.25),
    "mixtral": rope(),
    "qwen2_moe": rope(),
    "qwen3_moe": rope(),
    "deepseek_v3": rope(),
    "mamba": {},
}
# These are only read, in float32, which is quicker and shows a smaller difference.
READ = {
    "apertus": {},
    "cohere2": WINDOWED,
    "deepseek_v2": {},
    "deepseek_v2-yarn": rope("yarn", mscale=0.7, mscale_all_dim=0.7, **STRETCH),
    "exaone4": WINDOWED,
    "gemma4_text": WINDOWED | {
        "global_head_dim": 32, "vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 32,
    },
    "glm4": {},
    "glm4_moe": {},
    "gpt_oss": WINDOWED,
    "gptj": {},
    "granitemoe": {},
    "granitemoehybrid": RECURRENT,
    "lfm2": {"full_attn_idxs": [1]},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 32, "chunk_size": 8},
    "llama4_text": TIED | {
        "num_local_experts": 0, "num_experts_per_tok": 0, "moe_layers": [],
        "intermediate_size_mlp": 128, "attn_temperature_tuning": False, "attention_chunk_size": 256,
    },
    "minicpm3": {},
    "minimax_m2": {},
    "nanochat": {},
    "nemotron": {},
    "olmo3": WINDOWED,
    "olmo_hybrid": RECURRENT,
    "olmoe": {},
    "phi-tied": TIED,
    "qwen3_5_text": RECURRENT,
    "qwen3_5_moe_text": RECURRENT,
    "qwen3_next": RECURRENT,
    "recurrent_gemma": {"num_hidden_layers": 3, "num_key_value_heads": 1},
    "seed_oss": {},
    "smollm3": {"no_rope_layer_interval": 2},
    "solar_open": {},
}  # fmt: skip


def model_of(name):
    return tiny_model(name.partition("-")[0], **(CONVERTED | READ)[name])


@pytest.mark.parametrize("name", CONVERTED)
def test_stock_mlx_lm_computes_what_transformers_does_at_8_bits(name, tmp_path, cli):
    source = save_model(model := model_of(name), tmp_path / "src")
    result = cli(
        "convert", source, "-o", tmp_path / "out", "--bits", 8, "--calibration-tokens", 128
    )
    assert result.status == 0, result.err
    measure = mixture_distance if name == "mixtral" else distance
    assert measure(stock_logits(tmp_path / "out", TOKENS), torch_logits(model)) < 0.05


@pytest.mark.parametrize("name", READ)
def test_the_network_computes_what_transformers_does(name, tmp_path, read, listener):
    network = read(save_model(model := model_of(name), tmp_path / "src"))
    assert distance(np.asarray(network.model(mx.array(TOKENS))), torch_logits(model)) < 3e-3
    assert translated(network.config, "config.json", listener) == network.config


@pytest.mark.parametrize(
    ("outer", "inner", "settings"),
    [("gemma3", "gemma3_text", WINDOWED), ("mistral3", "mistral", rope())],
)
def test_the_language_model_of_a_multimodal_one_converts(outer, inner, settings, tmp_path, read):
    eye = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    eye |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    text = tiny_config(inner, **settings)
    config = CONFIG_MAPPING[outer](
        text_config=text.to_dict(), vision_config=eye, mm_tokens_per_image=4,
        tie_word_embeddings=text.tie_word_embeddings,
    )  # fmt: skip
    model = randomised(AutoModelForImageTextToText.from_config(config))
    network = read(save_model(model, tmp_path / "src"))
    assert distance(np.asarray(network.model(mx.array(TOKENS))), torch_logits(model)) < 3e-3


@pytest.mark.parametrize("name", ["llama-linear", "gpt2", "gpt_neox", "mixtral", "qwen3_moe"])
def test_torch_save_and_safetensors_give_the_same_files(name, tmp_path, cli):
    model = model_of(name).bfloat16()
    save_model(model, tmp_path / "safetensors")
    model.config.save_pretrained(tmp_path / "torch")
    write_tokenizer(tmp_path / "torch")
    torch.save(model.state_dict(), tmp_path / "torch/model.pth")
    written = []
    for kind in ("safetensors", "torch"):
        output = tmp_path / f"{kind}-out"
        result = cli("convert", tmp_path / kind, "-o", output, "--calibration-tokens", 128)
        assert result.status == 0, result.err
        written.append([file.read_bytes() for file in sorted(output.glob("model*.safetensors"))])
    assert written[0] == written[1] != []


def config_of(model_type, **settings):
    return json.loads(tiny_config(model_type, **settings).to_json_string())


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("qwen3", {"hidden_act": "gelu"}, "hidden_act"),
        ("gemma2", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("mixtral", rope("linear", factor=2.0), "linear RoPE scaling"),
        ("starcoder2", rope("yarn", **STRETCH), "yarn RoPE scaling"),
        ("llama", rope("yarn", attention_factor=2.0, **STRETCH), "attention_factor"),
        ("glm", {}, "partial_rotary_factor"),
    ],
)  # fmt: skip
def test_a_setting_that_mlx_lm_would_ignore_is_refused(model_type, settings, message, listener):
    with pytest.raises(MlxqError, match=message):
        translated(config_of(model_type, **settings), "config.json", listener)


def test_a_class_known_to_differ_is_refused(tmp_path, read):
    with pytest.raises(MlxqError, match="does not compute what transformers does"):
        read(save_model(tiny_model("gpt_bigcode", multi_query=False), tmp_path / "src"))


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("qwen2", {"use_sliding_window": False, "sliding_window": 16, "max_window_layers": 1}),
        ("gemma", {"hidden_act": "gelu"}),
        ("llama", {"pretraining_tp": 2, "attention_dropout": 0.1, "is_llama_config": True}),
        ("mistral", {"sliding_window": 256}),
    ],
)
def test_a_setting_that_changes_nothing_passes_in_silence(model_type, keys, listener):
    config = config_of(model_type) | keys
    assert translated(config, "config.json", listener).items() >= keys.items()
    assert listener.warnings == []


@pytest.mark.parametrize("model_type", ["gemma3n", "gemma4", "llama4", "llava", "qwen3_vl"])
def test_a_multimodal_models_default_config_is_accepted(model_type, listener):
    config = json.loads(CONFIG_MAPPING[model_type]().to_json_string())
    found = translated(config, "config.json", listener)
    assert found["text_config"]["hidden_size"] == config["text_config"]["hidden_size"]


@pytest.mark.parametrize(
    ("model_type", "settings", "key", "value"),
    [
        ("jamba", {"attn_layer_offset": 1}, "norm_topk_prob", True),
        ("ernie4_5_moe", {"moe_num_experts": 4, "moe_k": 2}, "moe_use_aux_free", False),
    ],
)
def test_a_known_difference_can_be_accepted(
    model_type, settings, key, value, tmp_path, read, listener
):
    source = save_model(tiny_model(model_type, **settings), tmp_path / "src")
    with pytest.raises(MlxqError, match=f"--set {key}={json.dumps(value)}"):
        read(source)
    assert read(source, settings={key: value}).config[key] is value
    assert listener.warnings == []


def test_a_multimodal_class_that_transformers_lacks_keeps_its_own_tie(listener):
    text = config_of("lfm2", full_attn_idxs=[1]) | {"block_dim": 64}
    del text["tie_word_embeddings"]
    found = translated({"model_type": "lfm2-vl", "text_config": text}, "config.json", listener)
    assert "tie_word_embeddings" not in found["text_config"]


def test_a_misspelt_set_gets_a_warning(listener):
    settings = {"rope_thetta": 5.0, "rms_norm_eps": 1e-6}
    translated(config_of("llama") | settings, "config.json", listener, settings)
    assert ["rope_thetta" in warning for warning in listener.warnings] == [True]


def test_what_the_user_adds_to_a_new_config_takes_effect(listener):
    config = config_of("llama", **rope()) | {"rope_scaling": {"type": "linear", "factor": 2.0}}
    found = translated(config, "config.json", listener)
    assert (found["rope_theta"], found["rope_scaling"]["factor"]) == (500000.0, 2.0)
    assert translated(config, "config.json", listener, {"rope_theta": 7.0})["rope_theta"] == 7.0


@pytest.mark.parametrize(
    "keys",
    [
        {"rms_norm_eps": -1.0},
        {"hidden_size": "64"},
        *(rope(theta=t) for t in (0, float("nan"), "n/a", None)),
    ],
)
def test_a_value_that_no_model_has_is_refused(keys, listener):
    with pytest.raises(MlxqError, match=r"config\.json"):
        translated(config_of("llama") | keys, "config.json", listener)
