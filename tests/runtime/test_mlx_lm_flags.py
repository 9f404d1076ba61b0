"""mlx-lm's command lines carry over, or say what to use instead."""

from pathlib import Path

import pytest
from mlx_lm.generate import setup_arg_parser

FORMAT_V1 = Path(__file__).parents[1] / "format_v1"
ACTIONS = {flag: action for action in setup_arg_parser()._actions for flag in action.option_strings}


@pytest.mark.parametrize("flag", ACTIONS)
def test_each_flag_of_mlx_lm_is_taken_or_refused_with_advice(cli, flag):
    value = [] if ACTIONS[flag].nargs == 0 else ["4"]
    result = cli("generate", flag, *value, "--temp", -1)  # refused before a model is looked for
    if "has no" in result.err:
        advice = result.err.removeprefix(f"error: mlxq generate has no {flag}. ")
        assert result.status == 1 and advice != result.err and len(advice.split()) > 4
    else:
        assert result.status in (0, 1), result.err  # 2 is the parser's own refusal


def test_verbose_false_leaves_only_the_text(cli):
    result = cli("generate", FORMAT_V1, "-p", "a", "-m", 2, "--verbose", "False")
    assert (result.out, result.err) == ("bc\n", "")


def test_a_refused_flag_comes_with_advice(cli):
    for flags in (["--max-kv-size", 64], ["--max-kv-size=64"]):
        result = cli("generate", FORMAT_V1, "-p", "a", *flags)
        assert result.status == 1
        assert result.err.startswith("error: mlxq generate has no --max-kv-size. Use --kv-bits")
    assert "has no -qa." in cli("generate", FORMAT_V1, "-qa").err
    assert "No such option" in cli("generate", FORMAT_V1, "--max-kv").err


def test_a_refused_flag_may_be_a_prompt(cli):
    assert cli("generate", FORMAT_V1, "-m", 2, "-p", "-qa").out == "bc\n"
