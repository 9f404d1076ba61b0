"""The rows of the quality benchmark, and what is recorded for each."""

from dataclasses import dataclass, field

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "gpt2": "openai-community/gpt2",
}
LLAMAS = ("135M", "360M")  # the peers' rows need one of these
TEXTS = PROSE, CODE, CHAT = ("prose", "code", "chat")
WINDOW_TOKENS = 256
MATCHING_TOKENS = 16384

# Each series is one colour in the plot. The keys start the rows' names.
SERIES = {
    "mlx-lm-default": "mlx-lm default",
    "mlxq-imatrix": "mlxq imatrix",
    "mlxq-ldlq": "mlxq ldlq",
    "mlxq-gptq": "mlxq gptq",
    "mlx-lm-gptq": "mlx-lm GPTQ",
    "mlx-lm-awq": "mlx-lm AWQ",
    "llama.cpp": "llama.cpp imatrix",
}
DEFAULT, IMATRIX, LDLQ, GPTQ, PEER_GPTQ, PEER_AWQ, LLAMA_CPP = SERIES
COMPARED_ON_EVERY_TEXT = (DEFAULT, IMATRIX, LDLQ, GPTQ)


@dataclass(frozen=True)
class Row:
    series: str
    model: str
    bits: int = 4  # with a budget, those of the default that it is compared with
    budget: float | None = None
    matching_tokens: int = 0  # how much of --calibration it is fitted on
    gguf_type: str = ""
    pure: bool = False

    @property
    def name(self) -> str:
        size = self.gguf_type or (f"{self.budget}bpw" if self.budget else f"{self.bits}bit")
        matching = "-matching" if self.series == GPTQ and self.matching_tokens else ""
        return f"{self.model}/{self.series}-{size}{matching}{'-pure' if self.pure else ''}"

    @property
    def label(self) -> str:
        if self.gguf_type:
            return f"llama.cpp {self.gguf_type}{' `--pure`' if self.pure else ''}"
        size = f"`--bpw {self.budget}`" if self.budget else f"{self.bits} bits"
        return f"{SERIES[self.series]}, {size}"

    @property
    def texts(self) -> tuple[str, ...]:
        compared = self.series in COMPARED_ON_EVERY_TEXT and self == Row(self.series, self.model)
        return TEXTS if compared else (PROSE,)


@dataclass(frozen=True)
class Figures:
    bits_per_weight: float
    kl: float
    perplexity: float
    top1: float
    source_perplexity: float


@dataclass(frozen=True)
class Result:
    note: str  # the layers that are not at the row's bits
    scores: dict[str, Figures] = field(default_factory=dict)  # by text


def model_name(model: str) -> str:
    return MODELS[model].partition("/")[2]


def all_rows(main: str) -> list[Row]:
    """Every method and size for the `main` model, and 4 bits for the others."""
    rows = [Row(s, main, bits) for bits in (3, 4, 5, 6, 8) for s in COMPARED_ON_EVERY_TEXT]
    rows += [Row(s, main, budget=budget) for budget in (3.5, 4.5) for s in (IMATRIX, GPTQ)]
    rows += [Row(s, main, matching_tokens=MATCHING_TOKENS) for s in (GPTQ, PEER_GPTQ, PEER_AWQ)]
    gguf_types = [(kind, False) for kind in ("Q4_0", "Q4_1", "IQ4_NL", "IQ4_XS", "Q4_K_M")]
    gguf_types += [("Q4_0", True), ("IQ4_NL", True)]  # these are the size of MLX's 4 bits
    rows += [
        Row(LLAMA_CPP, main, matching_tokens=MATCHING_TOKENS, gguf_type=kind, pure=pure)
        for kind, pure in gguf_types
    ]
    others = [model for model in MODELS if model != main]
    return rows + [Row(series, model) for model in others for series in COMPARED_ON_EVERY_TEXT]
