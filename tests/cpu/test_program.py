"""Single instructions of the whole step, and the checks that keep a program inside its memory."""

import numpy as np
import pytest

from mlxq.cpu import _kernels
from mlxq.cpu.instructions import BY_COLUMN, BY_ROW, Activation, Combination, Op
from mlxq.cpu.tiles import Arena, tile

FRAME, STATE = 128, 64


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def bind(op, out, inputs, sizes=()):
    """An operand is a width at the frame's start, an (offset, width) or an array."""
    out, *inputs = [(0, x) if isinstance(x, int) else x for x in (out, *inputs)]
    matrix = tile([zeros(3, 4, 8)], 0, 0, "affine", Arena(chunk=0))
    instruction = op, out, (*inputs, *[None] * 5)[:5], (*sizes, 0, 0, 0, 0)[:4], 1.0, matrix
    return _kernels.program((instruction,), ((2, 4, 3),), FRAME, 7, STATE)


def run(
    program, x=(), length=1, count=1, offset=15, start=0, state=STATE, keys=128, values=512, rows=1
):
    frames = zeros(rows, FRAME)
    frames[:, : len(x)] = x
    cache = zeros(keys, dtype=np.float16), zeros(values, dtype=np.float16), start
    _kernels.run_program(program, length, ((count, offset, zeros(state), (cache,)),), frames, None)
    return frames[0]


@pytest.mark.parametrize("kth", [0, 3, 19, 20, 32, 39])
def test_a_partition_is_a_permutation_with_the_kth_in_its_place(kth):
    for seed in range(20):
        x = np.random.default_rng(seed).integers(30, size=40)  # with ties
        order = run(bind(Op.PARTITION, (64, 40), [40], [40, kth]), x)[64:104].astype(int)
        assert sorted(order) == list(range(40))
        assert x[order[: kth + 1]].max() == np.sort(x)[kth] == x[order[kth:]].min()


def test_activations_hold_far_from_zero(native):
    x = np.array([-1e4, -90, -20, -1, -1e-3, 0, 0.5, 19, 25, 80, 1e4])
    with np.errstate(all="ignore"):
        expected = {
            Activation.SIGMOID: 1 / (1 + np.exp(-x)),
            Activation.TANH: np.tanh(x),
            Activation.EXP: np.exp(x),
            Activation.SOFTPLUS: np.logaddexp(x, 0),
            Activation.SQRT: np.sqrt(x),
        }
    for kind, wanted in expected.items():
        ours = run(bind(Op.ACTIVATE, 11, [11], [kind]), x)[:11]
        np.testing.assert_allclose(ours, wanted, rtol=1e-6, atol=2e-7)


@pytest.mark.parametrize("kind", Combination)
def test_nan_is_not_hidden_by_arithmetic(native, kind):
    program = bind(Op.COMBINE, (4, 2), [2, (2, 2)], [kind, 2, BY_COLUMN, BY_COLUMN])
    assert np.isnan(run(program, [np.nan, 1, 1, np.nan])[4:6]).all()


@pytest.mark.parametrize("index", [-1, 3, 1e30, np.nan])
def test_a_wild_index_stays_inside_its_array(index):
    assert run(bind(Op.TAKE, (4, 1), [3, (3, 1)]), [5, 6, 7, index])[4] == 5
    assert not run(bind(Op.PRODUCT, (16, 4), [8, (8, 1)]), [1] * 8 + [index])[16:20].any()


# An instruction that fits: its out, inputs and sizes. None of these may be a little larger.
FITTING = {
    Op.NORM: (8, [8, 4, 4], [4]),
    Op.ACTIVATE: (8, [8], [max(Activation)]),
    Op.COMBINE: (8, [8, 2], [max(Combination), 4, BY_ROW | BY_COLUMN, BY_ROW]),
    Op.SUM: (8, [24], [4, 3]),
    Op.SOFTMAX: (8, [8], [4]),
    Op.PARTITION: (8, [8], [4, 3]),
    Op.TAKE: (8, [FRAME, 8], []),
    Op.JOIN: (8, [5, 3], []),
    Op.ROPE: (8, [8, 4], [4]),
    Op.STORE: (FRAME, [8, 6], [0]),
    Op.PRODUCT: (8, [16, 2], []),
    Op.ATTEND: (12, [16, 4], [0]),
    Op.CONVOLVE: (8, [8, 24], [STATE - 16]),
    Op.DELTA_RULE: (12, [4, 4, 12, 2, 2], [STATE - 48, 4]),
}


@pytest.mark.parametrize("op", Op)
def test_an_instruction_that_does_not_fit_is_refused(op):
    out, inputs, sizes = FITTING[op]
    run(bind(op, out, inputs, sizes))

    def each_larger(numbers):
        return [[n + (i == at) for i, n in enumerate(numbers)] for at in range(len(numbers))]

    faults = [(wrong, inputs, sizes) for wrong in (out + 1, (-2, out), (FRAME, out), zeros(out))]
    faults += [(out, wrong, sizes) for wrong in (*each_larger(inputs), [])]
    faults += [(out, inputs, wrong) for wrong in (*each_larger(sizes), [-1])]
    for fault in faults:
        with pytest.raises(ValueError):
            bind(op, *fault)


@pytest.mark.parametrize(
    "fault",
    [
        *({"length": 2}, {"count": 0}, {"count": 2, "rows": 2}, {"offset": -1}, {"offset": 16}),
        *({"start": 16}, {"state": STATE - 1}, {"keys": 120}, {"values": 511}, {"rows": 2}),
    ],
    ids=str,
)
def test_a_batch_that_does_not_fit_is_refused(fault):
    with pytest.raises(ValueError):
        run(bind(Op.STORE, None, [8, 6]), **fault)


def test_logits_are_not_written_without_a_place_for_them():
    with pytest.raises(ValueError, match="too many"):
        run(bind(Op.ACTIVATE, (-1, 7), [7]))
