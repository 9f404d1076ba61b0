"""A character-level GPT-2 as manifest.json and a blob of int8, as LispLLM writes it."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq import limits
from mlxq.converters.containers import byte_ranges
from mlxq.converters.fields import Fields, refuse_config, refuse_other_settings
from mlxq.converters.formats.manifest_ranges import Range, check_ranges, offset_of, unlisted_bytes
from mlxq.converters.source_files import Source
from mlxq.converters.survey import Entry, Survey, folded
from mlxq.converters.tokenizers.conversion import charset_tokenizer
from mlxq.errors import MlxqError
from mlxq.files.textfiles import read_json_object
from mlxq.formatting.lists import listed
from mlxq.tensors.checkpoint import Checkpoint, LazyTensor
from mlxq.tensors.ops import concatenated

FAMILY = "int8 manifest"
_MANIFEST, _BLOB = "manifest.json", "model.bin"
_QUANTIZED = "8 bits with one scale a tensor"
_MOST_HEADS = 256


def recognises(source: Source) -> bool:
    path = source.folder / _MANIFEST
    if not path.is_file() or not (source.path.is_dir() or source.path.name in (_MANIFEST, _BLOB)):
        return False
    try:
        return is_manifest(read_json_object(path))
    except MlxqError:
        return (source.folder / _BLOB).exists() and not source.config_file.exists()


def is_manifest(value: Any) -> bool:
    return isinstance(value, dict) and len(value.keys() & {"charset", "dims", "tensors"}) > 1


def survey(source: Source) -> Survey:
    path = source.folder / _MANIFEST
    return survey_manifest(read_json_object(path), path)


def survey_manifest(value: dict[str, Any], path: Path) -> Survey:
    manifest = Fields(value, path)
    config, ranges = _config(manifest), _ranges(manifest)
    entries = {
        name: Entry(shape, "int8", None, _QUANTIZED) for name, (_, shape, _) in ranges.items()
    }
    problems = []
    try:
        entries = {n: replace(entries[n], tensor=t) for n, t in _tensors(manifest).items()}
    except MlxqError as error:
        problems.append(str(error))
    missing = tuple(name for name in _shapes(config) if name not in entries)
    size = sum(place.length for place, _, _ in ranges.values())
    return Survey(FAMILY, entries, config, missing, size, tuple(problems))


def read(source: Source) -> Checkpoint:
    refuse_config(source)
    refuse_other_settings(source, ())
    path = source.folder / _MANIFEST
    manifest = Fields(read_json_object(path), path)
    config, tensors = _config(manifest), _tensors(manifest)
    shapes = _shapes(config)
    if missing := [name for name in shapes if name not in tensors]:
        raise MlxqError(f"{path} lacks {listed(folded(missing))}.")
    for name, tensor in tensors.items():
        if tensor.shape != shapes.get(name):
            wanted = (
                f"its dims give {list(shapes[name])}" if name in shapes else "the network lacks"
            )
            raise MlxqError(f"{path} lists {name} {list(tensor.shape)}, where {wanted}.")
    blob = source.folder / _BLOB
    if unlisted_bytes(place for place, _, _ in _ranges(manifest).values()):
        raise MlxqError(f"{blob} is longer than {_MANIFEST} says. They are from different saves.")
    if source.tokenizer:
        source.listener.warn(f"--tokenizer is not used: the charset in {path} is the tokenizer.")
    source.listener.warn(
        f"{blob} is already quantized ({_QUANTIZED}). It is expanded to floats, "
        "and quantizing again adds to its error."
    )
    files = charset_tokenizer(manifest.text("charset"))
    return Checkpoint(FAMILY, config, _as_gpt2(tensors, config), files, source.origin([blob]))


def _config(manifest: Fields) -> dict[str, Any]:
    dims, charset, context = manifest.inner("dims"), manifest.text("charset"), manifest.count("ctx")
    width, heads = dims.count("d_model"), dims.count("n_head", most=_MOST_HEADS)
    if dims.count("d_head") * heads != width:
        raise MlxqError(f"{manifest.file}: d_head times n_head must be d_model.")
    if not charset or len(set(charset)) != len(charset):
        raise MlxqError(f"{manifest.file}: charset is empty or repeats a character.")
    return {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "vocab_size": len(charset),
        "n_embd": width,
        "n_head": heads,
        "n_layer": dims.count("n_layer", most=limits.LAYER_COUNT),
        "n_ctx": context,
        "n_positions": context,
        "layer_norm_epsilon": 1e-5,
        "activation_function": "gelu_new",
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": None,
        "mlxq_context_overflow": "slide",
    }


def _shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Return each tensor's shape. Matrices are [in, out]."""
    d, heads = config["n_embd"], config["n_head"]
    block: dict[str, tuple[int, ...]] = {"wo": (d, d), "w-up": (d, 4 * d), "w-down": (4 * d, d)}
    block |= {f"head{head}.w{role}": (d, d // heads) for head in range(heads) for role in "qkv"}
    block |= dict.fromkeys(("ln1.g", "ln1.b", "ln2.g", "ln2.b"), (d,))
    shapes = {f"layer{n}.{k}": s for n in range(config["n_layer"]) for k, s in block.items()}
    shapes |= {"tok-emb": (config["vocab_size"], d), "pos-emb": (config["n_ctx"], d)}
    return shapes | {"ln-f.g": (d,), "ln-f.b": (d,)}


def _ranges(manifest: Fields) -> dict[str, tuple[Range, tuple[int, ...], float]]:
    """Each tensor's place, shape and scale."""
    found = {}
    for entry in manifest.each("tensors"):
        name = entry.text("name")
        if name in found:
            raise MlxqError(f"{manifest.file} lists {name} twice.")
        shape = byte_ranges.checked_shape(entry.values.get("shape"), manifest.file, name)
        place = Range(manifest.file.parent / _BLOB, offset_of(entry, name), math.prod(shape), name)
        found[name] = place, shape, 0.0 if entry.values.get("scale") == 0 else entry.number("scale")
    return found


def _tensors(manifest: Fields) -> dict[str, LazyTensor]:
    def expanded(place: Range, shape: tuple[int, ...], scale: float) -> LazyTensor:
        codes = byte_ranges.tensor_at(place.file, place.offset, shape, mx.int8, place.name)
        return codes.rowwise(lambda q: q.astype(mx.float32) * scale, dtype=mx.float32)

    ranges = _ranges(manifest)
    check_ranges((place for place, _, _ in ranges.values()), manifest.file)
    return {name: expanded(*found) for name, found in ranges.items()}


def _as_gpt2(tensors: dict[str, LazyTensor], config: dict[str, Any]) -> dict[str, LazyTensor]:
    """Return the tensors under GPT-2's names, with zeros for its biases. Both are [in, out]."""
    gpt2 = {"wte.weight": tensors["tok-emb"], "wpe.weight": tensors["pos-emb"]}
    norms = {"ln_f": "ln-f"}
    for n in range(config["n_layer"]):
        heads = [f"layer{n}.head{h}.w{role}" for role in "qkv" for h in range(config["n_head"])]
        linears = {
            "attn.c_attn": concatenated([tensors[name] for name in heads], axis=1),
            "attn.c_proj": tensors[f"layer{n}.wo"],
            "mlp.c_fc": tensors[f"layer{n}.w-up"],
            "mlp.c_proj": tensors[f"layer{n}.w-down"],
        }
        for name, weight in linears.items():
            gpt2[f"h.{n}.{name}.weight"], gpt2[f"h.{n}.{name}.bias"] = weight, _zero_bias(weight)
        norms |= {f"h.{n}.ln_1": f"layer{n}.ln1", f"h.{n}.ln_2": f"layer{n}.ln2"}
    for name, own in norms.items():
        gpt2[f"{name}.weight"], gpt2[f"{name}.bias"] = tensors[f"{own}.g"], tensors[f"{own}.b"]
    return gpt2


def _zero_bias(weight: LazyTensor) -> LazyTensor:
    shape = weight.shape[1:]
    return LazyTensor.whole(shape, mx.float32, lambda: mx.zeros(shape), weight.file)
