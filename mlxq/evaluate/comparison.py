"""What `mlxq eval` finds: several folders scored against one source, on the same text."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlxq.converters.checkpoint import SourceOptions
from mlxq.device import full_precision
from mlxq.evaluate.divergence import Divergence
from mlxq.evaluate.evaluation import evaluate
from mlxq.evaluate.models import (
    check_same_tokens,
    open_model,
    open_source,
    picture_scores,
    why_unrelated,
)
from mlxq.listener import Listener
from mlxq.report.record import Quality
from mlxq.text.user_file import read_user_file
from mlxq.text.windows import evaluation_windows


@dataclass(frozen=True)
class Score:
    model: str
    bits_per_weight: float
    divergence: Divergence
    pictures: Quality | None  # on answers about pictures, if it sees


@full_precision()
def compare_models(
    names: Sequence[str],
    source_name: str,
    options: SourceOptions,
    text: Path | None,
    count: int,
    length: int,
    listener: Listener,
) -> list[Score]:
    """Score each model on `count` windows of `length` tokens, of `text` or the held-out text."""
    trusted = SourceOptions(trust_remote_code=options.trust_remote_code)
    models = [open_model(name, trusted, listener) for name in names]
    source = open_source(source_name, options, models, listener)
    fitting = min(model.network.window_length(length) for model in (source, *models))
    if fitting < length:
        listener.warn(f"The model's context is {fitting:,} tokens, so the windows are cut to that.")
    file = read_user_file(text, count * fitting, listener) if text else None
    windows = evaluation_windows(source.tokenizer, file, count, fitting, listener)
    for model in models:
        check_same_tokens(source, model, windows)
        if reason := why_unrelated(source, model):
            listener.warn(reason)
    divergences = evaluate(source.network, [model.network for model in models], windows, listener)
    on_pictures = picture_scores(source, models, file, count * length // 2, listener)
    return [
        Score(model.name, model.bits_per_weight, divergence, pictures)
        for model, divergence, pictures in zip(models, divergences, on_pictures, strict=True)
    ]
