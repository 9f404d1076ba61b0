import numpy as np
import pytest
import tiny_families as tiny
import torch
import transformers
from reference_networks import assert_close, random_model, transformers_logits
from stock_mlx_lm import stock_logits
from tiny_checkpoints import gpt2, llama, save, write_tokenizer

SIZES = {"vocab_size": 320, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 64, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"], "head_dim": 32,
    "linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}  # fmt: skip
ARCHITECTURES = {
    "llama": {"rope_theta": 5e5},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "phi3": {},
    "gemma3_text": {"head_dim": 16, "sliding_window": 16, "num_hidden_layers": 6},
    "gpt2": {},
    "gpt_neox": {"num_key_value_heads": 4, "hidden_act": "gelu_new", "intermediate_size": 256},
    "olmo": {"clip_qkv": 1.0},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": EXPERTS | {"head_dim": 16},
    "olmoe": EXPERTS,
    "mamba": {},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 32},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32, "block_dim": 64},
}


@pytest.fixture
def export(cli, tmp_path):
    def call(model, format_, *flags, to="exported", status=0):
        result = cli("export", model, "-o", tmp_path / to, "--format", format_, *flags)
        assert result.status == status, result.err
        call.err = result.err
        return tmp_path / to

    return call


def loaded_by_transformers(folder):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading.values())
    return model


@pytest.mark.parametrize(("model_type", "settings"), ARCHITECTURES.items(), ids=ARCHITECTURES)
def test_transformers_gets_back_what_it_saved(source, convert, export, model_type, settings):
    model = random_model(model_type, **SIZES | settings)
    model.save_pretrained(source)
    write_tokenizer(source)
    back = loaded_by_transformers(export(convert(source), "hf"))
    assert_close(transformers_logits(back), transformers_logits(model), 1e-6)


def test_a_multimodal_model_comes_back_as_its_language_part(source, convert, export):
    model = random_model("gemma3_text", **SIZES | ARCHITECTURES["gemma3_text"])
    weights = {f"language_model.{k}": v.numpy() for k, v in model.state_dict().items()}
    del weights["language_model.lm_head.weight"]
    config = {"model_type": "gemma3", "vocab_size": 320, "text_config": model.config.to_dict()}
    save(source, (config, weights))
    back = loaded_by_transformers(export(convert(source), "hf"))
    assert_close(transformers_logits(back), transformers_logits(model), 1e-6)


def test_a_quantized_model_comes_back_as_it_computes(source, convert, export):
    tiny.write_llama2c(source, "v0")
    folder = convert(source, "--method", "rtn", "--dtype", "float32", quantize=True)
    exported = export(folder, "hf")
    back = loaded_by_transformers(exported)
    assert back.config.intermediate_size == 72
    assert_close(transformers_logits(back), stock_logits(folder))
    assert transformers.AutoTokenizer.from_pretrained(exported).encode("the")[0] == 1


def test_a_16_bit_model_stays_16_bit(source, convert, export):
    save(source, dtype="BF16")
    exported = export(convert(source, "--method", "rtn", quantize=True), "hf")
    assert transformers.AutoModelForCausalLM.from_pretrained(exported).dtype == torch.bfloat16
    assert (exported / "model.safetensors").stat().st_size < 2.02 * 400_000


