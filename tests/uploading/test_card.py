import dataclasses
import re
import shlex
from html.parser import HTMLParser
from itertools import permutations
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import mlxq
from mlxq.hub.card_stamp import REPO_PLACEHOLDER
from mlxq.report.card import edited_card, model_card
from mlxq.report.card_edits import with_new_figures, without_figures
from mlxq.report.record import CacheSize, Calibration, Quality, Report, SourceRecord, read_report
from mlxq.tensors.checkpoint import Origin

COMMIT = "ab" * 20
REPORT = Report(
    source=SourceRecord(name="them/tiny"),
    command="mlxq convert them/tiny --method gptq",
    method="gptq",
    bits=4,
    group_size=64,
    dtype="bfloat16",
    calibration=Calibration(file=None, tokens=16384),
    parameters=8_000_000,
    bytes_before=16_000_000,
    bytes_after=4_500_000,
    quality=Quality(kl=0.0712, kl_standard_error=0.002, top1=0.875, tokens=2048),
    layers=read_report(Path(__file__).parents[1] / "format_v1").layers[:3],
)
ORIGIN = Origin("them/tiny", (), "them/tiny", COMMIT)
CONFIG = {"model_type": "llama"}


class Rendered(HTMLParser):
    """A card's body as a reader sees it."""

    def __init__(self, card):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(MarkdownIt("commonmark").enable("table").render(ModelCard(card).text))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def front_matter(report=REPORT, **origin):
    card = model_card(report, dataclasses.replace(ORIGIN, **origin), CONFIG)
    return ModelCard(card).data.to_dict()


def test_the_front_matter_names_the_base_and_carries_its_licence_and_language():
    carried = {"license": "other", "license_name": "tiny-1.0", "license_link": "LICENSE"}
    source = carried | {"language": ["en", False], "base_model": "them/older", "tags": ["x"]}
    assert front_matter(card_data=source) == carried | {
        "library_name": "mlx",
        "pipeline_tag": "text-generation",
        "tags": ["mlx", "mlxq", "4-bit"],
        "base_model": "them/tiny",
        "base_model_relation": "quantized",
        "base_model_revision": COMMIT,
        "language": ["en", "no"],
    }


def test_a_local_source_is_no_base_model_and_odd_metadata_is_dropped():
    odd = {"license": {"a": 1}, "license_link": "/home/me/LICENSE", "language": ["<b>", 3]}
    matter = front_matter(name="tiny", hub_id=None, revision=None, card_data=odd)
    assert set(matter) == {"library_name", "pipeline_tag", "tags"}


def test_the_body_has_the_size_the_quality_the_command_and_how_to_run():
    text = Rendered(model_card(REPORT, ORIGIN, CONFIG)).text
    facts = ("4.5 MB", "4.50", "0.0712 ± 0.0020", "87.5%", "2,048", "16,384", "gptq, 4 bits")
    for fact in (*facts, REPORT.command, "mlxq generate", "mlx_lm.generate --model"):
        assert fact in text
    assert "--trust-remote-code" not in text
    assert "--trust-remote-code" in model_card(REPORT, ORIGIN, CONFIG | {"model_file": "olmo.py"})


def test_it_leads_with_the_loss_beside_plain_rounding_s_and_says_what_it_needs():
    def card(plain_kl):
        quality = dataclasses.replace(REPORT.quality, plain_kl=plain_kl, plain_top1=0.7)
        cache = CacheSize(tokens=8192, bytes=1_000_000)
        report = dataclasses.replace(REPORT, quality=quality, cache=cache, context_length=32768)
        return Rendered(model_card(report, ORIGIN, CONFIG)).text

    text = card(0.356)
    assert (
        text.index("It loses 80% less than plain rounding")
        < text.index("0.3560")
        < text.index("Good.")
    )
    assert "About 5.5 MB for the weights and 8,192 tokens" in text
    assert "32,768 tokens" in text
    assert "It loses 42% more than plain rounding" in card(0.05)


def test_the_title_has_the_true_bits(source, converted, tmp_path):
    mixed = mlxq.convert(source, tmp_path / "out", method="rtn", layers={"*_proj": 3, "head": 8})
    for folder, title in ((converted, "4-bit MLX ({} bits per weight)"), (mixed, "MLX at {} bits")):
        card = ModelCard.load(folder / "README.md")
        assert f"# tiny, {title.format(f'{read_report(folder).bits_per_weight:.2f}')}" in card.text
        assert ("mixed-precision" in card.data.tags) == (folder == mixed)


@pytest.mark.parametrize("config", [CONFIG, {"model_type": "ours alone"}])
def test_the_python_example_runs(converted, config, capsys):
    example = model_card(REPORT, ORIGIN, config).partition("```python")[2].partition("```")[0]
    exec(example.replace(REPO_PLACEHOLDER, str(converted)).replace('"Hello"', '"a"'))
    assert capsys.readouterr().out.startswith("bcdef")


def test_nothing_is_claimed_that_was_not_done():
    assert "Not measured" in model_card(dataclasses.replace(REPORT, quality=None), ORIGIN, CONFIG)
    plain = dataclasses.replace(REPORT, bits=None, method=None, quality=None)
    assert "base_model_relation" not in front_matter(plain)


