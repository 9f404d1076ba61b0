import io
import json
import sys

import mlx.core as mx
import pytest
import tokenizers
from mlx_lm.utils import load_model
from tiny_checkpoints import EOS, gpt2, llama, quantized, save, update_json, write_json
from tiny_runners import TURN_END, add_chat_template, our_tokens, random_folder, reciting_folder

from mlxq.errors import MlxqError
from mlxq.runtime.conversation import Conversation
from mlxq.runtime.loading import load
from mlxq.runtime.options import GenerationOptions


@pytest.fixture(scope="module")
def alphabet(tmp_path_factory):
    """Follows each byte with the next."""
    save(folder := tmp_path_factory.mktemp("alphabet") / "m", quantized())
    return folder


@pytest.fixture
def greeter(tmp_path):
    """Answers "Hi" and a turn's end that no config lists; past that it would go on."""
    return add_chat_template(reciting_folder(tmp_path / "m", [*b"\nHi", TURN_END, *b"xyz"]))


@pytest.fixture
def stdin(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_only_the_new_text_goes_to_stdout(cli, alphabet):
    result = cli("generate", alphabet, "--prompt", "C:\\n", "--max-tokens", 4)
    assert (result.status, result.out) == (0, "opqr\n")
    assert "tokens/s" in result.err and "Back end: " in result.err


def test_json_and_mlx_lms_flags(cli, alphabet):
    result = cli(
        "generate", "--model", alphabet, "-p", "a", "-m", 2, "--ignore-chat-template", "--json"
    )
    assert json.loads(result.out) == {"text": "bc", "tokens": [98, 99], "finish_reason": "length"}


@pytest.mark.parametrize("flags", [(), ("--prompt", "-")])
@pytest.mark.parametrize("data", [b"xa", b"xa\n", "xa\r\n".encode("utf-8-sig")])
def test_a_prompt_from_stdin(cli, alphabet, stdin, flags, data):
    stdin(data)
    assert cli("generate", alphabet, "-m", 2, *flags).out == "bc\n"


def test_stop_strings(cli, alphabet, device):
    result = cli("generate", alphabet, "-p", "a", "--stop", "cx", "--stop", "efg", "--json")
    assert json.loads(result.out)["text"] == "bcd"
    assert json.loads(result.out)["finish_reason"] == "stop"


def test_a_stop_token_ends_an_unlimited_text(cli, device, tmp_path):
    save(tmp_path / "m")
    write_json(tmp_path / "m" / "generation_config.json", {"eos_token_id": [EOS, ord("e")]})
    assert cli("generate", tmp_path / "m", "-p", "a", "-m", -1).out == "bcd\n"


def test_emoji_and_chinese_come_out_whole(cli, device, tmp_path):
    folder = reciting_folder(tmp_path / "m", [*"a你 🙂".encode(), EOS])
    assert cli("generate", folder, "-p", "a").out == "你 🙂\n"


def test_only_a_terminal_has_control_characters_spelled_out(cli, alphabet, monkeypatch):
    assert cli("generate", alphabet, "-p", "\x1a", "-m", 1).out == "\x1b\n"
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda self: self is sys.stdout)
    assert cli("generate", alphabet, "-p", "\x1a", "-m", 1).out == "\\x1b\n"


def test_an_answer_ends_with_its_turn(cli, greeter):
    assert cli("generate", greeter, "-p", "Hello", "--system-prompt", "Be brief.").out == "Hi\n"
    assert cli("generate", greeter, "-p", "x", "--raw", "-m", 2).out == "yz\n"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("-m", 0), "--max-tokens must be"),
        (("--temp", -1), "--temp must be"),
        (("--temp", "nan"), "--temp must be"),
        (("--top-p", 2), "--top-p must be"),
        (("--repetition-penalty", 0), "--repetition-penalty must be"),
        (("--stop", ""), "--stop must not be empty"),
        (("--system-prompt", "Hi"), "needs a chat template"),
        (("--model", "other"), "Two models"),
        (("-p", ""), "The prompt is empty"),
        (("-p", "caf\udce9"), "not UTF-8"),
    ],
)
def test_bad_flags(cli, alphabet, flags, cause):
    result = cli("generate", alphabet, "-p", "a", *flags)
    assert result.status == 1 and cause in result.err


