"""Each stand-in against MLX's own op."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import gated_delta, llama, switch_layers

from mlxq import arrays
from mlxq.cpu import backend, fallback_kernels, matmul, ops, recurrent_ops
from mlxq.cpu.fast_ops import fast_ops


def normal(*shape, seed=0):
    return mx.array(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32))


def assert_close(ours, theirs, tolerance=2e-5):
    assert ours is not None, "the stand-in left this call to MLX"
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    ours, theirs = (np.array(x.astype(mx.float32)) for x in (ours, theirs))
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("shape", [(7,), (3, 5, 72), (700, 131)])
@pytest.mark.parametrize("affine", [True, False])
def test_norms(kernels, shape, affine):
    x = normal(*shape) + 3
    weight, bias = (normal(shape[-1], seed=seed) if affine else None for seed in (1, 2))
    assert_close(ops.rms_norm(x, weight, 1e-3), mx.fast.rms_norm(x, weight, 1e-3))
    assert_close(ops.layer_norm(x, weight, bias, 1e-3), mx.fast.layer_norm(x, weight, bias, 1e-3))


@pytest.mark.parametrize("traditional", [True, False])
@pytest.mark.parametrize("dims", [22, 8])
@pytest.mark.parametrize(
    "options",
    [
        {"base": 10000.0, "scale": 1.0, "offset": 0},
        {"base": 500000.0, "scale": 0.25, "offset": 37},
        {"base": 100.0, "scale": 1.0, "offset": mx.array([3, 11])},
        {"base": None, "scale": 1.0, "offset": mx.array(5)},
    ],
)
def test_rope(kernels, traditional, dims, options):
    if options["base"] is None:
        options = {**options, "freqs": mx.array([*range(1, dims // 2), np.inf])}
    for x in (normal(2, 9, 3, 22).swapaxes(1, 2), normal(2, 22, 9).swapaxes(1, 2)):
        assert_close(
            ops.rope(x, dims, traditional=traditional, **options),
            mx.fast.rope(x, dims, traditional=traditional, **options),
        )


@pytest.mark.parametrize(("count", "length"), [(1, 1), (1, 45), (3, 19), (37, 37), (70, 300)])
@pytest.mark.parametrize("mask", [None, "causal", "boolean", "additive", "by key"])
@pytest.mark.parametrize(("kv_heads", "width", "value_width"), [(2, 64, 64), (6, 20, 12)])
def test_attention(kernels, count, length, mask, kv_heads, width, value_width):
    q = normal(2, count, 6, width).swapaxes(1, 2)
    k = normal(2, kv_heads, length + 3, width, seed=1)[:, :, :length]
    v = normal(2, kv_heads, length, value_width, seed=2)
    mask = {
        "boolean": normal(count, length) > 0.5,
        "additive": normal(1, 6, count, length),
        "by key": normal(2, 1, 1, length) > -1,
    }.get(mask, mask)
    for sinks in (None, normal(6)):
        options = {"scale": 0.3, "mask": mask, "sinks": sinks}
        expected = mx.fast.scaled_dot_product_attention(q, k, v, **options)
        assert_close(ops.attention(q, k, v, **options), expected)


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        (fallback_kernels.SILU, nn.silu),
        (fallback_kernels.GELU, nn.gelu),
        (fallback_kernels.GELU_TANH, nn.gelu_approx),
    ],
)
def test_activations(kernels, kind, function):
    x = mx.concatenate([normal(50_001) * 4, mx.array([0, -1e4, 1e4, -90, 90, np.nan])])
    times = normal(x.size, seed=1)
    assert_close(ops.activate(kind, x), function(x), 2e-6)
    assert_close(ops.activate(kind, x, times), function(x) * times, 4e-6)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_a_16_bit_input_keeps_its_type(kernels, dtype):
    x, weight = normal(40, 64).astype(dtype), normal(64).astype(dtype)
    assert_close(ops.rms_norm(x, weight, 1e-5), mx.fast.rms_norm(x, weight, 1e-5), 2e-2)
    wide = weight.astype(mx.float32)
    assert_close(ops.rms_norm(x, wide, 1e-5), mx.fast.rms_norm(x, wide, 1e-5), 2e-2)
    assert_close(matmul.matmul(x, x.T), x @ x.T, 2e-2)


def test_products():
    x, weight, stack = normal(3, 50, 40), normal(30, 40), normal(2, 1, 40, 30)
    assert_close(matmul.matmul(x, stack), x @ stack)
    assert_close(matmul.addmm(weight[:, 0], x, weight.T), mx.addmm(weight[:, 0], x, weight.T))


@pytest.mark.parametrize("tokens", [3, 50])
def test_experts_sorted_and_not(tokens):
    layer = switch_layers.SwitchGLU(16, 24, 5, bias=True)
    x, indices = normal(2, tokens, 16), mx.argsort(normal(2, tokens, 5))[..., :2]
    with fast_ops():
        ours = layer(x, indices)
    assert_close(ours, layer(x, indices))


@pytest.mark.parametrize("decay_shape", [(), (20,)])
@pytest.mark.parametrize("masked", [False, True])
def test_delta_rule(native, decay_shape, masked):
    q, k = normal(2, 2, 9, 2, 20) / 4
    g, beta = mx.sigmoid(normal(2, 9, 6, *decay_shape, seed=1)), mx.sigmoid(normal(2, 9, 6))
    mask = normal(2, 9) > -0.5 if masked else None
    given = q, k, normal(2, 9, 6, 7), g, beta, normal(2, 6, 7, 20), mask
    y, state = recurrent_ops.delta_rule(*given)
    their_y, their_state = gated_delta.gated_delta_ops(*given)
    is_text = mask[..., None, None] if masked else 1
    assert_close(y * is_text, their_y * is_text)
    assert_close(state, their_state)


def test_depthwise_convolution():
    x, weight = normal(2, 7, 12), normal(12, 4, 1)
    expected = mx.conv1d(x, weight, groups=12)
    assert_close(recurrent_ops.depthwise_convolution(x, weight, groups=12), expected)
    assert recurrent_ops.depthwise_convolution(x, weight, padding=1, groups=12) is None
    assert recurrent_ops.depthwise_convolution(x, normal(12, 4, 2), groups=6) is None


@pytest.mark.parametrize("dtype", arrays.FLOAT_TYPES)
def test_weight_losses(kernels, dtype):
    weights = (normal(3003) + 5).astype(dtype)  # so that a zero past the end would be an outlier
    exact, stored = np.array(weights.astype(mx.float32), np.float64), np.array(normal(3003, seed=1))
    squares, outside = np.ones(3), np.zeros(3003, np.bool_)
    backend.kernels.weight_losses(arrays.view(weights), stored, 4, 0.1, 0.3, 2, 7, squares, outside)
    steps = (exact - 0.1) / 0.3
    misses = [exact / 4, (exact - stored) / 4, steps - np.rint(steps)]
    np.testing.assert_allclose(squares, 1 + np.square(misses).sum(axis=1), rtol=1e-5)
    np.testing.assert_array_equal(outside, (exact < 2) | (exact > 7))


@pytest.mark.parametrize("dtype", arrays.FLOAT_TYPES)
@pytest.mark.parametrize("values", [[3, -2, 0.5, -7], [2, 0.5, 9], [-2, -0.5], [1, -np.inf]])
def test_the_ends_of_a_range(dtype, values):
    assert arrays.ends(arrays.view(mx.array(values, dtype))).tolist() == [min(values), max(values)]
    for nan in (np.nan, -np.nan):
        assert np.isnan(arrays.ends(arrays.view(mx.array([*values, nan], dtype)))).any()


def test_what_is_not_handled_goes_to_mlx():
    x = normal(1, 2, 9, 8)
    with fast_ops():
        ours = mx.fast.scaled_dot_product_attention(x, x, x, scale=1.0, window_size=3)
        with pytest.raises(ValueError, match="rms_norm"):
            mx.fast.rms_norm(x, normal(5), 1e-5)
    assert_close(ours, mx.fast.scaled_dot_product_attention(x, x, x, scale=1.0, window_size=3))


def test_patches_last_until_the_outermost_block_ends_even_by_an_error():
    def current():
        return [mx.fast.rope, mx.matmul, nn.gelu, nn.SiLU.__call__, llama.swiglu]

    before = current()
    with pytest.raises(KeyError), fast_ops():
        with fast_ops():
            pass
        assert not any(now is then for now, then in zip(current(), before, strict=True))
        raise KeyError
    assert current() == before
