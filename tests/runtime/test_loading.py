import json
import shutil

import numpy as np
import pytest
from stock_mlx_lm import stock_tokens
from tiny_checkpoints import (
    EMBED,
    HEAD,
    INDEX,
    UP,
    Q,
    add,
    cut,
    drop,
    llama,
    poke,
    quantized,
    save,
    update_json,
    write_json,
    write_safetensors,
)
from tiny_families import write_olmo
from tiny_runners import our_tokens

from mlxq.models import own_classes
from mlxq.runtime.answering import generate
from mlxq.runtime.loading import load

SHARD = "model-00002-of-00002.safetensors"
SCALES = Q.replace("weight", "scales")


def configured(model, **config):
    return model[0] | config, model[1]


def refusal(cli, folder, *flags):
    result = cli("generate", folder, "--prompt", "a", *flags)
    assert result.status == 1 and not result.out
    assert result.err.startswith("error: ") and result.err.count("\n") == 1
    assert "--set" not in result.err.replace("mlxq convert --set", "")
    return result.err


UNFIT = {
    "missing": (lambda: drop(quantized(), UP), f"lacks tensors that its config needs: {UP}"),
    "no scales": (lambda: drop(quantized(), SCALES), "q_proj.biases"),
    "no biases": (lambda: drop(quantized(), Q.replace("weight", "biases")), "q_proj.biases"),
    "extra": (lambda: add(llama(), {"odd.weight": np.ones(2)}), "no place for: odd.weight"),
    "fewer layers": (lambda: llama(num_hidden_layers=1), "no place for: model.layers.1."),
    "misshapen": (lambda: add(llama(), {UP: np.ones((8, 128))}), f"{UP} has the shape [8, 128]"),
    "wider": (lambda: configured(quantized(), intermediate_size=512), "Is the config this"),
    "odd scales": (lambda: add(quantized(), {SCALES: np.ones((128, 3))}), "no packing"),
    "other bits": (
        lambda: configured(quantized(), quantization={Q[:-7]: {"bits": 4, "group_size": 64}}),
        "but the config gives",
    ),
    "integers": (lambda: add(llama(), {UP: np.ones((256, 128), "<u4")}), "where floats belong"),
    "awq": (lambda: llama(quantization_config={"quant_method": "awq"}), "quantized with awq"),
    "unknown type": (lambda: llama(model_type="nonesuch"), "nonesuch"),
    "no width": (lambda: llama(hidden_size="wide"), "hidden_size"),
    "head that a tied config hides": (lambda: llama(tie_word_embeddings=True), "tie_word_emb"),
}


@pytest.mark.parametrize("fault", UNFIT)
def test_tensors_that_do_not_fit_the_config_are_refused(cli, tmp_path, fault):
    make, cause = UNFIT[fault]
    save(tmp_path / "m", make())
    assert cause in refusal(cli, tmp_path / "m")


