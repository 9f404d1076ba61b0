import io
import re
import sys
import tempfile

import pytest
from converted import layers, snapshot, weight_bytes
from stock_mlx_lm import stock_error
from tiny_checkpoints import llama
from tiny_runners import random_folder

import mlxq
from mlxq.converters.source import open_checkpoint
from mlxq.listener import Quiet
from mlxq.network.build import build_network
from mlxq.network.gradients import NoGradients
from mlxq.network.streaming import StreamedNetwork
from mlxq.tensors.checkpoint import SourceOptions

PARAMETERS = sum(weight.size for weight in llama()[1].values())


def bits_per_weight(folder):
    return 8 * sum(map(len, weight_bytes(folder))) / PARAMETERS


@pytest.mark.parametrize("bpw", [2.6, 3.5, 5.1, 7])
def test_the_files_fill_the_budget_and_never_pass_it(source, out, bpw, listener):
    mlxq.convert(source, out, bpw=bpw, listener=listener)
    assert bpw - 0.03 < bits_per_weight(out) <= bpw


def test_a_budget_beats_uniform_bits_of_the_same_size(source, tmp_path):
    uniform = mlxq.convert(source, tmp_path / "uniform", uniform=True)
    mixed = mlxq.convert(source, tmp_path / "mixed", bpw=bits_per_weight(uniform))
    assert stock_error(mixed, source) < 0.9 * stock_error(uniform, source)


def test_max_size_holds_the_whole_folder_and_layer_rules_stand(source, out):
    mlxq.convert(source, out, max_size="300kB", layers={"*.k_proj": 8, "*.v_proj": None})
    assert 250_000 < sum(file.stat().st_size for file in out.iterdir()) <= 300_000
    attention = "model.layers.1.self_attn"
    assert [layers(out)[f"{attention}.{kind}_proj"]["bits"] for kind in "kv"] == [8, None]


@pytest.mark.parametrize("flags", [("--bpw", "1.5"), ("--max-size", "10kB")])
def test_too_small_a_budget_names_one_that_works(cli, source, out, flags):
    refused = cli("convert", source, "-o", out, *flags)
    assert refused.status == 1
    assert not out.exists()
    least = re.search(r"fits is (\S+) (\S+)\.$", refused.err).groups()
    assert cli("convert", source, "-o", out, *least).status == 0
    assert {layer["bits"] for layer in layers(out).values()} == {2}


def test_a_model_without_gradients_still_fits(source, out, listener, monkeypatch):
    def refuse(*_):
        raise NoGradients("No derivative.")

    monkeypatch.setattr("mlxq.sensitivity.probe.Probe.backward", refuse)
    mlxq.convert(source, out, bpw=5, listener=listener)
    assert 4.9 < bits_per_weight(out) <= 5
    assert "by the layers' sizes alone" in listener.warnings[0]


@pytest.mark.parametrize("flags", [("--uniform",), (), ("--bpw", "3.9")])
def test_a_dry_run_writes_nothing_and_knows_the_size(cli, source, out, flags):
    before = snapshot(source.parent)
    planned = cli("convert", source, "-o", out, "--dry-run", *flags).out
    assert snapshot(source.parent) == before
    assert cli("convert", source, "-o", out, *flags).status == 0
    said = int(re.search(r"\(([\d,]+) bytes\)", planned)[1].replace(",", ""))
    is_mixed = "--uniform" not in flags
    assert (0.99 if is_mixed else 1) * said <= sum(map(len, weight_bytes(out))) <= said
    assert ("chosen later" in planned) == is_mixed
    assert "Memory" in planned


def test_a_fixed_layer_gets_its_share_of_the_blame(source, out):
    mlxq.convert(source, out, bpw=8, layers={"embed_tokens": 3})
    shares = {name: layer["kl"] for name, layer in layers(out).items()}
    assert shares["model.embed_tokens"] > 0.9 * sum(shares.values())


def test_max_size_counts_a_card_that_is_kept(source, out, listener):
    mlxq.convert(source, out, method="rtn")
    (out / "README.md").write_text("My notes.\n" * 6000)
    mlxq.convert(source, out, max_size="300kB", force=True, listener=listener)
    assert (out / "README.md").stat().st_size > 60_000
    assert sum(file.stat().st_size for file in out.iterdir()) <= 300_000


def test_a_shortage_of_memory_is_told_before_the_backward_pass(source, out, listener, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("mlxq.conversion.forecast.memory._PROGRAM_BYTES", 10**15)
    monkeypatch.setattr("mlxq.sensitivity.probe.Probe.backward", killed)
    with pytest.raises(KeyboardInterrupt):
        mlxq.convert(source, out, bpw=4, listener=listener)
    assert "of memory" in listener.warnings[0]


def test_the_memory_estimate_counts_every_expert_that_a_token_goes_to(tmp_path):
    experts = {"num_experts": 8, "moe_intermediate_size": 256, "num_experts_per_tok": 4}
    sparse = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
    random_folder(source := tmp_path / "source", "qwen3_moe", **experts, **sparse)
    network = build_network(open_checkpoint(str(source), SourceOptions(), Quiet()), Quiet())
    assert StreamedNetwork(network).wiring.widest == 4 * 256


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_temporary_folder_is_named(cli, source, out, monkeypatch):
    monkeypatch.setattr(
        "tempfile.TemporaryFile", lambda **_: io.BufferedRandom(io.FileIO("/dev/full", "r+"))
    )
    refused = cli("convert", source, "-o", out, "--bpw", "4")
    assert refused.status == 1
    assert tempfile.gettempdir() in refused.err and "TMPDIR" in refused.err
