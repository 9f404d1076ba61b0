"""`generate --image`, `chat` and the Python call, on good and bad pictures."""

import io
import struct
import zlib

import numpy as np
import pytest
from hub_fixtures import hub  # noqa: F401
from PIL import Image
from tiny_multimodal import draw_circle

import mlxq
from mlxq.models import mlx_vlm_bridge
from mlxq.runtime.conversation import Conversation
from mlxq.runtime.generation import Generation
from mlxq.runtime.options import GenerationOptions
from mlxq.text.shipped import CALIBRATION, HELD_OUT
from mlxq.vision.chats import drawn
from mlxq.vision.opening import open_picture


def test_python_gives_the_commands_answer_and_text_is_as_before(folder_of, circle, cli, tmp_path):
    folder = folder_of("qwen3_vl")
    model = mlxq.load(folder)

    def ask(*images):
        return mlxq.generate(model, "What is it?", images=images, max_tokens=16)

    plain, answer = ask(), ask(circle)
    assert (
        cli("generate", folder, "--image", circle, "-p", "What is it?", "-m", 16).out.strip()
        == answer.strip()
    )
    blue = draw_circle(tmp_path / "blue.png", "blue")
    assert len({plain, answer, ask(blue), ask(circle, blue)}) == 4
    assert (ask(), ask(circle)) == (plain, answer)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "idefics3"])
def test_a_chat_looks_at_a_picture_once(family, folder_of, circle, listener, monkeypatch):
    looks, look = [], mlx_vlm_bridge.Towers.__call__
    model, options = mlxq.load(folder_of(family)), GenerationOptions(max_tokens=6)
    monkeypatch.setattr(
        mlx_vlm_bridge.Towers, "__call__", lambda *a, **k: looks.append(1) or look(*a, **k)
    )
    chat, picture = Conversation(model, options, "Be brief.", listener), open_picture(str(circle))
    for question, pictures in (("Hello", []), ("And this?", [picture]), ("Why?", [])):
        answer = chat.ask(question, pictures)
        text = "".join(answer.pieces())
    assert len(looks) == 1
    assert text == "".join(Generation(model, answer._prompt, options, listener).pieces())


def test_the_chat_command_takes_pictures(folder_of, circle, cli, monkeypatch):
    def chat(typed, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return cli("chat", folder_of("qwen3_vl"), "-m", 8, *flags)

    shown = chat("What is it?\n", "--image", circle).out
    assert shown == chat(f"/image '{circle}'\nWhat is it?\n").out != chat("What is it?\n").out


def claiming(width, height):
    """A PNG of one pixel whose header gives another size."""
    data = io.BytesIO()
    Image.new("1", (1, 1)).save(data, "PNG")
    head = b"IHDR" + struct.pack(">II", width, height) + data.getvalue()[24:29]
    return data.getvalue()[:12] + head + struct.pack(">I", zlib.crc32(head)) + data.getvalue()[33:]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (lambda whole: b"", "is not a picture"),
        (lambda whole: b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not a picture"),
        (lambda whole: whole[: len(whole) // 2], "is damaged"),
        (lambda whole: claiming(12_000, 12_000), "over the limit"),
        (lambda whole: claiming(100_000, 100_000), "over the limit"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_bad_picture_is_refused(content, words, circle, tmp_path, cli):
    path = tmp_path / "bad.png"
    if content:
        path.write_bytes(content(circle.read_bytes()))
    result = cli("generate", "no-model-is-needed", "--image", path, "-p", "What is it?")
    assert result.status == 1 and words in result.err and str(path) in result.err
    assert result.err.count("\n") == 1


def test_a_model_without_a_tower_says_so(source_of, circle, tmp_path, cli):
    folder = mlxq.convert(source_of("gemma3"), tmp_path / "out", method="rtn", text_only=True)
    result = cli("generate", folder, "--image", circle, "-p", "What is it?")
    assert result.status == 1 and "has no vision tower" in result.err


def test_a_picture_opens_as_a_viewer_shows_it(tmp_path):
    grey = np.arange(6, dtype=np.uint8).reshape(2, 3) * 50
    turned = Image.Exif()
    turned[274] = 6
    Image.fromarray(np.rot90(grey)).save(tmp_path / "turned.PNG", exif=turned)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.stack([0 * grey, 255 - grey], -1)).save(tmp_path / "clear.png")
    for file in tmp_path.iterdir():
        assert np.array_equal(open_picture(str(file)), np.stack([grey] * 3, -1)), file.name


def test_no_picture_that_is_scored_on_is_fitted():
    def some(name):
        chats = [chat for chat, _ in zip(drawn(name), range(32), strict=False)]
        return {chat.pictures[0][1].tobytes() for chat in chats}

    assert some(CALIBRATION) == some(CALIBRATION)
    assert len(some(CALIBRATION) | some(HELD_OUT)) == 64


def test_upload_download_and_describe(folder_of, circle, cli, hub):  # noqa: F811
    folder = folder_of("idefics3")
    result = cli("upload", folder, "me/eyes")
    assert result.status == 0 and "Left out" not in result.err
    assert {file.name for file in folder.iterdir()} <= set(hub.repos["me/eyes"].files)
    here, there = (
        cli("generate", m, "--image", circle, "-p", "Hi", "-m", 8) for m in (folder, "me/eyes")
    )
    assert there.status == 0 and there.out == here.out


@pytest.mark.parametrize(
    ("name", "grey"), [("a.pgm", np.uint16(32896)), ("a.tiff", np.float32(128 / 255))]
)
def test_a_deep_grey_picture_keeps_its_shade(name, grey, tmp_path):
    Image.fromarray(np.full((4, 4), grey)).save(tmp_path / name)
    assert open_picture(name, tmp_path).getpixel((0, 0)) == (128, 128, 128)
