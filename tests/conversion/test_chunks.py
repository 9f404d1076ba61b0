"""Cheap guards of what large models need: many tensors, huge tables, and nothing held whole."""

import json
import math

import mlx.core as mx
import numpy as np
import pytest
from converted import layers, tensors
from hybrid_folders import hybrid_folder
from stock_mlx_lm import stock_error
from tiny_checkpoints import update_json
from tiny_runners import random_folder
from tiny_transformers import save_model, tiny_model

import mlxq
from mlxq.converters.containers import byte_ranges

CHUNK = 2**13
EXPERTS = {"num_experts": 8, "num_local_experts": 8, "intermediate_size": 64}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}


def saved(kind, folder):
    """Experts as their own tensors, or fused as transformers holds them."""
    from safetensors.torch import save_file

    settings = {"qwen3_moe": {}, "qwen3_5_moe_text": HYBRID, "gpt_oss": WINDOWED}[kind]
    known = {k: v for k, v in EXPERTS.items() if (k == "num_local_experts") == (kind == "gpt_oss")}
    save_model(model := tiny_model(kind, **known, **settings), folder)
    if kind == "qwen3_5_moe_text":
        save_file(model.state_dict(), folder / "model.safetensors")
    return folder


@pytest.fixture
def reads(monkeypatch):
    """The shape of everything that is read from a file."""
    shapes, read = [], byte_ranges._Range.__call__
    monkeypatch.setattr(byte_ranges._Range, "__call__", lambda r: shapes.append(r.shape) or read(r))
    return shapes


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_5_moe_text", "gpt_oss"])
def test_no_command_reads_a_table_or_a_stack_of_experts_whole(
    kind, cli, tmp_path, reads, monkeypatch
):
    source, text = saved(kind, tmp_path / "source"), ("--calibration-tokens", 256)
    assert cli("convert", source, "-o", tmp_path / "whole", *text).status == 0
    assert max(map(math.prod, reads)) > 2 * CHUNK
    monkeypatch.setattr("mlxq.tensors.chunks.CHUNK_WEIGHTS", CHUNK)
    reads.clear()
    out = tmp_path / "out"
    commands = [
        ("convert", source, "-o", out, *text),
        ("convert", source, "-o", tmp_path / "gptq", *text, "--method", "gptq", "--bpw", 5),
        ("convert", source, "-o", tmp_path / "rtn", "--method", "rtn"),
        ("eval", out, "--source", source, "--windows", 1),
        ("report", out, "--source", source),
        ("inspect", source, "--stats"),
        *[("export", out, "-o", tmp_path / "hf", "--format", "hf")] * (kind != "gpt_oss"),
    ]
    for command in commands:
        assert (result := cli(*command)).status == 0, result.err
        assert max(map(math.prod, reads)) <= 2 * CHUNK, command  # gate and up may lie together
    for name, whole in layers(tmp_path / "whole").items():
        piecewise = layers(out)[name]
        assert piecewise["histogram"] == whole["histogram"]
        for field in ("min", "max", "one_scale_error"):
            assert piecewise[field] == pytest.approx(whole[field], rel=1e-3)
        # Rows make up for each other only within a chunk.
        assert piecewise["weight_error"] == pytest.approx(whole["weight_error"], rel=0.03)
    assert stock_error(out, tmp_path / "whole") < 0.02


def test_as_many_experts_as_rows_keep_their_places(tmp_path, out, monkeypatch):
    monkeypatch.setattr("mlxq.tensors.chunks.CHUNK_WEIGHTS", CHUNK)
    model = tiny_model("qwen3_moe", num_experts=32, moe_intermediate_size=32, num_hidden_layers=1)
    mlxq.convert(save_model(model, tmp_path / "source"), out, quantize=False, dtype="float32")
    ours = tensors(out)["model.layers.0.mlp.switch_mlp.up_proj.weight"]
    theirs = model.model.layers[0].mlp.experts.gate_up_proj.detach().numpy()[:, 32:]
    np.testing.assert_array_equal(ours, theirs)


def test_thousands_of_tensors(cli, tmp_path, out):
    model = tiny_model("qwen3_moe", num_experts=400, moe_intermediate_size=32)
    source = save_model(model, tmp_path / "source")
    assert json.loads(cli("inspect", source, "--json").out)["tensors"] > 2400
    assert cli("convert", source, "-o", out, "--bits", 8, "--calibration-tokens", 64).status == 0
    assert cli("eval", out, "--source", source, "--windows", 1).status == 0
    counts = layers(out)["model.layers.0.mlp.switch_mlp.up_proj"]["methods"]
    assert counts["ldlq"] + counts["pooled"] == 400
    assert 0 < counts["ldlq"] <= 128


