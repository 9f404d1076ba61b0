import json
import re
import shutil

import mlx.core as mx
import numpy as np
import pytest
import tiny_families as tiny
from reference_networks import (
    assert_close,
    positional_olmo_logits,
    random_model,
    transformers_logits,
    weights_of,
)
from stock_mlx_lm import stock_logits
from tiny_checkpoints import add, drop, normal, write_tokenizer

ROOT = "model.transformer."
SIZES = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}


def in_ai2_layout(model):
    w = weights_of(model)
    fused = {"wte": w["model.embed_tokens.weight"], "ff_out": w["lm_head.weight"]}
    for n in range(2):
        part = {k.split(".")[-2][:-5]: v for k, v in w.items() if f"layers.{n}." in k}
        fused[f"blocks.{n}.att_proj"] = np.vstack([part["q"], part["k"], part["v"]])
        fused[f"blocks.{n}.ff_proj"] = np.vstack([part["up"], part["gate"]])
        fused |= {f"blocks.{n}.attn_out": part["o"], f"blocks.{n}.ff_out": part["down"]}
    return {f"{ROOT}{name}.weight": weight for name, weight in fused.items()}


@pytest.mark.parametrize(("clip", "kv_heads", "theta"), [(None, 4, 1e4), (0.5, 2, 5e5)])
def test_both_layouts_match_transformers(tmp_path, source, convert, clip, kv_heads, theta):
    heads = {"num_attention_heads": 4, "num_key_value_heads": kv_heads}
    model = random_model("olmo", **SIZES, **heads, clip_qkv=clip, rope_theta=theta, eos_token_id=2)
    config, _ = tiny.olmo(clip_qkv=clip, n_kv_heads=kv_heads, rope_theta=theta)
    tiny.write_olmo(source, (config, in_ai2_layout(model)))
    model.save_pretrained(tmp_path / "transformers")
    write_tokenizer(tmp_path / "transformers")
    for layout in (source, tmp_path / "transformers"):
        assert_close(stock_logits(convert(layout)), transformers_logits(model))


def test_learned_positions_biases_and_a_tied_head(source, convert):
    flags = {"rope": False, "include_bias": True, "layer_norm_with_affine": True}
    (config, weights), r = tiny.olmo(**flags, weight_tying=True, model_type="hf_olmo"), normal(5)
    del weights[f"{ROOT}ff_out.weight"]
    for norm in ("ln_f", *(f"blocks.{n}.{kind}_norm" for n in "01" for kind in ("attn", "ff"))):
        weights[f"{ROOT}{norm}.weight"] = 1 + r(0.1, 64)
    weights |= {f"{k[:-6]}bias": r(0.1, len(w)) for k, w in weights.items() if "wte" not in k}
    weights[f"{ROOT}wpe.weight"] = r(0.2, 128, 64)
    tiny.write_olmo(source, (config, weights))
    assert_close(stock_logits(convert(source)), positional_olmo_logits(weights, 4))


def test_a_head_that_differs_outranks_the_config(tmp_path, source, convert):
    tiny.write_olmo(tmp_path / "untied")
    wanted = stock_logits(convert(tmp_path / "untied"))
    tiny.write_olmo(source, tiny.olmo(weight_tying=True))
    assert_close(stock_logits(convert(source)), wanted)
    assert "Using that head" in convert.err


def test_32_blocks_give_the_samples_names(outside_data, source, convert, generate):
    sample = (outside_data / "manifests" / "olmo-7b-4bit.index.txt").read_text()
    names = re.findall(r'"(model\.transformer\.[^"]+)":', sample)
    tiny.write_olmo(source, tiny.olmo(layers=32, rows=50304, vocab_size=50280, eos_token_id=50279))
    shutil.copy(outside_data / "olmo" / "tokenizer.json", source)
    flags = ("--method", "rtn", "--layer", "wte=float", "--dtype", "float16")
    folder = convert(source, *flags, quantize=True)
    assert (len(names), set(mx.load(str(folder / "model.safetensors")))) == (388, set(names))
    assert generate(folder, "The capital of France is", 4)["tokens"]


