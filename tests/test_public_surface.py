"""What has been released keeps working. Names may be added here, and never taken away."""

import inspect
import json
import re
from pathlib import Path

import pytest
import typer

import mlxq
from mlxq.cli.app import app

FORMAT_V1 = Path(__file__).parent / "format_v1"
# Folders as releases wrote them, which never change. The later one has the optional fields.
RELEASED = [FORMAT_V1, FORMAT_V1.with_name("format_v1_later")]

SOURCE = "--config --tokenizer --set --revision"
WHOLE_SOURCE = f"{SOURCE} --adapter --no-adapter --allow-zeros --base --trust-remote-code"
RUNNING = "--model --max-tokens -m --kv-bits --revision --trust-remote-code"
SAMPLING = f"""{RUNNING} --system-prompt --temp --top-p --top-k --min-p --repetition-penalty --seed
    --stop --lookup --no-lookup --draft --draft-model --chat-template-config --tools"""
FLAGS = {
    "convert": f"""{WHOLE_SOURCE} -o --output --bits --group-size --method --bpw --max-size --layer
        --no-quantize --dtype --calibration --calibration-tokens --dry-run --force --upload-repo
        --public --private --replace --hf-path --model --mlx-path -q --quantize --q-bits
        --q-group-size --mode --q-mode -d --dequantize --uniform --fit --context --stream""",
    "generate": f"{SAMPLING} --prompt -p --raw --ignore-chat-template --json --prefill-response",
    "serve": f"""{RUNNING} --host --port --allowed-origins --chat-template-config --temp --top-p
        --top-k --min-p --lookup --no-lookup --draft""",
    "chat": SAMPLING,
    "inspect": f"{SOURCE} --stats --json",
    "report": f"{WHOLE_SOURCE} --source --text --layers --json --csv --html",
    "eval": f"{WHOLE_SOURCE} --source --text --windows --length --json --markdown --answers --save",
    "upload": "--public --private --replace --dry-run",
    "export": f"""{SOURCE} -o --output --format --force --text-only
        --adapter --no-adapter --allow-zeros""",
    "bench": f"{RUNNING} --prompt-tokens --compare --json",
}
FIELDS = {
    "generate MODEL --prompt a -m 2": "text tokens finish_reason",
    "bench MODEL --prompt-tokens 8 -m 4": """backend prefill_tps decode_tps first_token_seconds
        peak_memory_bytes prompt_tokens max_tokens""",
    "report MODEL": """format_version mlxq_version source.name source.hub_id source.revision command
        method bits group_size dtype calibration.file calibration.tokens parameters bytes_before
        bytes_after quality.kl quality.kl_standard_error quality.top1 quality.tokens bits_per_weight
        layers.name layers.shape layers.bits layers.group_size layers.method layers.bytes layers.min
        layers.max layers.scale layers.weight_error layers.one_scale_error layers.output_error
        layers.kl layers.histogram.low layers.histogram.high layers.histogram.counts
        layers.histogram.outliers layers.histogram.extremes quality.plain_kl quality.plain_top1
        quality.kinds quality.file head context_length cache advice""",
    "eval MODEL --source MODEL --windows 1": """source_perplexity tokens results.model results.kl
        results.bits_per_weight results.kl_standard_error results.kl_median results.kl_p99
        results.top1 results.perplexity results.bytes results.kinds.prose.kl""",
    "inspect MODEL --stats": """family model_type layers dimensions.width dimensions.mlp_width
        dimensions.heads dimensions.kv_heads dimensions.vocabulary dimensions.context tensors
        parameters stored_bytes types quantized missing problems sizes.bits sizes.bytes partial
        sizes.bytes_with_float_embedding stats.name stats.layer stats.size stats.min stats.max
        stats.scale""",
}
PARAMETERS = {
    "convert": """source output bits group_size method bpw max_size layers quantize dtype
        calibration calibration_tokens adapter base tokenizer config settings revision
        trust_remote_code force listener mode no_adapter allow_zeros fit context uniform stream""",
    "evaluate": """models source text windows length adapter base tokenizer config settings revision
        trust_remote_code listener no_adapter allow_zeros answers save""",
    "upload": "model repo public private replace listener",
    "load": "model revision draft kv_bits trust_remote_code listener",
    "generate": "model prompt system_prompt raw listener tools chat_template_config cache",
    "stream": "model prompt system_prompt raw listener tools chat_template_config cache",
    "PromptCache": "",
}


def paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in paths(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {p for key, item in items for p in (prefix + key, *paths(item, f"{prefix}{key}."))}


@pytest.mark.parametrize("name", FLAGS)
def test_flags(name):
    parameters = typer.main.get_command(app).commands[name].params
    flags = {flag for parameter in parameters for flag in parameter.opts + parameter.secondary_opts}
    assert set(FLAGS[name].split()) <= flags


@pytest.mark.parametrize("name", FLAGS)
def test_help_shows_each_flag_once(cli, name):
    shown = re.findall(r"^  (-[\w-]+)", cli(name, "--help").out.partition("Options:")[2], re.M)
    flags = [p.opts for p in typer.main.get_command(app).commands[name].params if not p.hidden]
    assert len(shown) == len(set(shown)) == 1 + sum(opts[0].startswith("-") for opts in flags)


def test_help_has_the_usual_flags_first(cli):
    usual, others = cli("convert", "--help").out.split("Size and format:")
    assert "--bits" in usual and "--fit" in usual and "--allow-zeros" not in usual
    assert others.index("--uniform") < others.index("Reading the model:") < others.index("--set")


def test_version_and_completion(cli):
    assert cli("--version").out == f"mlxq {mlxq.__version__}\n"
    assert "--install-completion" in cli("--help").out


@pytest.mark.parametrize("line", FIELDS)
def test_json_fields(cli, line):
    result = cli(*(FORMAT_V1 if word == "MODEL" else word for word in line.split()), "--json")
    assert set(FIELDS[line].split()) <= paths(json.loads(result.out))


def test_python_names():
    assert set(mlxq.__all__) == {"Listener", "MlxqError", "__version__", *PARAMETERS}
    for name, wanted in PARAMETERS.items():
        found = list(inspect.signature(getattr(mlxq, name)).parameters)
        assert found[:1] == wanted.split()[:1]
        assert set(wanted.split()) <= set(found)


@pytest.mark.parametrize("folder", RELEASED)
def test_a_version_1_folder_generates(folder):
    options = {"max_tokens": 8, "temp": 0, "top_p": 1, "top_k": 0, "min_p": 0, "seed": 0}
    options |= {"repetition_penalty": 1, "stop": ["g"], "lookup": False}
    assert mlxq.generate(mlxq.load(folder), "a", **options) == "bcdef"


@pytest.mark.parametrize("folder", RELEASED)
def test_a_version_1_report_opens_whole(cli, tmp_path, folder):
    def kept(stored, shown):
        if isinstance(stored, dict):
            return all(kept(value, shown[key]) for key, value in stored.items())
        if isinstance(stored, list):
            return all(kept(*pair) for pair in zip(stored, shown, strict=True))
        return stored == shown

    stored = json.loads((folder / "mlxq-report.json").read_text())
    assert stored.pop("format_version") == 1
    assert kept(stored, json.loads(cli("report", folder, "--json").out))
    assert "v_proj" in cli("report", folder, "--layers").out
    assert cli("report", folder, "--html", tmp_path / "page.html").status == 0
