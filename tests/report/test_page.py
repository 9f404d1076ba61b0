"""The page, in Chromium."""

import json
import os
import shlex
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from mlxq.cli.app import run
from mlxq.report.record import read_report

HOSTILE = [
    "<script>window.ran=1</script>",
    '</script>"><img src=x onerror="window.ran=1">',
    '<a href="page.html">=1+1</a>',
    "<!--<script>%{x}",
]
NAMED = "all => all.map(each => each.dataset.layer)"


@pytest.fixture(scope="module")
def browser():
    """The system's Chromium, else Playwright's own, else Chrome, as a Mac may have."""
    with sync_playwright() as playwright:
        chrome = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"
        places = ("chromium", playwright.chromium.executable_path, chrome)
        if (found := next(filter(None, map(shutil.which, places)), None)) is None:
            assert "CI" not in os.environ, "no Chromium is installed"
            pytest.skip("`playwright install chromium` gets a browser")
        yield playwright.chromium.launch(executable_path=found)


@contextmanager
def opener(browser, file):
    """Opens a model's page offline. A script's error, or a request for anything, fails the test."""
    faults, pages = [], []

    def open_page(*arguments, width=1280, **options):
        assert run(["report", *map(str, arguments), "--html", str(file)]) == 0
        is_phone = width < 500
        options.update(viewport={"width": width, "height": 800}, has_touch=is_phone)
        page = browser.new_context(offline=True, **options).new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.on("request", lambda ask: ask.url == file.as_uri() or faults.append(ask.url))
        page.goto(file.as_uri())
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.context.close()
    assert [fault for fault in faults if not str(fault).startswith("data:")] == []


@pytest.fixture
def show(browser, tmp_path):
    with opener(browser, tmp_path / "page.html") as open_page:
        yield open_page


@pytest.fixture(scope="module", params=[390, 1280])
def page(browser, mixture, request):
    """The mixture's page, on a phone and on a desktop."""
    with opener(browser, mixture.with_name("page.html")) as open_page:
        yield open_page(mixture, width=request.param)


def boxes(page, selector):
    script = "all => all.map(each => each.getBoundingClientRect().toJSON())"
    return page.locator(selector).evaluate_all(script)


