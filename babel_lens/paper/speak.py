"""The speak test: writing states from text, transplanting them, and steering."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._jobs import storage
from babel_lens._jobs.job import Journal, start_job
from babel_lens._jobs.storage import Folder, stored_form
from babel_lens._maths.stats import LEVEL, Estimate, generator
from babel_lens._model import Runner, job_key
from babel_lens.account import KINDS, Account, draw_up, has_precision_of
from babel_lens.codebook import Codebook
from babel_lens.codec.provenance import Provenance, same_inputs
from babel_lens.data.corpora import Corpus
from babel_lens.data.recipe import Recipe, RecipeSource
from babel_lens.data.splits import Splits, spread
from babel_lens.errors import BabelError
from babel_lens.meter.floors import principal_axes
from babel_lens.meter.meter import Meter
from babel_lens.paper.account import pricing_of
from babel_lens.paper.closure import TransplantCell, Transplants
from babel_lens.paper.edit import EDIT_TEXT, EditResult, EditTest, SampledResult
from babel_lens.reading.gloss import Gloss
from babel_lens.reading.reading import read, write

MARGIN = 0.15  # by which a transplant must beat noise, as in the paper
ARMS = ("codec", "noise", "unrelated", "pca", "random")
EDIT_COLUMNS = ["channel", "response", "null95", "p", "echo", "kl", "steers", "beyond_echo"]
ABRIDGEMENTS = [(3, None), (1, None), (0, None), (1, 128), (1, 64), (1, 32), (1, 16), (1, 8)]
GRID_PAIRS = 8  # the headline cell uses the whole holdout


@dataclass(frozen=True)
class TextCell:
    """State -> text -> state, on a holdout."""

    regime: str
    boundary: int
    kl: Estimate
    floor: float  # the lower of the two


@dataclass(frozen=True)
class Abridgement:
    """What a gloss's text costs when rounded to `decimals`, and cut to its `strongest` channels."""

    decimals: int
    strongest: int | None
    kl: Estimate


