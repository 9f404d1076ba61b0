"""Every measurement of the benchmarks page, in an order in which each finds what it needs."""

import importlib
from dataclasses import dataclass

from benchmarks.conversion import COMMANDS
from benchmarks.real_shapes.published import MODELS as SHAPES
from benchmarks.work import Figures, Work

QUALITY = {
    "1.7B": ("mlx-lm", "Q4_K", "default", "Q4_K_M", "gptq"),
    "granite": ("mlx-lm", "Q4_K", "stream", "default", "Q4_K_M", "best"),
    "135M": ("mlx-lm", "IQ4_NL", "default", "best"),  # too narrow for llama.cpp's K types
}
SMALL_MODELS = ("135M", "pythia", "gpt2")
SMALL_ROWS = ("uniform", "default", "best")
WINDOWS = {"prose": (8, 256), "code": (8, 256), "chat": (8, 256), "long prose": (2, 1024)}
TEXTS = tuple(WINDOWS)
SERVED = ("1.7B", "granite")
LONG = {("1.7B", "gptq"), ("granite", "best")}
TITLES = {
    "1.7B": "SmolLM2-1.7B",
    "granite": "Granite 1B-A400M",
    "135M": "SmolLM2-135M",
    "pythia": "pythia-160m",
    "gpt2": "GPT-2",
    "mlx-lm": "mlx-lm",
    "mlx-vlm": "mlx-vlm",
    "default": "mlxq by default",
    "stream": "mlxq `--stream`",
    **{method: f"mlxq `--method {method}`" for method in ("rtn", "gptq", "best")},
    **{kind: f"llama.cpp {kind}" for kind in ("Q4_K", "Q4_K_M", "IQ4_NL")},
}


@dataclass(frozen=True)
class Step:
    module: str  # imported only in the step's own process, so that others stay small
    function: str
    arguments: tuple[object, ...]
    is_long: bool = False

    def run(self, work: Work) -> Figures:
        module = importlib.import_module(f"benchmarks.{self.module}")
        return getattr(module, self.function)(work, *self.arguments)


def _conversion(model: str, row: str) -> dict[str, Step]:
    name = f"convert/{model}/{row}"
    if row in COMMANDS:
        return {name: Step("conversion", "convert", (model, row), (model, row) in LONG)}
    if row == "stream":
        return {name: Step("stream", "convert", (model,))}
    return {
        f"convert/{model}/f16": Step("llama_cpp_peer.files", "prepare", (model,)),
        name: Step("llama_cpp_peer.files", "quantize", (model, row)),
    }


def _all_steps() -> dict[str, Step]:
    texts = {(model, row): TEXTS[:1] for model, rows in QUALITY.items() for row in rows}
    texts |= {(model, row): TEXTS for model in SMALL_MODELS for row in SMALL_ROWS}
    steps = {}
    for (model, row), kinds in texts.items():
        score = Step("quality", "score", (model, row, kinds), (model, row) in LONG)
        steps |= _conversion(model, row) | {f"score/{model}/{row}": score}
    steps |= _conversion("1.7B", "rtn")
    steps["answers"] = Step("quality", "answers", ("granite", ("mlx-lm", "default")))
    steps |= _conversion("smolvlm", "mlx-vlm") | _conversion("smolvlm", "default")
    steps["pictures"] = Step("pictures", "measure", ("smolvlm", ("mlx-vlm", "default")))
    steps |= {f"shapes/{name}": Step("conversion", "at_real_shapes", (name,)) for name in SHAPES}
    for model in QUALITY:
        steps |= _conversion(model, "Q4_0")
        steps[f"kernels/{model}"] = Step("generation", "added_kl", (model,))
        steps[f"generation/{model}"] = Step("generation", "measure", (model,))
    return steps | {f"serving/{model}": Step("serving", "measure", (model,)) for model in SERVED}


STEPS = _all_steps()
