"""Score MLX model folders against their source, with none of mlxq's code.

The source runs in transformers at float32. Each folder is loaded by stock mlx-lm, so a folder that
mlx-lm cannot load fails here. For speed, its matrix products and attention go through PyTorch.

KL is the mean KL(source || folder) in nats per token, over windows spaced evenly through the text.
Bits per weight is the size of the folder's safetensors files over the source's parameter count.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import torch
import transformers
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear
from mlx_lm.utils import load_model


@dataclass(frozen=True)
class Score:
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
        return self.score_network(*load_folder(Path(folder)))

    def score_network(self, network: nn.Module, size: int) -> Score:
        network.set_dtype(mx.float32)
        with through_torch():
            logits = _to_torch(network(mx.array(self.windows.numpy())))
        return Score(8 * size / self.parameters, *self.compare(logits))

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


def load_folder(folder: Path) -> tuple[nn.Module, int]:
    """Return the network as stock mlx-lm loads it, and the bytes of its weight files."""
    return load_model(folder)[0], sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def spaced_windows(source: str, text: str, count: int, length: int) -> torch.Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    starts = np.linspace(0, len(ids) - length, count).astype(int)
    return torch.tensor([ids[start : start + length] for start in starts])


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
    model, tokens = load_source(source), spaced_windows(source, content, windows, length)
    predictions = torch.stack([model(w[None]).logits[0].log_softmax(-1) for w in tokens])
    reference = Reference(tokens, predictions, sum(p.numel() for p in model.parameters()))
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(vars(reference), file.with_suffix(".partial"))
        file.with_suffix(".partial").replace(file)
    return reference


def _dense_weight(layer: nn.Module) -> torch.Tensor:
    """Return the layer's weight as float32, unpacked once."""
    if "dense" not in vars(layer):
        weight = layer.weight
        if "scales" in layer:
            scales, biases = layer.scales, layer.get("biases")
            weight = mx.dequantize(weight, scales, biases, layer.group_size, layer.bits, layer.mode)
        vars(layer)["dense"] = _to_torch(weight)
    return vars(layer)["dense"]


def _to_torch(array: mx.array) -> torch.Tensor:
    return torch.from_numpy(np.asarray(array.astype(mx.float32)))


@contextmanager
def through_torch() -> Iterator[None]:
    mlx_attention = mx.fast.scaled_dot_product_attention

    def project(layer: nn.Module, x: mx.array) -> mx.array:
        y = mx.array((_to_torch(x) @ _dense_weight(layer).T).numpy())
        return y + layer.bias if "bias" in layer else y

    def project_experts(layer: nn.Module, x: mx.array, indices: mx.array, **_: bool) -> mx.array:
        """Take rows [tokens, 1, width], as a mixture sorts them from 64 on."""
        inputs, weights, experts = _to_torch(x)[:, 0], _dense_weight(layer), np.asarray(indices)
        y = torch.empty(len(inputs), weights.shape[1])
        for expert in np.unique(experts):
            rows = torch.from_numpy(np.flatnonzero(experts == expert))
            y.index_copy_(0, rows, inputs.index_select(0, rows) @ weights[int(expert)].T)
        out = mx.array(y.numpy())
        return (out + layer.bias[indices] if "bias" in layer else out)[:, None]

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
        mock.patch.object(SwitchLinear, "__call__", project_experts),
        mock.patch.object(QuantizedSwitchLinear, "__call__", project_experts),
        mock.patch.object(mx.fast, "scaled_dot_product_attention", attention),
    ):
        yield
