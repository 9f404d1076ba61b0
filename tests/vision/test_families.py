"""Each family's one folder, against transformers, in stock mlx-vlm and stock mlx-lm."""

import json

import mlx.core as mx
import numpy as np
import pytest
from stock_mlx_lm import distance, mixture_distance, stock_logits
from tiny_multimodal import (
    FAMILIES,
    seeing_model,
    stock_inputs,
    stock_vlm_logits,
    torch_logits_with,
)
from tiny_transformers import TOKENS, torch_logits

each_family = pytest.mark.parametrize("family", FAMILIES)


@each_family
def test_mlx_vlm_computes_what_transformers_does_with_a_picture(family, folder_of, circle):
    folder = folder_of(family)
    inputs = stock_inputs(folder, circle)
    # With a picture's tokens seeing one another, mlx-vlm's Gemma 4 differs on those tokens.
    kept = np.s_[:, -20:] if family == "gemma4_moe" else np.s_[:]
    expected = torch_logits_with(family, inputs)[kept]
    measure = mixture_distance if "moe" in family else distance
    error = measure(stock_vlm_logits(folder, inputs)[kept], expected)
    assert error < 0.05
    other = inputs | {"pixel_values": -mx.array(np.array(inputs["pixel_values"]))}
    assert distance(torch_logits_with(family, other)[kept], expected) > 3 * error


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "idefics3"])
def test_mlx_lm_computes_what_transformers_does_on_text(family, folder_of):
    error = distance(stock_logits(folder_of(family), TOKENS), torch_logits(seeing_model(family)))
    assert error < 0.05


@each_family
def test_the_report_and_the_card_tell_of_pictures(family, folder_of):
    report = json.loads((folder_of(family) / "mlxq-report.json").read_text())
    assert 0 < report["picture_quality"]["kl"] < 0.01
    assert report["calibration"]["pictures"] == 2
    card = (folder_of(family) / "README.md").read_text()
    assert "pipeline_tag: image-text-to-text" in card and "mlx_vlm.generate" in card
    assert f"| Answers about pictures | {report['picture_quality']['kl']:.4f}" in card
    assert ("mlx_lm.generate" in card) == (family != "idefics3")


@each_family
def test_generation_picks_the_tokens_that_mlx_vlm_would(family, folder_of, circle, cli):
    folder = folder_of(family)
    result = cli("generate", folder, "--image", circle, "-p", "What is it?", "-m", 12, "--json")
    tokens, inputs = json.loads(result.out)["tokens"], stock_inputs(folder, circle)
    start, added = inputs["input_ids"].shape[1], mx.array([tokens])
    for key in ("input_ids", "token_type_ids", "mm_token_type_ids"):
        if key in inputs:
            inputs[key] = mx.concatenate([inputs[key], added * (key == "input_ids")], axis=1)
    logits = stock_vlm_logits(folder, inputs)[0, start - 1 : -1]
    assert len(tokens) > 3
    assert np.max(logits.max(-1) - logits[np.arange(len(tokens)), tokens]) < 0.01 * logits.std()