@dataclass(frozen=True)
class SpeakTest(tables.Shown, storage.Stored):
    """Whether a lens can be spoken through. Print or plot it.

    `text` has the cost of rebuilding states from a gloss's text, `transplants` the share of the gap
    between two contexts that its channels close, and `edits` what pushing named channels does.
    """

    _kind = "speak"

    provenance: Provenance
    lexicon_hash: str
    boundary: int  # where the headline transplant and the abridgements are measured
    text: list[TextCell]
    abridgements: list[Abridgement]
    transplants: list[TransplantCell]
    edits: list[EditResult]
    sampled: list[SampledResult]

    def summary(self) -> dict[str, object]:
        bars = self.provenance.recipe["speak"]
        headline = next(cell for cell in self.transplants if cell.boundary == self.boundary)
        closure, passed = headline.codec.paper.mean, sum(c.kl.mean <= c.floor for c in self.text)
        steering = sum(edit.steers for edit in self.edits)
        return {
            "reconstruct": passed == len(self.text),
            "transplant": closure >= bars["closure"]
            and closure - headline.noise.paper.mean >= MARGIN,
            "edit": bool(self.edits) and steering >= bars["steering"] * len(self.edits),
            "cells_passed": passed,
            "closure": closure,
            "steering": steering,
            "beyond_echo": sum(edit.beyond_echo for edit in self.edits),
            "largest_in_row": sum(
                e.row[i] == max(map(abs, e.row)) for i, e in enumerate(self.edits)
            ),
            "seen_in_samples": sum(result.p <= LEVEL for result in self.sampled),
        }

    def to_frame(self, table: str = "transplants") -> tables.Frame:
        """A DataFrame with a row for each item of one `table`, named as its field is."""
        names = "text", "abridgements", "transplants", "edits", "sampled"
        if table not in names:
            raise BabelError(f"There is no table {table!r}. Choose from {', '.join(names)}.")
        return tables.frame(getattr(self, table))

    def plot(self, kind: str = "transplants") -> plots.Figure:
        """A figure of the `kind` "transplants", "edits", or "text" for a gloss's cost as text."""
        figures = {
            "transplants": self._plot_transplants,
            "edits": self._plot_edits,
            "text": self._plot_text,
        }
        return plots.choose(kind, figures)

    def _plot_transplants(self) -> plots.Figure:
        closures = [[getattr(cell, arm).pooled for arm in ARMS] for cell in self.transplants]
        return plots.heatmap(
            "Share of the gap between two contexts that a transplant closes",
            ("what is moved", ARMS),
            ("cell", [f"{cell.regime} b{cell.boundary}" for cell in self.transplants]),
            "pooled closure",
            [[closure.mean for closure in row] for row in closures],
            text=[[f"{closure.mean:.2f}" for closure in row] for row in closures],
            hover=[list(map(str, row)) for row in closures],
            limits=(-1, 1),
            row_height=30,
        )

    def _plot_edits(self) -> plots.Figure:
        names = [edit.channel for edit in self.edits]
        top = max((abs(value) for edit in self.edits for value in edit.row), default=1)
        return plots.heatmap(
            "What three sigmas of each channel do to each channel's tokens",
            ("tokens of", names),
            ("channel pushed", names),
            "logits",
            [edit.row for edit in self.edits],
            limits=(-top, top),
            row_height=15,
        ).update_layout(xaxis_tickangle=-90, xaxis_tickfont_size=10, yaxis_tickfont_size=10)

    def _plot_text(self) -> plots.Figure:
        series = {
            regime: [(c.boundary, c.kl.mean / c.floor) for c in self.text if c.regime == regime]
            for regime in self.provenance.splits
        }
        title = "The cost of rebuilding the state from a gloss's text"
        return plots.lines(title, "boundary", "KL / lower floor", series, levels={"floor": 1})

    def _view(self) -> tables.View:
        figures = self.summary()
        one, two, three = (
            "PASS" if figures[k] else "FAIL" for k in ("reconstruct", "transplant", "edit")
        )
        verdicts = [
            f"1 reconstruct  {one}  {figures['cells_passed']} of {len(self.text)} cells are under "
            "both floors when rebuilt from text",
            f"2 transplant   {two}  closure {figures['closure']:.3f} at boundary {self.boundary}",
            f"3 edit         {three}  {figures['steering']} of {len(self.edits)} channels steer "
            f"their own vocabulary, {figures['beyond_echo']} beyond their echo",
        ]
        abridged = [
            {"decimals": a.decimals, "channels kept": a.strongest or "all", "KL [95%]": a.kl}
            for a in self.abridgements
        ]
        closures = [
            {"regime": c.regime, "b": c.boundary, "codec, paper's statistic": c.codec.paper}
            | {"codec, pooled": c.codec.pooled}
            | {arm: getattr(c, arm).pooled.mean for arm in ARMS[1:]}
            for c in self.transplants
        ]
        edits = [{**vars(edit), "kl": edit.dose_kl[3]} for edit in self.edits]
        samples = [
            {"channel": s.channel, "p": s.p}
            | {name: rate.mean for name, rate in s.concept_rate.items()}
            | {f"nats, {name}": nats.mean for name, nats in s.surprisal.items()}
            for s in self.sampled
        ]
        more = [
            tables.View(f"Nats that abridging a gloss costs at boundary {self.boundary}", abridged),
            tables.View("Share of the gap that a transplant closes", closures),
            tables.View("Edits of three sigmas, in logits", edits, EDIT_COLUMNS),
            tables.View("Sampled text: share of tokens on the concept, and surprisal", samples),
        ]
        return tables.View("", [], notes=verdicts, more=more)


def run_speak_test(
    book: Codebook, corpus: Corpus, source: RecipeSource | None, out: Folder | None
) -> SpeakTest:
    book.codec.require_may_store(book.lm, out)
    runner, named = Runner(book.model), book.require_named()
    recipe, splits = book.recipe("speak", source), book.splits(corpus)
    provenance = Provenance.of(book.lm, recipe, corpus.name, splits, "speak")

    def is_same(found: SpeakTest, path: Path) -> bool:
        if found.lexicon_hash not in named.hashes.values():
            raise BabelError(f"{path} is about another lexicon. Choose a new folder.")
        is_alike = found.lexicon_hash == named.hash and found.provenance.has_precision_of(book.lm)
        return is_alike and same_inputs(provenance, found.provenance)

    boundaries = sorted(named.evidence)
    stored = stored_account(book, provenance, boundaries)
    account = stored or draw_up(book, corpus, out, boundaries, pricing_of(book.codec))
    with start_job("speak", (named.hash, job_key(book.lm), provenance), out) as job:
        name, found = job.find(corpus.name, SpeakTest, is_same)
        test = found or Tiers(book, runner, recipe, job.journal).run(splits, account, provenance)
        job.finish({name: stored_form(test)}, is_new=not found)
    return test


def stored_account(book: Codebook, wanted: Provenance, boundaries: list[int]) -> Account | None:
    """The account that came with the lens, if it is on this text. Floors are slow to measure."""
    if not (book.home and book.codec.header.identity.matches(book.lm)):
        return None
    for path in book.home.glob("account-*.json"):
        account = Account.load(path)
        same_text = list(account.provenance.splits.items()) == list(wanted.splits.items())
        is_enough = set(boundaries) <= set(account.boundaries)
        is_alike = account.codec_hash == book.codec.hash and has_precision_of(book.lm, account)
        if same_text and is_enough and is_alike:
            return account
    return None


