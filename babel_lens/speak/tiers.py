"""Running the three tiers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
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
from babel_lens.jobs.progress import track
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
    runner, lexicon_hash = Runner(bound.model), bound.require_named().hash
    recipe, splits = bound.recipe("speak", source), bound.splits(corpus)
    provenance = Provenance.of(bound.host, recipe, corpus.name, splits, "speak")

    def compute(journal: Journal) -> SpeakTest:
        floors = {
            (c.regime, c.boundary): min(c.floor.legacy.mean, c.floor.relative.mean)
            for c in account.cells
        }
        tiers = Tiers(bound, runner, bound.codec.unseen_holdouts(splits), recipe, journal)
        pca = journal.tensors("pca", partial(principal_axes, runner, splits))["axes"]
        return SpeakTest(
            provenance,
            lexicon_hash,
            tiers.middle,
            list(tiers.text_cells(floors)),
            list(tiers.abridgements()),
            list(tiers.transplants(pca)),
            *tiers.edits(),
        )

    def is_same(found: SpeakTest, path: Path) -> bool:
        if found.lexicon_hash != lexicon_hash:
            raise BabelError(f"{path} is about another lexicon. Choose a new folder.")
        return same_inputs(provenance, found.provenance)

    account = stored_account(bound, provenance) or draw_up(bound, corpus, out)
    inputs = lexicon_hash, job_key(bound.host), provenance
    return result_job("speak", corpus.name, inputs, compute, SpeakTest, is_same).run(out)


def stored_account(bound: BoundCodec, wanted: Provenance) -> Account | None:
    """The account that came with the lens, if it is on this text. Floors are slow to measure."""
    for path in bound.home.glob("account-*.json") if bound.home else []:
        account = Account.load(path)
        same_text = list(account.provenance.splits.items()) == list(wanted.splits.items())
        if same_text and account.codec_hash == bound.codec.hash:
            return account
    return None


class ThroughText:
    """Prices states that have been turned into text and parsed again."""

    def __init__(self, bound: BoundCodec, runner: Runner, tokens: Tensor) -> None:
        self.bound, self.meter, self.reading = (
            bound,
            Meter(runner, tokens),
            read(bound, tokens, None, None),
        )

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
        self.settings, self.seed, self.step = recipe.speak, recipe.seed, journal.step
        self.first, self.middle = next(iter(holdouts.values())), runner.host.n_layers // 2

    def text_cells(self, floors: dict[tuple[str, int], float]) -> Iterator[TextCell]:
        for number, (regime, tokens) in enumerate(self.holdouts.items()):
            text = ThroughText(self.bound, self.runner, tokens)
            for b in track(self.bound.host.boundaries, f"through text, {regime}"):
                kl = self.step(
                    f"text-{number}-{b}", Estimate, partial(text.price, b, self.settings.decimals)
                )
                yield TextCell(regime, b, kl, floors[regime, b])

    def abridgements(self) -> Iterator[Abridgement]:
        text = ThroughText(self.bound, self.runner, spread(self.first, 4))
        for decimals, strongest in track(ABRIDGEMENTS, "abridged glosses"):
            price = partial(text.price, self.middle, decimals, strongest)
            yield Abridgement(
                decimals, strongest, self.step(f"abridged-{decimals}-{strongest}", Estimate, price)
            )

    def transplants(self, pca: Tensor) -> Iterator[TransplantCell]:
        n = self.runner.host.n_layers
        grid = sorted({round(n / 6), self.middle, round(5 * n / 6)})
        for number, (regime, tokens) in enumerate(self.holdouts.items()):
            pairs = cache(
                lambda count, tokens=tokens: Transplants(self.runner, spread(tokens, count))
            )
            for b in track(grid, f"transplants, {regime}"):
                count = len(tokens) if (number, b) == (0, self.middle) else GRID_PAIRS
                cell = partial(pairs(count).cell, regime, b, self.bound.maps(b), pca[b], self.seed)
                yield self.step(f"transplant-{number}-{b}", TransplantCell, cell)

    def edits(self) -> tuple[list[EditResult], list[SampledResult]]:
        named = list(self.bound.lexicon.filter(named=True))
        order = torch.randperm(len(named), generator=generator(self.seed, "channels"))
        drawn = [named[i] for i in order[: self.settings.channels]]
        test = EditTest(
            self.bound.maps,
            self.runner,
            spread(self.first, EDIT_TEXT[0])[:, : EDIT_TEXT[1]],
            self.seed,
        )
        edits = [
            self.step(f"edit-{e.id}", EditResult, partial(test.test, e, drawn, self.settings.nulls))
            for e in track(drawn, "edits")
        ]
        sampled = [
            self.step(f"sampled-{e.id}", SampledResult, partial(test.sample, e))
            for e in track(drawn[: self.settings.sampled_channels], "sampled text")
        ]
        return edits, sampled
