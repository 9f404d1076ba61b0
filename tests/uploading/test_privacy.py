"""Nothing of the user's becomes public, is named, or is overwritten, unless they ask."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny_checkpoints
from huggingface_hub import ModelCard

import mlxq
from mlxq.errors import MlxqError

CARD, REPORT = "README.md", "mlxq-report.json"


def publish(hub, repo, folder, **state):
    hub.put(repo, {path.name: path.read_bytes() for path in folder.iterdir()}, **state)


def sent(hub, repo):
    return {name: hub.read(repo, name) for name in hub.repos[repo].files}


def overwrite_weights(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-50_000] + b"\x01" * 50_000)


@pytest.fixture
def of_open_source(hub, source, tmp_path):
    publish(hub, "them/open", source)
    return mlxq.convert("them/open", tmp_path / "out", method="rtn")


@pytest.fixture
def adapter(tmp_path):
    folder, name = tmp_path / "secret-v3", "base_model.model.model.layers.0.self_attn.q_proj"
    folder.mkdir()
    factors = {"A": np.full((2, 128), 0.05, np.float32), "B": np.full((128, 2), 0.05, np.float32)}
    tensors = {f"{name}.lora_{side}.weight": value for side, value in factors.items()}
    tiny_checkpoints.write_safetensors(folder / "adapter_model.safetensors", tensors)
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    tiny_checkpoints.write_json(folder / "adapter_config.json", settings)
    return folder


def test_only_what_is_open_on_the_hub_today_becomes_public(hub, of_open_source):
    def is_private(repo, **options):
        mlxq.upload(of_open_source, repo, **options)
        return hub.repos[repo].private

    assert not is_private("me/open")
    assert is_private("me/asked", private=True)
    for state in ("gated", "private"):
        setattr(hub.repos["them/open"], state, True)
        assert is_private(f"me/{state}")
    del hub.repos["them/open"]
    assert is_private("me/gone")
    assert not is_private("me/anyway", public=True)


@pytest.mark.parametrize(
    ("flags", "private"),
    [
        *((f"--{flag} secret", True) for flag in ("adapter", "calibration", "config", "base")),
        ("--tokenizer secret", True),
        ("--tokenizer '~/secret/x'", True),
        ("--calibration secret/a.txt", True),
        ("--tokenizer them/closed", True),
        ("--tokenizer them/open", False),
    ],
)
def test_whatever_else_went_in_counts(hub, of_open_source, flags, private):
    hub.put("them/closed", {}, private=True)
    tiny_checkpoints.update_json(of_open_source / REPORT, command=f"mlxq convert them/open {flags}")
    mlxq.upload(of_open_source, "me/new")
    assert hub.repos["me/new"].private == private
    assert not any(b"secret" in data for data in sent(hub, "me/new").values())


def test_weights_trained_since_are_private_and_claim_no_figures(cli, hub, of_open_source, tmp_path):
    page = tmp_path / "page.html"
    cli("report", of_open_source, "--html", page)
    assert "Out of date" not in page.read_text()
    overwrite_weights(of_open_source)
    cli("report", of_open_source, "--html", page)
    assert "Out of date" in page.read_text()
    mlxq.upload(of_open_source, "me/new")
    assert hub.repos["me/new"].private
    assert REPORT not in sent(hub, "me/new")
    assert b"per weight" not in hub.read("me/new", CARD)


def test_an_existing_repo_never_changes_who_sees_a_model(cli, hub, source, model, tmp_path):
    hub.put("me/public", {})
    hub.put("me/private", {}, private=True)
    early = cli("convert", source, "-o", tmp_path / "out", "--upload-repo", "me/public")
    assert ("Add --public" in early.err, (tmp_path / "out").exists()) == (True, False)
    assert "Add --public" in cli("upload", model, "me/public").err
    assert "is private" in cli("upload", model, "me/private", "--public").err
    assert "one of" in cli("upload", model, "me/new", "--public", "--private").err
    assert not hub.count("PUT|commit|create")
    assert cli("upload", model, "me/public", "--public").status == 0


def test_convert_refuses_a_repo_before_it_downloads_or_converts(
    cli, hub, source, of_open_source, adapter, tmp_path
):
    def convert(name, repo, *flags):
        output = ("-o", tmp_path / "new", "--method", "rtn", "--force")
        return cli("convert", name, *output, "--upload-repo", repo, *flags)

    mlxq.upload(of_open_source, "me/held")
    publish(hub, "them/gated", source, gated=True)
    publish(hub, "them/other", source)
    hub.put("me/public", {})
    hub.put("me/foreign", {"model.safetensors": b"theirs"}, private=True)
    for arguments, cause in (
        (("them/gated", "me/public"), "them/gated is gated"),
        (("them/gated:Q8_0", "me/public"), "them/gated is gated"),
        (("them/other", "me/held"), "another source"),
        (("them/open", "me/held", "--adapter", adapter, "--public"), "another source"),
        (("them/open", "me/held", "--bits", 8), "another size"),
        ((source, "me/foreign"), "no report"),
        (("them/open", "them/open", "--replace"), "this model's source"),
        (("./nowhere", "me/foreign", "--replace"), "does not exist"),
    ):
        assert cause in convert(*arguments).err
        assert not (tmp_path / "new").exists()
    assert convert("them/open", "me/held", "--bits", 4).status == 0
    assert convert("them/other", "me/held", "--replace").status == 0


def test_a_fine_tune_has_its_own_name_and_names_no_file(hub, source, adapter, monkeypatch):
    monkeypatch.chdir(adapter.parent)
    publish(hub, "them/open", source)
    Path("secret.txt").write_text("".join(f"Desk {n * 37} is free. " for n in range(40)))
    out = mlxq.convert(
        "them/open", adapter=adapter, calibration="secret.txt", calibration_tokens=256
    )
    assert out.name == "open-finetune-4bit"
    assert "secret" not in (out / CARD).read_text()
    mlxq.upload(out, "me/bot")
    assert not any(b"secret" in data for data in sent(hub, "me/bot").values())
    card = ModelCard(hub.read("me/bot", CARD).decode())
    assert (card.data.base_model, card.data.base_model_relation) == ("them/open", "finetune")
    assert "# bot, 4-bit" in card.text
    assert "This is a fine-tune of [them/open]" in card.text


@pytest.mark.parametrize("said", ["secret-run", "[them/open](https://huggingface.co/them/open)"])
def test_a_card_of_an_earlier_release_is_mended_on_its_way(hub, model, said):
    name, source = ("secret-run",) * 2 if "[" not in said else ("open", "them/open")
    (model / CARD).write_text(
        "---\nbase_model_relation: quantized\n---\n\n"
        f"# {name}, 4-bit MLX (4.50 bits per weight)\n\nThis is {said}, quantized for "
        "[MLX](https://github.com/ml-explore/mlx) by mlxq.\n\n|  |  |\n|---|---|\n"
        "| Calibration | 2,048 tokens of secret.jsonl, and 4 chats about pictures |\n\n"
        f"```sh\nmlxq convert {source} --calibration secret.jsonl --adapter secret\n```\n"
    )
    mlxq.upload(model, "me/bot")
    card = hub.read("me/bot", CARD).decode()
    assert "secret" not in card
    for words in ("# bot, 4-bit", "is a fine-tune of", "relation: finetune", "4 chats"):
        assert words in card


def test_no_local_source_or_path_in_a_config_is_named(hub, source, tmp_path):
    out = mlxq.convert(shutil.copytree(source, tmp_path / "secret"), tmp_path / "out", method="rtn")
    inner = {"_name_or_path": "secret", "tower": "/home/secret/clip", "layers": 2}
    tiny_checkpoints.update_json(out / "config.json", vision_config=inner)
    paths = {"name_or_path": "runs/secret", "vocab_file": "C:\\secret\\v.json", "sep_token": "/x"}
    tiny_checkpoints.write_json(out / "tokenizer_config.json", paths)
    mlxq.upload(out, "me/new")
    files = sent(hub, "me/new")
    assert not any(b"secret" in data for data in files.values())
    assert json.loads(files["tokenizer_config.json"]) == {"sep_token": "/x"}
    assert json.loads(files["config.json"])["vision_config"] == {"tower": "", "layers": 2}


def test_only_the_same_source_at_the_same_size_is_replaced(hub, source, model, adapter, tmp_path):
    def convert(name, folder=source, **options):
        return mlxq.convert(folder, tmp_path / name, **{"method": "rtn"} | options)

    namesake = tmp_path / "other" / source.name
    namesake.parent.mkdir()
    tiny_checkpoints.save(namesake, tiny_checkpoints.llama(seed=1))
    wider = convert("wider", bits=8)
    mlxq.upload(model, "me/tiny")
    head = hub.repos["me/tiny"].head
    for folder, cause in (
        (convert("namesake", namesake), "another source"),
        (convert("tuned", adapter=adapter), "another source"),
        (wider, "another size"),
    ):
        with pytest.raises(MlxqError, match=f"{cause}.*--replace"):
            mlxq.upload(folder, "me/tiny")
    assert hub.repos["me/tiny"].head == head
    mlxq.upload(convert("better", method=None, calibration_tokens=256), "me/tiny")
    mlxq.upload(wider, "me/tiny", replace=True)
    assert b"8-bit" in hub.read("me/tiny", CARD)
    for held in ("pytorch_model.bin", "model.safetensors", "config.json"):
        hub.put(f"me/{held}", {held: b"theirs"}, private=True)
        with pytest.raises(MlxqError, match="no report"):
            mlxq.upload(model, f"me/{held}")


def test_words_added_on_the_hub_are_never_lost_unasked(hub, source, model, tmp_path):
    def add_on_the_hub(words):
        hub.put("me/tiny", {CARD: hub.read("me/tiny", CARD) + words}, private=True)

    mlxq.upload(model, "me/tiny")
    add_on_the_hub(b"From the web.\n")
    wider = mlxq.convert(source, tmp_path / "wider", method="rtn", bits=8)
    mlxq.upload(wider, "me/tiny", replace=True)
    card = hub.read("me/tiny", CARD)
    assert (b"From the web." in card, b"8-bit MLX" in card, b"4-bit" in card) == (True, True, False)
    written = (wider / CARD).read_text()
    (wider / CARD).write_text(f"{written}From my desk.\n")
    with pytest.raises(MlxqError, match="From the web"):
        mlxq.upload(wider, "me/tiny")
    mlxq.upload(wider, "me/tiny", replace=True)
    (wider / CARD).write_text(f"{written}Second thoughts.\n")
    mlxq.upload(wider, "me/tiny")
    assert b"my desk" not in hub.read("me/tiny", CARD)