class Tiers:
    """The test's measurements. Those on one text use the first regime's holdout."""

    def __init__(self, book: Codebook, runner: Runner, recipe: Recipe, journal: Journal) -> None:
        self.book, self.runner, self.journal = book, runner, journal
        self.settings, self.seed, self.named = recipe.speak, recipe.seed, book.require_named()
        self.middle = book.nearest(book.lm.n_layers // 2)

    def run(self, splits: dict[str, Splits], account: Account, about: Provenance) -> SpeakTest:
        holdouts = self.book.codec.unseen_holdouts(splits)
        first = next(iter(holdouts.values()))
        text = list(self.text_cells(holdouts, account))
        abridged = self.abridgements(first)
        moved = self.transplants(splits)
        edits, sampled = self.edits(first)
        return SpeakTest(about, self.named.hash, self.middle, text, abridged, moved, edits, sampled)

    def through_text(self, tokens: Tensor) -> Callable[..., Estimate]:
        """Prices a boundary's states once they have been turned into text and parsed again."""
        meter = cache(lambda: Meter(self.runner, tokens, boundaries=self.book.boundaries))
        reading = cache(lambda: read(self.book, tokens, list(self.named.evidence), None))

        def price(b: int, decimals: int, strongest: int | None = None) -> Estimate:
            gloss = replace(reading(), z={b: reading().z[b]})
            text = gloss.to_text(decimals=decimals, strongest=strongest)
            return meter().kl(write(self.book, Gloss.from_text(text), None, None)).estimate

        return price

    def text_cells(self, holdouts: dict[str, Tensor], account: Account) -> Iterator[TextCell]:
        floors = {(c.regime, c.boundary): min(map(c.floor_of, KINDS)) for c in account.cells}
        boundaries = sorted(self.named.evidence)
        for number, (regime, tokens) in enumerate(holdouts.items()):
            price = partial(self.through_text(tokens), decimals=self.settings.decimals)
            found = self.journal.each(f"text-{number}", Estimate, price, boundaries, "glosses")
            yield from (TextCell(regime, b, kl, floors[regime, b]) for b, kl in found.items())

    def abridgements(self, holdout: Tensor) -> list[Abridgement]:
        price = self.through_text(spread(holdout, 4))
        jobs = [partial(price, self.middle, *cut) for cut in ABRIDGEMENTS]
        prices = self.journal.steps("abridged", Estimate, jobs, "abridged glosses")
        return [Abridgement(*cut, kl) for cut, kl in zip(ABRIDGEMENTS, prices, strict=True)]

    def transplants(self, splits: dict[str, Splits]) -> list[TransplantCell]:
        first, depth = next(iter(splits)), self.book.lm.n_layers
        grid = sorted({self.middle, *(self.book.nearest(round(n * depth / 6)) for n in (1, 5))})
        axes = partial(principal_axes, self.runner, splits, grid)
        (pca,) = self.journal.tensor_steps("pca", [axes], "baselines")

        @lru_cache(maxsize=2)
        def pairs(regime: str, count: int) -> Transplants:
            return Transplants(self.runner, spread(splits[regime].holdout, count))

        def cell(regime: str, b: int) -> TransplantCell:
            is_headline = regime == first and b == self.middle
            between = pairs(regime, len(splits[first].holdout) if is_headline else GRID_PAIRS)
            return between.cell(regime, b, self.book.maps(b), pca[f"b{b}.axes"], self.seed)

        jobs = [partial(cell, regime, b) for regime in splits for b in grid]
        return self.journal.steps("transplant", TransplantCell, jobs, "transplants")

    def edits(self, holdout: Tensor) -> tuple[list[EditResult], list[SampledResult]]:
        named = list(self.book.lexicon.filter(named=True))
        order = torch.randperm(len(named), generator=generator(self.seed, "channels"))
        drawn = [named[i] for i in order[: self.settings.channels]]
        text = spread(holdout, EDIT_TEXT[0])[:, : EDIT_TEXT[1]]
        test = EditTest(self.book.maps, self.runner, text, self.seed)
        pushes = [partial(test.test, entry, drawn, self.settings.nulls) for entry in drawn]
        samples = [partial(test.sample, entry) for entry in drawn[: self.settings.sampled_channels]]
        return (
            self.journal.steps("edit", EditResult, pushes, "edits"),
            self.journal.steps("sampled", SampledResult, samples, "sampled text"),
        )
