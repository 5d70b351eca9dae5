"""Is a stored codec whole, and do its stored figures still come out?"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._jobs import storage
from babel_lens._jobs.folder import checksum, read_manifest
from babel_lens._jobs.progress import track
from babel_lens._model import Model, load_model
from babel_lens.account import Cell
from babel_lens.codebook import Codebook
from babel_lens.codec.boundary import reconstruct
from babel_lens.codec.codec import load_codec, locate, model_of
from babel_lens.data.corpora import Corpus, Repetition, possible_splits
from babel_lens.data.splits import token_hash
from babel_lens.meter.meter import Meter
from babel_lens.paper.account import Account
from babel_lens.paper.codec import PaperCodec

REPLAY_TOLERANCE = 2e-3
WORDS = {True: "ok", False: "FAILED", None: "skipped"}
STORED = (
    "codec.json",
    "codec.safetensors",
    "lexicon.json",
    "lexicon.safetensors",
    "labels.json",
    "fisher.*",
    "tasks.*",
    "account-*.json",
    "speak-*.json",
    "compare-*.json",
)


@dataclass(frozen=True)
class Check:
    """One file's hash, or the replay of one regime's cells."""

    what: str
    passed: bool | None  # None: it could not be made
    detail: str


@dataclass(frozen=True)
class Verification(tables.Shown):
    """The `checks` that `verify` made. Print it for a table."""

    checks: list[Check]

    @property
    def passed(self) -> bool:
        """Whether no check failed. One that could not be made does not count."""
        return all(check.passed is not False for check in self.checks)

    def summary(self) -> dict[str, object]:
        return {"passed": self.passed}

    def plot(self) -> plots.Figure:
        """How many checks passed, failed and were skipped."""
        counts = {word: sum(c.passed is key for c in self.checks) for key, word in WORDS.items()}
        return plots.bars("Checks of a stored codec", "result", "checks", {"checks": counts})

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each check."""
        return tables.frame(self.checks)

    def _view(self) -> tables.View:
        rows = [
            {"what": c.what, "result": WORDS[c.passed], "detail": c.detail} for c in self.checks
        ]
        return tables.View("Checks", rows, notes=["Verified." if self.passed else "Not verified."])


def verify(
    source: storage.Folder = "compact", *, model: Model = None, corpus: Corpus | None = None
) -> Verification:
    """Check each file's hash, then replay the first holdout block of every cell of every account.

    `source` is a frozen codec's name, or a folder. Its own model is loaded, unless you give
    `model`. Repetition and the builtin corpus are rebuilt here; other text needs `corpus`.
    """
    folder = locate(source)
    manifest = read_manifest(folder)
    found = sorted(path.name for pattern in STORED for path in folder.glob(pattern))
    checks = [Check(name, False, "not in the manifest") for name in found if name not in manifest]
    for name, expected in manifest.items():
        path = folder / name
        same = path.is_file() and checksum(name, path.read_bytes()) == expected
        checks.append(Check(name, same, "SHA-256 matches" if same else "changed or missing"))
    if all(check.passed for check in checks):
        codec = load_codec(folder, PaperCodec)
        book = Codebook(load_model(model_of(codec)) if model is None else model, codec)
        accounts = {path.name: Account.load(path) for path in sorted(folder.glob("account-*.json"))}
        checks += _replay(accounts, book, corpus)
    return Verification(checks)


def _holdouts(book: Codebook, corpus: Corpus) -> dict[str, Tensor]:
    sizes = book.recipe().splits
    every = [s for text in corpus.regimes.values() for s in possible_splits(text, book.lm, sizes)]
    return {token_hash(splits.holdout): splits.holdout for splits in every}


def _replay(accounts: dict[str, Account], book: Codebook, corpus: Corpus | None) -> Iterator[Check]:
    given = _holdouts(book, corpus) if corpus else {}
    ours = Corpus("builtin", {"repetition": Repetition()})
    if any(account.provenance.corpus == "builtin" for account in accounts.values()):
        ours = Corpus.builtin()  # only then, since the model has to write some of it
    holdouts = given | (_holdouts(book, ours) if accounts else {})
    # A folder may hold accounts of several texts of one name. The one given must be among them.
    is_known = any(
        all(hashes["holdout"] in given for hashes in account.provenance.splits.values())
        for account in accounts.values()
    )
    for name, account in accounts.items():
        for regime, hashes in account.provenance.splits.items():
            own = [cell for cell in account.cells if cell.boundary in book.boundaries]
            what, cells = f"{name}, {regime}", [cell for cell in own if cell.regime == regime]
            if hashes["holdout"] in holdouts:
                worst = _worst_miss(book, holdouts[hashes["holdout"]][:1], cells)
                detail = f"{len(cells)} cells, off by {worst:.1e} at most"
                yield Check(what, worst <= REPLAY_TOLERANCE, detail)
            elif account.provenance.corpus == "builtin":
                yield Check(what, None, "its builtin text is another release's or machine's")
            elif corpus and corpus.name == account.provenance.corpus and not is_known:
                yield Check(what, False, "the corpus given is other text")
            else:
                yield Check(what, None, "name its corpus to replay it")


def _worst_miss(book: Codebook, block: Tensor, cells: list[Cell]) -> float:
    meter, misses = Meter(book.model, block), []
    for cell in track(cells, "replay"):
        how = book.reconstruction(cell.boundary, cell.regime)
        price = meter.kl(reconstruct(book.lm, cell.boundary, how))
        misses.append(abs(price.mean - cell.first_block_kl))
    return max(misses, default=0)
