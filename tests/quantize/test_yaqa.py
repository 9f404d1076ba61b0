from functools import partial

import numpy as np
import pytest

from mlxq.files.array_journal import ArrayJournal
from mlxq.quantize.formats import FLOAT_FORMATS, WeightFormat
from mlxq.quantize.imatrix import search
from mlxq.quantize.yaqa import band_for, loss_left, quantize_across_rows
from mlxq.sensitivity.fisher import Fisher, FisherSums

TOKENS = 1024
BAND = band_for(TOKENS)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def gradients(seed, rows):
    """[windows, tokens, rows], which lie mostly in a few directions."""
    return normal(seed, 4, 256, 6) @ normal(1, 6, rows) + normal(seed + 100, 4, 256, rows) / 2


@pytest.fixture
def fisher_of(tmp_path):
    def summed(*batches):
        sums = FisherSums((), TOKENS)
        for name, gradient in batches:
            sums.add(name, gradient)
        (journal := ArrayJournal(tmp_path)).save("block", sums.take()[0].items())
        return Fisher(journal, ["block"], TOKENS)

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
    found = quantize_across_rows(weight, [np.full((96, 96), value, np.float32)], apart)
    assert (found.dense() == apart(weight).dense()).all()


def test_bands_are_summed_over_batches(fisher_of):
    batches = np.sign(gradients(0, BAND + 40))[:, None]  # of one length, so all count alike
    fisher = fisher_of(*(("layer", batch) for batch in batches))
    found = fisher.among("layer", slice(BAND - 5, BAND + 30))
    parts = np.split(batches.reshape(TOKENS, -1)[:, BAND - 5 : BAND + 30], [5], axis=1)
    for band, rows in zip(found, parts, strict=True):
        np.testing.assert_allclose(band, rows.T @ rows, atol=1e-2)


def test_rows_that_share_only_chance_are_solved_apart(fisher_of):
    fisher = fisher_of(("apart", normal(0, 4, 256, 600)), ("alike", gradients(0, 600)))
    assert fisher.has_bands("alike") and not fisher.has_bands("apart")


def test_the_loss_that_is_left_is_foreseen_with_caution():
    def noisy(seed):
        return gradients(seed, BAND) + 1.5 * normal(seed + 200, 4, 256, BAND)

    weight, rows = normal(0, BAND, 512), noisy(2).reshape(TOKENS, -1)
    apart = partial(search, importance=None, weight_format=WeightFormat(4, 64), storage="float16")
    together = quantize_across_rows(weight, [rows.T @ rows], apart)
    ours, plain = (
        np.square(noisy(3) @ (q.dense() - weight)).sum() for q in (together, apart(weight))
    )
    assert ours / plain < loss_left([rows.T @ rows], TOKENS) < 2 * ours / plain


def test_the_first_token_counts_as_its_gradient_does(fisher_of):
    even = np.ones((2, 100, 8), np.float32)
    resting = even.copy()
    resting[:, 0] = 101**0.5
    fisher = fisher_of(("keys", even), ("values", resting))
    assert fisher.opening_weight(["keys", "unreached"]) == 1
    assert fisher.opening_weight(["keys", "values"]) == pytest.approx(50.5)
