"""The estimates, against putting one layer at a time into stock mlx-lm."""

import gc

import mlx.core as mx
import numpy as np
import pytest
from hybrid_folders import hybrid_folder
from mlx_lm.utils import load_model
from scipy.special import log_softmax
from tiny_checkpoints import gpt2, llama, save
from tiny_runners import random_folder

from mlxq.evaluation.folders import open_model
from mlxq.evaluation.scoring import score_models
from mlxq.network.streaming import StreamedNetwork, Subject
from mlxq.quantize.formats import WeightFormat
from mlxq.sensitivity import probe
from mlxq.sensitivity.blame import layer_losses
from mlxq.sensitivity.costs import CostSums, costs_from
from mlxq.sensitivity.probe import Probe
from mlxq.tensors.checkpoint import SourceOptions

WINDOWS = np.random.default_rng(0).integers(0, 256, (8, 12)).astype(np.int32)
# Every expert is in use, as a gradient cannot see a token change its expert.
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "num_hidden_layers": 1}
LATENT = {
    "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 32,
    "v_head_dim": 16, "num_key_value_heads": 2, "first_k_dense_replace": 1, "num_hidden_layers": 1,
}  # fmt: skip
CAPPED = {"query_pre_attn_scalar": 32, "final_logit_softcapping": 0.2, "tie_word_embeddings": True}
UNSHARED = {
    "num_hidden_layers": 2, "num_kv_shared_layers": 0,
    "layer_types": ["sliding_attention", "full_attention"],
}  # fmt: skip
MODELS = {
    "llama": lambda folder: random_folder(folder, num_hidden_layers=2),
    "tied, with positions": lambda folder: save(folder, gpt2()),
    "capped logits": lambda folder: random_folder(folder, "gemma2", num_hidden_layers=1, **CAPPED),
    "experts": lambda folder: random_folder(folder, "mixtral", **EXPERTS),
    "latent attention": lambda folder: random_folder(folder, "deepseek_v3", **LATENT),
    "a table for each block": lambda folder: hybrid_folder(folder, "gemma4_text", **UNSHARED),
    "recurrent": lambda folder: random_folder(folder, "mamba", tie_word_embeddings=True),
}


def foresee(source, windows):
    """Each layer's KL, were it given noise of 3% of its values."""
    noisy, random = WeightFormat(4, 32), np.random.default_rng(0)
    formats = {name: [noisy] for name in source.layers}

    def add_noise(rows, _):
        sizes = np.sqrt(np.square(rows).mean(axis=1, keepdims=True))
        return rows + 0.03 * sizes * random.standard_normal(rows.shape, np.float32)

    sums = CostSums(source.weight, source.head, formats, lambda name, matrix: add_noise)
    with Probe(source, windows, source.weight) as opened:
        taken = [sums.take() for _ in opened.backward([sums])]
    return {name: some[noisy] for name, some in costs_from(taken, formats, windows.size).items()}


def measured(folder, errors):
    model, _ = load_model(folder)
    layers = dict(model.named_modules())

    def predictions():
        return log_softmax(np.asarray(model(mx.array(WINDOWS)), np.float64), axis=-1)

    mx.disable_compile()  # on a CPU it would run a C++ compiler
    expected, losses = predictions(), {}
    for name, error in errors.items():
        weight = layers[name].weight
        layers[name].weight = weight + error
        losses[name] = (np.exp(expected) * (expected - predictions())).sum(axis=-1).mean()
        layers[name].weight = weight
    mx.enable_compile()
    return losses


def streamed_from(folder, listener):
    return StreamedNetwork(open_model(str(folder), SourceOptions(), listener).network)


@pytest.mark.parametrize("kind", MODELS)
def test_both_estimates_follow_the_kl_of_each_layer_alone(kind, tmp_path, listener):
    MODELS[kind](tmp_path / "model")
    source = streamed_from(tmp_path / "model", listener)
    errors, weights = {}, dict(source.network.weights)
    for place, (name, layer) in enumerate(source.layers.items()):
        noise = mx.random.normal(layer.shape, key=mx.random.key(place))
        errors[name] = error = 0.03 * source.weight(name).load().std() * noise
        weights[f"{name}.weight"] = weights[f"{name}.weight"].then(error.__add__)
    truth = measured(tmp_path / "model", errors)
    model = Subject(source, {name: weights[f"{name}.weight"] for name in errors}, splits_head=True)
    (losses,) = layer_losses(source, [model], [None], WINDOWS, listener)
    (scores,) = score_models(source, [model], [WINDOWS], listener)
    losses[source.head] = losses.get(source.head, 0) + scores.kl.mean() * scores.head_fraction
    foreseen = foresee(source, WINDOWS)
    assert max(truth.values()) > 3 * min(truth.values())
    for estimates in (losses, foreseen):
        ratios = {name: estimates[name] / truth[name] for name in truth}
        assert 0.75 < np.median(list(ratios.values())) < 1.33
        assert all(0.5 < ratio < 2 for name, ratio in ratios.items() if "moe.gate" not in name)


def test_a_few_experts_stand_for_them_all(tmp_path, listener, monkeypatch):
    folder = random_folder(tmp_path / "model", "mixtral", **EXPERTS | {"num_local_experts": 16})
    source, windows = streamed_from(folder, listener), np.tile(WINDOWS, 4)
    few = foresee(source, windows)
    monkeypatch.setattr("mlxq.sensitivity.costs.SAMPLE_EXPERTS", 1000)
    assert few == pytest.approx(foresee(source, windows), rel=0.25)


def test_a_spike_in_one_window_sways_neither_estimate(tmp_path, listener, monkeypatch):
    source = streamed_from(random_folder(tmp_path / "model", num_hidden_layers=1), listener)
    rounded = {name: source.weight(name).then(lambda w: w * 1.03) for name in source.layers}

    def estimates():
        (losses,) = layer_losses(source, [Subject(source, rounded)], [None], WINDOWS, listener)
        return [*losses.values(), *foresee(source, WINDOWS).values()]

    usual, through_head = estimates(), probe._through_head
    spike = mx.array([100] + [1] * (len(WINDOWS) - 1))[:, None, None]
    monkeypatch.setattr(probe, "_through_head", lambda *a: [g * spike for g in through_head(*a)])
    assert estimates() == pytest.approx(usual, rel=0.2)


def test_memory_does_not_follow_depth(tmp_path, listener):
    peaks = []
    for depth in (2, 12):
        source = streamed_from(
            random_folder(tmp_path / str(depth), num_hidden_layers=depth), listener
        )
        gc.collect()  # or earlier tests' arrays, freed midway, would hide some of the peak
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        foresee(source, np.tile(WINDOWS, 4))
        peaks.append(mx.get_peak_memory() - before)
    assert peaks[1] < 2 * peaks[0]  # six times the depth; MLX frees on another thread, so it varies


def test_a_model_without_gradients_still_gets_its_report(cli, tmp_path, monkeypatch):
    def refuse(*_):
        raise ValueError("[Primitive::vjp] Not implemented for CustomKernel.")

    save(tmp_path / "model", llama())
    monkeypatch.setattr(mx, "vjp", refuse)
    result = cli("report", tmp_path / "model", "--source", tmp_path / "model", "--layers")
    assert (result.status, "lm_head" in result.out) == (0, True)
    assert "shares of the KL are left out" in result.err
