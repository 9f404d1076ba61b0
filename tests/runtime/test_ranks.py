import sys

from loopback_ranks import finish, run_commands, started_ranks

PREAMBLE = """
import os, sys
import mlxq.ranks
from mlxq.errors import MlxqError
sys.excepthook = lambda kind, error, _: print(kind.__name__, error)
"""


def script(body):
    return [sys.executable, "-c", PREAMBLE + body]


def test_three_ranks_gather_any_lengths_and_all_stop_when_one_dies():
    body = """
ranks = mlxq.ranks.join_ranks()
sent = [b"", b"one", bytes(range(256)) * 4000]
print(ranks.size, ranks.all_gather(sent[ranks.rank]) == sent, ranks.all_gather(b""), flush=True)
if ranks.rank == 1:
    os._exit(9)
ranks.all_gather(b"never answered")
"""
    first, died, last = run_commands([script(body)] * 3)
    assert died.returncode == 9
    for survivor in (first, last):
        gathered, error = survivor.stdout.splitlines()
        assert gathered == "3 True [b'', b'', b'']"
        assert error.startswith("MlxqError") and "another rank" in error
        assert survivor.returncode == 1


def test_a_rank_gives_up_on_a_peer_that_never_joins():
    waits = script("mlxq.ranks.JOIN_SECONDS = 1; mlxq.ranks.join_ranks()")
    with started_ranks([waits, [sys.executable, "-c", ""]]) as (waiting, _):
        assert finish(waiting).stdout.startswith("MlxqError This rank cannot reach the others")


def test_a_launch_on_one_host_has_no_group(tmp_path, monkeypatch):
    from mlxq.ranks import join_ranks

    (tmp_path / "hosts").write_text("\n")
    monkeypatch.setenv("MLX_HOSTFILE", str(tmp_path / "hosts"))
    monkeypatch.setenv("MLX_RANK", "0")
    assert join_ranks.__wrapped__() is None
