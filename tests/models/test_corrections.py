"""Where mlx-lm's class lacks something, mlxq still computes what transformers does."""

import dataclasses
import functools
import json

import mlx.core as mx
import numpy as np
import pytest
import torch
from loopback_ranks import run_ranks
from mlx_lm.generate import BatchGenerator
from stock_mlx_lm import distance, stock_logits
from tiny_checkpoints import update_json
from tiny_transformers import save_model, tiny_model

import mlxq
from mlxq.converters.source import open_checkpoint
from mlxq.listener import Listener
from mlxq.network.build import build_network
from mlxq.runtime.assembly import assemble
from mlxq.runtime.decoding import Decoder
from mlxq.runtime.folder import find_folder
from mlxq.runtime.options import GenerationOptions
from mlxq.tensors.checkpoint import SourceOptions

TEXT = np.random.RandomState(1).randint(0, 256, 48).tolist()
SWITCH = 24
WINDOW = {"sliding_window": 8}
LATE_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
WIDE = {"hidden_size": 128, "head_dim": 32}


def long_rope(pairs=8, **more):
    sets = {"short_factor": np.linspace(1, 2, pairs), "long_factor": np.linspace(1, 40, pairs)}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": SWITCH}
    return {"rope_parameters": rope | {k: v.tolist() for k, v in sets.items()} | more}


def yarn(**more):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "truncate": False}
    return {"rope_parameters": rope | {"original_max_position_embeddings": 64} | more}


PHI = {"original_max_position_embeddings": SWITCH}
MSCALES = {"short_mscale": 1.1, "long_mscale": 1.4}
BIASES = {"attention_bias": True, "lm_head_bias": True}
# By name: the model type is the part before any dash.
MODELS = {
    "mistral": WINDOW | WIDE,
    "gemma2": WINDOW,
    "phi3": WINDOW | {"hidden_size": 128},
    "starcoder2": WINDOW,
    "mixtral": WINDOW,
    "ministral3": WINDOW,
    "qwen2": LATE_WINDOW,
    "qwen3": LATE_WINDOW,
    "qwen2_moe": LATE_WINDOW,
    "qwen3_moe": WINDOW | {"use_sliding_window": True},
    "phi3-longrope": long_rope() | PHI,
    "phi3-both": long_rope(4, partial_rotary_factor=0.5) | PHI | WINDOW,
    "llama-longrope": long_rope(),
    # One set of factors, as transformers' PhiMoE never takes the long ones.
    "phimoe-longrope": long_rope(long_factor=[1.0] * 8, short_factor=[1.0] * 8, **MSCALES) | BIASES,
    "minicpm3-longrope": long_rope(4),
    "llama-yarn": yarn(),
    "gpt_oss-yarn": yarn(),
    "deepseek_v2-yarn": yarn(mscale=1.0, mscale_all_dim=1.0),
}
GENERATED = ["mistral", "gemma2", "qwen2", "phi3-longrope", "phi3-both", "llama-longrope"]


@pytest.fixture(autouse=True)
def without_compiling():
    mx.disable_compile()
    yield
    mx.enable_compile()


@functools.cache
def reference(name):
    return tiny_model(name.partition("-")[0], **json.loads(json.dumps(MODELS[name])))


def expected(name, ids):
    with torch.no_grad():
        return reference(name)(torch.tensor([ids]), use_cache=False).logits.numpy()


