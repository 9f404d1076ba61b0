import numpy as np
import pytest
from solver_inputs import HARD_INPUTS, normal

from mlxq.conversion.calibration.statistics import Activations, LowRankStatistics, Observed
from mlxq.files.scratch import Scratch
from mlxq.quantize import fallback_loops, native
from mlxq.quantize.formats import FLOAT_FORMATS, WeightFormat
from mlxq.quantize.imatrix import search
from mlxq.quantize.ldlq import LowRankHessian
from mlxq.quantize.packing import Quantized
from mlxq.quantize.rounding import grids_for

COLUMNS = 384
FOUR_BITS = WeightFormat(4, 64)
FORMATS = [WeightFormat(2, 32), FOUR_BITS, WeightFormat(8, 128), *FLOAT_FORMATS.values()]


WEIGHT = normal(0, 70, COLUMNS)


def tokens(count, seed):
    """Inputs that lie mostly in a few directions."""
    return normal(seed, count, 12) @ normal(1, 12, COLUMNS) + normal(seed + 100, count, COLUMNS)


def solve(x, weight_format=FOUR_BITS, windows=0, batches=1):
    """The weight by ldlq, or by imatrix where that falls back; and the weight by imatrix."""
    with Scratch() as scratch:
        statistics = LowRankStatistics(Observed(1, COLUMNS, False, batches, 1), scratch)
        for batch in np.split(x, batches):
            statistics.add(Activations(batch, windows=windows))
        hessian = (seen := statistics[0]).hessian
    plain = search(WEIGHT, seen.importance, weight_format, "float16").dense()
    return hessian.quantize(WEIGHT, weight_format, "float16").dense() if hessian else plain, plain


def loss(dense, x):
    return np.square(x.astype(np.float64) @ (dense - WEIGHT).T).sum()


@pytest.mark.parametrize("weight_format", FORMATS, ids=str)
def test_it_beats_imatrix_on_unseen_inputs(weight_format):
    ours, plain = solve(tokens(1000, 2), weight_format)
    assert loss(ours, tokens(500, 3)) < 0.5 * loss(plain, tokens(500, 3))


def test_text_in_several_batches_does_as_well():
    whole, parts = (solve(tokens(6000, 2), batches=count)[0] for count in (1, 6))
    assert loss(parts, tokens(500, 3)) == pytest.approx(loss(whole, tokens(500, 3)), rel=0.05)


def test_the_first_token_of_a_window_is_spared():
    x = normal(2, 1024, COLUMNS)
    x[::256] = x[0]
    assert loss(solve(x, windows=4)[0], x[:1]) < 0.2 * loss(solve(x)[0], x[:1])


def test_the_factor_is_the_dense_hessians():
    diagonal, directions = np.exp(normal(0, COLUMNS)), normal(1, COLUMNS, 8)
    factor = LowRankHessian(diagonal, directions, diagonal)._factor(64)
    order = factor.order[::-1]
    dense = (np.diag(diagonal) + directions.astype(np.float64) @ directions.T)[order][:, order]
    lower = np.linalg.cholesky(dense)
    np.testing.assert_allclose(factor.pivots[::-1], lower.diagonal() ** 2, rtol=1e-4)
    unit = (lower / lower.diagonal())[::-1, ::-1]
    np.testing.assert_allclose(factor.spread[:64], unit[:64, :64], atol=1e-4)


@pytest.mark.parametrize("count", [2, 40, 1000])
@pytest.mark.parametrize("kind", HARD_INPUTS)
def test_hard_inputs_are_hardly_worse_than_under_imatrix(kind, count):
    ours, plain = solve(HARD_INPUTS[kind](tokens(count, 2)))
    unseen = HARD_INPUTS[kind](tokens(500, 3))
    assert loss(ours, unseen) <= 1.05 * loss(plain, unseen)


@pytest.mark.skipif(not native.IS_NATIVE, reason="the C module is not built")
@pytest.mark.parametrize("weight_format", FORMATS, ids=str)
def test_c_loses_as_little_as_its_fallback(monkeypatch, weight_format):
    x = tokens(1000, 2)
    in_c, _ = solve(x, weight_format)
    monkeypatch.setattr(native, "loops", fallback_loops)
    in_numpy, _ = solve(x, weight_format)
    assert loss(in_c, x) == pytest.approx(loss(in_numpy, x), rel=0.03)
    assert (in_c == in_numpy).mean() > 0.7


@pytest.mark.skipif(not native.IS_NATIVE, reason="the C module is not built")
def test_c_refuses_a_column_that_is_not_there():
    ones = np.ones(COLUMNS, np.float32)
    factor = LowRankHessian(ones, normal(1, COLUMNS, 8), ones)._factor(64)
    found = Quantized(np.empty_like(WEIGHT), *np.empty((2, 70, 6), np.float32))
    with pytest.raises(ValueError, match="do not match"):
        native.loops.round_groups(
            WEIGHT, factor._replace(order=factor.order + 1), grids_for(FOUR_BITS, "float16"),
            found.codes, found.scales, found.biases, 70, 64,
        )  # fmt: skip
