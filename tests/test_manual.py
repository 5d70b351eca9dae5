"""The manual is true: its code runs, prints what the page shows, and its links lead somewhere.

A page's blocks run from top to bottom, in an empty folder that is stocked with the files they name.
GPT-2 and its shipped codec are real. Long jobs get a tiny recipe, and other models are tiny too.
"""

import ast
import re
import shlex
import shutil
import sys
from functools import cache, partial
from pathlib import Path

import nbformat
import pytest
import torch
import transformers
from conftest import BRIDGE, scramble
from IPython.core.inputtransformer2 import TransformerManager
from markdown_it import MarkdownIt
from sae_lens import SAE, TopKSAE, TopKSAEConfig
from sae_lens.saes.sae import SAEMetadata

import babel_lens as bl
from babel_lens import cli, load_model
from babel_lens.codebook import Codebook
from babel_lens.data import recipe

pytestmark = pytest.mark.skipif(not BRIDGE, reason="the manual is written for the default host")

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
TASKS = """tracing passages reading explaining steering fitting corpora saes sharing hooks
extensions pictures"""
RUN = [ROOT / "README.md", *(ROOT / f"docs/{name}.md" for name in TASKS.split()), *NOTEBOOKS]
# CI itself starts with these, so a test cannot.
OUTSIDE = ("make demo", "make test")
SMALL = {
    "splits": {"block": 32, "validation": 2, "holdout": 2},
    "floors": {"tolerance": 0.2, "anchor": 2},  # high floors, for few channels to name
    "mix": {"sampled": 0, "builtin": 0},
    "basis": {"tokens": 1024},
    "refine": {"steps": 0},
    "ranks": {"step": 32, "first_margin": 1, "last_margin": 1},
    "naming": {"tokens": 2048, "gloss_nulls": 99, "push_nulls": 19, "sites": 2},
    "speak": {"channels": 1, "nulls": 19, "sampled_channels": 1},
}
PAIRS = "prompt,other prompt,answer,other answer\nThe cat by the sofa,The cats by the sofa,is,are\n"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
NUMBER = re.compile(r"([-+]?\d+\.\d+)")


def blocks(page):
    """Each block of code or output, as (language, text)."""
    if page.suffix == ".ipynb":
        cells = [cell for cell in nbformat.read(page, 4).cells if cell.cell_type == "code"]
        return [("python", TransformerManager().transform_cell(cell.source)) for cell in cells]
    return [(t.info, t.content) for t in parsed(page) if t.type == "fence"]


def parsed(page):
    if page.suffix == ".ipynb":
        cells = nbformat.read(page, 4).cells
        text = "\n\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    else:
        text = page.read_text("utf-8")
    return MarkdownIt().enable("table").parse(text)


def run_python(code, names):
    """As in a notebook, a last expression is shown."""
    *statements, last = ast.parse(code).body
    if isinstance(last, ast.Expr):
        last = ast.parse(f"str(({ast.unparse(last)}))").body[0]
    exec(compile(ast.Module([*statements, last], []), "<block>", "exec"), names)


def run_shell(code, monkeypatch):
    for line in code.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words and not line.startswith(OUTSIDE):
            assert words[0] == "babel-lens", f"This line cannot be run: {line}"
            monkeypatch.setattr(sys, "argv", words)
            with pytest.raises(SystemExit) as stop:
                cli.main()
            assert stop.value.code == 0, line


def is_alike(shown, printed):
    """Spacing may differ, and so may a number's last digit. A line may be cut short by "..."."""
    is_cut = shown.endswith("...")
    ours, theirs = shown.removesuffix("...").split(), printed.split()
    theirs = theirs[: len(ours)] if is_cut else theirs
    return len(ours) == len(theirs) and all(map(is_same_word, ours, theirs))


def is_same_word(shown, printed):
    if not (NUMBER.fullmatch(shown) and NUMBER.fullmatch(printed)):
        return shown == printed
    return abs(float(shown) - float(printed)) < 1.5 * 0.1 ** len(shown.partition(".")[2])


def missing(shown, printed):
    """The lines that a page shows but that were not printed, in that order."""
    lines = iter(printed.splitlines())
    return [line for line in shown.splitlines() if not any(is_alike(line, got) for got in lines)]


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """Gives a tiny random model that reads real text, with or without a chat template."""

    @cache
    def make(template):
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp("model")
        config = transformers.GPT2Config(n_embd=64, n_layer=4, n_head=4, tie_word_embeddings=False)
        scramble(transformers.GPT2LMHeadModel(config)).save_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2", chat_template=template)
        tokenizer.save_pretrained(folder)
        return load_model(str(folder))

    return make


