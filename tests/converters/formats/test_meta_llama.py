import json
import runpy
import string
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny_families as tiny
import torch
import transformers
from reference_networks import assert_close, config_of, meta_logits
from stock_mlx_lm import stock_logits
from tiny_checkpoints import cut, update_json, write_json, write_torch

from mlxq.converters.source import open_checkpoint
from mlxq.tensors.checkpoint import SourceOptions
from mlxq.text.tokenizer import load_folder_tokenizer

WQ = "layers.1.attention.wq.weight"


@pytest.mark.parametrize(("shards", "embedding_axis"), [(1, 1), (2, 1), (2, 0)])
def test_matches_metas_forward_pass(source, convert, shards, embedding_axis):
    weights = tiny.write_meta(source, None, shards, embedding_axis, norm_eps=1e-2, rope_theta=5e5)
    folder = convert(source)
    assert_close(stock_logits(folder), meta_logits(weights, eps=1e-2, theta=5e5))
    assert "warning" not in convert.err


def test_bfloat16_shards_from_torch_save(source, convert):
    weights = tiny.write_meta(source, shards=2)
    for file in source.glob("*.pth"):
        torch.save({k: v.bfloat16() for k, v in torch.load(file).items()}, file)
    rounded = {name: torch.tensor(w).bfloat16().float().numpy() for name, w in weights.items()}
    assert_close(stock_logits(convert(source / "consolidated.01.pth")), meta_logits(rounded))


def test_scaled_rope_is_transformers_llama3(source, convert):
    weights = tiny.write_meta(source, use_scaled_rope=True, rope_theta=5e5)
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    config = transformers.LlamaConfig(
        hidden_size=64, num_attention_heads=8, max_position_embeddings=131072, rope_parameters=rope
    )
    speeds = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config).inv_freq
    wanted = meta_logits(weights, speeds=speeds)
    assert np.abs(wanted - meta_logits(weights, theta=5e5)).max() > 1e-2
    assert_close(stock_logits(convert(source)), wanted)


def test_llama_3_2_scales_by_32(source, listener):
    weights = tiny.meta_weights(width=2048, hidden=8, layers=1)
    tiny.write_meta(source, weights, dim=2048, n_layers=1, use_scaled_rope=True)
    config = open_checkpoint(str(source), SourceOptions(), listener).config
    assert (config["rope_scaling"]["factor"], config["max_position_embeddings"]) == (32, 131072)


@pytest.mark.parametrize(
    ("params", "context"), [({}, 4096), ({"rope_theta": 1e6}, 16384), ({"rope_theta": 5e5}, 8192)]
)
def test_context_goes_by_generation(source, inspect, params, context):
    tiny.write_meta(source, **params)
    assert inspect(source)["dimensions"]["context"] == context


def test_an_output_equal_to_the_embedding_is_tied(source, convert):
    weights = tiny.write_meta(source, tiny.meta_weights(tied=True), shards=2)
    folder = convert(source)
    assert config_of(folder)["tie_word_embeddings"] is True
    assert_close(stock_logits(folder), meta_logits(weights))


def test_llama_3_gets_its_template_and_stop_tokens(tmp_path, convert):
    source, first = tmp_path / "Llama-3-8B-Instruct", len(tiny.tiktoken_ranks())
    tiny.write_meta(source, tiny.meta_weights(vocabulary=first + 256))
    (source / "tokenizer.model").write_bytes(tiny.tiktoken_model())
    folder = convert(source)
    tokenizer = load_folder_tokenizer(folder, config_of(folder))
    assert tokenizer.stop_ids == {first + 1, first + 8, first + 9}
    assert tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "hi"}])) == (
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nhi<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n"
    )


def test_llama_2_chat_finds_the_tokenizer_above_its_folder(tmp_path, convert):
    source = tmp_path / "llama-2-7b-chat"
    tiny.write_meta(source)
    (source / "tokenizer.model").rename(tmp_path / "tokenizer.model")
    tokenizer = load_folder_tokenizer(convert(source), {})
    ids = tokenizer.encode_chat([{"role": "user", "content": "the cat"}])
    assert ids == tokenizer.encode("[INST] the cat [/INST]")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_params_as_people_save_them(source, convert, encoding):
    weights = tiny.write_meta(source, norm_eps=1e-2)
    text = json.dumps({"model": json.loads((source / "params.json").read_text())}, indent=1)
    (source / "params.json").write_text(f"\n{text}\n\n", encoding, newline="\r\n")
    assert_close(stock_logits(convert(source)), meta_logits(weights, eps=1e-2))


