"""The formats that are not Hugging Face's, and the tokenizer files."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path

import mlx.core as mx
import tiny_families as tiny
from fuzzing import Target
from packed_settings import FILE, KEY, SETTINGS
from tiny_checkpoints import llama, write_tokenizer

from mlxq.cli.inspect import planned_bytes
from mlxq.converters.source import find_source, open_checkpoint
from mlxq.converters.tokenizers.conversion import (
    convert_tokenizer,
    load_tokenizer_json,
    special_ids,
)
from mlxq.errors import MlxqError
from mlxq.inspection.display import as_fields, as_lines
from mlxq.inspection.facts import inspect_source
from mlxq.listener import Quiet
from mlxq.network.build import build_network
from mlxq.tensors.checkpoint import SourceOptions


def inspect(path):
    found = inspect_source(find_source(str(path), SourceOptions(), Quiet()), planned_bytes, True)
    return as_fields(found), list(as_lines(found))


def read_model(path):
    """As far as a conversion goes before it quantizes: every weight, and one forward pass."""
    if path.stat().st_size % 4 == 1:
        with suppress(MlxqError):
            inspect(path.parent)
    network = build_network(open_checkpoint(str(path.parent), SourceOptions(), Quiet()), Quiet())
    network.model.load_weights([(name, t.load()) for name, t in network.weights.items()])
    packings = filter(None, (tensor.packing for tensor in network.weights.values()))
    mx.eval([packing.table.load() for packing in packings if packing.table])
    mx.eval(network.model(mx.array([[0]])))


def read_tokenizer(path):
    files = convert_tokenizer(path)
    tokenizer = load_tokenizer_json(files)
    return special_ids(files), tokenizer.decode(tokenizer.encode("the  cat sat, é 你好\n12").ids)


def _llama2c(version, **options):
    write = partial(tiny.write_llama2c, version=version, **options)
    return Target(write, read_model, ("model.bin",))


def _tokenizer(name, make):
    return Target(lambda folder: (folder / name).write_bytes(make()), read_tokenizer)


def _gguf(name):
    data = (Path(__file__).parents[1] / "converters/gguf" / f"{name}.gguf").read_bytes()
    return Target(lambda folder: (folder / "a.gguf").write_bytes(data), read_model)


def _packed(name):
    def write(folder):
        config, arrays = llama(64, quantization_config=SETTINGS[name])
        tensors = {key: mx.array(array) for key, array in arrays.items() if KEY not in key}
        for key, part in mx.load(str(FILE)).items():
            if key.startswith(f"{name}.") and not key.endswith("expected"):
                tensors[key.replace(name, KEY, 1)] = part
        mx.save_safetensors(str(folder / "model.safetensors"), tensors)
        (folder / "config.json").write_text(json.dumps(config))
        write_tokenizer(folder)

    return Target(write, read_model, ("model.safetensors", "config.json"))


def _write_mistral(folder):
    tiny.write_meta(folder, shards=1)
    params = json.loads((folder / "params.json").read_text())
    config = open_checkpoint(str(folder), SourceOptions(), Quiet()).config
    hidden, vocabulary = config["intermediate_size"], config["vocab_size"]
    params |= {"head_dim": params["dim"] // params["n_heads"], "hidden_dim": hidden}
    yarn = {"factor": 4, "original_max_position_embeddings": 64, "apply_scale": False}
    params |= {"vocab_size": vocabulary, "sliding_window": [None, 8], "yarn": yarn}
    (folder / "params.json").write_text(json.dumps(params))


def _write_pasted(folder):
    tiny.write_plain_gpt(folder)
    lines = (folder / "model.safetensors.index.json").read_text().splitlines()
    (folder / "pasted.txt").write_text("A title\n" + "".join(f"| {x} | |\n" for x in lines))


def _write_weight_manifest(folder):
    tiny.write_weight_manifest(
        folder, llama(hidden=32, inner=32), "<f2", checksums=False, with_config=True
    )


_unigram = partial(
    tiny.sentencepiece_model, model_type="unigram", normalization_rule_name="nmt_nfkc"
)
TARGETS = {
    "llama2c-v0": _llama2c("v0"),
    "llama2c-v1": _llama2c("v1", tied=False),
    "llama2c-v2": _llama2c("v2"),
    "llama2c-u8": _llama2c("u8", tied=False, table_type="<f2"),
    "manifest-int8": Target(tiny.write_int8_manifest, read_model, ("manifest.json",)),
    "manifest-weights": Target(
        _write_weight_manifest, read_model, ("weight_manifest.json", "index.json")
    ),
    "manifest-pasted": Target(_write_pasted, inspect, ("pasted.txt", "*.index.json")),
    "tokenizer-bin": _tokenizer("tokenizer.bin", tiny.tokenizer_bin),
    "tokenizer-bpe": _tokenizer("tokenizer.model", tiny.sentencepiece_model),
    "tokenizer-unigram": _tokenizer("tokenizer.model", _unigram),
    "tokenizer-tiktoken": _tokenizer("tokenizer.model", tiny.tiktoken_model),
    "tokenizer-json": Target(write_tokenizer, read_tokenizer, ("tokenizer.json",)),
    "tokenizer-tekken": _tokenizer("tekken.json", tiny.tekken),
    **{f"gguf-{name}": _gguf(name) for name in ("llama", "gpt_oss", "gemma4_moe", "qwen3_5")},
    **{f"packed-{name}": _packed(name) for name in ("awq", "gptq4", "int4_zeros", "int8", "nf4")},
    "config-mistral": Target(_write_mistral, read_model, ("params.json",)),
    "config-meta": Target(partial(tiny.write_meta, shards=2), read_model, ("params.json",)),
    "config-olmo": Target(tiny.write_olmo, read_model, ("*config.json",)),
    "config-plain-gpt": Target(
        partial(tiny.write_plain_gpt, n_head=4, activation="relu", eps=1e-5, norm_first=True),
        read_model,
        ("config.json",),
    ),
}