BROKEN = {
    "cut short": (lambda m: cut(m / SHARD, 5000), "cut short"),
    "empty": (lambda m: cut(m / SHARD, 0), SHARD),
    "missing shard": (lambda m: (m / SHARD).unlink(), f"missing: {SHARD}"),
    "stale shard": (
        lambda m: write_safetensors(m / "model.safetensors", llama(seed=1)[1]),
        "model.safetensors, which its index does not name",
    ),
    "stale and no index": (
        lambda m: (shutil.copy(m / SHARD, m / "model-old.safetensors"), (m / INDEX).unlink()),
        "in both",
    ),
    "no weights": (lambda m: [f.unlink() for f in m.glob("model*")], "mlxq convert"),
    "no config": (lambda m: (m / "config.json").unlink(), "config.json"),
    "web page": (lambda m: (m / "config.json").write_text("<html>"), "config.json is a web page"),
    "no tokenizer": (lambda m: (m / "tokenizer.json").unlink(), "no tokenizer"),
    "bad tokenizer": (lambda m: write_json(m / "tokenizer.json", {}), "tokenizer of"),
    "bad stop list": (
        lambda m: (m / "generation_config.json").write_text('{"eos_token_id": [1],}'),
        "generation_config.json",
    ),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_broken_files_are_refused(cli, tmp_path, fault):
    damage, cause = BROKEN[fault]
    save(tmp_path / "m", quantized(), shards=2)
    damage(tmp_path / "m")
    assert cause in refusal(cli, tmp_path / "m")


def test_a_file_is_not_a_model(cli, tmp_path):
    save(tmp_path / "m")
    assert "mlxq convert" in refusal(cli, tmp_path / "m" / "model.safetensors")


def test_nan_is_an_error_and_not_text(cli, device, tmp_path):
    save(tmp_path / "m", poke(llama(), UP, (0, 0), np.nan))
    assert "not finite" in refusal(cli, tmp_path / "m")


def test_a_token_past_the_embedding_is_refused(cli, tmp_path):
    config, weights = llama(vocab_size=64)
    save(tmp_path / "m", (config, weights | {name: weights[name][:64] for name in (EMBED, HEAD)}))
    assert "has only 64 ids" in refusal(cli, tmp_path / "m")


def test_odd_paths_saved_text_and_a_copied_index_all_load(tmp_path):
    save(folder := tmp_path / "modèle [4-bit] *", quantized())
    write_json(folder / INDEX, {"weight_map": {UP: SHARD}})
    for name, encoding in (("config.json", "utf-8-sig"), ("tokenizer.json", "utf-8-sig")):
        (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")
    assert generate(load(folder), "a", max_tokens=3) == "bcd"


def test_a_folders_code_runs_only_when_trusted(cli, tmp_path):
    save(folder := tmp_path / "m", llama(model_file="own.py"))
    ran = tmp_path / "ran"
    code = f"from mlx_lm.models.llama import Model, ModelArgs\nopen({str(ran)!r}, 'w').close()"
    (folder / "own.py").write_text(code)
    assert "--trust-remote-code" in refusal(cli, folder)
    assert not ran.exists()
    assert cli("generate", folder, "-p", "a", "-m", 3, "--trust-remote-code").out == "bcd\n"
    assert ran.exists()
    update_json(folder / "config.json", model_file="../own.py")
    assert "not a file inside" in refusal(cli, folder, "--trust-remote-code")


@pytest.mark.parametrize("flags", [(), ("--trust-remote-code",)])
def test_our_own_classes_need_no_flag_and_their_copy_is_never_run(cli, tmp_path, flags):
    write_olmo(folder := tmp_path / "m")
    name, _ = own_classes.model_file({"model_type": "olmo", "d_model": 1})
    (folder / name).write_text("raise SystemExit('it ran')")
    update_json(folder / "config.json", model_file=name)
    result = cli("generate", folder, "-p", "a", "-m", 3, *flags)
    assert result.status == 0 and "Text: 3 tokens" in result.err


def test_a_config_key_that_no_class_computes_is_refused_until_it_is_set(cli, tmp_path):
    save(tmp_path / "m", llama(hidden_act="gelu"))
    assert 'mlxq convert --set hidden_act="silu"' in refusal(cli, tmp_path / "m")
    flags = ("--method", "rtn", "--bits", 8, "--set", "hidden_act=silu")
    assert cli("convert", tmp_path / "m", "-o", tmp_path / "out", *flags).status == 0
    assert cli("generate", tmp_path / "out", "-p", "a", "-m", 3).out == "bcd\n"


def test_a_tied_head_may_be_stored_twice_or_left_to_the_default(tmp_path):
    config, weights = llama(tied=True)
    save(tmp_path / "twice", (config, weights | {HEAD: weights[EMBED]}))
    save(tmp_path / "default", drop((config, weights), "tie_word_embeddings"))
    for folder in tmp_path.iterdir():
        assert generate(load(folder), "a", max_tokens=2) == "aa"


def test_a_config_key_that_the_class_would_ignore_is_honoured(folders, tmp_path):
    folder = shutil.copytree(folders(), tmp_path / "m")
    expected = stock_tokens(folders(rope_theta=50.0), b"some text", 12)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_theta"]
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": 50.0}
    write_json(folder / "config.json", config)
    assert stock_tokens(folder, b"some text", 12) != expected
    assert our_tokens(load(folder), b"some text", max_tokens=12) == expected
