import re
import shutil

import numpy as np
import pytest
import tiny_families as tiny
from reference_networks import assert_close, random_model, transformers_logits, weights_of
from stock_mlx_lm import stock_logits
from tiny_checkpoints import cut, edit_json, llama, save

SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
LAYER_TYPES = ["sliding_attention", "full_attention"] * 2
GEMMA_4 = SIZES | {
    "num_hidden_layers": 4,
    "layer_types": LAYER_TYPES,
    "sliding_window": 16,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 320,
    "final_logit_softcapping": 30.0,
}
GEMMA_4_INDEX = {
    "rope_base": 1e6,
    "layer_types": LAYER_TYPES,
    "sliding_window": 16,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "per_layer_embed_dim": 32,
}


def offered(refusal):
    """The flags with which a refusal offers the usual settings."""
    return [word for pair in re.findall(r"--set [^\s,]+", refusal) for word in pair.split()]


@pytest.mark.parametrize(
    ("model_type", "settings", "stated"),
    [
        ("llama", {"rms_norm_eps": 1e-5, "rope_theta": 5e5}, {"rope_base": 5e5}),
        ("llama", {"rms_norm_eps": 1e-5, "tie_word_embeddings": True}, {}),
        ("mistral", {"rms_norm_eps": 1e-5, "sliding_window": None}, {}),
        ("qwen2", {}, {}),
        ("qwen3", {}, {}),
        (
            "gemma3_text",
            {"num_hidden_layers": 6, "sliding_window": 16, "query_pre_attn_scalar": 16},
            {"rope_base": 1e6, "sliding_window": 16},
        ),
        ("gemma4_text", GEMMA_4, GEMMA_4_INDEX),
    ],
)
def test_a_whole_folder_matches_transformers(
    source, convert, refusal, model_type, settings, stated
):
    model = random_model(model_type, **SIZES | settings)
    config = SIZES | settings | {"model_type": model_type}
    tiny.write_weight_manifest(source, (config, weights_of(model)), **stated)
    folder = convert(source, *offered(refusal(source)))
    assert_close(stock_logits(folder), transformers_logits(model))


def test_two_bytes_are_float16(source, convert, refusal):
    model = random_model("llama", **SIZES, rms_norm_eps=1e-2)
    for weight in weights_of(model).values():
        weight[:] = weight.astype(np.float16)
    tiny.write_weight_manifest(source, (model.config.to_dict(), weights_of(model)), "<f2")
    folder = convert(source, "--set", "rms_norm_eps=1e-2", *offered(refusal(source))[2:])
    assert_close(stock_logits(folder), transformers_logits(model))


def test_the_originals_config_replaces_the_assumptions(tmp_path, source, convert):
    scaled = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
    model = random_model("llama", **SIZES, rms_norm_eps=1e-2, rope_parameters=scaled)
    tiny.write_weight_manifest(source, (model.config.to_dict(), weights_of(model)))
    model.config.save_pretrained(tmp_path)
    folder = convert(source, "--config", tmp_path / "config.json")
    assert_close(stock_logits(folder), transformers_logits(model))
    assert "warning" not in convert.err


@pytest.mark.parametrize("multimodal", [False, True])
def test_gemma_4_takes_what_it_lacks_from_the_base(tmp_path, source, convert, refusal, multimodal):
    model, base = random_model("gemma4_text", **GEMMA_4), tmp_path / "base"
    config, weights = model.config.to_dict(), weights_of(model)
    if multimodal:
        named = {n.replace("model.", "model.language_model.", 1): w for n, w in weights.items()}
        named["model.vision_tower.patch_embedder.input_proj.weight"] = np.ones((4, 4))
        save(base, ({"model_type": "gemma4", "text_config": config}, named))
    else:
        save(base, (config, weights))
    weights["model.layers.1.mlp.gate_proj.weight"] *= -1  # the folder's own tensors must win
    kept = {n: w for n, w in weights.items() if "per_layer" not in n and "scalar" not in n}
    kept["model.layers.3.self_attn.k_proj.weight"] = np.ones((64, 64))  # written, but never used
    config = GEMMA_4 | {"model_type": "gemma4_text"}
    tiny.write_weight_manifest(source, (config, kept), **GEMMA_4_INDEX)
    message = refusal(source)
    for part in ("embed_tokens_per_layer.weight", "layers.{0-3}.layer_scalar", "--base SOURCE"):
        assert part in message
    folder = convert(source, "--base", base, "--text-only")
    assert_close(stock_logits(folder), transformers_logits(model))


