"""The KL on parts of the text, plain rounding's beside it, and the source that a report names."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from format_fixtures import uncompiled  # noqa: F401
from hybrid_folders import hybrid_folder
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model
from scipy.special import log_softmax
from stock_mlx_lm import stock_logits
from tiny_checkpoints import EMBED, llama, lora, save
from tiny_runners import reciting_folder

import mlxq
from mlxq.evaluation.folders import open_model
from mlxq.network.cache_size import cache_growth
from mlxq.network.streaming import StreamedNetwork
from mlxq.tensors.checkpoint import SourceOptions
from mlxq.text.scoring import scoring_text
from mlxq.text.tokenizer import load_folder_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}{{ '>' if m.role == 'assistant' else ':' }}"
    "{{ m.content }}"
    "{% for call in m.tool_calls or [] %}({{ call.function.name }}{% endfor %}.{% endfor %}"
)


def stock_kl(source, folder, tokens):
    p, q = (log_softmax(stock_logits(f, tokens, mx.float32), axis=-1) for f in (source, folder))
    return (np.exp(p) * (p - q)).sum(axis=-1)


def write_chats(path, chats):
    path.write_text("\n".join(json.dumps({"messages": messages}) for messages in chats))
    return path


def test_the_baseline_and_each_kind_are_what_stock_mlx_lm_gives(source, ours, tmp_path):
    from mlx_lm import convert

    convert(str(source), str(tmp_path / "plain"), quantize=True, dtype="float16")
    quality = json.loads((ours / "mlxq-report.json").read_text())["quality"]
    text = scoring_text(load_folder_tokenizer(source, {}), None, 4, 256)
    plain, own = (stock_kl(source, f, text.windows).ravel() for f in (tmp_path / "plain", ours))
    assert quality["plain_kl"] == pytest.approx(plain[text.counted].mean(), rel=0.03)
    assert len(quality["kinds"]) == 6
    for kind, score in quality["kinds"].items():
        assert score["kl"] == pytest.approx(own[text.kinds[kind]].mean(), rel=0.01)


def test_markdown_has_the_card_s_table_for_any_folders(cli, ours, theirs):
    result = cli("eval", ours, theirs, "--markdown", "--windows", 4)
    rows = [line.split(" | ") for line in result.out.splitlines()[2:4]]
    stored = json.loads((ours / "mlxq-report.json").read_text())["quality"]
    assert [row[0] for row in rows] == ["| ours", "| theirs"]
    assert rows[0][3:5] == [f"{stored[key]:.4f}" for key in ("kl", "plain_kl")]
    assert rows[1][3] == rows[1][4] != rows[0][4]  # mlx-lm's folder is plain rounding


def test_long_windows_are_scored_by_position(tmp_path):
    save(source := tmp_path / "source", llama(max_position_embeddings=2048))
    folder = mlxq.convert(source, tmp_path / "out", method="rtn")
    (text := tmp_path / "text.txt").write_text("".join(f"{n * n} " for n in range(400))[:1100])
    (result,) = mlxq.evaluate(folder, text=text, windows=1, length=1100)["results"]
    kl = stock_kl(source, folder, [list(text.read_bytes())])[0]
    bands = [(band["start"], band["stop"]) for band in result["positions"]]
    assert bands == [(0, 256), (256, 512), (512, 1100)]
    for band in result["positions"]:
        assert band["kl"] == pytest.approx(kl[band["start"] : band["stop"]].mean(), rel=0.01)


def test_the_assistant_s_tokens_are_scored_alone(source, tmp_path, listener):
    source = shutil.copytree(source, tmp_path / "source")
    (source / "chat_template.jinja").write_text(TEMPLATE)
    folder = mlxq.convert(source, tmp_path / "out", method="rtn", bits=3)
    turns = [
        ("user", "Hello there"),
        ("assistant", "Hi"),
        ("user", "Count"),
        ("assistant", "1 2 3"),
    ]
    file = write_chats(tmp_path / "chats.jsonl", [[{"role": r, "content": c} for r, c in turns]])
    (result,) = mlxq.evaluate(folder, text=file, listener=listener)["results"]
    text = "u:Hello there.a>Hi.u:Count.a>1 2 3."
    kl = stock_kl(source, folder, [list(text.encode())])[0]
    answers = [
        *range(text.index(">"), text.index("Hi.") + 2),
        *range(text.rindex(">"), len(text) - 1),
    ]
    assert result["assistant"]["tokens"] == len("Hi.") + len("1 2 3.")
    assert result["assistant"]["kl"] == pytest.approx(kl[answers].mean(), rel=0.01)


def test_tool_calls_count_where_the_source_reproduces_them(cli, tmp_path):
    """The source recites '>(find.'; the second model goes astray inside that call."""
    source = reciting_folder(tmp_path / "source", b">(find.")
    other = reciting_folder(tmp_path / "other", b">(fixd.")
    (source / "chat_template.jinja").write_text(TEMPLATE)

    def chat(words, name):
        call = {"type": "function", "function": {"name": name, "arguments": {}}}
        answer = {"role": "assistant", "content": words, "tool_calls": [call]}
        return [{"role": "user", "content": "Go"}, answer]

    chats = [chat("", "find"), chat("Unforeseen words>", "find"), chat("", "seek")]
    text = write_chats(tmp_path / "chats.jsonl", chats)
    flags = ("--source", source, "--allow-zeros", "--text", text)
    results = json.loads(cli("eval", source, other, *flags, "--json").out)["results"]
    fields = ("tool_calls", "source_reproduces", "model_reproduces")
    assert [[r["assistant"][key] for key in fields] for r in results] == [[3, 2, 2], [3, 2, 0]]
    assert "0 of 2 (0%)" in cli("eval", other, *flags).out


def test_a_user_s_text_finds_the_layer_that_hurts_it(cli, tmp_path):
    config, weights = llama()
    weights[EMBED][ord("~"), ::64] += 1  # coarse steps for this token alone
    weights["model.layers.0.input_layernorm.weight"][::64] = 0
    save(tmp_path / "source", (config, weights))
    flags = ("--method", "imatrix", "--uniform", "--calibration-tokens", 256)
    cli("convert", tmp_path / "source", "-o", tmp_path / "out", *flags)
    (text := tmp_path / "mine.txt").write_text("~" * 2000)
    usual, mine = (
        json.loads(cli("report", tmp_path / "out", "--json", *flags).out)
        for flags in ((), ("--text", text))
    )
    assert (usual["quality"]["file"], mine["quality"]["file"]) == (None, "mine.txt")
    shares = [report["layers"][0]["kl"] / report["quality"]["kl"] for report in (usual, mine)]
    assert shares[1] > 0.6 > 0.45 > shares[0]


def test_the_source_is_read_as_the_report_says(cli, tmp_path, listener):
    save(source := tmp_path / "src", llama())
    lora(source)
    reading = {"adapter": tmp_path / "adapter", "settings": {"rope_theta": 50}}
    out = mlxq.convert(source, tmp_path / "family/out", method="rtn", bits=8, **reading)
    small = {"windows": 1, "listener": listener}
    told = mlxq.evaluate(out, source, **reading, **small)
    assert mlxq.evaluate([out], **small) == told != mlxq.evaluate(out, source, **small)

    assert "with the adapter" in cli("eval", out, "--windows", 1, "--length", 16).err
    (tmp_path / "adapter").rename(tmp_path / "moved")
    assert "Give --adapter" in cli("eval", out).err
    assert mlxq.evaluate(out, adapter=tmp_path / "moved", **small) == told
    shutil.rmtree(source)
    assert "Give --source" in cli("eval", out).err
    save(source, llama(), "BF16")
    assert "has other weights" in cli("eval", out, "--adapter", tmp_path / "moved").err


def test_a_fine_tune_of_the_same_name_and_size_is_not_taken_for_the_source(
    cli, tmp_path, monkeypatch
):
    config, weights = llama()
    save(tmp_path / "run", (config, weights))
    monkeypatch.chdir(tmp_path)
    assert cli("convert", "run/model.safetensors", "-o", "out", "--method", "rtn").status == 0
    assert "The source is run/model.safetensors" in cli("eval", "out", "--windows", 1).err
    save(tmp_path / "later", (config, {k: v * 1.001 for k, v in weights.items()}))
    assert "Give --source" in cli("eval", "out").err
    shutil.rmtree("run")
    assert "later/model.safetensors has other weights" in cli("eval", "out").err


def test_without_a_source_the_reports_must_name_one_and_the_same(cli, ours, theirs, edited):
    assert "Give --source" in cli("eval", theirs).err
    other = edited(lambda report: report["source"].update(name="../source"))
    assert "different sources" in cli("eval", ours, other).err
    assert "neither beside it" in cli("eval", other).err


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_moe", "gemma4_text", "deepseek_v32", "mamba"])
def test_the_cache_s_size_is_that_of_stock_mlx_lm_s(kind, tmp_path, listener):
    folder = hybrid_folder(tmp_path / "model", kind)
    model, _ = load_model(folder)
    cache = make_prompt_cache(model)
    for tokens in (255, 1):  # a whole step of its buffers, and a window's is cut on the next call
        model(mx.zeros((1, tokens), mx.int32), cache=cache)
    streamed = StreamedNetwork(open_model(str(folder), SourceOptions(), listener).network)
    assert cache_growth(streamed, mx.float32)(256) == sum(layer.nbytes for layer in cache)
