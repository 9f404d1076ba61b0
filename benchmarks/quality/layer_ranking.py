"""Check `mlxq report --source` against the KL of quantizing one layer at a time.

    python -m benchmarks.quality.layer_ranking SOURCE FOLDER --text wikitext2-test.txt [--layers 36]

The estimates come from mlxq's own shipped text. The measurements put one of the folder's layers at
a time into the source, in transformers, and score it on `--text`. Layers are drawn at random.
"""

import argparse
import json
import random
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
from mlx_lm.utils import load_model
from scipy.stats import spearmanr

from benchmarks.judge import Reference, dense_weight, load_source, reference_of


def estimated_kl(source: str, folder: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "mlxq", "report", str(folder), "--source", source, "--json"]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return {layer["name"]: layer["kl"] for layer in report["layers"]}


def measured_kl(
    source: str, folder: Path, count: int, reference: Reference
) -> Iterator[tuple[str, float]]:
    model = load_source(source)
    quantized, _ = load_model(folder)
    quantized.set_dtype(mx.float32)
    layers = {name: layer for name, layer in quantized.named_modules() if "scales" in layer}
    for name in random.Random(0).sample(sorted(layers), min(count, len(layers))):
        inside = name.removeprefix("model.")
        module = (model if inside == name else model.base_model).get_submodule(inside)
        original, dense = module.weight.clone(), dense_weight(layers[name])
        module.weight.copy_(dense.T if type(module).__name__ == "Conv1D" else dense)
        yield name, reference.compare(model(ids[None]).logits[0] for ids in reference.windows)[0]
        module.weight.copy_(original)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--layers", type=int, default=36)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--length", type=int, default=128)
    args = parser.parse_args()

    estimates = estimated_kl(args.source, args.folder)
    reference = reference_of(args.source, args.text, args.windows, args.length)
    pairs = []
    print(f"{'layer':<44}{'estimated':>10}{'measured':>10}")
    for name, kl in measured_kl(args.source, args.folder, args.layers, reference):
        pairs.append((estimates[name], kl))
        print(f"{name:<44}{estimates[name]:>10.5f}{kl:>10.5f}", flush=True)
    print(f"rank correlation {spearmanr(pairs).statistic:.3f} over {len(pairs)} layers")


if __name__ == "__main__":
    main()
