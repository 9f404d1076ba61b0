"""Merged weights against what PEFT and mlx-lm compute with the adapter still apart."""

import json

import mlx.core as mx
import numpy as np
import pytest
import tiny_checkpoints as tiny
import torch
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model
from safetensors.torch import load_file, save_file
from stock_mlx_lm import distance
from tiny_transformers import TOKENS, save_model, tiny_model, torch_logits

from mlxq.errors import MlxqError

TIED = {"tie_word_embeddings": True}
PEFT = {
    "plain": ("llama", {}, {"target_modules": "all-linear"}),
    "rslora": ("llama", {}, {"use_rslora": True}),
    "dora": ("llama", {}, {"use_dora": True, "target_modules": ["q_proj", "down_proj"]}),
    "patterns": (
        "llama", {},
        {"rank_pattern": {"layers.1.self_attn.q_proj": 2}, "alpha_pattern": {"v_proj": 3}},
    ),
    "biases": ("qwen2", {}, {"bias": "all"}),
    "embedding": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied": ("llama", TIED, {}),
    "tied_embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "tied_head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "tied_saved_head": ("llama", TIED, {"modules_to_save": ["lm_head", "norm"]}),
    "tied_saved_embedding": ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
    "kept_tied": (
        "llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "conv1d": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "fused_qkv": ("gpt_neox", {"intermediate_size": 256}, {}),
    **{
        f"{kind}_experts_{len(stacks)}": (
            kind, config,
            {"target_modules": [], "target_parameters": [f"mlp.experts.{s}" for s in stacks]},
        )
        for kind, config in [
            ("gpt_oss", {"sliding_window": 8}), ("qwen3_moe", {}), ("mixtral", {}),
            ("qwen3_5_moe_text", {"num_hidden_layers": 4}),
        ]
        for stacks in (["down_proj"], ["gate_up_proj", "down_proj"])
    },
}  # fmt: skip


def logits(network):
    return np.asarray(network.model(mx.array(TOKENS)))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", [*PEFT, "added_tokens", "added_tokens_in_text_config"])
def test_a_peft_adapter_computes_what_peft_does(name, tmp_path, read):
    peft = pytest.importorskip("peft")
    kind = "qwen3_5_text" if name.endswith("text_config") else "llama"
    tables = {"modules_to_save": ["embed_tokens", "lm_head"], "target_modules": ["q_proj"]}
    grown = (kind, {"num_hidden_layers": 4}, tables)
    model_type, config, lora = PEFT.get(name, grown)
    base = tiny_model(model_type, **config)
    save_model(base, tmp_path / "base")
    if name.startswith("added_tokens"):
        base.resize_token_embeddings(tiny.VOCAB + 8, mean_resizing=False)
    before = torch_logits(base)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=12, **lora)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape)
    model.save_pretrained(tmp_path / "adapter", safe_serialization=name != "rslora")
    assert distance(before, torch_logits(model)) > 0.1
    merged = read(tmp_path / "base", adapter=tmp_path / "adapter")
    assert distance(logits(merged), torch_logits(model)) < 2e-3
    if name in ("tied", "kept_tied"):
        assert "lm_head.weight" not in merged.weights


def trained(model, folder, **lora):
    peft = pytest.importorskip("peft")
    save_model(model, folder / "base")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **lora)).eval()
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.1 * torch.randn(parameter.shape)
    model.save_pretrained(folder / "adapter")
    return torch_logits(model), folder / "adapter/adapter_model.safetensors"


