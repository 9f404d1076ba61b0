"""Each guide's commands run as they are printed, with tiny models under the real ones' names."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import tiny_checkpoints as tiny
import torch
from hub_fixtures import hub  # noqa: F401
from serving import calling_folder, serving

ROOT = Path(__file__).parents[1]
GUIDES = ROOT / "docs" / "guides"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODELS = ("Qwen/Qwen3-8B", "HuggingFaceTB/SmolLM2-135M-Instruct")


def blocks(guide, language):
    text = (GUIDES / f"{guide}.md").read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M)


def publish(server, name, folder):
    server.put(name, {file.name: file.read_bytes() for file in folder.iterdir()})


@pytest.fixture
def follow(cli, hub, tmp_path, monkeypatch):  # noqa: F811
    """Run a guide's commands in a new folder, and return all that they print."""
    tiny.save(source := tmp_path / "source", tiny.llama(), "BF16")
    for name in MODELS:
        publish(hub, name, source)
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)

    def run(guide):
        printed = ""
        for line in "".join(blocks(guide, "sh")).replace(" you/", " me/").splitlines():
            program, *words = shlex.split(line)
            assert program == "mlxq"
            if words[0] != "serve":
                result = cli(*words)
                assert result.status == 0, f"{line}\n{result.err}"
                printed += result.out
        return printed

    return run


def test_every_guide_is_followed_here():
    tested = {name.removeprefix("test_") for name in globals()}
    assert {guide.stem.replace("-", "_") for guide in GUIDES.iterdir()} <= tested


def test_fit_a_model_on_my_mac(follow):
    printed = follow("fit-a-model-on-my-mac")
    assert "smallest Mac" in printed and "Wrote qwen-streamed" in printed


def test_ship_a_fine_tune(follow, hub, tmp_path):  # noqa: F811
    tiny.lora(tmp_path / "source")
    shutil.move(tmp_path / "adapter", "my-lora")
    Path("train.jsonl").write_text(blocks("ship-a-fine-tune", "json")[0])
    follow("ship-a-fine-tune")
    card = hub.read("me/my-model", "README.md").decode()
    assert hub.repos["me/my-model"].private and "of 1 " in card and "Repeke" not in card


def test_publish_several_sizes(follow, hub):  # noqa: F811
    follow("publish-several-sizes")
    assert "me/smol-6bit" in hub.read("me/smol-4bit", "README.md").decode()
    assert not hub.repos["me/smol-6bit"].private and Path("sizes.html").exists()


def test_serve_an_agent(follow, hub, tmp_path, monkeypatch, capfd):  # noqa: F811
    publish(hub, "ibm-granite/granite-3.1-1b-a400m-instruct", calling_folder(tmp_path / "calling"))
    follow("serve-an-agent")
    monkeypatch.undo()  # which kept Python from any server but the Hub's stand-in
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving("granite") as client:
        code = blocks("serve-an-agent", "python")[0]
        exec(code.replace("http://127.0.0.1:8080/v1", str(client.base_url)), {})
    assert capfd.readouterr().out == "Ok<\n"


def test_did_it_hurt_my_task(follow):
    Path("questions.jsonl").write_text(blocks("did-it-hurt-my-task", "json")[0])
    assert re.search(r"^plain-4bit +\d of 2 ", follow("did-it-hurt-my-task"), re.M)


def test_convert_a_pth(follow):
    shutil.copytree(ROOT / "examples", "examples")
    (runs := Path("runs")).mkdir()
    config, weights = tiny.llama()
    tiny.write_json(runs / "config.json", config)
    saved = {f"module.{name}": torch.tensor(weight) for name, weight in weights.items()}
    torch.save({"state_dict": saved}, runs / "last.pth")
    printed = follow("convert-a-pth")
    assert "bcdefghijklmnopqrstuvwxyz" in printed and "Wrote mine-4bit" in printed


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", page.read_text(encoding="utf-8")):
        file, _, anchor = link.partition("#")
        assert (target := page.parent / file if file else page).exists(), link
        assert not anchor or anchor in anchors(target), link
