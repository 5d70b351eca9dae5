"""Running the three tiers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from babel_lens._jobs.job import Journal, result_job
from babel_lens._jobs.storage import Folder
from babel_lens._maths.stats import Estimate, generator
from babel_lens._model import Runner
from babel_lens._model.checkpoints import job_key
from babel_lens.account.pricing import draw_up
from babel_lens.account.results import Account
from babel_lens.codebook import Codebook
from babel_lens.codec.provenance import Provenance, same_inputs
from babel_lens.data.corpora import Corpus, spread
from babel_lens.data.recipe import Recipe, RecipeSource
from babel_lens.errors import BabelError
from babel_lens.meter.baselines import principal_axes
from babel_lens.meter.meter import Meter
from babel_lens.paper.closure import TransplantCell, Transplants
from babel_lens.paper.edit import EDIT_TEXT, EditResult, EditTest, SampledResult
from babel_lens.paper.speak_results import Abridgement, SpeakTest, TextCell
from babel_lens.reading.gloss import Gloss
from babel_lens.reading.reading import read, write

ABRIDGEMENTS = [(3, None), (1, None), (0, None), (1, 128), (1, 64), (1, 32), (1, 16), (1, 8)]
GRID_PAIRS = 8  # the headline cell uses the whole holdout


def run_speak_test(
    book: Codebook, corpus: Corpus, source: RecipeSource | None, out: Folder | None
) -> SpeakTest:
    runner, named = Runner(book.model), book.require_named()
    lexicon_hash, boundaries = named.hash, sorted(named.evidence)
    recipe, splits = book.recipe("speak", source), book.splits(corpus)
    provenance = Provenance.of(book.lm, recipe, corpus.name, splits, "speak")

    def compute(journal: Journal) -> SpeakTest:
        floors = {
            (c.regime, c.boundary): min(c.floor.legacy.mean, c.floor.relative.mean)
            for c in account.cells
        }
        tiers = Tiers(book, runner, book.codec.unseen_holdouts(splits), recipe, journal)
        axes = partial(principal_axes, runner, splits, tiers.grid)
        (pca,) = journal.tensor_steps("pca", [axes], "baselines")
        return SpeakTest(
            provenance,
            lexicon_hash,
            tiers.middle,
            list(tiers.text_cells(floors)),
            tiers.abridgements(),
            tiers.transplants(pca),
            *tiers.edits(),
        )

    def is_same(found: SpeakTest, path: Path) -> bool:
        if found.lexicon_hash not in named.hashes.values():
            raise BabelError(f"{path} is about another lexicon. Choose a new folder.")
        return found.lexicon_hash == lexicon_hash and same_inputs(provenance, found.provenance)

    account = stored_account(book, provenance, boundaries) or draw_up(book, corpus, out, boundaries)
    inputs = lexicon_hash, job_key(book.lm), provenance
    return result_job("speak", corpus.name, inputs, compute, SpeakTest, is_same).run(out)


def stored_account(book: Codebook, wanted: Provenance, boundaries: list[int]) -> Account | None:
    """The account that came with the lens, if it is on this text. Floors are slow to measure."""
    for path in book.home.glob("account-*.json") if book.home else []:
        account = Account.load(path)
        same_text = list(account.provenance.splits.items()) == list(wanted.splits.items())
        is_enough = set(boundaries) <= set(account.boundaries)
        if same_text and is_enough and account.codec_hash == book.codec.hash:
            return account
    return None


class ThroughText:
    """Prices states that have been turned into text and parsed again."""

    def __init__(self, book: Codebook, runner: Runner, tokens: Tensor) -> None:
        self.book, self.runner, self.tokens = book, runner, tokens

    @cached_property
    def meter(self) -> Meter:
        return Meter(self.runner, self.tokens, boundaries=self.book.boundaries)

    @cached_property
    def reading(self) -> Gloss:
        return read(self.book, self.tokens, list(self.book.require_named().evidence), None)

    def price(self, boundary: int, decimals: int, strongest: int | None = None) -> Estimate:
        reading = replace(self.reading, z={boundary: self.reading.z[boundary]})
        text = reading.to_text(decimals=decimals, strongest=strongest)
        return self.meter.kl(write(self.book, Gloss.from_text(text), None, None)).estimate


class Tiers:
    def __init__(
        self,
        book: Codebook,
        runner: Runner,
        holdouts: dict[str, Tensor],
        recipe: Recipe,
        journal: Journal,
    ) -> None:
        self.book, self.runner, self.holdouts = book, runner, holdouts
        self.settings, self.seed, self.journal = recipe.speak, recipe.seed, journal
        self.first, depth = next(iter(holdouts.values())), runner.lm.n_layers
        self.boundaries = sorted(book.require_named().evidence)
        self.middle = book.nearest(depth // 2)
        self.grid = sorted({self.middle, *(book.nearest(round(n * depth / 6)) for n in (1, 5))})

    def text_cells(self, floors: dict[tuple[str, int], float]) -> Iterator[TextCell]:
        for number, (regime, tokens) in enumerate(self.holdouts.items()):
            text = ThroughText(self.book, self.runner, tokens)
            price = partial(text.price, decimals=self.settings.decimals)
            found = self.journal.each(f"text-{number}", Estimate, price, self.boundaries, "glosses")
            yield from (TextCell(regime, b, kl, floors[regime, b]) for b, kl in found.items())

    def abridgements(self) -> list[Abridgement]:
        text = ThroughText(self.book, self.runner, spread(self.first, 4))
        jobs = [partial(text.price, self.middle, *cut) for cut in ABRIDGEMENTS]
        prices = self.journal.steps("abridged", Estimate, jobs, "abridged glosses")
        return [Abridgement(*cut, kl) for cut, kl in zip(ABRIDGEMENTS, prices, strict=True)]

    def transplants(self, pca: dict[str, Tensor]) -> list[TransplantCell]:
        @lru_cache(maxsize=2)
        def pairs(regime: str, count: int) -> Transplants:
            return Transplants(self.runner, spread(self.holdouts[regime], count))

        def cell(regime: str, b: int) -> TransplantCell:
            is_headline = self.holdouts[regime] is self.first and b == self.middle
            between = pairs(regime, len(self.first) if is_headline else GRID_PAIRS)
            return between.cell(regime, b, self.book.maps(b), pca[f"b{b}.axes"], self.seed)

        jobs = [partial(cell, regime, b) for regime in self.holdouts for b in self.grid]
        return self.journal.steps("transplant", TransplantCell, jobs, "transplants")

    def edits(self) -> tuple[list[EditResult], list[SampledResult]]:
        named = list(self.book.lexicon.filter(named=True))
        order = torch.randperm(len(named), generator=generator(self.seed, "channels"))
        drawn = [named[i] for i in order[: self.settings.channels]]
        text = spread(self.first, EDIT_TEXT[0])[:, : EDIT_TEXT[1]]
        test = EditTest(self.book.maps, self.runner, text, self.seed)
        pushes = [partial(test.test, entry, drawn, self.settings.nulls) for entry in drawn]
        samples = [partial(test.sample, entry) for entry in drawn[: self.settings.sampled_channels]]
        return (
            self.journal.steps("edit", EditResult, pushes, "edits"),
            self.journal.steps("sampled", SampledResult, samples, "sampled text"),
        )
