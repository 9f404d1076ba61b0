"""The loss on a real model, beside mlx-lm's, as transformers and stock mlx-lm measure it."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import mlx.core as mx
import mlx_lm
import pytest

import mlxq

JUDGE = Path(__file__).parents[2] / "benchmarks" / "judge.py"
DOWNLOAD = """from huggingface_hub import snapshot_download as fetch
print(fetch("distilbert/distilgpt2", allow_patterns=["model.safetensors", "*.json", "*.txt"]))"""


@pytest.mark.skipif("MLXQ_TEST_HUB" not in os.environ, reason="MLXQ_TEST_HUB allows its download")
def test_the_default_keeps_its_lead_on_distilgpt2(tmp_path, listener):
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    source = subprocess.check_output(
        [sys.executable, "-c", DOWNLOAD], env=online, text=True
    ).strip()
    (text := tmp_path / "text.txt").write_text("\n".join(topics[key] for key in sorted(topics)))
    # mlx-lm refuses this model's tensor names, so it gets a float copy under its own.
    plain = mlxq.convert(source, tmp_path / "float", quantize=False, dtype="float32")
    mlx_lm.convert(str(plain), str(tmp_path / "theirs"), quantize=True)
    mlxq.convert(source, tmp_path / "ours", listener=listener)
    reference = runpy.run_path(str(JUDGE))["reference_of"](source, text, 4, 128)
    mx.disable_compile()  # on a CPU it would run a C++ compiler
    ours, theirs = (reference.score(tmp_path / name).kl for name in ("ours", "theirs"))
    mx.enable_compile()
    assert ours / theirs < 0.075  # 0.058 on Python 3.11, whose manual is the text
