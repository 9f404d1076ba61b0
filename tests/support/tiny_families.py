"""Tiny, seeded checkpoints of each format that is not Hugging Face's, written without mlxq's code.

Each writer fills a folder and returns the float32 weights that a reader should find there.
"""
# ruff: noqa: C408

import base64
import functools
import hashlib
import io
import json
import struct

import numpy as np
import sentencepiece
from tiny_checkpoints import (
    VOCAB,
    normal,
    write_json,
    write_safetensors,
    write_shards,
    write_tokenizer,
    write_torch,
)

TEXT = [
    "the cat sat on the mat and the dog sat on the log",
    "once upon a time there was a little girl who loved to play in the rain",
    "she said that the old man had gone to the market to sell his hat",
]
CHARSET = "\n ?" + "abcdefghijklmnopqrstuvwxyz" + ".,é"


@functools.cache
def sentencepiece_model(**options):
    """With Llama's settings, and VOCAB pieces unless `options` say otherwise."""
    settings = dict(
        model_type="bpe", vocab_size=VOCAB, byte_fallback=True, remove_extra_whitespaces=False,
        normalization_rule_name="identity", hard_vocab_limit=False, num_threads=1, minloglevel=2,
    )  # fmt: skip
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT), model_writer=model, **settings | options
    )
    return model.getvalue()


def tokenizer_bin(model=None):
    reader = sentencepiece.SentencePieceProcessor(model_proto=model or sentencepiece_model())
    texts = [reader.id_to_piece(n).replace("▁", " ") for n in range(len(reader))]
    pieces = [(f"\n{text}\n" if n in (1, 2) else text).encode() for n, text in enumerate(texts)]
    body = (struct.pack("<fI", reader.get_score(n), len(p)) + p for n, p in enumerate(pieces))
    return struct.pack("<I", max(map(len, pieces))) + b"".join(body)


def tiktoken_ranks():
    merged = [b"th", b" th", b" the", b"at", b" s", b" sat", b"  ", b"    ", b"12", "é".encode()]
    return {piece: n for n, piece in enumerate([bytes([b]) for b in range(256)] + merged)}


def tiktoken_model():
    return b"".join(b"%s %d\n" % (base64.b64encode(p), n) for p, n in tiktoken_ranks().items())


def meta_weights(width=64, hidden=96, heads=8, kv_heads=2, vocabulary=VOCAB, tied=False, layers=2):
    """Under Meta's names, in the order of llama2.c's first format."""
    r, kv = normal(1), width // heads * kv_heads
    shapes = {
        "attention_norm": (width,),
        "attention.wq": (width, width),
        "attention.wk": (kv, width),
        "attention.wv": (kv, width),
        "attention.wo": (width, width),
        "ffn_norm": (width,),
        "feed_forward.w1": (hidden, width),
        "feed_forward.w2": (width, hidden),
        "feed_forward.w3": (hidden, width),
    }
    weights = {"tok_embeddings.weight": r(0.5, vocabulary, width)}
    for kind, shape in shapes.items():
        for n in range(layers):
            weights[f"layers.{n}.{kind}.weight"] = r(0.15, *shape) + (len(shape) == 1)
    weights["norm.weight"] = 1 + r(0.1, width)
    head = weights["tok_embeddings.weight"] if tied else r(0.1, vocabulary, width)
    return weights | {"output.weight": head}


def write_meta(folder, weights=None, shards=1, embedding_axis=1, **params):
    weights = weights or meta_weights()
    folder.mkdir(parents=True, exist_ok=True)

    def part(name, weight, shard):
        by_columns = name.endswith(("wo.weight", "w2.weight"))
        axis = embedding_axis if name.startswith("tok_") else int(by_columns)
        return weight if weight.ndim == 1 else np.split(weight, shards, axis)[shard]

    for shard in range(shards):
        held = {name: part(name, weight, shard) for name, weight in weights.items()}
        write_torch(folder / f"consolidated.{shard:02}.pth", held | {"rope.freqs": np.ones(4)})
    usual = dict(dim=64, n_layers=2, n_heads=8, n_kv_heads=2, vocab_size=-1, norm_eps=1e-5)
    write_json(folder / "params.json", usual | {"multiple_of": 32} | params)
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    return weights


