"""The files that apps other than mlx-lm need, and the models that are for other tools."""

import json

import pytest
import tiny_checkpoints
from hub_fixtures import hub  # noqa: F401
from mlx_lm.utils import load_tokenizer
from tiny_checkpoints import write_json
from tokenizers import Tokenizer

import mlxq

TEXT = "A heron stood in the shallows, naïvely."


@pytest.fixture
def tiny(tmp_path):
    tiny_checkpoints.save(tmp_path / "tiny", tiny_checkpoints.llama())
    return tmp_path / "tiny"


def test_tokenizer_json_is_written_for_a_source_without_it(tiny, tmp_path):
    original = Tokenizer.from_file(str(tiny / "tokenizer.json"))
    original.model.save(str(tiny))
    (tiny / "tokenizer.json").unlink()
    write_json(tiny / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"})
    folder = mlxq.convert(tiny, tmp_path / "out", method="rtn")
    written = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert written.encode(TEXT).ids == original.encode(TEXT).ids


@pytest.mark.parametrize(
    "content", ["{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"]
)
def test_a_template_in_chat_template_json_is_used(content, tiny, tmp_path):
    template = "{% for m in messages %}<" + content + ">{% endfor %}"
    write_json(tiny / "chat_template.json", {"chat_template": template})
    folder = mlxq.convert(tiny, tmp_path / "out", method="rtn")
    assert load_tokenizer(folder).chat_template == template
    (folder / "chat_template.jinja").unlink()  # as in a folder of another tool's
    assert mlxq.load(folder).tokenizer.render_chat([{"role": "user", "content": "Hi"}]) == "<Hi>"


@pytest.mark.parametrize(
    ("config", "tool"),
    [
        ({"model_type": "whisper"}, "mlx-audio"),
        ({"model_type": "wav2vec2"}, "mlx-audio"),
        ({"model_type": "xlm-roberta"}, "mlx-embeddings"),
        ({"model_type": "siglip", "vision_config": {"patch_size": 16}}, "mlx-embeddings"),
        ({"model_type": "t5"}, "mlx-examples"),
    ],
)
def test_another_kind_of_model_is_refused_before_its_weights(config, tool, hub, cli, tmp_path):  # noqa: F811
    hub.put(
        "me/other", {"config.json": json.dumps(config).encode(), "model.safetensors": b"0" * 99}
    )
    result = cli("convert", "me/other", "-o", tmp_path / "out")
    assert result.status == 1 and tool in result.err and "me/other" in result.err
    assert hub.count("GET .*config.json") and not hub.count("(GET|HEAD) .*model.safetensors")
