import json

import mlx.core as mx
import numpy as np
import pytest
from converted import layers, tensors, weight_bytes
from stock_mlx_lm import stock_error
from tiny_checkpoints import DOWN, EMBED, UP, Q, gpt2, llama, poke, save
from tiny_runners import random_folder
from tiny_transformers import save_model, tiny_model

import mlxq
from mlxq.evaluation.folders import open_model
from mlxq.listener import Quiet
from mlxq.network.gradients import NoGradients
from mlxq.network.streaming import StreamedNetwork
from mlxq.quantize.methods import GPTQ
from mlxq.quantize.packing import BITS
from mlxq.tensors.checkpoint import SourceOptions


@pytest.mark.parametrize(
    ("bits", "group"), [(2, 32), (3, 64), (4, 64), (5, 128), (6, 32), (8, 128)]
)
def test_rtn_is_mx_quantize(source, out, bits, group):
    mlxq.convert(source, out, method="rtn", bits=bits, group_size=group)
    written = tensors(out)
    for name, weight in tensors(source).items():
        parts = mx.quantize(weight, group, bits) if weight.ndim == 2 else [weight]
        for suffix, part in zip(("weight", "scales", "biases"), parts, strict=False):
            ours = written.pop(name.removesuffix("weight") + suffix)
            assert ours.dtype == part.dtype
            assert mx.array_equal(ours, part)
    assert not written


@pytest.mark.parametrize("bits", BITS)
def test_each_method_beats_the_one_before_in_stock_mlx_lm(source, tmp_path, bits, listener):
    errors = [
        stock_error(
            mlxq.convert(
                source, tmp_path / method, method=method, bits=bits, listener=listener, **text
            ),
            source,
        )
        for method, text in [
            ("rtn", {}), ("imatrix", {}), ("ldlq", {}), ("gptq", {"calibration_tokens": 4096})
        ]
    ]  # fmt: skip
    assert errors[3] < errors[2] < errors[1] < errors[0] < 6 / 2**bits


@pytest.mark.parametrize("model_type", ["gpt2", "qwen2", "qwen3_moe", "gemma2", "mamba"])
def test_feedback_beats_imatrix_on_other_architectures(model_type, tmp_path, listener):
    source = save_model(tiny_model(model_type), tmp_path / "source")
    options = {"calibration_tokens": 4096, "listener": listener}
    exact = mlxq.convert(source, tmp_path / "exact", quantize=False, dtype="float32")
    plain = mlxq.convert(source, tmp_path / "imatrix", method="imatrix", **options)
    for method in ("ldlq", "gptq"):
        fed_back = mlxq.convert(source, tmp_path / method, method=method, **options)
        assert stock_error(fed_back, exact) < stock_error(plain, exact)
        fitted = [name for name, layer in layers(fed_back).items() if layer["method"] == method]
        assert any("switch_mlp" in name for name in fitted) == model_type.endswith("moe")


@pytest.mark.parametrize("text", ["hi", "a" * 3000, "One short sentence, and no more."])
def test_feedback_on_very_little_text_does_no_harm(source, tmp_path, text, listener):
    (file := tmp_path / "text.txt").write_text(text)
    plain, *fed_back = (
        mlxq.convert(source, tmp_path / m, method=m, calibration=file, listener=listener)
        for m in ("imatrix", "ldlq", "gptq")
    )
    assert max(stock_error(each, source) for each in fed_back) < 1.1 * stock_error(plain, source)


@pytest.mark.parametrize("method", ["ldlq", "gptq"])
def test_the_same_input_gives_the_same_files(source, tmp_path, method):
    first, second = (
        mlxq.convert(source, tmp_path / name, method=method, calibration_tokens=1024)
        for name in "ab"
    )
    assert weight_bytes(first) == weight_bytes(second)