def test_the_7b_is_predicted_at_the_samples_size(source, inspect):
    config, shapes = tiny.olmo(32, 4096, 22016, 50304, lambda _, *shape: shape, n_heads=32)
    tiny.write_olmo(source, (config, {}))
    header, end = {}, 0
    for name, (rows, columns) in shapes.items():
        start, end = end, end + 2 * rows * columns
        header[name] = {"dtype": "F16", "shape": [rows, columns], "data_offsets": [start, end]}
    with (source / "model.safetensors").open("wb") as sparse:
        text = json.dumps(header).encode()
        sparse.write(len(text).to_bytes(8, "little") + text)
        sparse.truncate(sparse.tell() + end)
    sizes = {size["bits"]: size for size in inspect(source)["sizes"]}
    assert sizes[4]["bytes_with_float_embedding"] == 4_170_743_808


def test_a_folder_that_others_quantized_generates(tmp_path, source, convert, generate):
    config, weights = tiny.olmo(clip_qkv=1.0)
    packed = {f"{ROOT}wte.weight": mx.array(weights[f"{ROOT}wte.weight"])}
    for name in weights.keys() - packed.keys():
        parts = mx.quantize(mx.array(weights[name]), 64, 4)
        packed |= zip((name, f"{name[:-6]}scales", f"{name[:-6]}biases"), parts, strict=True)
        weights[name] = np.array(mx.dequantize(*parts, 64, 4))
    tiny.write_olmo(source, (config | {"quantization": {"group_size": 64, "bits": 4}}, {}))
    mx.save_safetensors(str(source / "model.safetensors"), packed)
    tiny.write_olmo(tmp_path / "dense", (config, weights))
    dense, tokens = convert(tmp_path / "dense"), list(b"several tokens")
    for _ in range(4):
        tokens.append(int(stock_logits(dense, [tokens])[0, -1].argmax()))
    assert generate(source, "several tokens", 4)["tokens"] == tokens[-4:]
    assert_close(stock_logits(convert(source)), stock_logits(dense))


@pytest.mark.parametrize(
    "setting",
    [
        {"alibi": True},
        {"block_type": "parallel"},
        {"layer_norm_type": "rms"},
        {"norm_after": True},
        {"attention_layer_norm": True},
        {"activation_type": "mish"},
        {"multi_query_attention": "yes"},
    ],
    ids=str,
)
def test_a_setting_that_the_class_lacks_is_refused_by_name(source, refusal, setting):
    tiny.write_olmo(source, tiny.olmo(**setting))
    assert next(iter(setting)) in refusal(source)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (drop(tiny.olmo(), f"{ROOT}ff_out.weight"), f"{ROOT}ff_out.weight"),
        (drop(tiny.olmo(), f"{ROOT}blocks.1.ff_proj.weight"), "blocks.1.ff_proj.weight"),
        (drop(tiny.olmo(), "n_heads"), "config.json lacks n_heads"),
        (add(tiny.olmo(), {f"{ROOT}blocks.0.q_norm.weight": np.ones(64)}), "q_norm"),
        (add(tiny.olmo(), {f"{ROOT}ln_f.weight": np.ones(64)}), "ln_f"),
        (add(tiny.olmo(), {f"{ROOT}wpe.weight": np.ones((128, 64))}), "wpe"),
        (tiny.olmo(n_layers=1), "blocks.1"),
        (tiny.olmo(mlp_hidden_size=128), "ff_"),
    ],
)
def test_tensors_that_do_not_fit(source, refusal, model, message):
    tiny.write_olmo(source, model)
    assert message in refusal(source)


def test_a_setting_of_the_other_layout_is_refused(source, refusal):
    tiny.write_olmo(source)
    assert "--set num_attention_heads is not" in refusal(source, "--set", "num_attention_heads=2")
