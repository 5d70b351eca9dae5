"""Make the README's picture, docs/circuit.png, from a circuit's page. It needs chromium."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import sync_playwright
from study import ROOT

import babel_lens as bl

PEOPLE = [("Anna", "Peter"), ("Laura", "James"), ("Emma", "David"), ("Sarah", "Mark")]
DEEDS = ["missed the train", "sold the house", "left the party"]
PROMPT = "Yesterday {} {} because"
# The picture has room for the question, the verdict and the graph.
CROP = """
body { margin: 0; padding: 1rem; max-width: none; }
body > :not(h1, .question, #verdict, #circuit), #verdict > :not(:first-child),
.question > :nth-child(n + 5), #sizes legend, .panels details,
.passages > :nth-child(n + 5) { display: none; }
"""

pairs = bl.Pairs(
    (PROMPT.format(she, deed), PROMPT.format(he, deed), " she", " he")
    for she, he in PEOPLE
    for deed in DEEDS
)
circuit = bl.trace(bl.load_model("gpt2"), pairs)
heads = max((s for s in circuit.steps if s.nodes[0].head is not None), key=lambda s: s.effect)
with TemporaryDirectory() as folder, sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1150, "height": 1000})
    page.set_default_timeout(0)
    page.goto(circuit.report(Path(folder) / "circuit.html").as_uri())
    page.click(f"[data-rank='{circuit.nodes.index(heads.nodes[0])}']")
    page.add_style_tag(content=CROP)
    page.locator("body").screenshot(path=ROOT / "docs/circuit.png")