def fits_across(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def layers_of(folder):
    return {layer.name: layer for layer in read_report(folder).layers}


def names(page):
    return page.locator("#layers tbody tr:visible td:first-child").all_inner_texts()


def background(page):
    return page.evaluate("getComputedStyle(document.body).backgroundColor")


def test_the_charts_are_drawn_and_the_controls_work(show, source, ours):
    page = show(ours, "--source", source, color_scheme="dark")
    assert page.inner_text("#verdict h2") == "Nearly lossless"
    assert page.locator("#heat-map button").count() == 15
    assert page.locator("#depth .scatterlayer .point").count() == 14
    assert page.locator(".histogram .bars").count() == 4

    dark = background(page)
    page.click("#theme")
    assert (dark, background(page)) == ("rgb(16, 19, 23)", "rgb(245, 245, 242)")

    assert "%" not in page.text_content("#depth .yaxislayer-above")
    page.click("#measures >> text=weight error")
    assert "%" in page.text_content("#depth .yaxislayer-above")

    page.click("th >> text=max")
    largest = [float(text) for text in page.locator("#layers td:nth-child(6)").all_inner_texts()]
    assert largest == sorted(largest, reverse=True)
    page.click("#layers th >> text=layer")
    assert names(page) == sorted(names(page))
    page.fill("#filter", "DOWN")
    assert names(page) == ["model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"]


def test_names_stay_text(show, edited):
    def rename(report):
        report["source"].update(name=HOSTILE[0], revision=HOSTILE[1])
        report.update(command=HOSTILE[1], method=HOSTILE[2], dtype=HOSTILE[3])
        report["quality"]["kl"] = 2
        for layer, name in zip(report["layers"], HOSTILE, strict=False):
            layer.update(name=name, method=name, output_error=0.9)

    page = show(edited(rename), bypass_csp=True)  # the escaping must hold by itself
    assert page.inner_text("#origin").startswith(f"From {HOSTILE[0]} ·")
    assert set(HOSTILE) <= set(names(page))
    assert set(HOSTILE) <= set(page.locator("#heat-map button").evaluate_all(NAMED))
    page.locator("#heat-map button").last.click()
    assert page.locator("body img, body a").count() == 0
    assert page.evaluate("window.ran") is None


def test_a_mixture_s_parts_are_named_with_their_kl_bytes_and_bits(page, mixture):
    rows = {row.split("\n")[0]: row for row in page.locator("#roles tbody tr").all_inner_texts()}
    assert set(rows) == {"Experts", "Attention", "Routers", "Embedding and head"}
    layers = layers_of(mixture)
    experts = [layer for name, layer in layers.items() if "switch_mlp" in name]
    share = sum(layer.kl for layer in experts) / sum(layer.kl for layer in layers.values())
    size = sum(layer.bytes for layer in experts)
    assert all(t in rows["Experts"] for t in (f"{share:.1%}", f"{size / 1e6:.1f} MB", "3 to 5"))
    assert "odds for each next token" in page.inner_text("#meaning")
    assert page.inner_text("#roles > p").endswith("model.embed_tokens, the embedding.")
    assert fits_across(page)


def test_the_heat_map_draws_every_layer_with_its_bits(page, mixture):
    cells = page.locator("#heat-map button")
    shown = dict(zip(cells.evaluate_all(NAMED), cells.all_inner_texts(), strict=True))
    assert shown == {name: str(layer.bits) for name, layer in layers_of(mixture).items()}
    width = page.viewport_size["width"]
    assert all(b["width"] >= 12 and b["right"] <= width for b in boxes(page, "#heat-map button"))
    assert all(box["width"] > 0.75 * width for box in boxes(page, "#heat-map .cells"))


def test_each_name_stays_beside_its_kl_which_is_never_zero(page, mixture):
    (frame,) = boxes(page, "#layers .scroll")
    assert page.inner_text("#layers th:nth-child(2)") == "KL"
    assert all(box["right"] <= frame["right"] for box in boxes(page, "#layers td:nth-child(2)"))
    shown = map(float, page.locator("#layers td:nth-child(2)").all_inner_texts())
    expected = {name: layer.kl for name, layer in layers_of(mixture).items()}
    assert dict(zip(names(page), shown, strict=True)) == pytest.approx(expected, rel=0.05)
    page.evaluate("document.querySelector('#layers .scroll').scrollLeft = 9999")
    assert boxes(page, "#layers td:first-child")[0]["left"] == pytest.approx(frame["left"])
    page.evaluate("document.querySelector('#layers .scroll').scrollLeft = 0")


@pytest.mark.parametrize("chart", ["#heat-map", "#depth", "#weights .histogram"])
@pytest.mark.parametrize("page", [390], indirect=True)
def test_a_swipe_on_a_chart_scrolls_the_page(page, chart):
    page.locator(chart).first.evaluate("chart => chart.scrollIntoView({block: 'center'})")
    before, session = page.evaluate("scrollY"), page.context.new_cdp_session(page)
    for kind, y in [("Start", 380), *(("Move", y) for y in range(400, 520, 20)), ("Cancel", None)]:
        points = [{"x": 220, "y": y}] if y else []
        session.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    page.wait_for_function(f"() => scrollY < {before} - 50", timeout=20_000)


def test_the_filter_takes_spaces_and_globs_and_says_when_nothing_matches(page):
    counts = {
        "router ": 24,
        "model.layers.*.self_attn.v_proj": 24,
        "--layer 'model.layers.*.block_sparse_moe.switch_mlp.down_proj=6'": 24,
        "head=5": 1,
        "Experts": 72,
        "gate(": 0,
    }
    for typed, count in counts.items():
        page.fill("#filter", typed)
        assert len(names(page)) == count
        said = f"{count} of 193 layers." if count else f"No layer matches “{typed}”."
        assert page.inner_text("#found") == said
    page.fill("#filter", "")


def test_a_click_on_a_blamed_layer_shows_its_kl_and_size(page, mixture):
    blamed = page.locator(".worst button").nth(1)
    layer = layers_of(mixture)[blamed.inner_text()]
    blamed.click()
    role, kl, size, bits = page.locator("dialog dd:visible").all_inner_texts()
    assert float(kl.split(",")[0]) == pytest.approx(layer.kl, rel=0.05)
    assert size.startswith(f"{layer.bytes / 1e6:.1f} MB")
    assert (role, bits) == ("Experts", f"{layer.bits}, in groups of 64")
    page.click("#close")
    assert not page.is_visible("dialog")


def test_the_commands_for_a_local_source_run_as_pasted(show, cli, source, tmp_path, monkeypatch):
    local = shutil.copytree(source, tmp_path / "my models" / "tuned")
    cli("convert", local, "-o", folder := local.with_name("rounded"), "--method=rtn", "--bits=2")
    monkeypatch.chdir(tmp_path)
    page = show(folder, width=390)
    assert page.inner_text("#verdict h2") == "Not measured"
    assert fits_across(page)
    measure = shlex.split(page.inner_text("#verdict code"))
    report = json.loads(cli(*measure[1:], "--json").out)
    report["quality"].update(kl=1, plain_kl=1)
    (folder / "mlxq-report.json").write_text(json.dumps(report))
    page = show(folder)
    advice = shlex.split(page.locator("#advice code").first.inner_text())
    assert cli(*advice[1:], "--dry-run").status == 0
    assert tmp_path.name not in page.content()


@pytest.mark.parametrize("width", [1280, 390])
def test_models_of_one_size_are_compared_by_name_method_and_error(show, mixture, tmp_path, width):
    report = json.loads((mixture / "mlxq-report.json").read_text())
    report.update(method="imatrix", bytes_after=report["bytes_after"] + 1)
    report["quality"].update(kl=0.25, kl_standard_error=0.02)
    (other := tmp_path / "other").mkdir()
    (other / "mlxq-report.json").write_text(json.dumps(report))
    page = show(mixture, other, width=width)
    assert page.locator("#trade-off").count() == 0
    said = " ".join(page.locator("#ranking li").last.inner_text().split())
    assert said == f"other · imatrix · {report['bytes_after'] / 1e6:.1f} MB KL 0.2500 ± 0.0200"
    bar, error = (boxes(page, f"#ranking {part}")[1] for part in (".own", ".error"))
    assert error["width"] / bar["width"] == pytest.approx(0.04 / 0.25, rel=0.05)
    assert fits_across(page)


def test_models_of_several_sizes_are_plotted_and_each_can_be_opened(show, ours, theirs, source):
    page = show(ours, theirs, "--source", source, width=390)
    assert page.inner_text("h1") == "ours, theirs"
    assert page.locator("#trade-off .textpoint").all_text_contents() == ["ours", "theirs"]
    assert page.locator("#trade-off .yerror").count() == 2
    sizes = page.locator("#comparison td:nth-child(2)").all_inner_texts()
    assert set(page.locator("#trade-off .xtick").all_text_contents()) == set(sizes)
    assert page.locator("#kinds li").count() == 6
    assert "less" in page.inner_text("#baseline .large")
    page.click("[data-model] >> text=theirs")
    assert "3 bits" in page.inner_text("#origin")
    assert page.inner_text("#baseline .large") == "Loses about as much"
    assert fits_across(page)
