"""What `convert`, `eval`, `report` and `export` do with a model's towers."""

import base64
import json
import os

import mlx.core as mx
import pytest
from converted import layers, tensors, weight_bytes
from stock_mlx_lm import distance, stock_logits
from tiny_checkpoints import write_json
from tiny_multimodal import copy_of, draw_circle, seeing_model, stock_inputs, stock_vlm_logits
from tiny_transformers import TOKENS, torch_logits

from mlxq.conversion import layer_quantizer
from mlxq.errors import MlxqError
from mlxq.models import mlx_vlm_bridge

QUICK = ("--calibration-tokens", 256)


def read(folder, name="mlxq-report.json"):
    return json.loads((folder / name).read_text())


@pytest.fixture
def convert(cli, source_of, tmp_path):
    def run(source, *flags, name="out"):
        source = source_of(source) if isinstance(source, str) else source
        result = cli("convert", source, "-o", tmp_path / name, *flags)
        assert result.status == 0, result.err
        return tmp_path / name, result

    return run


def assert_claims_no_vision(folder, printed):
    assert "vision" not in (folder / "config.json").read_text()
    assert "pipeline_tag: text-generation" in (folder / "README.md").read_text()
    assert "Vision" not in printed and "--image" not in printed
    assert not [name for name in tensors(folder) if "vis" in name or "audio" in name]
    assert not list(folder.glob("*processor*"))


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "idefics3"])
def test_text_only(family, convert, cli, source_of):
    folder, result = convert(
        family, "--text-only", "--bits", 8, "--group-size", 32, "--method", "rtn"
    )
    assert "warning" not in result.err
    assert_claims_no_vision(folder, result.out)
    logits = stock_logits(folder, TOKENS, mx.float32)
    assert distance(logits, torch_logits(seeing_model(family))) < 0.06
    scored = cli("eval", folder, "--source", source_of(family), "--windows", 1, "--json")
    assert json.loads(scored.out)["results"][0]["kl"] < 0.01 and "warning" not in scored.err


@pytest.fixture
def refusal(cli, tmp_path):
    """The error of a conversion that would lose a tower."""

    def call(source):
        result = cli("convert", source, "-o", tmp_path / "refused", "--method", "rtn")
        assert result.status == 1 and "--text-only" in result.err
        assert not (tmp_path / "refused").exists()
        return result.err

    return call


def test_without_mlx_vlm_only_text_is_converted(
    convert, refusal, cli, monkeypatch, folder_of, source_of, circle
):
    vision, only_vlm = folder_of("qwen3_5"), folder_of("idefics3")
    monkeypatch.setattr(mlx_vlm_bridge, "is_installed", lambda: False)
    assert "pip install 'mlxq[vision]'" in refusal(source_of("qwen3_5"))
    folder, result = convert("qwen3_5", *QUICK, "--text-only")
    assert_claims_no_vision(folder, result.out)
    assert cli("generate", vision, "-p", "Hello", "-m", 2).status == 0
    for arguments in ((vision, "--image", circle), (only_vlm,)):
        refused = cli("generate", *arguments, "-p", "Hello")
        assert refused.status == 1 and "pip install 'mlxq[vision]'" in refused.err


def test_towers_that_lack_a_tensor_are_refused(refusal, source_of, tmp_path):
    def damaged(family):
        source = copy_of(source_of(family), tmp_path)
        stored = tensors(source)
        mx.eval(stored)
        del stored[next(name for name in sorted(stored) if "vis" in name and "fc1" in name)]
        mx.save_safetensors(str(source / "model.safetensors"), stored)
        return source

    for family in ("gemma3", "idefics3"):
        assert "fc1" in refusal(damaged(family))


def test_towers_are_kept_without_a_processor(convert, source_of, tmp_path, circle, folder_of):
    source = copy_of(source_of("qwen3_5"), tmp_path)
    for file in source.glob("*processor*"):
        file.unlink()
    folder, result = convert(source, *QUICK, "--bits", 8)
    assert "no picture is used" in result.err and read(folder)["picture_quality"] is None
    inputs = stock_inputs(folder_of("qwen3_5"), circle)
    assert distance(*(stock_vlm_logits(f, inputs) for f in (folder, folder_of("qwen3_5")))) < 0.05


