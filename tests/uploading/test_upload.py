"""The real client against a loopback server."""

import json
import math
import socket

import hf_xet
import mlx.core as mx
import pytest
import tiny_checkpoints
from fake_hub import TOKEN, FakeHub, sha256
from huggingface_hub import constants

from mlxq.hub.card_stamp import REPO_PLACEHOLDER

WEIGHTS = "model.safetensors"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_whole(hub, repo, folder):
    files, local = hub.repos[repo].files, contents(folder)
    assert set(files) == set(local)
    for name, data in local.items():
        if name.endswith(".safetensors"):
            assert (files[name].oid, files[name].size) == (sha256(data), len(data))
        elif name not in ("README.md", "mlxq-report.json"):
            assert files[name].data == data


def assert_refused(result, *words):
    assert result.status == 1
    assert result.err.count("error:") == 1
    assert TOKEN not in result.out + result.err
    for word in words:
        assert word in result.err


def split_in_two(folder):
    tensors = mx.load(str(folder / WEIGHTS))
    mx.eval(tensors)
    places = {
        name: f"model-0000{at % 2 + 1}-of-00002.safetensors" for at, name in enumerate(tensors)
    }
    for shard in set(places.values()):
        held = {name: tensors[name] for name in tensors if places[name] == shard}
        mx.save_safetensors(str(folder / shard), held)
    (folder / WEIGHTS).unlink()
    (folder / "mlxq-report.json").unlink()
    (folder / tiny_checkpoints.INDEX).write_text(json.dumps({"weight_map": places}))


def test_no_other_server_can_be_reached(hub):
    with FakeHub() as other:
        with pytest.raises(pytest.fail.Exception, match="tried to reach"):
            socket.create_connection(other.server_address)
        with socket.socket() as raw, pytest.raises(pytest.fail.Exception, match="tried to reach"):
            raw.connect(other.server_address)


def assert_generates_the_same(cli, model, repo):
    flags = ("--prompt", "a", "--max-tokens", 8, "--temp", 0, "--raw")
    local, downloaded = cli("generate", model, *flags), cli("generate", repo, *flags)
    assert downloaded.out == local.out
    assert downloaded.out.strip() == "bcdefghi"


@pytest.mark.parametrize("part_size", [None, 50_000])
def test_round_trip_by_lfs(cli, hub, model, part_size):
    hub.part_size = part_size
    assert cli("upload", model, "me/tiny").status == 0
    assert_generates_the_same(cli, model, "me/tiny")
    assert hub.count(f"GET /me/tiny/resolve/.*/{WEIGHTS}$") == 1
    assert hub.read("me/tiny", WEIGHTS) == (model / WEIGHTS).read_bytes()


def test_round_trip_by_xet(cli, hub, model, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    hub.cas_url = f"local://{tmp_path}/storage"
    assert cli("upload", model, "me/tiny").status == 0
    [hashed] = hf_xet.hash_files([str(model / WEIGHTS)])
    hub.xet_hashes[sha256((model / WEIGHTS).read_bytes())] = hashed.hash
    assert_generates_the_same(cli, model, "me/tiny")
    assert hub.large == {}


def test_one_folder_goes_to_two_repos_whole(cli, hub, model, transfer):
    before = contents(model)
    for repo in ("me/first", "team/second"):
        result = cli("upload", model, repo)
        assert (result.status, "warning" in result.err) == (0, False)
        assert f"{hub.url}/{repo} (private)" in result.out
        assert_whole(hub, repo, model)
        card = hub.read(repo, "README.md").decode()
        assert f"mlxq generate {repo} " in card
        assert REPO_PLACEHOLDER not in card
    assert hub.count(transfer)
    assert contents(model) == before


def test_a_second_run_sends_only_what_changed(cli, hub, model, transfer):
    cli("upload", model, "me/tiny")
    hub.log.clear()
    assert "up to date" in cli("upload", model, "me/tiny").out
    assert not hub.count("/commit/")
    (model / "NOTICE").write_text("The NOTICE.\n")  # of the same size
    result = cli("upload", model, "me/tiny")
    assert [line.split()[1] for line in result.out.splitlines() if " sent " in line] == ["NOTICE"]
    assert not hub.count(transfer)
    assert_whole(hub, "me/tiny", model)


def test_a_rerun_after_a_failure_does_not_send_the_stored_shard_again(cli, hub, model):
    split_in_two(model)
    first, second = (sha256(path.read_bytes()) for path in sorted(model.glob("*.safetensors")))
    hub.fail(f"/storage/{second}", 503, times=math.inf)
    assert_refused(cli("upload", model, "me/tiny"), "503", "Try again")
    assert hub.repos["me/tiny"].files == {}
    hub.faults.clear()
    assert cli("upload", model, "me/tiny").status == 0
    assert hub.count(f"/storage/{first}") == 1
    assert_whole(hub, "me/tiny", model)


def test_stale_model_files_go_and_others_stay(cli, hub, model, transfer):
    stale = ["model-00001-of-00003.safetensors", "chat_template.jinja", "tokenizer.model"]
    others = [".gitattributes", "plot.png", "8bit/model.safetensors"]
    hub.put("me/tiny", dict.fromkeys(stale + others, b"old"), private=True)
    assert cli("upload", model, "me/tiny", "--replace").status == 0
    assert set(hub.repos["me/tiny"].files) == {*contents(model), *others}
    assert hub.count("/commit/") == 1


def test_licences_and_named_code_travel_and_strays_do_not(cli, hub, model):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"model_file": "network.py"}))
    (model / "network.py").write_text("from .blocks import Block\n")
    (model / "blocks.py").write_text("")
    wanted = set(contents(model))
    for stray in (".env", ".DS_Store", "notes.txt", "train.py", "keys.json", "model-0.safetensors"):
        (model / stray).write_text("private")
    result = cli("upload", model, "me/tiny")
    assert set(hub.repos["me/tiny"].files) == wanted >= {"LICENSE", "NOTICE"}
    assert "keys.json" in result.err


