"""Checkpoints with the names and layouts that trainers leave, against transformers' logits."""

import json
import re

import mlx.core as mx
import numpy as np
import pytest
import tiny_checkpoints as tiny
import tiny_families
import torch
from safetensors.torch import load_file, save_file
from stock_mlx_lm import distance, stock_logits
from tiny_transformers import TOKENS, save_model, tiny_model, torch_logits
from transformers import AutoModelForCausalLM, AutoTokenizer

import mlxq
from mlxq.errors import MlxqError

YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
SHORT = {"original_max_position_embeddings": 16}


def renamed(tensors, *changes):
    for old, new in changes:
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    return {name: tensor.contiguous().clone() for name, tensor in tensors.items()}


def saved(model, folder):
    """A folder with the model's config and tokenizer, and the tensors that were taken out of it."""
    tensors = load_file(save_model(model, folder) / "model.safetensors")
    tensors = renamed(tensors)
    (folder / "model.safetensors").unlink()
    return tensors


def error(network, model):
    return distance(np.asarray(network.model(mx.array(TOKENS))), torch_logits(model))


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5_text"])
@pytest.mark.parametrize(
    ("body", "head"),
    [
        ("model.language_model.language_model.language_model.", ""),
        ("model.model.", "model."),
        ("language_model.model.", "language_model."),
        ("base_model.model.model.language_model.", "base_model.model."),
        ("a.b.c.d.llm.model.", "a.b.c.d.llm."),
        ("", ""),
    ],
)
def test_a_language_model_is_found_under_any_prefix(model_type, body, head, tmp_path, read):
    model = tiny_model(model_type, **({"num_hidden_layers": 4} if "5" in model_type else {}))
    saved(model, tmp_path)
    tensors = renamed(model.state_dict(), (r"^model\.", body), ("^lm_head", f"{head}lm_head"))
    save_file(tensors, tmp_path / "model.safetensors")
    assert error(read(tmp_path), model) < 2e-3


@pytest.mark.parametrize(
    ("body", "head"), [("model.language_model.", "draft."), ("model.", "model.")]
)
def test_a_tied_model_takes_no_other_networks_head(body, head, tmp_path, read):
    model = tiny_model("llama", tie_word_embeddings=True)
    tensors = renamed(saved(model, tmp_path), (r"^model\.", body))
    table = tensors[f"{body}embed_tokens.weight"]
    tensors[f"{head}lm_head.weight"] = table * (-1 if head == "draft." else 1)
    save_file(tensors, tmp_path / "model.safetensors")
    assert error(read(tmp_path), model) < 2e-3


def test_two_models_in_one_file_are_refused(tmp_path, read):
    tensors = saved(tiny_model("llama"), tmp_path)
    both = renamed(tensors, ("^", "student.")) | renamed(tensors, ("^", "teacher."))
    save_file(both, tmp_path / "model.safetensors")
    with pytest.raises(MlxqError, match=r"two models.*student.*teacher"):
        read(tmp_path)


def test_zero_3s_empty_tensors_are_named_for_what_they_are(tmp_path, read):
    tensors = saved(tiny_model("qwen3_moe"), tmp_path)
    emptied = {k: v.new_empty(0) if v.ndim > 1 else v for k, v in tensors.items()}
    save_file(emptied, tmp_path / "model.safetensors")
    with pytest.raises(MlxqError, match="ZeRO stage 3"):
        read(tmp_path)


def test_an_index_of_other_files_is_warned_of(tmp_path, read, listener):
    save_model(tiny_model("llama"), tmp_path)
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    read(tmp_path)
    assert ["00001-of-00002" in warning for warning in listener.warnings] == [True]


@pytest.mark.parametrize("by_group", [False, True])
@pytest.mark.parametrize("model_type", ["qwen2", "qwen3", "gemma3_text"])
def test_litgpt(model_type, by_group, tmp_path, read):
    model = tiny_model(model_type, num_hidden_layers=6)
    saved(model, tmp_path)
    tensors = dict(model.state_dict())
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{kind}_proj")) for kind in "qkv"]
        if by_group:
            parts = [
                part for group in zip(*(p.chunk(2) for p in parts), strict=True) for part in group
            ]
        tensors[name.replace("self_attn.q_proj", "attn.attn" if by_group else "attn.qkv")] = (
            torch.cat(parts)
        )
    second = "post_attention_norm" if "gemma" in model_type else "norm_2"
    changes = {
        "model.layers": "transformer.h", "model.embed_tokens": "transformer.wte",
        "model.norm": "transformer.ln_f", "self_attn.o_proj": "attn.proj", "gate_proj": "fc_1",
        "up_proj": "fc_2", "down_proj": "proj", "input_layernorm": "norm_1",
        "post_attention_layernorm": second, "pre_feedforward_layernorm": "norm_2",
        "post_feedforward_layernorm": "post_mlp_norm", r"self_attn\.(.)_norm": r"attn.norm_\1",
    }  # fmt: skip
    torch.save(renamed(tensors, *changes.items()), tmp_path / "lit_model.pth")
    assert error(read(tmp_path), model) < 2e-3