def test_a_table_of_positions_is_never_overrun(cli, device, tmp_path):
    config, weights = gpt2(n_positions=16, n_ctx=16)
    save(tmp_path / "m", (config, weights | {"wpe.weight": weights["wpe.weight"][:16]}))
    refused = cli("generate", tmp_path / "m", "-p", "a" * 17)
    assert refused.status == 1 and "17 tokens" in refused.err and "16 positions" in refused.err
    result = cli("generate", tmp_path / "m", "-p", "a" * 12, "--json", "--lookup")
    assert len(json.loads(result.out)["tokens"]) == 5
    assert json.loads(result.out)["finish_reason"] == "context"
    assert result.err.startswith("warning: The text was cut off")


@pytest.mark.parametrize(("length", "warning"), [(20, "20 tokens"), (14, "ran past"), (13, None)])
def test_rotary_positions_go_on_with_a_warning(cli, tmp_path, length, warning):
    save(tmp_path / "m", llama(max_position_embeddings=16))
    result = cli("generate", tmp_path / "m", "-p", "a" * length, "-m", 4)
    assert result.out == "bcde\n"
    assert result.err.count("warning:") == bool(warning) and (warning or "") in result.err


@pytest.mark.parametrize("prompt", [b"abc", b"more than twelve"])
def test_a_sliding_model_runs_its_last_tokens_again(device, tmp_path, listener, prompt):
    sizes = {
        "n_ctx": 12,
        "n_positions": 12,
        "n_embd": 64,
        "n_head": 2,
        "n_layer": 2,
        "layer_norm_epsilon": 1e-5,
    }
    folder = random_folder(tmp_path / "m", "gpt2", tie_word_embeddings=True, **sizes)
    update_json(folder / "config.json", mlxq_context_overflow="slide")
    stock, text = load_model(folder)[0], list(prompt)
    for _ in range(16):
        text.append(stock(mx.array([text[-12:]]))[0, -1].argmax().item())
    assert len(set(text[-16:])) > 2
    assert our_tokens(load(folder), prompt, listener, max_tokens=16) == text[-16:]
    assert len(listener.warnings) == (len(prompt) > 12)


def test_chat_answers_each_line(cli, greeter, stdin):
    stdin(b"Hello\n\n/reset\nAgain\r\n/quit\nUnread\n")
    result = cli("chat", greeter)
    assert (result.status, result.out) == (0, "Hi\nHi\n")


def test_chat_refuses_a_line_that_is_not_utf8(cli, greeter, stdin):
    stdin("café\n".encode("latin-1"))
    result = cli("chat", greeter)
    assert result.status == 1 and "not UTF-8" in result.err


def test_a_gpu_that_runs_out_of_memory_is_an_error(cli, alphabet, gpu, monkeypatch):
    def fail(*_):
        raise RuntimeError("[METAL] Command buffer execution failed: Insufficient Memory")

    def fail_on_weights(first, *rest, evaluate=mx.eval):
        (fail if isinstance(first, dict) else evaluate)(first, *rest)

    for queue, failing, cause in (
        ("async_eval", fail, "failed to run"),
        ("eval", fail_on_weights, "cannot be loaded"),
    ):
        monkeypatch.setattr(mx, queue, failing)
        result = cli("generate", alphabet, "-p", "a")
        assert result.status == 1 and cause in result.err and "Insufficient Memory" in result.err


def test_chat_needs_a_template(cli, alphabet):
    result = cli("chat", alphabet)
    assert result.status == 1 and "no chat template" in result.err


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "mamba"])
def test_later_turns_equal_a_fresh_start(device, tmp_path, listener, model_type):
    model = load(add_chat_template(random_folder(tmp_path / "m", model_type)))
    chat = Conversation(model, GenerationOptions(max_tokens=5), "Hi", listener)
    for question in ("One", "Two", "Three"):
        answer = chat.ask(question)
        "".join(answer.pieces())
        fresh = our_tokens(model, answer._prompt.ids, max_tokens=5)
        assert answer.tokens and answer.tokens == fresh[: len(answer.tokens)]


def test_chat_runs_only_what_is_new(device, greeter, listener):
    chat = Conversation(load(greeter), GenerationOptions(), None, listener)
    "".join((first := chat.ask("One")).pieces())
    "".join((second := chat.ask("Two")).pieces())
    assert second.reused_tokens >= first.prompt_tokens + len(first.tokens)


