"""Accelerated models against the same models run by stock mlx-lm in float32."""

import copy
import itertools

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_map_with_path
from mlx_lm.models import llama as llama_classes
from mlx_lm.models.cache import KVCache, make_prompt_cache

from mlxq.cpu import _kernels, backend, fallback_kernels
from mlxq.cpu.accelerate import accelerate
from mlxq.models.mlx_lm_bridge import build_model
from mlxq.runtime.kv_cache import Context

VOCABULARY = 101
BASE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "max_position_embeddings": 32,
    "tie_word_embeddings": False,
}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
QWEN_EXPERTS = {
    **{"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16},
    **{"decoder_sparse_step": 1, "mlp_only_layers": [], "shared_expert_intermediate_size": 64},
}
LINEAR_ATTENTION = {
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 24, "linear_value_head_dim": 16, "full_attention_interval": 2},
}
NO_ROPE = {"type": "proportional", "partial_rotary_factor": 0}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 8}


def llama(**settings):
    return {"model_type": "llama", **settings}


def gemma4(**settings):
    return {
        **{"model_type": "gemma4_text", "head_dim": 16, "global_head_dim": 32},
        **{"sliding_window": 7, "sliding_window_pattern": 2, "num_kv_shared_layers": 0},
        **{"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": VOCABULARY},
        **settings,
    }