def gaps(name, prompt, tokens):
    """How far each token is below transformers' best, in standard deviations of the logits."""
    ids = [*prompt, *tokens[:-1]]
    rows = np.concatenate([expected(name, ids[:SWITCH])[0], expected(name, ids)[0, SWITCH:]])
    rows = rows[len(prompt) - 1 :]
    return (rows.max(-1) - rows[np.arange(len(tokens)), tokens]) / rows.std(-1)


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    return functools.cache(lambda name: save_model(reference(name), tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def folder_of(source_of, tmp_path_factory):
    @functools.cache
    def convert(name):
        output = tmp_path_factory.mktemp("out") / name
        return mlxq.convert(source_of(name), output, quantize=False, dtype="float32")

    return convert


@pytest.fixture
def read_network(listener):
    def read(source):
        network = build_network(open_checkpoint(str(source), SourceOptions(), listener), listener)
        network.model.load_weights([(key, each.load()) for key, each in network.weights.items()])
        return network

    return read


def generated(model, prompt, count, context=None, **options):
    context = context or model.new_context()
    return list(
        Decoder(model, context, GenerationOptions(max_tokens=count, **options)).tokens(prompt)
    )


@pytest.mark.parametrize("name", MODELS)
def test_the_network_that_is_calibrated_is_transformers(name, source_of, read_network, listener):
    network = read_network(source_of(name))
    for ids in (TEXT[:SWITCH], TEXT[: SWITCH + 1], TEXT):
        assert distance(np.asarray(network.model(mx.array([ids]))), expected(name, ids)) < 1e-3
    assert network.window_length(200) == 200
    assert listener.warnings == []


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("name", GENERATED)
def test_generation_is_transformers_before_across_and_past_the_limit(name, on_device, folder_of):
    model = dataclasses.replace(mlxq.load(folder_of(name)), samples_on_device=on_device)
    context = model.new_context()  # kept, as between the turns of a chat
    for length in (5, 40, SWITCH, SWITCH + 1, 20):
        tokens = generated(model, TEXT[:length], 24, context, lookup=False)
        assert gaps(name, TEXT[:length], tokens).max() < 1e-3


@pytest.mark.parametrize("name", ["mistral", "gemma2", "phi3-both"])
def test_speculation_changes_no_token(name, folder_of):
    model = mlxq.load(folder_of(name), draft=folder_of(name))
    for length in (17, 18, 19):
        assert gaps(name, TEXT[:length], generated(model, TEXT[:length], 20)).max() < 1e-3


@pytest.mark.parametrize("name", ["mistral", "phi3"])
def test_a_quantized_cache_keeps_the_window(name, folder_of):
    context = mlxq.load(folder_of(name), kv_bits=8).new_context()
    context.move_to(TEXT[:20])
    logits = [np.asarray(context.run(ids)) for ids in (TEXT[20:47], TEXT[47:])]
    assert distance(np.concatenate(logits, axis=1), expected(name, TEXT)[:, 20:]) < 0.05


@pytest.mark.parametrize("name", ["mistral", "phi3-both"])
def test_the_cpu_kernels_on_packed_weights_compute_the_same(name, source_of, tmp_path):
    folder = mlxq.convert(source_of(name), tmp_path / "out", bits=8, method="rtn")
    context = mlxq.load(folder).new_context()
    for start, end in ((0, 20), (20, 48)):
        logits = np.asarray(context.run(TEXT[start:end]))
        assert distance(logits, expected(name, TEXT[:end])[:, start:]) < 0.1


@pytest.mark.parametrize("name", ["mistral", "gemma2", "qwen2"])
def test_each_text_of_a_batch_has_its_own_window(name, folder_of):
    batch = BatchGenerator(
        assemble(find_folder(str(folder_of(name)), None, False, Listener()), False)
    )
    prompts = [TEXT[:3], TEXT[:30], TEXT[10:22]]
    tokens = {uid: [] for uid in batch.insert(prompts, [12] * 3)}
    while responses := batch.next_generated():
        for response in responses:
            tokens[response.uid].append(response.token)
    batch.close()
    for prompt, answer in zip(prompts, tokens.values(), strict=True):
        assert gaps(name, prompt, answer).max() < 1e-3


def test_a_llama_with_sliding_layers_has_their_window(read_network, tmp_path):
    settings = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
    model = tiny_model("ministral", **settings)  # transformers' Llama with windows
    source = save_model(model, tmp_path)
    update_json(source / "config.json", model_type="llama", architectures=["LlamaForCausalLM"])
    with torch.no_grad():
        right = model(torch.tensor([TEXT]), use_cache=False).logits.numpy()
    assert distance(np.asarray(read_network(source).model(mx.array([TEXT]))), right) < 1e-3


def test_phimoe_takes_its_long_factors_past_the_limit(read_network, tmp_path):
    long = {side: np.linspace(1, 40, 8).tolist() for side in ("short_factor", "long_factor")}
    model = tiny_model("phimoe", **long_rope(**long, **MSCALES), **BIASES)  # it reads the short
    source = save_model(model, tmp_path)
    update_json(source / "config.json", **long_rope(**MSCALES))
    with torch.no_grad():
        right = model(torch.tensor([TEXT]), use_cache=False).logits.numpy()
    assert distance(np.asarray(read_network(source).model(mx.array([TEXT]))), right) < 1e-3


def test_the_config_states_the_length_up_to_which_stock_mlx_lm_is_right(folder_of, cli, tmp_path):
    folder = folder_of("mistral")
    length = json.loads((folder / "config.json").read_text())["max_position_embeddings"]
    logits, right = stock_logits(folder, np.array([TEXT])), expected("mistral", TEXT)
    assert distance(logits[:, :length], right[:, :length]) < 1e-3
    assert distance(logits[:, length], right[:, length]) > 0.01
    assert mlxq.load(folder).limit.length == 256
    assert cli("export", folder, "-o", tmp_path / "hf", "--format", "hf").status == 0
    exported = (tmp_path / "hf/config.json").read_text()
    assert json.loads(exported)["max_position_embeddings"] == 256 and "mlxq" not in exported


@pytest.mark.parametrize(
    ("name", "caveat"),
    [("gemma2", "right up to 8 tokens"), ("phi3-longrope", f"right up to {SWITCH} tokens")],
)
def test_the_card_states_that_length_too(name, caveat, folder_of):
    assert caveat in (folder_of(name) / "README.md").read_text()


def test_long_context_changes_only_what_stock_mlx_lm_gets(source_of, tmp_path):
    name, settings = "phi3-longrope", {"long_context": True}
    floats = {"quantize": False, "dtype": "float32"}
    folder = mlxq.convert(source_of(name), tmp_path / "out", settings=settings, **floats)
    assert f"right only past {SWITCH} tokens" in (folder / "README.md").read_text()
    assert gaps(name, TEXT[:20], generated(mlxq.load(folder), TEXT[:20], 12)).max() < 1e-3


def test_two_machines_keep_the_window_and_cross_the_switch_together(folder_of):
    prompt = "the quick brown fox"
    arguments = ("generate", folder_of("phi3-both"), "--raw", "-p", prompt, "-m", 16, "--json")
    leader, _ = run_ranks(2, *arguments)
    assert leader.returncode == 0, leader.stderr
    tokens = json.loads(leader.stdout)["tokens"]
    assert len(tokens) > 8 and gaps("phi3-both", list(prompt.encode()), tokens).max() < 1e-3