@pytest.fixture(scope="module")
def remembered():
    """Several pages make the same concept or circuit, and once is enough."""
    made = {}

    def call(real, source, *given, **options):
        asked = [list(one) if isinstance(one, bl.Pairs) else one for one in given]
        key = repr([real, id(getattr(source, "model", source)), asked, options])
        if key not in made:
            made[key] = real(source, *given, **options)
        return made[key]

    return {name: partial(call, getattr(bl, name)) for name in ("concept", "trace")}


def small_sae():
    torch.manual_seed(0)
    about = SAEMetadata(model_name="gpt2", hook_name="blocks.10.hook_resid_pre", context_size=16)
    sae = TopKSAE(TopKSAEConfig(768, 256, k=16, metadata=about))
    sae.W_enc.data = sae.W_dec.data.T.contiguous()
    return sae


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("files"), bl.Corpus.builtin().regimes
    (folder / "chats").mkdir()
    (folder / "news.txt").write_text(texts["prose"].text[:40_000], "utf-8")
    (folder / "chats/monday.txt").write_text(texts["code"].text[:40_000], "utf-8")
    (folder / "pairs.csv").write_text(PAIRS, "utf-8")
    (folder / "notebooks").mkdir()
    for place in (folder, folder / "notebooks"):  # a notebook runs beside it
        shutil.copy(ROOT / "notebooks/agreement.csv", place)
    small_sae().save_model(folder / "my-sae")
    return folder


@pytest.fixture
def desk(gpt2, small_model, remembered, readers_files, tmp_path, monkeypatch):
    """A reader's folder and downloads."""
    read, models = recipe._read, {"gpt2": gpt2, "openai-community/gpt2": gpt2}
    splits = recipe.Recipe.load(SMALL).splits

    def small_recipe(name):
        keys = read(name)
        return keys | {section: keys.get(section, {}) | SMALL[section] for section in SMALL}

    def load(name, **_):
        return models.get(name) or small_model(TEMPLATE if "Instruct" in name else None)

    monkeypatch.chdir(shutil.copytree(readers_files, tmp_path / "desk"))
    monkeypatch.setitem(vars(bl), "load_model", load)
    for name, function in remembered.items():
        monkeypatch.setitem(vars(bl), name, function)
    monkeypatch.setattr(recipe, "_read", small_recipe)
    monkeypatch.setattr(Codebook, "splits", lambda self, text: text.split(self.lm, splits))
    monkeypatch.setattr(SAE, "from_pretrained", lambda *_, **__: small_sae())


@pytest.mark.gpt2
@pytest.mark.parametrize("page", RUN, ids=lambda page: page.stem)
def test_its_code_runs_and_prints_what_it_shows(page, desk, monkeypatch, capsys):
    names, printed = {}, ""
    for language, text in blocks(page):
        if language == "python":
            run_python(text, names)
        elif language == "sh":
            run_shell(text, monkeypatch)
        elif language == "text":
            assert not missing(text, printed), printed
        printed = capsys.readouterr().out


@pytest.mark.parametrize(
    ("shown", "is_true"),
    [
        ("a   1.20\n...\nlast line", True),
        ("a 1.21", True),
        ("last ...", True),
        ("a 1.22", False),
        ("b 1.20", False),
        ("last", False),
        ("last line\na 1.20", False),
    ],
)
def test_a_wrong_output_is_noticed(shown, is_true):
    assert bool(missing(shown, "a 1.20\nmiddle\nlast line")) != is_true


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_has_no_outputs_and_installs_what_it_needs(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert "%pip install" in cells[0].source and not any(cell.outputs for cell in cells)


@cache
def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = parsed(page)
    titles = [tokens[n + 1].content for n, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_to_a_file_and_a_heading():
    broken, linked = [], set()
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *NOTEBOOKS]:
        parts = [part for token in parsed(page) for part in token.children or []]
        for link in filter(None, (part.attrGet("href") or part.attrGet("src") for part in parts)):
            name, _, anchor = link.partition("#")
            target = (page.parent / name).resolve() if name else page
            linked.add(target)
            if "://" not in link and not (
                target.exists() and (not anchor or anchor in anchors(target))
            ):
                broken.append(f"{page.name}: {link}")
    assert not broken
    assert linked >= {*ROOT.glob("docs/*.md"), *NOTEBOOKS}
