"""One HTML page about a codec, with everything that it needs inside it."""

import json
from collections.abc import Sequence
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from babel_lens import storage
from babel_lens.account import Account, PaperAccount
from babel_lens.errors import BabelError
from babel_lens.lens import BabelLens
from babel_lens.speak.results import SpeakTest
from babel_lens.tables import visible


def write_report(lens: BabelLens, path: Path, results: Sequence[Account | SpeakTest]) -> Path:
    codec, lexicon, provenance = lens._codec, lens._lexicon, lens._codec.header.provenance
    if not results and lens._home:
        results = [
            *map(Account.load, sorted(lens._home.glob("account-*.json"))),
            *map(SpeakTest.load, sorted(lens._home.glob("speak-*.json"))),
        ]
    accounts = [r for r in results if isinstance(r, Account) and r.codec_hash == codec.hash]
    own = lexicon._hash if lexicon else None
    speak_tests = [r for r in results if isinstance(r, SpeakTest) and r.lexicon_hash == own]
    if len(accounts) + len(speak_tests) < len(results):
        raise BabelError("A report takes accounts and speak tests, and only this lens's own.")
    if path.suffix.lower() not in (".html", ".htm"):
        raise BabelError(f"A report is a web page. Give a path that ends in .html, not {path}.")
    pages = jinja2.Environment(loader=jinja2.PackageLoader("babel_lens"), autoescape=True)
    pages.filters |= {"visible": visible, "repr": repr}
    pages.tests["paper"] = lambda account: isinstance(account, PaperAccount)
    page = pages.get_template("report.html").render(
        provenance=provenance,
        recipe=json.dumps(provenance.recipe, indent=1),
        codec_hash=codec.hash,
        boundaries=len(lens.boundaries),
        ranks=[lens.rank(b, regime=r) for b in lens.boundaries for r in provenance.splits],
        accounts=accounts,
        lexicon=lexicon,
        speak_tests=speak_tests,
        plotly=get_plotlyjs(),
    )
    storage.write_bytes(path, page.encode())
    return path
