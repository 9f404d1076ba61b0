"""The chunked rule, against mlx-lm's one step for each token."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.gated_delta import gated_delta_ops

from mlxq.network.delta_rule import chunked_delta_rule

chunked = partial(chunked_delta_rule, mx.matmul)


@pytest.fixture(autouse=True)
def uncompiled():
    mx.disable_compile()
    yield
    mx.enable_compile()


def inputs(length, width=16, by_channel=False, same_keys=False):
    random = np.random.default_rng(0)
    q, k = random.normal(size=(2, 2, 1 if same_keys else length, 2, width))
    q, k = (np.broadcast_to(x, (2, length, 2, width)) for x in (q, k))
    g = np.exp(-np.exp(random.normal(-3, 3, (2, length, 4, *[width] * by_channel))))
    beta = random.uniform(0, 1, (2, length, 4))
    if same_keys:
        g, beta = np.ones_like(g), 0.9 + 0.1 * beta
    v, state = random.normal(size=(2, length, 4, width)), random.normal(size=(2, 4, width, width))
    k = k / np.linalg.norm(k, axis=-1, keepdims=True)
    return [mx.array(x.astype(np.float32)) for x in (q, k, v, g, beta, state)]


@pytest.mark.parametrize("length", [1, 5, 32, 75])
@pytest.mark.parametrize("options", [{}, {"by_channel": True}, {"same_keys": True}], ids=str)
def test_outputs_and_state(length, options):
    given = inputs(length, **options)
    for ours, theirs in zip(chunked(*given), gated_delta_ops(*given), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3)


def test_masked_tokens_leave_the_state():
    given, mask = inputs(40), mx.arange(40)[None] >= mx.array([[0], [7]])
    np.testing.assert_allclose(
        chunked(*given, mask)[1], gated_delta_ops(*given, mask)[1], atol=1e-3
    )


def gradients(rule, given):
    return mx.grad(lambda x: mx.square(rule(*x)[0]).sum())(given)


def test_gradients():
    given = inputs(40)
    given[3] = 0.05 + 0.9 * given[3]
    for ours, theirs in zip(
        gradients(chunked, given), gradients(gated_delta_ops, given), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())


def test_a_backward_pass_keeps_no_state_for_each_token():
    given = inputs(64, width=128)
    mx.eval(given)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(gradients(chunked, given))
    assert mx.get_peak_memory() - before < 64 * given[-1].nbytes