def test_the_base_must_be_the_same_model(tmp_path, source, refusal):
    tiny.write_weight_manifest(source, llama())
    tiny.write_meta(tmp_path / "base")
    assert "is not this model" in refusal(source, "--base", tmp_path / "base")


def test_the_gemma_4_sample_is_refused_with_the_names(outside_data, source, refusal):
    source.mkdir()
    sample = outside_data / "manifests" / "gemma4-e2b.weight_manifest.json"
    shutil.copy(sample, source / "weight_manifest.json")
    assert "layers.{0-34}.per_layer_input_gate.weight" in refusal(source)


def _entry(place, **changes):
    path = "weight_manifest.json"
    return lambda f: edit_json(f / path, lambda entries: entries[place].update(changes))


def _index(change):
    return lambda folder: edit_json(folder / "index.json", change)


def _without(key):
    def drop(entries):
        entries[:] = [entry for entry in entries if entry["key"] != key]

    return lambda folder: edit_json(folder / "weight_manifest.json", drop)


def _nan(folder):
    _index(lambda index: index.pop("checksums"))(folder)
    with (folder / "norms.bin").open("r+b") as file:
        file.write(np.float32("nan").tobytes())


def _stale(folder):
    (folder / "norms.bin").write_bytes((folder / "norms.bin").read_bytes()[::-1])


FAULTS = {
    "cut weights": (lambda f: cut(f / "model_weights.bin", 999), "model_weights.bin is cut short"),
    "cut gates": (lambda f: cut(f / "gate_vectors.bin", 999), "gate_vectors.bin is cut short"),
    "cut embedding": (lambda f: cut(f / "embeddings.bin", 999), "embeddings.bin is cut short"),
    "half an embedding": (lambda f: cut(f / "embeddings.bin", 320 * 128 * 2), "embeddings.bin"),
    "no norms": (lambda f: (f / "norms.bin").unlink(), "norms.bin is missing"),
    "no gates": (lambda f: (f / "gate_vectors.bin").unlink(), "layers.{0-1}.mlp.gate_proj"),
    "no index": (lambda f: (f / "index.json").unlink(), "index.json"),
    "web page": (lambda f: (f / "index.json").write_text("<html>"), "index.json is a web page"),
    "stale file": (_stale, "norms.bin does not match its checksum"),
    "NaN": (_nan, "NaN"),
    "wrong offset": (_entry(2, offset=4), "weight_manifest.json has a wrong offset"),
    "wrong gate": (_index(lambda i: i["layers"][1].update(offset=4)), "index.json has a wrong off"),
    "wrong length": (_entry(1, length=100), "do not fit the shape"),
    "misshapen": (_entry(1, shape=[256, 64]), "q_proj"),
    "outside": (_entry(1, file="../secret.bin"), "not a file inside its folder"),
    "absolute": (_entry(1, file="/secret.bin"), "not a file inside its folder"),
    "long name": (_entry(1, file="a" * 300), "too long for a file's name"),
    "Q4_K": (_entry(1, kind="tensor_q4k"), "tensor_q4k"),
    "tensor missing": (_without("layers.1.mlp.up_proj.weight"), "layers.1.mlp.up_proj.weight"),
    "head dropped": (_without("lm_head.weight"), "model_weights.bin may hold one"),
    "fewer layers": (_index(lambda i: i.update(num_layers=1)), "layers.1."),
    "other network": (_index(lambda i: i["model_config"].update(model_type="phi")), "--base"),
}


@pytest.mark.parametrize(("damage", "message"), FAULTS.values(), ids=FAULTS)
def test_faults_are_named(source, refusal, damage, message):
    tiny.write_weight_manifest(source, llama())
    flags = offered(refusal(source))
    damage(source)
    assert message in refusal(source, *flags)
