"""Tests the HTML report in headless Chromium."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from rslossbench.visualization.colors import ERROR_COLOR, get_class_colors

from export_helpers import write_special_character_runs
from figure_helpers import find_overlaps, write_crowded_runs
from helpers import require_executable
from report_helpers import SPECIAL_CHARACTER_NAMES, write_fake_seed_runs

# The box of each line of text, within the visible part of the element that scrolls it.
TEXT_BOXES_SCRIPT = """() => {
  document.querySelectorAll("section > details").forEach((details) => (details.open = true));
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range(), boxes = [];
  for (let node; (node = walker.nextNode()); ) {
    if (!node.data.trim() || !node.parentElement.checkVisibility()) continue;
    range.selectNodeContents(node);
    const clip = node.parentElement.closest(".scroll")?.getBoundingClientRect();
    for (const { left, top, right, bottom } of range.getClientRects()) {
      if (!clip) boxes.push([node.data, left, top, right, bottom]);
      else if (left < clip.right && top < clip.bottom) {
        boxes.push([node.data, left, top, Math.min(right, clip.right), Math.min(bottom, clip.bottom)]);
      }
    }
  }
  return boxes;
}"""


@pytest.fixture(scope="module")
def browser():
    offline_flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_executable("chromium"), args=offline_flags)


@pytest.fixture
def open_report(browser, cli):
    """Return a function that opens the report of ./runs. A script error or a request for another file fails."""
    page, errors = browser.new_page(offline=True), []
    page.on("pageerror", errors.append)
    page.on("request", lambda request: request.url.endswith("index.html") or errors.append(request.url))

    def open_page():
        cli("report")
        page.goto(Path("report/index.html").absolute().as_uri())
        return page

    yield open_page
    page.close()
    assert not errors


def get_visible_methods(page):
    return [text.split(" · ")[-1] for text in page.locator(".ranking .method:visible").all_inner_texts()]


def decode_data_uri(uri):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))).convert("RGB"))


def test_ranking_table_on_user_input_sorts_and_filters(open_report):
    write_fake_seed_runs(loss="best", steps=1000, test=0.9)
    write_fake_seed_runs(loss="close", steps=90, test=0.897)
    write_fake_seed_runs(loss="worst", steps=200, test=0.5, lr=0.125)
    write_fake_seed_runs(model="svm", loss=None, steps=None, test=0.7)
    page = open_report()
    methods_by_rank = get_visible_methods(page)
    assert methods_by_rank[2:] == ["svm", "worst"]
    assert page.locator(".classes .best").count() == 2  # one for each class

    for header, expected in [
        ("Steps", ["best", "worst", "close", "svm"]),
        ("Steps", ["close", "worst", "best", "svm"]),
        ("Method", ["svm", "best", "close", "worst"]),
        ("#", methods_by_rank),
    ]:
        page.locator(".ranking").get_by_role("button", name=header).click()
        assert get_visible_methods(page) == expected

    for query in ("UNET wo", "lr 0.125"):
        page.get_by_role("searchbox").fill(query)
        assert get_visible_methods(page) == ["worst"]
    assert page.locator(".classes tbody tr:visible").count() == 1
    assert page.locator("output").inner_text() == "1 of 4 rows"
    page.get_by_role("searchbox").fill("")
    page.get_by_label("Hide significantly worse rows").check()
    assert get_visible_methods(page) == methods_by_rank[:2]


def test_page_with_special_characters_shows_them_as_text_and_fits_phone_width(open_report):
    write_special_character_runs(dataset=SPECIAL_CHARACTER_NAMES[0])
    page = open_report()
    assert page.locator(".ranking .method").all_text_contents() == SPECIAL_CHARACTER_NAMES
    assert (page.title(), page.locator("img").count()) == ("Leaderboard", 0)
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_figures_of_trained_runs_match_their_results(open_report, run_json):
    best, worst = run_json("--dataset tiny --labels shared --loss ca,ce --steps 30")
    page = open_report()
    heatmap_texts = page.locator(".heatmap").first.locator("td[style]").all_text_contents()
    best_text, worst_text = (f"{result['metrics']['miou']:.3f}" for result in (best, worst))
    assert heatmap_texts == [best_text, f"{worst_text} collapsed literal background"]
    assert (page.locator(".marker").count(), page.locator("svg[role=img] .line").count()) == (2, 4)
    counts = np.array(worst["metrics"]["confusion"])[1]
    percentages = page.locator(".confusion").last.locator("tbody tr").nth(1).locator("td").all_text_contents()
    assert [int(text or 0) for text in percentages] == (100 * counts[:3] / counts.sum()).round().tolist()

    uris = page.locator(".crop").first.locator("img").evaluate_all("images => images.map(image => image.src)")
    image, labels, best_prediction, best_errors, worst_prediction, worst_errors = map(decode_data_uri, uris)
    assert image.shape == labels.shape == (320, 384, 3)
    assert {color for _, color in Image.fromarray(labels).getcolors()} == set(get_class_colors(3, 0))
    for prediction, errors in ((best_prediction, best_errors), (worst_prediction, worst_errors)):
        assert np.array_equal((errors == ERROR_COLOR).all(axis=2), (prediction != labels).any(axis=2))
    assert (worst_errors == ERROR_COLOR).all(axis=2).mean() > 0.1


def test_sorting_keeps_collapsed_row_last(open_report):
    write_fake_seed_runs(loss="ca", test=0.7)
    write_fake_seed_runs(loss="pl", test=0.6)
    for path in write_fake_seed_runs(loss="ce", test=0.9):
        metrics = json.loads((path / "metrics.json").read_text())
        metrics["test"]["confusion"] = [[0, 0, 1200, 0]] * 3  # every pixel is predicted as road
        (path / "metrics.json").write_text(json.dumps(metrics))
    page = open_report()
    page.locator(".ranking th", has_text="mIoU").click()
    methods = page.locator(".ranking .method").all_text_contents()
    assert [method.partition(" · ")[2] for method in methods] == ["ca", "pl", "ce collapsed 3/3"]
    assert (
        page.locator(".ranking tr.collapsed td").nth(2).evaluate("cell => getComputedStyle(cell).fontWeight") == "400"
    )


def test_page_with_crowded_leaderboard_has_no_overlapping_labels(open_report):
    write_crowded_runs()
    page = open_report()
    for width in (1280, 700, 340):
        page.set_viewport_size({"width": width, "height": 700})
        boxes = page.evaluate(TEXT_BOXES_SCRIPT)
        assert {"15", "Training time (s)", "Step"} <= {text for text, *_ in boxes}
        assert find_overlaps(boxes, tolerance=1) == []
        assert [text for text, left, _, right, _ in boxes if left < 0 or right > width] == []
