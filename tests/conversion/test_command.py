import importlib
import json
import subprocess
import sys

import pytest
import typer
from converted import layers, tensors, weight_bytes
from tiny_checkpoints import EMBED, HEAD, llama, save

from mlxq.cli.app import app


def test_mlx_lms_flags_are_aliases(cli, source, tmp_path):
    theirs = ("--hf-path", source, "--mlx-path", tmp_path / "a", "-q", "--q-bits", 3)
    assert cli("convert", *theirs, "--q-group-size", 32).status == 0
    assert cli("convert", source, "-o", tmp_path / "b", "--bits", 3, "--group-size", 32).status == 0
    assert weight_bytes(tmp_path / "a") == weight_bytes(tmp_path / "b")


def test_every_flag_of_mlx_lms_convert_works_or_says_what_to_use(cli, source, tmp_path):
    ours = typer.main.get_command(app).commands["convert"].params
    known = {flag for parameter in ours for flag in parameter.opts} | {"-h", "--help"}
    theirs = importlib.import_module("mlx_lm.convert").configure_parser()._option_string_actions
    for flag in theirs.keys() - known:
        assert f"has no {flag}. Use " in cli("convert", source, flag, "mixed_3_6").err

    unasked = cli("convert", "--hf-path", source, "--mlx-path", tmp_path / "a", "--method", "rtn")
    assert "mlx-lm would not quantize" in unasked.err
    assert layers(tmp_path / "a")["lm_head"]["bits"] == 4
    floated = cli("convert", "--hf-path", tmp_path / "a", "--mlx-path", tmp_path / "b", "-d")
    assert "would not quantize" not in floated.err
    assert "lm_head.scales" not in tensors(tmp_path / "b")


def test_a_repeated_flag_is_not_dropped_in_silence(cli, source, out):
    flags = ("--method=rtn", "--q-bits", 3, "--bits=6", "--layer", "head=8", "--layer", "up_proj=8")
    result = cli("convert", source, "-o", out, *flags)
    assert result.err == (
        "warning: --bits is given 2 times, and only 6 counts. "
        "For several widths, write --bits 4,6,8.\n"
    )
    assert layers(out)["model.embed_tokens"]["bits"] == 6


def test_the_summary_and_the_default_output(cli, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("convert", source)
    report = json.loads((tmp_path / "source-4bit/mlxq-report.json").read_text())
    assert f"{report['bits_per_weight']:.2f} bits per weight" in result.out
    assert f"KL {report['quality']['kl']:.4f}" in result.out
    assert "mlxq generate source-4bit" in result.out
    assert report["command"] == "mlxq convert source --bits 4 --method ldlq"
    assert not result.err


def test_a_damaged_model_gets_a_warning_with_the_layer_to_blame(cli, tmp_path, out):
    config, weights = llama()
    weights[HEAD] *= 4
    weights[HEAD][:, ::32] += 300  # the same for every token, so only quantizing makes it matter
    save(tmp_path / "source", (config, weights))
    result = cli("convert", tmp_path / "source", "-o", out)
    assert result.status == 0
    assert "warning: This model is damaged" in result.err
    assert "Most to blame: lm_head (" in result.err
    assert f"Try      mlxq convert {tmp_path / 'source'} " in result.out


def test_a_tokenizer_too_large_for_the_model_is_refused(cli, tmp_path, out):
    config, weights = llama(vocab_size=64, bos_token_id=0, eos_token_id=0)
    save(tmp_path / "source", (config, weights | {k: weights[k][:64] for k in (EMBED, HEAD)}))
    result = cli("convert", tmp_path / "source", "-o", out)
    assert result.status == 1
    assert "tokenizer" in result.err
    assert not out.exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--bits 7", "--bits must be"),
        ("--bits 4,7", "--bits must be"),
        ("--bits 4,4", "twice"),
        ("--bits 4,6 --bpw 5", "cannot go with"),
        ("--bits 4,6 --mode mxfp4", "always has 4 bits"),
        ("--method awq", "--method must be"),
        ("--dtype int8", "--dtype must be"),
        ("--layer mlp", "takes a pair"),
        ("--layer nothing=8", "matches no layer"),
        ("--layer *=many", "number of bits"),
        ("--layer *=float", "nothing to quantize"),
        ("--bpw nan", "above zero"),
        ("--bpw 4 --max-size 1GB", "not both"),
        ("--bpw 4 --method rtn", "needs calibration"),
        ("--max-size large", "large"),
        ("--calibration absent.txt", "absent.txt"),
        ("--no-quantize --bits 4", "cannot go with"),
        ("--private", "needs --upload-repo"),
    ],
)
def test_bad_flags_get_one_message_and_write_nothing(cli, source, out, flags, cause):
    result = cli("convert", source, "-o", out, *flags.split())
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert cause in result.err
    assert list(out.parent.iterdir()) == [source]


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from mlxq.cli.app import run; run(['--help']); run(['convert', '--help']);"
        "sys.exit(len({'mlx', 'numpy', 'transformers', 'huggingface_hub'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_the_last_layer_rule_wins_even_when_repeated(cli, source, out):
    rules = ("--layer", "lm_head=8", "--layer", "*=3", "--layer", "lm_head=6")
    assert cli("convert", source, "-o", out, "--method", "rtn", *rules).status == 0
    assert layers(out)["lm_head"]["bits"] == 6


def test_a_model_that_cannot_run_gets_a_message(cli, tmp_path, out):
    config, weights = llama(num_attention_heads=8, num_key_value_heads=3, head_dim=16)
    shorter = {k: v[:48] for k, v in weights.items() if "k_proj" in k or "v_proj" in k}
    save(tmp_path / "source", (config, weights | shorter))
    result = cli("convert", tmp_path / "source", "-o", out)
    assert result.status == 1
    assert str(tmp_path / "source") in result.err
