import numpy as np
import pytest

from mlxq.conversion.evidence import Inputs
from mlxq.quantize import native, twin
from mlxq.quantize.feedback import Hessian, quantize_with_feedback
from mlxq.quantize.gptq import fit_layer
from mlxq.quantize.packing import BITS, Precision
from mlxq.quantize.search import search

COLUMNS = 192
FOUR_BITS = Precision(4, 64)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


WEIGHT = normal(0, 70, COLUMNS)


def tokens(count, seed):
    """Inputs whose channels are correlated, as a real layer's are."""
    mixing = normal(1, COLUMNS, COLUMNS) / np.arange(1, COLUMNS + 1, dtype=np.float32)[:, None]
    return normal(seed, count, COLUMNS) @ mixing


def solve(clean, actual=None, target=None, precision=FOUR_BITS):
    """The weight by gptq, or by imatrix where that falls back; and the weight by imatrix."""
    actual = clean if actual is None else actual
    ones = np.ones(len(clean), np.float32)
    inputs = Inputs(clean, actual, ones, target, fitted=len(clean) * 7 // 8)
    fit = fit_layer(WEIGHT, *inputs.moments(), inputs.importance(), precision, "float16")
    plain = search(WEIGHT, inputs.importance(), precision, "float16").dense()
    return fit.solve(slice(None)).dense() if fit else plain, plain


def loss(dense, x, wanted=None):
    return np.square(x @ dense.T - (x @ WEIGHT.T if wanted is None else wanted)).sum()


@pytest.mark.parametrize("bits", BITS)
def test_feedback_beats_imatrix_on_unseen_inputs(bits):
    ours, plain = solve(tokens(2000, 2), precision=Precision(bits, 64))
    assert loss(ours, tokens(500, 3)) < 0.3 * loss(plain, tokens(500, 3))


@pytest.mark.parametrize("given_target", [False, True])
def test_a_layer_is_aimed_at_the_clean_output(given_target):
    clean, unseen = tokens(2000, 2), tokens(500, 3)
    ours, plain = solve(clean, 0.8 * clean, clean @ WEIGHT.T if given_target else None)
    wanted = unseen @ WEIGHT.T
    assert loss(ours, 0.8 * unseen, wanted) < 0.1 * loss(plain, 0.8 * unseen, wanted)


HARD_INPUTS = {
    "dead channels": lambda x: x * (np.arange(COLUMNS) % 3 > 0).astype(np.float32),
    "repeated channels": lambda x: np.tile(x[:, :8], COLUMNS // 8),
    "a large mean": lambda x: x + 1000,
    "no signal": lambda x: x * 0,
    "huge values": lambda x: x * 1e15,
    "unrelated channels": lambda x: normal(len(x), *x.shape),
}


@pytest.mark.parametrize("count", [2, 256, 2000])
@pytest.mark.parametrize("kind", HARD_INPUTS)
def test_hard_inputs_are_no_worse_than_under_imatrix(kind, count):
    ours, plain = solve(HARD_INPUTS[kind](tokens(count, 2)))
    unseen = HARD_INPUTS[kind](tokens(500, 3)).astype(np.float64)
    assert loss(ours, unseen) <= 1.02 * loss(plain, unseen)


def test_sweeps_lower_the_loss():
    x = tokens(2000, 2)
    hessian = Hessian.of(x.T @ x + np.eye(COLUMNS, dtype=np.float32))
    none, two = (quantize_with_feedback(WEIGHT, hessian, FOUR_BITS, "float16", n) for n in (0, 2))
    assert loss(two.dense(), x) < loss(none.dense(), x)


@pytest.mark.skipif(not native.IS_NATIVE, reason="the C module is not built")
def test_c_loses_as_little_as_its_twin(monkeypatch):
    x = tokens(2000, 2)
    in_c, _ = solve(x)
    monkeypatch.setattr(native, "loops", twin)
    in_numpy, _ = solve(x)
    assert loss(in_c, x) == pytest.approx(loss(in_numpy, x), rel=0.03)
    assert (in_c == in_numpy).mean() > 0.8
