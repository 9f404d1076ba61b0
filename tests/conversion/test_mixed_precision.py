"""--bits N as a size, within which each layer's bits and group are chosen."""

import json

import mlx.core as mx
import mlx_lm
import pytest
from converted import layers, tensors, weight_bytes
from hybrid_folders import hybrid_folder
from mlx_lm.models import llama
from stock_mlx_lm import stock_error
from tiny_checkpoints import HEAD
from tiny_runners import random_folder

import mlxq
from mlxq.conversion.mixed_precision import allocation
from mlxq.conversion.mixed_precision.allocation import cost_at
from mlxq.evaluation.folders import open_model
from mlxq.listener import Quiet
from mlxq.network.blocks import parts_of
from mlxq.network.streaming import StreamedNetwork
from mlxq.quantize.formats import WeightFormat
from mlxq.sensitivity.shared_keys import blocks_sharing_keys
from mlxq.tensors.checkpoint import SourceOptions

TEXT = {"calibration_tokens": 512, "listener": Quiet()}
GRANITE = {
    "num_hidden_layers": 1, "num_local_experts": 16, "num_experts_per_tok": 2, "logits_scaling": 1,
    "attention_multiplier": 0.2, "embedding_multiplier": 1, "residual_multiplier": 1,
    "attention_bias": False, "tie_word_embeddings": False, "max_position_embeddings": 512,
}  # fmt: skip


def size(folder):
    return sum(map(len, weight_bytes(folder)))


def report(folder):
    return json.loads((folder / "mlxq-report.json").read_text())


def formats(folder):
    return {name: (each["bits"], each["group_size"]) for name, each in layers(folder).items()}


def scaled(folder, factor_of):
    weights = {name: tensor * factor_of(name) for name, tensor in tensors(folder).items()}
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A source whose head matters far more than its blocks, with its uniform and mixed folders."""
    work = tmp_path_factory.mktemp("uneven")
    source = random_folder(work / "source", num_hidden_layers=2, dtype=mx.bfloat16)
    scaled(source, lambda n: 3 if n == HEAD else 0.4 if "proj" in n else 50 if "embed" in n else 1)
    uniform = mlxq.convert(source, work / "uniform", uniform=True, **TEXT)
    return source, uniform, mlxq.convert(source, work / "mixed", **TEXT)


def test_the_default_is_no_larger_than_uniform_bits_and_loses_less(uneven):
    source, uniform, mixed = uneven
    assert set(formats(uniform).values()) == {(4, 64)}
    assert 0.98 * size(uniform) < size(mixed) <= size(uniform)
    assert stock_error(mixed, source) < 0.8 * stock_error(uniform, source)
    assert formats(mixed)["lm_head"][0] > 4


@pytest.mark.parametrize(("gain", "stays_uniform"), [(0.06, True), (0.12, False)])
def test_a_gain_within_the_estimate_s_error_is_passed_up(
    uneven, out, monkeypatch, gain, stays_uniform
):
    def losses(sizes, costs, order):
        """Only the head's bits matter, and any more than 4 save `gain` of the whole loss."""
        flat = {name: dict.fromkeys(some, 0.0) for name, some in sizes.items()}
        return flat | {"lm_head": {f: 1 - gain * (f.bits > 4) for f in sizes["lm_head"]}}

    monkeypatch.setattr(allocation, "_losses", losses)
    mlxq.convert(uneven[0], out, **TEXT)
    assert (formats(out) == formats(uneven[1])) == stays_uniform
    assert report(out).get("mixed", False) != stays_uniform


@pytest.mark.parametrize(("cost", "bits"), [(0.1, 3), (0.2, 4)])
def test_an_embedding_gives_up_a_bit_only_for_a_clear_gain(uneven, out, monkeypatch, cost, bits):
    def losses(sizes, costs, order):
        """A fifth bit for the head saves 0.25, and only the embedding can pay for it."""
        prices = {"lm_head": {4: 1, 5: 0.75}, "model.embed_tokens": {3: cost, 4: 0}}
        return {
            name: {f: prices.get(name, {4: 0}).get(f.bits, 9) + 9 * (f.group_size != 64) for f in s}
            for name, s in sizes.items()
        }

    monkeypatch.setattr(allocation, "_losses", losses)
    monkeypatch.setattr(allocation, "_LEAST_GAIN", 0)
    mlxq.convert(uneven[0], out, **TEXT)
    assert formats(out)["model.embed_tokens"] == (bits, 64)


def test_it_goes_by_the_bits_that_were_asked_for(uneven):
    mixed = uneven[2]
    stated = json.loads((mixed / "config.json").read_text())["quantization"]
    assert (stated["bits"], stated["group_size"], report(mixed)["bits"]) == (4, 64, 4)
    assert "# source, 4-bit MLX" in (mixed / "README.md").read_text()


def test_layers_that_runtimes_fuse_share_a_format(uneven):
    chosen = formats(uneven[2])
    for name, each in chosen.items():
        assert each == chosen[name.replace("up_proj", "gate_proj").replace("v_proj", "k_proj")]