WHOLE_STEP = {
    "llama": llama(),
    "tied": llama(tie_word_embeddings=True),
    "biases": llama(attention_bias=True, mlp_bias=True),
    "odd widths": llama(intermediate_size=75, head_dim=10, num_key_value_heads=4),
    "one key head": llama(num_attention_heads=8, num_key_value_heads=1, head_dim=24),
    "traditional rope": llama(rope_traditional=True),
    "linear rope": llama(rope_scaling={"type": "linear", **STRETCH}),
    "llama3 rope": llama(rope_scaling={"type": "llama3", **STRETCH}),
    "yarn rope": llama(rope_scaling={"type": "yarn", **STRETCH}, rope_traditional=True),
    "long rope": llama(
        rope_scaling={"type": "longrope", "short_factor": 1.0, "long_factor": 3.0, **STRETCH}
    ),
    "long rope that is never reached": llama(
        rope_scaling={"type": "longrope", "short_factor": 1.0, "long_factor": 3.0, **STRETCH}
        | {"original_max_position_embeddings": 2**25}
    ),
    "partial rope": llama(rope_scaling={"type": "proportional", "partial_rotary_factor": 0.5}),
    "mistral": {
        "model_type": "mistral",
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 7,
    },
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "gpt2": {
        "model_type": "gpt2",
        **{"n_ctx": 64, "n_positions": 64, "n_embd": 64, "n_head": 4, "n_layer": 2},
        **{"num_key_value_heads": 4, "layer_norm_epsilon": 1e-5},
    },
    "gemma3": {
        "model_type": "gemma3_text",
        **{"head_dim": 16, "sliding_window": 7, "sliding_window_pattern": 2},
    },
    "gemma4 with shared keys": gemma4(
        num_hidden_layers=4, num_kv_shared_layers=2, hidden_size_per_layer_input=32
    ),
    "gemma4 experts": gemma4(
        **{"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2},
        **{"moe_intermediate_size": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "stablelm": {"model_type": "stablelm", "use_qkv_bias": True, "layer_norm_eps": 1e-5}
    | {"partial_rotary_factor": 0.5},
    "phi3": {"model_type": "phi3", "partial_rotary_factor": 0.5},
    "phi3 with one key head": {"model_type": "phi3", "num_key_value_heads": 1},
    "granite": {
        "model_type": "granitemoe",
        **{"logits_scaling": 6.0, "attention_multiplier": 0.2, "embedding_multiplier": 12.0},
        **{"residual_multiplier": 0.22, "attention_bias": False, **EXPERTS},
    },
    "mixtral": {"model_type": "mixtral", **EXPERTS},
    "qwen3 experts": {"model_type": "qwen3_moe", "norm_topk_prob": False, **QWEN_EXPERTS},
    "qwen3.5 experts": {"model_type": "qwen3_5_moe", **QWEN_EXPERTS, **LINEAR_ATTENTION},
    "qwen3 next": {
        "model_type": "qwen3_next",
        **{"partial_rotary_factor": 0.25, **QWEN_EXPERTS, **LINEAR_ATTENTION},
    },
    "gpt_oss": {"model_type": "gpt_oss", "head_dim": 16, "sliding_window": 7, **EXPERTS},
    "bare router": {
        "model_type": "glm4_moe",
        **{"n_routed_experts": 9, "num_experts_per_tok": 3, "n_shared_experts": 1, "n_group": 1},
        **{"topk_group": 1, "moe_intermediate_size": 32, "first_k_dense_replace": 1},
        **{"norm_topk_prob": True, "routed_scaling_factor": 2.5, "rope_scaling": None},
        **{"head_dim": 16, "use_qk_norm": True, "attention_bias": True},
        "partial_rotary_factor": 0.5,
    },
}
SWAPPED = {
    "dynamic rope": llama(rope_scaling={"type": "dynamic", "factor": 4.0}),
    "gemma2": {"model_type": "gemma2", "head_dim": 16},
    "a mask wider than its cache": {
        "model_type": "plamo3",
        **{"head_dim": 16, "sliding_window": 7, "sliding_window_pattern": 2},
    },
    "mamba": {
        "model_type": "mamba",
        **{"state_size": 8, "conv_kernel": 4, "time_step_rank": 8},
        **{"use_bias": True, "use_conv_bias": True},
    },
    "latent attention": {
        "model_type": "deepseek_v3",
        **{"kv_lora_rank": 32, "q_lora_rank": 32, "num_key_value_heads": 4},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 32, "v_head_dim": 32},
    },
}
PRECISIONS = [(4, 64), (4, 64), (3, 32), None, (8, 64), (6, 32), (2, 32), (5, 64), (4, 32)]


def random_model(settings, dtype=mx.bfloat16, formats=PRECISIONS):
    """Every layer has the next of `formats`, and no gain or bias is left at 1 or 0."""
    mx.random.seed(0)
    model = build_model(BASE | settings)

    def shaken(path, value):
        noise = mx.random.normal(value.shape) * (0.2 if value.ndim == 1 else 0.05)
        return (value + noise).astype(dtype)

    def weight_format(path, module):
        chosen = next(upcoming)
        if not hasattr(module, "to_quantized") or not chosen or module.weight.shape[-1] % chosen[1]:
            return False
        return {"bits": chosen[0], "group_size": chosen[1]}

    model.update(tree_map_with_path(shaken, model.parameters()))
    upcoming = itertools.cycle(formats)
    nn.quantize(model, class_predicate=weight_format)
    return model


def stock_and_fast(settings, whole_step=True, **options):
    model = random_model(settings, **options)
    stock = copy.deepcopy(model)
    stock.set_dtype(mx.float32)
    return stock, accelerate(model, whole_step)


def text(length, seed=0):
    return mx.array(np.random.default_rng(seed).integers(VOCABULARY, size=(1, length)))


def logits_in_steps(model, tokens, steps, cache=None):
    cache = cache or make_prompt_cache(model)
    bounds = itertools.pairwise([0, *itertools.accumulate(steps)])
    return np.concatenate([np.array(model(tokens[:, a:b], cache=cache))[0] for a, b in bounds])


def assert_agree(ours, theirs, tolerance=2e-3):
    assert ours.shape == theirs.shape
    errors = np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)
    assert errors.max() < tolerance


@pytest.mark.parametrize("name", [*WHOLE_STEP, *SWAPPED])
def test_a_model_computes_what_stock_mlx_lm_does(kernels, name):
    dtype = mx.bfloat16 if backend.is_native() else mx.float32  # MLX's own layers would not widen
    stock, fast = stock_and_fast((WHOLE_STEP | SWAPPED)[name], dtype=dtype)
    assert fast.has_whole_step == (name in WHOLE_STEP and backend.is_native())
    tokens, steps = text(45), [35, 1, 1, 8]
    assert_agree(*(logits_in_steps(model, tokens, steps) for model in (fast, stock)))


@pytest.mark.parametrize("dtype", [mx.float16, mx.float32])
@pytest.mark.parametrize("formats", [[None], PRECISIONS])
def test_other_float_types(native, dtype, formats):
    stock, fast = stock_and_fast(llama(), dtype=dtype, formats=formats)
    assert_agree(*(logits_in_steps(model, text(12), [11, 1]) for model in (fast, stock)))


def test_a_long_text_outgrows_the_cache():
    stock, fast = stock_and_fast(llama(num_hidden_layers=1))
    tokens = text(600)
    assert_agree(logits_in_steps(fast, tokens, [3, 250, 7, 1, 339]), np.array(stock(tokens))[0])


@pytest.mark.parametrize(
    "settings", [WHOLE_STEP["mistral"], WHOLE_STEP["gpt2"], WHOLE_STEP["qwen3.5 experts"]]
)
def test_logits_do_not_depend_on_the_size_of_a_step_or_on_the_threads(native, settings):
    fast, tokens = accelerate(random_model(settings)), text(45)
    in_steps = logits_in_steps(fast, tokens, [2, 3, 4, 5, 6, 7, 8, 10])
    _kernels.configure(_kernels.instruction_sets().index(_kernels.settings()[0]), 1)
    np.testing.assert_array_equal(in_steps, logits_in_steps(fast, tokens, [1] * 45))


def test_attention_that_is_cut_up_for_the_threads_gives_the_same_logits(native):
    settings = WHOLE_STEP["mistral"] | {"sliding_window": 150, "head_dim": 24}
    fast, tokens = accelerate(random_model(settings)), text(300)
    in_steps = logits_in_steps(fast, tokens, [280, 1, 1, 2, 3, 5, 8])
    np.testing.assert_array_equal(in_steps, logits_in_steps(fast, tokens, [300]))


@pytest.mark.parametrize("settings", [llama(), WHOLE_STEP["gpt2"], WHOLE_STEP["mixtral"]])
@pytest.mark.parametrize("whole_step", [True, False])
def test_prefill_and_trim_leave_the_cache_as_plain_steps_do(settings, whole_step):
    fast, tokens = accelerate(random_model(settings), whole_step), text(30)
    cache = make_prompt_cache(fast)
    fast.prefill(mx.concatenate([tokens[:, :20], text(9, seed=1)], axis=1), cache=cache)
    assert {(layer.trim(9), layer.offset) for layer in cache} == {(9, 20)}
    resumed = logits_in_steps(fast, tokens[:, 20:], [10], cache)
    assert_agree(resumed, logits_in_steps(fast, tokens, [30])[20:], 1e-6)


@pytest.mark.parametrize(
    "name", ["granite", "qwen3.5 experts", "gemma4 experts", "long rope", "gemma2"]
)
def test_texts_in_one_step_get_the_very_logits_that_each_gets_alone(name):
    fast = accelerate(random_model((WHOLE_STEP | SWAPPED)[name]))
    texts = [text(300, seed) for seed in range(9)]
    starts, counts = [0, 1, 5, 17, 140, 2, 3, 30, 9], [1, 1, 4, 1, 1, 270, 1, 2, 1]
    caches, alone = [fast.make_cache() for _ in texts], []
    for tokens, start, count, cache in zip(texts, starts, counts, caches, strict=True):
        if start:
            fast.prefill(tokens[:, :start], cache)
        alone.append(logits_in_steps(fast, tokens[:, start:], [count, 1], copy.deepcopy(cache)))
    rests = [tokens[0, start:].tolist() for tokens, start in zip(texts, starts, strict=True)]
    first = fast.step([rest[:n] for rest, n in zip(rests, counts, strict=True)], caches)
    second = fast.step([rest[n : n + 1] for rest, n in zip(rests, counts, strict=True)], caches)
    np.testing.assert_array_equal(first, np.concatenate([logits[:-1] for logits in alone]))
    np.testing.assert_array_equal(second, [logits[-1] for logits in alone])
    with pytest.raises(ValueError, match="same cache"):
        fast.step([[1], [2]], [caches[0], caches[0]])


@pytest.mark.parametrize("name", ["llama", "qwen3.5 experts", "gpt_oss"])
def test_a_copy_of_a_cache_and_its_original_go_their_own_ways(name):
    fast, start, endings = accelerate(random_model(WHOLE_STEP[name])), text(20), text(16, 1)
    original = fast.make_cache()
    fast.prefill(start, original)
    caches, endings = (original, copy.deepcopy(original)), endings.reshape(2, 1, 8)
    for cache, ending in zip(caches, endings, strict=True):
        fast.prefill(ending[:, :5], cache)
    for cache, ending in zip(caches, endings, strict=True):
        whole = logits_in_steps(fast, mx.concatenate([start, ending], axis=1), [28])
        np.testing.assert_array_equal(logits_in_steps(fast, ending[:, 5:], [3], cache), whole[25:])


def test_a_sliding_window_forgets_what_it_no_longer_sees():
    model = random_model(WHOLE_STEP["gpt_oss"] | {"sliding_window": 50})
    swapped, fast = accelerate(copy.deepcopy(model), whole_step=False), accelerate(model)
    tokens, steps, cache = text(2500), [1000, 250, 1, 1240, 8, 1], fast.make_cache()
    ours = logits_in_steps(fast, tokens, steps, cache)
    full, window = cache
    assert window.nbytes < full.nbytes / 2
    assert (full.is_trimmable(), window.is_trimmable()) == (True, False)
    np.testing.assert_array_equal(ours, logits_in_steps(fast, tokens, [100] * 25))
    assert_agree(ours[-10:], logits_in_steps(swapped, tokens, steps)[-10:])


@pytest.mark.parametrize("name", ["qwen3.5 experts", "gpt_oss"])
def test_a_wrong_guess_is_taken_back(name):
    fast, tokens = accelerate(random_model(WHOLE_STEP[name])), text(1400)[0].tolist()
    context, plain = Context(fast), Context(fast)
    context.move_to(tokens[:-3])
    context.mark(4)
    context.run([tokens[-3], 1, 2, 3])
    context.rewind(len(tokens) - 2)
    assert len(context.tokens) == len(tokens) - 3
    plain.move_to(tokens[:-3])
    np.testing.assert_array_equal(context.run(tokens[-3:]), plain.run(tokens[-3:]))


def test_keys_that_float16_would_blur_are_kept_in_float32(native):
    model = random_model(llama(attention_bias=True, rope_scaling=NO_ROPE), mx.float32, [None])
    model.layers[1].self_attn.k_proj.bias += 3000  # which moves all of a query's scores alike
    stock, fast = copy.deepcopy(model), accelerate(model)
    cache = fast.make_cache()
    assert [layer.keys.dtype for layer in cache[0].layers.values()] == [np.float16, np.float32]
    assert_agree(logits_in_steps(fast, text(30), [29, 1], cache), np.array(stock(text(30)))[0])


QUIRKS = {
    "a scale that grows late": lambda x, cache: x * (1 + cache.offset // 8192),
    "a branch on the values": lambda x, cache: x * 2 if x.sum(-1) else x,
    "an op with no instruction": lambda x, cache: mx.sin(x),
    "other sums for a prompt": lambda x, cache: x * (1 if x.shape[1] == 1 else -3),
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_model_that_a_trace_would_get_wrong_runs_on_swapped_layers(quirk):
    class Quirky(llama_classes.TransformerBlock):
        def __call__(self, x, mask=None, cache=None):
            x = QUIRKS[quirk](x, cache) if x.shape[1] == 1 or "values" not in quirk else x
            return super().__call__(x, mask, cache)

    model = random_model(llama())
    model.layers[1].__class__ = Quirky
    assert not accelerate(model).has_whole_step


def test_a_batch_without_a_cache_runs_on_the_swapped_layers():
    stock, fast = stock_and_fast(llama())
    batch = text(18).reshape(2, 9)
    assert_agree(np.array(fast(batch)), np.array(stock(batch)))
    with pytest.raises(ValueError, match="one text"):
        fast(batch, cache=make_prompt_cache(fast))


@pytest.mark.parametrize("name", ["qwen3 experts", "qwen3.5 experts"])
def test_texts_in_a_padded_batch_get_the_logits_that_each_gets_alone(name):
    stock, fast = stock_and_fast(WHOLE_STEP[name], whole_step=False)
    lengths, prompts, following = [9, 2, 6], text(27).reshape(3, 9), text(6, 1).reshape(3, 2)
    cache = [layer.merge([layer] * 3) for layer in make_prompt_cache(fast)]
    for layer in cache:
        layer.prepare(lengths=lengths, right_padding=[9 - length for length in lengths])
    fast(prompts, cache=cache)
    for layer in cache:
        layer.finalize()
    ours = np.concatenate([fast(following[:, at : at + 1], cache=cache) for at in (0, 1)], axis=1)
    for row, length in enumerate(lengths):
        alone = mx.concatenate([prompts[row, :length], following[row]])[None]
        assert_agree(ours[row], np.array(stock(alone))[0, -2:])


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4"])
def test_four_bit_floats_run_in_the_whole_step(mode):
    model = random_model(llama(), mx.float32, [None])
    nn.quantize(model, mode=mode)
    stock, fast = copy.deepcopy(model), accelerate(model)
    assert fast.has_whole_step
    stock.model.embed_tokens = nn.Embedding(VOCABULARY, 64)  # MLX's own gives bfloat16
    stock.model.embed_tokens.weight = model.model.embed_tokens(mx.arange(VOCABULARY))
    assert_agree(*(logits_in_steps(each, text(12), [11, 1]) for each in (fast, stock)))


def test_without_whole_step_the_cache_can_be_quantized():
    stock, fast = stock_and_fast(WHOLE_STEP["qwen3"], whole_step=False)
    assert {type(layer) for layer in make_prompt_cache(fast)} == {KVCache}

    def run(model):
        cache = [layer.to_quantized(group_size=32, bits=8) for layer in make_prompt_cache(model)]
        return logits_in_steps(model, text(20), [18, 1, 1], cache)

    assert_agree(run(fast), run(stock), 1e-2)


def test_a_model_with_a_block_of_its_own_is_followed():
    class Skipped(nn.Module):
        use_sliding = False

        def __call__(self, x, mask=None, cache=None):
            return x

    model = random_model(llama(), dtype=mx.float32)
    model.layers[1] = Skipped()
    expected = logits_in_steps(model, text(5), [5])
    assert_agree(logits_in_steps(accelerate(model), text(5), [5]), expected)


def test_an_architecture_that_reads_a_weight_itself_still_gets_it():
    settings = {"model_type": "minicpm", "dim_model_base": 32, "scale_depth": 1.4, "scale_emb": 2}
    stock, fast = stock_and_fast(settings | {"tie_word_embeddings": True}, formats=[None])
    assert_agree(*(logits_in_steps(model, text(6), [5, 1]) for model in (fast, stock)), 2e-2)


@pytest.mark.parametrize("token", [-1, VOCABULARY])
def test_a_token_outside_the_vocabulary_is_refused(token):
    fast = accelerate(random_model(llama()))
    with pytest.raises(ValueError, match="out of range"):
        fast(mx.array([[token]]), cache=make_prompt_cache(fast))


def test_the_back_end_names_itself(monkeypatch):
    _kernels.configure(0, 2)
    assert backend.describe() == f"CPU, native {_kernels.instruction_sets()[0]} kernels, 2 threads"
    monkeypatch.setattr(backend, "kernels", fallback_kernels)
    assert "the C kernels are not built" in backend.describe()
