"""The user's calibration text is scored too, and the verdict heeds it."""

import json
import shutil
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from scipy.special import log_softmax
from stock_mlx_lm import stock_logits
from tiny_checkpoints import llama, lora, save

from mlxq.report.advice import advice_for
from mlxq.report.command import Command
from mlxq.report.record import read_report
from mlxq.report.verdict import damage_warning, overall_grade
from mlxq.text.set_aside import set_aside
from mlxq.text.tokenizer import load_folder_tokenizer
from mlxq.text.user_file import UserText

SHORT = "".join(f"{n * n} " for n in range(60)).strip()  # under one window


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    save(folder := tmp_path_factory.mktemp("own") / "source", llama())
    return folder


def test_a_short_file_is_all_fitted_and_its_figure_says_so(cli, tiny, tmp_path):
    (file := tmp_path / "mine.txt").write_text(SHORT)
    shown = cli("convert", tiny, "-o", out := tmp_path / "out", "--calibration", file).out
    report = read_report(out)
    tokens = [list(SHORT.encode())]
    p, q = (log_softmax(stock_logits(f, tokens, mx.float32), axis=-1) for f in (tiny, out))
    own = report.own_quality
    assert own.kl == pytest.approx((np.exp(p) * (p - q)).sum(axis=-1).mean(), rel=0.02)
    assert own.tokens == report.calibration.tokens == len(SHORT)
    assert f"on {len(SHORT)} tokens of its own text, all fitted" in shown
    assert "| Its calibration text, as fitted |" in (out / "README.md").read_text()
    cli("report", out, "--html", page := tmp_path / "page.html")
    assert f"on {len(SHORT)} tokens of its own text, all fitted" in page.read_text()

    def with_kl(shipped, mine):
        quality = replace(report.quality, kl=shipped, top1=1)
        return replace(report, quality=quality, own_quality=replace(own, kl=mine, top1=1))

    command = Command.parse(report.command)
    assert overall_grade(with_kl(0.2, 0.01)).name == "nearly lossless"
    assert advice_for(with_kl(0.2, 0.01), command) == [] != advice_for(with_kl(0.01, 0.2), command)
    assert advice_for(with_kl(report.quality.kl, 0.2), command)[0].price.endswith("than yours")
    assert "damaged on your text" in damage_warning(with_kl(0.01, 1))
    assert "damaged on other text" in damage_warning(with_kl(1, 0.01))


def test_a_long_file_is_scored_on_text_that_no_fit_saw(cli, tiny, tmp_path):
    records = (json.dumps({"text": f"Record {n} holds {n**3}."}) for n in range(200))
    (file := tmp_path / "mine.jsonl").write_text("\n".join(records))
    flags = ("--calibration", file, "--calibration-tokens", 256)
    shown = cli("convert", tiny, "-o", tmp_path / "out", *flags).out
    assert "on 1,024 tokens of its own text that no fit saw" in shown


@pytest.mark.parametrize("kind", ["records", "plain", "one record"])
def test_what_is_set_aside_is_all_that_the_fit_lacks(tiny, tmp_path, kind):
    words = [f"word{n:04}." for n in range(2000)]
    content = {"records": words * 2, "plain": " ".join(words), "one record": [" ".join(words)]}
    file = UserText(tmp_path, content[kind])
    parts = set_aside(load_folder_tokenizer(tiny, {}), file, 2048, 1024)
    fitted, scored = ({*(p.content if kind == "records" else p.content.split())} for p in parts)
    assert (fitted & scored, fitted | scored) == (set(), {*words})
    assert 1024 <= len("".join(scored)) < 4500


def test_repeats_are_no_text_to_spare(tiny, tmp_path):
    file = UserText(tmp_path, [f"Fact {n}." for n in range(16)] * 100)
    assert set_aside(load_folder_tokenizer(tiny, {}), file, 2048, 1024) == (file, None)


def test_an_adapter_with_no_text_is_told_of_its_training_data(cli, tiny, tmp_path):
    lora(source := shutil.copytree(tiny, tmp_path / "source"))
    flags = ("--adapter", tmp_path / "adapter", "--method", "rtn")
    assert "training data is the best" in cli("convert", source, "-o", tmp_path / "a", *flags).out