def write_llama2c(folder, version, tied=True, hidden=72, table_type=None):
    """`version` is v0, v1, v2 or u8. `table_type` is that of an 8-bit file's rotary tables."""
    weights, found = meta_weights(hidden=hidden, tied=tied), {}
    names = [name for name in weights if name != "output.weight" or not tied]

    def encoded(name):
        weight = found[name] = weights[name]
        if version == "u8":
            low, step = weight.min(), np.ptp(weight) / np.float32(255)
            codes = np.rint((weight - low) / step).astype(np.uint8)
            found[name] = low + codes * step
            return struct.pack("<ff", low, step) + codes.tobytes()
        if version == "v2" and weight.ndim == 2:
            steps = np.abs(weight).reshape(-1, 64).max(1, keepdims=True) / np.float32(127)
            codes = np.rint(weight.reshape(-1, 64) / steps).astype(np.int8)
            found[name] = (codes * steps).reshape(weight.shape)
            return codes.tobytes() + steps.tobytes()
        return weight.tobytes()

    if version in ("v0", "u8"):
        header = struct.pack("<7i", 64, hidden, 2, 8, 2, VOCAB if tied else -VOCAB, 64)
        table_type = "<f4" if version == "v0" else table_type
        parts = [encoded(name) for name in names]
        tables = np.ones(64 * 8, table_type).tobytes() if table_type else b""
        parts.insert(names.index("norm.weight") + 1, tables)
    else:
        fields = (0x616B3432, int(version[1]), 64, hidden, 2, 8, 2, VOCAB, 64, tied)
        header = struct.pack("<I8iBi", *fields, 64 * (version == "v2")).ljust(256, b"\0")
        parts = [encoded(name) for name in sorted(names, key=lambda name: "norm" not in name)]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.bin").write_bytes(header + b"".join(parts))
    (folder / "tokenizer.bin").write_bytes(tokenizer_bin())
    return {"output.weight": found["tok_embeddings.weight"]} | found


