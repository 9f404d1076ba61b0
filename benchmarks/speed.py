"""Generation speed on this CPU, beside llama.cpp and stock mlx-lm in the same run.

    python -m benchmarks.speed [--work DIR] [--models 135M 1.7B] [--parts kl ...] [--rounds 3]

mlxq is timed through its generation loop, with sampling and text, on a plain 4-bit conversion.
llama.cpp runs pure Q4_0 on as many threads (OMP_NUM_THREADS sets both), with flash attention on
and off, and the faster counts. Rounds alternate between the contenders, of which the memory's
bandwidth is one, as other work on a host moves it; figures are medians.
Stock mlx-lm, which uses one core, is timed once.
"""

import argparse
import difflib
import functools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx_lm
import numpy as np
from huggingface_hub import snapshot_download
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.switch_layers import QuantizedSwitchLinear
from scipy.special import log_softmax

from benchmarks.real_shapes.published import MODELS
from mlxq.cpu import backend
from mlxq.cpu.threads import thread_count
from mlxq.listener import Listener
from mlxq.runtime.generation import Generation
from mlxq.runtime.kv_cache import Context
from mlxq.runtime.loading import load
from mlxq.runtime.model import LoadedModel
from mlxq.runtime.options import GenerationOptions
from mlxq.runtime.prompts import Prompt, encode_prompt
from mlxq.text.scoring import scoring_text

SMOLS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
HUB_IDS = SMOLS | {"granite": GRANITE}
MIXTURES, BLOCKS, MIXTURE_TOKENS = ("qwen3.5-35b", "gemma4-26b", "gpt-oss-20b"), 8, 128
TOKENS = 256
LONG_CONTEXT, TOKENS_AFTER_LONG_CONTEXT = 2048, 64
STOCK_TOKENS = 10
TEXTS_AT_ONCE, TOKENS_OF_EACH = 8, 32

PASSAGE = (
    "The ferry leaves the north pier at seven every morning, unless the wind is too strong. "
    "Passengers with bicycles should arrive twenty minutes early and wait by the green gate. "
    "Tickets are sold in the small office beside the bakery, and children under five travel "
    "free. The crossing takes about fifty minutes, and there is a cafe on the upper deck that "
    "serves soup, bread and coffee. On the island, a bus meets every ferry and goes on to the "
    "lighthouse, the campsite and the old harbour. The last ferry back leaves at half past six, "
    "and anyone who misses it will have to spend the night at the inn."
)
REQUEST = f'Repeat this text exactly, but change the word "ferry" to "boat".\n\n{PASSAGE}'


@dataclass(frozen=True)
class Bench:
    work: Path
    rounds: int
    models: list[str]

    def folder(self, hub_id: str, is_default: bool = False) -> Path:
        """Return a plain, uniform 4-bit conversion, or the one that `convert` makes unasked."""
        folder = self.work / f"{hub_id.partition('/')[2]}-{'default' if is_default else '4bit'}"
        if not folder.exists():
            command = [sys.executable, "-m", "mlxq", "convert", hub_id, "-o", folder]
            options = [] if is_default else ["--method", "rtn", "--uniform"]
            subprocess.run([*command, *options], check=True, stdout=sys.stderr)
        return folder

    def medians(self, *contenders: Callable[[], float]) -> list[float]:
        rounds = [[run() for run in contenders] for _ in range(self.rounds)]
        return [statistics.median(figures) for figures in zip(*rounds, strict=True)]


def generated(
    model: LoadedModel,
    prompt: Prompt | list[int],
    count: int,
    lookup: bool = False,
    context: Context | None = None,
) -> Generation:
    """A prompt given as ids is continued past any end token."""
    prompt = prompt if isinstance(prompt, Prompt) else Prompt(prompt, frozenset())
    options = GenerationOptions(max_tokens=count, lookup=lookup)
    generation = Generation(model, prompt, options, Listener(), context)
    "".join(generation.pieces())
    return generation


