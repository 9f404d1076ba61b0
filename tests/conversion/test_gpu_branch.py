"""What a GPU would run. Where there is none, it runs on MLX's own CPU ops."""

import json
import sys

import mlx.core as mx
import numpy as np
import pytest
from converted import layers
from format_fixtures import uncompiled  # noqa: F401
from hybrid_folders import hybrid_folder

import mlxq
import mlxq.api
from mlxq import device
from mlxq.cpu import matmul
from mlxq.quantize.formats import WeightFormat


def use(patch, gpu):
    for name, module in list(sys.modules.items()):
        if name.startswith("mlxq.") and "on_cpu" in vars(module):
            patch.setattr(module, "on_cpu", lambda: not gpu)
    if gpu:
        patch.setattr(matmul, "matmul", None)  # NumPy's products


WIDE = {"intermediate_size": 512}  # so that the solver's products are worth a GPU, as a user's are


@pytest.mark.parametrize(
    ("kind", "sizes", "flags"),
    [
        ("llama", WIDE | {"num_hidden_layers": 1}, ("--method", "gptq", "--uniform")),
        ("gemma4_text", {}, ("--uniform",)),
        ("deepseek_v3", {}, ("--method", "gptq", "--uniform")),
        ("qwen3_5_moe", {}, ("--bpw", 6)),
    ],
)
def test_it_converts_and_scores_as_numpy_does(kind, sizes, flags, cli, tmp_path, monkeypatch):
    source, kls = hybrid_folder(tmp_path / "source", kind, **sizes), {}
    for gpu in (False, True):
        with monkeypatch.context() as patch:
            use(patch, gpu)
            out = tmp_path / str(gpu)
            result = cli("convert", source, "-o", out, "--calibration-tokens", 512, *flags)
            assert result.status == 0, result.err
            assert "left out" not in result.err
            scored = cli("eval", tmp_path / "False", "--source", source, "--windows", 2, "--json")
            (kls[gpu],) = json.loads(scored.out)["results"]
    for field in ("kl", "kl_median", "perplexity", "top1"):
        assert kls[True][field] == pytest.approx(kls[False][field], rel=0.01)
    # A last bit can turn a code, and feedback then turns others. The errors' sizes stay.
    ours, theirs = (layers(tmp_path / str(gpu)).values() for gpu in (True, False))
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if a["output_error"]]
    alike = [
        (a, b) for a, b in pairs if all(a[k] == b[k] for k in ("bits", "group_size", "method"))
    ]
    assert len(alike) > 0.85 * len(pairs)
    for field in ("output_error", "weight_error"):
        assert np.median([abs(a[field] / b[field] - 1) for a, b in alike]) < 0.04


@pytest.mark.parametrize("flags", [(), ("--bpw", 5)])
def test_a_kernel_that_metal_lacks_costs_only_the_gradients(cli, source, out, monkeypatch, flags):
    def refuse(*_):
        assert mx.config.get("MLX_SDPA_VJP_FALLBACK", 0) == 1
        raise RuntimeError("NYI: attention sinks")

    monkeypatch.setattr(mx, "vjp", refuse)
    result = cli("convert", source, "-o", out, "--calibration-tokens", 256, *flags)
    assert (result.status, "Quality  nearly lossless" in result.out) == (0, True)
    assert "shares of the KL are left out" in result.err and "NYI" in result.err


def test_no_product_is_long_or_rounded_to_tf32(source, out, monkeypatch):
    seen, multiply = [], mx.array.__matmul__

    def watched(a, b):
        seen.append((2 * a.size * b.shape[-1], mx.config.get("MLX_ENABLE_TF32", 1)))
        return multiply(a, b)

    use(monkeypatch, gpu=True)
    monkeypatch.setattr(device, "LONGEST_PRODUCT", 2**22)
    monkeypatch.setattr(mx.array, "__matmul__", watched)
    with mx.config.scoped_update(MLX_ENABLE_TF32=1):
        mlxq.convert(source, out, method="gptq", calibration_tokens=512)
        assert mx.config.get("MLX_ENABLE_TF32", 0) == 1
    sizes, tf32 = zip(*seen, strict=True)
    assert 2**21 < max(sizes) <= 2**22
    assert set(tf32) == {0}


@pytest.mark.parametrize("shape", [(300, 200, 5), (5, 200, 3000), (1, 40000, 1)])
def test_products_of_views(shape, monkeypatch):
    use(monkeypatch, gpu=True)
    monkeypatch.setattr(device, "WORTH_A_GPU", 0)
    monkeypatch.setattr(device, "LONGEST_PRODUCT", 2**22)
    m, k, n = shape
    a, b = (
        np.random.default_rng(0).normal(size=s).astype(np.float32) for s in [(k, m + 3), (k, 2 * n)]
    )
    a, b = a[:, 3:].T, b[:, ::2]
    np.testing.assert_allclose(device.product(a, b), a @ b, rtol=1e-3, atol=1e-3)


def test_memory_is_judged_by_the_gpus_own_limits(source, out, listener, monkeypatch):
    limits = {"max_recommended_working_set_size": 10**8, "max_buffer_length": 10**5}
    monkeypatch.setattr(mx, "device_info", lambda: limits)
    mlxq.convert(source, out, calibration_tokens=256, listener=listener)
    assert "MLX can use 100.0 MB" in listener.warnings[0]
    assert "largest array is 100.0 kB" in listener.warnings[1]


def test_an_array_that_fails_to_evaluate_stops_the_conversion(cli, source, out, monkeypatch):
    def failing(format_, weight, encode=WeightFormat.encode):
        # MLX finds only on evaluation that this cannot be computed, as it does a lack of memory.
        bad = mx.linalg.inv(mx.zeros((2, 2)), stream=mx.cpu).sum().astype(weight.dtype)
        return encode(format_, weight + bad)

    monkeypatch.setattr(WeightFormat, "encode", failing)
    result = cli("convert", source, "-o", out, "--method", "rtn")
    assert (result.status, result.out) == (1, "")
    assert result.err.startswith("error: MLX failed")
    assert list(out.parent.iterdir()) == [source]
