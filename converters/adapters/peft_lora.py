"""What PEFT saves for a LoRA or DoRA, under the names of transformers' model."""

import re
from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from typing import Any

from mlxq.converters.adapters import fused_experts
from mlxq.converters.adapters.low_rank import updated
from mlxq.converters.architectures.heads import embedding_in, head_beside, head_in, settle_head
from mlxq.converters.architectures.tensor_names import Fitting, is_stored_transposed
from mlxq.converters.fields import Fields
from mlxq.errors import MlxqError
from mlxq.formatting.lists import listed
from mlxq.listener import Listener
from mlxq.tensors.checkpoint import Checkpoint, LazyTensor
from mlxq.tensors.ops import transposed

Tensors = dict[str, LazyTensor]

_PART = re.compile(
    r"(.*)\.(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector)(?:\.default)?(?:\.weight)?"
)
_NAMED = re.compile(r"(\.lora_[AB])\.\w+(\.weight)$")
_ANOTHER_NETWORK = re.compile("vis|audio|encoder|draft|mtp|talker|layers|blocks|^h$")
# Parts of a name that differ between PEFT, transformers' versions and its saved files.
_WRAPPERS = {
    "base_model",
    "model",
    "transformer",
    "language_model",
    "gpt_neox",
    "backbone",
    "text_model",
    "vision_model",
}
_INNER_WRAPPERS = {"base_layer", "modules_to_save", "default", "_orig_mod"}
# With any of these the model is not base + B @ A.
_NOT_MERGED = (
    "layer_replication", "alora_invocation_tokens", "arrow_config", "kasa_config", "use_qalora",
    "use_bdlora", "trainable_token_indices", "lora_bias",
)  # fmt: skip
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # they leave the base alone
_PLAIN_PATTERN = re.compile(r"\^?([\w.\\]|\.\*){1,200}\$?")


def merge_peft(
    checkpoint: Checkpoint, adapter: Tensors, settings: Fields, listener: Listener
) -> Checkpoint:
    _refuse_other_methods(settings)
    tensors = dict(checkpoint.tensors)
    embedding, head = embedding_in(tensors), head_in(tensors)
    if embedding and not head:  # an update of a tied head or embedding leaves the other alone
        tensors[head_beside(embedding)] = tensors[embedding]
    before, adapter = dict(tensors), _without_wrapper(adapter, tensors)
    others = {
        name: part for name, part in adapter.items() if not fused_experts.PART.fullmatch(name)
    }
    replaced, updates = _sorted_out(others, tensors)
    tensors |= replaced
    tensors |= _merged_experts(checkpoint, tensors, adapter, settings)
    for name, (module, parts) in updates.items():
        flipped = is_stored_transposed(checkpoint.config, name) and not name.startswith("model.")
        tensors[name] = _merged(module, tensors[name], parts, settings, flipped)
    if not embedding:
        return replace(checkpoint, tensors=tensors)
    config = dict(checkpoint.config)
    if tensors[embedding].shape[:1] != before[embedding].shape[:1]:  # tokens were added
        config = _with_vocabulary(config, next(iter(tensors[embedding].shape), 0))
    spare = head_beside(embedding)
    if not head and tensors[spare] is before[spare] and _stays_tied(embedding, updates, settings):
        del tensors[spare]
    elif not head:
        fitting = Fitting(config, checkpoint.files.get(str(config.get("model_file"))))
        settled, tensors = settle_head(fitting, tensors, None)
        config = dict(settled)
        if head_in(tensors):
            listener.note("The adapter trains the head or the embedding alone, so they are untied.")
    return replace(checkpoint, config=config, tensors=tensors)


def _with_vocabulary(config: dict[str, Any], size: int) -> dict[str, Any]:
    inner = config.get("text_config")
    nested = {"text_config": _with_vocabulary(inner, size)} if isinstance(inner, dict) else {}
    return config | nested | ({"vocab_size": size} if "vocab_size" in config else {})


def _merged_experts(
    checkpoint: Checkpoint, tensors: Tensors, adapter: Tensors, settings: Fields
) -> Tensors:
    names, stated = _by_bare_name(tensors), settings.values.get("target_parameters")
    targets = [name for name in stated if isinstance(name, str)] if isinstance(stated, list) else []
    model_type = str(checkpoint.config["model_type"])
    flipped = fused_experts.is_flipped(model_type, settings.text("peft_version", "0"))

    def find(name: str) -> str | None:
        return found[0] if len(found := names[_bare(name)]) == 1 else None

    experts, merged = fused_experts.Experts(tensors, find, model_type), Tensors()
    for (module, stack), parts in fused_experts.expert_updates(adapter, targets).items():
        rank, scale = _rank_and_scale(settings, f"{module}.{stack}")
        left, right = fused_experts.factors(f"{module}.{stack}", parts, max(int(rank), 1))
        ways = [(left, right), (transposed(right), transposed(left))]
        try:
            merged |= experts.merged(module, stack, *ways[flipped], scale)
        except MlxqError:  # only a square matrix fits both ways
            merged |= experts.merged(module, stack, *ways[not flipped], scale)
    return merged


