import json

import numpy as np
import pytest
import tiny_families as tiny
from reference_networks import assert_close, config_of, random_model, transformers_logits
from stock_mlx_lm import stock_logits
from tiny_checkpoints import cut, edit_json

from mlxq.text.tokenizer import load_folder_tokenizer


def test_shakespeare_matches_its_golden_logits(outside_data, convert, generate):
    source = outside_data / "shakespeare-quick"
    golden, folder = json.loads((source / "golden.json").read_text()), convert(source)
    prompt = load_folder_tokenizer(folder, config_of(folder)).encode(golden["prompt"])
    chosen = [step["argmax"] for step in golden["steps"]]
    logits = stock_logits(folder, [prompt + chosen[:-1]])[0, len(prompt) - 1 :]
    for row, step in zip(logits, golden["steps"], strict=True):
        assert_close(row[[t["token"] for t in step["top5"]]], [t["logit"] for t in step["top5"]])
    assert generate(folder, golden["prompt"], 16)["text"] == "I will the stall"


@pytest.mark.parametrize("bits", [8, 4])
def test_shakespeare_still_writes_words(outside_data, convert, generate, bits):
    folder = convert(outside_data / "shakespeare-quick", "--bits", bits, quantize=True)
    words = generate(folder, "ROMEO: ", 30)["text"].split()
    assert words[0] == "I" and "the" in words


def test_matches_transformers_gpt2(source, convert):
    w = tiny.write_int8_manifest(source)
    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": 16}
    model = random_model("gpt2", vocab_size=len(tiny.CHARSET), **sizes)
    heads = [w[f"layer0.head{head}.w{role}"] for role in "qkv" for head in range(2)]
    state = {"wte.weight": w["tok-emb"], "wpe.weight": w["pos-emb"]}
    state |= {"h.0.attn.c_attn.weight": np.hstack(heads), "h.0.attn.c_proj.weight": w["layer0.wo"]}
    state |= {"h.0.mlp.c_fc.weight": w["layer0.w-up"], "h.0.mlp.c_proj.weight": w["layer0.w-down"]}
    for theirs, ours in (("h.0.ln_1", "layer0.ln1"), ("h.0.ln_2", "layer0.ln2"), ("ln_f", "ln-f")):
        state |= {f"{theirs}.weight": w[f"{ours}.g"], f"{theirs}.bias": w[f"{ours}.b"]}
    for name, tensor in model.transformer.state_dict().items():
        tensor.numpy()[:] = state.get(name, 0)
    tokens = np.arange(16)[None] * 2
    assert_close(stock_logits(convert(source), tokens), transformers_logits(model, tokens))
    assert "already quantized" in convert.err


def test_a_token_is_a_character(source, convert):
    tiny.write_int8_manifest(source)
    folder = convert(source)
    tokenizer = load_folder_tokenizer(folder, config_of(folder))
    assert tokenizer.encode(" a,é\n你") == [tiny.CHARSET.index(c) for c in " a,é\n?"]
    assert tokenizer.decode(tokenizer.encode(" a , b .\n")) == " a , b .\n"
    assert not tokenizer.stop_ids


def test_generation_slides_past_the_context(source, convert, generate):
    tiny.write_int8_manifest(source, context=8)
    folder, prompt = convert(source), "the cat"
    tokens = [tiny.CHARSET.index(character) for character in prompt]
    for _ in range(12):
        tokens.append(int(stock_logits(folder, [tokens[-8:]])[0, -1].argmax()))
    assert generate(folder, prompt, 12)["tokens"] == tokens[len(prompt) :]


def _manifest(change):
    return lambda folder: edit_json(folder / "manifest.json", change)


def _tensor(place, **changes):
    return _manifest(lambda manifest: manifest["tensors"][place].update(changes))


def _shifted(place, by):
    def change(manifest):
        manifest["tensors"][place]["offset"] += by

    return _manifest(change)


FAULTS = {
    "cut short": (lambda f: cut(f / "model.bin", 5000), "model.bin is cut short"),
    "no blob": (lambda f: (f / "model.bin").unlink(), "model.bin is missing"),
    "a larger model's blob": (
        lambda f: (f / "model.bin").write_bytes((f / "model.bin").read_bytes() * 2),
        "model.bin is longer than",
    ),
    "web page": (lambda f: (f / "manifest.json").write_text("<html>"), "manifest.json is a web"),
    "cut manifest": (lambda f: cut(f / "manifest.json", 900), "manifest.json is not valid JSON"),
    "early offset": (_shifted(3, -1), "manifest.json has a wrong offset"),
    "late offset": (_shifted(3, 1), "manifest.json has a wrong offset"),
    "past the end": (_shifted(-1, 1), "manifest.json has a wrong offset"),
    "negative offset": (_tensor(0, offset=-1), "tok-emb has no valid offset"),
    "huge shape": (_tensor(-1, shape=[2**30, 2**20]), "model.bin is cut short"),
    "transposed": (_tensor(2, shape=[16, 32]), "its dims give [32, 16]"),
    "NaN scale": (_tensor(0, scale=float("nan")), "scale must be"),
    "tensor missing": (_manifest(lambda m: m["tensors"].pop(4)), "lacks layer0.head0.wv"),
    "tensor twice": (_tensor(1, name="tok-emb"), "lists tok-emb twice"),
    "short charset": (_manifest(lambda m: m.update(charset="abc")), "lists tok-emb"),
    "wrong heads": (_manifest(lambda m: m["dims"].update(n_head=3)), "d_head times n_head"),
}


@pytest.mark.parametrize(("damage", "message"), FAULTS.values(), ids=FAULTS)
def test_faults_are_named(source, refusal, damage, message):
    tiny.write_int8_manifest(source)
    damage(source)
    assert message in refusal(source)
