import numpy as np
import pytest
import tiny_families as tiny
from reference_networks import assert_close, plain_gpt_logits
from stock_mlx_lm import stock_logits
from tiny_checkpoints import write_tokenizer, write_torch

USUAL = "--set hidden_act=gelu --set layer_norm_eps=1e-05 --set norm_first=true"
SETTINGS = ("--set", "num_attention_heads=4", *USUAL.split())


def test_nothing_is_guessed(source, convert, refusal):
    weights = tiny.write_plain_gpt(source)
    assert_close(stock_logits(convert(source, *SETTINGS)), plain_gpt_logits(weights, 4))
    assert refusal(source, *SETTINGS[:2]).endswith(USUAL)


def test_its_config_and_set_give_the_rest(source, convert):
    weights = tiny.write_plain_gpt(source, n_head=8, activation="ReLU", layer_norm_epsilon=0.01)
    folder = convert(source, "--set", "norm_first=false", "--set", "num_heads=2")
    assert_close(stock_logits(folder), plain_gpt_logits(weights, 2, "relu", 0.01, False))
    assert "warning" not in convert.err


def test_from_a_lone_pth(source, convert):
    weights = tiny.plain_gpt_weights()
    source.mkdir()
    write_torch(source / "gpt.pth", {"state_dict": {f"module.{k}": v for k, v in weights.items()}})
    write_tokenizer(source)
    assert_close(stock_logits(convert(source / "gpt.pth", *SETTINGS)), plain_gpt_logits(weights, 4))


def test_generates_with_the_installed_class(source, convert, generate):
    weights, tokens = tiny.write_plain_gpt(source), [ord("a"), ord("b")]
    folder = convert(source, *SETTINGS)
    (folder / "plain_gpt.py").write_text("raise SystemExit('the folder's code was run')")
    for _ in range(8):
        tokens.append(int(plain_gpt_logits(weights, 4, tokens=np.array([tokens]))[0, -1].argmax()))
    assert generate(folder, "ab", 8)["tokens"] == tokens[2:]


def test_quantizes_and_converts_again(source, convert, generate):
    wanted = plain_gpt_logits(tiny.write_plain_gpt(source), 4)
    folder = convert(source, *SETTINGS, "--bits", 8, "--calibration-tokens", 128, quantize=True)
    assert len(generate(folder, "a", 4)["tokens"]) == 4
    for found in (stock_logits(folder), stock_logits(convert(folder))):
        assert np.linalg.norm(found - wanted) < 0.03 * np.linalg.norm(wanted)


def test_an_unquantized_folder_converts_again(source, convert):
    weights = tiny.write_plain_gpt(source)
    folder = convert(convert(source, *SETTINGS))
    assert_close(stock_logits(folder), plain_gpt_logits(weights, 4))
    assert "warning" not in convert.err


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "Add --set num_attention_heads=N"),
        ({"n_head": 5}, "does not divide the width of 64"),
        ({"n_head": 4, "activation": "mish"}, "'mish' is not one of"),
        ({"n_head": 4, "n_layer": 3}, "holds 2 layers"),
        ({"n_head": 4, "num_heads": 8}, "n_head=4 and num_heads=8"),
    ],
)
def test_settings_that_do_not_fit(source, refusal, config, message):
    tiny.write_plain_gpt(source, **config)
    usual = USUAL.split()[2 * ("activation" in config) :]
    assert message in refusal(source, *usual)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("output_head.bias", None),
        ("layers.1.mlp.2.weight", np.ones((128, 64), np.float32)),
        ("layers.1.gate.weight", np.ones((64, 64), np.float32)),
        ("layer_norm.bias", np.full(64, np.inf, np.float32)),
    ],
)
def test_tensors_that_do_not_fit(source, refusal, name, tensor):
    weights = tiny.plain_gpt_weights() | {name: tensor}
    tiny.write_plain_gpt(source, {k: v for k, v in weights.items() if v is not None})
    assert name in refusal(source, *SETTINGS)
