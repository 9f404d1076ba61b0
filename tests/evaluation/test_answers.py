"""`eval --answers`, against stock mlx-lm's logits and against models that recite."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model
from scipy.special import log_softmax
from scipy.stats import multinomial
from tiny_checkpoints import EOS
from tiny_runners import reciting_folder

import mlxq
from mlxq.hub.card_stamp import is_as_written
from mlxq.report.accuracy import paired_interval
from mlxq.report.record import Accuracy

# It adds nothing to a question, so a model that recites goes on from the question's last letter.
TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{{ '<|endoftext|>' if m.role == 'assistant' }}"
    "{% endfor %}"
)
QUICK = ("--windows", 1, "--length", 8)


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def ask(cli, source, file, *models):
    result = cli("eval", *models, "--source", source, "--answers", file, "--json", *QUICK)
    assert result.status == 0, result.err
    return [each["answers"] for each in json.loads(result.out)["results"]]


@pytest.fixture(scope="module")
def reciters(tmp_path_factory):
    """A source, and a model that has swapped two of its letters."""
    root = tmp_path_factory.mktemp("reciters")
    folders = [
        reciting_folder(root / name, [*text, EOS])
        for name, text in (("source", b"abcdefg"), ("model", b"abdcefg"))
    ]
    for folder in folders:
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folders


def test_an_answer_is_right_if_generate_gives_it(cli, reciters, tmp_path):
    pairs = [
        ("a", "bcdefg"),
        ("?d", "cefg"),
        ("e", "fg"),
        ("Well, e", "f"),
        ("f", "gh"),
        ("b", "x"),
    ]
    file = write(tmp_path / "q.jsonl", [{"question": q, "answer": a} for q, a in pairs])
    right = [
        sum(mlxq.generate(loaded, q, max_tokens=9) == a for q, a in pairs)
        for loaded in map(mlxq.load, reciters)
    ]
    (found,) = ask(cli, reciters[0], file, reciters[1])
    assert [found["source_correct"], found["correct"]] == right == [2, 2]
    assert (found["items"], found["lost"], found["gained"]) == (6, 1, 1)
    assert [(c["outcome"], c["question"], c["source"], c["model"]) for c in found["changed"]] == [
        ("lost", "a", "bcdefg", "bdcefg"),
        ("gained", "?d", "efg", "cefg"),
    ]
    shown = cli("eval", reciters[1], "--source", reciters[0], "--answers", file, *QUICK).out
    assert "  lost      a\n    source  bcdefg\n    model   bdcefg\n" in shown


def test_any_of_several_answers_counts(reciters, tmp_path):
    file = write(tmp_path / "q.jsonl", [{"question": "e", "answers": ["no", "fg"]}])
    (result,) = mlxq.evaluate(reciters[1], reciters[0], answers=file, windows=1)["results"]
    assert result["answers"]["correct"] == 1


def test_without_a_template_an_answer_must_end_a_word(cli, tmp_path):
    source = reciting_folder(tmp_path / "source", [*b"? 42.", EOS])
    file = write(tmp_path / "q.jsonl", [{"prompt": "Q?", "completion": a} for a in (" 42", 4)])
    assert ask(cli, source, file, source)[0]["correct"] == 1


def test_questions_alone_show_where_the_texts_part(cli, reciters, tmp_path):
    (file := tmp_path / "q.txt").write_text("Say a\n\nSay e\n")
    same, other = ask(cli, reciters[0], file, *reciters)
    assert (same["changed"], other["items"], other["with_answers"]) == ([], 2, 0)
    assert [(c["question"], c["source"], c["model"]) for c in other["changed"]] == [
        ("Say a", "bcdefg", "bdcefg")
    ]


def stock_picks(folder, tasks):
    """Each task's likeliest continuation by its length, from a whole pass for each."""
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)

    def score(prompt, text):
        ids = list(f"{prompt} {text}".encode())
        logs = log_softmax(np.array(model(mx.array([ids[:-1]]))[0]), axis=-1)
        return logs[np.arange(len(ids) - 1), ids[1:]][len(prompt) - 1 :].sum() / len(text)

    return np.array([np.argmax([score(prompt, t) for t in texts]) for prompt, texts in tasks])


