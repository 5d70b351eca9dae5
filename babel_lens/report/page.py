"""One HTML page about a codec, with everything that it needs inside it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TypeGuard

import jinja2
from plotly.offline import get_plotlyjs

from babel_lens.account.results import Account, PaperAccount
from babel_lens.bound.codec import BoundCodec
from babel_lens.display.tables import visible
from babel_lens.errors import BabelError
from babel_lens.explain.kept import Kept
from babel_lens.jobs import storage
from babel_lens.speak.results import SpeakTest


def write_report(
    bound: BoundCodec, path: Path, results: Sequence[Account | SpeakTest | Kept]
) -> Path:
    codec, named, provenance = bound.codec, bound.named, bound.codec.header.provenance
    made_from = codec.hash, bound.tasks.sources if bound.tasks else []

    def is_ours(result: object) -> TypeGuard[Kept]:
        return isinstance(result, Kept) and (result.codec_hash, result.task_sources) == made_from

    if not results and bound.home:
        results = [
            *map(Account.load, sorted(bound.home.glob("account-*.json"))),
            *map(SpeakTest.load, sorted(bound.home.glob("speak-*.json"))),
            *filter(is_ours, map(Kept.load, sorted(bound.home.glob("kept-*.json")))),
        ]
    accounts = [r for r in results if isinstance(r, Account) and r.codec_hash == codec.hash]
    own = named.hash if named else None
    speak_tests = [r for r in results if isinstance(r, SpeakTest) and r.lexicon_hash == own]
    behaviours = list(filter(is_ours, results))
    if len(accounts) + len(speak_tests) + len(behaviours) < len(results):
        raise BabelError(
            "A report takes accounts, speak tests and results of `kept`: only this lens's own."
        )
    if path.suffix.lower() not in (".html", ".htm"):
        raise BabelError(f"A report is a web page. Give a path that ends in .html, not {path}.")
    pages = jinja2.Environment(loader=jinja2.PackageLoader("babel_lens.report"), autoescape=True)
    pages.filters |= {"visible": visible, "repr": repr}
    pages.tests["paper"] = lambda account: isinstance(account, PaperAccount)
    page = pages.get_template("report.html").render(
        provenance=provenance,
        recipe=json.dumps(provenance.recipe, indent=1),
        codec_hash=codec.hash,
        boundaries=len(bound.boundaries),
        ranks=[bound.rank(b, r) for b in bound.boundaries for r in provenance.splits],
        accounts=accounts,
        lexicon=named and named.lexicon,
        behaviours=behaviours,
        speak_tests=speak_tests,
        plotly=get_plotlyjs(),
    )
    storage.write_bytes(path, page.encode())
    return path
