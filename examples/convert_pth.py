"""Convert a .pth checkpoint to 4 bits and generate from it, with no PyTorch and no network.

python examples/convert_pth.py [SOURCE [PROMPT]]

SOURCE is a .pth file or its folder. The default, alphabet-llama/, is laid out as Meta's Llamas
are. Its weights are random, but for a head that maps each byte to the next, so it continues "a"
with the alphabet. A file with no settings or tokenizer beside it needs `config=` and `tokenizer=`.
"""

import sys
import tempfile
from pathlib import Path

import mlxq

source = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent / "alphabet-llama"
prompt = sys.argv[2] if len(sys.argv) > 2 else "a"

with tempfile.TemporaryDirectory() as scratch:
    folder = mlxq.convert(source, Path(scratch) / "4bit", bits=4)
    print(prompt + mlxq.generate(mlxq.load(folder), prompt, raw=True, temp=0, max_tokens=25))