def test_the_report_tells_the_truth_about_each_layer(source, out):
    mlxq.convert(source, out, bits=3, uniform=True)
    written, before, records = tensors(out), tensors(source), layers(out)
    assert len(records) == 16
    for name, record in records.items():
        weight = np.array(before[f"{name}.weight"].astype(mx.float32))
        grid = (written[f"{name}.{part}"].astype(mx.float32) for part in ("scales", "biases"))
        error = np.array(mx.dequantize(written[f"{name}.weight"], *grid, bits=3)) - weight
        assert record["weight_error"] == pytest.approx(
            np.linalg.norm(error) / np.linalg.norm(weight), rel=1e-3
        )
        assert (record["min"], record["max"]) == (weight.min(), weight.max())
        assert (record["output_error"] is None) == (f"{name}.weight" == EMBED)
    report = json.loads((out / "mlxq-report.json").read_text())
    assert report["bytes_after"] == sum(map(len, weight_bytes(out)))


def test_layer_rules_and_position_tables(cli, tmp_path, out):
    save(tmp_path / "gpt2", gpt2())
    rules = ["--uniform", "--layer", "*.c_proj=6", "--layer", "h.1.mlp.c_proj=Float"]
    assert cli("convert", tmp_path / "gpt2", "-o", out, *rules).status == 0
    bits = {name.removeprefix("model."): layer["bits"] for name, layer in layers(out).items()}
    assert [bits[n] for n in ("wte", "wpe", "h.0.mlp.c_proj", "h.1.mlp.c_proj")] == [4, 8, 6, None]
    assert stock_error(out, tmp_path / "gpt2") < 0.2


def overflowing():
    config, weights = llama()
    weights[UP] *= 1000
    weights[UP.replace("up_", "gate_")] *= 1000
    weights[DOWN.replace(".1.", ".0.")] /= 1000
    return config, weights


@pytest.mark.parametrize("method", ["rtn", "imatrix"])
@pytest.mark.parametrize(
    ("model", "stored", "dtype"),
    [
        (llama, "F16", mx.float16),
        (llama, "BF16", mx.bfloat16),
        (llama, "F32", mx.float16),
        (overflowing, "F32", mx.bfloat16),
        (lambda: poke(llama(), Q, (0, 0), 1e5), "F32", mx.bfloat16),
    ],
)
def test_the_float_type(tmp_path, out, model, stored, dtype, method, listener):
    save(tmp_path / "source", model(), stored)
    mlxq.convert(tmp_path / "source", out, method=method, listener=listener)
    assert {tensor.dtype for tensor in tensors(out).values()} == {dtype, mx.uint32}


def test_no_quantize_keeps_every_value(source, out):
    mlxq.convert(source, out, quantize=False)
    assert tensors(out).keys() == tensors(source).keys()
    assert all(mx.array_equal(tensors(out)[k], v) for k, v in tensors(source).items())
    assert "quantization" not in json.loads((out / "config.json").read_text())


def test_shards_and_their_index_load_in_stock_mlx_lm(source, out, monkeypatch):
    monkeypatch.setattr("mlxq.files.shards.SHARD_BYTES", 100_000)
    mlxq.convert(source, out, bits=8)
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) > 3
    assert all(name in mx.load(str(out / file)) for name, file in index.items())
    assert stock_error(out, source) < 0.02


def test_float16_that_would_overflow_is_refused(tmp_path, out):
    save(tmp_path / "source", overflowing(), "BF16")
    with pytest.raises(mlxq.MlxqError, match="would overflow"):
        mlxq.convert(tmp_path / "source", out, dtype="float16")


def test_a_weight_that_the_class_reads_itself_stays_float(tmp_path, out, listener):
    source = save_model(tiny_model("seed_oss", tie_word_embeddings=True), tmp_path / "source")
    mlxq.convert(source, out, bits=8, listener=listener)
    assert "model.embed_tokens quantized" in listener.warnings[0]
    exact = mlxq.convert(source, tmp_path / "exact", quantize=False, dtype="float32")
    assert stock_error(out, exact) < 0.05


def test_gptq_is_not_blamed_for_what_it_corrects(source, out):
    rules = {"embed_tokens": 2, "layers.0.mlp.up_proj": 2}
    mlxq.convert(source, out, bits=8, layers=rules, method="gptq", calibration_tokens=2048)
    errors = {name: layer["output_error"] or 0 for name, layer in layers(out).items()}
    assert errors.pop("model.layers.0.mlp.up_proj") > 10 * max(errors.values())


