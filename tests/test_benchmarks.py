"""The benchmarks still run. Nothing here is timed."""

import importlib
import sys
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


def test_real_shapes_measures_a_tiny_model(tmp_path, monkeypatch):
    from benchmarks.real_shapes import checkpoints, published, tables
    from benchmarks.real_shapes.__main__ import Bench

    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = published.MODELS["qwen3-8b"]
    tiny = published.Published(model.title, model.text | sizes, model.shallow)
    monkeypatch.setitem(published.MODELS, "qwen3-8b", tiny)
    checkpoints.write_checkpoint("qwen3-8b", "shallow", tmp_path / "shallow")
    figures = Bench("qwen3-8b", tmp_path, sys.executable).gptq()
    assert 0 < figures["cpu share"] <= 1
    assert figures["convert peak"] > 0 < figures["convert foreseen"]
    assert "| Qwen3 8B, `gptq` |" in tables.markdown_tables({"gptq/qwen3-8b": figures})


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
