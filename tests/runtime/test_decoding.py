import io
import re

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.sample_utils import make_logits_processors
from stock_mlx_lm import stock_regret, stock_tokens
from tiny_checkpoints import save
from tiny_runners import ARCHITECTURES, our_tokens, random_folder

from mlxq.errors import MlxqError
from mlxq.runtime.decoding import Decoder
from mlxq.runtime.loading import load
from mlxq.runtime.options import GenerationOptions
from mlxq.runtime.speculation import PromptLookup

PROMPT = list(b"one two three one two")


def decode(model, prompt, **options):
    decoder = Decoder(model, model.new_context(), GenerationOptions(**options))
    return list(decoder.tokens(prompt)), decoder.steps


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_greedy_tokens_are_stock_mlx_lms(folders, device, model_type):
    folder = folders(model_type)
    expected = stock_tokens(folder, PROMPT, 16)
    assert len(set(expected)) > 4
    assert our_tokens(load(folder), PROMPT, max_tokens=16) == expected


def test_greedy_tokens_are_those_of_transformers(folders, device):
    import torch
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(folders())
    expected = reference.generate(
        torch.tensor([PROMPT]), max_new_tokens=16, do_sample=False, eos_token_id=None
    )
    assert our_tokens(load(folders()), PROMPT, max_tokens=16) == expected[0, -16:].tolist()


@pytest.mark.parametrize(
    "recipe",
    [
        {"q_bits": 4},
        {"q_bits": 3, "q_group_size": 32},
        {"q_mode": "mxfp4"},
        {"q_mode": "nvfp4"},
        {
            "quant_predicate": lambda path, *_: (
                {"bits": 8, "group_size": 32} if "up" in path else True
            )
        },
    ],
)
def test_folders_that_mlx_lm_quantized(folders, device, tmp_path, recipe):
    mlx_lm.convert(str(folders()), tmp_path / "q", quantize=True, **recipe)
    tokens = our_tokens(load(tmp_path / "q"), PROMPT, max_tokens=12)
    assert stock_regret(tmp_path / "q", PROMPT, tokens) < 0.1


def test_repetition_penalty_is_stock_mlx_lms(folders, device):
    prompt = [9]
    penalty = make_logits_processors(repetition_penalty=3.0)
    expected = stock_tokens(folders(), prompt, 40, logits_processors=penalty)
    assert expected != stock_tokens(folders(), prompt, 40)
    assert our_tokens(load(folders()), prompt, max_tokens=40, repetition_penalty=3.0) == expected


def test_a_prompt_longer_than_one_prefill_step(folders, cpu):
    prompt = [(n * n) % 256 for n in range(600)]
    folder = folders(num_hidden_layers=1)
    assert our_tokens(load(folder), prompt, max_tokens=4) == stock_tokens(folder, prompt, 4)


@pytest.mark.parametrize("sampling", [{}, {"temp": 0.8, "seed": 1, "repetition_penalty": 1.2}])
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_guesses_right_or_wrong_do_not_change_the_text(
    folders, device, monkeypatch, model_type, sampling
):
    model, prompt = load(folders(model_type)), PROMPT[:4]
    expected, plain_steps = decode(model, prompt, max_tokens=24, lookup=False, **sampling)

    def guess(_, history, most):
        done = len(history) - len(prompt)
        ahead = [token ^ (at in (2, 9, 10, 19)) for at, token in enumerate(expected)]
        return ahead[done : done + min(most, 4)]

    monkeypatch.setattr(PromptLookup, "guess", guess)
    tokens, steps = decode(model, prompt, max_tokens=24, lookup=True, **sampling)
    assert tokens == expected
    assert steps < plain_steps == 24


def test_lookup_copies_a_passage_in_few_steps(device, tmp_path):
    save(tmp_path / "m")
    model, passage = load(tmp_path / "m"), list(range(30, 130))
    tokens, steps = decode(model, [*passage, 30], max_tokens=90, lookup=True)
    assert tokens == passage[1:91]
    assert steps < 25


