"""Running the three tiers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from babel_lens.account.pricing import draw_up
from babel_lens.account.results import Account
from babel_lens.bound.codec import BoundCodec
from babel_lens.bound.reading import read, write
from babel_lens.codec.provenance import Provenance, same_inputs
from babel_lens.errors import BabelError
from babel_lens.host import Runner
from babel_lens.host.identity import job_key
from babel_lens.inputs.corpora import Corpus, spread
from babel_lens.inputs.recipe import Recipe, RecipeSource
from babel_lens.jobs.job import result_job
from babel_lens.jobs.journal import Journal
from babel_lens.jobs.storage import Folder
from babel_lens.lexicon.reading import Gloss
from babel_lens.maths.stats import Estimate, generator
from babel_lens.measure.baselines import principal_axes
from babel_lens.measure.meter import Meter
from babel_lens.speak.closure import TransplantCell, Transplants
from babel_lens.speak.results import Abridgement, SpeakTest, TextCell
from babel_lens.trials.edit import EDIT_TEXT, EditResult, EditTest, SampledResult

ABRIDGEMENTS = [(3, None), (1, None), (0, None), (1, 128), (1, 64), (1, 32), (1, 16), (1, 8)]
GRID_PAIRS = 8  # the headline cell uses the whole holdout


def run_speak_test(
    bound: BoundCodec, corpus: Corpus, source: RecipeSource | None, out: Folder | None
) -> SpeakTest:
    runner, named = Runner(bound.model), bound.require_named()
    lexicon_hash, boundaries = named.hash, sorted(named.evidence)
    recipe, splits = bound.recipe("speak", source), bound.splits(corpus)
    provenance = Provenance.of(bound.host, recipe, corpus.name, splits, "speak")

    def compute(journal: Journal) -> SpeakTest:
        floors = {
            (c.regime, c.boundary): min(c.floor.legacy.mean, c.floor.relative.mean)
            for c in account.cells
        }
        tiers = Tiers(bound, runner, bound.codec.unseen_holdouts(splits), recipe, journal)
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

    account = stored_account(bound, provenance, boundaries) or draw_up(
        bound, corpus, out, boundaries
    )
    inputs = lexicon_hash, job_key(bound.host), provenance
    return result_job("speak", corpus.name, inputs, compute, SpeakTest, is_same).run(out)


def stored_account(bound: BoundCodec, wanted: Provenance, boundaries: list[int]) -> Account | None:
    """The account that came with the lens, if it is on this text. Floors are slow to measure."""
    for path in bound.home.glob("account-*.json") if bound.home else []:
        account = Account.load(path)
        same_text = list(account.provenance.splits.items()) == list(wanted.splits.items())
        is_enough = set(boundaries) <= set(account.boundaries)
        if same_text and is_enough and account.codec_hash == bound.codec.hash:
            return account
    return None


class ThroughText:
    """Prices states that have been turned into text and parsed again."""

    def __init__(self, bound: BoundCodec, runner: Runner, tokens: Tensor) -> None:
        self.bound, self.runner, self.tokens = bound, runner, tokens

    @cached_property
    def meter(self) -> Meter:
        return Meter(self.runner, self.tokens, boundaries=self.bound.boundaries)

    @cached_property
    def reading(self) -> Gloss:
        return read(self.bound, self.tokens, list(self.bound.require_named().evidence), None)

    def price(self, boundary: int, decimals: int, strongest: int | None = None) -> Estimate:
        reading = replace(self.reading, z={boundary: self.reading.z[boundary]})
        text = reading.to_text(decimals=decimals, strongest=strongest)
        return self.meter.kl(write(self.bound, Gloss.from_text(text), None, None)).estimate


class Tiers:
    def __init__(
        self,
        bound: BoundCodec,
        runner: Runner,
        holdouts: dict[str, Tensor],
        recipe: Recipe,
        journal: Journal,
    ) -> None:
        self.bound, self.runner, self.holdouts = bound, runner, holdouts
        self.settings, self.seed, self.journal = recipe.speak, recipe.seed, journal
        self.first, depth = next(iter(holdouts.values())), runner.host.n_layers
        self.boundaries = sorted(bound.require_named().evidence)
        self.middle = bound.nearest(depth // 2)
        self.grid = sorted({self.middle, *(bound.nearest(round(n * depth / 6)) for n in (1, 5))})

    def text_cells(self, floors: dict[tuple[str, int], float]) -> Iterator[TextCell]:
        for number, (regime, tokens) in enumerate(self.holdouts.items()):
            text = ThroughText(self.bound, self.runner, tokens)
            price = partial(text.price, decimals=self.settings.decimals)
            found = self.journal.each(f"text-{number}", Estimate, price, self.boundaries, "glosses")
            yield from (TextCell(regime, b, kl, floors[regime, b]) for b, kl in found.items())

    def abridgements(self) -> list[Abridgement]:
        text = ThroughText(self.bound, self.runner, spread(self.first, 4))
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
            return between.cell(regime, b, self.bound.maps(b), pca[f"b{b}.axes"], self.seed)

        jobs = [partial(cell, regime, b) for regime in self.holdouts for b in self.grid]
        return self.journal.steps("transplant", TransplantCell, jobs, "transplants")

    def edits(self) -> tuple[list[EditResult], list[SampledResult]]:
        named = list(self.bound.lexicon.filter(named=True))
        order = torch.randperm(len(named), generator=generator(self.seed, "channels"))
        drawn = [named[i] for i in order[: self.settings.channels]]
        text = spread(self.first, EDIT_TEXT[0])[:, : EDIT_TEXT[1]]
        test = EditTest(self.bound.maps, self.runner, text, self.seed)
        pushes = [partial(test.test, entry, drawn, self.settings.nulls) for entry in drawn]
        samples = [partial(test.sample, entry) for entry in drawn[: self.settings.sampled_channels]]
        return (
            self.journal.steps("edit", EditResult, pushes, "edits"),
            self.journal.steps("sampled", SampledResult, samples, "sampled text"),
        )
