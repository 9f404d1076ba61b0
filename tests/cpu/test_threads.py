import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mlxq.cpu import _kernels
from mlxq.cpu.threads import container_quota, thread_count

X = np.random.default_rng(0).standard_normal((300, 256), np.float32)
NORMED = X / np.sqrt(np.square(X).mean(axis=1, keepdims=True))


def computes_right(repeats=20):
    for _ in range(repeats):
        out = np.zeros_like(X)
        _kernels.norm(X, None, None, 0, False, out)
        if not np.allclose(out, NORMED, atol=1e-5):
            return False
    return True


@pytest.mark.parametrize("threads", [1, 2, 17, 3])
def test_callers_can_share_any_number_of_threads(threads):
    _kernels.configure(0, threads)
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(computes_right, [20] * 3))


def test_workers_wake_after_a_pause():
    _kernels.configure(0, 3)
    for _ in range(5):
        assert computes_right(1)
        time.sleep(0.005)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_a_job_can_run_its_own():
    _kernels.configure(0, 3)
    with ThreadPoolExecutor(1) as caller:
        busy = caller.submit(computes_right, 200)
        for _ in range(3):
            if (child := os.fork()) == 0:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                os._exit(0 if computes_right() else 1)
            assert os.waitpid(child, 0)[1] == 0
        assert busy.result()


@pytest.mark.parametrize(("setting", "count"), [("5", 5), ("3,1", 3), (" 2 ", 2)])
def test_omp_num_threads_sets_the_count(monkeypatch, setting, count):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert thread_count() == count


@pytest.mark.parametrize("setting", ["", "0", "-1", "many", "9" * 30])
def test_a_senseless_count_is_ignored(monkeypatch, setting):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    default = thread_count()
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert thread_count() == default


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({}, None),
    ],
)
def test_a_container_quota_is_read(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert container_quota(tmp_path) == cores