def sample_text(model: LoadedModel, length: int) -> list[int]:
    ids: list[int] = scoring_text(model.tokenizer, None, 16, TOKENS).windows.ravel().tolist()
    assert len(ids) >= length
    return ids[:length]


def show(what: str, ours: float, peer: str, theirs: float) -> None:
    print(f"  {what:<28}{ours:8.1f} tokens/s, {peer} {theirs:.1f}: {ours / theirs:.2f} x")


def show_reading(what: str, rate: float, size: float, bandwidth: float) -> None:
    read = rate * size / 1e9
    share = f"{read / bandwidth:.0%} of {bandwidth:.1f} GB/s"
    print(f"  {what:<28}{rate:8.1f} tokens/s, {read:.1f} GB/s of weights: {share}")


def bytes_per_token(folder: Path) -> float:
    """Return the bytes of weights that one token reads, counting only its own experts."""
    config = json.loads((folder / "config.json").read_bytes())
    text = config.get("text_config", config)
    chosen = text.get("num_experts_per_tok") or text.get("top_k_experts")
    tensors = {k: v for file in folder.glob("*.safetensors") for k, v in mx.load(str(file)).items()}
    is_tied = not any("lm_head" in name for name in tensors)
    return sum(
        tensor.nbytes * (chosen / len(tensor) if "switch_" in name or ".experts." in name else 1)
        for name, tensor in tensors.items()
        if is_tied or "embed_tokens" not in name
    )


def beside_llama_cpp(race: Callable[..., None], bench: Bench) -> None:
    from benchmarks import llama_cpp_peer

    print(llama_cpp_peer.build_description())
    for hub_id in bench.models:
        folder = bench.folder(hub_id)
        file = folder.with_name(f"{folder.name}.gguf")
        if not file.exists():
            source = snapshot_download(hub_id, allow_patterns=["model.safetensors", "*.json"])
            llama_cpp_peer.write_q4_0(Path(source), file)
        print(hub_id)
        peers = [llama_cpp_peer.LlamaCpp(file, thread_count(), flash) for flash in (False, True)]
        race(bench, load(folder), peers)


def _short_race(bench: Bench, model: LoadedModel, peers: Sequence) -> None:
    text = sample_text(model, TOKENS)
    ours, *theirs = bench.medians(
        lambda: generated(model, text, 1).prefill_tps,
        *(functools.partial(peer.prefill, text) for peer in peers),
    )
    show(f"prefill of {TOKENS}", ours, "llama.cpp", max(theirs))
    bandwidth, ours, *theirs = bench.medians(
        memory_bandwidth,
        lambda: generated(model, text[:1], TOKENS).decode_tps,
        *(functools.partial(peer.decode, 0, text) for peer in peers),
    )
    show(f"decode of {TOKENS}", ours, "llama.cpp", max(theirs))
    size = bytes_per_token(model.path)
    show_reading("mlxq's decode", ours, size, bandwidth)
    show_reading("llama.cpp's", max(theirs), size, bandwidth)


def _long_race(bench: Bench, model: LoadedModel, peers: Sequence) -> None:
    text, context = sample_text(model, LONG_CONTEXT), model.new_context()
    show(
        f"prefill of {LONG_CONTEXT}, once",
        generated(model, text, 1, context=context).prefill_tps,
        "llama.cpp",
        max(peer.prefill(text) for peer in peers),
    )
    following = text[:TOKENS_AFTER_LONG_CONTEXT]
    ours, *theirs = bench.medians(
        lambda: generated(model, text, len(following), context=context).decode_tps,
        *(functools.partial(peer.decode, LONG_CONTEXT, following) for peer in peers),
    )
    show(f"decode after {LONG_CONTEXT}", ours, "llama.cpp", max(theirs))


