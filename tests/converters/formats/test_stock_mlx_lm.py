import mlx_lm
import pytest
import tiny_families as tiny
from tiny_checkpoints import llama

SOURCES = {
    "Meta": tiny.write_meta,
    "llama2.c": tiny.write_training_checkpoint,
    "int8 manifest": tiny.write_int8_manifest,
    "weight manifest": lambda folder: tiny.write_weight_manifest(folder, llama(), with_config=True),
    "plain GPT": lambda folder: tiny.write_plain_gpt(folder, n_head=4, **tiny.USUAL_GPT),
    "OLMo": tiny.write_olmo,
}


@pytest.mark.parametrize("write", SOURCES.values(), ids=SOURCES)
def test_it_loads_the_folder_and_writes_what_mlxq_does(source, convert, generate, write):
    write(source)
    folder = convert(source, "--method", "rtn", "--dtype", "float32", quantize=True)
    model, tokenizer = mlx_lm.load(str(folder), trust_remote_code=True)
    steps = mlx_lm.stream_generate(model, tokenizer, "the cat", max_tokens=3)
    assert [step.token for step in steps] == generate(folder, "the cat", 3)["tokens"]
