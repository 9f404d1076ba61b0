import json

import mlx.core as mx
import numpy as np
import pytest
from converted import layers, tensors, weight_bytes
from stock_mlx_lm import stock_error
from tiny_checkpoints import DOWN, EMBED, UP, Q, gpt2, llama, poke, save
from tiny_transformers import save_model, tiny_model

import mlxq
from mlxq.quantize.packing import BITS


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
        for method, text in [("rtn", {}), ("imatrix", {}), ("gptq", {"calibration_tokens": 4096})]
    ]
    assert errors[2] < errors[1] < errors[0] < 6 / 2**bits


@pytest.mark.parametrize("model_type", ["gpt2", "qwen2", "qwen3_moe", "gemma2", "mamba"])
def test_gptq_beats_imatrix_on_other_architectures(model_type, tmp_path, listener):
    source = save_model(tiny_model(model_type), tmp_path / "source")
    options = {"calibration_tokens": 4096, "listener": listener}
    exact = mlxq.convert(source, tmp_path / "exact", quantize=False, dtype="float32")
    plain = mlxq.convert(source, tmp_path / "imatrix", **options)
    fed_back = mlxq.convert(source, tmp_path / "gptq", method="gptq", **options)
    assert stock_error(fed_back, exact) < stock_error(plain, exact)
    fitted = [name for name, layer in layers(fed_back).items() if layer["method"] == "gptq"]
    assert any("switch_mlp" in name for name in fitted) == model_type.endswith("moe")


@pytest.mark.parametrize("text", ["hi", "a" * 3000, "One short sentence, and no more."])
def test_gptq_on_very_little_text_does_no_harm(source, tmp_path, text, listener):
    (file := tmp_path / "text.txt").write_text(text)
    plain, fed_back = (
        mlxq.convert(source, tmp_path / m, method=m, calibration=file, listener=listener)
        for m in ("imatrix", "gptq")
    )
    assert stock_error(fed_back, source) < 1.1 * stock_error(plain, source)


@pytest.mark.parametrize("method", ["imatrix", "gptq"])
def test_the_same_input_gives_the_same_files(source, tmp_path, method):
    first, second = (
        mlxq.convert(source, tmp_path / name, method=method, calibration_tokens=1024)
        for name in "ab"
    )
    assert weight_bytes(first) == weight_bytes(second)


def test_the_report_tells_the_truth_about_each_layer(source, out):
    mlxq.convert(source, out, bits=3)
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
    rules = ["--layer", "*.c_proj=6", "--layer", "h.1.mlp.c_proj=Float"]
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
    plain = mlxq.convert(source, tmp_path / "imatrix", **options)
    assert not listener.warnings
    fed_back = mlxq.convert(source, tmp_path / "gptq", method="gptq", **options)
    assert f"{file} repeats itself" in listener.warnings[0]
    assert stock_error(fed_back, source) < stock_error(plain, source)
