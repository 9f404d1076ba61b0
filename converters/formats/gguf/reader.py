"""One GGUF file or a split set, with its settings, tokenizer and chat template."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxq.converters.architectures.config_translation import translated
from mlxq.converters.architectures.long_rope import for_ordinary_lengths
from mlxq.converters.containers import side_files
from mlxq.converters.containers.gguf_file import Gguf, is_gguf, models_among, read_gguf
from mlxq.converters.fields import refuse_config
from mlxq.converters.formats.gguf.config import config_of
from mlxq.converters.formats.gguf.names import renamed
from mlxq.converters.quantized.ggml_blocks import expand_ggml
from mlxq.converters.source_files import Source
from mlxq.converters.tokenizers.conversion import special_ids, tokenizer_files
from mlxq.converters.tokenizers.gguf_vocabulary import from_gguf
from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import GENERATION_CONFIG
from mlxq.formatting.lists import listed
from mlxq.tensors.checkpoint import Checkpoint, LazyTensor, Origin

FAMILY = "GGUF"
_TEMPLATE = "tokenizer.chat_template"
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# A file names one end token, and llama.cpp knows the others by their text.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "<|tool_response>")
_FAMILY_ENDS = {"gpt_oss": ("<|return|>", "<|call|>"), "phi3": ("<|end|>",), "phimoe": ("<|end|>",)}


def recognises(source: Source) -> bool:
    return bool(_models_in(source.path)) if source.path.is_dir() else is_gguf(source.path)


def read(source: Source) -> Checkpoint:
    refuse_config(source)
    file = _file_of(source)
    stored = read_gguf(file)
    tensors = {name: expand_ggml(name, tensor) for name, tensor in stored.tensors.items()}
    # --set KEY=null takes one of the file's own keys away.
    unset = {k for k, v in source.options.settings.items() if v is None and k in stored.metadata}
    metadata = {key: value for key, value in stored.metadata.items() if key not in unset}
    settings = {key: value for key, value in source.options.settings.items() if key not in unset}
    source = replace(source, options=replace(source.options, settings=settings))
    stated = source.with_settings(config_of(metadata, tensors, file))
    config = for_ordinary_lengths(stated, file, source.listener)
    config = translated(config, file, source.listener, settings)
    files = _tokenizer(source, stored) | _generation_config(stored.metadata)
    config |= _special_tokens(stored.metadata, files, stated["model_type"])
    _warn_of_losses(source, file, tensors)
    converted = renamed(
        stored.metadata["general.architecture"], tensors, stated, file, source.listener
    )
    return Checkpoint(FAMILY, config, converted, files, _origin(source, stored))


def _models_in(folder: Path) -> dict[str, list[str]]:
    return models_among([path.name for path in folder.iterdir() if not path.is_dir()])


def _file_of(source: Source) -> Path:
    if not source.path.is_dir():
        return source.path
    first, *others = (files[0] for files in _models_in(source.path).values())
    if others:
        raise MlxqError(
            f"{source.path} holds several GGUF models: {listed([first, *others])}. "
            "Name the one to read as the source."
        )
    return source.path / first


def _tokenizer(source: Source, stored: Gguf) -> dict[str, bytes]:
    if source.tokenizer:
        files = {n: data for n, data in source.tokenizer_files().items() if n != GENERATION_CONFIG}
        if side_files.has_chat_template(files):
            return files
    else:
        files = tokenizer_files(*from_gguf(stored.metadata, stored.files[0]))
    for key, template in stored.metadata.items():
        if isinstance(template, str) and (
            named := re.fullmatch(rf"{_TEMPLATE}(\.\w+)?", key, re.ASCII)
        ):
            name = f"additional_chat_templates/{named[1][1:]}" if named[1] else "chat_template"
            files[f"{name}.jinja"] = template.encode()
    return files


def _generation_config(metadata: Mapping[str, Any]) -> dict[str, bytes]:
    found = {ours: metadata.get(f"general.sampling.{key}") for key, ours in _SAMPLING.items()}
    given = {k: v for k, v in found.items() if isinstance(v, int | float) and 0 <= v < 2**31}
    settings = json.dumps({"do_sample": True, **given}, indent=2)
    return {GENERATION_CONFIG: settings.encode()} if given else {}


def _special_tokens(
    metadata: Mapping[str, Any], files: Mapping[str, bytes], model_type: str
) -> dict[str, Any]:
    ids = special_ids(files, (*_ENDS, *_FAMILY_ENDS.get(model_type, ())))
    stated = (metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
    ends = {*ids.get("eos_token_id", ()), *(n for n in stated if type(n) is int and 0 <= n < 2**31)}
    return ids | ({"eos_token_id": sorted(ends)} if ends else {})


def _warn_of_losses(source: Source, file: Path, tensors: Mapping[str, LazyTensor]) -> None:
    unfit = [t for t in tensors.values() if t.packing and not t.packing.table]
    if unfit:
        kinds = listed(sorted({str(tensor.stored_as) for tensor in unfit}))
        source.listener.warn(
            f"{file}: no MLX format fits {kinds}, so {len(unfit):,} tensors are expanded and "
            "rounded again. Unless you give --bits, they get more bits, so as to lose little."
        )


def _origin(source: Source, stored: Gguf) -> Origin:
    origin = source.origin(stored.files)
    name = stored.files[0].name
    if source.hub_id:
        inside = stored.files[0].as_posix().partition(f"/{source.revision}/")[2]
        name = f"{source.hub_id}/{inside}"
    stated = {
        "license": stored.metadata.get("general.license"),
        "license_name": stored.metadata.get("general.license.name"),
        "license_link": stored.metadata.get("general.license.link"),
        "language": stored.metadata.get("general.languages"),
    }
    card = {key: value for key, value in stated.items() if value} | dict(origin.card_data)
    return replace(origin, name=name, card_data=card)
