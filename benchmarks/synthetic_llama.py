"""Write a random Llama 2 in Meta's layout, with torch.save. Width 4096 and depth 32 are the 7B's.

python benchmarks/synthetic_llama.py FOLDER WIDTH DEPTH
"""

import json
import math
import pydoc_data.topics
import sys
from pathlib import Path

import numpy as np
import sentencepiece
import torch


def shapes(width: int, depth: int, vocabulary: int) -> dict[str, tuple[int, ...]]:
    inner = 256 * math.ceil(8 * width // 3 / 256)
    block = {f"attention.w{name}": (width, width) for name in "qkvo"}
    block |= {"feed_forward.w1": (inner, width), "feed_forward.w3": (inner, width)}
    block |= {"feed_forward.w2": (width, inner), "attention_norm": (width,), "ffn_norm": (width,)}
    ends = {"tok_embeddings": (vocabulary, width), "output": (vocabulary, width), "norm": (width,)}
    return ends | {f"layers.{i}.{k}": shape for i in range(depth) for k, shape in block.items()}


def write(folder: Path, width: int, depth: int) -> None:
    vocabulary = 32000 * width // 4096
    wanted = shapes(width, depth, vocabulary)
    # Every matrix is its own stretch of one buffer, so the model need not fit in memory here.
    count = max(map(math.prod, wanted.values())) + len(wanted)
    noise = np.random.default_rng(0).standard_normal(count, np.float32)
    # Small enough that, as in a trained model, each block only adjusts the residual stream.
    noise = (noise / (8 * math.sqrt(width))).astype(np.float16)
    weights = {
        f"{name}.weight": torch.from_numpy(noise[at : at + math.prod(shape)].reshape(shape))
        if len(shape) == 2
        else torch.ones(shape, dtype=torch.float16)
        for at, (name, shape) in enumerate(wanted.items())
    }
    folder.mkdir(parents=True)
    torch.save(weights, folder / "consolidated.00.pth")
    params = {"dim": width, "n_layers": depth, "n_heads": width // 128, "vocab_size": -1}
    (folder / "params.json").write_text(json.dumps(params | {"multiple_of": 256, "norm_eps": 1e-5}))
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter("\n".join(pydoc_data.topics.topics.values()).splitlines()),
            model_writer=file,
            model_type="bpe",
            vocab_size=vocabulary,
            user_defined_symbols=[f"<unused{i}>" for i in range(max(0, vocabulary - 4000))],
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )


if __name__ == "__main__":
    write(Path(sys.argv[1]), *map(int, sys.argv[2:]))
