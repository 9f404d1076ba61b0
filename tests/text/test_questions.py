import json

import pytest

from mlxq.errors import MlxqError
from mlxq.text.questions import read_questions

MMLU = "What is 2, twice?\nA. three\nB. four\nC. five\nD. six\nAnswer:"
ARC = "Question: What is 2, twice?\nAnswer:"
ASKED, CHOICES = "What is 2, twice?", ["three", "four", "five", "six"]
ROW = '"What is 2, twice?",three,four,five,six,B'


@pytest.fixture
def read(tmp_path, listener):
    def questions(name, content):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / name).write_bytes(text.encode())
        return read_questions(tmp_path / name, listener)

    return questions


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("hub.jsonl", [{"question": ASKED, "choices": CHOICES, "answer": 1}]),
        ("pro.jsonl", [{"Question": ASKED, "options": CHOICES, "Answer": "b"}]),
        ("by_text.json", json.dumps([{"question": ASKED, "choices": CHOICES, "answer": "four"}])),
        ("headless.csv", f"{ROW}\n"),
        ("excel.csv", f"\ufeffQuestion,A,B,C,D,Answer\r\n{ROW}\r\n,,,,,\r\n"),
        (
            "titled.CSV",
            f"Quiz\nquestion;a;b;c;d;e;answer\n{ASKED};three;four;five;six;; (B)\n",
        ),
        ("tabs.txt", f"question\tchoices\tlabel\n{ASKED}\t{CHOICES}\t1.0\n"),
        ("numpy.csv", f"question,choices,answer\n\"{ASKED}\",['three' 'four' 'five' 'six'],1\n"),
    ],
)
def test_mmlu_reads_the_same_however_it_is_saved(read, name, content):
    (question,) = read(name, content)
    assert (question.prompt, question.by_label, question.right) == (MMLU, True, 1)


def test_arc_s_two_layouts_keep_their_own_labels(read):
    labelled = [{"text": text, "label": label} for text, label in zip(CHOICES, "ABCD", strict=True)]
    records = [
        {"question": {"stem": ASKED, "choices": labelled}, "answerKey": "B"},
        {"question": ASKED, "choices": {"text": CHOICES, "label": [*"1234"]}, "answerKey": "2"},
    ]
    found = [(q.prompt, q.choices, q.right) for q in read("arc", records)]
    assert found == [(ARC, (*CHOICES,), 1)] * 2


def test_hellaswag_loses_its_marks_and_may_have_no_label(read):
    record = {"activity_label": "Tea", "ctx_a": "[header] Boil [title] Pour.", "ctx_b": "he"}
    record |= {"ctx": "Boil", "endings": ["[step] waits", "sips"]}
    first, second = read("a.jsonl", [record | {"label": "1"}, record | {"label": ""}])
    assert (first.prompt, first.right, second.right) == ("Tea: Boil. Pour. He", 1, None)


def test_the_whole_file_shows_whether_a_number_is_a_choice_or_its_index(read):
    rows = "question,A,B,C,answer\nOne and one?,1,2,3,2\n"
    assert [q.right for q in read("a.csv", rows + "Four and four?,7,8,9,8\n")] == [1, 1]
    assert [q.right for q in read("a.csv", rows + "Four and four?,7,8,9,1\n")] == [2, 1]
    with pytest.raises(MlxqError, match=r"line 2 .* Give the answers as letters"):
        read("a.csv", rows)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", [{"prompt": "Why?", "completion": " 42 "}]),
        ("a.jsonl", [{"instruction": "Why?", "input": "", "output": 42, "text": "Why? 42"}]),
        (
            "a.jsonl",
            [[{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "42"}]],
        ),
        ("a.jsonl", [{"input": [{"role": "user", "content": "Why?"}], "ideal": "42"}]),
        ("a.json", json.dumps({"examples": [{"input": "Why?", "target": "42"}]}, indent=1)),
        ("a.csv", "\ufeffID, Question , Answer\r\n7,Why? ,42\r\n"),
    ],
)
def test_a_written_answer_reads_the_same_in_each_layout(read, name, content):
    (question,) = read(name, content)
    assert [(m["role"], m["content"]) for m in question.chat.messages] == [("user", "Why?")]
    assert [answer["content"] for answer in question.answers] == ["42"]


def test_answers_under_an_unknown_key_are_not_dropped_in_silence(read, listener):
    assert read("a.csv", "question\nWhy?\n")[0].answers == ()
    assert listener.warnings == []
    read("a.csv", "question,truth\nWhy?,42\n")
    assert "'truth'" in listener.warnings[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([], "holds no questions"),
        ([{"title": "a"}], "line 1 of .* It has 'title'"),
        ([{"question": " ", "answer": "a"}], "must have"),
        ([{"messages": [{"role": "assistant", "content": "a"}]}], "has no question"),
        ([{"question": "a", "answer": "b", "image": "c.png"}], "has a picture"),
        ([{"question": "a", "choices": ["b"], "answer": 0}], "2 to 26 texts"),
        ([{"question": "a", "choices": ["b", "c"], "answer": 2}], "names none of its 2"),
        ([{"question": "a", "A": "b", "B": "c", "D": "e", "answer": "A"}], "none of them empty"),
        ([{"choices": ["b", "c"], "answer": 0}], 'no "question"'),
    ],
)
def test_a_bad_question_is_refused_with_its_place(read, content, cause):
    with pytest.raises(MlxqError, match=cause):
        read("a.jsonl", content)