def test_a_processors_code_runs_only_if_it_is_trusted(convert, source_of, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    monkeypatch.syspath_prepend(tmp_path / "hf")
    source, mark = copy_of(source_of("gemma4"), tmp_path), tmp_path / "ran"
    (source / "own.py").write_text(f"open({str(mark)!r}, 'w').close()")
    own = {"auto_map": {"AutoImageProcessor": "own.Own", "AutoProcessor": "own.Own"}}
    write_json(source / "processor_config.json", read(source, "processor_config.json") | own)
    folder, result = convert(source, *QUICK)
    assert "neither run nor copied" in result.err and read(folder)["picture_quality"]
    assert not mark.exists() and not (folder / "own.py").exists()
    folder, _ = convert(source, *QUICK, "--trust-remote-code", name="trusted")
    assert (folder / "own.py").exists()


def test_a_broken_processor_file_is_refused_until_text_only(convert, refusal, source_of, tmp_path):
    source = copy_of(source_of("gemma3"), tmp_path)
    (source / "preprocessor_config.json").write_text("")
    assert "preprocessor_config.json" in refusal(source)
    convert(source, "--method", "rtn", "--text-only")


def test_a_tower_that_overflows_float16_is_stored_in_bfloat16(convert, source_of, tmp_path, circle):
    source = copy_of(source_of("gemma3"), tmp_path)
    stored = tensors(source)
    louder = {n: t * 1000 for n, t in stored.items() if "vision" in n and ".mlp.fc" in n}
    mx.eval(stored, louder)
    mx.save_safetensors(str(source / "model.safetensors"), stored | louder)
    assert read(convert("gemma3", *QUICK, name="calm")[0])["dtype"] == "float16"
    folder, _ = convert(source, *QUICK)
    assert read(folder)["dtype"] == "bfloat16"
    assert stock_vlm_logits(folder, stock_inputs(folder, circle), in_float32=False).std() > 0


def test_ears_without_eyes_are_refused_until_text_only(convert, refusal, source_of, tmp_path):
    source = copy_of(source_of("gemma4"), tmp_path)
    write_json(source / "config.json", read(source, "config.json") | {"vision_config": None})
    assert "has an audio tower" in refusal(source)
    folder, _ = convert(source, "--method", "rtn", "--text-only")
    assert "audio_config" not in read(folder, "config.json")


def test_inspect_tells_what_the_towers_add(cli, source_of, folder_of):
    found = json.loads(cli("inspect", source_of("qwen3_5"), "--json").out)
    assert found["vision_parameters"] == read(folder_of("qwen3_5"))["vision_parameters"]
    assert "Its towers add about" in cli("inspect", source_of("qwen3_5")).out


def test_folders_with_and_without_towers_are_scored_together(convert, cli, source_of, folder_of):
    folders = convert("idefics3", "--text-only", "--method", "rtn")[0], folder_of("idefics3")
    scored = cli("eval", *folders, "--source", source_of("idefics3"), "--windows", 1)
    assert scored.out.count("about pictures") == 1 and "warning" not in scored.err


def test_text_and_pictures_come_through_a_pipe(convert, circle):
    record = {"image": str(circle), "text": "A red circle on white. " * 20}
    reading, writing = os.pipe()
    os.write(writing, json.dumps(record).encode())
    os.close(writing)
    flags = ("--calibration", f"/dev/fd/{reading}", "--calibration-pictures", 3)
    folder, result = convert("idefics3", *QUICK, *flags)
    os.close(reading)
    assert read(folder)["calibration"]["pictures"] == 1 and "only 1 of the 3" in result.err


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5_moe", "qwen3_vl", "gemma3"])
def test_feedback_betters_a_search_on_pictures(family, convert, cli, source_of):
    flags = {"rtn": (), "imatrix": ("--calibration-tokens", 1024)}
    pictures = 32 if family in ("idefics3", "gemma3") else 4  # those have 16 patches each
    flags["gptq"] = ("--calibration-tokens", 2048, "--calibration-pictures", pictures)
    flags["ldlq"] = flags["imatrix"]
    folders = [
        convert(family, "--method", name, *more, "--layer", "*vision*=4", name=name)[0]
        for name, more in flags.items()
    ]
    scored = cli("eval", *folders, "--source", source_of(family), "--windows", 4, "--json")
    results = json.loads(scored.out)["results"]
    rtn, imatrix, gptq, ldlq = (result["picture_quality"]["kl"] for result in results)
    assert max(gptq, ldlq) < imatrix < rtn  # on so little text, the first two can tie
    assert results[2]["bits_per_weight"] == pytest.approx(read(folders[2])["bits_per_weight"])
    towers = [layer for name, layer in layers(folders[2]).items() if name.startswith("vision")]
    assert "gptq" in {layer["method"] for layer in towers} <= {"gptq", "imatrix"}


def test_a_glob_of_the_language_models_leaves_the_towers_float(convert, circle):
    folder, _ = convert("gemma3", *QUICK, "--layer", "*.q_proj=8", "--layer", "embed_tokens=6")
    stored, stated = tensors(folder), read(folder, "config.json")["quantization"]
    assert not [name for name in stored if "vision" in name and name.endswith("scales")]
    for name in ("model.layers.0.self_attn.q_proj", "model.embed_tokens", "lm_head"):
        assert stated[name] == stated[f"language_model.{name}"]  # as Swift looks it up too
    for part in ("weight", "scales", "biases"):
        head, table = (
            f"language_model.{name}.{part}" for name in ("lm_head", "model.embed_tokens")
        )
        assert mx.array_equal(stored[head], stored[table])
    assert stock_vlm_logits(folder, stock_inputs(folder, circle)).std() > 0


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_budgets(family, convert, circle):
    def packed_towers(folder):
        return [name for name in tensors(folder) if "vision" in name and name.endswith("scales")]

    folder, _ = convert(family, *QUICK, "--bpw", 5, name="bpw")
    assert 4.8 < read(folder)["bits_per_weight"] <= 5 and not packed_towers(folder)
    assert any(layer["kl"] for layer in layers(folder).values())
    for limit, packs in ((290_000, True), (900_000, False)):
        folder, _ = convert(family, *QUICK, "--max-size", limit, name=str(limit))
        assert sum(file.stat().st_size for file in folder.iterdir()) <= limit
        assert bool(packed_towers(folder)) == packs
        assert stock_vlm_logits(folder, stock_inputs(folder, circle)).std() > 0


def test_fit_counts_the_towers_and_the_cache(cli, source_of, tmp_path):
    flags = ("-o", tmp_path / "out", *QUICK, "--fit", "600kB", "--context", 64)
    assert cli("convert", source_of("idefics3"), *flags).status == 0
    report = read(tmp_path / "out")
    held = report["bytes_after"] + report["cache"]["bytes"]
    assert report["vision_bytes"] and 0.75 < held / (600 * 1024 * 2 / 3) <= 0.9


def test_a_report_from_the_source_on_mlx_vlms_own_folder(cli, source_of, tmp_path):
    from mlx_vlm.convert import convert

    source, folder = copy_of(source_of("idefics3"), tmp_path), tmp_path / "theirs"
    config = read(source, "config.json")
    config["text_config"]["rope_theta"] = 100.0  # it reads only the older key
    write_json(source / "config.json", config)
    convert(str(source), str(folder), quantize=True)
    result = cli("report", folder, "--source", source, "--json")
    report = json.loads(result.out)
    assert 0 < report["picture_quality"]["kl"] < 1 and 4.5 < report["bits_per_weight"] < 6
    assert report["layers"][0]["name"] == "connector.modality_projection.proj"
    assert cli("report", folder, "--source", source, "--html", tmp_path / "page.html").status == 0
    assert "KL about pictures" in (tmp_path / "page.html").read_text()


def test_the_users_pictures_in_every_spelling(convert, cli, tmp_path, source_of):
    (tmp_path / "data").mkdir()
    picture = draw_circle(tmp_path / "data" / "a b.png")
    inline = "data:image/png;base64," + base64.b64encode(picture.read_bytes()).decode()
    question = {"type": "text", "text": "What is it?"}

    def chat(part, **beside):
        asked = {"role": "user", "content": [part, question] if part else "What is it?"}
        return {"messages": [asked, {"role": "assistant", "content": "A red circle."}], **beside}

    def fitted(name, record):
        file = tmp_path / "data" / f"{name}.jsonl"
        file.write_text(json.dumps(record) + "\n")
        folder, _ = convert("idefics3", "--calibration", file, name=name)
        assert read(folder)["calibration"]["pictures"] == 1
        return weight_bytes(folder)

    first = fitted("first", chat({"type": "image", "image": "a b.png"}))
    assert first == fitted("url", chat({"type": "image_url", "image_url": {"url": inline}}))
    assert first == fitted("listed", chat({"type": "image", "text": None}, images=["a b.png"]))
    assert first == fitted("beside", chat(None, image=str(picture)))
    marked = chat(None, image="a b.png")
    marked["messages"][0]["content"] = "<image>\nWhat is it?"
    assert first == fitted("llava", marked)
    scoring = ("--source", source_of("idefics3"), "--text", tmp_path / "data" / "url.jsonl")
    assert "On 14 tokens of answers" in cli("eval", tmp_path / "url", *scoring).out
    draw_circle(picture, "blue")
    assert first != fitted("blue", chat(None, image="a b.png"))
    picture.unlink()
    file = tmp_path / "data" / "first.jsonl"
    refused = cli("convert", source_of("idefics3"), "-o", tmp_path / "no", "--calibration", file)
    assert refused.status == 1 and "first.jsonl" in refused.err and "a b.png" in refused.err
    assert (
        "on text alone"
        in convert("idefics3", "--text-only", "--calibration", tmp_path / "data" / "url.jsonl")[
            1
        ].err
    )


def test_pictures_can_be_left_out_of_the_fit(convert):
    folder, _ = convert("idefics3", *QUICK, "--calibration-pictures", 0)
    report = read(folder)
    assert report["calibration"]["pictures"] == 0 and report["picture_quality"]
    assert "--calibration-pictures 0" in report["command"]


@pytest.mark.parametrize(
    "last", ["vision_model.encoder.layers.1.self_attn.q_proj", "1.mlp.down_proj"]
)
def test_a_run_with_pictures_resumes_to_the_same_files(
    last, convert, cli, source_of, tmp_path, monkeypatch
):
    flags = ("--method", "gptq", "--calibration-tokens", 512, "--layer", "vision_model.*=4")
    whole, solve = convert("idefics3", *flags, name="whole")[0], layer_quantizer.LayerQuantizer.take

    def failing(self, names, statistics):
        if names[0].endswith(last):
            raise MlxqError("The disk went away.")
        solve(self, names, statistics)

    with monkeypatch.context() as patch:
        patch.setattr(layer_quantizer.LayerQuantizer, "take", failing)
        assert cli("convert", source_of("idefics3"), "-o", tmp_path / "out", *flags).status == 1
    folder, result = convert("idefics3", *flags)
    assert "Resuming" in result.err and weight_bytes(folder) == weight_bytes(whole)


def test_a_folder_with_towers_converts_again_and_exports_its_language_model(
    convert, folder_of, cli, tmp_path, circle
):
    again, _ = convert(folder_of("gemma3"), "--bits", 8, "--method", "rtn")
    inputs = stock_inputs(again, circle)
    assert distance(*(stock_vlm_logits(f, inputs) for f in (again, folder_of("gemma3")))) < 0.05
    export = ("export", folder_of("idefics3"), "-o", tmp_path / "hf", "--format", "hf")
    assert "Add --text-only" in cli(*export).err and not (tmp_path / "hf").exists()
    assert cli(*export, "--text-only").status == 0
    assert read(tmp_path / "hf", "config.json")["model_type"] == "llama"
