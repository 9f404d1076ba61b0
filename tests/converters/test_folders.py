"""Weight files, tensors, heads and side files of a Hugging Face folder."""

import json
import os
import threading

import mlx.core as mx
import numpy as np
import pytest
import tiny_checkpoints as tiny
from tiny_checkpoints import EMBED, HEAD, INDEX, add, drop, gpt2, llama

from mlxq.converters.source import open_checkpoint
from mlxq.errors import MlxqError
from mlxq.network.build import build_network
from mlxq.tensors import extents
from mlxq.tensors.checkpoint import SourceOptions

ONES = np.ones(128, np.float32)
TABLE = gpt2()[1]["wte.weight"]


@pytest.fixture
def saved(tmp_path):
    def save(model=None, **options):
        tiny.save(tmp_path / "src", model, **options)
        return tmp_path / "src"

    return save


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (llama(num_hidden_layers=1), "model.layers.1.*no place"),
        (llama(num_hidden_layers=3), "lacks.*model.layers.2"),
        (add(llama(), {"model.layers.0.self_attn.q_proj.bias": ONES}), "q_proj.bias.*no place"),
        (add(llama(), {"model.layers.0.self_attn.q_norm.weight": ONES}), "q_norm.*no place"),
        (add(llama(), {"lm_head.bias": np.ones(320, np.float32)}), "lm_head.bias.*no place"),
        (add(llama(), {tiny.UP: llama()[1][tiny.UP].T}), r"up_proj.*\[128, 256\]"),
        (drop(llama(), HEAD), "lacks lm_head.weight.*tie_word_embeddings=true"),
        (drop(llama(), EMBED), "lacks.*embed_tokens"),
        (add(gpt2(), {HEAD: TABLE + 1}), "lm_head.weight differs"),
        (gpt2(tie_word_embeddings=False), "lacks lm_head.weight"),
        (tiny.poke(llama(), HEAD, (319, 127), -np.inf), "lm_head.weight holds NaN or infinity"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(model, message, saved, read):
    with pytest.raises(MlxqError, match=message):
        read(saved(model))


def renamed(model, old, new):
    return model[0], {name.replace(old, new, 1): array for name, array in model[1].items()}


@pytest.mark.parametrize(
    ("model", "plain"),
    [
        (renamed(llama(tied=True), EMBED, HEAD), llama(tied=True)),
        (renamed(llama(tied=True), "model.", ""), llama(tied=True)),
        (add(gpt2("transformer."), {HEAD: TABLE}), gpt2()),
        (add(gpt2(tie_word_embeddings=False), {HEAD: TABLE}), gpt2()),
        (drop(llama(model_type="xverse"), "tie_word_embeddings"), llama()),
        (add(llama(), {"model.layers.0.self_attn.rotary_emb.inv_freq": ONES}), llama()),
        (add(llama(num_nextn_predict_layers=1), {"model.layers.2.enorm.weight": ONES}), llama()),
    ],
    ids=["only_head", "bare_body", "head_twice", "untied_but_equal", "no_key", "buffer", "draft"],
)
def test_other_ways_to_save_a_model_give_the_same(model, plain, tmp_path, weights, listener):
    tiny.save(tmp_path / "odd", model)
    tiny.save(tmp_path / "plain", plain)
    np.testing.assert_equal(weights(tmp_path / "odd"), weights(tmp_path / "plain"))
    assert listener.warnings == []


def test_shards_without_their_index_are_found_or_missed_by_name(saved, weights):
    source = saved(shards=2)
    (source / INDEX).unlink()
    np.testing.assert_equal(weights(source), llama()[1])
    (source / tiny.SHARD2).unlink()
    with pytest.raises(MlxqError, match=f"{tiny.SHARD2} is missing"):
        weights(source)


def test_two_whole_saves_in_one_folder_are_not_chosen_between(saved, read):
    source = saved()
    tiny.write_shards(source, llama(seed=1)[1], 2)
    with pytest.raises(MlxqError, match="two saves"):
        read(source)


def test_an_index_of_another_save_is_refused(saved, read):
    source = saved(shards=2)
    tiny.write_shards(source, dict(reversed(llama()[1].items())) | {"x": ONES}, 2, index=False)
    tiny.write_safetensors(source / tiny.SHARD2, {"x": ONES})
    with pytest.raises(MlxqError, match="different saves"):
        read(source)


def test_files_may_be_links_as_in_the_hub_cache(saved, tmp_path, weights):
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(saved(shards=2).iterdir())):
        (snapshot / file.name).symlink_to(file.rename(tmp_path / f"blob{number}"))
    np.testing.assert_equal(weights(snapshot), llama()[1])