@pytest.mark.parametrize("times", [1, 8])  # 8 outlasts the client's own retries
def test_a_503_while_sending_weights_is_survived(cli, hub, model, transfer, times):
    hub.fail(transfer, 503, times=times)
    result = cli("upload", model, "me/tiny")
    assert result.status == 0
    assert hub.count(transfer) > times
    assert "secret" not in result.err
    assert_whole(hub, "me/tiny", model)


@pytest.mark.parametrize(
    "step", ["whoami", "GET /api/models/me/tiny$", "validate-yaml", "create", "tree", "commit"]
)
@pytest.mark.parametrize("fault", [{"status": 503}, {"damage": "drop"}], ids=["503", "dropped"])
def test_a_passing_fault_at_any_step_is_survived(cli, hub, model, step, fault):
    hub.fail(step, **fault)
    assert cli("upload", model, "me/tiny").status == 0
    assert hub.faults[0].times == 0
    assert_whole(hub, "me/tiny", model)


def test_a_commit_whose_answer_is_lost_is_not_made_twice(cli, hub, model, transfer):
    hub.put("me/tiny", {"model-00001-of-00002.safetensors": b"old"})
    hub.fail("/commit/", 503, after=True)
    result = cli("upload", model, "me/tiny", "--public", "--replace")
    assert result.status == 0
    assert WEIGHTS in result.out
    assert hub.count("/commit/") == 1
    assert_whole(hub, "me/tiny", model)


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize(
    "step", ["create", "batch|xet-write-token", "PUT|POST /v1/xorbs/", "commit"]
)
def test_a_lasting_refusal_is_not_retried(cli, hub, model, transfer, step, status):
    hub.fail(step, status, times=math.inf, message=f"no access for {TOKEN}")
    result = cli("upload", model, "me/tiny")
    assert_refused(result, str(status), "token")
    assert "Trying again" not in result.err
    assert "secret" not in result.err
    assert hub.count(step) <= 2


def test_private_makes_a_private_repo_which_stays_so(cli, hub, model):
    assert "(private)" in cli("upload", model, "tiny", "--private").out
    assert "(private)" in cli("upload", model, "me/tiny").out
    assert hub.repos["me/tiny"].private


def test_private_on_a_public_repo_is_refused(cli, hub, model):
    hub.put("me/tiny", {})
    assert_refused(cli("upload", model, "me/tiny", "--private"), "is public")
    assert not hub.count("POST|PUT")


def test_private_is_refused_if_the_repo_turns_out_public_after_the_check(cli, hub, model):
    hub.put("me/tiny", {})
    hub.fail("GET /api/models/me/tiny$", 404)
    assert_refused(cli("upload", model, "me/tiny", "--private"), "is public")
    assert not hub.count("PUT|commit")


def test_a_dry_run_shows_the_plan_and_changes_nothing(cli, hub, model):
    assert f"send     {WEIGHTS}" in cli("upload", model, "me/new", "--dry-run").out
    hub.put("me/tiny", {"model-00001-of-00002.safetensors": b"old"})
    flags = ("--public", "--replace", "--dry-run")
    assert "remove   model-00001" in cli("upload", model, "me/tiny", *flags).out
    assert not hub.count("create|PUT|commit|preupload")


