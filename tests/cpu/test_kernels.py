"""The packed kernels against MLX's own ops, and the checks that stand between Python and C."""

from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.switch_layers import SwitchLinear

from mlxq.arrays import view
from mlxq.cpu import _kernels, matmul
from mlxq.cpu.tiled_layers import TiledLayer, swap_layers
from mlxq.cpu.tiles import Arena, tile
from mlxq.quantize.formats import WeightFormat

every_packing = pytest.mark.parametrize(
    ("bits", "group_size"), [(b, g) for b in (2, 3, 4, 5, 6, 8) for g in (32, 64, 128)]
)


def normal(*shape, seed=0):
    return mx.array(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32))


def random_packed(shape, bits, group_size, dtype=mx.float32):
    """Every code occurs, and half of the scales are negative."""
    *rows, columns = shape
    words = np.random.default_rng(bits).integers(2**32, size=(*rows, columns * bits // 32))
    scales, biases = (normal(*rows, columns // group_size, seed=seed) for seed in (1, 2))
    return mx.array(words.astype(np.uint32)), (scales / 2**bits).astype(dtype), biases.astype(dtype)


def holding(layer, stored):
    layer.weight, layer.scales, layer.biases = stored
    return layer


def swapped(layer):
    swap_layers(layer)
    assert isinstance(layer, TiledLayer)
    return layer


def widened(stored):
    return stored[0], stored[1].astype(mx.float32), stored[2].astype(mx.float32)


def assert_close(ours, theirs, tolerance=1e-4):
    assert ours.shape == theirs.shape
    assert np.abs(np.array(ours) - np.array(theirs)).max() < tolerance * np.abs(theirs).max()


@every_packing
@pytest.mark.parametrize(("rows", "dtype"), [(1, mx.float32), (37, mx.float16), (49, mx.bfloat16)])
def test_a_product_agrees_with_mlx(native, bits, group_size, rows, dtype):
    stored, x = random_packed((rows, 384), bits, group_size, dtype), normal(19, 384)
    expected = mx.quantized_matmul(x, *widened(stored), group_size=group_size, bits=bits)
    layer = swapped(holding(nn.QuantizedLinear(384, rows, False, group_size, bits), stored))
    together = layer(x)
    assert_close(together, expected)
    for count in range(1, 9):
        np.testing.assert_array_equal(layer(x[:count]), together[:count])


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="only Linux lists the features")
def test_the_best_instruction_set_comes_first():
    features = Path("/proc/cpuinfo").read_text().split()
    names = {"avx512_vnni": "AVX-512 VNNI", "avx2": "AVX2"}
    expected = [name for feature, name in names.items() if feature in features]
    assert [name for name in _kernels.instruction_sets() if "AVX" in name] == expected


def random_fp4(shape, mode):
    """Every code occurs, and in nvfp4 subnormal and negative scales do."""
    *rows, columns = shape
    random, group_size = np.random.default_rng(0), {"mxfp4": 32, "nvfp4": 16}[mode]
    words = random.integers(2**32, size=(*rows, columns // 8), dtype=np.uint32)
    choices = np.r_[120:126] if mode == "mxfp4" else np.r_[0:30, 128:158]
    scales = random.choice(choices, (*rows, columns // group_size)).astype(np.uint8)
    stored = mx.array(words), mx.array(scales), None
    return stored, mx.dequantize(*stored, mode=mode, dtype=mx.float32)


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4"])
def test_four_bit_floats_agree_with_mlx(native, mode):
    (stored, dense), x = random_fp4((37, 160), mode), normal(19, 160)
    layer = swapped(holding(nn.QuantizedEmbedding(37, 160, mode=mode), stored))
    together = layer.as_linear(x)
    assert_close(together, x @ dense.T)
    for count in range(1, 9):
        np.testing.assert_array_equal(layer.as_linear(x[:count]), together[:count])
    np.testing.assert_array_equal(layer(mx.array([36, 0, 16])), dense[mx.array([36, 0, 16])])
    assert mx.array_equal(layer.weight, stored[0]) and mx.array_equal(layer.scales, stored[1])


@pytest.mark.parametrize(("mode", "scaled"), [("mxfp4", False), ("nvfp4", False), ("nvfp4", True)])
def test_experts_in_four_bit_floats(native, mode, scaled):
    layer = SwitchLinear(64, 19, 5)
    layer.weight, layer.bias = normal(5, 19, 64) * normal(5, 1, 1), normal(5, 19)
    packed = layer.to_quantized({"mxfp4": 32, "nvfp4": 16}[mode], 4, mode, scaled)
    scales = list(packed.global_scale) if scaled else [None] * 5
    parts = zip(packed.weight, packed.scales, scales, strict=True)
    options = {"mode": mode, "dtype": mx.float32}
    layer.weight = mx.stack([mx.dequantize(w, s, global_scale=g, **options) for w, s, g in parts])
    x, indices = normal(2, 17, 1, 1, 64), mx.argsort(normal(2, 17, 5))[..., :2]
    assert_close(swapped(packed)(x, indices), layer(x, indices))


def test_more_tokens_than_stay_in_the_cache(native):
    stored, x = random_packed((5, 16384), 4, 64), normal(35, 16384)
    layer = swapped(holding(nn.QuantizedLinear(16384, 5, False), stored))
    assert_close(layer(x), x @ mx.dequantize(*stored).T)


def test_the_largest_sums_do_not_overflow(native):
    stored = mx.full((3, 32), 2**32 - 1, mx.uint32), mx.ones((3, 1)), mx.zeros((3, 1))
    layer = swapped(holding(nn.QuantizedLinear(128, 3, False, 128, 8), stored))
    assert_close(layer(mx.array([[2.0] * 128, [-2.0] * 128])), np.outer([2, -2], [255 * 128] * 3))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_zeros_give_zeros_and_a_bad_input_is_not_hidden(native, value):
    layer = swapped(holding(nn.QuantizedLinear(64, 5, False), random_packed((5, 64), 4, 64)))
    x = np.zeros((2, 64), np.float32)
    x[1, 9] = value
    result = np.array(layer(mx.array(x)))
    assert not result[0].any()
    assert not np.isfinite(result[1]).any()


@every_packing
def test_an_embedding_agrees_with_mlx_and_gives_its_arrays_back(native, bits, group_size):
    stored = random_packed((21, 256), bits, group_size, mx.bfloat16)
    layer = swapped(holding(nn.QuantizedEmbedding(21, 256, group_size, bits), stored))
    indices = mx.array([[20, 0, 7], [7, 16, 15]])
    dense = mx.dequantize(*widened(stored), group_size=group_size, bits=bits)
    assert_close(layer(indices), dense[indices], 1e-6)
    for name, array in zip(("weight", "scales", "biases"), stored, strict=True):
        assert layer[name].dtype == array.dtype
        assert mx.array_equal(layer[name], array)
    assert type(layer) is nn.QuantizedEmbedding


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_float_layers(native, dtype):
    layer = nn.Linear(75, 35)
    layer.set_dtype(dtype)
    x = normal(2, 11, 75)
    expected = layer(x)
    assert_close(swapped(layer)(x), expected, 1e-6)
    layer.weight = mx.zeros((35, 75))  # a new weight must replace the tiles
    assert_close(layer(x), mx.broadcast_to(layer.bias.astype(mx.float32), expected.shape))


@pytest.mark.parametrize("bits", [None, 3])
def test_experts(native, bits):
    layer = SwitchLinear(64, 19, 5)
    layer.bias = normal(5, 19)
    layer = layer.to_quantized(32, bits) if bits else layer
    x, indices = normal(2, 7, 1, 1, 64), mx.argsort(normal(2, 7, 5))[..., :2]
    expected = layer(x, indices)
    assert_close(swapped(layer)(x, indices), expected)
    assert layer.num_experts == 5
    assert isinstance(layer, TiledLayer)
    assert layer.input_dims == 64  # read from the stored arrays, which brings the stock layer back
    assert_close(layer(x, indices), expected, 1e-6)


@every_packing
@pytest.mark.parametrize("transpose", [True, False])
def test_a_product_outside_tiles_agrees_with_mlx(kernels, monkeypatch, bits, group_size, transpose):
    monkeypatch.setattr(matmul, "_UNPACKED_AT_ONCE", 2000)
    stored = [array[..., :9, :] for array in random_packed((2, 1, 12, 128), bits, group_size)]
    x = normal(2, 3, 5, 128 if transpose else 9)
    options = {"transpose": transpose, "group_size": group_size, "bits": bits}
    expected = mx.quantized_matmul(x, *stored, **options)
    assert_close(matmul.quantized_matmul(x, *stored, **options), expected, 1e-5)


@every_packing
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_plain_rounding_gives_the_very_arrays_of_mx_quantize(native, bits, group_size, dtype):
    x = np.array(normal(40, 256)) * np.logspace(-12, 3, 40)[:, None]
    ties = np.rint(x[-8] * 4) / 2
    rows = [x, x + 3 * abs(x).max(axis=1, keepdims=True), -abs(x), x * 0, x * 0 + x[:, :1]]
    weight = mx.array(np.stack([*rows, np.sign(x), x * 0 + ties]), mx.float32).astype(dtype)
    ours = WeightFormat(bits, group_size).encode(weight)
    for part, theirs in zip(ours, mx.quantize(weight, group_size, bits), strict=True):
        np.testing.assert_array_equal(view(part), view(theirs), strict=True)


def test_layers_that_the_kernels_cannot_take_are_left_to_mlx():
    words, scales, biases = random_packed((4, 128), 4, 64)
    layers = [
        nn.QuantizedLinear(64, 4, group_size=32, bits=8, mode="mxfp8"),
        nn.QuantizedLinear(48, 4, group_size=16, mode="nvfp4"),
        holding(nn.QuantizedLinear(128, 4), (words, scales[:, :1], biases[:, :1])),
        holding(nn.QuantizedLinear(128, 4), (words, scales, biases.astype(mx.float16))),
        holding(nn.QuantizedLinear(128, 3), (words, scales, biases)),
    ]
    swap_layers(nn.Sequential(*layers))
    assert {type(layer) for layer in layers} == {nn.QuantizedLinear}


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def matrix(rows=32, columns=32):
    stored = [view(array) for array in random_packed((rows, columns), 4, 32)]
    return tile(stored, 4, 32, "affine", Arena())


def multiply(x=(2, 32), out=(2, 32), dtype=np.float32, **changes):
    _kernels.multiply(matrix()._replace(**changes), zeros(*x, dtype=dtype), zeros(*out))


def multiply_experts(sources=(0, 1, 1), chosen=(1, 0, 1), out=(3, 16), **changes):
    stack = matrix()._replace(**{"experts": 2, "rows": 16} | changes)
    _kernels.multiply(stack, zeros(2, 32), zeros(*out), (np.array(sources), np.array(chosen)))


def delta_rule(**changes):
    shapes = {"q": (1, 2, 3, 8), "k": (1, 2, 3, 8), "v": (1, 4, 3, 5), "g": (1, 4, 3, 8)}
    shapes |= {"beta": (1, 4, 3, 1), "before": (1, 4, 5, 8), "after": (1, 4, 5, 8)}
    _kernels.delta_rule(*(zeros(*s) for s in (shapes | {"out": (1, 4, 3, 5)} | changes).values()))


def attend(keys=(1, 2, 5, 8), values=(1, 2, 5, 8), mask=(1, 4, 3, 5), sinks=4, out=(1, 4, 3, 8)):
    arrays = zeros(1, 4, 3, 8), zeros(*keys), zeros(*values)
    _kernels.attention(*arrays, 1.0, True, zeros(*mask), zeros(sinks), zeros(*out))


def rope(turns=(1, 1, 3, 8), out=(1, 2, 3, 8)):
    _kernels.rope(zeros(1, 2, 3, 8), zeros(*turns), False, zeros(*out))


def norm(weight=8, out=16, step=1):
    _kernels.norm(zeros(2, 8 * step)[:, ::step], zeros(weight), None, 1e-5, False, zeros(out))


def dequantize(words=8, biases=2, bits=4, out=64):
    _kernels.dequantize(zeros(words), zeros(2), zeros(biases), bits, 32, zeros(out))


def round_plainly(weight=64, group=32, words=8, biases=2):
    _kernels.round_plainly(zeros(weight), 4, group, zeros(words), zeros(2), zeros(biases))


def weight_losses(dtype=np.uint16, stored=5, squares=3, outside=5):
    results = zeros(squares, dtype=np.float64), zeros(outside, dtype=np.bool_)
    _kernels.weight_losses(zeros(5, dtype=dtype), zeros(stored), 1, 0, 1, 0, 1, *results)


def untile(row=31, words=4, dtype=np.int64):
    _kernels.untile(matrix(), np.array([row], dtype), (zeros(words), zeros(1), zeros(1)))


FAULTS = {
    multiply: {
        **{"x": (2, 64), "out": (2, 31), "dtype": np.float16, "bias": zeros(31)},
        **{"rows": 33, "columns": -32, "bits": 7, "group_size": 0, "float_type": 3},
    },
    multiply_experts: {
        **{"sources": (0, 2, 1), "chosen": (1, 0, -1), "out": (2, 16)},
        **{"experts": 2**40, "factors": zeros(1), "bias": zeros(16), "float_type": 5},
    },
    delta_rule: {
        **{"q": (1, 2, 2, 8), "k": (1, 2, 3, 7), "v": (1, 3, 3, 5), "g": (1, 4, 3, 1)},
        **{"beta": (1, 2, 3, 1), "before": (1, 4, 8, 5), "after": (1, 4, 4, 8), "out": (4, 3, 5)},
    },
    attend: {
        **{"keys": (1, 3, 5, 8), "values": (1, 2, 4, 8), "mask": (1, 4, 3, 4)},
        **{"sinks": 3, "out": (1, 4, 2, 8)},
    },
    rope: {"turns": (1, 1, 3, 10), "out": (1, 2, 3)},
    norm: {"weight": 7, "out": 0, "step": 2},
    dequantize: {"words": 7, "biases": 1, "bits": 9, "out": 63},
    round_plainly: {"weight": 63, "group": 256, "words": 7, "biases": 1},
    weight_losses: {"dtype": np.uint8, "stored": 4, "squares": 2, "outside": 4},
    untile: {"row": 32, "words": 3, "dtype": np.int32},
}


@pytest.mark.parametrize("call", FAULTS)
def test_an_argument_that_does_not_fit_is_refused(call):
    call()
    for name, value in FAULTS[call].items():
        with pytest.raises(ValueError):
            call(**{name: value})
