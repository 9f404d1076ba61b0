"""The page, in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

HOSTILE = [
    "<script>window.ran=1</script>",
    '</script>"><img src=x onerror="window.ran=1">',
    '<a href="page.html">=1+1</a>',
    "<!--<script>%{x}",
]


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


@pytest.fixture
def show(browser, cli, tmp_path):
    """Opens a model's page offline. A script's error, or a request for anything, fails the test."""
    faults = []

    def open_page(*arguments, **options):
        file = tmp_path / "page.html"
        assert cli("report", *arguments, "--html", file).status == 0
        page = browser.new_context(offline=True, **options).new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.on("request", lambda ask: ask.url == file.as_uri() or faults.append(ask.url))
        page.goto(file.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert [fault for fault in faults if not str(fault).startswith("data:")] == []


def names(page):
    return page.locator("tbody tr:visible td:first-child").all_inner_texts()


def background(page):
    return page.evaluate("getComputedStyle(document.body).backgroundColor")


def test_the_charts_are_drawn_and_the_controls_work(show, source, ours):
    page = show(ours, "--source", source, color_scheme="dark")
    assert page.inner_text("#verdict h2") == "Nearly lossless"
    assert page.locator("#heat-map .hm image").count() == 8
    assert page.locator("#depth .scatterlayer .point").count() == 14
    assert page.locator("#bytes .bars .point").count() >= 17
    assert page.locator(".histogram .bars").count() == 4

    dark = background(page)
    page.click("#theme")
    assert (dark, background(page)) == ("rgb(16, 19, 23)", "rgb(245, 245, 242)")

    assert "%" not in page.text_content("#depth .yaxislayer-above")
    page.click("#measures >> text=weight error")
    assert "%" in page.text_content("#depth .yaxislayer-above")

    page.click("th >> text=max")
    largest = [float(text) for text in page.locator("td:nth-child(8)").all_inner_texts()]
    assert largest == sorted(largest, reverse=True)
    page.click("th >> text=layer")
    assert names(page) == sorted(names(page))
    page.fill("#filter", "DOWN")
    assert names(page) == ["model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"]
    page.click("tbody >> text=model.layers.1.mlp.down_proj")
    assert page.locator("select").first.input_value() == "model.layers.1.mlp.down_proj"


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
    assert set(HOSTILE) <= set(page.locator("#heat-map .ytick").all_text_contents())
    assert page.locator("body img, body a").count() == 0
    assert page.evaluate("window.ran") is None


def test_an_unmeasured_model_says_so_and_fits_a_phone(show, cli, source, tmp_path):
    cli("convert", source, "-o", tmp_path / "rounded", "--method", "rtn")
    page = show(tmp_path / "rounded", viewport={"width": 390, "height": 800})
    assert page.inner_text("#verdict h2") == "Not measured"
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.parametrize("width", [1280, 390])
def test_several_folders_are_compared_and_each_can_be_opened(show, ours, theirs, source, width):
    page = show(ours, theirs, "--source", source, viewport={"width": width, "height": 800})
    assert page.inner_text("h1") == "ours, theirs"
    assert page.locator("#trade-off .scatterlayer .point").count() == 4
    assert page.locator("#kinds li").count() == 6
    assert "less" in page.inner_text("#baseline .large")
    page.click("[data-model] >> text=theirs")
    assert "3 bits" in page.inner_text("#origin")
    assert page.inner_text("#baseline .large") == "Loses about as much"
    assert page.locator("#heat-map .hm image").count() == 8
    assert page.evaluate("document.documentElement.scrollWidth") <= width
