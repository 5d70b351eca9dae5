"""The pages about a lens and about an account, each with everything that it needs inside it."""

import html
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from plotly.offline import get_plotlyjs

from babel_lens._display import plots
from babel_lens._display.pages import Data, render
from babel_lens._jobs import storage
from babel_lens.account import Account
from babel_lens.codebook import Codebook
from babel_lens.errors import BabelError
from babel_lens.explain.attribution import explain
from babel_lens.explain.kept import Kept
from babel_lens.paper.account import PaperAccount
from babel_lens.paper.edit import EDIT_TEXT
from babel_lens.paper.speak import MARGIN, SpeakTest
from babel_lens.reading.reading import read
from babel_lens.report.channels import channel_data, missing_examples
from babel_lens.steer.side_by_side import side_by_side

Result = Account | SpeakTest | Kept
FILES: dict[str, type[Result]] = {"account": Account, "speak": SpeakTest, "kept": Kept}

PROMPT = "The old captain knew the storm would sink his"
OPENING = "Yesterday we went to see the"  # steered in PROMPT's place, which leaves too little open
SIGMAS = 8  # a fixed push, since finding a dose in nats would take longer than all the rest
NEW_TOKENS = 16
SMALL = 24 * 1024**2  # blocks times width squared, as in GPT-2 medium


def write_report(
    book: Codebook,
    path: storage.Folder,
    given: Sequence[Result],
    prompt: str | None,
    channel: str | None,
) -> Path:
    if not all(_is_own(book, result) for result in given):
        raise BabelError(
            "A report takes accounts, speak tests and results of `kept`: only this lens's own."
        )
    if prompt is not None and not isinstance(prompt, str):
        raise BabelError(f"A report's prompt is one string, not a {type(prompt).__name__}.")
    path, provenance = storage.page_path(path, "report"), book.codec.header.provenance
    results = {
        name: [result for result in given if isinstance(result, kind)] or _stored(book, name)
        for name, kind in FILES.items()
    }
    optional = partial(_optional, book, is_asked=prompt is not None or channel is not None)
    example = optional(lambda: _example(book, prompt, channel))
    found = optional(lambda: missing_examples(book))
    page = _render(
        "report.html",
        book=book,
        boundaries=book.boundaries,
        provenance=provenance,
        codec=f"Codec {book.codec.hash[:8]} of {provenance.model}",
        ranks=[book.rank(b, regime) for b in book.boundaries for regime in provenance.splits],
        results=results,
        survival=_survival,
        transplant_margin=MARGIN,
        edit_tokens=math.prod(EDIT_TEXT),
        channels=book.named and channel_data(book, found if isinstance(found, dict) else {}),
        example=example,
    )
    return storage.save_page(path, "report", page)


def write_account(account: Account, path: storage.Folder) -> Path:
    return storage.save_page(path, "plot", _render("account.html", account=account))


def _render(name: str, **values: object) -> str:
    tools = {"drawn": _drawn, "is_paper": lambda account: isinstance(account, PaperAccount)}
    template = Path(__file__).parent / "templates" / name
    return render(template, plotly=get_plotlyjs(), number="{:,}".format, **tools, **values)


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


def _optional(book: Codebook, make: Callable[[], Data], is_asked: bool) -> Data | str:
    """A part that runs the model, or why there is none. Unasked, it never holds up the report."""
    if is_asked:
        return make()
    if book.lm.n_layers * book.lm.d_model**2 > SMALL:
        return "It runs the model a few dozen times, so a model of this size has one only if asked."
    try:
        return make()
    except BabelError as error:
        return f"It could not be made. {error}"


def _example(book: Codebook, given: str | None, channel: str | None) -> Data:
    """One prompt, read, explained and steered."""

    def nearest(*depths: float) -> list[int]:
        return sorted({book.nearest(depth * book.lm.n_layers) for depth in depths})

    prompt, opening = (PROMPT, OPENING) if given is None else (given, given)
    reading = book.named and read(book, prompt, nearest(1 / 4, 1 / 2, 3 / 4), None).to_dict()
    if channel is None:  # the one that recent tokens predict best is often a topic
        named = [entry for entry in book.entries_at(nearest(1 / 2)[0], False) if entry.named]
        channel = max(named, key=lambda entry: entry.shares["near"]).id if named else None
    steered = None
    if channel is not None:
        steered = side_by_side(book, opening, [channel], SIGMAS, NEW_TOKENS, 0.7, 0)
    full = book.fisher is not None  # measuring the Fisher matrices would take minutes
    why = explain(book, prompt, None, None, None, nearest(1 / 2, 5 / 6), full, None, 2)
    return {"prompt": prompt, "reading": reading, "why": why.to_dict(), "steered": steered}


def _drawn(figure: plots.Figure) -> Data:
    """For any width: the title leaves the figure so that it can wrap, and a drag scrolls."""
    lines = {"title": figure.layout.title.text, "source": figure.layout.title.subtitle.text or ""}
    caption = {key: html.unescape(text.replace("<br>", " ")) for key, text in lines.items()}
    least = 230 + 40 * len(figure.data[0].z[0]) if figure.data[0].type == "heatmap" else 0
    legend = {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"}
    figure.layout.title = None
    figure.update_layout(margin={"t": 10, "r": 10}, legend=legend, dragmode=False)
    figure.update_xaxes(fixedrange=True).update_yaxes(fixedrange=True)
    return caption | {"json": figure.to_json(), "height": figure.layout.height, "least": least}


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