@pytest.mark.parametrize(
    "prefix", ["", "base_model.model.thinker.llm.model.", "model.model.model."]
)
def test_an_adapter_is_found_under_any_prefix_and_name(prefix, tmp_path, read):
    pattern = {"model.layers.0.self_attn.q_proj": 32}
    expected, file = trained(tiny_model("llama"), tmp_path, alpha_pattern=pattern)
    tensors = {
        name.replace("base_model.model.model.", prefix).replace(".weight", ".sft.weight"): t.clone()
        for name, t in load_file(file).items()
    }
    save_file(tensors, file)
    assert distance(logits(read(tmp_path / "base", adapter=file)), expected) < 2e-3


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("width", [64, 32])
def test_an_older_pefts_update_of_experts_is_the_other_way_round(width, tmp_path, read):
    model = tiny_model("qwen3_moe", moe_intermediate_size=width)
    lora = {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}
    expected, file = trained(model, tmp_path, **lora)
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for a in [name for name in tensors if "lora_A" in name]:
        b = a.replace("lora_A", "lora_B")
        right, left = tensors[a].reshape(4, 4, -1), tensors[b].reshape(-1, 4, 4)
        tensors[a] = left.permute(2, 1, 0).reshape(16, -1).contiguous()
        tensors[b] = right.permute(2, 1, 0).reshape(-1, 16).contiguous()
    save_file(tensors, file)
    config = file.with_name("adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"peft_version": "0.18.1"}))
    assert distance(logits(read(tmp_path / "base", adapter=file)), expected) < 2e-3


@pytest.mark.parametrize(
    ("model_type", "kind", "keys"),
    [
        ("llama", "lora", None),
        ("llama", "dora", None),
        ("llama", "full", None),
        ("llama", "lora", ["model.embed_tokens", "self_attn.o_proj"]),
        ("mixtral", "lora", None),
    ],
)
def test_an_mlx_lm_adapter_computes_what_mlx_lm_does(model_type, kind, keys, tmp_path, read):
    base = save_model(tiny_model(model_type, **TIED), tmp_path / "base")
    model = load_model(base)[0]
    before = np.asarray(model(mx.array(TOKENS)))
    model.freeze()
    lora = {"rank": 4, "scale": 2.0, "dropout": 0.0, "keys": keys}
    if kind == "full":
        model.layers[-1].unfreeze()
    else:
        linear_to_lora_layers(model, 1, lora, use_dora=kind == "dora")
    mx.random.seed(0)
    trainable = tree_flatten(model.trainable_parameters())
    trained = {name: array + 0.1 * mx.random.normal(array.shape) for name, array in trainable}
    model.load_weights(list(trained.items()), strict=False)
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), trained)
    settings = {"fine_tune_type": kind, "num_layers": 1, "lora_parameters": lora}
    tiny.write_json(tmp_path / "adapter_config.json", settings)
    wanted = np.asarray(model(mx.array(TOKENS)))
    assert distance(before, wanted) > 0.1
    assert distance(logits(read(base, adapter=tmp_path)), wanted) < 1e-4


@pytest.fixture
def pair(tmp_path):
    tiny.save(tmp_path / "src")
    tiny.lora(tmp_path / "src")
    return tmp_path / "src", tmp_path / "adapter"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": 8}, "rank of 8"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"lora_alpha": "8"}, "lora_alpha"),
        ({"rank_pattern": {"(a+)+b": 2}}, "plain names"),
    ],
)
def test_an_adapter_that_would_merge_wrongly_is_refused(change, message, pair, read):
    file = pair[1] / "adapter_config.json"
    tiny.write_json(file, json.loads(file.read_text()) | change)
    with pytest.raises(MlxqError, match=message):
        read(pair[0], adapter=pair[1])


@pytest.mark.parametrize("other", [tiny.llama(96, 160), tiny.gpt2()])
def test_another_models_adapter_is_refused(other, pair, read, tmp_path):
    tiny.save(tmp_path / "other", other)
    with pytest.raises(MlxqError, match=r"adapter_model\.safetensors.*trained on"):
        read(tmp_path / "other", adapter=pair[1])


def test_an_adapter_given_as_the_source_points_to_the_flag(pair, read):
    with pytest.raises(MlxqError, match="--adapter"):
        read(pair[1])


def test_the_tokenizer_saved_with_an_adapter_is_used(pair, cli, tmp_path):
    tiny.write_tokenizer(pair[1])
    (pair[1] / "chat_template.jinja").write_text("{{ messages[0].content }}")
    result = cli("convert", pair[0], "--adapter", pair[1], "-o", tmp_path / "out", "--no-quantize")
    assert result.status == 0, result.err
    assert (tmp_path / "out/chat_template.jinja").read_text() == "{{ messages[0].content }}"
