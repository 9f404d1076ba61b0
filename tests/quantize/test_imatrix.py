import threading

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxq.quantize import fallback_loops, native
from mlxq.quantize.formats import WeightFormat
from mlxq.quantize.imatrix import on_every_core, search
from mlxq.quantize.packing import BITS, GROUP_SIZES
from mlxq.quantize.storage import STORAGES, stored

needs_c = pytest.mark.skipif(not native.IS_NATIVE, reason="the C module is not built")


def layer(seed, rows=37, columns=256):
    random = np.random.default_rng(seed)
    weight = random.standard_t(4, (rows, columns)) * 10 ** random.uniform(-3, 1)
    return weight.astype(np.float32), random.lognormal(0, 1.5, columns).astype(np.float32)


def rounded_by_mlx(weight, weight_format, storage):
    group, bits = weight_format.group_size, weight_format.bits
    words, *grid = mx.quantize(mx.array(weight).astype(getattr(mx, storage)), group, bits)
    return np.array(mx.dequantize(words, *(part.astype(mx.float32) for part in grid), group, bits))


def group_losses(weight, dense, importance, group):
    losses = np.square(dense - weight, dtype=np.float64) * importance
    return losses.reshape(len(weight), -1, group).sum(-1)


@given(
    st.integers(0, 2**32 - 1),
    st.sampled_from(BITS),
    st.sampled_from(GROUP_SIZES),
    st.sampled_from(STORAGES),
)
def test_no_group_loses_to_plain_rounding(seed, bits, group, storage):
    weight, importance = layer(seed)
    weight, weight_format = stored(weight, storage), WeightFormat(bits, group)
    found = search(weight, importance, weight_format, storage)
    ours = group_losses(weight, found.dense(), importance, group)
    plain = group_losses(weight, rounded_by_mlx(weight, weight_format, storage), importance, group)
    assert (ours <= plain * 1.001).all()
    assert ours.sum() < 0.9 * plain.sum()
    assert found.codes.max() < 2**bits
    assert all(np.array_equal(stored(g, storage), g) for g in (found.scales, found.biases))


def test_importance_moves_the_error_to_columns_that_matter_less():
    weight, importance = layer(0)
    weighted, even = (
        group_losses(
            weight, search(weight, w, WeightFormat(4, 64), "float16").dense(), importance, 64
        )
        for w in (importance, None)
    )
    assert weighted.sum() < 0.8 * even.sum()


@pytest.mark.parametrize("value", [0.0, 0.5, -3.0, 2.0**-20, 60000.0])
def test_a_constant_group_is_exact(value):
    weight = np.full((3, 64), value, np.float32)
    assert np.array_equal(search(weight, None, WeightFormat(4, 64), "float16").dense(), weight)


@pytest.mark.parametrize("fault", [0.0, np.inf, np.nan])
def test_useless_importance_still_gives_a_close_weight(fault):
    weight, importance = layer(1)
    importance[: 256 if fault == 0 else 70] = fault
    dense = search(weight, importance, WeightFormat(8, 64), "float32").dense()
    assert np.linalg.norm(dense - weight) < 0.2 * np.linalg.norm(weight)


@needs_c
@pytest.mark.parametrize("bits", BITS)
def test_c_loses_as_little_as_its_twin(bits, monkeypatch):
    weight, importance = layer(2)
    in_c = search(weight, importance, WeightFormat(bits, 64), "bfloat16").dense()
    monkeypatch.setattr(native, "loops", fallback_loops)
    in_numpy = search(weight, importance, WeightFormat(bits, 64), "bfloat16").dense()
    ours, theirs = (group_losses(weight, dense, importance, 64) for dense in (in_c, in_numpy))
    assert ours.sum() == pytest.approx(theirs.sum(), rel=0.02)
    assert np.isclose(ours, theirs, rtol=1e-3).mean() > 0.9


@needs_c
def test_c_refuses_arrays_that_do_not_match_their_shape():
    weight, importance = layer(3, rows=4, columns=64)
    outputs = np.empty((4, 64), np.uint8), *np.empty((2, 4, 1), np.float32)
    with pytest.raises(ValueError, match="do not match"):
        native.loops.search_groups(
            weight, importance, np.zeros((1, 2), np.float32), *outputs, 5, 64, 64, 4, 0, 1
        )


@pytest.mark.parametrize("count", [1, 3])
def test_the_threads_are_as_many_as_asked_for_and_are_kept(monkeypatch, count):
    monkeypatch.setenv("OMP_NUM_THREADS", str(count))
    threads, together = set(), threading.Barrier(count, timeout=30)

    def work(rows):
        threads.add(threading.current_thread())
        together.wait()

    for _ in range(2):
        on_every_core(work, 12 * native.ROWS, 2**18)
    assert len(threads) == count
