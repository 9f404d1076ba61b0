"""The benchmarks still run. Nothing here is timed."""

import importlib
import json
import re
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PEERS = ("gguf", "llama_cpp", "matplotlib")  # of the bench extra
MODULES = sorted(path.relative_to(ROOT) for path in ROOT.glob("benchmarks/**/*.py"))


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


@pytest.mark.parametrize("path", MODULES, ids=str)
def test_every_module_finds_what_it_imports(path):
    try:
        importlib.import_module(".".join(path.with_suffix("").parts))
    except ModuleNotFoundError as error:
        if error.name not in PEERS:
            raise
        pytest.skip(f"{error.name} is not installed")


def test_every_step_names_a_function():
    from benchmarks.steps import STEPS

    for step in STEPS.values():
        module = ROOT / "benchmarks" / f"{step.module.replace('.', '/')}.py"
        assert f"def {step.function}(work: Work, " in module.read_text(encoding="utf-8")


def test_a_published_model_made_tiny_converts(tmp_path, monkeypatch):
    from benchmarks.real_shapes import checkpoints, published
    from benchmarks.work import cost_of

    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = published.MODELS["qwen3-8b"]
    tiny = published.Published(model.title, model.text | sizes, model.shallow)
    monkeypatch.setitem(published.MODELS, "qwen3-8b", tiny)
    checkpoints.write_checkpoint("qwen3-8b", tmp_path / "source")
    command = ("mlxq", "convert", tmp_path / "source", "-o", tmp_path / "out", "--method", "rtn")
    assert cost_of(*command)["peak"] > 10**7
    with pytest.raises(subprocess.CalledProcessError):  # as the output is there
        cost_of(*command)


def test_a_work_folder_takes_results_on_one_text_only(tmp_path):
    from benchmarks.__main__ import claim
    from benchmarks.work import Work

    (text := tmp_path / "text").write_text("one")
    claim(work := Work(tmp_path / "work", text, text, text))
    claim(work)
    text.write_text("another")
    with pytest.raises(SystemExit, match="another build or other text"):
        claim(work)


def test_the_questions_are_short_correct_and_from_all_through_the_file(tmp_path):
    from benchmarks.texts import questions_text

    rows = ["question,choices,groundtruth_answer,error_type"]
    for number in range(1000):
        for question, error in (number, "ok"), ("long " * 40, "ok"), ("bad", "wrong_groundtruth"):
            rows.append(f"{question},\"['a', 'b']\",1,{error}")
    (file := tmp_path / "all.csv").write_text("\n".join(rows))
    assert [*map(json.loads, questions_text(file).splitlines())] == [
        {"question": str(number), "choices": ["a", "b"], "answer": 1}
        for number in range(0, 1000, 2)
    ]


def test_the_page_gets_new_tables_and_keeps_its_words(tmp_path):
    from benchmarks import page
    from benchmarks.steps import STEPS

    results = {
        name: defaultdict(lambda: 7e9, bits=4.5, prose=0.125)
        for name, step in STEPS.items()
        if not step.is_long
    }
    results["pictures"] = {"default": defaultdict(float)}
    counts = {"items": 200, "source_correct": 100, "correct": 90, "lost": 15, "gained": 5}
    results["answers"] = {"default": counts | {"different": 30, "interval": [-0.1, 0.0]}}
    old = Path(shutil.copy(ROOT / "docs" / "benchmarks.md", tmp_path)).read_text(encoding="utf-8")
    page.write(results, file := tmp_path / "benchmarks.md")
    new = file.read_text(encoding="utf-8")
    assert re.sub(r"(?m)^\|.*\n", "", new) == re.sub(r"(?m)^\|.*\n", "", old)
    assert "| SmolLM2-1.7B | mlx-lm | 4.50 | 0.1250 |" in new
    assert "| mlxq by default | 45.0% | 15 | 5 | 30 | -5.0 (-10.0 to +0.0) |" in new
    assert "| mlxq `--method gptq` |" not in new


def test_the_judge_runs_a_mixture_as_stock_mlx_lm_does(tmp_path):
    import mlx.core as mx
    from tiny_transformers import save_model, tiny_model

    import mlxq
    from benchmarks.judge import load_folder, through_torch

    save_model(tiny_model("granitemoe"), tmp_path / "source")
    network, _ = load_folder(mlxq.convert(tmp_path / "source", tmp_path / "out", method="rtn"))
    network.set_dtype(mx.float32)
    windows = mx.arange(64).reshape(2, 32)
    with through_torch():
        found = network(windows)
    assert mx.allclose(found, network(windows), atol=1e-4)


def test_the_judge_finds_more_loss_at_fewer_bits(tmp_path):
    from tiny_checkpoints import llama, save

    import mlxq
    from benchmarks.judge import reference_of

    save(tmp_path / "source", llama())
    reference = reference_of(str(tmp_path / "source"), ROOT / "LICENSE", 2, 32)
    fine, coarse = (
        reference.score(mlxq.convert(tmp_path / "source", tmp_path / f"{n}", bits=n, method="rtn"))
        for n in (8, 2)
    )
    assert 0 <= fine.kl < coarse.kl
