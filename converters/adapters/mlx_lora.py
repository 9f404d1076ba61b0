"""What `mlx_lm.lora` saves: LoRA, DoRA or whole layers, under the MLX model's own names."""

from dataclasses import replace

from mlxq.converters.adapters.low_rank import updated
from mlxq.converters.architectures.sanitize import sanitized
from mlxq.converters.fields import Fields
from mlxq.errors import MlxqError
from mlxq.formatting.lists import listed
from mlxq.listener import Listener
from mlxq.models.mlx_lm_bridge import build_model
from mlxq.tensors.checkpoint import Checkpoint, LazyTensor
from mlxq.tensors.ops import transposed


def merge_mlx(
    checkpoint: Checkpoint, adapter: dict[str, LazyTensor], settings: Fields, listener: Listener
) -> Checkpoint:
    config = checkpoint.config
    model = build_model(config, checkpoint.files.get(str(config.get("model_file"))))
    tensors, modules = sanitized(model, checkpoint.tensors)[0], dict(model.named_modules())
    left, kind = dict(adapter), settings.text("fine_tune_type", "lora")
    if kind == "full":
        tensors |= {name: left.pop(name) for name in adapter if name in tensors}
    for layer in (name.removesuffix(".lora_a") for name in adapter if name.endswith(".lora_a")):
        parts = [f"{layer}.{part}" for part in ("lora_a", "lora_b", "m")[: 2 + (kind == "dora")]]
        if (weight := tensors.get(f"{layer}.weight")) is None or not left.keys() >= set(parts):
            continue
        a, b, *lengths = map(left.pop, parts)
        if len(weight.shape) > 2:  # experts
            a, b = b, a
        elif not hasattr(modules.get(layer), "as_linear"):  # all but an embedding
            a, b = transposed(b), transposed(a)
        scale = settings.inner("lora_parameters").number("scale")
        tensors[f"{layer}.weight"] = updated(layer, weight, a, b, scale, *lengths)
    if left:
        raise MlxqError(
            f"{next(iter(left.values())).file} holds {listed(left)}, which make no {kind[:20]} "
            "update of this model. Was the adapter trained on it?"
        )
    return replace(checkpoint, tensors=tensors)