@pytest.mark.parametrize("tokens", [256, 1024, 2048])
@pytest.mark.parametrize("text", ["0123456789," * 500, "abc def " * 700], ids=["digits", "words"])
def test_gptq_on_text_that_repeats_itself_does_no_harm(source, tmp_path, text, tokens, listener):
    (file := tmp_path / "text.txt").write_text(text)
    options = {"calibration": file, "calibration_tokens": tokens, "listener": listener}
    plain = mlxq.convert(source, tmp_path / "imatrix", method="imatrix", **options)
    assert not listener.warnings
    fed_back = mlxq.convert(source, tmp_path / "gptq", method="gptq", **options)
    assert f"{file} repeats itself" in listener.warnings[0]
    assert stock_error(fed_back, source) < stock_error(plain, source)


@pytest.mark.parametrize("method", ["ldlq", "best"])
def test_errors_move_to_where_the_loss_is_blind(method, tmp_path, listener, monkeypatch):
    # A random model minds all directions alike. This one's head reads only four.
    model = tiny_model("llama", tie_word_embeddings=False)
    head = model.lm_head.weight.data.numpy()
    left, strengths, right = np.linalg.svd(head, full_matrices=False)
    head[:] = 2 * left[:, :4] * strengths[:4] @ right[:4]
    source = save_model(model, tmp_path / "source")
    options = {"calibration_tokens": 2048, "listener": listener}
    options |= {"bits": 8, "layers": {"layers.1.mlp.down_proj": 3}}
    together = mlxq.convert(source, tmp_path / "together", method=method, **options)
    monkeypatch.setattr("mlxq.sensitivity.fisher._MOST_LEFT", 0)
    apart = mlxq.convert(source, tmp_path / "apart", method=method, **options)
    assert stock_error(together, source) < 0.75 * stock_error(apart, source)


def test_best_solves_a_model_without_gradients_row_by_row(source, tmp_path, listener, monkeypatch):
    def refuse(*_):
        raise NoGradients("No derivative.")

    monkeypatch.setattr("mlxq.sensitivity.probe.Probe.backward", refuse)
    options = {"calibration_tokens": 1024, "listener": listener}
    plain, best = (
        mlxq.convert(source, tmp_path / m, method=m, **options) for m in ("imatrix", "best")
    )
    assert stock_error(best, source) < stock_error(plain, source)
    assert listener.warnings[1].endswith("No derivative.")


def test_a_dry_run_gives_the_time_of_a_slow_method(cli, source):
    assert "min on this machine" in cli("convert", source, "--method", "best", "--dry-run").out


@pytest.mark.parametrize(("experts", "filling"), [(2, 128), (16, 1024)])
def test_the_text_follows_the_width_and_the_experts(tmp_path, experts, filling):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_experts_per_tok": 2}
    folder = random_folder(tmp_path / "model", "mixtral", num_local_experts=experts, **sizes)
    streamed = StreamedNetwork(open_model(str(folder), SourceOptions(), Quiet()).network)
    assert streamed.wiring.filling == filling
    assert [GPTQ.tokens_for(n) for n in (filling, 12288, 10**6)] == [16384, 24576, 49152]


def test_feedback_also_sees_long_windows(tmp_path, listener, monkeypatch):
    shapes, own = set(), StreamedNetwork.forward

    def forward(self, tokens, *arguments, **keywords):
        shapes.add(tokens.shape)
        return own(self, tokens, *arguments, **keywords)

    monkeypatch.setattr(StreamedNetwork, "forward", forward)
    source = random_folder(tmp_path / "model", num_hidden_layers=1, max_position_embeddings=1024)
    mlxq.convert(
        source, tmp_path / "out", method="gptq", calibration_tokens=6144, listener=listener
    )
    assert {(8, 256), (2, 1024)} <= shapes
    assert max(length for _, length in shapes) == 1024


@pytest.mark.parametrize(
    ("kind", "fused"), [("qwen3_moe", True), ("gemma2", False), ("deepseek_v3", False)]
)
def test_attention_that_is_written_out_is_noticed(tmp_path, kind, fused):
    model = open_model(str(save_model(tiny_model(kind), tmp_path / "m")), SourceOptions(), Quiet())
    assert StreamedNetwork(model.network).wiring.fuses_attention == fused
