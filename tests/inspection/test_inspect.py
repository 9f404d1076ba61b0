import json

import mlx.core as mx
import numpy as np
import pytest
import tiny_families as tiny
from tiny_checkpoints import INDEX, UP, cut, drop, gpt2, llama, poke, save

SOURCES = {
    "Hugging Face": lambda folder: save(folder, gpt2()),
    "Meta Llama": lambda folder: tiny.write_meta(folder, shards=2),
    "llama2.c v2": lambda folder: tiny.write_llama2c(folder, "v2"),
    "int8 manifest": tiny.write_int8_manifest,
    "weight manifest": lambda folder: tiny.write_weight_manifest(folder, llama(), with_config=True),
    "plain GPT": lambda folder: tiny.write_plain_gpt(folder, n_head=4, **tiny.USUAL_GPT),
    "OLMo in AI2's layout": tiny.write_olmo,
}
PASTES = {
    "table": lambda lines: "".join(f"| {line} | |\n" for line in lines).encode(),
    "title and footer": lambda lines: "\n".join(["m / index", "[raw]", *lines, "© {x}"]).encode(),
    "line numbers": lambda lines: "".join(f"{n}\t{x}\r\n" for n, x in enumerate(lines)).encode(),
    "code fence": lambda lines: "\n".join(["```json", *lines, "```"]).encode("utf-8-sig"),
    "one line": lambda lines: f"index.json {' '.join(lines)}".encode("utf-8-sig"),
}


@pytest.mark.parametrize(("family", "write"), SOURCES.items(), ids=SOURCES)
def test_predicts_what_convert_writes(source, inspect, convert, family, write):
    write(source)
    found = inspect(source)
    assert (found["family"], found["missing"], found["problems"]) == (family, [], [])
    folder = convert(source, "--bits", 3, "--method", "rtn", "--dtype", "float16", quantize=True)
    written = sum(t.nbytes for t in mx.load(str(folder / "model.safetensors")).values())
    assert {size["bits"]: size["bytes"] for size in found["sizes"]}[3] == written


def test_sizes_and_parameters_are_the_sources(source, inspect):
    weights = tiny.write_llama2c(source, "v2", tied=False)
    found = inspect(source)
    assert found["parameters"] == sum(weight.size for weight in weights.values())
    assert (found["layers"], found["types"]) == (2, {"int8": 16, "float32": 5})
    assert found["dimensions"] == {
        **{"width": 64, "mlp_width": 72, "heads": 8, "kv_heads": 2},
        **{"vocabulary": 320, "context": 64},
    }
    assert found["quantized"]["layers.0.attention.wq.weight"] == "8 bits in groups of 64"


def test_a_converted_folder(source, inspect, convert):
    save(source)
    folder = convert(source, "--method", "rtn", "--layer", "*.0.*=8", quantize=True)
    found = inspect(folder, "--stats")
    assert found["parameters"] == inspect(source)["parameters"]
    assert found["quantized"][UP] == "8 bits in groups of 64"
    assert found["quantized"]["lm_head.weight"] == "4 bits in groups of 64"
    (row,) = (row for row in found["stats"] if row["name"] == UP)
    assert row["max"] == pytest.approx(llama()[1][UP].max(), rel=0.01)


def test_stats_by_kind_of_tensor(source, cli):
    weights = tiny.write_meta(source, shards=2)
    wanted = ["-" * 24, "layers.N.attention.wk.weight layer_size=1024"]
    for layer in range(2):
        weight = weights[f"layers.{layer}.attention.wk.weight"]
        low, high = float(weight.min()), float(weight.max())
        wanted.append(f"l={layer} min={low:.6f} max={high:.6f} scale={(high - low) / 255:.6f}")
    assert "\n".join(wanted) in cli("inspect", source, "--stats").out


def test_stats_of_whatever_is_there(source, inspect):
    save(source, poke(llama(), UP, (0, 0), np.nan), shards=2)
    where = json.loads((source / INDEX).read_text())["weight_map"]
    (gone,) = set(where.values()) - {where[UP]}
    (source / gone).unlink()
    found = inspect(source, "--stats")
    stats = {row["name"]: row["max"] for row in found["stats"]}
    assert stats.keys() == {name for name, file in where.items() if file != gone}
    assert stats[UP] is None and gone in found["problems"][0]
    assert found["parameters"] == sum(weight.size for weight in llama()[1].values())


def test_names_what_is_missing(tmp_path, source, inspect):
    save(source, drop(llama(), UP))
    assert inspect(source)["missing"] == [UP]
    tiny.write_plain_gpt(tmp_path / "gpt", **tiny.USUAL_GPT)
    assert "--set num_attention_heads" in inspect(tmp_path / "gpt")["problems"][0]
    assert inspect(tmp_path / "gpt", "--set", "n_head=4")["problems"] == []


def test_a_source_with_no_tokenizer_is_not_ready(source, inspect):
    save(source)
    (source / "tokenizer.json").unlink()
    assert "no tokenizer" in inspect(source)["problems"][0]


@pytest.mark.parametrize("paste", PASTES.values(), ids=PASTES)
def test_an_index_as_pasted(tmp_path, source, inspect, paste):
    weights = tiny.write_plain_gpt(source)
    (tmp_path / "pasted.txt").write_bytes(paste((source / INDEX).read_text().splitlines()))
    found = inspect(tmp_path / "pasted.txt")
    assert (found["family"], found["layers"]) == ("plain GPT, by its index", 2)
    assert (found["tensors"], found["sizes"]) == (len(weights), [])


def test_the_sample_indexes(outside_data, inspect):
    olmo, gpt, gemma = (
        inspect(outside_data / "manifests" / name)
        for name in (
            "olmo-7b-4bit.index.txt",
            "plain-gpt.index.txt",
            "gemma4-e2b.weight_manifest.json",
        )
    )
    assert (olmo["layers"], olmo["tensors"], olmo["stored_bytes"]) == (32, 388, 4_170_743_808)
    assert len(olmo["quantized"]) == 129 and not olmo["missing"]
    assert (gpt["layers"], gpt["stored_bytes"], gpt["quantized"]) == (24, 6_484_624_384, {})
    assert (gemma["model_type"], gemma["layers"], gemma["partial"]) == ("gemma4_text", 35, True)
    assert {"embed_tokens_per_layer.weight", "layers.34.layer_scalar"} < set(gemma["missing"])
    assert len(gemma["sizes"]) == 7


def test_damage_that_leaves_nothing_to_tell_is_an_error(source, cli):
    tiny.write_llama2c(source, "v0")
    cut(source / "model.bin", 5000)
    result = cli("inspect", source)
    assert (result.status, result.out) == (1, "")
    assert "model.bin is cut short" in result.err


def test_names_cannot_drive_the_terminal(tmp_path, cli):
    names = ["a\x1b[2J\n\ud800.weight", "a\x1b[2J\n\ud800.scales"]
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(names, "a")}))
    result = cli("inspect", tmp_path / INDEX)
    assert "a\\x1b[2J" in result.out and "\x1b" not in result.out
