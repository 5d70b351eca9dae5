"""One HTML page about a lens, with everything that it needs inside it."""

import math
from collections.abc import Sequence
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from babel_lens._display import plots
from babel_lens._display.tables import visible
from babel_lens._jobs import storage
from babel_lens.account.results import Account
from babel_lens.codebook import Codebook
from babel_lens.errors import BabelError
from babel_lens.explain.kept import Kept
from babel_lens.paper.account import PaperAccount
from babel_lens.paper.edit import EDIT_TEXT
from babel_lens.paper.speak import MARGIN, SpeakTest
from babel_lens.report.channels import channel_data
from babel_lens.report.example import worked_example

NARROW = 660  # pixels that a figure gets in the widest window that report.css calls narrow
Result = Account | SpeakTest | Kept
FILES: dict[str, type[Result]] = {"account": Account, "speak": SpeakTest, "kept": Kept}


def write_report(
    book: Codebook, path: Path, given: Sequence[Result], prompt: str | None, channel: str | None
) -> Path:
    if not all(_is_own(book, result) for result in given):
        raise BabelError(
            "A report takes accounts, speak tests and results of `kept`: only this lens's own."
        )
    if path.suffix.lower() not in (".html", ".htm"):
        raise BabelError(f"A report is a web page. Give a path that ends in .html, not {path}.")
    results = {
        name: [result for result in given if isinstance(result, kind)] or _stored(book, name)
        for name, kind in FILES.items()
    }
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("babel_lens.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.filters |= {"visible": visible, "drawn": _drawn, "survival": _survival}
    pages.tests["paper"] = lambda account: isinstance(account, PaperAccount)
    provenance = book.codec.header.provenance
    page = pages.get_template("report.html").render(
        book=book,
        number="{:,}".format,
        boundaries=book.boundaries,
        provenance=provenance,
        codec=f"Codec {book.codec.hash[:8]} of {provenance.model}",
        ranks=[book.rank(b, regime) for b in book.boundaries for regime in provenance.splits],
        results=results,
        transplant_margin=MARGIN,
        edit_tokens=math.prod(EDIT_TEXT),
        channels=book.named and channel_data(book.lm, book.named.lexicon),
        example=worked_example(book, prompt, channel),
        plotly=get_plotlyjs(),
    )
    return storage.save_page(path, "report", page)


def _is_own(book: Codebook, result: object) -> bool:
    match result:
        case Account():
            return result.codec_hash == book.codec.hash
        case SpeakTest():
            return book.named is not None and result.lexicon_hash in book.named.hashes.values()
        case Kept():
            tasks = book.tasks.sources if book.tasks else []
            return (result.codec_hash, result.task_sources) == (book.codec.hash, tasks)
    return False


def _stored(book: Codebook, name: str) -> list[Result]:
    """A lens that was widened or named anew has outgrown some of its folder's results."""
    files = sorted(book.home.glob(f"{name}-*.json")) if book.home else []
    found: list[Result] = [FILES[name].load(file) for file in files]
    return [result for result in found if _is_own(book, result)]


def _drawn(figure: plots.Figure, source: str = "") -> str:
    """A figure fills the page's width, or scrolls if its cells' text would not fit."""
    figure = plots.sourced(figure, source) if source else figure
    texts = figure.data[0].text if figure.data[0].type == "heatmap" else None
    least = 0.85 * (figure.layout.width or (260 + 46 * len(texts[0]) if texts else 0))
    figure.layout.width = None
    html = figure.to_html(full_html=False, include_plotlyjs=False, config={"displaylogo": False})
    kind = "wide" if least > NARROW else ""
    return f'<figure class="{kind}"><div style="min-width: {least:.0f}px">{html}</div></figure>'


def _survival(kept: Kept) -> plots.Figure:
    """As a grid, since ten families' lines would hide one another."""
    method = kept.rows[0].method
    rows = [row for row in kept.rows if row.method == method]
    families = list(rows[0].shares)
    shares = [[row.shares[family] for row in rows] for family in families]
    return plots.heatmap(
        f"The share of each behaviour that survives: {method}",
        ("boundary", ["all at once" if r.boundary is None else str(r.boundary) for r in rows]),
        ("behaviour", families),
        "share that survives",
        [[share.mean for share in row] for row in shares],
        text=[[f"{share.mean:.2f}" for share in row] for row in shares],
        hover=[list(map(str, row)) for row in shares],
        limits=(0, 2),
        row_height=24,
    )
