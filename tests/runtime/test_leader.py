import json

import pytest
from loopback_ranks import finish, mlxq_command, run_commands, run_ranks, started_ranks
from tiny_checkpoints import save

from mlxq.errors import MlxqError
from mlxq.ranks import Ranks
from mlxq.runtime.assembly import assemble
from mlxq.runtime.distributed.pipeline import keep_share, shares
from mlxq.runtime.folder import find_folder

PROMPT = "one two three one two three"


class Place(Ranks):
    """A place in a ring that exchanges nothing."""

    rank, size = 1, 2


def test_blocks_are_shared_by_memory_and_every_rank_gets_one():
    assert shares(30, [16, 16]) == [range(15), range(15, 30)]
    assert shares(82, [192, 64]) == [range(61), range(61, 82)]
    assert shares(3, [1000, 1, 1]) == [range(1), range(1, 2), range(2, 3)]


def test_a_rank_holds_only_its_own_blocks(folders, listener):
    from mlx.utils import tree_flatten

    network = assemble(find_folder(str(folders()), None, False, listener), False)
    keep_share(network, "m", Place(None), [1, 1])
    names = [name for name, _ in tree_flatten(network.parameters()) if ".layers." in name]
    assert {name.split(".")[2] for name in names} == {"2", "3"}


def test_blocks_that_share_more_than_a_hidden_state_are_refused():
    from mlx_lm.models import gemma4_text

    config = {
        "model_type": "gemma4_text",
        "hidden_size": 32,
        "num_hidden_layers": 4,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "head_dim": 16,
        "global_head_dim": 16,
        "vocab_size": 64,
        "vocab_size_per_layer_input": 64,
        "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    network = gemma4_text.Model(gemma4_text.ModelArgs.from_dict(config))
    with pytest.raises(MlxqError, match="cannot be split"):
        keep_share(network, "m", Place(None), [1, 1])


@pytest.mark.parametrize(("model_type", "count"), [("llama", 2), ("gemma3_text", 3)])
def test_ranks_write_the_same_greedy_text_as_one(cli, folders, model_type, count):
    arguments = ("generate", folders(model_type), "-p", PROMPT, "-m", 24, "--json")
    draft = ("--draft", folders(model_type, seed=1))  # so that caches are cut back too
    leader, *others = run_ranks(count, *arguments, *draft)
    assert leader.returncode == 0, leader.stderr
    assert json.loads(leader.stdout) == json.loads(cli(*arguments).out)
    assert len(json.loads(leader.stdout)["tokens"]) == 24
    assert [(other.returncode, other.stdout) for other in others] == [(0, "")] * (count - 1)


def test_a_rank_that_dies_while_generating_stops_the_other(tmp_path):
    save(tmp_path / "m")
    command = mlxq_command("generate", tmp_path / "m", "-p", "a", "-m", -1, "--no-lookup")
    with started_ranks([command] * 2) as (leader, follower):
        assert leader.stdout.read(1) == "b"
        follower.kill()
        result = finish(leader, timeout=60)
    assert result.returncode == 1 and "error: Rank 0 of 2 stops" in result.stderr
    assert "Traceback" not in result.stderr


def test_ranks_with_different_weights_all_refuse(folders):
    commands = [mlxq_command("generate", folders(seed=seed), "-p", "a") for seed in (0, 1)]
    for result in run_commands(commands):
        assert (result.returncode, result.stdout) == (1, "")
        assert "has another model" in result.stderr