def test_a_class_that_rearranges_in_unknown_ways_is_refused(source, export):
    settings = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    random_model("glm4_moe", **SIZES | settings, head_dim=16).save_pretrained(source)
    write_tokenizer(source)
    assert not export(source, "hf", status=1).exists()
    assert "this glm4_moe model" in export.err


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("format_", "version", "file"),
    [
        ("llama2c", "v0", "model.bin"),
        ("llama2c-q8", "v2", "model.bin"),
        ("llama2c-u8", "u8", "data.bin"),
    ],
)
def test_llama2c_files_are_the_formats_own(tmp_path, source, export, format_, version, file, tied):
    tiny.write_llama2c(source, "v1", tied, hidden=128)
    tiny.write_llama2c(tmp_path / "wanted", version, tied, hidden=128)
    exported = export(source, format_)
    found, wanted = (
        np.fromfile(path, np.uint8) for path in (exported / file, tmp_path / "wanted" / "model.bin")
    )
    if version == "v0":  # the test's writer fills the rotary tables with ones
        end = len(wanted) - (0 if tied else 320 * 64 * 4)
        angles = np.outer(np.arange(64), 1e4 ** -(np.arange(4) / 4))
        tables = found[end - 2048 : end].view("<f4")
        np.testing.assert_allclose(tables, np.ravel([np.cos(angles), np.sin(angles)]), atol=1e-5)
        tables[:] = 1
    # A value halfway between two codes may go either way.
    assert (found != wanted).sum() <= (3 if version == "u8" else 0)
    assert (exported / "tokenizer.bin").read_bytes() == tiny.tokenizer_bin()


def test_stories260k_comes_back(outside_data, convert, export):
    stories = outside_data / "stories260K"
    exported = export(convert(stories), "llama2c")
    found, wanted = (
        (exported / "model.bin").read_bytes(),
        (stories / "stories260K.bin").read_bytes(),
    )
    tables = 512 * 8 * 4
    assert found[:-tables] == wanted[:-tables]
    np.testing.assert_allclose(
        *(np.frombuffer(x[-tables:], "<f4") for x in (found, wanted)), atol=1e-4
    )
    assert (exported / "tokenizer.bin").read_bytes() == (stories / "tok512.bin").read_bytes()


def test_v2_groups_divide_every_row(source, export, inspect):
    tiny.write_llama2c(source, "v0", hidden=72)
    assert set(inspect(export(source, "llama2c-q8"))["quantized"].values()) == {
        "8 bits in groups of 8"
    }


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (llama(rope_theta=5e5), "rope_theta of 500000"),
        (llama(rope_scaling={"rope_type": "linear", "factor": 2.0}), "rope_scaling"),
        (gpt2(), "runs only Llamas"),
    ],
)
def test_what_llama2c_would_compute_wrongly_is_refused(source, export, model, message):
    save(source, model)
    assert not export(source, "llama2c", status=1).exists()
    assert message in export.err


def test_another_eps_is_refused_and_another_kind_of_tokenizer_is_a_warning(source, export):
    save(source, llama(rms_norm_eps=1e-6))
    assert not export(source, "llama2c", status=1).exists()
    assert "--set rms_norm_eps=1e-05" in export.err
    folder = export(source, "llama2c", "--set", "rms_norm_eps=1e-05")
    assert [path.name for path in folder.iterdir()] == ["model.bin"]
    assert "No tokenizer.bin is written" in export.err


@pytest.mark.parametrize(("format_", "to"), [("hf", "a"), ("llama2c", "a"), ("llama2c", "a.bin")])
def test_only_force_replaces_an_export(source, export, format_, to):
    tiny.write_llama2c(source, "v0")
    export(source, format_, to=to)
    export(source, format_, to=to, status=1)
    assert "--force" in export.err
    export(source, format_, "--force", to=to)


@pytest.mark.parametrize("to", ["source", "source/model.bin", "notes", "notes/mine.bin"])
def test_force_spares_the_source_and_other_files(tmp_path, source, export, to):
    tiny.write_llama2c(source, "v0")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.bin").write_text("not a model")
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    export(source, "llama2c-q8", "--force", to=to, status=1)
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == before


def test_a_file_keeps_another_tokenizer_beside_it(tmp_path, source, export):
    tiny.write_llama2c(source, "v0")
    (tmp_path / "tokenizer.bin").write_text("another model's")
    export(source, "llama2c", to="a.bin")
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"source", "a.bin", "tokenizer.bin", "tokenizer-a.bin"}
    assert (tmp_path / "tokenizer.bin").read_text() == "another model's"