def test_a_long_chat_drops_its_oldest_turns(greeter, listener):
    chat = Conversation(load(greeter), GenerationOptions(), None, listener)
    with pytest.raises(MlxqError, match="does not fit"):
        chat.ask("x" * 300)
    for _ in range(6):
        answer = chat.ask("x" * 40)
        assert "".join(answer.pieces()) == "Hi" and answer.prompt_tokens <= 256
    assert "oldest turns" in listener.warnings[0]


def test_a_chat_goes_on_after_an_interrupted_step(greeter, listener, monkeypatch):
    chat = Conversation(load(greeter), GenerationOptions(), None, listener)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(chat._context, "confirm", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        "".join(chat.ask("One").pieces())
    assert "".join((answer := chat.ask("Two")).pieces()) == "Hi"
    assert answer.reused_tokens == 0


def test_bench_beside_stock_mlx_lm(cli, alphabet, cpu):
    result = cli("bench", alphabet, "--prompt-tokens", 8, "-m", 3, "--compare", "--json")
    fields = json.loads(result.out)
    stock, machine = fields.pop("mlx_lm"), fields.pop("machine")
    assert machine["versions"]["mlx"] == mx.__version__ and machine["memory_bytes"] > 10**9
    assert set(stock) == {"prefill_tps", "decode_tps", "first_token_seconds", "peak_memory_bytes"}
    assert set(fields) == {"backend", "prompt_tokens", "max_tokens", *stock}
    for speed in (fields, stock):
        assert speed["prefill_tps"] * speed["first_token_seconds"] == pytest.approx(8)
        assert speed["decode_tps"] > 0 and speed["peak_memory_bytes"] > 100_000


@pytest.mark.parametrize("fault", [0, 3, float("nan")])
def test_bench_checks_a_gpu_against_the_cpu(cli, folders, gpu, monkeypatch, fault):
    from mlxq.runtime.bench import cpu_check, stock_timing, timing

    sample, backends = cpu_check.sample_logits, []

    def sample_on_the_gpu(model, prompt):
        logits = sample(model, prompt)
        logits[:, ::2] += fault
        monkeypatch.undo()  # from here on, mlxq sees the CPU again
        monkeypatch.setattr(cpu_check, "sample_logits", sample_on_the_cpu)
        return logits

    def sample_on_the_cpu(model, prompt):
        backends.append(model.backend)
        return sample(model, prompt)

    monkeypatch.setattr(cpu_check, "sample_logits", sample_on_the_gpu)
    monkeypatch.setattr(stock_timing, "measure_stock", lambda *_: timing.Speed(1, 1, 1, 1))
    result = cli("bench", folders(), "--prompt-tokens", 12, "-m", 2, "--compare")
    assert [backend[:3] for backend in backends] == ["CPU"]
    assert f"Logits    {'DIFFER from' if fault else 'agree with'} the CPU's" in result.out
    assert "of 12" in result.out and "Machine " in result.out
    assert ("logits differ" in result.err) == bool(fault)


def test_bench_fits_its_work_to_a_short_context(cli, device, tmp_path):
    config, weights = gpt2(n_positions=20, n_ctx=20)
    save(tmp_path / "m", (config, weights | {"wpe.weight": weights["wpe.weight"][:20]}))
    result = cli("bench", tmp_path / "m")
    assert "a prompt of 16 tokens, then 4 more" in result.out and "Peak memory" in result.out
    assert "20 positions" in result.err
    assert "--max-tokens must be" in cli("bench", tmp_path / "m", "-m", 1).err


def test_the_library_raises_its_own_error_for_bad_options():
    with pytest.raises(MlxqError, match="--top-k"):
        GenerationOptions(top_k=-1)


def test_a_small_alphabet_with_no_unknown_token(cli, tmp_path):
    folder, letters = random_folder(tmp_path / "m"), {c: n for n, c in enumerate("ACGT")}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})

    def generate(model, prompt):
        tokenizer = tokenizers.Tokenizer(model)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("."), "isolated")
        tokenizer.save(str(folder / "tokenizer.json"))
        return cli("generate", folder, "--prompt", prompt, "-m", 2)

    refusing, dropping = tokenizers.models.WordLevel(letters), tokenizers.models.BPE(letters, [])
    for model in (refusing, dropping):
        result = generate(model, "GATTACA")
        assert result.status == 0 and "Prompt: 7 tokens" in result.err
        assert "warning" not in result.err
    assert generate(refusing, "GAxT").err.startswith("error: The tokenizer of")
    assert "has no token for it: 'x'." in generate(dropping, "GAxT").err