def test_a_table_past_two_to_the_31_bytes(cli, tmp_path, out):
    """Its file is a hole, but for the rows that the text reads and the very last."""
    source, rows = hybrid_folder(tmp_path / "source", "gemma4_text"), 2**22 + 8
    weights, name = tensors(source), "model.embed_tokens_per_layer.weight"
    start = np.array(weights.pop(name))
    mx.eval(weights)
    (source / "model.safetensors").unlink()
    mx.save_safetensors(str(source / "model-00001-of-00002.safetensors"), weights)
    entry = {"dtype": "F32", "shape": [rows, 128], "data_offsets": [0, rows * 512]}
    header = json.dumps({name: entry}).encode()
    with (source / "model-00002-of-00002.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + start.tobytes())
        file.seek(8 + len(header) + (rows - 1) * 512)
        file.write(start[0].tobytes())
    update_json(source / "config.json", vocab_size_per_layer_input=rows)
    mx.reset_peak_memory()
    result = cli(
        "convert",
        source,
        "-o",
        out,
        "--uniform",
        "--dtype",
        "bfloat16",
        "--calibration-tokens",
        256,
    )
    assert result.status == 0, result.err
    assert "not scored" not in result.err
    assert mx.get_peak_memory() < 2**29
    written = tensors(out)
    last = [written[name.replace("weight", part)][-1:] for part in ("weight", "scales", "biases")]
    np.testing.assert_allclose(mx.dequantize(*last).astype(mx.float32)[0], start[0], atol=0.01)


@pytest.mark.parametrize("method", ["ldlq", "gptq"])
def test_memory_does_not_follow_the_text(method, tmp_path, monkeypatch, listener):
    import tracemalloc

    monkeypatch.setattr("mlxq.network.streaming._BATCH_TOKENS", 1024)
    source = random_folder(tmp_path / "source", num_hidden_layers=1, intermediate_size=512)
    (text := tmp_path / "text.txt").write_text(" ".join(str(n**3) for n in range(2000)))
    peaks = []
    for tokens in (1024, 2048, 20480):  # the first has the imports
        tracemalloc.start()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        options = {"calibration": text, "calibration_tokens": tokens, "listener": listener}
        mlxq.convert(source, tmp_path / str(tokens), method=method, **options)
        peaks.append(mx.get_peak_memory() - before + tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize("method", ["ldlq", "gptq"])
@pytest.mark.parametrize("kind", ["deepseek_v32", "gemma4_text", "qwen3_5_moe", "mamba"])
def test_every_layer_is_calibrated(kind, method, tmp_path, out, listener):
    source = hybrid_folder(tmp_path / "source", kind)
    mlxq.convert(source, out, method=method, calibration_tokens=1024, listener=listener)
    methods = {name: layer["method"] for name, layer in layers(out).items() if layer["bits"]}
    assert set(methods.values()) == {"imatrix", method}
    if kind == "deepseek_v32":
        for name in ("embed_q", "unembed_out", "indexer.weights_proj"):
            assert methods[f"model.layers.0.self_attn.{name}"] == method


def test_latent_attention_spends_its_precision_where_the_queries_are_strong(tmp_path, out):
    source = hybrid_folder(tmp_path / "source", "deepseek_v3")
    weights, attention = tensors(source), "model.layers.0.self_attn"
    weights[f"{attention}.q_b_proj.weight"][3] *= 30  # of the first head
    weights[f"{attention}.q_b_proj.weight"][40 + 9] *= 30
    mx.eval(weights)
    mx.save_safetensors(str(source / "model.safetensors"), weights)
    mlxq.convert(
        source,
        out,
        uniform=True,
        calibration_tokens=256,
        dtype="float32",
        listener=mlxq.listener.Quiet(),
    )
    packed = [tensors(out)[f"{attention}.embed_q.{p}"] for p in ("weight", "scales", "biases")]
    error = mx.dequantize(*packed, group_size=32) - weights[f"{attention}.embed_q.weight"]
    assert mx.square(error).sum(axis=1).argmin(axis=1).tolist() == [3, 9]


def test_the_report_counts_each_method_among_the_experts(cli, tmp_path, out):
    source = hybrid_folder(tmp_path / "source", "qwen3_5_moe", num_experts=16)
    printed = cli(
        "convert", source, "-o", out, "--method", "gptq", "--calibration-tokens", 2048
    ).out
    counts = [layer["methods"] for name, layer in layers(out).items() if "switch_mlp" in name]
    assert all(sum(each.values()) == 16 for each in counts)
    fitted = sum(each.get("gptq", 0) for each in counts)
    assert 0 < fitted < 96
    assert f"of 96 matrices of experts and heads: gptq {fitted}, imatrix" in printed
