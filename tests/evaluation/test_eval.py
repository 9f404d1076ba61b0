import json
import runpy
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from scipy.special import log_softmax
from tiny_checkpoints import gpt2, llama, save

from mlxq.errors import MlxqError
from mlxq.evaluation.kl import Predictions, score_tokens

JUDGE = Path(__file__).parents[2] / "benchmarks" / "judge.py"
TEXT = " ".join(f"Line {n} holds {n * n} words,\nmore or less." for n in range(60))
SMALL = ("--windows", 3, "--length", 48)


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT)
    return path


def scores(cli, *arguments):
    result = cli("eval", *arguments, *SMALL, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def test_it_agrees_with_transformers_and_stock_mlx_lm(cli, source, ours, theirs, text, tmp_path):
    found = scores(cli, ours, theirs, "--source", source, "--text", text)
    reference_of = runpy.run_path(str(JUDGE))["reference_of"]
    reference_of(str(source), text, 3, 48, cache=tmp_path)
    reference = reference_of(str(source), text, 3, 48, cache=tmp_path)
    assert found["source_perplexity"] == pytest.approx(reference.perplexity, rel=1e-3)
    assert found["tokens"] == 3 * 48
    mx.disable_compile()  # on a CPU it would run a C++ compiler
    for result, folder in zip(found["results"], (ours, theirs), strict=True):
        judged = reference.score(folder)
        assert result["model"] == str(folder)
        assert result["kl"] > 1e-4
        for field in ("kl", "perplexity", "top1", "bits_per_weight"):
            assert result[field] == pytest.approx(getattr(judged, field), rel=5e-3)
    mx.enable_compile()


def test_every_figure_matches_a_float64_calculation():
    random = np.random.default_rng(0)
    tokens = random.integers(0, 50, (10, 30)).astype(np.int32)
    source = random.normal(0, 3, (300, 50))
    padded = np.hstack([source + random.normal(0, 1, (300, 50)), np.full((300, 4), 99)])
    found = measure_divergence(tokens, rows_of(source), rows_of(padded), 2**20)
    p, q = log_softmax(source, axis=1), log_softmax(padded[:, :50], axis=1)
    kl = (np.exp(p) * (p - q)).sum(axis=1)
    losses = np.take_along_axis(q.reshape(10, 30, 50)[:, :-1], tokens[:, 1:, None], axis=2)
    by_window = kl.reshape(10, 30).mean(axis=1)
    assert (found.kl, found.kl_median, found.kl_p99) == pytest.approx(
        (kl.mean(), np.median(kl), np.percentile(kl, 99)), rel=1e-4
    )
    assert found.kl_standard_error == pytest.approx(by_window.std(ddof=1) / 10**0.5, rel=1e-3)
    assert found.perplexity == pytest.approx(np.exp(-losses.mean()), rel=1e-4)
    assert found.top1 == (p.argmax(axis=1) == q.argmax(axis=1)).mean()


def test_a_masked_token_is_scored_and_nan_is_refused():
    tokens, masked = np.zeros((1, 2), np.int32), np.array([[0.0, -np.inf]] * 2)
    assert measure_divergence(tokens, rows_of(masked), rows_of(masked), 2).kl == 0
    with pytest.raises(MlxqError, match="NaN"):
        measure_divergence(tokens, rows_of(masked), rows_of(np.full((2, 2), np.nan)), 2)


def test_batches_do_not_change_the_figures(cli, source, ours, monkeypatch):
    whole = scores(cli, ours, "--source", source)["results"][0]
    monkeypatch.setattr("mlxq.network.streaming._BATCH_TOKENS", 100)
    batched = scores(cli, ours, "--source", source)["results"][0]
    for field in ("kl", "kl_p99", "perplexity"):
        assert batched[field] == pytest.approx(whole[field], rel=5e-3)


def test_the_table_sets_models_side_by_side_in_80_columns(cli, source, ours, theirs, monkeypatch):
    monkeypatch.chdir(source.parent)
    lines = cli("eval", "ours", "theirs", "source", "--source", "source", *SMALL).out.splitlines()
    assert max(map(len, lines)) <= 80
    kl = [float(lines[lines.index(name) + 1].split()[1]) for name in ("source", "ours", "theirs")]
    assert 0 == kl[0] < kl[1] < kl[2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_text_as_windows_saves_it_scores_the_same(cli, source, ours, text, encoding):
    clean = scores(cli, ours, "--source", source, "--text", text)
    text.write_text(TEXT, encoding=encoding, newline="\r\n")
    assert scores(cli, ours, "--source", source, "--text", text) == clean


def test_jsonl_is_scored_on_its_texts_and_not_its_syntax(cli, source, ours, tmp_path):
    found = []
    for extra in ({}, {"id": 123456}):
        file = tmp_path / "texts.jsonl"
        file.write_text("\n".join(json.dumps(extra | {"text": t}) for t in TEXT.split("\n")))
        found.append(scores(cli, ours, "--source", source, "--text", file))
    assert found[0] == found[1]


def test_windows_are_cut_to_the_context(cli, source, ours):
    result = cli("eval", ours, "--source", source, "--windows", 1, "--length", 999, "--json")
    assert "context is 256 tokens" in result.err
    assert 200 < json.loads(result.out)["tokens"] <= 256  # less the chats' prompts


def test_a_source_without_config_or_tokenizer_takes_convert_s_flags(cli, source, ours, tmp_path):
    lone = shutil.copy(source / "model.safetensors", tmp_path / "lone.safetensors")
    flags = ("--config", source / "config.json", "--tokenizer", source)
    assert scores(cli, ours, "--source", lone, *flags) == scores(cli, ours, "--source", source)


def test_another_network_is_scored_with_a_warning(cli, ours, tmp_path):
    save(tmp_path / "other", gpt2())
    result = cli("eval", ours, "--source", tmp_path / "other", *SMALL)
    assert result.status == 0
    assert "is not a conversion of" in result.err


def test_another_tokenizer_is_refused(cli, ours, tmp_path):
    save(tmp_path / "other", llama(tied=True))
    file = tmp_path / "other" / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["e"], ids["t"] = ids["t"], ids["e"]
    file.write_text(json.dumps(tokenizer))
    result = cli("eval", ours, "--source", file.parent, *SMALL)
    assert (result.status, result.out) == (1, "")
    assert "different tokenizers" in result.err


@pytest.mark.parametrize("content", [None, b"", b" \n\n"])
def test_a_missing_or_empty_text_is_named(cli, source, ours, tmp_path, content):
    file = tmp_path / "nothing.txt"
    if content is not None:
        file.write_bytes(content)
    result = cli("eval", ours, "--source", source, "--text", file)
    assert (result.status, result.out) == (1, "")
    assert "nothing.txt" in result.err


def rows_of(logits):
    return mx.array(logits.astype(np.float32)).__getitem__


def measure_divergence(tokens, source, model, vocabulary):
    targets = np.roll(tokens, -1, axis=1).ravel()
    return score_tokens(targets, source, [Predictions(model)], vocabulary)[0].divergence(
        slice(None), len(tokens)
    )