def test_lookup_stops_guessing_when_it_keeps_failing():
    lookup, history, guessed = PromptLookup(), [], 0
    for odd_one in range(10, 60):
        history += [1, 2, 3]
        if guesses := lookup.guess(history, 7):
            guessed += 1
            lookup.learn(len(guesses), 0)
        history.append(odd_one)
    assert 0 < guessed < 4


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "mamba"])
def test_a_draft_model_changes_the_steps_and_not_the_text(folders, device, model_type):
    folder, options = folders(model_type), {"max_tokens": 20, "lookup": False}
    expected, _ = decode(load(folder), PROMPT, **options)
    tokens, steps = decode(load(folder, draft=folder), PROMPT, **options)
    assert tokens == expected and steps <= 6
    assert decode(load(folder, draft=folders(model_type, seed=1)), PROMPT, **options)[0] == expected


def test_a_draft_with_another_tokenizer_is_refused(folders, tmp_path):
    file = random_folder(tmp_path / "draft") / "tokenizer.json"
    file.write_text(file.read_text().replace('"a": 97', '"a": 98').replace('"b": 98', '"b": 97'))
    with pytest.raises(MlxqError, match="tokenizers differ"):
        load(folders(), draft=file.parent)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_an_8_bit_cache_is_small_and_keeps_the_text_close(folders, device, model_type):
    model = load(folders(model_type), kv_bits=8)
    context = model.new_context()
    tokens = list(Decoder(model, context, GenerationOptions(max_tokens=12)).tokens(PROMPT))
    assert stock_regret(folders(model_type), PROMPT, tokens) < 0.1
    assert context._cache[-1].bits == 8


def test_a_4_bit_cache_gives_stock_mlx_lms_tokens(folders, device):
    expected = stock_tokens(
        folders(), PROMPT, 12, kv_bits=4, kv_group_size=32, quantized_kv_start=0
    )
    assert expected != stock_tokens(folders(), PROMPT, 12)
    assert our_tokens(load(folders(), kv_bits=4), PROMPT, max_tokens=12) == expected


def test_kv_bits_is_refused_where_it_cannot_apply(folders):
    with pytest.raises(MlxqError, match="must be 4 or 8"):
        load(folders(), kv_bits=3)
    with pytest.raises(MlxqError, match="does not apply"):
        our_tokens(load(folders("mamba"), kv_bits=8), PROMPT)


def record_queueing(monkeypatch):
    """The ops of each graph that is queued, and a None for each explicit wait."""
    events, queue = [], mx.async_eval

    def async_eval(*arrays):
        mx.export_to_dot(graph := io.StringIO(), *arrays)
        events.append(re.findall(r'label ="(\w+)"', graph.getvalue()))
        queue(*arrays)

    monkeypatch.setattr(mx, "async_eval", async_eval)
    for name in ("eval", "synchronize"):
        wait = getattr(mx, name)
        monkeypatch.setattr(mx, name, lambda *a, wait=wait: (events.append(None), wait(*a)))
    return events


def test_a_gpu_step_is_queued_ahead_and_does_no_more_than_mlx_lms(folders, gpu, monkeypatch):
    folder = folders(dtype=mx.float16)
    model, events = load(folder), record_queueing(monkeypatch)
    stock_tokens(folder, PROMPT, 6)
    stock_step = events[-1]
    context = model.new_context()
    tokens = Decoder(model, context, GenerationOptions(max_tokens=9)).tokens(PROMPT)
    next(tokens)
    assert len(context.tokens) == len(PROMPT) + 1  # the step after the token is under way
    events.clear()
    for _ in range(5):
        next(tokens)
    assert len(events) == 5 and None not in events
    assert 50 < len(events[-1]) <= len(stock_step)
    assert events[-1].count("AsType") <= stock_step.count("AsType")
    assert context.run([1]).dtype == context._cache[0].keys.dtype == mx.float16


def test_a_mac_wires_memory_only_while_it_generates(folders, gpu, monkeypatch, listener):
    limits = []
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 1000})
    monkeypatch.setattr(mx, "set_wired_limit", lambda size: (limits.append(size), 7)[1])
    our_tokens(load(folders()), PROMPT, listener, max_tokens=2)
    assert limits == [1000, 7]
    assert "macOS gives the GPU" in listener.warnings[0]
