"""Quantize a model to 4 bits and ask it a question.

python examples/convert_and_generate.py [SOURCE]

SOURCE is a Hub id, a folder or a file. The default downloads 270 MB.
"""

import sys
import tempfile
from pathlib import Path

import mlxq

source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"

with tempfile.TemporaryDirectory() as scratch:
    folder = mlxq.convert(source, Path(scratch) / "4bit", bits=4)
    model = mlxq.load(folder)
    print(mlxq.generate(model, "What is the capital of France?", max_tokens=40))
    print(mlxq.generate(model, "Once upon a time", raw=True, temp=0.7, seed=1, stop=["\n"]))
