"""GGUF's types, sets of files, tokenizers and faults. The `gguf` package writes the files."""

import json
import shutil
import struct
from pathlib import Path

import gguf
import mlx.core as mx
import numpy as np
import pytest
import sentencepiece
import tiny_families
from converted import layers, tensors
from mlx_lm.utils import load_tokenizer

import mlxq
from mlxq.converters.containers.gguf_file import read_gguf
from mlxq.converters.tokenizers.gguf_vocabulary import from_gguf
from mlxq.errors import MlxqError

HERE = Path(__file__).parent
Kind = gguf.GGMLQuantizationType
UP = "model.layers.0.mlp.up_proj"
# Where a block's float16 scales lie, for the types that only llama.cpp's C can write.
SCALES_AT = {
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "IQ4_XS": (0,),
}


def stored(kind, shape):
    rng = np.random.default_rng(0)
    if kind not in SCALES_AT:
        return gguf.quantize(rng.normal(0, 0.1, shape).astype(np.float32), Kind[kind])
    blocks = rng.integers(
        256, size=(shape[0], gguf.GGML_QUANT_SIZES[Kind[kind]][1]), dtype=np.uint8
    )
    for at in SCALES_AT[kind]:
        blocks[:, at : at + 2] = rng.uniform(1e-4, 2e-4, (shape[0], 1)).astype("<f2").view(np.uint8)
    return blocks