def mixtures(bench: Bench) -> None:
    for name in MIXTURES:
        folder = bench.work / f"{name}-{BLOCKS}-blocks"
        if not (folder / "config.json").exists():
            from benchmarks.random_folder import write_folder

            write_folder(name, BLOCKS, folder)
        print(f"{MODELS[name].title}, {BLOCKS} blocks, random weights")
        _time_mixture(bench, load(folder))


def _time_mixture(bench: Bench, model: LoadedModel) -> None:
    def decode() -> float:
        """Of given tokens: left to itself, a random model repeats one, and with it its experts."""
        context, start = model.new_context(), time.perf_counter()
        for token in range(MIXTURE_TOKENS):
            context.run([token])
        return MIXTURE_TOKENS / (time.perf_counter() - start)

    prefill = generated(model, list(range(TOKENS)), 1).prefill_tps
    print(f"  {f'prefill of {TOKENS}, once':<28}{prefill:8.1f} tokens/s")
    bandwidth, decoded = bench.medians(memory_bandwidth, decode)
    show_reading(f"decode of {MIXTURE_TOKENS}", decoded, bytes_per_token(model.path), bandwidth)


def mixed_precision(bench: Bench) -> None:
    print(f"{GRANITE}, as converted by default")
    models = [load(bench.folder(GRANITE, is_default)) for is_default in (True, False)]
    text = sample_text(models[0], TOKENS)
    mixed, uniform = bench.medians(
        *(lambda model=model: generated(model, text, 1).prefill_tps for model in models)
    )
    show(f"prefill of {TOKENS}", mixed, "uniform", uniform)
    mixed, uniform = bench.medians(
        *(lambda model=model: generated(model, text[:1], TOKENS).decode_tps for model in models)
    )
    show(f"decode of {TOKENS}", mixed, "uniform", uniform)


def in_a_batch(bench: Bench) -> None:
    for hub_id in bench.models:
        print(hub_id)
        _time_batch(bench, load(bench.folder(hub_id)))


def _time_batch(bench: Bench, model: LoadedModel) -> None:
    def rate(count: int) -> float:
        caches, start = [model.network.make_cache() for _ in range(count)], time.perf_counter()
        for tokens in texts[:count].T:
            model.network.step(tokens[:, None], caches)
        return count * TOKENS_OF_EACH / (time.perf_counter() - start)

    texts = np.reshape(sample_text(model, TEXTS_AT_ONCE * TOKENS_OF_EACH), (TEXTS_AT_ONCE, -1))
    together, alone = bench.medians(lambda: rate(TEXTS_AT_ONCE), lambda: rate(1))
    show(f"decode of {TEXTS_AT_ONCE} texts at once", together, "one", alone)


@functools.cache
def _gigabyte() -> np.ndarray:
    return np.ones((2**18, 2**10), np.float32)


def memory_bandwidth() -> float:
    """GB/s at which the threads read 1 GB: the best of a vectorized maximum and BLAS's product."""
    data, threads = _gigabyte(), thread_count()
    parts, best = np.array_split(data.view(np.uint32), threads), 0.0
    with ThreadPoolExecutor(threads) as pool:
        for read in [lambda: list(pool.map(np.max, parts))] * 5 + [lambda: data @ data[0]] * 5:
            start = time.perf_counter()
            read()
            best = max(best, data.nbytes / (time.perf_counter() - start) / 1e9)
    return best


def with_lookup(bench: Bench) -> None:
    for hub_id in bench.models:
        print(f"{hub_id}, asked to repeat a passage with one word changed")
        _time_lookup(bench, load(bench.folder(hub_id)))


def _time_lookup(bench: Bench, model: LoadedModel) -> None:
    prompt, texts = encode_prompt(model.tokenizer, REQUEST), set()

    def rate(lookup: bool) -> float:
        generation = generated(model, prompt, TOKENS, lookup)
        texts.add(generation.text)
        return generation.decode_tps

    on, off = bench.medians(lambda: rate(True), lambda: rate(False))
    show("decode with lookup", on, "without", off)
    likeness = difflib.SequenceMatcher(None, PASSAGE.split(), min(texts).split()).ratio()
    verdict = "the same text" if len(texts) == 1 else "DIFFERENT TEXTS"
    print(f"  {verdict} either way, {likeness:.0%} like the passage")