def write_training_checkpoint(folder, weights=None, **arguments):
    weights = weights or meta_weights(tied=True)
    usual = dict(dim=64, n_layers=2, n_heads=8, n_kv_heads=2, vocab_size=VOCAB, max_seq_len=64)
    saved = {
        "model": {f"_orig_mod.{name}": weight for name, weight in weights.items()},
        "optimizer": {"state": {0: {"exp_avg": np.zeros(3)}}},
        "model_args": usual | {"dropout": 0.0} | arguments,
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_torch(folder / "ckpt.pt", saved)
    (folder / "tokenizer.bin").write_bytes(tokenizer_bin())
    return weights


def write_int8_manifest(folder, context=16):
    shapes = {"tok-emb": (len(CHARSET), 32), "pos-emb": (context, 32)}
    shapes |= {f"layer0.head{h}.w{role}": (32, 16) for h in range(2) for role in "qkv"}
    shapes |= {"layer0.wo": (32, 32), "layer0.w-up": (32, 128), "layer0.w-down": (128, 32)}
    shapes |= {f"{n}.{p}": (32,) for n in ("layer0.ln1", "layer0.ln2", "ln-f") for p in "gb"}
    random, blob, tensors, weights = np.random.RandomState(2), b"", [], {}
    for n, (name, shape) in enumerate(shapes.items()):
        codes = random.randint(-127, 128, shape).astype(np.int8)
        scale = (0.01 if name.endswith(".g") else 0.003) + n * 1e-5
        tensors.append({"name": name, "shape": shape, "offset": len(blob), "scale": scale})
        blob, weights[name] = blob + codes.tobytes(), codes * np.float32(scale)
    dims = {"n_layer": 1, "d_model": 32, "n_head": 2, "d_head": 16}
    folder.mkdir(parents=True, exist_ok=True)
    manifest = {"charset": CHARSET, "ctx": context, "dims": dims, "tensors": tensors}
    write_json(folder / "manifest.json", manifest)
    (folder / "model.bin").write_bytes(blob)
    return weights


def write_weight_manifest(
    folder, model, dtype="<f4", checksums=True, with_config=False, **model_config
):
    """`model` is a Hugging Face config and its weights."""
    config, weights = model
    files, manifest, gates = {}, [], []
    for name, weight in weights.items():
        key, data = name.removeprefix("model."), weight.astype(dtype).tobytes()
        file = "norms.bin" if weight.ndim == 1 else "model_weights.bin"
        file = "gate_vectors.bin" if key.endswith("mlp.gate_proj.weight") else file
        file = "embeddings.bin" if key == "embed_tokens.weight" else file
        place = {"offset": len(files.get(file, b"")), "length": len(data)}
        files[file] = files.get(file, b"") + data
        if file == "gate_vectors.bin":
            gates.append({"layer": int(key.split(".")[1]), "num_features": len(weight), **place})
        elif file == "norms.bin":
            manifest.append(dict(key=key, kind="vector", shape=weight.shape, file=file, **place))
        elif file != "embeddings.bin":
            manifest.append(dict(key=key, kind="tensor", shape=weight.shape, **place))
    heads = config["num_attention_heads"]
    index = {
        "model": "tiny",
        "family": config["model_type"],
        "num_layers": config["num_hidden_layers"],
        **{key: config[key] for key in ("hidden_size", "intermediate_size", "vocab_size")},
        "layers": gates,
        "checksums": {
            f: hashlib.sha256(data).hexdigest() for f, data in files.items() if checksums
        },
        "model_config": {
            "model_type": config["model_type"],
            "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
            "num_q_heads": heads,
            "num_kv_heads": config["num_key_value_heads"],
            "rope_base": config.get("rope_theta", 10000),
            "sliding_window": None,
            "moe": None,
            **model_config,
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for file, data in files.items():
        (folder / file).write_bytes(data)
    write_json(folder / "weight_manifest.json", manifest)
    write_json(folder / "index.json", index)
    if with_config:
        write_json(folder / "config.json", config)
    write_tokenizer(folder)
    (folder / "tokenizer_config.json").unlink()
    return {name: weight.astype(dtype).astype(np.float32) for name, weight in weights.items()}


def plain_gpt_weights(width=64, context=64):
    r, weights = normal(3), {}
    shapes = {"layer_norm": (width,), "output_head": (VOCAB, width)}
    for n in range(2):
        block = {f"attention.{role}_proj": (width, width) for role in ("q", "k", "v", "out")}
        block |= {"mlp.0": (2 * width, width), "mlp.2": (width, 2 * width)}
        block |= {"layer_norm1": (width,), "layer_norm2": (width,)}
        shapes |= {f"layers.{n}.{kind}": shape for kind, shape in block.items()}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = r(0.15, *shape) + (len(shape) == 1)
        weights[f"{name}.bias"] = r(0.2, shape[0])
    tables = {"embedding": VOCAB, "position_embedding": context}
    return weights | {f"{name}.weight": r(0.5, rows, width) for name, rows in tables.items()}


USUAL_GPT = {"hidden_act": "gelu", "layer_norm_eps": 1e-5, "norm_first": True}


def write_plain_gpt(folder, weights=None, **config):
    weights = weights or plain_gpt_weights()
    folder.mkdir(parents=True, exist_ok=True)
    write_shards(folder, weights, 2)
    write_tokenizer(folder)
    if config:
        write_json(folder / "config.json", config)
    return weights


def olmo(layers=2, width=64, hidden=256, rows=VOCAB, make=None, **config):
    """The config and weights of an OLMo in AI2's layout, with the 7B's settings."""
    r = make or normal(4)
    shapes = {"wte": (rows, width), "ff_out": (rows, width)}
    for n in range(layers):
        block = {"att_proj": (3 * width, width), "attn_out": (width, width)}
        block |= {"ff_proj": (hidden, width), "ff_out": (width, hidden // 2)}
        shapes |= {f"blocks.{n}.{kind}": shape for kind, shape in block.items()}
    usual = dict(
        model_type="olmo", d_model=width, n_heads=4, n_layers=layers, mlp_hidden_size=hidden,
        vocab_size=VOCAB, embedding_size=rows, max_sequence_length=128, weight_tying=False,
        eos_token_id=256, rope=True, alibi=False, include_bias=False, clip_qkv=None,
        layer_norm_with_affine=False, block_type="sequential", activation_type="swiglu",
        auto_map={"AutoConfig": "configuration_olmo.OLMoConfig"},
    )  # fmt: skip
    weights = {f"model.transformer.{k}.weight": r(0.15, *shape) for k, shape in shapes.items()}
    return usual | config, weights


def write_olmo(folder, model=None):
    config, weights = model or olmo()
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    write_safetensors(folder / "model.safetensors", weights)
    write_tokenizer(folder)
    own_class = {"AutoTokenizer": ["tokenization_olmo_fast.OLMoTokenizerFast"] * 2}
    settings = dict(tokenizer_class="OLMoTokenizer", auto_map=own_class, eos_token="<|endoftext|>")
    write_json(folder / "tokenizer_config.json", settings)
    return weights


def tekken():
    """40 special tokens, the bytes, and a few pieces, of which one lies past the vocabulary."""
    words = [b"he", b" t", b" the", b"in", *(b"q" + bytes([byte]) for byte in range(97, 118))]
    pieces = [bytes([byte]) for byte in range(256)] + words
    config = {
        "pattern": r" ?\p{L}+| ?\p{N}| ?[^\s\p{L}\p{N}]+|\s+",
        "num_vocab_tokens": len(pieces),
        "default_vocab_size": 320,
        "default_num_special_tokens": 40,
        "version": "v3",
    }
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    return json.dumps({"config": config, "vocab": vocab}, indent=1).encode()