def test_json_files_read_the_same_with_a_bom(saved, listener):
    source = saved(shards=2)
    tiny.write_json(source / "generation_config.json", {"eos_token_id": [1, 2]})
    plain = open_checkpoint(str(source), SourceOptions(), listener)
    for file in source.glob("*.json"):
        text = file.read_text(encoding="utf-8").replace("\n", "\r\n")
        file.write_bytes(text.encode("utf-8-sig"))
    odd = open_checkpoint(str(source), SourceOptions(), listener)
    assert (odd.config, odd.files) == (plain.config, plain.files)
    assert odd.tensors.keys() == plain.tensors.keys()


def test_files_that_are_copied_become_utf8(saved, listener):
    source = saved()
    tiny.write_json(source / "generation_config.json", {"eos_token_id": [1, 2]})
    (source / "chat_template.jinja").write_text("Zoë: {{ messages[0].content }}", "utf-8")
    plain = open_checkpoint(str(source), SourceOptions(), listener).files
    for name in plain:
        (source / name).write_bytes(plain[name].decode().encode("utf-16"))
    assert open_checkpoint(str(source), SourceOptions(), listener).files == plain


def test_every_stop_token_reaches_the_config(saved, read):
    source = saved(llama(eos_token_id=[7, 8]))
    tiny.write_json(source / "generation_config.json", {"eos_token_id": [8, 9]})
    assert read(source).config["eos_token_id"] == [7, 8, 9]
    tiny.write_json(source / "generation_config.json", {"eos_token_id": "</s>"})
    with pytest.raises(MlxqError, match=r"generation_config\.json: eos_token_id"):
        read(source)


def end_token_added(source):
    added = json.loads((source / "tokenizer.json").read_text())["added_tokens"][-1]
    added |= {"id": tiny.VOCAB, "content": "<|im_end|>"}
    tiny.edit_json(source / "tokenizer.json", lambda value: value["added_tokens"].append(added))
    tiny.update_json(source / "tokenizer_config.json", eos_token="<|im_end|>")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (end_token_added, "token 320 as an end"),
        (tiny.put("generation_config.json", '{"eos_token_id": 128009}'), "token 128009 as an end"),
        (tiny.put("finetuned.pth", ""), "not read: finetuned.pth"),
    ],
)
def test_signs_of_another_model_than_was_meant_get_a_warning(
    change, message, saved, read, listener
):
    change(source := saved())
    read(source)
    assert [message in warning for warning in listener.warnings] == [True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: (s / "generation_config.json").symlink_to("../blobs/0"), "link to a missing"),
        (tiny.put("chat_template.jinja", tiny.POINTER), "jinja is a Git LFS pointer"),
        (tiny.put("chat_template.jinja", ""), "jinja is empty"),
        (tiny.put("merges.txt", "<!DOCTYPE html>"), "txt is a web page"),
    ],
)
def test_a_side_file_that_did_not_arrive_is_refused(change, message, saved, read):
    change(source := saved())
    with pytest.raises(MlxqError, match=message):
        read(source)


def test_a_training_runs_folder_names_its_checkpoints(saved, read):
    with pytest.raises(MlxqError, match="Name a folder in it: src"):
        read(saved().parent)


