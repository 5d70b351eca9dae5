"""The share of each behaviour that survives when a state is replaced by a reconstruction."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from rich.console import RenderableType
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._jobs import storage
from babel_lens._jobs.progress import track
from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import Estimate, ratio_of_sums
from babel_lens._model import Boundaries, Hooks, Runner
from babel_lens.codebook import Codebook, codebook_in
from babel_lens.codec.boundary import reconstruct
from babel_lens.data.corpora import Corpus
from babel_lens.data.pairs import Pairs
from babel_lens.errors import BabelError
from babel_lens.explain.items import Dictionary
from babel_lens.explain.questions import ask_pairs, batches, is_right
from babel_lens.hooks import keep
from babel_lens.meter.floors import principal_axes
from babel_lens.reading.reading import substitute_full

PAGE = 7  # boundaries per table

Beside: TypeAlias = Mapping[str, Any]  # lenses, corpora or dictionaries
Edits = dict[int, tuple[int | None, Hooks]]  # by boundary: the numbers read per token, and hooks


@dataclass(frozen=True)
class KeptRow:
    """What each family keeps under one method, at one boundary."""

    method: str
    boundary: int | None  # None: all the chosen boundaries at once
    rank: int | None  # numbers read per token; an SAE's vary
    shares: dict[str, Estimate]  # by family


@dataclass(frozen=True)
class Kept(tables.Shown, storage.Stored):
    """What survives of each family of pairs. Intervals are 95%, from resampling pairs.

    A pair's gap is how much more the model prefers its first answer after its first prompt than
    after the other. A share is the family's gap under substitution over its clean gap: 1 is right.
    """

    _kind = "kept"

    model: str
    codec_hash: str
    task_sources: list[str]
    counted: dict[str, int]  # pairs, by family
    left_out: dict[str, int]  # because the clean model gets them wrong
    rows: list[KeptRow]  # the lens's own come first

    def share(self, family: str, boundary: int | None, method: str | None = None) -> Estimate:
        """What `family` keeps at `boundary`, under `method` or by default under the lens itself.

        In a result of `together=True`, the boundary is None.
        """
        method = method or self.rows[0].method
        for row in self.rows:
            if (row.method, row.boundary) == (method, boundary) and family in row.shares:
                return row.shares[family]
        raise BabelError(f"Nothing was measured for {family!r} at {boundary} under {method!r}.")

    def summary(self) -> dict[str, object]:
        own = [s.mean for r in self._of(self.rows[0].method) for s in r.shares.values()]
        return {"least": min(own), "most": max(own)}

    def _of(self, method: str) -> list[KeptRow]:
        return [row for row in self.rows if row.method == method]

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each method, boundary and family."""
        return tables.frame(
            {"method": r.method, "boundary": r.boundary, "rank": r.rank, "family": family}
            | {"pairs": self.counted[family], "share": share}
            for r in self.rows
            for family, share in r.shares.items()
        )

    def plot(self, family: str | None = None) -> plots.Figure:
        """Every family under the lens itself, or one `family` under every method."""
        if family is not None and family not in self.rows[0].shares:
            raise BabelError(f"Choose a family from {list(self.rows[0].shares)}, not {family!r}.")
        rows = self.rows if family else self._of(self.rows[0].method)
        shares = [
            {"boundary": row.boundary, "series": row.method if family else name, "share": share}
            for row in rows
            for name, share in row.shares.items()
            if family in (None, name)
        ]
        at_once = rows[0].boundary is None
        title = f"What survives of {family}" if family else f"What survives: {rows[0].method}"
        title += ", at all boundaries at once" * at_once
        x, by = ("series", None) if at_once else ("boundary", "series")
        chart = tables.Chart(title, x, ["share"], "share of the behaviour", by, {"all of it": 1.0})
        return tables.View(title, shares, {"series": ""}, chart=chart).plot()

    def _view(self) -> tables.View:
        def cell(share: Estimate) -> str:
            if share.low is None or share.high is None:
                return f"{share.mean:.2f}"
            return f"{share.mean:.2f}±{(share.high - share.low) / 2:.2f}"

        def table(title: str, rows: list[KeptRow], columns: list[str]) -> RenderableType:
            cells = [[name, *(cell(r.shares[name]) for r in rows)] for name in rows[0].shares]
            cells.append(["numbers per token", *(str(r.rank or "") for r in rows)])
            return tables.table(f"Kept: {title}", ["family", *columns], cells)

        where = {r.boundary: "all" if r.boundary is None else f"b{r.boundary}" for r in self.rows}
        methods = list(dict.fromkeys(row.method for row in self.rows))
        if len(where) == 1:
            parts = [table(where[self.rows[0].boundary], self.rows, methods)]
        else:
            every = map(self._of, methods)
            pages = [own[n : n + PAGE] for own in every for n in range(0, len(own), PAGE)]
            parts = [table(p[0].method, p, [where[row.boundary] for row in p]) for p in pages]
        wrong = ", ".join(f"{n} of {name}" for name, n in self.left_out.items() if n) or "none"
        notes = [
            "1 is as strong as in the clean model; ± is half a 95% interval.",
            f"Pairs counted: {sum(self.counted.values())}. Left out, as the model errs: {wrong}.",
        ]
        return tables.View("", [], notes=notes, more=parts)


