"""Is a stored codec whole, and do its stored figures still come out?"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rich.console import Group
from rich.text import Text

from babel_lens import plots, storage, tables
from babel_lens.account import Account
from babel_lens.codec import Codec, locate
from babel_lens.corpora import Corpus, token_hash
from babel_lens.errors import BabelError
from babel_lens.host import Host, Model, Runner, load_model
from babel_lens.lens import BabelLens
from babel_lens.meter import Meter
from babel_lens.progress import track
from babel_lens.recipe import Recipe

REPLAY_TOLERANCE = 2e-3
WORDS = {True: "ok", False: "FAILED", None: "skipped"}
STORED = (
    "codec.json",
    "codec.safetensors",
    "lexicon.json",
    "lexicon.safetensors",
    "labels.json",
    "account-*.json",
    "speak-*.json",
    "compare-*.json",
)


@dataclass(frozen=True)
class Check:
    what: str
    passed: bool | None  # None: it could not be made
    detail: str


@dataclass(frozen=True)
class Verification(tables.Shown):
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return all(check.passed is not False for check in self.checks)

    def summary(self) -> dict[str, object]:
        return {"passed": self.passed}

    def plot(self) -> plots.Figure:
        counts = {word: sum(c.passed is key for c in self.checks) for key, word in WORDS.items()}
        return plots.bars("Checks of a stored codec", "result", "checks", {"checks": counts})

    def __rich__(self) -> Group:
        rows = [[check.what, WORDS[check.passed], check.detail] for check in self.checks]
        verdict = Text("Verified." if self.passed else "Not verified.")
        return Group(tables.table("Checks", ["what", "result", "detail"], rows), verdict)


def verify(
    source: storage.Folder = "compact", *, model: Model = None, corpus: Corpus | None = None
) -> Verification:
    """Check each file's hash, then replay the first holdout block of every cell of every account.

    Repetition and the builtin corpus are rebuilt here; other text needs `corpus`.
    """
    folder = locate(source)
    manifest = storage.read_manifest(folder)
    found = sorted(path.name for pattern in STORED for path in folder.glob(pattern))
    checks = [Check(name, False, "not in the manifest") for name in found if name not in manifest]
    for name, expected in manifest.items():
        path = folder / name
        same = path.is_file() and storage.sha256(path.read_bytes()) == expected
        checks.append(Check(name, same, "SHA-256 matches" if same else "changed or missing"))
    if all(check.passed for check in checks):
        codec = Codec.load(folder)
        lens = BabelLens(
            load_model(codec.header.provenance.model) if model is None else model, codec
        )
        for path in sorted(folder.glob("account-*.json")):
            checks += _replay(path, lens, corpus)
    return Verification(checks)


def _replay(path: Path, lens: BabelLens, corpus: Corpus | None) -> Iterator[Check]:
    account, runner = Account.load(path), Runner(lens.model)
    settings = Recipe.load(account.provenance.recipe).splits
    sources = [s for c in (corpus, Corpus.builtin()) if c for s in c.regimes.values()]
    holdouts = {}
    for source in sources:
        try:
            holdout = source.split(Host(lens.model), settings).holdout
        except BabelError:
            continue  # too short to be the text that this account used
        holdouts[token_hash(holdout)] = holdout
    for regime, hashes in account.provenance.splits.items():
        what = f"{path.name}, {regime}"
        if hashes["holdout"] not in holdouts:
            named = corpus is not None and corpus.name == account.provenance.corpus
            detail = "the corpus given is other text" if named else "name its corpus to replay it"
            yield Check(what, False if named else None, detail)
            continue
        meter = Meter(runner, holdouts[hashes["holdout"]][:1])
        cells = [cell for cell in account.cells if cell.regime == regime]
        worst = max(
            abs(meter.kl(lens.substitute(cell.boundary, regime=regime)).mean - cell.first_block_kl)
            for cell in track(cells, f"replay, {regime}")
        )
        yield Check(
            what, worst <= REPLAY_TOLERANCE, f"{len(cells)} cells, off by {worst:.1e} at most"
        )