@pytest.mark.parametrize(
    "name", ["<script>", "=1+1", "a|b", "[a](b)", "![a](b)", "_a_ *b*", "```", "&lt;", "a\n# b"]
)
def test_a_name_stays_text(name):
    def card(name):
        command = shlex.join(["mlxq", "convert", "x", "--layer", name])
        calibration = Calibration(file=name, tokens=1)
        report = dataclasses.replace(REPORT, command=command, calibration=calibration)
        return model_card(report, Origin(name, ()), CONFIG)

    odd, plain = Rendered(card(name)), Rendered(card("plain"))
    assert [tag for tag in odd.tags if tag != "code"] == [t for t in plain.tags if t != "code"]
    assert odd.text.count(name.replace("\n", " ")) == plain.text.count("plain") == 3


def test_no_local_path_is_in_what_convert_writes(cli, source, tmp_path):
    text, out = tmp_path / "mine.txt", tmp_path / "out"
    text.write_text("Some words of my own. " * 20)
    flags = ("--calibration", text, "--calibration-tokens", 256, "--tokenizer", source)
    assert cli("convert", source, "-o", out, *flags).status == 0
    assert "--calibration CALIBRATION" in (out / "README.md").read_text()
    for path in out.iterdir():
        assert str(tmp_path.parent).encode() not in path.read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_saving_a_card_is_no_edit_but_changing_a_word_is(tmp_path, encoding, newline):
    path, card = tmp_path / "README.md", model_card(REPORT, ORIGIN, CONFIG)
    path.write_text(card + "\n", encoding, newline=newline)
    assert edited_card(tmp_path) is None
    for edited in (
        card + "More.",
        card.replace("Hello", "Hi"),
        "My own.",
        "---\nlicense: mit\n---",
    ):
        path.write_text(edited, encoding, newline=newline)
        assert edited_card(tmp_path) == edited


def test_a_missing_card_or_mlx_lms_bare_one_is_no_edit(tmp_path):
    assert edited_card(tmp_path) is None
    bare = (
        "---\nlanguage: en\nlibrary_name: mlx\npipeline_tag: text-generation\ntags:\n- mlx\n---\n"
    )
    (tmp_path / "README.md").write_text(bare)
    assert edited_card(tmp_path) is None


def test_converting_again_renews_the_card_unless_it_was_edited(cli, source, model):
    again = ("convert", source, "-o", model, "--method", "rtn", "--force", "--bits")
    assert cli(*again, 8).status == 0
    card = (model / "README.md").read_text()
    assert "8-bit" in card
    assert str(source.parent) not in card
    (model / "README.md").write_text(card + "Mine.\n")
    assert cli(*again, 6).status == 0
    card = (model / "README.md").read_text()
    assert card.endswith("Mine.\n")
    assert ("6-bit MLX" in card, "8-bit" in card, "--bits 8" in card) == (True, False, False)


SCORED = dataclasses.replace(
    REPORT,
    quality=dataclasses.replace(REPORT.quality, plain_kl=0.3, plain_top1=0.7),
    cache=CacheSize(tokens=8192, bytes=1_000_000),
    context_length=4096,
)
UNSCORED = dataclasses.replace(
    REPORT, quality=None, calibration=None, bytes_after=9_000_000, command="mlxq convert them/new"
)
MIXED = dataclasses.replace(
    SCORED,
    quality=dataclasses.replace(SCORED.quality, plain_bytes=5_800_000),
    read_ratio=1.06,
    stock_caveat="Stock mlx-lm is right up to 1,024 tokens.",
    cache_sizes=(SCORED.cache,),
)


@pytest.mark.parametrize(("old", "new"), [*permutations((SCORED, UNSCORED, MIXED), 2)])
def test_an_edited_card_has_every_new_figure_and_no_old_one(old, new):
    def edit(card):
        card = card.replace("- mlxq\n", "- mlxq\n- cats\n").replace("tags:", "author: Zoe\ntags:")
        card = card.replace("limits apply.", "limits apply. I like it.")
        card = card.replace("## Run it", "## Run it\n\nOn a Mac.")
        return re.sub(r"(\| Method .*)", r"\1\n| Mood | Fine |", card)

    def lines(card):
        return sorted(line for line in card.splitlines() if line and "<!--" not in line)

    other = Origin("them/new", (), "them/new", "cd" * 20, {"license": "mit"})
    before = model_card(old, ORIGIN, CONFIG, {"a-4bit": old, "a-8bit": REPORT})
    after = model_card(new, other, CONFIG)
    assert lines(with_new_figures(edit(before), after)) == lines(edit(after))


def test_a_card_of_changed_weights_claims_no_loss():
    card = without_figures(model_card(MIXED, ORIGIN, CONFIG))
    assert not re.search(r"loses|rounding|KL|\|", card)


def test_a_title_or_a_whole_card_of_the_users_own_stays():
    old, new = (model_card(report, ORIGIN, CONFIG) for report in (SCORED, UNSCORED))
    assert "# Whiskers, 4-bit MLX (9.00 " in with_new_figures(
        old.replace("# tiny", "# Whiskers"), new
    )
    own = with_new_figures("# Mine\n\nAll of it.\n", new)
    assert ModelCard(own).text.startswith("# Mine\n\nAll of it.\n")
    assert "9.0 MB" in own
