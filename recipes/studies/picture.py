"""Draw the README's picture, docs/reading.png. It needs chromium on the path."""

import shutil

from playwright.sync_api import sync_playwright
from study import ROOT

import babel_lens as bl

lens = bl.BabelLens.from_pretrained(bl.load_model("gpt2"))
figure = lens.read("The old captain knew the storm would sink his", [3, 6, 9]).plot()
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(device_scale_factor=1.5)
    page.set_content(figure.to_html(config={"displayModeBar": False}))
    page.locator(".js-plotly-plot").screenshot(path=ROOT / "docs/reading.png")
