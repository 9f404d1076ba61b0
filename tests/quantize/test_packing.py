import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxq.cpu.backend import dequantize
from mlxq.quantize.packing import BITS, GROUP_SIZES, group_size_for, pack, unpack
from mlxq.quantize.storage import stored


@given(st.sampled_from(BITS), st.integers(1, 5), st.integers(1, 6), st.integers(0, 2**32 - 1))
def test_packing_round_trips(bits, rows, groups, seed):
    codes = np.random.default_rng(seed).integers(0, 2**bits, (rows, 32 * groups), np.uint8)
    assert np.array_equal(unpack(pack(codes, bits), bits), codes)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("group", GROUP_SIZES)
def test_mlx_reads_what_we_pack(bits, group):
    random = np.random.default_rng(0)
    codes = random.integers(0, 2**bits, (2, 3, 256), np.uint8)
    scales, biases = random.normal(size=(2, 2, 3, 256 // group)).astype(np.float32)
    words = pack(codes, bits)
    theirs = mx.dequantize(*map(mx.array, (words, scales, biases)), group_size=group, bits=bits)
    np.testing.assert_allclose(dequantize(words, scales, biases, bits), theirs, atol=1e-4)


@pytest.mark.parametrize("storage", ["float16", "bfloat16"])
def test_stored_values_round_as_mlx_does(storage):
    values = np.random.default_rng(0).normal(size=4096) * np.logspace(-9, 4, 4096)
    values = values.astype(np.float32)
    theirs = mx.array(values).astype(getattr(mx, storage)).astype(mx.float32)
    assert np.array_equal(stored(values, storage), theirs)


@pytest.mark.parametrize(
    ("width", "wanted", "size"), [(576, 128, 64), (96, 64, 32), (256, 64, 64), (72, 64, None)]
)
def test_a_width_gets_the_largest_group_that_fits(width, wanted, size):
    assert group_size_for(width, wanted) == size
