"""Pictures in messages, through the server and in streams."""

import base64
import itertools
import shutil

from serving import TOOLS, ask, serving, text_of, user

import mlxq
from mlxq.runtime.messages import TemplateInputs
from mlxq.runtime.prompts import open_pictures, prompt_about


def test_the_server_answers_about_pictures_and_text(folder_of, circle):
    url = f"data:image/png;base64,{base64.b64encode(circle.read_bytes()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    with serving(folder_of("qwen3_5")) as client:
        plain, seen = (
            mlxq.generate(client.model, "What?", images=images, max_tokens=12)
            for images in ([], [circle])
        )
        assert text_of(ask(client, user(parts))) == seen != plain
        assert text_of(ask(client, "What?")) == plain
        assert text_of(ask(client, user(parts), stream=True)) == seen


def test_streams_about_pictures_keep_their_own_positions(folder_of, circle):
    model, questions = mlxq.load(folder_of("qwen3_vl")), ([circle], [circle] * 3)
    options = {"max_tokens": 24, "lookup": False}
    alone = [mlxq.generate(model, "What?", images=each, **options) for each in questions]
    streams = [mlxq.stream(model, "What?", images=each, **options) for each in questions]
    in_turn = itertools.zip_longest(*streams, fillvalue="")
    assert list(map("".join, zip(*in_turn, strict=True))) == alone


def test_tools_and_options_reach_the_template_beside_a_picture(folder_of, circle, tmp_path):
    folder = shutil.copytree(folder_of("qwen3_5"), tmp_path / "m")
    shown = "{{ tools[0].function.name }} {{ mood }} {{ messages[1].tool_calls | tojson }}"
    (file := folder / "chat_template.jinja").write_text(shown + file.read_text())
    call = {"function": {"name": "weather", "arguments": '{"city": "Bern"}'}}
    messages = [*user("What?"), {"role": "assistant", "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "sun"}]
    model, inputs = mlxq.load(folder), TemplateInputs(TOOLS, {"mood": "glad"})
    prompt = prompt_about(model, messages, open_pictures([str(circle)]), None, False, inputs)
    text = model.tokenizer.decode(prompt.ids)
    assert (
        prompt.opening and "weather glad" in text and '{"city": "Bern"}' in text and "sun" in text
    )