def _without_wrapper(adapter: Tensors, tensors: Tensors) -> Tensors:
    """Return the adapter without its name, and without a prefix that a trainer gave all of it."""
    plain = {_NAMED.sub(r"\1\2", name): tensor for name, tensor in adapter.items()}
    if len(plain) < len(adapter):  # several adapters, which are refused by their names
        return adapter
    starts = {_bare(name).partition(".")[0] for name in tensors}
    while True:
        first, *others = {_bare(name).partition(".")[0] for name in plain}
        if others or not first or first in starts or _ANOTHER_NETWORK.search(first):
            return plain
        shorter = {name.replace(f"{first}.", "", 1): tensor for name, tensor in plain.items()}
        if len(shorter) < len(plain) or first.isdecimal() or shorter.keys() & plain.keys():
            return adapter
        plain = shorter


def _by_bare_name(tensors: Tensors) -> defaultdict[str, list[str]]:
    names = defaultdict(list)
    for name in tensors:
        names[_bare(name)].append(name)
    return names


def _stays_tied(embedding: str, updates: Container[str], settings: Fields) -> bool:
    """Return whether the head is still the embedding after the merge.

    A head follows neither a LoRA on the embedding nor its copy under `modules_to_save`.
    """
    saved = settings.values.get("modules_to_save")
    copied = isinstance(saved, list) and embedding.split(".")[-2] in saved
    return not (copied or embedding in updates) or settings.flag("ensure_weight_tying", False)


def _refuse_other_methods(settings: Fields) -> None:
    if (kind := settings.text("peft_type")).upper() != "LORA":
        raise MlxqError(f"{settings.file} is of a {kind[:40]} adapter; mlxq merges LoRA and DoRA.")
    advice = "Merge it with PEFT's merge_and_unload(), and convert the result."
    if used := [key for key in _NOT_MERGED if settings.values.get(key)]:
        raise MlxqError(f"{settings.file} uses {listed(used)}, which mlxq does not merge. {advice}")
    if (start := settings.values.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise MlxqError(
            f"{settings.file}: init_lora_weights is {str(start)[:40]}, which changed the base "
            f"weights too. {advice}"
        )


def _sorted_out(
    adapter: Tensors, tensors: Tensors
) -> tuple[Tensors, dict[str, tuple[str, Tensors]]]:
    """Return the tensors to replace whole, and each update's parts, by the checkpoint's names."""
    names = _by_bare_name(tensors)
    replaced: Tensors = {}
    updates: dict[str, tuple[str, Tensors]] = {}
    strays = []
    for name, tensor in adapter.items():
        part = _PART.fullmatch(name)
        targets = names[_bare(f"{part[1]}.weight" if part else name)]
        if len(targets) != 1:
            strays.append(name)
        elif part:
            module = part[1].removeprefix("base_model.model.")
            updates.setdefault(targets[0], (module, {}))[1][part[2]] = tensor
        else:
            replaced[targets[0]] = tensor
    if strays:
        raise MlxqError(
            f"{adapter[strays[0]].file} holds {listed(strays, 3)}, for which this model has no "
            "layer. Was the adapter trained on it?"
        )
    return replaced, updates


def _bare(name: str) -> str:
    parts = (part for part in name.split(".") if part not in _WRAPPERS | _INNER_WRAPPERS)
    return ".".join(parts).replace("embed_out.", "lm_head.").replace("block_sparse_moe.", "mlp.")


def _merged(
    module: str, weight: LazyTensor, parts: Tensors, settings: Fields, flipped: bool
) -> LazyTensor:
    is_embedding = "lora_embedding_A" in parts
    stem = "lora_embedding_" if is_embedding else "lora_"
    wanted = [f"{stem}B", f"{stem}A"] + ["lora_magnitude_vector"] * settings.flag("use_dora", False)
    if set(parts) != set(wanted):
        file = next(iter(parts.values())).file
        raise MlxqError(f"{file} has {listed(parts)} for {module}, but needs {listed(wanted)}.")
    left, right, *lengths = (parts[name] for name in wanted)
    rank, scale = _rank_and_scale(settings, module)
    if right.shape[:1] != (rank,):
        raise MlxqError(
            f"{settings.file} gives {module} a rank of {rank:g}, but its lora_A is "
            f"{list(right.shape)}. The two files are from different runs."
        )
    if is_embedding or flipped:
        return transposed(updated(module, transposed(weight), left, right, scale, *lengths))
    return updated(module, weight, left, right, scale, *lengths)


def _rank_and_scale(settings: Fields, module: str) -> tuple[float, float]:
    rank = _for_module(settings, "rank_pattern", module) or settings.count("r", 8)
    alpha = _for_module(settings, "alpha_pattern", module) or settings.number("lora_alpha", 8)
    return rank, alpha / (rank**0.5 if settings.flag("use_rslora", False) else rank)


def _for_module(settings: Fields, key: str, module: str) -> float | None:
    """The value of the first pattern under `key` that ends the module's name."""
    patterns = settings.inner(key, {})
    for pattern in patterns.values:
        # Any other expression could be made to run for ever.
        plain = _PLAIN_PATTERN.fullmatch(pattern) and pattern.count("*") <= 2
        if not plain or re.search(r"\\[^.d]|\\$", pattern):
            raise MlxqError(f"{settings.file}: {key} has {pattern[:60]!r}; write plain names.")
        if re.match(rf"(.*\.)?({pattern})$", module[-200:]) or _bare(
            pattern.strip("^$").replace("\\", "")
        ) == _bare(module):
            return patterns.number(pattern)
    return None