def write(path, kind="Q4_0", change=lambda writer: None, architecture="llama", **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_block_count(1)
    writer.add_context_length(512)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(256)
    writer.add_head_count(4)
    vocabulary = read_gguf(HERE / "llama.gguf").metadata
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(vocabulary["tokenizer.ggml.tokens"])
    writer.add_token_types(vocabulary["tokenizer.ggml.token_type"])
    writer.add_eos_token_id(256)
    writer.add_tensor("token_embd.weight", stored("F16", (320, 256)))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(256, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", stored(kind, (256, 256)), raw_dtype=Kind[kind])
    change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def written(folder, layer=UP):
    """A layer's values by MLX's own arithmetic, and its record."""
    found, record = tensors(folder), layers(folder)[layer]
    words, *grids = (
        found[k] for k in (f"{layer}.{p}" for p in ("weight", "scales", "biases")) if k in found
    )
    grids = [grid.astype(mx.float32) for grid in grids] if grids[1:] else grids
    settings = {key: record[key] for key in ("bits", "group_size", "mode")}
    return np.array(mx.dequantize(words, *grids, dtype=mx.float32, **settings)), record


@pytest.mark.parametrize(
    ("kind", "bits", "error"),
    [
        ("Q4_0", 4, 0),
        ("Q4_1", 4, 0),
        ("Q5_0", 5, 0),
        ("Q5_1", 5, 0),
        ("Q8_0", 8, 0),
        ("MXFP4", 4, 0),
        ("Q4_K", 4, 1e-3),
        ("Q5_K", 5, 1e-3),
    ],
)
def test_a_type_that_fits_is_carried_over(kind, bits, error, tmp_path, listener, monkeypatch):
    monkeypatch.setattr("mlxq.tensors.chunks.CHUNK_WEIGHTS", 100 * 256)
    out = mlxq.convert(
        write(tmp_path / "a.gguf", kind), tmp_path / "out", method="rtn", listener=listener
    )
    expected, (found, record) = gguf.dequantize(stored(kind, (256, 256)), Kind[kind]), written(out)
    assert np.abs(found - expected).max() <= error * np.abs(expected).max()
    assert (record["bits"], record["group_size"], record["method"]) == (bits, 32, "carried")
    assert layers(out)["model.embed_tokens"]["bits"] == bits
    assert listener.warnings == []


@pytest.mark.parametrize(("kind", "bits"), [("Q2_K", 4), ("Q3_K", 4), ("IQ4_XS", 5), ("Q6_K", 8)])
def test_another_type_is_expanded_with_a_warning(kind, bits, tmp_path, listener):
    out = mlxq.convert(
        write(tmp_path / "a.gguf", kind), tmp_path / "out", method="rtn", listener=listener
    )
    expected, (found, record) = gguf.dequantize(stored(kind, (256, 256)), Kind[kind]), written(out)
    assert np.linalg.norm(found - expected) < 2 ** (1.2 - bits) * np.linalg.norm(expected)
    assert (record["bits"], record["method"]) == (bits, "rtn")
    assert any(kind in warning for warning in listener.warnings)


def test_the_folder_is_named_for_the_bits_that_it_has(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("convert", write(tmp_path / "Tiny-Q8_0.GGUF", "Q8_0"), "--calibration-tokens", 256)
    assert "Wrote Tiny-Q8_0-8bit" in result.out
    assert "the source's codes in 7 of 8 layers" in result.out
    card = (tmp_path / "Tiny-Q8_0-8bit/README.md").read_text()
    assert "--bits" not in card
    assert "was itself quantized" in card


def test_a_split_set_reads_as_one_file(tmp_path, weights):
    (folder := tmp_path / "split").mkdir()
    write(folder / "a.gguf", split_max_tensors=4)
    whole, files = weights(write(tmp_path / "a.gguf")), sorted(folder.iterdir())
    assert len(files) == 3
    for source in (folder, files[0], files[2]):
        np.testing.assert_equal(weights(source), whole)
    with pytest.raises(MlxqError, match="is one of 3 files"):
        weights(shutil.copy(files[0], tmp_path / "renamed.gguf"))
    files[1].unlink()
    with pytest.raises(MlxqError, match=r"00002-of-00003\.gguf is missing"):
        weights(folder)


def test_a_setting_that_mlxq_does_not_know_is_refused_until_it_is_unset(tmp_path, read, listener):
    def add_keys(writer):
        writer.add_logit_scale(0.5)
        writer.add_expert_group_count(0)
        writer.add_string("quantizer.host", "a")

    file = write(tmp_path / "a.gguf", change=add_keys)
    with pytest.raises(MlxqError, match=r"add --set llama\.logit_scale=null\.$"):
        read(file)
    assert "llama" not in read(file, settings={"llama.logit_scale": None}).config
    assert listener.warnings == []


def test_gemma_4_stops_where_llama_cpp_stops(tmp_path, read):
    tokens = read_gguf(HERE / "llama.gguf").metadata["tokenizer.ggml.tokens"]
    tokens[300:304] = ["<eos>", "<turn|>", "<|tool_response>", "<tool_call|>"]
    file = write(tmp_path / "a.gguf", change=lambda writer: writer.add_token_list(tokens))
    assert read(file).config["eos_token_id"] == [256, 300, 301, 302]


def test_a_folder_of_several_is_refused_but_a_projector_is_none(tmp_path, read):
    for name in ("a.gguf", "mmproj-F16.gguf"):
        write(tmp_path / name)
    for source in (tmp_path, tmp_path / "a.gguf"):
        with pytest.raises(MlxqError, match=r"mmproj-F16\.gguf.*--text-only"):
            read(source)
        read(source, text_only=True)
    write(tmp_path / "b.gguf")
    with pytest.raises(MlxqError, match=r"several GGUF models: a\.gguf"):
        read(tmp_path, text_only=True)


def test_the_template_licence_and_end_tokens_come_along(tmp_path):
    def describe(writer):
        writer.add_chat_template("{{ messages[0].content }}!")
        writer.add_eot_token_id(258)
        writer.add_license("mit")

    out = mlxq.convert(write(tmp_path / "a.gguf", change=describe), tmp_path / "out", method="rtn")
    chat = [{"role": "user", "content": "é"}]
    assert load_tokenizer(out).apply_chat_template(chat) == list("é!".encode())
    assert json.loads((out / "config.json").read_text())["eos_token_id"] == [256, 258]
    assert "license: mit" in (out / "README.md").read_text()


def test_a_scored_vocabulary_cuts_text_as_sentencepiece_does():
    theirs = sentencepiece.SentencePieceProcessor(model_proto=tiny_families.sentencepiece_model())
    ids = range(len(theirs))
    kinds = {2: theirs.is_unknown, 3: theirs.is_control, 6: theirs.is_byte}
    stated = {
        "model": "llama",
        "tokens": [*map(theirs.id_to_piece, ids)],
        "scores": [*map(theirs.get_score, ids)],
        "token_type": [next((k for k, test in kinds.items() if test(n)), 1) for n in ids],
        "bos_token_id": theirs.bos_id(),
    }
    ours, _ = from_gguf({f"tokenizer.ggml.{k}": v for k, v in stated.items()}, Path("a.gguf"))
    text = "the cat sat on the mat, é 你好\n12"
    assert ours.encode(text).ids == theirs.encode(text, add_bos=True)
    metadata = {f"tokenizer.ggml.{k}": v for k, v in stated.items()} | {
        "general.architecture": "phi3"
    }
    phi, _ = from_gguf(metadata, Path("a.gguf"))
    assert phi.encode("</s>\nthe").ids == ours.encode("</s>the").ids != ours.encode("</s>\nthe").ids


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"architecture": "rwkv7"}, "architecture rwkv7"),
        ({"architecture": "clip"}, "no language model"),
        ({"change": lambda w: w.add_type("adapter")}, "its type is adapter"),
        ({"change": lambda w: w.add_causal_attention(False)}, "for embeddings"),
        ({"change": lambda w: w.add_tokenizer_pre("new")}, "'new'.*--tokenizer"),
        ({"change": lambda w: w.add_head_count_kv(2)}, "attn_k.weight does not fit"),
        ({"change": lambda w: w.add_rope_dimension_count(128)}, "more than a head's size"),
        ({"change": lambda w: w.add_array("nested", [[1]])}, "nested list"),
        ({"change": lambda w: w.add_tensor("blk.0.ffn_up.scale", np.ones(1, "f"))}, "no place"),
        (
            {"change": lambda w: w.add_tensor("rope_freqs.weight", np.arange(1, 33, dtype="f"))},
            "no RoPE scaling",
        ),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(options, words, tmp_path, read):
    with pytest.raises(MlxqError, match=words):
        read(write(tmp_path / "a.gguf", **options))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-100], "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: b"GGUF" + struct.pack(">I", 3) + data[8:], "little-endian"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "over the limit"),
        (lambda data: data[:24] + struct.pack("<Q", 2**40) + data[32:], "over the limit"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "LFS"),
    ],
)
def test_a_damaged_file_is_refused(damage, words, tmp_path, read):
    path = write(tmp_path / "a.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(MlxqError, match=words):
        read(path)