def beside_mlx_lm(bench: Bench) -> None:
    print(SMOLS["135M"])
    folder = bench.folder(SMOLS["135M"])
    model, stock = load(folder), mlx_lm.load(str(folder))[0]
    text = sample_text(model, TOKENS)

    def stock_times(prompt: list[int], count: int) -> list[float]:
        steps = generate_step(mx.array(prompt), stock, max_tokens=count)
        return [time.perf_counter(), *(time.perf_counter() for _ in steps)]

    decode, prefill = bench.medians(
        lambda: generated(model, text[:1], TOKENS).decode_tps,
        lambda: generated(model, text, 1).prefill_tps,
    )
    # mlx-lm works a step ahead, so the gaps at either end are not whole steps.
    gaps = np.diff(stock_times(text[:1], STOCK_TOKENS))[2:-1]
    show("decode", decode, "mlx-lm", 1 / gaps.mean())
    start, end = stock_times(text, 1)
    show(f"prefill of {TOKENS}", prefill, "mlx-lm", TOKENS / (end - start))


def _experts(layer: QuantizedSwitchLinear, x: mx.array, indices: mx.array, **_: bool) -> mx.array:
    """A prompt's sorted rows through their experts, in NumPy: MLX's product would take minutes."""
    stored = layer.weight, layer.scales, layer.biases
    weights = np.asarray(mx.dequantize(*stored, layer.group_size, layer.bits))
    inputs, experts = np.asarray(x)[:, 0], np.asarray(indices)
    out = np.empty((len(inputs), weights.shape[1]), np.float32)
    for expert in np.unique(experts):
        out[experts == expert] = inputs[experts == expert] @ weights[expert].T
    return mx.array(out[:, None])


def added_kl(bench: Bench) -> None:
    from benchmarks.judge import through_torch

    print("KL from stock mlx-lm in float32 to mlxq, on the same weights")
    for hub_id in bench.models:
        folder = bench.folder(hub_id)
        model, stock = load(folder), mlx_lm.load(str(folder))[0]
        stock.set_dtype(mx.float32)
        text = sample_text(model, TOKENS)
        with through_torch(), mock.patch.object(QuantizedSwitchLinear, "__call__", _experts):
            theirs = log_softmax(np.array(stock(mx.array([text]))[0], np.float64), axis=1)
        cache, half = make_prompt_cache(model.network), TOKENS // 2
        steps = [text[:half], *([token] for token in text[half:])]
        logits = [np.array(model.network(mx.array([step]), cache=cache))[0] for step in steps]
        ours = log_softmax(np.concatenate(logits, dtype=np.float64), axis=1)
        kl = (np.exp(theirs) * (theirs - ours)).sum(axis=1)
        print(f"  {hub_id}, {TOKENS} tokens: mean {kl.mean():.1e}, worst token {kl.max():.1e}")


PARTS = {
    "llama.cpp": functools.partial(beside_llama_cpp, _short_race),
    "long": functools.partial(beside_llama_cpp, _long_race),
    "mixtures": mixtures,
    "mixed": mixed_precision,
    "batch": in_a_batch,
    "lookup": with_lookup,
    "mlx-lm": beside_mlx_lm,
    "kl": added_kl,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--work", type=Path, default=Path("build/speed"), help="keeps the models")
    parser.add_argument("--models", nargs="+", choices=HUB_IDS, default=["135M", "1.7B", "granite"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    mx.set_default_device(mx.cpu)
    args.work.mkdir(parents=True, exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    print(backend.describe())
    for part in args.parts:
        PARTS[part](Bench(args.work, args.rounds, [HUB_IDS[name] for name in args.models]))


if __name__ == "__main__":
    main()
