"""mlxq inside another program: on several threads, beside the host's own MLX, and misused."""

import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from converted import weight_bytes
from hybrid_folders import hybrid_folder
from interrupting import Interrupter
from mlx_lm.models import gated_delta, switch_layers
from tiny_runners import random_folder

import mlxq
from mlxq.cpu.fast_ops import fast_ops

FORMAT_V1 = Path(__file__).parent / "format_v1"


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


# Gemma's layers run one by one, and its head is skipped while a prompt is read.
@pytest.mark.parametrize(
    ("kind", "config"), [("gemma3_text", {}), ("qwen2", {"rope_scaling": YARN})]
)
def test_threads_that_share_a_model_get_their_own_answers(tmp_path, eager_switching, kind, config):
    model = mlxq.load(random_folder(tmp_path / "model", kind, **config))

    def answer(number):
        return mlxq.generate(model, f"{number} some text " * 40, max_tokens=6, lookup=False)

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(answer, range(8)))
    assert together == [answer(number) for number in range(8)]


def test_a_program_that_used_a_thread_ends_cleanly():
    program = (
        "import concurrent.futures, sys; sys.modules['torch'] = None; import mlxq; mlxq.load\n"
        "with concurrent.futures.ThreadPoolExecutor() as pool:\n"
        "    pool.submit(lambda: mlxq.generate(mlxq.load(sys.argv[1]), 'a', max_tokens=2)).result()"
    )
    assert subprocess.run([sys.executable, "-c", program, FORMAT_V1]).returncode == 0


def test_the_hosts_random_numbers_stay_the_same(tmp_path):
    mx.random.seed(0)
    mlxq.load(mlxq.convert(FORMAT_V1, tmp_path / "out", method="rtn", listener=Interrupter(None)))
    after = mx.random.uniform().item()
    mx.random.seed(0)
    assert mx.random.uniform().item() == after


def test_the_hosts_gradients_are_right_while_mlxq_runs():
    def gradient():
        return mx.grad(lambda w: (mx.ones((64, 64)) @ w).sum())(mx.ones((64, 64)))[0, 0].item()

    with fast_ops(), ThreadPoolExecutor(1) as host:
        assert host.submit(gradient).result() == 64


def test_two_conversions_at_once_give_the_same_weights_and_leave_no_patch(tmp_path, listener):
    source = hybrid_folder(tmp_path / "source", "qwen3_5_moe")
    first_in_pass, second_in_pass, first_done = (threading.Event() for _ in range(3))

    def state():
        mx.set_cache_limit(limit := mx.set_cache_limit(0))
        return switch_layers._gather_sort, gated_delta.gated_delta_ops, mx.matmul, limit

    def convert(name):
        out = mlxq.convert(source, tmp_path / name, calibration_tokens=256, listener=listener)
        first_done.set()
        return weight_bytes(out)

    before, alone = state(), convert("alone")
    first_done.clear()
    own_call = switch_layers.SwitchGLU.__call__

    def overlapping(*arguments, **keywords):
        """The first to enter the model is the first to leave, while the second is inside."""
        if threading.current_thread().name.endswith("_0"):
            first_in_pass.set()
            assert second_in_pass.wait(120)
        else:
            second_in_pass.set()
            assert first_done.wait(120)
        return own_call(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as threads:
        patch.setattr(switch_layers.SwitchGLU, "__call__", overlapping)
        first = threads.submit(convert, "first")
        assert first_in_pass.wait(120)
        second = threads.submit(convert, "second")
        assert first.result() == second.result() == alone
    assert state() == before


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: mlxq.convert(None), "source must be"),
        (lambda model: mlxq.convert(FORMAT_V1, bpw="4"), "bpw must be"),
        (lambda model: mlxq.convert(FORMAT_V1, layers=["lm_head"]), "layers must be"),
        (lambda model: mlxq.convert(FORMAT_V1, layers={3: 8}), "layers must be"),
        (lambda model: mlxq.convert(FORMAT_V1, settings={"a": object()}), "settings must"),
        (lambda model: mlxq.convert(FORMAT_V1, calibration_tokens=2.5), "calibration_tokens must"),
        (lambda model: mlxq.convert(FORMAT_V1, "a\0b"), "output must be"),
        (lambda model: mlxq.convert(FORMAT_V1, "\ud800"), "output must be"),
        (lambda model: mlxq.convert(FORMAT_V1, listener=mlxq.Listener), "listener must be"),
        (lambda model: mlxq.convert(FORMAT_V1, "~nobody-here/a"), "~nobody-here"),
        (lambda model: mlxq.convert(FORMAT_V1, q_bits=4), "unexpected keyword argument 'q_bits'"),
        (lambda model: mlxq.load(), "missing a required argument: 'model'"),
        (lambda model: mlxq.load("a" * 5000), "too long"),
        (lambda model: mlxq.generate(str(FORMAT_V1), "a"), "model must be"),
        (lambda model: mlxq.generate(model, ["a"]), "prompt must be"),
        (lambda model: mlxq.generate(model, "a", temp="hot"), "temp must be"),
        (lambda model: mlxq.generate(model, "a", stop=[1]), "stop must be"),
        (lambda model: mlxq.generate(model, "a", temperature=1), "argument 'temperature'"),
    ],
)
def test_a_wrong_argument_is_an_mlxq_error(call, words):
    with pytest.raises(mlxq.MlxqError, match=words):
        call(mlxq.load(FORMAT_V1))


def test_numbers_and_flags_may_come_in_any_usual_type():
    options = {"max_tokens": 3.0, "temp": np.float32(0), "top_k": np.int64(0), "raw": 1}
    assert mlxq.generate(mlxq.load(str(FORMAT_V1)), "a", stop={"x"}, **options) == "bcd"
    options = {"max_tokens": float("inf"), "top_p": mx.array(0.5), "stop": {"e": 0}.keys()}
    assert mlxq.generate(mlxq.load(FORMAT_V1), "a", **options) == "bcd"


def test_a_size_may_be_a_fraction_and_bits_numpys(tmp_path, listener):
    options = {"max_size": 0.9 * 2**20, "layers": {"lm_head": np.int64(8)}, "listener": listener}
    assert mlxq.convert(FORMAT_V1, tmp_path / "out", calibration_tokens=64, **options).is_dir()


def test_a_full_temporary_folder_is_an_mlxq_error():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        with pytest.raises(mlxq.MlxqError, match="Set TMPDIR"):
            mlxq.load(FORMAT_V1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
