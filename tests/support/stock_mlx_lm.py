"""What stock mlx-lm computes for a folder, with no code of mlxq's and no PyTorch."""

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model
from tiny_checkpoints import VOCAB

TOKENS = np.random.RandomState(0).randint(0, VOCAB, (1, 64))
_TEXT = [list(b"A heron stood in the shallows for 40 minutes, then left. " * 2)]


def stock_logits(folder, tokens=TOKENS, dtype=None):
    """Computed in the folder's own float type, or in `dtype`."""
    model, _ = load_model(folder, trust_remote_code=True)
    if dtype is not None:
        model.set_dtype(dtype)
    return np.array(model(mx.array(tokens)).astype(mx.float32))


def distance(logits, reference):
    return float(np.linalg.norm(logits - reference) / np.linalg.norm(reference))


def mixture_distance(logits, reference):
    """Without the two worst tokens, at which rounding may tip a near tie between experts."""
    tokens = np.argsort(np.abs(logits - reference).sum(axis=-1)[0])[:-2]
    return distance(logits[:, tokens], reference[:, tokens])


def stock_error(folder, source):
    """The relative distance between the logits of the two folders."""
    return distance(*(stock_logits(path, _TEXT, mx.float32) for path in (folder, source)))


def stock_tokens(folder, prompt, count, **options):
    steps = generate_step(
        mx.array(list(prompt)), load_model(folder)[0], max_tokens=count, **options
    )
    return [token for token, _ in steps]


def stock_regret(folder, prompt, tokens):
    """By how much the best logit beats that of our token, at worst, in their spread."""
    logits = stock_logits(folder, [[*prompt, *tokens[:-1]]], mx.float32)[0, len(prompt) - 1 :]
    return np.max(logits.max(-1) - logits[np.arange(len(tokens)), tokens]) / logits.std()
