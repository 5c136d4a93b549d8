"""report.html in a real browser. Without Chromium on the PATH the browser tests are skipped, but not in CI."""

import os
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_debugkit import DebugKit
from tests.helpers import Model, loader, stopped

HOSTILE = "<script>document.title='x'</script><img src=x onerror=\"document.title='x'\">"
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def segmentation_report(**options):
    def step(self, batch):
        logits = self.net(batch[0]).softmax(1)  # </pre><script>document.title='x'</script>
        return F.cross_entropy(logits, batch[1])

    images = torch.randn(256, 3, 4, 4).repeat_interleave(6, 2).repeat_interleave(6, 3)
    masks = images.argmax(1)
    masks[200, 4:12, 4:12] = 255
    train = loader(images, masks, batch_size=4)
    train.dataset.paths = [f"/data/{number}.png" for number in range(256)]
    kit = DebugKit(**options)
    stopped(Model(step, nn.Conv2d(3, 3, 1)), train, kit=kit)
    return kit.report


@pytest.fixture
def browser():
    if BROWSER is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    sync_api = pytest.importorskip("playwright.sync_api")
    with sync_api.sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
        launched = playwright.chromium.launch(executable_path=BROWSER, args=flags)
        yield launched
        launched.close()


def test_samples_are_shown_only_on_request():
    assert "data:image" not in segmentation_report().to_json()
    assert segmentation_report(show_samples=True).to_html().count("<img alt") == 2


@pytest.mark.parametrize(("scheme", "width", "background"), [("light", 1100, 255), ("dark", 360, 17)])
def test_the_page(browser, scheme, width, background):
    report = segmentation_report(show_samples=True)
    report.findings[0].message += HOSTILE
    report.environment[HOSTILE] = HOSTILE
    page = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800})
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.set_content(report.to_html())
    page.screenshot(path="report.png", full_page=True)

    assert page.title() == "DebugKit: run failed, 1 error, 1 warning"
    assert HOSTILE in page.inner_text("header")
    assert page.locator("h2").all_inner_texts()[:4] == ["Findings", "Training", "Waiting for data", "Checked"]
    assert "F.cross_entropy" in page.locator(".fault").first.inner_text()
    assert (page.locator("svg").count(), page.locator("rect.outside").count(), page.locator("script").count()) == (
        3,
        1,
        0,
    )
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [24, 24]
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate("getComputedStyle(document.body).backgroundColor").startswith(f"rgb({background},")
    assert [url for url in requests if not url.startswith("data:")] == []


def test_inline_in_a_notebook(browser):
    page = browser.new_page()
    page.set_content(f"<h1>Notebook</h1>{segmentation_report()._repr_html_()}")
    assert page.frame_locator("iframe").locator("h1").inner_text().startswith("Run failed")
    assert page.evaluate("getComputedStyle(document.body).maxWidth") == "none"