def _params(**changes):
    return lambda folder: update_json(folder / "params.json", **changes)


def _second_shard(change):
    def damage(folder):
        shard = {k: v.numpy() for k, v in torch.load(folder / "consolidated.01.pth").items()}
        change(shard)
        write_torch(folder / "consolidated.01.pth", shard)

    return damage


def _stale_shard(folder):
    (folder / "consolidated.02.pth").write_bytes((folder / "consolidated.01.pth").read_bytes())


FAULTS = {
    "web page": (
        lambda f: (f / "params.json").write_text("<!DOCTYPE html><title>403</title>"),
        "params.json is a web page",
    ),
    "no params": (lambda f: (f / "params.json").unlink(), "params.json is missing"),
    "params a list": (lambda f: write_json(f / "params.json", []), "params.json must hold"),
    "cut short": (lambda f: cut(f / "consolidated.01.pth", 9000), "consolidated.01.pth is"),
    "empty shard": (lambda f: cut(f / "consolidated.01.pth", 0), "consolidated.01.pth is empty"),
    "no first shard": (lambda f: (f / "consolidated.00.pth").unlink(), "lacks consolidated.00"),
    "no last shard": (lambda f: (f / "consolidated.01.pth").unlink(), "NN.pth is missing"),
    "stale shard": (_stale_shard, "left over"),
    "no tokenizer": (lambda f: (f / "tokenizer.model").unlink(), "--tokenizer"),
    "cut tokenizer": (lambda f: cut(f / "tokenizer.model", 2000), "tokenizer.model is a damaged"),
    "unknown setting": (_params(logit_cap=30), "--set logit_cap=null"),
    "shard of a fine-tune": (
        _second_shard(lambda shard: shard.update({"norm.weight": shard["norm.weight"] * 1.01})),
        "--set norms_may_differ=true",
    ),
    "fewer layers": (_params(n_layers=1), "layers.1.attention_norm.weight"),
    "more layers": (_params(n_layers=3), "lacks layers.2."),
    "absurd layers": (_params(n_layers=10**9), "n_layers must be"),
    "wrong KV heads": (_params(n_kv_heads=4), "wk.weight has the shape [16, 64]"),
    "wrong vocabulary": (_params(vocab_size=300), "tok_embeddings.weight has the shape"),
    "text for a number": (_params(norm_eps="1e-5"), "norm_eps must be"),
    "another network": (_params(moe={"num_experts": 8}), "sets moe"),
    "tensor missing": (_second_shard(lambda s: s.pop(WQ)), f"01.pth lacks {WQ}"),
    "tensor misshapen": (_second_shard(lambda s: s.update({WQ: s[WQ].T})), "disagree on"),
    "NaN": (_second_shard(lambda s: s[WQ].fill(np.nan)), "NaN"),
    "NaN in a copied norm": (_second_shard(lambda s: s["norm.weight"].fill(np.nan)), "01.pth"),
    "another model's shard": (_second_shard(lambda s: s["norm.weight"].fill(3)), "different"),
}


@pytest.mark.parametrize(("damage", "message"), FAULTS.values(), ids=FAULTS)
def test_faults_are_named(source, refusal, damage, message):
    tiny.write_meta(source, shards=2)
    damage(source)
    assert message in refusal(source)


def test_a_setting_that_nothing_reads_is_refused(source, refusal):
    tiny.write_meta(source)
    assert "--set n_head is not a setting" in refusal(source, "--set", "n_head=4")


def test_the_example_writes_the_alphabet(monkeypatch, capsys):
    example = Path(__file__).parents[3] / "examples" / "convert_pth.py"
    monkeypatch.setattr(sys, "argv", [example.name])
    runpy.run_path(str(example))
    assert capsys.readouterr().out == string.ascii_lowercase + "\n"
