import json
import struct

import pytest
import tiny_families as tiny
from reference_networks import assert_close, config_of, meta_logits
from stock_mlx_lm import stock_logits
from tiny_checkpoints import cut

LAYOUTS = [("v0", None), ("v1", None), ("v2", None), ("u8", None), ("u8", "<f2"), ("u8", "<f4")]


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(("version", "table_type"), LAYOUTS)
def test_each_layout_matches_the_reference(source, convert, refusal, version, table_type, tied):
    weights = tiny.write_llama2c(source, version, tied, table_type=table_type)
    flags = ()
    if tied and table_type == "<f4":  # such a file looks tied, whether or not its model was
        flags = ("--set", "tie_word_embeddings=true")
        assert " ".join(flags) in refusal(source)
    assert_close(stock_logits(convert(source, *flags)), meta_logits(weights))
    assert ("already quantized" in convert.err) == (version in ("v2", "u8"))


def test_training_checkpoint(source, convert):
    weights = tiny.write_training_checkpoint(source, norm_eps=1e-2)
    folder = convert(source / "ckpt.pt")
    assert_close(stock_logits(folder), meta_logits(weights, eps=1e-2))
    assert config_of(folder)["tie_word_embeddings"] is True


def test_an_odd_mlp_is_padded_so_that_it_is_quantized(source, convert, inspect):
    tiny.write_llama2c(source, "v0", hidden=72)
    folder = convert(source, "--method", "rtn", quantize=True)
    assert "model.layers.0.mlp.down_proj.weight" in inspect(folder)["quantized"]
    assert "warning" not in convert.err


def test_padding_is_not_counted_as_parameters(source, convert, inspect, cli):
    weights = tiny.write_llama2c(source, "v0", tied=False, hidden=72)
    count = sum(weight.size for weight in weights.values())
    folder = convert(source, "--bpw", 6, "--calibration-tokens", 128, quantize=True)
    bits = 8 * (folder / "model.safetensors").stat().st_size / count
    report = json.loads(cli("report", folder, "--json").out)
    scores = json.loads(cli("eval", folder, "--source", source, "--windows", 1, "--json").out)
    assert report["parameters"] == inspect(folder)["parameters"] == count
    assert report["bits_per_weight"] == scores["results"][0]["bits_per_weight"] == bits
    assert 5.5 < bits <= 6


@pytest.mark.parametrize("tokenizer", ["tok512.bin", "tok512.model"])
def test_stories260k_writes_its_expected_text(outside_data, convert, generate, tokenizer):
    stories = outside_data / "stories260K"
    folder = convert(stories / "stories260K.bin", "--tokenizer", stories / tokenizer)
    result = generate(folder, "", 200)
    assert result["text"] == (stories / "expected_greedy_200.txt").read_text()
    assert result["tokens"][:6] == [403, 407, 261, 378, 432, 383]


@pytest.mark.parametrize("bits", [8, 4])
def test_stories260k_still_tells_a_story(outside_data, convert, generate, bits):
    folder = convert(outside_data / "stories260K", "--bits", bits, quantize=True)
    assert generate(folder, "", 20)["text"].startswith("Once upon a time, there was a little")


def test_an_early_8_bit_llama_2_has_lost_its_classifier(tmp_path, refusal):
    file = tmp_path / "data.bin"
    with file.open("wb") as sparse:
        sparse.write(struct.pack("<7i", 4096, 11008, 32, 32, 32, 32000, 2048))
        sparse.truncate(6_608_394_540)
    assert "data.bin has no classifier" in refusal(file)


def _put(offset, value, form="<i"):
    def damage(file):
        data = bytearray(file.read_bytes())
        struct.pack_into(form, data, offset, value)
        file.write_bytes(data)

    return damage


FAULTS = {
    **{f"{v} cut": (v, lambda f: cut(f, 30000), "is cut short") for v in ("v0", "v1", "v2", "u8")},
    "header cut": ("v1", lambda f: cut(f, 100), "is cut short"),
    "empty": ("v0", lambda f: cut(f, 0), "is empty"),
    "web page": ("v0", lambda f: f.write_text("<html>Sign in</html>" * 9), "is a web page"),
    "too long": ("v0", lambda f: f.write_bytes(f.read_bytes() + bytes(8)), "is damaged: it does"),
    "later version": ("v1", _put(4, 3), "is version 3"),
    "huge vocabulary": ("v0", _put(20, 2**31 - 1), "is cut short"),
    "huge layer count": ("v1", _put(16, 2**31 - 1), "is damaged"),
    "no heads": ("v1", _put(20, 0), "is damaged"),
    "no group": ("v2", _put(37, 0), "is damaged: its group size"),
}


@pytest.mark.parametrize(("version", "damage", "message"), FAULTS.values(), ids=FAULTS)
def test_faults_name_the_file(source, refusal, version, damage, message):
    tiny.write_llama2c(source, version)
    damage(source / "model.bin")
    assert f"model.bin {message}" in refusal(source)


@pytest.mark.parametrize(("version", "offset"), [("v0", 400), ("v1", 256), ("u8", 32)])
def test_nan_is_refused(source, refusal, version, offset):
    tiny.write_llama2c(source, version)
    _put(offset, float("nan"), "<f")(source / "model.bin")
    assert "NaN" in refusal(source)


def test_a_float_file_cut_to_the_size_of_an_8_bit_one_is_not_misread(tmp_path, source, refusal):
    tiny.write_llama2c(tmp_path / "small", "u8")
    tiny.write_llama2c(source, "v0")
    cut(source / "model.bin", (tmp_path / "small" / "model.bin").stat().st_size)
    assert "model.bin is cut short" in refusal(source)


def test_two_models_in_a_folder_must_be_told_apart(source, refusal):
    tiny.write_llama2c(source, "v0")
    (source / "other.bin").write_bytes((source / "model.bin").read_bytes())
    assert "model.bin, other.bin" in refusal(source)


def test_another_models_tokenizer_is_refused(source, refusal):
    tiny.write_llama2c(source, "v0")
    (source / "tokenizer.bin").write_bytes(tiny.tiktoken_model())
    assert "522 tokens and the model has 320" in refusal(source)