@pytest.mark.parametrize("bias", [False, True])
def test_nanogpt(bias, tmp_path, read):
    model = tiny_model("gpt2", activation_function="gelu")
    tensors = {}
    for name, tensor in model.state_dict().items():
        if name.endswith("bias") and not bias:
            tensor.zero_()
        else:
            tensors[f"_orig_mod.{name}"] = (
                tensor.T.contiguous() if ".c_" in name and tensor.ndim == 2 else tensor
            )
    sizes = {"n_layer": 2, "n_head": 4, "n_embd": 64, "block_size": 256, "vocab_size": tiny.VOCAB}
    torch.save({"model": tensors, "model_args": sizes | {"bias": bias}}, tmp_path / "ckpt.pt")
    tiny.write_tokenizer(tmp_path)
    assert error(read(tmp_path / "ckpt.pt"), model) < 2e-3


@pytest.mark.parametrize(
    ("model_type", "config", "params"),
    [
        ("mistral", {"head_dim": 32, "sliding_window": None}, {"head_dim": 32}),
        ("mixtral", {}, {"moe": {"num_experts": 4, "num_experts_per_tok": 2}}),
        (
            "ministral",
            {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]},
            {"sliding_window": [None, 8]},
        ),
        (
            "ministral3",
            {"rope_parameters": YARN | SHORT | {"llama_4_scaling_beta": 0.5}},
            {
                "yarn": SHORT | {"factor": 16, "apply_scale": False},
                "llama_4_scaling": SHORT | {"beta": 0.5},
            },
        ),
    ],
)
def test_mistrals_own_layout(model_type, config, params, tmp_path, read, listener):
    model = tiny_model(model_type, **config)
    tensors, size = saved(model, tmp_path / "hf"), model.config.head_dim
    for name in (name for name in tensors if re.search("[qk]_proj", name)):
        tensors[name] = tensors[name].reshape(-1, 2, size // 2, 64).transpose(1, 2).reshape(-1, 64)
    changes = {
        r"^model\.": "", "embed_tokens": "tok_embeddings", "lm_head": "output",
        r"self_attn\.(.)_proj": r"attention.w\1", "mlp|block_sparse_moe": "feed_forward",
        "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3",
        "input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm",
    }  # fmt: skip
    (folder := tmp_path / "own").mkdir()
    tower = {"vision_encoder.ln_pre.weight": torch.ones(4)}
    save_file(renamed(tensors, *changes.items()) | tower, folder / "consolidated.safetensors")
    sizes = {"dim": 64, "n_layers": 2, "head_dim": 16, "hidden_dim": 128, "n_heads": 4}
    sizes |= {"n_kv_heads": 2, "vocab_size": tiny.VOCAB, "norm_eps": model.config.rms_norm_eps}
    sizes["rope_theta"] = model.config.rope_parameters["rope_theta"]
    (folder / "params.json").write_text(json.dumps(sizes | params))
    (folder / "tekken.json").write_bytes(tiny_families.tekken())
    with pytest.raises(MlxqError, match=r"towers.*--text-only"):
        read(folder)
    assert error(read(folder, text_only=True), model) < 2e-3
    assert listener.warnings == []


def test_a_nanogpt_with_a_setting_of_its_own_is_refused_until_that_is_unset(tmp_path, read):
    config, weights = tiny.gpt2("transformer.")
    tiny.save(tmp_path / "src", (config, weights), shards=0)
    model = {k: torch.tensor(v.T.copy() if ".c_" in k else v) for k, v in weights.items()}
    sizes = {"n_layer": 2, "n_head": 4, "n_embd": 128, "block_size": 1024, "vocab_size": tiny.VOCAB}
    torch.save({"model": model, "model_args": sizes | {"rope": True}}, tmp_path / "src/ckpt.pt")
    with pytest.raises(MlxqError, match="--set rope=null"):
        read(tmp_path / "src/ckpt.pt")
    read(tmp_path / "src/ckpt.pt", settings={"rope": None})


def test_a_lone_tekken_becomes_a_tokenizer_that_starts_with_bos(tmp_path):
    source = save_model(tiny_model("mistral", sliding_window=None), tmp_path / "src")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (source / name).unlink()
    (source / "tekken.json").write_bytes(tiny_families.tekken())
    tokenizer = AutoTokenizer.from_pretrained(mlxq.convert(source, tmp_path / "out", method="rtn"))
    # As mistral-common cuts it.
    assert tokenizer.encode(" the thin") == [1, 298, 297, 144, 299]


def test_longrope_is_right_for_ordinary_lengths_unless_long_ones_are_asked_for(cli, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [*np.linspace(1, 40, 8).tolist()]}
    model = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=32)
    source, long = save_model(model, tmp_path / "src"), np.tile(TOKENS, 2)
    floats = ("--no-quantize", "--dtype", "float32")
    assert "up to 32 tokens" in cli("convert", source, "-o", tmp_path / "a", *floats).err
    assert distance(stock_logits(tmp_path / "a", TOKENS), torch_logits(model)) < 1e-3
    asked = cli("convert", source, "-o", tmp_path / "b", *floats, "--set", "long_context=true")
    assert asked.status == 0
    expected = model(torch.tensor(long)).logits.detach().numpy()
    assert distance(stock_logits(tmp_path / "b", long), expected) < 1e-3
    assert cli("export", tmp_path / "a", "-o", tmp_path / "hf", "--format", "hf").status == 0
    back = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert distance(back(torch.tensor(long)).logits.detach().numpy(), expected) < 1e-3