@pytest.mark.parametrize("lack", ["token", "network"])
def test_without_the_hub_only_a_dry_run_works(cli, hub, model, monkeypatch, lack):
    monkeypatch.delenv("HF_TOKEN") if lack == "token" else hub.go_offline()
    result = cli("upload", model, "me/tiny", "--dry-run")
    assert (result.status, WEIGHTS in result.out, "not the repo" in result.err) == (0, True, True)
    cause = "hf auth login" if lack == "token" else "cannot be reached"
    assert_refused(cli("upload", model, "me/tiny"), cause)
    assert hub.log == []


def test_offline_mode_is_named(cli, model, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_refused(cli("upload", model, "me/tiny"), "HF_HUB_OFFLINE")


@pytest.mark.parametrize("token", ["hf_wrongSecret", "hf_wrongSecret\x7f", "hf_wrongSecret é"])
def test_a_bad_token_is_refused_and_never_printed(cli, hub, model, monkeypatch, token):
    monkeypatch.setenv("HF_TOKEN", token)
    result = cli("upload", model, "me/tiny")
    assert_refused(result, "hf auth login")
    assert "wrongSecret" not in result.err
    assert hub.repos == {}


def test_a_token_that_cannot_write_is_refused_before_anything_is_sent(cli, hub, model):
    hub.put("them/tiny", {}, writable=False, private=True)
    assert_refused(cli("upload", model, "them/tiny"), "403", "write access")
    hub.role = "read"
    assert_refused(cli("upload", model, "me/tiny"), "can only read")
    assert not hub.count("POST|PUT")


@pytest.mark.parametrize("repo", ["a/b/c", "me/two words", "", "https://example.invalid/me/x"])
def test_a_malformed_id_is_refused(cli, hub, model, repo):
    assert_refused(cli("upload", model, repo), "not a Hub id")
    assert hub.log == []


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("damage", "word"),
    [
        (lambda folder: (folder / WEIGHTS).unlink(), WEIGHTS),
        (lambda folder: tiny_checkpoints.cut(folder / WEIGHTS, -100), "cut short"),
        (lambda folder: (folder / "config.json").unlink(), "config.json"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer"),
        (write("config.json", "{"), "not valid JSON"),
        (write("mlxq-report.json", "{}"), "damaged"),
        (write(tiny_checkpoints.INDEX, '{"weight_map": {"a": "model.safetensors"}}'), "lack"),
        (write(tiny_checkpoints.INDEX, '{"weight_map": {"a": "../x.safetensors"}}'), "inside"),
        (write("README.md", "---\ntags: [a\n---\nText"), "not valid YAML"),
        (write("README.md", "---\nlicense: not-a-licence\n---\nText"), "not allowed"),
    ],
)
def test_a_bad_folder_makes_no_repo(cli, hub, model, damage, word):
    damage(model)
    assert_refused(cli("upload", model, "me/tiny"), word)
    assert hub.repos == {}


def test_a_file_that_the_repo_ignores_is_not_lost_in_silence(cli, hub, model):
    hub.put("me/tiny", {}, ignored=(WEIGHTS,), private=True)
    assert_refused(cli("upload", model, "me/tiny"), WEIGHTS, ".gitignore")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_an_edited_card_is_sent_as_plain_utf8(cli, hub, model, encoding):
    card = (model / "README.md").read_text() + "\nTuned for Zoë.\n"
    (model / "README.md").write_text(card.replace("---\n", "--- \n"), encoding, newline="\r\n")
    assert cli("upload", model, "me/tiny").status == 0
    sent = hub.read("me/tiny", "README.md").decode()
    assert sent.startswith(
        card.replace("is tiny", "is a model").replace(REPO_PLACEHOLDER, "me/tiny")
    )


def test_a_folder_with_no_card_gets_a_bare_one(cli, hub, model):
    (model / "README.md").unlink()
    assert "no licence" in cli("upload", model, "me/tiny").err
    assert b"library_name: mlx" in hub.read("me/tiny", "README.md")


def test_convert_downloads_converts_and_uploads(cli, hub, source, tmp_path):
    commit = hub.put("me/base", contents(source)).head
    out = tmp_path / "out"
    result = cli("convert", "me/base", "-o", out, "--method", "rtn", "--upload-repo", "me/tiny")
    assert result.status == 0
    assert_whole(hub, "me/tiny", out)
    card = hub.read("me/tiny", "README.md").decode()
    for line in ("base_model: me/base", f"base_model_revision: {commit}", "license: apache-2.0"):
        assert line in card.splitlines()
    for name in hub.repos["me/tiny"].files:
        assert str(tmp_path).encode() not in hub.read("me/tiny", name)
    assert_refused(cli("upload", out, "me/base", "--replace"), "this model's source")


def test_convert_checks_the_destination_before_it_converts(cli, hub, source, tmp_path):
    hub.put("me/tiny", {})
    out = tmp_path / "out"
    result = cli("convert", source, "-o", out, "--upload-repo", "me/tiny", "--private")
    assert_refused(result, "is public")
    assert not out.exists()
