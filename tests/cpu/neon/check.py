"""Holds the NEON kernels to MLX's ops, from a machine that has to emulate them.

python tests/cpu/neon/check.py qemu-aarch64 DRIVER
"""

import itertools
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.gated_delta import gated_delta_ops

from mlxq.arrays import FLOAT_TYPES, view

FP4 = [(3, "mxfp4", 32), (4, "nvfp4", 16)]  # with their codes in `enum float_type`


def check(kernel, sizes, arrays, expected):
    command = [*sys.argv[1:], kernel, *map(str, (expected.size, *sizes))]
    data = b"".join(view(array).tobytes() for array in arrays)
    result = subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True).stdout
    wanted = np.array(expected).ravel()
    error = np.abs(np.frombuffer(result, np.float32) - wanted).max() / np.abs(wanted).max()
    if not error < 1e-4:
        sys.exit(f"NEON {kernel} {sizes} is off by {error:.1e}")


def normal(*shape):
    return mx.random.normal(shape)


def products():
    packings = itertools.product((2, 3, 4, 5, 6, 8), (32, 64, 128), enumerate(FLOAT_TYPES))
    for tokens, (bits, group, (code, dtype)) in zip(itertools.cycle(range(1, 12)), packings):
        x, words = normal(tokens, 256), mx.quantize(normal(37, 256), group, bits)[0]
        grid = (normal(2, 37, 256 // group) / mx.array([2**bits, 1])[:, None, None]).astype(dtype)
        expected = mx.quantized_matmul(x, words, *grid.astype(mx.float32), True, group, bits)
        yield "multiply", (tokens, 37, 256, bits, group, code), [x, words, grid], expected
    for tokens, (code, mode, group) in itertools.product((1, 3, 11), FP4):
        x, packed = normal(tokens, 96), mx.quantize(normal(37, 96) / 30, mode=mode)
        expected = x @ mx.dequantize(*packed, mode=mode, dtype=mx.float32).T
        yield "multiply", (tokens, 37, 96, 4, group, code), [x, *packed], expected
    for tokens, (code, dtype) in itertools.product(range(1, 8), enumerate(FLOAT_TYPES)):
        x, weight = normal(tokens, 75), normal(35, 75).astype(dtype)
        yield "multiply", (tokens, 35, 75, 0, 0, code), [x, weight], x @ weight.T


def float_ops():
    q, k, v = normal(1, 3, 37, 20), normal(1, 1, 37, 20), normal(1, 1, 37, 20)
    attended = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.25, mask="causal")
    yield "attention", (3, 37, 20), [q, k, v], attended
    (q, k, g), v, state = normal(3, 1, 1, 1, 22), normal(1, 1, 1, 5), normal(1, 1, 5, 22)
    recalled = gated_delta_ops(q, k, v, g, mx.full((1, 1, 1), 0.5), state)[0]
    yield "delta", [22], [q, k, g, v, state], recalled
    for bits in (3, 4, 8):
        x = normal(9, 64)
        yield "round", [bits], [x], mx.dequantize(*mx.quantize(x, 64, bits), 64, bits)
    x = normal(1, 1, 70) * 3 + 1
    yield "norm", [0], [x], mx.fast.rms_norm(x, None, 1e-5)
    yield "norm", [1], [x], mx.fast.layer_norm(x, None, None, 1e-5)
    activations = nn.silu, nn.gelu, nn.gelu_approx, mx.sigmoid, mx.tanh, mx.exp, nn.softplus
    for kind, function in enumerate(activations):
        yield "activate", [kind], [x], function(x)
    combinations = mx.add, mx.subtract, mx.multiply, mx.divide, mx.minimum, mx.maximum
    for (kind, function), y in itertools.product(enumerate(combinations), (normal(70), normal(1))):
        yield "combine", [kind, int(y.size > 1)], [x, y], function(x, y)
    angles = 9 * 100 ** (-mx.arange(35) / 35)
    for traditional in (False, True):
        turned = mx.fast.rope(x, 70, traditional=traditional, base=100, scale=1, offset=9)
        yield "rope", [int(traditional)], [x, mx.cos(angles), mx.sin(angles)], turned


if __name__ == "__main__":
    mx.random.seed(0)
    mx.disable_compile()
    cases = [*products(), *float_ops()]
    for case in cases:
        check(*case)
    print(f"NEON agrees with MLX in {len(cases)} cases")