@pytest.mark.parametrize("asked", [{"group_size": 64}, {"mode": "affine"}])
def test_a_group_or_a_mode_implies_uniform(uneven, out, asked):
    mlxq.convert(uneven[0], out, **asked, **TEXT)
    assert weight_bytes(out) == weight_bytes(uneven[1])


def test_a_pinned_layer_leaves_the_others_the_bytes_that_they_had(uneven, tmp_path):
    pinned = {"layers": {"embed_tokens": 8}, **TEXT}
    uniform = mlxq.convert(uneven[0], tmp_path / "uniform", uniform=True, **pinned)
    mixed = mlxq.convert(uneven[0], tmp_path / "mixed", **pinned)
    assert formats(mixed)["model.embed_tokens"] == (8, 64)
    assert size(uneven[1]) < 0.98 * size(uniform) < size(mixed) <= size(uniform)


def test_uniform_cannot_go_with_a_budget(cli, source):
    assert "--uniform cannot go with" in cli("convert", source, "--uniform", "--bpw", 4).err


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """A mixture whose class holds some layers at 8 bits, and whose experts matter little."""
    work = tmp_path_factory.mktemp("granite")
    source = random_folder(work / "source", "granitemoe", dtype=mx.bfloat16, **GRANITE)
    scaled(source, lambda name: 0.5 if "switch" in name else 50 if "embed" in name else 1)
    mlx_lm.convert(str(source), str(work / "stock"), quantize=True)
    uniform = mlxq.convert(source, work / "uniform", uniform=True, **TEXT)
    return source, work / "stock", uniform, mlxq.convert(source, work / "mixed", **TEXT)


def test_a_class_s_rule_binds_only_routers_but_for_rtn(cli, granite, out):
    source, stock, uniform, mixed = granite
    for name, (bits, _) in formats(uniform).items():
        assert bits == (8 if "router" in name else 4)
    assert {each for name, each in formats(mixed).items() if "router" in name} == {(8, 64)}
    assert "larger than 4 bits" in cli("convert", source, "-o", out, "--method", "rtn").out
    assert tensors(out).keys() == tensors(stock).keys()
    assert all(mx.array_equal(tensors(out)[name], t) for name, t in tensors(stock).items())


def test_the_baseline_is_the_folder_that_mlx_lm_writes(cli, granite):
    source, stock, _, mixed = granite
    scored = cli("eval", stock, "--source", source, "--windows", 4, "--json")
    quality = report(mixed)["quality"]
    assert quality["plain_kl"] == pytest.approx(json.loads(scored.out)["results"][0]["kl"], 1e-3)
    assert quality["plain_bytes"] == pytest.approx(size(stock), rel=0.01)
    assert quality["plain_bytes"] > 1.1 * size(mixed)
    assert "same size" not in (mixed / "README.md").read_text()


def test_a_token_of_a_mixture_reads_little_more(granite, out, monkeypatch):
    def read(folder):
        stored = {n: t for n, t in tensors(folder).items() if t.ndim > 1}
        is_tied = HEAD not in stored
        share = {n: 2 / 16 if "switch" in n else is_tied or "embed" not in n for n in stored}
        return sum(tensor.nbytes * share[name] for name, tensor in stored.items())

    source, _, uniform, mixed = granite
    assert 1 < (ratio := read(mixed) / read(uniform)) <= 1.15
    assert f"reads {ratio:.2f} times the bytes" in (mixed / "README.md").read_text()
    monkeypatch.setattr("mlxq.conversion.mixed_precision.allocation.MOST_READ", 10)
    assert read(mlxq.convert(source, out, **TEXT)) > 1.15 * read(uniform)


def test_a_small_layer_that_its_class_leaves_float_stays_so(tmp_path, out, monkeypatch):
    source = random_folder(tmp_path / "source", num_hidden_layers=1, intermediate_size=2048)
    rule = staticmethod(lambda name, module: not name.endswith(("k_proj", "down_proj")))
    monkeypatch.setattr(llama.Model, "quant_predicate", rule, raising=False)
    found = formats(mlxq.convert(source, out, uniform=True, **TEXT))
    assert [name for name, (bits, _) in found.items() if not bits] == [
        "model.layers.0.self_attn.k_proj"
    ]


def test_a_source_s_own_grid_does_not_make_fewer_bits_look_free():
    costs = {WeightFormat(4, 32): 0.0, WeightFormat(4, 64): 1.0, WeightFormat(2, 64): 16.0}
    assert cost_at(costs, WeightFormat(4, 32)) == 0
    assert cost_at(costs, WeightFormat(2, 32)) > 8


def test_keys_that_later_blocks_share_count_for_those_too(tmp_path):
    model = open_model(str(hybrid_folder(tmp_path / "m", "gemma4_text")), SourceOptions(), Quiet())
    sharing = blocks_sharing_keys(parts_of(StreamedNetwork(model.network)))
    assert sharing == {
        f"model.layers.{n}.self_attn.{kind}_proj": 3 for n in (0, 1) for kind in "kv"
    }
