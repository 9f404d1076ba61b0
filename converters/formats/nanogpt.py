"""nanoGPT's ckpt.pt: a GPT-2 with plain linear layers, whose sizes are under `model_args`."""

import re
from functools import partial

import mlx.core as mx

from mlxq import limits
from mlxq.converters.architectures.config_translation import translated
from mlxq.converters.architectures.heads import settle_head
from mlxq.converters.architectures.tensor_names import Fitting, is_stored_transposed
from mlxq.converters.fields import Fields, refuse_config, refuse_other_settings, refuse_unknown_keys
from mlxq.converters.formats.tokenizer_search import find_tokenizer
from mlxq.converters.source_files import Source
from mlxq.converters.tokenizers.conversion import special_ids
from mlxq.errors import MlxqError
from mlxq.tensors.checkpoint import Checkpoint, LazyTensor
from mlxq.tensors.ops import transposed

FAMILY = "nanoGPT"
_SETTINGS = ("n_layer", "n_head", "n_embd", "block_size", "vocab_size", "bias", "dropout")
_GPT2_VOCABULARIES = (50257, 50304)
_HAS_BIAS = re.compile(r"(transformer\.(h\.\d+\..*|ln_f))\.weight")


def recognises(source: Source) -> bool:
    saved = source.weights.saved
    has_settings = isinstance(saved, dict) and isinstance(saved.get("model_args"), dict)
    return has_settings and "transformer.h.0.attn.c_attn.weight" in source.tensors


def read(source: Source) -> Checkpoint:
    refuse_config(source)
    refuse_other_settings(source, _SETTINGS)
    file = source.weights.files[0]
    given = Fields(source.with_settings(source.weights.saved["model_args"]), file)
    refuse_unknown_keys(file, [str(k) for k in given.values if k not in _SETTINGS and given.has(k)])
    vocabulary = given.count("vocab_size")
    if vocabulary in _GPT2_VOCABULARIES and not (
        source.tokenizer or any(source.folder.glob("tok*"))
    ):
        raise MlxqError(
            f"{file} holds no tokenizer. If it is GPT-2's, add --tokenizer openai-community/gpt2."
        )
    files = find_tokenizer(source, vocabulary)
    config = {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "activation_function": "gelu",
        "n_layer": given.count("n_layer", most=limits.LAYER_COUNT),
        "n_head": given.count("n_head"),
        "n_embd": given.count("n_embd"),
        "n_positions": given.count("block_size"),
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
        **special_ids(files),
    }
    tensors = {}
    for name, tensor in source.tensors.items():
        tensors[name] = transposed(tensor) if is_stored_transposed(config, name) else tensor
        if not given.flag("bias", True) and (layer := _HAS_BIAS.fullmatch(name)):
            shape = tensor.shape[:1]
            zeros = LazyTensor.whole(
                shape, tensor.dtype, partial(mx.zeros, shape, tensor.dtype), file
            )
            tensors.setdefault(f"{layer[1]}.bias", zeros)
    bare = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    fitting = Fitting(translated(config, file, source.listener))
    settled, bare = settle_head(fitting, bare, source.listener)
    return Checkpoint(FAMILY, settled, bare, files, source.origin([file]))
