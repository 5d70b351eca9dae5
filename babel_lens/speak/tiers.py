"""Running the three tiers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from babel_lens import storage, workers
from babel_lens.account import Account
from babel_lens.baselines import principal_axes
from babel_lens.codec import Provenance
from babel_lens.corpora import Corpus, splits_of, spread
from babel_lens.errors import BabelError
from babel_lens.gloss import Gloss
from babel_lens.host import Runner
from babel_lens.journal import Journal
from babel_lens.lens import BabelLens
from babel_lens.meter import Meter
from babel_lens.progress import track
from babel_lens.recipe import Recipe
from babel_lens.speak.closure import Pairs, TransplantCell
from babel_lens.speak.results import Abridgement, SpeakTest, TextCell
from babel_lens.speak.steering import EditResult, EditTest, SampledResult
from babel_lens.stats import Estimate, generator

ABRIDGEMENTS = [(3, None), (1, None), (0, None), (1, 128), (1, 64), (1, 32), (1, 16), (1, 8)]
EDIT_TEXT = 4, 24  # rows and tokens
GRID_PAIRS = 8  # the headline cell uses the whole holdout


def run_speak_test(lens: BabelLens, corpus: Corpus, recipe: Recipe, out: Path | None) -> SpeakTest:
    runner, lexicon_hash = Runner(lens.model), lens.lexicon._hash
    splits = splits_of(corpus, runner.host, recipe.splits)
    provenance = Provenance.of(runner.host, recipe, corpus.name, splits, "speak")
    path = out / f"speak-{corpus.name}.json" if out else None
    if path and path.exists():
        finished = SpeakTest.load(path)
        provenance.require_same(finished.provenance, path)
        if finished.lexicon_hash != lexicon_hash:
            raise BabelError(f"{path} is about another lexicon. Choose a new folder.")
        return finished

    account = stored_account(lens, provenance) or lens.account(corpus, out=out)
    floors = {
        (c.regime, c.boundary): min(c.floor.legacy.mean, c.floor.relative.mean)
        for c in account.cells
    }
    journal = Journal(out, "speak", (lexicon_hash, provenance.recipe, provenance.splits))
    tiers = Tiers(lens, runner, lens._codec.unseen_holdouts(splits), recipe, journal)
    pca = journal.tensors("pca", partial(principal_axes, runner, splits))["axes"]
    result = SpeakTest(
        provenance,
        lexicon_hash,
        tiers.middle,
        list(tiers.text_cells(floors)),
        list(tiers.abridgements()),
        list(tiers.transplants(pca)),
        *tiers.edits(),
    )
    if path:
        workers.once(partial(storage.publish, path, "speak", result), journal.close)
    return result


def stored_account(lens: BabelLens, wanted: Provenance) -> Account | None:
    """The account that came with the lens, if it is on this text. Floors are slow to measure."""
    for path in lens._home.glob("account-*.json") if lens._home else []:
        account = Account.load(path)
        if (account.codec_hash, account.provenance.splits) == (lens._codec.hash, wanted.splits):
            return account
    return None


class ThroughText:
    """Prices states that have been turned into text and parsed again."""

    def __init__(self, lens: BabelLens, runner: Runner, tokens: Tensor) -> None:
        self.lens, self.meter, self.gloss = lens, Meter(runner, tokens), lens.read(tokens)

    def price(self, boundary: int, decimals: int, strongest: int | None = None) -> Estimate:
        gloss = replace(self.gloss, z={boundary: self.gloss.z[boundary]})
        text = gloss.to_text(decimals=decimals, strongest=strongest)
        return self.meter.kl(self.lens.write(Gloss.from_text(text))).estimate


class Tiers:
    def __init__(
        self,
        lens: BabelLens,
        runner: Runner,
        holdouts: dict[str, Tensor],
        recipe: Recipe,
        journal: Journal,
    ) -> None:
        self.lens, self.runner, self.holdouts = lens, runner, holdouts
        self.settings, self.seed, self.step = recipe.speak, recipe.seed, journal.step
        self.first, self.middle = next(iter(holdouts.values())), runner.host.n_layers // 2

    def text_cells(self, floors: dict[tuple[str, int], float]) -> Iterator[TextCell]:
        for number, (regime, tokens) in enumerate(self.holdouts.items()):
            text = ThroughText(self.lens, self.runner, tokens)
            for b in track(self.lens.boundaries, f"through text, {regime}"):
                kl = self.step(
                    f"text-{number}-{b}", Estimate, partial(text.price, b, self.settings.decimals)
                )
                yield TextCell(regime, b, kl, floors[regime, b])

    def abridgements(self) -> Iterator[Abridgement]:
        text = ThroughText(self.lens, self.runner, spread(self.first, 4))
        for decimals, strongest in track(ABRIDGEMENTS, "abridged glosses"):
            price = partial(text.price, self.middle, decimals, strongest)
            yield Abridgement(
                decimals, strongest, self.step(f"abridged-{decimals}-{strongest}", Estimate, price)
            )

    def transplants(self, pca: Tensor) -> Iterator[TransplantCell]:
        n = self.runner.host.n_layers
        grid = sorted({round(n / 6), self.middle, round(5 * n / 6)})
        for number, (regime, tokens) in enumerate(self.holdouts.items()):
            pairs = cache(lambda count, tokens=tokens: Pairs(self.runner, spread(tokens, count)))
            for b in track(grid, f"transplants, {regime}"):
                count = len(tokens) if (number, b) == (0, self.middle) else GRID_PAIRS
                cell = partial(pairs(count).cell, regime, b, self.lens.codec(b), pca[b], self.seed)
                yield self.step(f"transplant-{number}-{b}", TransplantCell, cell)

    def edits(self) -> tuple[list[EditResult], list[SampledResult]]:
        named = list(self.lens.lexicon.filter(named=True))
        order = torch.randperm(len(named), generator=generator(self.seed, "channels"))
        drawn = [named[i] for i in order[: self.settings.channels]]
        test = EditTest(
            self.lens, self.runner, spread(self.first, EDIT_TEXT[0])[:, : EDIT_TEXT[1]], self.seed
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