def codec_edits(book: Codebook, boundaries: list[int], full: bool) -> Edits:
    if full:
        return {b: (book.full_rank(b), substitute_full(book, b)) for b in boundaries}
    regime = next(iter(book.codec.header.provenance.splits))
    ways = {b: book.codec.any_text(b, regime) for b in boundaries}
    return {b: (how.maps.rank, reconstruct(book.lm, b, how)) for b, how in ways.items()}


def pca_edits(book: Codebook, found: dict[str, Tensor], like: Edits) -> Edits:
    """With as many numbers as the edits `like`. Position 0 is spared, as it is by an SAE."""
    pca = partial(keep, book.model, positions=slice(1, None))
    return {
        b: (rank, pca(b, found[f"b{b}.axes"][:rank], mean=found[f"b{b}.mean"]))
        for b, (rank, _) in like.items()
    }


def sae_edits(dictionary: Dictionary) -> Edits:
    return {dictionary.boundary: (None, dictionary.hooks())}


@full_precision()
def measure_kept(
    book: Codebook,
    pairs: Pairs,
    boundary: Boundaries,
    full: bool,
    together: bool,
    beside: Beside | None,
    splice: Callable[[Any], Dictionary],
) -> Kept:
    """`splice` opens whatever is `beside` the lens and is no lens or corpus."""
    own = codec_edits(book, book.choose(boundary), full)

    def edits(other: Any) -> Edits:
        if isinstance(other, Corpus):
            found = principal_axes(Runner(book.model), book.splits(other), list(own))
            return pca_edits(book, found, own)
        if (theirs := codebook_in(other)) is None:
            return sae_edits(splice(other))
        if theirs.model is not book.model:
            raise BabelError("A lens in beside= must be loaded for the same model object.")
        return codec_edits(theirs, theirs.choose(list(own)), full=False)

    methods = {"full reading" if full else "channels": own}
    if not isinstance(beside := beside or {}, Mapping) or set(beside) & set(methods):
        raise BabelError("beside= maps new names to lenses, corpora or SAEs: {'PCA': corpus}.")
    methods |= {str(name): edits(other) for name, other in beside.items()}
    return kept_under(book, pairs, methods, together)


@torch.no_grad()
def kept_under(book: Codebook, pairs: Pairs, methods: dict[str, Edits], together: bool) -> Kept:
    runner, questions = Runner(book.model), ask_pairs(book.lm, pairs)
    runner.require_stepwise()
    runs: dict[tuple[str, int | None, int | None], Hooks] = {}  # by method, boundary and rank
    for name, edits in methods.items():
        if together:
            runs[name, None, None] = [hook for _, hooks in edits.values() for hook in hooks]
        else:
            runs |= {(name, b, rank): hooks for b, (rank, hooks) in edits.items()}

    scores = torch.zeros(1 + len(runs), 2, len(questions))
    for batch in track(list(batches(book.lm, questions)), "pairs"):
        for side, own in enumerate([batch, batch.baseline]):
            recording = runner.record(own.tokens)
            for row, hooks in zip(scores, [[], *runs.values()], strict=True):
                final = runner.resume(recording, hooks)
                row[side, batch.numbers] = own.score(runner.head, final).cpu()
    right, (clean, *edited) = is_right(*scores[0]), scores[:, 0] - scores[:, 1]
    if not right.any():
        raise BabelError(
            "The model gets none of these pairs right, so there is nothing to keep. "
            "Check the order of the answers, and that they start with a space."
        )
    members = {f: torch.tensor([pair.family == f for pair in pairs]) for f in pairs.families}
    counted = {family: right & member for family, member in members.items()}
    rows = [
        KeptRow(*run, {f: ratio_of_sums(gap[c], clean[c]) for f, c in counted.items() if c.any()})
        for run, gap in zip(runs, edited, strict=True)
    ]
    return Kept(
        model=book.lm.name,
        codec_hash=book.codec.hash,
        task_sources=book.tasks.sources if book.tasks else [],
        counted={family: int(used.sum()) for family, used in counted.items()},
        left_out={family: int((member & ~right).sum()) for family, member in members.items()},
        rows=rows,
    )
