from functools import partial

import numpy as np
import pytest

from mlxq.files.array_journal import ArrayJournal
from mlxq.quantize.formats import FLOAT_FORMATS, WeightFormat
from mlxq.quantize.search import search
from mlxq.quantize.yaqa import BAND, quantize_across_rows
from mlxq.sensitivity.fisher import Fisher, FisherSums


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def gradients(seed, rows):
    """[windows, tokens, rows], which lie mostly in a few directions."""
    return normal(seed, 4, 256, 6) @ normal(1, 6, rows) + normal(seed + 100, 4, 256, rows) / 2


@pytest.fixture
def fisher_of(tmp_path):
    def summed(*batches):
        sums = FisherSums((), bands=True)
        for name, gradient in batches:
            sums.add(name, gradient)
        (journal := ArrayJournal(tmp_path)).save("block", sums.take().items())
        return Fisher(journal, ["block"])

    return summed


@pytest.mark.parametrize("weight_format", [WeightFormat(3, 64), FLOAT_FORMATS["nvfp4"]], ids=str)
@pytest.mark.parametrize("rows", [200, 600])
def test_rows_make_up_for_each_other_on_unseen_gradients(weight_format, rows, fisher_of):
    weight, unseen = normal(0, rows, 128), gradients(3, rows)
    apart = partial(search, importance=None, weight_format=weight_format, storage="float16")
    fisher = fisher_of(("layer", gradients(2, rows)))
    together = quantize_across_rows(weight, fisher.among("layer", slice(0, rows)), apart)
    ours, plain = (
        np.square(unseen @ (q.dense() - weight)).sum() for q in (together, apart(weight))
    )
    assert ours < 0.4 * plain


@pytest.mark.parametrize("value", [0, np.inf, np.nan])
def test_without_a_usable_gradient_rows_are_solved_apart(value):
    weight = normal(0, 96, 64)
    apart = partial(search, importance=None, weight_format=WeightFormat(4, 64), storage="float16")
    found = quantize_across_rows(weight, np.full((96, 96), value, np.float32), apart)
    assert (found.dense() == apart(weight).dense()).all()


def test_bands_are_summed_over_batches(fisher_of):
    batches = np.sign(normal(0, 2, 1, 50, BAND + 40))  # of one length, so all count alike
    fisher = fisher_of(*(("layer", batch) for batch in batches))
    found = fisher.among("layer", slice(BAND + 8, BAND + 30))
    rows = batches.reshape(100, -1)[:, BAND + 8 : BAND + 30]
    np.testing.assert_allclose(found, rows.T @ rows, atol=1e-3)


def test_the_first_token_counts_as_its_gradient_does(fisher_of):
    even = np.ones((2, 100, 8), np.float32)
    resting = even.copy()
    resting[:, 0] = 101**0.5
    fisher = fisher_of(("keys", even), ("values", resting))
    assert fisher.opening_weight(["keys", "unreached"]) == 1
    assert fisher.opening_weight(["keys", "values"]) == pytest.approx(50.5)