def test_multiple_choice_picks_what_stock_mlx_lm_s_logits_do(cli, source, tmp_path):
    model = mlxq.convert(source, tmp_path / "model", method="rtn", bits=2)
    rng, records, tasks = np.random.default_rng(0), [], []
    for size in range(1, 9):
        asked, *texts = ("".join(rng.choice(list("abcdefgh"), n)) for n in (3 * size, 2, 3, 4))
        records += [
            {"question": asked, "choices": texts, "answer": 1},
            {"question": asked, "choices": {"text": texts, "label": [*"123"]}, "answerKey": "2"},
            {"ctx": asked, "activity_label": "Act", "endings": texts, "label": "1"},
        ]
        tasks += [
            ("{}\nA. {}\nB. {}\nC. {}\nAnswer:".format(asked, *texts), "ABC"),
            (f"Question: {asked}\nAnswer:", texts),
            (f"Act: {asked}", texts),
        ]
    before, after = stock_picks(source, tasks), stock_picks(model, tasks)
    (found,) = ask(cli, source, write(tmp_path / "q.jsonl", records), model)
    assert (found["source_correct"], found["correct"]) == (sum(before == 1), sum(after == 1))
    assert found["lost"] == sum((before == 1) & (after != 1))
    changed = sorted(int(change["where"].split()[1]) - 1 for change in found["changed"])
    assert changed == np.flatnonzero(before != after).tolist() != []


@pytest.mark.parametrize(
    ("items", "lost", "gained"), [(16, 0.3, 0), (50, 0.02, 0.01), (99, 0.1, 0.1)]
)
def test_the_interval_holds_the_true_change_95_times_in_100(items, lost, gained):
    def holds(b, c):
        counts = Accuracy(
            items=items, with_answers=items, correct=c, source_correct=b, lost=b, gained=c,
            different=b + c,
        )  # fmt: skip
        low, high = paired_interval(counts)
        return low <= gained - lost <= high

    cases = [(b, c, items - b - c) for b in range(items + 1) for c in range(items + 1 - b)]
    chances = multinomial.pmf(cases, items, [lost, gained, 1 - lost - gained])
    assert (
        0.93 < sum(p for p, case in zip(chances, cases, strict=True) if holds(*case[:2])) < 0.9999
    )


def test_saved_counts_reach_the_report_page_and_card_without_the_questions(
    cli, source, ours, theirs, tmp_path
):
    folder = shutil.copytree(ours, tmp_path / "model")
    asked = [{"question": "Zorbia?", "choices": ["Flinth", "Quay"], "answer": n} for n in (0, 1)]
    flags = ("--source", source, "--answers", write(tmp_path / "secret.jsonl", asked), *QUICK)
    for _ in range(2):
        assert cli("eval", folder, *flags, "--save").status == 0
    cli("report", folder, "--html", page := tmp_path / "page.html")
    card = (folder / "README.md").read_text()
    assert is_as_written(card)
    assert card.count("| This model | 1 of 2 (50.0%) |") == 1
    shown = [
        cli("report", folder).out,
        page.read_text(),
        cli("eval", ours, *flags, "--markdown").out,
    ]
    assert all("1 of 2 (50.0%)" in text for text in shown)
    for text in (card, *shown, (folder / "mlxq-report.json").read_text()):
        assert not any(word in text for word in ("Zorbia", "Flinth", "secret.jsonl"))
    assert "--save needs a folder" in cli("eval", theirs, *flags, "--save").err
    assert "not made from" in cli("eval", folder, *flags, "--source", theirs, "--save").err


def test_a_question_past_the_context_is_left_out_with_a_warning(cli, reciters, tmp_path):
    asked = [{"question": "e", "answer": "fg"}, {"question": "e" * 300, "answer": "fg"}]
    flags = ("--source", reciters[0], "--answers", write(tmp_path / "q.jsonl", asked), *QUICK)
    result = cli("eval", reciters[1], *flags)
    assert "over 256 tokens: 1 of 2 questions, the first in line 2" in result.err
    assert "1 of 1 (100.0%)" in result.out
