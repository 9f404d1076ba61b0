"""--mode: MLX's small floats."""

import mlx.core as mx
import numpy as np
import pytest
from converted import layers
from mlx_lm import convert as stock_convert
from stock_mlx_lm import distance, stock_error, stock_logits
from tiny_transformers import TOKENS, save_model, tiny_model, torch_logits

import mlxq
from mlxq.errors import MlxqError
from mlxq.quantize.formats import FLOAT_FORMATS
from mlxq.quantize.imatrix import search


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_model(tiny_model("llama"), tmp_path_factory.mktemp("modes") / "src")


@pytest.mark.parametrize("size", [0, 1e-30, 1e-4, 0.05, 100, 1e4])
@pytest.mark.parametrize("format_", FLOAT_FORMATS.values(), ids=FLOAT_FORMATS)
def test_mlx_reads_the_searched_weights_and_its_own_are_no_better(format_, size):
    weight = np.random.default_rng(0).normal(0, size, (70, 128)).astype(np.float32)
    found = search(weight, None, format_, "float16")
    parts = map(mx.array, format_.parts_of(format_.table(found), mx.float16))
    np.testing.assert_array_equal(
        mx.dequantize(*parts, mode=format_.mode, dtype=mx.float32), found.dense()
    )
    plain = mx.dequantize(
        *mx.quantize(mx.array(weight), mode=format_.mode), mode=format_.mode, dtype=mx.float32
    )
    assert np.linalg.norm(found.dense() - weight) <= np.linalg.norm(plain - weight) * 1.0001


@pytest.mark.parametrize("mode", FLOAT_FORMATS)
def test_each_method_betters_the_last_at_mlx_lms_size(mode, source, tmp_path):
    stock_convert(str(source), str(tmp_path / "stock"), quantize=True, q_mode=mode, dtype="float16")
    folders = [
        mlxq.convert(source, tmp_path / method, mode=mode, method=method, calibration_tokens=tokens)
        for method, tokens in (("rtn", None), ("imatrix", None), ("gptq", 4096))
    ]
    plain, searched, corrected = (stock_error(folder, source) for folder in folders)
    assert plain == pytest.approx(stock_error(tmp_path / "stock", source), rel=0.01)
    assert corrected < 0.95 * searched < plain
    sizes = [
        (folder / "model.safetensors").stat().st_size for folder in (folders[2], tmp_path / "stock")
    ]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.005)


def test_mxfp4_takes_error_feedback_unless_told_otherwise(cli, source):
    assert "gptq on" in cli("convert", source, "--mode", "MXFP4", "--dry-run").out
    assert "ldlq on" in cli("convert", source, "--mode", "nvfp4", "--dry-run").out


def test_the_other_commands_take_a_mixture_of_modes(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = save_model(tiny_model("qwen3_moe"), tmp_path / "src")
    result = cli(
        "convert", source, "--q-mode", "NVFP4", "--layer", "lm_head=6", "--calibration-tokens", 256
    )
    assert "nvfp4 and affine" in result.out
    found = layers(out := tmp_path / "src-nvfp4")
    assert found["model.layers.0.mlp.switch_mlp.up_proj"]["mode"] == "nvfp4"
    assert (found["lm_head"]["mode"], found["lm_head"]["bits"]) == ("affine", 6)
    assert distance(stock_logits(out, TOKENS), torch_logits(tiny_model("qwen3_moe"))) < 0.3
    assert cli("generate", out, "-p", "a", "-m", 2).status == 0
    (out / "mlxq-report.json").unlink()
    assert "nvfp4 and affine" in cli("report", out, "--source", source).out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"mode": "fp4"}, "must be affine, mxfp4, nvfp4 or mxfp8"),
        ({"mode": "nvfp4", "group_size": 64}, "4 bits in groups of 16"),
        ({"mode": "mxfp8", "bits": 4}, "8 bits in groups of 32"),
        ({"mode": "mxfp4", "bpw": 4}, "cannot go with --bpw"),
    ],
)
def test_a_mode_fixes_the_bits_and_groups(flags, words, source, tmp_path):
    with pytest.raises(MlxqError, match=words):
        mlxq.convert(source, tmp_path / "out", **flags)
