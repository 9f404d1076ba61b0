import numpy as np
import pytest
from solver_inputs import HARD_INPUTS, normal

from mlxq.conversion.calibration.statistics import Activations, MomentStatistics, Observed
from mlxq.files.scratch import Scratch
from mlxq.quantize import fallback_loops, native
from mlxq.quantize.error_feedback import quantize_with_feedback
from mlxq.quantize.formats import WeightFormat
from mlxq.quantize.gptq import Candidate, fit_matrices, sample_rows
from mlxq.quantize.hessian import Hessian, panels
from mlxq.quantize.imatrix import search
from mlxq.quantize.packing import BITS

COLUMNS = 192
FOUR_BITS = WeightFormat(4, 64)


WEIGHT = normal(0, 70, COLUMNS)


def tokens(count, seed):
    """Inputs whose channels are correlated, as a real layer's are."""
    mixing = normal(1, COLUMNS, COLUMNS) / np.arange(1, COLUMNS + 1, dtype=np.float32)[:, None]
    return normal(seed, count, COLUMNS) @ mixing


def solve(clean, actual=None, target=None, weight_format=FOUR_BITS):
    """The weight by gptq, or by imatrix where that falls back; and the weight by imatrix."""
    actual = clean if actual is None else actual
    stream = None if target is None else np.zeros_like(target)
    with Scratch() as scratch:
        statistics = MomentStatistics(Observed(1, COLUMNS, False, 1, 1), scratch)
        statistics.add(
            Activations(clean, None, stream, target), Activations(actual, None, stream), 7 / 8
        )
        candidate = Candidate(len(WEIGHT), WEIGHT[sample_rows(len(WEIGHT))], weight_format)
        ((_, fit),) = fit_matrices([candidate], (seen := statistics[0]).fit_inputs, "float16")
    plain = search(WEIGHT, seen.importance, weight_format, "float16").dense()
    if fit is None:
        return plain, plain
    return fit.quantize(fit.target(WEIGHT, slice(None)), weight_format, "float16").dense(), plain


def loss(dense, x, wanted=None):
    return np.square(x @ dense.T - (x @ WEIGHT.T if wanted is None else wanted)).sum()


@pytest.mark.parametrize("bits", BITS)
def test_feedback_beats_imatrix_on_unseen_inputs(bits):
    ours, plain = solve(tokens(2000, 2), weight_format=WeightFormat(bits, 64))
    assert loss(ours, tokens(500, 3)) < 0.3 * loss(plain, tokens(500, 3))


@pytest.mark.parametrize("given_target", [False, True])
def test_a_layer_is_aimed_at_the_clean_output(given_target):
    clean, unseen = tokens(2000, 2), tokens(500, 3)
    ours, plain = solve(clean, 0.8 * clean, clean @ WEIGHT.T if given_target else None)
    wanted = unseen @ WEIGHT.T
    assert loss(ours, 0.8 * unseen, wanted) < 0.1 * loss(plain, 0.8 * unseen, wanted)


@pytest.mark.parametrize("count", [2, 256, 2000])
@pytest.mark.parametrize("kind", HARD_INPUTS)
def test_hard_inputs_are_no_worse_than_under_imatrix(kind, count):
    ours, plain = solve(HARD_INPUTS[kind](tokens(count, 2)))
    unseen = HARD_INPUTS[kind](tokens(500, 3)).astype(np.float64)
    assert loss(ours, unseen) <= 1.02 * loss(plain, unseen)


def test_sweeps_lower_the_loss():
    x = tokens(2000, 2)
    hessian = Hessian.of(x.T @ x, np.ones(COLUMNS, np.float32))
    none, two = (quantize_with_feedback(WEIGHT, hessian, FOUR_BITS, "float16", n) for n in (0, 2))
    assert loss(two.dense(), x) < loss(none.dense(), x)


@pytest.mark.skipif(not native.IS_NATIVE, reason="the C module is not built")
def test_c_loses_as_little_as_its_twin(monkeypatch):
    x = tokens(2000, 2)
    in_c, _ = solve(x)
    monkeypatch.setattr(native, "loops", fallback_loops)
    in_numpy, _ = solve(x)
    assert loss(in_c, x) == pytest.approx(loss(in_numpy, x), rel=0.03)
    assert (in_c == in_numpy).mean() > 0.8


def test_a_hessian_of_several_panels_solves_as_numpy_does():
    x, right, added = normal(0, 2000, 1216), normal(1, 1216, 5), np.full(1216, 30, np.float32)
    x *= np.exp(normal(2, 1216))
    exact = np.linalg.solve((x.T @ x + np.diag(added)).astype(np.float64), right)
    np.testing.assert_allclose(Hessian.of(x.T @ x, added).solve(right), exact, atol=1e-5)


def test_panels_do_not_change_what_feedback_finds(monkeypatch):
    x, weight = normal(0, 3000, 1216) @ normal(1, 1216, 1216), normal(2, 64, 1216)
    hessian = Hessian.of(x.T @ x, np.full(1216, 1e4, np.float32))
    in_panels = quantize_with_feedback(weight, hessian, FOUR_BITS, "float16", 2).dense()
    monkeypatch.setattr(panels, "__defaults__", (2048,))
    at_once = quantize_with_feedback(weight, hessian, FOUR_BITS, "float16", 2).dense()
    ours, theirs = (np.square(x @ (dense - weight).T).sum() for dense in (in_panels, at_once))
    assert ours == pytest.approx(theirs, rel=0.02)
    assert (in_panels == at_once).all(axis=1).mean() > 0.5
