"""Pictures in messages, through the server and in streams."""

import base64
import itertools
import json
import shutil

from serving import TOOLS, anthropic_client, ask, serving, text_of, user

import mlxq
from mlxq.runtime.messages import TemplateInputs
from mlxq.runtime.prompts import open_pictures, prompt_about
from mlxq.server import service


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


def test_each_picture_stays_in_its_place_in_all_three_apis(folder_of, circle, monkeypatch):
    data = base64.b64encode(circle.read_bytes()).decode()
    url, seen, check = f"data:image/png;base64,{data}", [], service.check_prompt
    monkeypatch.setattr(
        service, "check_prompt", lambda m, p, log: seen.append(p.ids) or check(m, p, log)
    )

    def parts(text_type, picture):
        return [
            {"type": text_type, "text": "Aa"},
            picture,
            {"type": text_type, "text": "Bb"},
            picture,
        ]

    shown = parts("text", {"type": "image_url", "image_url": {"url": url}})
    source = {"type": "base64", "media_type": "image/png", "data": data}
    with serving(folder_of("qwen3_5")) as client:
        ask(client, user(shown), max_tokens=1)
        given = user(parts("input_text", {"type": "input_image", "image_url": url}))
        client.responses.create(model="", input=given, max_output_tokens=1)
        given = user(parts("text", {"type": "image", "source": source}))
        anthropic_client(client).messages.create(model="", messages=given, max_tokens=1)
        ask(client, [*user("Look"), {"role": "tool", "content": shown}], max_tokens=1)
        mark = json.loads((client.model.path / "config.json").read_text())["image_token_id"]
    assert seen[0] == seen[1] == seen[2]
    for ids in seen[2:]:
        runs = [list(run) for _, run in itertools.groupby(ids, lambda token: token == mark)]
        before, between, _ = (client.model.tokenizer.decode(run) for run in runs[::2])
        assert "Aa" in before and "Bb" in between
