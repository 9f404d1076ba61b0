import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.sample_utils import apply_min_p, apply_top_k, apply_top_p
from scipy.stats import chisquare

from mlxq.runtime.options import GenerationOptions
from mlxq.runtime.sampling import DeviceSampler, HostSampler

LOGITS = np.full(700, -30, np.float32)
LOGITS[np.linspace(0, 699, 24).astype(int)] = np.random.default_rng(0).normal(0, 1, 24)
SAMPLERS = pytest.mark.parametrize("sampler", [HostSampler, DeviceSampler])


def draws(sampler, count, logits=LOGITS, **options):
    sampler, logits = sampler(GenerationOptions(**options)), mx.array(logits)[None, None]
    return [sampler.pick(logits, [0] * position)[0] for position in range(count)]


def stock_distribution(temp, top_p=0, min_p=0, top_k=0):
    scores = mx.array(LOGITS)[None] - mx.logsumexp(mx.array(LOGITS))
    for setting, keep in ((top_p, apply_top_p), (min_p, apply_min_p), (top_k, apply_top_k)):
        scores = keep(scores, setting) if setting else scores
    return np.array(mx.softmax(scores / temp)[0], np.float64)


@SAMPLERS
@pytest.mark.parametrize(
    "options",
    [
        {"temp": 1.0},
        {"temp": 1.7, "top_p": 0.7},
        {"temp": 0.6, "top_k": 5},
        {"temp": 1.3, "min_p": 0.2},
        {"temp": 0.8, "top_p": 0.9, "min_p": 0.1, "top_k": 9},
    ],
)
def test_draws_follow_stock_mlx_lms_distribution(sampler, options):
    chances = stock_distribution(**options)
    counts = np.bincount(draws(sampler, 800, seed=3, **options), minlength=len(LOGITS))
    possible = chances > 1e-9
    assert counts[~possible].sum() == 0
    assert counts[chances > 0.02].all()
    expected = chances[possible] / chances[possible].sum() * 800
    assert chisquare(counts[possible], expected).pvalue > 0.001


@SAMPLERS
def test_a_seed_repeats_and_no_seed_does_not(sampler):
    first = draws(sampler, 20, temp=1, seed=7)
    assert first == draws(sampler, 20, temp=1, seed=7) != draws(sampler, 20, temp=1, seed=2**70)
    assert draws(sampler, 20, temp=1) != draws(sampler, 20, temp=1)


@SAMPLERS
@pytest.mark.parametrize(
    "options",
    [
        {"temp": 2e-4},
        {"temp": 1e-30},
        {"temp": 2, "top_k": 1},
        {"temp": 2, "top_p": 1e-9},
        {"temp": 2, "min_p": 1},
    ],
)
def test_the_narrowest_settings_are_greedy_in_float16(sampler, options):
    logits = np.zeros(5000, np.float16)
    logits[77] = 0.25
    assert draws(sampler, 3, logits, **options) == [77] * 3
