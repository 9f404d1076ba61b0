"""Score MLX model folders against their source, with none of mlxq's code.

    python benchmarks/judge.py SOURCE FOLDER... --text wikitext2-test.txt [--cache DIR] [--json]

The source runs in transformers at float32. Each folder is loaded by stock mlx-lm, so a folder that
mlx-lm cannot load fails here. For speed, its matrix products and attention go through PyTorch.

KL is the mean KL(source || folder) in nats per token, over windows spaced evenly through the text.
Bits per weight is the size of the folder's safetensors files over the source's parameter count.
"""

import argparse
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import torch
import transformers
from mlx_lm.utils import load_model


@dataclass(frozen=True)
class Score:
    folder: str
    bits_per_weight: float
    kl: float
    perplexity: float
    top1: float


@dataclass(frozen=True)
class Reference:
    """What the source predicts. Make it once, and score any number of folders against it."""

    windows: torch.Tensor  # [windows, length]
    log_probabilities: torch.Tensor  # [windows, length, vocabulary]
    parameters: int

    @property
    def perplexity(self) -> float:
        return self.compare(self.log_probabilities)[1]

    def score(self, folder: Path | str) -> Score:
        model, _ = load_model(Path(folder))
        model.set_dtype(mx.float32)
        windows = mx.array(self.windows.numpy())
        with through_torch():
            figures = self.compare(_to_torch(model(ids[None])[0]) for ids in windows)
        size = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
        return Score(str(folder), 8 * size / self.parameters, *figures)

    def compare(self, logits: Iterable[torch.Tensor]) -> tuple[float, float, float]:
        """The KL, perplexity and top-1 agreement of one [length, vocabulary] for each window."""
        rows = []
        for ids, p, found in zip(self.windows, self.log_probabilities, logits, strict=True):
            q = found[:, : p.shape[1]].log_softmax(-1)
            kl = (p - q).mul_(p.exp()).sum(-1).mean()
            loss = -q[:-1].gather(1, ids[1:, None]).mean()
            agreement = (p.argmax(-1) == q.argmax(-1)).float().mean()
            rows.append([float(kl), float(loss), float(agreement)])
        mean_kl, mean_loss, top1 = np.mean(rows, axis=0).tolist()
        return mean_kl, float(np.exp(mean_loss)), top1


def load_source(source: str) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return model.eval().requires_grad_(False)


def reference_of(
    source: str, text: Path, windows: int = 16, length: int = 256, cache: Path | None = None
) -> Reference:
    """With `cache`, the predictions are kept in that folder, by the source's name and the text."""
    content = text.read_text(encoding="utf-8")
    key = hashlib.sha256(json.dumps([source, content, windows, length]).encode()).hexdigest()
    file = cache / f"{key[:16]}.pt" if cache else None
    if file and file.exists():
        return Reference(**torch.load(file, mmap=True))
    model = load_source(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = tokenizer(content, add_special_tokens=False).input_ids
    starts = np.linspace(0, len(ids) - length, windows).astype(int)
    tokens = torch.tensor([ids[start : start + length] for start in starts])
    predictions = torch.stack([model(w[None]).logits[0].log_softmax(-1) for w in tokens])
    reference = Reference(tokens, predictions, sum(p.numel() for p in model.parameters()))
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(vars(reference), file.with_suffix(".partial"))
        file.with_suffix(".partial").replace(file)
    return reference


def dense_weight(layer: nn.Module) -> torch.Tensor:
    """The layer's weight as float32, unpacked once."""
    if "dense" not in vars(layer):
        weight = layer.weight
        if "scales" in layer:
            scales, biases = layer.scales, layer.get("biases")
            weight = mx.dequantize(weight, scales, biases, layer.group_size, layer.bits, layer.mode)
        vars(layer)["dense"] = _to_torch(weight)
    dense: torch.Tensor = vars(layer)["dense"]
    return dense


def _to_torch(array: mx.array) -> torch.Tensor:
    return torch.from_numpy(np.array(array.astype(mx.float32)))


@contextmanager
def through_torch() -> Iterator[None]:
    mlx_attention = mx.fast.scaled_dot_product_attention

    def project(layer: nn.Module, x: mx.array) -> mx.array:
        y = mx.array((_to_torch(x) @ dense_weight(layer).T).numpy())
        return y + layer.bias if "bias" in layer else y

    def attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
        if not isinstance(options.get("mask"), str) or options.get("sinks") is not None:
            return mlx_attention(q, k, v, **options)
        output = torch.nn.functional.scaled_dot_product_attention(
            *map(_to_torch, (q, k, v)), is_causal=True, scale=options["scale"], enable_gqa=True
        )
        return mx.array(output.contiguous().numpy())

    with (
        mock.patch.object(nn.Linear, "__call__", project),
        mock.patch.object(nn.QuantizedLinear, "__call__", project),
        mock.patch.object(nn.Embedding, "as_linear", project),
        mock.patch.object(nn.QuantizedEmbedding, "as_linear", project),
        mock.patch.object(mx.fast, "scaled_dot_product_attention", attention),
    ):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source")
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the source's predictions")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    reference = reference_of(args.source, args.text, args.windows, args.length, args.cache)
    scores = [reference.score(folder) for folder in args.folders]
    if args.json:
        results = [asdict(score) for score in scores]
        print(json.dumps({"source_perplexity": reference.perplexity, "results": results}))
        return
    print(f"source perplexity {reference.perplexity:.2f}")
    for score in scores:
        print(
            f"{score.folder}: {score.bits_per_weight:.3f} bits per weight, KL {score.kl:.4f}, "
            f"perplexity {score.perplexity:.2f}, top-1 {score.top1:.3f}"
        )


if __name__ == "__main__":
    main()