def test_a_pth_tar_is_found_in_its_folder(saved, weights):
    tiny.write_torch((source := saved(shards=0)) / "model_best.pth.tar", llama()[1])
    np.testing.assert_equal(weights(source), llama()[1])


@pytest.mark.parametrize("has_advice", [True, False])
def test_reading_ahead_covers_a_tensors_bytes(has_advice, saved, read, monkeypatch):
    source, reached = saved(gpt2()), []
    tensor = read(source).weights["model.h.1.mlp.c_fc.weight"]  # transposed by sanitize
    monkeypatch.setattr(extents, "_DISCARDED_BYTES", 1000)
    monkeypatch.setattr(os, "pread", lambda _, count, at: reached.append((at, count)))
    monkeypatch.setattr(os, "POSIX_FADV_WILLNEED", 3, raising=False)
    advise = (lambda _, at, count, __: reached.append((at, count))) if has_advice else None
    monkeypatch.setattr(os, "posix_fadvise", advise, raising=False)
    before = set(threading.enumerate())
    extents.read_ahead(tensor.extents)
    for thread in set(threading.enumerate()) - before:
        thread.join()
    data = (source / "model.safetensors").read_bytes()
    found = b"".join(data[at : at + count] for at, count in reached)
    assert found == gpt2()[1]["h.1.mlp.c_fc.weight"].tobytes()


def test_code_travels_and_runs_only_when_trusted(saved, tmp_path, read, listener):
    source = saved(llama(model_file="mine.py"))
    mark = tmp_path / "ran"
    code = f"from mlx_lm.models.llama import *\nopen({json.dumps(str(mark))}, 'w').close()"
    (source / "mine.py").write_text(code)
    (source / "train.py").write_text("")
    with pytest.raises(MlxqError, match="--trust-remote-code"):
        read(source)
    assert not mark.exists()
    files = open_checkpoint(str(source), SourceOptions(trust_remote_code=True), listener).files
    assert [name for name in files if name.endswith(".py")] == ["mine.py"]


def test_base_is_refused_where_nothing_reads_it(saved, read):
    with pytest.raises(MlxqError, match="--base"):
        read(saved(), base="other")


@pytest.mark.parametrize("fused", [False, True])
def test_loading_stacked_experts_reads_only_their_own_tensors(fused, saved, listener):
    config, tensors = llama(model_type="mixtral", num_local_experts=8, num_experts_per_tok=2)
    tensors = {name: array for name, array in tensors.items() if ".mlp." not in name}
    shapes = {"block_sparse_moe.gate.weight": (8, 128)}
    for expert in range(8):
        for name, shape in {"w1": (256, 128), "w2": (128, 256), "w3": (256, 128)}.items():
            shapes[f"block_sparse_moe.experts.{expert}.{name}.weight"] = shape
    if fused:
        shapes = {"mlp.experts.gate_up_proj": (8, 512, 128), "mlp.experts.down_proj": (8, 128, 256)}
        shapes["mlp.gate.weight"] = (8, 128)
    for layer in range(2):
        tensors |= {f"model.layers.{layer}.{n}": np.ones(s, np.float32) for n, s in shapes.items()}
    source = str(saved((config, tensors)))
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    network = build_network(open_checkpoint(source, SourceOptions(), listener), listener)
    for tensor in network.weights.values():
        mx.eval(tensor.load())
    largest = max(tensor.nbytes for tensor in network.weights.values())  # a seventh of the model
    assert mx.get_peak_memory() - before < (3.2 if fused else 2.2) * largest


def test_a_class_that_cannot_tie_gets_a_copy_of_the_embedding(saved, weights):
    scales = {"dim_model_base": 64, "scale_depth": 1.4, "scale_emb": 12}
    found = weights(saved(llama(tied=True, model_type="minicpm", **scales)))
    np.testing.assert_array_equal(found[HEAD], found[EMBED])
